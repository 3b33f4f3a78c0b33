"""Simplifies how an ONNX decoder uses two of its inputs, so that more providers can run it.

The inputs are `position_ids` (if it is 3-D, as in Qwen's M-RoPE) and `num_logits_to_keep`.
"""

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.patterns import (
    MULTIMODAL_ROTARY,
    SLICE_TO_END,
    attribute,
    constant_list,
    dims,
    input_of,
    match_producer,
    operator,
    trace_through,
)
from genloop_models.graph.preflight import find_node_problems
from genloop_models.planning.analysis.interface import DecoderInterface
from genloop_models.planning.rewrite.editor import Editor

_PASS_THROUGH_OPS = "Cast", "Identity", "Reshape", "Unsqueeze"
_KEPT_ATTRIBUTES = "interleaved", "num_heads", "rotary_embedding_dim", "scale", "is_packed_batching"


def has_mrope(model: ir.Model) -> bool:
    return any(operator(node) == MULTIMODAL_ROTARY for node in model.graph)


def flatten_positions(model: ir.Model, input_name: str) -> bool:
    """Replace the 3-D position input `input_name` with an input shaped [batch, tokens].

    Qwen's graphs use M-RoPE, where each token has a position in time, in height and in width. For
    text the three positions are equal, so M-RoPE reduces to plain RoPE. Every provider runs plain
    RoPE, and the other rewrites recognise it. Return whether the graph was changed.
    """
    stacked = next((value for value in model.graph.inputs if value.name == input_name), None)
    shape = dims(stacked) or ()
    if stacked is None or stacked.shape is None or len(shape) != 3 or not 0 < shape[0] <= 4:
        return False
    editor = Editor(model, prefix="genloop/positions/")
    flat = ir.Value(name=input_name, type=stacked.type, shape=ir.Shape(stacked.shape[1:]))
    stacked.name = editor.new_name("stacked")
    editor.graph.inputs.append(flat)
    for node in list(editor.graph):
        if operator(node) == MULTIMODAL_ROTARY and node.inputs[1] is stacked:
            kept = {key: node.attributes[key] for key in _KEPT_ATTRIBUTES if key in node.attributes}
            plain = editor.op(
                "com.microsoft.RotaryEmbedding", node.inputs[0], flat, *node.inputs[2:], **kept
            )
            editor.replace(node.outputs[0], plain)
        elif _is_mrope_component(node.outputs[0], stacked):
            node.outputs[0].replace_all_uses_with(flat)
        elif node.op_type == "Where" and (lookup := _match_redundant_where(node, flat)):
            node.outputs[0].replace_all_uses_with(lookup)
    # Any use that was not recognised gets the flat positions, repeated for each row.
    rows = editor.op("Gather", editor.op("Unsqueeze", flat, [0]), [0] * shape[0], axis=0)
    rows.type, rows.shape = stacked.type, stacked.shape
    stacked.replace_all_uses_with(rows)
    editor.sort_and_prune()
    return True


def _is_mrope_component(value: ir.Value, positions: ir.Value) -> bool:
    """Return whether the value is `positions[i]`: one of M-RoPE's three sets of position ids."""
    squeeze = match_producer(value, "Squeeze")
    gather = match_producer(input_of(squeeze, 0) or value, "Gather")
    if not gather or attribute(gather, "axis", 0) != 0 or value.is_graph_output():
        return False
    if squeeze and constant_list(input_of(squeeze, 1)) != [0]:
        return False
    source = gather.inputs[0]
    # Exporters broadcast the positions to the shape that they already have.
    is_stacked = trace_through(source, "Reshape", "Expand", "Unsqueeze", "Identity") is positions
    takes_one = dims(gather.inputs[1]) == ((1,) if squeeze else ())
    return bool(source and is_stacked and source.shape == positions.shape and takes_one)


def _match_redundant_where(where: ir.Node, positions: ir.Value) -> ir.Value | None:
    """If both branches of a Where are the same `table[positions]` lookup, return that lookup."""
    # M-RoPE's Where nodes take each channel from the time, height or width lookup. Those lookups
    # are identical here, because `flatten_positions` has just given them the same positions.
    first, second = (match_producer(value, "Gather") for value in where.inputs[1:])
    if not (first and second) or first.inputs != second.inputs or first.inputs[1] is not positions:
        return None
    by_row = attribute(first, "axis", 0) == attribute(second, "axis", 0) == 0
    by_channel = dims(where.inputs[0]) == (dims(first.inputs[0]) or ())[1:]
    return second.outputs[0] if by_row and by_channel else None


def remove_logit_slices(
    model: ir.Model, interface: DecoderInterface, capabilities: Capabilities
) -> bool:
    """Remove each `x[:, -num_logits_to_keep:]` Slice that the provider would compute wrongly.

    Return whether any was removed. If so, the graph now gives logits for every token, and a later
    rewrite, `trim_to_logit_rows`, can drop the unwanted ones with a Gather.
    """
    count = interface.inputs.get("num_logits_to_keep")
    if count is None or (dims(interface.logits) or ())[1] > 0:
        return False
    slices = (node for node in model.graph if _is_last_tokens_slice(node, count))
    cuts = [node for node in slices if find_node_problems(node, capabilities)]
    editor = Editor(model, prefix="genloop/count/")
    for cut in cuts:
        assert cut.inputs[0] is not None
        editor.replace(cut.outputs[0], cut.inputs[0])
    if cuts:
        editor.sort_and_prune()
    return bool(cuts)


def _is_last_tokens_slice(node: ir.Node, num_tokens: ir.Value) -> bool:
    """Return whether the node is `x[:, -num_tokens:]`."""
    if node.op_type != "Slice":
        return False
    negation = match_producer(trace_through(input_of(node, 1), *_PASS_THROUGH_OPS), "Neg")
    ends, axes, steps = (
        constant_list(trace_through(input_of(node, at), *_PASS_THROUGH_OPS)) for at in (2, 3, 4)
    )
    is_plain = axes == [1] and (steps == [1] or input_of(node, 4) is None)
    is_counted = trace_through(input_of(negation, 0), *_PASS_THROUGH_OPS) is num_tokens
    return is_plain and is_counted and (ends or [0])[0] >= SLICE_TO_END
