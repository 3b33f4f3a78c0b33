"""A model's buffers: handing blocks out, keeping useful ones, and refusing what cannot fit."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from genloop_kv.block import Block, GroupSpec, TensorSpec
from genloop_kv.memory import Buffer, Memory


class CacheTooLargeError(MemoryError):
    __module__ = "genloop_kv"  # The name under which tracebacks show it.

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)  # Unpickling calls the class with these arguments.
        self.needed, self.free = needed, free

    def __str__(self) -> str:
        return f"{self.needed} bytes are needed and {self.free} are free"


class Pool:
    """Allocates the blocks of one model's caches, and keeps spare ones that are worth reusing.

    It is not thread-safe: the caller serialises everything that touches one pool.
    """

    def __init__(self, groups: Sequence[GroupSpec], memory: Memory, spare_limit: int = 0) -> None:
        self.groups, self.memory, self.spare_limit = tuple(groups), memory, spare_limit
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()
        # Asked to give up something idle when memory is short; says whether it did.
        self.reclaim: Callable[[], bool] = lambda: False
        self._spares: list[Block] = []
        self._zeros: dict[tuple[int, str], Buffer] = {}

    @property
    def spare_bytes(self) -> int:
        return sum(block.nbytes for block in self._spares)

    def nbytes(self, length: int) -> int:
        """What one sequence of this length holds."""
        return sum(group.nbytes(length) for group in self.groups)

    def require(self, nbytes: int) -> None:
        """Make room, or refuse before allocating: unified memory does not fail gracefully."""
        while (free := self.memory.free_bytes()) is not None and nbytes > free:
            if self._spares:
                del self._spares[0]
            elif not self.reclaim():
                raise CacheTooLargeError(nbytes, free)

    def take(
        self, spec: GroupSpec, slots: int, capacity: int, compact: bool = False
    ) -> tuple[Block, int]:
        """A block, and the number of buffers that had to be allocated for it."""
        for block in reversed([] if compact else self._spares):
            if block.spec is spec and (block.slots, block.capacity) == (slots, capacity):
                self._spares.remove(block)
                return block, 0
        self.require(spec.row_bytes * slots * capacity * (1 if compact else spec.arenas(slots)))
        block = Block(spec, self.memory, slots, capacity, compact)
        return block, sum(map(len, block.arenas))

    def zeros(self, tensor: TensorSpec) -> Buffer:
        """One row of zeros for such a tensor, to copy from."""
        if (key := (tensor.head_size, tensor.dtype)) not in self._zeros:
            self._zeros[key] = self.memory.allocate(1, *key, zeroed=True)
        return self._zeros[key]

    def leave(self, block: Block, tenant: object) -> None:
        if tenant not in block.tenants:
            return
        block.tenants.discard(tenant)
        if block.worth_keeping and not block.tenants:
            self._spares.append(block)
            while self.spare_bytes > self.spare_limit:
                del self._spares[0]

    def close(self) -> None:
        for cache in list(self.caches):
            cache.clear()
        self._spares.clear()
        self._zeros.clear()
        self.reclaim = lambda: False
