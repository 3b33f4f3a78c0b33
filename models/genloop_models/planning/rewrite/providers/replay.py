"""Checks whether a provider can capture and replay a decoder, as with CUDA graphs.

This module also replaces the Split nodes that would prevent capture.
"""

import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.patterns import (
    GQA,
    attribute,
    constant_list,
    input_of,
    is_weight,
    operator,
)
from genloop_models.planning.rewrite.editor import Editor


def slice_uneven_splits(editor: Editor) -> int:
    """Replace each Split that would prevent graph capture with Slices, and return how many."""
    splits = [n for n in editor.graph if _is_uneven_split(n) and constant_list(n.inputs[1])]
    for split in splits:
        axes, start = editor.constant([attribute(split, "axis", 0)]), 0
        for part, size in zip(split.outputs, constant_list(split.inputs[1]) or [], strict=True):
            bounds = editor.constant([start]), editor.constant([start + size])
            editor.replace(part, editor.op("Slice", split.inputs[0], *bounds, axes))
            start += size
    return len(splits)


def why_not_capturable(graph: ir.Graph, capabilities: Capabilities) -> str:
    """Return a message naming the first node that prevents graph capture, or "" if none does."""
    for node in graph:
        if obstacle := _capture_obstacle(node, capabilities):
            return f"{operator(node)} node {node.name!r} {obstacle}"
    return ""


def _capture_obstacle(node: ir.Node, capabilities: Capabilities) -> str:
    is_windowed = operator(node) == GQA and attribute(node, "local_window_size", -1) > 0
    if is_windowed and not capabilities.can_capture_windows:
        return "would ignore its window"
    if _is_uneven_split(node):
        return "takes its sizes from host memory"
    # Shapes are joined on the host, and do not change between replays.
    is_joined_on_device = node.op_type == "Concat" and node.outputs[0].dtype != ir.DataType.INT64
    if is_joined_on_device and not all(map(is_weight, node.inputs)):
        return "takes its operands' places from host memory"
    if operator(node) not in capabilities.capturable_operators and not is_weight(node.outputs[0]):
        return "is not known to replay correctly"
    return ""


def _is_uneven_split(node: ir.Node) -> bool:
    """Return whether the node is a Split into unequal parts that would prevent graph capture.

    onnxruntime copies the parts' sizes from the host on every run, which cannot be captured. A
    Split into three parts along the last axis needs no such copy, so the answer for it is False.
    """
    if node.op_type != "Split" or input_of(node, 1) is None:
        return False
    sizes = constant_list(node.inputs[1]) or []
    return len(set(sizes)) != 1 and not (len(sizes) == 3 and attribute(node, "axis") == -1)
