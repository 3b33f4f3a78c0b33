"""Implements onnxruntime-genai's logging functions with the `genloop` logger."""

import logging
from collections.abc import Callable
from typing import Any

from genloop_models.errors import ArgumentError

logger = logging.getLogger("genloop")


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: Callable[[str], object]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        self._callback(f"{self.format(record)}\n")


_handlers: list[logging.Handler] = []  # At most one: a file and a callback replace each other.


def set_log_options(enabled: bool = False, filename: str | None = None, **details: Any) -> None:
    """Turn debug logging on or off.

    `filename` sends the log to a file. `details` is ignored, since genloop lacks
    onnxruntime-genai's log categories.
    """
    if filename is not None:
        try:
            _set_handler(logging.FileHandler(filename, "w", "utf-8") if filename else None)
        except OSError as cause:
            raise ArgumentError(f"The log file cannot be written: {cause}") from None
    if enabled or not filename:  # Naming a file alone leaves the log on.
        logger.setLevel(logging.DEBUG if enabled else logging.NOTSET)


def set_log_callback(callback: Callable[[str], object] | None) -> None:
    _set_handler(_CallbackHandler(callback) if callback else None)


def _set_handler(handler: logging.Handler | None) -> None:
    while _handlers:
        logger.removeHandler(previous := _handlers.pop())
        previous.close()
    if handler:
        _handlers.append(handler)
        logger.addHandler(handler)
