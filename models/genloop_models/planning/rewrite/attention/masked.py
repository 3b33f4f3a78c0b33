"""Rewrites attention as a scatter into the KV cache, then two MatMuls over the whole cache buffer.

This is called the *masked form*, because a mask hides the cache rows that a query must not see. The
query heads that share a KV head are stacked, so each KV head is read only once. The masked form has
no limit on head size, and can let an image's tokens attend to each other bidirectionally.
"""

from dataclasses import dataclass

import onnx_ir as ir

from genloop_models.capabilities import CacheWriter, Capabilities
from genloop_models.graph.builder import Builder
from genloop_models.graph.follow import DTYPES, GQA, UnprovedError, before, input_of, made_by
from genloop_models.planning.analysis.interface import CacheLayer
from genloop_models.planning.analysis.masks import Visibility
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.plan import Feed
from genloop_models.planning.rewrite.attention.gqa import length_inputs
from genloop_models.planning.rewrite.attention.int8 import Int8Rows
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.speed.rows import READ_CACHE, wanted_rows

_TENSOR_SCATTER_OPSET = 24
_COUNTED_SPLIT_OPSET = 18


@dataclass(frozen=True)
class MaskedAttention:
    """A temporary node that stands in for one layer's attention over the KV cache.

    While attention is a single node, speed/rows.py can drop the queries whose logits are not
    needed. `expand_reads` later replaces the stand-in with MatMuls and a mask.
    """

    node: ir.Node
    site: AttentionSite
    group: int
    dtype: str


def write_masked(
    editor: Editor,
    layer: CacheLayer,
    sites: list[AttentionSite],
    group: int,
    writer: CacheWriter,
    int8: Int8Rows | None,
) -> list[MaskedAttention]:
    """Rewrite one layer's attention as a KV cache write followed by placeholder attention nodes.

    `sites` describes the attention nodes to replace, and `writer` names the operator that writes
    the cache. `group` is the KV cache's index in `Plan.groups`. Return the placeholders.
    `expand_reads` later replaces each placeholder with MatMuls and a mask.
    """
    if int8:
        int8.round_new_rows(sites[0])
    presents, reads = _WRITERS[writer](editor, layer, sites[0], group), []
    for past, old, present in zip(layer.past, layer.present, presents, strict=True):
        editor.replace(old, present)
        present.type, present.shape = past.type, past.shape
    floats = [int8.as_floats(present) for present in presents] if int8 else presents
    for site in sites:
        node = editor.node(READ_CACHE, int8.scaled_query(site) if int8 else site.query, *floats)
        mixed = int8.decoded(node.outputs[0], site.heads) if int8 else node.outputs[0]
        editor.replace(site.node.outputs[0], mixed)
        reads.append(MaskedAttention(node, site, group, layer.tensors[0].activation_dtype))
        site.rewrites.insert(0, "grouped MatMuls under a mask")
    return reads


def new_rows(present: ir.Value | None) -> ir.Value | None:
    """Return the new keys or values that a scatter node writes into the cache output `present`.

    The result is shaped [batch, tokens, width].
    """
    if write := made_by(present, "TensorScatter"):
        by_token = before(write.inputs[1], "Transpose")
    elif write := made_by(present, "ScatterND"):
        by_token = write.inputs[2]
    else:
        raise UnprovedError("its cache is not written by a scatter")
    return input_of(made_by(by_token, "Reshape"), 0)


def _scatter(editor: Editor, layer: CacheLayer, owner: AttentionSite, group: int) -> list[ir.Value]:
    cells = editor.feed(Feed("", "new_cells", "int64", (-1, -1, owner.kv_heads, 3), group))
    return [
        editor.op(
            "ScatterND", past, cells, editor.reshape(new, 0, 0, owner.kv_heads, owner.head_size)
        )
        for past, new in zip(layer.past, (owner.key, owner.value), strict=True)
    ]


def _write_rows(
    editor: Editor, layer: CacheLayer, owner: AttentionSite, group: int
) -> list[ir.Value]:
    if editor.opset < _TENSOR_SCATTER_OPSET:
        return _scatter(editor, layer, owner, group)
    first = editor.feed(Feed("", "first_new_row", "int64", (-1,), group))
    news = (
        _by_head(editor, new, owner.kv_heads, owner.head_size) for new in (owner.key, owner.value)
    )
    return [
        editor.op("TensorScatter", past, new, first)
        for past, new in zip(layer.past, news, strict=True)
    ]


def _by_head(editor: Editor, x: ir.Value | None, heads: int, size: int) -> ir.Value:
    """Turn [batch, tokens, heads * size] into [batch, heads, tokens, size]."""
    if heads == 1:  # With one head no data moves, so a Reshape does without a Transpose.
        return editor.reshape(x, 0, 1, -1, size)
    return editor.op("Transpose", editor.reshape(x, 0, 0, heads, size), perm=[0, 2, 1, 3])


def _append(editor: Editor, layer: CacheLayer, owner: AttentionSite, group: int) -> list[ir.Value]:
    """Append the new keys and values to the KV cache with a GroupQueryAttention node.

    The node's attention output is ignored. This is for a provider on which no other operator writes
    in place. `owner` is the original attention node that wrote the cache. `group` is the KV cache's
    index in `Plan.groups`. Return the updated key and value tensors.
    """
    inputs = owner.key, owner.key, owner.value, *layer.past, *length_inputs(editor, group)
    heads = {"num_heads": owner.kv_heads, "kv_num_heads": owner.kv_heads}
    unused, *presents = editor.node(GQA, *inputs, outputs=3, local_window_size=1, **heads).outputs
    # HIP's compiler crashes on a result that nothing reads, so this becomes a graph output.
    unused.type = layer.past[0].type
    editor.graph.outputs.append(unused)
    return presents


_WRITERS = {"ScatterND": _scatter, "TensorScatter": _write_rows, "GroupQueryAttention": _append}


def expand_reads(
    editor: Editor,
    reads: list[MaskedAttention],
    trimmed: set[ir.Node],
    target: Capabilities,
    only_prompts: bool,
) -> int:
    """Replace each `MaskedAttention` placeholder node with MatMuls and a mask.

    Layers with equal masks share one mask. `trimmed` holds the nodes that run only on the tokens
    whose logits are needed.

    `only_prompts` is true if the graph will run only prefill. The query heads that share a KV head
    then run one after another, using more kernel launches but less memory.

    Return the largest number of heads whose scores are in memory at once in a full-attention layer.
    """
    score_heads = 0
    biases: dict[object, ir.Value] = {}
    for read in reads:
        site = read.site
        repeats = site.heads // site.kv_heads if target.reshapes_last_axes else 1
        kind = read.group, site.visibility, read.dtype, read.node in trimmed, repeats
        if kind not in biases:
            biases[kind] = _bias(editor, *kind)
        attend, heads = (
            _attend_by_token if target.reshapes_last_axes else _attend_by_head,
            site.heads,
        )
        if only_prompts and not target.reshapes_last_axes:
            attend, heads = _attend_in_turn, site.kv_heads
        score_heads = max(score_heads, 0 if site.visibility.window else heads)
        mixed = attend(editor, read, biases[kind], target.transposed_matmul)
        editor.replace(read.node.outputs[0], mixed)
    editor.model.opset_imports.pop(READ_CACHE.rpartition(".")[0], None)
    return score_heads


def _attend_in_turn(
    editor: Editor, read: MaskedAttention, bias: ir.Value, transposed: bool
) -> ir.Value:
    """Build attention that handles a few query heads at a time, to hold fewer scores in memory.

    Each round takes one query head for each KV head. `bias` is the additive mask. `transposed` is
    true if the provider has FusedMatMul, which can read the keys transposed.
    """
    heads, kv_heads, size = read.site.heads, read.site.kv_heads, read.site.head_size
    by_head = _by_head(editor, _scaled_query(editor, read), heads, size)
    stacked, turns = editor.reshape(by_head, 0, kv_heads, -1, size), heads // kv_heads
    sizes = {"num_outputs": turns} if editor.opset >= _COUNTED_SPLIT_OPSET else {}
    results = []
    for queries in editor.node("Split", stacked, outputs=turns, axis=2, **sizes).outputs:
        masked = editor.op("Add", _scores(editor, read, queries, transposed), bias)
        weights = editor.op("Softmax", masked, axis=-1)
        results.append(editor.op("MatMul", weights, read.node.inputs[2]))
    mixed = editor.reshape(editor.op("Concat", *results, axis=2), 0, heads, -1, size)
    return editor.reshape(editor.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, heads * size)


def _attend_by_head(
    editor: Editor, read: MaskedAttention, bias: ir.Value, transposed: bool
) -> ir.Value:
    """Build attention with each KV head's queries stacked head-major: by head, then by token.

    The mask, `bias`, is broadcast over the heads. `transposed` is true if the provider has
    FusedMatMul, which can read the keys transposed.
    """
    heads, kv_heads, size = read.site.heads, read.site.kv_heads, read.site.head_size
    by_head = _by_head(editor, _scaled_query(editor, read), heads, size)
    scores = _scores(editor, read, editor.reshape(by_head, 0, kv_heads, -1, size), transposed)
    masked = editor.op("Add", editor.reshape(scores, 0, heads, -1, 0), bias)
    masked = editor.reshape(masked, 0, kv_heads, -1, 0)
    mixed = editor.op("MatMul", editor.op("Softmax", masked, axis=-1), read.node.inputs[2])
    by_token = editor.op("Transpose", editor.reshape(mixed, 0, heads, -1, size), perm=[0, 2, 1, 3])
    return editor.reshape(by_token, 0, 0, heads * size)


def _attend_by_token(
    editor: Editor, read: MaskedAttention, bias: ir.Value, transposed: bool
) -> ir.Value:
    """Build attention with each KV head's queries stacked token-major: by token, then by head.

    The mask, `bias`, must repeat each token's row for every query head that shares a KV head.
    `transposed` is true if the provider has FusedMatMul, which can read the keys transposed.
    """
    heads, kv_heads, size = read.site.heads, read.site.kv_heads, read.site.head_size
    width = heads // kv_heads * size
    grouped = editor.reshape(_scaled_query(editor, read), 0, 0, kv_heads, width)
    stacked = editor.reshape(editor.op("Transpose", grouped, perm=[0, 2, 1, 3]), 0, 0, -1, size)
    masked = editor.op("Add", _scores(editor, read, stacked, transposed), bias)
    mixed = editor.op("MatMul", editor.op("Softmax", masked, axis=-1), read.node.inputs[2])
    by_token = editor.op("Transpose", editor.reshape(mixed, 0, 0, -1, width), perm=[0, 2, 1, 3])
    return editor.reshape(by_token, 0, 0, heads * size)


def _scaled_query(editor: Editor, read: MaskedAttention) -> ir.Value | None:
    """Apply attention's scale to the queries, since unscaled scores could overflow float16."""
    query, scale = read.node.inputs[0], read.site.scale / (read.site.softcap or 1)
    return query if scale == 1 else editor.op("Mul", query, editor.constant(scale, read.dtype))


def attention_scores(
    graph: Builder, queries: ir.Value, keys: ir.Value | None, transposed_matmul: bool
) -> ir.Value:
    """Add nodes that compute `queries @ keys.T` without making a transposed copy of the keys.

    `transposed_matmul` is true if the provider has FusedMatMul. Otherwise the queries and the
    result are transposed instead of the keys.
    """
    if transposed_matmul:
        return graph.op("com.microsoft.FusedMatMul", queries, keys, transB=1)
    columns = graph.op("Transpose", queries, perm=[0, 1, 3, 2])
    return graph.op("Transpose", graph.op("MatMul", keys, columns), perm=[0, 1, 3, 2])


def _scores(
    editor: Editor, read: MaskedAttention, queries: ir.Value, transposed_matmul: bool
) -> ir.Value:
    scores = attention_scores(editor, queries, read.node.inputs[1], transposed_matmul)
    if read.site.softcap:
        cap = editor.constant(read.site.softcap, read.dtype)
        scores = editor.op("Mul", editor.op("Tanh", scores), cap)
    return scores


def _bias(
    editor: Editor, group: int, visibility: Visibility, dtype: str, trimmed: bool, repeats: int
) -> ir.Value:
    """Build the additive attention mask, shaped [batch, 1, queries * repeats, cache rows].

    `group` is the KV cache's index in `Plan.groups`. If `trimmed` is true, the queries are only the
    tokens whose logits are needed. Each query's row of the mask appears `repeats` times.

    The mask compares cache row indices as floats, since every provider can compare floats.
    """
    numbers = editor.feed(Feed("", "row_numbers", "float32", (-1,), group))
    blocked = editor.constant(-6e4 if dtype == "float16" else -1e30, "float32")
    bias = editor.constant(0, "float32")
    last = Feed("", "last_visible", "float32", (-1, -1, 1), group, None, visibility.images)
    first = Feed("", "first_visible", "float32", (-1, -1, 1), group, visibility.window, last.images)
    edges = {"Greater": last, "Less": first} if visibility.window else {"Greater": last}
    for outside, feed in edges.items():
        edge = wanted_rows(editor, editor.feed(feed)) if trimmed else editor.feed(feed)
        if repeats > 1:
            repeated = editor.op("Add", edge, editor.constant([0] * repeats, "float32"))
            edge = editor.reshape(repeated, 0, -1, 1)
        bias = editor.op("Where", editor.op(outside, numbers, edge), blocked, bias)
    if dtype != "float32":
        bias = editor.op("Cast", bias, to=int(DTYPES[dtype]))
    return editor.op("Unsqueeze", bias, editor.constant([1]))
