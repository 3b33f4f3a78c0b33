"""Checks a graph before loading, for nodes that a provider would reject or silently miscompute."""

from collections.abc import Iterator

import onnx_ir as ir

from genloop_models.capabilities import Capabilities, OperatorRule
from genloop_models.graph.conditions import CONDITIONS
from genloop_models.graph.inference import InferredShapes
from genloop_models.graph.patterns import (
    attribute,
    input_of,
    is_used,
    is_weight,
    operator,
    trace_through,
)

_UNSUPPORTED = "the operator is not supported"  # These are listed first.


def find_problems(model: ir.Model, capabilities: Capabilities) -> list[str]:
    """Return a message for each part of the model that the provider would reject or miscompute."""
    found = []
    # Only a provider that compiles whole graphs has rules about shapes.
    shapes = InferredShapes(model if capabilities.supported_operators else None)
    for value in (*model.graph.inputs, *model.graph.outputs):
        dtype = shapes.type_name(value)
        if "float" in dtype and dtype not in capabilities.dtypes:
            found.append(f"{value.name} is {dtype}, which {capabilities.name} does not compute in")
            break
    for output in model.graph.outputs if capabilities.supported_operators else ():
        if (source := trace_through(output, "Identity")) and source.is_graph_input():
            found.append(f"the output {output.name} only repeats an input, which ends the process")
    if capabilities.supported_operators:
        found += _find_unused_values(model.graph, capabilities, shapes)
    for node in _provider_nodes(model, model.graph, capabilities):
        # Shapes are looked up by name, and a name inside a function may also be used outside it.
        known = shapes if node.graph is model.graph else None
        problems = find_node_problems(node, capabilities, known)
        found += [f"{_label(node)}: {problem}" for problem in problems]
    return sorted(found, key=lambda problem: not problem.endswith(_UNSUPPORTED))


def find_node_problems(
    node: ir.Node, capabilities: Capabilities, shapes: InferredShapes | None = None
) -> list[str]:
    """Return the reasons why the provider would reject or miscompute this node."""
    supported = capabilities.supported_operators
    if supported is not None and operator(node) not in {*supported, "com.microsoft.EPContext"}:
        return [_UNSUPPORTED]
    rules = (rule for rule in capabilities.operator_rules if rule.operator == operator(node))
    broken = ((rule, _describe_violation(node, rule, shapes or InferredShapes())) for rule in rules)
    return [f"{use} {rule.consequence}" for rule, use in broken if use]


def _label(node: ir.Node) -> str:
    return f"{operator(node)} node {node.name!r}"


def _find_unused_values(
    graph: ir.Graph, capabilities: Capabilities, shapes: InferredShapes
) -> Iterator[str]:
    """Yield a message for each unused graph input or node result.

    Unused values crash AMD's `hip` provider.
    """
    # The provider keeps unused inputs, and turns the results of a node with no consumers into graph
    # outputs. So its compiled graph expects more tensors than onnxruntime passes.
    for value in graph.inputs:
        if not (is_used(value) or value.is_initializer()):
            yield f"nothing reads the input {value.name}, which ends the process"
    for node in graph:
        results = [value for value in node.outputs if value.name]
        if any(value.uses() for value in results) or all(map(is_used, results)):
            continue
        is_removed = node.op_type == "Identity" or shapes.is_folded(node.outputs[0])
        if not (is_removed or find_node_problems(node, capabilities, shapes)):
            yield f"{_label(node)}: a result that nothing reads ends the process"


def _provider_nodes(
    model: ir.Model, graph: ir.Graph, capabilities: Capabilities, depth: int = 0
) -> Iterator[ir.Node]:
    """Yield the nodes that onnxruntime will hand to the execution provider.

    A call to an ONNX function is replaced by the function's body, and `depth` counts such nested
    calls. Nodes whose inputs are all constants are skipped, as onnxruntime computes them at load.
    """
    supported = capabilities.supported_operators or ()
    for node in graph.all_nodes():
        function = model.functions.get(node.op_identifier())
        if function and depth < 8 and operator(node) not in supported:
            yield from _provider_nodes(model, function.graph, capabilities, depth + 1)
        elif not all(value is None or is_weight(value) for value in node.inputs):
            yield node


def _describe_violation(node: ir.Node, rule: OperatorRule, shapes: InferredShapes) -> str | None:
    """Return a phrase for the part of `node` that a provider's `rule` forbids, or else None.

    Examples are "bits=8" for an attribute's value, and "input 3" for an optional input.
    """
    if rule.condition is not None:
        return rule.condition if CONDITIONS[rule.condition](node, shapes) else None
    if rule.attribute is not None:
        setting = attribute(node, rule.attribute, rule.default)
        return None if setting in rule.allowed_values else f"{rule.attribute}={setting}"
    if rule.output_index is not None:
        outputs = node.outputs[rule.output_index : rule.output_index + 1]
        return f"output {rule.output_index}" if any(output.name for output in outputs) else None
    value = None if rule.input_index is None else input_of(node, rule.input_index)
    if value is None or (rule.input_types and shapes.type_name(value) not in rule.input_types):
        return None
    kind = f" of type {shapes.type_name(value)}" if rule.input_types else ""
    return f"input {rule.input_index}{kind}"
