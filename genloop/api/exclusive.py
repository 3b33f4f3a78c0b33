"""Keeps two threads from using one generator, which would interleave their tokens."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from genloop_models.errors import BusyError


@contextmanager
def sole_use(lock: threading.Lock) -> Iterator[None]:
    """Hold a generator's lock for a block, or raise `BusyError` if the lock is already held."""
    if not lock.acquire(blocking=False):
        raise BusyError("This generator is in use. Give each thread a generator of its own.")
    try:
        yield
    finally:
        lock.release()
