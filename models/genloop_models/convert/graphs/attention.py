"""Builds a decoder's attention layers, with their KV cache inputs and outputs.

genloop optimises a graph at load time by matching the node patterns that common ONNX exporters
emit. This module emits the same patterns, so that its graphs are optimised too.
"""

from functools import cached_property

import ml_dtypes
import numpy as np

from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.graph import BATCH, TOKENS
from genloop_models.convert.graphs.rotary import RotaryBuilder
from genloop_models.families.architecture import Architecture, DecoderLayer
from genloop_models.graph.builder import Value

_PAST, _TOTAL = "past_sequence_len", "total_sequence_len"
_Pair = tuple[Value, Value]


class AttentionBuilder:
    """Builds a decoder's attention layers, one layer per call.

    The layers share their masks and RoPE angles. They normally use GroupQueryAttention. If image
    tokens attend bidirectionally, the layers use ONNX's `Attention` with an explicit mask instead.
    """

    def __init__(self, graph: TransformerBuilder, model: Architecture, prefix: str = "") -> None:
        self._prefix = prefix  # The text before `layers` in the weights' names.
        self._graph = graph
        self._model = model
        self._mask = graph.input("attention_mask", np.int64, [BATCH, _TOTAL])
        self._uses_explicit_mask = bool(model.images and model.images.bidirectional)
        # Given Q, K and V as one tensor, GroupQueryAttention splits and rotates them by itself.
        self._packed_qkv = not model.qk_norm and all(x.head_size % 16 == 0 for x in model.layers)
        if self._uses_explicit_mask:
            self._ids = graph.input("input_ids", np.int64, [BATCH, TOKENS])
        self._rotary = RotaryBuilder(graph, model.context_length)
        self._biases: dict[int | None, Value] = {}
        self._presents: dict[int, _Pair] = {}

    def __call__(self, x: Value, index: int) -> Value:
        graph, model, layer = self._graph, self._model, self._model.layers[index]
        name = f"{self._prefix}layers.{index}.self_attn"
        sizes = {f"{name}.q_proj": model.heads * layer.head_size * (1 + model.output_gate)}
        if layer.donor is None:
            for projection in ("k_proj",) if layer.values_from_keys else ("k_proj", "v_proj"):
                sizes[f"{name}.{projection}"] = layer.kv_heads * layer.head_size
        runs, widths, gate = graph.group_by_form(sizes), list(sizes.values()), None
        qkv = [graph.linear(x, model.hidden_size, run, model.qkv_bias) for run in runs]
        if runs[1:] or not self._packed_qkv:
            parts = (graph.split(y, list(run.values())) for y, run in zip(qkv, runs, strict=True))
            qkv = [part for own in parts for part in own]
        if not self._packed_qkv:
            if model.output_gate:
                widths[0] //= 2
                qkv[0], gate = self._queries_and_gates(qkv[0], layer.head_size)
            qkv = self._apply_norm_and_rope(qkv, widths, name, layer)
        attend = self._attend_masked if self._uses_explicit_mask else self._attend_gqa
        mixed = attend(qkv, index)
        if gate:
            mixed = graph.op("Mul", mixed, graph.op("Sigmoid", gate))
        outputs = {f"{name}.o_proj": model.hidden_size}
        return graph.linear(mixed, model.heads * layer.head_size, outputs, model.output_bias)

    def _queries_and_gates(self, q_and_gate: Value, head_size: int) -> list[Value]:
        graph, heads = self._graph, self._model.heads
        halves = graph.split(graph.reshape(q_and_gate, 0, 0, heads, 2 * head_size), [head_size] * 2)
        return [graph.reshape(half, 0, 0, heads * head_size) for half in halves]

    def _apply_norm_and_rope(
        self, qkv: list[Value], widths: list[int], name: str, layer: DecoderLayer
    ) -> list[Value]:
        """Apply the per-head norms and RoPE to a layer's Q, K and V projections.

        Return [Q, K, V], or only [Q] for a layer that shares another layer's KV cache.
        """
        graph, model, head = self._graph, self._model, layer.head_size
        turned = 2 * len(layer.rope.frequencies)
        partly = {"rotary_embedding_dim": turned} if turned < head else {}
        if layer.values_from_keys and layer.donor is None:
            qkv, widths = [*qkv, qkv[1]], [*widths, widths[1]]
        prepared = []
        for part, size, letter in zip(qkv, widths, "qkv", strict=False):
            if letter == "v" and model.value_norm:
                part = self._norm_heads(part, None, size, head)
            if letter != "v" and model.qk_norm:
                part = self._norm_heads(part, f"{name}.{letter}_norm", size, head)
            if letter != "v":
                angles = self._rotary.token_cos_sin(layer.rope)
                part = graph.op("RotaryEmbedding", part, *angles, num_heads=size // head, **partly)
            prepared.append(part)
        return prepared

    def _norm_heads(self, x: Value, name: str | None, width: int, head_size: int) -> Value:
        heads = self._graph.op("Reshape", x, [0, 0, width // head_size, head_size])
        return self._graph.op("Reshape", self._graph.norm(heads, name, head_size), [0, 0, width])

    def _add_past_inputs(self, index: int) -> list[Value]:
        layer = self._model.layers[index]
        shape = (BATCH, layer.kv_heads, _PAST, layer.head_size)
        return [
            self._graph.input(f"past_key_values.{index}.{kind}", self._graph.dtype, shape)
            for kind in ("key", "value")
        ]

    def _add_present_outputs(self, index: int, keys: Value, values: Value) -> None:
        layer = self._model.layers[index]
        shape = (BATCH, layer.kv_heads, _TOTAL, layer.head_size)
        self._graph.output(f"present.{index}.key", keys, shape)
        self._graph.output(f"present.{index}.value", values, shape)
        self._presents[index] = keys, values

    def _attend_gqa(self, qkv: list[Value], index: int) -> Value:
        graph, layer = self._graph, self._model.layers[index]
        operands: list[Value | None]
        if layer.donor is not None:
            no_rows = graph.constant([0, layer.kv_heads * layer.head_size])
            shape = graph.op("Concat", graph.shape(self._mask, 0), no_rows, axis=0)
            nothing = graph.zeros(shape, graph.dtype)
            operands = [qkv[0], nothing, nothing, *self._presents[layer.donor], *self._gqa_lengths]
        elif self._packed_qkv:
            tables = self._rotary.full_tables(layer.rope)
            past = self._add_past_inputs(index)
            operands = [*[*qkv, None, None][:3], *past, *self._gqa_lengths, *tables]
        else:
            operands = [*qkv, *self._add_past_inputs(index), *self._gqa_lengths]
        mixed, keys, values = graph.multi_output_op(
            3,
            "com.microsoft.GroupQueryAttention",
            *operands,
            num_heads=self._model.heads,
            kv_num_heads=layer.kv_heads,
            scale=self._model.attention_scale,
            local_window_size=layer.window or -1,
            do_rotary=int(self._packed_qkv),
        )
        if layer.donor is None:
            self._add_present_outputs(index, keys, values)
        return mixed

    @cached_property
    def _gqa_lengths(self) -> _Pair:
        """Return GroupQueryAttention's inputs `seqlens_k` and `total_sequence_length`.

        `seqlens_k` is the length of each sequence in the batch, minus 1.
        """
        graph = self._graph
        last = graph.op("Sub", graph.op("ReduceSum", self._mask, [1], keepdims=0), 1)
        total = graph.op("Gather", graph.shape(self._mask), 1, axis=0)
        return graph.cast(last, np.int32), graph.cast(total, np.int32)

    def _attend_masked(self, qkv: list[Value], index: int) -> Value:
        graph, layer = self._graph, self._model.layers[index]
        attributes = {
            "q_num_heads": self._model.heads,
            "kv_num_heads": layer.kv_heads,
            "scale": self._model.attention_scale,
            "is_causal": 0,
        }
        bias = self._attention_bias(layer.window)
        if layer.donor is None:
            past = self._add_past_inputs(index)
            mixed, *present = graph.multi_output_op(3, "Attention", *qkv, bias, *past, **attributes)
            self._add_present_outputs(index, *present)
            return mixed
        flat = [0, 0, layer.kv_heads * layer.head_size]
        keys, values = (
            graph.op("Reshape", graph.op("Transpose", cache, perm=[0, 2, 1, 3]), flat)
            for cache in self._presents[layer.donor]
        )
        return graph.op("Attention", qkv[0], keys, values, bias, **attributes)

    def _attention_bias(self, window: int | None) -> Value:
        """Return the additive attention mask for a layer.

        The mask is zero where a query may attend to a key, and the most negative float elsewhere.
        `window` is the size of the sliding window, or None for full attention.
        """
        graph = self._graph
        if window not in self._biases:
            queries, keys, _ = self._mask_positions
            visible = graph.op("GreaterOrEqual", queries, keys)
            if window is not None:
                # The window also limits attention within an image, which may be longer than it.
                near = graph.op("Less", graph.op("Sub", queries, keys), window)
                visible = graph.op("And", graph.op("Or", visible, self._same_image_mask()), near)
            present = graph.cast(graph.op("Unsqueeze", self._mask, [1]), np.bool_)
            lowest = ml_dtypes.finfo(graph.dtype).min  # type: ignore[no-untyped-call]
            fills = (graph.constant(x, graph.dtype) for x in (0, lowest))
            bias = graph.op("Where", graph.op("And", present, visible), *fills)
            self._biases[window] = graph.op("Unsqueeze", bias, [1])
        return self._biases[window]

    @cached_property
    def _mask_positions(self) -> tuple[Value, Value, Value]:
        """Return the query positions, the key positions, and the number of cached tokens.

        The positions are shaped [batch, queries, 1] and [batch, 1, keys], to broadcast as a mask.
        """
        graph = self._graph
        positions = graph.op("CumSum", self._mask, 1)
        total = graph.shape(self._mask, 1)
        past = graph.op("Sub", total, graph.shape(self._ids, 1))
        queries = graph.op("Unsqueeze", graph.op("Slice", positions, past, total, [1]), [2])
        return queries, graph.op("Unsqueeze", positions, [1]), past

    def _same_image_mask(self) -> Value:
        """Return a mask that is true where a query and a key are tokens of the same image.

        Only the tokens in the current forward pass count, not those in the KV cache.
        """
        graph, images = self._graph, self._model.images
        assert images is not None
        is_image = graph.op("Equal", self._ids, images.token_id)
        shifted = graph.op("Pad", graph.cast(is_image, np.int64), [0, 1, 0, 0], 0)
        follows_image = graph.cast(graph.op("Slice", shifted, [0], [-1], [1]), np.bool_)
        starts = graph.cast(graph.op("And", is_image, graph.op("Not", follows_image)), np.int64)
        runs = graph.op("Where", is_image, graph.op("Sub", graph.op("CumSum", starts, 1), 1), -1)
        padding = graph.op("Concat", [0], self._mask_positions[2], [0], [0], axis=0)
        keys = graph.op("Unsqueeze", graph.op("Pad", runs, padding, -1), [1])
        queries = graph.op("Unsqueeze", runs, [2])
        same_run = graph.op("Equal", queries, keys)
        return graph.op("And", same_run, graph.op("GreaterOrEqual", queries, 0))
