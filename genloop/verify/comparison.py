"""Measures the error of a provider's logits, and checks the error against a tolerance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.prediction import Logits
from genloop.engine.direct import all_logits
from genloop.runtime.runtime import Runtime
from genloop.verify.trials import Trial
from genloop_models.errors import ArgumentError, ProviderError
from genloop_models.planning.plan import TIES_REPORTED

# The limit on relative L2 error, by activation type. bfloat16 has three bits fewer than float16.
LIMITS = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.08}
INT8_CACHE = "int8 cache"  # Used in place of the type, since an int8 cache's error dominates.
LIMITS[INT8_CACHE] = LIMITS["bfloat16"]
# Rounding reroutes few tokens to other experts. If a larger share seems rerouted, none is excused.
MOST_REROUTED = 0.25


@dataclass(frozen=True)
class LogitComparison:
    """The difference between a provider's logits and the reference logits, for one test case."""

    provider: str
    reference_provider: str
    dtype: str
    window: int | None
    positions: int
    l2: float  # Unnormalised, over every position, as hip-ep's CI reports it.
    relative_l2: float  # The error that is held to the limit: see `_judged_error`.
    median_l2: float  # The median of the positions' relative errors.
    top1_agreement: float
    # The number of positions that differ and have a near tie between experts in the reference.
    rerouted: int = 0
    features_l2: float | None = None  # The relative error of the vision or audio encoder's output.

    @property
    def limit(self) -> float:
        return LIMITS[self.dtype]

    @property
    def passes(self) -> bool:
        return self.relative_l2 <= self.limit and (self.features_l2 or 0) <= self.limit


class Reference:
    """Computes reference logits by running the unmodified ONNX graph on the CPU."""

    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self.runtime = runtime
        self._reports_ties = TIES_REPORTED in runtime.plan.rewrites
        if (own := runtime.vocab_size - self._reports_ties) != vocab_size:
            raise ArgumentError(
                f"The reference has {own:,} tokens and the model {vocab_size:,}. Give the model's "
                "own original as --reference."
            )

    def run(self, trial: Trial) -> tuple[Logits, NDArray[Any], NDArray[Any] | None]:
        """Run a test case's tokens through the reference model.

        Return `(logits, router margins, media features)`. The features are None if there is no
        media.

        In a mixture-of-experts layer, the router margin is the score gap between the last chosen
        expert and the best unchosen expert. Each position gets its smallest margin over all layers.
        If the graph reports no margins, they are all infinite.
        """
        engine, prompter = self.runtime.engine, self.runtime.prompter
        sequence, wanted, start = engine.new_sequence(), set(trial.positions), 0
        found: dict[int, Logits] = {}
        margins = np.full(len(trial.tokens), np.inf)
        placed = prompter.place_media(trial.tokens, [trial.media])[1] if trial.media else []
        sequence.extend(trial.tokens, placed)
        try:
            for rows in all_logits(engine, sequence, len(trial.tokens)):
                if self._reports_ties:
                    rows, margins[start : start + len(rows)] = rows[:, :-1], rows[:, -1]
                found |= {at: row.copy() for at, row in enumerate(rows, start) if at in wanted}
                start += len(rows)
        finally:
            engine.release(sequence)
        logits = np.stack([found[position] for position in trial.positions])
        return logits, margins, placed[0].features if placed else None


def compare(trial: Trial, reference: Reference, provider: str, dtype: str) -> LogitComparison:
    """Measure the error of a provider's logits, by running the same tokens on the reference.

    `trial` holds the tokens and the provider's logits. `dtype` selects the tolerance.
    """
    expected, margins, features = reference.run(trial)
    errors, sizes = distances(trial.logits, expected)
    if not sizes.all():
        raise ProviderError("Its logits are all zero.")
    limit = LIMITS[dtype]
    is_tied = margins[trial.positions] < limit
    # The first compared position attends to earlier ones, so a near tie in those counts for it.
    is_tied[np.argmin(trial.positions)] = (margins[: min(trial.positions) + 1] < limit).any()
    is_rerouted = (errors > limit * sizes) & is_tied
    is_rerouted &= is_rerouted.mean() <= MOST_REROUTED
    features_l2 = None
    if features is not None and trial.features is not None:
        features_l2 = _ratio(*distances(trial.features, features))
    return LogitComparison(
        provider,
        reference.runtime.device.provider.name,
        dtype,
        trial.window,
        len(errors),
        float(np.linalg.norm(errors)),
        _judged_error(errors, sizes, np.array(trial.positions), is_rerouted),
        float(np.median(errors / sizes)),
        float(np.mean(trial.logits.argmax(axis=1) == expected.argmax(axis=1))),
        int(is_rerouted.sum()),
        features_l2,
    )


def _judged_error(
    errors: NDArray[Any], sizes: NDArray[Any], positions: NDArray[Any], is_rerouted: NDArray[Any]
) -> float:
    """Return the overall relative logit error, which `verify` checks against the tolerance.

    For each of `positions`, `errors` has the L2 norm of the error, and `sizes` has the L2 norm of
    the reference logits. `is_rerouted` marks the positions where rounding routed the token to
    different experts. Those positions are left out. Rerouting also changes later logits, so the
    positions after the first rerouted token count only through their median error.
    """
    if not is_rerouted.any():
        return _ratio(errors, sizes)
    is_before = positions < positions[is_rerouted].min()
    later = (errors / sizes)[~is_before & ~is_rerouted]
    median = float(np.median(later)) if len(later) else 0
    return max(_ratio(errors[is_before], sizes[is_before]), median)


def distances(actual: NDArray[Any], expected: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the L2 norm of each row's error, and the L2 norm of each expected row.

    Entries that are minus infinity in both arrays are left out.
    """
    errors, sizes = [], []
    for row, wanted in zip(actual, expected, strict=True):
        counts = ~(np.isneginf(row) & np.isneginf(wanted))
        errors.append(np.linalg.norm(row[counts].astype(np.float64) - wanted[counts]))
        sizes.append(np.linalg.norm(wanted[counts].astype(np.float64)))
    return np.array(errors), np.array(sizes)


def _ratio(errors: NDArray[Any], sizes: NDArray[Any]) -> float:
    return float(np.linalg.norm(errors) / max(np.linalg.norm(sizes), np.finfo(np.float32).tiny))
