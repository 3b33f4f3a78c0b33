"""Defines `Memory`, the interface for allocating and copying KV cache buffers on a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# NumPy has no bfloat16: it is kept as 16-bit words, and its name is the type tag.
STORAGE_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
    "int64": np.dtype(np.int64),
    "int32": np.dtype(np.int32),
    "int8": np.dtype(np.int8),
    "bool": np.dtype(np.bool_),
}


@dataclass(frozen=True, eq=False)
class Buffer:
    """A matrix in a device's memory. It is freed when the last reference to it is dropped."""

    handle: Any
    address: int
    num_rows: int
    width: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.width * STORAGE_TYPES[self.dtype].itemsize


class StridedRows(NamedTuple):
    """The source or destination of a strided copy between KV cache buffers.

    A buffer has one row per attention head and token, ordered by head and then by token. With
    `first=10` and `pitch=256`, the copy starts at row 10 for head 0, row 266 for head 1, and so on.
    """

    buffer: Buffer
    first: int
    pitch: int


class Memory(Protocol):
    """Allocates and copies cache buffers on one device."""

    def allocate(self, num_rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer: ...

    def copy(
        self, source: StridedRows, destination: StridedRows, rows_per_run: int, num_runs: int
    ) -> None:
        """Copy `num_runs` equally spaced ranges of rows, each `rows_per_run` rows long.

        In a KV cache, each range is one attention head's tokens. The source and the destination
        must not overlap.
        """

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """Return a copy of the whole buffer in host memory."""

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Replace the whole buffer's contents."""

    def free_bytes(self) -> int | None:
        """Return how many bytes can still be allocated, or None if that is unknown."""


class HostMemory:
    """Keeps cache buffers in NumPy arrays."""

    def __init__(self, free_bytes: Callable[[], int | None] = lambda: None) -> None:
        self._free_bytes = free_bytes

    def allocate(self, num_rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        # Zeroed pages cost nothing until touched. Vector loads favour whole cache lines.
        size = num_rows * width * STORAGE_TYPES[dtype].itemsize
        raw = np.zeros(size + 64, np.uint8)
        skip = -raw.ctypes.data % 64
        array = raw[skip : skip + size].view(STORAGE_TYPES[dtype]).reshape(num_rows, width)
        return Buffer(array, raw.ctypes.data + skip, num_rows, width, dtype)

    def copy(
        self, source: StridedRows, destination: StridedRows, rows_per_run: int, num_runs: int
    ) -> None:
        for run in range(num_runs):
            read = source.first + run * source.pitch
            written = destination.first + run * destination.pitch
            rows = source.buffer.handle[read : read + rows_per_run]
            destination.buffer.handle[written : written + rows_per_run] = rows

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return np.array(buffer.handle)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        buffer.handle[...] = values.reshape(buffer.num_rows, buffer.width)

    def free_bytes(self) -> int | None:
        return self._free_bytes()
