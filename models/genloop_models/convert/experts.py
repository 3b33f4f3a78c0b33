"""Gemma 4's routed experts, in the best form that a provider can run.

onnxruntime's fused operators have GELU experts only on CUDA, and only in recent versions.
"""

from dataclasses import replace

import numpy as np

from genloop_models.capabilities import ExpertKernel
from genloop_models.convert.blocks import Blocks
from genloop_models.convert.checkpoint import Checkpoint, Floats
from genloop_models.convert.graph import Value
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import Matrix, stacked
from genloop_models.errors import warn
from genloop_models.families.architecture import Architecture

_FUSED_BLOCK = 32
# x * sigmoid(1.702 * x) is within 0.021 of GELU everywhere.
_SIGMOID_SLOPES = {"silu": 1.0, "gelu": 1.702, "gelu_tanh": 1.702}


def choose_kernel(model: Architecture, recipe: Recipe) -> ExpertKernel:
    """The kernel for this model's experts, with a warning of what it costs."""
    experts = model.experts
    if experts is None or recipe.experts == "grouped":
        return recipe.experts
    fusable = recipe.experts == "swiglu_int4" and not (
        model.hidden_size % _FUSED_BLOCK or experts.size % _FUSED_BLOCK
    )
    if fusable and recipe.bits == 4:
        if model.activation != "silu":
            warn(
                "This provider routes experts only through a sigmoid gate, so their GELU is "
                "computed as x * sigmoid(1.702 * x), which is off by at most 0.021: less than the "
                "error of their 4-bit weights. Other precisions are exact, but run every expert."
            )
        return "swiglu_int4"
    warn(
        f"This provider cannot route {recipe.precision} experts of this size, so every token runs "
        f"all {experts.count} experts instead of {experts.routed}: the same result for "
        f"{experts.count / experts.routed:.3g} times their arithmetic and memory traffic."
        + (" It can route them in int4." if fusable else "")
    )
    return "dense"


class RoutedExperts:
    """One layer's experts."""

    def __init__(self, graph: Blocks, model: Architecture, layer: str) -> None:
        assert model.experts is not None
        self._graph = graph
        self._layer = layer
        self._activation = model.activation
        self._count, self._routed = model.experts.count, model.experts.routed
        self._size, self._width = model.experts.size, model.hidden_size
        source = graph.weights.source
        self._gate_up = source(
            f"{layer}.experts.gate_up_proj", self._count, 2 * self._size, self._width
        )
        down = source(f"{layer}.experts.down_proj", self._count, self._width, self._size)
        gains = source(f"{layer}.router.per_expert_scale", self._count)

        def read_with_gains(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
            gain: Floats = gains.read(checkpoint, 0, 1)[0, np.arange(start, stop) // self._width]
            return down.read(checkpoint, start, stop) * gain[:, None]

        self._down = replace(down, read=read_with_gains)

    def __call__(self, stream: Value) -> Value:
        graph, layer, width = self._graph, self._layer, self._width
        tokens = graph.op("Reshape", stream, [-1, width])
        # The router stays in float32: rounding there changes which experts are chosen.
        scale = graph.vector(f"{layer}.router.scale", width, factor=width**-0.5)
        router = graph.weights.source(f"{layer}.router.proj.weight", self._count, width)
        scores = graph.float_matmul(graph.weighted_norm(tokens, scale), router)
        x = graph.norm(tokens, f"{layer}.pre_feedforward_layernorm_2", width)
        kernels = {"grouped": self._grouped, "swiglu_int4": self._fused, "dense": self._dense}
        mixed = kernels[graph.recipe.experts](graph.cast(x, graph.dtype), scores)
        return graph.op("Reshape", mixed, graph.shape(stream))

    def _route(self, scores: Value) -> tuple[Value, Value]:
        """Each token's shares [T, routed], and the experts that get them."""
        best, chosen = self._graph.top_k(scores, [self._routed])
        shares = self._graph.op("Softmax", best, axis=-1)
        return self._graph.cast(shares, self._graph.dtype), chosen

    def _one_hot(self, chosen: Value) -> Value:
        experts = self._graph.op("Unsqueeze", chosen, [-1])
        return self._graph.op("Equal", experts, list(range(self._count)))

    def _grouped(self, x: Value, scores: Value) -> Value:
        """Sort the tokens by expert and multiply each group. An empty group reads no weights."""
        graph = self._graph
        shares, chosen = self._route(scores)
        chosen = graph.op("Reshape", chosen, [-1])
        order = self._argsort(chosen)
        members = graph.cast(self._one_hot(chosen), np.float32)
        sizes = graph.cast(graph.op("ReduceSum", members, [0], keepdims=0), np.int64)
        rows = graph.op("Gather", x, graph.op("Div", order, self._routed), axis=0)
        both = self._multiply_groups(rows, sizes, self._gate_up)
        inner = graph.gated(both, self._size, self._activation)
        results = self._multiply_groups(inner, sizes, self._down)
        places = graph.op("Reshape", self._argsort(order), [-1, self._routed])
        by_token = graph.op("Gather", results, places, axis=0)
        return graph.op("MatMul", graph.op("Unsqueeze", shares, [1]), by_token)

    def _argsort(self, numbers: Value) -> Value:
        floats = self._graph.cast(numbers, np.float32)  # Not every provider sorts integers.
        return self._graph.top_k(floats, self._graph.shape(numbers), largest=False)[1]

    def _multiply_groups(self, rows: Value, sizes: Value, matrices: Matrix) -> Value:
        graph, outputs = self._graph, matrices.rows // self._count
        groups = graph.ops(self._count, "Split", rows, sizes, axis=0)
        products = (
            graph.matmul(group, matrices.part(expert * outputs, outputs))
            for expert, group in enumerate(groups)
        )
        return graph.op("Concat", *products, axis=0)

    def _dense(self, x: Value, scores: Value) -> Value:
        """All the experts as one wide MLP, in which those not chosen have a share of zero."""
        graph, count, size, width = self._graph, self._count, self._size, self._width
        shares, chosen = self._route(scores)
        one_hot = graph.cast(self._one_hot(chosen), graph.dtype)
        shares = graph.op("MatMul", graph.op("Unsqueeze", shares, [1]), one_hot)
        both = graph.op("Reshape", graph.matmul(x, self._gate_up), [-1, count, 2 * size])
        inner = graph.gated(both, size, self._activation)
        inner = graph.op("Mul", inner, graph.op("Reshape", shares, [-1, count, 1]))
        parts = [self._down.part(expert * width, width) for expert in range(count)]
        side_by_side = Matrix(
            self._down.name,
            width,
            count * size,
            lambda *rows: np.hstack([part.read(*rows) for part in parts]),
        )
        return graph.matmul(graph.op("Reshape", inner, [-1, count * size]), side_by_side)

    def _fused(self, x: Value, scores: Value) -> Value:
        graph, rows = self._graph, 2 * self._size
        experts = [
            self._interleaved(self._gate_up.part(e * rows, rows)) for e in range(self._count)
        ]
        return graph.op(
            "com.microsoft.QMoE",
            x,
            graph.cast(scores, graph.dtype),
            *self._fused_weights(stacked(self._gate_up.name, experts)),
            None,
            *self._fused_weights(self._down),
            k=self._routed,
            normalize_routing_weights=1,
            activation_type="swiglu",
            activation_alpha=_SIGMOID_SLOPES[self._activation],
            activation_beta=0.0,
            swiglu_fusion=1,
            expert_weight_bits=4,
            block_size=_FUSED_BLOCK,
        )

    def _interleaved(self, gate_then_up: Matrix) -> Matrix:
        def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
            halves = gate_then_up.read(checkpoint, 0, gate_then_up.rows).reshape(2, self._size, -1)
            return halves.swapaxes(0, 1).reshape(gate_then_up.rows, -1)[start:stop]

        return replace(gate_then_up, read=read)

    def _fused_weights(self, matrices: Matrix) -> tuple[Value, Value]:
        graph, name, columns = self._graph, matrices.name, matrices.columns
        codes, scales = graph.weights.quantized(matrices, 4, _FUSED_BLOCK, graph.dtype)
        grid = [self._count, matrices.rows // self._count]
        return (
            graph.weight(f"{name}.codes", codes, [*grid, columns // 2]),
            graph.weight(f"{name}.scales", scales, [*grid, columns // _FUSED_BLOCK]),
        )
