"""Parses and writes tool-call arguments in Python's literal syntax or Gemma-4's.

Python's syntax is `(city="Oslo")`. Gemma-4's is `{city:<|"|>Oslo<|"|>}`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from genloop.text.markers import SURROGATES
from genloop.text.tool_calls.dialects import PYTHON_LITERALS, Literals
from genloop.text.tool_calls.scanner import OpenStringError, Scanner, parse_json
from genloop.text.tool_calls.schemas import Schema, properties_of

BARE_KEY = re.compile(rf"[^:={{}}()\[\],<\"'{SURROGATES}]+")

_MAX_DEPTH = 64
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_AFTER_VALUE = r"(?=\s*[,}\])])"
_ENDS_VALUE = re.compile(_AFTER_VALUE)
_WORD_OR_NUMBER = re.compile(
    rf"(?:{'|'.join(_WORDS)}|-?\d{{1,400}}(?:\.\d+)?(?:[eE][-+]?\d+)?){_AFTER_VALUE}", re.ASCII
)
# Templates do not escape apostrophes, so only one that punctuation follows ends the string.
_QUOTED = {
    '"': re.compile(r'"((?:[^"\\]|\\.)*+)"', re.S),
    "'": re.compile(rf"'((?:[^\\]|\\.)*?)'(?=\s*[,:=}}\]){SURROGATES}])", re.S),
}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U000[0-9a-fA-F]{5}|\\.", re.S)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))


def write_literals(arguments: dict[str, Any], syntax: Literals) -> str:
    pairs = (f"{key}{syntax.assign}{write_value(v, syntax)}" for key, v in arguments.items())
    return syntax.brackets[0] + syntax.comma.join(pairs) + syntax.brackets[1]


def write_value(value: Any, syntax: Literals) -> str:
    if isinstance(value, dict):
        pairs = (
            write_key(key, syntax) + syntax.colon + write_value(item, syntax)
            for key, item in value.items()
        )
        return "{" + syntax.comma.join(pairs) + "}"
    if isinstance(value, list):
        return "[" + syntax.comma.join(write_value(item, syntax) for item in value) + "]"
    if isinstance(value, str) and syntax.quote:
        return syntax.quote + value + syntax.quote
    if value is None or isinstance(value, bool):
        return syntax.words[(True, False, None).index(value)]
    return json.dumps(value, ensure_ascii=False)


def write_key(key: str, syntax: Literals) -> str:
    return key if syntax.quote and BARE_KEY.fullmatch(key) else write_value(key, syntax)


def parse_python_value(scanner: Scanner) -> Any:
    return LiteralParser(scanner, PYTHON_LITERALS).value({}, 1)


class LiteralParser:
    """Parses a tool call's arguments, written in Python's literal syntax or Gemma-4's.

    The parser tolerates the mistakes that Gemma-4 often makes, and records them by setting
    `scanner.is_repaired`. One mistake is to mix the brackets, separators or quotes of the two
    syntaxes. Another is a trailing comma. A third is a string that lacks one or both quote tokens.
    The property names in the tool's schema show where such a string ends.
    """

    def __init__(self, scanner: Scanner, syntax: Literals) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._quote = scanner.markers.mark(syntax.quote)

    def arguments(self, schema: Schema) -> dict[str, Any]:
        scanner = self._scanner
        opener = next((bracket for bracket in "{(" if scanner.take(bracket)), "") or scanner.fail()
        scanner.is_repaired |= opener != self._syntax.brackets[0]
        if not scanner.sees("{"):
            return self._object(_CLOSERS[opener], self._syntax.assign, schema, 0)
        # The arguments are a whole object inside the brackets.
        scanner.is_repaired = True
        arguments: dict[str, Any] = self.value(schema, 0)
        return arguments if scanner.take(_CLOSERS[opener]) else scanner.fail()

    def value(self, schema: Schema, depth: int, keys: tuple[str, ...] = ()) -> Any:
        """Parse one value of a tool call's arguments.

        `depth` is the value's nesting level. `keys` are the property names of the enclosing object,
        and show where a string with missing quotes ends.
        """
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            scanner.fail()
        if scanner.take("{"):
            return self._object("}", self._syntax.colon, schema, depth)
        if opener := next((bracket for bracket in "[(" if scanner.take(bracket)), None):
            items = schema["items"] if isinstance(schema.get("items"), dict) else {}
            return [self.value(items, depth + 1) for _ in self._members(_CLOSERS[opener])]
        if (text := self._string(keys)) is not None:
            return text
        is_text = schema.get("type") == "string"
        if is_text and (text := self._string_without_opener(keys)):
            return text
        if word := scanner.match(_WORD_OR_NUMBER):
            return _WORDS[word[0]] if word[0] in _WORDS else parse_json(word[0])
        text = self._string_without_opener(keys)
        if not text and is_text and depth == 1:
            text = self._string_to_next_key(keys).strip()
        return text or scanner.fail()

    def _object(self, closer: str, sign: str, schema: Schema, depth: int) -> dict[str, Any]:
        scanner, properties, members = self._scanner, properties_of(schema), {}
        for _ in self._members(closer):
            key = self._string(None)
            if key is None:
                key = scanner.expect(BARE_KEY)[0].strip()
            if not scanner.take(sign.strip()):
                scanner.is_repaired = scanner.take(":") or scanner.take("=") or scanner.fail()
            members[key] = self.value(properties.get(key, {}), depth + 1, tuple(properties))
        return members

    def _members(self, closer: str) -> Iterator[None]:
        """Yield once per member of a list or an object, for the caller to parse that member.

        This generator consumes the commas and the closing bracket, `closer`.
        """
        scanner = self._scanner
        while not scanner.take(closer):
            yield
            if scanner.take(","):
                scanner.is_repaired |= scanner.sees(closer)
            elif not scanner.sees(closer):
                scanner.fail()

    def _string(self, keys: tuple[str, ...] | None) -> str | None:
        """Parse a quoted string at the cursor.

        Return None if no quoted string starts there. `keys` are the property names of the enclosing
        object, and help to handle a missing closing quote. `keys` is None when the string to parse
        is itself a property name.
        """
        scanner = self._scanner
        if self._quote and scanner.take(self._quote):
            start, end = scanner.position, scanner.text.find(self._quote, scanner.position)
            if end >= 0:
                scanner.position = end + len(self._quote)
                return scanner.text[start:end]
            # Its closing quote is missing. If another argument follows, it could end anywhere.
            if keys is None or _next_key(keys).search(scanner.rest):
                raise OpenStringError
            return self._string_to_next_key(keys)
        if not scanner.sees(tuple(_QUOTED)):
            return None
        quote = scanner.text[scanner.position]
        if not (found := scanner.match(_QUOTED[quote])):
            raise OpenStringError
        if self._quote and (scanner.take(self._quote) or quote == "'"):
            scanner.is_repaired = True
        return _ESCAPE.sub(_unescape, found[1])

    def _string_without_opener(self, keys: tuple[str, ...]) -> str:
        scanner = self._scanner
        end = scanner.text.find(self._quote, scanner.position) if self._quote else -1
        text = scanner.text[scanner.position : max(end, 0)]
        is_closer = text and _ENDS_VALUE.match(scanner.text, end + len(self._quote))
        if not is_closer or text.rstrip()[-1] in ":=,[" or _next_key(keys).search(text):
            return ""
        scanner.position, scanner.is_repaired = end + len(self._quote), True
        return text

    def _string_to_next_key(self, keys: tuple[str, ...]) -> str:
        """Parse a string that lacks its closing quote, or both its quotes.

        The string ends at the next argument named in `keys`, or else at the call's closing bracket.
        """
        scanner = self._scanner
        rest = scanner.rest
        end = _next_key(keys).search(rest) or re.search(r"[})]\s*$", rest)
        if not (self._quote and end) or self._quote in rest[: end.start()]:
            scanner.fail()
        scanner.position, scanner.is_repaired = scanner.position + end.start(), True
        return rest[: end.start()]


def _next_key(keys: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf",\s*(?:{'|'.join(map(re.escape, keys)) or '(?!)'})\s*[:=]")


def _unescape(match: re.Match[str]) -> str:
    escape = match[0]
    if len(escape) == 2:
        return _ESCAPED.get(escape[1], escape)
    return str(json.loads(f'"{escape}"')) if escape[1] == "u" else chr(int(escape[2:], 16))
