"""Distinguishes marker tokens, such as `<think>`, from ordinary tokens that spell the same text.

A "marker" is a delimiter in a model's output, such as `<think>` or `<tool_call>`. Before the output
is parsed, each marker token is replaced by a stand-in character, its "code". The result is called
"marked text".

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
    """Return whether a token's string looks like a tag, such as `<think>` or `[TOOL_CALLS]`."""
    # A tag mixes letters and punctuation. A tokenizer's other added tokens are plain words, runs of
    # spaces or runs of punctuation.
    has_letter = any(character.isalpha() for character in spelling)
    return has_letter and re.search(r"[^\w\s▁]", spelling) is not None


def find_marker_tokens(text: str, tokenizer: Tokenizer) -> dict[int, str]:
    """Return {id: string} for each marker token whose string occurs in `text`.

    A marker token is any special token, or an added token that looks like a tag, such as `<think>`.
    """
    return {
        id_: spelling
        for id_, spelling in tokenizer.added_tokens.items()
        if spelling in text and (id_ in tokenizer.special_tokens or looks_like_marker(spelling))
    }


def join_syntax_strings(syntaxes: Iterable[Any]) -> str:
    """Flatten nested tuples of delimiters into one string, with a newline between delimiters.

    For example, `[("<think>", "</think>")]` gives a text of two lines. Searching that text shows
    whether any syntax uses a given token.
    """
    return "\n".join(_nested_strings(tuple(syntaxes)))


class MarkerCodes:
    """Maps marker tokens, such as `<think>`, to stand-in characters ("codes") and back.

    Output is decoded with these characters in place of the tokens, which gives "marked text". A
    parser can then tell the token `<think>` from ordinary tokens that spell the same text.
    """

    def __init__(self, spellings: Mapping[int, str], special_ids: Iterable[int] = ()) -> None:
        self.codes = {id_: chr(_FIRST_CODE + rank) for rank, id_ in enumerate(spellings)}
        self.ids = {code: id_ for id_, code in self.codes.items()}
        self._code_of = {spellings[id_]: code for id_, code in self.codes.items()}
        # A special token is always meant as a delimiter. Any other marker may be prose, as when a
        # model explains `<think>` tags.
        self._special = {self.codes[id_] for id_ in special_ids if id_ in self.codes}
        self._spellings = {ord(code): spellings[id_] for id_, code in self.codes.items()}
        self._visible = self._spellings | {ord(code): "" for code in self._special}
        longest_first = sorted(self._code_of, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @classmethod
    def from_syntaxes(cls, syntaxes: Iterable[Any], tokenizer: Tokenizer) -> "MarkerCodes":
        """Assign a stand-in character to each marker token that appears in `syntaxes`.

        `syntaxes` hold a model's tool-call and reasoning tags, such as `<think>`. The detokenizer
        writes the stand-in instead of the token, so ordinary text cannot imitate the token.
        """
        spellings = find_marker_tokens(join_syntax_strings(syntaxes), tokenizer)
        return cls(spellings, tokenizer.special_tokens)

    def mark(self, text: str) -> str:
        """Convert a string to the form that it would have in the detokenizer's output.

        The detokenizer writes a token such as `<think>` as one reserved character, so this method
        replaces the substring `<think>` with that character.
        """
        return self._pattern.sub(lambda match: self._code_of[match[0]], text)

    def unmark(self, marked_text: str) -> str:
        """Convert the detokenizer's output to plain text, with all of its tags spelled out.

        The detokenizer writes a token such as `<think>` as one reserved character. This method
        turns that character back into the string `<think>`.
        """
        # A `\u` escape in a tool call's arguments can leave a surrogate that is not a code.
        return _SURROGATE.sub("\ufffd", marked_text.translate(self._spellings))

    def to_visible_text(self, marked_text: str) -> str:
        """Convert the detokenizer's output to the text that a user sees.

        In `marked_text`, each marker token, such as `<think>`, is one stand-in character. The
        stand-ins of special tokens are removed. The other stand-ins are spelled out again.
        """
        return marked_text if marked_text.isascii() else marked_text.translate(self._visible)

    def has_marker_token(self, marked_text: str) -> bool:
        """Return whether text contains the stand-in character for a marker token.

        genloop's detokenizer writes each marker token, such as `<think>`, as a reserved character.
        """
        return not self.ids.keys().isdisjoint(marked_text)

    def has_control_token(self, marked_text: str) -> bool:
        """Return whether text contains the stand-in character for a special token.

        The detokenizer writes each delimiter token, such as `<think>`, as one stand-in character.
        Only some of those tokens are flagged as special by the tokenizer, and the rest do not
        count.
        """
        return not self._special.isdisjoint(marked_text)


def _nested_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _nested_strings(item)
