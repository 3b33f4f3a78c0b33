"""The answers to one call, read as one stream."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from starlette.requests import ClientDisconnect

from genloop import AsyncStream
from genloop.results import Chunk, Result
from genloop.server.wire import as_api_error

Ending = TypeVar("Ending", Chunk, Result)

_MOST_CHUNKS = 64  # In one write, so that a backlog does not hold up the event loop.


class Answers:
    """They go on however slowly the client reads, so that none keeps a cache while it waits."""

    def __init__(self, streams: Sequence[AsyncStream], in_chunks: bool) -> None:
        self._streams = streams
        # An answer's index, with each of its chunks, and then its error or None.
        self._news: asyncio.Queue[tuple[int, Chunk | Exception | None]] = asyncio.Queue()
        self._error: Exception | None = None
        self._unfinished = len(streams)
        self._why_stopped: Exception = ClientDisconnect()
        self._readers = [
            asyncio.create_task(self._read(index, in_chunks)) for index in range(len(streams))
        ]

    async def next_chunks(self) -> list[tuple[int, Chunk]]:
        """The chunks that are ready, each with its answer's index. Empty once all have ended."""
        chunks: list[tuple[int, Chunk]] = []
        while self._unfinished and not self._error and len(chunks) < _MOST_CHUNKS:
            if chunks and self._news.empty():
                break
            index, news = await self._news.get()
            if isinstance(news, Chunk):
                chunks.append((index, news))
            else:
                self._unfinished, self._error = self._unfinished - 1, news
        if self._error and not chunks:
            raise self._error
        return chunks

    async def results(self) -> list[Result]:
        while await self.next_chunks():
            pass
        return [self._as_sent(stream.result) for stream in self._streams if stream.result]

    def stop(self, why: Exception) -> None:
        """End the answers. Whoever is reading them gets this error."""
        self._why_stopped = why
        for stream in self._streams:
            stream.cancel()

    async def aclose(self) -> None:
        """End the answers, and wait until their caches are free."""
        for stream in self._streams:
            stream.cancel()
        await asyncio.wait(self._readers)

    async def _read(self, index: int, in_chunks: bool) -> None:
        stream = self._streams[index]
        try:
            if in_chunks:
                async for chunk in stream:
                    self._news.put_nowait((index, self._as_sent(chunk)))
            else:
                self._as_sent(await stream._finish())
            self._news.put_nowait((index, None))
        except ClientDisconnect as error:
            self._news.put_nowait((index, error))
        except Exception as error:
            self._news.put_nowait((index, as_api_error(error)))

    def _as_sent(self, ending: Ending) -> Ending:
        """No protocol has a finish reason for an answer that was cancelled or ran out of time."""
        if ending.finish_reason == "cancelled":
            raise self._why_stopped
        if ending.finish_reason == "timeout":
            return replace(ending, finish_reason="length")
        return ending
