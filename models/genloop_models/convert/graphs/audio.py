"""Builds Gemma 4's audio encoders, which turn a clip's frames into one embedding per audio token.

The graph takes a single clip with no padding, so it needs no mask.
"""

import math

import numpy as np
from numpy.typing import NDArray

from genloop_models.checkpoint.safetensors import Checkpoint, Floats
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.families.architecture import Architecture, Conformer, SampleProjection
from genloop_models.graph.builder import Value
from genloop_models.graph.layers import activate, rms_norm

PROJECTION = "embed_audio.embedding_projection"

_FIXED_EPSILON = 1e-6  # Most conformer norms use this, whatever the configuration says.
_LONGEST_PERIOD = 10_000  # The longest period of the relative position encoding's sinusoids.
_MASKED_SCORE = -1e9
_DEFAULT_ACTIVATION_LIMIT = 1e10  # As published. Only a lower limit gets a Clip node.


def build_audio(
    graph: TransformerBuilder, model: Architecture, encoder: Conformer | SampleProjection
) -> None:
    frames = graph.input("input_features", np.float32, [1, "frames", encoder.feature_size])
    if isinstance(encoder, Conformer):
        rows, width = _ConformerBuilder(graph, encoder, frames).encode(), encoder.output_size
    else:
        rows, width = frames, encoder.feature_size
    graph.scope = "embed_audio"
    normed = graph.norm(graph.cast(rows, np.float32), None, width)
    features = graph.linear(normed, width, {PROJECTION: model.hidden_size})
    flat = graph.reshape(features, -1, model.hidden_size)
    graph.output("audio_features", flat, ["audio_tokens", model.hidden_size])


class _ConformerBuilder:
    """Builds the ONNX nodes of a Conformer audio encoder.

    The linear layers run in the conversion's float type. Everything else runs in float32.
    """

    def __init__(self, graph: TransformerBuilder, conformer: Conformer, frames: Value) -> None:
        self._graph = graph
        self._conformer = conformer
        self._width = conformer.hidden_size
        self._subsampled = self._subsample(frames)
        # The query's index less the key's, for each key that a query attends to.
        self._distances = np.arange(conformer.left_context, -conformer.right_context - 1, -1)
        self._neighbours, self._bias = self._neighbours_and_bias()

    def encode(self) -> Value:
        graph, conformer, x = self._graph, self._conformer, self._subsampled
        for index in range(conformer.num_layers):
            name = graph.scope = f"audio_tower.layers.{index}"
            x = graph.op("Add", x, self._feed_forward(x, f"{name}.feed_forward1"))
            attended = self._attend(self._norm(x, f"{name}.norm_pre_attn"), f"{name}.self_attn")
            x = graph.op("Add", x, self._norm(attended, f"{name}.norm_post_attn"))
            x = graph.op("Add", x, self._convolve(x, f"{name}.lconv1d"))
            x = graph.op("Add", x, self._feed_forward(x, f"{name}.feed_forward2"))
            x = self._norm(x, f"{name}.norm_out")
        outputs = {"audio_tower.output_proj": conformer.output_size}
        return graph.linear(x, self._width, outputs, bias=True)

    def _subsample(self, frames: Value) -> Value:
        """Apply two convolutions, each of which halves time and frequency, then a projection."""
        graph, conformer = self._graph, self._conformer
        name = graph.scope = "audio_tower.subsample_conv_projection"
        x, inputs = graph.op("Unsqueeze", frames, [1]), 1
        for index, channels in enumerate(conformer.subsampling_channels):
            if index:
                x = graph.op("Transpose", x, perm=[0, 3, 1, 2])
            kernel = self._tensor(f"{name}.layer{index}.conv.weight", channels, inputs, 3, 3)
            x = graph.op("Conv", x, kernel, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
            x = graph.op("Transpose", x, perm=[0, 2, 3, 1])
            gain = self._tensor(f"{name}.layer{index}.norm.weight", channels)
            x = graph.op("LayerNormalization", x, gain, axis=-1, epsilon=conformer.norm_epsilon)
            x, inputs = graph.op("Relu", x), channels
        size = conformer.feature_size // 4 * inputs
        declare = graph.weight_file.declare_tensor
        weight = declare(f"{name}.input_proj_linear.weight", self._width, size)
        return graph.float_matmul(graph.reshape(x, 1, -1, size), weight)

    def _neighbours_and_bias(self) -> tuple[Value, Value]:
        """Return the indices of the frames that each frame attends to, and an attention bias.

        The indices are [frames, neighbours]. The bias is [frames, 1, 1, neighbours], and masks the
        neighbours that lie outside the clip.
        """
        graph = self._graph
        count = graph.op("Gather", graph.shape(self._subsampled), 1, axis=0)
        own = graph.op("Unsqueeze", graph.op("Range", 0, count, 1), [1])
        wanted = graph.op("Sub", own, graph.constant(self._distances))
        nearest = graph.op("Min", graph.op("Max", wanted, 0), graph.op("Sub", count, 1))
        fills = (graph.constant(fill, np.float32) for fill in (0, _MASKED_SCORE))
        bias = graph.op("Where", graph.op("Equal", wanted, nearest), *fills)
        return nearest, graph.op("Unsqueeze", bias, [1, 2])

    def _attend(self, x: Value, name: str) -> Value:
        """Apply local self-attention over the audio frames.

        Each frame attends to about a dozen neighbours, so only those keys and values are gathered.
        """
        graph, conformer, width = self._graph, self._conformer, self._width
        heads, head, seen = conformer.heads, width // conformer.heads, len(self._distances)

        def gathered(projection: str) -> Value:
            rows = graph.reshape(self._linear(x, f"{name}.{projection}", width, width), -1, width)
            return graph.op("Gather", rows, self._neighbours, axis=0)

        def by_head(rows: Value, order: list[int]) -> Value:
            return graph.op("Transpose", graph.reshape(rows, -1, seen, heads, head), perm=order)

        queries = self._linear(x, f"{name}.q_proj", width, width)
        queries = graph.op("Mul", queries, self._query_scales(name))
        keys = graph.scaled(gathered("k_proj"), math.log2(1 + math.e))
        keys = by_head(graph.op("Add", keys, self._relative_position_keys(name)), [0, 2, 3, 1])
        scores = graph.op("MatMul", graph.reshape(queries, -1, heads, 1, head), keys)
        cap = conformer.score_cap
        scores = graph.scaled(graph.op("Tanh", graph.scaled(scores, 1 / cap)), cap)
        probs = graph.op("Softmax", graph.op("Add", scores, self._bias), axis=-1)
        mixed = graph.op("MatMul", probs, by_head(gathered("v_proj"), [0, 2, 1, 3]))
        return self._linear(graph.reshape(mixed, 1, -1, width), f"{name}.post", width, width)

    def _query_scales(self, name: str) -> Value:
        """Return the learned vector by which the attention module `name` multiplies its queries."""
        graph, heads = self._graph, self._conformer.heads
        head = self._width // heads
        source = graph.weight_file.declare_tensor(f"{name}.per_dim_scale", head)

        def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
            softplus = np.logaddexp(0, source.read(checkpoint, start, stop))
            return np.tile(softplus * head**-0.5 / math.log(2), heads).astype(np.float32)

        matrix = LazyMatrix(source.name, 1, self._width, read)
        return graph.float_initializer(matrix, np.float32, self._width)

    def _relative_position_keys(self, name: str) -> Value:
        """Return the relative position embeddings that attention module `name` adds to its keys.

        There is one row for each query-to-key distance in the attention window. The rows do not
        depend on the audio, so they are computed during conversion.
        """
        graph, width, codes = self._graph, self._width, self._relative_position_encoding()
        source = graph.weight_file.declare_tensor(f"{name}.relative_k_proj.weight", width, width)

        def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
            return codes[start:stop] @ source.read(checkpoint, 0, width).T

        matrix = LazyMatrix(source.name, len(codes), width, read)
        return graph.float_initializer(matrix, np.float32, len(codes), width)

    def _relative_position_encoding(self) -> NDArray[np.float32]:
        """Return a sinusoidal encoding of each query-to-key distance in the attention window.

        Each distance gets one row: its sines, then its cosines.
        """
        positions = (self._distances + self._conformer.distance_offset)[:, None]
        angles = positions * np.geomspace(1, 1 / _LONGEST_PERIOD, self._width // 2)
        codes = np.hstack([np.sin(angles), np.cos(angles)])
        return np.where(positions >= 0, codes, 0).astype(np.float32)

    def _feed_forward(self, x: Value, name: str) -> Value:
        graph, conformer, width = self._graph, self._conformer, self._width
        x = self._norm(x, f"{name}.pre_layer_norm")
        x = self._linear(x, f"{name}.ffw_layer_1", width, 4 * width)
        x = activate(graph, x, conformer.activation)
        x = self._linear(x, f"{name}.ffw_layer_2", 4 * width, width)
        return graph.scaled(self._norm(x, f"{name}.post_layer_norm"), conformer.residual_weight)

    def _convolve(self, x: Value, name: str) -> Value:
        """Apply the convolution block: a gated projection, then a causal depthwise convolution."""
        graph, conformer, width = self._graph, self._conformer, self._width
        size, epsilon = conformer.kernel_size, conformer.norm_epsilon
        x = self._norm(x, f"{name}.pre_layer_norm", epsilon, is_clamped=False)
        both = self._linear(x, f"{name}.linear_start", width, 2 * width)
        values, gates = graph.split(both, [width, width])
        x = graph.op("Mul", values, graph.op("Sigmoid", gates))
        kernel = self._tensor(f"{name}.depthwise_conv1d.weight", width, 1, size)
        # The `hip` provider's Conv cannot pad one end alone, and onnxruntime folds a Pad into it.
        if size > 1:
            silence = graph.constant(np.zeros((1, size - 1, width)), np.float32)
            x = graph.op("Concat", silence, x, axis=1)
        x = graph.op("Transpose", x, perm=[0, 2, 1])
        x = graph.op("Conv", x, kernel, kernel_shape=[size], group=width)
        x = self._norm(graph.op("Transpose", x, perm=[0, 2, 1]), f"{name}.conv_norm", epsilon)
        x = activate(graph, x, conformer.activation)
        return self._linear(x, f"{name}.linear_end", width, width)

    def _linear(self, x: Value, name: str, in_features: int, out_features: int) -> Value:
        y = self._graph.clipped_linear(x, name, in_features, out_features, self._conformer.clipped)
        return self._graph.cast(y, np.float32)

    def _norm(
        self, x: Value, name: str, epsilon: float = _FIXED_EPSILON, is_clamped: bool = True
    ) -> Value:
        graph, limit = self._graph, self._conformer.activation_limit
        if is_clamped and limit < _DEFAULT_ACTIVATION_LIMIT:
            x = graph.op("Clip", x, *(graph.constant(b, np.float32) for b in (-limit, limit)))
        return rms_norm(graph, x, self._tensor(f"{name}.weight", self._width), epsilon)

    def _tensor(self, name: str, *shape: int) -> Value:
        matrix = self._graph.weight_file.declare_tensor(name, *shape)
        return self._graph.float_initializer(matrix, np.float32, *shape)
