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
from genloop.api.streams import RUN_AHEAD, AsyncStream, Stream, afinish, finish
from genloop.engine.sequence import Sequence as CachedSequence
from genloop.results import Result
from genloop.runtime import saved_chat, trimming
from genloop.runtime.media import load_media, map_media
from genloop.runtime.runtime import Runtime
from genloop.runtime.saved_chat import SavedChat
from genloop.sampling.options import Options, flag
from genloop.scheduler.driver import AsyncAnswer, OnEnd
from genloop.scheduler.request import Request
from genloop.text.messages import Message, flatten, normalise, with_media
from genloop.text.tool_calls.tools import tool_schemas
from genloop_models.errors import ArgumentError, BusyError, TooLongError

Turn = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Chat:
    """A conversation with a model, created by `Model.chat`.

    Each turn renders all of `messages` as the prompt. The model computes only the tokens that are
    not in its prefix cache. If the chat was created with `trim=True`, its oldest turns are dropped
    when the context fills, and `dropped_turns` counts the dropped turns.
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
        self._tools, self._trim = tool_schemas(tools or []), flag("trim", trim)
        self._starting = threading.Lock()
        # During a turn: a function that says whether anybody may still read its stream.
        self._answering: Callable[[], object] | None = None
        self._end_answer: Callable[[], None] = lambda: None
        self._last_prompt = runtime.engine.new_sequence()
        # A restored KV cache stays private to this chat until the next turn gives its cache salt.
        self._restored: Callable[[], CachedSequence | None] = lambda: None
        if restored:
            self._last_prompt.extend(restored.tokens, restored.media)
            restored.share_within(private := object())
            self._last_prompt.share_within(private)
            self._restored = weakref.ref(restored)
            runtime.prefixes.keep(restored)

    @property
    def messages(self) -> list[Message]:
        """The conversation so far, in the OpenAI form. It may be edited between turns."""
        # A dropped stream, as after a `break`, cannot wait for its answer to end. So wait here.
        if self._answering and not self._answering():
            self._end_answer()
        return self._messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self.messages[:] = messages

    def send(self, message: Turn, **options: Unpack[GenerationOptions]) -> Result:
        """Send a message, and return the model's completion.

        `message` is text, content parts, one message, or several messages such as tool results.
        Both `message` and the completion are added to `messages`. If generation fails, neither is
        added.

        With the option `continue_final_message`, `message` is the start of the completion, and the
        model continues from there. If `message` is then empty, the model continues its previous
        completion.
        """
        return finish(self.stream(message, **options))

    def stream(self, message: Turn, **options: Unpack[GenerationOptions]) -> Stream:
        """Send a message, and stream the model's completion.

        The arguments are the same as for `send`. When the stream ends or is closed, `message` and
        the completion are added to `messages`. Neither is added if the request was cancelled or
        timed out before its first token.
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
        """The asynchronous version of `send`.

        Cancelling the asyncio task stops generation. The partial completion stays in `messages`.
        """
        return await afinish(self.astream(message, **options))

    def astream(self, message: Turn, **options: Unpack[GenerationOptions]) -> AsyncStream:
        """The asynchronous version of `stream`, for use with `async for`.

        `message` is not validated until the stream starts.
        """
        with self._starting:
            self._require_idle()
            prepare = partial(self._prepare, [*self.messages], message, options)
            stream = AsyncStream(answer := AsyncAnswer(self._runtime.driver, prepare))
            self._answering, self._end_answer = lambda: not answer.is_abandoned, answer.end
            return stream

    def _prepare(
        self, history: list[Message], message: Turn, options: Mapping[str, Any]
    ) -> tuple[Request, OnEnd]:
        """Build the generation request for a new turn.

        Return the request and a callback. The caller runs the callback when the request ends, to
        add the turn to the chat's history.
        """
        given = {name: value for name, value in options.items() if value is not None}
        chosen = self._runtime.options({"tools": self._tools} | given)
        continues = chosen.continue_final_message
        turn = [] if continues and message in ([], (), "") else _as_messages(message)
        turn = with_media(turn, chosen.media)
        self._runtime.prompter.require_encoders(normalise(turn)[1])
        # The history holds decoded media, not paths, so that it does not change when files do.
        turn = map_media(turn, load_media)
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
        """Write the messages, their media and the KV cache to a file, for `Model.restore_chat`."""
        self._require_idle()
        chat = SavedChat(self.messages, self._tools, self._trim)
        saved_chat.write(path, self._runtime, chat, self._last_prompt)

    def _with_answer(
        self, messages: list[Message], result: Result, continues: bool
    ) -> list[Message]:
        """Return `messages` followed by `result` as an assistant message.

        `continues` means that the model continued an unfinished last message. That message is then
        merged with `result`.
        """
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
        """Drop the oldest turns to leave room in the context for a completion.

        Return the remaining messages and the number of dropped turns. System messages are never
        dropped. Nothing is dropped unless the chat was created with `trim=True`.
        """
        if not self._trim:
            return messages, 0
        context, prompter = self._runtime.longest_sequence, self._runtime.prompter
        limit = context - min(options.max_new_tokens or 1024, context // 4)
        # Going well below the limit lets the next few turns reuse this prefix.
        target = min(limit, context * 2 // 3)
        return trimming.trim(
            messages, lambda kept: len(prompter.encode(kept, options)[0]), limit, target
        )


def restore_chat(runtime: Runtime, path: str | os.PathLike[str], force_trim: bool = False) -> Chat:
    """Read a saved chat from a file.

    With `force_trim`, the chat drops its oldest turns when the context fills, even if it was saved
    with `trim=False`.
    """
    with saved_chat.read(path, runtime) as (saved, sequence):
        chat = Chat(runtime, None, saved.tools, saved.trim or force_trim, sequence)
        chat.messages = saved.messages
        return chat


def is_kept(result: Result) -> bool:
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
    if not isinstance(turn, str) and all(
        isinstance(item, Mapping) and "role" in item for item in turn
    ):
        return [dict(item) for item in turn]
    return [{"role": "user", "content": turn if isinstance(turn, str) else list(turn)}]
