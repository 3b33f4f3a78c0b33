"""Taking the scheduler's steps for callers who await, and so must not block."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from genloop.engine.request import Request
from genloop.engine.scheduler import Scheduler
from genloop.engine.workers import WorkerThreads


class Driver:
    """Steps the scheduler in a worker thread while any of its requests can go on.

    To the scheduler it is one more caller, so its requests are batched with those of other
    threads. It serves any number of event loops.
    """

    def __init__(self, scheduler: Scheduler, workers: WorkerThreads) -> None:
        self.scheduler = scheduler
        self.workers = workers
        self._lock = threading.Lock()
        self._requests: list[Request] = []
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._is_running = False

    def submit(self, request: Request) -> None:
        with self._lock:
            self.scheduler.submit(request)
            self._requests.append(request)
        self.wake()

    def wake(self) -> None:
        """Look at the requests again, after one was read, was cancelled or ran out of time."""
        with self._lock:
            if not self._is_running and (self._requests or self._waiters):
                self.workers.submit(self._run, "steps")
                self._is_running = True

    async def until(self, is_ready: Callable[[], object]) -> None:
        """Wait for something that steps bring about. `is_ready` is called in any thread."""
        if is_ready():
            return
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiters[future] = is_ready
        try:
            self.wake()
            await future
        finally:
            with self._lock:
                self._waiters.pop(future, None)

    def _run(self) -> None:
        while self._report():
            try:
                self.scheduler.run_until(self._has_news)
            except BaseException as error:  # Nobody else would see it, and the waiters would hang.
                self.scheduler.fail(self._requests.copy(), error)

    def _has_news(self) -> bool:
        with self._lock:
            return not self._has_work() or any(is_ready() for is_ready in self._waiters.values())

    def _has_work(self) -> bool:
        return any(not r.is_over and (not r.is_paused or r.must_end) for r in self._requests)

    def _report(self) -> bool:
        """Resume the waiters that are ready, and say whether there are more steps to take."""
        with self._lock:
            # In this order, since another thread's step may end a request at any moment.
            self._requests = [request for request in self._requests if not request.is_over]
            # A loop may start again at any moment, so each is looked at only once.
            stopped = {request: request.loop for request in self._requests if request.is_unattended}
            has_work = self._is_running = any(
                r.must_end or not (r.is_far_ahead or r in stopped) for r in self._requests
            )
            ready = [future for future, is_ready in self._waiters.items() if is_ready()]
            for future in ready:
                del self._waiters[future]
        for loop in {future.get_loop() for future in ready}:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resume, [f for f in ready if f.get_loop() is loop])
        for stopped_loop in () if has_work else filter(None, set(stopped.values())):
            with suppress(RuntimeError):
                stopped_loop.call_soon_threadsafe(self.wake)  # For when it runs again.
        return has_work


def _resume(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
