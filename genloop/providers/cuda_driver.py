"""Calls NVIDIA's driver for what onnxruntime lacks: device properties, allocation and copies."""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache

from genloop_models.errors import ProviderError

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_DEVICE_MEMORY = 2  # CU_MEMORYTYPE_DEVICE
_COMPUTE_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


class _CopyEndpoint(ctypes.Structure):
    """The fields of the driver's CUDA_MEMCPY2D struct that describe one end of a copy."""

    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("kind", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _Copy2D(ctypes.Structure):
    _fields_ = (
        ("source", _CopyEndpoint),
        ("destination", _CopyEndpoint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def device_names() -> list[str]:
    count, names = c_int(), []
    if (driver := _driver()) and driver.cuDeviceGetCount(byref(count)) == 0:
        for device in range(count.value):
            name = ctypes.create_string_buffer(256)
            driver.cuDeviceGetName(name, len(name), device)
            names.append(name.value.decode(errors="replace"))
    return names


class CudaContext:
    """Allocates and copies GPU memory in the CUDA context that onnxruntime also uses.

    Each method returns only when its own work on the GPU has finished.
    """

    def __init__(self, device_id: int) -> None:
        driver, self._handle = _driver(), c_void_p()
        if not driver or driver.cuDevicePrimaryCtxRetain(byref(self._handle), device_id) != 0:
            raise ProviderError(f"NVIDIA's driver cannot open device {device_id}")
        self._driver, self._device = driver, device_id

    def free_bytes(self) -> int:
        free = c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        return free.value

    def total_bytes(self) -> int:
        total = c_size_t()
        self._call("cuDeviceTotalMem_v2", byref(total), self._device)
        return total.value

    def compute_capability_major(self) -> int:
        major = c_int()
        self._call("cuDeviceGetAttribute", byref(major), _COMPUTE_CAPABILITY_MAJOR, self._device)
        return major.value

    def copy_2d(
        self, dst: int, dst_pitch: int, src: int, src_pitch: int, width_bytes: int, height: int
    ) -> None:
        sides = (
            _CopyEndpoint(kind=_DEVICE_MEMORY, device=address, pitch=pitch)
            for address, pitch in ((src, src_pitch), (dst, dst_pitch))
        )
        self._call("cuMemcpy2DUnaligned_v2", byref(_Copy2D(*sides, width_bytes, height)))

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Copy `nbytes` bytes between any two addresses, on the host or the device."""
        self._call("cuMemcpy", c_void_p(destination), c_void_p(source), c_size_t(nbytes))

    def zero(self, address: int, nbytes: int) -> None:
        self._call("cuMemsetD8_v2", c_void_p(address), 0, c_size_t(nbytes))

    def allocate(self, nbytes: int) -> int:
        address = c_void_p()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
        return address.value or 0

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", c_void_p(address))

    def allocate_pinned(self, nbytes: int) -> int:
        address = c_void_p()
        self._call("cuMemAllocHost_v2", byref(address), c_size_t(nbytes))
        return address.value or 0

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", c_void_p(address))

    def _call(self, function: str, *arguments: object) -> None:
        driver = self._driver
        status = driver.cuCtxSetCurrent(self._handle) or getattr(driver, function)(*arguments)
        # onnxruntime's streams do not wait for the default one, which these calls use.
        if status := status or driver.cuStreamSynchronize(None):
            if status == _OUT_OF_MEMORY:
                raise MemoryError("the GPU is out of memory")
            raise ProviderError(f"NVIDIA's driver reported error {status} in {function}.")


@cache
def primary_context(device_id: int) -> CudaContext:
    return CudaContext(device_id)
