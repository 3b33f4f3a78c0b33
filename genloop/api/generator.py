"""`Generator`, which generates one token per call and can be rewound."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.inputs import MediaSpan
from genloop.engine import sequence as sequences
from genloop.engine.direct import compute_pending, next_logits, take_step
from genloop.results import FinishReason
from genloop.runtime import saved
from genloop.runtime.prompts import checked_token_ids
from genloop.runtime.runtime import Runtime
from genloop.sampling.options import RequestOptions, validate_int
from genloop.text.messages import Media
from genloop_kv import CacheStats, SequenceCache
from genloop_models.errors import ArgumentError, BusyError, GenloopError


class CacheView:
    """A read-only view of a generator's KV cache."""

    def __init__(self, cache: SequenceCache) -> None:
        self._cache = cache

    def stats(self) -> CacheStats:
        """Return the KV cache's current size, and its allocation and copy totals."""
        return self._cache.stats()


class Generator:
    """Generates one token per call, under the caller's control.

    Create a generator with `Model.generator`. `append` a prompt, then call `step` until
    `finish_reason` is set. A generator can also be rewound, or saved to a file. Only one thread may
    use it at a time.

    Each `append` starts a new completion, whose prompt is all the tokens so far. Length limits such
    as `max_new_tokens` count from zero again, as do the presence and frequency penalties.
    """

    def __init__(
        self, runtime: Runtime, options: RequestOptions, sequence: sequences.Sequence
    ) -> None:
        if options.timeout is not None:
            raise ArgumentError("A generator takes no timeout, since its caller takes each step.")
        self.cache = CacheView(sequence.cache)
        self._runtime = runtime
        self._engine = runtime.engine
        self._prompt_encoder = runtime.prompt_encoder
        self._sequence = sequence
        self._generation = runtime.new_generation(options, sequence)
        self._pending_media = options.media  # The first `append` places these images and clips.
        self._media_spans = list(sequence.media)
        # Media that a rewind removed, in case their placeholders are appended again.
        self._rewound_spans: list[MediaSpan] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self._is_stale = False  # The tokens changed, so sampling and detokenization must restart.

    @property
    def tokens(self) -> list[int]:
        """Return a copy of every token so far, appended or generated."""
        return list(self._sequence.tokens)

    @property
    def finish_reason(self) -> FinishReason | None:
        """The reason why generation ended, or None while `step` can still generate tokens."""
        if self._is_stale and not self._lock.locked():
            self._restart_if_stale()
        return self._generation.finish_reason

    def append(self, token_ids: Sequence[int] | NDArray[np.integer[Any]]) -> None:
        """Append tokens, and run the model on them.

        If this call fails, the generator is left unchanged.
        """
        with self._locked():
            sequence, encoder = self._sequence, self._prompt_encoder
            length, prompt_length = len(sequence.tokens), sequence.prompt_length
            ids = _checked_ids(token_ids, self._runtime.vocab_size)
            again = [s for s in self._rewound_spans if encoder.placeholder_id(s.kind) in ids]
            media = self._pending_media or [Media(span.kind, span) for span in again]
            ids, spans = encoder.place_media(ids, media, length)
            encoder.require_separate_images([*self._media_spans[-1:], *spans])
            encoder.check_length(length + len(ids))
            self._engine.require_room(sequence, length + len(ids))
            self._is_stale = True
            try:
                sequence.extend(ids, spans)
                compute_pending(self._engine, [sequence])
            except BaseException:
                sequence.truncate(length)
                sequence.set_prompt_length(prompt_length)
                raise
            if spans:
                kinds = {span.kind for span in spans}
                self._rewound_spans = [s for s in self._rewound_spans if s.kind not in kinds]
                self._pending_media, self._media_spans = [], self._media_spans + spans

    def logits(self) -> NDArray[np.float32]:
        """Return the next token's logits, before any sampling option is applied."""
        with self._locked():
            self._require_tokens()
            return next_logits(self._engine, self._sequence).copy()

    def step(self) -> int:
        """Generate the next token, append it to `tokens`, and return its id."""
        with self._locked():
            self._require_tokens()
            self._restart_if_stale()
            if reason := self._generation.finish_reason:
                raise GenloopError(
                    f"Generation has finished ({reason}). Append or rewind to go on."
                )
            while self._sequence.prediction is None:
                take_step(self._engine, [self._sequence], self._generation.propose_draft())
            self._is_stale = True
            token = self._generation.sample_and_append().token_ids[0]
            self._is_stale = False
            return token

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens, and discard the rest.

        With sliding-window attention, a long rewind can go back to tokens that have already left
        the KV cache. The model then recomputes the cache the next time it runs.
        """
        with self._locked():
            length = validate_int("length", length, 0, len(self._sequence.tokens))
            self._restart_if_stale()
            # If generation has ended and nothing is discarded, all the tokens become a new prompt.
            restarts = self._generation.finish_reason and length == len(self._sequence.tokens)
            self._is_stale = True
            self._rewound_spans[:0] = [span for span in self._media_spans if span.start >= length]
            self._media_spans = [span for span in self._media_spans if span.start < length]
            self._sequence.truncate(length)
            if restarts:
                self._sequence.set_prompt_length(length)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the generator to a file that `Model.restore` can read.

        The file holds the tokens, the KV cache, the options and the sampler's random state.
        """
        with self._locked():
            if self._pending_media:
                raise ArgumentError(
                    "Images and audio are saved with their prompt. Append that first."
                )
            generation = self._generation
            state = saved.serialize_options(generation.options)
            state["random"] = generation.random.bit_generator.state
            saved.write(path, "generator", self._runtime, self._sequence, state)

    def close(self) -> None:
        """Free the KV cache. The generator cannot be used afterwards."""
        if not self._is_closed:
            self._is_closed = True
            self._engine.release(self._sequence)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    @classmethod
    def _restore(
        cls, runtime: Runtime, path: str | os.PathLike[str], overrides: dict[str, Any]
    ) -> Self:
        with saved.read(path, "generator", runtime) as (sequence, state, _):
            options = runtime.resolve_options(saved.restored_options(state, overrides))
            generator = cls(runtime, options, sequence or runtime.engine.new_sequence())
            if overrides.get("seed") is None:
                generator._generation.random.bit_generator.state = state["random"]
            return generator

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the generator's lock, or raise an error if the generator is closed or in use."""
        with lock_or_raise(self._lock):
            if self._is_closed:
                raise GenloopError("The generator is closed.")
            self._engine.require_open()
            yield

    def _restart_if_stale(self) -> None:
        if self._is_stale:
            self._generation.restart()
            self._is_stale = False

    def _require_tokens(self) -> None:
        if not self._sequence.tokens:
            raise ArgumentError("The generator has no tokens yet. Append a prompt first.")


@contextmanager
def lock_or_raise(lock: threading.Lock) -> Iterator[None]:
    """Hold a `Generator`'s lock for a `with` block, or raise `BusyError` if it is already held."""
    if not lock.acquire(blocking=False):
        raise BusyError("This generator is in use. Give each thread a generator of its own.")
    try:
        yield
    finally:
        lock.release()


def _checked_ids(values: object, vocab_size: int) -> list[int]:
    if not (ids := checked_token_ids(values, vocab_size)):
        raise ArgumentError("There are no tokens to append.")
    return ids
