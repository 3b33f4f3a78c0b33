"""An answer, read as it is made."""

from collections.abc import Callable
from types import TracebackType
from typing import Self

from genloop.engine.request import Request
from genloop.engine.scheduler import Scheduler
from genloop.results import Chunk, Result

# Others' steps carry a stream along, but one that nobody reads soon stops costing them time.
RUN_AHEAD = 64


class Stream:
    """An iterator of chunks. Closing it, or dropping it, cancels the answer."""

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
        """Once the stream has ended or was closed: its chunks, joined."""
        return self._request.result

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

    def close(self) -> None:
        self._scheduler.cancel(self._request)
        self._request.unread.clear()
        self._end()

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


def finish(stream: Stream) -> Result:
    for _ in stream:
        pass
    assert stream.result is not None
    return stream.result
