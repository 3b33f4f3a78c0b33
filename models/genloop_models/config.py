"""Typed access to a package's JSON files, with errors that name the file and the key."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from genloop_models.errors import ModelError, warn
from genloop_models.files import read_json

T = TypeVar("T", str, int, float, bool)
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class Section:
    """A JSON object. A missing key and a null both read as None."""

    def __init__(self, values: dict[str, Any], file: Path, prefix: str = "") -> None:
        self.values, self._file, self._prefix = values, file, prefix

    @classmethod
    def read(cls, folder: Path, name: str) -> "Section":
        return cls(read_json(folder, name), folder / name)

    def __bool__(self) -> bool:
        return bool(self.values)

    def error(self, key: str, expected: str) -> ModelError:
        return ModelError(
            f"{self._file}: {self._prefix}{key} must be {expected}, not "
            f"{self.values.get(key)!r:.60}. Correct or remove it."
        )

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is None:
            return None
        if kind is float and type(value) is int and abs(value) < 1 << 63:
            value = float(value)
        elif kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if not isinstance(value, kind) or type(value) is not kind:
            raise self.error(key, _KINDS[kind])
        return value

    def count(self, key: str) -> int | None:
        """A positive number, where zero means that it is not set."""
        value = self.get(key, int)
        if value is not None and value < 0:
            raise self.error(key, "positive")
        return value or None

    def ids(self, key: str) -> tuple[int, ...]:
        value = self.values.get(key)
        values = value if isinstance(value, list) else [] if value is None else [value]
        if any(type(item) is not int for item in values):
            raise self.error(key, "a token id or a list of them")
        return tuple(item for item in values if item >= 0)

    def section(self, key: str) -> "Section":
        """An object. A list of objects, which OGA uses where order matters, is merged."""
        value = self.values.get(key)
        parts = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(part, dict) for part in parts):
            raise self.error(key, "an object")
        merged = {name: item for part in parts for name, item in part.items()}
        return Section(merged, self._file, f"{self._prefix}{key}.")

    def warn_of_strays(self, known: Collection[str]) -> None:
        for key, value in self.values.items():
            if key not in known:
                self.warn(key, "is not a known key and is ignored")
            elif value is None:
                self.warn(key, "is null, so its default applies")

    def warn(self, key: str, fact: str) -> None:
        warn(f"{self._file}: {self._prefix + key!r:.80} {fact}.")
