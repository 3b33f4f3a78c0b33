"""Device facts that onnxruntime does not report, from NVIDIA's driver."""

import ctypes
import sys
from functools import cache


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def device_names() -> list[str]:
    count, names = ctypes.c_int(), []
    if (driver := _driver()) and driver.cuDeviceGetCount(ctypes.byref(count)) == 0:
        for device in range(count.value):
            name = ctypes.create_string_buffer(256)
            driver.cuDeviceGetName(name, len(name), device)
            names.append(name.value.decode(errors="replace"))
    return names


@cache
def _context(device: int) -> ctypes.c_void_p | None:
    """The one that onnxruntime uses too. It is kept, since making it takes a while."""
    driver, context = _driver(), ctypes.c_void_p()
    is_open = driver and driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    return context if is_open else None


def free_bytes(device: int) -> int | None:
    if not (driver := _driver()) or not (context := _context(device)):
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuCtxPushCurrent_v2(context)
    status = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    return free.value if status == 0 else None
