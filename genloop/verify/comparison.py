"""Measures the error of a provider's logits, and checks the error against a tolerance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.prediction import Logits
from genloop.engine.direct import all_logits
from genloop.runtime.runtime import Runtime
from genloop.verify.scenarios import RecordedLogits
from genloop_models.errors import ArgumentError, ProviderError
from genloop_models.planning.plan import ROUTING_MARGIN_NOTE

# The limit on relative L2 error, by activation type. bfloat16 has three bits fewer than float16.
TOLERANCES = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.08}
INT8_CACHE = "int8 cache"  # Used in place of the type, since an int8 cache's error dominates.
TOLERANCES[INT8_CACHE] = TOLERANCES["bfloat16"]
# Rounding reroutes few tokens to other experts. If a larger share seems rerouted, none is excused.
MAX_REROUTED_FRACTION = 0.25


@dataclass(frozen=True)
class LogitComparison:
    """The difference between a provider's logits and the reference logits, for one test case."""

    provider: str
    reference_provider: str
    dtype: str
    window: int | None
    positions: int
    l2: float  # Unnormalised, over every position, as hip-ep's CI reports it.
    relative_l2: float  # The error that must be within the tolerance: see `_overall_error`.
    median_l2: float  # The median of the positions' relative errors.
    top1_agreement: float
    # The number of positions that differ and have a near tie between experts in the reference.
    rerouted: int = 0
    features_l2: float | None = None  # The relative error of the vision or audio encoder's output.

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.dtype]

    @property
    def passes(self) -> bool:
        return self.relative_l2 <= self.tolerance and (self.features_l2 or 0) <= self.tolerance


class ReferenceModel:
    """Computes reference logits by running the unmodified ONNX graph on the CPU."""

    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self.runtime = runtime
        self._reports_ties = ROUTING_MARGIN_NOTE in runtime.plan.rewrites
        if (own := runtime.vocab_size - self._reports_ties) != vocab_size:
            raise ArgumentError(
                f"The reference has {own:,} tokens and the model {vocab_size:,}. Give the model's "
                "own original as --reference."
            )

    def run(self, recorded: RecordedLogits) -> tuple[Logits, NDArray[Any], NDArray[Any] | None]:
        """Run the reference model on the same input that produced the `recorded` logits.

        Return `(logits at the recorded positions, router margins, media features or None)`.

        A token's router margin says how close a mixture-of-experts model came to choosing a
        different expert. It is the score gap between the last expert chosen and the runner-up, in
        the layer where that gap is smallest. Margins are infinite if the graph does not output
        them.
        """
        engine, encoder = self.runtime.engine, self.runtime.prompt_encoder
        sequence, wanted, start = engine.new_sequence(), set(recorded.positions), 0
        found: dict[int, Logits] = {}
        margins = np.full(len(recorded.tokens), np.inf)
        placed = encoder.place_media(recorded.tokens, [recorded.media])[1] if recorded.media else []
        sequence.extend(recorded.tokens, placed)
        try:
            for rows in all_logits(engine, sequence, len(recorded.tokens)):
                if self._reports_ties:
                    rows, margins[start : start + len(rows)] = rows[:, :-1], rows[:, -1]
                found |= {at: row.copy() for at, row in enumerate(rows, start) if at in wanted}
                start += len(rows)
        finally:
            engine.release(sequence)
        logits = np.stack([found[position] for position in recorded.positions])
        return logits, margins, placed[0].features if placed else None


def compare_logits(
    recorded: RecordedLogits, reference: ReferenceModel, provider: str, dtype: str
) -> LogitComparison:
    """Compare a provider's logits with those of the unmodified ONNX graph on the CPU.

    The result holds the errors, and says whether they are within tolerance. `dtype` selects the
    tolerance. Pass an activation type such as "float16", or "int8 cache" for a quantized KV cache.
    """
    expected, margins, features = reference.run(recorded)
    errors, sizes = error_and_reference_norms(recorded.logits, expected)
    if not sizes.all():
        raise ProviderError("Its logits are all zero.")
    limit = TOLERANCES[dtype]
    is_tied = margins[recorded.positions] < limit
    # The first compared position attends to earlier ones, so a near tie in those counts for it.
    is_tied[np.argmin(recorded.positions)] = (margins[: min(recorded.positions) + 1] < limit).any()
    is_rerouted = (errors > limit * sizes) & is_tied
    is_rerouted &= is_rerouted.mean() <= MAX_REROUTED_FRACTION
    features_l2 = None
    if features is not None and recorded.features is not None:
        features_l2 = _relative_l2(*error_and_reference_norms(recorded.features, features))
    return LogitComparison(
        provider,
        reference.runtime.device.provider.name,
        dtype,
        recorded.window,
        len(errors),
        float(np.linalg.norm(errors)),
        _overall_error(errors, sizes, np.array(recorded.positions), is_rerouted),
        float(np.median(errors / sizes)),
        float(np.mean(recorded.logits.argmax(axis=1) == expected.argmax(axis=1))),
        int(is_rerouted.sum()),
        features_l2,
    )


def _overall_error(
    error_norms: NDArray[Any],
    reference_norms: NDArray[Any],
    positions: NDArray[Any],
    is_rerouted: NDArray[Any],
) -> float:
    """Combine per-token logit errors into the one relative error that decides pass or fail.

    In a mixture-of-experts model, rounding can send a token to different experts than in the
    reference run. `is_rerouted` marks those tokens, and their errors are left out.
    """
    if not is_rerouted.any():
        return _relative_l2(error_norms, reference_norms)
    # Later tokens attend to a rerouted token, so some have large errors through no fault of the
    # provider. From the first rerouted token on, use the median, which ignores such outliers.
    is_before = positions < positions[is_rerouted].min()
    later = (error_norms / reference_norms)[~is_before & ~is_rerouted]
    median = float(np.median(later)) if len(later) else 0
    return max(_relative_l2(error_norms[is_before], reference_norms[is_before]), median)


def error_and_reference_norms(
    actual: NDArray[Any], expected: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the L2 norm of each row's error, and the L2 norm of each expected row.

    Entries that are minus infinity in both arrays are left out.
    """
    errors, sizes = [], []
    for row, wanted in zip(actual, expected, strict=True):
        is_compared = ~(np.isneginf(row) & np.isneginf(wanted))
        errors.append(np.linalg.norm(row[is_compared].astype(np.float64) - wanted[is_compared]))
        sizes.append(np.linalg.norm(wanted[is_compared].astype(np.float64)))
    return np.array(errors), np.array(sizes)


def _relative_l2(error_norms: NDArray[Any], reference_norms: NDArray[Any]) -> float:
    size = max(np.linalg.norm(reference_norms), np.finfo(np.float32).tiny)
    return float(np.linalg.norm(error_norms) / size)
