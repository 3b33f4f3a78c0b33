"""Guessing the next few tokens, for the engine to verify in one step.

A draft only saves steps. Every token is still drawn from the model's own logits, so output is the
same with and without it.
"""

from typing import Protocol

import numpy as np

from genloop.engine.engine import Engine
from genloop.engine.layout import LONGEST_DRAFT
from genloop.engine.sequence import Sequence, common_length

_NGRAM = 3
_LONGEST_PAUSE = 64


class Guesser(Protocol):
    def guess(self, tokens: list[int], count: int) -> list[int]: ...


class NgramGuesser:
    """What followed the last time that the text ended as it does now."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM

    def guess(self, tokens: list[int], count: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(len(tokens), _NGRAM)
        at = self._followers.get(tuple(tokens[-_NGRAM:]), 0)
        matched = 0
        while matched < min(at, LONGEST_DRAFT) and tokens[at - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        # A longer match earns a longer guess. One that runs into the end repeats.
        count = min(count, max(matched - 1, 0))
        return [tokens[at + offset % (len(tokens) - at)] for offset in range(count)]


class ModelGuesser:
    """A smaller model's greedy continuation."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._sequence = engine, engine.new_sequence()

    def guess(self, tokens: list[int], count: int) -> list[int]:
        sequence = self._sequence
        count = min(count, self._engine.layout.context_length - len(tokens))
        if count <= 0:
            return []
        sequence.truncate(common_length(sequence.keys(), np.array(tokens)))
        if not sequence.tokens:
            sequence.extend(tokens)
        for token in tokens[len(sequence.tokens) :]:
            sequence.push(token)
        for _ in range(count):
            sequence.push(int(self._engine.logits(sequence).argmax()))
        return sequence.tokens[len(tokens) :]


class Drafter:
    """Lengthens drafts while they are accepted, and pauses for longer each time they are not."""

    def __init__(self, guesser: Guesser) -> None:
        self._guesser = guesser
        self._length, self._pause, self._resume_at = 3, 0, 0
        self._last: tuple[int, list[int]] = (0, [])

    def draft(self, sequence: Sequence, room: int) -> list[int]:
        tokens, (start, last) = sequence.tokens, self._last
        if last:
            accepted = common_length(np.array(last), np.array(tokens[start:]))
            # Lengths come from a short list, so that each can be captured as a graph.
            longer = min(2 * self._length + 1, LONGEST_DRAFT)
            self._length = longer if accepted == len(last) else max(self._length // 2, 3)
            self._pause = (
                0 if accepted >= min(len(last), 2) else min(2 * self._pause + 2, _LONGEST_PAUSE)
            )
            self._resume_at = len(tokens) + self._pause
        count = min(self._length, room) if len(tokens) >= self._resume_at else 0
        self._last = len(tokens), self._guesser.guess(tokens, count) if count > 0 else []
        return self._last[1]
