"""A sequence's hidden states, from which an MTP head fills its own cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class HiddenStates:
    """A row on the host for each computed position. It stays empty unless the model gives them.

    As in the cache, rows past the sequence's `num_computed` mean nothing.
    """

    def __init__(self, rows: NDArray[Any] | None = None) -> None:
        self.rows = np.zeros((0, 0), np.float32) if rows is None else rows

    def record(self, start: int, rows: NDArray[Any]) -> None:
        """Earlier positions that were never recorded read as zeros, which only harms drafts."""
        end, held = start + len(rows), self.rows
        is_alike = (held.shape[1:], held.dtype) == (rows.shape[1:], rows.dtype)
        if end > len(held) or not is_alike:
            grown = np.zeros((end + end // 4, rows.shape[1]), rows.dtype)
            if is_alike:
                grown[: len(held)] = held
            self.rows = grown
        self.rows[start:end] = rows

    def prefix(self, length: int) -> "HiddenStates":
        return HiddenStates(self.rows[:length].copy())
