"""Rules for which tokens a KV cache buffer keeps, with one class per kind of layer.

A buffer holds consecutive tokens, one per row. `start` is the position of the oldest token held.
Every class has these flags and methods:

- `keeps_all_rows`: true if no token is ever evicted, so that truncation can always rewind.
- `steps_overwrite_rows`: true if a forward pass overwrites earlier data, and so cannot be undone.
- `capacity(length, lookahead_rows, num_new)`: how many rows to allocate for a sequence of `length`
  tokens, of which the next forward pass adds `num_new`. `lookahead_rows` asks for room to grow.
- `start_before_step(...)`, `start_after_step(...)`: `start` before and after a forward pass.
- `can_resume(start, length)`: whether the buffer can be rewound to a sequence of `length` tokens.
"""

from dataclasses import dataclass
from typing import ClassVar


def _round_up(count: int, multiple: int) -> int:
    return max(-(-count // multiple), 1) * multiple


@dataclass(frozen=True)
class FullRetention:
    """The KV cache layout of a full-attention layer, which keeps every token."""

    keeps_all_rows: ClassVar[bool] = True
    steps_overwrite_rows: ClassVar[bool] = False

    growth_rows: int = 256
    max_rows: int | None = None  # No buffer needs more rows than the context has positions.
    is_fixed_size: bool = False  # The graph's shape is `max_rows` rows, whatever is in use.

    def capacity(self, length: int, lookahead_rows: int = 0, num_new: int = 1) -> int:
        """Return the size, in tokens, of a buffer for a sequence of `length` tokens.

        `lookahead_rows` asks for that many tokens of extra room. `num_new` is ignored.
        """
        if self.is_fixed_size and self.max_rows is not None:
            return self.max_rows
        # Round up, so that resizing is rare. A large buffer gains at most an eighth.
        step = max(self.growth_rows, 1 << max((length + lookahead_rows).bit_length() - 4, 0))
        rows = _round_up(length + lookahead_rows, step)
        return rows if self.max_rows is None else max(min(rows, self.max_rows), length)

    def start_before_step(self, start: int, length: int, num_new: int) -> int:
        return 0

    def start_after_step(self, start: int, length: int) -> int:
        return 0

    def can_resume(self, start: int, length: int) -> bool:
        return start == 0


@dataclass(frozen=True)
class WindowRetention:
    """The KV cache layout of a sliding-window layer, where genloop itself drops the old tokens.

    New tokens are appended until the buffer is full, and the latest ones are then moved to the
    front. With `size=512`, `margin=16` and `slack=256`, the move keeps the 511 tokens that the next
    token attends to, plus 16 older ones to allow a short rewind. It leaves room for 256 new tokens.
    """

    keeps_all_rows: ClassVar[bool] = False
    steps_overwrite_rows: ClassVar[bool] = False

    size: int  # How many keys a query attends to, including its own.
    slack: int  # A forward pass with more tokens than this temporarily gets a larger buffer.
    margin: int = 0  # Extra tokens kept from before the window.
    growth_rows: int = 256  # What a buffer grows by, until it holds a whole window.
    row_multiple: int = 1  # Every buffer's rows are a multiple of this.

    def capacity(self, length: int, lookahead_rows: int = 0, num_new: int = 1) -> int:
        rows = min(_round_up(length + lookahead_rows, self.growth_rows), self._max_rows(num_new))
        return _round_up(rows, self.row_multiple)

    def start_before_step(self, start: int, length: int, num_new: int) -> int:
        if length + num_new - start <= self._max_rows(num_new):
            return start
        return length - (self.size - 1 + self.margin)

    def start_after_step(self, start: int, length: int) -> int:
        return start

    def can_resume(self, start: int, length: int) -> bool:
        return start <= max(length - (self.size - 1), 0)

    def _max_rows(self, num_new: int) -> int:
        return self.size - 1 + self.margin + max(self.slack, num_new)


@dataclass(frozen=True)
class GraphWindowRetention:
    """The KV cache layout of a sliding-window layer, where onnxruntime drops the old tokens.

    An attention operator with `sliding_window_cache=1` slides the window during the forward pass.
    This class mirrors the operator's arithmetic, so that genloop knows which tokens remain.
    """

    keeps_all_rows: ClassVar[bool] = False
    steps_overwrite_rows: ClassVar[bool] = True

    size: int
    num_rows: int

    def capacity(self, length: int, lookahead_rows: int = 0, num_new: int = 1) -> int:
        return self.num_rows

    def start_before_step(self, start: int, length: int, num_new: int) -> int:
        return start

    def start_after_step(self, start: int, length: int) -> int:
        stride = self.num_rows - self.size + 1
        return max(-(-(length - self.num_rows) // stride), 0) * stride

    def can_resume(self, start: int, length: int) -> bool:
        # The operator derives the layout from the length alone.
        return start == self.start_after_step(start, length)


@dataclass(frozen=True)
class StateRetention:
    """The cache layout of a recurrent or convolution layer, which keeps only its latest state.

    The state is treated as a KV cache that holds only the last token, so that the same code can
    manage both. After 10 tokens, the state is at position 9. Before any token, it is all zeros and
    at position -1.
    """

    keeps_all_rows: ClassVar[bool] = False
    steps_overwrite_rows: ClassVar[bool] = True

    def capacity(self, length: int, lookahead_rows: int = 0, num_new: int = 1) -> int:
        return 1

    def start_before_step(self, start: int, length: int, num_new: int) -> int:
        return length - 1

    def start_after_step(self, start: int, length: int) -> int:
        return length - 1

    def can_resume(self, start: int, length: int) -> bool:
        return start == length - 1


Retention = FullRetention | WindowRetention | GraphWindowRetention | StateRetention
