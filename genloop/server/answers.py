"""Merges the streams of all the completions that one HTTP request asks for."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from starlette.requests import ClientDisconnect

from genloop import AsyncStream
from genloop.frontend import aread_to_end
from genloop.results import Chunk, Result
from genloop.server.wire import as_api_error

ChunkOrResult = TypeVar("ChunkOrResult", Chunk, Result)

_MAX_CHUNKS_PER_WRITE = 64  # Without a limit, a backlog could stall the event loop.


class CompletionStreams:
    """Merges the chunks of one HTTP request's completions (as with n > 1) into one queue."""

    def __init__(self, streams: Sequence[AsyncStream], is_streaming: bool) -> None:
        self._streams = streams
        # The queue is unbounded, since pausing for a slow client would tie up a KV cache.
        # Each item is a completion's index with a chunk or, at its end, with an error or None.
        self._queue: asyncio.Queue[tuple[int, Chunk | Exception | None]] = asyncio.Queue()
        self._error: Exception | None = None
        self._num_unfinished = len(streams)
        self._stop_error: Exception = ClientDisconnect()
        self._readers = [
            asyncio.create_task(self._read(index, is_streaming)) for index in range(len(streams))
        ]

    async def next_chunks(self) -> list[tuple[int, Chunk]]:
        """Wait for new chunks, and return them as (completion index, chunk) pairs.

        An empty list means that every completion has ended.
        """
        chunks: list[tuple[int, Chunk]] = []
        while self._num_unfinished and not self._error and len(chunks) < _MAX_CHUNKS_PER_WRITE:
            if chunks and self._queue.empty():
                break
            index, item = await self._queue.get()
            if isinstance(item, Chunk):
                chunks.append((index, item))
            else:
                self._num_unfinished, self._error = self._num_unfinished - 1, item
        if self._error and not chunks:
            raise self._error
        return chunks

    async def results(self) -> list[Result]:
        """Wait until every completion has ended, and return the results."""
        while await self.next_chunks():
            pass
        return [self._map_finish_reason(stream.result) for stream in self._streams if stream.result]

    def stop(self, error: Exception) -> None:
        """Cancel every completion, and make `next_chunks` and `results` raise `error`."""
        self._stop_error = error
        for stream in self._streams:
            stream.cancel()

    async def aclose(self) -> None:
        """Cancel every completion, and wait until the KV caches are freed."""
        for stream in self._streams:
            stream.cancel()
        await asyncio.wait(self._readers)

    async def _read(self, index: int, is_streaming: bool) -> None:
        stream = self._streams[index]
        try:
            if is_streaming:
                async for chunk in stream:
                    self._queue.put_nowait((index, self._map_finish_reason(chunk)))
            else:
                self._map_finish_reason(await aread_to_end(stream))
            self._queue.put_nowait((index, None))
        except ClientDisconnect as error:
            self._queue.put_nowait((index, error))
        except Exception as error:
            self._queue.put_nowait((index, as_api_error(error)))

    def _map_finish_reason(self, output: ChunkOrResult) -> ChunkOrResult:
        """Handle the two finish reasons that the HTTP APIs lack, "timeout" and "cancelled".

        "timeout" becomes "length". "cancelled" raises the error that was passed to `self.stop`, or
        ClientDisconnect by default.
        """
        if output.finish_reason == "cancelled":
            raise self._stop_error
        if output.finish_reason == "timeout":
            return replace(output, finish_reason="length")
        return output
