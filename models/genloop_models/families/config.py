"""Typed reading of an untrusted `config.json`. A null counts as absent."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any

from genloop_models.errors import ModelError
from genloop_models.families.architecture import Activation

SLIDING, FULL = "sliding_attention", "full_attention"

# Far above any published model, and low enough that describing one takes no time or memory.
_MAX_SIZE = 1 << 24
_MAX_LAYERS = 1024
_MAX_HEAD_SIZE = 4096
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Config:
    """One object of the file. A key without a default is required."""

    def __init__(self, values: dict[str, Any], path: str = "") -> None:
        self.values = values
        self._path = path

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, wanted: str) -> ModelError:
        found = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        return ModelError(f"In config.json, {self._path}{key} is {found}; genloop needs {wanted}.")

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if self.has(key) else default

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return Config(value, f"{self._path}{key}.")

    def integer(
        self, key: str, default: int | None = None, low: int = 1, high: int = _MAX_SIZE
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self.error(key, f"a whole number from {low} to {high:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not math.ulp(0.0) <= value <= 1e30:
            raise self.error(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"one of {', '.join(choices)}")
        return value

    def strings(self, key: str) -> list[str]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.error(key, "a list of strings")
        return value

    def require(self, key: str, value: object) -> None:
        """Refuse a setting that would change the model in a way that is not implemented."""
        if self._get(key, value) != value:
            raise self.error(key, f"{json.dumps(value)}, as nothing else is implemented")

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                self.require(key, None)

    def activation(self, key: str, default: str) -> Activation:
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)]

    def layer_count(self, default: int | None = None) -> int:
        return self.integer("num_hidden_layers", default, high=_MAX_LAYERS)

    def head_size(self, default: int, key: str = "head_dim") -> int:
        return self.integer(key, default, low=2, high=_MAX_HEAD_SIZE)

    def layer_types(self, default: Sequence[str]) -> list[str]:
        types = self.strings("layer_types") or list(default)
        if len(types) != len(default) or not set(types) <= {SLIDING, FULL}:
            raise self.error("layer_types", f"{len(default)} entries, each {SLIDING} or {FULL}")
        return types


def every_nth_full(period: int, layers: int) -> list[str]:
    return [SLIDING if number % period else FULL for number in range(1, layers + 1)]
