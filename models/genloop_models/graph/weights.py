"""Reads a graph's weights as floats, dequantising them if need be.

The `*_reader` functions recognise how a weight is stored without opening the weight files, and
return a function that reads the values. So a graph can be analysed without those files.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    MATMUL_NBITS,
    attribute,
    input_of,
    match_producer,
    operator,
    trace_through,
)

Floats = NDArray[np.float32]
LazyFloats = Callable[[], Floats]


def weight_reader(value: ir.Value | None, graph_file: GraphFile) -> LazyFloats | None:
    """Return a function that reads a constant as floats, or None if the value is not constant.

    A value that is computed only from constants, such as a transposed weight, counts too.
    """
    value = trace_through(value, "Identity", "Cast", "CastLike")
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return lambda: stored_values(tensor, graph_file).astype(np.float32, copy=False)
    node = match_producer(value, "Transpose", "Add", "Mul", "DequantizeLinear")
    if node is None or not (operands := _operand_readers(node, graph_file)):
        return None
    if node.op_type == "Transpose":
        return lambda: operands[0]().transpose(attribute(node, "perm"))
    if node.op_type == "DequantizeLinear":
        return lambda: _dequantise_linear(node, *(read() for read in operands))
    combine = np.add if node.op_type == "Add" else np.multiply
    return lambda: combine(operands[0](), operands[1]())


def matmul_weight_reader(node: ir.Node, graph_file: GraphFile) -> LazyFloats | None:
    """Return a function that reads a matmul node's weights as floats, [input size, output size].

    Return None for any other node, and for weights in a form that is not recognised.
    """
    if operator(node) == "MatMul":
        return weight_reader(node.inputs[1], graph_file)
    if operator(node) == "MatMulInteger":
        codes = weight_reader(node.inputs[1], graph_file)
        zero = weight_reader(input_of(node, 3), graph_file)
        return (lambda: codes() - zero()) if codes and zero else codes
    if operator(node) != MATMUL_NBITS or attribute(node, "weight_prepacked"):
        return None
    stored = [ir.convenience.get_const_tensor(x) for x in node.inputs[1:4] if x is not None]
    tensors = [tensor for tensor in stored if tensor is not None]
    is_plain = attribute(node, "bits", 4) in (2, 4, 8) and input_of(node, 4) is None
    if not is_plain or len(tensors) < len(stored):
        return None
    return lambda: _dequantise_nbits(node, *(stored_values(t, graph_file) for t in tensors))


def _operand_readers(node: ir.Node, graph_file: GraphFile) -> list[LazyFloats] | None:
    found = []
    for value in filter(None, node.inputs):
        if (read := weight_reader(value, graph_file)) is None:
            return None
        found.append(read)
    return found


def stored_bytes(tensor: ir.ExternalTensor, graph_file: GraphFile) -> NDArray[np.uint8]:
    """Memory-map a tensor's bytes from its weight file."""
    path = graph_file.real_paths[str(tensor.location)]
    return np.memmap(path, np.uint8, "r", tensor.offset or 0, (tensor.nbytes,))


def stored_values(tensor: ir.TensorProtocol, graph_file: GraphFile) -> NDArray[Any]:
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy())
    data = stored_bytes(tensor, graph_file)
    if tensor.dtype.bitwidth < 8:
        return np.asarray(ir.PackedTensor(data, tensor.dtype, shape=tensor.shape).numpy())
    return np.asarray(data).view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())


def _dequantise_linear(
    node: ir.Node, codes: Floats, scale: Floats, zero_point: Floats | None = None
) -> Floats:
    axis = attribute(node, "axis", 1)

    def for_each_code(values: Floats) -> Floats:
        if block := attribute(node, "block_size"):
            return np.asarray(values.take(np.arange(codes.shape[axis]) // block, axis))
        return values.reshape(-1, *[1] * (codes.ndim - 1 - axis % max(codes.ndim, 1)))

    centred: Floats = codes if zero_point is None else codes - for_each_code(zero_point)
    return np.asarray(centred * for_each_code(scale), np.float32)


def _dequantise_nbits(
    node: ir.Node,
    packed: NDArray[Any],
    scales: NDArray[Any],
    zero_points: NDArray[Any] | None = None,
) -> Floats:
    """Dequantise a MatMulNBits node's weights to a matrix of shape [input size, output size].

    `packed` holds one row of quantisation blocks for each output. Within a byte, the first weight
    is in the lowest bits.
    """
    bits, outputs = attribute(node, "bits", 4), attribute(node, "N")

    def unpacked(data: NDArray[Any]) -> NDArray[Any]:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        codes: NDArray[Any] = (data.reshape(outputs, -1, 1) >> shifts) & ((1 << bits) - 1)
        return codes.reshape(outputs, -1)

    rows = unpacked(packed).astype(np.float32).reshape(outputs, -1, attribute(node, "block_size"))
    if zero_points is None:
        rows -= 1 << (bits - 1)
    else:
        is_packed = zero_points.dtype == np.uint8
        zero_points = unpacked(zero_points) if is_packed else zero_points.reshape(outputs, -1)
        rows -= zero_points[:, : rows.shape[1], None].astype(np.float32)
    rows *= scales.reshape(outputs, -1, 1).astype(np.float32)
    return rows.reshape(outputs, -1)[:, : attribute(node, "K")].T
