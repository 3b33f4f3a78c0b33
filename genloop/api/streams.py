"""An answer, read as it is made."""

from collections.abc import Callable
from collections.abc import Generator as Yielding
from types import TracebackType
from typing import Any, Self

from genloop.engine.request import Request
from genloop.engine.scheduler import Scheduler
from genloop.results import Chunk, Result

# Other callers' steps advance a stream too. It pauses once this many of its chunks are unread, so
# that a stream that nobody reads stops costing them time.
RUN_AHEAD = 64


class Stream:
    """An answer in progress: an iterator of chunks, one for each token.

    Reading it is what computes the answer. Closing it, leaving its `with` block or dropping it
    cancels the answer.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        request: Request,
        on_end: Callable[[Result | None], None] | None = None,
    ) -> None:
        self._scheduler, self._request, self._on_end = scheduler, request, on_end
        scheduler.submit(request)

    @property
    def result(self) -> Result | None:
        """The chunks, joined. It is None until the stream has ended or was closed."""
        return self._request.result

    @property
    def prefill_progress(self) -> tuple[int, int]:
        """How many of the prompt's tokens are computed, and how many it has.

        Another thread may read this, to show progress while the first chunk is awaited.
        """
        return self._request.prefill_progress

    def cancel(self) -> None:
        """Ask for the answer to end after the current step, and return at once.

        Any thread or a signal handler may call this. The chunks made so far can still be read, and
        the last has the finish reason "cancelled".
        """
        self._request.is_cancelled = True

    def close(self) -> None:
        """End the answer and wait for that. Unread chunks are dropped, but count in `result`."""
        self._scheduler.cancel(self._request)
        self._request.unread.clear()
        self._end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        request = self._request
        try:
            self._scheduler.run_until(lambda: request.unread or request.is_over)
            if request.unread:
                chunk = request.unread.popleft()
                if chunk.finish_reason:
                    self._scheduler.run_until(lambda: request.is_over)
                    self._end()
                return chunk
        except BaseException:
            self.close()
            raise
        self._end()
        raise request.error or StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def __del__(self) -> None:
        # No lock may be taken here. The scheduler's next step clears the request away.
        if hasattr(self, "_request"):  # Ctrl-C may have come before it was set.
            self._request.is_cancelled = True

    def _end(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(self.result)


class DeferredStream(Stream, Yielding[Chunk, None, None]):
    """A stream that opens another, such as by loading a model, only when it is first read.

    `genloop.stream` was first released as a generator function, so this is also a generator.
    """

    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._open: Callable[[], Stream] | None = open_stream
        self._opened: Stream | None = None
        self._is_cancelled = False

    @property
    def result(self) -> Result | None:
        return self._opened.result if self._opened else None

    @property
    def prefill_progress(self) -> tuple[int, int]:
        return self._opened.prefill_progress if self._opened else (0, 0)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._opened:
            self._opened.cancel()

    def close(self) -> None:
        self._open = None
        if self._opened:
            self._opened.close()

    def __next__(self) -> Chunk:
        open_stream, self._open = self._open, None
        if open_stream:
            self._opened = open_stream()
        if self._opened is None:
            raise StopIteration
        if self._is_cancelled:
            self._opened.cancel()
        return next(self._opened)

    def send(self, value: None) -> Chunk:
        return next(self)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Chunk:
        self.close()
        raise value or error


def finish(stream: Stream) -> Result:
    for _ in stream:
        pass
    assert stream.result is not None
    return stream.result
