"""The `Engine` class, through which every forward call of a model passes."""

import logging
import math
import os
import traceback
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from genloop.decoder.decoder import Decoder, to_genloop_error
from genloop.decoder.inputs import ForwardBatch, is_pending_draft
from genloop.decoder.prediction import Prediction
from genloop.engine import timing
from genloop.engine.limits import StepLimits
from genloop.engine.sequence import Sequence
from genloop.engine.step import StepResult, StepWork
from genloop_kv import (
    BlockPool,
    GroupSpec,
    SequenceCache,
    bytes_needed,
    gather_batch,
    max_length_within,
)
from genloop_models.errors import GenloopError, OutOfMemoryError, ProviderError, format_bytes
from genloop_models.store.held import HeldFileSet

logger = logging.getLogger("genloop")

T = TypeVar("T")

_FALLBACK_IDLE_BYTES = 1 << 30
_CACHED_CHAT_TOKENS = 16_384  # By default, the prefix cache should have room for such a chat.


class Engine:
    """Runs a model's decoder and owns the memory pool for the KV caches.

    Prefill, decode, draft verification, scoring and batching all go through `run`. The `scheduling`
    module decides what to compute, and `Sequence.commit` records what was computed. Threads may
    share an engine, because one lock guards the decoder and the pool.
    """

    def __init__(
        self,
        decoder: Decoder,
        groups: Items[GroupSpec],
        limits: StepLimits,
        weight_files: HeldFileSet,
        max_idle_bytes: int | None,
        max_bytes: int | None = None,
    ) -> None:
        """Create the engine and its KV cache pool.

        `groups` has one cache layout for each group of similar layers. `max_bytes`, if given, caps
        the whole pool. `max_idle_bytes` caps the pool's idle memory: the prefix cache plus unused
        buffers. If `max_idle_bytes` is None, a default is chosen from the free memory.
        """
        self.limits = limits
        # Users set the two limits with the load options `max_cache_bytes` and `prefix_cache_bytes`.
        self.pool = BlockPool(groups, decoder.memory, max_bytes=max_bytes)
        # The limit on memory that no running sequence uses. Spare blocks may take half of it, and
        # so may one sequence's checkpoints.
        self.max_idle_bytes = (
            self._default_max_idle_bytes() if max_idle_bytes is None else max_idle_bytes
        )
        self.pool.max_spare_bytes = self.max_idle_bytes // 2
        self.lock = decoder.lock
        self.step_times = timing.StepTimes()
        self.closed = False
        self._decoder = decoder
        self._weight_files = weight_files
        self._pid = os.getpid()
        self._steps_overwrite_rows = any(group.retention.steps_overwrite_rows for group in groups)
        self._last_batch_failed = False

    @property
    def is_in_fork(self) -> bool:
        """Return whether this process is a fork of the one that loaded the model.

        A fork may inherit a lock that is never released, so using the engine could deadlock.
        """
        return os.getpid() != self._pid

    @property
    def is_fused(self) -> bool:
        """Return whether steps of a few tokens run on genloop's fused GPU kernels."""
        return self._decoder.fused is not None

    def run(self, works: Items[StepWork]) -> list[StepResult]:
        """Run one model step for several sequences, and return a result for each, in order.

        One sequence's failure is reported in its result, and does not stop the others.
        """
        self.require_not_forked()
        with self.lock:
            batched = [work for work in works if work.batched]
            together = self._run_batched([work for work in batched if not work.num_logits])
            together |= self._run_batched([work for work in batched if work.num_logits])
            return [together.get(work.cache) or self._run_alone(work) for work in works]

    def new_sequence(self) -> Sequence:
        self.require_open()
        return Sequence(SequenceCache(self.pool), self.limits.rope_thresholds)

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's KV cache. The tokens are kept, so the cache can be recomputed."""
        if not self.is_in_fork:
            with self.lock:
                sequence.cache.clear()

    def require_room(self, sequence: Sequence, length: int, others: Items[Sequence] = ()) -> float:
        """Raise OutOfMemoryError if the sequence's KV cache could never grow to `length` tokens.

        Memory held by the sequences in `others` counts as free, since they can be preempted. Return
        how many bytes would still be free with a cache of that length, or infinity if that is
        unknown.
        """
        with self.locked(f"for {length:,} tokens"):
            room = self.pool.max_bytes_for([own.cache for own in (sequence, *others)])
            if room is None:
                return math.inf
            if (needed := bytes_needed(self.pool.groups, length)) <= room:
                return room - needed
            longest = max_length_within(self.pool.groups, room, length)
            remedy = "raise max_cache_bytes" if self._is_pool_capped() else "free some memory"
            error = OutOfMemoryError(
                f"The KV cache needs {format_bytes(needed)} for {length:,} tokens, and has room "
                f"for {format_bytes(room)}, which is {longest:,} tokens of prompt and answer. Use "
                f"fewer tokens, {remedy}, or close any other generators."
            )
            error.is_too_long = True
            raise error

    def call_with_oom_retry(self, function: Callable[[], T], activity: str) -> T:
        """Return `function()`, retrying once if memory runs out.

        This is for functions that allocate outside the KV cache pool. Before the retry, the pool
        frees its unused buffers, KV cache snapshots and cached prefixes. `activity` is a phrase for
        error messages, such as "in a step".
        """
        with self.lock:
            with suppress(OutOfMemoryError), self.locked(activity):
                return function()
            self.pool.evict_all()
            with self.locked(activity):
                return function()

    @contextmanager
    def locked(self, activity: str = "in a step", uses_weights: bool = True) -> Iterator[None]:
        """Hold the engine's lock, which every use of the KV cache pool or the decoder requires.

        Any `Exception` in the `with` block is re-raised as a GenloopError, whose message includes
        the phrase `activity`. If `uses_weights` is true, also raise an error if a memory-mapped
        weight file has changed on disk.
        """
        self.require_not_forked()
        with self.lock:
            self.require_open()
            try:
                # Check before, since reading a truncated mapping kills the process, and after, in
                # case a file was written to meanwhile.
                if uses_weights:
                    self._weight_files.require_mapped_unchanged()
                yield
                if uses_weights:
                    self._weight_files.require_mapped_unchanged()
            except GenloopError:
                raise
            except Exception as cause:
                raise to_genloop_error(cause, activity) from cause

    def require_not_forked(self) -> None:
        if self.is_in_fork:
            raise GenloopError(
                "This model was loaded before a fork, and its threads and device exist only in the "
                "parent. Load it in the child, or start processes with the 'spawn' method."
            )

    def require_open(self) -> None:
        self.require_not_forked()
        if self.closed:
            raise GenloopError("The model is closed. Load it again.")

    def close(self) -> None:
        with self.lock:
            if not self.closed:
                self.closed = True
                self._decoder.close()
                self.pool.close()

    def _default_max_idle_bytes(self) -> int:
        """Return the default cap on idle KV memory: the prefix cache plus unused buffers."""
        if (free := self.pool.free_bytes()) is None:
            return _FALLBACK_IDLE_BYTES
        chat = self.pool.bytes_to_allocate(
            min(self.limits.context_length, _CACHED_CHAT_TOKENS), self.limits.chunk_size
        )
        # An eighth of the device's free memory, or more if a long chat needs more.
        return max(free // 8, min(2 * chat, 3 * free // 4))

    def _is_pool_capped(self) -> bool:
        """Return whether the option `max_cache_bytes` is a tighter limit than device memory."""
        limit = self.pool.max_bytes
        return limit is not None and self.pool.free_bytes() == limit - self.pool.held_bytes

    def _run_alone(self, work: StepWork) -> StepResult:
        try:
            with self.locked():
                if not _rewind_for(work):
                    return StepResult(work)
                if work.checkpoint_before:
                    self._checkpoint(work)
                result = self._build_result(work, self._forward_alone(work))
                if len(work.tokens) > 1 and not (work.num_upcoming or result.error):
                    byte_limit = self.max_idle_bytes // 2
                    with suppress(MemoryError):  # Its next step will try again.
                        work.cache.shrink_windows(byte_limit, work.likely_resume_points)
                if work.checkpoint_after and not result.error:
                    self._checkpoint(work)
                return result
        except OutOfMemoryError as error:
            return self._handle_out_of_memory(work, error)
        except GenloopError as error:
            return StepResult(work, error=error)

    def _handle_out_of_memory(self, work: StepWork, error: OutOfMemoryError) -> StepResult:
        """Recover after the step `work` ran out of memory, and return the result for that step.

        Cached prefixes and unused KV buffers are freed, and the result asks for a retry with half
        as many tokens, down to `limits.low_memory_step`. If a retry at that minimum fails too, the
        result carries `error`.
        """
        _release_frames(error)
        self.pool.evict_all()  # The provider's own allocations do not ask the pool.
        limit, least = work.max_step_tokens, self.limits.low_memory_step
        if limit and limit <= least:
            return StepResult(work, error=error)
        tried = min(len(work.tokens), limit) if limit else len(work.tokens)
        return StepResult(work, max_step_tokens=max(tried // 2, least))

    def _forward_alone(self, work: StepWork) -> list[Prediction]:
        cache, started = work.cache, timing.clock()
        tokens = np.array([[*work.tokens, *work.draft]], np.int64)
        self._shrink_other_windows(tokens.size + work.padding, cache)
        num_upcoming = max(work.num_upcoming - work.padding, 0)
        cache.reserve(tokens.size + work.padding, num_upcoming, bool(work.draft))
        batch = ForwardBatch(
            [cache],
            tokens,
            work.num_logits,
            work.media,
            work.padding,
            target_hidden=work.target_hidden,
            sequence_length=work.expected_length,
            gpu_sampling=[work.gpu_sampling] if work.gpu_sampling else [],
        )
        predictions = self._forward(batch, [tokens.size])
        if len(work.tokens) == 1:
            # Prefer the GPU's own timing, since the GPU may have begun this step before the call.
            seconds = predictions[0].outputs.device_seconds or timing.clock() - started
            self.step_times.record(tokens.size, seconds)
        return predictions

    def _shrink_other_windows(self, num_tokens: int, keep: SequenceCache | None = None) -> None:
        """Free memory for a step of `num_tokens` tokens, by shrinking sliding-window KV buffers.

        Prefill enlarges a sequence's window buffers to hold a whole chunk. This method returns the
        other sequences' buffers to their normal size. `keep` is the step's own cache.
        """
        # A short step fits in window buffers of normal size, and so needs no memory freed.
        for cache in list(self.pool.caches) if num_tokens > self.limits.low_memory_step else ():
            if cache is not keep and cache.idle_since is None:
                cache.shrink_windows()

    def _run_batched(self, works: Items[StepWork]) -> dict[SequenceCache, StepResult]:
        """Run several sequences' steps as one batch. Return each result, keyed by its KV cache.

        If the batch fails, return `{}`. The caller then runs each sequence separately, so that only
        the sequences at fault get an error.
        """
        if not works:
            return {}
        try:
            with self.locked():
                results = self._forward_batched([work for work in works if _rewind_for(work)])
        except GenloopError as error:
            _release_frames(error)
            # A fault that persists would otherwise be reported for every token.
            level = logging.DEBUG if self._last_batch_failed or self.closed else logging.WARNING
            # Giving up batching is a normal way to save memory.
            if isinstance(error, OutOfMemoryError):
                level = min(level, logging.INFO)
            message = "A step of %d sequences failed, so they run one at a time, more slowly. %s"
            logger.log(level, message, len(works), str(error))
            self._last_batch_failed = True
            return {}
        self._last_batch_failed = False
        return results

    def _forward_batched(self, works: Items[StepWork]) -> dict[SequenceCache, StepResult]:
        """Make one forward call for several sequences, or return `{}` if they cannot share one."""
        decoder = self._decoder
        # Once the fused kernels have failed, the provider may be unable to take their batches.
        if len(works) < 2 or not (self.is_fused or decoder.device.provider.can_batch(decoder.plan)):
            return {}
        by_cache = {work.cache: work for work in works}
        for work in (work for work in works if work.checkpoint_before):
            self._checkpoint(work)
        caches, num_new = list(by_cache), len(works[0].tokens) + works[0].padding
        if self.is_fused and num_new == 1:  # Its kernels read each sequence where it lies.
            for cache in caches:
                cache.reserve(1)
        else:
            self._shrink_other_windows(num_new)
            caches = gather_batch(caches, num_new)
        works = [by_cache[cache] for cache in caches]
        tokens = np.array([[*w.tokens, *[w.tokens[-1]] * w.padding] for w in works], np.int64)
        gpu_sampling = [work.gpu_sampling for work in works if work.gpu_sampling]
        gpu_sampling = gpu_sampling if len(gpu_sampling) == len(works) else []
        batch = ForwardBatch(caches, tokens, works[0].num_logits, gpu_sampling=gpu_sampling)
        predictions = self._forward(batch, [len(work.tokens) for work in works])
        return {w.cache: self._build_result(w, predictions[i : i + 1]) for i, w in enumerate(works)}

    def _forward(self, batch: ForwardBatch, token_counts: Items[int]) -> list[Prediction]:
        """Run the decoder on a batch, and advance the length of each KV cache.

        `token_counts` has the number of new tokens for each cache, excluding padding.
        """
        try:
            predictions = self._decoder.forward(batch)
            for cache, count in zip(batch.caches, token_counts, strict=True):
                cache.advance(count)
            return predictions
        except BaseException:
            # Rows or state that were there before the step may already be gone.
            for cache in batch.caches if self._steps_overwrite_rows else ():
                cache.recover_from_failed_step()
            raise

    def _build_result(self, work: StepWork, predictions: list[Prediction]) -> StepResult:
        """Build one sequence's step result from the model's predictions.

        If the logits are not finite, the KV cache is cleared and the result carries an error.
        """
        if all(prediction.is_finite for prediction in predictions):
            if is_pending_draft(work.draft):  # Placeholders, which the GPU filled in as it ran.
                computed = predictions[0].outputs.input_ids
                work = work._replace(draft=computed[1:] if computed else [0] * len(work.draft))
            return StepResult(work, predictions)
        work.cache.clear(poisoned=True)
        error = ProviderError(
            f"The logits are not finite (NaN or infinity) at token {work.end:,}: "
            f"{self._decoder.causes_of_nan()}."
        )
        return StepResult(work, error=error)

    def _checkpoint(self, work: StepWork) -> None:
        with suppress(MemoryError):  # A checkpoint only saves time.
            work.cache.checkpoint(self.max_idle_bytes // 2, work.likely_resume_points)


def _release_frames(error: BaseException | None) -> None:
    """Clear the locals in an error's traceback, so that they cannot keep KV buffers alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _rewind_for(work: StepWork) -> bool:
    """Rewind the KV cache to `work.start` tokens. Return False if the cache ends up shorter."""
    # Sliding-window and recurrent layers forget old tokens. A rewind may therefore have to fall
    # back to an earlier saved state, or to an empty cache.
    return work.cache.rewind(work.start) == work.start
