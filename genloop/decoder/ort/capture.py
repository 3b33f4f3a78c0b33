"""Graph capture: replaying a recorded step, whose cost is no longer launching its nodes."""

import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Generic, Protocol, TypeVar

import onnxruntime as ort

from genloop.providers.table import Capture
from genloop_kv import Block

logger = logging.getLogger("genloop")

_UNCAPTURED = -1
_PATIENCE = 0.05  # Seconds that a capture waits for another model's step to end.


class _Bound(Protocol):
    io: ort.IOBinding


B = TypeVar("B", bound=_Bound)  # A kind of binding.


def run_options(graph_id: int = _UNCAPTURED) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class DeviceUsers:
    """The process's models, none of which may use a device while another captures.

    onnxruntime captures in CUDA's global mode, where an allocation or a wait by any other thread
    fails, and spoils the capture too. Capturing only saves time, so it is put off while the others
    are busy. That way no two models can wait for each other.
    """

    def __init__(self) -> None:
        self._changing = threading.Lock()  # A capture holds it throughout.
        self._locks = weakref.WeakSet[threading.RLock]()
        self._loading: list[int] = []  # Threads.

    def add(self, lock: threading.RLock) -> None:
        """Add a model, by the lock that it holds whenever it uses its device."""
        with self._changing:
            self._locks.add(lock)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A model that is being loaded uses its device before it has a lock."""
        thread = threading.get_ident()
        with self._changing:
            self._loading.append(thread)
        try:
            yield
        finally:
            self._loading.remove(thread)

    @contextmanager
    def excluded(self) -> Iterator[bool]:
        """Keep every other thread's models off their devices. Yields whether that succeeded."""
        with ExitStack() as held:

            def take(lock: "threading.Lock | threading.RLock", seconds: float) -> bool:
                if is_taken := lock.acquire(timeout=seconds):
                    held.callback(lock.release)
                return is_taken

            is_alone = (
                take(self._changing, 0)
                and set(self._loading) <= {threading.get_ident()}
                and all(take(lock, _PATIENCE) for lock in list(self._locks))
            )
            if not is_alone:
                held.close()
            yield is_alone


DEVICE_USERS = DeviceUsers()


class CapturedStep(Generic[B]):
    def __init__(self, graph_id: int, binding: B, blocks: Sequence[Block]) -> None:
        self.graph_id, self.binding = graph_id, binding
        self.options = run_options(graph_id)
        self.is_new = True  # onnxruntime captures it within its first run.
        self.blocks = [weakref.ref(block) for block in blocks]


class CapturedSteps(Generic[B]):
    """Keyed by buffer addresses and shapes, so any sequence that gets those buffers replays."""

    def __init__(self, session: ort.InferenceSession, capture: Capture) -> None:
        self._session, self._capture = session, capture
        self._steps: OrderedDict[Hashable, CapturedStep[B]] = OrderedDict()
        self._ids = count(1)
        self._worker = ThreadPoolExecutor(1, "genloop-replay")

    def __len__(self) -> int:
        return len(self._steps)

    def find(self, key: Hashable) -> CapturedStep[B] | None:
        # Where graphs can be released they hold their buffers, and a handle may be reissued.
        for stale, step in list(self._steps.items()) if self._capture.releases else ():
            if any(block() is None for block in step.blocks):
                self._release(stale)
        found = self._steps.get((key, self._delegates()))
        if found:
            self._steps.move_to_end((key, self._delegates()))
        return found

    def make_room(self) -> bool:
        if len(self._steps) >= self._capture.limit and self._capture.releases:
            self._release(next(iter(self._steps)))
        return len(self._steps) < self._capture.limit

    def add(self, key: Hashable, binding: B, blocks: Sequence[Block]) -> CapturedStep[B]:
        step = self._steps[key, self._delegates()] = CapturedStep(next(self._ids), binding, blocks)
        return step

    def run(self, step: CapturedStep[B]) -> None:
        """Replay the step, or capture it, or else run it uncaptured for now."""
        if not step.is_new:
            self._run(step, step.options)
            return
        with DEVICE_USERS.excluded() as is_alone:
            if is_alone:
                self._capture_now(step)
                return
        self._run(step, run_options())

    def close(self) -> None:
        for key in list(self._steps) if self._capture.releases else ():
            self._release(key)
        self._steps.clear()
        self._worker.shutdown()

    def _capture_now(self, step: CapturedStep[B]) -> None:
        try:
            self._run(step, step.options)
        except Exception as cause:
            # A thread that holds no lock can still spoil a capture, as by freeing a buffer.
            self._run(step, uncaptured := run_options())
            logger.info("A step could not be captured, and runs more slowly. %s", cause)
            step.options = uncaptured
        step.is_new = False

    def _run(self, step: CapturedStep[B], options: ort.RunOptions) -> None:
        run = self._session.run_with_iobinding
        if self._delegates():
            self._worker.submit(run, step.binding.io, options).result()
        else:
            run(step.binding.io, options)

    def _delegates(self) -> bool:
        """Threads come and go; all but the main one replay through one that stays."""
        return (
            self._capture.per_thread and threading.current_thread() is not threading.main_thread()
        )

    def _release(self, key: Hashable) -> None:
        if not (step := self._steps.pop(key)).is_new:
            self._session.release_captured_graph(step.graph_id)
