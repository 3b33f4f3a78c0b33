"""Merges the streams of all the completions that one HTTP request asks for."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from starlette.requests import ClientDisconnect

from genloop import AsyncStream
from genloop.frontend import afinish
from genloop.results import Chunk, Result
from genloop.server.wire import as_api_error

Ending = TypeVar("Ending", Chunk, Result)

_MOST_CHUNKS = 64  # The most chunks in one write, so that a backlog cannot stall the event loop.


class Answers:
    """Merges the streams of one HTTP request's completions into one queue of chunks.

    Generation does not wait for a slow client, since a paused completion would tie up a KV cache.
    """

    def __init__(self, streams: Sequence[AsyncStream], in_chunks: bool) -> None:
        self._streams = streams
        # Each item is an answer's index with a chunk or, at its end, with an error or None.
        self._news: asyncio.Queue[tuple[int, Chunk | Exception | None]] = asyncio.Queue()
        self._error: Exception | None = None
        self._unfinished = len(streams)
        self._why_stopped: Exception = ClientDisconnect()
        self._readers = [
            asyncio.create_task(self._read(index, in_chunks)) for index in range(len(streams))
        ]

    async def next_chunks(self) -> list[tuple[int, Chunk]]:
        """Wait for new chunks, and return them as (completion index, chunk) pairs.

        An empty list means that every completion has ended.
        """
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
        """Wait until every completion has ended, and return the results."""
        while await self.next_chunks():
            pass
        return [self._as_sent(stream.result) for stream in self._streams if stream.result]

    def stop(self, why: Exception) -> None:
        """Cancel every completion of this HTTP request.

        `next_chunks` and `results` then raise the exception `why`.
        """
        self._why_stopped = why
        for stream in self._streams:
            stream.cancel()

    async def aclose(self) -> None:
        """Cancel every completion, and wait until the KV caches are freed."""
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
                self._as_sent(await afinish(stream))
            self._news.put_nowait((index, None))
        except ClientDisconnect as error:
            self._news.put_nowait((index, error))
        except Exception as error:
            self._news.put_nowait((index, as_api_error(error)))

    def _as_sent(self, ending: Ending) -> Ending:
        """Return a chunk or a result with a finish reason that the HTTP APIs can express.

        No API has the finish reasons "timeout" and "cancelled". So "timeout" becomes "length", and
        "cancelled" raises the exception that was passed to `stop`.
        """
        if ending.finish_reason == "cancelled":
            raise self._why_stopped
        if ending.finish_reason == "timeout":
            return replace(ending, finish_reason="length")
        return ending
