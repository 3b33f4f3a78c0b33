"""Simplifies two inputs that some providers cannot take: 3-D positions and `num_logits_to_keep`."""

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.follow import (
    MULTIMODAL_ROTATION,
    TO_THE_END,
    attribute,
    before,
    dims,
    input_of,
    made_by,
    numbers,
    operator,
)
from genloop_models.graph.preflight import faults
from genloop_models.planning.analysis.interface import Interface
from genloop_models.planning.rewrite.editor import Editor

_KEEP_THE_VALUE = "Cast", "Identity", "Reshape", "Unsqueeze"
_KEPT_ATTRIBUTES = "interleaved", "num_heads", "rotary_embedding_dim", "scale", "is_packed_batching"


def has_multimodal_rotation(model: ir.Model) -> bool:
    return any(operator(node) == MULTIMODAL_ROTATION for node in model.graph)


def flatten_positions(model: ir.Model, name: str) -> bool:
    """Replace the 3-D position input `name` with an input shaped [batch, tokens].

    Qwen's graphs use M-RoPE, where each token has a position in time, in height and in width. For
    text the three positions are equal, so M-RoPE reduces to plain RoPE. Every provider runs plain
    RoPE, and the other rewrites recognise it. Return whether the graph was changed.
    """
    stacked = next((value for value in model.graph.inputs if value.name == name), None)
    shape = dims(stacked) or ()
    if stacked is None or stacked.shape is None or len(shape) != 3 or not 0 < shape[0] <= 4:
        return False
    editor = Editor(model, prefix="genloop/positions/")
    flat = ir.Value(name=name, type=stacked.type, shape=ir.Shape(stacked.shape[1:]))
    stacked.name = editor.new_name("stacked")
    editor.graph.inputs.append(flat)
    for node in list(editor.graph):
        if operator(node) == MULTIMODAL_ROTATION and node.inputs[1] is stacked:
            settings = {
                key: node.attributes[key] for key in _KEPT_ATTRIBUTES if key in node.attributes
            }
            plain = editor.op(
                "com.microsoft.RotaryEmbedding", node.inputs[0], flat, *node.inputs[2:], **settings
            )
            editor.replace(node.outputs[0], plain)
        elif _is_one_row(node.outputs[0], stacked):
            node.outputs[0].replace_all_uses_with(flat)
        elif node.op_type == "Where" and (lookup := _same_lookup(node, flat)):
            node.outputs[0].replace_all_uses_with(lookup)
    # Any use that was not recognised gets the flat positions, repeated for each row.
    rows = editor.op("Gather", editor.op("Unsqueeze", flat, [0]), [0] * shape[0], axis=0)
    rows.type, rows.shape = stacked.type, stacked.shape
    stacked.replace_all_uses_with(rows)
    editor.tidy()
    return True


def _is_one_row(value: ir.Value, stacked: ir.Value) -> bool:
    """Return whether the value is `stacked[i]`: one of M-RoPE's three sets of position ids."""
    squeeze = made_by(value, "Squeeze")
    gather = made_by(input_of(squeeze, 0) or value, "Gather")
    if not gather or attribute(gather, "axis", 0) != 0 or value.is_graph_output():
        return False
    if squeeze and numbers(input_of(squeeze, 1)) != [0]:
        return False
    source = gather.inputs[0]
    # Exporters broadcast the positions to the shape that they already have.
    is_stacked = before(source, "Reshape", "Expand", "Unsqueeze", "Identity") is stacked
    takes_one = dims(gather.inputs[1]) == ((1,) if squeeze else ())
    return bool(source and is_stacked and source.shape == stacked.shape and takes_one)


def _same_lookup(where: ir.Node, positions: ir.Value) -> ir.Value | None:
    """Return the value that can replace a Where between two identical RoPE table lookups.

    M-RoPE uses Where nodes to pick each channel from one of three lookups. Those nodes become
    redundant once every lookup uses the same `positions`. Return None for any other Where.
    """
    first, second = (made_by(value, "Gather") for value in where.inputs[1:])
    if not (first and second) or first.inputs != second.inputs or first.inputs[1] is not positions:
        return None
    by_row = attribute(first, "axis", 0) == attribute(second, "axis", 0) == 0
    by_channel = dims(where.inputs[0]) == (dims(first.inputs[0]) or ())[1:]
    return second.outputs[0] if by_row and by_channel else None


def drop_logit_count(model: ir.Model, interface: Interface, target: Capabilities) -> bool:
    """Remove each `x[:, -num_logits_to_keep:]` Slice that the provider would miscompute.

    The graph then gives logits for every token. Later, speed/rows.py drops the unwanted tokens with
    a Gather instead. Return whether the graph was changed.
    """
    count = interface.inputs.get("num_logits_to_keep")
    if count is None or (dims(interface.logits) or ())[1] > 0:
        return False
    cuts = [node for node in model.graph if _keeps_last_rows(node, count) and faults(node, target)]
    editor = Editor(model, prefix="genloop/count/")
    for cut in cuts:
        assert cut.inputs[0] is not None
        editor.replace(cut.outputs[0], cut.inputs[0])
    if cuts:
        editor.tidy()
    return bool(cuts)


def _keeps_last_rows(node: ir.Node, count: ir.Value) -> bool:
    """Return whether the node is `x[:, -count:]`."""
    if node.op_type != "Slice":
        return False
    negation = made_by(before(input_of(node, 1), *_KEEP_THE_VALUE), "Neg")
    ends, axes, steps = (numbers(before(input_of(node, at), *_KEEP_THE_VALUE)) for at in (2, 3, 4))
    is_plain = axes == [1] and (steps == [1] or input_of(node, 4) is None)
    is_counted = before(input_of(negation, 0), *_KEEP_THE_VALUE) is count
    return is_plain and is_counted and (ends or [0])[0] >= TO_THE_END
