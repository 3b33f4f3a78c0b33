"""Extracts validated metric values from benchmark records, for use in comparisons.

Records of every format version are accepted.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from genloop.bench.columns import AGGREGATES, Aggregate
from genloop.bench.job import WorkerResult
from genloop.bench.records import Record

_FEWEST_RUNS_FOR_A_RANGE = 3


class Metric(NamedTuple):
    """A quantity that benchmarks compare, such as decode time. Lower is always better."""

    key: str  # Its key in a record's `metrics`.
    label: str
    unit: str
    is_gated: bool  # Whether its rise is a regression, which fails `compare`.
    extract: Callable[[WorkerResult, Aggregate], float | None]


def _decode_ms(outcome: WorkerResult, aggregate: Aggregate) -> float | None:
    steps = [step for sample in outcome.samples for step in sample.steps]
    return 1000 * aggregate(steps) if steps else None


def _first_token_ms(outcome: WorkerResult, aggregate: Aggregate) -> float:
    return 1000 * aggregate([sample.first_token for sample in outcome.samples])


def _first_use_ms(outcome: WorkerResult, aggregate: Aggregate) -> float:
    return 1000 * outcome.first_use.first_token


def _load_seconds(outcome: WorkerResult, aggregate: Aggregate) -> float:
    return outcome.load_seconds


def _host_memory_gib(outcome: WorkerResult, aggregate: Aggregate) -> float:
    return outcome.peak_host_bytes / 2**30


def _gpu_memory_gib(outcome: WorkerResult, aggregate: Aggregate) -> float | None:
    return outcome.peak_device_bytes / 2**30 if outcome.peak_device_bytes else None


DECODE = Metric("token_generation_latency_ms", "Decode step", "ms", True, _decode_ms)
FIRST_TOKEN = Metric("time_to_first_token_ms", "First token", "ms", True, _first_token_ms)
FIRST_USE = Metric("first_use_time_to_first_token_ms", "First use", "ms", False, _first_use_ms)
LOAD = Metric("load_time_s", "Load", "s", False, _load_seconds)
HOST_MEMORY = Metric("peak_cpu_memory_gb", "Host memory", "GiB", False, _host_memory_gib)
GPU_MEMORY = Metric("peak_gpu_memory_gb", "GPU memory", "GiB", False, _gpu_memory_gib)
METRICS = (DECODE, FIRST_TOKEN, FIRST_USE, LOAD, HOST_MEMORY, GPU_MEMORY)


class RowKey(NamedTuple):
    """The batch size and lengths that identify a row of benchmark results.

    Two results are compared only if their keys are equal.
    """

    batch_size: int
    text_length: int  # Prompt tokens without an image's, which release 0.1.0 did not count.
    tokens_generated: int
    has_image: bool

    def __str__(self) -> str:
        image = " + image" if self.has_image else ""
        prompt = f"prompt {self.text_length}{image}"
        return f"batch {self.batch_size}, {prompt}, {self.tokens_generated} new"


class MetricValues(NamedTuple):
    """A benchmark's measurements of one metric, such as decode time: one per worker process."""

    by_process: list[float]  # A record without per-run times counts as one process.
    run_range: tuple[float, float] | None  # Bounds on the metric's value in any single timed run.

    @property
    def geometric_mean(self) -> float:
        return statistics.geometric_mean(self.by_process)


@dataclass(frozen=True)
class ArmResult:
    """The results of one arm (benchmark configuration) at one batch size and set of lengths."""

    arm: str
    row: RowKey
    error: str | None
    metric_values: dict[Metric, MetricValues]
    run_id: str | None
    num_planned_rows: int  # The rows in the whole sweep, or 0 if the file does not say.
    settings: dict[str, str]  # The arm's settings, versions and hardware, by display label.


def parse_record(record: Record, aggregation: str) -> ArmResult:
    """Parse a benchmark record into an `ArmResult`.

    `aggregation` is "mean" or "median", and says how to combine the runs of each process. A damaged
    record raises ValueError, KeyError or a similar error.
    """
    config, metrics = record.get("config", {}), record["metrics"]
    run = record.get("metadata", {}).get("run", {})
    row = RowKey(
        int(metrics["batch_size"]),
        int(metrics["prompt_length"]) - int(metrics.get("image_tokens") or 0),
        int(metrics["tokens_generated"]),
        "vision_encoder_ms" in metrics,
    )
    error = str(record["error"]) if record.get("error") else None
    return ArmResult(
        arm=str(config.get("arm") or metrics.get("runtime") or "oga"),
        row=row,
        error=error,
        metric_values={} if error else _metric_values(record, AGGREGATES[aggregation]),
        run_id=str(run["id"]) if "id" in run else None,
        num_planned_rows=int(run["rows"]) if run else 0,
        settings=_labelled_settings(record),
    )


def _metric_values(record: Record, aggregate: Aggregate) -> dict[Metric, MetricValues]:
    outcomes = [WorkerResult.from_json(process) for process in record.get("processes", ())]
    found = {}
    for metric in METRICS:
        if metric is LOAD and not record.get("format_version"):
            continue  # Release 0.1.0 could count the rewriting of the graph in it.
        values = [metric.extract(outcome, aggregate) for outcome in outcomes]
        values = values or [record["metrics"].get(metric.key)]
        if None not in values:
            by_process = [_require_positive(value) for value in values]
            found[metric] = MetricValues(by_process, _run_range(record, metric))
    if FIRST_TOKEN not in found:
        raise KeyError(FIRST_TOKEN.key)
    return found


def _run_range(record: Record, metric: Metric) -> tuple[float, float] | None:
    """Return (low, high) bounds between which a metric stayed in all of a record's timed runs.

    Only decode time and time to first token have bounds. Return None for other metrics, and if the
    record has fewer than three runs or lacks the figures needed.
    """
    metrics, runs = record["metrics"], record.get("config", {}).get("measured_runs")
    if runs is not None and runs < _FEWEST_RUNS_FOR_A_RANGE:
        return None
    if metric is DECODE and "token_generation_latency_min_ms" in metrics:
        low, high = (metrics[f"token_generation_latency_{end}_ms"] for end in ("min", "max"))
        # A CSV does not give the number of runs. There, low == high is taken to mean a single run.
        return (_require_positive(low), _require_positive(high)) if runs or low < high else None
    if metric is FIRST_TOKEN and runs and "time_to_first_token_stddev_ms" in metrics:
        # No minimum or maximum is recorded for this metric. By Samuelson's inequality, none of n
        # values is further than stddev * sqrt(n - 1) from their mean. If the recorded value is the
        # median, allow one stddev more, which is the furthest that a median can be from the mean.
        num_stddevs = math.sqrt(runs - 1) + (record["config"].get("aggregation") == "median")
        reach = abs(metrics["time_to_first_token_stddev_ms"]) * num_stddevs
        return metrics[metric.key] - reach, _require_positive(metrics[metric.key] + reach)
    return None


def _require_positive(value: Any) -> float:
    if not 1e-12 < value < 1e12:
        raise ValueError(f"{value!r:.40} is no measurement")
    return float(value)


def _labelled_settings(record: Record) -> dict[str, str]:
    """Return a benchmark record's settings, versions and hardware, keyed by display label."""
    config, metadata = dict(record.get("config", {})), record.get("metadata", {})
    facts = {
        "Runtime": record["metrics"].get("runtime"),
        "Model": config.pop("model_name", None),
        "Model's SHA-256": (metadata.get("model_sha256") or "")[:12],
        "Precision": metadata.get("precision"),
        "Device": metadata.get("device"),
        "Library": metadata.get("library") or config.get("ep_library"),
        "Library's SHA-256": (metadata.get("library_sha256") or "")[:12],
        "CPU": metadata.get("host", {}).get("cpu"),
        "Platform": metadata.get("platform"),
        "genloop": metadata.get("genloop"),
        **metadata.get("versions", {}),
    }
    for name, digest in metadata.get("libraries_beside", {}).items():
        facts[f"SHA-256 of {name}"] = digest[:12]
    facts |= metadata.get("environment", {})
    for name, value in config.items():
        if name in ("options", "environment"):
            facts |= value
        elif isinstance(value, dict):
            facts |= {f"{name}.{key}": each for key, each in value.items()}
        elif name not in ("arm", "precision", "provider", "ep_library"):
            facts[name] = value
    return {name: str(value) for name, value in facts.items() if value not in (None, "")}
