"""Evens out the magnitudes of a matrix's columns before the matrix is quantised to 4 bits.

Neighbouring columns share a quantisation scale, so a small column next to a large one is rounded
coarsely. If the matrix follows a norm, this can be fixed without changing the matmul's result. For
example, double the small column, and halve the norm's weight for the same channel.
"""

import threading
from dataclasses import replace

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint, Floats
from genloop_models.convert.matrix import LazyMatrix

# Each column is divided by its relative size to this power. A power of 1 would make all the columns
# the same size, but is slightly less accurate on SmolLM2.
_STRENGTH = 0.75
_MAX_NORM_RATIO = 8


class NormWeight:
    """A norm's weight, which can absorb a rescaling of the matrix that follows the norm.

    To reduce quantisation error, `balance` divides each matrix column by a factor, and multiplies
    the norm's weight for that channel by the same factor. The matmul's result stays the same, but
    the norm's own output changes. After `balance`, no other node may use that output.
    """

    def __init__(self, weight: LazyMatrix) -> None:
        self.matrix = replace(weight, read=self._read)
        self._unscaled = weight
        self._next_matrix: LazyMatrix | None = None
        self._divisors: Floats | None = None
        self._lock = threading.Lock()

    def balance(self, next_matrix: LazyMatrix) -> LazyMatrix:
        """Return a copy of `next_matrix` whose columns are rescaled to similar magnitudes.

        `next_matrix` is the weight of the matmul that follows this norm. The norm's own weight,
        `self.matrix`, gets the inverse factors, so the matmul's result is unchanged.
        """
        assert self._next_matrix is None, "a balanced norm can feed only one matrix"
        self._next_matrix = next_matrix

        def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
            rows = next_matrix.read(checkpoint, start, stop)
            return rows / self._column_divisors(checkpoint, next_matrix)

        return replace(next_matrix, read=read)

    def _read(self, checkpoint: Checkpoint, start: int, stop: int) -> Floats:
        weight, matrix = self._unscaled.read(checkpoint, start, stop), self._next_matrix
        return weight * self._column_divisors(checkpoint, matrix) if matrix else weight

    def _column_divisors(self, checkpoint: Checkpoint, next_matrix: LazyMatrix) -> Floats:
        with self._lock:
            if self._divisors is None:
                self._divisors = _compute_divisors(checkpoint, next_matrix)
            return self._divisors


def _compute_divisors(checkpoint: Checkpoint, matrix: LazyMatrix) -> Floats:
    """Return one divisor per column, such that the divided columns have similar magnitudes."""
    squares = np.zeros(matrix.num_columns, np.float32)
    for start, stop in matrix.row_chunks():
        rows = matrix.read(checkpoint, start, stop)
        squares += np.einsum("ij,ij->j", rows, rows)
    lengths = np.sqrt(squares)
    typical = np.median(lengths)
    if not (typical > 0 and np.isfinite(lengths).all()):
        return np.ones_like(lengths)
    sizes: Floats = np.clip(lengths / typical, 1 / _MAX_NORM_RATIO, _MAX_NORM_RATIO) ** _STRENGTH
    sizes /= sizes.max()  # With no divisor over 1, no activation can overflow float16.
    return sizes
