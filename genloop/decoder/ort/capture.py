"""GPU graph capture, which records a step's kernel launches for replay in a single call."""

import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Generic, Protocol, TypeVar

import onnxruntime as ort

from genloop.providers.device import Device, SessionConfig
from genloop.providers.memory import DeviceTensor
from genloop.providers.table import CaptureSettings
from genloop_kv import Block
from genloop_models.errors import ProviderError, warn
from genloop_models.package.weights import SerialisedGraph

logger = logging.getLogger("genloop")

_UNCAPTURED = -1
_LOCK_WAIT_SECONDS = 0.05  # How long a capture waits for another model's step to end.


class _HasIoBinding(Protocol):
    io: ort.IOBinding


B = TypeVar("B", bound=_HasIoBinding)  # A kind of binding.


def run_options(graph_id: int = _UNCAPTURED) -> ort.RunOptions:
    """Return onnxruntime run options that select a GPU graph, such as a CUDA graph, by its id.

    An id's first run captures the graph, and later runs replay it. The default id does neither.
    """
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class CaptureGuard:
    """Keeps the other models in this process off the GPU while one model captures a GPU graph.

    onnxruntime captures in CUDA's global mode, where an allocation or a synchronization by any
    other thread fails and spoils the capture.

    A model that wants to capture waits only briefly for the others, since two models that waited
    for each other would deadlock. If another model is still busy, the step runs without capture.
    """

    def __init__(self) -> None:
        self._registry_lock = threading.Lock()  # A capture holds it throughout.
        self._model_locks = weakref.WeakSet[threading.RLock]()
        self._loading: list[int] = []  # Threads loading a model, whose lock is not yet registered.

    def register(self, lock: threading.RLock) -> None:
        """Register a model's lock. While a thread holds the lock, no other thread can capture."""
        with self._registry_lock:
            self._model_locks.add(lock)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Keep other threads from capturing GPU graphs while this thread loads a model.

        Loading allocates GPU memory, and CUDA fails an allocation during another thread's capture.
        """
        thread = threading.get_ident()
        with self._registry_lock:
            self._loading.append(thread)
        try:
            yield
        finally:
            self._loading.remove(thread)

    @contextmanager
    def try_lock_all(self) -> Iterator[bool]:
        """Try to keep this process's other models off the GPU, and yield whether that succeeded.

        Capture a GPU graph only on success, because another thread's CUDA calls can spoil it.
        """
        with ExitStack() as held:

            def take(lock: "threading.Lock | threading.RLock", seconds: float) -> bool:
                if is_taken := lock.acquire(timeout=seconds):
                    held.callback(lock.release)
                return is_taken

            is_alone = (
                take(self._registry_lock, 0)
                and set(self._loading) <= {threading.get_ident()}
                and all(take(lock, _LOCK_WAIT_SECONDS) for lock in list(self._model_locks))
            )
            if not is_alone:
                held.close()
            yield is_alone


CAPTURE_GUARD = CaptureGuard()


class CapturedStep(Generic[B]):
    """An onnxruntime I/O binding, paired with the id of its captured GPU graph."""

    def __init__(self, graph_id: int, binding: B, blocks: Sequence[Block]) -> None:
        self.graph_id, self.binding = graph_id, binding
        self.options = run_options(graph_id)
        self.needs_capture = True  # onnxruntime captures it within its first run.
        self.blocks = [weakref.ref(block) for block in blocks]


class CapturedStepCache(Generic[B]):
    """An LRU cache of one session's captured GPU graphs.

    The key is a step's tensor shapes and buffer addresses. A new sequence that reuses an earlier
    sequence's KV cache buffers can therefore reuse its graphs too.
    """

    def __init__(self, session: ort.InferenceSession, settings: CaptureSettings) -> None:
        self._session, self._settings = session, settings
        self._steps: OrderedDict[Hashable, CapturedStep[B]] = OrderedDict()
        self._ids = count(1)
        self._worker = ThreadPoolExecutor(1, "genloop-replay")

    def __len__(self) -> int:
        return len(self._steps)

    def find(self, key: Hashable) -> CapturedStep[B] | None:
        """Return the GPU graph for `key` (a step's shapes and addresses), or None if uncached."""
        # Release the graphs whose cache blocks are gone. They would keep the buffers allocated, and
        # a new block may get the same handle.
        for stale, step in list(self._steps.items()) if self._settings.can_release else ():
            if any(block() is None for block in step.blocks):
                self._release(stale)
        # Where graphs are tied to a thread, the main thread and the worker each have their own.
        found = self._steps.get((key, self._needs_worker_thread()))
        if found:
            self._steps.move_to_end((key, self._needs_worker_thread()))
        return found

    def make_room(self) -> bool:
        """Make room for another captured GPU graph, evicting the least recently used if necessary.

        Return False if the cache is full and the provider cannot release graphs.
        """
        if len(self._steps) >= self._settings.max_graphs and self._settings.can_release:
            self._release(next(iter(self._steps)))
        return len(self._steps) < self._settings.max_graphs

    def add(self, key: Hashable, binding: B, blocks: Sequence[Block]) -> CapturedStep[B]:
        step = CapturedStep(next(self._ids), binding, blocks)
        self._steps[key, self._needs_worker_thread()] = step
        return step

    def run(self, step: CapturedStep[B]) -> None:
        """Run a step by replaying its GPU graph, or capture the graph if the step has none yet.

        Capture is put off to a later run while another model in this process is running or loading.
        """
        if not step.needs_capture:
            self._run(step, step.options)
            return
        with CAPTURE_GUARD.try_lock_all() as is_alone:
            if is_alone:
                self._capture_now(step)
                return
        self._run(step, run_options())

    def close(self) -> None:
        for key in list(self._steps) if self._settings.can_release else ():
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
        step.needs_capture = False

    def _run(self, step: CapturedStep[B], options: ort.RunOptions) -> None:
        run = self._session.run_with_iobinding
        if self._needs_worker_thread():
            self._worker.submit(run, step.binding.io, options).result()
        else:
            run(step.binding.io, options)

    def _needs_worker_thread(self) -> bool:
        """Return whether the calling thread must hand graph capture and replay to a worker thread.

        On some providers, a GPU graph can be replayed only by the thread that captured it. Callers'
        threads may be short-lived, so all threads except the main thread share one long-lived
        worker.
        """
        is_main = threading.current_thread() is threading.main_thread()
        return self._settings.per_thread and not is_main

    def _release(self, key: Hashable) -> None:
        if not (step := self._steps.pop(key)).needs_capture:
            self._session.release_captured_graph(step.graph_id)


class CapturingSession(Generic[B]):
    """An onnxruntime session with its I/O bindings and any captured GPU graphs.

    `OrtRunner` and `Drafter` derive from this. `captured_steps` is None if graph capture is off.
    """

    _activity: str  # How warnings name the session's work, such as "Decoding".

    def __init__(
        self,
        device: Device,
        graph: SerialisedGraph,
        config: SessionConfig,
        *,
        wants_capture: bool,
        tunes_matmuls: bool,
        why_uncaptured: str = "",
        shared_weights: Mapping[str, DeviceTensor] | None = None,
    ) -> None:
        """Open an onnxruntime session for the ONNX graph `graph`.

        - `wants_capture`: whether to use GPU graph capture, if the provider has it. If this graph
          cannot be captured, the session still opens, with a warning.
        - `why_uncaptured`: the reason for that warning, if the caller knows that capture will fail.
        - `tunes_matmuls`: whether to autotune quantized matmuls.
        - `shared_weights`: the initializers that are already on the device.
        """
        capture = device.provider.capture if wants_capture else None
        entries = device.tuned_matmul_entries(config) if tunes_matmuls else {}
        try:
            if capture and why_uncaptured:
                raise ProviderError(f"Its {why_uncaptured}.")
            self.session = device.create_session(
                graph, config, capture is not None, entries, shared_weights
            )
        except ProviderError as reason:
            if not capture:
                raise
            self.session = device.create_session(graph, config, False, entries, shared_weights)
            capture = None
            self._warn_uncaptured(str(reason))
        self.captured_steps: CapturedStepCache[B] | None = None
        self._uncaptured_options: ort.RunOptions | None = None
        if capture:
            self.captured_steps = CapturedStepCache(self.session, capture)
            self._uncaptured_options = run_options()
        self._has_room_to_capture = True
        self._bindings: dict[Hashable, B] = {}  # For steps that are not captured.

    def close(self) -> None:
        if self.captured_steps is not None:
            self.captured_steps.close()
        self._bindings.clear()
        del self.session, self.captured_steps

    def _make_room_to_capture(self, captured_steps: CapturedStepCache[B]) -> bool:
        """Return whether there is room to capture another GPU graph. If not, warn once."""
        if self._has_room_to_capture and not captured_steps.make_room():
            self._has_room_to_capture = False
            self._warn_uncaptured(
                f"The provider holds {len(captured_steps)} graphs and cannot release any, so steps "
                "on new buffers or shapes are not captured until the model is reloaded."
            )
        return self._has_room_to_capture

    def _warn_uncaptured(self, reason: str) -> None:
        warn(f"{self._activity} without graph capture, which is slower. {reason}")
