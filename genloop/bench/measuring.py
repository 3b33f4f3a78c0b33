"""The functions that a benchmark calls in its worker processes.

Their arguments and results are JSON values.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from genloop.bench import roctx
from genloop.bench.job import BenchJob, WorkerResult
from genloop.bench.runtimes import TimedGenloop, TimedOga, TimedRuntime, clock
from genloop.processes.calls import wait_for_turn
from genloop.text.passage import random_prompt, text_prompt

_PROFILED_TOKENS = 33


def measure(job_fields: dict[str, Any], prompts: list[list[int]] | None) -> dict[str, Any]:
    """Load a model in this process, and time its warm-up runs and its measured runs.

    `job_fields` is a `BenchJob` as a dict. Pass `prompts` to use the same token ids as an earlier
    job, instead of building new prompts.

    The result holds the times and memory use ("outcome"), the prompts' token ids ("prompts") and
    one completion ("answer").
    """
    job, started = BenchJob(**job_fields), clock()
    timed: TimedRuntime = TimedGenloop(job) if job.runtime == "genloop" else TimedOga(job)
    outcome = WorkerResult(load_seconds=clock() - started)
    prompts = prompts or _make_prompts(timed, job)
    texts = [timed.decode(prompt) for prompt in prompts] if timed.decode else []
    for repetition in range(job.warmup + job.repetitions):
        wait_for_turn()
        is_warmup = repetition < job.warmup
        with roctx.profiler_range("warm-up" if is_warmup else "timed run"):
            sample, tokens = timed.run(prompts, _tokenizing_seconds(timed, texts))
        (outcome.warmups if is_warmup else outcome.samples).append(sample)
    wait_for_turn()  # Shutting down must not disturb another arm's last run.
    answer = timed.decode(tokens) if timed.decode else ""
    outcome.peak_host_bytes = peak_resident_bytes()
    if isinstance(timed, TimedGenloop):
        outcome.cache_bytes = timed.cache_bytes
        timed.runtime.close()
    return {"outcome": asdict(outcome), "prompts": prompts, "answer": answer or str(tokens)}


def profile_decoding(job_fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each operator's time per decode step, as measured by onnxruntime's profiler.

    `job_fields` is a `BenchJob` as a dict, and names the model to profile.
    """
    job = BenchJob(**job_fields)
    job = replace(job, generation_length=min(job.generation_length, _PROFILED_TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        timed = TimedGenloop(job, f"{folder}/run")
        parts = _time_by_operator(timed, _make_prompts(timed, job))
    return [{"name": name, "calls": calls, "seconds": seconds} for name, calls, seconds in parts]


def _time_by_operator(
    timed: TimedGenloop, prompts: list[list[int]]
) -> list[tuple[str, float, float]]:
    """Profile one generation, and return (operator, calls, seconds) for an average decode step.

    The operators are sorted slowest first. Two extra rows follow, for the rest of the step's time:
    the gaps between operators, and work outside the ONNX graph, such as sampling.
    """
    sample, _ = timed.run(prompts, None)
    runner = timed.runtime.decoder.runner()
    events = json.loads(Path(runner.session.end_profiling()).read_text("utf-8"))
    timed.runtime.close()
    if not sample.steps:
        return []
    runs_per_step = 1 if timed.runtime.limits.can_batch else len(prompts)
    runs = [event for event in events if event["name"] == "model_run"]
    runs = runs[-len(sample.steps) * runs_per_step :]
    # On a GPU, a node's time is only that of launching its kernels.
    kind = "Kernel" if any(event["cat"] == "Kernel" for event in events) else "Node"
    calls, seconds = Counter[str](), dict[str, float]()
    for event in events:
        if event["cat"] == kind and event["ts"] >= runs[0]["ts"]:
            name = event["args"].get("op_name") or event["name"]
            calls[name] += 1
            seconds[name] = seconds.get(name, 0) + event["dur"] / 1e6
    in_graph, steps = sum(run["dur"] for run in runs) / 1e6, len(sample.steps)
    rows = [(name, calls[name] / steps, seconds[name] / steps) for name in calls]
    return [
        *sorted(rows, key=lambda row: -row[2]),
        ("Between nodes, profiler included", 0, (in_graph - sum(seconds.values())) / steps),
        ("Inputs, sampling and text", 0, (sum(sample.steps) - in_graph) / steps),
    ]


def peak_resident_bytes() -> int:
    """Return this process's peak resident set size, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # getrusage would count the parent's peak too.
        match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(match[1]) << 10 if match else int(psutil.Process().memory_info().rss)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _make_prompts(timed: TimedRuntime, job: BenchJob) -> list[list[int]]:
    length = job.prompt_length
    if timed.encode and not job.random_tokens:
        return [text_prompt(timed.encode, length, job.chat_template)] * job.batch_size
    return [random_prompt(timed.vocab_size, length, row) for row in range(job.batch_size)]


def _tokenizing_seconds(timed: TimedRuntime, texts: list[str]) -> float | None:
    if not timed.encode:
        return None
    started = clock()
    for text in texts:
        timed.encode(text)
    return clock() - started
