"""Describes cache tensors, allocates their buffers, and locates a sequence's rows in them."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from genloop_kv.memory import STORAGE_TYPES, Buffer, Memory, Rows
from genloop_kv.retention import RecurrentState, Retention

_ALIGNMENT = 256  # What kernels may assume of any tensor's address.
# Fewer buffers are quicker to allocate and to copy. But a block grows a buffer at a time, and
# meanwhile holds that one twice.
_MOST_BUFFERS = 4
_LEAST_BUFFER_ROW_BYTES = 16 << 10
_ENDLESS = 1 << 40


@dataclass(frozen=True)
class TensorSpec:
    """The shape and type of one cache tensor, such as one layer's keys."""

    name: str
    heads: int
    head_size: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        """The bytes that one position takes, over all heads."""
        return self.heads * self.head_size * STORAGE_TYPES[self.dtype].itemsize


@dataclass(frozen=True)
class GroupSpec:
    """Describes a group of cache tensors, such as the keys and values of all sliding-window layers.

    The tensors of a group hold the same positions, and are updated in the same way.
    """

    tensors: tuple[TensorSpec, ...]
    retention: Retention
    swap: bool = False  # Past and present are two copies of the buffers (arenas), which alternate.
    exact_rows: bool = False  # The graph takes exactly the rows in use, so heads lie back to back.
    read_whole: bool = False  # The graph reads unused rows and masks them, so they must be few.
    ahead: int = 128  # Rows that are allocated for an answer before it needs them.
    joins_tensors: bool = False  # Tensors of one shape may lie in one buffer.

    @cached_property
    def row_bytes(self) -> int:
        """The bytes that one position takes, over all of the group's tensors."""
        return sum(tensor.row_bytes for tensor in self.tensors)

    @cached_property
    def is_state(self) -> bool:
        return isinstance(self.retention, RecurrentState)

    @cached_property
    def parts(self) -> list[range]:
        """The tensors that share each buffer, as one range of tensor indices per buffer."""
        parts: list[range] = []
        for _, run in groupby(self.tensors, lambda t: (t.heads, t.head_size, t.dtype)):
            alike, first, most = list(run), parts[-1].stop if parts else 0, 1
            if self.joins_tensors and (size := alike[0].row_bytes) % _ALIGNMENT == 0:
                most = max(-(-len(self.tensors) // _MOST_BUFFERS), _LEAST_BUFFER_ROW_BYTES // size)
            end = first + len(alike)
            parts += [range(at, min(at + most, end)) for at in range(first, end, most)]
        return parts

    @cached_property
    def part_row_bytes(self) -> int:
        """The bytes that one position takes in the group's largest buffer."""
        return max(len(part) * self.tensors[part.start].row_bytes for part in self.parts)

    def arenas(self, slots: int) -> int:
        """Return how many copies of each cache buffer a batch of `slots` sequences needs.

        Two copies are needed if the ONNX graph cannot update the cache in place. An unbatched
        sequence's recurrent state also has two copies, so that a step can be undone.
        """
        return 2 if self.swap or (self.is_state and slots == 1) else 1

    def allocation(self, length: int, new: int = 1) -> int:
        """Return how many rows to allocate when a step adds `new` tokens, for `length` in all."""
        return self.retention.capacity(length, self.ahead, new)

    def most_rows(self, new: int = 1) -> int:
        """Return an upper bound on the cache rows that a step of `new` tokens needs.

        The bound holds for a sequence of any length.
        """
        return self.retention.capacity(_ENDLESS, 0, new)

    def nbytes(self, length: int, new: int = 1) -> int:
        """Return the bytes to allocate when a step adds `new` tokens, for `length` in all."""
        return self.row_bytes * self.allocation(length, new) * self.arenas(1)


class Block:
    """The buffers for a group of cache tensors, such as those of all sliding-window layers.

    Each tensor has the shape `[slots, heads, capacity, head_size]`, with one slot per sequence.
    `Pool.take` creates blocks. A `compact` block is only for storage: it is never written again,
    nor bound to an ONNX graph.
    """

    def __init__(self, spec: GroupSpec, slots: int, capacity: int, compact: bool) -> None:
        self.spec, self.slots, self.capacity, self.compact = spec, slots, capacity, compact
        self.arenas = 1 if compact else spec.arenas(slots)
        self.buffers: dict[range, list[Buffer]] = {}  # For each of `spec.parts`, by arena.
        self.nbytes = 0  # Of those buffers.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # The caches that have a slot in it.
        # The pool keeps such a block for reuse, since it is pinned or in a captured graph.
        self.worth_keeping = False
        self.is_checkpoint = False  # It belongs to a cache checkpoint, which forks may share.

    def allocate(self, memory: Memory, part: range) -> None:
        tensor = self.spec.tensors[part.start]
        rows = len(part) * self.slots * tensor.heads * self.capacity
        # Fused kernels read unused rows too (cuDNN loads whole tiles), and 0 times NaN is NaN.
        self.buffers[part] = [
            memory.allocate(rows, tensor.head_size, tensor.dtype, zeroed=not self.compact)
            for _ in range(self.arenas)
        ]
        self.nbytes += self.arenas * rows * self.buffers[part][0].row_bytes

    def release(self, part: range) -> None:
        self.nbytes -= sum(buffer.rows * buffer.row_bytes for buffer in self.buffers.pop(part))

    @cached_property
    def addresses(self) -> list[list[int]]:
        """The address of each cache tensor, as `addresses[arena][tensor]`.

        An arena is one copy of the buffers. Double-buffered tensors have two arenas.
        """
        return [
            [
                buffer.address + index * buffer.rows // len(part) * buffer.row_bytes
                for part in self.spec.parts
                for buffer in [self.buffers[part][arena]]
                for index in range(len(part))
            ]
            for arena in range(self.arenas)
        ]

    @cached_property
    def identity(self) -> str:
        """A dictionary key that identifies the block by the addresses of its buffers.

        The key is a string because Python caches a string's hash, so lookups are fast.
        """
        return str(self.addresses)


class Place(NamedTuple):
    """The location of one sequence's rows within a `Block` of cache buffers.

    `slot` is the sequence's batch index, and `arena` selects a copy if the block is
    double-buffered. Row 0 holds position `start`.
    """

    block: Block
    slot: int
    arena: int
    start: int
    pitch: int  # Rows from one head to the next.

    def rows(self, part: range, index: int, position: int) -> Rows:
        """Return the location of one cache tensor's rows, starting at `position`.

        Several tensors can share a buffer. `part` is the range of tensor indices in that buffer,
        and `index` is the wanted tensor's offset within the range.
        """
        block, heads = self.block, self.block.spec.tensors[part.start].heads
        first = (index * block.slots * block.capacity + self.slot * self.pitch) * heads
        return Rows(block.buffers[part][self.arena], first + position - self.start, self.pitch)

    @property
    def has_even_pitch(self) -> bool:
        """Whether all attention heads in a buffer are evenly spaced, even across tensors.

        If so, a single strided copy can move all of the buffer's tensors.
        """
        return self.pitch == self.block.slots * self.block.capacity


def copy_positions(memory: Memory, source: Place, target: Place, end: int, part: range) -> None:
    """Copy the cache rows for positions `target.start` to `end - 1` from `source` to `target`.

    Only one buffer is copied. `part` is the range of indices of the tensors in that buffer.
    """
    if (count := end - target.start) <= 0:
        return
    # A move towards the front of the same rows goes in pieces that cannot overlap.
    piece = target.start - source.start if source[:3] == target[:3] else count
    together = len(part) if source.has_even_pitch and target.has_even_pitch else 1
    runs = together * source.block.spec.tensors[part.start].heads
    for index in range(0, len(part), together):
        for position in range(target.start, end, piece):
            sides = source.rows(part, index, position), target.rows(part, index, position)
            memory.copy(*sides, min(piece, end - position), runs)
