"""The routes, and the limits that they keep."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import fastapi
from fastapi import Depends, FastAPI, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from genloop import GenloopError, Model, ModelError, OutOfMemoryError
from genloop.engine.request import Request
from genloop.results import Chunk
from genloop.server import protocol
from genloop.server.driver import Driver, Events
from genloop.server.metrics import Metrics
from genloop.server.protocol import ApiError, Body, Call
from genloop.server.replies import Replies
from genloop.server.settings import Settings
from genloop_models.errors import TooLongError

_CLIENT_LEFT = 499


def make_app(model: Model, settings: Settings) -> FastAPI:
    service = _Service(model, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.driver.start()
        yield
        await asyncio.to_thread(service.driver.stop)

    async def authorise(http: fastapi.Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if settings.api_key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(key.encode(), settings.api_key.encode())
        ):
            raise ApiError(401, "Send the server's API key as a bearer token.", "invalid_api_key")

    app, guarded = FastAPI(lifespan=lifespan, openapi_url=None), [Depends(authorise)]
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "genloop",
    }
    card |= {"context_length": model.context_length}

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def explain(http: fastapi.Request, error: ApiError | HTTPException) -> Response:
        return _error_response(
            error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        )

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        content, kind = service.metrics.render()
        return Response(content, media_type=kind)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> Response:
        if name != settings.name:
            raise ApiError(404, f"The model here is {settings.name}.", "model_not_found")
        return _json(card)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(http: fastapi.Request) -> Response:
        return await service.respond(http, protocol.chat_call)

    @app.post("/v1/completions", dependencies=guarded)
    async def completions(http: fastapi.Request) -> Response:
        return await service.respond(http, protocol.completion_call)

    return app


class _Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._runtime, self._settings = model._runtime, settings
        self._tokenizer = self._runtime.require_codec("serving").tokenizer
        self._runtime.scheduler.max_batch = settings.max_batch
        self.metrics = Metrics(self._runtime)
        self.driver = Driver(self._runtime.scheduler, self.metrics.record)
        self._preparing = 0
        self._watchers: set[asyncio.Task[None]] = set()

    async def respond(self, http: fastapi.Request, read: Callable[[Body], Call]) -> Response:
        try:
            response = await self._answer(http, read)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_LEFT)
        except (ApiError, GenloopError) as error:
            response = _error_response(_as_api_error(error))
        self.metrics.responses.labels(response.status_code).inc()
        return response

    async def _answer(self, http: fastapi.Request, read: Callable[[Body], Call]) -> Response:
        self._require_room(1)
        data = await self._read_body(http)
        self._require_room(1)
        self._preparing += 1
        try:
            call, requests = await asyncio.to_thread(self._prepare, data, read)
        finally:
            self._preparing -= 1
        if len(requests) > 1 and len(self.driver):
            self._require_room(len(requests))
        chunks = _chunks(self.driver.submit(requests), requests)
        # It ends when the client leaves or the response is complete, whichever is first.
        watcher = asyncio.create_task(_cancel_on_disconnect(http, requests))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        replies = Replies(call, self._settings.name, self._tokenizer)
        if not call.stream:
            async for _ in chunks:
                pass
            results = [request.result for request in requests if request.result]
            if any(result.finish_reason == "cancelled" for result in results):
                raise ClientDisconnect
            return _json(replies.whole(results))
        # An early failure can still be given its own status.
        first = await anext(chunks)
        lines = _event_lines(first, chunks, replies, requests if call.stream_usage else [])
        return StreamingResponse(
            lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    def _require_room(self, count: int) -> None:
        limit = self._settings.max_batch + self._settings.max_queue
        if len(self.driver) + self._preparing + count > limit:
            raise ApiError(
                429, f"The server is at its limit of {limit} requests. Try again.", "queue_full"
            )

    async def _read_body(self, http: fastapi.Request) -> bytes:
        limit, declared = self._settings.max_body_bytes, http.headers.get("content-length", "")
        too_large = ApiError(
            413, f"The body is over the limit of {limit:,} bytes.", "body_too_large"
        )
        if declared.isdecimal() and int(declared) > limit:
            raise too_large
        data = bytearray()
        async for piece in http.stream():
            data += piece
            if len(data) > limit:
                raise too_large
        return bytes(data)

    def _prepare(self, data: bytes, read: Callable[[Body], Call]) -> tuple[Call, list[Request]]:
        call, runtime, requests = read(protocol.parse_body(data)), self._runtime, []
        options, limit = (
            runtime.options(self._settings.options | call.options),
            self._settings.max_prompt_tokens,
        )
        for prompt in call.prompts:
            for choice in range(call.choices):
                seed = None if options.seed is None else options.seed + choice
                try:
                    own = replace(options, seed=seed)
                    requests.append(runtime.request(prompt, own, None, limit))
                except ModelError as cause:
                    # The template worked for other messages, so these are at fault.
                    raise ApiError(400, str(cause)) from None
        return call, requests


async def _cancel_on_disconnect(http: fastapi.Request, requests: list[Request]) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
    for request in requests:
        request.is_cancelled = True


async def _chunks(events: Events, requests: list[Request]) -> AsyncIterator[tuple[int, Chunk]]:
    unfinished = len(requests)
    while unfinished:
        index, chunk = await events.get()
        if chunk:
            yield index, chunk
        elif error := requests[index].error:
            raise _as_api_error(error)
        else:
            unfinished -= 1


async def _event_lines(
    first: tuple[int, Chunk],
    rest: AsyncIterator[tuple[int, Chunk]],
    replies: Replies,
    counted: list[Request],
) -> AsyncIterator[str]:
    def line(event: Body) -> str:
        return f"data: {json.dumps(event)}\n\n"

    try:
        yield line(replies.event(*first))
        async for index, chunk in rest:
            yield line(replies.event(index, chunk))
        if counted:
            yield line(replies.usage_event([r.result for r in counted if r.result]))
    except ApiError as error:
        yield line(error.body())
    yield "data: [DONE]\n\n"


def _as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    kinds = {ValueError: 400, OutOfMemoryError: 503}
    status = next((code for kind, code in kinds.items() if isinstance(error, kind)), 500)
    return ApiError(
        status, str(error), "context_length_exceeded" if isinstance(error, TooLongError) else None
    )


def _json(body: Body, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _error_response(error: ApiError) -> Response:
    response = _json(error.body(), error.status)
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    return response
