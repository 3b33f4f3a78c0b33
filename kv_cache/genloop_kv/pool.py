"""Allocates a model's KV cache buffers within a memory limit, evicting to make room."""

import weakref
from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING

from genloop_kv.block import Block, GroupSpec, TensorSpec
from genloop_kv.checkpoint import least_useful
from genloop_kv.memory import Buffer, Memory

if TYPE_CHECKING:
    from genloop_kv.cache import Cache


class CacheTooLargeError(MemoryError):
    """The cache needs more bytes than are free, even after every eviction."""

    __module__ = "genloop_kv"  # The name under which tracebacks show it.

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)  # Unpickling calls the class with these arguments.
        self.needed, self.free = needed, free

    def __str__(self) -> str:
        return f"{self.needed} bytes are needed and {self.free} are free"


def bytes_needed(groups: Sequence[GroupSpec], length: int) -> int:
    """Return the bytes of KV cache that a sequence of `length` tokens needs.

    The total includes headroom to resize one buffer.
    """
    sizes = [(group, group.retention.capacity(length) * group.arenas(1)) for group in groups]
    resizing = max(group.part_row_bytes * rows for group, rows in sizes)
    return resizing + sum(group.row_bytes * rows for group, rows in sizes)


def longest_within(groups: Sequence[GroupSpec], nbytes: int, context_length: int) -> int:
    """Return the length of the longest sequence whose cache fits in `nbytes`."""
    lengths = range(1, context_length + 1)
    return bisect_right(lengths, nbytes, key=lambda length: bytes_needed(groups, length))


class Pool:
    """Allocates the KV cache buffers for all of one model's sequences.

    Buffers come in sets called blocks. Unused blocks that are worth reusing are kept as spares. A
    pool is not thread-safe, so the caller must serialise all access.
    """

    def __init__(
        self,
        groups: Sequence[GroupSpec],
        memory: Memory,
        spare_limit: int = 0,
        limit: int | None = None,
    ) -> None:
        """Create a pool of KV cache buffers.

        `limit` caps the total bytes of all buffers. `spare_limit` caps the bytes of the unused
        buffers that are kept for reuse.
        """
        self.groups, self.memory = tuple(groups), memory
        self.spare_limit, self.limit = spare_limit, limit
        self.caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._spares: list[Block] = []
        self._guests: list[Pool] = []
        self._zeros: dict[tuple[int, str], Buffer] = {}

    def host(self, guest: "Pool") -> None:
        """Count another pool's memory against this pool's limit.

        `guest` is typically a draft model's pool. This pool may empty the guest's caches to make
        room.
        """
        guest.limit, guest._blocks = self.limit, self._blocks
        self._guests.append(guest)

    @property
    def spare_bytes(self) -> int:
        return sum(block.nbytes for block in self._spares)

    @property
    def held_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def nbytes(self, length: int, new: int = 1) -> int:
        """Return the bytes to allocate when a step adds `new` tokens, for `length` in all."""
        return sum(group.nbytes(length, new) for group in self.groups)

    def free_bytes(self) -> int | None:
        """Return the bytes that can be allocated without evicting anything, or None if unknown."""
        free = self.memory.free_bytes()
        if self.limit is None:
            return free
        allowed = self.limit - self.held_bytes
        return allowed if free is None else min(free, allowed)

    def has_room(self, nbytes: int) -> bool:
        return (free := self.free_bytes()) is None or nbytes <= free

    def room_for(self, caches: Sequence[object]) -> int | None:
        """Return the most bytes that `caches` could occupy after every possible eviction.

        The total includes the bytes that `caches` hold now. Return None if the amount of free
        memory is unknown.
        """
        if (free := self.free_bytes()) is None:
            return None
        others = (c for c in self.caches if c.idle_since is None and c not in caches)
        return free + self.held_bytes - sum(cache.stats().nbytes for cache in others)

    def require(self, nbytes: int) -> None:
        """Evict cached data until `nbytes` bytes are free, or raise CacheTooLargeError.

        Call this before allocating. If the device has unified memory, an allocation that is too
        large does not fail cleanly.
        """
        while (free := self.free_bytes()) is not None and nbytes > free:
            if not self.give_way():
                raise CacheTooLargeError(nbytes, free)

    def give_way(self) -> bool:
        """Evict one item to free memory.

        Items go in order of how cheap they are to lose: spare buffers, checkpoints, idle caches,
        and then the caches of guest pools, such as a draft model's pool. Return False if nothing is
        left to evict.
        """
        if self._spares:
            del self._spares[0]
        elif holders := [cache for cache in self.caches if cache.checkpoints]:
            cache = max(holders, key=lambda cache: len(cache.checkpoints))
            dropped = least_useful(cache.checkpoints)
            cache.checkpoints = [kept for kept in cache.checkpoints if kept is not dropped]
        elif idle := [c for c in self.caches if c.idle_since is not None and c.places]:
            min(idle, key=lambda cache: cache.idle_since or 0).clear()
        elif drafting := [c for guest in self._guests for c in guest.caches if c.places]:
            drafting[0].clear()
        else:
            return any(guest.give_way() for guest in self._guests)
        return True

    def give_way_wholly(self) -> None:
        while self.give_way():
            pass

    def spare(self, spec: GroupSpec, slots: int, capacity: int) -> Block | None:
        """Take an unused block of cache buffers from the pool's spares.

        The block must hold exactly `slots` sequences of `capacity` rows each. Return None if no
        spare block matches.
        """
        for block in reversed(self._spares):
            if block.spec is spec and (block.slots, block.capacity) == (slots, capacity):
                self._spares.remove(block)
                return block
        return None

    def take(self, spec: GroupSpec, slots: int, capacity: int, compact: bool = False) -> Block:
        """Allocate a block of cache buffers for `slots` sequences of `capacity` rows each.

        Other cached data is evicted if memory is short. A `compact` block is only for storage, and
        no step can use it.
        """
        block = self.unallocated(spec, slots, capacity, compact)
        self.require(spec.row_bytes * slots * capacity * block.arenas)
        for part in spec.parts:
            block.allocate(self.memory, part)
        return block

    def unallocated(self, spec: GroupSpec, slots: int, capacity: int, compact: bool) -> Block:
        """Create a cache `Block` without allocating its buffers.

        The block is sized for `slots` sequences of `capacity` rows each. A `compact` block is only
        for storage. The caller must call `require` to make room before allocating the buffers.
        """
        self._blocks.add(block := Block(spec, slots, capacity, compact))
        return block

    def zeros(self, tensor: TensorSpec) -> Buffer:
        """Return a shared row of zeros of this tensor's width and type.

        An empty sequence's recurrent state is initialised by copying this row.
        """
        if (key := (tensor.head_size, tensor.dtype)) not in self._zeros:
            self._zeros[key] = self.memory.allocate(1, *key, zeroed=True)
        return self._zeros[key]

    def leave(self, block: Block, user: object) -> None:
        """Record that the cache `user` no longer uses a block of buffers.

        A block with no users left is kept for reuse if its `worth_keeping` flag is set.
        """
        if user not in block.users:
            return
        block.users.discard(user)
        if block.worth_keeping and not block.users:
            self._spares.append(block)
            while self.spare_bytes > self.spare_limit:
                del self._spares[0]

    def close(self) -> None:
        for cache in list(self.caches):
            cache.clear()
        self._spares.clear()
        self._zeros.clear()
