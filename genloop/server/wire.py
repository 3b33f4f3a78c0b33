"""Bodies, events and errors, as they are sent."""

import json
from collections.abc import Iterable

from fastapi import Response

from genloop.server.interface import Api, Event
from genloop.server.protocol import ApiError, Body
from genloop_models.errors import OutOfMemoryError, TooLongError


def json_response(body: Body, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(api: Api, error: ApiError) -> Response:
    response = json_response(api.error_body(error), error.status)
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    return response


def event_text(events: Iterable[Event]) -> str:
    return "".join(
        (f"event: {name}\n" if name else "")
        + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        for data, name in events
    )


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    kinds = {ValueError: 400, OutOfMemoryError: 503}
    status = next((code for kind, code in kinds.items() if isinstance(error, kind)), 500)
    return ApiError(
        status, str(error), "context_length_exceeded" if isinstance(error, TooLongError) else None
    )
