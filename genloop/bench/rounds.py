"""Running jobs fairly: in rounds of one process each, with the order reversed every round."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

from genloop.bench import gpu_memory, measuring
from genloop.bench.job import Job, Measurement, Outcome
from genloop.processes.calls import WorkerError, WorkerProcesses

Prompts = list[list[int]]
Round = list[tuple[Measurement, Job]]  # In order, each with its share of the repetitions.


def interleave(
    jobs: Sequence[Job],
    rounds: int,
    workers: WorkerProcesses,
    on_round: Callable[[int, list[Measurement]], None] = lambda done, measurements: None,
    resident: bool = False,
) -> list[Measurement]:
    """A job's repetitions are shared among the rounds. Its `load` names a provider.

    The order A B, B A cancels a steady drift of the machine, and any advantage of going first.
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
    """Returns the prompts of the first process that there was."""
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
    """The processes stay loaded together, and only one works at a time.

    Runs that are compared are then moments apart, which cancels even a quickly changing machine.
    The GPU's memory is not read, since it holds them all.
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
    measurement.outcomes.append(Outcome.from_json(reply["outcome"]))
    measurement.answer = reply["answer"]
    return measurement.outcomes[-1]
