"""Formats log-probabilities for each protocol, and limits how many a prompt may ask for."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import Field

from genloop.results import TokenLogprob
from genloop.server.interface import Body
from genloop.text.tokenizer import Tokenizer
from genloop_models.errors import ArgumentError

MAX_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 1 << 18  # The most in one reply, which stays in memory until it is sent.

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

_FLOOR = -9999.0  # JSON has no infinity, and OpenAI uses this.


def require_scorable(tokens: int, alternatives: int) -> None:
    """Refuse a request for more prompt log-probabilities than one reply may hold.

    `tokens` is the total number of prompt tokens. `alternatives` is the number of likeliest tokens
    to report at each position.
    """
    if (count := tokens * max(alternatives, 1)) > MAX_PROMPT_LOGPROBS:
        raise ArgumentError(
            f"The prompts' {tokens:,} tokens would have {count:,} log-probabilities, and the limit "
            f"is {MAX_PROMPT_LOGPROBS:,}. Ask for fewer alternatives, prompts or choices."
        )


def chat_logprobs(entries: Iterable[TokenLogprob], tokenizer: Tokenizer) -> list[Body]:
    """Format log-probabilities for OpenAI's chat completions and its Responses API."""

    def token(token_id: int, logprob: float) -> Body:
        data = tokenizer.token_bytes(token_id)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, _FLOOR), "bytes": list(data)}

    return [
        token(entry.token_id, entry.logprob) | {"top_logprobs": [token(*top) for top in entry.top]}
        for entry in entries
    ]


def vllm_logprobs(
    entries: Sequence[TokenLogprob], alternatives: int, tokenizer: Tokenizer
) -> list[Body | None]:
    """Format a prompt's log-probabilities as vLLM's `prompt_logprobs`.

    The first token's entry is null. Every other entry has the prompt's token at that position,
    followed by the `alternatives` most likely tokens.
    """

    def row(entry: TokenLogprob) -> Body:
        ranked = {entry.token_id: (entry.logprob, entry.rank)}
        for rank, (token_id, logprob) in enumerate(entry.top[:alternatives], 1):
            ranked[token_id] = logprob, rank
        return {
            str(token_id): {
                "logprob": max(logprob, _FLOOR),
                "rank": rank,
                "decoded_token": _text(token_id, tokenizer),
            }
            for token_id, (logprob, rank) in ranked.items()
        }

    return [None, *map(row, entries)]


class CompletionLogprobs:
    """Builds the `logprobs` object for one choice in OpenAI's text completions API.

    The object has parallel lists of tokens, log-probabilities, alternatives and text offsets.
    """

    def __init__(self, alternatives: int, tokenizer: Tokenizer) -> None:
        self._alternatives, self._tokenizer = alternatives, tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of_prompt(self, first_id: int, entries: Sequence[TokenLogprob], echoed: str) -> Body:
        """Return OpenAI's `logprobs` object for a prompt that the reply echoes.

        `first_id` is the prompt's first token, which has no log-probability, and `entries` covers
        the other tokens. `echoed` is the prompt's text. A token that does not appear in that text,
        such as BOS, does not advance the text offset.
        """
        offsets, offset = [], 0
        for token_id in (first_id, *(entry.token_id for entry in entries)):
            offsets.append(offset)
            text = self._characters.decode(self._tokenizer.token_bytes(token_id))
            # A tokenizer may put a space before a text.
            shown = (t for t in (text, text.removeprefix(" ")) if echoed.startswith(t, offset))
            offset += len(next(shown, ""))
        self._characters.reset()
        self._offset = len(echoed)
        columns = self._columns(entries, offsets)
        columns["tokens"].insert(0, _text(first_id, self._tokenizer))
        columns["token_logprobs"].insert(0, None)
        columns["top_logprobs"].insert(0, None)
        return columns

    def of_answer(self, entries: Sequence[TokenLogprob]) -> Body:
        """Return OpenAI's `logprobs` object for the next generated tokens.

        The text offsets continue from the previous call.
        """
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            if entry.token_id not in self._tokenizer.special:
                data = self._tokenizer.token_bytes(entry.token_id)
                self._offset += len(self._characters.decode(data))
        return self._columns(entries, offsets)

    def _columns(self, entries: Sequence[TokenLogprob], offsets: list[int]) -> Body:
        return {
            "tokens": [_text(entry.token_id, self._tokenizer) for entry in entries],
            "token_logprobs": [max(entry.logprob, _FLOOR) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """Return a map from token text to log-probability, for one position.

        The map has the likeliest tokens and the token that actually occurred. If several tokens
        have the same text, the highest log-probability is kept.
        """
        top: dict[str, float] = {}
        for token_id, logprob in (
            *entry.top[: self._alternatives],
            (entry.token_id, entry.logprob),
        ):
            top.setdefault(_text(token_id, self._tokenizer), max(logprob, _FLOOR))
        return top


def _text(token_id: int, tokenizer: Tokenizer) -> str:
    return tokenizer.token_bytes(token_id).decode(errors="replace")
