"""Reads RoPE frequencies from `config.json`, with the scalings that extend a model's context."""

import math
from collections.abc import Callable

from genloop_models.families.architecture import Rope
from genloop_models.package.section import Section

# A scaling is given its settings, the unscaled frequencies, their base and the context length.
_Scaling = Callable[[Section, list[float], float, int], Rope]
_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"


def rope_settings(config: Section) -> Section:
    """Return a configuration's `rope_scaling` object, or else its `rope_parameters`."""
    return config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")


def read_rope(settings: Section, default_theta: float, head_size: int, context_length: int) -> Rope:
    """Return the RoPE that a `rope_parameters` or `rope_scaling` object describes.

    As in transformers, keys that do not apply to the chosen scaling type are ignored.
    """
    type_key = "rope_type" if settings.has("rope_type") else "type"
    kind = settings.choice(type_key, _SCALINGS, "default")
    for key, value in settings.values.items():
        # Settings for each type of layer, which this family does not have.
        if isinstance(value, dict):
            settings.require_if_set(key, None)
    if kind != "proportional":
        settings.require_if_set("partial_rotary_factor", 1)
    theta = settings.positive_number("rope_theta", default_theta)
    if theta <= 1:
        raise settings.error("rope_theta", "a base above 1")
    return _SCALINGS[kind](settings, base_frequencies(theta, head_size), theta, context_length)


def base_frequencies(theta: float, size: int) -> list[float]:
    return [theta ** (-channel / size) for channel in range(0, size, 2)]


def _unscaled(
    settings: Section, frequencies: list[float], theta: float, context_length: int
) -> Rope:
    return Rope(tuple(frequencies))


def _linear(settings: Section, frequencies: list[float], theta: float, context_length: int) -> Rope:
    factor = settings.positive_number("factor")
    return Rope(tuple(frequency / factor for frequency in frequencies))


def _proportional(
    settings: Section, frequencies: list[float], theta: float, context_length: int
) -> Rope:
    """Return a RoPE that rotates only the channel pairs with the highest frequencies.

    Gemma 4's full-attention layers use this type.
    """
    turning = int(settings.positive_number("partial_rotary_factor", 1) * len(frequencies))
    factor = settings.positive_number("factor", 1)
    return Rope(tuple(f / factor if pair < turning else 0.0 for pair, f in enumerate(frequencies)))


def _scale_by_divisors(
    settings: Section, frequencies: list[float], theta: float, context_length: int
) -> Rope:
    """Divide each RoPE frequency by the matching entry of the `divisors` setting.

    GGUF files store Llama 3's RoPE scaling in this form.
    """
    divisors = settings.value("divisors", list)
    are_positive = all(type(divisor) in (int, float) and divisor > 1e-6 for divisor in divisors)
    if len(divisors) != len(frequencies) or not are_positive:
        raise settings.error("divisors", f"{len(frequencies)} positive numbers")
    return Rope(tuple(f / divisor for f, divisor in zip(frequencies, divisors, strict=True)))


def _interpolate(frequency: float, factor: float, weight: float) -> float:
    """Interpolate from `frequency` to `frequency / factor`, by `weight` clamped to [0, 1]."""
    return frequency * (1 + min(max(weight, 0), 1) * (1 / factor - 1))


def _llama3(settings: Section, frequencies: list[float], theta: float, context_length: int) -> Rope:
    """Apply Llama 3's RoPE scaling.

    Low frequencies are divided by the `factor` setting, and high frequencies are unchanged. The
    frequencies in between are interpolated.
    """
    factor = settings.positive_number("factor")
    original = settings.positive_number(_ORIGINAL_LENGTH_KEY, context_length)
    few = settings.positive_number("low_freq_factor")
    many = settings.positive_number("high_freq_factor")
    if many <= few:
        raise settings.error("high_freq_factor", "more than low_freq_factor")
    weights = ((f, (many - f * original / math.tau) / (many - few)) for f in frequencies)
    return Rope(tuple(_interpolate(f, factor, weight) for f, weight in weights))


def _yarn(settings: Section, frequencies: list[float], theta: float, context_length: int) -> Rope:
    """Apply YaRN's RoPE scaling.

    Low frequencies are divided by the `factor` setting, and high frequencies are unchanged. Those
    in between are interpolated by their index. The cosines and sines are also scaled up.
    """
    original = settings.positive_number(_ORIGINAL_LENGTH_KEY, context_length)
    factor = settings.positive_number("factor", context_length / original)
    pairs = len(frequencies)
    betas = settings.positive_number("beta_fast", 32), settings.positive_number("beta_slow", 1)
    first, last = (pairs * math.log(original / math.tau / turns, theta) for turns in betas)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    span = (last - first) or 1e-3

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = gain(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        amplitude = gain(settings.positive_number("mscale"))
        amplitude /= gain(settings.positive_number("mscale_all_dim"))
    scaled = (_interpolate(f, factor, (pair - first) / span) for pair, f in enumerate(frequencies))
    return Rope(tuple(scaled), settings.positive_number("attention_factor", amplitude))


_SCALINGS: dict[str, _Scaling] = {
    "default": _unscaled,
    # Dynamic scaling starts only beyond the context length, which generation never passes.
    "dynamic": _unscaled,
    "divided": _scale_by_divisors,
    "linear": _linear,
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
