"""One sequence's KV cache: reserving rows for a step, rewinding, saving and loading."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from genloop_kv.block import Block, Place
from genloop_kv.checkpoint import CacheCheckpoint, least_useful, resume_lengths
from genloop_kv.placement import Placement
from genloop_kv.pool import Pool, bytes_needed
from genloop_kv.storing import (
    SavedRows,
    compact,
    first_usable,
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


class View(NamedTuple):
    """The KV cache buffers and row counts that a forward call binds for one group of layers.

    The buffers may have two copies, called arenas. The call reads `past_arena` and writes
    `present_arena`, which are equal if the cache is updated in place.
    """

    block: Block
    past_arena: int
    present_arena: int
    past_rows: int
    present_rows: int


class Cache(Placement):
    """The KV cache of one sequence, with checkpoints to rewind to.

    The cache counts positions and knows nothing of tokens. To run a step, call `reserve`, run the
    model on the buffers from `views`, and then call `advance`.
    """

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self.checkpoints: list[CacheCheckpoint] = []
        # Set while the cache is only a stored prefix. The pool may then empty it, oldest first.
        self.idle_since: int | None = None
        self._is_undoable = False  # Of the step that was last reserved.
        # The cache before an undoable step. It lies in the working blocks, so it lasts only
        # until they are next written.
        self._before_step: CacheCheckpoint | None = None
        pool.caches.add(self)

    def stats(self) -> CacheStats:
        return CacheStats(
            sum(place.block.nbytes // place.block.slots for place in list(self.places.values())),
            self._allocations,
            self._moved_bytes,
            sum(checkpoint.nbytes for checkpoint in self.checkpoints),
        )

    # Steps

    def reserve(self, new: int, to_come: int = 0, undoable: bool = False) -> None:
        """Make room for `new` tokens, in buffers that no other sequence shares.

        `to_come` is the number of prompt tokens that later steps will add. `undoable` matters only
        for recurrent layers. It makes the step write their state to a second buffer, so that the
        step can be undone with no checkpoint and no copying.
        """
        self._before_step, self._is_undoable = None, undoable
        needed = self.length + new
        if new > 1 and (wide := self.pool.nbytes(needed, new) - self.pool.nbytes(needed)):
            # A long step must leave room for the rest of the prompt, and for narrowing again.
            wanted = wide + bytes_needed(self.pool.groups, needed + to_come)
            self.pool.require(wanted - self.stats().nbytes)
        for group, spec in enumerate(self.pool.groups):
            # A group whose unused rows are read too is slower with more of them, so it is not
            # allocated ahead for the rest of a prompt.
            if spec.read_whole and to_come:
                self._ensure_room(group, needed, new, is_answer_next=False)
            else:
                self._ensure_room(group, needed + to_come, new)

    def narrow(self, byte_limit: int = 0, likely: Collection[int] = ()) -> None:
        """Shrink the sliding-window buffers after a long prefill step has enlarged them.

        If shrinking drops rows, the old buffers are kept as a checkpoint for later rewinds, memory
        permitting. `byte_limit` caps the total size of the checkpoints. `likely` lists the lengths
        that rewinds are expected to ask for, and checkpoints for those lengths have priority.
        """
        wide = {
            group: place
            for group, place in self.places.items()
            if place.block.capacity > place.block.spec.most_rows() and self._owns(place.block)
        }
        if any(self.start_before_step(group, 1) > place.start for group, place in wide.items()):
            self._take_checkpoint(byte_limit, likely, wide)
        for group in wide:
            self._ensure_room(group, self.length, 1)

    def views(self, new: int) -> tuple[View, ...]:
        """Return the buffers to bind for a step of `new` tokens.

        There is one `View` for each group of layers, such as the sliding-window layers.
        """
        views = []
        for group, spec in enumerate(self.pool.groups):
            block, _, arena, _, pitch = self.places[group]
            present_rows = pitch + new if spec.exact_rows else pitch
            views.append(View(block, arena, arena ^ self._swaps(block), pitch, present_rows))
        return tuple(views)

    def advance(self, new: int) -> None:
        """Extend the cache's length by the `new` positions that a successful forward call wrote."""
        length, places = self.length + new, {}
        for group, (block, slot, arena, start, pitch) in self.places.items():
            spec = block.spec
            start = spec.retention.start_after_step(start, length)
            places[group] = Place(
                block, slot, arena ^ self._swaps(block), start, pitch + new * spec.exact_rows
            )
        before = None
        if self._is_undoable and not self.is_batched:
            state = {g: p for g, p in self.places.items() if p.block.spec.is_state}
            before = CacheCheckpoint(self.length, places | state) if state else None
        self.length, self.places, self._before_step = length, places, before

    def fall_back(self) -> None:
        """Recover from a failed step that may have overwritten rows.

        The cache returns to its latest checkpoint, or is emptied if it has none.
        """
        if not self.checkpoints:
            self.clear()
            return
        with suppress(Exception):  # A device that cannot even copy leaves the cache empty.
            self._restore(self, max(self.checkpoints, key=lambda checkpoint: checkpoint.length))

    def _swaps(self, block: Block) -> bool:
        """Return whether the current step uses double buffering for this block of cache tensors.

        Such a step reads one copy of the buffers and writes the other copy.
        """
        return block.spec.swap or (self._is_undoable and block.arenas == 2)

    # Rewinding

    def resume_point(self, length: int) -> int:
        """Return the greatest length, at most `length`, that the cache can be rewound to."""
        return self._best_source(length).length

    def would_lose(self, lengths: Collection[int], start: int, new: int) -> bool:
        """Return whether a step would evict rows that are needed to rewind to any of `lengths`.

        The step computes `new` tokens from position `start`. Taking a checkpoint before the step
        prevents the loss.
        """
        if not lengths:
            return False
        held = self._best_source(start).places if start < self.length else self.places
        for place in held.values():
            retention = place.block.spec.retention
            before = retention.start_before_step(place.start, start, new)
            if (after := retention.start_after_step(before, start + new)) != place.start and any(
                retention.can_resume(place.start, length)
                and not retention.can_resume(after, length)
                and self.last_checkpoint(length) < length <= start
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

    def copy_from(self, other: "Cache", length: int) -> None:
        """Replace this cache's contents with a prefix of the cache `other`.

        The prefix has `length` positions, or fewer if `other` cannot be rewound to exactly
        `length`.
        """
        self._restore(other, other._best_source(length))

    def _restore(self, other: "Cache", source: CacheCheckpoint) -> None:
        places = {**other.places, **source.places}
        kept = {c.length: c for old in other.checkpoints if (c := old.cut(source.length))}
        with self.changing():
            self.length, self._before_step = source.length, None
            self.checkpoints = [c for c in kept.values() if c.length]
            for group, place in places.items():
                start = place.start if self.length else 0
                is_parked = place.block.compact and place is self.places.get(group)
                if is_parked and self.length:
                    continue  # Its next step moves it.
                if other is not self or place.block.compact:
                    self._copy_in(group, place, start)
                elif place.block.spec.exact_rows or start != place.start:
                    self.move(group, place.block, place.slot, start)
                else:
                    self.places[group] = place  # Undone state is in its block's other arena.

    def checkpoint(self, byte_limit: int, likely: Collection[int] = ()) -> None:
        """Snapshot the sliding windows and recurrent state, for a later rewind to this length.

        Older checkpoints are dropped to keep the total size within `byte_limit`. `likely` lists the
        lengths that rewinds are expected to ask for. A checkpoint for a likely length is never
        dropped to make room for a checkpoint at an unlikely length.
        """
        if self.last_checkpoint(self.length) < self.length:
            self._take_checkpoint(byte_limit, likely, {})

    def _take_checkpoint(
        self, byte_limit: int, likely: Collection[int], given: dict[int, Place]
    ) -> None:
        """Add a checkpoint at the current length, so that a later rewind can resume there.

        Nothing is added if the checkpoint exceeds the free memory or `byte_limit`. Checkpoints for
        the `likely` rewind lengths have priority over other checkpoints.

        `given` maps layer groups to buffers that the checkpoint takes over instead of copying. The
        caller must then move those groups to new buffers.
        """
        specs = {group: self.pool.groups[group] for group in self._partial_groups()}
        rows = {group: self.rows(group) for group in specs}
        for group in (group for group in specs if rows[group] > specs[group].most_rows()):
            rows[group] = self.length - self.start_before_step(group, 1)  # Not a whole chunk's.
        copied = sum(specs[g].row_bytes * rows[g] for g in specs.keys() - given.keys())
        size = copied + sum(place.block.nbytes for place in given.values())
        if not 0 < size <= byte_limit:
            return
        kept = [c for c in self.checkpoints if c.length < self.length]
        spared = resume_lengths([*kept, CacheCheckpoint(self.length, {})], likely)
        while len(kept) >= MAX_CHECKPOINTS or sum(c.nbytes for c in kept) + size > byte_limit:
            dropped = least_useful(kept, spared).length
            if dropped in spared and self.length not in spared:
                return
            kept = [c for c in kept if c.length != dropped]
        self.checkpoints = kept
        if not self.pool.has_room(copied + sum(specs[g].nbytes(self.length) for g in given)):
            return
        places = {
            g: given.get(g) or compact(self.pool, self.places[g], self.length - count, self.length)
            for g, count in rows.items()
        }
        for place in given.values():
            place.block.compact = place.block.is_checkpoint = True
            place.block.worth_keeping = False
        self.checkpoints = [*kept, CacheCheckpoint(self.length, places)]

    def thin_checkpoints(self, likely: Collection[int]) -> bool:
        """Drop the checkpoints that are not needed to rewind to any of the `likely` lengths.

        Return whether any checkpoint was dropped.
        """
        spared, count = resume_lengths(self.checkpoints, likely), len(self.checkpoints)
        self.checkpoints = [c for c in self.checkpoints if c.length in spared]
        return len(self.checkpoints) < count

    def last_checkpoint(self, length: int) -> int:
        """Return the greatest length, at most `length`, that a checkpoint can restore.

        Return 0 if no checkpoint is usable.
        """
        return max((c.length for old in self.checkpoints if (c := old.cut(length))), default=0)

    def _best_source(self, length: int) -> CacheCheckpoint:
        """Return the cache state from which a rewind to `length` should resume.

        The candidates are the current rows, the state before an undoable step, and the checkpoints.
        The result is the longest usable candidate, truncated to at most `length`.
        """
        if min(length, self.length) == 0:
            return CacheCheckpoint(0, {})
        live = CacheCheckpoint(self.length, self.places)
        if length <= self.length and (exact := live.cut(length)):
            return exact  # The usual case, as after a rejected draft.
        held = live, self._before_step, *self.checkpoints
        sources = (c.cut(length) for c in held if c)
        return max(filter(None, sources), key=lambda c: c.length, default=CacheCheckpoint(0, {}))

    def _partial_groups(self) -> list[int]:
        """Return the indices of the layer groups that discard old positions.

        These are the sliding-window and recurrent-state groups. Rewinding them needs checkpoints.
        """
        return [g for g, spec in enumerate(self.pool.groups) if not spec.retention.keeps_all_rows]

    # Storing

    def park(self) -> None:
        """Move an idle cache into buffers of exactly the size it needs, to free memory.

        Rows are moved only if their current buffers belong to a batch, are worth passing on to
        another sequence, or are much too large.
        """
        if not self.length:
            self.clear()
        for group, (block, _, _, start, _) in list(self.places.items()):
            rows = self.length - start
            is_tight = 2 * block.slots * block.capacity * block.arenas <= 3 * rows
            if not block.compact and (block.worth_keeping or block.slots > 1 or not is_tight):
                self._relocate(group, rows, start, is_compact=True)

    def export(self, length: int | None = None) -> Iterator[tuple[str, int, NDArray[Any]]]:
        """Yield `(name, first position, rows)` for each cache tensor.

        The rows have the shape `[heads, rows, head_size]`. If `length` is given, the rows are what
        the cache would hold after a rewind to `length`.
        """
        source = self._best_source(self.length if length is None else length)
        places = {**self.places, **source.places}
        for group in range(len(self.pool.groups) if source.length else 0):
            yield from read_rows(self.pool, places[group], source.length)

    def export_checkpoint(self, length: int) -> Iterator[tuple[str, int, NDArray[Any]]]:
        """Yield the sliding windows and recurrent state as they were at `length` tokens.

        Each item is `(tensor name, first position, rows)`. The cache must be able to rewind to
        exactly `length`.
        """
        source = self._best_source(length)
        for group in self._partial_groups():
            yield from read_rows(self.pool, source.places[group], length)

    def load(self, length: int, saved: SavedRows) -> bool:
        """Replace the cache's contents with `length` positions that `export` saved.

        If `saved` lacks any required row, return False and leave the cache unchanged.
        """
        starts = [first_usable(spec, saved, length) for spec in self.pool.groups]
        if None in starts:
            return False
        self.clear()
        with self.changing():
            for group, spec in enumerate(self.pool.groups):
                self._set_place(group, write_rows(self.pool, spec, saved, length))
            self.length = length
        return True

    def load_checkpoint(self, length: int, saved: SavedRows) -> None:
        """Restore a checkpoint that `export_checkpoint` saved at `length` tokens.

        Call `load` first. The checkpoint is ignored if `saved` lacks any required row.
        """
        specs = {group: self.pool.groups[group] for group in self._partial_groups()}
        if length < self.length and all(
            first_usable(spec, saved, length) is not None for spec in specs.values()
        ):
            places = {g: write_rows(self.pool, spec, saved, length) for g, spec in specs.items()}
            held = [*self.checkpoints, CacheCheckpoint(length, places)]
            self.checkpoints = sorted(held, key=lambda checkpoint: checkpoint.length)

    def clear(self, poisoned: bool = False) -> None:
        self.checkpoints, self._before_step = [], None
        super().clear(poisoned)

    def _set_place(self, group: int, place: Place) -> None:
        self._before_step = None
        super()._set_place(group, place)
