"""The building blocks of every converted graph: projections, embedding lookups, norms and MLPs."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import DTypeLike

from genloop_models.checkpoint.safetensors import Form
from genloop_models.convert.graphs.graph import Graph
from genloop_models.convert.matrix import LazyMatrix, stacked
from genloop_models.convert.quantize.balance import NormWeight
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.families.architecture import Activation
from genloop_models.graph.builder import Value, dtype_of
from genloop_models.graph.follow import DTYPES
from genloop_models.graph.layers import activate, gated, rms_norm
from genloop_models.graph.offsets import add_to_lookup, add_to_matmul

_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level that lets a CPU round activations to 8 bits.


class ModelGraph(Graph):
    """A graph whose weights are named as in the checkpoint, and stored as the recipe says."""

    def __init__(
        self, name: str, weights: WeightFile, recipe: Recipe, epsilon: float, norm_offset: float = 0
    ) -> None:
        super().__init__(name)
        self.weights = weights
        self.recipe = recipe
        self.dtype = DTYPES[recipe.dtype].numpy()
        # A type for values that can exceed float16's 65,504, as Gemma's residual does.
        self.wide_dtype = np.dtype(np.float32) if recipe.dtype == "float16" else self.dtype
        self.residual_dtype = self.dtype if recipe.residual_scale else self.wide_dtype
        # The residual is stored divided by this, which may change from layer to layer.
        self.residual_scale = recipe.residual_scale or 1
        self._epsilon = epsilon
        self._norm_offset = norm_offset
        self._gains: dict[Value, NormWeight] = {}  # Maps each norm's output to its weight.

    @property
    def _residual_epsilon(self) -> float:
        return self._epsilon / self.residual_scale**2

    def floats(self, matrix: LazyMatrix, dtype: DTypeLike, *shape: int) -> Value:
        """Store a matrix unquantised, and return it as an initializer of this type and shape."""
        return self.weight(matrix.name, self.weights.floats(matrix, dtype), shape)

    def vector(self, name: str, size: int) -> Value:
        """Return one of the checkpoint's vectors as an initializer, in the residual's type."""
        return self.floats(self.weights.source(name, size), self.residual_dtype, size)

    def float_matmul(self, x: Value, matrix: LazyMatrix) -> Value:
        return self.op("MatMul", x, self._transposed(matrix, dtype_of(x)))

    def _transposed(self, matrix: LazyMatrix, dtype: DTypeLike) -> Value:
        region = self.weights.floats(matrix, dtype, transposed=True)
        return self.weight(matrix.name, region, [matrix.columns, matrix.rows])

    def _form(self, matrix: LazyMatrix) -> Form:
        return matrix.form or self.recipe.form_for(matrix.columns, matrix.on_grid, matrix.name)

    def offsets(self, matrix: LazyMatrix, transposed: bool) -> Value:
        """Return the per-block offsets of a quantised matrix as an initializer."""
        region, plane = self.weights.offsets(matrix, self.dtype, transposed), matrix.planes[-1]
        shape = [plane.columns, plane.rows] if transposed else [plane.rows, plane.columns]
        return self.weight(f"{matrix.name}.offsets", region, shape)

    def matmul(self, x: Value, matrix: LazyMatrix, rank: int = 3) -> Value:
        """Multiply by a matrix, which is quantised if the recipe and its size allow.

        `rank` is that of `x`. It matters only if the matrix has offsets.
        """
        if x in self._gains:
            self.weights.input_gains[matrix.name] = self._gains[x].matrix
        x = self.cast(x, self.dtype)
        bits, block, has_offsets, _ = self._form(matrix)
        if not bits:
            return self.float_matmul(x, matrix)
        codes, scales = self.weights.quantized(matrix, bits, block, self.dtype)
        grid = [matrix.rows, matrix.columns // block]
        result = self.op(
            "com.microsoft.MatMulNBits",
            x,
            self.weight(f"{matrix.name}.codes", codes, [*grid, block * bits // 8]),
            self.weight(f"{matrix.name}.scales", scales, grid),
            K=matrix.columns,
            N=matrix.rows,
            bits=bits,
            block_size=block,
            accuracy_level=_INT8_ARITHMETIC if self.dtype == np.float32 else 0,
        )
        if has_offsets:
            return add_to_matmul(self, result, self.offsets(matrix, transposed=True), rank)
        return result

    def same_form_runs(self, outputs: Mapping[str, int]) -> list[dict[str, int]]:
        """Group consecutive projections that have the same storage format, for `linear` to fuse.

        `outputs` gives each projection's name and size. Only a GGUF file can mix formats, so any
        other checkpoint gives one group.
        """
        forms = groupby(outputs.items(), lambda own: self.weights.forms.get(f"{own[0]}.weight"))
        return [dict(run) for _, run in forms]

    def linear(
        self,
        x: Value,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        balance: bool = True,
    ) -> Value:
        """Apply several projections of one input as one matmul, with concatenated results.

        `outputs` gives each projection's name and size.

        Before 4-bit quantisation, `balance` rescales the matrix's columns and compensates in the
        weight of the norm that produced `x` (see `NormWeight`). That changes `x`, so pass
        `balance=False` if anything else reads it.
        """
        name = "+".join(outputs)
        parts = [self.weights.source(f"{n}.weight", size, inputs) for n, size in outputs.items()]
        matrix = stacked(f"{name}.weight", parts)
        if balance and x in self._gains and self.recipe.balances(matrix.columns, matrix.on_grid):
            matrix = self._gains[x].balance(matrix)
        y = self.matmul(x, matrix)
        if not bias:
            return y
        biases = [self.weights.source(f"{n}.bias", size) for n, size in outputs.items()]
        total = sum(outputs.values())
        joined = LazyMatrix(
            f"{name}.bias", 1, total, lambda *rows: np.hstack([b.read(*rows) for b in biases])
        )
        return self.op("Add", y, self.floats(joined, self.dtype, total))

    def clipped_linear(self, x: Value, name: str, inputs: int, outputs: int, clips: bool) -> Value:
        """Apply a linear layer of a vision or audio encoder.

        If `clips`, clamp its input and output to the bounds that the checkpoint stores for it.
        """

        def bound(name: str) -> Value:
            source, limit = self.weights.source(name), float(np.finfo(self.dtype).max)
            # A bound that was never set is infinite.
            finite = replace(source, read=lambda *rows: source.read(*rows).clip(-limit, limit))
            return self.floats(finite, self.dtype)

        def clip(x: Value, side: str) -> Value:
            if not clips:
                return x
            return self.op("Clip", x, bound(f"{name}.{side}_min"), bound(f"{name}.{side}_max"))

        x = clip(self.cast(x, self.dtype), "input")
        return clip(self.linear(x, inputs, {f"{name}.linear": outputs}), "output")

    def lookup(self, ids: Value, table: LazyMatrix, tied: bool = False) -> Value:
        """Look up a table's rows for `ids` of rank 2.

        A `tied` table shares the LM head's storage.
        """
        bits, block, has_offsets, _ = self._form(table)
        if bits:
            codes, scales = self.weights.quantized(table, bits, block, self.dtype)
            rows = self.op(
                "com.microsoft.GatherBlockQuantized",
                self.weight(f"{table.name}.rows", codes, [table.rows, table.columns * bits // 8]),
                ids,
                self.weight(f"{table.name}.scales", scales, [table.rows, table.columns // block]),
                bits=bits,
                block_size=block,
                gather_axis=0,
                quantize_axis=1,
            )
            if has_offsets:
                totals = self._gather(self.offsets(table, transposed=tied), ids, tied)
                return add_to_lookup(self, rows, totals, table.columns, block)
            return rows
        if tied:
            return self._gather(self._transposed(table, self.dtype), ids, is_transposed=True)
        return self._gather(self.floats(table, self.dtype, table.rows, table.columns), ids)

    def _gather(self, table: Value, ids: Value, is_transposed: bool = False) -> Value:
        found = self.op("Gather", table, ids, axis=int(is_transposed))
        return self.op("Transpose", found, perm=[1, 2, 0]) if is_transposed else found

    def gain(self, name: str, size: int) -> LazyMatrix:
        """Return the named norm's weight, plus any constant that the family adds to it."""
        return self.weights.source(f"{name}.weight", size).plus(self._norm_offset)

    def norm(
        self,
        x: Value,
        name: str | None,
        size: int,
        of_residual: bool = False,
        to_residual: bool = False,
        factor: float = 1,
    ) -> Value:
        """Apply an RMS norm, with the weight of the module `name` multiplied by `factor`.

        If `name` is None, the weight is all ones. The residual stream is stored divided by
        `residual_scale`: `of_residual` says that `x` is scaled in that way, and `to_residual` asks
        for a result that is.
        """
        if name is None:
            return self.weighted_norm(x, self.constant(np.ones(size), dtype_of(x)))
        divisor = self.residual_scale if to_residual else 1
        gain = NormWeight(self.gain(name, size).times(factor / divisor))
        normed = self.weighted_norm(x, self.floats(gain.matrix, dtype_of(x), size), of_residual)
        self._gains[normed] = gain
        return normed

    def weighted_norm(self, x: Value, weight: Value, of_residual: bool = False) -> Value:
        return rms_norm(self, x, weight, self._residual_epsilon if of_residual else self._epsilon)

    def add_and_norm(
        self, x: Value, y: Value, name: str, size: int, factor: float
    ) -> tuple[Value, Value]:
        """Add branch `y` to residual `x` and apply an RMS norm, in one node.

        Return the sum, and the normalised sum.
        """
        gain = NormWeight(self.gain(name, size).times(factor))
        weight = self.floats(gain.matrix, dtype_of(x), size)
        normed, mean, deviation, total = self.ops(
            4,
            "com.microsoft.SkipSimplifiedLayerNormalization",
            x,
            y,
            weight,
            epsilon=self._residual_epsilon,
        )
        mean.name = deviation.name = ""
        self._gains[normed] = gain
        return total, normed

    def mlp(
        self, x: Value, name: str, width: int, size: int, activation: Activation, bias: bool
    ) -> Value:
        halves = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        # Splitting one matmul's result takes two kernels. A second matmul takes only one, except in
        # 4 bits, where it takes two.
        form = self.weights.forms.get(f"{name}.gate_proj.weight")
        is_apart = self.recipe.saves_launches and (form or self.recipe).bits != 4
        if is_apart or self.same_form_runs(halves)[1:]:
            gate, up = (self.linear(x, width, {half: size}, bias) for half in halves)
            inner = self.op("Mul", activate(self, gate, activation), up)
        else:
            inner = gated(self, self.linear(x, width, halves, bias), size, activation)
        return self.linear(inner, size, {f"{name}.down_proj": width}, bias)
