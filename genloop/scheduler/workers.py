"""A model's background threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar, get_args

T = TypeVar("T")
# The kinds of work that can take much time and memory. Each kind runs on one thread.
Lane = Literal["bodies", "grammars", "media", "steps"]

# A thread starts only when none is idle. There may be this many so that quick work, such as
# rendering a short prompt, never queues behind slow work.
_MAX_THREADS = 256


class WorkerThreads:
    """Thread pools for tasks that must not block a model step or an event loop.

    Light tasks share one large pool. Each kind of heavy task, such as compiling grammars or
    decoding images, queues for a single thread of its own (a "lane"), so that a flood of such
    tasks cannot take over the machine.
    """

    def __init__(self) -> None:
        self._pools = _new_pools()

    def submit(self, function: Callable[[], T], lane: Lane | None = None) -> Future[T]:
        return self._pools[lane].submit(function)

    def release(self) -> None:
        """Let the threads end once their work is done. Later work starts new ones."""
        self._pools = _new_pools()  # A pool that is dropped ends its threads.


def _new_pools() -> dict[Lane | None, ThreadPoolExecutor]:
    # Many threads behind a lock would cost more memory: the allocator keeps freed memory for each.
    pools = {lane: ThreadPoolExecutor(1, f"genloop-{lane}") for lane in get_args(Lane)}
    return pools | {None: ThreadPoolExecutor(_MAX_THREADS, "genloop")}
