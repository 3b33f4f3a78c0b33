"""Prefill, decode, draft verification and batches: one forward call with different shapes."""

import math
import threading
from collections.abc import Iterator
from collections.abc import Sequence as Items
from contextlib import contextmanager, nullcontext, suppress

import numpy as np

from genloop.decoder.decoder import Decoder, explain
from genloop.decoder.step import Step
from genloop.engine.layout import LONGEST_DRAFT, Layout
from genloop.engine.sequence import Sequence
from genloop.sampling.draw import Logits
from genloop_kv import Cache, GraphWindow, Pool, seat_together
from genloop_models.errors import GenloopError, ProviderError

_SCORED_BYTES = 64 << 20
_ALWAYS_BATCHED = 2048  # Up to this length, unused rows cost less than a step of one's own.


class Engine:
    def __init__(self, decoder: Decoder, layout: Layout, idle_bytes: int) -> None:
        self.decoder, self.layout, self.idle_bytes = decoder, layout, idle_bytes
        self.pool = Pool(layout.groups, decoder.memory, spare_limit=idle_bytes // 2)
        self.lock = threading.RLock()
        self.closed = False
        self.batches = decoder.device.provider.batches(decoder.plan)
        self._evicts = any(isinstance(group.retention, GraphWindow) for group in layout.groups)

    @contextmanager
    def working(self, doing: str = "in a step") -> Iterator[None]:
        """Everything that touches the pool or the decoder happens inside this."""
        with self.lock:
            self.require_open()
            try:
                yield
            except GenloopError:
                raise
            except Exception as cause:
                raise explain(cause, doing) from cause

    def require_open(self) -> None:
        if self.closed:
            raise GenloopError("The model is closed. Load it again.")

    def new_sequence(self) -> Sequence:
        self.require_open()
        return Sequence(Cache(self.pool))

    def release(self, sequence: Sequence) -> None:
        with self.lock:
            sequence.cache.clear()

    def require_room(self, sequence: Sequence, length: int, running: Items[Sequence] = ()) -> None:
        """For this length, beside what the running sequences have yet to take for their tokens."""
        with self.working(f"for {length:,} tokens"):
            wanted = [(sequence, length), *((other, len(other.tokens)) for other in running)]
            if needed := sum(
                max(self.pool.nbytes(n) - s.cache.stats().nbytes, 0) for s, n in wanted
            ):
                self.pool.require(needed)

    def logits(self, sequence: Sequence) -> Logits:
        """The next token's, after computing whatever is pending."""
        while sequence.logits is None:
            self.step(sequence)
        return sequence.logits

    def step(self, sequence: Sequence, draft: Items[int] = ()) -> None:
        """One chunk of a sequence's pending tokens, or its last token with a draft to verify."""
        with self.working():
            start = self._align(sequence)
            if start + 1 < len(sequence.tokens):
                draft = ()
            count = self._chunk(sequence, start, wanted=1)
            room = self.layout.context_length - len(sequence.tokens)
            longest = self.decoder.longest_step(start, 1 + len(draft)) or 1 + LONGEST_DRAFT
            draft = [] if self._evicts else draft[: min(room, longest - 1, LONGEST_DRAFT)]
            rows = self._compute(sequence, count, draft, 1 + len(draft))
            if sequence.trusted == len(sequence.tokens):
                sequence.ahead.extend(zip(draft, rows[1:], strict=True))
                sequence.logits = rows[0]
            if count > 1 or sequence.trusted <= sequence.prompt_length:
                self._checkpoint(sequence, sequence.trusted in sequence.marks)

    def decode(self, sequences: Items[Sequence]) -> dict[Sequence, GenloopError]:
        """The one pending token of each, in a single call. Returns those that failed alone."""
        with self.working():
            for sequence in sequences:
                self._align(sequence)
            by_cache = {s.cache: s for s in sequences if s.cache.length + 1 == len(s.tokens)}
            if len(caches := self._similar(list(by_cache))) < 2:
                return {}
            caches = seat_together(caches)
            tokens = np.array([by_cache[cache].tokens[-1:] for cache in caches])
            logits = self.decoder.forward(Step(caches, tokens, 1))
            failed = []
            for cache, rows in zip(caches, logits, strict=True):
                cache.advance(1)
                if math.isfinite(rows.max()):
                    by_cache[cache].trusted, by_cache[cache].logits = cache.length, rows[0]
                else:
                    failed.append(by_cache[cache])
            return {sequence: self._not_finite(sequence) for sequence in failed}

    def all_logits(self, sequence: Sequence, most: int | None = None) -> Iterator[Logits]:
        """The logits after every pending token, at most so many rows at a time."""
        most = most or max(_SCORED_BYTES // (self.decoder.plan.vocab_size * 4), 2)
        while sequence.trusted < len(sequence.tokens):
            with self.working():
                count = self._chunk(sequence, self._align(sequence), wanted=most)
                rows = self._compute(sequence, count, (), count)
            yield rows

    def close(self) -> None:
        with self.lock:
            if not self.closed:
                self.closed = True
                self.decoder.close()
                self.pool.close()

    def _similar(self, caches: list[Cache]) -> list[Cache]:
        """Every slot is as long as the longest, so a far longer sequence is left to run alone."""
        caches.sort(key=lambda cache: cache.length)
        while caches and caches[-1].length > _ALWAYS_BATCHED:
            if caches[-1].length * len(caches) <= 3 * sum(cache.length for cache in caches):
                break
            caches.pop()
        return caches

    def _align(self, sequence: Sequence) -> int:
        """Drop from the cache what is not trusted. The last token is run again for its logits."""
        cache = sequence.cache
        target = min(sequence.trusted, cache.length, len(sequence.tokens) - 1)
        if target < cache.length:
            sequence.trusted = target = sequence.resume_point(target)
            cache.rewind(target)
        sequence.trusted = cache.length
        if cache.length and cache.length == next(iter(sequence.marks), None):
            self._checkpoint(sequence, is_marked=True)
        return cache.length

    def _chunk(self, sequence: Sequence, start: int, wanted: int) -> int:
        """The tokens in the next step. An image is never split."""
        if len(sequence.tokens) - start == 1:
            return 1
        count = self._fitting_tokens(sequence, start, wanted)
        end = start + (count if wanted == 1 else min(count, wanted))
        for image in sequence.images:
            if image.start < end < image.end:
                end = image.start if image.start > start else image.end
        return end - start

    def _fitting_tokens(self, sequence: Sequence, start: int, wanted: int) -> int:
        length = len(sequence.tokens)
        chunk = self.layout.chunk_at(min(length, start + self.layout.chunk))
        if longest := self.decoder.longest_step(start, wanted):
            count = min(length - start, chunk, longest)
            count -= self.decoder.pads_without_logits(count)
            return 1 if self.decoder.pads_without_logits(count) else count
        stop = next((mark for mark in sequence.marks if start < mark < length), length)
        if self.layout.step_sizes:
            # Attention is tuned for each length of past too, so those are kept to whole chunks.
            return min(stop - start, chunk)
        # The short chunk goes first, so that the prompt's end can be rewound a whole chunk.
        return (stop - start) % chunk or chunk

    def _compute(self, sequence: Sequence, count: int, draft: Items[int], wanted: int) -> Logits:
        cache, start = sequence.cache, sequence.cache.length
        tokens = np.array([[*sequence.tokens[start : start + count], *draft]], np.int64)
        images = [image for image in sequence.images if start <= image.start < start + count]
        padding = self.layout.padding(start, tokens.shape[1])
        cache.reserve(tokens.shape[1] + padding, expected_length=len(sequence.tokens))
        # An operator that evicts may have done so before the step was cut short.
        with cache.changing() if self._evicts else nullcontext():
            rows: Logits = self.decoder.forward(Step([cache], tokens, wanted, images, padding))[0]
            cache.advance(tokens.shape[1])
        if not math.isfinite(rows.max()):
            raise self._not_finite(sequence)
        sequence.trusted = start + count
        return rows

    def _checkpoint(self, sequence: Sequence, is_marked: bool) -> None:
        """At marks, and at intervals in prefill. Never in decode, which must not allocate."""
        cache, layout = sequence.cache, self.layout
        last = cache.checkpoints[-1].length if cache.checkpoints else 0
        spacing = layout.chunk if is_marked else layout.checkpoint_interval
        if cache.length - last >= spacing and cache.length == sequence.trusted:
            with suppress(MemoryError):
                cache.checkpoint(self.idle_bytes // 2)

    def _not_finite(self, sequence: Sequence) -> GenloopError:
        sequence.cache.clear(poisoned=True)
        causes = "the weights may be damaged"
        if self.decoder.plan.activation_dtype == "float16":
            causes = (
                "an activation probably overflowed float16. Use a wider precision, such as fp32"
            )
        if self.decoder.device.provider.fails_silently:
            causes = f"a kernel failed unreported (try `genloop verify`), or {causes}"
        position = f"at token {len(sequence.tokens):,}"
        return ProviderError(f"The logits are not finite (NaN or infinity) {position}: {causes}.")
