"""Keeps text in messages from being encoded as control tokens.

The control tokens that the chat template itself prints are still encoded as tokens.
"""

import re
from collections.abc import Mapping
from typing import Any

from genloop.text.tokenizer import Tokenizer
from genloop_models.errors import ArgumentError

# Unicode's noncharacters, which are set aside for internal use.
_SENTINELS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class MarkerEscaper:
    """Keeps a string such as `<|im_end|>` in a message from being encoded as that token.

    `escape` inserts a sentinel character into each such string before rendering. `encode` then
    removes the sentinels, and encodes those strings as plain text.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[int, str]) -> None:
        self._tokenizer = tokenizer
        self._markers = {id_: spelling for id_, spelling in markers.items() if len(spelling) > 1}
        self._ids = {spelling: id_ for id_, spelling in self._markers.items()}
        spellings = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._marker_pattern = re.compile(f"({spellings})")
        self._marker_start_pattern = re.compile(f"(?={spellings})")
        self._marker_prefixes = {s[:end] for s in self._ids for end in range(1, len(s))}
        self._max_marker_length = max(map(len, self._ids), default=0)

    @staticmethod
    def choose_sentinel(values: object) -> str:
        """Return a Unicode noncharacter that occurs nowhere in `values`, at any depth."""
        text = ascii(values)
        for sentinel in _SENTINELS:
            if ascii(sentinel)[1:-1] not in text:
                return sentinel
        raise ArgumentError(
            "The messages use every noncharacter from U+FDD0 to U+FDEF. Remove one."
        )

    def escape(self, value: Any, sentinel: str) -> Any:
        """Copy the JSON `value`, inserting `sentinel` into token strings such as `<|im_end|>`.

        `encode` later removes each sentinel, and tokenizes the affected string as plain text rather
        than as a special token.
        """
        if isinstance(value, dict):
            return {self.escape(k, sentinel): self.escape(v, sentinel) for k, v in value.items()}
        if isinstance(value, list):
            return [self.escape(item, sentinel) for item in value]
        if not isinstance(value, str):
            return value
        # An unfinished spelling could be completed by the text that the template puts next.
        end = len(value.rstrip())
        near_end = range(max(end - self._max_marker_length, 0), end)
        tails = (at for at in near_end if value[at:end] in self._marker_prefixes)
        starts = (match.start() for match in self._marker_start_pattern.finditer(value))
        cuts = sorted({at + 1 for at in (*starts, *tails)})
        return sentinel.join(
            value[a:b] for a, b in zip([0, *cuts], [*cuts, len(value)], strict=True)
        )

    def encode(self, text: str, sentinel: str) -> list[int]:
        """Encode a rendered prompt, removing the sentinel characters that `escape` inserted.

        A delimiter such as `<|im_end|>` is encoded as plain text if a sentinel was inside it. Every
        other delimiter is encoded as a token.
        """
        ids, pending = [], ""
        for index, piece in enumerate(self._marker_pattern.split(text)):
            bare = piece.replace(sentinel, "")
            if index % 2 == 0 and self._marker_pattern.search(bare):
                ids += self._tokenizer.encode(pending)
                ids += self._tokenizer.encode_plain(bare, self._markers)
                pending = ""
            else:
                pending += bare
        return ids + self._tokenizer.encode(pending)
