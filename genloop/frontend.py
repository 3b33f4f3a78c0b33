"""What the server, batch jobs and the command line need from a model, beyond its public interface.

Front ends use `genloop`'s public names and this module, and never the runtime's parts. Nothing here
is public.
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
    """A generation request whose prompt is encoded and checked, and which has not started yet."""

    prompt_tokens: int
    # Call this once, in an event loop. The stream does not pause however slowly it is read.
    start: Callable[[OnEnd], AsyncStream]


class Workload(NamedTuple):
    """The numbers of a model's running and queued requests, and the sizes of its KV caches."""

    running: int
    waiting: int
    active_cache_bytes: int
    prefix_cache_bytes: int


class ModelHandle:
    """A front end's access to a loaded model. It has no state, so any number may be made."""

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
        """The ids of the tokens that end an answer by default."""
        return self._runtime.stop_ids

    @property
    def longest_sequence(self) -> int:
        """The most tokens that fit both the model's context and `max_cache_bytes`."""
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
        """Return the tokenizer and chat template, or raise an error that names `needed_for`."""
        return self._runtime.require_codec(needed_for)

    def checked_options(self, given: Mapping[str, Any]) -> Options:
        """Validate generation options, and fill in the model's defaults for the rest."""
        return self._runtime.options(given)

    def takes(self, kind: MediaKind) -> bool:
        """Return whether the model can read this kind of media."""
        return self._runtime.prompter.takes(kind)

    def load_attachment(self, media: Media, earlier: Sequence[Media]) -> Media:
        """Decode an image or an audio clip that is to be attached to a prompt.

        Raise an error if the model cannot read this kind of media, or if the prompt would then have
        too many. `earlier` is the media that the prompt already has.
        """
        self._runtime.prompter.require_encoders([*earlier, media])
        return Media(media.kind, load_media(media))

    def encode(self, prompt: object, options: Mapping[str, Any]) -> list[int]:
        """Encode a prompt as `Model.encode` does, but refuse a huge one before tokenizing it.

        The ids may still be more than the context holds.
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
        """Encode and check prompts, and return `choices` unstarted requests for each prompt.

        This blocks, so an event loop should call it through `submit`.
        """
        runtime, chosen = self._runtime, self.checked_options(options)

        def start(request: Request, on_end: OnEnd) -> AsyncStream:
            stream = AsyncStream(answer := AsyncAnswer(runtime.driver))
            answer.start(request, on_end)
            return stream

        requests = runtime.requests(prompts, chosen, choices, None, max_prompt_tokens)
        return [PreparedAnswer(r.prompt_tokens, partial(start, r)) for r in requests]

    def enqueue(self, prompt: object, options: Mapping[str, Any]) -> Stream:
        """Queue a request, and return its stream.

        The request does not pause when its chunks go unread, and its timeout does not count the
        time that it waits in the queue.
        """
        request = self._runtime.request(prompt, self.checked_options(options))
        request.spare_waiting()
        return Stream(self._runtime.scheduler, request)

    def submit(self, work: Callable[[], T], is_large: bool = False) -> Future[T]:
        """Run a function in one of the model's worker threads. Large jobs run one at a time."""
        return self._runtime.workers.submit(work, "bodies" if is_large else None)

    def restore_trimming_chat(self, path: str | os.PathLike[str]) -> Chat:
        """Restore a saved chat with `trim` turned on, however the chat was saved."""
        return restore_chat(self._runtime, path, force_trim=True)
