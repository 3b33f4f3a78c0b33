"""Defines the benchmark settings that a worker process receives, and the times that it returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self


@dataclass(frozen=True)
class BenchJob:
    """The settings of one benchmark measurement: what to load, what to generate and how often."""

    runtime: Literal["genloop", "oga"]
    source: str
    load: dict[str, Any]  # Arguments of `genloop.load`.
    batch_size: int = 1
    prompt_length: int = 16  # Text tokens only. An image's tokens come on top.
    generation_length: int = 256
    max_length: int | None = None  # None keeps the limit in the model's config.
    repetitions: int = 1
    warmup: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # Generation options.
    random_tokens: bool = False
    chat_template: str = "{input}"
    reuse_generator: bool = False
    image: str | None = None
    environment: dict[str, str] = field(default_factory=dict)  # Extra variables for the worker.

    def converted_load_args(self) -> dict[str, Any]:
        """Return the arguments for loading the model after it has been converted.

        They leave out `precision` and `adapter`, which conversion builds into the ONNX files.
        """
        return {k: v for k, v in self.load.items() if k not in ("precision", "adapter")}


@dataclass(frozen=True)
class RunTimes:
    """The times of one benchmark run, in seconds. Each time covers the whole batch."""

    tokenize: float | None
    prefill: float  # Includes the vision encoder's time.
    first_step: float
    steps: list[float]
    wall: float
    encoder: float = 0.0
    drafted: int | None = None  # Draft tokens, as in `Usage`. None without speculation.
    accepted: int | None = None

    @property
    def first_token(self) -> float:
        return self.prefill + self.first_step


@dataclass
class WorkerResult:
    """The times and peak memory that one worker process measured."""

    load_seconds: float
    warmups: list[RunTimes] = field(default_factory=list)
    samples: list[RunTimes] = field(default_factory=list)
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None
    cache_bytes: int | None = None

    @property
    def first_use(self) -> RunTimes:
        """Return the times of the first run after loading, even if that run was a warm-up."""
        return (self.warmups or self.samples)[0]

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        outcome = cls(**values)
        outcome.warmups = [RunTimes(**run) for run in values["warmups"]]
        outcome.samples = [RunTimes(**run) for run in values["samples"]]
        return outcome


@dataclass
class Measurement:
    """The results of a `BenchJob`, with one `WorkerResult` for each worker process that ran it.

    Once a process fails, `error` is set and no more processes are started.
    """

    job: BenchJob
    outcomes: list[WorkerResult] = field(default_factory=list)
    error: str | None = None
    answer: str = ""  # The first completion in the last run's batch, as text or as token ids.
    gpu_memory_source: str | None = None
