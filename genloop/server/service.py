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
from genloop.providers.device import trim_heap
from genloop.results import Chunk, Result
from genloop.server.admission import AdmissionControl, Reservation
from genloop.server.answers import CompletionStreams
from genloop.server.bodies import BodyReceiver, parse_body, shutdown_error
from genloop.server.guards import client_api_keys
from genloop.server.interface import (
    Api,
    ApiError,
    Body,
    GenerationRoute,
    ParsedRequest,
    QueryRoute,
    ReplyWriter,
    ServedModel,
)
from genloop.server.metrics import Metrics
from genloop.server.settings import ServerSettings
from genloop.server.wire import (
    EventStream,
    ReplySender,
    as_api_error,
    encode_events,
    encode_json,
    log_error,
)

T = TypeVar("T")

_MANY_LOGPROBS = 2_000  # A reply with more takes milliseconds to encode, so a worker does that.


class Service:
    """Takes each POST request through admission control, parsing, generation and the reply.

    Slow work, such as parsing and tokenizing, runs in worker threads to keep the event loop free.
    Large requests and replies are processed one at a time, to limit peak memory use.
    """

    def __init__(self, handle: ModelHandle, settings: ServerSettings, apis: Sequence[Api]) -> None:
        self._handle, self._settings, self._apis = handle, settings, apis
        self.served = ServedModel(handle, settings, handle.require_codec("serving"))
        handle.max_batch = settings.max_batch
        # Otherwise the allocator would keep the memory of a burst of large bodies for good.
        self._admission = AdmissionControl(settings, lambda: handle.run_in_thread(trim_heap))
        self._uploads = BodyReceiver(settings)
        self._active_streams: set[CompletionStreams] = set()
        self._is_stopped = False
        self.metrics = Metrics(handle, self._admission)

    async def respond(
        self, route: GenerationRoute | QueryRoute, scope: Scope, receive: Receive, send: Send
    ) -> None:
        http, reply = Request(scope, receive), ReplySender(send, self._settings.reply_timeout)
        try:
            with self._admission.reserve() as reservation:
                if isinstance(route, GenerationRoute):
                    await self._generate_reply(route, http, reservation, reply)
                else:
                    text = await self._process_body(
                        http, reservation, lambda b: encode_json(route.handler(b, self.served))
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
        loop = asyncio.get_running_loop()
        loop.call_later(self._settings.shutdown_timeout, self._cancel_completions)

    def _cancel_completions(self) -> None:
        self._is_stopped = True
        for streams in self._active_streams:
            streams.stop(shutdown_error())

    async def _generate_reply(
        self, route: GenerationRoute, http: Request, reservation: Reservation, reply: ReplySender
    ) -> None:
        def read(body: Body) -> tuple[ParsedRequest, ReplyWriter]:
            parsed = route.parse(body, self.served)
            return parsed, route.make_writer(parsed, self.served)

        parsed, writer = await self._process_body(http, reservation, read)
        keys = client_api_keys(http.headers, self._apis)
        preparation = self._in_worker(partial(self._prepare, parsed, keys), reservation.is_large)
        if parsed.stream:
            events = EventStream(reply, writer, self._settings.heartbeat_interval)
            await self._stream_reply(preparation, events, http, reservation)
            return
        async with self._run_completions(await preparation, False, http, reservation) as streams:
            results = await streams.results()
            text = await self._serialize(
                results, lambda large: encode_json(writer.full_body(results), large)
            )
            await reply.send_json(text)

    def _prepare(self, parsed: ParsedRequest, api_keys: list[str]) -> list[PreparedAnswer]:
        """Turn an HTTP request into generation requests that are ready to start.

        The prefix cache's salt is derived from the client's `api_keys` and from fields such as
        `user`, so that different clients never share cached prefixes.
        """
        salt = hashlib.sha256(json.dumps([api_keys, parsed.client_identity]).encode()).hexdigest()
        options = self._settings.options | parsed.options | {"cache_salt": salt}
        try:
            return self._handle.prepare(
                parsed.prompts, options, parsed.num_choices, self._settings.max_prompt_tokens
            )
        except ModelError as cause:
            # The chat template is known to work, so these messages are at fault.
            raise ApiError(400, str(cause)) from None

    @asynccontextmanager
    async def _run_completions(
        self,
        prepared: list[PreparedAnswer],
        is_streaming: bool,
        http: Request,
        reservation: Reservation,
    ) -> AsyncIterator[CompletionStreams]:
        """Run an HTTP request's completions for the duration of an `async with` block.

        The completions are cancelled if the client disconnects or the block ends. Set
        `is_streaming` to receive their chunks as well as their final results. Raise a 429 error if
        the server's queue has no room for them.
        """

        def on_end(result: Result | None) -> None:
            self.metrics.record(result)
            if reservation.num_slots > 1:
                reservation.resize(reservation.num_slots - 1)

        async def watch_client() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            streams.stop(ClientDisconnect())

        if self._is_stopped:
            raise shutdown_error()
        reservation.resize(len(prepared))
        streams = CompletionStreams([answer.start(on_end) for answer in prepared], is_streaming)
        self._active_streams.add(streams)
        watcher = asyncio.create_task(watch_client())
        try:
            yield streams
        finally:
            watcher.cancel()
            self._active_streams.remove(streams)
            await streams.aclose()

    async def _stream_reply(
        self,
        preparation: Awaitable[list[PreparedAnswer]],
        events: EventStream,
        http: Request,
        reservation: Reservation,
    ) -> None:
        """Run a request's completions, and send the reply as server-sent events.

        `preparation` is the pending work of tokenizing the prompts. While the client waits for that
        work or for the next token, heartbeat events keep the connection alive.
        """
        writer = events.writer

        def encode_chunks(chunks: list[tuple[int, Chunk]], is_large: bool) -> str:
            chunk_events = (event for pair in chunks for event in writer.chunk_events(*pair))
            return encode_events(chunk_events, is_large)

        try:
            prepared = await events.wait_with_heartbeats(preparation)
            async with self._run_completions(prepared, True, http, reservation) as streams:
                events.begin_soon([answer.num_prompt_tokens for answer in prepared])
                while chunks := await events.wait_with_heartbeats(streams.next_chunks()):
                    await events.begin()
                    parts = [chunk for _, chunk in chunks]
                    await events.send(await self._serialize(parts, partial(encode_chunks, chunks)))
                results = await streams.results()
                last = await self._serialize(
                    results, lambda large: encode_events(writer.end_events(results), large)
                )
        except (ApiError, GenloopError) as cause:
            if not events.has_begun:
                raise
            log_error(http.scope, as_api_error(cause))
            last = encode_events(writer.error_events(as_api_error(cause)))
        await events.send(last, is_last=True)

    async def _process_body(
        self, http: Request, reservation: Reservation, work: Callable[[Body], T]
    ) -> T:
        """Receive a request's JSON body, then parse it and run `work(body)` in a worker thread.

        `reservation` counts the body's bytes toward the server's memory limit.
        """
        pieces = await self._uploads.receive(http, reservation)

        def parse_and_work() -> T:
            data = b"".join(pieces)
            pieces.clear()
            return work(parse_body(data, self._handle.model.context_length))

        return await self._in_worker(parse_and_work, reservation.is_large)

    async def _serialize(
        self, outputs: list[Chunk] | list[Result], encode: Callable[[bool], str]
    ) -> str:
        """Encode `outputs` as reply text by calling `encode`, in a worker thread if they are large.

        Outputs are large if they have many logprobs. `encode` is called with True for large
        outputs, and should pass that on as the `is_large` argument of `encode_json`.
        """
        lists = (entries for o in outputs for entries in (o.logprobs, o.prompt_logprobs) if entries)
        if sum(len(entries) * (1 + len(entries[0].top)) for entries in lists) <= _MANY_LOGPROBS:
            return encode(False)
        return await self._in_worker(partial(encode, True), is_large=True)

    async def _in_worker(self, work: Callable[[], T], is_large: bool) -> T:
        return await asyncio.wrap_future(self._handle.run_in_thread(work, is_large))
