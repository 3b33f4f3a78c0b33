"""The prefix cache: finished sequences, kept so that later prompts can reuse their KV cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from genloop.decoder.prediction import Prediction
from genloop.engine.engine import Engine
from genloop.engine.sequence import Sequence, common_prefix_length

MAX_ENTRIES = 32
_MIN_AWAITED_TOKENS = 16  # A shorter prefix is quicker to compute again than to wait a step for.
_DRAFT_BYTES = 150  # About what one remembered draft takes.
# A prompt counts as a chat's next turn if it contains this many of the last answer's final tokens.
_ANSWER_TAIL_TOKENS = 4


class PrefixCache:
    """Keeps finished sequences, called entries, so that later prompts can reuse their KV caches.

    The entries must fit in the engine's `max_idle_bytes`, and are evicted when memory runs short.
    Older entries are shrunk to fit their tokens. The newest keeps its spare room, so that a chat's
    next turn can append to it without a copy.

    An entry also stores the logits at the end of its prompt, so a repeated prompt needs no prefill.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pool = engine.pool
        self._has_recurrent_state = engine.limits.has_recurrent_state
        # A branch point is a position where prompts diverge, and so a good place for a snapshot.
        # One is set only if it would save a later prompt from recomputing this many tokens.
        self._min_branch_gain = min(engine.limits.chunk_size, engine.limits.low_memory_step)
        if self._has_recurrent_state:
            self._min_branch_gain = min(engine.limits.chunk_size, _MIN_AWAITED_TOKENS)
        self._entries: list[Sequence] = []  # Least recently used first.
        self._lru_clock = count()

    @property
    def nbytes(self) -> int:
        return sum(map(_held_bytes, self._entries.copy()))

    def find_longest_prefix(
        self, sequence: Sequence, others: Iterable[Sequence] = ()
    ) -> tuple[Sequence | None, int, int]:
        """Search the prefix cache and `others` for the longest prefix that `sequence` can reuse.

        Return `(source, reusable length, matching length)`. The source is the sequence that holds
        the prefix, or None if nothing is reusable.

        The two lengths can differ because recurrent and sliding-window layers forget old tokens. If
        1000 tokens match but the recurrent state was last saved at token 800, only 800 are
        reusable.
        """
        keys, best, usable, shared = sequence.prefix_keys(), None, 0, 0
        for source in (*reversed(self._entries), *others):
            if source.cache_scope != sequence.cache_scope:
                continue
            common = common_prefix_length(keys, source.prefix_keys())
            shared = max(shared, common)
            # The last token must be computed for its prediction, unless the source kept that.
            wanted = min(common, len(keys) - (len(keys) not in source.prompt_results))
            if wanted > usable and (point := source.resume_point(wanted)) > usable:
                best, usable = source, point
                if usable == len(keys):
                    break
        return best, usable, shared

    def find_upcoming_prefix(
        self, sequence: Sequence, prefilling: Iterable[Sequence], running: Iterable[Sequence]
    ) -> tuple[Sequence, int] | None:
        """Find a prompt in `prefilling` that is about to compute a prefix shared with `sequence`.

        For example, when two requests with the same system prompt arrive together, the second can
        wait and reuse the first one's work. Return `(the prompt to wait for, prefix length)`.
        Return None if the prefix cache or a sequence in `running` already offers nearly as much.

        The caller must make a prefill chunk end exactly where the prefix does, because
        sliding-window and recurrent state can be saved only between chunks.
        """
        if not self._engine.max_idle_bytes:
            return None
        keys = sequence.prefix_keys()

        def shared_length(other: Sequence) -> int:
            """Return the length of the prefix that `sequence` could reuse from `other`."""
            # The last token must be run for its logits, unless `other` ends there and saves them.
            wanted = keys if len(other.tokens) == len(keys) else keys[:-1]
            return common_prefix_length(wanted, other.prefix_keys())

        shared = (
            (other, shared_length(other))
            for other in prefilling
            if other.cache_scope == sequence.cache_scope
        )
        coming = [(other, length) for other, length in shared if length > other.num_computed]
        best = max(coming, key=lambda pair: pair[1], default=None)
        if best is None or best[1] < _MIN_AWAITED_TOKENS:
            return None
        gain = best[1] - self.find_longest_prefix(sequence, running)[1]
        return best if gain >= _MIN_AWAITED_TOKENS else None

    def reuse_prefix(self, sequence: Sequence, running: Iterable[Sequence]) -> int:
        """Fill a new sequence's KV cache from the longest reusable prefix.

        The prefix may come from the prefix cache or from a sequence in `running`. Return the
        prefix's length in tokens.
        """
        if not self._engine.max_idle_bytes:
            return 0
        with self._engine.locked("to reuse a prefix"):
            sequence.cache.clear()
            source, usable, shared = self.find_longest_prefix(sequence, running)
            points = [usable, len(sequence.tokens)]
            if shared - usable >= self._min_branch_gain:
                points.insert(1, shared)  # Prompts that branch here once are likely to do so again.
            sequence.set_branch_points(points)
            if source is not None and source in self._entries:
                self._entries.remove(source)
                if _can_take_over(sequence, source, usable):
                    sequence.adopt_cache(source, usable)
                    with suppress(MemoryError):  # The cache is then empty.
                        sequence.restore_prompt_result()
                    return min(usable, sequence.cache.length)
                self._add(source)
            self._compact_entries()
            if source and (usable := source.resume_point(usable)):
                with suppress(MemoryError), self._protect_from_eviction(source):
                    sequence.copy_prefix(source, usable)
            sequence.restore_prompt_result()
            return sequence.num_computed

    def save_prompt_result(self, sequence: Sequence, has_prompt_logprobs: bool) -> None:
        """Save the next-token logits if `sequence` has just finished its prefill.

        A later request with the same prompt can then skip prefill. Set `has_prompt_logprobs` if the
        request asked for prompt logprobs, so that its logits do not replace any already cached.
        """
        prediction, length = sequence.prediction, len(sequence.tokens)
        if not (prediction and length == sequence.prompt_length and self._engine.max_idle_bytes):
            return
        if has_prompt_logprobs:
            # Prompt logprobs force a full prefill even of a cached prompt, and the new logits may
            # round differently. Keep the cached ones, so that repeats get the same output.
            if self.find_longest_prefix(sequence)[1] == length:
                return
            # Copy the last position's logits, so that those of the other positions can be freed.
            prediction = Prediction.from_logits(prediction.logits().copy())
        sequence.save_prompt_result(prediction)

    def store(self, sequence: Sequence) -> None:
        """Store a finished sequence in the prefix cache.

        If prefix caching is off or the engine is closed, the sequence's KV cache is freed instead.
        """
        with self._engine.lock:
            if self._engine.closed or not self._engine.max_idle_bytes or not sequence.cache.length:
                sequence.cache.clear()
                return
            if sequence in self._entries:
                return
            sequence.forget_predictions()
            for prediction, _ in sequence.prompt_results.values():
                prediction.logits()  # They may still be on the device.
                prediction.outputs.all_hidden_states = None
            self._compact_entries()
            self._add(sequence)
            if sequence.cache.is_batched:
                self._compact_entries()
            self._trim()

    def clear(self) -> None:
        while self._entries:
            self._evict_oldest()

    def _add(self, entry: Sequence) -> None:
        """Store an entry as the most recently used, and mark its cache as evictable."""
        self._entries.append(entry)
        entry.cache.idle_since = next(self._lru_clock)

    def _compact_entries(self) -> None:
        """Save memory by copying each entry's KV cache into exactly sized buffers."""
        for entry in list(self._entries):
            try:
                with self._protect_from_eviction(entry):
                    entry.cache.compact()
            except MemoryError:
                entry.cache.clear()
        self._entries = [entry for entry in self._entries if entry.cache.length]
        self._trim()

    @contextmanager
    def _protect_from_eviction(self, entry: Sequence) -> Iterator[None]:
        """Protect a prefix cache entry from eviction for the duration of a `with` block.

        Otherwise, allocating memory for a copy of the entry could evict the entry itself.
        """
        since, entry.cache.idle_since = entry.cache.idle_since, None
        try:
            yield
        finally:
            entry.cache.idle_since = since

    def _trim(self) -> None:
        while self._entries and (
            len(self._entries) > MAX_ENTRIES
            or self.nbytes + self._pool.spare_bytes > self._engine.max_idle_bytes
        ):
            if len(self._entries) > MAX_ENTRIES or not self._prune_checkpoints():
                self._evict_oldest()

    def _prune_checkpoints(self) -> bool:
        """Free memory by dropping unneeded recurrent-state snapshots from one cached sequence.

        Snapshots are large, so dropping some can spare the whole sequence from eviction. Return
        False if no cached sequence has any to drop.
        """
        return self._has_recurrent_state and any(
            entry.cache.prune_checkpoints([*entry.likely_resume_points, entry.num_computed])
            for entry in self._entries
        )

    def _evict_oldest(self) -> None:
        cache = self._entries.pop(0).cache
        cache.idle_since = None
        cache.clear()


def _held_bytes(entry: Sequence) -> int:
    stats = entry.cache.stats()
    result_bytes = sum(
        prediction.outputs.logits().nbytes + _DRAFT_BYTES * len(drafts)
        for prediction, drafts in entry.prompt_results.values()
    )
    return stats.nbytes + stats.checkpoint_bytes + entry.hidden.rows.nbytes + result_bytes


def _can_take_over(sequence: Sequence, entry: Sequence, num_reusable: int) -> bool:
    """Return whether `sequence` may take the KV buffers of a cached `entry`, instead of a copy.

    `entry` holds an earlier prompt and its completion. Once its buffers are taken, only its first
    `num_reusable` tokens stay cached. That is acceptable in two cases:

    - Those tokens include the whole earlier prompt.
    - They include nearly all of it, and `sequence` looks like the next turn of the same chat.
    """
    lost = entry.prompt_length - num_reusable
    if lost <= 0:  # A repeat of the earlier prompt will still find it cached.
        return True
    # A chat template may drop the end of an earlier prompt, such as an opening `<think>`. The next
    # turn then diverges just before the completion, but still contains the completion's end.
    generated = entry.tokens[entry.prompt_length : -1]  # Without the stop token.
    quoted = generated[-_ANSWER_TAIL_TOKENS:]
    if not quoted or lost > max(num_reusable // 16, 8):
        return False
    tokens = sequence.tokens
    return any(tokens[at : at + len(quoted)] == quoted for at in range(num_reusable, len(tokens)))
