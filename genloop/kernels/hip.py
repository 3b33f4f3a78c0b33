"""Runs the fused kernels on an AMD GPU of RDNA 3, 3.5 or 4, through HIP and hipRTC."""

import ctypes
import os
import platform
import re
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from genloop.kernels.gpu import Allocation, Bytes, KernelError, Launch
from genloop.kernels.hip_library import MEMCPY_DEFAULT, HipLibrary, open_compiler
from genloop.kernels.launch_config import KernelSettings

# The compiler forms no FMAs by itself, so an expression rounds alike wherever it is inlined.
_OPTIONS = "-std=c++17", "-O3", "-ffp-contract=off"
_NON_BLOCKING = 1  # A stream that neither waits for the default one nor delays it.
_MAPPED_AND_COHERENT = 0x2 | 0x40000000


def supports_fused_kernels(architecture: str) -> bool:
    """Return whether an AMD architecture has 32-lane wavefronts and dot-product instructions."""
    return re.fullmatch(r"gfx(11[05]|120)\d", architecture) is not None


def candidate_settings(multiprocessors: int, max_shared_bytes: int) -> dict[str, KernelSettings]:
    """Return the launch settings to benchmark for genloop's fused kernels on an AMD GPU, by name.

    The best guess comes first. `max_shared_bytes` is the device's limit for one thread block.

    The candidates differ mainly in the number of thread blocks per multiprocessor. More blocks hide
    more memory latency. But each block repeats some work, such as the norm before a matmul. The
    blocks must also fit together in the multiprocessor's 128 KiB of shared memory.
    """
    one = KernelSettings(
        multiprocessors,
        max_shared_bytes,
        # RDNA has no asynchronous copy, so a wavefront gets one staging buffer and cannot prefetch.
        # Only running other wavefronts hides memory latency.
        prefetch_bytes=0,
        overlap_shared_bytes=max_shared_bytes,
        max_unit_lines=2,
        delayed_overlap_limit=0,  # No kernel starts before the previous one has ended.
        tile_elements=8192,
        expert_blocks=1,
    )
    return {
        "2 blocks": replace(one, multiprocessors=2 * multiprocessors),
        "4 blocks": replace(one, multiprocessors=4 * multiprocessors, max_unit_lines=1),
        "1 block": one,
    }


def compile_hip(
    compiler: HipLibrary, architecture: str, source: str, *options: str
) -> tuple[bytes, str]:
    """Compile HIP C++ source with hipRTC.

    No GPU is needed. Returns the code object and the compiler's log. An `architecture` that the
    compiler does not know can terminate the process.
    """

    def fetch(what: str) -> bytes:
        size = compiler.call(f"hiprtcGet{what}Size", program)
        content = ctypes.create_string_buffer(size + 1)
        if size:
            compiler.call(f"hiprtcGet{what}", program, ctypes.addressof(content))
        return content.raw[:size]

    def log() -> str:
        return fetch("ProgramLog").decode(errors="replace").strip("\0\n")

    program = compiler.call("hiprtcCreateProgram", source.encode(), b"genloop.hip", 0, None, None)
    try:
        flags = [flag.encode() for flag in (f"--offload-arch={architecture}", *_OPTIONS, *options)]
        pointers = (ctypes.c_char_p * len(flags))(*flags)
        try:
            compiler.call("hiprtcCompileProgram", program, len(flags), ctypes.addressof(pointers))
        except KernelError as failure:
            raise KernelError(f"hipRTC could not compile them: {log() or failure!s:.600}") from None
        return fetch("Code"), log()
    finally:
        handle = ctypes.c_void_p(program)
        compiler.call("hiprtcDestroyProgram", ctypes.addressof(handle))


class HipHandle:
    """Owns a HIP resource, and releases it when this object is collected."""

    def __init__(self, hip: HipLibrary, value: int, release: str) -> None:
        self.value = value
        weakref.finalize(self, _release, hip, value, release, os.getpid()).atexit = False


def _release(hip: HipLibrary, value: int, release: str, process: int) -> None:
    if process == os.getpid():  # HIP cannot be called in a forked child.
        with suppress(KernelError):
            hip.call(release, value)


def allocate(hip: HipLibrary, nbytes: int) -> Allocation:
    address = hip.call("hipMalloc", max(nbytes, 1))
    return Allocation(address, HipHandle(hip, address, "hipFree"))


class HipGpu:
    """Implements `Gpu` for AMD's HIP, on device 0, which the onnxruntime provider uses too.

    Kernels are launched one by one, without graph capture. Capture would cut a launch's device time
    by less than 10%, and AMD has seen it crash on Windows.
    """

    def __init__(self, hip: HipLibrary, provider_folder: Path | None) -> None:
        self._hip, self._provider_folder = hip, provider_folder
        device = hip.describe(0)
        self._architecture = device.architecture
        self.settings_by_name = candidate_settings(device.multiprocessors, device.max_shared_bytes)
        self._stream = self._make_handle(
            "hipStreamCreateWithFlags", "hipStreamDestroy", _NON_BLOCKING
        )

    @cached_property
    def _compiler(self) -> HipLibrary:
        return open_compiler(self._provider_folder)

    @cached_property
    def compiler_id(self) -> str:
        # hipRTC's own version stays the same from one release of ROCm to the next.
        versions = self._compiler.call("hiprtcVersion"), self._hip.call("hipRuntimeGetVersion")
        return f"hipRTC {versions} {self._architecture} {_OPTIONS}"

    @property
    def driver_fingerprint(self) -> str:
        """A fingerprint of the system's GPU driver, which changes when the driver is updated.

        HIP's own version is not enough, since it can stay the same across a driver update.
        """
        stamps: list[object] = [self._hip.call("hipDriverGetVersion"), platform.release()]
        with suppress(OSError):
            if sys.platform == "win32":  # The driver installs its own copy of HIP here.
                system = Path(os.environ.get("SYSTEMROOT", ""), "System32")
                stamps += [path.stat().st_mtime_ns for path in system.glob("amdhip64*.dll")]
            else:
                stamps.append(Path("/sys/module/amdgpu/version").read_bytes())
        return str(stamps)

    def compile(self, source: str) -> bytes:
        return compile_hip(self._compiler, self._architecture, source)[0]

    def load(self, image: bytes, names: Sequence[str]) -> list[Any]:
        module = self._make_handle("hipModuleLoadData", "hipModuleUnload", image)
        found = (self._hip.call("hipModuleGetFunction", module.value, n.encode()) for n in names)
        return [(function, module, image) for function in found]  # HIP may read the image later.

    def allocate(self, nbytes: int) -> Allocation:
        return allocate(self._hip, nbytes)

    def allocate_pinned(self, nbytes: int) -> Bytes:
        owner = self._make_handle("hipHostMalloc", "hipHostFree", nbytes, _MAPPED_AND_COHERENT)
        if self._hip.call("hipHostGetDevicePointer", owner.value, 0) != owner.value:
            raise KernelError("the GPU sees pinned memory at other addresses than the host does")
        raw: Any = (ctypes.c_uint8 * nbytes).from_address(owner.value)
        raw.owner = owner
        array = np.frombuffer(raw, np.uint8)
        array[:] = 0
        return array

    def read(self, address: int, into: Bytes) -> None:
        self._hip.call("hipMemcpy", into.ctypes.data, address, into.nbytes, MEMCPY_DEFAULT)

    def launch(self, launch: Launch) -> None:
        self.replay(self.capture_graph([launch]))

    def capture_graph(self, launches: Sequence[Launch]) -> Any:
        calls = []
        for launch in launches:
            # A kernel has one parameter, a struct of 64-bit words.
            words = (ctypes.c_uint64 * len(launch.arguments))(*launch.arguments)
            parameters = (ctypes.c_void_p * 1)(ctypes.addressof(words))
            sizes = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
            arguments = launch.kernel[0], *sizes, self._stream.value, parameters, None
            calls.append((arguments, (words, launch.kernel)))
        return calls

    def replay(self, graph: Any) -> None:
        launch_kernel = self._hip.launch_kernel
        for arguments, _ in graph:
            if status := launch_kernel(*arguments):
                self._hip.check("hipModuleLaunchKernel", status)

    def new_event(self) -> Any:
        return self._make_handle("hipEventCreate", "hipEventDestroy")

    def record_event(self, event: Any) -> None:
        self._hip.call("hipEventRecord", event.value, self._stream.value)

    def wait(self, event: Any) -> None:
        self._hip.call("hipEventSynchronize", event.value)

    def seconds_between(self, first: Any, last: Any) -> float:
        return float(self._hip.call("hipEventElapsedTime", first.value, last.value)) / 1000

    def _make_handle(self, create: str, release: str, *arguments: object) -> HipHandle:
        return HipHandle(self._hip, self._hip.call(create, *arguments), release)
