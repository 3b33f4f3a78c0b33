"""Predicts the shapes that onnxruntime will infer for a graph and pass to a provider's compiler.

ONNX's shape inference stops at onnxruntime's contrib operators. So inference runs on a copy of the
graph, where each contrib operator is replaced by a standard operator with the same output shape.
"""

from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx import helper

from genloop_models.graph.patterns import (
    CAUSAL_CONV,
    DTYPE_NAMES,
    GQA,
    LINEAR_ATTENTION,
    MATMUL_NBITS,
    QUANTISED_GATHER,
    SKIP_NORMS,
    attribute,
    dims,
    input_of,
    operator,
)
from genloop_models.graph.shapes import SHAPE_PRESERVING_OPS

AxisSize = int | str | None  # A number, a graph input's name for the axis, or None if unknown.
InferredShape = tuple[AxisSize, ...]

# The shape-preserving operators that ONNX does not know. One of them is in the standard domain.
_SHAPE_PRESERVING_CONTRIB = {op for op in SHAPE_PRESERVING_OPS if op.startswith("com.microsoft.")}
_SHAPE_PRESERVING_CONTRIB |= {"SimplifiedLayerNormalization"}
_MAX_SHAPE_ELEMENTS = 64  # A constant with more elements is no shape, so its values are left out.


class InferredShapes:
    """Looks up the shape and element type of any value in an ONNX graph.

    The constructor runs shape inference on `model`, which is slow. Pass no model to skip inference,
    and get only the shapes and types that the graph already declares.
    """

    def __init__(self, model: ir.Model | None = None) -> None:
        self._inferred = _infer(model) if model else {}
        inputs = [list(value.shape or ()) for value in (model.graph.inputs if model else ())]
        self._names = {str(size) for shape in inputs for size in shape}
        sizes = [size for shape in inputs for size in shape]
        self._is_static = bool(sizes) and all(isinstance(size, int) for size in sizes)
        # Inputs may each have their own name for the batch, which is one size all the same.
        self._batch_names = {str(shape[0]) for shape in inputs if len(shape) > 1}

    def shape_of(self, value: ir.Value | None) -> InferredShape | None:
        if value is None:
            return None
        inferred = self._inferred.get(str(value.name))
        if inferred is not None and inferred.HasField("shape"):
            axes = inferred.shape.dim
            sizes = (s.dim_value if s.HasField("dim_value") else s.dim_param for s in axes)
            return tuple(s if isinstance(s, int) or s in self._names else None for s in sizes)
        declared = dims(value)
        return None if declared is None else tuple(None if s < 0 else s for s in declared)

    def is_dynamic(self, value: ir.Value | None, axes: Sequence[int] | None = None) -> bool:
        """Return whether any of the given axes (by default, all) of `value` may vary in size.

        If all the graph's inputs have fixed shapes, the result is always False. Otherwise an axis
        whose size could not be inferred counts as varying.
        """
        shape = self.shape_of(value)
        sizes = [shape[axis % len(shape)] for axis in axes] if shape and axes else shape
        return not self._is_static and (sizes is None or not all(isinstance(s, int) for s in sizes))

    def is_folded(self, value: ir.Value) -> bool:
        """Return whether onnxruntime will fold the value into a constant at load.

        Such a value depends only on constants and static shapes.
        """
        pending, seen = [value], {value}
        for each in pending:
            if each.is_graph_input():
                return False
            node = each.producer()
            if node and (node.op_type != "Shape" or self.is_dynamic(node.inputs[0])):
                pending += (operands := {x for x in node.inputs if x is not None} - seen)
                seen |= operands
        return True

    def type_name(self, value: ir.Value) -> str:
        inferred = self._inferred.get(str(value.name))
        dtype = value.dtype or ir.DataType(0 if inferred is None else inferred.elem_type)
        return DTYPE_NAMES.get(dtype, dtype.name.lower())

    def sizes_differ(self, first: AxisSize, second: AxisSize) -> bool:
        """Return whether two axis sizes differ, such as 4 and 8, or 4 and "seq".

        A size is a number, a dynamic axis's name, or None if unknown. If either is None, the result
        is False.
        """
        # Graph inputs may use different names for the batch size, so those names count as equal.
        is_known = first is not None and second is not None
        return is_known and first != second and not {first, second} <= self._batch_names


def _infer(model: ir.Model) -> dict[str, onnx.TypeProto.Tensor]:
    graph, source = onnx.GraphProto(), model.graph
    for value in source.inputs:
        graph.input.append(ir.serde.serialize_value(value))
    for name, value in source.initializers.items():
        tensor = value.const_value
        if tensor is None or value.is_graph_input():
            continue
        if tensor.size <= _MAX_SHAPE_ELEMENTS and not isinstance(tensor, ir.ExternalTensor):
            graph.initializer.append(ir.serde.serialize_tensor(tensor))
            graph.initializer[-1].name = name
        else:
            graph.input.append(_value_info(name, tensor.dtype, tensor.shape.numpy()))
    for node in source:
        graph.node.extend(_standard_nodes(node, graph))
        typed = (value for value in node.outputs if value.name and value.type)
        graph.value_info.extend(map(ir.serde.serialize_value, typed))
    opsets = [helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    try:
        proto = helper.make_model(graph, opset_imports=opsets)
        graph = onnx.shape_inference.infer_shapes(proto).graph
    except onnx.shape_inference.InferenceError:
        return {}  # onnxruntime will say what is wrong with the graph.
    return {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}


def _value_info(name: str, dtype: ir.DataType | None, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, int(dtype or 0), shape)


def _standard_nodes(node: ir.Node, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield standard ONNX nodes whose outputs have the same shapes as those of `node`.

    For example, a MatMulNBits becomes a MatMul, and a dummy weight for that MatMul is added to
    `graph`'s inputs. Nothing is yielded for an operator that has no such stand-in.
    """
    name, result = operator(node), str(node.outputs[0].name)

    def same_shape(output: int, position: int) -> Iterator[onnx.NodeProto]:
        source = input_of(node, position)
        if source and output < len(node.outputs) and (given := node.outputs[output].name):
            yield helper.make_node("Identity", [str(source.name)], [given])

    def add_weight_input(*shape: int) -> str:
        scales = input_of(node, 2)
        graph.input.append(_value_info(f"{result}/table", scales.dtype if scales else None, shape))
        return graph.input[-1].name

    first, second = (getattr(input_of(node, position), "name", "") for position in (0, 1))
    if name in _SHAPE_PRESERVING_CONTRIB:
        yield from same_shape(0, 0)
    elif name in SKIP_NORMS:
        yield from (*same_shape(0, 0), *same_shape(3, 0))
    elif name == GQA:
        yield from (*(same_shape(0, 0) if second else ()), *same_shape(1, 3), *same_shape(2, 4))
    elif name == CAUSAL_CONV:
        yield from (*same_shape(0, 0), *same_shape(1, 3))
    elif name == LINEAR_ATTENTION:
        has_values_shape = attribute(node, "q_num_heads", 0) <= attribute(node, "kv_num_heads", 0)
        yield from (*(same_shape(0, 2) if has_values_shape else ()), *same_shape(1, 3))
    elif name == MATMUL_NBITS:
        weights = add_weight_input(attribute(node, "K", 1), attribute(node, "N", 1))
        yield helper.make_node("MatMul", [first, weights], [result])
    elif name == QUANTISED_GATHER:
        scales = dims(input_of(node, 2)) or ()
        if len(scales) == 2 and attribute(node, "gather_axis", 0) == 0:
            rows = add_weight_input(scales[0], scales[1] * attribute(node, "block_size", 128))
            yield helper.make_node("Gather", [rows, second], [result])
    elif not node.domain and not any(a.type == a.type.GRAPH for a in node.attributes.values()):
        yield ir.serde.serialize_node(node)
