"""Confidence intervals for the ratio of two sets of positive figures, one figure per process.

They are Student's t intervals on logarithms, so a ratio and its inverse get intervals that agree.
"""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

_TRIMMED_SHARE = 0.2  # The share of rounds to drop at each end.
_FEWEST_TO_TRIM = 6


class RatioEstimate(NamedTuple):
    """The geometric means of the old and the new figures, and an interval for new/old."""

    old: float
    new: float
    low: float
    high: float


def paired(old: Sequence[float], new: Sequence[float], confidence: float) -> RatioEstimate:
    """Estimate new/old from two or more paired rounds, so that noise common to a pair cancels.

    Other work on the machine now and then hits one process of a round and not the other. So the
    rounds with the highest and lowest ratios are trimmed, by Tukey and McLaughlin's method.
    """
    rounds = sorted(zip(old, new, strict=True), key=lambda pair: pair[1] / pair[0])
    count = len(rounds)
    cut = int(count * _TRIMMED_SHARE) if count >= _FEWEST_TO_TRIM else 0
    kept = rounds[cut : count - cut]
    changes = [math.log(after / before) for before, after in kept]
    # A trimmed round still counts towards the spread, as if it were the nearest one that is kept.
    spread = statistics.variance([changes[0]] * cut + changes + [changes[-1]] * cut)
    error = math.sqrt(spread * (count - 1) / (len(kept) * (len(kept) - 1)))
    margin = t_quantile(confidence, len(kept) - 1) * error
    return _estimate([before for before, _ in kept], [after for _, after in kept], margin)


def independent(old: Sequence[float], new: Sequence[float], confidence: float) -> RatioEstimate:
    """Estimate new/old from unpaired figures. At least one side must have two or more."""
    fewer, more = ([math.log(figure) for figure in side] for side in sorted((old, new), key=len))
    if len(fewer) == 1:
        # A single process is taken to vary as much as those of the other side do.
        error, degrees = statistics.stdev(more) * math.sqrt(1 + 1 / len(more)), len(more) - 1
    else:
        error = math.sqrt(sum(statistics.variance(side) / len(side) for side in (fewer, more)))
        degrees = len(fewer) - 1  # Welch's degrees give too narrow an interval for so few figures.
    return _estimate(old, new, t_quantile(confidence, degrees) * error)


@cache
def t_quantile(confidence: float, degrees: int) -> float:
    """Return the two-sided critical value of Student's t distribution, found by bisection."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        if _probability_within(angle, degrees) < confidence:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees) * math.tan(high)


def _probability_within(angle: float, degrees: int) -> float:
    """Return P(|T| < sqrt(degrees) * tan(angle)) for Student's T, by its finite series."""
    cosine, is_odd = math.cos(angle), degrees % 2 == 1
    total, term = 0.0, cosine if is_odd else 1.0
    for power in range(degrees % 2, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return 2 / math.pi * (angle + series) if is_odd else series


def _estimate(old: Sequence[float], new: Sequence[float], margin: float) -> RatioEstimate:
    """Return the ratio of geometric means, with an interval of `margin` on the log scale."""
    before, after = statistics.geometric_mean(old), statistics.geometric_mean(new)
    factor = math.exp(min(margin, 200))  # Two rounds at a high confidence could overflow it.
    return RatioEstimate(before, after, after / before / factor, after / before * factor)
