"""Reports an AMD GPU's memory, and allocates cache buffers in it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop.kernels.hip import allocate
from genloop.kernels.hip_library import MEMCPY_DEFAULT, open_runtime
from genloop.providers.hip_runtime import HipRuntime
from genloop.providers.memory import MemoryLocation, StridedMemory
from genloop_kv import STORAGE_TYPES, Buffer
from genloop_models.errors import ProviderError

_RESERVED_BYTES = 512 << 20  # Left free, because the provider's working memory grows with a prompt.


class MemoryInfo(NamedTuple):
    free_bytes: int
    total_bytes: int


def memory_info(device_id: int, provider_folder: Path | None = None) -> MemoryInfo:
    """Return an AMD GPU's free and total memory, in bytes.

    `provider_folder` is the HIP provider's folder, which is searched for the HIP runtime. Raise
    ProviderError if HIP or the GPU is missing.
    """
    hip = open_runtime(provider_folder)
    # HIP reports on the thread's current device, which the provider relies on too.
    current = hip.call("hipGetDevice")
    hip.call("hipSetDevice", device_id)
    try:
        return MemoryInfo(*hip.call("hipMemGetInfo"))
    finally:
        hip.call("hipSetDevice", current)


def try_memory_info(device_id: int, provider_folder: Path | None = None) -> MemoryInfo | None:
    """Return an AMD GPU's free and total bytes of memory, or None if HIP or the GPU is missing.

    `provider_folder` is the HIP provider's folder, which is searched for the HIP runtime.
    """
    try:
        return memory_info(device_id, provider_folder)
    except ProviderError:
        return None


class HipMemory(StridedMemory):
    """Allocates the KV cache in an AMD GPU's device memory, for genloop's fused GPU kernels.

    This class calls HIP directly, because the execution provider's allocator returns host memory.
    The GPU's reads of host memory are uncached, and therefore slow.
    """

    def __init__(self, location: MemoryLocation, runtime: HipRuntime) -> None:
        self._hip = hip = runtime.library
        super().__init__(
            location, lambda: max(hip.call("hipMemGetInfo")[0] - _RESERVED_BYTES, 0), runtime
        )

    def allocate(self, num_rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        # Token ids and sequence lengths stay in host memory, where the provider may read them.
        if dtype in ("int32", "int64"):
            return super().allocate(num_rows, width, dtype, zeroed)
        size = num_rows * width * STORAGE_TYPES[dtype].itemsize
        address, owner = allocate(self._hip, size)
        if zeroed:
            self._hip.call("hipMemset", address, 0, size)
            self._hip.call("hipDeviceSynchronize")  # No stream waits for the default one.
        return Buffer(owner, address, num_rows, width, dtype)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        values = np.empty((buffer.num_rows, buffer.width), STORAGE_TYPES[buffer.dtype])
        self._copy(values.ctypes.data, buffer.address, values.nbytes)
        return values

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values, STORAGE_TYPES[buffer.dtype])
        values = values.reshape(buffer.num_rows, buffer.width)
        self._copy(buffer.address, values.ctypes.data, values.nbytes)

    def _copy(self, destination: int, source: int, nbytes: int) -> None:
        self._hip.call("hipMemcpy", destination, source, nbytes, MEMCPY_DEFAULT)
        self._hip.call("hipDeviceSynchronize")
