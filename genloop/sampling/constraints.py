"""JSON schemas, regular expressions and Lark grammars, through llguidance."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np

from genloop.decoder.prediction import Logits
from genloop.sampling.options import Options
from genloop.text.codec import Codec
from genloop.text.tokenizer import Tokenizer
from genloop_models.errors import ArgumentError, GenloopError

MAX_GRAMMAR_CHARACTERS = 1 << 20

# Free whitespace lets a small model write it for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, codec: Codec, stop_ids: Collection[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise GenloopError(
                "json_schema, regex and grammar need llguidance. Install genloop's `structured` "
                "extra, or run `pip install llguidance`."
            ) from None
        if not stop_ids:
            raise ArgumentError(
                "Structured output needs a stop token, and this model declares none."
            )
        self._library, self.codec, self.stop_ids = llguidance, codec, sorted(stop_ids)
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(codec.tokenizer, self.stop_ids[0]))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=self.stop_ids)

    def matcher(self, options: Options) -> Any:
        name = next(
            n for n in ("json_schema", "regex", "grammar") if getattr(options, n) is not None
        )
        source = (
            json.dumps(options.json_schema) if name == "json_schema" else getattr(options, name)
        )
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise ArgumentError(
                f"{name} has {len(source):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}."
            )
        kind = self._library.LLMatcher
        try:
            if name == "json_schema":
                grammar = kind.grammar_from_json_schema(source, defaults=_JSON_LAYOUT)  # type: ignore[arg-type]
            else:
                grammar = (kind.grammar_from_regex if name == "regex" else kind.grammar_from_lark)(
                    source
                )
            matcher = kind(self._tokenizer, grammar, log_level=0)
        except ValueError as cause:
            raise ArgumentError(f"{name} cannot be used: {cause!s:.500}") from None
        if matcher.is_error():
            raise ArgumentError(f"{name} cannot be used: {matcher.get_error():.500}")
        return matcher


class Constraint:
    """Applies to the answer. With thinking on, the model may first reason freely."""

    def __init__(
        self, grammars: Grammars, matcher: Any, may_reason: bool, in_reasoning: bool
    ) -> None:
        tokenizer, dialect = grammars.codec.tokenizer, grammars.codec.dialect
        self._matcher, self._stop_ids, self._tokenizer = (
            matcher.deep_copy(),
            grammars.stop_ids,
            tokenizer,
        )
        self._close, self._tail = dialect.reasoning_close.encode(), b""
        self._opener = tokenizer.id_of(dialect.reasoning_open[0]) if may_reason else None
        self._in_reasoning = in_reasoning

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped() and not self._matcher.is_error())

    def apply(self, logits: Logits) -> None:
        if self._in_reasoning:
            logits[self._stop_ids] = -np.inf
            return
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] != 0
        if self._matcher.is_error():
            raise ArgumentError(f"The grammar cannot go on: {self._matcher.get_error():.300}")
        if self._opener is not None:
            allowed[self._opener] = True
        np.copyto(logits, -np.inf, where=~allowed)

    def record(self, token: int) -> None:
        if self._in_reasoning:
            self._tail = self._tail[-len(self._close) :] + self._tokenizer.token_bytes(token)
            self._in_reasoning = self._close not in self._tail
        elif token == self._opener:
            self._in_reasoning = True
        elif token not in self._stop_ids:
            self._matcher.consume_token(token)
        self._opener = None


class _Vocabulary:
    """A tokenizer as llguidance takes it: every token's bytes, and a way to encode."""

    def __init__(self, tokenizer: Tokenizer, stop_id: int) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, stop_id, None
        self.tokens = [tokenizer.find_bytes(id_) for id_ in range(tokenizer.vocab_size)]
        unused = [id_ for id_, data in enumerate(self.tokens) if not data]
        for id_ in unused:
            self.tokens[id_] = b"<unused %d>" % id_
        self.special_token_ids = [
            *unused,
            *(i for i in tokenizer.special if i < tokenizer.vocab_size),
        ]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance asks whether bytes are taken")
        ids = self._tokenizer.encode(text, plain=True)
        if b"".join(self.tokens[id_] for id_ in ids) == text.encode():
            return ids
        # The tokenizer puts a space before a text's start, which this is not.
        line = len(self._tokenizer.encode("\n", plain=True))
        return self._tokenizer.encode("\n" + text, plain=True)[line:]
