"""One measurement, as it is sent to a worker process, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Job:
    runtime: Literal["genloop", "oga"]
    source: str
    load: dict[str, Any]  # Arguments of `genloop.load`.
    batch_size: int = 1
    prompt_length: int = 16  # Of the text. An image's tokens come on top.
    generation_length: int = 256
    max_length: int | None = None  # None keeps the package's.
    repetitions: int = 1
    warmup: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # Of the generation.
    random_tokens: bool = False
    chat_template: str = "{input}"
    reuse_generator: bool = False
    image: str | None = None
    environment: dict[str, str] = field(default_factory=dict)  # Laid over this process's own.

    def load_once_converted(self) -> dict[str, Any]:
        """`load`, for the package that `source` was converted to, which has these in it already."""
        return {k: v for k, v in self.load.items() if k not in ("precision", "adapter")}


@dataclass(frozen=True)
class Sample:
    """One repetition, in seconds. Each time covers the whole batch."""

    tokenize: float | None
    prefill: float  # The vision encoder's time included.
    first_step: float
    steps: list[float]
    wall: float
    encoder: float = 0.0
    drafted: int | None = None  # Tokens, as in `Usage`. None without speculation.
    accepted: int | None = None

    @property
    def first_token(self) -> float:
        return self.prefill + self.first_step


@dataclass
class Outcome:
    """What one process measured."""

    load_seconds: float
    warmups: list[Sample] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None
    cache_bytes: int | None = None

    @property
    def first_use(self) -> Sample:
        """The first run after the load, which is timed only if there is no warm-up."""
        return (self.warmups or self.samples)[0]

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        outcome = cls(**values)
        outcome.warmups = [Sample(**run) for run in values["warmups"]]
        outcome.samples = [Sample(**run) for run in values["samples"]]
        return outcome


@dataclass
class Measurement:
    """A job's processes, one for each round. The first that fails ends it."""

    job: Job
    outcomes: list[Outcome] = field(default_factory=list)
    error: str | None = None
    answer: str = ""  # The last repetition's first, as text or as token ids.
    gpu_memory_source: str | None = None
