"""Parses and writes tool-call arguments in Python's literal syntax or Gemma-4's.

Python's syntax is `(city="Oslo")`. Gemma-4's is `{city:<|"|>Oslo<|"|>}`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from genloop.text.markers import SURROGATES
from genloop.text.tool_calls.dialects import PYTHON_LITERALS, LiteralSyntax
from genloop.text.tool_calls.scanner import Scanner, UnterminatedStringError, parse_json
from genloop.text.tool_calls.schemas import Schema, properties_of

BARE_KEY = re.compile(rf"[^:={{}}()\[\],<\"'{SURROGATES}]+")

_MAX_DEPTH = 64
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_KEYWORD_VALUES = {
    "true": True,
    "True": True,
    "false": False,
    "False": False,
    "null": None,
    "None": None,
}
_AFTER_VALUE = r"(?=\s*[,}\])])"
_ENDS_VALUE = re.compile(_AFTER_VALUE)
_KEYWORD_OR_NUMBER = re.compile(
    rf"(?:{'|'.join(_KEYWORD_VALUES)}|-?\d{{1,400}}(?:\.\d+)?(?:[eE][-+]?\d+)?){_AFTER_VALUE}",
    re.ASCII,
)
# Templates do not escape apostrophes, so only one that punctuation follows ends the string.
_QUOTED = {
    '"': re.compile(r'"((?:[^"\\]|\\.)*+)"', re.S),
    "'": re.compile(rf"'((?:[^\\]|\\.)*?)'(?=\s*[,:=}}\]){SURROGATES}])", re.S),
}
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U000[0-9a-fA-F]{5}|\\.", re.S)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))


def write_literals(arguments: dict[str, Any], syntax: LiteralSyntax) -> str:
    pairs = (f"{key}{syntax.assign}{write_value(v, syntax)}" for key, v in arguments.items())
    return syntax.brackets[0] + syntax.comma.join(pairs) + syntax.brackets[1]


def write_value(value: Any, syntax: LiteralSyntax) -> str:
    if isinstance(value, dict):
        pairs = (
            write_key(k, syntax) + syntax.colon + write_value(v, syntax) for k, v in value.items()
        )
        return "{" + syntax.comma.join(pairs) + "}"
    if isinstance(value, list):
        return "[" + syntax.comma.join(write_value(item, syntax) for item in value) + "]"
    if isinstance(value, str) and syntax.quote:
        return syntax.quote + value + syntax.quote
    if value is None or isinstance(value, bool):
        return syntax.keywords[(True, False, None).index(value)]
    return json.dumps(value, ensure_ascii=False)


def write_key(key: str, syntax: LiteralSyntax) -> str:
    return key if syntax.quote and BARE_KEY.fullmatch(key) else write_value(key, syntax)


def parse_python_value(scanner: Scanner) -> Any:
    return LiteralParser(scanner, PYTHON_LITERALS).parse_value({}, 1)


class LiteralParser:
    """Parses tool-call arguments: Python's `(city="Oslo")` or Gemma-4's `{city:<|"|>Oslo<|"|>}`.

    The parser accepts the mistakes that Gemma-4 often makes: mixing the two syntaxes, adding a
    trailing comma, and omitting a string's quotes. Any mistake sets `is_malformed` on `scanner`,
    the cursor over the text.
    """

    def __init__(self, scanner: Scanner, syntax: LiteralSyntax) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._quote = scanner.markers.mark(syntax.quote)

    def parse_arguments(self, schema: Schema) -> dict[str, Any]:
        scanner = self._scanner
        opener = next((b for b in "{(" if scanner.consume(b)), "") or scanner.fail()
        scanner.is_malformed |= opener != self._syntax.brackets[0]
        if not scanner.is_next("{"):
            return self._parse_object(_CLOSERS[opener], self._syntax.assign, schema, 0)
        # The arguments are a whole object inside the brackets.
        scanner.is_malformed = True
        arguments: dict[str, Any] = self.parse_value(schema, 0)
        return arguments if scanner.consume(_CLOSERS[opener]) else scanner.fail()

    def parse_value(self, schema: Schema, depth: int, sibling_keys: tuple[str, ...] = ()) -> Any:
        """Parse one value of a tool call's arguments.

        `sibling_keys` are the keys that the enclosing object may have. They show where an unquoted
        string ends: in `{city:Oslo, Norway,days:3}`, the string ends before `,days:`.
        """
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            scanner.fail()
        if scanner.consume("{"):
            return self._parse_object("}", self._syntax.colon, schema, depth)
        if opener := next((bracket for bracket in "[(" if scanner.consume(bracket)), None):
            items = schema["items"] if isinstance(schema.get("items"), dict) else {}
            members = self._iter_members(_CLOSERS[opener])
            return [self.parse_value(items, depth + 1) for _ in members]
        if (text := self._parse_quoted_string(sibling_keys)) is not None:
            return text
        is_text = schema.get("type") == "string"
        if is_text and (text := self._string_without_opener(sibling_keys)):
            return text
        if word := scanner.match(_KEYWORD_OR_NUMBER):
            return _KEYWORD_VALUES[word[0]] if word[0] in _KEYWORD_VALUES else parse_json(word[0])
        text = self._string_without_opener(sibling_keys)
        if not text and is_text and depth == 1:
            text = self._string_to_next_key(sibling_keys).strip()
        return text or scanner.fail()

    def _parse_object(
        self, closer: str, key_separator: str, schema: Schema, depth: int
    ) -> dict[str, Any]:
        scanner, properties, members = self._scanner, properties_of(schema), {}
        for _ in self._iter_members(closer):
            key = self._parse_quoted_string(None)
            if key is None:
                key = scanner.expect(BARE_KEY)[0].strip()
            if not scanner.consume(key_separator.strip()):
                scanner.is_malformed = (
                    scanner.consume(":") or scanner.consume("=") or scanner.fail()
                )
            members[key] = self.parse_value(properties.get(key, {}), depth + 1, tuple(properties))
        return members

    def _iter_members(self, closer: str) -> Iterator[None]:
        """Yield once per member of a list or an object, for the caller to parse that member.

        This generator consumes the commas and the closing bracket, `closer`.
        """
        scanner = self._scanner
        while not scanner.consume(closer):
            yield
            if scanner.consume(","):
                scanner.is_malformed |= scanner.is_next(closer)
            elif not scanner.is_next(closer):
                scanner.fail()

    def _parse_quoted_string(self, sibling_keys: tuple[str, ...] | None) -> str | None:
        """Parse a quoted string at the cursor, or return None if none starts there.

        Gemma-4 sometimes omits the closing quote, as in `{city:<|"|>Oslo}`. The string then runs to
        the end of the call. If another key follows, as in `{city:<|"|>Oslo,days:3}`, raise
        UnterminatedStringError instead.

        `sibling_keys` are the keys that the enclosing object may have. Pass None if the string is
        itself a key, which must have its closing quote.
        """
        scanner = self._scanner
        if self._quote and scanner.consume(self._quote):
            start, end = scanner.position, scanner.text.find(self._quote, scanner.position)
            if end >= 0:
                scanner.position = end + len(self._quote)
                return scanner.text[start:end]
            # Gemma-4 sometimes omits the closing quote. A last value then runs to the end of the
            # call, but a key, or a value that another key follows, could end anywhere.
            if sibling_keys is None or _key_regex(sibling_keys).search(scanner.rest):
                raise UnterminatedStringError
            return self._string_to_next_key(sibling_keys)
        if not scanner.is_next(tuple(_QUOTED)):
            return None
        quote = scanner.text[scanner.position]
        if not (found := scanner.match(_QUOTED[quote])):
            raise UnterminatedStringError
        if self._quote and (scanner.consume(self._quote) or quote == "'"):
            scanner.is_malformed = True
        return _ESCAPE.sub(_unescape, found[1])

    def _string_without_opener(self, sibling_keys: tuple[str, ...]) -> str:
        scanner = self._scanner
        end = scanner.text.find(self._quote, scanner.position) if self._quote else -1
        text = scanner.text[scanner.position : max(end, 0)]
        is_closer = text and _ENDS_VALUE.match(scanner.text, end + len(self._quote))
        if not is_closer or text.rstrip()[-1] in ":=,[" or _key_regex(sibling_keys).search(text):
            return ""
        scanner.position, scanner.is_malformed = end + len(self._quote), True
        return text

    def _string_to_next_key(self, sibling_keys: tuple[str, ...]) -> str:
        """Parse a tool call's string argument that is unquoted or lacks a closing quote.

        The string ends at the next argument name in `sibling_keys`, or else at the end of the call.
        """
        scanner = self._scanner
        rest = scanner.rest
        end = _key_regex(sibling_keys).search(rest) or re.search(r"[})]\s*$", rest)
        if not (self._quote and end) or self._quote in rest[: end.start()]:
            scanner.fail()
        scanner.position, scanner.is_malformed = scanner.position + end.start(), True
        return rest[: end.start()]


def _key_regex(sibling_keys: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf",\s*(?:{'|'.join(map(re.escape, sibling_keys)) or '(?!)'})\s*[:=]")


def _unescape(match: re.Match[str]) -> str:
    escape = match[0]
    if len(escape) == 2:
        return _ESCAPED.get(escape[1], escape)
    return str(json.loads(f'"{escape}"')) if escape[1] == "u" else chr(int(escape[2:], 16))
