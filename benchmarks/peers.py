"""genloop beside onnxruntime-genai (OGA): same ids and threads, a process each, interleaved."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

import floor
import workloads
from genloop.bench.columns import Row, result_row
from genloop.bench.job import BenchJob
from genloop.bench.rounds import run_interleaved
from genloop.processes.calls import WorkerProcesses

THREADS = psutil.cpu_count(logical=False) or 1
_RANGE = "Token Generation Latency Min (ms)", "Token Generation Latency Max (ms)"
_STEP, _FIRST = "Token Generation Latency (ms)", "Time to First Token (ms)"


def measure(
    arms: dict[str, tuple[str, Path]], provider: str, rounds: int = 2, **shape: int
) -> list[Row]:
    """Step times are means, so that cache growth and window moves are in them."""
    load = {"provider": provider, "threads": THREADS}
    common = BenchJob(
        "genloop", "", load, options={"temperature": 0, "top_k": 1}, random_tokens=True, **shape
    )
    common = replace(common, max_length=common.prompt_length + common.generation_length)
    jobs = [replace(common, runtime=runtime, source=str(path)) for runtime, path in arms.values()]
    measurements = run_interleaved(jobs, min(rounds, common.repetitions), WorkerProcesses())
    for name, measurement in zip(arms, measurements, strict=True):
        if measurement.error:
            raise SystemExit(f"{name} failed. {measurement.error}")
    measured = [result_row(measurement, statistics.fmean) for measurement in measurements]
    ours = measured[0]
    return [
        {
            "Tokens": common.prompt_length,
            "Runtime": name,
            "ms/step": found[_STEP],
            "Range": "-".join(f"{found[column]:.2f}" for column in _RANGE),
            "First token, s": found[_FIRST] / 1000,
            "Peak GiB": found["peak_gpu_memory (GiB)"] or found["peak_cpu_memory (GiB)"],
            "Step ratio": found[_STEP] / ours[_STEP],
            "First ratio": found[_FIRST] / ours[_FIRST],
        }
        for name, found in zip(arms, measured, strict=True)
    ]


def context_sweep(work: Path, kind: str) -> Iterator[Row]:
    provider, lengths = (
        ("cuda", (2048, 8192, 16384)) if kind == "gpu" else ("cpu", (1024, 2048, 4096))
    )
    folder = workloads.workload(f"{kind}-attention", work)
    best = workloads.at_its_best(f"{kind}-gqa", work)
    arms = {
        "genloop": ("genloop", folder),
        "OGA": ("oga", folder),
        "OGA at its best": ("oga", best),
    }
    runs = {"repetitions": 2, "warmup": 1} if kind == "gpu" else {"repetitions": 4, "warmup": 0}
    rows = []
    for length in lengths:
        rows += measure(arms, provider, prompt_length=length, generation_length=128, **runs)
        yield from rows[-len(arms) :]
    (work / f"{kind}-sweep.json").write_text(json.dumps(rows))
    yield floor.distance(folder, provider, lengths[-1], rows[-len(arms)]["ms/step"])


def small_model(work: Path) -> Iterator[Row]:
    folder = workloads.oga_int4_export(work)
    for length in (128, 1024):
        arms = {"genloop": ("genloop", folder), "OGA": ("oga", folder)}
        rows = measure(
            arms,
            "cpu",
            prompt_length=length,
            generation_length=64,
            repetitions=24,
            warmup=1,
            rounds=12,
        )
        yield from rows
        yield floor.distance(folder, "cpu", length, rows[0]["ms/step"])


def batches(work: Path, kind: str) -> Iterator[Row]:
    folder = (
        workloads.workload("gpu-attention", work)
        if kind == "gpu"
        else workloads.oga_int4_export(work)
    )
    arms, alone = {"genloop": ("genloop", folder), "OGA": ("oga", folder)}, {}
    for size in (1, 8):
        shape = {
            "prompt_length": 128,
            "generation_length": 128,
            "repetitions": 2 if kind == "gpu" else 8,
            "warmup": 1,
        }
        for found in measure(
            arms,
            "cuda" if kind == "gpu" else "cpu",
            batch_size=size,
            rounds=shape["repetitions"],
            **shape,
        ):
            rate = size * 1000 / found["ms/step"]
            gain = rate / alone.setdefault(found["Runtime"], rate)
            yield {
                "Requests": size,
                "Runtime": found["Runtime"],
                "Tokens/s": rate,
                "Against one": gain,
            }


def start_up(work: Path) -> Iterator[Row]:
    """Whole processes, from the interpreter's start until a prompt has been tokenised."""
    folder = str(workloads.oga_int4_export(work))
    commands = {
        "genloop --help": ["-m", "genloop", "--help"],
        "genloop, model ready": [
            "-c",
            f"import genloop; genloop.load({folder!r}, provider='cpu').encode('a', raw=True)",
        ],
        "OGA, model ready": [
            "-c",
            f"import onnxruntime_genai as og; og.Tokenizer(og.Model({folder!r})).encode('a')",
        ],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(12):
        for name, command in commands.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, "-P", *command], check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - started)
    for name, seconds in times.items():
        yield {
            "Command": name,
            "Median, s": statistics.median(seconds[1:]),
            "Fastest, s": min(seconds),
        }
