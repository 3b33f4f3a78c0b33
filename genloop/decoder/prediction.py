"""The output of a forward call: logits, top-k candidates and hidden states for each position."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop_models.planning.plan import OutputRole

Logits = NDArray[np.float32]


class Candidates(NamedTuple):
    """The top-k tokens and their logits, in descending order of logit.

    They are selected on the device. Every token outside the list has a logit no higher than the
    last listed logit.
    """

    ids: NDArray[np.int64]
    logits: Logits


class StepOutputs:
    """The outputs of one forward call, with one row for each token position.

    `logits` is either a host array, or a function that downloads the array when first needed. Pass
    a function if the device has selected the top-k tokens, which are usually enough for sampling.
    """

    def __init__(
        self,
        logits: Logits | Callable[[], Logits],
        other_outputs: Mapping[OutputRole, NDArray[Any]],
    ) -> None:
        self.other_outputs = other_outputs
        self.all_hidden_states: NDArray[Any] | None = None  # [caches, new tokens, hidden size]
        # Only the fused kernels set the next three.
        self.candidate_counts: list[int] | None = None  # How many are valid in each row.
        self.input_ids: list[int] | None = None  # With any pending draft filled in.
        self.device_seconds: float | None = None  # The device's time for the step.
        self._logits = logits
        self._best_ids: list[int] | None = None

    def logits(self) -> Logits:
        if callable(logits := self._logits):
            self._logits = logits = logits()
        return logits

    def best_ids(self) -> list[int]:
        """Return the id of the token with the largest logit, for each position.

        A tie goes to the lowest id. NaN counts as larger than any number.
        """
        if self._best_ids is None:
            self._best_ids = self.logits().argmax(axis=1).tolist()
        return self._best_ids


class Prediction(NamedTuple):
    """The model's output at one token position: the next-token logits and any hidden state."""

    outputs: StepOutputs
    row: int

    @classmethod
    def from_logits(cls, logits: Logits) -> "Prediction":
        """Wrap a NumPy vector of logits as a prediction."""
        return cls(StepOutputs(logits[None], {}), 0)

    def logits(self) -> Logits:
        """Return the whole vocabulary's logits, which the caller must not change."""
        row: Logits = self.outputs.logits()[self.row]
        return row

    @property
    def candidates(self) -> Candidates | None:
        others = self.outputs.other_outputs
        if "candidate_ids" not in others:
            return None
        counts = self.outputs.candidate_counts
        own = self.row, slice(counts[self.row] if counts else None)
        return Candidates(others["candidate_ids"][own], others["candidate_logits"][own])

    @property
    def hidden(self) -> NDArray[Any] | None:
        """Return the hidden state after the final norm, or None if the model does not output it."""
        hidden = self.outputs.other_outputs.get("hidden")
        return None if hidden is None else hidden[self.row]

    @property
    def is_finite(self) -> bool:
        """Return whether the logits are valid to sample from.

        No logit may be NaN or plus infinity, and at least one logit must be finite.
        """
        others, row = self.outputs.other_outputs, self.row
        if "logit_sum" not in others:
            return math.isfinite(self.outputs.logits().item(row, self.outputs.best_ids()[row]))
        best, total = others["candidate_logits"].item(row, 0), others["logit_sum"].item(row, 0)
        return math.isfinite(best) and total < math.inf


def stacked_logits(predictions: Sequence[Prediction]) -> Logits:
    """Return the predictions' logits as one [tokens, vocabulary] array, without copying.

    The predictions must be consecutive rows of the same forward call's output.
    """
    first = predictions[0]
    return first.outputs.logits()[first.row : first.row + len(predictions)]
