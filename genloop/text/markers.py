"""Telling a marker token from the same characters in ordinary tokens.

Output is parsed as text in which each marker token is one surrogate code point. Decoded UTF-8 never
holds a surrogate, so no ordinary tokens can make one. A marker for which the tokenizer has no token
keeps its spelling, and is found as text.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from genloop.text.tokenizer import Tokenizer

SURROGATES = "\ud800-\udfff"  # For a character class in a regular expression.

_FIRST_CODE = 0xDB80  # These begin private-use characters, so JSON escapes seldom name them.
_SURROGATE = re.compile(f"[{SURROGATES}]")


def looks_like_marker(spelling: str) -> bool:
    """Added tokens also include plain words, runs of spaces and runs of punctuation."""
    has_letter = any(character.isalpha() for character in spelling)
    return has_letter and re.search(r"[^\w\s▁]", spelling) is not None


def tokens_in(text: str, tokenizer: Tokenizer) -> dict[int, str]:
    """The control tokens, and the added tokens that may be markers, which a text spells."""
    return {
        id_: spelling
        for id_, spelling in tokenizer.added.items()
        if spelling in text and (id_ in tokenizer.special or looks_like_marker(spelling))
    }


def strings_of(rows: Iterable[Any]) -> str:
    """All of the text in rows of the tables in dialects.py."""
    return "\n".join(_strings(tuple(rows)))


class Markers:
    """A code for each of some tokens. Text with codes in place of spellings is "marked"."""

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
        """For the tokens that some dialects and ways of reasoning use."""
        return cls(tokens_in(strings_of(rows), tokenizer), tokenizer.special)

    def mark(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._code_of[match[0]], text)

    def spell(self, marked: str) -> str:
        """Any other surrogate, which only an escape in JSON can make, becomes U+FFFD."""
        return _SURROGATE.sub("\ufffd", marked.translate(self._spellings))

    def visible(self, marked: str) -> str:
        """As `spell`, but without control tokens."""
        return marked if marked.isascii() else marked.translate(self._visible)

    def has_token(self, marked: str) -> bool:
        return not self.ids.keys().isdisjoint(marked)

    def has_control_token(self, marked: str) -> bool:
        """A model writes a control token only as a marker. Other added tokens are also its way to
        write their spelling, as when it explains `<think>` tags.
        """
        return not self._special.isdisjoint(marked)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
