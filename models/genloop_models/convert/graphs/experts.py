"""Builds Gemma 4's mixture-of-experts layers.

The conversion settings (`Recipe.expert_kernel`) choose which operators run the experts.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from genloop_models.checkpoint.safetensors import Q4_0, Checkpoint, Floats
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.matrix import LazyMatrix, stack_rows
from genloop_models.convert.recipe import GEGLU_TILE, QMOE_BLOCK_SIZE, Recipe
from genloop_models.errors import warn
from genloop_models.families.architecture import Architecture
from genloop_models.graph.builder import Value
from genloop_models.graph.layers import (
    AsymmetricExpertMatmul,
    ExpertMatmul,
    gated_activation,
    grouped_experts,
    one_hot,
    route_tokens,
)
from genloop_models.graph.offsets import block_means

# x * sigmoid(1.702 * x) is within 0.021 of GELU everywhere.
_SIGMOID_SLOPES = {"silu": 1.0, "gelu": 1.702, "gelu_tanh": 1.702}
_INTERLEAVED, _GATE_THEN_UP = 1, 2  # Values of the `swiglu_fusion` attribute.


def warn_about_moe_fallback(model: Architecture, recipe: Recipe) -> None:
    """Warn if the provider will run a mixture of experts inexactly or slowly.

    It is inexact if the provider has to approximate GELU, and slow if the provider has to run every
    expert for every token.
    """
    experts, kernel = model.experts, recipe.for_model(model).expert_kernel
    if kernel == "swiglu_int4" and model.activation != "silu":
        warn(
            "This provider routes experts only through a sigmoid gate, so their GELU is "
            "computed as x * sigmoid(1.702 * x), which is off by at most 0.021: less than the "
            "error of their 4-bit weights. Other precisions are exact, but run every expert."
        )
    if experts and kernel == "dense":
        routes_int4 = replace(recipe, precision="int4").for_model(model).expert_kernel != "dense"
        warn(
            f"This provider cannot route {recipe.precision} experts of this size, so every token "
            f"runs all {experts.num_experts} experts instead of {experts.top_k}: the same result "
            f"for {experts.num_experts / experts.top_k:.3g} times their arithmetic and memory "
            "traffic." + (" It can route them in int4." if routes_int4 else "")
        )


class MoEBuilder:
    """Builds the ONNX nodes for one layer's mixture of experts, including the router."""

    def __init__(self, graph: TransformerBuilder, model: Architecture, layer_name: str) -> None:
        assert model.experts is not None
        self._graph = graph
        self._layer_name = layer_name
        self._activation = model.activation
        self._experts = model.experts
        self._num_experts, self._mlp_size = model.experts.num_experts, model.experts.mlp_size
        self._width = model.hidden_size
        count, size, width = self._num_experts, self._mlp_size, self._width
        declare = graph.weight_file.declare_tensor
        self._gate_up = declare(f"{layer_name}.experts.gate_up_proj", count, 2 * size, width)
        down = declare(f"{layer_name}.experts.down_proj", count, width, size)
        gains = declare(f"{layer_name}.router.per_expert_scale", count)

        def read_gains(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
            gain: Floats = gains.read(checkpoint, 0, 1)[0, np.arange(start, stop) // self._width]
            return gain[:, None]

        self._down = down.multiply_rows(read_gains)
        # The bits of the weights, if an MoE or QMoE node takes them.
        self._bits = (down.form or graph.recipe).bits

    def __call__(self, residual: Value, x: Value) -> Value:
        """Route each token, and return the weighted sum of its chosen experts' outputs.

        `residual`, the residual stream, is the router's input. `x`, the stream after an RMS norm,
        is the experts' input.
        """
        graph, logits = self._graph, self._router_logits(residual)
        kernels = {
            "grouped": self._build_grouped,
            "geglu": self._build_geglu,
            "swiglu_int4": self._build_swiglu,
            "dense": self._build_dense,
        }
        kernel, forms = graph.recipe.expert_kernel, {self._gate_up.form, self._down.form}
        if kernel == "swiglu_int4" and not forms <= {None, Q4_0}:
            kernel = "dense"  # A GGUF file may have other types in only some layers.
        return kernels[kernel](graph.cast(x, graph.dtype), logits)

    def _router_logits(self, residual: Value) -> Value:
        """Apply the router. It is never quantised, as that would change the choice of experts."""
        graph, layer, width = self._graph, self._layer_name, self._width
        declare = graph.weight_file.declare_tensor
        router = declare(f"{layer}.router.proj.weight", self._num_experts, width)
        scale = declare(f"{layer}.router.scale", width).times(width**-0.5)
        gain = graph.float_initializer(scale, graph.residual_dtype, width)
        return graph.float_matmul(graph.weighted_norm(residual, gain, is_scaled=True), router)

    def _flatten_tokens(self, x: Value, width: int) -> Value:
        return self._graph.op("Reshape", x, [-1, width])

    def _build_grouped(self, x: Value, router_logits: Value) -> Value:
        """Group the tokens by expert, and run each expert on its group with ordinary matmuls."""
        graph = self._graph

        def expert_matmul(matrices: LazyMatrix) -> ExpertMatmul | AsymmetricExpertMatmul:
            each, form = matrices.num_rows // self._num_experts, matrices.form

            def matrix(expert: int) -> LazyMatrix:
                return matrices.slice_rows(expert * each, each)

            if not (form and form.has_offsets):
                return lambda rows, expert: graph.matmul(rows, matrix(expert))

            def offsets(means: Value, expert: int) -> Value:
                offset_sums = graph.offsets_initializer(matrix(expert), transposed=True)
                return graph.op("MatMul", means, offset_sums)

            symmetric = expert_matmul(replace(matrices, form=form._replace(has_offsets=False)))
            assert not isinstance(symmetric, AsymmetricExpertMatmul)
            width, block = matrices.num_columns, form.block_size
            means = partial(block_means, graph, num_columns=width, block_size=block, rank=2)
            return AsymmetricExpertMatmul(symmetric, means, offsets)

        mixed = grouped_experts(
            graph,
            self._flatten_tokens(x, self._width),
            self._flatten_tokens(router_logits, self._num_experts),
            self._experts,
            self._activation,
            expert_matmul(self._gate_up),
            expert_matmul(self._down),
        )
        return graph.op("Reshape", mixed, graph.shape(x))

    def _build_dense(self, x: Value, router_logits: Value) -> Value:
        """Run all the experts as one wide MLP, giving zero weight to those that were not chosen."""
        graph, count, size, width = self._graph, self._num_experts, self._mlp_size, self._width
        logits = self._flatten_tokens(router_logits, count)
        weights, chosen = route_tokens(graph, logits, self._experts)
        weights = graph.op("Unsqueeze", graph.cast(weights, graph.dtype), [1])
        members = graph.cast(one_hot(graph, chosen, self._experts), graph.dtype)
        weights = graph.op("Reshape", graph.op("MatMul", weights, members), [-1, count, 1])
        both = graph.matmul(self._flatten_tokens(x, width), self._gate_up, rank=2)
        both = graph.op("Reshape", both, [-1, count, 2 * size])
        inner = gated_activation(graph, both, size, self._activation)
        inner = self._flatten_tokens(graph.op("Mul", inner, weights), count * size)

        def side_by_side(down: LazyMatrix) -> LazyMatrix:
            parts = [down.slice_rows(expert * width, width) for expert in range(count)]
            return replace(
                down,
                num_rows=width,
                num_columns=count * down.num_columns,
                read=lambda *rows: np.hstack([part.read(*rows) for part in parts]),
            )

        mixed = graph.matmul(inner, self._down.rearranged(side_by_side), rank=2)
        return graph.op("Reshape", mixed, graph.shape(x))

    def _pad_matrices(self, multiple: int, interleaved: bool) -> tuple[LazyMatrix, LazyMatrix]:
        """Return the experts' gate-and-up matrix and down matrix, padded with zeros.

        Each expert's intermediate size is rounded up to a multiple of `multiple`. If `interleaved`,
        the gate rows and the up rows alternate.
        """
        size, padding = self._mlp_size, -self._mlp_size % multiple

        def pad_halves(both: Floats) -> Floats:
            halves = np.pad(both.reshape(2, size, -1), ((0, 0), (0, padding), (0, 0)))
            return halves.swapaxes(0, 1) if interleaved else halves

        def pad_columns(down: LazyMatrix) -> LazyMatrix:
            added = down.num_columns * padding // size
            return replace(
                down,
                num_columns=down.num_columns + added,
                read=lambda *rows: np.pad(down.read(*rows), ((0, 0), (0, added))),
            )

        height = 2 * (size + padding)
        pad_rows = partial(self._map_experts, transform=pad_halves, rows_per_expert=height)
        return self._gate_up.rearranged(pad_rows), self._down.rearranged(pad_columns)

    def _build_geglu(self, x: Value, router_logits: Value) -> Value:
        gate_up, down = self._pad_matrices(GEGLU_TILE, interleaved=False)
        # Without `weights_prepacked=0`, CUDA would read the codes as its own layout.
        layout = {"weights_prepacked": 0} if self._bits else {}
        attributes = {"activation_type": "geglu", "swiglu_fusion": _GATE_THEN_UP, **layout}
        return self._build_fused(x, router_logits, gate_up, down, **attributes)

    def _build_swiglu(self, x: Value, router_logits: Value) -> Value:
        return self._build_fused(
            x,
            router_logits,
            *self._pad_matrices(QMOE_BLOCK_SIZE, interleaved=True),
            activation_type="swiglu",
            activation_alpha=_SIGMOID_SLOPES[self._activation],
            activation_beta=0.0,
            swiglu_fusion=_INTERLEAVED,
        )

    def _map_experts(
        self, gate_up: LazyMatrix, transform: Callable[[Floats], Floats], rows_per_expert: int
    ) -> LazyMatrix:
        """Return a copy of `gate_up` with `transform`, such as padding, applied to each expert.

        `gate_up` stacks the gate and up projections of all the experts. `transform` receives one
        expert's rows, and its result is reshaped to `rows_per_expert` rows.
        """
        each = 2 * self._mlp_size

        def expert(number: int) -> LazyMatrix:
            def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
                both = gate_up.read(checkpoint, number * each, (number + 1) * each)
                return transform(both).reshape(rows_per_expert, -1)[start:stop]

            return replace(gate_up, num_rows=rows_per_expert, read=read)

        return stack_rows(gate_up.name, [expert(number) for number in range(self._num_experts)])

    def _build_fused(
        self, x: Value, logits: Value, gate_up: LazyMatrix, down: LazyMatrix, **attributes: object
    ) -> Value:
        graph, bits = self._graph, self._bits
        if bits:
            attributes |= {"expert_weight_bits": bits, "block_size": QMOE_BLOCK_SIZE}
        return graph.op(
            "com.microsoft.QMoE" if bits else "com.microsoft.MoE",
            x,
            self._flatten_tokens(graph.cast(logits, graph.dtype), self._num_experts),
            *self._fused_weights(gate_up),
            None,
            *self._fused_weights(down),
            k=self._experts.top_k,
            normalize_routing_weights=1,
            **attributes,
        )

    def _fused_weights(self, matrices: LazyMatrix) -> list[Value]:
        graph, name, columns = self._graph, matrices.name, matrices.num_columns
        grid, bits = [self._num_experts, matrices.num_rows // self._num_experts], self._bits
        if not bits:
            return [graph.float_initializer(matrices, graph.dtype, *grid, columns)]
        reserve = graph.weight_file.reserve_quantized
        codes, scales = reserve(matrices, bits, QMOE_BLOCK_SIZE, graph.dtype)
        return [
            graph.weight(f"{name}.codes", codes, [*grid, columns * bits // 8]),
            graph.weight(f"{name}.scales", scales, [*grid, columns // QMOE_BLOCK_SIZE]),
        ]
