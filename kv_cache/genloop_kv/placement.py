"""Tracks which buffers hold one sequence's KV cache, and moves the cache between buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

from genloop_kv.block import Block, RowLocation, copy_positions
from genloop_kv.memory import StridedRows
from genloop_kv.pool import BlockPool, bytes_needed
from genloop_kv.storing import copy_to_compact_block, transfer_peak_bytes, transfer_rows

_MAX_COPIES_PER_MOVE = 32  # Within a block. A move that needs more goes to a new block instead.


class CacheStorage:
    """The base class of `SequenceCache`, which tracks the buffers of one sequence's KV cache.

    Layers are grouped by kind, such as full-attention or sliding-window, and each group has its own
    buffers. In the methods, `group` is an index into `pool.groups`.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.length = 0
        self.locations: dict[int, RowLocation] = {}
        self._allocations = self._moved_bytes = 0

    @property
    def is_batched(self) -> bool:
        return any(location.block.num_slots > 1 for location in self.locations.values())

    def num_rows(self, group: int) -> int:
        """Return the number of tokens that are cached for the layers in `pool.groups[group]`."""
        return self.length - self.locations[group].start

    def clear(self, poisoned: bool = False) -> None:
        """Empty the cache, and return the cache's buffers to the pool.

        Set `poisoned` if the buffers may hold NaN or infinity, so that they are freed and never
        reused. If a batch shares those buffers, the caches of all its sequences are then emptied.
        """
        self.length = 0
        locations, self.locations = self.locations, {}
        for location in locations.values():
            location.block.keep_as_spare &= not poisoned
            self.pool.release_block(location.block, self)
            for neighbour in list(location.block.users) if poisoned else ():
                neighbour.clear()

    @contextmanager
    def clear_on_error(self) -> Iterator[None]:
        """Empty the cache if the `with` block raises, so that a partial change is never read."""
        try:
            yield
        except BaseException:
            self.clear()
            raise

    def start_before_step(self, group: int, num_new: int) -> int:
        """Return the position of the oldest token that must stay cached when new tokens arrive.

        The answer is for the layers in `pool.groups[group]`. It is 0 for full attention. A sliding
        window may drop old tokens to make room for the `num_new` new ones.
        """
        start = self.locations[group].start if group in self.locations else 0
        return self.pool.groups[group].retention.start_before_step(start, self.length, num_new)

    @staticmethod
    def is_right_size(block: Block, num_sequences: int, length: int, num_new: int = 1) -> bool:
        """Return whether the KV buffers in `block` fit a batch without wasting much memory.

        `length` is the longest sequence's length, including the next forward pass's `num_new`
        tokens.
        """
        spec = block.spec
        most = min(2 * spec.rows_to_allocate(length, num_new), spec.max_rows(num_new))
        return (
            not block.is_compact
            and spec.retention.capacity(length, 0, num_new) <= block.capacity <= most
            and num_sequences <= block.num_slots <= num_sequences + num_sequences // 2
        )

    def acquire_block(self, group: int, num_slots: int, capacity: int) -> Block:
        """Allocate or reuse a `Block` of KV buffers for the layers in `pool.groups[group]`.

        The block has room for `num_slots` sequences of `capacity` tokens each.
        """
        spec = self.pool.groups[group]
        if not (block := self.pool.take_spare(spec, num_slots, capacity)):
            block = self.pool.allocate_block(spec, num_slots, capacity)
            self._allocations += len(spec.tensors) * block.num_arenas
        return block

    def move_rows(
        self,
        group: int,
        block: Block,
        slot: int,
        start: int,
        source: RowLocation | None = None,
        arena: int | None = None,
    ) -> None:
        """Move this sequence's KV cache into the buffers of `block`, at batch index `slot`.

        Only the layers in `pool.groups[group]` move, and tokens before position `start` are
        dropped. Pass `source` to take the data from elsewhere, such as a snapshot. If `block` has
        two copies of each buffer, `arena` (0 or 1) chooses the copy to fill.
        """
        current = self.locations.get(group)
        if arena is None:
            swaps = block.spec.is_double_buffered
            arena = current.arena ^ swaps if current and current.block is block else 0
        destination = self._location_in(block, slot, arena, start)
        with self.clear_on_error():
            if start < 0:
                self._zero_state(destination)
            elif source := source or current:
                for tensor_range in block.spec.tensor_ranges:
                    copy_positions(self.pool.memory, source, destination, self.length, tensor_range)
                self._moved_bytes += (self.length - start) * block.spec.row_bytes
            self._set_location(group, destination)

    def _ensure_room(
        self, group: int, length: int, num_new: int, is_decode_next: bool = True
    ) -> None:
        """Give this sequence its own KV buffers for `length` tokens, for the layers in `group`.

        `length` includes the next forward pass's `num_new` tokens. If `is_decode_next` is true, the
        buffers also get room for generated tokens.
        """
        location, start = self.locations.get(group), self.start_before_step(group, num_new)
        if location and self.is_right_size(location.block, 1, length, num_new):
            if start == location.start:
                return
            is_quick = self.length - start <= _MAX_COPIES_PER_MOVE * abs(start - location.start)
            if is_quick or location.block.spec.is_double_buffered:
                self.move_rows(group, location.block, 0, start)
                return
        self._relocate(group, self._rows_to_allocate(group, length, num_new, is_decode_next), start)

    def _rows_to_allocate(
        self, group: int, length: int, num_new: int = 1, is_decode_next: bool = True
    ) -> int:
        """Return how many tokens a new KV buffer should hold, for the layers in `group`.

        `length` is the sequence's length, including the next forward pass's `num_new` tokens. If
        `is_decode_next` is true and memory allows, the result includes room for generated tokens.
        """
        spec = self.pool.groups[group]
        least = spec.retention.capacity(length, 0, num_new)
        ample = spec.rows_to_allocate(length, num_new)
        if least == ample or not is_decode_next:
            return least
        room = self.pool.max_bytes_for([self])
        needed = bytes_needed(self.pool.groups, length + spec.lookahead_rows)
        return ample if room is None or needed <= room else least

    def _relocate(self, group: int, capacity: int, start: int, is_compact: bool = False) -> None:
        """Resize this sequence's KV buffers to `capacity` tokens, for the layers in `group`.

        Tokens before position `start` are dropped. Set `is_compact` for an idle sequence. Its new
        buffers are then only for storage, so the cache must move again before a forward pass.
        """
        spec, source = self.pool.groups[group], self.locations.get(group)
        if not is_compact and (spare := self.pool.take_spare(spec, 1, capacity)):
            self.move_rows(group, spare, 0, start)
            return
        block = self.pool.new_unallocated_block(spec, 1, capacity, is_compact)
        whole = spec.row_bytes * capacity * block.num_arenas
        is_kept = source and source.block.keep_as_spare and self.pool.has_room(whole)
        if source and start >= 0 and self._is_sole_user(source.block) and not is_kept:
            # Nothing else needs the old buffers, so each is freed as soon as it is copied.
            self.pool.ensure_free(transfer_peak_bytes(source.block, block))
            with self.clear_on_error():
                destination = self._location_in(block, 0, 0, start)
                transfer_rows(self.pool, source, destination, self.length)
                self._set_location(group, destination)
            if not is_compact:
                self._allocations += len(spec.tensors) * block.num_arenas
                self._moved_bytes += (self.length - start) * spec.row_bytes
        elif source and is_compact:
            self._set_location(group, copy_to_compact_block(self.pool, source, start, self.length))
        else:
            self.move_rows(group, self.acquire_block(group, 1, capacity), 0, start)

    def _is_sole_user(self, block: Block) -> bool:
        """Return whether the KV buffers in `block` belong to this sequence's live cache alone.

        They may instead be shared with a batch, or be part of a snapshot that is kept for
        rewinding.
        """
        return not block.is_checkpoint and len(block.users) == 1

    def _location_in(self, block: Block, slot: int, arena: int, start: int) -> RowLocation:
        pitch = self.length - start if block.spec.exact_rows else block.capacity
        return RowLocation(block, slot, arena, start, pitch)

    def _zero_state(self, location: RowLocation) -> None:
        for tensor_range in location.block.spec.tensor_ranges:
            tensor = location.block.spec.tensors[tensor_range.start]
            zeros = StridedRows(self.pool.zero_row(tensor), 0, 1)
            for index in range(len(tensor_range)):
                self.pool.memory.copy(zeros, location.tensor_rows(tensor_range, index, -1), 1, 1)

    def _copy_in(self, group: int, source: RowLocation, start: int) -> None:
        """Overwrite this sequence's keys and values with a copy of `source`.

        Only the layers in `pool.groups[group]` change. The copy covers token positions `start` to
        `self.length - 1`.
        """
        spec, current = source.block.spec, self.locations.get(group)
        # A sliding window's source may hold older tokens than an ordinary buffer has room for.
        start = max(start, self.length - spec.max_rows())
        if current and self.is_right_size(current.block, 1, self.length):
            block = current.block
        else:
            block = self.acquire_block(group, 1, self._rows_to_allocate(group, self.length))
        self.move_rows(group, block, 0, start, source)

    def _set_location(self, group: int, location: RowLocation) -> None:
        previous = self.locations.get(group)
        location.block.users.add(self)
        self.locations[group] = location
        if previous and previous.block is not location.block:
            self.pool.release_block(previous.block, self)
