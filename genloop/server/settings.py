"""The server's settings.

The CLI imports this module for the default values, so the module avoids heavy imports.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ServerSettings:
    """A server's model name, API key, limits and timeouts."""

    name: str
    api_key: str | None = None
    max_batch: int = 16
    max_queue: int = 128
    max_body_bytes: int = 32 << 20
    max_prompt_tokens: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # Defaults for every generation.
    body_timeout: float = 20.0  # Seconds for each 64 KiB of a request's body.
    reply_timeout: float = 300.0  # Seconds for which a client may leave its reply unread.
    heartbeat_interval: float = 3.0  # The most seconds for which a stream goes without an event.
    shutdown_timeout: float = 30.0  # Seconds that running requests get to finish at shutdown.
    is_loopback: bool = False  # Whether only this machine can connect.
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
