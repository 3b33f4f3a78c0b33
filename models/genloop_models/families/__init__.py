"""Model families: each reads a checkpoint's `config.json` into an `Architecture`."""

from collections.abc import Callable
from typing import Any

from genloop_models.errors import ModelError
from genloop_models.families import gemma3, gemma4, lfm2, llama, qwen3_5
from genloop_models.families.architecture import Architecture
from genloop_models.families.quantization import check_quantization
from genloop_models.package.section import Section

FAMILIES: dict[str, Callable[[Section], Architecture]] = {
    "gemma3": gemma3.describe,
    "gemma3_text": gemma3.describe,
    "gemma4": gemma4.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe_llama,
    "mistral": llama.describe_mistral,
    "qwen2": llama.describe_qwen2,
    "qwen3": llama.describe_qwen3,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
}
_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration")


def describe(values: dict[str, Any]) -> Architecture:
    """Return a model's architecture, given the contents of its config.json.

    Raise ModelError if a setting is unsupported.
    """
    config = Section(values, "config.json")
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    classes = config.items("architectures", str, [])
    if classes and not any(name.endswith(_GENERATING_CLASSES) for name in classes):
        raise ModelError(
            f"This checkpoint is a {classes[0]}, which does not generate text. "
            "Choose a causal language model."
        )
    for section in (config, config.section("text_config")):
        check_quantization(section)
        section.require("is_causal", True)
        section.require("rope_interleaved", False)
    return family(config)
