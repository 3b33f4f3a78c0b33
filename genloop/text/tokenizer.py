"""Wraps versions 0.2x and 1.x of the tokenizers library, and gives each token's exact bytes."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers

from genloop_models.errors import ArgumentError, ModelError, warn
from genloop_models.files import read_text

TOKENIZER_FILE = "tokenizer.json"

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # Of an added token.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell the unprintable bytes with the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """A model's tokenizer, loaded from tokenizer.json.

    `added_tokens` and its subset `special_tokens` (the control tokens) map ids to strings.
    """

    def __init__(self, folder: Path, vocab_size: int, added_tokens_decoder: object = None) -> None:
        """Load tokenizer.json from `folder`.

        `added_tokens_decoder` comes from tokenizer_config.json. Any of its tokens that
        tokenizer.json lacks are added.
        """
        self._path, self.vocab_size = folder / TOKENIZER_FILE, vocab_size
        source = read_text(folder, TOKENIZER_FILE)
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(source)
            self._is_compiled = hasattr(loaded, "compile")
            backend = self._prepare_backend(loaded)
            known = {token.content for token in self._read_added_tokens(backend).values()}
            listed = _parse_added_tokens(added_tokens_decoder)
            if more := {id_: t for id_, t in listed.items() if t.content not in known}:
                loaded.add_tokens(list(more.values()))
                backend = self._prepare_backend(loaded)
        except Exception as cause:
            raise ModelError(
                f"{self._path} is not a tokenizer that can be read: {cause}. Download it again."
            ) from None
        self._backend, self._lock = backend, threading.Lock()
        added = self._read_added_tokens(backend)
        self.added_tokens = {id_: str(token.content) for id_, token in added.items()}
        self.special_tokens = {id_: self.added_tokens[id_] for id_, t in added.items() if t.special}
        self._bytes: dict[int, bytes] = {}
        self._base_vocab_size = backend.get_vocab_size(with_added_tokens=False)
        self._check_vocab_size()
        for id_, token in more.items():
            if (given := backend.token_to_id(token.content)) != id_:
                warn(
                    f"{folder / 'tokenizer_config.json'} lists {token.content!r:.60} as token "
                    f"{id_}, but beside {TOKENIZER_FILE} it is token {given}. "
                    "One of the files is wrong."
                )
                break

    def encode(self, text: str) -> list[int]:
        """Encode text without adding a BOS token.

        An added token's string in the text, such as `<think>`, is encoded as that token.
        """
        return self._encode(text, False)

    def encode_plain(
        self, text: str, banned_tokens: Mapping[int, str], is_start: bool = True
    ) -> list[int]:
        """Encode text without producing any special token, or any token in `banned_tokens`.

        Pass `is_start=False` for text that continues other text. That suppresses the leading space
        which some tokenizers add.
        """
        ids = self._encode(text, True) if is_start else self._encode_continuation(text)
        if banned_tokens.keys().isdisjoint(ids):
            return ids
        # No token can span a cut, so one is made after the first character of each spelling.
        spelt = "|".join(re.escape(s) for s in banned_tokens.values() if s in text)
        cuts = [match.start() + 1 for match in re.finditer(f"(?={spelt or '(?!)'})", text)]
        first, *rest = (text[a:b] for a, b in pairwise([0, *cuts, len(text)]))
        ids = self._encode(first, True) if is_start else self._encode_continuation(first)
        return ids + [id_ for piece in rest for id_ in self._encode_continuation(piece)]

    def token_to_id(self, token: str | None) -> int | None:
        found: int | None = self._backend.token_to_id(token) if token else None
        return found if found is not None and found < self.vocab_size else None

    def id_to_token(self, token_id: int) -> str:
        return self._backend.id_to_token(token_id) or ""

    def leading_ids(self) -> list[int]:
        """Return the ids of the tokens that the tokenizer is configured to prepend, such as BOS."""
        bare, framed = self._encode("a", False), self._backend.encode("a").ids
        return list(framed[: framed.index(bare[0])]) if bare and bare[0] in framed else []

    def token_bytes(self, token_id: int) -> bytes:
        """Return the UTF-8 bytes that a token decodes to. The bytes may be a partial character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self.compute_token_bytes(token_id)
        return self._bytes[token_id]

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        kept = (id_ for id_ in ids if not (skip_special and id_ in self.special_tokens))
        text = b"".join(map(self.token_bytes, kept)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text

    def decode_quickly(self, ids: Sequence[int]) -> str:
        """Decode tokens with one fast call to the tokenizers library.

        The result is good enough to search, but less exact than that of `decode`: invalid UTF-8 may
        garble nearby characters.
        """
        return self._decode([id_ for id_ in ids if id_ < self._base_vocab_size])

    @cached_property
    def strips_first_space(self) -> bool:
        word = self.token_to_id("▁a")
        return word is not None and self._decode([word]) == "a"

    def compute_token_bytes(self, token_id: int) -> bytes:
        """Return the UTF-8 bytes that a token decodes to. `token_bytes` is the memoized version."""
        spelling = self.added_tokens.get(token_id) or self.id_to_token(token_id)
        if self._is_byte_level and all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        if (byte := _BYTE_TOKEN.fullmatch(spelling)) and self._decode([token_id]) != spelling:
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token differently, so this one comes second.
        anchor, text = self._anchor
        return self._decode([*anchor, token_id]).removeprefix(text).encode() if spelling else b""

    @cached_property
    def _is_byte_level(self) -> bool:
        space = self.token_to_id("Ġ")
        return space is not None and self._decode([space]) == " "

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self._encode("a", False)
        return ids, self._decode(ids)

    @cached_property
    def _adds_first_space(self) -> bool:
        return b"".join(map(self.token_bytes, self._anchor[0])).startswith(b" ")

    def _prepare_backend(self, loaded: Any) -> Any:
        """Turn off a `tokenizers.Tokenizer`'s padding and truncation, and return it for use."""
        if self._is_compiled:  # Version 1.x encodes with the object that `compile` returns.
            loaded.padding = loaded.truncation = None
            return loaded.compile()
        loaded.no_padding()
        loaded.no_truncation()
        return loaded

    def _read_added_tokens(self, backend: Any) -> dict[int, Any]:
        return dict(
            backend.added_tokens if self._is_compiled else backend.get_added_tokens_decoder()
        )

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _encode_continuation(self, text: str) -> list[int]:
        """Encode plain text that continues other text, and so must get no leading space."""
        if not self._adds_first_space:
            return self._encode(text, True)
        return self._encode("\n" + text, True)[len(self._encode("\n", True)) :]

    def _encode(self, text: str, split_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as cause:
            raise ArgumentError(
                f"The text has half of a character (a lone surrogate), in "
                f"{text[max(cause.start - 10, 0) : cause.end + 10]!a}."
            ) from None
        if self._is_compiled:
            encoding = self._backend.encode(
                text, add_special_tokens=False, encode_special_tokens=split_special_tokens
            )
            return list(encoding.ids)
        with self._lock:
            self._backend.encode_special_tokens = split_special_tokens
            return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _check_vocab_size(self) -> None:
        # Added tokens may lie beyond a text-only model, and models pad their vocabularies.
        size = self._base_vocab_size
        fact = f"{self._path} has {size:,} tokens and the model {self.vocab_size:,}"
        if size > self.vocab_size:
            raise ModelError(
                f"{fact}: it belongs to another model. Use this model's tokenizer, or remove the "
                "file and work with token ids."
            )
        if size + len(self.added_tokens) < self.vocab_size * 0.9:
            warn(f"{fact}: it may belong to another model. The other ids will give no text.")


def _parse_added_tokens(entries: object) -> dict[int, Any]:
    """Parse `added_tokens_decoder` into {id: AddedToken}, sorted by id. Skip malformed entries."""
    tokens = {}
    for key, entry in entries.items() if isinstance(entries, dict) else ():
        match entry:
            case {"content": str(content)} if content and key.isdecimal():
                flags = {name: entry[name] for name in _FLAGS if isinstance(entry.get(name), bool)}
                tokens[int(key)] = tokenizers.AddedToken(content, **flags)
    return dict(sorted(tokens.items()))
