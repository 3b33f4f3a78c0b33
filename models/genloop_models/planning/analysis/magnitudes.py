"""Estimates the magnitude of a layer's keys and values from the weights alone, for int8 scales.

After an RMS norm, a channel's mean square is estimated as `norm_weight ** 2`. That estimate is
propagated through the K or V projection, assuming uncorrelated channels. Some models, such as
Gemma 4 and Qwen3, have a per-head norm after the projection. Then only that norm's weight is used.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    MULTIMODAL_ROTARY,
    RMS_NORMS,
    ROTARY_OPERATORS,
    SKIP_NORMS,
    PatternMismatchError,
    attribute,
    constant_list,
    dims,
    input_of,
    last_axis_slice,
    match_producer,
    operator,
    trace_through,
)
from genloop_models.graph.weights import Floats, LazyFloats, matmul_weight_reader, weight_reader

# RoPE moves energy only within a head, and a Reshape keeps the order of channels.
_PASS_THROUGH_OPS = (
    "Cast",
    "CastLike",
    "Identity",
    "Reshape",
    "DynamicQuantizeLinear",
    MULTIMODAL_ROTARY,
    *ROTARY_OPERATORS,
)
# The inputs that hold each norm's weight and bias.
_NORMS = {
    **dict.fromkeys(RMS_NORMS, (1, None)),
    "LayerNormalization": (1, 2),
    SKIP_NORMS[0]: (2, 3),
    SKIP_NORMS[1]: (2, None),
}
_MAX_DEPTH = 32


class ChannelMagnitudes(NamedTuple):
    """The expected magnitude of each channel of an activation."""

    # Reads each channel's mean square. A short result, such as one head's, repeats to fill a row.
    mean_squares: LazyFloats
    is_estimate: bool  # It passed through a matrix after its last norm, so it is only an estimate.


def estimate_magnitudes(
    value: ir.Value | None, graph_file: GraphFile, depth: int = 0
) -> ChannelMagnitudes:
    """Estimate the mean square of each channel of an activation, from the weights alone.

    Search back from `value` to the nearest norm, whose weight gives the magnitude of its output.
    Then carry that magnitude forward to `value`. Raise PatternMismatchError if a node on the way is
    not recognised. `depth` counts recursive calls.
    """
    value = trace_through(value, *_PASS_THROUGH_OPS)
    node = value.producer() if value is not None else None
    found = None
    if node and depth < _MAX_DEPTH:
        found = _estimate_node_output(node, value, graph_file, depth + 1)
    if found is None:
        where = f"{operator(node)} node {node.name!r}" if node else "an input of the graph"
        raise PatternMismatchError(
            f"the size of its keys and values cannot be followed back past {where}"
        )
    return found


def _estimate_node_output(
    node: ir.Node, output: ir.Value | None, graph_file: GraphFile, depth: int
) -> ChannelMagnitudes | None:
    if operator(node) in _NORMS and output is node.outputs[0]:
        return _estimate_norm_output(node, graph_file)
    if _is_decomposed_norm(node):
        return ChannelMagnitudes(lambda: np.ones(1, np.float32), False)
    if read_matrix := matmul_weight_reader(node, graph_file):
        source = estimate_magnitudes(node.inputs[0], graph_file, depth)
        projected = cache(lambda: _project_mean_squares(source.mean_squares(), read_matrix()))
        return _add_bias(ChannelMagnitudes(projected, True), input_of(node, 5), graph_file)
    if node.op_type in ("Add", "Mul"):
        return _estimate_add_mul(node, graph_file, depth)
    if (kept := _kept_channels(node, output)) is not None:
        squares, is_estimate = estimate_magnitudes(node.inputs[0], graph_file, depth)
        return ChannelMagnitudes(lambda: np.resize(squares(), kept.stop)[kept.start :], is_estimate)
    return None


def _estimate_norm_output(node: ir.Node, graph_file: GraphFile) -> ChannelMagnitudes | None:
    scale, shift = (None if at is None else input_of(node, at) for at in _NORMS[operator(node)])
    if (read := weight_reader(scale, graph_file)) is None:
        return None
    return _add_bias(ChannelMagnitudes(lambda: read().ravel() ** 2, False), shift, graph_file)


def _project_mean_squares(mean_squares: Floats, weights: Floats) -> Floats:
    inputs = np.resize(mean_squares, len(weights))
    return np.asarray(np.einsum("i,io,io->o", inputs, weights, weights), np.float32)


def _add_bias(
    magnitudes: ChannelMagnitudes, bias: ir.Value | None, graph_file: GraphFile
) -> ChannelMagnitudes | None:
    if bias is None:
        return magnitudes
    if (read := weight_reader(bias, graph_file)) is None:
        return None
    return magnitudes._replace(mean_squares=lambda: magnitudes.mean_squares() + read().ravel() ** 2)


def _estimate_add_mul(node: ir.Node, graph_file: GraphFile, depth: int) -> ChannelMagnitudes | None:
    for activation, other in (node.inputs, node.inputs[::-1]):
        if node.op_type == "Add" and weight_reader(other, graph_file):
            return _add_bias(estimate_magnitudes(activation, graph_file, depth), other, graph_file)
        if node.op_type == "Mul" and (factor := weight_reader(_weight_scale(other), graph_file)):
            return _apply_scale(estimate_magnitudes(activation, graph_file, depth), factor)
    if node.op_type == "Mul":
        return None
    # This is a sum of two activations, such as a projection and its LoRA. Each sum counts as a long
    # path, because following deeply nested sums would take exponential time.
    depth += _MAX_DEPTH // 4
    first, second = (estimate_magnitudes(x, graph_file, depth) for x in node.inputs)
    return ChannelMagnitudes(lambda: first.mean_squares() + second.mean_squares(), True)


def _apply_scale(magnitudes: ChannelMagnitudes, factor: LazyFloats) -> ChannelMagnitudes:
    def squares() -> Floats:
        own, gains = magnitudes.mean_squares(), factor().ravel() ** 2
        width = max(len(own), len(gains))
        return np.resize(own, width) * np.resize(gains, width)

    return magnitudes._replace(mean_squares=squares)


def _weight_scale(scale: ir.Value | None) -> ir.Value | None:
    """Return the part of a quantised matmul's output scale that belongs to the weights.

    If the graph quantises activations at run time, `scale` is `activation_scale * weight_scale`,
    and this returns `weight_scale`. Otherwise it returns `scale` itself.
    """
    # The estimate treats activations as never quantised, so their scale must not be applied.
    both = match_producer(scale, "Mul")
    is_dynamic = match_producer(input_of(both, 0), "DynamicQuantizeLinear")
    return input_of(both, 1) if is_dynamic else scale


def _is_decomposed_norm(node: ir.Node) -> bool:
    """Return whether this is the last node of an RMS norm that is built from elementary operators.

    The pattern is `x / sqrt(mean(x * x) + epsilon)`, or `x` times the reciprocal of that root.
    """
    divisor = input_of(node, 1) if node.op_type in ("Div", "Mul") else None
    if node.op_type == "Mul":
        inverse = match_producer(divisor, "Reciprocal", "Div")
        divisor = inverse.inputs[-1] if inverse else None
    shift = match_producer(input_of(match_producer(divisor, "Sqrt"), 0), "Add")
    mean = match_producer(input_of(shift, 0), "ReduceMean")
    square = match_producer(input_of(mean, 0), "Mul", "Pow")
    return square is not None and square.inputs[0] is node.inputs[0]


def _kept_channels(node: ir.Node, output: ir.Value | None) -> range | None:
    """Return which input channels a Split or Slice node copies to `output`.

    The node's input is shaped [batch, tokens, channels]. Return None for any other operator, or if
    the channels are not known.
    """
    source = input_of(node, 0)
    if node.op_type == "Slice":
        kept = last_axis_slice(node, 3)
        return kept if kept and 0 <= kept.start < kept.stop < 1 << 24 else None
    if node.op_type != "Split" or output is None:
        return None
    shape, axis = dims(source) or (-1, -1, -1), attribute(node, "axis", 0)
    sizes = constant_list(input_of(node, 1)) or [shape[-1] // len(node.outputs)] * len(node.outputs)
    if len(shape) != 3 or axis not in (-1, 2) or not 0 < min(sizes) <= sum(sizes) < 1 << 24:
        return None
    start = sum(sizes[: output.index()])
    return range(start, start + sizes[output.index() or 0])
