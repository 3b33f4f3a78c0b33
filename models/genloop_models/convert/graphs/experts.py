"""Builds Gemma 4's mixture-of-experts layers.

The conversion settings (`Recipe.experts`) choose which operators run the experts.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from genloop_models.checkpoint.safetensors import Q4_0, Checkpoint, Floats
from genloop_models.convert.graphs.blocks import ModelGraph
from genloop_models.convert.matrix import LazyMatrix, stacked
from genloop_models.convert.recipe import FUSED_BLOCK, GEGLU_TILE, Recipe
from genloop_models.errors import warn
from genloop_models.families.architecture import Architecture
from genloop_models.graph.builder import Value
from genloop_models.graph.layers import (
    ExpertMatmul,
    WithOffsets,
    gated,
    grouped_experts,
    one_hot,
    route,
)
from genloop_models.graph.offsets import block_means

# x * sigmoid(1.702 * x) is within 0.021 of GELU everywhere.
_SIGMOID_SLOPES = {"silu": 1.0, "gelu": 1.702, "gelu_tanh": 1.702}
_INTERLEAVED, _GATE_THEN_UP = 1, 2  # Values of the `swiglu_fusion` attribute.


def warn_of_costs(model: Architecture, asked: Recipe) -> None:
    """Warn if the provider will run a mixture of experts inexactly or slowly.

    The provider may approximate the experts' activation function, or may run every expert for every
    token. `asked` holds the conversion settings, before they are adapted to the model.
    """
    experts, kernel = model.experts, asked.for_model(model).experts
    if kernel == "swiglu_int4" and model.activation != "silu":
        warn(
            "This provider routes experts only through a sigmoid gate, so their GELU is "
            "computed as x * sigmoid(1.702 * x), which is off by at most 0.021: less than the "
            "error of their 4-bit weights. Other precisions are exact, but run every expert."
        )
    if experts and kernel == "dense":
        routes_int4 = replace(asked, precision="int4").for_model(model).experts != "dense"
        warn(
            f"This provider cannot route {asked.precision} experts of this size, so every token "
            f"runs all {experts.count} experts instead of {experts.routed}: the same result for "
            f"{experts.count / experts.routed:.3g} times their arithmetic and memory traffic."
            + (" It can route them in int4." if routes_int4 else "")
        )


class RoutedExperts:
    """Builds the ONNX nodes for one layer's mixture of experts, including the router."""

    def __init__(self, graph: ModelGraph, model: Architecture, layer: str) -> None:
        assert model.experts is not None
        self._graph = graph
        self._layer = layer
        self._activation = model.activation
        self._experts = model.experts
        self._count, self._size = model.experts.count, model.experts.size
        self._width = model.hidden_size
        source = graph.weights.source
        self._gate_up = source(
            f"{layer}.experts.gate_up_proj", self._count, 2 * self._size, self._width
        )
        down = source(f"{layer}.experts.down_proj", self._count, self._width, self._size)
        gains = source(f"{layer}.router.per_expert_scale", self._count)

        def read_gains(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
            gain: Floats = gains.read(checkpoint, 0, 1)[0, np.arange(start, stop) // self._width]
            return gain[:, None]

        self._down = down.rows_times(read_gains)
        # The bits of the weights, if an MoE or QMoE node takes them.
        self._bits = (down.form or graph.recipe).bits

    def __call__(self, residual: Value, x: Value) -> Value:
        """Return the weighted sum of the chosen experts' outputs.

        `residual` is the residual stream, which is the router's input. `x` is the normalised
        residual stream, which is the experts' input.
        """
        graph, scores = self._graph, self._scores(residual)
        kernels = {
            "grouped": self._grouped,
            "geglu": self._geglu,
            "swiglu_int4": self._swiglu,
            "dense": self._dense,
        }
        kernel, forms = graph.recipe.experts, {self._gate_up.form, self._down.form}
        if kernel == "swiglu_int4" and not forms <= {None, Q4_0}:
            kernel = "dense"  # A GGUF file may have other types in only some layers.
        return kernels[kernel](graph.cast(x, graph.dtype), scores)

    def _scores(self, residual: Value) -> Value:
        """Return the router's logits.

        The router's matrix is never quantised, since that would change which experts are chosen.
        """
        graph, layer, width = self._graph, self._layer, self._width
        router = graph.weights.source(f"{layer}.router.proj.weight", self._count, width)
        scale = graph.weights.source(f"{layer}.router.scale", width).times(width**-0.5)
        gain = graph.floats(scale, graph.residual_dtype, width)
        return graph.float_matmul(graph.weighted_norm(residual, gain, of_residual=True), router)

    def _by_token(self, x: Value, width: int) -> Value:
        return self._graph.op("Reshape", x, [-1, width])

    def _grouped(self, x: Value, scores: Value) -> Value:
        """Run each expert on only the tokens that are routed to that expert.

        The tokens are sorted by expert, using only standard ONNX operators. `scores` holds the
        router's logits.
        """
        graph = self._graph

        def expert_matmul(matrices: LazyMatrix) -> ExpertMatmul | WithOffsets:
            each, form = matrices.rows // self._count, matrices.form
            if not (form and form.has_offsets):
                return lambda rows, expert: graph.matmul(rows, matrices.part(expert * each, each))

            def offsets(means: Value, expert: int) -> Value:
                totals = graph.offsets(matrices.part(expert * each, each), transposed=True)
                return graph.op("MatMul", means, totals)

            symmetric = expert_matmul(replace(matrices, form=form._replace(has_offsets=False)))
            assert not isinstance(symmetric, WithOffsets)
            means = partial(block_means, graph, columns=matrices.columns, block=form.block, rank=2)
            return WithOffsets(symmetric, means, offsets)

        mixed = grouped_experts(
            graph,
            self._by_token(x, self._width),
            self._by_token(scores, self._count),
            self._experts,
            self._activation,
            expert_matmul(self._gate_up),
            expert_matmul(self._down),
        )
        return graph.op("Reshape", mixed, graph.shape(x))

    def _dense(self, x: Value, scores: Value) -> Value:
        """Run all the experts as one wide MLP.

        An expert that the router did not choose gets a weight of zero. `scores` holds the router's
        logits.
        """
        graph, count, size, width = self._graph, self._count, self._size, self._width
        shares, chosen = route(graph, self._by_token(scores, count), self._experts)
        shares = graph.op("Unsqueeze", graph.cast(shares, graph.dtype), [1])
        members = graph.cast(one_hot(graph, chosen, self._experts), graph.dtype)
        shares = graph.op("Reshape", graph.op("MatMul", shares, members), [-1, count, 1])
        both = graph.matmul(self._by_token(x, width), self._gate_up, rank=2)
        inner = gated(
            graph, graph.op("Reshape", both, [-1, count, 2 * size]), size, self._activation
        )
        inner = self._by_token(graph.op("Mul", inner, shares), count * size)

        def side_by_side(down: LazyMatrix) -> LazyMatrix:
            parts = [down.part(expert * width, width) for expert in range(count)]
            return replace(
                down,
                rows=width,
                columns=count * down.columns,
                read=lambda *rows: np.hstack([part.read(*rows) for part in parts]),
            )

        mixed = graph.matmul(inner, self._down.rearranged(side_by_side), rank=2)
        return graph.op("Reshape", mixed, graph.shape(x))

    def _padded(self, multiple: int, interleaved: bool) -> tuple[LazyMatrix, LazyMatrix]:
        """Return the experts' gate-and-up matrix and down matrix, padded with zeros.

        Each expert's intermediate size is rounded up to a multiple of `multiple`. If `interleaved`,
        the gate rows and the up rows alternate.
        """
        size, padding = self._size, -self._size % multiple

        def pad_halves(both: Floats) -> Floats:
            halves = np.pad(both.reshape(2, size, -1), ((0, 0), (0, padding), (0, 0)))
            return halves.swapaxes(0, 1) if interleaved else halves

        def pad_columns(down: LazyMatrix) -> LazyMatrix:
            added = down.columns * padding // size
            return replace(
                down,
                columns=down.columns + added,
                read=lambda *rows: np.pad(down.read(*rows), ((0, 0), (0, added))),
            )

        pad_rows = partial(self._each_expert, change=pad_halves, rows=2 * (size + padding))
        return self._gate_up.rearranged(pad_rows), self._down.rearranged(pad_columns)

    def _geglu(self, x: Value, scores: Value) -> Value:
        gate_up, down = self._padded(GEGLU_TILE, interleaved=False)
        # Without `weights_prepacked=0`, CUDA would read the codes as its own layout.
        layout = {"weights_prepacked": 0} if self._bits else {}
        return self._fused(
            x, scores, gate_up, down, activation_type="geglu", swiglu_fusion=_GATE_THEN_UP, **layout
        )

    def _swiglu(self, x: Value, scores: Value) -> Value:
        return self._fused(
            x,
            scores,
            *self._padded(FUSED_BLOCK, interleaved=True),
            activation_type="swiglu",
            activation_alpha=_SIGMOID_SLOPES[self._activation],
            activation_beta=0.0,
            swiglu_fusion=_INTERLEAVED,
        )

    def _each_expert(
        self, gate_up: LazyMatrix, change: Callable[[Floats], Floats], rows: int
    ) -> LazyMatrix:
        """Apply `change` to each expert's rows of `gate_up`, and stack the results.

        `rows` is the number of rows that one expert has after the change.
        """
        each = 2 * self._size

        def expert(number: int) -> LazyMatrix:
            def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
                both = gate_up.read(checkpoint, number * each, (number + 1) * each)
                return change(both).reshape(rows, -1)[start:stop]

            return replace(gate_up, rows=rows, read=read)

        return stacked(gate_up.name, [expert(number) for number in range(self._count)])

    def _fused(
        self, x: Value, scores: Value, gate_up: LazyMatrix, down: LazyMatrix, **attributes: object
    ) -> Value:
        graph, bits = self._graph, self._bits
        if bits:
            attributes |= {"expert_weight_bits": bits, "block_size": FUSED_BLOCK}
        return graph.op(
            "com.microsoft.QMoE" if bits else "com.microsoft.MoE",
            x,
            self._by_token(graph.cast(scores, graph.dtype), self._count),
            *self._fused_weights(gate_up),
            None,
            *self._fused_weights(down),
            k=self._experts.routed,
            normalize_routing_weights=1,
            **attributes,
        )

    def _fused_weights(self, matrices: LazyMatrix) -> list[Value]:
        graph, name, columns = self._graph, matrices.name, matrices.columns
        grid, bits = [self._count, matrices.rows // self._count], self._bits
        if not bits:
            return [graph.floats(matrices, graph.dtype, *grid, columns)]
        codes, scales = graph.weights.quantized(matrices, bits, FUSED_BLOCK, graph.dtype)
        return [
            graph.weight(f"{name}.codes", codes, [*grid, columns * bits // 8]),
            graph.weight(f"{name}.scales", scales, [*grid, columns // FUSED_BLOCK]),
        ]
