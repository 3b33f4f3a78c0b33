"""Analyses an `Attention` node's mask (its bias input) to find which keys each query can see."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from genloop_models.graph.patterns import (
    PatternMismatchError,
    attribute,
    constant_list,
    input_of,
    match_producer,
    require,
    scalar,
    trace_through,
)
from genloop_models.planning.analysis.interface import DecoderInterface
from genloop_models.planning.plan import ImageAttention

_UNKNOWN_MASK = "its mask is not a causal or sliding-window mask that genloop can follow"


@dataclass(frozen=True)
class Visibility:
    """Which keys an attention mask lets each query see, ignoring padding.

    The mask may be causal, may have a sliding window, and may let an image's tokens see each other.
    """

    causal: bool = False
    window: int | None = None
    images: ImageAttention = "causal"


def read_visibility(bias: ir.Value, interface: DecoderInterface) -> Visibility:
    """Return which keys are visible under a bias of the form `Where(condition, 0, very negative)`.

    Raise PatternMismatchError for any other bias, and for a condition that is not recognised.
    """
    unsqueezed = _unsqueeze_input(trace_through(bias, "Cast"), 1)
    where = match_producer(trace_through(unsqueezed, "Cast"), "Where")
    allowed, blocked = scalar(input_of(where, 1)), scalar(input_of(where, 2))
    require(allowed == 0 and blocked is not None and blocked <= -1e4, _UNKNOWN_MASK)
    return _read_condition(input_of(where, 0), interface)


def is_last_position(value: ir.Value | None, interface: DecoderInterface) -> bool:
    """Return whether the value is `ReduceSum(attention_mask) - 1`, the usual `seqlens_k` of GQA."""
    reshaping = ("Cast", "Squeeze", "Reshape", "Identity")
    difference = match_producer(trace_through(value, *reshaping), "Sub")
    total = match_producer(trace_through(input_of(difference, 0), *reshaping), "ReduceSum")
    return (
        scalar(input_of(difference, 1)) == 1
        and constant_list(input_of(total, 1)) in ([1], [-1])
        and _is_attention_mask(input_of(total, 0), interface)
    )


def _read_condition(value: ir.Value | None, interface: DecoderInterface) -> Visibility:
    if _is_attention_mask(_unsqueeze_input(trace_through(value, "Cast"), 1), interface):
        return Visibility()
    if (node := match_producer(value, "GreaterOrEqual")) and _compares_positions(node, interface):
        return Visibility(causal=True)
    if node := match_producer(value, "Less"):
        distance, window = match_producer(node.inputs[0], "Sub"), scalar(node.inputs[1])
        if distance and window and window >= 1 and _compares_positions(distance, interface):
            return Visibility(window=int(window))
    if node := match_producer(value, "And"):
        return _intersect(*(_read_condition(operand, interface) for operand in node.inputs))
    if node := match_producer(value, "Or"):
        for usual, extra in (node.inputs, node.inputs[::-1]):
            if _is_same_image(extra, interface):
                return replace(_read_condition(usual, interface), images="whole")
    raise PatternMismatchError(_UNKNOWN_MASK)


def _intersect(first: Visibility, second: Visibility) -> Visibility:
    """Return which keys are visible when two mask conditions must both hold."""
    if Visibility() in (first, second):
        return second if first == Visibility() else first
    causal, windowed = (first, second) if first.causal else (second, first)
    require(causal.causal and causal.window is None, _UNKNOWN_MASK)
    require(windowed == Visibility(window=windowed.window), _UNKNOWN_MASK)
    return Visibility(True, windowed.window, "causal" if causal.images == "causal" else "ahead")


def _unsqueeze_input(value: ir.Value | None, axis: int) -> ir.Value | None:
    node = match_producer(value, "Unsqueeze")
    return input_of(node, 0) if constant_list(input_of(node, 1)) == [axis] else None


def _is_attention_mask(value: ir.Value | None, interface: DecoderInterface) -> bool:
    mask = interface.inputs.get("attention_mask")
    return value is not None and trace_through(value, "Cast") is mask


def _is_key_positions(value: ir.Value | None, interface: DecoderInterface) -> bool:
    """Return whether the value is `CumSum(attention_mask)`, the position of each key."""
    node = match_producer(value, "CumSum")
    return (
        node is not None
        and not attribute(node, "reverse")
        and scalar(node.inputs[1]) in (1, -1)
        and _is_attention_mask(node.inputs[0], interface)
    )


def _match_length_source(value: ir.Value | None) -> ir.Value | None:
    """Return `x` if the value is `x.shape[1]`, and None otherwise."""
    node = match_producer(value, "Shape")
    is_second = node and (attribute(node, "start"), attribute(node, "end")) == (1, 2)
    return input_of(node, 0) if is_second else None


def _compares_positions(node: ir.Node, interface: DecoderInterface) -> bool:
    """Return whether the node's two inputs are `query_pos[:, :, None]` and `key_pos[:, None, :]`.

    Causal and sliding-window masks are built from this pair. The node's operator is not checked.
    """
    keys = _unsqueeze_input(node.inputs[1], 1)
    last = match_producer(_unsqueeze_input(node.inputs[0], 2), "Slice")
    start = match_producer(input_of(last, 1), "Sub")
    step = _match_length_source(input_of(start, 1))
    return (
        _is_key_positions(keys, interface)
        and input_of(last, 0) is keys
        and constant_list(input_of(last, 3)) == [1]
        and input_of(last, 4) is None
        and _is_attention_mask(_match_length_source(input_of(last, 2)), interface)
        and _is_attention_mask(_match_length_source(input_of(start, 0)), interface)
        and step is not None
        and step in (interface.inputs.get("input_ids"), interface.inputs.get("inputs_embeds"))
    )


def _is_same_image(value: ir.Value | None, interface: DecoderInterface) -> bool:
    """Return whether the value is true exactly where a query and a key belong to the same image.

    Exporters give each token its image's number, or -1 for text, and compare those numbers.
    """
    both = match_producer(value, "And")
    equal = match_producer(input_of(both, 0), "Equal")
    valid = match_producer(input_of(both, 1), "GreaterOrEqual")
    queries = input_of(equal, 0)
    blocks = _unsqueeze_input(queries, 2)
    padded = match_producer(_unsqueeze_input(input_of(equal, 1), 1), "Pad")
    where = match_producer(blocks, "Where")
    is_image = match_producer(input_of(where, 0), "Equal")
    return (
        is_image is not None
        and is_image.inputs[0] is interface.inputs.get("input_ids")
        and match_producer(trace_through(input_of(where, 1), "Sub"), "CumSum") is not None
        and scalar(input_of(where, 2)) == -1
        and input_of(padded, 0) is blocks
        and scalar(input_of(padded, 2)) == -1
        and input_of(valid, 0) is queries
        and scalar(input_of(valid, 1)) == 0
    )
