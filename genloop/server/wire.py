"""Bodies, events and errors, as they are sent."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Scope, Send

from genloop.server.interface import Api, Event
from genloop.server.log import log_error
from genloop.server.protocol import ApiError, Body
from genloop_models.errors import OutOfMemoryError, TooLongError

_CLIENT_LEFT = 499
_WRITE = 256 << 10  # Characters in one write.


def json_text(body: Body, is_large: bool = False) -> str:
    """ASCII text. `json.dumps` is quicker, but lets no other thread run until it is done."""
    return "".join(json.JSONEncoder().iterencode(body)) if is_large else json.dumps(body)


def json_response(body: Body, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(scope: Scope, api: Api, error: ApiError) -> Response:
    log_error(scope, error)
    response = json_response(api.error_body(error), error.status)
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    if error.status == 408:
        response.headers["Connection"] = "close"
    return response


def event_text(events: Iterable[Event], is_large: bool = False) -> str:
    return "".join(
        (f"event: {name}\n" if name else "")
        + f"data: {data if isinstance(data, str) else json_text(data, is_large)}\n\n"
        for data, name in events
    )


def as_api_error(error: BaseException) -> ApiError:
    """It drops the tracebacks, which would hold the request until the next garbage collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OutOfMemoryError) and error.is_too_long:  # A retry would not help.
        return ApiError(400, str(error), "context_length_exceeded")
    kinds = {ValueError: 400, OutOfMemoryError: 503}
    status = next((code for kind, code in kinds.items() if isinstance(error, kind)), 500)
    code = "context_length_exceeded" if isinstance(error, TooLongError) else None
    return ApiError(status, str(error), code)


class Reply:
    """A successful response, sent no faster than the client reads it."""

    def __init__(self, send: Send, patience: float) -> None:
        """A client that reads nothing for `patience` seconds counts as having left."""
        self._send, self._patience = send, patience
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
        for start in range(0, len(text) or is_last, _WRITE):
            more = not is_last or start + _WRITE < len(text)
            body = text[start : start + _WRITE].encode()
            try:
                async with asyncio.timeout(self._patience):
                    await self._send(
                        {"type": "http.response.body", "body": body, "more_body": more}
                    )
            except OSError:  # TimeoutError is one too.
                raise ClientDisconnect from None

    async def abandon(self) -> None:
        """The client has left. The status is only for the metrics."""
        if not self._has_begun:
            with suppress(ClientDisconnect, OSError):
                await self._begin(_CLIENT_LEFT, {})
                await self.send("", is_last=True)

    async def _begin(self, status: int, headers: dict[str, object]) -> None:
        self._has_begun = True
        raw = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
