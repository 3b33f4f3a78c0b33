"""Formats log-probabilities for each protocol, and limits their number per request."""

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

TopLogprobsCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

_MIN_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI uses this.


def check_prompt_logprobs_limit(num_tokens: int, num_top: int) -> None:
    """Refuse a request for more prompt log-probabilities than one reply may hold.

    The reply would list the `num_top` likeliest tokens at each of `num_tokens` prompt positions.
    """
    if (count := num_tokens * max(num_top, 1)) > MAX_PROMPT_LOGPROBS:
        raise ArgumentError(
            f"The prompts' {num_tokens:,} tokens would have {count:,} log-probabilities, and "
            f"the limit is {MAX_PROMPT_LOGPROBS:,}. Ask for fewer alternatives, prompts or choices."
        )


def chat_logprobs(entries: Iterable[TokenLogprob], tokenizer: Tokenizer) -> list[Body]:
    """Format log-probabilities for OpenAI's chat completions and its Responses API."""

    def token(token_id: int, logprob: float) -> Body:
        data = tokenizer.token_bytes(token_id)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

    return [
        token(entry.token_id, entry.logprob) | {"top_logprobs": [token(*top) for top in entry.top]}
        for entry in entries
    ]


def vllm_logprobs(
    entries: Sequence[TokenLogprob], num_top: int, tokenizer: Tokenizer
) -> list[Body | None]:
    """Format a prompt's log-probabilities as vLLM's `prompt_logprobs`.

    The result has one item per prompt token, and the first item is None. Each later item holds the
    prompt's own token, followed by the `num_top` likeliest tokens at that position.
    """

    def row(entry: TokenLogprob) -> Body:
        ranked = {entry.token_id: (entry.logprob, entry.rank)}
        for rank, (token_id, logprob) in enumerate(entry.top[:num_top], 1):
            ranked[token_id] = logprob, rank
        return {
            str(token_id): {
                "logprob": max(logprob, _MIN_LOGPROB),
                "rank": rank,
                "decoded_token": _token_text(token_id, tokenizer),
            }
            for token_id, (logprob, rank) in ranked.items()
        }

    return [None, *map(row, entries)]


class CompletionLogprobs:
    """Builds the `logprobs` object for one choice in OpenAI's text completions API.

    The object has parallel lists of tokens, log-probabilities, alternatives and text offsets.
    """

    def __init__(self, num_top: int, tokenizer: Tokenizer) -> None:
        self._num_top, self._tokenizer = num_top, tokenizer
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def format_prompt(
        self, first_id: int, entries: Sequence[TokenLogprob], prompt_text: str
    ) -> Body:
        """Return OpenAI's `logprobs` object for a prompt that the reply echoes.

        `first_id` is the prompt's first token, which has no log-probability, and `entries` covers
        the other tokens. A token that does not appear in `prompt_text`, such as BOS, does not
        advance the text offset.
        """
        offsets, offset = [], 0
        for token_id in (first_id, *(entry.token_id for entry in entries)):
            offsets.append(offset)
            text = self._utf8_decoder.decode(self._tokenizer.token_bytes(token_id))
            # A tokenizer may put a space before a text.
            shown = (t for t in (text, text.removeprefix(" ")) if prompt_text.startswith(t, offset))
            offset += len(next(shown, ""))
        self._utf8_decoder.reset()
        self._offset = len(prompt_text)
        columns = self._columns(entries, offsets)
        columns["tokens"].insert(0, _token_text(first_id, self._tokenizer))
        columns["token_logprobs"].insert(0, None)
        columns["top_logprobs"].insert(0, None)
        return columns

    def format_generated(self, entries: Sequence[TokenLogprob]) -> Body:
        """Return OpenAI's `logprobs` object for the next generated tokens.

        The text offsets continue from the previous call.
        """
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            if entry.token_id not in self._tokenizer.special_tokens:
                data = self._tokenizer.token_bytes(entry.token_id)
                self._offset += len(self._utf8_decoder.decode(data))
        return self._columns(entries, offsets)

    def _columns(self, entries: Sequence[TokenLogprob], offsets: list[int]) -> Body:
        return {
            "tokens": [_token_text(entry.token_id, self._tokenizer) for entry in entries],
            "token_logprobs": [max(entry.logprob, _MIN_LOGPROB) for entry in entries],
            "top_logprobs": [self._top_logprobs(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top_logprobs(self, entry: TokenLogprob) -> dict[str, float]:
        """Return a map from token text to log-probability, for one position.

        The map has the likeliest tokens and the token that actually occurred. If several tokens
        have the same text, the highest log-probability is kept.
        """
        top: dict[str, float] = {}
        for token_id, logprob in (*entry.top[: self._num_top], (entry.token_id, entry.logprob)):
            top.setdefault(_token_text(token_id, self._tokenizer), max(logprob, _MIN_LOGPROB))
        return top


def _token_text(token_id: int, tokenizer: Tokenizer) -> str:
    return tokenizer.token_bytes(token_id).decode(errors="replace")
