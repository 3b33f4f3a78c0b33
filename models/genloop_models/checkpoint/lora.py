"""Reads the settings in a PEFT adapter's `adapter_config.json`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from genloop_models.package.adapter import CONFIG
from genloop_models.package.section import Section

# PEFT 0.22's settings that change the model, and are not implemented here.
_NOT_IMPLEMENTED = """alora_invocation_tokens arrow_config kasa_config layer_replication lora_bias
    megatron_config monteclora_config trainable_token_indices use_bdlora use_qalora
    velora_config""".split()
# A later PEFT may apply a variant of LoRA that 0.22 ignores. PEFT names them all in this way.
_KNOWN_VERSION, _VARIANT = (0, 22), re.compile(r"use_.+|.+_config")
# These are implemented, or matter only to training or with a refused `init_lora_weights`.
_KNOWN_VARIANTS = """astra_config corda_config eva_config loftq_config lora_ga_config runtime_config
    use_dora use_rslora""".split()
# Other initialisations, such as PiSSA and LoftQ, also change the base's weights, and the adapter
# does not store that change.
_SUPPORTED_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# A pattern is a regular expression from an untrusted file. These limits keep matching it quick.
_MAX_QUANTIFIERS, _MAX_ALTERNATIONS = 3, 8


@dataclass(frozen=True)
class LoraSettings:
    """A LoRA adapter's settings.

    Modules are named as they were in training with PEFT, such as `model.layers.0.mlp`.
    """

    rank: int
    alpha: float
    # Overrides of `rank` and `alpha` by module. The first pattern that matches applies.
    rank_pattern: dict[re.Pattern[str], int]
    alpha_pattern: dict[re.Pattern[str], float]
    is_rank_stabilised: bool
    is_dora: bool
    # Suffixes of module names. Each is empty if the file gives a regular expression instead.
    target_modules: tuple[str, ...]
    exclude_modules: tuple[str, ...]
    target_parameters: tuple[str, ...]
    modules_to_save: tuple[str, ...]
    layers_to_transform: tuple[int, ...]

    def rank_of(self, module: str) -> int:
        return next((r for key, r in self.rank_pattern.items() if key.fullmatch(module)), self.rank)

    def scaling_of(self, module: str) -> float:
        """Return the scaling factor for a module's LoRA update, B @ A."""
        overrides = (alpha for key, alpha in self.alpha_pattern.items() if key.fullmatch(module))
        alpha, rank = next(overrides, self.alpha), self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)

    def excluding_setting(self, module: str) -> str | None:
        """Return which PEFT setting says that `module` gets no LoRA update, or None if none does.

        For example, return "target_modules" if that setting lists only other modules.
        """
        if ends_with_any(module, self.exclude_modules):
            return "exclude_modules"
        if module in self.target_modules:
            return None
        if self.target_modules and not ends_with_any(module, self.target_modules):
            return "target_modules"
        layer = re.search(r"\.(\d{1,9})\.", module)
        if self.layers_to_transform and layer and int(layer[1]) not in self.layers_to_transform:
            return "layers_to_transform"
        return None


def ends_with_any(name: str, endings: tuple[str, ...]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def read_lora_settings(folder: Path) -> LoraSettings:
    """Read a LoRA adapter's settings from the adapter_config.json in `folder`.

    Raise ModelError if the adapter uses a PEFT feature that genloop does not implement. As in PEFT,
    unknown keys are ignored, such as a trainer's notes.
    """
    config = Section.read(folder, CONFIG)
    config.choice("peft_type", ("LORA",))
    config.require_if_set("task_type", "CAUSAL_LM")
    config.require_if_set("bias", "none")
    if not isinstance(config.values.get("init_lora_weights"), bool):
        config.choice("init_lora_weights", _SUPPORTED_INITS, "gaussian")
    version = re.findall(r"\d{1,9}", str(config.values.get("peft_version")))
    is_later = tuple(map(int, version[:2])) > _KNOWN_VERSION
    for key, value in config.values.items():
        if value is None and key in ("r", "lora_alpha"):  # PEFT gives a null no default.
            raise config.error(key, "the number that the adapter was trained with")
        is_new_variant = is_later and _VARIANT.fullmatch(key) and key not in _KNOWN_VARIANTS
        if value and (key in _NOT_IMPLEMENTED or is_new_variant):
            raise config.error(key, "it to be off, as it is not implemented")

    def names(key: str) -> tuple[str, ...]:
        return () if isinstance(config.values.get(key), str) else config.list_of(key, str, [])

    ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
    return LoraSettings(
        rank=config.integer("r", 8),
        alpha=config.positive_number("lora_alpha", 8),
        rank_pattern={_compile_key(ranks, key): ranks.integer(key) for key in ranks.values},
        alpha_pattern={_compile_key(alphas, k): alphas.positive_number(k) for k in alphas.values},
        is_rank_stabilised=config.flag("use_rslora"),
        is_dora=config.flag("use_dora"),
        target_modules=names("target_modules"),
        exclude_modules=names("exclude_modules"),
        target_parameters=config.list_of("target_parameters", str, []),
        modules_to_save=config.list_of("modules_to_save", str, []),
        layers_to_transform=config.token_ids("layers_to_transform"),
    )


def _compile_key(section: Section, key: str) -> re.Pattern[str]:
    """Compile a key of PEFT's `rank_pattern` or `alpha_pattern` as a regular expression.

    As in PEFT, the key `mlp.up_proj` matches the module `model.layers.0.mlp.up_proj`. Raise
    ModelError if the key is not a valid regular expression, or could be slow to match.
    """
    repeats = len(re.findall(r"[*+{]|(?<!\()\?", key))
    is_simple = repeats <= _MAX_QUANTIFIERS and key.count("|") <= _MAX_ALTERNATIONS
    try:
        if is_simple and not re.search(r"\)[*+{]", key):
            return re.compile(rf"(.*\.)?({key})")
    except (re.error, OverflowError, RecursionError):
        pass
    raise section.error(
        key,
        f"that key to be a regular expression with at most {_MAX_QUANTIFIERS} quantifiers and "
        f"{_MAX_ALTERNATIONS} alternations, in which no group repeats",
    )
