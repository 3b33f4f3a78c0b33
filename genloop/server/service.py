"""Answering a POST to any protocol's route."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import TypeVar

import fastapi
from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from genloop import GenloopError, Model, ModelError
from genloop.engine.request import Request
from genloop.results import Chunk
from genloop.server import protocol
from genloop.server.driver import Driver, Events
from genloop.server.interface import AnswerRoute, QueryRoute, Served, Writer
from genloop.server.metrics import Metrics
from genloop.server.protocol import ApiError, Body, Call
from genloop.server.settings import Settings
from genloop.server.wire import as_api_error, event_text, json_response

T = TypeVar("T")

_CLIENT_LEFT = 499


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._runtime, self._settings = model._runtime, settings
        self._served = Served(model, settings, self._runtime.require_codec("serving").tokenizer)
        self._runtime.scheduler.max_batch = settings.max_batch
        self.metrics = Metrics(self._runtime)
        self.driver = Driver(self._runtime.scheduler, self.metrics.record)
        self._preparing = 0
        self._watchers: set[asyncio.Task[None]] = set()

    async def respond(self, route: AnswerRoute | QueryRoute, http: fastapi.Request) -> Response:
        try:
            if isinstance(route, QueryRoute):
                reply = await self._work_on(http, lambda body: route.reply(body, self._served))
                return json_response(reply)
            return await self._answer(route, http)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        except GenloopError as error:
            raise as_api_error(error) from None

    async def _work_on(self, http: fastapi.Request, work: Callable[[Body], T]) -> T:
        self._require_room(1)
        data = await self._read_body(http)
        self._require_room(1)
        self._preparing += 1
        try:
            return await asyncio.to_thread(lambda: work(protocol.parse_body(data)))
        finally:
            self._preparing -= 1

    async def _answer(self, route: AnswerRoute, http: fastapi.Request) -> Response:
        call, requests = await self._work_on(
            http, lambda body: self._prepare(route.read(body, self._served))
        )
        if len(requests) > 1 and len(self.driver):
            self._require_room(len(requests))
        chunks = _chunks(self.driver.submit(requests), requests)
        # It ends when the client leaves or the response is complete, whichever is first.
        watcher = asyncio.create_task(_cancel_on_disconnect(http, requests))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        writer = route.writer(call, self._served)
        if not call.stream:
            async for _ in chunks:
                pass
            results = [request.result for request in requests if request.result]
            if any(result.finish_reason == "cancelled" for result in results):
                raise ClientDisconnect
            return json_response(writer.whole(results))
        # An early failure can still be given its own status.
        first = await anext(chunks)
        lines = _event_lines(first, chunks, writer, requests)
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

    def _prepare(self, call: Call) -> tuple[Call, list[Request]]:
        runtime, requests = self._runtime, []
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
            raise as_api_error(error)
        else:
            unfinished -= 1


async def _event_lines(
    first: tuple[int, Chunk],
    rest: AsyncIterator[tuple[int, Chunk]],
    writer: Writer,
    requests: list[Request],
) -> AsyncIterator[str]:
    try:
        yield event_text(writer.opening([request.prompt_tokens for request in requests]))
        yield event_text(writer.events(*first))
        async for index, chunk in rest:
            yield event_text(writer.events(index, chunk))
        yield event_text(writer.closing([r.result for r in requests if r.result]))
    except ApiError as error:
        yield event_text(writer.failure(error))
