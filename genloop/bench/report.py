"""benchmark_e2e.py's columns, counted over the tokens that were really there."""

import csv
import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from genloop.bench.job import Job, Outcome
from genloop_models.files import atomic_path

Row = dict[str, Any]
Aggregate = Callable[[Sequence[float]], float]

AGGREGATES: dict[str, Aggregate] = {"mean": statistics.fmean, "median": statistics.median}


def row(job: Job, outcome: Outcome, aggregate: Aggregate) -> Row:
    """A figure that does not apply is None."""
    samples, batch, prompt = outcome.samples, job.batch_size, job.prompt_length

    def of(times: Sequence[float | None]) -> float | None:
        known = [time for time in times if time is not None]
        return aggregate(known) if known else None

    def rate(count: int, seconds: float | None) -> float | None:
        return count / seconds if seconds else None

    def ms(seconds: float | None, per: int = 1) -> float | None:
        return None if seconds is None else seconds * 1000 / per

    tokenize, prefill = of([s.tokenize for s in samples]), of([s.prefill for s in samples])
    first_tokens = [sample.prefill + sample.first_step for sample in samples]
    step, sampling = of([t for s in samples for t in s.steps]), of([s.first_step for s in samples])
    steps_by_run = [aggregate(sample.steps) for sample in samples if sample.steps]
    wall, total = aggregate([sample.wall for sample in samples]), prompt + job.generation_length
    columns = {
        "Batch Size": batch,
        "Prompt Length": prompt,
        "Tokens Generated": job.generation_length,
        "Max Length": job.max_length,
        "Tokenization Throughput (tps)": rate(batch * prompt, tokenize),
        "Tokenization Latency (ms)": ms(tokenize),
        "Prompt Processing Throughput (tps)": rate(batch * prompt, prefill),
        "Prompt Processing Latency (ms)": ms(prefill, prompt),
        "Time to First Token (ms)": ms(aggregate(first_tokens)),
        "Time to First Token StdDev (ms)": ms(statistics.pstdev(first_tokens)),
        "Token Generation Throughput (tps)": rate(batch, step),
        "Token Generation Latency (ms)": ms(step),
        "Sampling Throughput (tps)": rate(batch, sampling),
        "Sampling Latency (ms)": ms(sampling),
        "Wall Clock Throughput (tps)": rate(batch * total, wall),
        "Wall Clock Time (s)": wall,
        "peak_cpu_memory (GiB)": outcome.peak_host_bytes / 2**30,
        "peak_gpu_memory (GiB)": outcome.peak_device_bytes and outcome.peak_device_bytes / 2**30,
        "Cache Bytes": outcome.cache_bytes,
        "Token Generation Latency Min (ms)": ms(min(steps_by_run, default=None)),
        "Token Generation Latency Max (ms)": ms(max(steps_by_run, default=None)),
        "Load Time (s)": outcome.load_seconds,
        "Runtime": job.runtime,
    }
    if job.image:
        encoder = aggregate([sample.encoder for sample in samples])
        columns["Vision Encoder (ms)"] = ms(encoder)
        columns["Vision Encoder Share of First Token"] = encoder / aggregate(first_tokens)
    return columns


def may_replace(stem: Path) -> bool:
    """Whether NAME.csv and NAME.json are absent, or hold an earlier run."""
    marks = {Path(f"{stem}.csv"): b"Batch Size", Path(f"{stem}.json"): b'"batch_size"'}
    return all(
        not path.exists() or (path.is_file() and mark in path.read_bytes())
        for path, mark in marks.items()
    )


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_json(path: Path, rows: Sequence[Row], config: Row, metadata: Row) -> None:
    """One record per row, with the columns in snake case, as benchmark_e2e.py names them."""

    def key(column: str) -> str:
        return re.sub(r"\W+", "_", column.lower()).strip("_").replace("_gib", "_gb")

    records = [
        {"config": config, "metadata": metadata, "metrics": {key(c): v for c, v in row.items()}}
        for row in rows
    ]
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(records, indent=2), "utf-8")
