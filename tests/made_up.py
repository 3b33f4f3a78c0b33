"""Benchmark results with made-up times, in the format that `genloop bench` writes."""

import statistics
from dataclasses import asdict

import numpy as np

from genloop.bench import columns, records
from genloop.bench.job import BenchJob, Measurement, RunTimes, WorkerResult


def noisy_times(rng, speeds, rounds, runs=1, between=0.02, within=0.01, drift=0.0, bursts=0.0):
    """Simulate a comparison, and return the run times of each process of each arm.

    The arms' order is reversed every round. `drift` slows each process against the one before it.
    `bursts` is the share of processes that something else on the machine slows by 70%.
    """
    times, machine = [[] for _ in speeds], 1.0
    for turn in range(rounds):
        for arm in range(len(speeds))[:: -1 if turn % 2 else 1]:
            machine *= 1 + drift
            process = machine * rng.lognormal(0, between) * (1.7 if rng.random() < bursts else 1)
            times[arm].append(
                (speeds[arm] * process * np.exp(rng.normal(0, within, runs))).tolist()
            )
    return times


def record(arm, times, length=16, error=None, rows=1):
    """Return a benchmark record. `times` lists each process's runs, each for prefill and a step."""
    outcomes = [
        WorkerResult(
            1.0, [], [RunTimes(None, t, 0.0, [t], 2 * t) for t in runs], peak_host_bytes=1 << 30
        )
        for runs in times
    ]
    job = BenchJob("genloop", "model", {}, prompt_length=length, generation_length=2)
    row = columns.result_row(Measurement(job, outcomes, error), statistics.fmean)
    return {
        "format_version": records.FORMAT_VERSION,
        "config": {"arm": arm, "aggregation": "mean", "measured_runs": sum(map(len, times))},
        "metadata": {"run": {"id": "0", "rows": rows}},
        "metrics": {records.metric_key(column): value for column, value in row.items()},
        "error": error,
        "processes": [
            vars(outcome) | {"samples": [asdict(sample) for sample in outcome.samples]}
            for outcome in outcomes
        ],
    }
