"""One sequence's KV cache: making room for new tokens, rewinding, saving and loading."""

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
    checkpoint_bytes: int  # Held now in snapshots, and not counted in `nbytes`.


class GroupView(NamedTuple):
    """The past and present KV buffers that one forward pass uses for a group of layers.

    For example, the sliding-window layers form one group, and the full-attention layers another.
    """

    block: Block
    past_arena: int  # The copy of the block's buffers that the pass reads.
    present_arena: int  # The copy that it writes: the same one if the cache is updated in place.
    past_rows: int  # The input tensors' length, in tokens.
    present_rows: int  # The output tensors' length.


class SequenceCache(CacheStorage):
    """The KV cache of one sequence, with snapshots ("checkpoints") for rewinding it.

    The cache counts tokens but does not know their ids. For each forward pass, call `reserve`, run
    the model on the buffers from `views`, and then call `advance`.
    """

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self.checkpoints: list[CacheCheckpoint] = []
        # Set while this is only a prefix cache entry. The pool may then empty it, oldest first.
        self.idle_since: int | None = None
        self._is_undoable = False  # Of the step that was last reserved.
        # The cache as it was before an undoable step. This points into the live buffers instead of
        # copying them, so it is valid only until they are next written.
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
        """Make room in the KV cache for a forward pass of `num_new` tokens.

        In a chunked prefill, `num_upcoming` is the number of prompt tokens after this chunk. Set
        `undoable` if the pass verifies draft tokens. Recurrent layers then keep their state from
        before the pass, in case a token is rejected.

        If the cache shares its buffers with a batch, it is moved to buffers of its own.
        """
        self._undo_checkpoint, self._is_undoable = None, undoable
        needed = self.length + num_new
        size = self.pool.bytes_to_allocate
        if num_new > 1 and (wide := size(needed, num_new) - size(needed)):
            # A long pass enlarges the sliding-window buffers by `wide` bytes. There must still be
            # memory for the rest of the prompt, and for the copy that shrinks them afterwards.
            wanted = wide + bytes_needed(self.pool.groups, needed + num_upcoming)
            self.pool.ensure_free(wanted - self.stats().nbytes)
        for group, spec in enumerate(self.pool.groups):
            # Some graphs read the whole buffer and mask its unused part. Spare room slows them
            # down, so they get none for the rest of the prompt.
            if spec.reads_unused_rows and num_upcoming:
                self._ensure_room(group, needed, num_new, is_decode_next=False)
            else:
                self._ensure_room(group, needed + num_upcoming, num_new)

    def shrink_windows(self, byte_limit: int = 0, likely_lengths: Collection[int] = ()) -> None:
        """Shrink the sliding-window KV buffers, after a long prefill chunk has enlarged them.

        Shrinking drops the oldest tokens, which a later rewind may need. If memory allows, the
        large buffers are therefore kept as a snapshot. All snapshots together must fit in
        `byte_limit`, so the default of 0 saves none. `likely_lengths` is as in `checkpoint`.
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
        """Return the past and present KV buffers for a forward pass of `num_new` tokens.

        The result has one view for each group of layers, such as the sliding-window layers.
        """
        views = []
        for group, spec in enumerate(self.pool.groups):
            block, _, arena, _, pitch = self.locations[group]
            present_rows = pitch + num_new if spec.exact_rows else pitch
            present_arena = arena ^ self._swaps_arenas(block)
            views.append(GroupView(block, arena, present_arena, pitch, present_rows))
        return tuple(views)

    def advance(self, num_new: int) -> None:
        """Extend the cache by the `num_new` tokens that a successful forward pass wrote."""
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
        """Roll the KV cache back to its latest snapshot, or empty it, after a failed forward pass.

        Call this for a model whose passes overwrite cached data, such as recurrent state. A pass
        that fails partway may leave that data corrupt.
        """
        if not self.checkpoints:
            self.clear()
            return
        with suppress(Exception):  # A device that cannot even copy leaves the cache empty.
            self._restore(self, max(self.checkpoints, key=lambda checkpoint: checkpoint.length))

    def _swaps_arenas(self, block: Block) -> bool:
        """Return whether the next forward pass writes to a second copy of the KV buffers.

        If so, the two copies ("arenas") swap roles afterwards, and the output becomes the next
        input. Otherwise the pass updates the buffers in place.
        """
        # Some graphs need a separate output. An undoable pass must keep the old recurrent state.
        return block.spec.is_double_buffered or (self._is_undoable and block.num_arenas == 2)

    # Rewinding

    def resume_point(self, length: int) -> int:
        """Return how many cached tokens would remain after a rewind to `length` tokens.

        That can be fewer than `length`. Sliding-window and recurrent layers forget old tokens, so a
        long rewind must fall back to an earlier snapshot of the cache, or to an empty cache.
        """
        return self._rewind_source(length).length

    def would_lose_resume_point(self, lengths: Collection[int], start: int, num_new: int) -> bool:
        """Return whether a snapshot is needed now, to be able to rewind to one of `lengths` later.

        The next forward pass computes `num_new` tokens from position `start`, and may destroy data
        that such a rewind needs. For example, a pass from position 100 overwrites the recurrent
        state for 100 tokens. A pass can also push old tokens out of a sliding window.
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
        """Shorten the KV cache to at most `length` tokens, and return its new length.

        Sliding-window and recurrent layers forget old tokens, so the cache may have to fall back to
        an earlier snapshot, or to empty. The caller then recomputes the missing tokens.
        """
        if length < self.length:
            self.copy_from(self, length)
        return self.length

    def copy_from(self, other: "SequenceCache", length: int) -> None:
        """Replace this KV cache's contents with the first `length` tokens of the cache `other`.

        Fewer tokens are copied if `other` cannot be rewound to exactly `length`.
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
                    continue  # The next `reserve` moves the data to buffers that the model can use.
                if source_cache is not self or location.block.is_compact:
                    self._copy_in(group, location, start)
                elif location.block.spec.exact_rows or start != location.start:
                    self.move_rows(group, location.block, location.slot, start)
                else:
                    self.locations[group] = location  # Undone state is in its block's other arena.

    def checkpoint(self, byte_limit: int, likely_lengths: Collection[int] = ()) -> None:
        """Save a checkpoint: a snapshot of the sliding windows and recurrent state, for rewinding.

        Older checkpoints are dropped to keep the total size within `byte_limit`. `likely_lengths`
        are token counts that the caller expects to rewind to, such as the end of a system prompt.
        The checkpoints that those rewinds need are dropped last.
        """
        if self.last_checkpoint_length(self.length) < self.length:
            self._take_checkpoint(byte_limit, likely_lengths, {})

    def _take_checkpoint(
        self, byte_limit: int, likely_lengths: Collection[int], adopted: dict[int, RowLocation]
    ) -> None:
        """Save a snapshot of the KV cache for rewinding, if memory allows.

        `adopted` holds buffers that the caller is about to replace, keyed by group of layers. The
        snapshot takes those buffers over, and copies the rest. The other arguments are as in
        `checkpoint`.
        """
        specs = {group: self.pool.groups[group] for group in self._evicting_groups()}
        rows = {group: self.num_rows(group) for group in specs}
        for group in (group for group in specs if rows[group] > specs[group].max_rows()):
            # A long prefill chunk enlarged this buffer. Copy only the tokens that decoding keeps.
            rows[group] = self.length - self.start_before_step(group, 1)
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
        # The caller must now move the adopted groups of layers to new buffers.
        for location in adopted.values():
            location.block.is_compact = location.block.is_checkpoint = True
            location.block.keep_as_spare = False
        self.checkpoints = [*kept, CacheCheckpoint(self.length, locations)]

    def prune_checkpoints(self, likely_lengths: Collection[int]) -> bool:
        """Drop unneeded checkpoints (KV cache snapshots), and return whether any was dropped.

        A checkpoint is kept only if it is needed for rewinding to a length in `likely_lengths`.
        """
        spared = needed_checkpoint_lengths(self.checkpoints, likely_lengths)
        count = len(self.checkpoints)
        self.checkpoints = [c for c in self.checkpoints if c.length in spared]
        return len(self.checkpoints) < count

    def last_checkpoint_length(self, length: int) -> int:
        """Return the most tokens, up to `length`, that a KV cache snapshot can restore, or 0."""
        # A later checkpoint counts as `length` if it can be cut back that far.
        usable = (checkpoint.truncated(length) for checkpoint in self.checkpoints)
        return max((c.length for c in usable if c), default=0)

    def _rewind_source(self, length: int) -> CacheCheckpoint:
        """Return the KV data that gets closest to `length` tokens in a rewind, without going over.

        Usually that is the current buffers, cut to `length`. If a sliding-window or recurrent layer
        has already forgotten the needed tokens, it is the best snapshot instead, or an empty cache.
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
        """Return the indices in `pool.groups` of the sliding-window and recurrent layers.

        These layers forget old tokens, so a long rewind needs a snapshot of them.
        """
        return [g for g, spec in enumerate(self.pool.groups) if not spec.retention.keeps_all_rows]

    # Storing

    def compact(self) -> None:
        """Save memory by copying an idle sequence's KV cache into exactly sized buffers."""
        if not self.length:
            self.clear()
        for group, (block, _, _, start, _) in list(self.locations.items()):
            rows = self.length - start
            is_tight = 2 * block.num_slots * block.capacity * block.num_arenas <= 3 * rows
            # Even a nearly full block is vacated if the pool wants it for another sequence.
            is_worth_moving = block.keep_as_spare or block.num_slots > 1 or not is_tight
            if is_worth_moving and not block.is_compact:
                self._relocate(group, rows, start, is_compact=True)

    def export(self, length: int | None = None) -> Iterator[tuple[str, int, NDArray[Any]]]:
        """Yield `(tensor name, position of its first token, data)` for each KV cache tensor.

        The data has the shape `[heads, tokens, head_size]`. Pass `length` to export the cache as if
        it were rewound to that many tokens. The cache itself does not change.
        """
        source = self._rewind_source(self.length if length is None else length)
        locations = {**self.locations, **source.locations}
        for group in range(len(self.pool.groups) if source.length else 0):
            yield from read_rows(self.pool, locations[group], source.length)

    def export_checkpoint(self, length: int) -> Iterator[tuple[str, int, NDArray[Any]]]:
        """Yield the sliding windows and recurrent state as they were at `length` tokens.

        Each item is `(tensor name, position of its first token, data)`. For recurrent state, the
        position is `length - 1`. The cache must be able to rewind to exactly `length`.
        """
        source = self._rewind_source(length)
        for group in self._evicting_groups():
            yield from read_rows(self.pool, source.locations[group], length)

    def load(self, length: int, saved: SavedRows) -> bool:
        """Replace the KV cache's contents with `length` tokens that `export` saved.

        If `saved` is incomplete, return False and leave the cache unchanged.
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
        """Load a snapshot from `export_checkpoint`, so that the cache can rewind to `length`.

        Call this after `load`. The snapshot is ignored if it is incomplete, or if the cache holds
        `length` tokens or fewer and so has nothing to rewind.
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
