"""Samples each token of one completion."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from genloop.decoder.inputs import GpuSamplingParams
from genloop.decoder.prediction import Logits, Prediction
from genloop.kernels.structs import MAX_GPU_DRAWS, NUM_CANDIDATES
from genloop.sampling.constraints import Constraint
from genloop.sampling.draw import (
    LONGEST_SHORTLIST_TOP_K,
    draw_from_shortlist,
    draw_token,
    greedy_token,
    top_k_ids,
)
from genloop.sampling.options import RequestOptions
from genloop.sampling.penalties import Penalties
from genloop_models.errors import ArgumentError

_SPARE_TOKENS = 16  # Extra tokens in a shortlist, to replace those that penalties push out.


class Sampler:
    """Samples the tokens of one completion, according to the request's options.

    When only the few likeliest tokens can be sampled, as with top-k, the sampler works on a
    shortlist of those tokens. The shortlist comes from the device if possible, and is otherwise
    built on the CPU. Using a shortlist never changes which token is sampled.
    """

    def __init__(
        self,
        options: RequestOptions,
        prompt: Sequence[int],
        stop_ids: Collection[int],
        constraint: Constraint | None,
        banned: Collection[int] = (),
    ) -> None:
        self._banned = frozenset(banned)
        self._options, self._stop_ids, self._constraint = options, list(stop_ids), constraint
        self._penalties = Penalties(options, prompt) if Penalties.are_enabled(options) else None
        self._bias_ids = np.array(list(options.logit_bias), np.intp)
        self._bias = np.array(list(options.logit_bias.values()), np.float32)
        self._num_generated = 0
        self._scratch: Logits | None = None

    def sample(self, prediction: Prediction, tokens: list[int], random: np.random.Generator) -> int:
        """Sample the token that follows `tokens`.

        The caller must call `record` after appending the new token to the sequence.
        """
        options = self._options
        is_complete = self._constraint is not None and self._constraint.is_complete
        too_soon = self._num_generated < options.min_new_tokens and not is_complete
        token = None
        if not (self._constraint or too_soon or options.logit_bias or options.logits_processors):
            token = self._draw_without_copy(prediction, random)
        if token is None:
            logits = self._process_logits(prediction.logits(), tokens, too_soon)
            token = draw_token(logits, options, random)
        if token is None:
            raise ArgumentError(
                "No token can be chosen: logit_bias, a logits processor or a grammar left none "
                "with a finite logit."
            )
        return token

    def gpu_sampling_params(self, random: np.random.Generator) -> GpuSamplingParams | None:
        """Return the settings and random numbers that let the GPU predict what `sample` will pick.

        With that prediction, the GPU can start the next decode step early. The random numbers are
        the next few from `random`, read without advancing it.

        Return None if the request has options that the GPU cannot apply, such as a grammar.
        """
        options, penalties = self._options, self._penalties
        is_adjusted = self._constraint or options.logit_bias or options.logits_processors
        is_short = options.is_greedy or 0 < options.top_k <= NUM_CANDIDATES
        if is_adjusted or not is_short or (penalties and not penalties.only_lowers_logits):
            return None
        uniforms: ArrayLike = 0
        if not options.is_greedy:
            state = random.bit_generator.state
            uniforms = random.random(MAX_GPU_DRAWS)
            random.bit_generator.state = state
        return GpuSamplingParams(
            0 if options.is_greedy else options.temperature,
            min(options.top_k, NUM_CANDIDATES),
            options.top_p,
            options.min_p,
            options.repetition_penalty,
            penalties.packed_deductions() if penalties else b"",
            uniforms,
        )

    def record(self, token: int) -> None:
        """Update the token count, the penalties and any grammar's state with a generated token."""
        self._num_generated += 1
        for follower in (self._penalties, self._constraint):
            if follower:
                follower.record(token)

    def _draw_without_copy(self, prediction: Prediction, random: np.random.Generator) -> int | None:
        """Try the fast path: sample a token without copying the whole vocabulary's logits.

        Return None if this path cannot handle the step, as when a banned token is among the
        likeliest. The caller then applies the penalties and bans to a copy of all the logits.
        """
        options, penalties = self._options, self._penalties
        if options.is_greedy and not penalties:
            favourite = greedy_token(prediction)
            return None if favourite in self._banned else favourite
        needed = 1 if options.is_greedy else options.top_k
        may_raise_logits = penalties and not penalties.only_lowers_logits
        if may_raise_logits or not 0 < needed <= LONGEST_SHORTLIST_TOP_K:
            needs_copy = penalties or self._banned
            return None if needs_copy else draw_token(prediction.logits(), options, random)
        for ids, logits, floor in _shortlists(prediction, needed):
            if self._banned and not self._banned.isdisjoint(ids):
                return None
            if penalties:
                penalties.apply_to_shortlist(ids, logits)
            if (token := draw_from_shortlist(ids, logits, floor, options, random)) is not None:
                return token
        return None

    def _process_logits(self, original: Logits, tokens: list[int], mask_stop_ids: bool) -> Logits:
        """Return a copy of the logits after penalties, biases, processors, bans and constraints.

        `tokens` is the sequence so far, for the processors. `mask_stop_ids` rules out stop tokens.
        """
        if self._scratch is None or self._options.logits_processors:
            self._scratch = np.empty_like(original)
        logits = self._scratch
        logits[:] = original
        if self._penalties:
            self._penalties.apply(logits)
        if self._options.logit_bias:
            logits[self._bias_ids] += self._bias
        if mask_stop_ids:
            logits[self._stop_ids] = -np.inf
        for processor in self._options.logits_processors:
            try:
                logits = _validate_processed_logits(processor(list(tokens), logits), len(original))
            except StopIteration as cause:  # It would pass for the end of the stream.
                raise RuntimeError("A logits processor raised StopIteration.") from cause
        if self._banned:
            logits[list(self._banned)] = -np.inf
        if self._constraint:
            self._constraint.apply(logits)
        return logits


def _shortlists(
    prediction: Prediction, top_k: int
) -> Iterator[tuple[list[int], list[float], float]]:
    """Yield up to three lists of the likeliest tokens, for the caller to try in turn.

    Top-k sampling needs only a short list, unless penalties push so many of its tokens down that an
    unlisted token might enter the top k. The caller then tries the next list, which costs more.

    Each item is `(ids, logits, lowest logit)`, with the tokens sorted by descending logit.
    """
    # The device may already have computed a shortlist. The other two are built on the CPU.
    if candidates := prediction.candidates:
        values = candidates.logits.tolist()
        yield candidates.ids.tolist(), values, values[-1]
    logits, count = prediction.logits(), top_k + top_k // 2 + _SPARE_TOKENS
    for longer in (count, 4 * count):
        ids = top_k_ids(logits, longer)
        ids = ids[np.argsort(-logits[ids])]
        values = logits[ids].tolist()
        yield ids.tolist(), values, min(values, default=0.0)


def _validate_processed_logits(processed: Any, vocab_size: int) -> Logits:
    """Validate the logits that a logits processor returned, and return them as float32."""
    if np.shape(processed) != (vocab_size,):
        raise ArgumentError(
            f"A logits processor must return {vocab_size} logits, not {processed!r:.60}."
        )
    logits = np.array(processed, np.float32)
    if np.isnan(logits).any():
        raise ArgumentError("A logits processor returned NaN. Use -inf to rule a token out.")
    # An infinite logit is a common way to force a token.
    return np.minimum(logits, np.float32(1e30))
