"""Reads simple facts from an ONNX graph, such as the precision and the size limits."""

import onnx_ir as ir

from genloop_models.graph.patterns import (
    ROTARY_INPUTS,
    attribute,
    dims,
    input_of,
    last_dim,
    operator,
    rotary_inputs,
    trace_through,
)
from genloop_models.planning.analysis.interface import DecoderInterface, is_self_evicting
from genloop_models.planning.plan import ExpertShape


def position_limit(graph: ir.Graph, interface: DecoderInterface) -> int | None:
    """Return the longest context that RoPE tables and fixed caches allow, or None if unlimited."""
    limits = [layer.fixed_rows or -1 for layer in interface.layers if not is_self_evicting(layer)]
    positions = interface.inputs.get("position_ids")
    for node in graph:
        table = None
        if operator(node) in ROTARY_INPUTS:
            table = dims(rotary_inputs(node)[0])
        elif node.op_type == "Gather" and positions is not None and node.inputs[1] is positions:
            table = dims(node.inputs[0])
        if table and len(table) == 2:
            limits.append(table[0])
    return min((limit for limit in limits if limit > 0), default=None)


def precision(graph: ir.Graph, interface: DecoderInterface, was_bfloat16: bool) -> str:
    bits = [attribute(node, "bits", 4) for node in graph if node.op_type == "MatMulNBits"]
    floats = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
    dtype = "bfloat16" if was_bfloat16 else interface.layers[0].tensors[0].activation_dtype
    return f"int{min(bits)}" if bits else floats[dtype]


def input_width(graph: ir.Graph, name: str) -> int | None:
    """Return the size of an input's last axis. Return None for a dynamic axis or missing input."""
    size = last_dim(next((value for value in graph.inputs if value.name == name), None))
    return size if size > 0 else None


def num_patch_positions(vision_graph: ir.Graph) -> int | None:
    """Return a vision encoder's maximum number of patches per image side, or None if unknown."""
    rows = []
    for node in (node for node in vision_graph if node.op_type == "Gather"):
        source, table = trace_through(node.inputs[1], "Gather", "Clip", "Max"), dims(node.inputs[0])
        if source and source.name == "pixel_position_ids" and table and len(table) == 2:
            rows.append(table[0])
    return min((count for count in rows if count > 0), default=None)


def expert_shapes(graph: ir.Graph) -> tuple[ExpertShape, ...]:
    """Return the distinct shapes of the experts in the graph's QMoE nodes."""
    shapes = []
    for node in (node for node in graph if operator(node) == "com.microsoft.QMoE"):
        first, second = dims(input_of(node, 2)) or (), dims(input_of(node, 5)) or ()
        if len(first) == len(second) == 3 and (block := attribute(node, "block_size")):
            has_zero_points = input_of(node, 11) is not None
            shapes.append(ExpertShape(second[1], first[1] // 2, block, has_zero_points))
    return tuple(dict.fromkeys(shapes))


def quantised_input_sizes(graph: ir.Graph) -> set[int]:
    """Return the distinct input sizes (the `K` attribute) of the graph's MatMulNBits nodes."""
    return {attribute(node, "K") for node in graph if node.op_type == "MatMulNBits"}
