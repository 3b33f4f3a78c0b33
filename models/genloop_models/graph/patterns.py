"""Operator names and small queries for matching patterns in an ONNX graph.

Most queries accept None and then return None. So a caller can chain queries through several nodes,
and test for None once at the end.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

GQA = "com.microsoft.GroupQueryAttention"
CAUSAL_CONV = "com.microsoft.CausalConvWithState"
LINEAR_ATTENTION = "com.microsoft.LinearAttention"
MATMUL_NBITS = "com.microsoft.MatMulNBits"
QUANTISED_GATHER = "com.microsoft.GatherBlockQuantized"
MULTIMODAL_ROTARY = "com.microsoft.MRotaryEmbedding"
SKIP_NORMS = [f"com.microsoft.Skip{kind}LayerNormalization" for kind in ("", "Simplified")]
UNARY = {"Cast", "Identity", "Tanh", "Sigmoid", "Gelu", "Relu", "Erf", "Sqrt", "Neg", "Swish"}
UNARY |= {f"com.microsoft.{name}" for name in ("Gelu", "FastGelu", "QuickGelu", "BiasGelu")}
RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")
ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow"}
ROTARY_OPERATORS = ("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
MOE_OPERATORS = ("com.microsoft.MoE", "com.microsoft.QMoE")

# Positions among GroupQueryAttention's inputs. Q, K and V are the first three.
GQA_PAST_KEYS, GQA_LENGTHS, GQA_POSITIONS, GQA_HEAD_SINK = 3, 5, 9, 11
GQA_ROPE_TABLES = 7, 8  # Cosines, then sines.
GQA_SCALES = 12, 13  # The scales of int8 keys and values.
GQA_NORM_WEIGHTS = 14, 15  # The weights of the norms of Q and of K.
# The inputs at which each RoPE operator takes its cosines, its sines and its positions.
ROTARY_INPUTS = {
    GQA: (*GQA_ROPE_TABLES, GQA_POSITIONS),
    "RotaryEmbedding": (1, 2, 3),
    "com.microsoft.RotaryEmbedding": (2, 3, 1),
    MULTIMODAL_ROTARY: (2, 3, 1),
}

DTYPE_NAMES = {
    ir.DataType.FLOAT: "float32",
    ir.DataType.FLOAT16: "float16",
    ir.DataType.BFLOAT16: "bfloat16",
    ir.DataType.INT64: "int64",
    ir.DataType.INT32: "int32",
    ir.DataType.INT8: "int8",
    ir.DataType.BOOL: "bool",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
SLICE_TO_END = 2**31 - 1  # Exporters write at least this for a Slice that runs to the axis's end.


class PatternMismatchError(Exception):
    """Raised when a graph does not match the pattern that a rewrite needs.

    `genloop inspect` shows the message.
    """


def require(condition: object, message: str) -> None:
    """Raise PatternMismatchError with `message` unless the condition holds."""
    if not condition:
        raise PatternMismatchError(message)


def operator(node: ir.Node) -> str:
    """Return the node's qualified operator name, such as `com.microsoft.MatMulNBits`.

    A standard operator's name has no domain prefix.
    """
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None or found.is_ref() else found.value


def input_of(node: ir.Node | None, position: int) -> ir.Value | None:
    return node.inputs[position] if node and position < len(node.inputs) else None


def rotary_inputs(node: ir.Node) -> list[ir.Value | None]:
    """Return the cosine, sine and position inputs of a node that applies RoPE, or else []."""
    return [input_of(node, position) for position in ROTARY_INPUTS.get(operator(node), ())]


def match_producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """Return the node that produces `value` if its operator is among `operators`, or else None."""
    node = value.producer() if value is not None else None
    return node if node is not None and operator(node) in operators else None


def trace_through(value: ir.Value | None, *operators: str) -> ir.Value | None:
    """Walk backwards from `value`, skipping every node whose operator is among `operators`.

    Each step goes to the node's first input. For example, skipping "Cast" in `Cast(Cast(x))`
    returns `x`. If there is no node to skip, return `value` itself.
    """
    while node := match_producer(value, *operators):
        value = node.inputs[0]
    return value


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def upstream_nodes(values: Iterable[ir.Value | None]) -> set[ir.Node]:
    """Return every node that these values depend on, including nodes in subgraphs.

    The search stops at a Shape node, because a shape does not depend on the tensor's contents.
    """
    found, pending = set[ir.Node](), list(values)
    while pending:
        value = pending.pop()
        if (node := value.producer() if value is not None else None) and node not in found:
            found.add(node)
            pending += [] if node.op_type == "Shape" else node.inputs
            pending += [output for branch in subgraphs(node) for output in branch.outputs]
    return found


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return a constant's values, or None if the value is computed or is in a weight file."""
    value = trace_through(value, "Identity")
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor):
        return None
    return np.asarray(tensor.numpy())


def constant_list(value: ir.Value | None) -> list[Any] | None:
    array = constant(value)
    return None if array is None else array.ravel().tolist()


def scalar(value: ir.Value | None) -> float | None:
    values = constant_list(trace_through(value, "Cast", "CastLike"))
    return values[0] if values and len(values) == 1 else None


def dims(value: ir.Value | None) -> tuple[int, ...] | None:
    """Return the value's declared shape, with -1 for a dynamic axis, or None if it has none."""
    if value is None:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    shape = value.shape if tensor is None else tensor.shape
    return None if shape is None else tuple(d if isinstance(d, int) else -1 for d in shape)


def last_dim(value: ir.Value | None) -> int:
    """Return the declared size of the value's last axis, or -1 if it is dynamic or unknown."""
    return (dims(value) or (-1,))[-1]


def dtype_name(value: ir.Value) -> str:
    """Return the value's element type, such as "float16", or "" if it is not in `DTYPE_NAMES`."""
    return DTYPE_NAMES.get(value.dtype or ir.DataType.UNDEFINED, "")


def activation_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Return a tensor's declared shape, with -1 for a dynamic axis, or () if it is unknown.

    Unlike `dims`, this handles SkipLayerNormalization's residual output, whose shape exporters
    leave out. That output has the same shape as the node's main output.
    """
    norm = match_producer(value, *SKIP_NORMS)
    is_sum = norm is not None and value in norm.outputs[3:]
    return dims(value) or (dims(norm.outputs[0]) if norm and is_sum else None) or ()


def is_weight(value: ir.Value | None) -> bool:
    """Return whether the value is a constant, perhaps transposed, cast or dequantised."""
    value = trace_through(value, "Identity", "Transpose", "Cast", "DequantizeLinear")
    if value is None or value.is_graph_input():
        return False
    return value.is_initializer() or match_producer(value, "Constant") is not None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def has_no_tokens(value: ir.Value | None) -> bool:
    """Return whether the value is known to be an empty sequence, of shape [batch, 0, width]."""
    fill = match_producer(trace_through(value, "Cast", "CastLike"), "ConstantOfShape")
    shape = match_producer(input_of(fill, 0), "Concat")
    parts = shape.inputs[1:] if shape else ()
    tail = [n for part in parts for n in constant_list(part) or [None]]
    return (len(tail) == 2 and tail[0] == 0) or (dims(value) or ())[1:2] == (0,)


def transposed_weight(value: ir.Value | None) -> ir.Value | None:
    """Return the stored matrix if the value is `Transpose(matrix)`, or else None."""
    transpose = match_producer(value, "Transpose")
    weight = input_of(transpose, 0)
    if not (transpose and weight and weight.is_initializer() and is_weight(weight)):
        return None
    swaps = list(attribute(transpose, "perm", [1, 0])) == [1, 0]
    return weight if swaps and len(dims(weight) or ()) == 2 else None


def last_axis_slice(node: ir.Node, rank: int) -> range | None:
    """Return the range of indices that a Slice of the last axis keeps.

    `rank` is the rank of the Slice's input. Return None for any other node, and for a Slice whose
    bounds are not constants.
    """
    start, end, axes = (constant_list(input_of(node, position)) for position in (1, 2, 3))
    is_plain = input_of(node, 4) is None and axes in ([-1], [rank - 1])
    if node.op_type != "Slice" or not (is_plain and start and end):
        return None
    return range(start[0], end[0])


def reduces_last_axis(node: ir.Node) -> bool:
    """Return whether a Reduce node reduces only the last axis, and keeps it with size 1."""
    axes = constant_list(input_of(node, 1)) or list(attribute(node, "axes", []))
    return axes == [-1] and bool(attribute(node, "keepdims", 1))
