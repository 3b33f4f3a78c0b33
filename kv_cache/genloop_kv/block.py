"""Describes KV cache tensors, allocates their buffers, and locates a sequence's data in them."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from genloop_kv.memory import STORAGE_TYPES, Buffer, Memory, StridedRows
from genloop_kv.retention import Retention, StateRetention

_ALIGNMENT = 256  # What kernels may assume of any tensor's address.
# Fewer buffers are quicker to allocate and to copy. But larger buffers raise peak memory, because
# resizing a cache briefly holds one of its buffers twice.
_MAX_BUFFERS = 4
_MIN_BUFFER_ROW_BYTES = 16 << 10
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
        """The bytes that one token takes in this tensor, over all heads."""
        return self.heads * self.head_size * STORAGE_TYPES[self.dtype].itemsize


@dataclass(frozen=True)
class GroupSpec:
    """Describes the KV cache tensors of a group of layers, such as the sliding-window layers.

    The tensors of a group hold the same token positions, and are updated in the same way.
    """

    tensors: tuple[TensorSpec, ...]
    retention: Retention
    is_double_buffered: bool = False  # Past and present alternate between two copies (arenas).
    exact_rows: bool = False  # The graph takes exactly the rows in use, so heads lie back to back.
    reads_unused_rows: bool = False  # The graph reads and masks them, so they must be few.
    lookahead_rows: int = 128  # Allocated in advance, for tokens that will be generated.
    packs_tensors: bool = False  # Tensors of one shape may lie in one buffer.

    @cached_property
    def row_bytes(self) -> int:
        """The bytes that one token takes, summed over these KV cache tensors."""
        return sum(tensor.row_bytes for tensor in self.tensors)

    @cached_property
    def is_recurrent(self) -> bool:
        return isinstance(self.retention, StateRetention)

    @cached_property
    def tensor_ranges(self) -> list[range]:
        """For each device buffer, the indices of the tensors in `self.tensors` that it holds.

        KV cache tensors of the same shape may be packed into one buffer.
        """
        ranges: list[range] = []
        for _, run in groupby(self.tensors, lambda t: (t.heads, t.head_size, t.dtype)):
            alike, first, most = list(run), ranges[-1].stop if ranges else 0, 1
            if self.packs_tensors and (size := alike[0].row_bytes) % _ALIGNMENT == 0:
                most = max(-(-len(self.tensors) // _MAX_BUFFERS), _MIN_BUFFER_ROW_BYTES // size)
            end = first + len(alike)
            ranges += [range(at, min(at + most, end)) for at in range(first, end, most)]
        return ranges

    @cached_property
    def max_buffer_row_bytes(self) -> int:
        """The bytes that one token takes in the largest of these KV cache buffers."""
        return max(len(r) * self.tensors[r.start].row_bytes for r in self.tensor_ranges)

    def num_arenas(self, num_slots: int) -> int:
        """Return how many copies ("arenas") of each KV cache buffer a batch of `num_slots` needs.

        The result is 1 if forward passes update the cache in place. It is 2 if a pass may read one
        copy and write the other.
        """
        # Recurrent layers keep their old state in a second copy, to return to if a draft token is
        # rejected. A batch of several sequences never uses drafts, so it needs only one copy.
        return 2 if self.is_double_buffered or (self.is_recurrent and num_slots == 1) else 1

    def rows_to_allocate(self, length: int, num_new: int = 1) -> int:
        """Return the size, in tokens, of a new KV cache buffer, including room to grow.

        The next forward pass adds `num_new` tokens, which brings the sequence to `length` tokens.
        """
        return self.retention.capacity(length, self.lookahead_rows, num_new)

    def max_rows(self, num_new: int = 1) -> int:
        """Return the most tokens that these layers' KV buffers ever need to hold.

        Sliding-window layers need about one window, plus the `num_new` tokens of a forward pass.
        Full-attention layers need up to the context length, or a huge number if none is set.
        """
        return self.retention.capacity(_ENDLESS, 0, num_new)

    def bytes_to_allocate(self, length: int, num_new: int = 1) -> int:
        """Return the bytes to allocate for one sequence's KV cache in this group of layers.

        The next forward pass adds `num_new` tokens, which brings the sequence to `length` tokens.
        """
        return self.row_bytes * self.rows_to_allocate(length, num_new) * self.num_arenas(1)


class Block:
    """The KV cache buffers of a group of layers, such as the sliding-window layers.

    Each tensor is contiguous, with the shape `[num_slots, heads, capacity, head_size]`. `num_slots`
    is the batch size, and `capacity` is the number of tokens that fit.
    """

    def __init__(self, spec: GroupSpec, num_slots: int, capacity: int, is_compact: bool) -> None:
        self.spec, self.num_slots, self.capacity = spec, num_slots, capacity
        self.is_compact = is_compact  # It only stores data: never written again, nor given to ONNX.
        self.num_arenas = 1 if is_compact else spec.num_arenas(num_slots)
        self.buffers: dict[range, list[Buffer]] = {}  # By `spec.tensor_ranges`, then by arena.
        self.nbytes = 0  # Of those buffers.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # The caches that have a slot in it.
        # The pool keeps such a block for reuse, since it is pinned or in a captured graph.
        self.keep_as_spare = False
        self.is_checkpoint = False  # It belongs to a cache checkpoint, which forks may share.

    def allocate_buffer(self, memory: Memory, tensor_range: range) -> None:
        tensor = self.spec.tensors[tensor_range.start]
        rows = len(tensor_range) * self.num_slots * tensor.heads * self.capacity
        # Fused kernels read unused rows too (cuDNN loads whole tiles), and 0 times NaN is NaN.
        self.buffers[tensor_range] = [
            memory.allocate(rows, tensor.head_size, tensor.dtype, zeroed=not self.is_compact)
            for _ in range(self.num_arenas)
        ]
        self.nbytes += self.num_arenas * rows * self.buffers[tensor_range][0].row_bytes

    def release_buffer(self, tensor_range: range) -> None:
        self.nbytes -= sum(b.num_rows * b.row_bytes for b in self.buffers.pop(tensor_range))

    @cached_property
    def addresses(self) -> list[list[int]]:
        """The memory address of each KV cache tensor, as `addresses[copy][tensor]`.

        `copy` is 0 or 1 if the model reads one copy of the cache and writes another. It is always 0
        if the cache is only updated in place.
        """
        return [
            [
                buffer.address + index * buffer.num_rows // len(tensor_range) * buffer.row_bytes
                for tensor_range in self.spec.tensor_ranges
                for buffer in [self.buffers[tensor_range][arena]]
                for index in range(len(tensor_range))
            ]
            for arena in range(self.num_arenas)
        ]

    @cached_property
    def address_key(self) -> str:
        """A dictionary key that identifies these KV cache buffers by their memory addresses.

        The key is a string because Python caches a string's hash, so lookups are fast.
        """
        return str(self.addresses)


class RowLocation(NamedTuple):
    """Says where one sequence's keys and values lie, in buffers that a whole batch may share."""

    block: Block
    slot: int  # The sequence's batch index.
    arena: int  # Which copy of the buffers, if the graph's cache input and output are separate.
    start: int  # The position of the oldest token held.
    pitch: int  # The stride from one attention head to the next, in tokens.

    def tensor_rows(self, tensor_range: range, index: int, position: int) -> StridedRows:
        """Return where this sequence's data lies in one KV cache tensor, from token `position` on.

        One buffer may hold several tensors. For example, `tensor_range=range(4, 8)` selects the
        buffer that holds tensors 4 to 7, and `index=1` then selects tensor 5.
        """
        block, heads = self.block, self.block.spec.tensors[tensor_range.start].heads
        first = (index * block.num_slots * block.capacity + self.slot * self.pitch) * heads
        buffer = block.buffers[tensor_range][self.arena]
        return StridedRows(buffer, first + position - self.start, self.pitch)

    @property
    def has_even_pitch(self) -> bool:
        """Whether this sequence's attention heads are evenly spaced through a whole KV buffer.

        A buffer may hold several tensors, such as several layers' keys. With even spacing, a single
        strided copy can move them all.
        """
        # The step from one tensor's last head to the next tensor's first must equal `pitch`. Other
        # sequences' slots, or unused rows at a tensor's end, make it longer.
        return self.pitch == self.block.num_slots * self.block.capacity


def copy_positions(
    memory: Memory, source: RowLocation, destination: RowLocation, end: int, tensor_range: range
) -> None:
    """Copy the cached keys and values of token positions `destination.start` to `end - 1`.

    Only the KV cache tensors whose indices are in `tensor_range` are copied. Those tensors must
    share one buffer.
    """
    if (count := end - destination.start) <= 0:
        return
    # A move towards the front of the same rows goes in pieces that cannot overlap.
    piece = destination.start - source.start if source[:3] == destination[:3] else count
    together = len(tensor_range) if source.has_even_pitch and destination.has_even_pitch else 1
    runs = together * source.block.spec.tensors[tensor_range.start].heads
    for index in range(0, len(tensor_range), together):
        for position in range(destination.start, end, piece):
            read = source.tensor_rows(tensor_range, index, position)
            written = destination.tensor_rows(tensor_range, index, position)
            memory.copy(read, written, min(piece, end - position), runs)
