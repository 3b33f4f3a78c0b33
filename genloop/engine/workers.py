"""A model's background threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# A thread starts only when none is idle. There may be this many so that quick work, such as
# rendering a short prompt, never queues behind slow work.
_MAX_THREADS = 256


class Workers:
    """Runs what must hold up neither a step nor an event loop."""

    def __init__(self) -> None:
        self._pool = _new_pool()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        return self._pool.submit(work)

    def release(self) -> None:
        """Let the threads end once their work is done. Later work starts new ones."""
        self._pool = _new_pool()  # A pool that is dropped ends its threads.


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "genloop")
