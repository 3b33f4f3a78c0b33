"""The settings in a PEFT adapter's `adapter_config.json`."""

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
# Other starts, such as PiSSA and LoftQ, also change the base's weights, which the adapter lacks.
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
    """A setting of PEFT's that is not implemented is an error, unless it is turned off.

    Keys that PEFT does not know, such as a trainer's notes, are ignored as it ignores them.
    """
    config = Section.read(folder, CONFIG)
    config.choice("peft_type", ("LORA",))
    config.require("task_type", "CAUSAL_LM")
    config.require("bias", "none")
    if not isinstance(config.values.get("init_lora_weights"), bool):
        config.choice("init_lora_weights", _STARTS_THAT_KEEP_THE_BASE, "gaussian")
    version = re.findall(r"\d{1,9}", str(config.values.get("peft_version")))
    is_later = tuple(map(int, version[:2])) > _KNOWN_VERSION
    for key, value in config.values.items():
        if value is None and key in ("r", "lora_alpha"):  # PEFT gives a null no default.
            raise config.error(key, "the number that the adapter was trained with")
        is_new_variant = is_later and _VARIANT.fullmatch(key) and key not in _KNOWN_VARIANTS
        if value and (key in _NOT_IMPLEMENTED or is_new_variant):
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
