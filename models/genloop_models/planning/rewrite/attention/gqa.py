"""Rewrites each layer's attention as one GroupQueryAttention node.

The new nodes read the number of cached tokens from a graph input, with one count per sequence. The
runtime sets those counts, so it is free to evict tokens that leave a sliding window, and to batch
sequences of different lengths.
"""

import onnx_ir as ir

from genloop_models.graph.patterns import (
    GQA,
    GQA_ROPE_TABLES,
    attribute,
    dims,
    input_of,
    rotary_inputs,
)
from genloop_models.planning.analysis.interface import CacheLayer
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.plan import Feed
from genloop_models.planning.rewrite.attention.int8 import GQA_INT8_ATTRIBUTES, KvQuantiser
from genloop_models.planning.rewrite.editor import Editor

ROPE_HOISTED_NOTE = "rotary embedding hoisted"


def hoist_rotary(editor: Editor, site: AttentionSite, writes_cache: bool) -> None:
    """Move RoPE out of the attention node `site` into separate RotaryEmbedding nodes.

    Built-in RoPE assumes that a token's position is its index in the KV cache. That is wrong once a
    sliding window has dropped tokens, so the new nodes read `position_ids` instead.

    If the node writes the KV cache (`writes_cache`), also split any packed QKV into Q, K and V.
    """
    if writes_cache and site.key is None:
        widths = [site.heads * site.head_size] + [site.kv_heads * site.head_size] * 2
        split = editor.node("Split", site.query, editor.constant(widths), output_count=3, axis=-1)
        site.query, site.key, site.value = split.outputs
    if not site.has_rotary:
        return
    declared = next((feed for feed in editor.feeds if feed.role == "position_ids"), None)
    positions = editor.get_or_add_input(declared or Feed("", "position_ids", "int64", (-1, -1)))
    cosine, sine, _ = rotary_inputs(site.node)
    rotated = 2 * (dims(cosine) or (0, 0))[1]

    def rotate(value: ir.Value, heads: int) -> ir.Value:
        return editor.op(
            "com.microsoft.RotaryEmbedding",
            *(value, positions, cosine, sine),
            num_heads=heads,
            interleaved=attribute(site.node, "rotary_interleaved", 0),
            rotary_embedding_dim=0 if rotated == site.head_size else rotated,
        )

    site.query = rotate(site.query, site.heads)
    site.key = None if site.key is None else rotate(site.key, site.kv_heads)
    site.rewrite_notes.append(ROPE_HOISTED_NOTE)


def length_inputs(editor: Editor, group_index: int) -> tuple[ir.Value, ir.Value]:
    """Return the graph inputs for GroupQueryAttention's `seqlens_k` and `total_sequence_length`.

    Each group of layers has its own pair of inputs, since sliding-window layers cache fewer tokens
    than full-attention layers. `group_index` selects the pair. A missing pair is added.
    """
    last_row = editor.get_or_add_input(Feed("", "last_row", "int32", (-1,), group_index))
    return last_row, editor.get_or_add_input(Feed("", "row_count", "int32", (1,), group_index))


def rewrite_as_gqa(
    editor: Editor,
    layer: CacheLayer,
    sites: list[AttentionSite],
    group_index: int,
    keeps_rotary: bool,
    quantiser: KvQuantiser | None,
) -> tuple[list[ir.Node], list[tuple[str, str]]]:
    """Replace the attention nodes `sites`, which share a KV cache, with GroupQueryAttention nodes.

    `sites[0]` is the node that fills the cache. With `keeps_rotary`, the new nodes apply RoPE
    themselves. With a `quantiser`, they store the cache in int8. Layers with the same `group_index`
    share the graph inputs that give the cache's length.

    Return the new nodes and a list of output aliases. Every GroupQueryAttention node outputs the
    cache, so the nodes that only read it add duplicate outputs to the graph. Each alias pairs a
    duplicate's name with the original output's name, and the runtime binds both to one buffer.
    """
    writer, past, nodes, aliased_outputs = sites[0], layer.past, [], []
    scales = quantiser.scale_inputs() if quantiser else []
    for site in sites:
        attributes: dict[str, object] = {
            "num_heads": site.heads,
            "kv_num_heads": site.kv_heads,
            "scale": site.scale,
        }
        optional = {
            "local_window_size": site.visibility.window,
            "softcap": site.softcap,
            "smooth_softmax": attribute(site.node, "smooth_softmax", 0) == 1,
            "do_rotary": keeps_rotary,
            "rotary_interleaved": keeps_rotary and attribute(site.node, "rotary_interleaved"),
        }
        attributes |= {k: int(v) if v is True else v for k, v in optional.items() if v}
        tables = [input_of(site.node, i) if keeps_rotary else None for i in GQA_ROPE_TABLES]
        # HIP misreads empty K and V inputs, so a KV-shared layer gets the K and V of the layer that
        # owns the cache, and writes the same rows again.
        inputs = [site.query, writer.key, writer.value, *past, *length_inputs(editor, group_index)]
        inputs += [*tables, None, None, site.head_sink, *scales]
        attributes |= GQA_INT8_ATTRIBUTES if quantiser else {}
        while inputs[-1] is None:
            inputs.pop()
        node = editor.node(GQA, *inputs, output_count=3, **attributes)
        node.name = site.node.name or node.name
        nodes.append(node)
        mixed, *presents = node.outputs
        mixed = quantiser.unrotate_output(mixed, site.heads) if quantiser else mixed
        editor.replace(site.node.outputs[0], mixed)
        for present, old, tensor in zip(presents, layer.present, layer.tensors, strict=True):
            if site is writer:
                editor.replace(old, present)
            else:
                editor.graph.outputs.append(present)
                aliased_outputs.append((str(present.name), tensor.present))
            present.type, present.shape = layer.past[0].type, layer.past[0].shape
        if site is writer:
            past = node.outputs[1], node.outputs[2]
        site.rewrite_notes.insert(0, "GroupQueryAttention on the runtime's lengths")
    return nodes, aliased_outputs
