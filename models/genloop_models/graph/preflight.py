"""Naming the nodes that a provider would reject or silently miscompute, before it sees them."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from genloop_models.capabilities import Capabilities, Condition, Rule
from genloop_models.graph.follow import (
    DTYPE_NAMES,
    attribute,
    before,
    dims,
    input_of,
    is_empty,
    is_weight,
    made_by,
    operator,
)


def _has_inner_axis(node: ir.Node) -> bool:
    return attribute(node, "axis", -1) not in (-1, len(dims(node.inputs[0]) or ()) - 1)


def _rotates_part(node: ir.Node) -> bool:
    table, past = dims(input_of(node, 7)), dims(input_of(node, 3))
    return bool(table and past and 0 < 2 * table[-1] < past[-1])


def _reads_a_present(node: ir.Node) -> bool:
    keys = before(input_of(node, 1), "Reshape", "Transpose")
    writer = made_by(keys, "Attention")
    return writer is not None and keys in writer.outputs[1:]


_CONDITIONS: dict[Condition, Callable[[ir.Node], bool]] = {
    "being used": lambda node: True,
    "an inner axis": _has_inner_axis,
    "an empty K and V": lambda node: is_empty(input_of(node, 1)),
    "a partial rotation": _rotates_part,
    "another layer's cache as K and V": _reads_a_present,
}


def problems(model: ir.Model, target: Capabilities) -> list[str]:
    found = []
    for value in (*model.graph.inputs, *model.graph.outputs):
        dtype = _type_name(value)
        if "float" in dtype and dtype not in target.dtypes:
            found.append(f"{value.name} is {dtype}, which {target.name} does not compute in")
            break
    for output in model.graph.outputs if target.operators else ():
        if (source := before(output, "Identity")) and source.is_graph_input():
            found.append(f"the output {output.name} only repeats an input, which ends the process")
    for node in _computed_nodes(model, model.graph, target):
        found += [f"{operator(node)} node {node.name!r}: {fault}" for fault in faults(node, target)]
    return found


def faults(node: ir.Node, target: Capabilities) -> list[str]:
    if target.operators is not None and operator(node) not in {
        *target.operators,
        "com.microsoft.EPContext",
    }:
        return ["the operator is not supported"]
    broken = ((rule, _use(node, rule)) for rule in target.rules if rule.operator == operator(node))
    return [f"{use} {rule.consequence}" for rule, use in broken if use]


def _computed_nodes(
    model: ir.Model, graph: ir.Graph, target: Capabilities, depth: int = 0
) -> Iterator[ir.Node]:
    """What reaches the provider, once onnxruntime has inlined functions and folded constants."""
    for node in graph.all_nodes():
        function = model.functions.get(node.op_identifier())
        if function and depth < 8 and operator(node) not in (target.operators or ()):
            yield from _computed_nodes(model, function.graph, target, depth + 1)
        elif not all(value is None or is_weight(value) for value in node.inputs):
            yield node


def _use(node: ir.Node, rule: Rule) -> str | None:
    """The part of the node that breaks the rule."""
    if rule.condition is not None:
        return rule.condition if _CONDITIONS[rule.condition](node) else None
    if rule.attribute is not None:
        setting = attribute(node, rule.attribute, rule.default)
        return None if setting in rule.allowed else f"{rule.attribute}={setting}"
    if rule.output is not None:
        is_given = any(output.name for output in node.outputs[rule.output : rule.output + 1])
        return f"output {rule.output}" if is_given else None
    value = None if rule.input is None else input_of(node, rule.input)
    if value is None or (rule.input_types and _type_name(value) not in rule.input_types):
        return None
    return f"input {rule.input}" + (f" of type {_type_name(value)}" if rule.input_types else "")


def _type_name(value: ir.Value) -> str:
    dtype = value.dtype or ir.DataType.UNDEFINED
    return DTYPE_NAMES.get(dtype, dtype.name.lower())
