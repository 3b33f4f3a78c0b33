"""Coping with files that a program has open, which Windows refuses to delete, rename or replace."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from genloop_models.errors import GenloopError

T = TypeVar("T")

# How long to wait for a virus scanner or an indexer to close a file.
RETRY_SECONDS = 3.0
# ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and ERROR_LOCK_VIOLATION.
_WINDOWS_CODES = (5, 32, 33)


def is_in_use(error: OSError) -> bool:
    """Return whether `error` is one that Windows raises when a program has the file open.

    False positives are possible: "access denied", for example, can also mean a lack of permission.
    """
    return getattr(error, "winerror", None) in _WINDOWS_CODES


def retry_while_in_use(action: Callable[[], T], timeout: float | None = None) -> T:
    """Call `action`, retrying while Windows reports that another program has a file open.

    The retries stop after `timeout` seconds, which defaults to `RETRY_SECONDS`.
    """
    deadline = time.monotonic() + (RETRY_SECONDS if timeout is None else timeout)
    while True:
        try:
            return action()
        except OSError as error:
            if not is_in_use(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def require_deletable(paths: Iterable[Path]) -> None:
    """Raise GenloopError unless these files and folders can all be deleted. Delete nothing."""
    for top in paths:
        for path in (top, *(() if top.is_symlink() else top.rglob("*"))):
            with suppress(FileNotFoundError):
                _require_deletable(path)


def _require_deletable(path: Path) -> None:
    if path.parent.exists() and not os.access(path.parent, os.W_OK):
        raise GenloopError(f"{path} cannot be deleted, as you may not write to its folder.")
    if path.is_dir():
        return
    try:
        # Renaming a file to its own name does nothing, but Windows checks it as it does a deletion.
        retry_while_in_use(lambda: path.replace(path))
    except PermissionError as cause:
        raise GenloopError(
            f"{path} cannot be deleted: {str(cause.strerror).rstrip('.')}. Close any program "
            "that has the model loaded, and try again."
        ) from None
