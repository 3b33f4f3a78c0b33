"""A conversation: its messages, sent whole each turn. Prefix reuse spares recomputing them."""

import io
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

import numpy as np

from genloop.api.async_streams import AsyncStream, OnEnd
from genloop.api.keywords import GenerationOptions
from genloop.api.streams import RUN_AHEAD, Stream, finish
from genloop.engine.request import Request
from genloop.engine.sequence import Sequence as CachedSequence
from genloop.results import Result
from genloop.runtime import saved, trimming
from genloop.runtime.media import load_media
from genloop.runtime.runtime import Runtime
from genloop.sampling.options import Options, flag
from genloop.text.messages import Media, flatten, has_parts, normalise, with_media
from genloop.text.templates.template import Message
from genloop.text.tool_calls.tools import json_copy, tool_schemas
from genloop_models.errors import ArgumentError, BusyError, GenloopError, TooLongError
from genloop_models.media.images import load_image

Turn = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Chat:
    """A conversation with a model. `Model.chat` makes it.

    Each turn renders all of `messages`, and computes only what the model has not cached.
    `dropped_turns` counts the turns that `trim` has removed to fit the context.
    """

    def __init__(self, runtime: Runtime, system: str | None, tools: object, trim: bool) -> None:
        runtime.require_codec("a chat")
        if not isinstance(system, str | None):
            raise ArgumentError(f"system must be text, not {system!r:.60}.")
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.dropped_turns = 0  # Removed so far to fit the context, with `trim`.
        self._runtime, self._tools, self._trim = (
            runtime,
            tool_schemas(tools or []),
            flag("trim", trim),
        )
        self._starting = threading.Lock()
        # During a turn: a function that says whether anybody may still read its stream.
        self._answering: Callable[[], object] | None = None
        self._end_answer: Callable[[], None] = lambda: None
        self._last_prompt = runtime.engine.new_sequence()
        # A restored cache is shared with nobody until the next turn says which salt it has.
        self._restored: Callable[[], CachedSequence | None] = lambda: None

    @property
    def messages(self) -> list[Message]:
        """The conversation so far, in the OpenAI form. It may be edited between turns."""
        # A stream that was dropped, as by leaving a loop, could not wait for its answer to end.
        if self._answering and not self._answering():
            self._end_answer()
        return self._messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self.messages[:] = messages

    def send(self, message: Turn, **options: Unpack[GenerationOptions]) -> Result:
        """Add a turn, and return the answer, which joins `messages` too.

        A turn is text, content parts, a message, or several messages such as the replies of tools.
        A turn that fails is not kept. With `continue_final_message`, it is the beginning of the
        answer, or is empty to go on with the last one.
        """
        return finish(self.stream(message, **options))

    def stream(self, message: Turn, **options: Unpack[GenerationOptions]) -> Stream:
        """As `send`, chunk by chunk.

        The turn and its answer join `messages` when the stream ends or is left, unless it was
        cancelled or timed out before its first token.
        """
        with self._starting:
            self._require_idle()
            request, record = self._prepare(self.messages, message, options)

            def end_answer() -> None:
                self._runtime.scheduler.cancel(request)
                record(request.result)

            stream, self._end_answer = Stream(self._runtime.scheduler, request, record), end_answer
            self._answering = weakref.ref(stream)
            return stream

    async def asend(self, message: Turn, **options: Unpack[GenerationOptions]) -> Result:
        """As `send`, without blocking the event loop.

        Cancelling the task ends the answer, which is kept as far as it got.
        """
        return await self.astream(message, **options)._finish()

    def astream(self, message: Turn, **options: Unpack[GenerationOptions]) -> AsyncStream:
        """As `stream`, for `async for`. The turn is checked when the stream starts."""
        with self._starting:
            self._require_idle()
            prepare = partial(self._prepare, [*self.messages], message, options)
            stream = AsyncStream(self._runtime.driver, prepare)
            answer = stream._answer
            self._answering, self._end_answer = lambda: not answer.is_left, answer.end
            return stream

    def _prepare(
        self, history: list[Message], message: Turn, options: Mapping[str, Any]
    ) -> tuple[Request, OnEnd]:
        """A turn's request, and the function that adds the turn to the chat once it has ended."""
        given = {name: value for name, value in options.items() if value is not None}
        chosen = self._runtime.options({"tools": self._tools} | given)
        continues = chosen.continue_final_message
        turn = [] if continues and message in ([], (), "") else _as_messages(message)
        turn = with_media(turn, chosen.media)
        self._runtime.prompter.require_encoders(normalise(turn)[1])
        # History holds pictures and samples, not paths, so that it does not change when files do.
        turn = _map_media(turn, load_media)
        chosen = replace(chosen, images=(), audio=())
        messages, dropped = self._fit([*history, *turn], chosen)
        try:
            request = self._runtime.request(messages, chosen, RUN_AHEAD)
        except TooLongError as cause:
            advice = "" if self._trim else " A chat with trim=True drops its oldest turns."
            raise TooLongError(f"{cause}{advice}") from None
        if restored := self._restored():
            restored.share_within(request.sequence.scope)
            self._last_prompt.share_within(request.sequence.scope)
            self._restored = lambda: None

        def record(result: Result | None) -> None:
            self._answering = None
            if result and is_kept(result):
                self._messages[:] = self._with_answer(messages, result, continues)
                self.dropped_turns += dropped
                self._last_prompt = self._runtime.engine.new_sequence()
                self._last_prompt.extend(request.sequence.tokens, request.sequence.media)
                self._last_prompt.share_within(request.sequence.scope)

        return request, record

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the messages, their media and the cache, for `Model.restore_chat`."""
        self._require_idle()
        attachments: saved.Tensors = {}

        def stored(media: Media) -> dict[str, str]:
            arrays = _as_arrays(load_media(media))
            names = {key: f"{media.kind}/{len(attachments)}/{key}" for key in arrays}
            attachments.update({names[key]: np.ascontiguousarray(arrays[key]) for key in arrays})
            return names

        messages = json_copy(_map_media(self.messages, stored), "messages")
        state = {"messages": messages, "tools": self._tools, "trim": self._trim}
        with self._runtime.engine.working(uses_weights=False):
            held, usable, _ = self._runtime.prefixes.best_for(self._last_prompt)
            # A sequence that merely shares a beginning would put someone else's text in the file.
            is_own = held and usable and held.tokens == self._last_prompt.tokens
            saved.write(path, "chat", self._runtime, held if is_own else None, state, attachments)

    @classmethod
    def _restore(cls, runtime: Runtime, path: str | os.PathLike[str]) -> Self:
        with saved.read(path, "chat", runtime) as (sequence, state, tensors):

            def loaded(media: Media) -> Any:
                return _from_arrays({key: tensors[name] for key, name in media.source.items()})

            chat = cls(runtime, None, state["tools"], state["trim"])
            chat.messages = _map_media(state["messages"], loaded)
            if sequence:
                chat._last_prompt.extend(sequence.tokens, sequence.media)
                sequence.share_within(private := object())
                chat._last_prompt.share_within(private)
                chat._restored = weakref.ref(sequence)
                runtime.prefixes.keep(sequence)
            return chat

    def _with_answer(
        self, messages: list[Message], result: Result, continues: bool
    ) -> list[Message]:
        if not continues:
            return [*messages, result.message]
        begun = flatten(normalise(messages[-1:])[0][0], {})
        text, reasoning = begun["content"], begun.get("reasoning", "")
        style = self._runtime.require_codec("a chat").structure.reasoning
        if (thought := style.open_thought(text)) is not None:
            text, reasoning = "", thought
        whole = replace(result, text=text + result.text, reasoning=reasoning + result.reasoning)
        return [*messages[:-1], whole.message]

    def _require_idle(self) -> None:
        if self._answering and self._answering():
            raise BusyError("This chat is still answering. Finish or close its stream first.")

    def _fit(self, messages: list[Message], options: Options) -> tuple[list[Message], int]:
        """Drop the oldest turns, never the system prompt, to leave room for an answer."""
        if not self._trim:
            return messages, 0
        context, prompter = self._runtime.longest_sequence, self._runtime.prompter
        limit = context - min(options.max_new_tokens or 1024, context // 4)
        # Going well below the limit lets the next few turns reuse this prefix.
        target = min(limit, context * 2 // 3)
        return trimming.trim(
            messages, lambda kept: len(prompter.encode(kept, options)[0]), limit, target
        )


def is_kept(result: Result) -> bool:
    """Whether a turn joins its chat."""
    return bool(result.token_ids) or result.finish_reason not in ("cancelled", "timeout")


def _as_messages(turn: object) -> list[Message]:
    if isinstance(turn, Mapping):
        return [dict(turn)]
    if not turn or not isinstance(turn, str | list | tuple):
        raise ArgumentError(
            f"A turn is text, content parts or messages, and not empty: {turn!r:.60}."
        )
    if not isinstance(turn, str) and all(
        isinstance(item, Mapping) and "role" in item for item in turn
    ):
        return [dict(item) for item in turn]
    return [{"role": "user", "content": turn if isinstance(turn, str) else list(turn)}]


def _map_media(messages: list[Message], convert: Callable[[Media], Any]) -> list[Message]:
    """The messages, with the source of each image and clip replaced by what `convert` gives."""
    remaining = iter(normalise(messages)[1])

    def part(item: Any) -> Any:
        if item["type"] == "text":
            return item
        media = next(remaining)
        return {"type": media.kind, media.kind: convert(media)}

    return [{**m, "content": [*map(part, m["content"])]} if has_parts(m) else m for m in messages]


def _as_arrays(loaded: Any) -> saved.Tensors:
    """A clip's samples, an image's patches or a picture, in the form in which a file holds it."""
    if isinstance(loaded, np.ndarray):
        return {"samples": loaded}
    return dict(loaded) if isinstance(loaded, Mapping) else {"png": _png(loaded)}


def _from_arrays(arrays: saved.Tensors) -> Any:
    if "png" in arrays:
        return load_image(arrays["png"].tobytes())
    return arrays.get("samples", arrays)


def _png(image: Any) -> Any:
    content = io.BytesIO()
    try:
        image.save(content, "PNG")
    except OSError as cause:
        raise GenloopError(f"An image in the chat could not be stored: {cause}") from None
    return np.frombuffer(content.getvalue(), np.uint8)
