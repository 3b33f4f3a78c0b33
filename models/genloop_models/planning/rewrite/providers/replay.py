"""Checks whether a provider can capture and replay a decoder, as with CUDA graphs.

This module also replaces the Split nodes that would prevent capture.
"""

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.follow import GQA, attribute, input_of, is_weight, numbers, operator
from genloop_models.planning.rewrite.editor import Editor


def slice_uneven_splits(editor: Editor) -> int:
    """Replace each Split that would prevent graph capture with Slice nodes.

    Return the number of Splits that were replaced.
    """
    splits = [node for node in editor.graph if _is_uneven_split(node) and numbers(node.inputs[1])]
    for split in splits:
        axes, start = editor.constant([attribute(split, "axis", 0)]), 0
        for part, size in zip(split.outputs, numbers(split.inputs[1]) or [], strict=True):
            bounds = editor.constant([start]), editor.constant([start + size])
            editor.replace(part, editor.op("Slice", split.inputs[0], *bounds, axes))
            start += size
    return len(splits)


def why_not_replayed(graph: ir.Graph, target: Capabilities) -> str:
    """Return a message naming the first node that prevents graph capture, or "" if none does."""
    for node in graph:
        if obstacle := _obstacle(node, target):
            return f"{operator(node)} node {node.name!r} {obstacle}"
    return ""


def _obstacle(node: ir.Node, target: Capabilities) -> str:
    is_windowed = operator(node) == GQA and attribute(node, "local_window_size", -1) > 0
    if is_windowed and not target.captured_windows:
        return "would ignore its window"
    if _is_uneven_split(node):
        return "takes its sizes from host memory"
    # Shapes are joined on the host, and do not change between replays.
    is_joined_on_device = node.op_type == "Concat" and node.outputs[0].dtype != ir.DataType.INT64
    if is_joined_on_device and not all(map(is_weight, node.inputs)):
        return "takes its operands' places from host memory"
    if operator(node) not in target.captured_operators and not is_weight(node.outputs[0]):
        return "is not known to replay correctly"
    return ""


def _is_uneven_split(node: ir.Node) -> bool:
    """Return whether the node is a Split whose kernel would copy a table of sizes from host memory.

    Providers need no such table for equal parts, or for three parts along the last axis.
    """
    if node.op_type != "Split" or input_of(node, 1) is None:
        return False
    sizes = numbers(node.inputs[1]) or []
    return len(set(sizes)) != 1 and not (len(sizes) == 3 and attribute(node, "axis") == -1)
