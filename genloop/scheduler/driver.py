"""Runs requests for asyncio callers, without blocking their event loops on model steps."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from genloop.results import Chunk, Result
from genloop.scheduler.request import Request
from genloop.scheduler.scheduler import Scheduler
from genloop.scheduler.workers import WorkerThreads

OnEnd = Callable[[Result | None], None]  # Receives a request's result, or None if it failed.
Prepare = Callable[[], tuple[Request, OnEnd | None]]  # Encodes a prompt, in a worker thread.


class AsyncDriver:
    """Steps the scheduler in a worker thread, and wakes the asyncio tasks that await results.

    The driver's requests are batched with those of any other thread that uses the scheduler. Any
    number of event loops can share one driver.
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
        """Wake the thread that steps the scheduler, if that thread is idle.

        The thread goes idle when every request is paused, for example because nobody is reading the
        output. Call this after anything that may give it work: a chunk was read, or a request was
        cancelled or timed out.
        """
        with self._lock:
            if not self._is_running and (self._requests or self._waiters):
                self.workers.submit(self._run, "steps")
                self._is_running = True

    async def wait_until(self, is_ready: Callable[[], object]) -> None:
        """Wait until `is_ready()` is true. The callback must be safe to call from any thread."""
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
        while self._wake_waiters():
            try:
                self.scheduler.run_until(self._should_stop_stepping)
            except BaseException as error:  # Unless the requests fail, their waiters would hang.
                self.scheduler.fail(self._requests.copy(), error)

    def _should_stop_stepping(self) -> bool:
        with self._lock:
            return not self._has_work() or any(is_ready() for is_ready in self._waiters.values())

    def _has_work(self) -> bool:
        return any(not r.is_finished and (not r.is_paused or r.must_end) for r in self._requests)

    def _wake_waiters(self) -> bool:
        """Wake the tasks in `wait_until` that are ready. Return whether the scheduler has work."""
        with self._lock:
            # Another thread's step may end a request at any moment. So finished requests are
            # removed before the waiters are checked, or a waiter could be left asleep.
            self._requests = [request for request in self._requests if not request.is_finished]
            # A stopped event loop may restart at any moment, so its state is read only once.
            stopped = {r: r.loop for r in self._requests if r.is_loop_stopped}
            has_work = self._is_running = any(
                r.must_end or not (r.is_backlogged or r in stopped) for r in self._requests
            )
            ready = [future for future, is_ready in self._waiters.items() if is_ready()]
            for future in ready:
                del self._waiters[future]
        for loop in {future.get_loop() for future in ready}:
            futures = [future for future in ready if future.get_loop() is loop]
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve_futures, futures)
        for stopped_loop in () if has_work else filter(None, set(stopped.values())):
            with suppress(RuntimeError):
                stopped_loop.call_soon_threadsafe(self.wake)  # Resume if that loop runs again.
        return has_work


class AsyncAnswer:
    """Runs the generation request behind one `AsyncStream`.

    There are two ways to supply the request. Build it and pass it to `start`, or give the
    constructor a `prepare` function, which builds it in a worker thread on the first read.
    """

    # Garbage-collecting the stream cancels the request. Timers and callbacks must therefore refer
    # to this object: a reference to the stream would keep the stream alive.

    def __init__(self, driver: AsyncDriver, prepare: Prepare | None = None) -> None:
        self.request: Request | None = None  # None until the prompt is prepared.
        self.is_abandoned = False  # True once nobody will read any more chunks.
        self._driver, self._prepare = driver, prepare
        self._start_lock = asyncio.Lock()
        self._is_cancelled = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._on_end: OnEnd | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reader_task: asyncio.Task[Any] | None = None

    def start(self, request: Request, on_end: OnEnd | None) -> None:
        """Submit a request to the thread that steps the scheduler.

        Call this from the event loop. `on_end` will be called with the request's result, or with
        None if the request failed.
        """
        self._loop = request.loop = asyncio.get_running_loop()
        self.request, self._on_end = request, on_end
        request.is_cancelled |= self._is_cancelled
        if request.deadline is not None:  # If nobody is reading, the driver may be idle by then.
            delay = request.deadline - time.perf_counter()
            self._timer = self._loop.call_later(delay, self._expire)
        self._driver.submit(request)

    async def next_chunk(self) -> Chunk:
        """Wait for the next chunk and return it. After the last, raise StopAsyncIteration."""
        request = await self.wait(lambda request: request.unread or request.is_finished)
        if request and request.unread:
            chunk = request.unread.popleft()
            if chunk.finish_reason:
                await self.wait(lambda request: request.is_finished)
                self._detach_and_deliver()
            self._driver.wake()  # In case the answer had paused.
            return chunk
        self._detach_and_deliver()
        raise (request and request.error) or StopAsyncIteration

    async def wait_for_result(self) -> Result:
        """Wait for generation to end, without waking for each token, and return the result."""
        request = await self.wait(lambda request: True)
        assert request is not None
        request.max_unread = None
        await self.wait(lambda request: request.is_finished)
        self._detach_and_deliver()
        if request.error:
            raise request.error
        assert request.result is not None
        return request.result

    async def wait(self, is_ready: Callable[[Request], object]) -> Request | None:
        """Start the request if necessary, and wait until `is_ready(request)` is true.

        Return the request, or None if it was abandoned before it started.
        """
        try:
            self._watch_reader(asyncio.current_task())
            if request := self.request or await self._prepare_and_start():
                await self._driver.wait_until(lambda: is_ready(request))
            return request
        except GeneratorExit:  # The coroutine is being destroyed, and may await nothing.
            raise
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Cancel the request, wait until it has ended, and discard its unread chunks."""
        self.abandon()
        if request := self.request:
            await self._driver.wait_until(lambda: request.is_finished)
            request.unread.clear()
        self._detach_and_deliver()

    def cancel(self) -> None:
        """Cancel the request. This takes no lock, so it is safe in any thread or finaliser."""
        self._is_cancelled = True
        if self.request and not self.request.is_finished:
            self.request.is_cancelled = True
            self._call_soon(self._driver.wake)

    def abandon(self) -> None:
        """Cancel the request because nobody will read its output. This does not block."""
        self.is_abandoned, self._prepare = True, None
        self.cancel()
        if self._reader_task or self._timer:
            self._call_soon(self._detach)

    def deliver_result(self) -> None:
        """Call the `on_end` callback from `start` with the request's result, at most once.

        A request that is still running is cancelled first, which blocks until it stops. With no
        callback left to call, the request is not cancelled.
        """
        self.is_abandoned = True
        on_end, self._on_end = self._on_end, None
        if on_end and self.request:
            self._driver.scheduler.cancel(self.request)
            on_end(self.request.result)

    async def _prepare_and_start(self) -> Request | None:
        async with self._start_lock:
            prepare, self._prepare = self._prepare, None
            if prepare:
                prepared = await asyncio.wrap_future(self._driver.workers.submit(prepare))
                if not self.is_abandoned:
                    self.start(*prepared)
        return self.request

    def _watch_reader(self, task: asyncio.Task[Any] | None) -> None:
        """Arrange for the request to be cancelled if `task` is cancelled.

        `task` is the asyncio task that reads the output. Only the latest task given is watched.
        Pass None to stop watching.
        """
        if task is not self._reader_task:
            if self._reader_task:
                self._reader_task.remove_done_callback(self._on_reader_done)
            if task:
                self._loop = task.get_loop()
                if self.request:
                    self.request.loop = self._loop
                task.add_done_callback(self._on_reader_done)
            self._reader_task = task

    def _detach(self) -> None:
        """Stop watching for the request's timeout and for cancellation of the reading task."""
        self._watch_reader(None)
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()

    def _detach_and_deliver(self) -> None:
        self._detach()
        self.deliver_result()

    def _call_soon(self, callback: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed, so the next step ends the answer.
                self._loop.call_soon_threadsafe(callback)

    def _expire(self) -> None:
        assert self.request is not None
        self.request.deadline = 0.0  # The loop's clock can be coarser, so its timer may be early.
        self._driver.wake()

    def _on_reader_done(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            self.abandon()


def _resolve_futures(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
