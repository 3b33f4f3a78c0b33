"""Iterators that yield a completion in chunks, as the model generates it."""

from collections.abc import Callable
from types import TracebackType
from typing import Self

from genloop.results import Chunk, Result
from genloop.scheduler.driver import AsyncAnswer, OnEnd
from genloop.scheduler.request import Request
from genloop.scheduler.scheduler import Scheduler

# Reading any stream advances every request in the batch. A request pauses once this many of its
# chunks are unread, so that a stream that nobody reads does not slow the others.
MAX_UNREAD_CHUNKS = 64


class Stream:
    """An iterator over the chunks of a completion, with one chunk for each token.

    Reading the stream is what runs the model. The request is cancelled if the stream is closed or
    garbage-collected, or if its `with` block ends.
    """

    def __init__(self, scheduler: Scheduler, request: Request, on_end: OnEnd | None = None) -> None:
        self._scheduler, self._request, self._on_end = scheduler, request, on_end
        scheduler.submit(request)

    @property
    def result(self) -> Result | None:
        """The whole completion, or None until the stream has ended or been closed."""
        return self._request.result

    @property
    def prefill_progress(self) -> tuple[int, int]:
        """The number of prompt tokens computed so far, and the prompt's length.

        Another thread may read this, to show progress while the first chunk is awaited.
        """
        return self._request.prefill_progress

    def cancel(self) -> None:
        """Ask for generation to stop after the model's current step.

        This method does not wait, and any thread or a signal handler may call it. The chunks that
        were already generated can still be read. The last chunk has the finish reason "cancelled".
        """
        self._request.is_cancelled = True

    def close(self) -> None:
        """Cancel the request, and wait until generation has stopped.

        Unread chunks are discarded, but their content is still in `result`.
        """
        self._scheduler.cancel(self._request)
        self._request.unread.clear()
        self._call_on_end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        request = self._request
        try:
            self._scheduler.run_until(request.is_readable)
            if request.unread:
                chunk = request.unread.popleft()
                if chunk.finish_reason:
                    self._scheduler.run_until(lambda: request.is_finished)
                    self._call_on_end()
                return chunk
        except BaseException:
            self.close()
            raise
        self._call_on_end()
        raise request.error or StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def __del__(self) -> None:
        # A finaliser must take no lock, so the scheduler's next step removes the request.
        if hasattr(self, "_request"):  # Ctrl-C may have interrupted `__init__`.
            self._request.is_cancelled = True

    def _call_on_end(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(self.result)


class DeferredStream(Stream):
    """A stream that does no work, such as loading its model, until it is first read.

    The first read calls `open_stream`, which returns the stream that supplies the chunks.
    """

    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._open_stream: Callable[[], Stream] | None = open_stream
        self._stream: Stream | None = None
        self._is_cancelled = False

    @property
    def result(self) -> Result | None:
        return self._stream.result if self._stream else None

    @property
    def prefill_progress(self) -> tuple[int, int]:
        return self._stream.prefill_progress if self._stream else (0, 0)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._stream:
            self._stream.cancel()

    def close(self) -> None:
        self._open_stream = None
        if self._stream:
            self._stream.close()

    def __next__(self) -> Chunk:
        open_stream, self._open_stream = self._open_stream, None
        if open_stream:
            self._stream = open_stream()
        if self._stream is None:
            raise StopIteration
        if self._is_cancelled:
            self._stream.cancel()
        return next(self._stream)


class AsyncStream:
    """An asynchronous iterator over the chunks of a completion, with one chunk for each token.

    Generation starts when the stream is first read or its `async with` block is entered. An invalid
    prompt raises an error at that point.

    The request is cancelled if the stream is closed or garbage-collected, if its `async with` block
    ends, or if the reading task is cancelled.
    """

    def __init__(self, answer: AsyncAnswer) -> None:
        self._answer = answer

    @property
    def result(self) -> Result | None:
        """The whole completion, or None until the stream has ended or been closed."""
        return self._answer.request.result if self._answer.request else None

    @property
    def prefill_progress(self) -> tuple[int, int]:
        """The number of prompt tokens computed so far, and the prompt's length."""
        return self._answer.request.prefill_progress if self._answer.request else (0, 0)

    def cancel(self) -> None:
        """Ask for generation to stop after the model's current step.

        This method does not wait, and any thread may call it. The chunks that were already
        generated can still be read. The last chunk has the finish reason "cancelled".
        """
        self._answer.cancel()

    async def aclose(self) -> None:
        """Cancel the request, and wait until generation has stopped.

        Unread chunks are discarded, but their content is still in `result`.
        """
        await self._answer.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await self._answer.next_chunk()

    async def __aenter__(self) -> Self:
        await self._answer.wait(lambda request: True)
        return self

    async def __aexit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if hasattr(self, "_answer"):  # Ctrl-C may have interrupted `__init__`.
            self._answer.abandon()


def read_to_end(stream: Stream) -> Result:
    """Read a stream to its end, and return the whole completion."""
    for _ in stream:
        pass
    assert stream.result is not None
    return stream.result


async def aread_to_end(stream: AsyncStream) -> Result:
    """Await a stream's whole result, without waking the event loop for each token."""
    return await stream._answer.wait_for_result()
