"""Tracks where one sequence's rows lie, and moves them within a block or to another."""

from collections.abc import Iterator
from contextlib import contextmanager

from genloop_kv.block import Block, Place, copy_positions
from genloop_kv.memory import Rows
from genloop_kv.pool import Pool, bytes_needed
from genloop_kv.storing import compact, room_to_transfer, transfer

_MOST_PIECES = 32  # Of a move within a block. One that needs more goes to a new block instead.


class Placement:
    """The base of `Cache`: a sequence's length, and where its rows lie in each group of layers."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.length = 0
        self.places: dict[int, Place] = {}
        self._allocations = self._moved_bytes = 0

    @property
    def is_batched(self) -> bool:
        return any(place.block.slots > 1 for place in self.places.values())

    def rows(self, group: int) -> int:
        """Return how many rows of this group are in use."""
        return self.length - self.places[group].start

    def clear(self, poisoned: bool = False) -> None:
        """Empty the cache, and give its blocks back to the pool.

        `poisoned` says that the blocks may hold NaN or infinity. Such blocks are never reused, and
        the caches of other sequences that share them are emptied too.
        """
        self.length = 0
        places, self.places = self.places, {}
        for place in places.values():
            place.block.worth_keeping &= not poisoned
            self.pool.leave(place.block, self)
            for neighbour in list(place.block.users) if poisoned else ():
                neighbour.clear()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Empty the cache if the body raises, so that a half-made change is never read."""
        try:
            yield
        except BaseException:
            self.clear()
            raise

    def start_before_step(self, group: int, new: int) -> int:
        """Return the oldest position that a group keeps after making room for `new` tokens."""
        start = self.places[group].start if group in self.places else 0
        return self.pool.groups[group].retention.start_before_step(start, self.length, new)

    @staticmethod
    def fits(block: Block, sequences: int, length: int, new: int = 1) -> bool:
        """Return whether a block is large enough for this step, without being wastefully large."""
        spec = block.spec
        most = min(2 * spec.allocation(length, new), spec.most_rows(new))
        return (
            not block.compact
            and spec.retention.capacity(length, 0, new) <= block.capacity <= most
            and sequences <= block.slots <= sequences + sequences // 2
        )

    def take(self, group: int, slots: int, capacity: int) -> Block:
        """Return a block of this size for a group: a spare from the pool, or else a new one."""
        spec = self.pool.groups[group]
        if not (block := self.pool.spare(spec, slots, capacity)):
            block = self.pool.take(spec, slots, capacity)
            self._allocations += len(spec.tensors) * block.arenas
        return block

    def move(
        self,
        group: int,
        block: Block,
        slot: int,
        start: int,
        source: Place | None = None,
        arena: int | None = None,
    ) -> None:
        """Move a group's rows, from position `start` on, to the front of a slot in `block`.

        The rows are read from `source`, or by default from the group's current place.
        """
        current = self.places.get(group)
        if arena is None:
            arena = current.arena ^ block.spec.swap if current and current.block is block else 0
        target = self._place_in(block, slot, arena, start)
        with self.changing():
            if start < 0:
                self._zero(target)
            elif source := source or current:
                for part in block.spec.parts:
                    copy_positions(self.pool.memory, source, target, self.length, part)
                self._moved_bytes += (self.length - start) * block.spec.row_bytes
            self._set_place(group, target)

    def _ensure_room(self, group: int, length: int, new: int, is_answer_next: bool = True) -> None:
        """Give a group an unshared block in which a step of `new` tokens can end at `length`."""
        place, start = self.places.get(group), self.start_before_step(group, new)
        if place and self.fits(place.block, 1, length, new):
            if start == place.start:
                return
            is_quick = self.length - start <= _MOST_PIECES * abs(start - place.start)
            if is_quick or place.block.spec.swap:
                self.move(group, place.block, 0, start)
                return
        self._relocate(group, self._capacity(group, length, new, is_answer_next), start)

    def _capacity(self, group: int, length: int, new: int = 1, is_answer_next: bool = True) -> int:
        """Return the rows to allocate, with extra for future output tokens if memory allows."""
        spec = self.pool.groups[group]
        least, ample = spec.retention.capacity(length, 0, new), spec.allocation(length, new)
        if least == ample or not is_answer_next:
            return least
        room = self.pool.room_for([self])
        needed = bytes_needed(self.pool.groups, length + spec.ahead)
        return ample if room is None or needed <= room else least

    def _relocate(self, group: int, capacity: int, start: int, is_compact: bool = False) -> None:
        """Move a group's rows to another block, of `capacity` rows.

        If nothing else needs the old block, each of its buffers is freed as soon as it is copied.
        """
        spec, source = self.pool.groups[group], self.places.get(group)
        if not is_compact and (spare := self.pool.spare(spec, 1, capacity)):
            self.move(group, spare, 0, start)
            return
        block = self.pool.unallocated(spec, 1, capacity, is_compact)
        whole = spec.row_bytes * capacity * block.arenas
        is_kept = source and source.block.worth_keeping and self.pool.has_room(whole)
        if source and start >= 0 and self._owns(source.block) and not is_kept:
            self.pool.require(room_to_transfer(source.block, block))
            with self.changing():
                target = self._place_in(block, 0, 0, start)
                transfer(self.pool, source, target, self.length)
                self._set_place(group, target)
            if not is_compact:
                self._allocations += len(spec.tensors) * block.arenas
                self._moved_bytes += (self.length - start) * spec.row_bytes
        elif source and is_compact:
            self._set_place(group, compact(self.pool, source, start, self.length))
        else:
            self.move(group, self.take(group, 1, capacity), 0, start)

    def _owns(self, block: Block) -> bool:
        """Return whether no other sequence or checkpoint refers to the block's rows."""
        return not block.is_checkpoint and len(block.users) == 1

    def _place_in(self, block: Block, slot: int, arena: int, start: int) -> Place:
        pitch = self.length - start if block.spec.exact_rows else block.capacity
        return Place(block, slot, arena, start, pitch)

    def _zero(self, state: Place) -> None:
        for part in state.block.spec.parts:
            zeros = Rows(self.pool.zeros(state.block.spec.tensors[part.start]), 0, 1)
            for index in range(len(part)):
                self.pool.memory.copy(zeros, state.rows(part, index, -1), 1, 1)

    def _copy_in(self, group: int, source: Place, start: int) -> None:
        """Copy a group's rows from another cache or a checkpoint, skipping any too old to keep."""
        spec, current = source.block.spec, self.places.get(group)
        start = max(start, self.length - spec.most_rows())
        if current and self.fits(current.block, 1, self.length):
            block = current.block
        else:
            block = self.take(group, 1, self._capacity(group, self.length))
        self.move(group, block, 0, start, source)

    def _set_place(self, group: int, place: Place) -> None:
        previous = self.places.get(group)
        place.block.users.add(self)
        self.places[group] = place
        if previous and previous.block is not place.block:
            self.pool.leave(previous.block, self)
