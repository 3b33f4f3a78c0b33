"""What `compare` concludes from seeded, made-up samples whose truth is known. Nothing is timed."""

import math

import numpy as np
import pytest

from genloop.bench import intervals, tables
from genloop.bench.comparison import LoadedResults, compare_arms, compare_files
from genloop.bench.metrics import DECODE
from made_up import noisy_times, record


@pytest.mark.parametrize(
    ("confidence", "degrees", "published"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 5, 2.571), (0.99, 10, 3.169), (0.999, 29, 3.659)],
)
def test_students_t_is_that_of_the_tables(confidence, degrees, published):
    assert intervals.t_critical_value(confidence, degrees) == pytest.approx(published, abs=5e-4)


def test_an_interval_worked_by_hand():
    changes = [-5, 1, 2, 3, 4, 50]  # Trimmed to 1, 2, 3, 4, whose spread is that of 1 1 2 3 4 4.
    estimate = intervals.paired_ratio([2] * 6, [2 * math.exp(c / 100) for c in changes], 0.95)
    margin = 3.182 * math.sqrt(9.5 / (4 * 3))
    logs = [100 * math.log(v) for v in (estimate.low, estimate.new / estimate.old, estimate.high)]
    assert logs == pytest.approx([2.5 - margin, 2.5, 2.5 + margin], abs=1e-3)


@pytest.mark.parametrize(
    ("method", "old_count", "new_count", "new_spread"),
    [
        (intervals.paired_ratio, 2, 2, 0.05),
        (intervals.paired_ratio, 6, 6, 0.05),
        (intervals.paired_ratio, 20, 20, 0.2),
        (intervals.independent_ratio, 1, 5, 0.05),
        (intervals.independent_ratio, 5, 5, 0.05),
        (intervals.independent_ratio, 10, 2, 0.3),
    ],
)
def test_intervals_cover_the_true_ratio(method, old_count, new_count, new_spread):
    rng, trials = np.random.default_rng(0), 1000
    old = rng.lognormal(0, 0.05, (trials, old_count)).tolist()
    new = rng.lognormal(math.log(1.1), new_spread, (trials, new_count)).tolist()
    estimates = [method(before, after, 0.95) for before, after in zip(old, new, strict=True)]
    assert 0.93 <= np.mean([e.low <= 1.1 <= e.high for e in estimates]) <= 0.99


def one_run(rng, slowdown, rows=1, rounds=10, limit=0, **noise):
    records = []
    for row in range(rows):
        old, new = noisy_times(rng, [1, slowdown], rounds, **noise)
        records += [record("old", old, length=row + 1), record("new", new, length=row + 1)]
    return compare_arms(LoadedResults("run", records), limit)


@pytest.mark.parametrize(
    "setting",
    [
        {"rounds": 4, "runs": 6, "between": 0.1, "within": 0.001},
        {"rows": 5, "rounds": 3},
        {"drift": 0.02},
        {"bursts": 0.2},
    ],
    ids=["processes differ and runs do not", "many rows", "a drifting machine", "a busy machine"],
)
def test_the_same_build_is_a_regression_less_than_once_in_twenty(setting):
    rng = np.random.default_rng(1)
    assert np.mean([not one_run(rng, 1, **setting).passes for _ in range(200)]) <= 0.05


@pytest.mark.parametrize("setting", [{}, {"drift": 0.02}, {"bursts": 0.08, "rounds": 20}])
def test_a_build_that_is_a_tenth_slower_fails(setting):
    rng = np.random.default_rng(2)
    assert np.mean([not one_run(rng, 1.1, limit=5, **setting).passes for _ in range(100)]) >= 0.9


@pytest.mark.parametrize(
    ("slowdown", "noise", "verdict"),
    [
        (1.03, 0.001, "worse"),
        (1.07, 0.001, "regression"),
        (1.07, 0.3, "within noise"),
        (0.9, 0.001, "better"),
    ],
)
def test_a_regression_is_both_significant_and_beyond_the_limit(slowdown, noise, verdict):
    comparison = one_run(np.random.default_rng(3), slowdown, limit=5, between=noise, within=0)
    assert [c.verdict for c in comparison.changes if c.metric is DECODE] == [verdict]
    assert comparison.passes == (verdict != "regression")
    assert ("could hide" in tables.summary(comparison)) == (noise == 0.3)


def test_two_runs_are_not_paired_and_are_said_not_to_be_interleaved():
    times = [[1.0], [2.0], [4.0], [8.0]]
    slower = [[time * 1.2] for (time,) in times]
    old, new = record("old", times), record("new", slower)
    assert not compare_arms(LoadedResults("run", [old, new]), 5).passes
    apart = compare_files(LoadedResults("a", [old]), LoadedResults("b", [new]), 5)
    assert apart.passes
    assert {change.basis for change in apart.changes} == {"independent"}
    assert "not interleaved" in apart.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([1.0, 1.01, 1.02], [1.2, 1.21, 1.22], "regression"),
        ([1.0, 1.01, 1.02], [1.06, 1.07, 1.08], "untested"),
        ([1.0, 1.01, 1.02], [0.5, 0.51, 0.52], "better"),
        ([1.0, 1.01], [2.0, 2.01], "untested"),
    ],
)
def test_one_process_on_each_side_gives_no_interval(old, new, verdict):
    comparison = compare_arms(LoadedResults("run", [record("a", [old]), record("b", [new])]), 5)
    gated = [change for change in comparison.changes if change.metric.is_gated]
    assert [(change.interval, change.verdict) for change in gated] == [(None, verdict)] * 2
    word = {"regression": "FAIL", "untested": "INCONCLUSIVE", "better": "PASS"}[verdict]
    assert tables.summary(comparison).startswith(word)
