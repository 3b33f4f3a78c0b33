"""Makes each prefill chunk of a LongRoPE model pick its RoPE table by the whole prompt's length."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from genloop_models.graph.follow import (
    GQA,
    GQA_TABLES,
    ROTARY_INPUTS,
    attribute,
    constant,
    dims,
    input_of,
    made_by,
    operator,
    rotary_inputs,
)
from genloop_models.planning.analysis.interface import Interface
from genloop_models.planning.analysis.rope_thresholds import RopeThreshold
from genloop_models.planning.plan import Feed
from genloop_models.planning.rewrite.editor import Editor

_INPUT = "tokens_to_come"
_ROTATIONS = GQA, "com.microsoft.RotaryEmbedding"


def count_later_tokens(model: ir.Model, rope_thresholds: list[RopeThreshold]) -> None:
    """Make each LongRoPE length check also count the prompt tokens in later prefill chunks.

    A new graph input gives the number of those tokens. Chunked prefill would otherwise cache wrong
    keys, so this change is made even when rewrites are off.
    """
    editor = Editor(model, prefix="genloop/length/")
    model.graph.inputs.append(to_come := ir.val(_INPUT, ir.DataType.INT64, []))
    for rope_threshold in rope_thresholds:
        bound = rope_threshold.node.inputs[rope_threshold.bound]
        lowered = editor.op("Sub", bound, editor.op("Cast", to_come, to=_element_type(bound)))
        rope_threshold.node.replace_input_with(rope_threshold.bound, lowered)
    model.graph.sort()


def stack_tables(
    model: ir.Model, interface: Interface, rope_threshold: RopeThreshold
) -> list[Feed] | None:
    """Replace the `If` that chooses between LongRoPE's two tables with one concatenated table.

    The short-context rows come first, and the runtime selects the long-context rows by offsetting
    the positions. Without the `If`, short and long sequences can share a batch, and graph capture
    and compilation are possible.

    Return the updated descriptions of the graph's inputs, or None if the pattern does not match.
    """
    consumers = rope_threshold.node.outputs[0].consumers()
    if len(consumers) != 1 or operator(choice := consumers[0]) != "If":
        return None
    branches = [attribute(choice, name).outputs for name in ("else_branch", "then_branch")]
    short, long = branches if rope_threshold.is_true_if_long else branches[::-1]
    if not (_only_rotates(choice, interface) and _are_tables(short, long, rope_threshold.length)):
        return None
    editor = Editor(model, interface.feeds, prefix="genloop/tables/")
    for old, *tables in zip(choice.outputs, short, long, strict=True):
        first, second = (_copied(editor, table) for table in tables)
        stacked = editor.op("Concat", first, second, axis=0)
        editor.replace(old, stacked)
        (rows, width), more = dims(first) or (), dims(second) or ()
        stacked.type, stacked.shape = first.type, ir.Shape([rows + more[0], width])
    if "position_ids" not in interface.inputs:
        editor.feed(Feed("", "position_ids", "int64", (-1, -1)))
    model.graph.sort()
    return [
        replace(f, rope_threshold=rope_threshold.length) if f.role == "position_ids" else f
        for f in editor.feeds
    ]


def _only_rotates(choice: ir.Node, interface: Interface) -> bool:
    """Return whether RoPE operators are the only consumers of the RoPE tables and `position_ids`.

    `choice` is the `If` node that outputs the tables. Each consumer must use exactly these tables
    with these positions.
    """
    positions = interface.inputs.get("position_ids")
    values = [*choice.outputs, *([positions] if positions else [])]
    for node, at in (use for value in values for use in value.uses()):
        if operator(node) not in _ROTATIONS or at not in ROTARY_INPUTS[operator(node)]:
            return False
        *tables, given = rotary_inputs(node)
        if tables != list(choice.outputs):
            return False
        if given is not positions and not (operator(node) == GQA and given is None):
            return False
    rotating = (node for node in choice.graph or () if attribute(node, "do_rotary", 0))
    has_one_table = all(input_of(node, GQA_TABLES[0]) is choice.outputs[0] for node in rotating)
    return has_one_table and (positions is None or dims(positions) == (-1, -1))


def _are_tables(short: Sequence[ir.Value], long: Sequence[ir.Value], rows: int) -> bool:
    are_constant = all(ir.convenience.get_const_tensor(x) is not None for x in (*short, *long))
    shapes = [dims(table) or () for table in (*short, *long)]
    are_alike = {shape[1:] for shape in shapes} == {shapes[0][1:]} and len(shapes[0]) == 2
    return are_constant and are_alike and all(shape[0] == rows for shape in shapes[: len(short)])


def _copied(editor: Editor, table: ir.Value) -> ir.Value:
    """Copy a constant from an `If` branch into the main graph, as an initializer."""
    tensor = copy.copy(ir.convenience.get_const_tensor(table))
    assert tensor is not None
    tensor.name = editor.new_name("table")
    return editor.initializer(tensor)


def _element_type(value: ir.Value | None) -> int:
    """Return the ONNX element type of a constant, even if it is cast or declares no type."""
    if cast := made_by(value, "Cast"):
        return int(attribute(cast, "to"))
    declared = value.dtype if value else None
    return int(declared or ir.DataType.from_numpy(np.asarray(constant(value)).dtype))
