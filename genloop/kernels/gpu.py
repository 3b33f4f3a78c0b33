"""The interface through which the fused kernels use a GPU's driver and compiler."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from genloop.kernels.launch_config import KernelSettings
from genloop_models.errors import ProviderError

Bytes = NDArray[np.uint8]


class KernelError(ProviderError):
    """A kernel could not be compiled, loaded or launched."""


class Allocation(NamedTuple):
    address: int
    owner: object  # The memory is freed when this object is collected.


class Launch(NamedTuple):
    kernel: Any  # As `Gpu.load` gave it.
    blocks: int
    threads: int
    arguments: Sequence[int]  # 64-bit words.
    shared_bytes: int = 0  # Of dynamic shared memory.


class Gpu(Protocol):
    """One device with one stream, on which launches run in order and asynchronously.

    Failures raise KernelError, or MemoryError.
    """

    # Launch settings that suit the device, by name. The first is the default.
    settings_by_name: dict[str, KernelSettings]

    @property
    def compiler_id(self) -> str:
        """The compiler's version and target architecture, for use in the kernel cache's key."""

    def compile(self, source: str) -> bytes:
        """Compile C++ source to machine code. Several threads may call this at once."""

    def load(self, image: bytes, names: Sequence[str]) -> list[Any]: ...

    def allocate(self, nbytes: int) -> Allocation: ...

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Allocate a zeroed array in pinned host memory.

        Kernels can access the array directly, at its host address.
        """

    def read(self, address: int, into: Bytes) -> None:
        """Copy device memory to pinned memory now, without waiting for the stream."""

    def launch(self, launch: Launch) -> None: ...

    def capture_graph(self, launches: Sequence[Launch]) -> Any:
        """Capture the kernel launches as a graph, such as a CUDA graph, for `replay`.

        Each kernel may start before the previous kernel has ended: see `source/platform.cuh`.
        """

    def replay(self, graph: Any) -> None: ...

    def new_event(self) -> Any: ...

    def record_event(self, event: Any) -> None:
        """Record an event that fires when everything launched so far has finished."""

    def wait(self, event: Any) -> None: ...

    def seconds_between(self, first: Any, last: Any) -> float: ...
