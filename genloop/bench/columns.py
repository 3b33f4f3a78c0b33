"""Computes the columns of a benchmark's results from the measured times.

The columns are those of onnxruntime-genai's benchmark_e2e.py, plus some that genloop adds.
Throughputs are in tokens per second for the whole batch, not for each sequence.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from genloop.bench.job import Measurement

Row = dict[str, Any]
Aggregate = Callable[[Sequence[float]], float]

AGGREGATES: dict[str, Aggregate] = {"mean": statistics.fmean, "median": statistics.median}

# In the CSV's order. New ones go at the end, for programs that read it by position.
COLUMNS = (
    "Batch Size",
    "Prompt Length",
    "Tokens Generated",
    "Max Length",
    "Tokenization Throughput (tps)",
    "Tokenization Latency (ms)",
    "Prompt Processing Throughput (tps)",
    "Prompt Processing Latency (ms)",
    "Time to First Token (ms)",
    "Time to First Token StdDev (ms)",
    "Token Generation Throughput (tps)",
    "Token Generation Latency (ms)",
    "Sampling Throughput (tps)",
    "Sampling Latency (ms)",
    "Wall Clock Throughput (tps)",
    "Wall Clock Time (s)",
    "peak_cpu_memory (GiB)",
    "peak_gpu_memory (GiB)",
    "Cache Bytes",
    "Token Generation Latency Min (ms)",
    "Token Generation Latency Max (ms)",
    "Load Time (s)",
    "Runtime",
    "Vision Encoder (ms)",
    "Vision Encoder Share of First Token",
    "Image Tokens",
    "First Use Time to First Token (ms)",
    "First Use Token Generation Latency (ms)",
    "Drafted Tokens",
    "Accepted Tokens",
)


def result_row(measurement: Measurement, aggregate: Aggregate, image_tokens: int = 0) -> Row:
    """Return a benchmark measurement's results, keyed by CSV column name.

    `aggregate` combines the timed runs, by mean or median. `image_tokens` is the length of the
    prompt's image, if it has one, and counts towards "Prompt Length". If the measurement failed,
    its times, throughputs and memory use are None.
    """
    job = measurement.job
    prompt = job.prompt_length + image_tokens
    total = prompt + job.generation_length
    columns: Row = {
        "Batch Size": job.batch_size,
        "Prompt Length": prompt,
        "Tokens Generated": job.generation_length,
        "Max Length": job.max_length and max(job.max_length, total),
        "Runtime": job.runtime,
        "Image Tokens": image_tokens or None,
    }
    if not measurement.error:
        columns |= _measured_columns(measurement, aggregate, prompt)
    # Only a run with an image has the image's columns.
    present = (c for c in COLUMNS if job.image or not c.startswith(("Vision", "Image")))
    return {column: columns.get(column) for column in present}


def _measured_columns(measurement: Measurement, aggregate: Aggregate, prompt_length: int) -> Row:
    """Aggregate a measurement's runs into its time, throughput and memory columns.

    `prompt_length` includes the tokens of any image.
    """
    outcomes, batch = measurement.outcomes, measurement.job.batch_size
    samples = [sample for outcome in outcomes for sample in outcome.samples]
    first_uses = [outcome.first_use for outcome in outcomes]

    def aggregate_known(times: Iterable[float | None]) -> float | None:
        known = [time for time in times if time is not None]
        return aggregate(known) if known else None

    def rate(count: int, seconds: float | None) -> float | None:
        return count / seconds if seconds else None

    def ms(seconds: float | None, per: int = 1) -> float | None:
        return None if seconds is None else seconds * 1000 / per

    tokenize = aggregate_known(sample.tokenize for sample in samples)
    prefill = aggregate_known(sample.prefill for sample in samples)
    sampling = aggregate_known(sample.first_step for sample in samples)
    step = aggregate_known(step for sample in samples for step in sample.steps)
    wall = aggregate_known(sample.wall for sample in samples)
    encoder = aggregate([sample.encoder for sample in samples])
    first_tokens = [sample.first_token for sample in samples]
    steps_by_run = [aggregate(sample.steps) for sample in samples if sample.steps]
    first_steps = [step for sample in first_uses for step in sample.steps]
    device_peak = max(outcome.peak_device_bytes or 0 for outcome in outcomes)
    total = prompt_length + measurement.job.generation_length
    return {
        "Tokenization Throughput (tps)": rate(batch * measurement.job.prompt_length, tokenize),
        "Tokenization Latency (ms)": ms(tokenize),
        "Prompt Processing Throughput (tps)": rate(batch * prompt_length, prefill),
        "Prompt Processing Latency (ms)": ms(prefill, prompt_length),
        "Time to First Token (ms)": ms(aggregate(first_tokens)),
        "Time to First Token StdDev (ms)": ms(statistics.pstdev(first_tokens)),
        "Token Generation Throughput (tps)": rate(batch, step),
        "Token Generation Latency (ms)": ms(step),
        "Sampling Throughput (tps)": rate(batch, sampling),
        "Sampling Latency (ms)": ms(sampling),
        "Wall Clock Throughput (tps)": rate(batch * total, wall),
        "Wall Clock Time (s)": wall,
        "peak_cpu_memory (GiB)": max(outcome.peak_host_bytes for outcome in outcomes) / 2**30,
        "peak_gpu_memory (GiB)": device_peak / 2**30 or None,
        "Cache Bytes": outcomes[0].cache_bytes,
        "Token Generation Latency Min (ms)": ms(min(steps_by_run, default=None)),
        "Token Generation Latency Max (ms)": ms(max(steps_by_run, default=None)),
        "Load Time (s)": aggregate_known(outcome.load_seconds for outcome in outcomes),
        "Vision Encoder (ms)": ms(encoder),
        "Vision Encoder Share of First Token": encoder / aggregate(first_tokens),
        "First Use Time to First Token (ms)": ms(
            aggregate_known(u.first_token for u in first_uses)
        ),
        "First Use Token Generation Latency (ms)": ms(aggregate_known(first_steps)),
        "Drafted Tokens": aggregate_known(sample.drafted for sample in samples),
        "Accepted Tokens": aggregate_known(sample.accepted for sample in samples),
    }
