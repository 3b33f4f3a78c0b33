"""Repetition, presence and frequency penalties."""

import struct
from collections.abc import Sequence

import numpy as np

from genloop.decoder.prediction import Logits
from genloop.sampling.options import RequestOptions

_ENTRY = struct.Struct("=if")


class Penalties:
    """Applies the repetition, presence and frequency penalties for one completion.

    The repetition penalty counts the prompt's tokens too, as in transformers. The presence and
    frequency penalties count only generated tokens, as in OpenAI's API.
    """

    def __init__(self, options: RequestOptions, prompt: Sequence[int]) -> None:
        self._repetition = options.repetition_penalty
        self._presence = options.presence_penalty
        self._frequency = options.frequency_penalty
        least = min(self._presence, self._frequency)
        self.only_lowers_logits = self._repetition >= 1 and least >= 0
        # For every token that is penalised, what presence and frequency take from its logit.
        self._deductions = dict.fromkeys(prompt if self._repetition != 1 else (), 0.0)
        self._generated: set[int] = set()
        self._prompt_ids = np.fromiter(self._deductions, np.intp)
        # The deductions again, for the GPU, as (id, amount) pairs. A token's amounts add up.
        self._packed = bytearray(b"".join(_ENTRY.pack(token, 0) for token in self._deductions))

    @staticmethod
    def are_enabled(options: RequestOptions) -> bool:
        return options.repetition_penalty != 1 or bool(
            options.presence_penalty or options.frequency_penalty
        )

    def record(self, token: int) -> None:
        amount = self._frequency if token in self._generated else self._frequency + self._presence
        self._deductions[token] = self._deductions.get(token, 0.0) + amount
        self._generated.add(token)
        self._packed += _ENTRY.pack(token, amount)

    def packed_deductions(self) -> bytes:
        """Return the presence and frequency penalties as bytes, for sampling on the GPU.

        The bytes are pairs of (int32 token id, float32 amount to subtract from its logit). A token
        generated twice has two pairs, whose amounts add up. If there is a repetition penalty, the
        prompt's tokens are listed too, with the amount 0.
        """
        return bytes(self._packed)

    def apply_to_shortlist(self, ids: list[int], logits: list[float]) -> None:
        """Penalise the logits of the top candidate tokens, in place.

        `ids` and `logits` are parallel lists, sorted by descending logit. This re-sorts both.
        """
        deductions, factor = self._deductions, self._repetition
        if deductions.keys().isdisjoint(ids):
            return
        for index, token in enumerate(ids):
            if token in deductions:
                logit = logits[index]
                scaled = logit / factor if logit > 0 else logit * factor
                logits[index] = scaled - deductions[token]
        order = sorted(range(len(ids)), key=logits.__getitem__, reverse=True)
        ids[:] = [ids[index] for index in order]
        logits.sort(reverse=True)

    def apply(self, logits: Logits) -> None:
        """Penalise the logits of the whole vocabulary, in place."""
        generated = np.fromiter(self._generated, np.intp)
        if self._repetition != 1:
            seen = np.concatenate([self._prompt_ids, generated])  # A repeat gets the same value.
            before, factor = logits[seen], self._repetition
            logits[seen] = np.where(before > 0, before / factor, before * factor)
        logits[generated] -= np.fromiter(map(self._deductions.get, self._generated), np.float32)
