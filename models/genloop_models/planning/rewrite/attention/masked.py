"""Rewrites attention as a scatter into the KV cache, then two MatMuls over the whole cache buffer.

This is called the *masked form*, because a mask hides the cache rows that a query must not see. The
query heads that share a KV head are stacked, so each KV head is read only once. The masked form has
no limit on head size, and can let an image's tokens attend to each other bidirectionally.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from genloop_models.capabilities import CacheWriter, Capabilities
from genloop_models.graph.builder import GraphBuilder
from genloop_models.graph.patterns import (
    DTYPES,
    GQA,
    PatternMismatchError,
    input_of,
    match_producer,
    trace_through,
)
from genloop_models.planning.analysis.interface import CacheLayer
from genloop_models.planning.analysis.masks import Visibility
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.plan import Feed
from genloop_models.planning.rewrite.attention.gqa import length_inputs
from genloop_models.planning.rewrite.attention.int8 import KvQuantiser
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.speed.rows import PLACEHOLDER_OP, gather_logit_rows

_TENSOR_SCATTER_OPSET = 24
_SPLIT_NUM_OUTPUTS_OPSET = 18


@dataclass(frozen=True)
class AttentionPlaceholder:
    """A temporary node that stands in for one layer's attention over the KV cache.

    A single node is easier for other graph rewrites to handle. After those rewrites,
    `expand_placeholders` replaces the node with MatMuls and a mask.
    """

    node: ir.Node  # `trim_to_logit_rows` can handle attention only as a single node.
    site: AttentionSite
    group_index: int
    dtype: str


def rewrite_as_masked(
    editor: Editor,
    layer: CacheLayer,
    sites: list[AttentionSite],
    group_index: int,
    write_operator: CacheWriter,
    quantiser: KvQuantiser | None,
) -> list[AttentionPlaceholder]:
    """Add nodes that write one KV cache, and put placeholders where its attention nodes were.

    `sites` are the attention nodes that use the cache. Return their placeholders, which
    `expand_placeholders` later turns into MatMuls and a mask.

    Layers with the same `group_index` share the graph inputs that say which cache slots to write.
    """
    if quantiser:
        quantiser.quantise_new_kv(sites[0])
    presents, placeholders = _WRITERS[write_operator](editor, layer, sites[0], group_index), []
    for past, old, present in zip(layer.past, layer.present, presents, strict=True):
        editor.replace(old, present)
        present.type, present.shape = past.type, past.shape
    floats = [quantiser.as_floats(present) for present in presents] if quantiser else presents
    for site in sites:
        query = quantiser.scaled_query(site) if quantiser else site.query
        node = editor.node(PLACEHOLDER_OP, query, *floats)
        mixed = node.outputs[0]
        mixed = quantiser.dequantise_output(mixed, site.heads) if quantiser else mixed
        editor.replace(site.node.outputs[0], mixed)
        dtype = layer.tensors[0].activation_dtype
        placeholders.append(AttentionPlaceholder(node, site, group_index, dtype))
        site.rewrite_notes.insert(0, "grouped MatMuls under a mask")
    return placeholders


def find_scatter_update(present: ir.Value | None) -> ir.Value | None:
    """Return the new keys or values that a scatter node writes into the KV cache `present`.

    The expected pattern is `scatter(cache, Reshape(x))`, where the Reshape splits the heads. Return
    `x`, shaped [batch, tokens, kv_heads * head_size]. Return None if there is no Reshape, and raise
    PatternMismatchError if there is no scatter.
    """
    if write := match_producer(present, "TensorScatter"):
        by_token = trace_through(write.inputs[1], "Transpose")
    elif write := match_producer(present, "ScatterND"):
        by_token = write.inputs[2]
    else:
        raise PatternMismatchError("its cache is not written by a scatter")
    return input_of(match_producer(by_token, "Reshape"), 0)


def _write_with_scatter_nd(
    editor: Editor, layer: CacheLayer, writer: AttentionSite, group_index: int
) -> list[ir.Value]:
    heads, size = writer.kv_heads, writer.head_size
    cells = editor.get_or_add_input(Feed("", "new_cells", "int64", (-1, -1, heads, 3), group_index))
    return [
        editor.op("ScatterND", past, cells, editor.reshape(new, 0, 0, heads, size))
        for past, new in zip(layer.past, (writer.key, writer.value), strict=True)
    ]


def _write_with_tensor_scatter(
    editor: Editor, layer: CacheLayer, writer: AttentionSite, group_index: int
) -> list[ir.Value]:
    if editor.opset < _TENSOR_SCATTER_OPSET:
        return _write_with_scatter_nd(editor, layer, writer, group_index)
    first = editor.get_or_add_input(Feed("", "first_new_row", "int64", (-1,), group_index))
    heads, size = writer.kv_heads, writer.head_size
    news = (_split_heads(editor, new, heads, size) for new in (writer.key, writer.value))
    pairs = zip(layer.past, news, strict=True)
    return [editor.op("TensorScatter", past, new, first) for past, new in pairs]


def _split_heads(editor: Editor, x: ir.Value | None, heads: int, head_size: int) -> ir.Value:
    """Turn [batch, tokens, heads * head_size] into [batch, heads, tokens, head_size]."""
    if heads == 1:  # With one head no data moves, so a Reshape does without a Transpose.
        return editor.reshape(x, 0, 1, -1, head_size)
    return editor.op("Transpose", editor.reshape(x, 0, 0, heads, head_size), perm=[0, 2, 1, 3])


def _write_with_gqa(
    editor: Editor, layer: CacheLayer, writer: AttentionSite, group_index: int
) -> list[ir.Value]:
    """Append a layer's new keys and values to its KV cache, and return the updated K and V caches.

    A new GroupQueryAttention node does the appending, and its attention result is ignored. On some
    providers, no other operator can write the cache in place.
    """
    inputs = writer.key, writer.key, writer.value, *layer.past, *length_inputs(editor, group_index)
    heads = {"num_heads": writer.kv_heads, "kv_num_heads": writer.kv_heads}
    unused, *presents = editor.multi_output_op(3, GQA, *inputs, local_window_size=1, **heads)
    # HIP's compiler crashes on a result that nothing reads, so this becomes a graph output.
    unused.type = layer.past[0].type
    editor.graph.outputs.append(unused)
    return presents


_WRITERS = {
    "ScatterND": _write_with_scatter_nd,
    "TensorScatter": _write_with_tensor_scatter,
    "GroupQueryAttention": _write_with_gqa,
}


def expand_placeholders(
    editor: Editor,
    placeholders: list[AttentionPlaceholder],
    trimmed_nodes: set[ir.Node],
    capabilities: Capabilities,
    prefill_only: bool,
) -> int:
    """Replace the temporary attention nodes from `rewrite_as_masked` with MatMuls and a mask.

    `trimmed_nodes` are the nodes that run only on the tokens that need logits. With `prefill_only`,
    attention may run a few heads at a time, which saves memory but launches more kernels.

    Return the largest number of heads that any full-attention layer computes at once. That number
    is used to estimate the memory for attention scores.
    """
    score_heads = 0
    # Layers with equal masks share one mask.
    biases: dict[object, ir.Value] = {}
    for placeholder in placeholders:
        site = placeholder.site
        repeats = site.heads // site.kv_heads if capabilities.reshapes_only_last_axes else 1
        is_trimmed = placeholder.node in trimmed_nodes
        kind = placeholder.group_index, site.visibility, placeholder.dtype, is_trimmed, repeats
        if kind not in biases:
            biases[kind] = _build_mask(editor, *kind)
        attend = _attend_token_major if capabilities.reshapes_only_last_axes else _attend_head_major
        heads = site.heads
        if prefill_only and not capabilities.reshapes_only_last_axes:
            attend, heads = _attend_sequentially, site.kv_heads
        score_heads = max(score_heads, 0 if site.visibility.window else heads)
        mixed = attend(editor, placeholder, biases[kind], capabilities.has_fast_transposed_matmul)
        editor.replace(placeholder.node.outputs[0], mixed)
    editor.model.opset_imports.pop(PLACEHOLDER_OP.rpartition(".")[0], None)
    return score_heads


def _attend_sequentially(
    editor: Editor, placeholder: AttentionPlaceholder, bias: ir.Value, has_fused_matmul: bool
) -> ir.Value:
    """Build one layer's attention in several rounds, so that fewer scores are in memory at once.

    For example, 32 query heads over 8 KV heads run as 4 rounds of 8 query heads. `placeholder`
    holds Q, K and V, and `bias` is the additive mask. Return the attention output.
    """
    site = placeholder.site
    heads, kv_heads, size = site.heads, site.kv_heads, site.head_size
    by_head = _split_heads(editor, _scaled_query(editor, placeholder), heads, size)
    stacked, turns = editor.reshape(by_head, 0, kv_heads, -1, size), heads // kv_heads
    sizes = {"num_outputs": turns} if editor.opset >= _SPLIT_NUM_OUTPUTS_OPSET else {}
    results = []
    for queries in editor.node("Split", stacked, output_count=turns, axis=2, **sizes).outputs:
        masked = editor.op("Add", _scores(editor, placeholder, queries, has_fused_matmul), bias)
        weights = editor.op("Softmax", masked, axis=-1)
        results.append(editor.op("MatMul", weights, placeholder.node.inputs[2]))
    mixed = editor.reshape(editor.op("Concat", *results, axis=2), 0, heads, -1, size)
    return editor.reshape(editor.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, heads * size)


def _attend_head_major(
    editor: Editor, placeholder: AttentionPlaceholder, bias: ir.Value, has_fused_matmul: bool
) -> ir.Value:
    """Build one layer's attention from MatMuls, and return its output.

    The query heads that share a KV head are stacked into one matrix, head by head: all the tokens
    of the first head, then all those of the second, and so on. `placeholder` holds Q, K and V, and
    `bias` is the additive mask.
    """
    site = placeholder.site
    heads, kv_heads, size = site.heads, site.kv_heads, site.head_size
    by_head = _split_heads(editor, _scaled_query(editor, placeholder), heads, size)
    # A KV head's queries become the rows of one matrix.
    stacked = editor.reshape(by_head, 0, kv_heads, -1, size)
    scores = _scores(editor, placeholder, stacked, has_fused_matmul)
    masked = editor.op("Add", editor.reshape(scores, 0, heads, -1, 0), bias)
    masked = editor.reshape(masked, 0, kv_heads, -1, 0)
    mixed = editor.op("MatMul", editor.op("Softmax", masked, axis=-1), placeholder.node.inputs[2])
    by_token = editor.op("Transpose", editor.reshape(mixed, 0, heads, -1, size), perm=[0, 2, 1, 3])
    return editor.reshape(by_token, 0, 0, heads * size)


def _attend_token_major(
    editor: Editor, placeholder: AttentionPlaceholder, bias: ir.Value, has_fused_matmul: bool
) -> ir.Value:
    """Build one layer's attention from MatMuls, and return its output.

    The query heads that share a KV head are stacked into one matrix, token by token: all the heads
    of the first token, then all those of the second, and so on. The additive mask `bias` must
    match, with each token's row repeated `heads // kv_heads` times. `placeholder` holds Q, K and V.
    """
    site = placeholder.site
    heads, kv_heads, size = site.heads, site.kv_heads, site.head_size
    width = heads // kv_heads * size
    # Stacking token by token needs Reshapes of only the last axes. Some providers miscompile any
    # other Reshape.
    grouped = editor.reshape(_scaled_query(editor, placeholder), 0, 0, kv_heads, width)
    stacked = editor.reshape(editor.op("Transpose", grouped, perm=[0, 2, 1, 3]), 0, 0, -1, size)
    masked = editor.op("Add", _scores(editor, placeholder, stacked, has_fused_matmul), bias)
    mixed = editor.op("MatMul", editor.op("Softmax", masked, axis=-1), placeholder.node.inputs[2])
    by_token = editor.op("Transpose", editor.reshape(mixed, 0, 0, -1, width), perm=[0, 2, 1, 3])
    return editor.reshape(by_token, 0, 0, heads * size)


def _scaled_query(editor: Editor, placeholder: AttentionPlaceholder) -> ir.Value | None:
    """Return the queries multiplied by attention's scale, which is usually `1 / sqrt(head_size)`.

    If the layer soft-caps its scores, as `cap * tanh(scores / cap)`, also divide by `cap`.
    """
    query, site, dtype = placeholder.node.inputs[0], placeholder.site, placeholder.dtype
    # Scaling comes before the MatMul, since unscaled scores could overflow float16.
    scale = site.scale / (site.softcap or 1)
    return query if scale == 1 else editor.op("Mul", query, editor.constant(scale, dtype))


def attention_scores(
    builder: GraphBuilder, queries: ir.Value, keys: ir.Value | None, has_fused_matmul: bool
) -> ir.Value:
    """Add nodes that compute `queries @ keys.T` without making a transposed copy of the keys.

    This uses FusedMatMul if the provider has it, and otherwise computes `(keys @ queries.T).T`.
    """
    if has_fused_matmul:
        return builder.op("com.microsoft.FusedMatMul", queries, keys, transB=1)
    columns = builder.op("Transpose", queries, perm=[0, 1, 3, 2])
    return builder.op("Transpose", builder.op("MatMul", keys, columns), perm=[0, 1, 3, 2])


def _scores(
    editor: Editor, placeholder: AttentionPlaceholder, queries: ir.Value, has_fused_matmul: bool
) -> ir.Value:
    scores = attention_scores(editor, queries, placeholder.node.inputs[1], has_fused_matmul)
    if placeholder.site.softcap:
        cap = editor.constant(placeholder.site.softcap, placeholder.dtype)
        scores = editor.op("Mul", editor.op("Tanh", scores), cap)
    return scores


def _build_mask(
    editor: Editor,
    group_index: int,
    visibility: Visibility,
    dtype: str,
    is_trimmed: bool,
    repeats: int,
) -> ir.Value:
    """Build the additive attention mask, shaped [batch, 1, queries * repeats, cache length].

    The mask hides the keys that `visibility` rules out, such as future tokens. Each query's row
    appears `repeats` times, for callers that stack that many heads into one matrix. With
    `is_trimmed`, only the tokens that need logits get rows.
    """
    # Cache indices are compared as floats, since every provider can compare floats.
    numbers = editor.get_or_add_input(Feed("", "row_numbers", "float32", (-1,), group_index))
    blocked = editor.constant(-6e4 if dtype == "float16" else -1e30, "float32")
    bias = editor.constant(0, "float32")
    last = Feed("", "last_visible", "float32", (-1, -1, 1), group_index, None, visibility.images)
    first = replace(last, role="first_visible", window=visibility.window)
    edges = {"Greater": last, "Less": first} if visibility.window else {"Greater": last}
    for outside, feed in edges.items():
        edge = editor.get_or_add_input(feed)
        edge = gather_logit_rows(editor, edge) if is_trimmed else edge
        if repeats > 1:
            repeated = editor.op("Add", edge, editor.constant([0] * repeats, "float32"))
            edge = editor.reshape(repeated, 0, -1, 1)
        bias = editor.op("Where", editor.op(outside, numbers, edge), blocked, bias)
    if dtype != "float32":
        bias = editor.op("Cast", bias, to=int(DTYPES[dtype]))
    return editor.op("Unsqueeze", bias, editor.constant([1]))
