"""Attention as a scatter and two MatMuls over the whole buffer, with unused rows masked.

The query heads of one KV head are stacked, so its rows are read once and not once per query
head. The form has no limit on head size, and can let image tokens look ahead.
"""

from dataclasses import dataclass

import onnx_ir as ir

from genloop_models.capabilities import CacheWriter
from genloop_models.graph.editor import Editor
from genloop_models.graph.follow import DTYPES, GQA
from genloop_models.graph.interface import CacheLayer
from genloop_models.graph.masks import Visibility
from genloop_models.graph.sites import Site
from genloop_models.plan import Feed
from genloop_models.rewrite.fused import length_inputs
from genloop_models.rewrite.rows import READ_CACHE, wanted_rows

_TENSOR_SCATTER_OPSET = 24


@dataclass(frozen=True)
class Read:
    """A placeholder node, kept whole until it is known which queries are wanted."""

    node: ir.Node
    site: Site
    group: int
    dtype: str


def write_masked(
    editor: Editor, layer: CacheLayer, sites: list[Site], group: int, writer: CacheWriter
) -> list[Read]:
    presents, reads = _WRITERS[writer](editor, layer, sites[0], group), []
    for past, old, present in zip(layer.past, layer.present, presents, strict=True):
        editor.replace(old, present)
        present.shape = past.shape
    for site in sites:
        node = editor.node(READ_CACHE, site.query, *presents)
        editor.replace(site.node.outputs[0], node.outputs[0])
        reads.append(Read(node, site, group, layer.tensors[0].dtype))
        site.rewrites.insert(0, "grouped MatMuls under a mask")
    return reads


def _scatter(editor: Editor, layer: CacheLayer, owner: Site, group: int) -> list[ir.Value]:
    cells = editor.feed(Feed("", "new_cells", "int64", (-1, -1, owner.kv_heads, 3), group))
    return [
        editor.op(
            "ScatterND", past, cells, editor.reshape(new, 0, 0, owner.kv_heads, owner.head_size)
        )
        for past, new in zip(layer.past, (owner.key, owner.value), strict=True)
    ]


def _write_rows(editor: Editor, layer: CacheLayer, owner: Site, group: int) -> list[ir.Value]:
    if editor.opset < _TENSOR_SCATTER_OPSET:
        return _scatter(editor, layer, owner, group)
    first = editor.feed(Feed("", "first_new_row", "int64", (-1,), group))
    by_token = (
        editor.reshape(new, 0, 0, owner.kv_heads, owner.head_size)
        for new in (owner.key, owner.value)
    )
    return [
        editor.op("TensorScatter", past, editor.op("Transpose", new, perm=[0, 2, 1, 3]), first)
        for past, new in zip(layer.past, by_token, strict=True)
    ]


def _append(editor: Editor, layer: CacheLayer, owner: Site, group: int) -> list[ir.Value]:
    """Where only GroupQueryAttention writes in place, one writes, and its result is not used."""
    inputs = owner.key, owner.key, owner.value, *layer.past, *length_inputs(editor, group)
    heads = {"num_heads": owner.kv_heads, "kv_num_heads": owner.kv_heads}
    return list(editor.node(GQA, *inputs, outputs=3, local_window_size=1, **heads).outputs[1:])


_WRITERS = {"ScatterND": _scatter, "TensorScatter": _write_rows, "GroupQueryAttention": _append}


def expand_reads(
    editor: Editor, reads: list[Read], narrowed: set[ir.Node], transposed_matmul: bool
) -> None:
    biases: dict[object, ir.Value] = {}
    for read in reads:
        kind = read.group, read.site.visibility, read.dtype, read.node in narrowed
        if kind not in biases:
            biases[kind] = _bias(editor, *kind)
        editor.replace(read.node.outputs[0], _attend(editor, read, biases[kind], transposed_matmul))
    editor.model.opset_imports.pop(READ_CACHE.rpartition(".")[0], None)


def _attend(editor: Editor, read: Read, bias: ir.Value, transposed_matmul: bool) -> ir.Value:
    site, (query, keys, values) = read.site, read.node.inputs
    heads, kv_heads, size = site.heads, site.kv_heads, site.head_size
    scale = site.scale / (site.softcap or 1)
    # Scaling first keeps half-precision scores in range.
    if scale != 1:
        query = editor.op("Mul", query, editor.constant(scale, read.dtype))
    if transposed_matmul:
        by_head = editor.op(
            "Transpose", editor.reshape(query, 0, 0, heads, size), perm=[0, 2, 1, 3]
        )
        stacked = editor.reshape(by_head, 0, kv_heads, -1, size)
        scores = editor.op("com.microsoft.FusedMatMul", stacked, keys, transB=1)
    else:
        # With the keys on the left, only the queries and the scores are ever transposed.
        by_group = editor.reshape(query, 0, 0, kv_heads, heads // kv_heads, size)
        columns = editor.op("Transpose", by_group, perm=[0, 2, 4, 3, 1])
        products = editor.op("MatMul", keys, editor.reshape(columns, 0, 0, 0, -1))
        scores = editor.op("Transpose", products, perm=[0, 1, 3, 2])
    if site.softcap:
        cap = editor.constant(site.softcap, read.dtype)
        scores = editor.op("Mul", editor.op("Tanh", scores), cap)
    masked = editor.op("Add", editor.reshape(scores, 0, heads, -1, 0), bias)
    weights = editor.reshape(editor.op("Softmax", masked, axis=-1), 0, kv_heads, -1, 0)
    mixed = editor.reshape(editor.op("MatMul", weights, values), 0, heads, -1, size)
    return editor.reshape(editor.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, heads * size)


def _bias(
    editor: Editor, group: int, visibility: Visibility, dtype: str, narrowed: bool
) -> ir.Value:
    """[batch, 1, queries, rows]. Row numbers are floats, which every provider can compare."""
    numbers = editor.feed(Feed("", "row_numbers", "float32", (-1,), group))
    blocked = editor.constant(-6e4 if dtype == "float16" else -1e30, "float32")
    bias = editor.constant(0, "float32")
    last = Feed("", "last_visible", "float32", (-1, -1, 1), group, None, visibility.images)
    first = Feed("", "first_visible", "float32", (-1, -1, 1), group, visibility.window, last.images)
    for outside, feed in [("Greater", last)] + [("Less", first)] * bool(visibility.window):
        edge = wanted_rows(editor, editor.feed(feed)) if narrowed else editor.feed(feed)
        bias = editor.op("Where", editor.op(outside, numbers, edge), blocked, bias)
    if dtype != "float32":
        bias = editor.op("Cast", bias, to=int(DTYPES[dtype]))
    return editor.op("Unsqueeze", bias, editor.constant([1]))
