"""An answer, awaited as it is made."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from genloop.engine.driver import Driver
from genloop.engine.request import Request
from genloop.results import Chunk, Result

OnEnd = Callable[[Result | None], None]
Prepare = Callable[[], tuple[Request, OnEnd | None]]


class Answer:
    """The state of an `AsyncStream`. Timers and chats hold this, so the stream can be dropped."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.request: Request | None = None  # None until the prompt is prepared.
        self.is_cancelled = False
        self.is_left = False  # Nobody will read any more of it.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._on_end: OnEnd | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reader: asyncio.Task[Any] | None = None

    def start(self, request: Request, on_end: OnEnd | None) -> None:
        self._loop = request.loop = asyncio.get_running_loop()
        self.request, self._on_end = request, on_end
        request.is_cancelled |= self.is_cancelled
        if request.deadline is not None:  # The driver may be asleep then, if nobody is reading.
            self._timer = self._loop.call_later(
                request.deadline - time.perf_counter(), self._expire
            )
        self.driver.submit(request)

    def follow(self, task: asyncio.Task[Any] | None) -> None:
        """Cancelling the task that reads the answer ends it, whatever that task is awaiting."""
        if task is not self._reader:
            if self._reader:
                self._reader.remove_done_callback(self._on_reader_done)
            if task:
                self._loop = task.get_loop()
                if self.request:
                    self.request.loop = self._loop
                task.add_done_callback(self._on_reader_done)
            self._reader = task

    def cancel(self) -> None:
        """It takes no lock, so any thread or a finaliser may call it."""
        self.is_cancelled = True
        if self.request and not self.request.is_over:
            self.request.is_cancelled = True
            self._call_soon(self.driver.wake)

    def leave(self) -> None:
        self.is_left = True
        self.cancel()
        if self._reader or self._timer:
            self._call_soon(self.detach)

    def detach(self) -> None:
        """Leave nothing behind in the event loop."""
        self.follow(None)
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()

    def end(self) -> None:
        """Report the result, once. If the answer is not over, this blocks for the current step."""
        self.is_left = True
        on_end, self._on_end = self._on_end, None
        if on_end and self.request:
            self.driver.scheduler.cancel(self.request)
            on_end(self.request.result)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed. The model's next step ends it.
                self._loop.call_soon_threadsafe(callback)

    def _expire(self) -> None:
        assert self.request is not None
        self.request.deadline = 0.0  # The loop's clock can be coarser, and so early.
        self.driver.wake()

    def _on_reader_done(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            self.leave()


class AsyncStream:
    """An answer in progress: an asynchronous iterator of chunks, one for each token.

    It starts when it is first read or its `async with` block is entered, and a bad prompt raises
    then. Closing it, leaving that block, dropping it or cancelling the task that reads it cancels
    the answer.
    """

    def __init__(self, driver: Driver, prepare: Prepare | None) -> None:
        self._answer, self._driver, self._prepare = Answer(driver), driver, prepare
        self._starting = asyncio.Lock()

    @classmethod
    def _of(cls, driver: Driver, request: Request, on_end: OnEnd | None = None) -> Self:
        """The stream of a request that is already prepared, which starts at once."""
        stream = cls(driver, None)
        stream._answer.start(request, on_end)
        return stream

    @property
    def result(self) -> Result | None:
        """The chunks, joined. It is None until the stream has ended or was closed."""
        return self._answer.request.result if self._answer.request else None

    @property
    def prefill_progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens are computed, and how many it has."""
        return self._answer.request.prefill_progress if self._answer.request else (0, 0)

    def cancel(self) -> None:
        """Ask for the answer to end after the current step, and return at once.

        Any thread may call this. The chunks made so far can still be read, and the last has the
        finish reason "cancelled".
        """
        self._answer.cancel()

    async def aclose(self) -> None:
        """End the answer and wait for that. Unread chunks are dropped, but count in `result`."""
        self._prepare = None
        self._answer.leave()
        if request := self._answer.request:
            await self._driver.until(lambda: request.is_over)
            request.unread.clear()
        self._end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        request = await self._wait(lambda request: request.unread or request.is_over)
        if request and request.unread:
            chunk = request.unread.popleft()
            if chunk.finish_reason:
                await self._wait(lambda request: request.is_over)
                self._end()
            self._driver.wake()  # In case the answer had paused.
            return chunk
        self._end()
        raise (request and request.error) or StopAsyncIteration

    async def __aenter__(self) -> Self:
        await self._wait(lambda request: True)
        return self

    async def __aexit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if hasattr(self, "_answer"):  # Ctrl-C may have come before it was set.
            self._answer.leave()

    async def _finish(self) -> Result:
        """The result, without waking the event loop for each token."""
        request = await self._wait(lambda request: True)
        assert request is not None
        request.run_ahead = None
        await self._wait(lambda request: request.is_over)
        self._end()
        if request.error:
            raise request.error
        assert request.result is not None
        return request.result

    async def _wait(self, is_ready: Callable[[Request], object]) -> Request | None:
        """Start if need be, and wait. None if the stream was closed before it started."""
        try:
            self._answer.follow(asyncio.current_task())
            if request := self._answer.request or await self._start():
                await self._driver.until(lambda: is_ready(request))
            return request
        except GeneratorExit:  # The coroutine is being destroyed, and may await nothing.
            raise
        except BaseException:
            await self.aclose()
            raise

    async def _start(self) -> Request | None:
        async with self._starting:
            prepare, self._prepare = self._prepare, None
            if prepare:
                prepared = await asyncio.wrap_future(self._driver.workers.submit(prepare))
                if not self._answer.is_left:
                    self._answer.start(*prepared)
        return self._answer.request

    def _end(self) -> None:
        self._answer.detach()
        self._answer.end()
