"""Makes each prefill chunk of a LongRoPE model pick its RoPE table by the whole prompt's length."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from genloop_models.graph.patterns import (
    GQA,
    GQA_ROPE_TABLES,
    ROTARY_INPUTS,
    attribute,
    constant,
    dims,
    input_of,
    match_producer,
    operator,
    rotary_inputs,
)
from genloop_models.planning.analysis.interface import DecoderInterface
from genloop_models.planning.analysis.rope_thresholds import RopeLengthCheck
from genloop_models.planning.plan import Feed
from genloop_models.planning.rewrite.editor import Editor

_INPUT = "tokens_to_come"
_ROTATIONS = GQA, "com.microsoft.RotaryEmbedding"


def add_tokens_to_come_input(model: ir.Model, checks: list[RopeLengthCheck]) -> None:
    """Add a graph input that counts the prompt tokens still to come in later prefill chunks.

    LongRoPE switches RoPE tables when the sequence length passes a threshold. Each comparison in
    `checks` is changed to count the later tokens too, so all of a prompt's chunks use one table.
    """
    editor = Editor(model, prefix="genloop/length/")
    model.graph.inputs.append(to_come := ir.val(_INPUT, ir.DataType.INT64, []))
    for check in checks:
        bound = check.node.inputs[check.constant_index]
        lowered = editor.op("Sub", bound, editor.op("Cast", to_come, to=_element_type(bound)))
        check.node.replace_input_with(check.constant_index, lowered)
    model.graph.sort()


def concat_rope_tables(
    model: ir.Model, interface: DecoderInterface, check: RopeLengthCheck
) -> list[Feed] | None:
    """Replace the `If` that chooses between LongRoPE's two tables with one concatenated table.

    The short-context rows come first, and the runtime selects the long-context rows by offsetting
    the positions. Without the `If`, short and long sequences can share a batch, and graph capture
    and compilation are possible.

    Return the updated descriptions of the graph's inputs, or None if the pattern does not match.
    """
    consumers = check.node.outputs[0].consumers()
    if len(consumers) != 1 or operator(if_node := consumers[0]) != "If":
        return None
    branches = [attribute(if_node, name).outputs for name in ("else_branch", "then_branch")]
    short, long = branches if check.is_true_if_long else branches[::-1]
    is_private = _is_used_only_by_rope(if_node, interface)
    if not (is_private and _are_rope_tables(short, long, check.threshold)):
        return None
    editor = Editor(model, interface.feeds, prefix="genloop/tables/")
    for old, *tables in zip(if_node.outputs, short, long, strict=True):
        first, second = (_copy_to_main_graph(editor, table) for table in tables)
        stacked = editor.op("Concat", first, second, axis=0)
        editor.replace(old, stacked)
        (rows, width), more = dims(first) or (), dims(second) or ()
        stacked.type, stacked.shape = first.type, ir.Shape([rows + more[0], width])
    if "position_ids" not in interface.inputs:
        editor.get_or_add_input(Feed("", "position_ids", "int64", (-1, -1)))
    model.graph.sort()
    return [
        replace(f, rope_threshold=check.threshold) if f.role == "position_ids" else f
        for f in editor.feeds
    ]


def _is_used_only_by_rope(if_node: ir.Node, interface: DecoderInterface) -> bool:
    """Return whether it is safe to concatenate the two LongRoPE tables that `if_node` picks from.

    Concatenating makes the table longer, and adds an offset to a long sequence's `position_ids`. So
    only RoPE may read the table or `position_ids`, and it must always read the two together.
    """
    positions = interface.inputs.get("position_ids")
    values = [*if_node.outputs, *([positions] if positions else [])]
    for node, at in (use for value in values for use in value.uses()):
        if operator(node) not in _ROTATIONS or at not in ROTARY_INPUTS[operator(node)]:
            return False
        *tables, given = rotary_inputs(node)
        if tables != list(if_node.outputs):
            return False
        if given is not positions and not (operator(node) == GQA and given is None):
            return False
    # Attention nodes with built-in RoPE must all take their tables from `if_node` too.
    rotating = (node for node in if_node.graph or () if attribute(node, "do_rotary", 0))
    has_one_table = all(input_of(n, GQA_ROPE_TABLES[0]) is if_node.outputs[0] for n in rotating)
    return has_one_table and (positions is None or dims(positions) == (-1, -1))


def _are_rope_tables(short: Sequence[ir.Value], long: Sequence[ir.Value], short_rows: int) -> bool:
    are_constant = all(ir.convenience.get_const_tensor(x) is not None for x in (*short, *long))
    shapes = [dims(table) or () for table in (*short, *long)]
    are_alike = {shape[1:] for shape in shapes} == {shapes[0][1:]} and len(shapes[0]) == 2
    return (
        are_constant and are_alike and all(shape[0] == short_rows for shape in shapes[: len(short)])
    )


def _copy_to_main_graph(editor: Editor, table: ir.Value) -> ir.Value:
    """Copy a constant from an `If` branch into the main graph, as an initializer."""
    tensor = copy.copy(ir.convenience.get_const_tensor(table))
    assert tensor is not None
    tensor.name = editor.new_name("table")
    return editor.initializer(tensor)


def _element_type(value: ir.Value | None) -> int:
    """Return the ONNX element type of `value`, which is a constant or a Cast node's output."""
    if cast := match_producer(value, "Cast"):
        return int(attribute(cast, "to"))
    declared = value.dtype if value else None
    return int(declared or ir.DataType.from_numpy(np.asarray(constant(value)).dtype))
