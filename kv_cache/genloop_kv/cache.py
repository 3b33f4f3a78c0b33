"""One sequence's cache: its places in the pool, its length, and how to go back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from genloop_kv.block import Block, Place, copy_positions
from genloop_kv.checkpoint import Checkpoint, least_useful
from genloop_kv.pool import Pool

MAX_CHECKPOINTS = 16


@dataclass(frozen=True)
class CacheStats:
    """The memory of one sequence's KV cache, and the work that was done to manage it."""

    nbytes: int  # Held now in the buffers that the graph reads and writes.
    allocations: int  # Of such buffers, so far.
    moved_bytes: int  # Copied so far for growth, window moves, rewinds and batches.
    checkpoint_bytes: int  # Held now, besides, in copies of the window layers.


class View(NamedTuple):
    """What a step binds for one group."""

    block: Block
    past_arena: int
    present_arena: int
    past_rows: int
    present_rows: int


class Cache:
    """The KV cache of one sequence: a place in a block of the pool for each group of layers.

    It counts positions and knows nothing of tokens. A step is `reserve`, a forward call on the
    buffers that `views` gives, then `advance`.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.length = 0
        self.places: dict[int, Place] = {}
        self.checkpoints: list[Checkpoint] = []
        self._allocations = self._moved_bytes = 0
        pool.caches.add(self)

    def stats(self) -> CacheStats:
        return CacheStats(
            sum(place.block.nbytes // place.block.slots for place in list(self.places.values())),
            self._allocations,
            self._moved_bytes,
            sum(checkpoint.nbytes for checkpoint in self.checkpoints),
        )

    @property
    def is_batched(self) -> bool:
        return any(place.block.slots > 1 for place in self.places.values())

    def rows(self, group: int) -> int:
        """The rows in use in this group."""
        return self.length - self.places[group].start

    # Steps

    def reserve(self, new: int, expected_length: int = 0) -> None:
        """Make room for `new` tokens, in blocks of this sequence's own."""
        for group, spec in enumerate(self.pool.groups):
            place, start = self.places.get(group), self.start_before_step(group, new)
            needed = self.length + new
            # A group whose unused rows are read too is slower with more of them, so it is not
            # allocated ahead for the rest of a prompt.
            wanted = needed if spec.read_whole else max(needed, expected_length)
            if place is None or not self.fits(place.block, 1, wanted):
                self.move(group, self.take(group, 1, spec.allocation(wanted)), 0, start)
            elif start != place.start:
                self.move(group, place.block, 0, start)

    def views(self, new: int) -> tuple[View, ...]:
        views = []
        for group, spec in enumerate(self.pool.groups):
            block, _, arena, _, pitch = self.places[group]
            present_rows = pitch + new if spec.exact_rows else pitch
            views.append(View(block, arena, arena ^ spec.swap, pitch, present_rows))
        return tuple(views)

    def advance(self, new: int) -> None:
        """Record a forward call that succeeded."""
        length, places = self.length + new, {}
        for group, (block, slot, arena, start, pitch) in self.places.items():
            spec = block.spec
            start = spec.retention.start_after_step(start, length)
            places[group] = Place(
                block, slot, arena ^ spec.swap, start, pitch + new * spec.exact_rows
            )
        self.length, self.places = length, places

    # Going back

    def resume_point(self, length: int) -> int:
        """The greatest length, up to this one, that can be returned to without computing."""
        return self._best_source(length).length

    def rewind(self, length: int) -> int:
        """Go back to `resume_point(length)`, and return it. The caller recomputes the rest."""
        if length < self.length:
            self.copy_from(self, length)
        return self.length

    def copy_from(self, other: "Cache", length: int) -> None:
        """Become the first `other.resume_point(length)` tokens of `other`."""
        source = other._best_source(length)
        places = {**other.places, **source.places}
        kept = {c.length: c for old in other.checkpoints if (c := old.cut(source.length))}
        with self.changing():
            self.length = source.length
            self.checkpoints = [c for c in kept.values() if c.length]
            for group, place in places.items():
                start = place.start if self.length else 0
                if other is not self or place.block.compact:
                    self._adopt(group, place, start)
                elif place.block.spec.exact_rows or start != place.start:
                    self.move(group, place.block, place.slot, start)

    def checkpoint(self, byte_limit: int) -> None:
        """Copy the window layers aside, keeping all such copies within the limit."""
        windows = [g for g, s in enumerate(self.pool.groups) if not s.retention.keeps_all_rows]
        size = sum(self.pool.groups[g].row_bytes * self.rows(g) for g in windows)
        if not 0 < size <= byte_limit:
            return
        kept = [c for c in self.checkpoints if c.length < self.length]
        while len(kept) >= MAX_CHECKPOINTS or sum(c.nbytes for c in kept) + size > byte_limit:
            kept.remove(least_useful(kept))
        self.checkpoints = kept
        self.checkpoints = [*kept, Checkpoint(self.length, {g: self._compact(g) for g in windows})]

    def last_checkpoint(self, length: int) -> int:
        """The length of the latest checkpoint that a rewind to `length` would leave, or 0."""
        return max((c.length for old in self.checkpoints if (c := old.cut(length))), default=0)

    def _best_source(self, length: int) -> Checkpoint:
        if min(length, self.length) == 0:
            return Checkpoint(0, {})
        sources = (c.cut(length) for c in [Checkpoint(self.length, self.places), *self.checkpoints])
        return max(filter(None, sources), key=lambda c: c.length, default=Checkpoint(0, {}))

    # Storing

    def park(self) -> None:
        """Keep only the rows in use, and give the working blocks back to the pool."""
        if not self.length:
            self.clear()
        for group in [g for g, place in self.places.items() if not place.block.compact]:
            self._settle(group, self._compact(group))

    def export(self) -> Iterator[tuple[str, int, NDArray[Any]]]:
        """Each tensor's name, its first position, and its rows as `[heads, rows, head_size]`."""
        for group, spec in enumerate(self.pool.groups if self.length else ()):
            place = self._compact(group)
            for tensor, buffer in zip(spec.tensors, place.block.arenas[0], strict=True):
                values = self.pool.memory.read(buffer).reshape(tensor.heads, -1, tensor.head_size)
                yield tensor.name, place.start, values

    def load(self, length: int, saved: Mapping[str, tuple[int, NDArray[Any]]]) -> bool:
        """Take exported rows, unless they lack positions that this layout needs."""
        starts = []
        for spec in self.pool.groups:
            if any(tensor.name not in saved for tensor in spec.tensors):
                return False
            held = max(saved[tensor.name][0] for tensor in spec.tensors)
            start = max(held, length - spec.retention.capacity(length))
            start = spec.retention.start_after_step(start, length)
            if start < held or not spec.retention.can_resume(start, length):
                return False
            starts.append(start)
        self.clear()
        with self.changing():
            for group, (spec, start) in enumerate(zip(self.pool.groups, starts, strict=True)):
                block, _ = self.pool.take(spec, 1, length - start, compact=True)
                for tensor, buffer in zip(spec.tensors, block.arenas[0], strict=True):
                    first, values = saved[tensor.name]
                    self.pool.memory.write(buffer, values[:, start - first :])
                self._settle(group, Place(block, 0, 0, start, block.capacity))
            self.length = length
        return True

    def clear(self, poisoned: bool = False) -> None:
        """Hold nothing. Blocks that may hold non-finite rows are never used again, by anyone."""
        self.length, self.checkpoints = 0, []
        places, self.places = self.places, {}
        for place in places.values():
            place.block.worth_keeping &= not poisoned
            self.pool.leave(place.block, self)
            for neighbour in list(place.block.tenants) if poisoned else ():
                neighbour.clear()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A change cut short leaves an empty cache, never a wrong one."""
        try:
            yield
        except BaseException:
            self.clear()
            raise

    # Placement, which batches use too

    def start_before_step(self, group: int, new: int) -> int:
        start = self.places[group].start if group in self.places else 0
        return self.pool.groups[group].retention.start_before_step(start, self.length, new)

    @staticmethod
    def fits(block: Block, sequences: int, length: int) -> bool:
        """Whether a block is large enough, and not so large that it should be given back."""
        spec = block.spec
        return (
            not block.compact
            and spec.retention.capacity(length) <= block.capacity <= 2 * spec.allocation(length)
            and sequences <= block.slots < 3 * sequences - 1
        )

    def take(self, group: int, slots: int, capacity: int) -> Block:
        block, allocations = self.pool.take(self.pool.groups[group], slots, capacity)
        self._allocations += allocations
        return block

    def move(
        self, group: int, block: Block, slot: int, start: int, source: Place | None = None
    ) -> None:
        """Put positions from `start` on at the front of a slot."""
        current = self.places.get(group)
        arena = current.arena ^ block.spec.swap if current and current.block is block else 0
        pitch = self.length - start if block.spec.exact_rows else block.capacity
        target = Place(block, slot, arena, start, pitch)
        with self.changing():
            if source := source or current:
                self._moved_bytes += copy_positions(self.pool.memory, source, target, self.length)
            self._settle(group, target)

    def _adopt(self, group: int, source: Place, start: int) -> None:
        current = self.places.get(group)
        if current and self.fits(current.block, 1, self.length):
            block = current.block
        else:
            block = self.take(group, 1, source.block.spec.allocation(self.length))
        self.move(group, block, 0, start, source)

    def _settle(self, group: int, place: Place) -> None:
        previous = self.places.get(group)
        place.block.tenants.add(self)
        self.places[group] = place
        if previous and previous.block is not place.block:
            self.pool.leave(previous.block, self)

    def _compact(self, group: int) -> Place:
        source, rows = self.places[group], self.rows(group)
        block, _ = self.pool.take(source.block.spec, 1, rows, compact=True)
        target = Place(block, 0, 0, source.start, rows)
        copy_positions(self.pool.memory, source, target, self.length)
        return target
