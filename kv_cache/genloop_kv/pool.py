"""Allocates a model's KV cache buffers within a memory limit, evicting to make room."""

import weakref
from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING

from genloop_kv.block import Block, GroupSpec, TensorSpec
from genloop_kv.checkpoint import checkpoint_to_evict
from genloop_kv.memory import Buffer, Memory

if TYPE_CHECKING:
    from genloop_kv.cache import SequenceCache


class CacheTooLargeError(MemoryError):
    """The cache needs more bytes than are free, even after every eviction."""

    __module__ = "genloop_kv"  # The name under which tracebacks show it.

    def __init__(self, needed_bytes: int, free_bytes: int) -> None:
        super().__init__(needed_bytes, free_bytes)  # Unpickling calls the class with these.
        self.needed_bytes, self.free_bytes = needed_bytes, free_bytes

    def __str__(self) -> str:
        return f"{self.needed_bytes} bytes are needed and {self.free_bytes} are free"


def bytes_needed(groups: Sequence[GroupSpec], length: int) -> int:
    """Return the bytes of KV cache that a sequence of `length` tokens needs.

    The total counts the largest buffer twice. A cache grows one buffer at a time, and briefly holds
    both the old buffer and its replacement.
    """
    sizes = [(group, group.retention.capacity(length) * group.num_arenas(1)) for group in groups]
    resizing = max(group.max_buffer_row_bytes * rows for group, rows in sizes)
    return resizing + sum(group.row_bytes * rows for group, rows in sizes)


def max_length_within(groups: Sequence[GroupSpec], nbytes: int, context_length: int) -> int:
    """Return the length of the longest sequence whose cache fits in `nbytes`."""
    lengths = range(1, context_length + 1)
    return bisect_right(lengths, nbytes, key=lambda length: bytes_needed(groups, length))


class BlockPool:
    """Allocates the KV cache buffers for all of one model's sequences.

    Released buffers may be kept for reuse. The pool is not thread-safe.
    """

    def __init__(
        self,
        groups: Sequence[GroupSpec],
        memory: Memory,
        max_spare_bytes: int = 0,
        max_bytes: int | None = None,
    ) -> None:
        """Create a pool of KV cache buffers.

        `max_bytes` caps the total bytes of all buffers. `max_spare_bytes` caps the bytes of the
        unused buffers that are kept for reuse.
        """
        self.groups, self.memory = tuple(groups), memory
        self.max_spare_bytes, self.max_bytes = max_spare_bytes, max_bytes
        self.caches: weakref.WeakSet[SequenceCache] = weakref.WeakSet()
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._spares: list[Block] = []
        self._draft_pools: list[BlockPool] = []
        self._zeros: dict[tuple[int, str], Buffer] = {}

    def share_limit_with(self, draft_pool: "BlockPool") -> None:
        """Put a draft model's KV caches under the same memory limit as the target model's caches.

        Call this on the target model's pool, which may then evict draft caches to free memory.
        """
        draft_pool.max_bytes, draft_pool._blocks = self.max_bytes, self._blocks
        self._draft_pools.append(draft_pool)

    @property
    def spare_bytes(self) -> int:
        return sum(block.nbytes for block in self._spares)

    @property
    def held_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def bytes_to_allocate(self, length: int, num_new: int = 1) -> int:
        """Return the total bytes of a new KV cache for a sequence about to have `length` tokens."""
        return sum(group.bytes_to_allocate(length, num_new) for group in self.groups)

    def free_bytes(self) -> int | None:
        """Return the bytes that can be allocated without evicting anything, or None if unknown."""
        free = self.memory.free_bytes()
        if self.max_bytes is None:
            return free
        allowed = self.max_bytes - self.held_bytes
        return allowed if free is None else min(free, allowed)

    def has_room(self, nbytes: int) -> bool:
        return (free := self.free_bytes()) is None or nbytes <= free

    def max_bytes_for(self, caches: Sequence[object]) -> int | None:
        """Return how many bytes `caches` could grow to in total, or None if that is unknown.

        The result assumes that everything evictable, such as the prefix cache, is evicted for them.
        """
        if (free := self.free_bytes()) is None:
            return None
        others = (c for c in self.caches if c.idle_since is None and c not in caches)
        return free + self.held_bytes - sum(cache.stats().nbytes for cache in others)

    def ensure_free(self, nbytes: int) -> None:
        """Evict cached data until `nbytes` bytes are free, or raise CacheTooLargeError.

        Call this before allocating, instead of relying on the allocator's out-of-memory error.
        Where the CPU and GPU share memory, an oversized allocation does not fail cleanly.
        """
        while (free := self.free_bytes()) is not None and nbytes > free:
            if not self.evict_one():
                raise CacheTooLargeError(nbytes, free)

    def evict_one(self) -> bool:
        """Evict one item to free memory, or return False if nothing is left to evict.

        The cheapest to lose goes first: unused buffers, then KV cache snapshots, then the caches of
        idle sequences, and then the caches of draft models.
        """
        if self._spares:
            del self._spares[0]
        elif holders := [cache for cache in self.caches if cache.checkpoints]:
            cache = max(holders, key=lambda cache: len(cache.checkpoints))
            dropped = checkpoint_to_evict(cache.checkpoints)
            cache.checkpoints = [kept for kept in cache.checkpoints if kept is not dropped]
        elif idle := [c for c in self.caches if c.idle_since is not None and c.locations]:
            min(idle, key=lambda cache: cache.idle_since or 0).clear()
        elif drafting := [c for pool in self._draft_pools for c in pool.caches if c.locations]:
            drafting[0].clear()
        else:
            return any(pool.evict_one() for pool in self._draft_pools)
        return True

    def evict_all(self) -> None:
        while self.evict_one():
            pass

    def take_spare(self, spec: GroupSpec, num_slots: int, capacity: int) -> Block | None:
        """Take released KV cache buffers for reuse, or return None if none match.

        They must have room for exactly `num_slots` sequences of `capacity` tokens each.
        """
        for block in reversed(self._spares):
            if block.spec is spec and (block.num_slots, block.capacity) == (num_slots, capacity):
                self._spares.remove(block)
                return block
        return None

    def allocate_block(
        self, spec: GroupSpec, num_slots: int, capacity: int, is_compact: bool = False
    ) -> Block:
        """Allocate a `Block` of KV buffers for `num_slots` sequences of `capacity` tokens each.

        If memory is short, this evicts data such as cached prefixes. If `is_compact` is true, the
        block is only for storage, so it is neither zeroed nor double-buffered.
        """
        block = self.new_unallocated_block(spec, num_slots, capacity, is_compact)
        self.ensure_free(spec.row_bytes * num_slots * capacity * block.num_arenas)
        for tensor_range in spec.tensor_ranges:
            block.allocate_buffer(self.memory, tensor_range)
        return block

    def new_unallocated_block(
        self, spec: GroupSpec, num_slots: int, capacity: int, is_compact: bool
    ) -> Block:
        """Create a `Block` (a set of KV cache buffers) that has no memory yet.

        The caller makes room with `ensure_free`, and then calls `Block.allocate_buffer` for each
        buffer. The arguments are as in `allocate_block`.
        """
        self._blocks.add(block := Block(spec, num_slots, capacity, is_compact))
        return block

    def zero_row(self, tensor: TensorSpec) -> Buffer:
        """Return a shared vector of `tensor.head_size` zeros, of the tensor's type.

        An empty sequence's recurrent state is initialised by copying this vector.
        """
        if (key := (tensor.head_size, tensor.dtype)) not in self._zeros:
            self._zeros[key] = self.memory.allocate(1, *key, zeroed=True)
        return self._zeros[key]

    def release_block(self, block: Block, cache: object) -> None:
        """Record that one sequence's `cache` has stopped using `block`, a set of KV cache buffers.

        The pool keeps an unused block for reuse if `block.keep_as_spare` is set.
        """
        if cache not in block.users:
            return
        block.users.discard(cache)
        if block.keep_as_spare and not block.users:
            self._spares.append(block)
            while self.spare_bytes > self.max_spare_bytes:
                del self._spares[0]

    def close(self) -> None:
        for cache in list(self.caches):
            cache.clear()
        self._spares.clear()
        self._zeros.clear()
