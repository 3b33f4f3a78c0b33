"""The one thread that steps the scheduler, and hands chunks to the event loop."""

import asyncio
import threading
from collections.abc import Callable

from genloop.engine.request import Request
from genloop.engine.scheduler import Scheduler
from genloop.results import Chunk

# A request's index within its call, and its next chunk, or None once it is over.
Events = asyncio.Queue[tuple[int, Chunk | None]]


class Driver:
    def __init__(self, scheduler: Scheduler, on_over: Callable[[Request], None]) -> None:
        self._scheduler, self._on_over = scheduler, on_over
        self._listeners: dict[Request, tuple[Events, int]] = {}
        self._changed, self._is_stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="genloop-driver", daemon=True)

    def __len__(self) -> int:
        return len(self._listeners)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def submit(self, requests: list[Request]) -> Events:
        events: Events = asyncio.Queue()
        with self._changed:
            for index, request in enumerate(requests):
                self._listeners[request] = events, index
                self._scheduler.submit(request)
            self._changed.notify()
        return events

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            for request in self._listeners:
                request.is_cancelled = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._wait_for_work():
            try:
                self._scheduler.run_until(self._with_news)
            except Exception as error:  # Without this thread, every later request would hang.
                with self._changed:
                    for request in self._listeners:
                        request.error = None if request.result else error
            self._loop.call_soon_threadsafe(
                _deliver, [e for r in self._with_news() for e in self._drain(r)]
            )

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._listeners or self._is_stopping)
            return bool(self._listeners)

    def _with_news(self) -> list[Request]:
        with self._changed:
            return [request for request in self._listeners if request.unread or request.is_over]

    def _drain(self, request: Request) -> list[tuple[Events, int, Chunk | None]]:
        with self._changed:
            listener = self._listeners.pop(request) if request.is_over else self._listeners[request]
        chunks: list[Chunk | None] = [request.unread.popleft() for _ in range(len(request.unread))]
        if request.is_over:
            self._on_over(request)
            chunks.append(None)
        return [(*listener, chunk) for chunk in chunks]


def _deliver(news: list[tuple[Events, int, Chunk | None]]) -> None:
    for events, index, chunk in news:
        events.put_nowait((index, chunk))
