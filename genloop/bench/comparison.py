"""Compares benchmark results statistically, to detect regressions.

A benchmark starts several worker processes, and times several runs in each. The runs in one process
are not independent, because they share a memory layout and a choice of kernels. Each process
therefore counts as one sample: 3 processes of 10 runs each give 3 samples, not 30.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from genloop.bench import intervals
from genloop.bench.columns import AGGREGATES
from genloop.bench.intervals import RatioEstimate
from genloop.bench.metrics import (
    DECODE,
    METRICS,
    ArmResult,
    Metric,
    MetricValues,
    RowKey,
    parse_record,
)
from genloop.bench.records import Record
from genloop_models.errors import ArgumentError

CONFIDENCE = 0.95

# What bounds a ratio: paired or independent processes, the fastest and slowest runs, or nothing.
IntervalMethod = Literal["paired", "independent", "ranges", "none"]
ChangeVerdict = Literal["regression", "worse", "better", "within noise", "untested"]


class LoadedResults(NamedTuple):
    """The benchmark records that were read from one file."""

    file_name: str
    records: Sequence[Record]
    sweep_failures: Sequence[str] = ()  # Messages about sweeps that failed or did not run.


@dataclass(frozen=True)
class MetricChange:
    """How one metric changed between two benchmarks, at the same batch size and lengths."""

    row: RowKey
    metric: Metric
    old: float
    new: float
    interval: tuple[float, float] | None  # The confidence interval of new/old.
    basis: IntervalMethod
    num_processes: tuple[int, int]
    verdict: ChangeVerdict

    @property
    def ratio(self) -> float:
        return self.new / self.old


@dataclass
class ArmComparison:
    """A comparison of two benchmark configurations, called the old arm and the new arm.

    `pairs` holds an (old, new) pair of results for each batch size, prompt length and generation
    length that both arms measured.
    """

    old_name: str
    new_name: str
    pairs: list[tuple[ArmResult, ArmResult]]
    changes: list[MetricChange] = field(default_factory=list)

    @property
    def setting_differences(self) -> dict[str, tuple[str | None, str | None]]:
        """Return the settings and versions that differ between two benchmarks, as (old, new)."""
        old, new = self.pairs[0]
        names = {**old.settings, **new.settings}
        # A result with no run id, such as one from a CSV file, records few settings. A setting that
        # it omits is unknown, so is not reported as a difference.
        if not (old.run_id and new.run_id):
            names = {name: "" for name in old.settings if name in new.settings}
        values = {name: (old.settings.get(name), new.settings.get(name)) for name in names}
        return {name: pair for name, pair in values.items() if pair[0] != pair[1]}


@dataclass
class BenchComparison:
    """The outcome of `genloop compare`, for every pair of benchmark configurations compared."""

    max_regression_percent: float
    arm_comparisons: list[ArmComparison] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # Failed or missing results.
    notes: list[str] = field(default_factory=list)

    @property
    def changes(self) -> list[MetricChange]:
        return [change for contrast in self.arm_comparisons for change in contrast.changes]

    @property
    def num_regressions(self) -> int:
        return sum(change.verdict == "regression" for change in self.changes)

    @property
    def inconclusive_changes(self) -> list[MetricChange]:
        """Return the metric changes that are too noisy to rule out a regression.

        For example, if a slowdown of 5% is allowed, a confidence interval of -2% to +8% is
        inconclusive. Only decode time and time to first token are considered, since no other metric
        can fail a comparison.
        """
        return [
            change
            for change in self.changes
            if change.metric.is_gated
            and change.verdict == "within noise"
            and change.interval
            and change.interval[1] > 1 + self.max_regression_percent / 100
        ]

    @property
    def passes(self) -> bool:
        return not self.num_regressions and not self.failures


ResultsByArm = dict[str, list[ArmResult]]


def compare_arms(results: LoadedResults, max_regression_percent: float) -> BenchComparison:
    """Compare the first benchmark configuration in a results file with each of the others."""
    (arms,) = _parse_by_arm([results])
    first, *others = arms
    if not others:
        raise ArgumentError(
            f"{results.file_name} has one arm. Give a second file to compare it with."
        )
    comparison = BenchComparison(max_regression_percent)
    _check_finished(results, arms, comparison)
    for name in others:
        # The first arm counts as the old one, unless it is compared with onnxruntime-genai.
        is_baseline = arms[name][0].settings.get("Runtime") == "oga"
        old, new = (name, first) if is_baseline else (first, name)
        _add_arm_comparison(comparison, old, arms[old], new, arms[new])
    return _evaluate_changes(comparison, is_interleaved=True)


def compare_files(
    old: LoadedResults, new: LoadedResults, max_regression_percent: float
) -> BenchComparison:
    """Compare the benchmark results of an old file and a new file.

    The files' arms (benchmark configurations) are matched by name. If no name matches and one file
    has a single arm, that arm is compared with each arm of the other file.
    """
    old_arms, new_arms = _parse_by_arm([old, new])
    names = [(name, name) for name in old_arms if name in new_arms]
    if not names and 1 in (len(old_arms), len(new_arms)):
        names = [(before, after) for before in old_arms for after in new_arms]
    if not names:
        raise ArgumentError(
            f"No arm is in both files: {old.file_name} has {', '.join(old_arms)}, and "
            f"{new.file_name} has {', '.join(new_arms)}."
        )
    comparison = BenchComparison(max_regression_percent)
    _check_finished(old, old_arms, comparison)
    _check_finished(new, new_arms, comparison)
    for before, after in names:
        old_name = old.file_name if len(old_arms) == 1 else f"{before} in {old.file_name}"
        new_name = new.file_name if len(new_arms) == 1 else f"{after} in {new.file_name}"
        _add_arm_comparison(comparison, old_name, old_arms[before], new_name, new_arms[after])
    lost = (name for name in old_arms if all(name != before for before, _ in names))
    added = (name for name in new_arms if all(name != after for _, after in names))
    comparison.failures += [f"{new.file_name} lacks the arm {name}." for name in lost]
    comparison.notes += [f"The arm {name} is only in {new.file_name}." for name in added]
    if not comparison.arm_comparisons:
        raise ArgumentError(
            f"No row is in both {old.file_name} and {new.file_name}. "
            "Run both with the same -b, -l and -g."
        )
    return _evaluate_changes(comparison, is_interleaved=False)


def _parse_by_arm(files: Sequence[LoadedResults]) -> list[ResultsByArm]:
    """Parse benchmark files, and group each file's results by the name of their configuration."""
    aggregation, read = "mean", []
    try:
        for results in files:
            first = results.records[0]
            # All files must combine their runs in the same way, by mean or by median. Follow the
            # first file, unless another lacks the raw timings and so cannot be recomputed.
            if results is files[0] or "processes" not in first:
                aggregation = first.get("config", {}).get("aggregation", aggregation)
            if aggregation not in AGGREGATES:
                raise KeyError(aggregation)
        for results in files:
            arms: ResultsByArm = {}
            for record in results.records:
                entry = parse_record(record, aggregation)
                arms.setdefault(entry.arm, []).append(entry)
            read.append(arms)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as cause:
        raise ArgumentError(
            f"{results.file_name} holds no results of `genloop bench`, or is damaged "
            f"({cause!r:.100})."
        ) from None
    return read


def _check_finished(
    results: LoadedResults, arms: ResultsByArm, comparison: BenchComparison
) -> None:
    """Add a failure to `comparison` for each benchmark in `results` that did not finish.

    `arms` holds the same results, parsed and grouped by benchmark configuration.
    """
    comparison.failures += results.sweep_failures
    # A file from `genloop report` can hold two benchmarks, for text and for images.
    sweeps = Counter((entry.run_id, entry.num_planned_rows) for entry in next(iter(arms.values())))
    for (_, planned), count in sweeps.items():
        if count < planned:
            comparison.failures.append(
                f"{results.file_name} has {count} of its {planned} rows: its sweep did not finish."
            )


def _add_arm_comparison(
    comparison: BenchComparison,
    old_name: str,
    old: list[ArmResult],
    new_name: str,
    new: list[ArmResult],
) -> None:
    """Pair up the results of two benchmark configurations, and add the pairs to `comparison`.

    Results are paired by batch size and lengths. A failed result, or a result that `new` lacks, is
    recorded as a failure. A result that only `new` has is recorded as a note.
    """
    before, after = _index_by_shape(old), _index_by_shape(new)
    comparison.failures += [f"{new_name} lacks {key[0]}." for key in before if key not in after]
    comparison.notes += [f"Only in {new_name}: {key[0]}." for key in after if key not in before]
    for name, entries in ((new_name, new), (old_name, old)):
        for entry in entries:
            if entry.error:
                comparison.failures.append(f"{name} failed at {entry.row}. {entry.error}")
            elif entry.row.tokens_generated > 1 and DECODE not in entry.metric_values:
                comparison.failures.append(f"{name} has no decode time at {entry.row}.")
    if pairs := [(entry, after[key]) for key, entry in before.items() if key in after]:
        comparison.arm_comparisons.append(ArmComparison(old_name, new_name, pairs))


def _index_by_shape(entries: list[ArmResult]) -> dict[tuple[RowKey, int], ArmResult]:
    """Return benchmark results as a dict, keyed by `(result.row, occurrence)`.

    `row` is the batch size and lengths. If the same row was measured twice, `occurrence` is 1 for
    the first result and 2 for the second.
    """
    seen, rows = Counter[RowKey](), {}
    for entry in entries:
        seen[entry.row] += 1
        rows[entry.row, seen[entry.row]] = entry
    return rows


def _evaluate_changes(comparison: BenchComparison, is_interleaved: bool) -> BenchComparison:
    """Return `comparison` with each metric's change, confidence interval and verdict filled in.

    Set `is_interleaved` if the benchmark ran the old and new configurations in turn, which allows a
    paired statistical test.
    """
    tests = list(_metrics_to_test(comparison))
    # Bonferroni's correction widens the intervals, so that more results do not raise more false
    # alarms. The intervals of the gated metrics, which decide pass or fail, hold jointly with
    # probability CONFIDENCE. The other metrics are corrected as a separate group.
    family_sizes = Counter(metric.is_gated for _, _, _, metric in tests)
    for contrast, old, new, metric in tests:
        confidence = 1 - (1 - CONFIDENCE) / family_sizes[metric.is_gated]
        before, after = old.metric_values[metric], new.metric_values[metric]
        basis, estimate = _estimate_ratio(before, after, is_interleaved, confidence)
        verdict = _classify_change(metric, basis, estimate, comparison.max_regression_percent)
        has_interval = basis in ("paired", "independent")
        contrast.changes.append(
            MetricChange(
                row=new.row,
                metric=metric,
                old=estimate.old,
                new=estimate.new,
                interval=(estimate.low, estimate.high) if has_interval else None,
                basis=basis,
                num_processes=(len(before.by_process), len(after.by_process)),
                verdict=verdict,
            )
        )
    if not tests and not comparison.failures:
        comparison.failures.append("No row was measured on both sides, so nothing was compared.")
    comparison.failures = list(dict.fromkeys(comparison.failures))
    comparison.notes = list(dict.fromkeys([*comparison.notes, *_caveats(comparison)]))
    return comparison


def _metrics_to_test(
    comparison: BenchComparison,
) -> Iterator[tuple[ArmComparison, ArmResult, ArmResult, Metric]]:
    """Yield `(arm_comparison, old_result, new_result, metric)` for each metric to compare.

    A metric is skipped unless both the old and the new result have a value for it.
    """
    for contrast in comparison.arm_comparisons:
        for old, new in contrast.pairs:
            for metric in METRICS:
                if metric in old.metric_values and metric in new.metric_values:
                    yield contrast, old, new, metric


def _estimate_ratio(
    old: MetricValues, new: MetricValues, is_interleaved: bool, confidence: float
) -> tuple[IntervalMethod, RatioEstimate]:
    """Estimate the ratio new/old of a metric, and also return the name of the method used.

    Set `is_interleaved` if the benchmark ran the old and new configurations in turn. Each old
    process is then paired with the new process that ran in the same round.
    """
    counts = len(old.by_process), len(new.by_process)
    # When runs alternate, the nth old and nth new process ran under like conditions: pair them.
    if is_interleaved and counts[0] == counts[1] > 1:
        return "paired", intervals.paired_ratio(old.by_process, new.by_process, confidence)
    if max(counts) > 1:
        estimate = intervals.independent_ratio(old.by_process, new.by_process, confidence)
        return "independent", estimate
    means = old.geometric_mean, new.geometric_mean
    if old.run_range and new.run_range:
        (old_low, old_high), (new_low, new_high) = old.run_range, new.run_range
        highest = new_high / old_low if old_low > 0 else math.inf
        return "ranges", RatioEstimate(*means, new_low / old_high, highest)
    return "none", RatioEstimate(*means, 0, math.inf)


def _classify_change(
    metric: Metric, basis: IntervalMethod, estimate: RatioEstimate, max_regression_percent: float
) -> ChangeVerdict:
    allowed = 1 + max_regression_percent / 100
    if basis in ("ranges", "none"):
        # Ranges say nothing of other processes, so only a gap wider than the limit counts.
        if estimate.low > allowed:
            return "regression"
        return "better" if estimate.high < 1 / allowed else "untested"
    if estimate.low > 1:
        is_beyond = estimate.new / estimate.old > allowed
        return "regression" if metric.is_gated and is_beyond else "worse"
    return "better" if estimate.high < 1 else "within noise"


def _caveats(comparison: BenchComparison) -> Iterator[str]:
    """Yield notes that tell the reader how far a comparison's statistics can be trusted."""
    gated = [change for change in comparison.changes if change.metric.is_gated]
    bases = {change.basis for change in gated}
    if "independent" in bases:
        yield (
            "These runs were not interleaved, so a change in the machine between them looks like a "
            "change in speed, and is not in the intervals. Two arms of one run rule that out."
        )
    if bases & {"ranges", "none"}:
        yield (
            "With one process on each side, or no samples (a CSV, or a file of release 0.1.0), "
            "there is no interval. A regression is then called only if every run is slower than "
            "every old one by more than the limit, which needs three runs on each side."
        )
    if comparison.inconclusive_changes:
        yield (
            "The noise could hide a slowdown beyond the limit. More runs (-r) and more --rounds "
            "narrow the intervals, and --resident cancels much of a busy machine's noise."
        )
