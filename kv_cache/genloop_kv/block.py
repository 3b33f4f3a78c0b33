"""Descriptions of cache tensors, and the buffers made from them."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from genloop_kv.memory import STORAGE_TYPES, Memory, Rows
from genloop_kv.retention import Retention, State


@dataclass(frozen=True)
class TensorSpec:
    name: str
    heads: int
    head_size: int
    dtype: str


@dataclass(frozen=True)
class GroupSpec:
    """Tensors that hold the same positions and are updated in the same way."""

    tensors: tuple[TensorSpec, ...]
    retention: Retention
    swap: bool = False  # Past and present are two arenas that change roles.
    exact_rows: bool = False  # The graph takes exactly the rows in use, so heads lie back to back.
    read_whole: bool = False  # Unused rows are read and masked, so they must be few.

    @cached_property
    def row_bytes(self) -> int:
        """The size of one position, over all tensors."""
        return sum(t.heads * t.head_size * STORAGE_TYPES[t.dtype].itemsize for t in self.tensors)

    @cached_property
    def is_state(self) -> bool:
        return isinstance(self.retention, State)

    def arenas(self, slots: int) -> int:
        """A lone sequence's state always has two, so that a step can leave its past untouched."""
        return 2 if self.swap or (self.is_state and slots == 1) else 1

    def allocation(self, length: int) -> int:
        """Rows to allocate: some ahead of need, unless unused ones are read and so cost time."""
        return self.retention.capacity(length, 0 if self.read_whole else max(length // 8, 128))

    def nbytes(self, length: int) -> int:
        """What one sequence of this length holds."""
        return self.row_bytes * self.allocation(length) * self.arenas(1)


class Block:
    """A group's buffers, each `[slots, heads, capacity, head_size]`.

    A compact block only stores rows: it has no second arena and is never bound to a graph.
    """

    def __init__(
        self, spec: GroupSpec, memory: Memory, slots: int, capacity: int, compact: bool
    ) -> None:
        self.spec, self.slots, self.capacity, self.compact = spec, slots, capacity, compact
        # Fused kernels read unused rows too (cuDNN loads whole tiles), and 0 times NaN is NaN.
        zeroed = not compact
        self.arenas = [
            [
                memory.allocate(slots * t.heads * capacity, t.head_size, t.dtype, zeroed)
                for t in spec.tensors
            ]
            for _ in range(1 if compact else spec.arenas(slots))
        ]
        # Equal for blocks at the same addresses. A string, whose hash is computed only once.
        self.identity = str([buffer.address for arena in self.arenas for buffer in arena])
        self.nbytes = spec.row_bytes * slots * capacity * len(self.arenas)
        self.tenants: weakref.WeakSet[Any] = weakref.WeakSet()
        # Set where the buffers cost more than their bytes: pinned, or part of a captured graph.
        self.worth_keeping = False


class Place(NamedTuple):
    """Where one sequence's rows of one group are. Row 0 holds position `start`."""

    block: Block
    slot: int
    arena: int
    start: int
    pitch: int  # Rows from one head to the next.

    def rows(self, tensor: int, position: int) -> Rows:
        heads = self.block.spec.tensors[tensor].heads
        first = self.slot * heads * self.pitch + position - self.start
        return Rows(self.block.arenas[self.arena][tensor], first, self.pitch)


def copy_positions(memory: Memory, source: Place, target: Place, end: int) -> int:
    """Fill `target` up to position `end` from `source`, and return the bytes copied."""
    spec, count = source.block.spec, end - target.start
    if count <= 0:
        return 0
    # A move towards the front of the same rows goes in pieces that cannot overlap.
    piece = target.start - source.start if source[:3] == target[:3] else count
    for index, tensor in enumerate(spec.tensors):
        for position in range(target.start, end, piece):
            memory.copy(
                source.rows(index, position),
                target.rows(index, position),
                min(piece, end - position),
                tensor.heads,
            )
    return count * spec.row_bytes
