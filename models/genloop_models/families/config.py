"""Reads the `config.json` settings that are common to all model families."""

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


def read_layer_types(
    config: Section, default: Sequence[str], other_type: str = SLIDING
) -> list[str]:
    """Return each layer's type, from config.json's `layer_types`.

    `default` is used if that key is absent. Raise ModelError unless the list is as long as
    `default`, and every entry is either "full_attention" or `other_type`.
    """
    types = list(config.list_of("layer_types", str, []) or default)
    if len(types) != len(default) or not set(types) <= {other_type, FULL}:
        raise config.error("layer_types", f"{len(default)} entries, each {other_type} or {FULL}")
    return types


def every_nth_full(period: int, num_layers: int, other_type: str = SLIDING) -> list[str]:
    """Return a list of layer types in which every `period`th layer has full attention.

    The other layers get `other_type`. With a period of 3, the layers at indices 2, 5, 8 and so on
    have full attention.
    """
    return [other_type if number % period else FULL for number in range(1, num_layers + 1)]
