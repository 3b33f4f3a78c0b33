"""Repetition, presence and frequency penalties, at a cost that does not grow with the text."""

from collections.abc import Sequence

import numpy as np

from genloop.sampling.draw import Logits
from genloop.sampling.options import Options


class Penalties:
    """Repetition counts the prompt too, as in transformers. The others follow OpenAI's API."""

    def __init__(self, options: Options, prompt: Sequence[int]) -> None:
        self._options = options
        self._seen = np.unique(np.array(prompt if options.repetition_penalty != 1 else [], np.intp))
        self._slots = {token: slot for slot, token in enumerate(self._seen.tolist())}
        self._deductions = np.zeros(len(self._seen), np.float32)
        self._generated: set[int] = set()

    @staticmethod
    def wanted(options: Options) -> bool:
        return options.repetition_penalty != 1 or bool(
            options.presence_penalty or options.frequency_penalty
        )

    def record(self, token: int) -> None:
        if token not in self._slots:
            self._slots[token] = len(self._seen)
            self._seen = np.append(self._seen, token)
            self._deductions = np.append(self._deductions, np.float32(0))
        first = self._options.presence_penalty * (token not in self._generated)
        self._deductions[self._slots[token]] += first + self._options.frequency_penalty
        self._generated.add(token)

    def apply(self, logits: Logits) -> None:
        scores, factor = logits[self._seen], self._options.repetition_penalty
        if factor != 1:
            # Dividing a positive logit and multiplying a negative one, with no branch.
            scores = (np.minimum if factor > 1 else np.maximum)(scores / factor, scores * factor)
        logits[self._seen] = scores - self._deductions
