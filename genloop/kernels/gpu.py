"""What the fused kernels need of a GPU's driver and compiler."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from genloop.kernels.shapes import Settings
from genloop_models.errors import ProviderError

Bytes = NDArray[np.uint8]


class KernelError(ProviderError):
    """A kernel could not be compiled, loaded or launched."""


class Allocation(NamedTuple):
    address: int
    owner: object  # The memory is freed when the last reference to this goes.


class Launch(NamedTuple):
    kernel: Any  # As `Gpu.load` gave it.
    blocks: int
    threads: int
    arguments: Sequence[int]  # 64-bit words.
    shared_bytes: int = 0  # Of dynamic shared memory.


class Gpu(Protocol):
    """One device, with one stream. All that is launched runs in order, without being waited for.

    Failures raise KernelError, or MemoryError.
    """

    # The settings that suit it, by name. The first is used, unless a trial has chosen another.
    shapes: dict[str, Settings]

    @property
    def compiler(self) -> str:
        """The compiler's version and target. Its output is cached under this name."""

    def compile(self, source: str) -> bytes:
        """Several threads may call this at once."""

    def load(self, image: bytes, names: Sequence[str]) -> list[Any]: ...

    def allocate(self, nbytes: int) -> Allocation: ...

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Zeroed host memory, which kernels can read and write at the array's own address."""

    def read(self, address: int, into: Bytes) -> None:
        """Copy to pinned memory at once, without waiting for the stream."""

    def launch(self, launch: Launch) -> None: ...

    def record(self, launches: Sequence[Launch]) -> Any:
        """What `replay` takes. Each kernel may start early, as `wait_for_previous` describes."""

    def replay(self, graph: Any) -> None: ...

    def new_event(self) -> Any: ...

    def mark(self, event: Any) -> None:
        """The event happens when all that has been launched so far is done."""

    def wait(self, event: Any) -> None: ...

    def seconds_between(self, first: Any, last: Any) -> float: ...
