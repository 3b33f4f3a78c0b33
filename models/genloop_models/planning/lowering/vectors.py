"""Translates arithmetic, norms, slices and reshapes from ONNX into fused-kernel operations."""

from functools import partial
from itertools import accumulate
from math import prod

import numpy as np
import onnx_ir as ir

from genloop_models.graph.follow import (
    RMS_NORMS,
    ROTATIONS,
    UnprovedError,
    attribute,
    input_of,
    numbers,
    require,
    rotary_inputs,
)
from genloop_models.planning.lowering.tracer import LoweringRule, Rotation, Traced, Tracer
from genloop_models.planning.lowering.weights import plain_matrix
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


def _elementwise(function: str, tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    return [combined(tracer, function, *(tracer.of(x) for x in node.inputs if x is not None))]


def combined(tracer: Tracer, function: str, *operands: Traced) -> Traced:
    """Add a fused-kernel operation that applies the named elementwise function to `operands`.

    The operands broadcast as in ONNX. Raise UnprovedError if broadcasting would mix tokens, or
    would repeat a vector that is not a constant.
    """
    live = [operand for operand in operands if operand.token_axes]
    rank = max(len(operand.shape) for operand in operands)
    axes = {(operand.token_axes, len(operand.shape)) for operand in live}
    require(len(axes) < 2 and all(own == rank for _, own in axes), "it broadcasts across tokens")
    try:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise UnprovedError("its operands' shapes differ") from None
    result = tracer.apply(function, *(operand.node for operand in operands))
    require(tracer.width(result) == prod(shape), "it broadcasts a computed vector")
    return Traced(result, shape, live[0].token_axes if live else 0)


def _divide(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    divisor = numbers(node.inputs[1])
    require(divisor and isinstance(divisor[0], float), "its divisor is not a float constant")
    return _elementwise("divide", tracer, node)


def _gelu(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    require(input_of(node, 1) is None, "it has a bias")
    is_tanh = node.op_type == "FastGelu" or attribute(node, "approximate") == "tanh"
    return _elementwise("gelu_tanh" if is_tanh else "gelu", tracer, node)


def _quick_gelu(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x = tracer.of(node.inputs[0])
    return [x._replace(node=sigmoid_gated(tracer, x.node, attribute(node, "alpha", 1.702)))]


def sigmoid_gated(tracer: Tracer, x: int, slope: float) -> int:
    gate = tracer.apply("sigmoid", tracer.apply("multiply", x, tracer.number(slope)))
    return tracer.apply("multiply", x, gate)


def _cast(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    """Translate a Cast as a no-op, since the fused kernels compute everything in float32.

    Raise UnprovedError for a Cast that could truncate, such as from float to integer.
    """
    source, to = node.inputs[0], ir.DataType(attribute(node, "to"))
    was_integer = source is not None and source.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    is_integer = to in (ir.DataType.INT32, ir.DataType.INT64)
    is_float = to in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    require(is_float or (was_integer and is_integer), f"it casts to {to.name.lower()}")
    return [tracer.of(source)]


def _normalised(tracer: Tracer, x: Traced, gain: ir.Value | None, epsilon: float) -> Traced:
    require(x.shape, "it normalises across tokens")
    unit = tracer.add(Norm(prod(x.shape), x.node, x.shape[-1], epsilon))
    return combined(tracer, "multiply", x._replace(node=unit), tracer.of(gain))


def _norm(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x = tracer.of(node.inputs[0])
    require(_is_last_axis(attribute(node, "axis", -1), x), "it covers several axes")
    return [_normalised(tracer, x, node.inputs[1], attribute(node, "epsilon", 1e-5))]


def _skip_norm(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    total = combined(tracer, "add", *map(tracer.of, node.inputs[:2]))
    if bias := input_of(node, 3):
        total = combined(tracer, "add", total, tracer.of(bias))
    normed = _normalised(tracer, total, node.inputs[2], attribute(node, "epsilon", 1e-12))
    return [normed, None, None, total]


def _reshape(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x, sizes = tracer.of(node.inputs[0]), numbers(node.inputs[1])
    if sizes is None or attribute(node, "allowzero"):
        raise UnprovedError("its shape is computed")
    width, axes = prod(x.shape), x.token_axes
    if axes and sizes == [-1, width]:
        return [Traced(x.node, (width,), 1)]
    require(sizes[:axes] == [0] * axes, "it mixes tokens")
    kept = dict(enumerate(x.shape))
    shape = [size or kept.get(axis, 0) for axis, size in enumerate(sizes[axes:])]
    known = prod(size for size in shape if size > 0)
    shape = [width // known if size < 0 else size for size in shape]
    require(prod(shape) == width, "it changes the number of elements")
    return [Traced(x.node, tuple(shape), axes)]


def _unsqueeze(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x, axes = tracer.of(node.inputs[0]), numbers(input_of(node, 1))
    require(axes in ([-1], [x.token_axes + len(x.shape)]), "its new axis is not the last")
    return [x._replace(shape=(*x.shape, 1))]


def _is_last_axis(axis: int, x: Traced) -> bool:
    return bool(x.shape) and axis in (-1, x.token_axes + len(x.shape) - 1)


def _cut(tracer: Tracer, x: Traced, axis: int, start: int, width: int) -> Traced:
    is_flat = _is_last_axis(axis, x) and x.shape[-1] == prod(x.shape)
    require(is_flat, "it cuts an axis other than a vector's")
    return x._replace(node=tracer.slice(x.node, start, width), shape=(*x.shape[:-1], width))


def _slice(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x = tracer.of(node.inputs[0])
    starts, ends, axes = (numbers(input_of(node, position)) or [] for position in (1, 2, 3))
    has_steps = input_of(node, 4) is not None and numbers(input_of(node, 4)) != [1]
    require(len(starts) == len(ends) == len(axes) == 1 and not has_steps, "it is not one plain cut")
    kept = range(prod(x.shape))[starts[0] : ends[0]]
    return [_cut(tracer, x, axes[0], kept.start, len(kept))]


def _split(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x, count = tracer.of(node.inputs[0]), len(node.outputs)
    widths = numbers(node.inputs[1]) if input_of(node, 1) else [prod(x.shape) // count] * count
    if widths is None or sum(widths) != prod(x.shape):
        raise UnprovedError("its sizes are computed or uneven")
    starts, axis = accumulate(widths, initial=0), attribute(node, "axis", 0)
    return [_cut(tracer, x, axis, *bounds) for bounds in zip(starts, widths, strict=False)]


def angles_at(tracer: Tracer, table: ir.Value | None, position: int) -> int:
    """Add an operation that looks up a position's row in a RoPE cosine or sine table.

    `position` and the return value are indices into `tracer.nodes`.
    """
    matrix = plain_matrix(table, tracer.file, by_rows=True)
    return tracer.add(Lookup(matrix.columns, position, matrix))


def rotated(tracer: Tracer, source: int, size: int, cosines: int, sines: int) -> int:
    widths = {2 * tracer.width(cosines), 2 * tracer.width(sines)}
    require(widths == {size}, "it rotates only part of each head")
    return tracer.add(Rotation(tracer.width(source), source, size, (cosines, sines)))


def _rotary_embedding(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x, heads = tracer.of(node.inputs[0]), attribute(node, "num_heads", 0)
    cosines, sines, positions = rotary_inputs(node)
    is_plain = not (attribute(node, "interleaved") or attribute(node, "is_packed_batching"))
    require(is_plain and attribute(node, "scale", 1) == 1, "it rotates neighbouring elements")
    require(heads > 0 and x.token_axes + len(x.shape) == 3, "its heads are not side by side")
    size = x.shape[-1] // heads
    require(attribute(node, "rotary_embedding_dim", 0) in (0, size), "it rotates part of each head")
    if positions is None:
        angles = [tracer.of(table).node for table in (cosines, sines)]
    else:
        position = tracer.of(positions)
        require(position[1:] == ((), 2), "its tokens have no positions of their own")
        angles = [angles_at(tracer, table, position.node) for table in (cosines, sines)]
    return [x._replace(node=rotated(tracer, x.node, size, *angles))]


RULES: dict[str, LoweringRule] = {
    **{name: partial(_elementwise, function) for name, function in _FUNCTIONS.items()},
    **dict.fromkeys(RMS_NORMS, _norm),
    **dict.fromkeys(("Gelu", "com.microsoft.Gelu", "com.microsoft.FastGelu"), _gelu),
    **dict.fromkeys(ROTATIONS, _rotary_embedding),
    "Identity": lambda tracer, node: [tracer.of(node.inputs[0])],
    "Div": _divide,
    "Cast": _cast,
    "Reshape": _reshape,
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Split": _split,
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_norm,
}
