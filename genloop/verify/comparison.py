"""How far a provider's logits are from the reference's, and whether that is too far."""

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

LIMITS = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.08}  # It has three bits fewer.
INT8_CACHE = "int8 cache"  # In place of a type, since its rounding outweighs that of any of them.
LIMITS[INT8_CACHE] = LIMITS["bfloat16"]
# Rounding tips few ties. A fault that is wrong at more of the positions than this is never excused.
MOST_TIPPED = 0.25


@dataclass(frozen=True)
class Comparison:
    provider: str
    reference_provider: str
    dtype: str
    window: int | None
    positions: int
    l2: float  # Unnormalised, over every position, as hip-ep's CI reports it.
    relative_l2: float  # After a tipped position, the median's: see `_judged_error`.
    median_l2: float  # Relative, at the median position.
    top1_agreement: float
    # Positions that differ, and at which the reference all but chose another expert.
    tipped: int = 0
    features_l2: float | None = None  # Relative, of the vision or audio encoder's output.

    @property
    def limit(self) -> float:
        return LIMITS[self.dtype]

    @property
    def passes(self) -> bool:
        return self.relative_l2 <= self.limit and (self.features_l2 or 0) <= self.limit


class Reference:
    """The unmodified graph on the CPU."""

    def __init__(self, runtime: Runtime, vocab_size: int) -> None:
        self.runtime = runtime
        self._reports_ties = TIES_REPORTED in runtime.plan.rewrites
        if (own := runtime.vocab_size - self._reports_ties) != vocab_size:
            raise ArgumentError(
                f"The reference has {own:,} tokens and the model {vocab_size:,}. Give the model's "
                "own original as --reference."
            )

    def run(self, trial: Trial) -> tuple[Logits, NDArray[Any], NDArray[Any] | None]:
        """The trial's logits, the routers' least margin at every position, and media features."""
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


def compare(trial: Trial, reference: Reference, provider: str, dtype: str) -> Comparison:
    expected, margins, features = reference.run(trial)
    errors, sizes = distances(trial.logits, expected)
    if not sizes.all():
        raise ProviderError("Its logits are all zero.")
    limit = LIMITS[dtype]
    is_tied = margins[trial.positions] < limit
    # The positions before the first that is compared are not seen, but it attends to them.
    is_tied[np.argmin(trial.positions)] = (margins[: min(trial.positions) + 1] < limit).any()
    is_tipped = (errors > limit * sizes) & is_tied
    is_tipped &= is_tipped.mean() <= MOST_TIPPED
    features_l2 = None
    if features is not None and trial.features is not None:
        features_l2 = _ratio(*distances(trial.features, features))
    return Comparison(
        provider,
        reference.runtime.device.provider.name,
        dtype,
        trial.window,
        len(errors),
        float(np.linalg.norm(errors)),
        _judged_error(errors, sizes, np.array(trial.positions), is_tipped),
        float(np.median(errors / sizes)),
        float(np.mean(trial.logits.argmax(axis=1) == expected.argmax(axis=1))),
        int(is_tipped.sum()),
        features_l2,
    )


def _judged_error(
    errors: NDArray[Any], sizes: NDArray[Any], positions: NDArray[Any], is_tipped: NDArray[Any]
) -> float:
    """Later positions attend to a tipped one, so some of them rightly differ too. Most may not."""
    if not is_tipped.any():
        return _ratio(errors, sizes)
    is_before = positions < positions[is_tipped].min()
    later = (errors / sizes)[~is_before & ~is_tipped]
    median = float(np.median(later)) if len(later) else 0
    return max(_ratio(errors[is_before], sizes[is_before]), median)


def distances(actual: NDArray[Any], expected: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row's error, and its size. A token that both rule out, by minus infinity, has none."""
    errors, sizes = [], []
    for row, wanted in zip(actual, expected, strict=True):
        counts = ~(np.isneginf(row) & np.isneginf(wanted))
        errors.append(np.linalg.norm(row[counts].astype(np.float64) - wanted[counts]))
        sizes.append(np.linalg.norm(wanted[counts].astype(np.float64)))
    return np.array(errors), np.array(sizes)


def _ratio(errors: NDArray[Any], sizes: NDArray[Any]) -> float:
    return float(np.linalg.norm(errors) / max(np.linalg.norm(sizes), np.finfo(np.float32).tiny))
