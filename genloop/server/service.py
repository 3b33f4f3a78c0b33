"""Answering a POST to any protocol's route."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from genloop import AsyncStream, GenloopError, Model, ModelError
from genloop.engine.request import Request
from genloop.providers.device import return_freed_memory
from genloop.results import Chunk, Result
from genloop.server.admission import Booking, Seats
from genloop.server.answers import Answers
from genloop.server.bodies import Uploads, parse_body, shutting_down
from genloop.server.events import EventStream
from genloop.server.guards import credentials
from genloop.server.interface import AnswerRoute, QueryRoute, Served, Writer
from genloop.server.log import log_error
from genloop.server.metrics import Metrics
from genloop.server.protocol import ApiError, Body, Call
from genloop.server.routes import APIS
from genloop.server.settings import Settings
from genloop.server.wire import Reply, as_api_error, event_text, json_text

T = TypeVar("T")

_MANY_LOGPROBS = 2_000  # A reply with more takes several milliseconds to write.


class Service:
    """The event loop only moves bytes. Whatever takes time in proportion to a request or a reply
    runs in a worker thread, and large ones take turns there."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._runtime, self._settings = model._runtime, settings
        self._served = Served(model, settings, self._runtime.require_codec("serving").tokenizer)
        self._runtime.scheduler.max_batch = settings.max_batch
        # The allocator would keep the memory of a burst of large bodies for good.
        self._seats = Seats(settings, lambda: self._runtime.workers.submit(return_freed_memory))
        self._uploads = Uploads(settings)
        self._answering: set[Answers] = set()
        self._is_stopped = False
        self.metrics = Metrics(self._runtime, self._seats)

    async def respond(
        self, route: AnswerRoute | QueryRoute, scope: Scope, receive: Receive, send: Send
    ) -> None:
        http, reply = HttpRequest(scope, receive), Reply(send, self._settings.reply_timeout)
        try:
            with self._seats.booking() as booking:
                if isinstance(route, AnswerRoute):
                    await self._answer(route, http, booking, reply)
                else:
                    text = await self._work_on_body(
                        http, booking, lambda body: json_text(route.reply(body, self._served))
                    )
                    await reply.send_json(text)
        except ClientDisconnect:
            await reply.abandon()
        except (ApiError, GenloopError) as error:
            raise as_api_error(error) from None

    def begin_shutdown(self) -> None:
        """Refuse unfinished uploads now, and end the answers that outlast the time limit."""
        self._uploads.stop()
        asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, self._stop_answers)

    def _stop_answers(self) -> None:
        self._is_stopped = True
        for answers in self._answering:
            answers.stop(shutting_down())

    async def _answer(
        self, route: AnswerRoute, http: HttpRequest, booking: Booking, reply: Reply
    ) -> None:
        def read(body: Body) -> tuple[Call, Writer]:
            call = route.read(body, self._served)
            return call, route.writer(call, self._served)

        call, writer = await self._work_on_body(http, booking, read)
        keys = credentials(http.headers, APIS)
        encoding = self._in_worker(partial(self._requests, call, keys), booking.is_large)
        if call.stream:
            events = EventStream(reply, writer, self._settings.pulse_interval)
            await self._stream(encoding, events, http, booking)
            return
        async with self._running(await encoding, False, http, booking) as answers:
            results = await answers.results()
            text = await self._write(results, lambda large: json_text(writer.whole(results), large))
            await reply.send_json(text)

    def _requests(self, call: Call, keys: list[str]) -> list[Request]:
        runtime, longest = self._runtime, self._settings.max_prompt_tokens
        salt = hashlib.sha256(json.dumps([keys, call.sender]).encode()).hexdigest()
        options = runtime.options(self._settings.options | call.options | {"cache_salt": salt})
        try:
            return runtime.requests(call.prompts, options, call.choices, None, longest)
        except ModelError as cause:
            # The template worked for other messages, so these are at fault.
            raise ApiError(400, str(cause)) from None

    @asynccontextmanager
    async def _running(
        self, requests: list[Request], in_chunks: bool, http: HttpRequest, booking: Booking
    ) -> AsyncIterator[Answers]:
        """The answers run until they end, the client leaves or the block does."""

        def on_end(result: Result | None) -> None:
            self.metrics.record(result)
            if booking.count > 1:
                booking.resize(booking.count - 1)

        async def watch_client() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            answers.stop(ClientDisconnect())

        if self._is_stopped:
            raise shutting_down()
        booking.resize(len(requests))
        driver = self._runtime.driver
        answers = Answers([AsyncStream._of(driver, r, on_end) for r in requests], in_chunks)
        self._answering.add(answers)
        watcher = asyncio.create_task(watch_client())
        try:
            yield answers
        finally:
            watcher.cancel()
            self._answering.remove(answers)
            await answers.aclose()

    async def _stream(
        self,
        encoding: Awaitable[list[Request]],
        events: EventStream,
        http: HttpRequest,
        booking: Booking,
    ) -> None:
        writer = events.writer

        def written(chunks: list[tuple[int, Chunk]], is_large: bool) -> str:
            return event_text((e for pair in chunks for e in writer.events(*pair)), is_large)

        try:
            requests = await events.wait_for(encoding)
            async with self._running(requests, True, http, booking) as answers:
                events.begin_soon([request.prompt_tokens for request in requests])
                while chunks := await events.wait_for(answers.next_chunks()):
                    await events.begin()
                    parts = [chunk for _, chunk in chunks]
                    await events.send(await self._write(parts, partial(written, chunks)))
                results = await answers.results()
                last = await self._write(
                    results, lambda large: event_text(writer.closing(results), large)
                )
        except (ApiError, GenloopError) as cause:
            if not events.has_begun:
                raise
            log_error(http.scope, as_api_error(cause))
            last = event_text(writer.failure(as_api_error(cause)))
        await events.send(last, is_last=True)

    async def _work_on_body(
        self, http: HttpRequest, booking: Booking, work: Callable[[Body], T]
    ) -> T:
        pieces = await self._uploads.receive(http, booking)

        def parse_and_work() -> T:
            data = b"".join(pieces)
            pieces.clear()
            return work(parse_body(data, self._runtime.context_length))

        return await self._in_worker(parse_and_work, booking.is_large)

    async def _write(self, parts: list[Chunk] | list[Result], write: Callable[[bool], str]) -> str:
        """`write` is told whether its text will be large, as only log-probabilities make it."""
        lists = (entries for p in parts for entries in (p.logprobs, p.prompt_logprobs) if entries)
        if sum(len(entries) * (1 + len(entries[0].top)) for entries in lists) <= _MANY_LOGPROBS:
            return write(False)
        return await self._in_worker(partial(write, True), is_large=True)

    async def _in_worker(self, work: Callable[[], T], is_large: bool) -> T:
        workers = self._runtime.workers
        return await asyncio.wrap_future(workers.submit(work, "bodies" if is_large else None))
