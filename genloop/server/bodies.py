"""Receives and parses request bodies, within limits on their size, upload time and contents."""

import asyncio
import json
from collections.abc import Iterator

from starlette.requests import Request

from genloop.server.admission import SMALL_BODY_BYTES, Reservation
from genloop.server.interface import ApiError, Body
from genloop.server.settings import ServerSettings
from genloop_models.errors import ArgumentError, TooLongError

_MIN_PROGRESS_BYTES = 64 << 10  # This much must arrive in every `body_timeout` seconds.
# The rate limit for all large bodies together. Receiving holds the GIL, and at loopback speed it
# would starve the thread that steps the model.
_BYTES_PER_SECOND = 100e6
_BURST_SECONDS = 0.02  # Uploads may catch up by this much, since Windows has coarse timers.

# Python holds the GIL while it parses JSON, for a time that grows with the number of values rather
# than of bytes. So a body's values are counted before it is parsed.
MAX_JSON_OBJECTS = 300_000  # The most strings, lists and objects in one body.
_MAX_PROMPTS = 16  # A body may have numbers enough for this many prompts of token ids.
_MAX_DIGITS = 400  # More than any float has. Parsing an integer takes time quadratic in its digits.
_SLICE_CHARACTERS = 64 << 10


def shutdown_error() -> ApiError:
    return ApiError(503, "The server is shutting down.", "shutting_down")


class BodyReceiver:
    """Receives request bodies, and refuses any that is too large or stops arriving.

    Bodies of over 256 KiB share a rate limit of 100 MB per second, so that receiving them does not
    slow generation.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._timeouts: set[asyncio.Timeout] = set()
        self._is_stopped = False
        self._paced_until = 0.0  # When the rate limit next allows data, by the event loop's clock.

    async def receive(self, http: Request, reservation: Reservation) -> list[bytes]:
        """Receive a request's body, as the list of byte strings that arrived.

        `reservation` counts the bytes toward the server's memory limit for request bodies.
        """
        if (declared := http.headers.get("content-length", "")).isdecimal():
            self._check_body_size(int(declared))
        if self._is_stopped:
            raise shutdown_error()
        seconds = self._settings.body_timeout
        timeout = asyncio.timeout(seconds)
        try:
            async with timeout:
                self._timeouts.add(timeout)
                return await self._read(http, reservation, timeout)
        except TimeoutError:
            if self._is_stopped:
                raise shutdown_error() from None
            kib = _MIN_PROGRESS_BYTES >> 10
            message = f"The body stalled: under {kib} KiB came in {seconds:g} seconds."
            raise ApiError(408, message, "body_timeout") from None
        finally:
            self._timeouts.discard(timeout)

    def stop(self) -> None:
        """Refuse every request body from now on, including bodies that are still arriving."""
        self._is_stopped = True
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(0)

    async def _read(
        self, http: Request, reservation: Reservation, timeout: asyncio.Timeout
    ) -> list[bytes]:
        pieces, size, next_goal = list[bytes](), 0, _MIN_PROGRESS_BYTES
        try:
            async for piece in http.stream():
                size += len(piece)
                self._check_body_size(size)
                reservation.hold_bytes(size)
                pieces.append(piece)
                if size >= next_goal and not self._is_stopped:
                    next_goal = size + _MIN_PROGRESS_BYTES
                    now = asyncio.get_running_loop().time()
                    timeout.reschedule(now + self._settings.body_timeout)
                if size > SMALL_BODY_BYTES:
                    await self._pace(len(piece))
        except BaseException:
            pieces.clear()  # The traceback would keep them until the next garbage collection.
            raise
        return pieces

    async def _pace(self, num_bytes: int) -> None:
        now = asyncio.get_running_loop().time()
        start = max(self._paced_until, now - _BURST_SECONDS)
        self._paced_until = start + num_bytes / _BYTES_PER_SECOND
        await asyncio.sleep(self._paced_until - now)

    def _check_body_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"The body is over the limit of {limit:,} bytes.", "body_too_large")


def parse_body(data: bytes, context_length: int) -> Body:
    """Parse a request body as a JSON object, and drop its top-level null fields.

    A body with too many JSON values is refused before it is parsed. That limit grows with
    `context_length`, to allow for prompts that are lists of token ids.
    """
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_value_count(text, context_length)
        body = json.loads(text, parse_int=_parse_int, parse_float=_parse_float)
    except ArgumentError:
        raise
    except (ValueError, RecursionError) as cause:
        raise ArgumentError(f"The body is not valid JSON: {cause!s:.200}") from None
    if not isinstance(body, dict):
        raise ArgumentError("The body must be a JSON object.")
    return {key: value for key, value in body.items() if value is not None}


def _check_value_count(text: str, context_length: int) -> None:
    max_values = MAX_JSON_OBJECTS + _MAX_PROMPTS * context_length
    for num_objects, commas in count_json_values(text):
        if num_objects > MAX_JSON_OBJECTS:
            raise ArgumentError(
                f"The body has over {MAX_JSON_OBJECTS:,} strings, lists and objects, "
                "which is the limit."
            )
        if commas > max_values:
            raise TooLongError(
                f"The body has over {max_values:,} values, which is the limit, and the model's "
                f"context holds {context_length:,} tokens. Shorten the prompt."
            )


def count_json_values(text: str, step: int = _SLICE_CHARACTERS) -> Iterator[tuple[int, int]]:
    """Count the values in JSON text without parsing it, so that a huge body can be refused early.

    Yield two running totals after every `step` characters. The first counts strings, lists and
    objects. The second counts commas, as an estimate of all values, including numbers. For example,
    `{"a": [1, 2, 3]}` gives `(3, 2)`.
    """
    quotes = brackets = commas = 0
    escape = ""  # A backslash that ended the last slice, and belongs with this one.
    for start in range(0, len(text), step):
        piece = (escape + text[start : start + step]).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if piece.endswith("\\") else ""
        stretches = piece.split('"')
        outside = "".join(stretches[quotes % 2 :: 2])
        quotes += len(stretches) - 1
        brackets += outside.count("[") + outside.count("{")
        commas += outside.count(",")
        yield quotes // 2 + brackets, commas


# Calling these Python functions lets other threads take the GIL while many numbers are parsed.
def _parse_int(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ArgumentError(f"The body has a number of over {_MAX_DIGITS} digits.")
    return int(digits)


def _parse_float(digits: str) -> float:
    return float(digits)
