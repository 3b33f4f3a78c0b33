"""Works out which keys an `Attention` node's bias lets each query see."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from genloop_models.graph.follow import (
    UnprovedError,
    attribute,
    before,
    input_of,
    made_by,
    numbers,
    require,
    scalar,
)
from genloop_models.planning.analysis.interface import Interface
from genloop_models.planning.plan import ImageView

_UNKNOWN = "its mask is not a causal or sliding-window mask that genloop can follow"


@dataclass(frozen=True)
class Visibility:
    """Which keys an attention mask lets each query see, ignoring padding.

    The mask may be causal, may have a sliding window, and may let an image's tokens see each other.
    """

    causal: bool = False
    window: int | None = None
    images: ImageView = "causal"


def read_bias(bias: ir.Value, interface: Interface) -> Visibility:
    """Return which keys are visible under a bias of the form `Where(condition, 0, very negative)`.

    Raise UnprovedError for any other bias, and for a condition that is not recognised.
    """
    where = made_by(before(_unsqueezed(before(bias, "Cast"), 1), "Cast"), "Where")
    blocked = scalar(input_of(where, 2))
    require(scalar(input_of(where, 1)) == 0 and blocked is not None and blocked <= -1e4, _UNKNOWN)
    return _condition(input_of(where, 0), interface)


def is_last_position(value: ir.Value | None, interface: Interface) -> bool:
    """Return whether the value is `ReduceSum(attention_mask) - 1`, the usual `seqlens_k` of GQA."""
    reshaping = ("Cast", "Squeeze", "Reshape", "Identity")
    difference = made_by(before(value, *reshaping), "Sub")
    total = made_by(before(input_of(difference, 0), *reshaping), "ReduceSum")
    return (
        scalar(input_of(difference, 1)) == 1
        and numbers(input_of(total, 1)) in ([1], [-1])
        and _is_mask(input_of(total, 0), interface)
    )


def _condition(value: ir.Value | None, interface: Interface) -> Visibility:
    if _is_mask(_unsqueezed(before(value, "Cast"), 1), interface):
        return Visibility()
    if (node := made_by(value, "GreaterOrEqual")) and _are_queries_and_keys(node, interface):
        return Visibility(causal=True)
    if node := made_by(value, "Less"):
        distance, window = made_by(node.inputs[0], "Sub"), scalar(node.inputs[1])
        if distance and window and window >= 1 and _are_queries_and_keys(distance, interface):
            return Visibility(window=int(window))
    if node := made_by(value, "And"):
        return _both(*(_condition(operand, interface) for operand in node.inputs))
    if node := made_by(value, "Or"):
        for usual, extra in (node.inputs, node.inputs[::-1]):
            if _is_same_image(extra, interface):
                return replace(_condition(usual, interface), images="whole")
    raise UnprovedError(_UNKNOWN)


def _both(first: Visibility, second: Visibility) -> Visibility:
    """Return which keys are visible when two mask conditions must both hold."""
    if Visibility() in (first, second):
        return second if first == Visibility() else first
    causal, windowed = (first, second) if first.causal else (second, first)
    require(causal.causal and causal.window is None, _UNKNOWN)
    require(windowed == Visibility(window=windowed.window), _UNKNOWN)
    return Visibility(True, windowed.window, "causal" if causal.images == "causal" else "ahead")


def _unsqueezed(value: ir.Value | None, axis: int) -> ir.Value | None:
    node = made_by(value, "Unsqueeze")
    return input_of(node, 0) if numbers(input_of(node, 1)) == [axis] else None


def _is_mask(value: ir.Value | None, interface: Interface) -> bool:
    return value is not None and before(value, "Cast") is interface.inputs.get("attention_mask")


def _counts_keys(value: ir.Value | None, interface: Interface) -> bool:
    """Return whether the value is `CumSum(attention_mask)`, the position of each key."""
    node = made_by(value, "CumSum")
    return (
        node is not None
        and not attribute(node, "reverse")
        and scalar(node.inputs[1]) in (1, -1)
        and _is_mask(node.inputs[0], interface)
    )


def _length_of(value: ir.Value | None) -> ir.Value | None:
    """If the value is `x.shape[1]`, return `x`."""
    node = made_by(value, "Shape")
    is_second = node and (attribute(node, "start"), attribute(node, "end")) == (1, 2)
    return input_of(node, 0) if is_second else None


def _are_queries_and_keys(node: ir.Node, interface: Interface) -> bool:
    """Return whether the node's two inputs are the query positions and the key positions.

    The query positions must form a column and the key positions a row, so that they broadcast to a
    mask.
    """
    keys, last = _unsqueezed(node.inputs[1], 1), made_by(_unsqueezed(node.inputs[0], 2), "Slice")
    start = made_by(input_of(last, 1), "Sub")
    step = _length_of(input_of(start, 1))
    return (
        _counts_keys(keys, interface)
        and input_of(last, 0) is keys
        and numbers(input_of(last, 3)) == [1]
        and input_of(last, 4) is None
        and _is_mask(_length_of(input_of(last, 2)), interface)
        and _is_mask(_length_of(input_of(start, 0)), interface)
        and step is not None
        and step in (interface.inputs.get("input_ids"), interface.inputs.get("inputs_embeds"))
    )


def _is_same_image(value: ir.Value | None, interface: Interface) -> bool:
    """Return whether the value is true exactly where a query and a key belong to the same image.

    Exporters give each token its image's number, or -1 for text, and compare those numbers.
    """
    both = made_by(value, "And")
    equal, valid = made_by(input_of(both, 0), "Equal"), made_by(input_of(both, 1), "GreaterOrEqual")
    queries = input_of(equal, 0)
    blocks = _unsqueezed(queries, 2)
    padded = made_by(_unsqueezed(input_of(equal, 1), 1), "Pad")
    where = made_by(blocks, "Where")
    is_image = made_by(input_of(where, 0), "Equal")
    return (
        is_image is not None
        and is_image.inputs[0] is interface.inputs.get("input_ids")
        and made_by(before(input_of(where, 1), "Sub"), "CumSum") is not None
        and scalar(input_of(where, 2)) == -1
        and input_of(padded, 0) is blocks
        and scalar(input_of(padded, 2)) == -1
        and input_of(valid, 0) is queries
        and scalar(input_of(valid, 1)) == 0
    )
