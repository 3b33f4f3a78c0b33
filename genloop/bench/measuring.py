"""What a worker process does for one round of a job. Arguments and results are JSON values."""

import re
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from genloop.bench import profile, roctx
from genloop.bench.job import Job, Outcome
from genloop.bench.runtimes import TimedGenloop, TimedOga, TimedRuntime, clock
from genloop.processes.calls import wait_for_turn
from genloop.text.passage import random_prompt, text_prompt

_PROFILED_TOKENS = 33


def measure(settings: dict[str, Any], prompts: list[list[int]] | None) -> dict[str, Any]:
    """`prompts` are those of another job, for a runtime that must get the same ids."""
    job, started = Job(**settings), clock()
    timed: TimedRuntime = TimedGenloop(job) if job.runtime == "genloop" else TimedOga(job)
    outcome = Outcome(load_seconds=clock() - started)
    prompts = prompts or _prompts(timed, job)
    texts = [timed.decode(prompt) for prompt in prompts] if timed.decode else []
    for repetition in range(job.warmup + job.repetitions):
        wait_for_turn()
        is_warmup = repetition < job.warmup
        with roctx.marked("warm-up" if is_warmup else "timed run"):
            sample, tokens = timed.run(prompts, _tokenizing_seconds(timed, texts))
        (outcome.warmups if is_warmup else outcome.samples).append(sample)
    wait_for_turn()  # Or shutting down would disturb the last run of another arm.
    answer = timed.decode(tokens) if timed.decode else ""
    outcome.peak_host_bytes = peak_resident_bytes()
    if isinstance(timed, TimedGenloop):
        outcome.cache_bytes = timed.cache_bytes
        timed.runtime.close()
    return {"outcome": asdict(outcome), "prompts": prompts, "answer": answer or str(tokens)}


def profile_decoding(settings: dict[str, Any]) -> list[dict[str, Any]]:
    job = Job(**settings)
    job = replace(job, generation_length=min(job.generation_length, _PROFILED_TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        timed = TimedGenloop(job, f"{folder}/run")
        parts = profile.decode_steps(timed, _prompts(timed, job))
    return [{"name": name, "calls": calls, "seconds": seconds} for name, calls, seconds in parts]


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # getrusage would count the parent's peak too.
        match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(match[1]) << 10 if match else int(psutil.Process().memory_info().rss)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _prompts(timed: TimedRuntime, job: Job) -> list[list[int]]:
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
