"""Computes confidence intervals for the ratio between two sets of positive measurements.

The measurements must be independent, so a benchmark supplies one for each worker process. The
intervals are Student's t intervals, computed on the logarithms of the measurements. This makes them
symmetric: if new/old lies between 2 and 4, old/new lies between 1/4 and 1/2.
"""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

_TRIMMED_SHARE = 0.2  # The share of pairs to drop at each end.
_FEWEST_TO_TRIM = 6


class RatioEstimate(NamedTuple):
    """An estimate of the ratio between new and old measurements.

    `old` and `new` are the geometric means of each side. `low` and `high` bound the ratio new/old.
    """

    old: float
    new: float
    low: float
    high: float


def paired_ratio(old: Sequence[float], new: Sequence[float], confidence: float) -> RatioEstimate:
    """Estimate the ratio new/old from two or more pairs of measurements.

    `old[i]` and `new[i]` must be measured back to back, so that noise which affects both cancels.
    With six or more pairs, the highest 20% and the lowest 20% of the ratios are dropped as outliers
    (Tukey and McLaughlin's trimmed t interval).
    """
    rounds = sorted(zip(old, new, strict=True), key=lambda pair: pair[1] / pair[0])
    count = len(rounds)
    # A burst of other activity may slow only one run of a pair, which gives an extreme ratio.
    cut = int(count * _TRIMMED_SHARE) if count >= _FEWEST_TO_TRIM else 0
    kept = rounds[cut : count - cut]
    changes = [math.log(after / before) for before, after in kept]
    # For the variance, each trimmed ratio is replaced by the nearest kept one (winsorizing).
    spread = statistics.variance([changes[0]] * cut + changes + [changes[-1]] * cut)
    error = math.sqrt(spread * (count - 1) / (len(kept) * (len(kept) - 1)))
    margin = t_critical_value(confidence, len(kept) - 1) * error
    return _ratio_estimate([before for before, _ in kept], [after for _, after in kept], margin)


def independent_ratio(
    old: Sequence[float], new: Sequence[float], confidence: float
) -> RatioEstimate:
    """Estimate the ratio new/old of the geometric means of two unpaired sets of measurements.

    At least one of the sets must hold two or more measurements.
    """
    fewer, more = ([math.log(figure) for figure in side] for side in sorted((old, new), key=len))
    if len(fewer) == 1:
        # A single process is taken to vary as much as those of the other side do.
        error, degrees = statistics.stdev(more) * math.sqrt(1 + 1 / len(more)), len(more) - 1
    else:
        error = math.sqrt(sum(statistics.variance(side) / len(side) for side in (fewer, more)))
        degrees = len(fewer) - 1  # Welch's degrees give too narrow an interval for so few figures.
    return _ratio_estimate(old, new, t_critical_value(confidence, degrees) * error)


@cache
def t_critical_value(confidence: float, dof: int) -> float:
    """Return the two-sided critical value of Student's t distribution, found by bisection."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        if _probability_within(angle, dof) < confidence:
            low = angle
        else:
            high = angle
    return math.sqrt(dof) * math.tan(high)


def _probability_within(angle: float, dof: int) -> float:
    """Return P(|T| < sqrt(dof) * tan(angle)) for Student's T with `dof` degrees of freedom."""
    cosine, is_odd = math.cos(angle), dof % 2 == 1
    total, term = 0.0, cosine if is_odd else 1.0
    for power in range(dof % 2, dof - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return 2 / math.pi * (angle + series) if is_odd else series


def _ratio_estimate(old: Sequence[float], new: Sequence[float], log_margin: float) -> RatioEstimate:
    """Estimate the ratio new/old from the geometric mean of each side.

    `log_margin` is the half-width of the confidence interval, on the log scale.
    """
    before, after = statistics.geometric_mean(old), statistics.geometric_mean(new)
    factor = math.exp(min(log_margin, 200))  # Two rounds at a high confidence could overflow it.
    return RatioEstimate(before, after, after / before / factor, after / before * factor)
