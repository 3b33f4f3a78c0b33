"""Model families: each reads a checkpoint's `config.json` into an `Architecture`."""

from collections.abc import Callable
from typing import Any

from genloop_models.errors import ModelError
from genloop_models.families import gemma3, gemma4, lfm2, llama, qwen3_5
from genloop_models.families.architecture import Architecture
from genloop_models.families.quantization import check_quantization
from genloop_models.package.section import Section

FAMILIES: dict[str, Callable[[Section], Architecture]] = {
    "gemma3": gemma3.read_architecture,
    "gemma3_text": gemma3.read_architecture,
    "gemma4": gemma4.read_architecture,
    "gemma4_text": gemma4.read_architecture,
    "gemma4_unified": gemma4.read_architecture,
    "gemma4_unified_text": gemma4.read_architecture,
    "lfm2": lfm2.read_architecture,
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "qwen2": llama.read_qwen2,
    "qwen3": llama.read_qwen3,
    "qwen3_5": qwen3_5.read_architecture,
    "qwen3_5_text": qwen3_5.read_architecture,
}
_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration")


def read_architecture(config_json: dict[str, Any]) -> Architecture:
    """Return a model's architecture, given the contents of its config.json.

    Raise ModelError if a setting is unsupported.
    """
    config = Section(config_json, "config.json")
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    classes = config.list_of("architectures", str, [])
    if classes and not any(name.endswith(_GENERATING_CLASSES) for name in classes):
        raise ModelError(
            f"This checkpoint is a {classes[0]}, which does not generate text. "
            "Choose a causal language model."
        )
    for section in (config, config.section("text_config")):
        check_quantization(section)
        section.require_if_set("is_causal", True)
        section.require_if_set("rope_interleaved", False)
    return family(config)
