"""Estimates the magnitude of a layer's keys and values from the weights alone, for int8 scales.

After an RMS norm, each channel's mean square is taken to be the square of its norm weight. That
estimate is propagated through the K or V projection, assuming uncorrelated channels. If a per-head
norm follows the projection, as in Gemma 4 and Qwen3, only that norm's weight is used, with no
assumption about the projection.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import (
    MULTIMODAL_ROTATION,
    RMS_NORMS,
    ROTATIONS,
    SKIP_NORMS,
    UnprovedError,
    attribute,
    before,
    dims,
    input_of,
    last_axis_slice,
    made_by,
    numbers,
    operator,
)
from genloop_models.graph.weights import Floats, LazyFloats, matrix, weight

# A rotation moves energy only within a head, and a Reshape keeps the order of channels.
_KEEP_THE_SPREAD = (
    "Cast",
    "CastLike",
    "Identity",
    "Reshape",
    "DynamicQuantizeLinear",
    MULTIMODAL_ROTATION,
    *ROTATIONS,
)
# The inputs that hold each norm's weight and bias.
_NORMS = {
    **dict.fromkeys(RMS_NORMS, (1, None)),
    "LayerNormalization": (1, 2),
    SKIP_NORMS[0]: (2, 3),
    SKIP_NORMS[1]: (2, None),
}
_LONGEST_PATH = 32


class Spread(NamedTuple):
    """The expected magnitude of each channel of an activation."""

    # Reads each channel's mean square. A short result, such as one head's, repeats to fill a row.
    squares: LazyFloats
    projected: bool  # It passed through a matrix after its last norm, so it is only an estimate.


def spread_of(value: ir.Value | None, file: GraphFile, depth: int = 0) -> Spread:
    """Estimate the mean square of each of a value's channels, from the weights that produce it.

    Raise UnprovedError if the value cannot be followed back to a norm.
    """
    value = before(value, *_KEEP_THE_SPREAD)
    node = value.producer() if value is not None else None
    found = _follow(node, value, file, depth + 1) if node and depth < _LONGEST_PATH else None
    if found is None:
        where = f"{operator(node)} node {node.name!r}" if node else "an input of the graph"
        raise UnprovedError(f"the size of its keys and values cannot be followed back past {where}")
    return found


def _follow(node: ir.Node, result: ir.Value | None, file: GraphFile, depth: int) -> Spread | None:
    if operator(node) in _NORMS and result is node.outputs[0]:
        return _after_norm(node, file)
    if _is_spelt_out_norm(node):
        return Spread(lambda: np.ones(1, np.float32), False)
    if read_matrix := matrix(node, file):
        source = spread_of(node.inputs[0], file, depth)
        projected = Spread(cache(lambda: _through(source.squares(), read_matrix())), True)
        return _shifted(projected, input_of(node, 5), file)
    if node.op_type in ("Add", "Mul"):
        return _arithmetic(node, file, depth)
    if (kept := _kept_channels(node, result)) is not None:
        whole = spread_of(node.inputs[0], file, depth)
        return whole._replace(squares=lambda: np.resize(whole.squares(), kept.stop)[kept.start :])
    return None


def _after_norm(node: ir.Node, file: GraphFile) -> Spread | None:
    scale, shift = (None if at is None else input_of(node, at) for at in _NORMS[operator(node)])
    if (read := weight(scale, file)) is None:
        return None
    return _shifted(Spread(lambda: read().ravel() ** 2, False), shift, file)


def _through(squares: Floats, weights: Floats) -> Floats:
    inputs = np.resize(squares, len(weights))
    return np.asarray(np.einsum("i,io,io->o", inputs, weights, weights), np.float32)


def _shifted(spread: Spread, bias: ir.Value | None, file: GraphFile) -> Spread | None:
    if bias is None:
        return spread
    read = weight(bias, file)
    return spread._replace(squares=lambda: spread.squares() + read().ravel() ** 2) if read else None


def _arithmetic(node: ir.Node, file: GraphFile, depth: int) -> Spread | None:
    for activation, other in (node.inputs, node.inputs[::-1]):
        if node.op_type == "Add" and weight(other, file):
            return _shifted(spread_of(activation, file, depth), other, file)
        if node.op_type == "Mul" and (factor := weight(_static_part(other), file)):
            return _scaled(spread_of(activation, file, depth), factor)
    if node.op_type == "Mul":
        return None
    # This is a sum of two activations, such as a projection and its LoRA. Each sum counts as a long
    # path, because following deeply nested sums would take exponential time.
    first, second = (spread_of(x, file, depth + _LONGEST_PATH // 4) for x in node.inputs)
    return Spread(lambda: first.squares() + second.squares(), True)


def _scaled(spread: Spread, factor: LazyFloats) -> Spread:
    def squares() -> Floats:
        own, gains = spread.squares(), factor().ravel() ** 2
        width = max(len(own), len(gains))
        return np.resize(own, width) * np.resize(gains, width)

    return spread._replace(squares=squares)


def _static_part(scale: ir.Value | None) -> ir.Value | None:
    """Return the weight scale from a MatMulInteger's `input_scale * weight_scale` product.

    The input scale is dropped because it only undoes the input's dynamic quantisation. A scale of
    any other form is returned unchanged.
    """
    both = made_by(scale, "Mul")
    return both.inputs[1] if both and made_by(both.inputs[0], "DynamicQuantizeLinear") else scale


def _is_spelt_out_norm(node: ir.Node) -> bool:
    """Return whether this is the last node of an RMS norm that is built from elementary operators.

    The pattern is `x / sqrt(mean(x * x) + epsilon)`, or `x` times the reciprocal of that root.
    """
    divisor = input_of(node, 1) if node.op_type in ("Div", "Mul") else None
    if node.op_type == "Mul":
        inverse = made_by(divisor, "Reciprocal", "Div")
        divisor = inverse.inputs[-1] if inverse else None
    shift = made_by(input_of(made_by(divisor, "Sqrt"), 0), "Add")
    square = made_by(input_of(made_by(input_of(shift, 0), "ReduceMean"), 0), "Mul", "Pow")
    return square is not None and square.inputs[0] is node.inputs[0]


def _kept_channels(node: ir.Node, result: ir.Value | None) -> range | None:
    """Return the range of input channels that a Split or Slice node copies to its output `result`.

    The node's input is shaped [batch, tokens, channels]. Return None for any other node, or if the
    range is not known.
    """
    source = input_of(node, 0)
    if node.op_type == "Slice":
        kept = last_axis_slice(node, 3)
        return kept if kept and 0 <= kept.start < kept.stop < 1 << 24 else None
    if node.op_type != "Split" or result is None:
        return None
    shape, axis = dims(source) or (-1, -1, -1), attribute(node, "axis", 0)
    sizes = numbers(input_of(node, 1)) or [shape[-1] // len(node.outputs)] * len(node.outputs)
    if len(shape) != 3 or axis not in (-1, 2) or not 0 < min(sizes) <= sum(sizes) < 1 << 24:
        return None
    start = sum(sizes[: result.index()])
    return range(start, start + sizes[result.index() or 0])
