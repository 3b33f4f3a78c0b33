"""One sequence's KV cache: reserving rows for a step, rewinding, saving and loading."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from genloop_kv.block import Block, RowLocation
from genloop_kv.checkpoint import CacheCheckpoint, checkpoint_to_evict, needed_checkpoint_lengths
from genloop_kv.placement import CacheStorage
from genloop_kv.pool import BlockPool, bytes_needed
from genloop_kv.storing import (
    SavedRows,
    copy_to_compact_block,
    first_position_to_load,
    read_rows,
    write_rows,
)

MAX_CHECKPOINTS = 16


@dataclass(frozen=True)
class CacheStats:
    """Memory statistics for one sequence's KV cache: bytes held, allocations and bytes copied."""

    nbytes: int  # Held now in the buffers that the graph reads and writes.
    allocations: int  # Of such buffers, so far.
    moved_bytes: int  # Copied so far for growth, window moves, rewinds and batches.
    checkpoint_bytes: int  # Held now, besides, in copies of the window layers and state.


class GroupView(NamedTuple):
    """The KV cache buffers and row counts that a forward call binds for one group of layers.

    The buffers may have two copies, called arenas. The call reads `past_arena` and writes
    `present_arena`, which are equal if the cache is updated in place.
    """

    block: Block
    past_arena: int
    present_arena: int
    past_rows: int
    present_rows: int


class SequenceCache(CacheStorage):
    """The KV cache of one sequence, with checkpoints to rewind to.

    The cache counts positions and knows nothing of tokens. To run a step, call `reserve`, run the
    model on the buffers from `views`, and then call `advance`.
    """

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self.checkpoints: list[CacheCheckpoint] = []
        # Set while this is only a prefix cache entry. The pool may then empty it, oldest first.
        self.idle_since: int | None = None
        self._is_undoable = False  # Of the step that was last reserved.
        # The cache before an undoable step. It lies in the working blocks, so it lasts only
        # until they are next written.
        self._undo_checkpoint: CacheCheckpoint | None = None
        pool.caches.add(self)

    def stats(self) -> CacheStats:
        blocks = [location.block for location in list(self.locations.values())]
        return CacheStats(
            sum(block.nbytes // block.num_slots for block in blocks),
            self._allocations,
            self._moved_bytes,
            sum(checkpoint.nbytes for checkpoint in self.checkpoints),
        )

    # Steps

    def reserve(self, num_new: int, num_upcoming: int = 0, undoable: bool = False) -> None:
        """Make room for `num_new` tokens, in buffers that no other sequence shares.

        `num_upcoming` is the number of prompt tokens that later steps will add. `undoable` matters
        only for recurrent layers. It makes the step write their state to a second buffer, so that
        the step can be undone with no checkpoint and no copying.
        """
        self._undo_checkpoint, self._is_undoable = None, undoable
        needed = self.length + num_new
        size = self.pool.bytes_to_allocate
        if num_new > 1 and (wide := size(needed, num_new) - size(needed)):
            # A long step must leave room for the rest of the prompt, and for narrowing again.
            wanted = wide + bytes_needed(self.pool.groups, needed + num_upcoming)
            self.pool.ensure_free(wanted - self.stats().nbytes)
        for group, spec in enumerate(self.pool.groups):
            # A group whose unused rows are read too is slower with more of them, so it is not
            # allocated ahead for the rest of a prompt.
            if spec.reads_unused_rows and num_upcoming:
                self._ensure_room(group, needed, num_new, is_decode_next=False)
            else:
                self._ensure_room(group, needed + num_upcoming, num_new)

    def shrink_windows(self, byte_limit: int = 0, likely_lengths: Collection[int] = ()) -> None:
        """Shrink the sliding-window buffers after a long prefill step has enlarged them.

        If shrinking drops rows, the old buffers are kept as a checkpoint for later rewinds, memory
        permitting. `byte_limit` and `likely_lengths` are as in `checkpoint`.
        """
        wide = {
            group: at
            for group, at in self.locations.items()
            if at.block.capacity > at.block.spec.max_rows() and self._is_sole_user(at.block)
        }
        if any(self.start_before_step(group, 1) > at.start for group, at in wide.items()):
            self._take_checkpoint(byte_limit, likely_lengths, wide)
        for group in wide:
            self._ensure_room(group, self.length, 1)

    def views(self, num_new: int) -> tuple[GroupView, ...]:
        """Return the buffers to bind for a step of `num_new` tokens, for each group of layers."""
        views = []
        for group, spec in enumerate(self.pool.groups):
            block, _, arena, _, pitch = self.locations[group]
            present_rows = pitch + num_new if spec.exact_rows else pitch
            present_arena = arena ^ self._swaps_arenas(block)
            views.append(GroupView(block, arena, present_arena, pitch, present_rows))
        return tuple(views)

    def advance(self, num_new: int) -> None:
        """Extend the cache by the `num_new` positions that a successful forward call wrote."""
        length, locations = self.length + num_new, {}
        for group, (block, slot, arena, start, pitch) in self.locations.items():
            spec = block.spec
            start = spec.retention.start_after_step(start, length)
            arena ^= self._swaps_arenas(block)
            pitch += num_new * spec.exact_rows
            locations[group] = RowLocation(block, slot, arena, start, pitch)
        before = None
        if self._is_undoable and not self.is_batched:
            state = {g: p for g, p in self.locations.items() if p.block.spec.is_recurrent}
            before = CacheCheckpoint(self.length, locations | state) if state else None
        self.length, self.locations, self._undo_checkpoint = length, locations, before

    def recover_from_failed_step(self) -> None:
        """Recover from a failed step that may have overwritten rows.

        The cache returns to its latest checkpoint, or is emptied if it has none.
        """
        if not self.checkpoints:
            self.clear()
            return
        with suppress(Exception):  # A device that cannot even copy leaves the cache empty.
            self._restore(self, max(self.checkpoints, key=lambda checkpoint: checkpoint.length))

    def _swaps_arenas(self, block: Block) -> bool:
        """Return whether this step reads one copy of the block's buffers and writes the other."""
        return block.spec.is_double_buffered or (self._is_undoable and block.num_arenas == 2)

    # Rewinding

    def resume_point(self, length: int) -> int:
        """Return the greatest length, at most `length`, that the cache can be rewound to."""
        return self._rewind_source(length).length

    def would_lose_resume_point(self, lengths: Collection[int], start: int, num_new: int) -> bool:
        """Return whether a step would evict rows that are needed to rewind to any of `lengths`.

        The step computes `num_new` tokens from position `start`. Taking a checkpoint before the
        step prevents the loss.
        """
        if not lengths:
            return False
        held = self._rewind_source(start).locations if start < self.length else self.locations
        for location in held.values():
            retention = location.block.spec.retention
            before = retention.start_before_step(location.start, start, num_new)
            after = retention.start_after_step(before, start + num_new)
            if after != location.start and any(
                retention.can_resume(location.start, length)
                and not retention.can_resume(after, length)
                and self.last_checkpoint_length(length) < length <= start
                for length in lengths
            ):
                return True
        return False

    def rewind(self, length: int) -> int:
        """Shorten the cache to at most `length` positions, and return the new length.

        The new length is less than `length` if the rows for an exact rewind are gone. The caller
        then recomputes the missing positions.
        """
        if length < self.length:
            self.copy_from(self, length)
        return self.length

    def copy_from(self, other: "SequenceCache", length: int) -> None:
        """Replace this cache's contents with a prefix of the cache `other`.

        The prefix has `length` positions, or fewer if `other` cannot be rewound to exactly
        `length`.
        """
        self._restore(other, other._rewind_source(length))

    def _restore(self, source_cache: "SequenceCache", checkpoint: CacheCheckpoint) -> None:
        locations = {**source_cache.locations, **checkpoint.locations}
        truncated = (old.truncated(checkpoint.length) for old in source_cache.checkpoints)
        kept = {c.length: c for c in truncated if c}
        with self.clear_on_error():
            self.length, self._undo_checkpoint = checkpoint.length, None
            self.checkpoints = [c for c in kept.values() if c.length]
            for group, location in locations.items():
                start = location.start if self.length else 0
                is_own_compact = location.block.is_compact and location is self.locations.get(group)
                if is_own_compact and self.length:
                    continue  # Its next step moves it.
                if source_cache is not self or location.block.is_compact:
                    self._copy_in(group, location, start)
                elif location.block.spec.exact_rows or start != location.start:
                    self.move_rows(group, location.block, location.slot, start)
                else:
                    self.locations[group] = location  # Undone state is in its block's other arena.

    def checkpoint(self, byte_limit: int, likely_lengths: Collection[int] = ()) -> None:
        """Snapshot the sliding windows and recurrent state, for a later rewind to this length.

        Older checkpoints are dropped to keep the total size within `byte_limit`. Rewinds are
        expected to ask for `likely_lengths`, so a checkpoint that serves one of those is never
        dropped for a checkpoint that does not.
        """
        if self.last_checkpoint_length(self.length) < self.length:
            self._take_checkpoint(byte_limit, likely_lengths, {})

    def _take_checkpoint(
        self, byte_limit: int, likely_lengths: Collection[int], adopted: dict[int, RowLocation]
    ) -> None:
        """Add a checkpoint at the current length, so that a later rewind can resume there.

        Nothing is added if the checkpoint exceeds the free memory or `byte_limit`. `adopted` maps
        layer groups to buffers that the checkpoint takes over instead of copying. The caller must
        then move those groups to new buffers.
        """
        specs = {group: self.pool.groups[group] for group in self._evicting_groups()}
        rows = {group: self.num_rows(group) for group in specs}
        for group in (group for group in specs if rows[group] > specs[group].max_rows()):
            rows[group] = self.length - self.start_before_step(group, 1)  # Not a whole chunk's.
        copied = sum(specs[g].row_bytes * rows[g] for g in specs.keys() - adopted.keys())
        size = copied + sum(location.block.nbytes for location in adopted.values())
        if not 0 < size <= byte_limit:
            return
        kept = [c for c in self.checkpoints if c.length < self.length]
        with_new = [*kept, CacheCheckpoint(self.length, {})]
        spared = needed_checkpoint_lengths(with_new, likely_lengths)
        while len(kept) >= MAX_CHECKPOINTS or sum(c.nbytes for c in kept) + size > byte_limit:
            dropped = checkpoint_to_evict(kept, spared).length
            if dropped in spared and self.length not in spared:
                return
            kept = [c for c in kept if c.length != dropped]
        self.checkpoints = kept
        replacements = sum(specs[g].bytes_to_allocate(self.length) for g in adopted)
        if not self.pool.has_room(copied + replacements):
            return
        locations = {
            g: adopted.get(g)
            or copy_to_compact_block(self.pool, self.locations[g], self.length - count, self.length)
            for g, count in rows.items()
        }
        for location in adopted.values():
            location.block.is_compact = location.block.is_checkpoint = True
            location.block.keep_as_spare = False
        self.checkpoints = [*kept, CacheCheckpoint(self.length, locations)]

    def prune_checkpoints(self, likely_lengths: Collection[int]) -> bool:
        """Drop the checkpoints that are not needed to rewind to any of `likely_lengths`.

        Return whether any checkpoint was dropped.
        """
        spared = needed_checkpoint_lengths(self.checkpoints, likely_lengths)
        count = len(self.checkpoints)
        self.checkpoints = [c for c in self.checkpoints if c.length in spared]
        return len(self.checkpoints) < count

    def last_checkpoint_length(self, length: int) -> int:
        """Return the greatest length, at most `length`, that a checkpoint can restore, or 0."""
        usable = (checkpoint.truncated(length) for checkpoint in self.checkpoints)
        return max((c.length for c in usable if c), default=0)

    def _rewind_source(self, length: int) -> CacheCheckpoint:
        """Return the cache state from which a rewind to `length` should resume.

        The candidates are the current rows, the state before an undoable step, and the checkpoints.
        The result is the longest usable candidate, truncated to at most `length`.
        """
        if min(length, self.length) == 0:
            return CacheCheckpoint(0, {})
        live = CacheCheckpoint(self.length, self.locations)
        if length <= self.length and (exact := live.truncated(length)):
            return exact  # The usual case, as after a rejected draft.
        held = live, self._undo_checkpoint, *self.checkpoints
        sources = (c.truncated(length) for c in held if c)
        return max(filter(None, sources), key=lambda c: c.length, default=CacheCheckpoint(0, {}))

    def _evicting_groups(self) -> list[int]:
        """Return the indices of the layer groups that discard old positions.

        These are the sliding-window and recurrent-state groups. Rewinding them needs checkpoints.
        """
        return [g for g, spec in enumerate(self.pool.groups) if not spec.retention.keeps_all_rows]

    # Storing

    def compact(self) -> None:
        """Move an idle cache into buffers of exactly the size it needs, to free memory.

        Rows are moved only if their current buffers belong to a batch, are worth passing on to
        another sequence, or are much too large.
        """
        if not self.length:
            self.clear()
        for group, (block, _, _, start, _) in list(self.locations.items()):
            rows = self.length - start
            is_tight = 2 * block.num_slots * block.capacity * block.num_arenas <= 3 * rows
            is_worth_moving = block.keep_as_spare or block.num_slots > 1 or not is_tight
            if is_worth_moving and not block.is_compact:
                self._relocate(group, rows, start, is_compact=True)

    def export(self, length: int | None = None) -> Iterator[tuple[str, int, NDArray[Any]]]:
        """Yield `(name, first position, rows)` for each cache tensor.

        The rows have the shape `[heads, rows, head_size]`. If `length` is given, the rows are what
        the cache would hold after a rewind to `length`.
        """
        source = self._rewind_source(self.length if length is None else length)
        locations = {**self.locations, **source.locations}
        for group in range(len(self.pool.groups) if source.length else 0):
            yield from read_rows(self.pool, locations[group], source.length)

    def export_checkpoint(self, length: int) -> Iterator[tuple[str, int, NDArray[Any]]]:
        """Yield the sliding windows and recurrent state as they were at `length` tokens.

        Each item is `(tensor name, first position, rows)`. The cache must be able to rewind to
        exactly `length`.
        """
        source = self._rewind_source(length)
        for group in self._evicting_groups():
            yield from read_rows(self.pool, source.locations[group], length)

    def load(self, length: int, saved: SavedRows) -> bool:
        """Replace the cache's contents with `length` positions that `export` saved.

        If `saved` lacks any required row, return False and leave the cache unchanged.
        """
        starts = [first_position_to_load(spec, saved, length) for spec in self.pool.groups]
        if None in starts:
            return False
        self.clear()
        with self.clear_on_error():
            for group, spec in enumerate(self.pool.groups):
                self._set_location(group, write_rows(self.pool, spec, saved, length))
            self.length = length
        return True

    def load_checkpoint(self, length: int, saved: SavedRows) -> None:
        """Restore a checkpoint that `export_checkpoint` saved at `length` tokens.

        Call `load` first. The checkpoint is ignored if `saved` lacks any required row.
        """
        specs = {group: self.pool.groups[group] for group in self._evicting_groups()}
        if length < self.length and all(
            first_position_to_load(spec, saved, length) is not None for spec in specs.values()
        ):
            locations = {g: write_rows(self.pool, spec, saved, length) for g, spec in specs.items()}
            held = [*self.checkpoints, CacheCheckpoint(length, locations)]
            self.checkpoints = sorted(held, key=lambda checkpoint: checkpoint.length)

    def clear(self, poisoned: bool = False) -> None:
        self.checkpoints, self._undo_checkpoint = [], None
        super().clear(poisoned)

    def _set_location(self, group: int, location: RowLocation) -> None:
        self._undo_checkpoint = None
        super()._set_location(group, location)
