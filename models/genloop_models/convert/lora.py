"""The settings in a PEFT adapter's `adapter_config.json`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from genloop_models.package.adapter import CONFIG
from genloop_models.package.section import Section

_READ = {
    "alpha_pattern",
    "bias",
    "exclude_modules",
    "init_lora_weights",
    "layers_to_transform",
    "lora_alpha",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "target_modules",
    "target_parameters",
    "task_type",
    "use_dora",
    "use_rslora",
}
# These say where the adapter came from, or how it was trained, and its tensors show their effect.
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}
# The others, such as PiSSA and LoftQ, also change the base's weights, which the adapter lacks.
_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
# A pattern is a regular expression from an untrusted file. These limits keep matching it quick.
_MOST_REPEATS, _MOST_CHOICES = 3, 8


@dataclass(frozen=True)
class LoraSettings:
    """Modules are named here as in the model that PEFT wrapped, such as `model.layers.0.mlp`."""

    rank: int
    alpha: float
    ranks: dict[re.Pattern[str], int]  # Exceptions to those two. The first that matches applies.
    alphas: dict[re.Pattern[str], float]
    is_rank_stabilised: bool
    is_dora: bool
    # Endings of names. Where the file has a regular expression instead, these are empty.
    targets: tuple[str, ...]
    excluded: tuple[str, ...]
    parameters: tuple[str, ...]
    saved_whole: tuple[str, ...]
    layers: tuple[int, ...]

    def rank_of(self, module: str) -> int:
        return next((r for key, r in self.ranks.items() if key.fullmatch(module)), self.rank)

    def scaling_of(self, module: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        alpha = next((a for key, a in self.alphas.items() if key.fullmatch(module)), self.alpha)
        rank = self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)

    def setting_against(self, module: str) -> str | None:
        """The setting, if there is one, by which PEFT would leave a module as it is."""
        if ends_with_any(module, self.excluded):
            return "exclude_modules"
        if module in self.targets:
            return None
        if self.targets and not ends_with_any(module, self.targets):
            return "target_modules"
        layer = re.search(r"\.(\d{1,9})\.", module)
        if self.layers and layer and int(layer[1]) not in self.layers:
            return "layers_to_transform"
        return None


def ends_with_any(name: str, endings: tuple[str, ...]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def read_settings(folder: Path) -> LoraSettings:
    """A setting that is not implemented, or not known, is an error unless it is turned off."""
    config = Section.read(folder, CONFIG)
    config.choice("peft_type", ("LORA",))
    config.require("task_type", "CAUSAL_LM")
    config.require("bias", "none")
    if not isinstance(config.values.get("init_lora_weights"), bool):
        config.choice("init_lora_weights", _STARTS_THAT_KEEP_THE_BASE, "gaussian")
    for key, value in config.values.items():
        if value is None and key in ("r", "lora_alpha"):  # PEFT gives a null no default.
            raise config.error(key, "the number that the adapter was trained with")
        if value and key not in _READ | _WITHOUT_EFFECT:
            raise config.error(key, "it to be off, as it is not implemented")

    def names(key: str) -> tuple[str, ...]:
        return () if isinstance(config.values.get(key), str) else config.items(key, str, [])

    ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
    return LoraSettings(
        rank=config.integer("r", 8),
        alpha=config.number("lora_alpha", 8),
        ranks={_pattern(ranks, key): ranks.integer(key) for key in ranks.values},
        alphas={_pattern(alphas, key): alphas.number(key) for key in alphas.values},
        is_rank_stabilised=config.flag("use_rslora"),
        is_dora=config.flag("use_dora"),
        targets=names("target_modules"),
        excluded=names("exclude_modules"),
        parameters=config.items("target_parameters", str, []),
        saved_whole=config.items("modules_to_save", str, []),
        layers=config.ids("layers_to_transform"),
    )


def _pattern(section: Section, key: str) -> re.Pattern[str]:
    """A key matches the end of a module's name, after a dot."""
    repeats = len(re.findall(r"[*+{]|(?<!\()\?", key))
    is_simple = repeats <= _MOST_REPEATS and key.count("|") <= _MOST_CHOICES
    try:
        if is_simple and not re.search(r"\)[*+{]", key):
            return re.compile(rf"(.*\.)?({key})")
    except (re.error, OverflowError, RecursionError):
        pass
    raise section.error(
        key,
        f"that key to be a regular expression with at most {_MOST_REPEATS} quantifiers and "
        f"{_MOST_CHOICES} alternations, in which no group repeats",
    )
