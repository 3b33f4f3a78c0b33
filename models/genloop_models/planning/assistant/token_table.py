"""Lets Gemma's assistant draft model embed tokens with the target model's embedding table."""

import onnx_ir as ir

from genloop_models.graph.builder import dtype_of
from genloop_models.graph.file import GraphFile
from genloop_models.graph.offsets import find_offsets
from genloop_models.graph.patterns import (
    QUANTISED_GATHER,
    PatternMismatchError,
    attribute,
    dims,
    operator,
    require,
    trace_through,
)
from genloop_models.package.assistant import TABLE_FACTOR_KEY
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.outputs import read_folded_scale
from genloop_models.planning.rewrite.speed import transposes

_LOOKUPS = "Gather", QUANTISED_GATHER
_PREFIX = "target/"


def copy_embedding_lookup(
    editor: Editor,
    draft_graph: GraphFile,
    embedding_graph: GraphFile,
    token: ir.Value,
    embedding_input: ir.Value,
) -> ir.Value:
    """Copy the target model's embedding lookup from `embedding_graph` into `draft_graph`.

    Return the embedding of `token`, with the type and shape of `embedding_input`. The new nodes
    read the target model's own weight file. `editor` must edit `draft_graph`. Raise
    PatternMismatchError if the lookup is not recognised.
    """
    lookup = _find_token_lookup(embedding_graph.model.graph)
    factor = read_folded_scale(embedding_graph.model, TABLE_FACTOR_KEY)
    require(factor != 1 or _is_result_scaled(lookup), "its embeddings are scaled in an unknown way")
    draft_graph.real_paths.update({_PREFIX + k: v for k, v in embedding_graph.real_paths.items()})
    assert lookup.inputs[1] is not None
    row = _copy_with_ancestors(editor, _lookup_result(lookup), {lookup.inputs[1]: token})
    # A table that is stored transposed gives [width, 1, 1], which is the same numbers in order.
    row = editor.reshape(row, *dims(embedding_input) or ())
    # onnxruntime drops this Cast if it is needless.
    row = editor.op("Cast", row, to=int(embedding_input.dtype or 0))
    transposes.fuse_transposes_into_gemm(editor)
    # The draft model applies Gemma's sqrt(hidden size) scale itself, so undo any in the table.
    if factor == 1:
        return row
    return editor.op("Mul", row, editor.constant(1 / factor, dtype_of(embedding_input)))


def _find_token_lookup(graph: ir.Graph) -> ir.Node:
    """Return the node that looks up token ids in the graph's main embedding table.

    Raise PatternMismatchError unless there is exactly one such node.
    """
    # Gemma can have a second, "per_layer" table, which gives each layer an extra input.
    lookups = [
        node
        for node in graph
        if operator(node) in _LOOKUPS
        and _are_token_ids(node.inputs[1])
        and "per_layer"
        not in str(getattr(trace_through(node.inputs[0], "Cast", "Reshape"), "name", ""))
    ]
    offsets = [found.offset_sums for n in lookups if (found := find_offsets(_lookup_result(n)))]
    lookups = [node for node in lookups if node.inputs[0] not in offsets]
    require(len(lookups) == 1, f"it looks tokens up in {len(lookups)} tables")
    is_by_column = attribute(lookups[0], "axis", 0) == 1
    require(not is_by_column or len(dims(lookups[0].inputs[0]) or ()) == 2, "its table is not flat")
    return lookups[0]


def _lookup_result(lookup: ir.Node) -> ir.Value:
    """Find the graph value that holds an embedding lookup's fully dequantised result."""
    # An asymmetrically quantised table has a separate Add for its offsets. See graph/offsets.py.
    results = (node.outputs[0] for node in lookup.outputs[0].consumers())
    return next((value for value in results if find_offsets(value)), lookup.outputs[0])


def _are_token_ids(value: ir.Value | None) -> bool:
    """Return whether the value is the `input_ids` input, perhaps with some ids replaced.

    For example, `Where(is_image, 0, input_ids)` counts.
    """
    value = trace_through(value, "Cast", "Identity")
    if value and (node := value.producer()):
        return node.op_type == "Where" and any(map(_are_token_ids, node.inputs[1:]))
    return value is not None and value.is_graph_input() and value.name == "input_ids"


def _is_result_scaled(lookup: ir.Node) -> bool:
    nodes = list(_lookup_result(lookup).consumers())
    while len(nodes) == 1 and nodes[0].op_type in ("Cast", "Transpose", "Identity"):
        nodes = list(nodes[0].outputs[0].consumers())
    return any(node.op_type == "Mul" for node in nodes)


def _copy_with_ancestors(
    editor: Editor, value: ir.Value, copies: dict[ir.Value, ir.Value]
) -> ir.Value:
    """Copy `value` and its upstream nodes and weights from another graph into `editor`'s graph.

    `copies` maps each source value to its copy. If `value` depends on a graph input, that input
    must already be in `copies`.
    """
    if value in copies:
        return copies[value]
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        copy = editor.import_constant(tensor, value.name, _PREFIX)
    elif (node := value.producer()) and len(node.outputs) == 1:
        inputs = [x and _copy_with_ancestors(editor, x, copies) for x in node.inputs]
        copy = editor.op(operator(node), *inputs, **node.attributes)
    else:
        raise PatternMismatchError("its embedding table is not a constant")
    copies[value] = copy
    return copy
