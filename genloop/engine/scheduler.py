"""Continuous batching: requests join and leave between steps.

There is no background thread. Whichever caller is waiting takes a step for everyone, so a single
request runs in its caller's thread, and concurrent ones are batched.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from genloop.engine.engine import Engine
from genloop.engine.prefixes import PrefixStore
from genloop.engine.request import Request
from genloop_models.errors import BusyError, OutOfMemoryError

MAX_BATCH = 16


class Scheduler:
    def __init__(self, engine: Engine, prefixes: PrefixStore) -> None:
        self._engine, self._prefixes = engine, prefixes
        self.max_batch = MAX_BATCH
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        # Entered directly: Ctrl-C can land inside a condition's own `with`, and leave it held.
        self._mutex = threading.RLock()
        self._changed = threading.Condition(self._mutex)
        self._driver: int | None = None

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def run_until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self._take_turn(self._step, is_done)

    def cancel(self, request: Request) -> None:
        request.is_cancelled = True
        while not request.is_over and self._driver != threading.get_ident():
            self._take_turn(self._drop_cancelled, lambda: request.is_over)

    def _take_turn(self, work: Callable[[], None], is_done: Callable[[], object]) -> None:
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

    def _step(self) -> None:
        self._drop_cancelled()
        self._admit()
        active = [request for request in self.running if not request.is_paused]
        pending = [request for request in active if request.sequence.logits is None]
        decoding = [request for request in pending if request.sequence.is_decoding]
        # One chunk of one prompt per step, in rotation, so that no prompt stalls the rest.
        if prefilling := [request for request in pending if request not in decoding]:
            self._compute(prefilling[0])
        if self._engine.batches and len(decoding) > 1:
            self._decode_together(decoding)
        for request in decoding:
            if request.sequence.logits is None and not request.is_over:
                self._compute(request)
        for request in active:
            while request.sequence.logits is not None and not request.is_over:
                self._pick(request)
        if prefilling and prefilling[0] in self.running:
            self.running = [*(r for r in self.running if r is not prefilling[0]), prefilling[0]]

    def _admit(self) -> None:
        while self.waiting and sum(not r.is_paused for r in self.running) < self.max_batch:
            request = self.waiting[0]
            with self._failing(request):
                if not self._start(request):
                    return
            if request.generation.finish_reason and not request.is_over:
                request.add(request.generation.end("length"))
                self._finish(request)

    def _start(self, request: Request) -> bool:
        """False if it must wait for others to give back their memory."""
        sequence, options = request.sequence, request.generation.options
        runs_to_limit = options.ignore_eos and options.max_new_tokens is not None
        certain = request.generation.room if runs_to_limit else options.min_new_tokens
        request.started_at = time.perf_counter()
        if not request.generation.finish_reason:
            if not sequence.trusted:
                request.cached_tokens = self._prefixes.seed(
                    sequence, [r.sequence for r in self.running]
                )
            others = [other.sequence for other in self.running if not other.is_paused]
            try:
                length = len(sequence.tokens) + min(certain, request.generation.room)
                self._engine.require_room(sequence, length, others)
            except OutOfMemoryError:
                if others:
                    return False
                raise
        self.running = [*self.running, request]
        self.waiting.remove(request)
        return True

    def _compute(self, request: Request) -> None:
        with self._failing(request):
            request.generation.step()

    def _decode_together(self, requests: list[Request]) -> None:
        try:
            failures = self._engine.decode([request.sequence for request in requests])
        except Exception:
            return  # Each is now tried alone, and only those at fault fail.
        for request in requests:
            if request.sequence in failures:
                self._fail(request, failures[request.sequence])

    def _pick(self, request: Request) -> None:
        length = len(request.sequence.tokens)
        try:
            request.add(chunk := request.generation.pick())
            if chunk.finish_reason:
                self._finish(request)
        except Exception as error:
            self._fail(request, error)
        except BaseException:
            # Cut short between choosing a token and reporting it, it cannot go on.
            request.is_cancelled |= len(request.sequence.tokens) != length
            raise

    @contextmanager
    def _failing(self, request: Request) -> Iterator[None]:
        """An error belongs to its request, not to whoever happens to be taking the step."""
        try:
            yield
        except Exception as error:
            self._fail(request, error)

    def _fail(self, request: Request, error: BaseException) -> None:
        self._engine.release(request.sequence)
        request.error = error
        self._remove(request)

    def _finish(self, request: Request) -> None:
        if request in self.running:
            with self._failing(request):
                self._prefixes.keep(request.sequence)
        request.conclude()
        self._remove(request)

    def _drop_cancelled(self) -> None:
        for request in (*self.running, *self.waiting.copy()):
            if request.is_over:
                self._remove(request)
            elif request.is_cancelled:
                request.add(request.generation.end(request.generation.finish_reason or "cancelled"))
                self._finish(request)

    def _remove(self, request: Request) -> None:
        self.running = [other for other in self.running if other is not request]
        if request in self.waiting.copy():
            self.waiting.remove(request)
