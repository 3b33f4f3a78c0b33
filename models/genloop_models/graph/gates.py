"""The two gates of a gated delta rule, spelt out in standard operators.

onnxruntime has a fused operator for each. For a provider that lacks those, the converter builds
with these, and so does the rewrite that takes a fused node apart. All values are float32.
"""

from genloop_models.graph.builder import Builder, Value

DECAY_GATE = "com.microsoft.LinearAttentionGate"
GATED_NORM = "com.microsoft.GatedRMSNorm"


def decay(graph: Builder, x: Value, bias: Value, scale: Value) -> Value:
    """The logarithm of the share of its state that each head keeps."""
    return graph.op("Mul", graph.op("Softplus", graph.op("Add", x, bias)), scale)


def norm_heads(
    graph: Builder, x: Value, weight: Value, heads: int, size: int, epsilon: float
) -> Value:
    """The RMS norm of each head of [batch, tokens, heads * size]."""
    apart = graph.reshape(x, 0, 0, heads, size)
    normed = graph.op(
        "SimplifiedLayerNormalization", apart, weight, axis=-1, epsilon=epsilon, stash_type=1
    )
    return graph.reshape(normed, 0, 0, heads * size)
