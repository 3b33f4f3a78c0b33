"""Reads the settings that every family has in the same form in `config.json`."""

from collections.abc import Sequence

from genloop_models.families.architecture import Activation
from genloop_models.package.section import Section

SLIDING, FULL = "sliding_attention", "full_attention"

# Far above any published model, and low enough that describing one takes no time or memory.
_MAX_LAYERS = 1024
_MAX_HEAD_SIZE = 4096
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_activation(config: Section, key: str, default: str) -> Activation:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def read_layer_count(config: Section, default: int | None = None) -> int:
    return config.integer("num_hidden_layers", default, high=_MAX_LAYERS)


def read_head_size(config: Section, default: int, key: str = "head_dim") -> int:
    return config.integer(key, default, low=2, high=_MAX_HEAD_SIZE)


def read_layer_types(config: Section, default: Sequence[str], other: str = SLIDING) -> list[str]:
    """Return each layer's type, from config.json's `layer_types` or else from `default`.

    Raise ModelError unless there are as many as in `default`, and each is `FULL` (full attention)
    or `other`.
    """
    types = list(config.items("layer_types", str, []) or default)
    if len(types) != len(default) or not set(types) <= {other, FULL}:
        raise config.error("layer_types", f"{len(default)} entries, each {other} or {FULL}")
    return types


def every_nth_full(period: int, layers: int, other: str = SLIDING) -> list[str]:
    """Return layer types in which every `period`th layer has full attention."""
    return [other if number % period else FULL for number in range(1, layers + 1)]
