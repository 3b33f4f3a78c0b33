"""The worker processes that test the logits and speed of genloop's fused GPU kernels.

One worker runs the onnxruntime execution provider's kernels as a baseline, and the other runs the
fused kernels. Both compute the logits of the same fixed text, and then time a completion. Arguments
and results are JSON.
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
from genloop.verify import scenarios
from genloop.verify.comparison import MAX_REROUTED_FRACTION, TOLERANCES, error_and_reference_norms
from genloop_models.errors import OutOfMemoryError

_TOKENS_PAST_WINDOW, _COMPARED_TOKENS, _TIMED_TOKENS = 24, 24, 16
_NUM_TIMINGS = 2  # The first may include tuning, so the quicker counts.
_MAX_TOLERANCE = 0.05
# The share of one-token drafts that must match the provider's. Rounding changes few, and a wrong
# drafter nearly all.
_MIN_DRAFT_AGREEMENT = 0.5


def record_baseline(source: str, load_options: dict[str, Any], baseline_path: str) -> None:
    """Run the model on the provider's kernels, and save the results to `baseline_path`.

    The results are the logits, any draft tokens, and the milliseconds per decoded token.
    `load_options` has the fields of `LoadOptions`.
    """
    with _open_runtime(source, load_options, fused=False) as runtime:
        prompt, continuation = _trial_tokens(runtime)
        with _prefilled_sequence(runtime, prompt) as sequence:
            sequence.extend(continuation)
            # Steps of several tokens are the most exact, since they round no activations.
            expected = np.concatenate(list(all_logits(runtime.engine, sequence)))
        with _prefilled_sequence(runtime, prompt) as sequence:
            decoded, drafts = _decode_one_by_one(runtime, sequence, continuation)
        ms = _ms_per_token(runtime, prompt)
    np.savez(baseline_path, expected=expected, decoded=decoded, drafts=drafts, milliseconds=ms)


def check_fused_kernels(
    source: str, load_options: dict[str, Any], baseline_path: str
) -> dict[str, Any] | None:
    """Compare the logits and speed of genloop's fused GPU kernels with onnxruntime's.

    `baseline_path` holds onnxruntime's results. Return the outcome ("wrong", "slower" or "quicker")
    and its details as a dict, or None if memory ran out.
    """
    with np.load(baseline_path) as stored:
        baseline = dict(stored)
    try:
        with _open_runtime(source, load_options, fused=True) as runtime:
            return _compare_with_baseline(runtime, baseline)
    except OutOfMemoryError:
        return None


def _compare_with_baseline(runtime: Runtime, baseline: dict[str, NDArray[Any]]) -> dict[str, Any]:
    """Compare the accuracy and speed of genloop's fused GPU kernels with the provider's kernels.

    `baseline` holds the provider's logits, draft tokens and time per token. The fused kernels are
    run with each of several launch settings. The result's "outcome" is "wrong" if any run is
    inaccurate. Otherwise it says whether the fastest run was "quicker" or "slower" than `baseline`.
    """
    fused, (prompt, continuation) = runtime.decoder.fused, _trial_tokens(runtime)
    assert fused is not None
    outlier_fraction = MAX_REROUTED_FRACTION if runtime.plan.expert_shapes else 0
    expected, tolerance = baseline["expected"], TOLERANCES[runtime.plan.activation_dtype]
    # The provider's own decoding also differs from `expected`. Allow the fused kernels the same
    # error, up to a cap.
    own_error = float(np.nan_to_num(_rms_error(baseline["decoded"], expected, outlier_fraction)))
    limit = max(tolerance, min(own_error, _MAX_TOLERANCE))
    errors, times = [], {}
    for name, settings in fused.model.gpu.settings_by_name.items():
        fused.synchronize()
        fused.model.apply_settings(settings)
        (alone, *together), drafts = _logits_by_step_size(runtime, prompt, continuation)
        errors.append(_rms_error(alone, expected, outlier_fraction))
        apart = np.max([np.divide(*error_and_reference_norms(each, alone)) for each in together])
        if not errors[-1] <= limit:
            reason = f"the logits differ from the provider's by {errors[-1]:.2g}, over {limit:.2g}"
        elif not apart <= tolerance:
            reason = f"a token's logits differ by {apart:.2g} between steps of different sizes"
        elif drafts and np.mean(baseline["drafts"] == drafts) < _MIN_DRAFT_AGREEMENT:
            reason = "most of their drafts differ from the provider's"
        else:
            times[name] = _ms_per_token(runtime, prompt)
            continue
        return {"outcome": "wrong", "reason": f"with {name}, {reason}"}
    provider_ms = float(baseline["milliseconds"])
    return {
        "outcome": "quicker" if min(times.values()) < provider_ms else "slower",
        "error": max(errors),
        "limit": limit,
        "provider_ms": provider_ms,
        "fused_ms": times,
    }


def _rms_error(actual: Logits, expected: Logits, outlier_fraction: float) -> float:
    """Compute the logits' relative L2 error at each position, and return the root mean square.

    The largest errors are left out: an `outlier_fraction` of 0.1 drops the worst 10% of positions.
    """
    # Rounding can route a token to different experts, which gives a large but harmless error.
    errors = np.sort(np.divide(*error_and_reference_norms(actual, expected)))
    kept = errors[: len(errors) - int(outlier_fraction * len(errors))]
    return float(np.sqrt(np.mean(kept**2))) if np.isfinite(errors).all() else np.nan


def _logits_by_step_size(
    runtime: Runtime, prompt: list[int], continuation: list[int]
) -> tuple[list[Logits], list[int]]:
    """Compute the logits of `continuation` once for each step size (tokens per forward pass).

    Return an array of logits for each size in `STEP_SIZES`, of which the first is 1. Also return
    the draft model's guesses from the one-token steps, or [] if there is no draft model.
    """
    rows: dict[int, list[Logits]] = {size: [] for size in STEP_SIZES}
    drafts, longest = list[int](), max(STEP_SIZES)
    with _prefilled_sequence(runtime, prompt) as sequence:
        for start in range(0, len(continuation), longest):
            tokens = continuation[start : start + longest]
            # Rewind after each size, so that all read the same KV cache and should agree closely.
            for size in STEP_SIZES[1:]:
                sequence.extend(tokens)
                rows[size] += all_logits(runtime.engine, sequence, size)
                sequence.truncate(len(prompt) + start)
            logits, own = _decode_one_by_one(runtime, sequence, tokens)
            rows[1].append(logits)
            drafts += own
    return [np.concatenate(own) for own in rows.values()], drafts


def _decode_one_by_one(
    runtime: Runtime, sequence: Sequence, tokens: list[int]
) -> tuple[Logits, list[int]]:
    """Decode `tokens` one at a time. Return every token's logits, and any draft model's guesses."""
    rows, drafts = [], list[int]()
    for index, token in enumerate(tokens):
        sequence.append(token)
        # `_logits_by_step_size` rewinds before these tokens, which loses the hidden state that a
        # draft needs. The baseline skips them too, so that the two lists of drafts line up.
        if runtime.drafter and index % max(STEP_SIZES):
            drafts += runtime.drafter.propose(sequence, 1) or [-1]
        rows.append(scenarios.checked_next_logits(runtime, sequence))
    return np.stack(rows), drafts


def _ms_per_token(runtime: Runtime, prompt: list[int]) -> float:
    """Time greedy decoding through the scheduler, and return the milliseconds per token."""
    options = runtime.resolve_options(
        {"max_new_tokens": _TIMED_TOKENS, "temperature": 0, "ignore_eos": True, "speculate": False}
    )

    def tokens_per_second() -> float:
        runtime.scheduler.submit(request := runtime.new_request(prompt, options))
        runtime.scheduler.run_until(lambda: request.is_finished)
        if request.error:
            raise request.error
        assert request.result is not None
        return request.result.timings.decode_tokens_per_s

    return 1000 / max(tokens_per_second() for _ in range(_NUM_TIMINGS))


def _trial_tokens(runtime: Runtime) -> tuple[list[int], list[int]]:
    """Return the tokens for testing the fused kernels, as `(prompt, continuation)`.

    If the model has sliding-window attention, the prompt is longer than the window, so that the
    test covers windowing too. The model's context length may force a shorter prompt.
    """
    prompt_length = scenarios.widest_window(runtime) + _TOKENS_PAST_WINDOW
    length = min(prompt_length + _COMPARED_TOKENS, runtime.context_length)
    tokens = scenarios.make_test_tokens(runtime, length)
    compared = min(_COMPARED_TOKENS, length // 2)
    return tokens[:-compared], tokens[-compared:]


@contextmanager
def _prefilled_sequence(runtime: Runtime, prompt: list[int]) -> Iterator[Sequence]:
    with scenarios.new_sequences(runtime, 1) as (sequence,):
        sequence.extend(prompt)
        next_logits(runtime.engine, sequence)
        yield sequence


@contextmanager
def _open_runtime(source: str, load_options: dict[str, Any], fused: bool) -> Iterator[Runtime]:
    """Load the model for a `with` block, on genloop's kernels if `fused`, else the provider's."""
    options = replace(LoadOptions(**load_options), fused_decode=fused, is_on_trial=True)
    # `verify` turns off 8-bit rounding of activations, which would slow the provider unfairly.
    if not options.rounds_activations:
        for name in options.planning_device().provider.unrounded_environment:
            os.environ.pop(name, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The load that waits for this trial gives them itself.
        with closing(Runtime(source, replace(options, rounds_activations=True))) as runtime:
            yield runtime
