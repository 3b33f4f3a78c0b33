"""The private interface through which genloop's front ends use a model.

The front ends are the server, batch jobs and the command line. They use only `genloop`'s public
names and this module, and never the runtime's internals.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from genloop.api.chat import Chat, is_kept, restore_chat
from genloop.api.model import Model, runtime_of
from genloop.api.streams import AsyncStream, Stream, afinish, finish
from genloop.runtime.media import NOUNS, load_media
from genloop.runtime.prompts import token_ids
from genloop.runtime.saved import is_saved_file
from genloop.sampling.options import Options
from genloop.scheduler.driver import AsyncAnswer, OnEnd
from genloop.scheduler.request import Request
from genloop.text.codec import Codec
from genloop.text.messages import Media
from genloop_models.package.media import MediaKind

__all__ = [
    "NOUNS",
    "ModelHandle",
    "PreparedAnswer",
    "afinish",
    "finish",
    "is_kept",
    "is_saved_file",
    "token_ids",
]

T = TypeVar("T")


class PreparedAnswer(NamedTuple):
    """A generation request that is ready to start, with its prompt tokenized and validated."""

    prompt_tokens: int
    # Call this once, in an event loop. The stream does not pause however slowly it is read.
    start: Callable[[OnEnd], AsyncStream]


class Workload(NamedTuple):
    """A snapshot of a model's load: the running and queued requests, and the KV cache sizes."""

    running: int
    waiting: int
    active_cache_bytes: int
    prefix_cache_bytes: int


class ModelHandle:
    """Gives the server, batch jobs and the CLI access to a model's non-public features.

    A handle has no state of its own, so a model may have any number of handles.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._runtime = runtime = runtime_of(model)
        self.package = runtime.package
        self.codec = runtime.codec
        self.defaults = runtime.defaults
        self.device_description = runtime.device.description
        self.precision = runtime.plan.precision
        self.has_int8_cache = runtime.plan.has_int8_cache

    @property
    def stop_ids(self) -> frozenset[int]:
        """The ids of the tokens that end a completion by default."""
        return self._runtime.stop_ids

    @property
    def longest_sequence(self) -> int:
        """The most tokens that one sequence may have.

        The sequence must fit in the model's context, and its KV cache must fit in
        `max_cache_bytes`.
        """
        return self._runtime.longest_sequence

    @property
    def max_batch(self) -> int:
        """The most requests that the model runs at once. Further requests wait in its queue."""
        return self._runtime.scheduler.max_batch

    @max_batch.setter
    def max_batch(self, count: int) -> None:
        self._runtime.scheduler.max_batch = count

    def workload(self) -> Workload:
        """Return the model's current queue lengths and cache sizes. Any thread may call this."""
        scheduler = self._runtime.scheduler
        active = sum(request.sequence.cache.stats().nbytes for request in scheduler.running)
        return Workload(
            len(scheduler.running), len(scheduler.waiting), active, self._runtime.prefixes.nbytes
        )

    def require_codec(self, needed_for: str) -> Codec:
        """Return the model's `Codec`, which holds its tokenizer and chat template.

        Raise an error if the model has no tokenizer. `needed_for` names the feature that needs the
        tokenizer, such as "a chat", for the error message.
        """
        return self._runtime.require_codec(needed_for)

    def checked_options(self, given: Mapping[str, Any]) -> Options:
        """Validate the given generation options.

        In the returned `Options`, every option that was not given has the model's default.
        """
        return self._runtime.options(given)

    def takes(self, kind: MediaKind) -> bool:
        """Return whether the model can read this kind of media."""
        return self._runtime.prompter.takes(kind)

    def load_attachment(self, media: Media, earlier: Sequence[Media]) -> Media:
        """Decode an image or an audio clip that is to be attached to a prompt.

        `earlier` is the media that the prompt already has. Raise an error if the model cannot read
        this kind of media, or if the prompt would exceed the limit on attachments.
        """
        self._runtime.prompter.require_encoders([*earlier, media])
        return Media(media.kind, load_media(media))

    def encode(self, prompt: object, options: Mapping[str, Any]) -> list[int]:
        """Return a prompt's token ids.

        Unlike `Model.encode`, this refuses a huge prompt without tokenizing it. That check is
        rough, so the returned ids may still exceed the context length.
        """
        runtime, chosen = self._runtime, self.checked_options(options)
        return runtime.prompter.encode(prompt, chosen, longest=runtime.context_length)[0]

    def prepare(
        self,
        prompts: Sequence[object],
        options: Mapping[str, Any],
        choices: int = 1,
        max_prompt_tokens: int | None = None,
    ) -> list[PreparedAnswer]:
        """Build generation requests for the prompts, without starting the requests.

        Each prompt is tokenized and validated, and gets `choices` requests. This method blocks, so
        an event loop should call it through `submit`.
        """
        runtime, chosen = self._runtime, self.checked_options(options)

        def start(request: Request, on_end: OnEnd) -> AsyncStream:
            stream = AsyncStream(answer := AsyncAnswer(runtime.driver))
            answer.start(request, on_end)
            return stream

        requests = runtime.requests(prompts, chosen, choices, None, max_prompt_tokens)
        return [PreparedAnswer(r.prompt_tokens, partial(start, r)) for r in requests]

    def enqueue(self, prompt: object, options: Mapping[str, Any]) -> Stream:
        """Queue a generation request, and return its stream.

        Unlike with `Model.stream`, generation does not pause when chunks go unread. Time in the
        queue does not count toward the request's timeout.
        """
        request = self._runtime.request(prompt, self.checked_options(options))
        request.spare_waiting()
        return Stream(self._runtime.scheduler, request)

    def submit(self, work: Callable[[], T], is_large: bool = False) -> Future[T]:
        """Run the function `work` in one of the model's worker threads.

        `is_large` marks a function that handles a large request or reply. Such functions run one at
        a time.
        """
        return self._runtime.workers.submit(work, "bodies" if is_large else None)

    def restore_trimming_chat(self, path: str | os.PathLike[str]) -> Chat:
        """Restore a saved chat, with `trim=True` whatever the saved setting was.

        The chat therefore drops its oldest turns when the context fills.
        """
        return restore_chat(self._runtime, path, force_trim=True)
