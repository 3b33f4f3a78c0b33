"""Interleaves the configurations of a benchmark, so that they are compared fairly.

The timed runs are split into rounds. Each round gives every configuration a new process, and
reverses the order of the previous round.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

from genloop.bench import gpu_memory, measuring
from genloop.bench.job import BenchJob, Measurement, WorkerResult
from genloop.processes.calls import WorkerError, WorkerProcesses

Prompts = list[list[int]]
# Each job to run in a round, in order, with the `Measurement` that collects its results.
Round = list[tuple[Measurement, BenchJob]]


def run_interleaved(
    jobs: Sequence[BenchJob],
    num_rounds: int,
    workers: WorkerProcesses,
    on_round: Callable[[int, list[Measurement]], None] = lambda done, measurements: None,
    resident: bool = False,
) -> list[Measurement]:
    """Measure several benchmark configurations (`jobs`) in alternating order.

    Each job's timed runs are split among `num_rounds` rounds, and each round starts a new process
    for each job. The order reverses every round (A B, then B A), to cancel any steady drift in the
    machine's speed and any advantage of going first. Every job must set `load["provider"]`.

    Normally one process ends before the next starts. With `resident`, a round's processes all keep
    their models loaded, and take turns to do one run each.

    After each round, `on_round` receives the number of finished rounds and the measurements so far.
    """
    measurements = [Measurement(job) for job in jobs]
    prompts = None
    for number in range(num_rounds):
        round_jobs = [
            (m, replace(m.job, repetitions=len(range(number, m.job.repetitions, num_rounds))))
            for m in (reversed(measurements) if number % 2 else measurements)
            if not m.error
        ]
        if not round_jobs:
            break
        if resident:
            _run_resident_round(round_jobs, workers)
        else:
            prompts = _run_sequential_round(round_jobs, workers, prompts)
        on_round(number + 1, measurements)
    return measurements


def _run_sequential_round(
    round_jobs: Round, workers: WorkerProcesses, prompts: Prompts | None
) -> Prompts | None:
    """Run one round of a benchmark: each job in its own process, one after another.

    `prompts` carries the prompts' token ids from round to round. Pass None in the first round, and
    the previous round's return value after that.
    """
    for measurement, job in round_jobs:
        # genloop and onnxruntime-genai ("oga") may tokenize the same text differently. For a fair
        # comparison, onnxruntime-genai is given the token ids of the first job that succeeded.
        arguments = asdict(job), prompts if job.runtime == "oga" else None
        device_id = job.load.get("device_id", 0)
        try:
            with gpu_memory.open_meter(job.load["provider"], device_id, job.environment) as meter:
                reply = workers.call(
                    measuring.measure, *arguments, environment=job.environment, meter=meter
                )
        except WorkerError as failure:
            measurement.error = str(failure)
            continue
        outcome = _record_reply(measurement, reply)
        if meter and meter.peak_bytes:
            outcome.peak_device_bytes = meter.peak_bytes
            measurement.gpu_memory_source = meter.description
        prompts = prompts or reply["prompts"]
    return prompts


def _run_resident_round(round_jobs: Round, workers: WorkerProcesses) -> None:
    """Run one round of a benchmark, with every job's model loaded at the same time.

    Each job has its own process, and the processes take turns to do one run each. Runs that will be
    compared are thus only moments apart, and see nearly the same background activity. GPU memory is
    not measured, since all the processes share the GPU.
    """
    with ExitStack() as stack:
        running = []
        for measurement, job in round_jobs:
            call = workers.call_in_turns(
                measuring.measure, asdict(job), None, environment=job.environment
            )
            running.append((measurement, stack.enter_context(closing(call))))
        while running:
            for measurement, call in running.copy():
                try:
                    next(call)
                    continue
                except StopIteration as ended:
                    _record_reply(measurement, ended.value)
                except WorkerError as failure:
                    measurement.error = str(failure)
                running = [entry for entry in running if entry[1] is not call]
            running.reverse()


def _record_reply(measurement: Measurement, reply: dict[str, Any]) -> WorkerResult:
    """Store a worker process's reply in `measurement`, and return its times and memory use."""
    measurement.outcomes.append(WorkerResult.from_json(reply["outcome"]))
    measurement.answer = reply["answer"]
    return measurement.outcomes[-1]
