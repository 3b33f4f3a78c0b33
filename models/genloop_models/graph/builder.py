"""Appending nodes and constants to a graph, keeping track of each value's element type."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

_PREDICATES = {"Equal", "Less", "GreaterOrEqual"}
# An operator's result has the type of its first input, but for these.
_TYPED_LIKE = {"Where": 1, "com.microsoft.GatherBlockQuantized": 2}

Value = ir.Value
Operand = Value | int | Sequence[int] | None  # Whole numbers become int64 constants.


def dtype_of(value: Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return value.dtype.numpy()


def tensor_type(dtype: DTypeLike) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))


class Builder:
    """`prefix` keeps the new constants' names apart from those that the graph already has."""

    def __init__(self, graph: ir.Graph, prefix: str = "") -> None:
        self._graph, self._prefix = graph, prefix
        self._constants: dict[tuple[object, ...], Value] = {}
        self._serial = count()
        self.scope = prefix  # Begins the name of each node, for profiles and error messages.

    def constant(self, content: Any, dtype: DTypeLike = np.int64) -> Value:
        array = np.asarray(content, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"{self._prefix}constant.{len(self._constants)}"
            self._constants[key] = self.initializer(name, ir.tensor(array, name=name))
        return self._constants[key]

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> Value:
        shape = ir.Shape(tensor.shape.numpy())
        value = Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def op(self, operator: str, *operands: Operand, **attributes: Any) -> Value:
        """Add a node with one result. A contrib operator is written `com.microsoft.Name`."""
        return self.ops(1, operator, *operands, **attributes)[0]

    def ops(
        self, results: int, operator: str, *operands: Operand, **attributes: Any
    ) -> list[Value]:
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        domain, _, op_type = operator.rpartition(".")
        name = f"{self.scope}/{op_type}.{next(self._serial)}"
        model = inputs[_TYPED_LIKE.get(operator, 0)]
        assert model is not None
        dtype: DTypeLike = np.bool_ if operator in _PREDICATES else dtype_of(model)
        outputs = [
            Value(name=f"{name}:{index}", type=tensor_type(dtype)) for index in range(results)
        ]
        self._graph.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)
        )
        return outputs

    def _typed(self, value: Value, dtype: DTypeLike) -> Value:
        value.type = tensor_type(dtype)
        return value

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        if dtype_of(value) == dtype:
            return value
        return self._typed(self.op("Cast", value, to=int(tensor_type(dtype).dtype)), dtype)

    def shape(self, value: Value, axis: int | None = None) -> Value:
        """The whole shape, or a vector of one axis's size."""
        bounds = {} if axis is None else {"start": axis, "end": axis + 1}
        return self._typed(self.op("Shape", value, **bounds), np.int64)

    def zeros(self, shape: Value, dtype: DTypeLike) -> Value:
        zero = ir.tensor(np.zeros(1, dtype))
        return self._typed(self.op("ConstantOfShape", shape, value=zero), dtype)

    def top_k(self, value: Value, count: Operand, largest: bool = True) -> tuple[Value, Value]:
        values, indices = self.ops(2, "TopK", value, count, axis=-1, largest=int(largest))
        return values, self._typed(indices, np.int64)

    def split(self, value: Value, sizes: Sequence[int]) -> list[Value]:
        """Along the last axis."""
        if len(sizes) == 2 and sizes[0] != sizes[1]:  # No provider can capture such a Split.
            bounds = (0, sizes[0]), (sizes[0], sum(sizes))
            return [self.op("Slice", value, [start], [end], [-1]) for start, end in bounds]
        return self.ops(len(sizes), "Split", value, sizes, axis=-1) if sizes[1:] else [value]

    def scaled(self, value: Value, factor: float) -> Value:
        if factor == 1:
            return value
        return self.op("Mul", value, self.constant(factor, dtype_of(value)))
