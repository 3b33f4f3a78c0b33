"""Rules for which token positions a KV cache buffer keeps, with one class per kind of layer.

A buffer holds positions `start` to `length - 1`, in order, from row 0. Every class has:

- `keeps_all_rows`: true if no row is ever evicted, so that rewinding needs no cache checkpoints.
- `steps_overwrite_rows`: true if a step overwrites earlier rows, and so cannot be undone.
- `capacity`: how many rows to allocate when a step adds `new` tokens, making `length` in all. A
  buffer that can grow gets room for `ahead` future tokens too.
- `start_before_step`, `start_after_step`: the value of `start` before and after a step.
- `can_resume`: whether a buffer that begins at `start` can be rewound to `length`.
"""

from dataclasses import dataclass
from typing import ClassVar


def _round_up(count: int, multiple: int) -> int:
    return max(-(-count // multiple), 1) * multiple


@dataclass(frozen=True)
class Full:
    """The KV cache layout of a full-attention layer, which keeps every position."""

    keeps_all_rows: ClassVar[bool] = True
    steps_overwrite_rows: ClassVar[bool] = False

    granule: int = 256
    limit: int | None = None  # No buffer needs more rows than the context has positions.
    fixed: bool = False  # The graph's shape is `limit` rows, whatever is in use.

    def capacity(self, length: int, ahead: int = 0, new: int = 1) -> int:
        """Return the rows to allocate for `length` positions, plus `ahead` rows for future tokens.

        The count is rounded up in steps that grow with the buffer, so rounding wastes at most an
        eighth of a large buffer. `new`, the step's number of tokens, has no effect here.
        """
        if self.fixed and self.limit is not None:
            return self.limit
        step = max(self.granule, 1 << max((length + ahead).bit_length() - 4, 0))
        rows = _round_up(length + ahead, step)
        return rows if self.limit is None else max(min(rows, self.limit), length)

    def start_before_step(self, start: int, length: int, new: int) -> int:
        return 0

    def start_after_step(self, start: int, length: int) -> int:
        return 0

    def can_resume(self, start: int, length: int) -> bool:
        return start == 0


@dataclass(frozen=True)
class Window:
    """The KV cache layout of a sliding-window layer whose old rows genloop itself evicts.

    A query attends to `size` keys, including its own. When the buffer is full, the window is copied
    to the front, leaving room for `slack` new rows. The `margin` rows before the window are kept
    too, so that a short rewind recomputes nothing. A step of more than `slack` tokens temporarily
    gets a larger buffer.
    """

    keeps_all_rows: ClassVar[bool] = False
    steps_overwrite_rows: ClassVar[bool] = False

    size: int
    slack: int
    margin: int = 0
    granule: int = 256  # What a buffer grows by, until it holds a whole window.
    multiple: int = 1  # Every buffer's rows are a multiple of this.

    def capacity(self, length: int, ahead: int = 0, new: int = 1) -> int:
        rows = min(_round_up(length + ahead, self.granule), self._most_rows(new))
        return _round_up(rows, self.multiple)

    def start_before_step(self, start: int, length: int, new: int) -> int:
        if length + new - start <= self._most_rows(new):
            return start
        return length - (self.size - 1 + self.margin)

    def start_after_step(self, start: int, length: int) -> int:
        return start

    def can_resume(self, start: int, length: int) -> bool:
        return start <= max(length - (self.size - 1), 0)

    def _most_rows(self, new: int) -> int:
        return self.size - 1 + self.margin + max(self.slack, new)


@dataclass(frozen=True)
class GraphWindow:
    """The KV cache layout of a sliding-window layer whose old rows onnxruntime evicts.

    The attention operator evicts rows itself if it has `sliding_window_cache=1`. This class repeats
    the operator's arithmetic to know which rows remain.
    """

    keeps_all_rows: ClassVar[bool] = False
    steps_overwrite_rows: ClassVar[bool] = True

    size: int
    rows: int

    def capacity(self, length: int, ahead: int = 0, new: int = 1) -> int:
        return self.rows

    def start_before_step(self, start: int, length: int, new: int) -> int:
        return start

    def start_after_step(self, start: int, length: int) -> int:
        stride = self.rows - self.size + 1
        return max(-(-(length - self.rows) // stride), 0) * stride

    def can_resume(self, start: int, length: int) -> bool:
        # The operator derives the layout from the length alone.
        return start == self.start_after_step(start, length)


@dataclass(frozen=True)
class RecurrentState:
    """The cache layout of a layer with recurrent or convolution state.

    A single row summarises all positions so far, and is treated as belonging to the last position.
    In an empty sequence, the row is at position -1 and is all zeros.
    """

    keeps_all_rows: ClassVar[bool] = False
    steps_overwrite_rows: ClassVar[bool] = True

    def capacity(self, length: int, ahead: int = 0, new: int = 1) -> int:
        return 1

    def start_before_step(self, start: int, length: int, new: int) -> int:
        return length - 1

    def start_after_step(self, start: int, length: int) -> int:
        return length - 1

    def can_resume(self, start: int, length: int) -> bool:
        return start == length - 1


Retention = Full | Window | GraphWindow | RecurrentState
