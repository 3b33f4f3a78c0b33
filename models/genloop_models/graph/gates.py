"""Builds the two gates of a Gated DeltaNet layer from standard ONNX operators, in float32.

onnxruntime has one operator for each gate. For a provider that lacks those, the converter uses
these functions, and so does the rewrite that takes such an operator apart.
"""

from genloop_models.graph.builder import Builder, Value

DECAY_GATE = "com.microsoft.LinearAttentionGate"
GATED_NORM = "com.microsoft.GatedRMSNorm"


def decay(graph: Builder, x: Value, bias: Value, scale: Value) -> Value:
    """Compute the log of each head's decay factor, as `softplus(x + bias) * scale`."""
    return graph.op("Mul", graph.op("Softplus", graph.op("Add", x, bias)), scale)


def norm_heads(
    graph: Builder, x: Value, weight: Value, heads: int, size: int, epsilon: float
) -> Value:
    """Apply an RMS norm to each head of `x`, which is shaped [batch, tokens, heads * size]."""
    apart = graph.reshape(x, 0, 0, heads, size)
    normed = graph.op(
        "SimplifiedLayerNormalization", apart, weight, axis=-1, epsilon=epsilon, stash_type=1
    )
    return graph.reshape(normed, 0, 0, heads * size)
