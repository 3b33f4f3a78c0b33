"""Runs benchmark jobs fairly: in rounds of one process each, with the order reversed each round."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

from genloop.bench import gpu_memory, measuring
from genloop.bench.job import BenchJob, Measurement, Outcome
from genloop.processes.calls import WorkerError, WorkerProcesses

Prompts = list[list[int]]
Round = list[
    tuple[Measurement, BenchJob]
]  # In running order. Each job has this round's repetitions.


def interleave(
    jobs: Sequence[BenchJob],
    rounds: int,
    workers: WorkerProcesses,
    on_round: Callable[[int, list[Measurement]], None] = lambda done, measurements: None,
    resident: bool = False,
) -> list[Measurement]:
    """Measure the jobs in turn, splitting each one's repetitions among `rounds` fresh processes.

    The order A B, B A cancels a steady drift of the machine, and any advantage of going first. With
    `resident`, a round's processes stay loaded and alternate run by run. Each job's `load` must
    name its provider.
    """
    measurements = [Measurement(job) for job in jobs]
    prompts = None
    for number in range(rounds):
        shares = [
            (each, replace(each.job, repetitions=len(range(number, each.job.repetitions, rounds))))
            for each in (reversed(measurements) if number % 2 else measurements)
            if not each.error
        ]
        if not shares:
            break
        if resident:
            _run_by_run(shares, workers)
        else:
            prompts = _process_by_process(shares, workers, prompts)
        on_round(number + 1, measurements)
    return measurements


def _process_by_process(
    shares: Round, workers: WorkerProcesses, prompts: Prompts | None
) -> Prompts | None:
    """Run one benchmark round, with each job's process ending before the next one starts.

    Return the prompts' token ids, so that onnxruntime-genai can be given the same ones as genloop.
    They are `prompts` if given, or else those of the first process that succeeded.
    """
    for measurement, job in shares:
        # The two runtimes' tokenizers can differ, so onnxruntime-genai is given genloop's ids.
        arguments = asdict(job), prompts if job.runtime == "oga" else None
        device_id = job.load.get("device_id", 0)
        try:
            with gpu_memory.metering(job.load["provider"], device_id, job.environment) as meter:
                reply = workers.call(
                    measuring.measure, *arguments, environment=job.environment, meter=meter
                )
        except WorkerError as failure:
            measurement.error = str(failure)
            continue
        outcome = _add(measurement, reply)
        if meter and meter.peak_bytes:
            outcome.peak_device_bytes = meter.peak_bytes
            measurement.gpu_memory_source = meter.source
        prompts = prompts or reply["prompts"]
    return prompts


def _run_by_run(shares: Round, workers: WorkerProcesses) -> None:
    """Run one round with all its processes loaded at once, taking turns at one run each.

    Runs that are compared are then moments apart, which cancels even quick changes in the machine's
    load. GPU memory is not measured, since all the processes share the GPU.
    """
    with ExitStack() as stack:
        running = []
        for measurement, job in shares:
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
                    _add(measurement, ended.value)
                except WorkerError as failure:
                    measurement.error = str(failure)
                running = [entry for entry in running if entry[1] is not call]
            running.reverse()


def _add(measurement: Measurement, reply: dict[str, Any]) -> Outcome:
    """Add a worker's reply to a measurement, and return the reply's outcome."""
    measurement.outcomes.append(Outcome.from_json(reply["outcome"]))
    measurement.answer = reply["answer"]
    return measurement.outcomes[-1]
