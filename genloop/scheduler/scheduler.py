"""Continuous batching: requests join and leave between steps."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from itertools import takewhile

from genloop.engine.engine import Engine
from genloop.engine.scheduling import (
    schedule_decode_batch,
    schedule_prefill_batch,
    schedule_scoring,
    schedule_step,
)
from genloop.engine.step import StepResult, StepWork
from genloop.results import FinishReason
from genloop.scheduler.prefixes import PrefixCache
from genloop.scheduler.request import Request
from genloop.scheduler.workers import WorkerThreads
from genloop_models.errors import BusyError, OutOfMemoryError

logger = logging.getLogger("genloop")

MAX_BATCH = 16
# How long a step waits for grammars' token masks. A short wait is worthwhile, because a request
# that misses a step must leave its batch, and leaving means copying its KV cache.
_MASK_WAIT_SECONDS = 0.005


class Scheduler:
    """Steps the engine for all of a model's requests.

    It has no thread of its own. Whichever caller is waiting for a token takes a step for everyone,
    so a single request runs in its caller's thread, and concurrent ones are batched.
    """

    def __init__(self, engine: Engine, prefix_cache: PrefixCache, workers: WorkerThreads) -> None:
        self.max_batch = MAX_BATCH
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._engine = engine
        self._limits = engine.limits
        self._prefix_cache = prefix_cache
        self._workers = workers
        # The mutex is entered directly, because Ctrl-C can land inside a condition's own `with` and
        # leave it held.
        self._mutex = threading.RLock()
        self._changed = threading.Condition(self._mutex)
        self._stepping_thread: int | None = None
        self._is_memory_full = False  # A request was preempted, and none has ended since.

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Take steps, or wait while another thread takes them, until `is_done()` is true."""
        while not is_done():
            self._run_exclusively(self._step, is_done)

    def cancel(self, request: Request) -> None:
        """End a request, and wait until it has left the batch."""
        request.is_cancelled = True
        if self._engine.is_in_fork:
            return
        while not request.is_finished and self._stepping_thread != threading.get_ident():
            self._run_exclusively(self._drop_cancelled, lambda: request.is_finished)

    def fail(self, requests: Iterable[Request], error: BaseException) -> None:
        """End these requests with `error`.

        Requests that have already ended are skipped. A background thread calls this when a step
        raises an exception, because that thread has no caller to pass the exception to.
        """

        def fail_all() -> None:
            for request in requests:
                if not request.is_finished:
                    self._fail(request, error)

        self._run_exclusively(fail_all, lambda: False)

    def _step(self) -> None:
        """Take one step for all running requests: schedule it, run it, and record its results."""
        self._drop_cancelled()
        self._admit()
        active = [request for request in self.running if not request.is_paused]
        scheduled = self._schedule(active)
        results = self._engine.run(list(scheduled.values()))
        starved: dict[Request, OutOfMemoryError] = {}
        for request, result in zip(scheduled, results, strict=True):
            if isinstance(result.error, OutOfMemoryError):
                starved[request] = result.error
            else:
                self._record_result(request, result)
        self._sample_tokens(active, scheduled)
        if starved:
            oldest = min(starved, key=lambda request: request.arrival_order)
            self._preempt_for(oldest, starved[oldest])

    def _preempt_for(self, starved: Request, error: OutOfMemoryError) -> None:
        """Free memory by preempting one request, after the request `starved` ran out of memory.

        Paused or waiting requests that hold a KV cache are preempted first, and then the newest
        running request, which may be `starved` itself.

        If only `starved` holds a KV cache, it gets one retry, in which its cache is rebuilt. If it
        runs out of memory again before its next token, it fails with `error`.
        """
        sequence = starved.sequence
        # The engine has already evicted the prefix cache and all unused buffers.
        holders = self._requests_holding_cache()
        if others := [r for r in holders if r is not starved and r.sequence.cache.locations]:
            victim = max(starved, *others, key=lambda r: (not self._is_active(r), r.arrival_order))
            self._preempt(victim)
            sequence.set_max_step_tokens(None)
        elif starved.self_preempted_length != len(sequence.tokens):
            # Its own buffers may be oversized, left over from a batch or a long prefill chunk.
            starved.self_preempted_length = len(sequence.tokens)
            self._preempt(starved)
            # Smaller prefill chunks need less temporary memory.
            sequence.set_max_step_tokens(self._limits.low_memory_step)
        else:
            self._fail(starved, error)

    def _preempt(self, request: Request) -> None:
        """Move a request back to the waiting queue, and free its KV cache.

        The cache is recomputed from the tokens when the request resumes.
        """
        logger.info("Memory is short, so a request gives up its cache and will go on later.")
        self._engine.release(request.sequence)
        request.sequence.set_max_step_tokens(None)
        if not request.generation.num_generated:
            request.num_cached_tokens = 0
        if request in self.running:
            # The newest is preempted first, so the oldest ends up in front.
            self.waiting.appendleft(request)
            self.running = [other for other in self.running if other is not request]
            self._is_memory_full = True

    def _requests_holding_cache(self) -> list[Request]:
        """Return all running requests, plus any waiting request that already has a KV cache."""
        return [*self.running, *(r for r in self.waiting.copy() if r.sequence.cache.locations)]

    def _is_active(self, request: Request) -> bool:
        return request in self.running and not request.is_paused

    def _sample_tokens(self, active: list[Request], scheduled: Collection[Request]) -> None:
        """Sample tokens for each active request whose next-token logits are ready.

        With structured output, sampling also needs the grammar's token mask from a worker thread. A
        request whose mask is late is left for a later step. `scheduled` holds the requests that ran
        in this step, whose masks get a few more milliseconds to arrive.
        """
        deadline = time.perf_counter() + _MASK_WAIT_SECONDS
        for request in active:
            # A verified draft gives predictions for several tokens.
            while request.sequence.prediction is not None and not request.is_finished:
                if mask := request.generation.pending_mask:
                    # Waiting delays the other requests, so wait only for a request that just ran.
                    # If none ran, nobody is delayed, and waiting avoids a busy loop.
                    may_wait = request in scheduled or not scheduled
                    if not wait([mask], max(deadline - time.perf_counter(), 0) * may_wait).done:
                        break
                self._sample_token(request)

    def _schedule(self, active: list[Request]) -> dict[Request, StepWork]:
        """Choose the tokens that each active request computes in the next scheduler step.

        Every request that is past its prefill gets to decode. Prefill is limited to one chunk of
        one prompt, or to one batch of short prompts.
        """
        pending = [request for request in active if request.sequence.prediction is None]
        batchable = [request.sequence for request in pending if not request.is_scoring]
        batch = schedule_decode_batch(batchable, self._limits)
        decoding = [r for r in pending if r.sequence in batch or r.sequence.is_decoding]
        prefilling = [request for request in pending if request not in decoding]
        unscored = takewhile(lambda request: not request.is_scoring, prefilling)
        prompts = schedule_prefill_batch([request.sequence for request in unscored], self._limits)
        prefilling = [r for r in prefilling if r.sequence in prompts] or prefilling[:1]
        for request in prefilling if prompts else ():
            request.num_cached_tokens = 0
        for request in prefilling:  # It goes to the back, so that prompts take turns.
            self.running = [*(other for other in self.running if other is not request), request]
        scheduled = {}
        for request in (*prefilling, *decoding):
            try:
                shared = prompts.get(request.sequence) or batch.get(request.sequence)
                scheduled[request] = shared or self._schedule_alone(request)
            except Exception as error:
                self._fail(request, error)
        # If the step is a single decode call and nobody waits, the device can run ahead.
        is_one_call = len(active) == len(decoding) == len(scheduled) == (len(batch) or 1)
        if is_one_call and not self.waiting and self._engine.is_fused:
            for request, work in scheduled.items():
                gpu_sampling = request.generation.gpu_sampling_params(work.draft, work.batched)
                scheduled[request] = work._replace(gpu_sampling=gpu_sampling)
        return scheduled

    def _schedule_alone(self, request: Request) -> StepWork:
        """Plan the next forward pass for a request that is not part of a batch in this step.

        If the request uses speculative decoding, this also proposes the draft tokens to verify.
        """
        if request.is_scoring:
            rows = self._limits.max_logit_rows
            return schedule_scoring(request.sequence, self._limits, rows, for_prefix_cache=True)
        generation = request.generation
        # With genloop's fused GPU kernels, a token's logits do not depend on the draft's length.
        if self._engine.is_fused:
            draft = generation.propose_draft()
        else:
            draft = generation.propose_repeatable_draft()
        return schedule_step(request.sequence, self._limits, draft, for_prefix_cache=True)

    def _record_result(self, request: Request, result: StepResult) -> None:
        if result.error:
            self._fail(request, result.error)
            return
        if request.scorer and request.is_scoring:
            with self._fail_on_error(request):
                request.scorer.record(result)
        if not request.is_finished:
            request.sequence.commit(result)
            self._prefix_cache.save_prompt_result(request.sequence, bool(request.scorer))
            request.num_drafted_tokens += len(request.sequence.draft_predictions)
            self._finish_if_at_length_limit(request)

    def _finish_if_at_length_limit(self, request: Request) -> None:
        """Finish a request if its length limit allows no new tokens.

        A request that wants prompt logprobs is not finished until the logprobs are computed.
        """
        if request.generation.finish_reason and not (request.is_finished or request.is_scoring):
            request.add_chunk(request.generation.end("length"))
            self._finish(request)

    def _run_exclusively(self, function: Callable[[], None], is_done: Callable[[], object]) -> None:
        """Call `function` as soon as no other thread is taking a step.

        If `is_done()` becomes true first, return without calling `function`.
        """
        self._engine.require_not_forked()
        me = threading.get_ident()
        if self._stepping_thread == me:
            raise BusyError("A logits processor cannot generate with the model that is calling it.")
        try:
            with self._mutex:
                # The timeout lets Windows deliver Ctrl-C, and covers a lost notification.
                while not self._changed.wait_for(
                    lambda: self._stepping_thread is None or is_done(), 0.2
                ):
                    pass
                if is_done():
                    return
                self._stepping_thread = me
            function()
        finally:
            if self._stepping_thread == me:
                self._stepping_thread = None  # Before any call, at which Ctrl-C could land.
                with self._mutex:
                    self._changed.notify_all()

    def _admit(self) -> None:
        """Start waiting requests in order, while the batch has free slots and there is memory."""
        active = sum(not request.is_paused for request in self.running)
        # After a preemption, a new request would take the memory freed for the running ones.
        free_slots = 0 if self._is_memory_full and active else self.max_batch - active
        for request in self.waiting.copy() if self.waiting else ():
            if free_slots <= 0:
                return
            if request.has_started and request.is_paused:
                continue
            free_slots -= 1  # A request that awaits a prefix reserves its slot.
            with self._fail_on_error(request):
                if self._should_await_prefix(request):
                    continue
                if not self._try_start(request):
                    return
            self._finish_if_at_length_limit(request)

    def _should_await_prefix(self, request: Request) -> bool:
        """Return whether a request should wait for another request to prefill a shared prefix."""
        if request.awaited_prefix:
            leader, length = request.awaited_prefix
            if leader in self.running and leader.sequence.num_computed < length:
                return True
            request.awaited_prefix = None
        sequence = request.sequence
        leaders = {r.sequence: r for r in self.running if r.is_prefilling}
        if leaders and not (sequence.num_computed or request.is_scoring):
            others = [other.sequence for other in self.running]
            if coming := self._prefix_cache.find_upcoming_prefix(sequence, list(leaders), others):
                leading, length = coming
                leading.set_branch_points([*{*leading.branch_points, length}])
                request.awaited_prefix = leaders[leading], length
        return request.awaited_prefix is not None

    def _try_start(self, request: Request) -> bool:
        """Move a request from waiting to running. Return False if it must wait for memory."""
        sequence, options = request.sequence, request.generation.options
        runs_to_limit = options.ignore_eos and options.max_new_tokens is not None
        # The tokens that it is sure to generate, and so needs memory for.
        certain = request.generation.num_remaining if runs_to_limit else options.min_new_tokens
        is_computed = request.is_scoring or not request.generation.finish_reason
        if is_computed:
            certain = max(certain - (0 if runs_to_limit else request.generation.num_generated), 0)
            certain = min(certain, request.generation.num_remaining)
            length = len(sequence.tokens) + max(certain - 1, 0)  # The last token is never computed.
            holders = [other.sequence for other in self._requests_holding_cache()]
            left = self._engine.require_room(sequence, length, holders)
            lengths = (len(other.sequence.tokens) for other in self.running if not other.is_paused)
            if sum(map(self._engine.pool.bytes_to_allocate, lengths)) > left:
                return False
        if not request.has_started:
            request.mark_started()
            if is_computed and not (sequence.num_computed or request.is_scoring):
                running = [other.sequence for other in self.running]
                request.num_cached_tokens = self._prefix_cache.reuse_prefix(sequence, running)
        request.generation.prefetch_mask(self._workers)
        self.running = [*self.running, request]
        self.waiting.remove(request)
        return True

    def _sample_token(self, request: Request) -> None:
        length = len(request.sequence.tokens)
        try:
            request.add_chunk(chunk := request.generation.sample_and_append())
            if request.sequence.prediction:  # Only an accepted draft token brings a prediction.
                request.num_accepted_tokens += 1
            if chunk.finish_reason:
                self._finish(request)
            else:
                request.generation.prefetch_mask(self._workers)
        except Exception as error:
            self._fail(request, error)
        except BaseException:
            # A request that is interrupted between choosing a token and reporting it cannot go on.
            request.is_cancelled |= len(request.sequence.tokens) != length
            raise

    @contextmanager
    def _fail_on_error(self, request: Request) -> Iterator[None]:
        """Fail this request with any exception from the `with` block, instead of raising it."""
        try:
            yield
        except Exception as error:
            self._fail(request, error)

    def _fail(self, request: Request, error: BaseException) -> None:
        self._engine.release(request.sequence)
        request.error = error
        self._remove(request)

    def _finish(self, request: Request) -> None:
        """Store the request's sequence for prefix reuse, and give the request its result."""
        if request in self.running:
            with self._fail_on_error(request):
                self._prefix_cache.store(request.sequence)
        request.build_result()
        self._remove(request)

    def _drop_cancelled(self) -> None:
        """End any requests that were cancelled or have timed out.

        Requests that had already ended are also removed from the running and waiting lists.
        """
        for request in (*self.running, *self.waiting.copy()):
            if request.is_finished:
                self._remove(request)
            elif request.must_end:
                reason: FinishReason = "cancelled" if request.is_cancelled else "timeout"
                reason = request.generation.finish_reason or reason
                request.add_chunk(request.generation.end(reason))
                self._finish(request)

    def _remove(self, request: Request) -> None:
        self._is_memory_full &= request not in self.running
        self.running = [other for other in self.running if other is not request]
        request.awaited_prefix = None
        if request in self.waiting.copy():
            self.waiting.remove(request)
