"""Tells a marker token from ordinary tokens that decode to the same characters.

A marker is a delimiter in a model's output, such as `<think>` or `<tool_call>`. Output is parsed as
"marked text": a string in which each marker token is replaced by a code, one surrogate code point.
Decoded UTF-8 never holds a surrogate, so ordinary tokens cannot forge a marker. A marker for which
the tokenizer has no token stays as it is, and is matched as text.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from genloop.text.tokenizer import Tokenizer

SURROGATES = "\ud800-\udfff"  # For a character class in a regular expression.

_FIRST_CODE = 0xDB80  # High surrogates of private-use characters, which JSON escapes seldom name.
_SURROGATE = re.compile(f"[{SURROGATES}]")


def looks_like_marker(spelling: str) -> bool:
    """Return whether an added token mixes letters and punctuation, as delimiters do.

    Other added tokens are plain words, runs of spaces or runs of punctuation.
    """
    has_letter = any(character.isalpha() for character in spelling)
    return has_letter and re.search(r"[^\w\s▁]", spelling) is not None


def tokens_in(text: str, tokenizer: Tokenizer) -> dict[int, str]:
    """Return the control tokens and delimiter-like added tokens whose strings are in the text."""
    return {
        id_: spelling
        for id_, spelling in tokenizer.added.items()
        if spelling in text and (id_ in tokenizer.special or looks_like_marker(spelling))
    }


def strings_of(rows: Iterable[Any]) -> str:
    """Return every string in the given `Dialect` and `Reasoning` objects, one on each line.

    The result is searched for the delimiter tokens that those output formats use.
    """
    return "\n".join(_strings(tuple(rows)))


class Markers:
    """Converts between plain text and marked text, where each delimiter token is one character."""

    def __init__(self, spellings: Mapping[int, str], special_ids: Iterable[int] = ()) -> None:
        self.codes = {id_: chr(_FIRST_CODE + rank) for rank, id_ in enumerate(spellings)}
        self.ids = {code: id_ for id_, code in self.codes.items()}
        self._code_of = {spellings[id_]: code for id_, code in self.codes.items()}
        self._special = {self.codes[id_] for id_ in special_ids if id_ in self.codes}
        self._spellings = {ord(code): spellings[id_] for id_, code in self.codes.items()}
        self._visible = self._spellings | {ord(code): "" for code in self._special}
        longest_first = sorted(self._code_of, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @classmethod
    def of(cls, rows: Iterable[Any], tokenizer: Tokenizer) -> "Markers":
        """Build Markers for the delimiter tokens that the given `Dialect`s and `Reasoning`s use."""
        return cls(tokens_in(strings_of(rows), tokenizer), tokenizer.special)

    def mark(self, text: str) -> str:
        """Replace each delimiter token's string with its one-character code."""
        return self._pattern.sub(lambda match: self._code_of[match[0]], text)

    def spell(self, marked: str) -> str:
        """Replace each delimiter token's one-character code with the token's string.

        Any other surrogate, which only a JSON escape can produce, becomes U+FFFD.
        """
        return _SURROGATE.sub("\ufffd", marked.translate(self._spellings))

    def visible(self, marked: str) -> str:
        """Return the text to show a user: control tokens are dropped, other tokens spelt out."""
        return marked if marked.isascii() else marked.translate(self._visible)

    def has_token(self, marked: str) -> bool:
        """Return whether the text holds the code of any delimiter token."""
        return not self.ids.keys().isdisjoint(marked)

    def has_control_token(self, marked: str) -> bool:
        """Return whether the text holds the code of a control (special) token.

        A model writes a control token only as a delimiter. It may write other added tokens as
        prose, as when it explains `<think>` tags.
        """
        return not self._special.isdisjoint(marked)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
