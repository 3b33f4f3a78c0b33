"""Refusing a second user, where waiting would interleave two callers' tokens."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from genloop_models.errors import BusyError


@contextmanager
def sole_use(lock: threading.Lock) -> Iterator[None]:
    if not lock.acquire(blocking=False):
        raise BusyError("This generator is in use. Give each thread a generator of its own.")
    try:
        yield
    finally:
        lock.release()
