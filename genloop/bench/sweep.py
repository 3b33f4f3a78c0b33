"""Runs a benchmark over every combination of arm and shape.

An arm is a configuration to measure. A shape is a batch size, a prompt length and a generation
length. Each combination produces one record of results.
"""

import os
import statistics
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import psutil

from genloop.bench import columns, measuring
from genloop.bench.first_load import ResolvedModel, first_load
from genloop.bench.job import BenchJob, Measurement
from genloop.bench.records import FORMAT_VERSION, Record, metric_key
from genloop.bench.rounds import run_interleaved
from genloop.bench.variables import provider_variables
from genloop.processes.calls import WorkerError, WorkerProcesses
from genloop_models.errors import ArgumentError, warn


class RowShape(NamedTuple):
    """The batch size and sequence lengths for one row of benchmark results."""

    batch_size: int
    prompt_length: int
    generation_length: int
    max_length: int | None

    def __str__(self) -> str:
        return f"batch {self[0]}, prompt {self[1]:,}, {self[2]:,} new tokens"


@dataclass(frozen=True)
class Arm:
    """One named configuration that a benchmark measures.

    `job` is a template. It is copied for each batch size, prompt length and generation length to be
    measured.
    """

    name: str
    job: BenchJob
    model_label: str
    precision_label: str | None = None


@dataclass(frozen=True)
class PreparedArm:
    """An arm (benchmark configuration), with the execution provider and model files to use."""

    arm: Arm
    resolved: ResolvedModel

    def make_job(self, shape: RowShape) -> BenchJob:
        """Return a job that benchmarks this model at the batch size and lengths in `shape`."""
        job, found = self.arm.job, self.resolved
        # Both runtimes get the very same files, provider and threads.
        load = job.converted_load_args()
        load["provider"] = found.provider
        load.setdefault("threads", psutil.cpu_count(logical=False) or 1)
        source = found.folder if job.runtime == "oga" else found.source
        return replace(job, source=source, load=load, **shape._asdict())

    def why_too_long(self, shape: RowShape) -> str | None:
        """Return an error message if the prompt and completion exceed the context, else None."""
        prompt = shape.prompt_length + self.resolved.image_tokens
        if prompt + shape.generation_length <= self.resolved.context_length:
            return None
        image = f", {self.resolved.image_tokens:,} of them the image's," * bool(self.arm.job.image)
        return (
            f"{prompt:,} prompt tokens{image} and {shape.generation_length:,} new ones exceed the "
            f"model's context of {self.resolved.context_length:,}."
        )


def sampling_options(top_k: int, top_p: float) -> dict[str, Any]:
    """Return generation options that match the sampling of onnxruntime-genai's benchmark_e2e.py.

    These options override the model's defaults.
    """
    samples = top_k != 1 or 0 < top_p < 1
    return {
        "temperature": float(samples),
        "top_k": top_k,
        "top_p": top_p or 1.0,
        "seed": 0,
        "repetition_penalty": 1.0,
    }


def prepare_arm(arm: Arm, workers: WorkerProcesses) -> PreparedArm:
    """Prepare a benchmark configuration by loading its model once in a worker process.

    The load downloads and converts the model if necessary.
    """
    found = workers.call(first_load, asdict(arm.job), environment=arm.job.environment)
    return PreparedArm(arm, ResolvedModel(**found))


def make_oga_baseline(genloop_arm: PreparedArm) -> PreparedArm:
    """Return a baseline configuration that runs onnxruntime-genai in place of genloop.

    The baseline uses the same model files, device and thread count as `genloop_arm`.
    """
    arm, job, resolved = genloop_arm.arm, genloop_arm.arm.job, genloop_arm.resolved
    load = {name: value for name, value in job.load.items() if name in ("threads", "ep_library")}
    options = {name: job.options[name] for name in ("temperature", "top_k", "top_p")}
    arm = replace(arm, name="oga", job=replace(job, runtime="oga", load=load, options=options))
    own = {"first_load_s": None, "environment": provider_variables(os.environ | job.environment)}
    return PreparedArm(arm, replace(resolved, identity=resolved.identity | own))


@dataclass(frozen=True)
class Sweep:
    """A benchmark that measures every arm at every shape.

    An arm is a configuration to measure. A shape is a batch size, a prompt length and a generation
    length.
    """

    arms: Sequence[PreparedArm]
    shapes: Sequence[RowShape]
    num_rounds: int
    aggregation: str
    workers: WorkerProcesses
    log: Callable[[str], None]
    should_profile: bool = False
    should_log_answers: bool = False
    resident: bool = False  # Whether a round's processes are loaded together.

    def run(self) -> Iterator[list[Record]]:
        """Run the benchmark, yielding a list of records for each entry of `shapes`.

        Each list has one record for each arm (configuration). An arm that failed gets a record with
        its error.
        """
        self._check_lengths()
        run = {
            "id": uuid.uuid4().hex,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "rows": len(self.shapes),
        }
        for number, shape in enumerate(self.shapes, 1):
            self.log(f"Row {number} of {len(self.shapes)}: {shape}")
            jobs = [prepared.make_job(shape) for prepared in self.arms]
            measurements = run_interleaved(
                jobs, self.num_rounds, self.workers, self._log_round, self.resident
            )
            records = []
            for prepared, measurement in zip(self.arms, measurements, strict=True):
                if measurement.error:
                    self.log(f"  {prepared.arm.name} failed. {measurement.error}")
                elif self.should_log_answers:
                    self.log(f"{prepared.arm.name}: {measurement.answer}")
                records.append(self._make_record(prepared, measurement, run))
            yield records

    def _check_lengths(self) -> None:
        for prepared in self.arms:
            for shape in self.shapes:
                if reason := prepared.why_too_long(shape):
                    where = f"In {prepared.arm.name}, " if len(self.arms) > 1 else ""
                    raise ArgumentError(f"{where}{reason} Shorten -l or -g.")

    def _log_round(self, rounds_done: int, measurements: list[Measurement]) -> None:
        """Show each configuration's time per token in the benchmark round that has just ended."""
        figures = []
        for prepared, measurement in zip(self.arms, measurements, strict=True):
            if not measurement.error:
                samples = measurement.outcomes[-1].samples
                times = [step for sample in samples for step in sample.steps]
                seconds = statistics.fmean(times or [sample.first_token for sample in samples])
                figures.append(f"{prepared.arm.name} {seconds * 1000:.4g}")
        if figures:
            self.log(
                f"  Round {rounds_done} of {self.num_rounds}, ms per token: {', '.join(figures)}"
            )

    def _make_record(
        self, prepared_arm: PreparedArm, measurement: Measurement, run_info: dict[str, Any]
    ) -> Record:
        arm, job, identity = prepared_arm.arm, measurement.job, prepared_arm.resolved.identity
        aggregate = columns.AGGREGATES[self.aggregation]
        row = columns.result_row(measurement, aggregate, prepared_arm.resolved.image_tokens)
        config = {
            "arm": arm.name,
            "model_name": arm.model_label,
            "precision": arm.precision_label or identity["precision"],
            "aggregation": self.aggregation,
            "warmup_runs": job.warmup,
            "measured_runs": job.repetitions,
            "rounds": self.num_rounds,
            "resident": self.resident,
            "ep_library": None,
            **job.load,
            **{name: value for name, value in arm.job.load.items() if name == "adapter"},
            "options": job.options,
            "environment": job.environment,
            "random_tokens": job.random_tokens,
            "chat_template": job.chat_template,
            "reuse_generator": job.reuse_generator,
            "image": job.image,
        }
        return {
            "format_version": FORMAT_VERSION,
            "config": config,
            "metadata": identity
            | {"gpu_memory_source": measurement.gpu_memory_source, "run": run_info},
            "metrics": {metric_key(column): value for column, value in row.items()},
            "error": measurement.error,
            "profile": self._profile(measurement),
            "processes": [asdict(outcome) for outcome in measurement.outcomes],
        }

    def _profile(self, measurement: Measurement) -> list[dict[str, Any]] | None:
        """Rerun a measurement's job under a profiler, and return each operator's time per step.

        Only decode steps are counted. The job gets a new process, so that the profiler's overhead
        stays out of the benchmark's results. Return None if profiling is off, if the runtime is not
        genloop, or if either run failed.
        """
        job = measurement.job
        if not self.should_profile or measurement.error or job.runtime != "genloop":
            return None
        try:
            call = self.workers.call
            return list(call(measuring.profile_decoding, asdict(job), environment=job.environment))
        except WorkerError as failure:
            warn(f"The row was measured, but not profiled. {failure}")
            return None
