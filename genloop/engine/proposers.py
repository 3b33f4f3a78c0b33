"""Proposing the next few tokens (a draft), which the model then verifies in one step.

A draft only saves steps. Every token is still drawn from the model's own logits, so the output is
the same with and without it.
"""

from typing import Protocol

import numpy as np

from genloop.engine.direct import next_logits
from genloop.engine.engine import Engine
from genloop.engine.limits import LONGEST_DRAFT
from genloop.engine.sequence import Sequence, common_length

_NGRAM = 3
_SHORTEST_DRAFT = 3
_LONGEST_PAUSE = 64


class Proposer(Protocol):
    def propose(self, sequence: Sequence, count: int) -> list[int]:
        """Up to `count` tokens that are likely to follow the sequence."""


class NgramProposer:
    """Proposes what followed the last time that the text ended as it does now."""

    def __init__(self) -> None:
        # For each n-gram so far, the position after its latest occurrence.
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        tokens = sequence.tokens
        for end in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(len(tokens), _NGRAM)
        at = self._followers.get(tuple(tokens[-_NGRAM:]), 0)
        matched = 0
        while matched < min(at, LONGEST_DRAFT) and tokens[at - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        # A longer match earns a longer draft. A draft that reaches the text's end starts over.
        count = min(count, max(matched - 1, 0))
        return [tokens[at + offset % (len(tokens) - at)] for offset in range(count)]


class ModelProposer:
    """Proposes a smaller model's greedy continuation. That model keeps a cache of its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context_length = engine.limits.context_length
        self._own = engine.new_sequence()

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        tokens, own = sequence.tokens, self._own
        count = min(count, self._context_length - len(tokens))
        if count <= 0:
            return []
        own.truncate(common_length(own.keys(), np.array(tokens)))
        if not own.tokens:
            own.extend(tokens)
        for token in tokens[len(own.tokens) :]:
            own.append(token)
        for _ in range(count):
            own.append(int(next_logits(self._engine, own).argmax()))
        return own.tokens[len(tokens) :]


class AdaptiveProposer:
    """Lengthens another proposer's drafts while they are accepted, and pauses when they are not."""

    def __init__(self, proposer: Proposer) -> None:
        self._proposer = proposer
        self._length = _SHORTEST_DRAFT
        self._pause = 0  # In tokens. It doubles with each draft that fails.
        self._resume_at = 0
        self._last_start = 0
        self._last_draft: list[int] = []

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        tokens = sequence.tokens
        if self._last_draft:
            self._judge_last_draft(tokens)
        count = min(self._length, count) if len(tokens) >= self._resume_at else 0
        self._last_start = len(tokens)
        self._last_draft = self._proposer.propose(sequence, count) if count > 0 else []
        return self._last_draft

    def _judge_last_draft(self, tokens: list[int]) -> None:
        draft = self._last_draft
        accepted = common_length(np.array(draft), np.array(tokens[self._last_start :]))
        # The lengths are 3, 7 and 15, which make steps of 4, 8 and 16 tokens.
        if accepted == len(draft):
            self._length = min(2 * self._length + 1, LONGEST_DRAFT)
        else:
            self._length = max(self._length // 2, _SHORTEST_DRAFT)
        if accepted >= min(len(draft), 2):
            self._pause = 0
        else:
            self._pause = min(2 * self._pause + 2, _LONGEST_PAUSE)
        self._resume_at = len(tokens) + self._pause
