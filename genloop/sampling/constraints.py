"""Masks the logits of tokens that a grammar or a ban rules out, given an answer's tokens so far."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from genloop.decoder.prediction import Logits


class TokenRule(Protocol):
    """A state machine that follows an answer's tokens, and limits which token may come next."""

    @property
    def is_complete(self) -> bool:
        """Whether the rule now allows nothing but a stop token."""

    def apply(self, logits: Logits) -> None:
        """Set the logit of each token that is ruled out to minus infinity."""

    def record(self, token: int) -> None:
        """Advance past the token that was chosen."""


class Constraint:
    """Masks the logits by all of one answer's token rules, such as a grammar and bans.

    It runs after penalties, biases and logits processors, so that they cannot unmask a token.
    """

    def __init__(self, rules: Sequence[TokenRule]) -> None:
        self._rules = rules

    @property
    def is_complete(self) -> bool:
        return any(rule.is_complete for rule in self._rules)

    def apply(self, logits: Logits) -> None:
        for rule in self._rules:
            rule.apply(logits)

    def record(self, token: int) -> None:
        for rule in self._rules:
            rule.record(token)


@dataclass(frozen=True)
class TokenBans:
    """The token ids that a model may not generate.

    A token can be banned always, as an answer's first token, or where it would complete a phrase.
    """

    always: tuple[int, ...] = ()
    at_first: tuple[int, ...] = ()  # As an answer's first token.
    phrases: tuple[tuple[int, ...], ...] = ()  # A phrase's last token may not follow the rest.

    @property
    def depend_on_text(self) -> bool:
        return bool(self.at_first or self.phrases)

    def start(self, prompt: Sequence[int]) -> "BanRule":
        return BanRule(self, prompt)


class BanRule:
    """Masks the tokens that are banned at an answer's start, or would complete a banned phrase.

    The sampler itself masks the tokens that are always banned.
    """

    is_complete = False

    def __init__(self, bans: TokenBans, prompt: Sequence[int]) -> None:
        self._bans = bans
        self._is_first = True
        longest = max(map(len, bans.phrases), default=1)
        self._recent = deque(prompt[-longest:], longest)

    def apply(self, logits: Logits) -> None:
        if self._is_first:
            logits[list(self._bans.at_first)] = -np.inf
        for *beginning, last in self._bans.phrases:
            if list(self._recent)[-len(beginning) :] == beginning:
                logits[last] = -np.inf

    def record(self, token: int) -> None:
        self._is_first = False
        self._recent.append(token)
