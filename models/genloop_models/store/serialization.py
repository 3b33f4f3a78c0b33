"""Converting dataclasses to JSON and back, guided by their type annotations.

pydantic could do this, but importing it takes longer than a warm load of a small model.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from io import BytesIO
from itertools import repeat
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")

# What errors call each type of JSON value.
TYPE_NAMES: dict[type, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_CLASS = "class"  # The key that names a dataclass's subclass. No field can have this name.

# Takes a JSON value and the stream that holds any `bytes` fields, and returns the Python value.
_Decoder = Callable[[Any, BytesIO], Any]


class FormatError(ValueError):
    """A JSON value is missing, or does not have the type that its field declares."""

    def __init__(self, actual: object, expected: str) -> None:
        super().__init__(expected)
        self.actual, self.expected = actual, expected
        self.location = ""  # The keys that lead to the value, as in ".groups[0].window".


class JsonCodec:
    """Converts values to JSON data and back, and checks each value's type as it is read.

    It handles dataclasses and their subclasses, tuples, lists, dicts, literals, `X | None`, JSON's
    own types, and bytes. Bytes go to a separate stream, and the JSON holds only their length.
    """

    def __init__(self, json_keys: Mapping[str, str] = {}, required: Collection[str] = ()) -> None:
        """Create a codec. `json_keys` renames dataclass fields, as `{field name: JSON key}`.

        A null or missing value reads as its field's default, unless the field is in `required`.
        """
        self._json_keys, self._required = json_keys, required
        self._decoders: dict[Any, _Decoder] = {}

    def encode(self, value: Any, blobs: BytesIO | None = None) -> Any:
        """Return the value as JSON data, and write its `bytes` fields to `blobs`."""
        if isinstance(value, tuple | list):
            return [self.encode(item, blobs) for item in value]
        if isinstance(value, dict):
            return {key: self.encode(item, blobs) for key, item in value.items()}
        if isinstance(value, bytes) and blobs:
            return blobs.write(value)
        if not is_dataclass(value):
            return value
        kind = type(value)
        data = {self._json_keys.get(f.name, f.name): getattr(value, f.name) for f in fields(value)}
        tag = {_CLASS: kind.__name__} if is_dataclass(kind.__base__) else {}
        return self.encode(data | tag, blobs)

    def decode(self, value_type: type[T], data: Any, blobs: BytesIO | None = None) -> T:
        """Convert JSON data from `encode` back to a value of type `value_type`.

        The content of any `bytes` fields is read from `blobs`. Raises FormatError if the data does
        not match the type.
        """
        value: T = self._decoder(value_type)(data, blobs or BytesIO())
        return value

    def _decoder(self, value_type: Any) -> _Decoder:
        """Return the function that decodes JSON data as `value_type`.

        The function is cached, since one file may hold thousands of values of the same type.
        """
        if value_type not in self._decoders:
            self._decoders[value_type] = self._make_decoder(value_type)
        return self._decoders[value_type]

    def _make_decoder(self, value_type: Any) -> _Decoder:
        origin, arguments = get_origin(value_type), get_args(value_type)
        if is_dataclass(value_type):
            return self._dataclass_decoder(value_type)
        if value_type is bytes:
            return lambda data, blobs: blobs.read(_expect(data, int))
        if origin is None:
            return lambda data, blobs: (
                data if type(data) is value_type else _expect(data, value_type)
            )
        if origin is Literal:
            return lambda data, blobs: _expect_choice(data, arguments)
        if origin in (Union, UnionType):
            (present,) = (self._decoder(other) for other in arguments if other is not NoneType)
            return lambda data, blobs: None if data is None else present(data, blobs)
        if origin is dict:
            item = self._decoder(arguments[1])
            return lambda data, blobs: dict(
                zip(
                    _expect(data, dict), _decode_items(data, repeat(item), data, blobs), strict=True
                )
            )
        has_any_length = origin is list or arguments[-1] is ...
        items = [self._decoder(other) for other in arguments if other is not ...]

        def decode_sequence(data: Any, blobs: BytesIO) -> Any:
            if len(_expect(data, list)) != len(items) and not has_any_length:
                raise FormatError(data, f"a list of {len(items)} items")
            decoders = repeat(items[0]) if has_any_length else items
            return origin(_decode_items(data, decoders, range(len(data)), blobs))

        return decode_sequence

    def _dataclass_decoder(self, value_type: Any) -> _Decoder:
        hints, subclasses = get_type_hints(value_type), _subclasses(value_type)
        parts = []
        for field in fields(value_type):
            has_default = field.default is not MISSING or field.default_factory is not MISSING
            is_optional = has_default and field.name not in self._required
            key, hint = self._json_keys.get(field.name, field.name), hints[field.name]
            parts.append((field.name, key, hint, self._decoder(hint), is_optional))

        def decode_fields(data: Any, blobs: BytesIO) -> Any:
            _expect(data, dict)
            if subclasses and (subclass := subclasses.get(data.get(_CLASS))):
                return self._decoder(subclass)(data, blobs)
            values = {}
            for name, key, hint, decode, is_optional in parts:
                if type(item := data.get(key)) is hint:  # Most fields need no call.
                    values[name] = item
                elif item is not None or not is_optional:
                    try:
                        values[name] = decode(item, blobs)
                    except FormatError as error:
                        error.location = f".{key}{error.location}"
                        raise
            return value_type(**values)

        return decode_fields


def _decode_items(
    data: Any, decoders: Iterable[_Decoder], keys: Iterable[Any], blobs: BytesIO
) -> Any:
    """Decode each item of the JSON list or object `data`, and return the values as a list.

    The n-th function in `decoders` decodes `data[key]` for the n-th key in `keys`. `blobs` is the
    stream that holds the content of any `bytes` values.
    """
    values = []
    for key, decode in zip(keys, decoders, strict=False):
        try:
            values.append(decode(data[key], blobs))
        except FormatError as error:
            error.location = (f".{key}" if isinstance(key, str) else f"[{key}]") + error.location
            raise
    return values


def _expect(data: Any, value_type: type) -> Any:
    """Return `data` if its type is exactly `value_type`. An int also passes for a float."""
    if type(data) is not value_type and (type(data), value_type) != (int, float):
        raise FormatError(data, TYPE_NAMES[value_type])
    return data


def _expect_choice(data: Any, choices: tuple[Any, ...]) -> Any:
    if data not in choices:
        raise FormatError(data, f"one of {', '.join(map(str, choices))}")
    return data


def _subclasses(value_type: type[Any]) -> dict[str, type]:
    """Return the direct and indirect subclasses of a class, by name."""
    found: dict[str, type] = {}
    for subclass in value_type.__subclasses__():
        found |= {subclass.__name__: subclass, **_subclasses(subclass)}
    return found


CODEC = JsonCodec()  # For values that are stored under their fields' own names.
