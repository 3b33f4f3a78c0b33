"""The precision that a checkpoint is converted to when none is asked for."""

from typing import Any, NamedTuple

from genloop_models import families
from genloop_models.capabilities import Capabilities, Precision
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import format_bytes
from genloop_models.families.architecture import Architecture, DeltaNet

# These include the scales, at the largest that they can be.
_BYTES_PER_WEIGHT = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1.0625, "int4": 0.625}
# The rest of a device's memory is left for caches, a step's activations and other programs.
_SHARE_FOR_WEIGHTS = 0.75


class Chosen(NamedTuple):
    precision: Precision
    reason: str = ""  # A note for the user, if this is not the provider's usual precision.


def default_precision(config: dict[str, Any], target: Capabilities, memory: int | None) -> Chosen:
    """The most exact precision that fits in `memory` bytes and runs only the routed experts.

    `memory` is the device's total, not what is free, so that every load makes the same choice.
    """
    usual = target.default_precision
    if not isinstance(kind := config.get("model_type"), str) or kind not in families.FAMILIES:
        return Chosen(usual)
    model = families.describe(config)
    if usual == "fp16" and target.converts_to_bfloat16 and model.branch_norms:
        usual = "bf16"
    options: list[Precision] = [usual, "int8", "int4"]
    routed = [p for p in options if Recipe.choose(p, target).for_model(model).experts != "dense"]

    def size(precision: Precision) -> float:
        return _weight_count(model) * _BYTES_PER_WEIGHT[precision]

    fitting = (p for p in routed or options if not memory or size(p) <= memory * _SHARE_FOR_WEIGHTS)
    chosen: Precision = next(fitting, "int4")
    if chosen == usual:
        return Chosen(chosen)
    if routed and usual not in routed:
        why = f"{target.name} would run every expert for every token"
    else:
        room = format_bytes(memory or 0)
        why = f"the weights would take {format_bytes(size(usual))} of the device's {room}"
    return Chosen(chosen, f"Using {chosen}: in {usual}, {why}. Give a precision to choose another.")


def _weight_count(model: Architecture) -> int:
    """The number of weights in the decoder's matrices.

    A tied head counts twice, because providers hold it in two layouts.
    """
    inner = 2 * model.vocab_size
    if model.mtp_layer:  # Its session has a table and a head of its own.
        inner += 2 * (model.vocab_size + model.hidden_size)
    for layer in (*model.layers, *filter(None, [model.mtp_layer])):
        kv_heads = layer.kv_heads if layer.donor is None else 0
        inner += 3 * layer.mlp_size
        if isinstance(layer.recurrence, DeltaNet):
            inner += sum(layer.recurrence.widths) + 2 * layer.recurrence.widths[2]
        elif layer.recurrence:
            inner += 4 * model.hidden_size
        else:
            inner += ((2 + model.output_gate) * model.heads + 2 * kv_heads) * layer.head_size
        if model.experts:
            inner += 3 * model.experts.count * model.experts.size
    count = inner * model.hidden_size
    if extra := model.per_layer_inputs:
        count += len(model.layers) * extra.size * (extra.vocab_size + 3 * model.hidden_size)
    return count
