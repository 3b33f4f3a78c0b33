"""Typed reading of untrusted JSON files, with errors that name the file and the key."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from genloop_models.errors import ModelError, warn
from genloop_models.files import read_json
from genloop_models.store.serialization import TYPE_NAMES, FormatError, JsonCodec

T = TypeVar("T")
Text = TypeVar("Text", bound=str)

# Far above any size in a published model, and low enough that no loop over one takes long.
_MAX_SIZE = 1 << 24


class Section:
    """A JSON object whose values are type-checked as they are read.

    A null counts as a missing key. In methods with a `default` parameter, a missing key is an error
    unless a default is passed. Every failure raises ModelError.
    """

    def __init__(self, values: dict[str, Any], path: Path | str, prefix: str = "") -> None:
        self.values = values
        self.path = path
        self._prefix = prefix  # The keys that lead from the top of the file to this object.

    @classmethod
    def read(cls, folder: Path, name: str) -> "Section":
        """Read the JSON file `name` in a model's folder. A missing file gives an empty result."""
        return cls(read_json(folder, name), folder / name)

    def __bool__(self) -> bool:
        return bool(self.values)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, value_type: type[T]) -> T | None:
        """Return a key's value, which must be of type `value_type`, or None if the key is missing.

        2 is accepted as a float, and 2.0 as an int.
        """
        value: Any = self.values.get(key)
        if value is None:
            return None
        if value_type is float and type(value) is int and abs(value) < 1 << 63:
            value = float(value)
        elif value_type is int and type(value) is float and value.is_integer():
            value = int(value)
        # isinstance alone would take true and false for whole numbers.
        if not isinstance(value, value_type) or type(value) is not value_type:
            raise self.error(key, TYPE_NAMES[value_type])
        return value

    def value(self, key: str, value_type: type[T], default: T | None = None) -> T:
        """Return the value at `key`, or `default` if the key is missing.

        Raises ModelError if the value is not a `value_type`, or is missing and has no default.
        """
        value = self.get(key, value_type) if self.has(key) else default
        if value is None:
            raise self.error(key, TYPE_NAMES[value_type])
        return value

    def list_of(
        self, key: str, value_type: type[T], default: list[T] | None = None
    ) -> tuple[T, ...]:
        """Return the JSON list at `key` as a tuple. Every item must be of type `value_type`."""
        items = self._or_default(key, default)
        if not isinstance(items, list) or any(type(item) is not value_type for item in items):
            raise self.error(key, f"a list in which each item is {TYPE_NAMES[value_type]}")
        return tuple(items)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.value(key, bool, default)

    def choice(self, key: str, choices: Collection[Text], default: str | None = None) -> Text:
        value = self._or_default(key, default)
        for choice in choices:
            if choice == value:
                return choice
        raise self.error(key, f"one of {', '.join(choices)}")

    def integer(
        self, key: str, default: int | None = None, low: int = 1, high: int = _MAX_SIZE
    ) -> int:
        value = self._or_default(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self.error(key, f"a whole number from {low} to {high:,}")
        return value

    def positive_number(self, key: str, default: float | None = None) -> float:
        """Return the number at `key`, which must be positive and finite."""
        value = self._or_default(key, default)
        if type(value) not in (int, float) or not math.ulp(0.0) <= value <= 1e30:
            raise self.error(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.positive_number(key) if self.has(key) else None

    def optional_count(self, key: str) -> int | None:
        """Return a key's positive integer, or None if the key is missing.

        Some exporters write 0 for a value that is not set, so 0 gives None too.
        """
        value = self.get(key, int)
        if value is not None and value < 0:
            raise self.error(key, "a positive number")
        return value or None

    def token_ids(self, key: str) -> tuple[int, ...]:
        """Return a key's token id, or its list of ids, as a tuple.

        Negative ids mean "no token", and are dropped.
        """
        ids = self._as_list(key)
        if any(type(item) is not int for item in ids):
            raise self.error(key, "a token id or a list of them")
        return tuple(item for item in ids if item >= 0)

    def section(self, key: str) -> "Section":
        """Return the nested JSON object at `key`, or an empty `Section` if the key is missing.

        genai_config.json writes some objects as lists, to keep their keys in order. So
        `[{"a": 1}, {"b": 2}]` is read as `{"a": 1, "b": 2}`.
        """
        parts = self._as_list(key)
        if not all(isinstance(part, dict) for part in parts):
            raise self.error(key, "an object")
        merged = {name: item for part in parts for name, item in part.items()}
        return Section(merged, self.path, f"{self._prefix}{key}.")

    def without(self, *keys: str) -> "Section":
        kept = {key: value for key, value in self.values.items() if key not in keys}
        return Section(kept, self.path, self._prefix)

    def with_value(self, key: str, value: object) -> "Section":
        """Return a copy of this JSON object with `key` set to `value`."""
        return Section(self.values | {key: value}, self.path, self._prefix)

    def decode(self, value_type: type[T], codec: JsonCodec) -> T:
        """Convert this JSON object to the dataclass `value_type`, checking each field's type."""
        try:
            return codec.decode(value_type, self.values)
        except FormatError as cause:
            key = cause.location.removeprefix(".")
            found = {} if cause.actual is None else {key: cause.actual}
            raise Section(found, self.path, self._prefix).error(key, cause.expected) from None

    def sections(self, key: str, default: list[Any] | None = None) -> list["Section"]:
        """Return the list of JSON objects at `key`, with each object wrapped as a `Section`."""
        return [
            Section(item, self.path, f"{self._prefix}{key}[{index}].")
            for index, item in enumerate(self.list_of(key, dict, default))
        ]

    def require_if_set(self, key: str, value: object) -> None:
        """Raise ModelError if `key` is set to anything but `value`, the only supported setting."""
        if self._or_default(key, value) != value:
            raise self.error(key, f"{json.dumps(value)}, as nothing else is implemented")

    def allow_only(self, keys: Collection[str]) -> None:
        """Raise ModelError if any key other than these has a value."""
        for key in self.values:
            if key not in keys:
                self.require_if_set(key, None)

    def warn_of_unknown(self, known_keys: Collection[str]) -> None:
        """Warn of each unknown key and null value in this JSON object, as they may be mistakes."""
        for key, value in self.values.items():
            if key not in known_keys:
                self.warn(key, "is not a known key and is ignored")
            elif value is None:
                self.warn(key, "is null, so its default applies")

    def warn(self, key: str, message: str) -> None:
        warn(f"{self.path}: {self._prefix + key!r:.120} {message}.")

    def error(self, key: str, expected: str) -> ModelError:
        """Make a ModelError that reports an invalid or missing value at `key`.

        `expected` describes a valid value, such as "a positive number".
        """
        found = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        return ModelError(
            f"In {self.path}, {self._prefix}{key} is {found}; genloop needs {expected}."
        )

    def _or_default(self, key: str, default: object) -> Any:
        return self.values[key] if self.has(key) else default

    def _as_list(self, key: str) -> list[Any]:
        value = self._or_default(key, [])
        return value if isinstance(value, list) else [value]
