"""Descriptions of cache tensors, and the buffers made from them."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from genloop_kv.memory import STORAGE_TYPES, Buffer, Memory, Rows
from genloop_kv.retention import Retention, State

_ALIGNMENT = 256  # What kernels may assume of any tensor's address.
# Fewer buffers are quicker to allocate and to copy. But a block grows a buffer at a time, and
# meanwhile holds that one twice.
_MOST_BUFFERS = 4
_LEAST_BUFFER_ROW_BYTES = 16 << 10
_ENDLESS = 1 << 40


@dataclass(frozen=True)
class TensorSpec:
    name: str
    heads: int
    head_size: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        """The size of one position."""
        return self.heads * self.head_size * STORAGE_TYPES[self.dtype].itemsize


@dataclass(frozen=True)
class GroupSpec:
    """Tensors that hold the same positions and are updated in the same way."""

    tensors: tuple[TensorSpec, ...]
    retention: Retention
    swap: bool = False  # Past and present are two arenas that change roles.
    exact_rows: bool = False  # The graph takes exactly the rows in use, so heads lie back to back.
    read_whole: bool = False  # The graph reads unused rows and masks them, so they must be few.
    ahead: int = 128  # Rows that are allocated for an answer before it needs them.
    joins_tensors: bool = False  # Tensors of one shape may lie in one buffer.

    @cached_property
    def row_bytes(self) -> int:
        """The size of one position, over all tensors."""
        return sum(tensor.row_bytes for tensor in self.tensors)

    @cached_property
    def is_state(self) -> bool:
        return isinstance(self.retention, State)

    @cached_property
    def parts(self) -> list[range]:
        """The indices of the tensors in each of a block's buffers."""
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
        """The size of one position in the largest of those buffers."""
        return max(len(part) * self.tensors[part.start].row_bytes for part in self.parts)

    def arenas(self, slots: int) -> int:
        """A lone sequence's state always has two, so that a step can leave its past untouched."""
        return 2 if self.swap or (self.is_state and slots == 1) else 1

    def allocation(self, length: int, new: int = 1) -> int:
        """Rows to allocate for a step of `new` tokens that ends at `length`."""
        return self.retention.capacity(length, self.ahead, new)

    def most_rows(self, new: int = 1) -> int:
        """The most that steps of this size need, however long the sequence is."""
        return self.retention.capacity(_ENDLESS, 0, new)

    def nbytes(self, length: int, new: int = 1) -> int:
        """What one sequence of this length holds."""
        return self.row_bytes * self.allocation(length, new) * self.arenas(1)


class Block:
    """A group's tensors, each `[slots, heads, capacity, head_size]`. `Pool.take` makes one.

    A compact block only stores rows: it is never written again, nor bound to a graph.
    """

    def __init__(self, spec: GroupSpec, slots: int, capacity: int, compact: bool) -> None:
        self.spec, self.slots, self.capacity, self.compact = spec, slots, capacity, compact
        self.arenas = 1 if compact else spec.arenas(slots)
        self.buffers: dict[range, list[Buffer]] = {}  # For each of `spec.parts`, by arena.
        self.nbytes = 0  # Of those.
        self.tenants: weakref.WeakSet[Any] = weakref.WeakSet()
        # Set where the buffers cost more than their bytes: pinned, or part of a captured graph.
        self.worth_keeping = False
        self.is_checkpoint = False  # A checkpoint took it over, and forks may share that.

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
        """By arena, then by tensor."""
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
        """Equal for blocks at the same addresses. A string, whose hash is computed only once."""
        return str(self.addresses)


class Place(NamedTuple):
    """Where one sequence's rows of one group are. Row 0 holds position `start`."""

    block: Block
    slot: int
    arena: int
    start: int
    pitch: int  # Rows from one head to the next.

    def rows(self, part: range, index: int, position: int) -> Rows:
        """Of the tensor at this index within a part."""
        block, heads = self.block, self.block.spec.tensors[part.start].heads
        first = (index * block.slots * block.capacity + self.slot * self.pitch) * heads
        return Rows(block.buffers[part][self.arena], first + position - self.start, self.pitch)

    @property
    def is_even(self) -> bool:
        """Whether the pitch also leads from one tensor's last head to the next tensor's first."""
        return self.pitch == self.block.slots * self.block.capacity


def copy_positions(memory: Memory, source: Place, target: Place, end: int, part: range) -> None:
    """Fill one part of `target` up to position `end` from `source`."""
    if (count := end - target.start) <= 0:
        return
    # A move towards the front of the same rows goes in pieces that cannot overlap.
    piece = target.start - source.start if source[:3] == target[:3] else count
    together = len(part) if source.is_even and target.is_even else 1
    runs = together * source.block.spec.tensors[part.start].heads
    for index in range(0, len(part), together):
        for position in range(target.start, end, piece):
            sides = source.rows(part, index, position), target.rows(part, index, position)
            memory.copy(*sides, min(piece, end - position), runs)
