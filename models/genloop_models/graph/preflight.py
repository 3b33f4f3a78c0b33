"""Naming the nodes that a provider would reject or silently miscompute, before it sees them."""

from collections.abc import Iterator

import onnx_ir as ir

from genloop_models.capabilities import Capabilities, Rule
from genloop_models.graph.conditions import CONDITIONS
from genloop_models.graph.follow import (
    DTYPE_NAMES,
    attribute,
    before,
    input_of,
    is_weight,
    operator,
)
from genloop_models.graph.inference import Shapes


def problems(model: ir.Model, target: Capabilities) -> list[str]:
    """A sentence for each thing in the model that the provider cannot be trusted to run."""
    found = []
    for value in (*model.graph.inputs, *model.graph.outputs):
        dtype = _type_name(value)
        if "float" in dtype and dtype not in target.dtypes:
            found.append(f"{value.name} is {dtype}, which {target.name} does not compute in")
            break
    for output in model.graph.outputs if target.operators else ():
        if (source := before(output, "Identity")) and source.is_graph_input():
            found.append(f"the output {output.name} only repeats an input, which ends the process")
    # Only a provider that compiles whole graphs has rules about shapes.
    shapes = Shapes(model if target.operators else None)
    for node in _computed_nodes(model, model.graph, target):
        # Shapes are looked up by name, and a name inside a function may also be used outside it.
        known = shapes if node.graph is model.graph else None
        found += [f"{operator(node)} node {node.name!r}: {f}" for f in faults(node, target, known)]
    return found


def faults(node: ir.Node, target: Capabilities, shapes: Shapes | None = None) -> list[str]:
    """A phrase for each of the provider's rules that one node breaks."""
    if target.operators is not None and operator(node) not in {
        *target.operators,
        "com.microsoft.EPContext",
    }:
        return ["the operator is not supported"]
    rules = (rule for rule in target.rules if rule.operator == operator(node))
    broken = ((rule, _use(node, rule, shapes or Shapes())) for rule in rules)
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


def _use(node: ir.Node, rule: Rule, shapes: Shapes) -> str | None:
    """Name the part of the node that breaks the rule, or return None if it keeps the rule."""
    if rule.condition is not None:
        return rule.condition if CONDITIONS[rule.condition](node, shapes) else None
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
