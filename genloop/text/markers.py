"""Distinguishes delimiter tokens from ordinary tokens that decode to the same characters.

A "marker" is a delimiter in a model's output, such as `<think>` or `<tool_call>`. Before the output
is parsed, each marker token is replaced by a one-character code. The result is called "marked
text".

The codes are surrogate code points. Decoded UTF-8 never holds a surrogate, so ordinary tokens
cannot forge a marker. If the tokenizer has no token for a marker, that marker is matched as plain
text.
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


def find_marker_tokens(text: str, tokenizer: Tokenizer) -> dict[int, str]:
    """Return the delimiter tokens whose strings occur in the text, as {id: string}.

    A delimiter token is a special token, or an added token that mixes letters and punctuation.
    """
    return {
        id_: spelling
        for id_, spelling in tokenizer.added_tokens.items()
        if spelling in text and (id_ in tokenizer.special_tokens or looks_like_marker(spelling))
    }


def join_syntax_strings(syntaxes: Iterable[Any]) -> str:
    """Join all the strings in some `Dialect`s (tool-call syntaxes) and `ReasoningSyntax`es.

    The result has newlines between the strings. Callers search it for delimiter tokens.
    """
    return "\n".join(_nested_strings(tuple(syntaxes)))


class MarkerCodes:
    """Maps delimiter tokens, such as `<think>`, to one-character codes and back.

    Text that holds these codes in place of the tokens is called "marked text".
    """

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
    def from_syntaxes(cls, syntaxes: Iterable[Any], tokenizer: Tokenizer) -> "MarkerCodes":
        """Assign a one-character code to each delimiter token that occurs in `syntaxes`.

        Each of `syntaxes` is a `Dialect` (a tool-call syntax) or a `ReasoningSyntax`.
        """
        spellings = find_marker_tokens(join_syntax_strings(syntaxes), tokenizer)
        return cls(spellings, tokenizer.special_tokens)

    def mark(self, text: str) -> str:
        """Replace each delimiter token's string with its one-character code."""
        return self._pattern.sub(lambda match: self._code_of[match[0]], text)

    def unmark(self, marked_text: str) -> str:
        """Replace each delimiter token's one-character code with the token's string.

        The codes are Unicode surrogates. Parsing a JSON escape can produce a surrogate that is not
        a code, and such a surrogate becomes U+FFFD.
        """
        return _SURROGATE.sub("\ufffd", marked_text.translate(self._spellings))

    def to_visible_text(self, marked_text: str) -> str:
        """Replace the one-character codes of delimiter tokens with the text that a user sees.

        A control (special) token's code is dropped. Any other code becomes the token's string.
        """
        return marked_text if marked_text.isascii() else marked_text.translate(self._visible)

    def has_marker_token(self, marked_text: str) -> bool:
        """Return whether the text holds the one-character code of any delimiter token."""
        return not self.ids.keys().isdisjoint(marked_text)

    def has_control_token(self, marked_text: str) -> bool:
        """Return whether the text holds the one-character code of a control (special) token.

        A model writes a control token only as a delimiter. By contrast, other added tokens can
        appear in prose, as when a model explains `<think>` tags.
        """
        return not self._special.isdisjoint(marked_text)


def _nested_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _nested_strings(item)
