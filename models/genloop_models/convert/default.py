"""Chooses the default precision for converting a checkpoint."""

from typing import Any, NamedTuple

from genloop_models import families
from genloop_models.capabilities import Capabilities, Precision
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import format_bytes

# These include the quantisation scales, at their largest.
_BYTES_PER_WEIGHT = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1.0625, "int4": 0.625}
# The rest of a device's memory is left for caches, a step's activations and other programs.
_WEIGHT_MEMORY_FRACTION = 0.75


class PrecisionChoice(NamedTuple):
    """A precision that was chosen for a conversion, and why."""

    precision: Precision
    reason: str = ""  # A note for the user, if this is not the provider's usual precision.


def default_precision(
    config: dict[str, Any], capabilities: Capabilities, device_bytes: int | None
) -> PrecisionChoice:
    """Return the provider's default precision, or a lower one if the weights would not fit.

    The fallbacks are int8, then int4. Pass the device's total memory as `device_bytes`, not its
    free memory, so that the choice is the same on every run.

    There are two exceptions:

    - Gemma gets bf16 in place of fp16, if the provider supports it.
    - A mixture of experts gets int4 if, in any other precision, the provider would have to run
      every expert for every token.
    """
    usual = capabilities.default_precision
    if not isinstance(kind := config.get("model_type"), str) or kind not in families.FAMILIES:
        return PrecisionChoice(usual)
    model = families.read_architecture(config)
    # Gemma's residual stream overflows float16.
    if usual == "fp16" and capabilities.converts_to_bfloat16 and model.sandwich_norms:
        usual = "bf16"
    options: list[Precision] = [usual, "int8", "int4"]
    kernels = {p: Recipe.choose(p, capabilities).for_model(model).expert_kernel for p in options}
    # The "dense" kernel runs every expert for every token, so it is a last resort.
    routed = [p for p in options if kernels[p] != "dense"]

    def size(precision: Precision) -> float:
        return model.weight_count * _BYTES_PER_WEIGHT[precision]

    budget = (device_bytes or 0) * _WEIGHT_MEMORY_FRACTION
    fitting = (p for p in routed or options if not budget or size(p) <= budget)
    chosen: Precision = next(fitting, "int4")
    if chosen == usual:
        return PrecisionChoice(chosen)
    if routed and usual not in routed:
        why = f"{capabilities.name} would run every expert for every token"
    else:
        room = format_bytes(device_bytes or 0)
        why = f"the weights would take {format_bytes(size(usual))} of the device's {room}"
    reason = f"Using {chosen}: in {usual}, {why}. Give a precision to choose another."
    return PrecisionChoice(chosen, reason)
