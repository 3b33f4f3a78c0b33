"""The files of a PEFT adapter. checkpoint/merged.py merges an adapter into a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_MODEL_KEY = "base_model_name_or_path"  # The key in CONFIG that names the base model.
MAIN_TEMPLATES = ("chat_template.jinja", "chat_template.json")
TEMPLATE_FILES = (*MAIN_TEMPLATES, "additional_chat_templates/tool_use.jinja")
# Trainers save these beside an adapter. They are used in place of the base model's.
TOKENIZER_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    *TEMPLATE_FILES,
)
FILES = (CONFIG, WEIGHTS, *TOKENIZER_FILES)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter on disk, in PEFT's format."""

    folder: Path
    name: str  # Its Hub id, or else its folder's absolute path.
    digest: str  # A hash of its files' content, which changes with training but not with a move.
