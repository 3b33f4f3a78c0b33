"""The building blocks of every converted graph: projections, embedding lookups, norms and MLPs."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import DTypeLike

from genloop_models.checkpoint.safetensors import StorageForm
from genloop_models.convert.graphs.graph import NewGraphBuilder
from genloop_models.convert.matrix import LazyMatrix, stack_rows
from genloop_models.convert.quantize.balance import NormWeight
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.families.architecture import Activation
from genloop_models.graph.builder import Value, dtype_of
from genloop_models.graph.layers import activate, gated_activation, rms_norm
from genloop_models.graph.offsets import add_lookup_offsets, add_matmul_offsets
from genloop_models.graph.patterns import DTYPES

_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level that lets a CPU round activations to 8 bits.


class TransformerBuilder(NewGraphBuilder):
    """An ONNX graph builder with methods for a transformer's layers.

    Weights keep the names that they have in the checkpoint. The conversion settings (`Recipe`)
    decide how each weight is stored.
    """

    def __init__(
        self,
        name: str,
        weight_file: WeightFile,
        recipe: Recipe,
        epsilon: float,
        norm_offset: float = 0,
    ) -> None:
        super().__init__(name)
        self.weight_file = weight_file
        self.recipe = recipe
        self.dtype = DTYPES[recipe.dtype].numpy()
        # A type for values that can exceed float16's 65,504, as Gemma's residual does.
        self.wide_dtype = np.dtype(np.float32) if recipe.dtype == "float16" else self.dtype
        self.residual_dtype = self.dtype if recipe.residual_scale else self.wide_dtype
        # The residual is stored divided by this, which may change from layer to layer.
        self.residual_scale = recipe.residual_scale or 1
        self._epsilon = epsilon
        self._norm_offset = norm_offset
        self._norm_weights: dict[Value, NormWeight] = {}  # Keyed by each norm's output.

    @property
    def _residual_epsilon(self) -> float:
        return self._epsilon / self.residual_scale**2

    def float_initializer(self, matrix: LazyMatrix, dtype: DTypeLike, *shape: int) -> Value:
        """Add a matrix to the graph as an unquantised initializer of this dtype and shape."""
        return self.weight(matrix.name, self.weight_file.reserve_floats(matrix, dtype), shape)

    def vector_initializer(self, name: str, size: int) -> Value:
        """Add a 1-D checkpoint tensor as an initializer, in the dtype of the residual stream."""
        vector = self.weight_file.declare_tensor(name, size)
        return self.float_initializer(vector, self.residual_dtype, size)

    def float_matmul(self, x: Value, matrix: LazyMatrix) -> Value:
        return self.op("MatMul", x, self._transposed_initializer(matrix, dtype_of(x)))

    def _transposed_initializer(self, matrix: LazyMatrix, dtype: DTypeLike) -> Value:
        region = self.weight_file.reserve_floats(matrix, dtype, transposed=True)
        return self.weight(matrix.name, region, [matrix.num_columns, matrix.num_rows])

    def _form(self, matrix: LazyMatrix) -> StorageForm:
        return matrix.form or self.recipe.form_for(matrix.num_columns, matrix.on_grid, matrix.name)

    def offsets_initializer(self, matrix: LazyMatrix, transposed: bool) -> Value:
        """Add an initializer for the per-block offsets that some GGUF quantisation types have."""
        region = self.weight_file.reserve_offsets(matrix, self.dtype, transposed)
        offsets = matrix.components[-1]
        shape = [offsets.num_rows, offsets.num_columns]
        return self.weight(f"{matrix.name}.offsets", region, shape[::-1] if transposed else shape)

    def matmul(self, x: Value, matrix: LazyMatrix, rank: int = 3) -> Value:
        """Multiply `x` by a weight matrix, with MatMulNBits if quantised and MatMul otherwise.

        `rank` must be the number of axes of `x`.
        """
        if x in self._norm_weights:
            self.weight_file.input_norm_weights[matrix.name] = self._norm_weights[x].matrix
        x = self.cast(x, self.dtype)
        bits, block, has_offsets, _ = self._form(matrix)
        if not bits:
            return self.float_matmul(x, matrix)
        codes, scales = self.weight_file.reserve_quantized(matrix, bits, block, self.dtype)
        grid = [matrix.num_rows, matrix.num_columns // block]
        result = self.op(
            "com.microsoft.MatMulNBits",
            x,
            self.weight(f"{matrix.name}.codes", codes, [*grid, block * bits // 8]),
            self.weight(f"{matrix.name}.scales", scales, grid),
            K=matrix.num_columns,
            N=matrix.num_rows,
            bits=bits,
            block_size=block,
            accuracy_level=_INT8_ARITHMETIC if self.dtype == np.float32 else 0,
        )
        if has_offsets:
            offsets = self.offsets_initializer(matrix, transposed=True)
            return add_matmul_offsets(self, result, offsets, rank)
        return result

    def group_by_form(self, projections: Mapping[str, int]) -> list[dict[str, int]]:
        """Split `projections` into groups that can each be fused into one matmul.

        `projections` maps each projection's name to its output size. Consecutive projections are
        grouped if they have the same storage format. For example, a GGUF file with Q and K in Q4_K
        but V in Q6_K gives [Q, K] and [V]. Only GGUF files can give more than one group.
        """
        runs = groupby(projections.items(), lambda p: self.weight_file.forms.get(f"{p[0]}.weight"))
        return [dict(run) for _, run in runs]

    def linear(
        self,
        x: Value,
        in_features: int,
        projections: Mapping[str, int],
        bias: bool = False,
        balance: bool = True,
    ) -> Value:
        """Apply one or more linear projections to `x` as a single matmul.

        `projections` maps each projection's name to its output size. The results are concatenated.

        If `x` comes from a norm, a 4-bit conversion may "balance" the matrix to reduce quantisation
        error: for example, double column 5 and halve channel 5 of the norm's weight. That changes
        `x` itself, so pass `balance=False` if any other node reads `x`.
        """
        name, declare = "+".join(projections), self.weight_file.declare_tensor
        parts = [declare(f"{n}.weight", size, in_features) for n, size in projections.items()]
        matrix = stack_rows(f"{name}.weight", parts)
        norm = self._norm_weights.get(x)
        if balance and norm and self.recipe.should_balance(matrix.num_columns, matrix.on_grid):
            matrix = norm.balance(matrix)
        y = self.matmul(x, matrix)
        if not bias:
            return y
        biases = [declare(f"{n}.bias", size) for n, size in projections.items()]
        total = sum(projections.values())
        joined = LazyMatrix(
            f"{name}.bias", 1, total, lambda *rows: np.hstack([b.read(*rows) for b in biases])
        )
        return self.op("Add", y, self.float_initializer(joined, self.dtype, total))

    def clipped_linear(
        self, x: Value, name: str, in_features: int, out_features: int, is_clipped: bool
    ) -> Value:
        """Apply the linear layer `name`, clamping its input and output if `is_clipped`.

        The limits come from the checkpoint, in tensors such as `{name}.input_min`.
        """

        def bound(name: str) -> Value:
            source, limit = self.weight_file.declare_tensor(name), float(np.finfo(self.dtype).max)
            # A bound that was never set is infinite.
            finite = replace(source, read=lambda *rows: source.read(*rows).clip(-limit, limit))
            return self.float_initializer(finite, self.dtype)

        def clip(x: Value, side: str) -> Value:
            if not is_clipped:
                return x
            return self.op("Clip", x, bound(f"{name}.{side}_min"), bound(f"{name}.{side}_max"))

        x = clip(self.cast(x, self.dtype), "input")
        return clip(self.linear(x, in_features, {f"{name}.linear": out_features}), "output")

    def lookup(self, ids: Value, table: LazyMatrix, tied: bool = False) -> Value:
        """Look up embeddings for 2-D `ids`. A `tied` table shares its storage with the LM head."""
        bits, block, has_offsets, _ = self._form(table)
        height, width = table.num_rows, table.num_columns
        if bits:
            codes, scales = self.weight_file.reserve_quantized(table, bits, block, self.dtype)
            rows = self.op(
                "com.microsoft.GatherBlockQuantized",
                self.weight(f"{table.name}.rows", codes, [height, width * bits // 8]),
                ids,
                self.weight(f"{table.name}.scales", scales, [height, width // block]),
                bits=bits,
                block_size=block,
                gather_axis=0,
                quantize_axis=1,
            )
            if has_offsets:
                sums = self._gather(self.offsets_initializer(table, transposed=tied), ids, tied)
                return add_lookup_offsets(self, rows, sums, width, block)
            return rows
        if tied:
            stored = self._transposed_initializer(table, self.dtype)
            return self._gather(stored, ids, is_transposed=True)
        return self._gather(self.float_initializer(table, self.dtype, height, width), ids)

    def _gather(self, table: Value, ids: Value, is_transposed: bool = False) -> Value:
        found = self.op("Gather", table, ids, axis=int(is_transposed))
        return self.op("Transpose", found, perm=[1, 2, 0]) if is_transposed else found

    def norm_weight(self, name: str, size: int) -> LazyMatrix:
        """Return the vector that the norm `name` multiplies by. In Gemma 3, it is `1 + weight`."""
        return self.weight_file.declare_tensor(f"{name}.weight", size).plus(self._norm_offset)

    def norm(
        self,
        x: Value,
        name: str | None,
        size: int,
        is_scaled: bool = False,
        scale_output: bool = False,
        weight_factor: float = 1,
    ) -> Value:
        """Apply the checkpoint's RMS norm `name` to `x`, and multiply by `weight_factor`.

        If `name` is None, apply a plain RMS norm with no weight, and ignore the options.

        A Gemma graph may store its residual stream as `stream / self.residual_scale`, for example
        to fit float16.

        - Set `is_scaled` if `x` is divided by that scale. The norm's epsilon is shrunk to match.
        - Set `scale_output` if the result will be added to the stream. It is divided by that scale.
        """
        if name is None:
            return self.weighted_norm(x, self.constant(np.ones(size), dtype_of(x)))
        divisor = self.residual_scale if scale_output else 1
        gain = NormWeight(self.norm_weight(name, size).times(weight_factor / divisor))
        weight = self.float_initializer(gain.matrix, dtype_of(x), size)
        normed = self.weighted_norm(x, weight, is_scaled)
        self._norm_weights[normed] = gain
        return normed

    def weighted_norm(self, x: Value, weight: Value, is_scaled: bool = False) -> Value:
        return rms_norm(self, x, weight, self._residual_epsilon if is_scaled else self._epsilon)

    def add_and_norm(
        self, residual: Value, branch: Value, name: str, size: int, weight_factor: float
    ) -> tuple[Value, Value]:
        """Return `residual + branch` and its RMS norm, both computed by one fused node.

        `name` is the norm's name in the checkpoint. Its weight is multiplied by `weight_factor`.
        """
        gain = NormWeight(self.norm_weight(name, size).times(weight_factor))
        weight = self.float_initializer(gain.matrix, dtype_of(residual), size)
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        normed, mean, deviation, total = self.multi_output_op(
            4, operator, residual, branch, weight, epsilon=self._residual_epsilon
        )
        mean.name = deviation.name = ""
        self._norm_weights[normed] = gain
        return total, normed

    def mlp(
        self, x: Value, name: str, width: int, mlp_size: int, activation: Activation, bias: bool
    ) -> Value:
        halves = {f"{name}.gate_proj": mlp_size, f"{name}.up_proj": mlp_size}
        # Fusing gate and up saves a matmul, but splitting the result costs two kernel launches. A
        # separate matmul costs only one launch, except in 4 bits, where it costs two.
        form = self.weight_file.forms.get(f"{name}.gate_proj.weight")
        is_apart = self.recipe.saves_launches and (form or self.recipe).bits != 4
        if is_apart or self.group_by_form(halves)[1:]:
            gate, up = (self.linear(x, width, {half: mlp_size}, bias) for half in halves)
            inner = self.op("Mul", activate(self, gate, activation), up)
        else:
            both = self.linear(x, width, halves, bias)
            inner = gated_activation(self, both, mlp_size, activation)
        return self.linear(inner, mlp_size, {f"{name}.down_proj": width}, bias)
