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
    schedule_batch,
    schedule_prompts,
    schedule_scoring,
    schedule_step,
)
from genloop.engine.step import StepResult, Work
from genloop.results import FinishReason
from genloop.scheduler.prefixes import PrefixStore
from genloop.scheduler.request import Request
from genloop.scheduler.workers import WorkerThreads
from genloop_models.errors import BusyError, OutOfMemoryError

logger = logging.getLogger("genloop")

MAX_BATCH = 16
# How long a step waits for grammars' masks. An answer that misses a step must leave its batch,
# which copies its cache.
_MASK_SECONDS = 0.005


class Scheduler:
    """Steps the engine for all of a model's requests.

    It has no thread of its own. Whichever caller is waiting for a token takes a step for everyone,
    so a single request runs in its caller's thread, and concurrent ones are batched.
    """

    def __init__(self, engine: Engine, prefixes: PrefixStore, workers: WorkerThreads) -> None:
        self.max_batch = MAX_BATCH
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._engine = engine
        self._limits = engine.limits
        self._prefixes = prefixes
        self._workers = workers
        # The mutex is entered directly, because Ctrl-C can land inside a condition's own `with` and
        # leave it held.
        self._mutex = threading.RLock()
        self._changed = threading.Condition(self._mutex)
        self._driver: int | None = None  # The thread that is taking a step.
        self._is_full = False  # A request was preempted, and none has ended since.

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Take steps, or wait while another thread takes them, until `is_done()` is true."""
        while not is_done():
            self._take_turn(self._step, is_done)

    def cancel(self, request: Request) -> None:
        """End a request, and wait until it has left the batch."""
        request.is_cancelled = True
        if self._engine.is_inherited:
            return
        while not request.is_over and self._driver != threading.get_ident():
            self._take_turn(self._drop_cancelled, lambda: request.is_over)

    def fail(self, requests: Iterable[Request], error: BaseException) -> None:
        """End these requests with `error`.

        Requests that have already ended are skipped. A background thread calls this when a step
        raises an exception, because that thread has no caller to pass the exception to.
        """

        def fail_all() -> None:
            for request in requests:
                if not request.is_over:
                    self._fail(request, error)

        self._take_turn(fail_all, lambda: False)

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
                self._record(request, result)
        self._pick_tokens(active, scheduled)
        if starved:
            oldest = min(starved, key=lambda request: request.arrival)
            self._make_room(oldest, starved[oldest])

    def _make_room(self, starved: Request, error: OutOfMemoryError) -> None:
        """Preempt a request, because `starved` ran out of memory with nothing left to evict.

        A paused or waiting request is chosen first. Otherwise the newest request is chosen, even if
        that is `starved`.

        If no other request has a KV cache, `starved` is recomputed in short steps. If that was
        already tried, `starved` fails with `error`.
        """
        sequence = starved.sequence
        if others := [r for r in self._holders() if r is not starved and r.sequence.cache.places]:
            self._preempt(
                max([starved, *others], key=lambda r: (not self._is_active(r), r.arrival))
            )
            sequence.limit_steps(None)
        elif starved.preempted_itself_at != len(sequence.tokens):
            # Its own blocks may be in the way: those of a batch that it was in, or of a long step.
            starved.preempted_itself_at = len(sequence.tokens)
            self._preempt(starved)
            sequence.limit_steps(self._limits.lean_step)
        else:
            self._fail(starved, error)

    def _preempt(self, request: Request) -> None:
        """Move a request back to the waiting queue, and free its KV cache.

        The cache is recomputed from the tokens when the request resumes.
        """
        logger.info("Memory is short, so a request gives up its cache and will go on later.")
        self._engine.release(request.sequence)
        request.sequence.limit_steps(None)
        if not request.generation.generated:
            request.cached_tokens = 0
        if request in self.running:
            # The newest is preempted first, so the oldest ends up in front.
            self.waiting.appendleft(request)
            self.running = [other for other in self.running if other is not request]
            self._is_full = True

    def _holders(self) -> list[Request]:
        """Return the requests that hold cache memory: all running ones, and some waiting ones."""
        return [*self.running, *(r for r in self.waiting.copy() if r.sequence.cache.places)]

    def _is_active(self, request: Request) -> bool:
        return request in self.running and not request.is_paused

    def _pick_tokens(self, active: list[Request], computed: Collection[Request]) -> None:
        """Sample tokens for each active request that has a prediction.

        `computed` has the requests that took part in this step. If a request's grammar mask is not
        ready in time, the request is skipped, so as not to delay the other requests.
        """
        deadline = time.perf_counter() + _MASK_SECONDS
        for request in active:
            # A verified draft gives predictions for several tokens.
            while request.sequence.prediction is not None and not request.is_over:
                if mask := request.generation.pending_mask:
                    # With nothing computed there is nobody to delay, and waiting beats spinning.
                    may_wait = request in computed or not computed
                    if not wait([mask], max(deadline - time.perf_counter(), 0) * may_wait).done:
                        break
                self._pick(request)

    def _schedule(self, active: list[Request]) -> dict[Request, Work]:
        """Decide what the next step computes for each active request.

        Every decoding request gets a decode step. The step also prefills either one chunk of one
        prompt, or a batch of short prompts.
        """
        pending = [request for request in active if request.sequence.prediction is None]
        batch = schedule_batch([r.sequence for r in pending if not r.is_scoring], self._limits)
        decoding = [r for r in pending if r.sequence in batch or r.sequence.is_decoding]
        prefilling = [request for request in pending if request not in decoding]
        unscored = takewhile(lambda request: not request.is_scoring, prefilling)
        prompts = schedule_prompts([request.sequence for request in unscored], self._limits)
        prefilling = [r for r in prefilling if r.sequence in prompts] or prefilling[:1]
        for request in prefilling if prompts else ():
            request.cached_tokens = 0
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
                guess = request.generation.guess(work.draft, work.batched)
                scheduled[request] = work._replace(guess=guess)
        return scheduled

    def _schedule_alone(self, request: Request) -> Work:
        """Decide what the next step computes for an unbatched request, including any draft."""
        if request.is_scoring:
            rows = self._limits.scored_rows
            return schedule_scoring(request.sequence, self._limits, rows, is_kept=True)
        generation = request.generation
        # The fused kernels give a token the same result whatever the draft.
        draft = generation.propose() if self._engine.is_fused else generation.propose_repeatably()
        return schedule_step(request.sequence, self._limits, draft, is_kept=True)

    def _record(self, request: Request, result: StepResult) -> None:
        if result.error:
            self._fail(request, result.error)
            return
        if request.scorer and request.is_scoring:
            with self._failing(request):
                request.scorer.record(result)
        if not request.is_over:
            request.sequence.commit(result)
            self._prefixes.remember_prompt_end(request.sequence, bool(request.scorer))
            request.drafted_tokens += len(request.sequence.draft_predictions)
            self._end_if_no_room(request)

    def _end_if_no_room(self, request: Request) -> None:
        """Finish a request if its length limit allows no new tokens.

        A request that wants prompt logprobs is not finished until the logprobs are computed.
        """
        if request.generation.finish_reason and not (request.is_over or request.is_scoring):
            request.add(request.generation.end("length"))
            self._finish(request)

    def _take_turn(self, work: Callable[[], None], is_done: Callable[[], object]) -> None:
        """Call the function `work` as soon as no other thread is taking a step.

        If `is_done()` becomes true first, return without calling `work`.
        """
        self._engine.require_own_process()
        me = threading.get_ident()
        if self._driver == me:
            raise BusyError("A logits processor cannot generate with the model that is calling it.")
        try:
            with self._mutex:
                # The timeout lets Windows deliver Ctrl-C, and covers a lost notification.
                while not self._changed.wait_for(lambda: self._driver is None or is_done(), 0.2):
                    pass
                if is_done():
                    return
                self._driver = me
            work()
        finally:
            if self._driver == me:
                self._driver = None  # Before any call, at which Ctrl-C could land.
                with self._mutex:
                    self._changed.notify_all()

    def _admit(self) -> None:
        """Start waiting requests in order, while the batch has free slots and there is memory."""
        active = sum(not request.is_paused for request in self.running)
        # A request that started now would take the memory that was just freed for the others.
        free_slots = 0 if self._is_full and active else self.max_batch - active
        for request in self.waiting.copy() if self.waiting else ():
            if free_slots <= 0:
                return
            if request.has_started and request.is_paused:
                continue
            free_slots -= 1  # A request that awaits a prefix reserves its slot.
            with self._failing(request):
                if self._awaits_prefix(request):
                    continue
                if not self._start(request):
                    return
            self._end_if_no_room(request)

    def _awaits_prefix(self, request: Request) -> bool:
        """Return whether a request should wait for another request to prefill a shared prefix."""
        if request.follows:
            leader, length = request.follows
            if leader in self.running and leader.sequence.num_computed < length:
                return True
            request.follows = None
        sequence = request.sequence
        leaders = {r.sequence: r for r in self.running if r.is_prefilling}
        if leaders and not (sequence.num_computed or request.is_scoring):
            others = [other.sequence for other in self.running]
            if coming := self._prefixes.coming_for(sequence, list(leaders), others):
                leading, length = coming
                leading.expect_branches_at([*{*leading.branch_points, length}])
                request.follows = leaders[leading], length
        return request.follows is not None

    def _start(self, request: Request) -> bool:
        """Move a request from waiting to running. Return False if it must wait for memory."""
        sequence, options = request.sequence, request.generation.options
        runs_to_limit = options.ignore_eos and options.max_new_tokens is not None
        # The tokens that it is sure to generate, and so needs memory for.
        certain = request.generation.room if runs_to_limit else options.min_new_tokens
        is_computed = request.is_scoring or not request.generation.finish_reason
        if is_computed:
            certain = max(certain - (0 if runs_to_limit else request.generation.generated), 0)
            # The last token of an answer is never computed.
            length = len(sequence.tokens) + max(min(certain, request.generation.room) - 1, 0)
            holders = [other.sequence for other in self._holders()]
            left = self._engine.require_room(sequence, length, holders)
            active = (other.sequence for other in self.running if not other.is_paused)
            if sum(self._engine.pool.nbytes(len(other.tokens)) for other in active) > left:
                return False
        if not request.has_started:
            request.mark_started()
            if is_computed and not (sequence.num_computed or request.is_scoring):
                running = [other.sequence for other in self.running]
                request.cached_tokens = self._prefixes.seed(sequence, running)
        request.generation.look_ahead(self._workers)
        self.running = [*self.running, request]
        self.waiting.remove(request)
        return True

    def _pick(self, request: Request) -> None:
        length = len(request.sequence.tokens)
        try:
            request.add(chunk := request.generation.pick())
            if request.sequence.prediction:  # Only an accepted draft token brings a prediction.
                request.accepted_tokens += 1
            if chunk.finish_reason:
                self._finish(request)
            else:
                request.generation.look_ahead(self._workers)
        except Exception as error:
            self._fail(request, error)
        except BaseException:
            # A request that is interrupted between choosing a token and reporting it cannot go on.
            request.is_cancelled |= len(request.sequence.tokens) != length
            raise

    @contextmanager
    def _failing(self, request: Request) -> Iterator[None]:
        """Fail this request if the `with` block raises an exception.

        The exception is stored on the request and is not re-raised.
        """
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
            with self._failing(request):
                self._prefixes.keep(request.sequence)
        request.conclude()
        self._remove(request)

    def _drop_cancelled(self) -> None:
        """End any requests that were cancelled or have timed out.

        Requests that had already ended are also removed from the running and waiting lists.
        """
        for request in (*self.running, *self.waiting.copy()):
            if request.is_over:
                self._remove(request)
            elif request.must_end:
                reason: FinishReason = "cancelled" if request.is_cancelled else "timeout"
                request.add(request.generation.end(request.generation.finish_reason or reason))
                self._finish(request)

    def _remove(self, request: Request) -> None:
        self._is_full &= request not in self.running
        self.running = [other for other in self.running if other is not request]
        request.follows = None
        if request in self.waiting.copy():
            self.waiting.remove(request)
