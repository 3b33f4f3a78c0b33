"""Lists AMD GPUs and makes strided copies, through HIP's runtime library."""

import re
from contextlib import suppress
from pathlib import Path

from genloop.kernels.hip_library import MEMCPY_DEFAULT, HipDevice, open_runtime
from genloop_models.errors import ProviderError, format_bytes

KFD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")  # Linux's list of ROCm devices.


class HipRuntime:
    """HIP's runtime library and the GPUs that it finds. Every failure raises ProviderError."""

    def __init__(self, provider_folder: Path | None) -> None:
        self.library = library = open_runtime(provider_folder)
        self.devices = [library.describe(index) for index in range(library.device_count())]
        if not self.devices:
            raise ProviderError(
                "ROCm is installed but finds no AMD GPU: check the driver and, on Linux, that this "
                "user may open /dev/kfd"
            )

    def copy_2d(
        self, dst: int, dst_pitch: int, src: int, src_pitch: int, width_bytes: int, height: int
    ) -> None:
        """Copy `height` rows of `width_bytes` bytes each, and wait for the copy to finish.

        A pitch is the distance in bytes between rows. No source row may overlap a destination row.
        """
        if width_bytes == 0 or height == 0:
            return
        sides = dst, dst_pitch, src, src_pitch
        self.library.call("hipMemcpy2D", *sides, width_bytes, height, MEMCPY_DEFAULT)
        # A copy within a device can return early, and the provider runs on a stream of its own.
        self.library.call("hipDeviceSynchronize")


def load(provider_folder: Path | None = None) -> HipRuntime | None:
    """Load the HIP runtime library.

    `provider_folder` is the HIP provider's folder, which is searched for the library. Return None
    if ROCm is missing or finds no GPU. The function `describe_gpus` gives the reason.
    """
    try:
        return HipRuntime(provider_folder)
    except ProviderError:
        return None


def has_wave64(runtime: HipRuntime | None) -> bool:
    """Return whether this machine may have an AMD GPU whose wavefronts (warps) have 64 threads.

    Instinct GPUs have 64 threads per wavefront, and Radeons have 32. Pass None as `runtime` if HIP
    could not be loaded. The answer then comes from Linux's GPU driver.
    """
    if runtime:
        return runtime.devices[0].architecture.startswith("gfx9")
    for node in KFD_TOPOLOGY.glob("*/properties"):
        with suppress(OSError):  # A container cannot read the files of GPUs that it was not given.
            if re.search(rb"(?m)^wave_front_size 64$", node.read_bytes()):
                return True
    return False


def describe_gpus(provider_folder: Path | None = None) -> str:
    """Return a one-line description of the GPUs that HIP finds.

    If HIP finds no GPU, return the reason instead. `provider_folder` is the HIP provider's folder,
    which is searched for the HIP runtime.
    """
    try:
        return "HIP finds " + "; ".join(map(_summary, HipRuntime(provider_folder).devices))
    except ProviderError as error:
        return str(error)


def _summary(device: HipDevice) -> str:
    kind = "integrated" if device.integrated else "discrete"
    return f"{device.name} ({device.architecture}, {kind}, {format_bytes(device.total_bytes)})"
