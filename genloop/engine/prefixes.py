"""Finished sequences, kept so that a later prompt need not recompute what it shares with them."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from genloop.engine.engine import Engine
from genloop.engine.sequence import Sequence, common_length

MAX_ENTRIES = 32


class PrefixStore:
    """The newest entry stays in its working buffers, where a chat's next turn takes it over."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._entries: list[Sequence] = []  # Least recently used first.
        self._spared: Sequence | None = None
        # Weakly, so that a model that is dropped returns its weights at once.
        evict = weakref.WeakMethod(self._evict)
        engine.pool.reclaim = lambda: bool((method := evict()) and method())

    @property
    def nbytes(self) -> int:
        held = (entry.cache.stats() for entry in self._entries.copy())
        return sum(stats.nbytes + stats.checkpoint_bytes for stats in held)

    def best_for(
        self, sequence: Sequence, others: Iterable[Sequence] = ()
    ) -> tuple[Sequence | None, int, int]:
        """The best source, the tokens that it can give, and the most that any source shares."""
        keys, best, usable, shared = sequence.keys(), None, 0, 0
        for source in (*reversed(self._entries), *others):
            common = common_length(keys, source.keys())
            shared = max(shared, common)
            if (
                common > usable
                and (point := source.resume_point(min(common, len(keys) - 1))) > usable
            ):
                best, usable = source, point
        return best, usable, shared

    def seed(self, sequence: Sequence, running: Iterable[Sequence]) -> int:
        """Give a new sequence the longest prefix that is held, and return its length."""
        if not self._engine.idle_bytes:
            return 0
        with self._engine.working("to reuse a prefix"):
            sequence.cache.clear()
            source, usable, shared = self.best_for(sequence, running)
            # Prompts that branch here once are likely to do so again.
            branches = shared - usable >= self._engine.layout.chunk
            sequence.marks = [usable, *([shared] if branches else []), len(sequence.tokens)]
            if source in self._entries and source is not None:
                self._entries.remove(source)
                # Taking it over loses its tail, which matters only if that is more than its answer.
                if source.prompt_length - usable <= max(usable // 16, 8):
                    source.cache, sequence.cache = sequence.cache, source.cache
                    source.trusted, sequence.trusted = 0, usable
                    return usable
                self._entries.append(source)
            self._park()
            if source and source.resume_point(usable) == usable:
                with suppress(MemoryError), self._sparing(source):
                    sequence.cache.copy_from(source.cache, usable)
            sequence.trusted = sequence.cache.length
            return sequence.trusted

    def keep(self, sequence: Sequence) -> None:
        with self._engine.lock:
            if self._engine.closed or not self._engine.idle_bytes or not sequence.cache.length:
                sequence.cache.clear()
                return
            if sequence in self._entries:
                return
            sequence.logits = None
            sequence.ahead.clear()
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
        limit = self._engine.idle_bytes - self._engine.pool.spare_bytes
        while len(self._entries) > MAX_ENTRIES or (self._entries and self.nbytes > limit):
            self._evict()
            limit = self._engine.idle_bytes - self._engine.pool.spare_bytes

    def _evict(self) -> bool:
        oldest = next((entry for entry in self._entries if entry is not self._spared), None)
        if oldest:
            self._entries.remove(oldest)
            oldest.cache.clear()
        return oldest is not None
