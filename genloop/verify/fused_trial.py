"""The worker processes that test genloop's fused kernels against the provider's kernels.

One worker runs the provider's kernels, and the other worker runs the fused kernels. Both feed the
model the same fixed text, which is longer than the sliding window. Both then time a completion.
Arguments and results are JSON.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.fused.model import STEP_SIZES
from genloop.decoder.prediction import Logits
from genloop.engine.direct import all_logits, next_logits
from genloop.engine.sequence import Sequence
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop.verify import trials
from genloop.verify.comparison import LIMITS, MOST_REROUTED, distances
from genloop_models.errors import OutOfMemoryError

_PROMPT, _COMPARED, _TIMED = 24, 24, 16  # Tokens. `_PROMPT` is added to the window's length.
_TIMINGS = 2  # The first may include tuning, so the quicker counts.
_LOOSEST_LIMIT = 0.05
# The share of one-token drafts that must match the provider's. Rounding changes few, and a wrong
# drafter nearly all.
_LEAST_AGREEMENT = 0.5


def run_provider(source: str, load: dict[str, Any], record: str) -> None:
    """Run the model on the provider's kernels, and save the baseline to the file `record`.

    The baseline is the logits, any draft tokens, and the milliseconds per decoded token. `load` has
    the fields of `LoadOptions`.
    """
    with _loaded(source, load, fused=False) as runtime:
        prompt, forced = _text(runtime)
        with _after(runtime, prompt) as sequence:
            sequence.extend(forced)
            # Steps of several tokens are the most exact, since they round no activations.
            expected = np.concatenate(list(all_logits(runtime.engine, sequence)))
        with _after(runtime, prompt) as sequence:
            decoded, drafts = _decoded(runtime, sequence, forced)
        milliseconds = _time_a_token(runtime, prompt)
    np.savez(record, expected=expected, decoded=decoded, drafts=drafts, milliseconds=milliseconds)


def run_kernels(source: str, load: dict[str, Any], record: str) -> dict[str, Any] | None:
    """Run the model on genloop's fused kernels, and compare the results with a baseline.

    `record` is the path of the baseline file from `run_provider`. `load` has the fields of
    `LoadOptions`. Return the outcome as the fields of a `Verdict`, or None if memory ran out.
    """
    with np.load(record) as stored:
        provider = dict(stored)
    try:
        with _loaded(source, load, fused=True) as runtime:
            return _judge(runtime, provider)
    except OutOfMemoryError:
        return None


def _judge(runtime: Runtime, provider: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """Measure the accuracy and speed of the fused kernels under each kernel launch configuration.

    `provider` holds the baseline logits, draft tokens and timing from the provider's own kernels.
    Return the outcome as the fields of a `Verdict`. The outcome is "wrong" if any configuration
    disagrees with the baseline.
    """
    fused, (prompt, forced) = runtime.decoder.fused, _text(runtime)
    assert fused is not None
    excused = MOST_REROUTED if runtime.plan.expert_shapes else 0
    expected, exact = provider["expected"], LIMITS[runtime.plan.activation_dtype]
    # The kernels may be as far from the provider's most exact logits as its own decoding is.
    own_error = float(np.nan_to_num(_error(provider["decoded"], expected, excused)))
    limit = max(exact, min(own_error, _LOOSEST_LIMIT))
    errors, times = [], {}
    for name, settings in fused.model.gpu.shapes.items():
        fused.settle()
        fused.model.reshape(settings)
        (alone, *together), drafts = _in_steps_of_each_size(runtime, prompt, forced)
        errors.append(_error(alone, expected, excused))
        apart = np.max([np.divide(*distances(logits, alone)) for logits in together])
        if not errors[-1] <= limit:
            reason = f"the logits differ from the provider's by {errors[-1]:.2g}, over {limit:.2g}"
        elif not apart <= exact:
            reason = f"a token's logits differ by {apart:.2g} between steps of different sizes"
        elif drafts and np.mean(provider["drafts"] == drafts) < _LEAST_AGREEMENT:
            reason = "most of their drafts differ from the provider's"
        else:
            times[name] = _time_a_token(runtime, prompt)
            continue
        return {"outcome": "wrong", "reason": f"with {name}, {reason}"}
    provider_ms = float(provider["milliseconds"])
    return {
        "outcome": "quicker" if min(times.values()) < provider_ms else "slower",
        "error": max(errors),
        "limit": limit,
        "provider_ms": provider_ms,
        "fused_ms": times,
    }


def _error(actual: Logits, expected: Logits, excused: float) -> float:
    """Return the root mean square, over positions, of the logits' relative L2 error.

    `excused` is the fraction of positions to leave out, worst first, since rounding can route a few
    tokens to different experts.
    """
    errors = np.sort(np.divide(*distances(actual, expected)))
    kept = errors[: len(errors) - int(excused * len(errors))]
    return float(np.sqrt(np.mean(kept**2))) if np.isfinite(errors).all() else np.nan


def _in_steps_of_each_size(
    runtime: Runtime, prompt: list[int], forced: list[int]
) -> tuple[list[Logits], list[int]]:
    """Compute the logits of a fixed continuation of `prompt`, once for each step size.

    `forced` is the continuation, and `STEP_SIZES` lists the numbers of tokens per step. Return one
    array of logits for each step size, and any tokens that the draft model proposed. All step sizes
    read the same KV cache, so their logits should agree closely.
    """
    rows: dict[int, list[Logits]] = {size: [] for size in STEP_SIZES}
    drafts, longest = list[int](), max(STEP_SIZES)
    with _after(runtime, prompt) as sequence:
        for start in range(0, len(forced), longest):
            tokens = forced[start : start + longest]
            for size in STEP_SIZES[1:]:
                sequence.extend(tokens)
                rows[size] += all_logits(runtime.engine, sequence, size)
                sequence.truncate(len(prompt) + start)
            logits, own = _decoded(runtime, sequence, tokens)
            rows[1].append(logits)
            drafts += own
    return [np.concatenate(own) for own in rows.values()], drafts


def _decoded(runtime: Runtime, sequence: Sequence, tokens: list[int]) -> tuple[Logits, list[int]]:
    """Feed `tokens` to the model one at a time, and return the logits and any draft tokens.

    If there is a draft model, it proposes one token after each input token. Input tokens whose
    index is a multiple of `max(STEP_SIZES)` get no draft.
    """
    rows, drafts = [], list[int]()
    for index, token in enumerate(tokens):
        sequence.append(token)
        if runtime.drafter and index % max(STEP_SIZES):
            drafts += runtime.drafter.propose(sequence, 1) or [-1]
        rows.append(trials.decoded_logits(runtime, sequence))
    return np.stack(rows), drafts


def _time_a_token(runtime: Runtime, prompt: list[int]) -> float:
    """Time greedy decoding through the scheduler, and return the milliseconds per token."""
    options = runtime.options(
        {"max_new_tokens": _TIMED, "temperature": 0, "ignore_eos": True, "speculate": False}
    )

    def tokens_per_second() -> float:
        runtime.scheduler.submit(request := runtime.request(prompt, options))
        runtime.scheduler.run_until(lambda: request.is_over)
        if request.error:
            raise request.error
        assert request.result is not None
        return request.result.timings.decode_tokens_per_s

    return 1000 / max(tokens_per_second() for _ in range(_TIMINGS))


def _text(runtime: Runtime) -> tuple[list[int], list[int]]:
    """Return the tokens for testing the fused kernels, as `(prompt, continuation)`.

    The prompt is longer than the sliding window, if the context allows. Logits are compared on the
    continuation.
    """
    length = min(trials.widest_window(runtime) + _PROMPT + _COMPARED, runtime.context_length)
    tokens, compared = trials.sample_tokens(runtime, length), min(_COMPARED, length // 2)
    return tokens[:-compared], tokens[-compared:]


@contextmanager
def _after(runtime: Runtime, prompt: list[int]) -> Iterator[Sequence]:
    """Yield a new sequence whose KV cache is prefilled with the prompt."""
    with trials.new_sequences(runtime, 1) as (sequence,):
        sequence.extend(prompt)
        next_logits(runtime.engine, sequence)
        yield sequence


@contextmanager
def _loaded(source: str, load: dict[str, Any], fused: bool) -> Iterator[Runtime]:
    """Load the model for a kernel test, and close the model afterwards.

    `load` has the fields of `LoadOptions`. `fused` selects genloop's fused kernels instead of the
    provider's kernels.
    """
    options = replace(LoadOptions(**load), fused_decode=fused, is_on_trial=True)
    # `verify` has turned rounding off, which would slow the provider unfairly.
    if not options.rounds_activations:
        for name in options.target().provider.unrounded_environment:
            os.environ.pop(name, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The load that waits for this trial gives them itself.
        with closing(Runtime(source, replace(options, rounds_activations=True))) as runtime:
            yield runtime
