"""Builds common model layers from simple ONNX operators.

The layers are norms, gated activations, MoE experts and Gated DeltaNet's gates. onnxruntime has
fused operators for the experts and the gates. The versions here are for providers that lack them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from genloop_models.families.architecture import Activation, MoEConfig
from genloop_models.graph.builder import GraphBuilder, Value, dtype_of

DECAY_GATE = "com.microsoft.LinearAttentionGate"
GATED_NORM = "com.microsoft.GatedRMSNorm"

# Adds nodes that multiply some rows by one expert's matrix, given the rows and the expert's index.
ExpertMatmul = Callable[[Value, int], Value]


class AsymmetricExpertMatmul(NamedTuple):
    """Callbacks that build an MoE matmul for weights quantised as `integer * scale + offset`.

    For input rows `x`, `symmetric(x, expert)` computes the `integer * scale` part, and
    `offsets(means(x), expert)` computes the `offset` part. The matmul is their sum.
    """

    symmetric: ExpertMatmul  # Multiplies by the weights without their offsets.
    means: Callable[[Value], Value]  # Averages each block of the input, once for all the experts.
    offsets: ExpertMatmul  # Multiplies each mean by its block's offset times the block size.


def activate(graph: GraphBuilder, x: Value, activation: Activation) -> Value:
    if activation == "silu":
        return graph.op("Mul", x, graph.op("Sigmoid", x))
    return graph.op("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")


def gated_activation(
    graph: GraphBuilder, gate_and_up: Value, size: int, activation: Activation
) -> Value:
    gate, up = graph.split(gate_and_up, [size, size])
    return graph.op("Mul", activate(graph, gate, activation), up)


def route_tokens(
    graph: GraphBuilder, router_logits: Value, experts: MoEConfig
) -> tuple[Value, Value]:
    """Add MoE routing nodes that pick each token's best experts.

    Return the chosen experts' softmax weights and indices. Both are shaped [tokens, top_k].
    """
    best, chosen = graph.top_k(graph.cast(router_logits, np.float32), [experts.top_k])
    return graph.op("Softmax", best, axis=-1), chosen


def one_hot(graph: GraphBuilder, expert_ids: Value, experts: MoEConfig) -> Value:
    column = graph.op("Unsqueeze", expert_ids, [-1])
    return graph.op("Equal", column, list(range(experts.num_experts)))


def grouped_experts(
    graph: GraphBuilder,
    x: Value,
    router_logits: Value,
    experts: MoEConfig,
    activation: Activation,
    gate_up: ExpertMatmul | AsymmetricExpertMatmul,
    down: ExpertMatmul | AsymmetricExpertMatmul,
) -> Value:
    """Add nodes for an MoE layer that runs each expert once, on the tokens routed to that expert.

    `x` has one row for each token. `gate_up` and `down` are callbacks that add the nodes for one
    expert's projections. An expert with no tokens gets an empty input, and reads no weights.
    """

    def argsort(numbers: Value) -> Value:
        floats = graph.cast(numbers, np.float32)  # Not every provider sorts integers.
        return graph.top_k(floats, graph.shape(numbers), largest=False)[1]

    def multiply_groups(rows: Value, matmul: ExpertMatmul | AsymmetricExpertMatmul) -> Value:
        if isinstance(matmul, AsymmetricExpertMatmul):
            offsets = multiply_groups(matmul.means(rows), matmul.offsets)
            return graph.op("Add", multiply_groups(rows, matmul.symmetric), offsets)
        groups = graph.multi_output_op(experts.num_experts, "Split", rows, sizes, axis=0)
        matmuls = (matmul(group, expert) for expert, group in enumerate(groups))
        return graph.op("Concat", *matmuls, axis=0)

    routing_weights, chosen = route_tokens(graph, router_logits, experts)
    chosen = graph.op("Reshape", chosen, [-1])
    order = argsort(chosen)
    members = graph.cast(one_hot(graph, chosen, experts), np.float32)
    sizes = graph.cast(graph.op("ReduceSum", members, [0], keepdims=0), np.int64)
    rows = graph.op("Gather", x, graph.op("Div", order, experts.top_k), axis=0)
    inner = gated_activation(graph, multiply_groups(rows, gate_up), experts.mlp_size, activation)
    inverse_order = graph.op("Reshape", argsort(order), [-1, experts.top_k])
    by_token = graph.op("Gather", multiply_groups(inner, down), inverse_order, axis=0)
    routing_weights = graph.op("Unsqueeze", graph.cast(routing_weights, dtype_of(x)), [1])
    return graph.op("MatMul", routing_weights, by_token)


def decay_gate(graph: GraphBuilder, x: Value, bias: Value, scale: Value) -> Value:
    """Add nodes for Gated DeltaNet's decay gate, `softplus(x + bias) * scale`.

    The result is the log of each head's decay factor, in float32.
    """
    return graph.op("Mul", graph.op("Softplus", graph.op("Add", x, bias)), scale)


def rms_norm(graph: GraphBuilder, x: Value, weight: Value, epsilon: float) -> Value:
    """Add an RMS norm along the last axis.

    The node is a SimplifiedLayerNormalization, which more providers support than RMSNormalization.
    """
    attributes = {"axis": -1, "epsilon": epsilon, "stash_type": 1}
    return graph.op("SimplifiedLayerNormalization", x, weight, **attributes)


def norm_heads(
    graph: GraphBuilder, x: Value, weight: Value, num_heads: int, head_size: int, epsilon: float
) -> Value:
    """Apply an RMS norm to each head of `x`, which is [batch, tokens, num_heads * head_size]."""
    normed = rms_norm(graph, graph.reshape(x, 0, 0, num_heads, head_size), weight, epsilon)
    return graph.reshape(normed, 0, 0, num_heads * head_size)
