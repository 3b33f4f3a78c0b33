"""Handles a POST request to any route, from admission control to the end of the reply."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from genloop import GenloopError, ModelError
from genloop.frontend import ModelHandle, PreparedAnswer
from genloop.providers.device import return_freed_memory
from genloop.results import Chunk, Result
from genloop.server.admission import Admission, Reservation
from genloop.server.answers import Answers
from genloop.server.bodies import Uploads, parse_body, shutting_down
from genloop.server.guards import credentials
from genloop.server.interface import (
    AnswerRoute,
    Api,
    ApiError,
    Body,
    Call,
    QueryRoute,
    Served,
    Writer,
)
from genloop.server.metrics import Metrics
from genloop.server.settings import ServerSettings
from genloop.server.wire import EventStream, Reply, as_api_error, event_text, json_text, log_error

T = TypeVar("T")

_MANY_LOGPROBS = 2_000  # A reply with more takes milliseconds to encode, so a worker does that.


class Service:
    """Takes each POST request through admission control, parsing, generation and the reply.

    The event loop only moves bytes. Any computation that grows with the size of a request or a
    reply runs in a worker thread. Only one large request or reply is processed at a time.
    """

    def __init__(self, handle: ModelHandle, settings: ServerSettings, apis: Sequence[Api]) -> None:
        self._handle, self._settings, self._apis = handle, settings, apis
        self.served = Served(handle, settings, handle.require_codec("serving"))
        handle.max_batch = settings.max_batch
        # Otherwise the allocator would keep the memory of a burst of large bodies for good.
        self._admission = Admission(settings, lambda: handle.submit(return_freed_memory))
        self._uploads = Uploads(settings)
        self._answering: set[Answers] = set()
        self._is_stopped = False
        self.metrics = Metrics(handle, self._admission)

    async def respond(
        self, route: AnswerRoute | QueryRoute, scope: Scope, receive: Receive, send: Send
    ) -> None:
        http, reply = Request(scope, receive), Reply(send, self._settings.reply_timeout)
        try:
            with self._admission.reserve() as reservation:
                if isinstance(route, AnswerRoute):
                    await self._answer(route, http, reservation, reply)
                else:
                    text = await self._work_on_body(
                        http, reservation, lambda body: json_text(route.reply(body, self.served))
                    )
                    await reply.send_json(text)
        except ClientDisconnect:
            await reply.abandon()
        except (ApiError, GenloopError) as error:
            raise as_api_error(error) from None

    def begin_shutdown(self) -> None:
        """Begin a graceful shutdown.

        Unfinished uploads are refused immediately. Any completion that is still running after
        `shutdown_timeout` seconds is cancelled.
        """
        self._uploads.stop()
        asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, self._stop_answers)

    def _stop_answers(self) -> None:
        self._is_stopped = True
        for answers in self._answering:
            answers.stop(shutting_down())

    async def _answer(
        self, route: AnswerRoute, http: Request, reservation: Reservation, reply: Reply
    ) -> None:
        def read(body: Body) -> tuple[Call, Writer]:
            call = route.read(body, self.served)
            return call, route.writer(call, self.served)

        call, writer = await self._work_on_body(http, reservation, read)
        keys = credentials(http.headers, self._apis)
        encoding = self._in_worker(partial(self._prepare, call, keys), reservation.is_large)
        if call.stream:
            events = EventStream(reply, writer, self._settings.heartbeat_interval)
            await self._stream(encoding, events, http, reservation)
            return
        async with self._running(await encoding, False, http, reservation) as answers:
            results = await answers.results()
            text = await self._write(results, lambda large: json_text(writer.whole(results), large))
            await reply.send_json(text)

    def _prepare(self, call: Call, keys: list[str]) -> list[PreparedAnswer]:
        """Turn an HTTP request into generation requests that are ready to start.

        `keys` has the API keys that the client sent. The prefix cache's salt is derived from those
        keys and from fields such as `user`, so that different clients never share cached prefixes.
        """
        salt = hashlib.sha256(json.dumps([keys, call.sender]).encode()).hexdigest()
        options = self._settings.options | call.options | {"cache_salt": salt}
        try:
            return self._handle.prepare(
                call.prompts, options, call.choices, self._settings.max_prompt_tokens
            )
        except ModelError as cause:
            # The chat template is known to work, so these messages are at fault.
            raise ApiError(400, str(cause)) from None

    @asynccontextmanager
    async def _running(
        self,
        prepared: list[PreparedAnswer],
        in_chunks: bool,
        http: Request,
        reservation: Reservation,
    ) -> AsyncIterator[Answers]:
        """Run an HTTP request's completions for the duration of an `async with` block.

        The completions are cancelled if the client disconnects or the block ends. With `in_chunks`,
        the yielded object gives each chunk as it is generated, and otherwise only the final
        results. `reservation` is resized to hold one of the server's request slots per completion.
        """

        def on_end(result: Result | None) -> None:
            self.metrics.record(result)
            if reservation.count > 1:
                reservation.resize(reservation.count - 1)

        async def watch_client() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            answers.stop(ClientDisconnect())

        if self._is_stopped:
            raise shutting_down()
        reservation.resize(len(prepared))
        answers = Answers([answer.start(on_end) for answer in prepared], in_chunks)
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
        encoding: Awaitable[list[PreparedAnswer]],
        events: EventStream,
        http: Request,
        reservation: Reservation,
    ) -> None:
        """Send a reply as server-sent events.

        `encoding` tokenizes the prompts, and gives the generation requests to run. Heartbeat events
        are sent whenever tokenization or generation keeps the client waiting.
        """
        writer = events.writer

        def written(chunks: list[tuple[int, Chunk]], is_large: bool) -> str:
            return event_text((e for pair in chunks for e in writer.events(*pair)), is_large)

        try:
            prepared = await events.wait_for(encoding)
            async with self._running(prepared, True, http, reservation) as answers:
                events.begin_soon([answer.prompt_tokens for answer in prepared])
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
        self, http: Request, reservation: Reservation, work: Callable[[Body], T]
    ) -> T:
        """Receive a request's JSON body, and return `work(body)`.

        Both the parsing and `work` run in a worker thread.
        """
        pieces = await self._uploads.receive(http, reservation)

        def parse_and_work() -> T:
            data = b"".join(pieces)
            pieces.clear()
            return work(parse_body(data, self._handle.model.context_length))

        return await self._in_worker(parse_and_work, reservation.is_large)

    async def _write(self, parts: list[Chunk] | list[Result], write: Callable[[bool], str]) -> str:
        """Serialize the chunks or results in `parts` by calling `write(is_large)`.

        `is_large` is True if `parts` holds many log-probabilities, and `write` then runs in a
        worker thread.
        """
        lists = (entries for p in parts for entries in (p.logprobs, p.prompt_logprobs) if entries)
        if sum(len(entries) * (1 + len(entries[0].top)) for entries in lists) <= _MANY_LOGPROBS:
            return write(False)
        return await self._in_worker(partial(write, True), is_large=True)

    async def _in_worker(self, work: Callable[[], T], is_large: bool) -> T:
        return await asyncio.wrap_future(self._handle.submit(work, is_large))
