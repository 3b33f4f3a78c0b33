"""The parts that every graph is made of: projections, tables, norms and MLPs."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import DTypeLike

from genloop_models.convert.graphs.graph import Graph
from genloop_models.convert.quantize.balance import NormWeight
from genloop_models.convert.recipe import Layout, Recipe
from genloop_models.convert.weights import Matrix, WeightFile, stacked
from genloop_models.families.architecture import Activation
from genloop_models.graph.builder import Value, dtype_of
from genloop_models.graph.feedforward import activate, gated
from genloop_models.graph.follow import DTYPES
from genloop_models.graph.offsets import add_to_lookup, add_to_matmul

_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level that lets a CPU round activations to 8 bits.


class Blocks(Graph):
    """A graph whose weights are named as in the checkpoint, and stored as the recipe says."""

    def __init__(
        self, name: str, weights: WeightFile, recipe: Recipe, epsilon: float, norm_offset: float = 0
    ) -> None:
        super().__init__(name)
        self.weights = weights
        self.recipe = recipe
        self.dtype = DTYPES[recipe.dtype].numpy()
        # For values that can exceed 65,504, as Gemma's residual stream does.
        self.wide_dtype = np.dtype(np.float32) if recipe.dtype == "float16" else self.dtype
        self.stream_dtype = self.dtype if recipe.stream_scale else self.wide_dtype
        # The residual stream is stored divided by this, which may change from layer to layer.
        self.stream_scale = recipe.stream_scale or 1
        self._epsilon = epsilon
        self._norm_offset = norm_offset
        self._gains: dict[Value, NormWeight] = {}  # The weight behind each norm's result.

    @property
    def _stream_epsilon(self) -> float:
        return self._epsilon / self.stream_scale**2

    def floats(self, matrix: Matrix, dtype: DTypeLike, *shape: int) -> Value:
        return self.weight(matrix.name, self.weights.floats(matrix, dtype), shape)

    def vector(self, name: str, size: int) -> Value:
        """A vector of the checkpoint, in the type of the residual stream."""
        return self.floats(self.weights.source(name, size), self.stream_dtype, size)

    def float_matmul(self, x: Value, matrix: Matrix) -> Value:
        return self.op("MatMul", x, self._transposed(matrix, dtype_of(x)))

    def _transposed(self, matrix: Matrix, dtype: DTypeLike) -> Value:
        region = self.weights.floats(matrix, dtype, transposed=True)
        return self.weight(matrix.name, region, [matrix.columns, matrix.rows])

    def _layout(self, matrix: Matrix) -> Layout | None:
        if form := matrix.form:
            return Layout(form.bits, form.block) if form.bits else None
        return self.recipe.layout(matrix.columns, matrix.on_grid, matrix.name)

    def offsets(self, matrix: Matrix, transposed: bool) -> Value:
        region, plane = self.weights.offsets(matrix, self.dtype, transposed), matrix.planes[-1]
        shape = [plane.columns, plane.rows] if transposed else [plane.rows, plane.columns]
        return self.weight(f"{matrix.name}.offsets", region, shape)

    def matmul(self, x: Value, matrix: Matrix, rank: int = 3) -> Value:
        """Multiply by a matrix, which is quantised if the recipe and its size allow.

        `rank` is that of `x`. It matters only if the matrix has offsets.
        """
        if x in self._gains:
            self.weights.input_gains[matrix.name] = self._gains[x].matrix
        x = self.cast(x, self.dtype)
        if not (layout := self._layout(matrix)):
            return self.float_matmul(x, matrix)
        bits, block = layout
        codes, scales = self.weights.quantized(matrix, bits, block, self.dtype)
        grid = [matrix.rows, matrix.columns // block]
        product = self.op(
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
        if matrix.form and matrix.form.has_offsets:
            return add_to_matmul(self, product, self.offsets(matrix, transposed=True), rank)
        return product

    def runs(self, outputs: Mapping[str, int]) -> list[dict[str, int]]:
        """These projections, in the runs that `linear` can take together: those of one form."""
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
        """Apply several projections of one input as a single product, and concatenate the results.

        `outputs` gives each projection's name and size.

        If the input is a norm's result, nothing else may read it, because balancing changes the
        norm's weight (see `NormWeight`). Pass `balance=False` for a norm with several readers.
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
        joined = Matrix(
            f"{name}.bias", 1, total, lambda *rows: np.hstack([b.read(*rows) for b in biases])
        )
        return self.op("Add", y, self.floats(joined, self.dtype, total))

    def clipped_linear(self, x: Value, name: str, inputs: int, outputs: int, clips: bool) -> Value:
        """An encoder's projection, which may clamp its input and output to stored bounds."""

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

    def lookup(self, ids: Value, table: Matrix, tied: bool = False) -> Value:
        """Rows of a table, for ids of rank 2. A tied table is read where the head stores it."""
        if layout := self._layout(table):
            bits, block = layout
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
            if table.form and table.form.has_offsets:
                totals = self._gather(self.offsets(table, transposed=tied), ids, tied)
                return add_to_lookup(self, rows, totals, table.columns, block)
            return rows
        if tied:
            return self._gather(self._transposed(table, self.dtype), ids, is_transposed=True)
        return self._gather(self.floats(table, self.dtype, table.rows, table.columns), ids)

    def _gather(self, table: Value, ids: Value, is_transposed: bool = False) -> Value:
        found = self.op("Gather", table, ids, axis=int(is_transposed))
        return self.op("Transpose", found, perm=[1, 2, 0]) if is_transposed else found

    def gain(self, name: str, size: int) -> Matrix:
        """The weight of the named norm."""
        return self.weights.source(f"{name}.weight", size).plus(self._norm_offset)

    def norm(
        self,
        x: Value,
        name: str | None,
        size: int,
        of_stream: bool = False,
        to_stream: bool = False,
        factor: float = 1,
    ) -> Value:
        """RMS normalisation, with the named weight times `factor`, or with no weight.

        `of_stream` and `to_stream` say that its input, or its result, is at the stream's scale.
        """
        if name is None:
            return self.weighted_norm(x, self.constant(np.ones(size), dtype_of(x)))
        divisor = self.stream_scale if to_stream else 1
        gain = NormWeight(self.gain(name, size).times(factor / divisor))
        normed = self.weighted_norm(x, self.floats(gain.matrix, dtype_of(x), size), of_stream)
        self._gains[normed] = gain
        return normed

    def weighted_norm(self, x: Value, weight: Value, of_stream: bool = False) -> Value:
        epsilon = self._stream_epsilon if of_stream else self._epsilon
        # The same as RMSNormalization, under the name that more providers know.
        return self.op(
            "SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=epsilon, stash_type=1
        )

    def add_and_norm(
        self, x: Value, y: Value, name: str, size: int, factor: float
    ) -> tuple[Value, Value]:
        """Add a branch to the residual stream. Returns the new stream, and its norm."""
        gain = NormWeight(self.gain(name, size).times(factor))
        weight = self.floats(gain.matrix, dtype_of(x), size)
        normed, mean, deviation, total = self.ops(
            4,
            "com.microsoft.SkipSimplifiedLayerNormalization",
            x,
            y,
            weight,
            epsilon=self._stream_epsilon,
        )
        mean.name = deviation.name = ""
        self._gains[normed] = gain
        return total, normed

    def mlp(
        self, x: Value, name: str, width: int, size: int, activation: Activation, bias: bool
    ) -> Value:
        halves = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        # Splitting one product's result takes two kernels. A second product takes only one, except
        # in 4 bits, where it takes two.
        form = self.weights.forms.get(f"{name}.gate_proj.weight")
        is_apart = self.recipe.saves_launches and (form or self.recipe).bits != 4
        if is_apart or self.runs(halves)[1:]:
            gate, up = (self.linear(x, width, {half: size}, bias) for half in halves)
            inner = self.op("Mul", activate(self, gate, activation), up)
        else:
            inner = gated(self, self.linear(x, width, halves, bias), size, activation)
        return self.linear(inner, size, {f"{name}.down_proj": width}, bias)


class Residual:
    """The residual stream. An addition waits for the next norm, so that one node does both."""

    def __init__(self, graph: Blocks, start: Value, size: int) -> None:
        self._graph = graph
        self._value = start
        self._size = size
        self._waiting: Value | None = None

    def add(self, branch: Value, norm: str | None = None, is_scaled: bool = False) -> None:
        """Add a branch to the stream, after normalising it if a norm is named.

        The norm runs in the wider of the branch's type and the stream's. `is_scaled` says that the
        branch is already at the stream's scale.
        """
        graph, dtype = self._graph, dtype_of(self.total())
        if dtype.itemsize >= dtype_of(branch).itemsize:
            branch = graph.cast(branch, dtype)
        if norm:
            branch = graph.norm(branch, norm, self._size, of_stream=is_scaled, to_stream=True)
        self._waiting = graph.cast(branch, dtype)

    def norm(self, name: str, factor: float = 1) -> Value:
        graph, size = self._graph, self._size
        if self._waiting is None:
            return graph.norm(self._value, name, size, of_stream=True, factor=factor)
        self._value, normed = graph.add_and_norm(self._value, self._waiting, name, size, factor)
        self._waiting = None
        return normed

    def total(self) -> Value:
        if self._waiting is not None:
            self._value, self._waiting = self._graph.op("Add", self._value, self._waiting), None
        return self._value

    def multiply(self, factor: Value) -> None:
        self._value = self._graph.op("Mul", self.total(), factor)

    def rescale(self, factor: float, scale: float) -> None:
        """Multiply what the stream holds, and from then on take it to be at another scale."""
        if factor != 1:
            self._value = self._graph.scaled(self.total(), factor)
        self._graph.stream_scale = scale
