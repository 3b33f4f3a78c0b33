"""A server's limits. The command line takes its defaults from here, so this imports little."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = None
    max_batch: int = 16
    max_queue: int = 128
    max_body_bytes: int = 32 << 20
    max_prompt_tokens: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # Of every generation.
