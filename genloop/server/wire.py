"""Encodes and sends responses: JSON bodies, server-sent events and errors."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import TypeVar

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Scope, Send

from genloop.server.interface import Api, ApiError, Body, ReplyWriter, ServerSentEvent
from genloop_models.errors import OutOfMemoryError, TooLongError

T = TypeVar("T")

logger = logging.getLogger("genloop.server")

# A stream's HTTP status is held back this long, so that an early failure can still set it.
_STATUS_DELAY_SECONDS = 0.25
_CLIENT_LEFT = 499  # nginx's status for a client that closed the connection.
_MAX_WRITE_CHARACTERS = 256 << 10


def encode_json(body: Body, is_large: bool = False) -> str:
    """Encode a body as ASCII JSON.

    With `is_large`, use the slower pure-Python encoder, since the C encoder would hold the GIL
    throughout and stall other threads.
    """
    return "".join(json.JSONEncoder().iterencode(body)) if is_large else json.dumps(body)


def json_response(body: Body, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def log_error(scope: Scope, error: ApiError) -> None:
    """Log a failed request in one line.

    Agent clients seldom show the server's error message, so the user may see it only in this log.
    """
    line = f"{scope['method']} {scope['path']:.100}: {error.status} {error!s:.500}"
    logger.info("%s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def error_response(scope: Scope, api: Api, error: ApiError) -> Response:
    log_error(scope, error)
    response = json_response(api.error_body(error), error.status)
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    if error.status == 408:
        response.headers["Connection"] = "close"
    return response


def encode_events(events: Iterable[ServerSentEvent], is_large: bool = False) -> str:
    return "".join(
        (f"event: {name}\n" if name else "")
        + f"data: {data if isinstance(data, str) else encode_json(data, is_large)}\n\n"
        for data, name in events
    )


def as_api_error(error: BaseException) -> ApiError:
    """Convert any exception to an `ApiError` with a suitable HTTP status.

    The traceback is dropped, since it would keep the request in memory until a garbage collection.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OutOfMemoryError) and error.is_too_long:  # A retry would not help.
        return ApiError(400, str(error), "context_length_exceeded")
    kinds = {ValueError: 400, OutOfMemoryError: 503}
    status = next((code for kind, code in kinds.items() if isinstance(error, kind)), 500)
    code = "context_length_exceeded" if isinstance(error, TooLongError) else None
    return ApiError(status, str(error), code)


class ReplySender:
    """Sends a successful response, no faster than the client reads it.

    A client that reads nothing for `timeout` seconds counts as disconnected.
    """

    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._has_begun = False

    async def send_json(self, text: str) -> None:
        await self._begin(200, {"content-type": "application/json", "content-length": len(text)})
        await self.send(text, is_last=True)

    async def begin_events(self) -> None:
        headers: dict[str, object] = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # By default nginx holds events until a buffer is full.
        }
        await self._begin(200, headers)

    async def send(self, text: str, is_last: bool = False) -> None:
        for start in range(0, len(text) or is_last, _MAX_WRITE_CHARACTERS):
            more = not is_last or start + _MAX_WRITE_CHARACTERS < len(text)
            body = text[start : start + _MAX_WRITE_CHARACTERS].encode()
            message = {"type": "http.response.body", "body": body, "more_body": more}
            try:
                async with asyncio.timeout(self._timeout):
                    await self._send(message)
            except OSError:  # TimeoutError is one too.
                raise ClientDisconnect from None

    async def abandon(self) -> None:
        """Finish a request whose client disconnected, by sending status 499 with no body.

        Nobody receives the reply, but the metrics count requests by their status. Do nothing if
        another status was already sent.
        """
        if not self._has_begun:
            with suppress(ClientDisconnect, OSError):
                await self._begin(_CLIENT_LEFT, {})
                await self.send("", is_last=True)

    async def _begin(self, status: int, headers: dict[str, object]) -> None:
        self._has_begun = True
        raw = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})


class EventStream:
    """Sends a reply as server-sent events.

    Clients and proxies drop a stream that stays silent, as it would during a long prefill or in the
    queue. A heartbeat event is therefore sent after every `heartbeat_interval` seconds of silence.

    The 200 status is not sent until the first event, so an early failure can still be an HTTP
    error.
    """

    def __init__(self, reply: ReplySender, writer: ReplyWriter, heartbeat_interval: float) -> None:
        self.writer = writer
        self.has_begun = False
        self._reply, self._heartbeat_interval = reply, heartbeat_interval
        self._prompt_lengths = [0]
        self._heartbeat_at = time.monotonic() + heartbeat_interval

    def begin_soon(self, prompt_lengths: list[int]) -> None:
        """Arrange to open the stream within 0.25 seconds, even if no token is ready by then.

        Call this once the prompts are tokenized. Opening the stream sends the 200 status, so the
        short wait lets an early failure still be an HTTP error. `prompt_lengths` holds the token
        counts that the opening events may report.
        """
        self._prompt_lengths = prompt_lengths
        self._heartbeat_at = min(self._heartbeat_at, time.monotonic() + _STATUS_DELAY_SECONDS)

    async def begin(self) -> None:
        """Send the HTTP status and the opening events, unless they were already sent."""
        if not self.has_begun:
            self.has_begun = True
            await self._reply.begin_events()
            await self.send(encode_events(self.writer.start_events(self._prompt_lengths)))

    async def send(self, text: str, is_last: bool = False) -> None:
        await self._reply.send(text, is_last)
        if text:
            self._heartbeat_at = time.monotonic() + self._heartbeat_interval

    async def wait_with_heartbeats(self, work: Awaitable[T]) -> T:
        """Await `work`, sending heartbeat events to the client during the wait."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                if (seconds := self._heartbeat_at - time.monotonic()) > 0:
                    await asyncio.wait([task], timeout=seconds)
                else:
                    await self.begin()
                    await self.send(encode_events(self.writer.heartbeat_events()))
            return task.result()
        finally:
            if not (task.cancel() or task.cancelled()):
                task.exception()  # Mark any error as retrieved, in case the client left first.
            del task  # Its error would hold this frame, and so the request, in a cycle.
