"""Fills in the tensor shapes that an exporter left out of an ONNX graph.

genloop's graph rewrites need these shapes. ONNX's own shape inference cannot supply them, because
it stops at the first onnxruntime contrib operator. This module covers only what the rewrites need:
operators that treat each token independently, such as matmuls and norms.

See also inference.py, which leaves the graph unchanged and predicts what onnxruntime will infer.
"""

import onnx_ir as ir

from genloop_models.graph.patterns import (
    ARITHMETIC,
    GQA,
    GQA_PAST_KEYS,
    MATMUL_NBITS,
    MOE_OPERATORS,
    QUANTISED_GATHER,
    RMS_NORMS,
    ROTARY_OPERATORS,
    SKIP_NORMS,
    UNARY,
    attribute,
    constant_list,
    dims,
    input_of,
    last_axis_slice,
    operator,
)

Dims = tuple[int, ...]  # A dynamic axis has -1.

SHAPE_PRESERVING_OPS = {*UNARY, *RMS_NORMS, *ROTARY_OPERATORS, *MOE_OPERATORS, "LayerNormalization"}


def declare_shapes(graph: ir.Graph) -> None:
    """Fill in the shape of each node output that has an element type but no shape.

    The nodes must be in topological order.
    """
    for node in graph:
        if node.inputs and any(output.shape is None for output in node.outputs):
            for output, shape in zip(node.outputs, _result_shapes(node), strict=False):
                if shape and output.shape is None and output.type is not None:
                    output.shape = as_shape(shape)


def as_shape(sizes: Dims) -> ir.Shape:
    """Convert sizes, with -1 for a dynamic axis, to a shape with no symbolic names."""
    return ir.Shape([None if size < 0 else size for size in sizes])


def _result_shapes(node: ir.Node) -> list[Dims | None]:
    name, first, second = operator(node), dims(node.inputs[0]), dims(input_of(node, 1))
    if name == "Reshape":
        return [_reshape_result(node, first)]
    if not first:
        return []
    if name in SHAPE_PRESERVING_OPS:
        return [first]
    if name in SKIP_NORMS:
        return [first, None, None, first]
    if name in ARITHMETIC or name == "Where":
        return [_broadcast([dims(value) for value in node.inputs])]
    if name == MATMUL_NBITS:
        return [(*first[:-1], attribute(node, "N"))]
    if name == "MatMul" and second and len(second) == 2:
        return [(*first[:-1], second[1])]
    if name == "Split" and attribute(node, "axis") == -1:
        return [(*first[:-1], size) for size in constant_list(input_of(node, 1)) or []]
    if (kept := last_axis_slice(node, len(first))) and 0 <= kept.start < kept.stop <= first[-1]:
        return [(*first[:-1], len(kept))]
    if name == "Transpose" and (order := attribute(node, "perm")) and len(order) == len(first):
        return [tuple(first[axis] for axis in order)]
    if name == "Gather" and second is not None and (at := attribute(node, "axis", 0)) >= 0:
        return [(*first[:at], *second, *first[at + 1 :])]
    if name == QUANTISED_GATHER and second and len(first) == 2:
        scales, by_row = dims(input_of(node, 2)), attribute(node, "gather_axis", 0) == 0
        packs_bytes = getattr(node.inputs[0], "dtype", None) == ir.DataType.UINT8
        width = first[1] * (8 // attribute(node, "bits", 4) if packs_bytes else 1)
        return [(*second, width)] if scales and by_row else []
    if name == GQA and len(first) == 3 and (past := dims(input_of(node, GQA_PAST_KEYS))):
        return [(*first[:2], max(attribute(node, "num_heads") * past[-1], -1))]
    if name == "Attention" and len(first) == 3:
        return [(*first[:2], -1)]
    return []


def _reshape_result(node: ir.Node, source: Dims | None) -> Dims | None:
    target = constant_list(input_of(node, 1))
    if target and not attribute(node, "allowzero"):
        copied = [*(source or ()), *[-1] * len(target)]
        return tuple(size or copied[axis] for axis, size in enumerate(target))
    shape = node.inputs[1].producer() if node.inputs[1] else None
    takes_a_whole_shape = shape and shape.op_type == "Shape" and not shape.attributes
    return dims(shape.inputs[0]) if shape and takes_a_whole_shape else None


def _broadcast(shapes: list[Dims | None]) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    rank = max(map(len, known))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in known), strict=True)
    return tuple(max(sizes) if max(sizes) > 1 else min(sizes) for sizes in columns)
