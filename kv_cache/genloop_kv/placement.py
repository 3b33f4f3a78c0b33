"""Tracks which buffers hold one sequence's KV cache, and moves rows between buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

from genloop_kv.block import Block, Place, copy_positions
from genloop_kv.memory import Rows
from genloop_kv.pool import Pool, bytes_needed
from genloop_kv.storing import compact, room_to_transfer, transfer

_MOST_PIECES = 32  # Of a move within a block. One that needs more goes to a new block instead.


class Placement:
    """Tracks a sequence's length and the location of its KV cache rows, as a base for `Cache`.

    `places` has one location for each group of layers, such as the sliding-window layers.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.length = 0
        self.places: dict[int, Place] = {}
        self._allocations = self._moved_bytes = 0

    @property
    def is_batched(self) -> bool:
        return any(place.block.slots > 1 for place in self.places.values())

    def rows(self, group: int) -> int:
        """Return how many cache rows are in use in the layer group with index `group`."""
        return self.length - self.places[group].start

    def clear(self, poisoned: bool = False) -> None:
        """Empty the cache, and return the cache's buffers to the pool.

        `poisoned` means that the buffers may hold NaN or infinity. Poisoned buffers are never
        reused, and any other cache that shares them is emptied too.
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
        """Empty the cache if the `with` block raises an exception.

        This ensures that a partly applied change is never read.
        """
        try:
            yield
        except BaseException:
            self.clear()
            raise

    def start_before_step(self, group: int, new: int) -> int:
        """Return the oldest position that remains after making room for `new` tokens.

        `group` is the index of a group of layers, such as the sliding-window layers.
        """
        start = self.places[group].start if group in self.places else 0
        return self.pool.groups[group].retention.start_before_step(start, self.length, new)

    @staticmethod
    def fits(block: Block, sequences: int, length: int, new: int = 1) -> bool:
        """Return whether a block of cache buffers is a suitable size for a step.

        The step adds `new` tokens to each of `sequences` sequences, and the longest ends at
        `length`. A block is unsuitable if it is too small or wastefully large.
        """
        spec = block.spec
        most = min(2 * spec.allocation(length, new), spec.most_rows(new))
        return (
            not block.compact
            and spec.retention.capacity(length, 0, new) <= block.capacity <= most
            and sequences <= block.slots <= sequences + sequences // 2
        )

    def take(self, group: int, slots: int, capacity: int) -> Block:
        """Get a block of cache buffers for the layer group with index `group`.

        The block holds `slots` sequences of `capacity` rows each. A spare block from the pool is
        reused if one matches. Otherwise a new block is allocated.
        """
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
        """Move a layer group's cache rows to the front of a batch slot in `block`.

        Positions before `start` are dropped. The rows are read from `source`, which defaults to
        their current location. `arena` selects the copy to write if `block` is double-buffered.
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
        """Ensure that a layer group has unshared cache buffers large enough for a step.

        The step adds `new` tokens and ends at `length`. If `is_answer_next` is true, decoding
        follows the step, so any new buffers may get extra rows for the completion.
        """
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
        """Return how many cache rows to allocate for a layer group.

        The rows suffice for a step that adds `new` tokens and ends at `length`. If `is_answer_next`
        is true, decoding follows the step. Extra rows are then included for the completion, memory
        permitting.
        """
        spec = self.pool.groups[group]
        least, ample = spec.retention.capacity(length, 0, new), spec.allocation(length, new)
        if least == ample or not is_answer_next:
            return least
        room = self.pool.room_for([self])
        needed = bytes_needed(self.pool.groups, length + spec.ahead)
        return ample if room is None or needed <= room else least

    def _relocate(self, group: int, capacity: int, start: int, is_compact: bool = False) -> None:
        """Move a layer group's cache rows to different buffers, with room for `capacity` rows.

        Positions before `start` are dropped. `is_compact` asks for storage-only buffers, which no
        step can use. If nothing else needs the old buffers, each old buffer is freed as soon as it
        is copied.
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
        """Return whether this sequence is the only user of a block of cache buffers.

        A checkpoint counts as another user.
        """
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
        """Copy a layer group's rows into this cache, from another cache or a checkpoint.

        Copying begins at position `start`. Rows that are too old for the group's buffers to hold
        are skipped.
        """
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
