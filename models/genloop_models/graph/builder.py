"""Adds nodes and constants to an ONNX graph, for both the converter and the rewrites."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from genloop_models.graph.patterns import QUANTISED_GATHER

_PREDICATES = {"Equal", "Less", "GreaterOrEqual"}
# A result usually has the type of the node's first input. For these, it has that of another input.
_TYPE_SOURCE_INPUT = {"Where": 1, QUANTISED_GATHER: 2}

Value = ir.Value
Operand = Value | int | Sequence[int] | None  # Whole numbers become int64 constants.


def dtype_of(value: Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return value.dtype.numpy()


def tensor_type(dtype: DTypeLike) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))


class GraphBuilder:
    """Appends nodes and constants to an ONNX graph.

    Node outputs are named and typed automatically. When adding to an existing graph, pass a
    `prefix` for the new names, so that they cannot clash with the old ones.

    The subclass `NewGraphBuilder` builds a graph from scratch, and `Editor` edits an existing one.
    """

    def __init__(self, graph: ir.Graph, prefix: str = "") -> None:
        self._graph = graph
        self._prefix = prefix
        self._constants: dict[tuple[object, ...], Value] = {}
        self._serial = count()
        # The start of each new node's name, such as "layers.3". Profiles and errors show it.
        self.scope = prefix.removesuffix("/")

    def new_name(self, hint: str) -> str:
        return f"{self.scope}/{hint}.{next(self._serial)}"

    def node(
        self, operator: str, *operands: Operand, output_count: int = 1, **attributes: Any
    ) -> ir.Node:
        """Append a node. A contrib operator is written `com.microsoft.Name`."""
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        domain, _, op_type = operator.rpartition(".")
        if domain:
            self._graph.opset_imports.setdefault(domain, 1)
        name = self.new_name(op_type)
        results = [
            Value(name=f"{name}:{index}", type=self._result_type(operator, inputs))
            for index in range(output_count)
        ]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=name)
        self._graph.append(node)
        return node

    def op(self, operator: str, *operands: Operand, **attributes: Any) -> Value:
        """Append a node, and return its first result."""
        return self.node(operator, *operands, **attributes).outputs[0]

    def multi_output_op(
        self, output_count: int, operator: str, *operands: Operand, **attributes: Any
    ) -> list[Value]:
        return list(self.node(operator, *operands, output_count=output_count, **attributes).outputs)

    def constant(self, content: Any, dtype: DTypeLike = np.int64) -> Value:
        """Add a small constant. Equal constants share one initializer."""
        array = np.asarray(content, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"{self._prefix}constant.{len(self._constants)}"
            self._constants[key] = self.initializer(ir.tensor(array, name=name))
        return self._constants[key]

    def initializer(self, tensor: ir.TensorProtocol) -> Value:
        """Add a tensor to the graph, under the tensor's own name."""
        value = ir.val(tensor.name, tensor.dtype, list(tensor.shape.numpy()), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def reshape(self, value: Value | None, *shape: int) -> Value:
        """Add a Reshape. A size of 0 copies the input's size on that axis, and -1 is inferred."""
        return self.op("Reshape", value, shape)

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        """Cast the value to another element type. No node is added if it already has that type."""
        if dtype_of(value) == dtype:
            return value
        return _set_dtype(self.op("Cast", value, to=int(tensor_type(dtype).dtype)), dtype)

    def shape(self, value: Value, axis: int | None = None) -> Value:
        """Add a Shape node that reads the value's shape.

        If `axis` is given, the result is a one-element vector with the size of that axis.
        """
        bounds = {} if axis is None else {"start": axis, "end": axis + 1}
        return _set_dtype(self.op("Shape", value, **bounds), np.int64)

    def zeros(self, shape: Value, dtype: DTypeLike) -> Value:
        zero = ir.tensor(np.zeros(1, dtype))
        return _set_dtype(self.op("ConstantOfShape", shape, value=zero), dtype)

    def top_k(self, value: Value, k: Operand, largest: bool = True) -> tuple[Value, Value]:
        """Add a TopK along the last axis, and return the chosen values and their indices."""
        values, indices = self.multi_output_op(2, "TopK", value, k, axis=-1, largest=int(largest))
        return values, _set_dtype(indices, np.int64)

    def split(self, value: Value, sizes: Sequence[int]) -> list[Value]:
        """Cut the last axis into parts of these sizes."""
        # Graph capture fails, on every provider, at a Split into two unequal parts.
        if len(sizes) == 2 and sizes[0] != sizes[1]:
            bounds = (0, sizes[0]), (sizes[0], sum(sizes))
            return [self.op("Slice", value, [start], [end], [-1]) for start, end in bounds]
        if not sizes[1:]:
            return [value]
        return self.multi_output_op(len(sizes), "Split", value, sizes, axis=-1)

    def scaled(self, value: Value, factor: float) -> Value:
        if factor == 1:
            return value
        return self.op("Mul", value, self.constant(factor, dtype_of(value)))

    def _result_type(self, operator: str, inputs: list[Value | None]) -> ir.TensorType | None:
        if operator in _PREDICATES:
            return tensor_type(np.bool_)
        like = inputs[_TYPE_SOURCE_INPUT.get(operator, 0)]
        assert like is not None
        return tensor_type(dtype_of(like))


def _set_dtype(value: Value, dtype: DTypeLike) -> Value:
    value.type = tensor_type(dtype)
    return value
