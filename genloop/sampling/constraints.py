"""Masks the logits of tokens that a grammar or a ban rules out, given an answer's tokens so far."""

from collections.abc import Sequence
from typing import Protocol

from genloop.decoder.prediction import Logits


class Rule(Protocol):
    """A state machine that follows an answer's tokens, and limits which token may come next."""

    @property
    def is_complete(self) -> bool:
        """Whether the rule now allows nothing but a stop token."""

    def apply(self, logits: Logits) -> None:
        """Set the logit of each token that is ruled out to minus infinity."""

    def record(self, token: int) -> None:
        """Advance past the token that was chosen."""


class Constraint:
    """Applies all of one answer's rules. It runs after other options, so none can undo a mask."""

    def __init__(self, rules: Sequence[Rule]) -> None:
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
