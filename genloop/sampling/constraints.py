"""Masks the logits of tokens that a grammar or a ban rules out."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from genloop.decoder.prediction import Logits


class TokenRule(Protocol):
    """A state machine that limits which token a completion may generate next."""

    @property
    def is_complete(self) -> bool:
        """Whether the output is finished, as when a grammar allows only a stop token next."""

    def apply(self, logits: Logits) -> None:
        """Set the logit of each token that is ruled out to minus infinity."""

    def record(self, token: int) -> None:
        """Advance past the token that was chosen."""


class Constraint:
    """Applies all of a completion's `TokenRule`s, such as a grammar and bans, to the logits.

    The rules run after penalties, biases and logits processors, so none of those three can unmask a
    token.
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

    A token can be banned everywhere, only at the start of a completion, or only where the token
    would complete a banned phrase.
    """

    always: tuple[int, ...] = ()
    as_first_token: tuple[int, ...] = ()
    phrases: tuple[tuple[int, ...], ...] = ()  # A phrase's last token may not follow the rest.

    @property
    def needs_rule(self) -> bool:
        return bool(self.as_first_token or self.phrases)

    def new_rule(self, prompt: Sequence[int]) -> "BanRule":
        return BanRule(self, prompt)


class BanRule:
    """Enforces the token bans that depend on the position in a completion.

    Some tokens are banned only as the first token. Others are banned where they would complete a
    banned phrase. Tokens that are banned everywhere are masked by the sampler instead.
    """

    is_complete = False

    def __init__(self, bans: TokenBans, prompt: Sequence[int]) -> None:
        self._bans = bans
        self._is_first = True
        longest = max(map(len, bans.phrases), default=1)
        self._recent = deque(prompt[-longest:], longest)

    def apply(self, logits: Logits) -> None:
        if self._is_first:
            logits[list(self._bans.as_first_token)] = -np.inf
        for *beginning, last in self._bans.phrases:
            if list(self._recent)[-len(beginning) :] == beginning:
                logits[last] = -np.inf

    def record(self, token: int) -> None:
        self._is_first = False
        self._recent.append(token)
