"""Running jobs fairly: each in its own process, interleaved, with their order reversed."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from genloop.bench.job import Job, Outcome, Sample
from genloop.providers import cuda_driver
from genloop_models.errors import GenloopError

_POLL_SECONDS = 0.02


def compare(jobs: Sequence[Job], rounds: int = 2) -> list[Outcome]:
    """One outcome per job. Every job is given the prompts of the first."""
    rounds = min(rounds, *(job.repetitions for job in jobs)) if len(jobs) > 1 else 1
    outcomes: dict[int, Outcome] = {}
    prompts = None
    for turn in range(rounds):
        for index in range(len(jobs))[:: -1 if turn % 2 else 1]:
            job = jobs[index]
            share = len(range(turn, job.repetitions, rounds))
            job = replace(job, repetitions=share, profile=job.profile and turn == 0)
            outcome, prompts = _run(job, prompts)
            outcomes[index] = _merged(outcomes[index], outcome) if turn else outcome
    return [outcomes[index] for index in range(len(jobs))]


def _merged(first: Outcome, second: Outcome) -> Outcome:
    device_peaks = filter(None, (first.peak_device_bytes, second.peak_device_bytes))
    return replace(
        first,
        samples=first.samples + second.samples,
        load_seconds=min(first.load_seconds, second.load_seconds),
        peak_host_bytes=max(first.peak_host_bytes, second.peak_host_bytes),
        peak_device_bytes=max(device_peaks, default=None),
    )


def run_watched(command: Sequence[str], load: Mapping[str, Any]) -> tuple[int, int | None]:
    """A process's exit status, and the most device memory that it took, where that is known."""

    def free() -> int | None:
        is_nvidia = load["provider"] == "cuda"
        return cuda_driver.context(load.get("device_id", 0)).free_bytes() if is_nvidia else None

    before = least = free()
    with subprocess.Popen(command) as worker:
        while worker.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_POLL_SECONDS if least else None)
            least = least and min(least, free() or least)
    return worker.returncode, before - least if before and least else None


def _run(job: Job, prompts: list[list[int]] | None) -> tuple[Outcome, list[list[int]]]:
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "job.json")
        exchange.write_text(json.dumps({"job": asdict(job), "prompts": prompts}), "utf-8")
        command = [sys.executable, "-P", "-m", "genloop.bench.worker", str(exchange)]
        status, peak_device_bytes = run_watched(command, job.load)
        reply = json.loads(exchange.read_text("utf-8"))
    if "outcome" not in reply:
        ended = f"The {job.runtime} process ended with status {status}. Is memory short?"
        raise GenloopError(reply.get("error", ended))
    outcome = Outcome(**reply["outcome"])
    outcome.samples = [Sample(**sample) for sample in reply["outcome"]["samples"]]
    outcome.peak_device_bytes = peak_device_bytes
    return outcome, reply["prompts"]
