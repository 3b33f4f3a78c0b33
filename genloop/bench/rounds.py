"""Running jobs fairly: in rounds of one process each, with the order reversed every round."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from genloop.bench import measuring
from genloop.bench.job import Job, Measurement, Outcome
from genloop.bench.process import WorkerError, Workers
from genloop.providers import gpu_memory

Prompts = list[list[int]]


def interleave(
    jobs: Sequence[Job],
    rounds: int,
    workers: Workers,
    on_round: Callable[[int, list[Measurement]], None] = lambda done, measurements: None,
) -> list[Measurement]:
    """A job's repetitions are shared among the rounds. Its `load` names a provider.

    The order A B, B A cancels a steady drift of the machine, and any advantage of going first.
    """
    measurements = [Measurement(job) for job in jobs]
    first_prompts = None
    for turn in range(rounds):
        for measurement in reversed(measurements) if turn % 2 else measurements:
            if measurement.error:
                continue
            job = measurement.job
            share = len(range(turn, job.repetitions, rounds))
            # The two runtimes' tokenizers can differ, so onnxruntime-genai is given genloop's ids.
            given = first_prompts if job.runtime == "oga" else None
            try:
                prompts = _run_once(measurement, replace(job, repetitions=share), given, workers)
                first_prompts = first_prompts or prompts
            except WorkerError as failure:
                measurement.error = str(failure)
        on_round(turn + 1, measurements)
        if all(measurement.error for measurement in measurements):
            break
    return measurements


def _run_once(
    measurement: Measurement, job: Job, prompts: Prompts | None, workers: Workers
) -> Prompts:
    """Adds a process's outcome to the measurement, and returns the prompts that it used."""
    device_id = job.load.get("device_id", 0)
    with gpu_memory.metering(job.load["provider"], device_id, job.environment) as meter:
        reply = workers.call(
            measuring.measure, asdict(job), prompts, environment=job.environment, meter=meter
        )
    outcome = Outcome.from_json(reply["outcome"])
    if meter and meter.peak_bytes:
        outcome.peak_device_bytes = meter.peak_bytes
        measurement.gpu_memory_source = meter.source
    measurement.outcomes.append(outcome)
    measurement.answer = reply["answer"]
    return list(reply["prompts"])
