"""Translates arithmetic, norms, slices and reshapes from ONNX into fused-kernel operations."""

from functools import partial
from itertools import accumulate
from math import prod

import numpy as np
import onnx_ir as ir

from genloop_models.graph.patterns import (
    RMS_NORMS,
    ROTARY_OPERATORS,
    PatternMismatchError,
    attribute,
    constant_list,
    input_of,
    require,
    rotary_inputs,
)
from genloop_models.planning.lowering.tracer import LoweringRule, TracedValue, Tracer, UnfusedRope
from genloop_models.planning.lowering.weights import unquantised_matrix
from genloop_models.planning.step_program import Lookup, Norm

# Elementwise operators, and the names of their functions in the kernels' functions.cuh.
_FUNCTIONS = {
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negate",
    "Tanh": "hyperbolic_tangent",
    "Sigmoid": "sigmoid",
    "Cos": "cosine",
    "Sin": "sine",
    "Equal": "equal",
    "Or": "either",
    "Where": "choose",
}


def _lower_elementwise(function: str, tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    operands = (tracer.resolve(x) for x in node.inputs if x is not None)
    return [emit_elementwise(tracer, function, *operands)]


def emit_elementwise(tracer: Tracer, function: str, *operands: TracedValue) -> TracedValue:
    """Add a fused-kernel operation that applies the named elementwise function to `operands`.

    Only scalars and constant vectors can be broadcast. Other shapes raise PatternMismatchError.
    """
    # Broadcasting aligns the last axes, so unequal ranks would misalign the operands' token axes.
    live = [operand for operand in operands if operand.num_token_axes]
    rank = max(len(operand.shape) for operand in operands)
    axes = {(operand.num_token_axes, len(operand.shape)) for operand in live}
    require(len(axes) < 2 and all(own == rank for _, own in axes), "it broadcasts across tokens")
    try:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise PatternMismatchError("its operands' shapes differ") from None
    result = tracer.apply(function, *(operand.node_index for operand in operands))
    require(tracer.width(result) == prod(shape), "it broadcasts a computed vector")
    return TracedValue(result, shape, live[0].num_token_axes if live else 0)


def _lower_divide(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    divisor = constant_list(node.inputs[1])
    require(divisor and isinstance(divisor[0], float), "its divisor is not a float constant")
    return _lower_elementwise("divide", tracer, node)


def _lower_gelu(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    require(input_of(node, 1) is None, "it has a bias")
    is_tanh = node.op_type == "FastGelu" or attribute(node, "approximate") == "tanh"
    return _lower_elementwise("gelu_tanh" if is_tanh else "gelu", tracer, node)


def _lower_quick_gelu(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x, slope = tracer.resolve(node.inputs[0]), attribute(node, "alpha", 1.702)
    return [x._replace(node_index=emit_swish(tracer, x.node_index, slope))]


def emit_swish(tracer: Tracer, x: int, slope: float) -> int:
    gate = tracer.apply("sigmoid", tracer.apply("multiply", x, tracer.number(slope)))
    return tracer.apply("multiply", x, gate)


def _lower_cast(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    """Translate a Cast as a no-op, since the fused kernels compute everything in float32.

    Raise PatternMismatchError for a Cast that could truncate, such as from float to integer.
    """
    source, to = node.inputs[0], ir.DataType(attribute(node, "to"))
    was_integer = source is not None and source.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    is_integer = to in (ir.DataType.INT32, ir.DataType.INT64)
    is_float = to in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    require(is_float or (was_integer and is_integer), f"it casts to {to.name.lower()}")
    return [tracer.resolve(source)]


def _emit_rms_norm(
    tracer: Tracer, x: TracedValue, gain: ir.Value | None, epsilon: float
) -> TracedValue:
    require(x.shape, "it normalises across tokens")
    unit = tracer.add(Norm(prod(x.shape), x.node_index, x.shape[-1], epsilon))
    return emit_elementwise(tracer, "multiply", x._replace(node_index=unit), tracer.resolve(gain))


def _lower_norm(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x = tracer.resolve(node.inputs[0])
    require(_is_last_axis(attribute(node, "axis", -1), x), "it covers several axes")
    return [_emit_rms_norm(tracer, x, node.inputs[1], attribute(node, "epsilon", 1e-5))]


def _lower_skip_norm(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    total = emit_elementwise(tracer, "add", *map(tracer.resolve, node.inputs[:2]))
    if bias := input_of(node, 3):
        total = emit_elementwise(tracer, "add", total, tracer.resolve(bias))
    normed = _emit_rms_norm(tracer, total, node.inputs[2], attribute(node, "epsilon", 1e-12))
    return [normed, None, None, total]


def _lower_reshape(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x, sizes = tracer.resolve(node.inputs[0]), constant_list(node.inputs[1])
    if sizes is None or attribute(node, "allowzero"):
        raise PatternMismatchError("its shape is computed")
    width, axes = prod(x.shape), x.num_token_axes
    if axes and sizes == [-1, width]:
        return [TracedValue(x.node_index, (width,), 1)]
    require(sizes[:axes] == [0] * axes, "it mixes tokens")
    kept = dict(enumerate(x.shape))
    shape = [size or kept.get(axis, 0) for axis, size in enumerate(sizes[axes:])]
    known = prod(size for size in shape if size > 0)
    shape = [width // known if size < 0 else size for size in shape]
    require(prod(shape) == width, "it changes the number of elements")
    return [TracedValue(x.node_index, tuple(shape), axes)]


def _lower_unsqueeze(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x, axes = tracer.resolve(node.inputs[0]), constant_list(input_of(node, 1))
    require(axes in ([-1], [x.num_token_axes + len(x.shape)]), "its new axis is not the last")
    return [x._replace(shape=(*x.shape, 1))]


def _is_last_axis(axis: int, x: TracedValue) -> bool:
    return bool(x.shape) and axis in (-1, x.num_token_axes + len(x.shape) - 1)


def _emit_slice(tracer: Tracer, x: TracedValue, axis: int, start: int, width: int) -> TracedValue:
    is_flat = _is_last_axis(axis, x) and x.shape[-1] == prod(x.shape)
    require(is_flat, "it cuts an axis other than a vector's")
    part = tracer.slice(x.node_index, start, width)
    return x._replace(node_index=part, shape=(*x.shape[:-1], width))


def _lower_slice(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x = tracer.resolve(node.inputs[0])
    starts, ends, axes = (constant_list(input_of(node, position)) or [] for position in (1, 2, 3))
    has_steps = input_of(node, 4) is not None and constant_list(input_of(node, 4)) != [1]
    require(len(starts) == len(ends) == len(axes) == 1 and not has_steps, "it is not one plain cut")
    kept = range(prod(x.shape))[starts[0] : ends[0]]
    return [_emit_slice(tracer, x, axes[0], kept.start, len(kept))]


def _lower_split(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x, count = tracer.resolve(node.inputs[0]), len(node.outputs)
    even = [prod(x.shape) // count] * count
    widths = constant_list(node.inputs[1]) if input_of(node, 1) else even
    if widths is None or sum(widths) != prod(x.shape):
        raise PatternMismatchError("its sizes are computed or uneven")
    starts, axis = accumulate(widths, initial=0), attribute(node, "axis", 0)
    return [_emit_slice(tracer, x, axis, *bounds) for bounds in zip(starts, widths, strict=False)]


def emit_rope_lookup(tracer: Tracer, table: ir.Value | None, position: int) -> int:
    """Add a fused-kernel operation that reads the current token's RoPE cosines or sines.

    `table` has a row for each position. `tracer.nodes[position]` is the operation that outputs the
    token's position. Return the new operation's index in `tracer.nodes`.
    """
    matrix = unquantised_matrix(table, tracer.graph_file, outputs_first=True)
    return tracer.add(Lookup(matrix.columns, position, matrix))


def emit_rope(tracer: Tracer, source: int, head_size: int, cosines: int, sines: int) -> int:
    widths = {2 * tracer.width(cosines), 2 * tracer.width(sines)}
    require(widths == {head_size}, "it rotates only part of each head")
    return tracer.add(UnfusedRope(tracer.width(source), source, head_size, (cosines, sines)))


def _lower_rope(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x, heads = tracer.resolve(node.inputs[0]), attribute(node, "num_heads", 0)
    cosines, sines, positions = rotary_inputs(node)
    is_plain = not (attribute(node, "interleaved") or attribute(node, "is_packed_batching"))
    require(is_plain and attribute(node, "scale", 1) == 1, "it rotates neighbouring elements")
    require(heads > 0 and x.num_token_axes + len(x.shape) == 3, "its heads are not side by side")
    size = x.shape[-1] // heads
    require(attribute(node, "rotary_embedding_dim", 0) in (0, size), "it rotates part of each head")
    if positions is None:
        angles = [tracer.resolve(table).node_index for table in (cosines, sines)]
    else:
        position = tracer.resolve(positions)
        require(position[1:] == ((), 2), "its tokens have no positions of their own")
        angles = [emit_rope_lookup(tracer, t, position.node_index) for t in (cosines, sines)]
    return [x._replace(node_index=emit_rope(tracer, x.node_index, size, *angles))]


RULES: dict[str, LoweringRule] = {
    **{name: partial(_lower_elementwise, function) for name, function in _FUNCTIONS.items()},
    **dict.fromkeys(RMS_NORMS, _lower_norm),
    **dict.fromkeys(("Gelu", "com.microsoft.Gelu", "com.microsoft.FastGelu"), _lower_gelu),
    **dict.fromkeys(ROTARY_OPERATORS, _lower_rope),
    "Identity": lambda tracer, node: [tracer.resolve(node.inputs[0])],
    "Div": _lower_divide,
    "Cast": _lower_cast,
    "Reshape": _lower_reshape,
    "Unsqueeze": _lower_unsqueeze,
    "Slice": _lower_slice,
    "Split": _lower_split,
    "com.microsoft.QuickGelu": _lower_quick_gelu,
    "com.microsoft.SkipSimplifiedLayerNormalization": _lower_skip_norm,
}
