"""Finished sequences, kept so that a later prompt need not recompute what it shares with them."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from genloop.engine.engine import Engine
from genloop.engine.sequence import Sequence, common_length

MAX_ENTRIES = 32
_WORTH_AWAITING = 16  # Tokens. Fewer cost less to compute again than a step of waiting does.


class PrefixStore:
    """Holds finished sequences within the engine's limit on idle memory.

    The newest entry stays in its working buffers, so that a chat's next turn can take it over with
    no copy. Older ones are parked: copied into buffers that have only the rows in use.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pool = engine.pool
        self._has_state = engine.limits.has_state
        # The fewest tokens that a branch point must spare. A window has its slack for shorter ones.
        self._worth_branching = engine.limits.chunk
        if self._has_state:
            self._worth_branching = min(engine.limits.chunk, _WORTH_AWAITING)
        self._entries: list[Sequence] = []  # Least recently used first.
        self._spared: Sequence | None = None
        # Weakly, so that a model that is dropped returns its weights at once.
        evict = weakref.WeakMethod(self._evict)
        self._pool.reclaim = lambda: bool((method := evict()) and method())

    @property
    def nbytes(self) -> int:
        held = ((entry.cache.stats(), entry.hidden.rows) for entry in self._entries.copy())
        return sum(stats.nbytes + stats.checkpoint_bytes + rows.nbytes for stats, rows in held)

    def best_for(
        self, sequence: Sequence, others: Iterable[Sequence] = ()
    ) -> tuple[Sequence | None, int, int]:
        """The best source of a prefix, how many tokens it can give, and the longest shared prefix.

        A source may share more than it can give, if its window layers or state have moved on.
        """
        keys, best, usable, shared = sequence.keys(), None, 0, 0
        for source in (*reversed(self._entries), *others):
            common = common_length(keys, source.keys())
            shared = max(shared, common)
            if (
                common > usable
                and (point := source.resume_point(min(common, len(keys) - 1))) > usable
            ):
                best, usable = source, point
                if usable == len(keys) - 1:  # None can give more, as the last token is computed.
                    break
        return best, usable, shared

    def coming_for(
        self, sequence: Sequence, prefilling: Iterable[Sequence], running: Iterable[Sequence]
    ) -> tuple[Sequence, int] | None:
        """A sequence that has yet to compute a longer prefix than any held, and its length.

        A step's own rows are kept until the next one, so the prefix can be copied just after the
        step that completes it, even from window layers. State needs that step to end just there.
        """
        if not self._engine.idle_bytes:
            return None
        keys = sequence.keys()[:-1]  # The last token is always computed, for its logits.
        shared = ((other, common_length(keys, other.keys())) for other in prefilling)
        coming = [(other, length) for other, length in shared if length > other.num_computed]
        best = max(coming, key=lambda pair: pair[1], default=None)
        if best is None or best[1] < _WORTH_AWAITING:
            return None
        return best if best[1] - self.best_for(sequence, running)[1] >= _WORTH_AWAITING else None

    def seed(self, sequence: Sequence, running: Iterable[Sequence]) -> int:
        """Give a new sequence the longest prefix that is held, and return its length."""
        if not self._engine.idle_bytes:
            return 0
        with self._engine.working("to reuse a prefix"):
            sequence.cache.clear()
            source, usable, shared = self.best_for(sequence, running)
            points = [usable, len(sequence.tokens)]
            if shared - usable >= self._worth_branching:
                points.insert(1, shared)  # Prompts that branch here once are likely to do so again.
            sequence.expect_branches_at(points)
            if source is not None and source in self._entries:
                self._entries.remove(source)
                # Taking it over loses its tail, which matters only if that is more than its answer.
                if source.prompt_length - usable <= max(usable // 16, 8):
                    sequence.adopt(source, usable)
                    return usable
                self._entries.append(source)
            self._park()
            if source and (usable := source.resume_point(usable)):
                with suppress(MemoryError), self._sparing(source):
                    sequence.copy_prefix(source, usable)
            return sequence.num_computed

    def keep(self, sequence: Sequence) -> None:
        """Store a finished sequence, or free its cache if nothing may be stored."""
        with self._engine.lock:
            if self._engine.closed or not self._engine.idle_bytes or not sequence.cache.length:
                sequence.cache.clear()
                return
            if sequence in self._entries:
                return
            sequence.forget_predictions()
            self._park()
            self._entries.append(sequence)
            if sequence.cache.is_batched:
                self._park()
            self._trim()

    def clear(self) -> None:
        while self._evict():
            pass

    def _park(self) -> None:
        """Store entries compactly, which frees their working buffers for the next sequence."""
        for entry in list(self._entries):
            try:
                with self._sparing(entry):
                    entry.cache.park()
            except MemoryError:
                entry.cache.clear()
        self._entries = [entry for entry in self._entries if entry.cache.length]
        self._trim()

    @contextmanager
    def _sparing(self, entry: Sequence) -> Iterator[None]:
        """An entry that is being copied must not be evicted to make room for its own copy."""
        self._spared = entry
        try:
            yield
        finally:
            self._spared = None

    def _trim(self) -> None:
        while self._entries and (
            len(self._entries) > MAX_ENTRIES
            or self.nbytes + self._pool.spare_bytes > self._engine.idle_bytes
        ):
            if len(self._entries) > MAX_ENTRIES or not self._thin():
                self._evict()

    def _thin(self) -> bool:
        """State has many large checkpoints. Those least likely to be used go before any entry."""
        return self._has_state and any(
            entry.cache.thin_checkpoints([*entry.likely_resumes, entry.num_computed])
            for entry in self._entries
        )

    def _evict(self) -> bool:
        oldest = next((entry for entry in self._entries if entry is not self._spared), None)
        if oldest:
            self._entries.remove(oldest)
            oldest.cache.clear()
        return oldest is not None
