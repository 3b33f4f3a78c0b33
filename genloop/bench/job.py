"""One measurement, as it is sent to a worker process, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Job:
    runtime: Literal["genloop", "oga"]
    source: str
    load: dict[str, Any]  # Arguments of `genloop.load`, with a provider that is named.
    batch_size: int = 1
    prompt_length: int = 16
    generation_length: int = 256
    max_length: int | None = None  # None keeps the package's.
    repetitions: int = 1
    warmup: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # Of the generation.
    random_tokens: bool = False
    chat_template: str = "{input}"
    reuse_generator: bool = False
    image: str | None = None
    profile: bool = False


@dataclass(frozen=True)
class Sample:
    """One repetition, in seconds. Each time covers the whole batch."""

    tokenize: float | None
    prefill: float  # The vision encoder's time included.
    first_step: float
    steps: list[float]
    wall: float
    encoder: float = 0.0


@dataclass
class Outcome:
    samples: list[Sample]
    load_seconds: float
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None
    cache_bytes: int | None = None
    tokens: list[int] = field(default_factory=list)  # The last repetition's first answer.
    text: str = ""
    profile: list[tuple[str, float, float]] = field(default_factory=list)  # Part, calls, seconds.
