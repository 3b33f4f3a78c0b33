"""Repetition, presence and frequency penalties."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.prediction import Logits
from genloop.sampling.options import Options


class Penalties:
    """Repetition counts the prompt too, as in transformers. The others follow OpenAI's API."""

    def __init__(self, options: Options, prompt: Sequence[int], vocab_size: int) -> None:
        self._options = options
        self.seen = np.unique(np.array(prompt if options.repetition_penalty != 1 else [], np.intp))
        self.only_lower = (
            options.repetition_penalty >= 1
            and min(options.presence_penalty, options.frequency_penalty) >= 0
        )
        self._is_seen = np.zeros(vocab_size, bool)
        self._is_seen[self.seen] = True
        self._deductions = np.zeros(vocab_size, np.float32)
        self._generated: set[int] = set()

    @staticmethod
    def wanted(options: Options) -> bool:
        return options.repetition_penalty != 1 or bool(
            options.presence_penalty or options.frequency_penalty
        )

    def record(self, token: int) -> None:
        if not self._is_seen[token]:
            self._is_seen[token] = True
            self.seen = np.append(self.seen, token)
        first = self._options.presence_penalty * (token not in self._generated)
        self._deductions[token] += first + self._options.frequency_penalty
        self._generated.add(token)

    def applied(self, scores: Logits, ids: NDArray[np.intp]) -> Logits:
        """The penalised logits of some tokens."""
        if (factor := self._options.repetition_penalty) != 1:
            # Dividing a positive logit and multiplying a negative one, with no branch.
            scaled = (np.minimum if factor > 1 else np.maximum)(scores / factor, scores * factor)
            scores = np.where(self._is_seen[ids], scaled, scores)
        return scores - self._deductions[ids]
