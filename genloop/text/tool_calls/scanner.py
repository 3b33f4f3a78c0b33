"""Low-level helpers for parsing the text of tool calls."""

import json
import math
import re
from functools import lru_cache
from typing import Any, NoReturn

from genloop.text.markers import SURROGATES, MarkerCodes

NAME_PATTERN = rf"[^\s\"'{{}}()<>\[\],={SURROGATES}]+"

_PLACEHOLDERS = {
    "$id": r"[\w-]*",
    "$any": r"[^{]{0,100}?",
    "$key": rf"(?P<key>[^\"<>\n{SURROGATES}]*)",
}
_PIECE = re.compile(r"\$(?:name|id|any|key)|\s+|.", re.S)
_SPACE = re.compile(r"\s*")


class UnterminatedStringError(ValueError):
    """Raised when a tool call's text ends inside a quoted string.

    That can happen if a string argument contains `</tool_call>`, which the caller mistook for the
    end of the call. The caller can then retry with the text up to the next `</tool_call>`.
    """


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


# It is not strict, since models put real line breaks in strings.
_JSON = json.JSONDecoder(
    parse_float=_parse_finite_float, parse_constant=_parse_finite_float, strict=False
)
parse_json = _JSON.decode


@lru_cache(maxsize=512)
def compile_call_pattern(marked_pattern: str, name_regex: str = NAME_PATTERN) -> re.Pattern[str]:
    """Compile a tool-call pattern such as `<function=$name>` to a regex.

    `name_regex` replaces `$name`. The regex is lenient about white space.
    """
    parts = []
    # The caller applies `MarkerCodes.mark`, so that marker tokens match their detokenized form.
    for piece in _PIECE.findall(marked_pattern.strip()):
        if piece == "$name":
            parts.append(rf"\s*(?P<name>{name_regex})")
        else:
            parts.append(r"\s*" if piece.isspace() else _PLACEHOLDERS.get(piece, re.escape(piece)))
    return re.compile(r"\s*" + "".join(parts))


class Scanner:
    """A cursor over the text of a tool call. Its methods raise ValueError at unexpected text."""

    def __init__(self, text: str, markers: MarkerCodes) -> None:
        self.text = text
        self.markers = markers
        self.position = 0
        self.is_malformed = False  # Something was read that the dialect's template never prints.

    @property
    def rest(self) -> str:
        return self.text[self.position :]

    def skip_space(self) -> None:
        self.match(_SPACE)

    def is_next(self, symbols: str | tuple[str, ...]) -> bool:
        """Skip white space, and return whether one of the symbols is next."""
        self.skip_space()
        return self.text.startswith(symbols, self.position)

    def consume(self, symbol: str) -> bool:
        """Consume the symbol if it is next, and return whether it was."""
        found = self.is_next(symbol)
        if found:
            self.position += len(symbol)
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: re.Pattern[str]) -> re.Match[str]:
        return self.match(pattern) or self.fail()

    def read_json(self) -> Any:
        self.skip_space()
        try:
            value, self.position = _JSON.raw_decode(self.text, self.position)
        except json.JSONDecodeError as cause:
            if cause.msg.startswith("Unterminated string"):
                raise UnterminatedStringError from None
            raise
        return value

    def fail(self) -> NoReturn:
        raise ValueError(f"unexpected text at character {self.position}")
