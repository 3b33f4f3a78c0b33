"""The most GPU memory that another process takes, from whatever this system offers."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from genloop.bench import windows_counters
from genloop.providers import cuda_driver, hip_memory
from genloop_models.errors import ProviderError, warn

DRM_DEVICES = Path("/sys/class/drm")  # Linux's list of GPUs.
_IS_WINDOWS = sys.platform == "win32"
_AMD_PROVIDERS = ("hip", "migraphx")


class PeakMeter:
    """Is read again and again while a process runs, and keeps the largest figure."""

    def __init__(self, source: str, used_by: Callable[[int], int], interval: float = 0.02) -> None:
        self.source = source  # What the figure is, for the results.
        self.interval = interval  # Seconds between readings.
        self.peak_bytes = 0
        self._used_by = used_by

    def read(self, pid: int) -> None:
        # The process may just have ended, or have taken the device down with it.
        with suppress(OSError, ProviderError, psutil.Error):
            self.peak_bytes = max(self.peak_bytes, self._used_by(pid))


@contextmanager
def metering(
    provider: str, device_id: int, environment: Mapping[str, str]
) -> Iterator[PeakMeter | None]:
    """Enter it just before the process starts. `environment` is what is set for that process.

    Yields None for a provider whose memory cannot be read here.
    """
    # A driver counts devices as this process sees them, which may not be as the other one does.
    sees_the_same = not any(name.endswith("_VISIBLE_DEVICES") for name in environment)
    meter = None
    with ExitStack() as stack:
        try:
            if provider == "cuda" and sees_the_same:
                free_bytes = cuda_driver.context(device_id).free_bytes
                meter = _fall_of(free_bytes, "the fall in the device's free memory, by CUDA")
            elif provider != "cpu" and _IS_WINDOWS:
                meter = _windows_meter(stack)
            elif provider in _AMD_PROVIDERS:
                meter = _amdgpu_meter() or (_hip_meter(device_id) if sees_the_same else None)
        except (OSError, ProviderError) as cause:
            warn(f"GPU memory is not measured: {cause}")
        yield meter


def _fall_of(free_bytes: Callable[[], int], source: str) -> PeakMeter:
    before = free_bytes()
    return PeakMeter(source, lambda pid: before - free_bytes())


def _windows_meter(stack: ExitStack) -> PeakMeter:
    counters = windows_counters.GpuProcessMemory()
    stack.callback(counters.close)

    def used_by(pid: int) -> int:
        # A virtual environment's python.exe only starts the real one.
        family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
        return sum(count for owner, count in counters.by_process().items() if owner in family)

    source = "the process's dedicated and shared memory, by Windows' counters"
    return PeakMeter(source, used_by, interval=0.25)  # Reading them is slow.


def _amdgpu_meter() -> PeakMeter | None:
    """An integrated GPU takes most of its memory from the GTT, which is the host's."""
    files = DRM_DEVICES.glob("renderD*/device/mem_info_vram_used")

    def used(device: Path) -> int:
        return sum(int((device / f"mem_info_{kind}_used").read_text()) for kind in ("vram", "gtt"))

    before = {}
    for file in files:
        with suppress(OSError):  # A container may not read those of the GPUs that it lacks.
            before[file.parent] = used(file.parent)
    if not before:
        return None
    # Linux and HIP number GPUs differently, so the one that rises most is taken for the one in use.
    return PeakMeter(
        "the rise in the device's VRAM and GTT, by the amdgpu driver",
        lambda pid: max(used(device) - start for device, start in before.items()),
    )


def _hip_meter(device_id: int) -> PeakMeter | None:
    if not hip_memory.if_known(device_id):
        return None
    source = "the fall in the device's free memory, by HIP"
    return _fall_of(lambda: hip_memory.of_device(device_id).free_bytes, source)
