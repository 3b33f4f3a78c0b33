"""Decides which quantised checkpoints can be converted. checkpoint/compressed.py reads them."""

import json

from genloop_models.errors import ModelError
from genloop_models.package.section import Section

GROUP_SIZE = 32  # How many weights share a scale, in both Q4_0 and compressed-tensors' w4a16.

_METHOD, _FORMAT = "compressed-tensors", "pack-quantized"
_ADVICE = (
    f"Of quantised checkpoints, genloop converts only {_METHOD}' w4a16: symmetric int4 in groups "
    f"of {GROUP_SIZE}. Convert the original float checkpoint instead: genloop quantises it."
)


def check_quantization(config: Section) -> None:
    """Raise ModelError if config.json declares a quantisation method that cannot be converted.

    The only supported method is compressed-tensors' w4a16 (4-bit weights, 16-bit activations).
    """
    if is_trained_for_q4_0(config):
        return
    if config.has("quantization"):
        raise _already_quantized_error("MLX")
    for key in filter(config.has, ("quantization_config", "compression_config")):
        settings = config.section(key)
        if (method := settings.values.get("quant_method")) != _METHOD:
            raise _already_quantized_error(
                f"the method {json.dumps(method):.60}" if method else f"its {key}"
            )
        try:
            _check_scheme(settings)
        except ModelError as cause:
            raise ModelError(f"{cause} {_ADVICE}") from None


def is_trained_for_q4_0(config: Section) -> bool:
    """Return whether config.json declares float weights from Q4_0 quantisation-aware training."""
    settings = config.section("quantization_config")
    is_packed = settings.has("quant_method") or config.has("quantization")
    return not is_packed and str(settings.values.get("quant_type")).lower() == "q4_0"


def _check_scheme(settings: Section) -> None:
    settings.choice("format", (_FORMAT,))
    settings.require_if_set("kv_cache_scheme", None)
    settings.require_if_set("transform_config", {})
    settings.section("sparsity_config").require_if_set("format", "dense")
    groups = settings.section("config_groups")
    if not groups:
        raise settings.error("config_groups", "at least one group")
    for group in map(groups.section, groups.values):
        group.require_if_set("format", _FORMAT)
        group.require_if_set("input_activations", None)
        group.require_if_set("output_activations", None)
        weights = group.section("weights")
        weights.require_if_set("type", "int")
        weights.require_if_set("symmetric", True)
        weights.require_if_set("strategy", "group")
        weights.require_if_set("dynamic", False)
        for key, value in (("num_bits", 4), ("group_size", GROUP_SIZE)):
            if weights.values.get(key) != value:
                raise weights.error(key, str(value))
        if weights.values.get("actorder"):  # These two values do not reorder the columns.
            weights.choice("actorder", ("weight", "static"))


def _already_quantized_error(method: str) -> ModelError:
    return ModelError(
        f"This checkpoint's weights are already quantised, by {method} (see config.json). {_ADVICE}"
    )
