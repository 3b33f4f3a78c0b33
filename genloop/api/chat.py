"""`Chat`, a conversation with a model.

Each turn sends the whole history as the prompt, and relies on the prefix cache for speed.
"""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from genloop.api.keywords import GenerationOptions
from genloop.api.streams import MAX_UNREAD_CHUNKS, AsyncStream, Stream, aread_to_end, read_to_end
from genloop.engine.sequence import Sequence as CachedSequence
from genloop.results import Result
from genloop.runtime import saved_chat, trimming
from genloop.runtime.media import load_media, map_media
from genloop.runtime.runtime import Runtime
from genloop.runtime.saved_chat import SavedChat
from genloop.sampling.options import RequestOptions, validate_bool
from genloop.scheduler.driver import AsyncAnswer, OnEnd
from genloop.scheduler.request import Request
from genloop.text.messages import Message, attach_media, flatten_content, normalise
from genloop.text.tool_calls.tools import tool_schemas
from genloop_models.errors import ArgumentError, BusyError, TooLongError

Turn = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Chat:
    """A conversation with a model, created by `Model.chat`.

    Each turn renders all of `messages` as the prompt. The model computes only the tokens that are
    not in its prefix cache. With `trim=True`, the chat drops its oldest turns when the context
    fills. `dropped_turns` counts those turns.
    """

    def __init__(
        self,
        runtime: Runtime,
        system: str | None,
        tools: object,
        trim: bool,
        restored: CachedSequence | None = None,
    ) -> None:
        runtime.require_codec("a chat")
        if not isinstance(system, str | None):
            raise ArgumentError(f"system must be text, not {system!r:.60}.")
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.dropped_turns = 0
        self._runtime = runtime
        self._tools, self._trim = tool_schemas(tools or []), validate_bool("trim", trim)
        self._start_lock = threading.Lock()
        # During a turn: a function that says whether anybody may still read its stream.
        self._has_reader: Callable[[], object] | None = None
        self._end_answer: Callable[[], None] = lambda: None
        self._last_sequence = runtime.engine.new_sequence()
        # A restored KV cache stays private to this chat until the next turn gives its cache salt.
        self._restored_ref: Callable[[], CachedSequence | None] = lambda: None
        if restored:
            self._last_sequence.extend(restored.tokens, restored.media)
            restored.set_cache_scope(private := object())
            self._last_sequence.set_cache_scope(private)
            self._restored_ref = weakref.ref(restored)
            runtime.prefixes.store(restored)

    @property
    def messages(self) -> list[Message]:
        """The conversation so far, in the OpenAI form. It may be edited between turns."""
        # A dropped stream, as after a `break`, cannot wait for its answer to end. So wait here.
        if self._has_reader and not self._has_reader():
            self._end_answer()
        return self._messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self.messages[:] = messages

    def send(self, message: Turn, **options: Unpack[GenerationOptions]) -> Result:
        """Send a message, and return the model's completion.

        `message` is a string, a list of content parts, an OpenAI-style message dict, or a list of
        message dicts. The message and the completion join the history, unless generation fails.

        With `continue_final_message=True`, the model continues an assistant message instead of
        starting a new one. Send `[]` to continue the model's last reply, or send an assistant
        message to dictate how the next reply begins.
        """
        return read_to_end(self.stream(message, **options))

    def stream(self, message: Turn, **options: Unpack[GenerationOptions]) -> Stream:
        """Send a message, and stream the model's completion.

        The arguments are the same as for `send`. When the stream ends or is closed, `message` and
        the completion are added to `messages`. Neither is added if the request was cancelled or
        timed out before its first token.
        """
        with self._start_lock:
            self._require_idle()
            request, record_turn = self._prepare_turn(self.messages, message, options)

            def end_answer() -> None:
                self._runtime.scheduler.cancel(request)
                record_turn(request.result)

            stream = Stream(self._runtime.scheduler, request, record_turn)
            self._end_answer, self._has_reader = end_answer, weakref.ref(stream)
            return stream

    async def asend(self, message: Turn, **options: Unpack[GenerationOptions]) -> Result:
        """The asynchronous version of `send`.

        Cancelling the asyncio task stops generation. The partial completion stays in `messages`.
        """
        return await aread_to_end(self.astream(message, **options))

    def astream(self, message: Turn, **options: Unpack[GenerationOptions]) -> AsyncStream:
        """The asynchronous version of `stream`, for use with `async for`.

        `message` is not validated until the stream starts.
        """
        with self._start_lock:
            self._require_idle()
            prepare = partial(self._prepare_turn, [*self.messages], message, options)
            stream = AsyncStream(answer := AsyncAnswer(self._runtime.driver, prepare))
            self._end_answer = answer.deliver_result
            self._has_reader = lambda: not answer.is_abandoned
            return stream

    def _prepare_turn(
        self, history: list[Message], message: Turn, options: Mapping[str, Any]
    ) -> tuple[Request, OnEnd]:
        """Build the generation request for a new message, and return it with a callback.

        Call the callback when the request ends, to add the message and its reply to the history.
        """
        given = {name: value for name, value in options.items() if value is not None}
        chosen = self._runtime.resolve_options({"tools": self._tools} | given)
        continues = chosen.continue_final_message
        turn = [] if continues and message in ([], (), "") else _as_messages(message)
        turn = attach_media(turn, chosen.media)
        self._runtime.prompt_encoder.require_encoders(normalise(turn)[1])
        # The history holds decoded media, not paths, so that it does not change when files do.
        turn = map_media(turn, load_media)
        chosen = replace(chosen, images=(), audio=())
        messages, dropped = self._trim_to_fit([*history, *turn], chosen)
        try:
            request = self._runtime.new_request(messages, chosen, MAX_UNREAD_CHUNKS)
        except TooLongError as cause:
            advice = "" if self._trim else " A chat with trim=True drops its oldest turns."
            raise TooLongError(f"{cause}{advice}") from None
        if restored := self._restored_ref():
            restored.set_cache_scope(request.sequence.cache_scope)
            self._last_sequence.set_cache_scope(request.sequence.cache_scope)
            self._restored_ref = lambda: None

        def record_turn(result: Result | None) -> None:
            self._has_reader = None
            if result and belongs_in_history(result):
                self._messages[:] = self._with_answer(messages, result, continues)
                self.dropped_turns += dropped
                self._last_sequence = self._runtime.engine.new_sequence()
                self._last_sequence.extend(request.sequence.tokens, request.sequence.media)
                self._last_sequence.set_cache_scope(request.sequence.cache_scope)

        return request, record_turn

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the messages, their media and the KV cache to a file, for `Model.restore_chat`."""
        self._require_idle()
        chat = SavedChat(self.messages, self._tools, self._trim)
        saved_chat.write(path, self._runtime, chat, self._last_sequence)

    def _with_answer(
        self, messages: list[Message], result: Result, is_continuation: bool
    ) -> list[Message]:
        """Return `messages` with the completion in `result` added as an assistant message.

        `is_continuation` means that the model was continuing the last of `messages`. The completion
        is then joined onto the end of that message.
        """
        if not is_continuation:
            return [*messages, result.message]
        begun = flatten_content(normalise(messages[-1:])[0][0], {})
        text, reasoning = begun["content"], begun.get("reasoning", "")
        style = self._runtime.require_codec("a chat").chat_format.reasoning
        if (thought := style.unclosed_reasoning(text)) is not None:
            text, reasoning = "", thought
        whole = replace(result, text=text + result.text, reasoning=reasoning + result.reasoning)
        return [*messages[:-1], whole.message]

    def _require_idle(self) -> None:
        if self._has_reader and self._has_reader():
            raise BusyError("This chat is still answering. Finish or close its stream first.")

    def _trim_to_fit(
        self, messages: list[Message], options: RequestOptions
    ) -> tuple[list[Message], int]:
        """Drop the oldest turns to leave room in the context for a completion.

        Return the remaining messages and the number of dropped turns. System messages are never
        dropped. Nothing is dropped unless the chat was created with `trim=True`.
        """
        if not self._trim:
            return messages, 0
        context, encoder = self._runtime.max_sequence_length, self._runtime.prompt_encoder
        limit = context - min(options.max_new_tokens or 1024, context // 4)
        # Going well below the limit lets the next few turns reuse this prefix.
        target = min(limit, context * 2 // 3)
        return trimming.trim(
            messages, lambda kept: len(encoder.encode(kept, options)[0]), limit, target
        )


def restore_chat(runtime: Runtime, path: str | os.PathLike[str], force_trim: bool = False) -> Chat:
    """Read a saved chat from a file.

    With `force_trim`, the chat drops its oldest turns when the context fills. Otherwise the chat
    keeps the `trim` setting that was saved.
    """
    with saved_chat.read(path, runtime) as (saved, sequence):
        chat = Chat(runtime, None, saved.tools, saved.trim or force_trim, sequence)
        chat.messages = saved.messages
        return chat


def belongs_in_history(result: Result) -> bool:
    """Return whether a turn that ended with this result belongs in the chat's history.

    A turn is left out only if its request was cancelled or timed out before the first token.
    """
    return bool(result.token_ids) or result.finish_reason not in ("cancelled", "timeout")


def _as_messages(turn: object) -> list[Message]:
    if isinstance(turn, Mapping):
        return [dict(turn)]
    if not turn or not isinstance(turn, str | list | tuple):
        raise ArgumentError(
            f"A turn is text, content parts or messages, and not empty: {turn!r:.60}."
        )
    if not isinstance(turn, str) and all(isinstance(m, Mapping) and "role" in m for m in turn):
        return [dict(m) for m in turn]
    return [{"role": "user", "content": turn if isinstance(turn, str) else list(turn)}]
