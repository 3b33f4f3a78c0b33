"""Finds rotary embeddings that depend on the sequence's total length, and not only on position.

LongRoPE models, such as Phi-3.5 and Phi-4-mini, have two RoPE tables. Once a sequence is longer
than the *RoPE threshold*, every key must use the second table. Keys already cached with the first
table are then wrong. So each prefill chunk must pick its table by the whole prompt's length.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from genloop_models.graph.patterns import (
    GQA,
    PatternMismatchError,
    attribute,
    constant_list,
    dims,
    input_of,
    match_producer,
    operator,
    rotary_inputs,
    scalar,
    subgraphs,
    trace_through,
    upstream_nodes,
)
from genloop_models.planning.analysis.interface import DecoderInterface

_PASS_THROUGH_OPS = {"Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"}
_SCALING_OPS = {"Max", "Min", "Clip", "Mul", "Div", "Pow", "Log"}
# For `length OP bound`: whether the result flips just above the bound, and not just below it.
_CHANGES_ABOVE = {"Greater": True, "LessOrEqual": True, "GreaterOrEqual": False, "Less": False}


@dataclass(frozen=True)
class RopeLengthCheck:
    """A LongRoPE length check: a node that compares the sequence's length with a constant.

    The result chooses between the RoPE angles for short sequences and those for long sequences.
    """

    node: ir.Node
    constant_index: int  # Among the node's inputs.
    threshold: int  # The longest sequence that still takes the angles for short sequences.

    @property
    def is_true_if_long(self) -> bool:
        return self.node.op_type.startswith("Greater") == (self.constant_index == 1)


class _LengthExpr(NamedTuple):
    """A graph value that is a linear function of the numbers of cached tokens and new tokens.

    For example, the total sequence length is `1 * cached + 1 * new + 0`, or `_LengthExpr(1, 1, 0)`.
    """

    past: int  # Multiplies the number of cached tokens.
    new: int  # Multiplies the number of new tokens.
    offset: float = 0  # The constant term. The last token's position is (1, 1, -1).


_LengthExprs = dict[ir.Value | None, _LengthExpr]
_FUNCTION_OF_TOTAL = _LengthExpr(1, 1, math.nan)  # Some unknown function of the total length.
_POSITION_ROLES = ("position_ids", "attention_mask")
_REDUCTIONS = {
    ("ReduceMax", "position_ids"): _LengthExpr(1, 1, -1),
    ("ReduceSum", "attention_mask"): _LengthExpr(1, 1),
}


def find_rope_length_checks(graph: ir.Graph, interface: DecoderInterface) -> list[RopeLengthCheck]:
    """Return the nodes that choose RoPE angles by comparing the sequence length with a constant.

    LongRoPE graphs have such nodes, and most other graphs have none. Raise PatternMismatchError,
    naming the node, if the angles depend on the length in any other way.
    """
    deciding, checks = upstream_nodes(_angle_inputs(graph, interface)), []
    exprs: _LengthExprs = {}
    for node in (node for node in graph.all_nodes() if node in deciding):
        if node.op_type in _CHANGES_ABOVE and (check := _match_length_check(node, exprs)):
            checks.append(check)
        elif _is_length_dependent(node, exprs):
            raise PatternMismatchError(
                f"its rotary angles depend on the sequence's total length, at {operator(node)} "
                f"node {node.name!r}, as with dynamic NTK scaling"
            )
        elif count := _infer_length_expr(node, exprs, interface):
            exprs[node.outputs[0]] = count
    return checks


def declare_rope_table_shapes(graph: ir.Graph) -> None:
    """Declare the shape of LongRoPE's tables, so that later rewrites can read their width.

    A LongRoPE graph picks one of two tables with an `If` node. The tables have the same width but
    may differ in length, so the `If`'s outputs are declared as [unknown, width].
    """
    for node in (node for node in graph if node.op_type == "If"):
        branches = [branch.outputs for branch in subgraphs(node)]
        for result, *tables in zip(node.outputs, *branches, strict=False):
            widths = {(dims(table) or ())[1:] for table in tables}
            if len(widths) == 1 and len(width := widths.pop()) == 1 and width[0] > 0:
                result.type = result.type or tables[0].type
                result.shape = ir.Shape([None, width[0]])


def _angle_inputs(graph: ir.Graph, interface: DecoderInterface) -> list[ir.Value | None]:
    """Return the tensors that may hold RoPE's angles, or be computed from them.

    The list has the inputs of Cos and Sin nodes, the tables and positions of RoPE nodes, and the
    first layer's new keys. Some entries may be None.
    """
    values = [
        value
        for node in graph.all_nodes()
        for value in (node.inputs[:1] if operator(node) in ("Cos", "Sin") else rotary_inputs(node))
    ]
    # RoPE may be built from elementary operators, so also search back from the keys. The first
    # layer's keys precede all attention, so that search cannot stray into the attention mask.
    keys = interface.layers[0].present[0]
    if joined := match_producer(keys, "Concat"):
        return [*values, joined.inputs[-1]]
    return [*values, input_of(match_producer(keys, GQA, "Attention", "TensorScatter"), 1)]


def _infer_length_expr(
    node: ir.Node, exprs: _LengthExprs, interface: DecoderInterface
) -> _LengthExpr | None:
    """Work out how a node's output depends on the numbers of cached tokens and new tokens.

    For example, `sum(attention_mask) - 1` is `cached + new - 1`, or `_LengthExpr(1, 1, -1)`.
    `exprs` holds the results for earlier nodes. Return None if no dependence is recognised.
    """
    first = input_of(node, 0)
    if node.op_type in ("Add", "Sub") and any(value in exprs for value in node.inputs):
        left, right = (exprs.get(value) or _constant_expr(value) for value in node.inputs)
        sign = 1 if node.op_type == "Add" else -1
        if left is None or right is None:
            return None
        past, new = left.past + sign * right.past, left.new + sign * right.new
        return _LengthExpr(past, new, left.offset + sign * right.offset)
    has_total = any(exprs[x][:2] == (1, 1) for x in node.inputs if x in exprs)
    if node.op_type in _SCALING_OPS and has_total:
        are_scalars = all(x is None or x in exprs or _constant_expr(x) for x in node.inputs)
        return _FUNCTION_OF_TOTAL if are_scalars else None
    if first in exprs and node.op_type in (*_PASS_THROUGH_OPS, "ReduceMax", "Gather"):
        return exprs[first]
    roles = {value: role for role, value in interface.inputs.items()}
    source = trace_through(first, *_PASS_THROUGH_OPS)
    if source in roles and (found := _REDUCTIONS.get((node.op_type, roles[source]))):
        return found
    source = trace_through(first, *_PASS_THROUGH_OPS, "Add", "Sub", "Slice", "CumSum")
    if node.op_type == "ReduceMax" and source in roles and roles[source] in _POSITION_ROLES:
        return _FUNCTION_OF_TOTAL
    return _axis_length(node, interface)


def _constant_expr(value: ir.Value | None) -> _LengthExpr | None:
    return None if (number := scalar(value)) is None else _LengthExpr(0, 0, number)


def _axis_length(node: ir.Node, interface: DecoderInterface) -> _LengthExpr | None:
    """Recognise a node that reads a sequence length from a shape, as in `input_ids.shape[1]`.

    Return that length in terms of the cached and new token counts, or None for any other node.
    """
    is_part = node.op_type in ("Gather", "Slice")
    whole = match_producer(input_of(node, 0), "Shape") if is_part else node
    if whole is None or whole.op_type != "Shape":
        return None
    source, shape = whole.inputs[0], dims(whole.inputs[0]) or ()
    axes = range(len(shape))[attribute(whole, "start") : attribute(whole, "end")]
    first, end = (constant_list(input_of(node, position)) or [] for position in (1, 2))
    if node is not whole:
        if len(first) != 1:
            return None
        axes = axes[first[0] : end[0] if end else first[0] + 1 or None]
    if len(axes) != 1 or shape[axes[0]] > 0:
        return None
    role = next((role for role, value in interface.inputs.items() if value is source), None)
    if role and axes[0] == 1:
        return _LengthExpr(1, 1) if role == "attention_mask" else _LengthExpr(0, 1)
    is_past = any(source in layer.past for layer in interface.layers)
    return _LengthExpr(1, 0) if is_past and axes[0] == len(shape) - 2 else None


def _match_length_check(node: ir.Node, exprs: _LengthExprs) -> RopeLengthCheck | None:
    for constant_index in (1, 0):
        count = exprs.get(node.inputs[1 - constant_index])
        limit = scalar(node.inputs[constant_index])
        if count and limit is not None and count[:2] == (1, 1) and not math.isnan(count.offset):
            changes_above = _CHANGES_ABOVE[node.op_type] == (constant_index == 1)
            edge = min(max(limit - count.offset, 0), 1 << 62)
            threshold = math.floor(edge) if changes_above else math.ceil(edge) - 1
            return RopeLengthCheck(node, constant_index, threshold)
    return None


def _is_length_dependent(node: ir.Node, exprs: _LengthExprs) -> bool:
    """Return whether a node could make the RoPE angles depend on the sequence's total length.

    In LongRoPE, such a node compares the length with a scalar. In dynamic NTK, the node scales
    positions or frequencies by the length. `exprs` identifies the graph values that hold lengths.
    """
    totals = [value for value in node.inputs if value in exprs and exprs[value][:2] == (1, 1)]
    if node.op_type in _CHANGES_ABOVE:
        # A comparison with each token's position makes a mask, which is the same for any length.
        return bool(totals) and all(x in exprs or scalar(x) is not None for x in node.inputs)
    # The length scales positions or frequencies. A product of sizes alone only computes a shape.
    if node.op_type in _SCALING_OPS and totals and not all(map(_is_size, node.inputs)):
        return True
    # Shape arithmetic uses integers, so assume that a float length is used to scale frequencies.
    return node.op_type in _SCALING_OPS and any(map(_is_float, totals))


def _is_size(value: ir.Value | None) -> bool:
    """Return whether the value is a size, such as a sequence length, and not per-token data.

    A value counts as a size if it is computed only from constants, tensor shapes and reductions
    such as `sum(attention_mask)`.
    """
    seen, pending = set[ir.Value](), [value]
    while pending:
        if (value := pending.pop()) is None or value in seen:
            continue
        seen.add(value)
        node = value.producer()
        if value.is_graph_input() or (node and node.op_type == "Range"):
            return False
        if node and node.op_type not in ("Shape", "ReduceMax", "ReduceSum"):
            pending += node.inputs
    return True


def _is_float(value: ir.Value | None) -> bool:
    while node := match_producer(value, "Add", "Sub", *_SCALING_OPS, *_PASS_THROUGH_OPS):
        if node.op_type == "Cast":
            return ir.DataType(attribute(node, "to")).is_floating_point()
        value = node.inputs[0]
    return False
