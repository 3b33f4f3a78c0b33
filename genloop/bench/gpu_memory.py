"""Measures the peak GPU memory of another process, by whatever means this system offers."""

import ctypes
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_int64, c_uint32, c_void_p, c_wchar_p
from pathlib import Path

import psutil

from genloop.providers import cuda_driver, hip_memory
from genloop_models.errors import ProviderError, warn

DRM_DEVICES = Path("/sys/class/drm")  # Linux's list of GPUs.
_IS_WINDOWS = sys.platform == "win32"
_AMD_PROVIDERS = ("hip", "migraphx")

PDH_LIBRARY = "pdh.dll"  # Windows' library for performance counters.
_COUNTER_PATHS = [rf"\GPU Process Memory(*)\{kind} Usage" for kind in ("Dedicated", "Shared")]
_AS_64_BITS = 0x400  # PDH_FMT_LARGE
_MORE_DATA = 0x800007D2  # PDH_MORE_DATA
_VALID = (0, 1)  # PDH_CSTATUS_VALID_DATA and PDH_CSTATUS_NEW_DATA


class PeakMeter:
    """Keeps the highest of the memory readings that are taken while a process runs."""

    def __init__(
        self, description: str, read_used_bytes: Callable[[int], int], interval: float = 0.02
    ) -> None:
        self.description = description  # How memory is measured, as the results will state it.
        self.interval = interval  # Seconds between readings.
        self.peak_bytes = 0
        self._read_used_bytes = read_used_bytes

    def read(self, pid: int) -> None:
        # The process may just have ended, or have taken the device down with it.
        with suppress(OSError, ProviderError, psutil.Error):
            self.peak_bytes = max(self.peak_bytes, self._read_used_bytes(pid))


@contextmanager
def open_meter(
    provider: str, device_id: int, environment: Mapping[str, str]
) -> Iterator[PeakMeter | None]:
    """Yield a meter for a child process's peak GPU memory, or None if no meter is available.

    Enter the context just before starting the child. `environment` holds the child's extra
    environment variables.
    """
    # With a variable like CUDA_VISIBLE_DEVICES, `device_id` may mean one GPU in the child and
    # another here. The meters that select a GPU by `device_id` cannot be used then.
    sees_the_same = not any(name.endswith("_VISIBLE_DEVICES") for name in environment)
    meter = None
    with ExitStack() as stack:
        try:
            if provider == "cuda" and sees_the_same:
                free_bytes = cuda_driver.primary_context(device_id).free_bytes
                description = "the fall in the device's free memory, by CUDA"
                meter = _free_memory_meter(free_bytes, description)
            elif provider != "cpu" and _IS_WINDOWS:
                meter = _windows_meter(stack)
            elif provider in _AMD_PROVIDERS:
                meter = _amdgpu_meter() or (_hip_meter(device_id) if sees_the_same else None)
        except (OSError, ProviderError) as cause:
            warn(f"GPU memory is not measured: {cause}")
        yield meter


def _free_memory_meter(read_free_bytes: Callable[[], int], description: str) -> PeakMeter:
    """Return a meter that measures memory use as the drop in free memory since this call."""
    before = read_free_bytes()
    return PeakMeter(description, lambda pid: before - read_free_bytes())


def _windows_meter(stack: ExitStack) -> PeakMeter:
    counters = _WindowsCounters()
    stack.callback(counters.close)

    def used_by(pid: int) -> int:
        # A virtual environment's python.exe only starts the real one.
        family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
        return sum(count for owner, count in counters.bytes_by_pid().items() if owner in family)

    description = "the process's dedicated and shared memory, by Windows' counters"
    return PeakMeter(description, used_by, interval=0.25)  # The counters are slow to read.


def _amdgpu_meter() -> PeakMeter | None:
    """Return a meter that reads GPU memory use from Linux's amdgpu driver.

    The meter counts both VRAM and GTT (host memory that the GPU maps), since an integrated GPU
    mostly uses GTT. Return None if the driver lists no GPU.
    """
    files = DRM_DEVICES.glob("renderD*/device/mem_info_vram_used")

    def used(device: Path) -> int:
        return sum(int((device / f"mem_info_{kind}_used").read_text()) for kind in ("vram", "gtt"))

    before = {}
    for file in files:
        with suppress(OSError):  # A container cannot read the files of GPUs that it lacks.
            before[file.parent] = used(file.parent)
    if not before:
        return None
    # Linux and HIP number GPUs differently, so the one that rises most is taken for the one in use.
    return PeakMeter(
        "the rise in the device's VRAM and GTT, by the amdgpu driver",
        lambda pid: max(used(device) - start for device, start in before.items()),
    )


def _hip_meter(device_id: int) -> PeakMeter | None:
    if not hip_memory.try_memory_info(device_id):
        return None
    description = "the fall in the device's free memory, by HIP"
    return _free_memory_meter(lambda: hip_memory.memory_info(device_id).free_bytes, description)


class _CounterItem(ctypes.Structure):
    """One value of a Windows performance counter: the struct PDH_FMT_COUNTERVALUE_ITEM_W.

    Its `name` holds the process id, as in pid_42_luid_0x0_0x1D6F4_phys_0.
    """

    _fields_ = (("name", c_wchar_p), ("status", c_uint32), ("value", c_int64))


class _WindowsCounters:
    """Reads each process's GPU memory from the Windows performance counters.

    Task Manager shows the same counters. A failed Windows call raises OSError.
    """

    def __init__(self) -> None:
        self._pdh = ctypes.CDLL(PDH_LIBRARY)
        self._query = c_void_p()
        self._counters = [c_void_p() for _ in _COUNTER_PATHS]
        self._call("PdhOpenQueryW", None, None, byref(self._query))
        try:
            for path, counter in zip(_COUNTER_PATHS, self._counters, strict=True):
                # The counters have other names in other languages.
                self._call("PdhAddEnglishCounterW", self._query, path, None, byref(counter))
        except OSError:
            self.close()
            raise

    def bytes_by_pid(self) -> Counter[int]:
        """Return each process's dedicated plus shared GPU memory, summed over all GPUs."""
        self._call("PdhCollectQueryData", self._query)
        totals = Counter[int]()
        for counter in self._counters:
            for name, value in self._values(counter):
                if match := re.match(r"pid_(\d+)_", name):
                    totals[int(match[1])] += value
        return totals

    def close(self) -> None:
        self._pdh.PdhCloseQuery(self._query)

    def _values(self, counter: c_void_p) -> Iterator[tuple[str, int]]:
        size, count = c_uint32(0), c_uint32(0)
        arguments = counter, _AS_64_BITS, byref(size), byref(count)
        self._call("PdhGetFormattedCounterArrayW", *arguments, None, expecting=_MORE_DATA)
        buffer = ctypes.create_string_buffer(size.value)  # The items, and then their names.
        self._call("PdhGetFormattedCounterArrayW", *arguments, buffer)
        for item in (_CounterItem * count.value).from_buffer(buffer):
            if item.status in _VALID:
                yield item.name, item.value

    def _call(self, function: str, *arguments: object, expecting: int = 0) -> None:
        status = getattr(self._pdh, function)(*arguments) & 0xFFFFFFFF
        if status not in (0, expecting):
            raise OSError(f"Windows' {function} failed with status {status:#x}.")
