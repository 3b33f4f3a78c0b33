"""The private interface through which genloop's front ends use a model.

The front ends are the server, batch jobs and the command line. They use only `genloop`'s public
names and this module, and never the runtime's internals.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from genloop.api.chat import Chat, belongs_in_history, restore_chat
from genloop.api.model import Model, runtime_of
from genloop.api.streams import AsyncStream, Stream, aread_to_end, read_to_end
from genloop.runtime.media import MEDIA_NOUNS, load_media
from genloop.runtime.prompts import checked_token_ids
from genloop.runtime.saved import is_saved_file
from genloop.sampling.options import RequestOptions
from genloop.scheduler.driver import AsyncAnswer, OnEnd
from genloop.scheduler.request import Request
from genloop.text.codec import TextCodec
from genloop.text.messages import Media
from genloop_models.package.media import MediaKind

__all__ = [
    "MEDIA_NOUNS",
    "ModelHandle",
    "PreparedAnswer",
    "aread_to_end",
    "belongs_in_history",
    "checked_token_ids",
    "is_saved_file",
    "read_to_end",
]

T = TypeVar("T")


class PreparedAnswer(NamedTuple):
    """A generation request whose prompt is tokenized and validated, but which has not started."""

    num_prompt_tokens: int
    # Call this once, in an event loop. Generation does not pause however slowly the stream is read.
    start: Callable[[OnEnd], AsyncStream]


class Workload(NamedTuple):
    """How busy a model is: its request counts, and the bytes of KV cache that it holds."""

    num_running: int
    num_waiting: int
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
    def max_sequence_length(self) -> int:
        """The most tokens in one sequence, as limited by the context and by `max_cache_bytes`."""
        return self._runtime.max_sequence_length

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

    def require_codec(self, feature: str) -> TextCodec:
        """Return the model's tokenizer and chat template.

        If the model has no tokenizer, the error says that `feature`, such as "a chat", needs one.
        """
        return self._runtime.require_codec(feature)

    def validate_options(self, options: Mapping[str, Any]) -> RequestOptions:
        """Validate generation options, and fill in the model's defaults for the missing ones."""
        return self._runtime.resolve_options(options)

    def supports_media(self, kind: MediaKind) -> bool:
        return self._runtime.prompt_encoder.supports_media(kind)

    def load_attachment(self, media: Media, already_attached: Sequence[Media]) -> Media:
        """Decode an image or an audio clip that is to be attached to a prompt.

        Raise an error if the model cannot read this kind of media, or if the prompt would then have
        too many attachments.
        """
        self._runtime.prompt_encoder.require_encoders([*already_attached, media])
        return Media(media.kind, load_media(media))

    def encode(self, prompt: object, options: Mapping[str, Any]) -> list[int]:
        """Return a prompt's token ids.

        A prompt that is far too long for the context raises TooLongError before it is fully
        tokenized. A prompt that is only slightly too long may not raise an error.
        """
        runtime, chosen = self._runtime, self.validate_options(options)
        return runtime.prompt_encoder.encode(prompt, chosen, max_length=runtime.context_length)[0]

    def prepare(
        self,
        prompts: Sequence[object],
        options: Mapping[str, Any],
        num_choices: int = 1,
        max_prompt_tokens: int | None = None,
    ) -> list[PreparedAnswer]:
        """Build `num_choices` generation requests for each prompt, without starting any.

        The prompts are tokenized and validated. A prompt longer than `max_prompt_tokens` raises
        TooLongError. This method blocks, so async code should call it through `run_in_thread`.
        """
        runtime, chosen = self._runtime, self.validate_options(options)

        def start(request: Request, on_end: OnEnd) -> AsyncStream:
            stream = AsyncStream(answer := AsyncAnswer(runtime.driver))
            answer.start(request, on_end)
            return stream

        requests = runtime.new_requests(prompts, chosen, num_choices, None, max_prompt_tokens)
        return [PreparedAnswer(r.num_prompt_tokens, partial(start, r)) for r in requests]

    def enqueue(self, prompt: object, options: Mapping[str, Any]) -> Stream:
        """Queue a generation request, and return a stream of its output.

        The stream may be read much later: its chunks are buffered without limit. Any `timeout` in
        `options` counts from when the request starts running, not from when it is queued.
        """
        request = self._runtime.new_request(prompt, self.validate_options(options))
        request.defer_timeout()
        return Stream(self._runtime.scheduler, request)

    def run_in_thread(self, function: Callable[[], T], is_large: bool = False) -> Future[T]:
        """Run a function in one of the model's worker threads.

        Set `is_large` for work that needs much memory, such as parsing a large HTTP request. Such
        functions run one at a time, to limit the peak memory use.
        """
        return self._runtime.workers.submit(function, "bodies" if is_large else None)

    def restore_chat_with_trim(self, path: str | os.PathLike[str]) -> Chat:
        """Restore a saved chat, and make it drop its oldest turns when the context fills."""
        return restore_chat(self._runtime, path, force_trim=True)
