"""Runs the fused kernels on an NVIDIA GPU, through its driver and NVRTC."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from cuda.bindings import driver, nvrtc

from genloop.kernels.gpu import Allocation, Bytes, KernelError, Launch
from genloop.kernels.launch_config import KernelSettings
from genloop.kernels.placement import shared_memory_padding

_HOPPER = 90  # From this architecture on, a kernel can start before the previous one has ended.
_ATTRIBUTE = driver.CUfunction_attribute
# The compiler forms no FMAs by itself, so an expression rounds alike wherever it is inlined.
_OPTIONS = "--fmad=false", "-std=c++17", "-default-device"


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *results = outcome
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status:
        raise KernelError(f"NVIDIA's driver or compiler reported {status.name}")
    return results[0] if len(results) == 1 else results


def compile_cuda(architecture: int, source: str, *options: str) -> tuple[bytes, str]:
    """Compile CUDA C++ source with NVRTC.

    `architecture` is the compute capability, such as 90 for sm_90. No GPU is needed. Returns the
    machine code and the compiler's log.
    """
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"genloop.cu", 0, [], []))
    try:
        flags = [flag.encode() for flag in (f"-arch=sm_{architecture}", *_OPTIONS, *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.decode(errors="replace").strip("\0\n")
        if status:
            raise KernelError(f"NVRTC could not compile them: {text:.600}")
        image = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, image))
        return bytes(image), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class _Handle:
    """Owns a driver resource, and releases it when this object is collected."""

    def __init__(self, value: Any, context: Any, release: Callable[[Any], object]) -> None:
        self.value = value
        weakref.finalize(self, _release, value, context, release).atexit = False


def _release(value: Any, context: Any, release: Callable[[Any], object]) -> None:
    with suppress(Exception):  # This fails in a forked child, which has no context.
        driver.cuCtxSetCurrent(context)
        release(value)


class CudaGpu:
    """Implements `Gpu` for CUDA, in the device's primary context, which onnxruntime uses too."""

    def __init__(self, index: int) -> None:
        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))

        def attribute(name: str) -> int:
            kind = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(kind, device)))

        self._multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self._shared_capacity = attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
        self._reserved_shared_bytes = attribute("RESERVED_SHARED_MEMORY_PER_BLOCK")
        max_shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.settings_by_name = {"default": KernelSettings(self._multiprocessors, max_shared_bytes)}
        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self._architecture = 10 * major + minor
        self._stream = self._new_stream()

    @cached_property
    def compiler_id(self) -> str:
        try:
            version = _checked(nvrtc.nvrtcVersion())
        except RuntimeError as cause:
            raise KernelError(
                f'NVRTC was not found ({cause!s:.200}). Install "onnxruntime-gpu[cuda,cudnn]"'
            ) from None
        return f"NVRTC {version} sm_{self._architecture} {_OPTIONS}"

    def compile(self, source: str) -> bytes:
        return compile_cuda(self._architecture, source)[0]

    def load(self, image: bytes, names: Sequence[str]) -> list[Any]:
        loaded = self._call(driver.cuModuleLoadData, image)
        module = self._make_handle(loaded, driver.cuModuleUnload)
        get = driver.cuModuleGetFunction
        return [(self._call(get, module.value, name.encode()), module) for name in names]

    def allocate(self, nbytes: int) -> Allocation:
        address = self._call(driver.cuMemAlloc, nbytes)
        return Allocation(int(address), self._make_handle(address, driver.cuMemFree))

    def allocate_pinned(self, nbytes: int) -> Bytes:
        address = self._call(driver.cuMemHostAlloc, nbytes, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        raw: Any = (ctypes.c_uint8 * nbytes).from_address(address)
        raw.owner = self._make_handle(address, driver.cuMemFreeHost)
        array = np.frombuffer(raw, np.uint8)
        array[:] = 0
        return array

    def read(self, address: int, into: Bytes) -> None:
        self._call(driver.cuMemcpyDtoH, into.ctypes.data, address, into.nbytes)

    def launch(self, launch: Launch) -> None:
        self._launch(launch, self._stream, starts_early=False)

    def capture_graph(self, launches: Sequence[Launch]) -> Any:
        if starts_early := self._architecture >= _HOPPER:
            launches = self._pad_shared_memory(launches)
        for function, nbytes in {(int(own.kernel[0]), own.shared_bytes) for own in launches}:
            self._allow_shared_memory(driver.CUfunction(function), nbytes)
        stream, mode = self._new_stream(), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call(driver.cuStreamBeginCapture, stream.value, mode)
        try:
            for launch in launches:
                self._launch(launch, stream, starts_early)
        finally:
            ended = driver.cuStreamEndCapture(stream.value)
        graph = self._make_handle(_checked(ended), driver.cuGraphDestroy)
        executable = self._call(driver.cuGraphInstantiate, graph.value, 0)
        return self._make_handle(executable, driver.cuGraphExecDestroy)

    def replay(self, graph: Any) -> None:
        self._call(driver.cuGraphLaunch, graph.value, self._stream.value)

    def new_event(self) -> Any:
        return self._make_handle(self._call(driver.cuEventCreate, 0), driver.cuEventDestroy)

    def record_event(self, event: Any) -> None:
        self._call(driver.cuEventRecord, event.value, self._stream.value)

    def wait(self, event: Any) -> None:
        self._call(driver.cuEventSynchronize, event.value)

    def seconds_between(self, first: Any, last: Any) -> float:
        return float(self._call(driver.cuEventElapsedTime, first.value, last.value)) / 1000

    def _pad_shared_memory(self, launches: Sequence[Launch]) -> list[Launch]:
        """Pad some launches with unused shared memory, to spread their blocks over more SMs."""
        totals = [self._fixed_shared_bytes(own) + own.shared_bytes for own in launches]
        blocks = [own.blocks for own in launches]
        extras = shared_memory_padding(blocks, totals, self._multiprocessors, self._shared_capacity)
        return [
            own._replace(shared_bytes=own.shared_bytes + extra)
            for own, extra in zip(launches, extras, strict=True)
        ]

    def _fixed_shared_bytes(self, launch: Launch) -> int:
        """Return the shared memory that each thread block uses besides its dynamic allocation.

        That is the kernel's static shared memory, plus the amount that the driver reserves.
        """
        static = _ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        declared = self._call(driver.cuFuncGetAttribute, static, launch.kernel[0])
        return int(declared) + self._reserved_shared_bytes

    def _allow_shared_memory(self, function: Any, nbytes: int) -> None:
        """Raise a kernel's limit on dynamic shared memory to at least `nbytes`."""
        limit = _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if nbytes > self._call(driver.cuFuncGetAttribute, limit, function):
            self._call(driver.cuFuncSetAttribute, function, limit, nbytes)
        # Kernels that split the L1 cache and shared memory differently could not overlap.
        carveout = _ATTRIBUTE.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        self._call(driver.cuFuncSetAttribute, function, carveout, 100)

    def _launch(self, launch: Launch, stream: _Handle, starts_early: bool) -> None:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, stream.value
        if starts_early:
            early, ids = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            early.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        # A kernel has one parameter, a struct of 64-bit words.
        words = (ctypes.c_uint64 * len(launch.arguments))(*launch.arguments)
        parameters = ctypes.c_void_p(ctypes.addressof(words))
        self._call(
            driver.cuLaunchKernelEx, config, launch.kernel[0], ctypes.addressof(parameters), 0
        )

    def _new_stream(self) -> _Handle:
        stream = self._call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return self._make_handle(stream, driver.cuStreamDestroy)

    def _make_handle(self, value: Any, release: Callable[[Any], object]) -> _Handle:
        return _Handle(value, self._context, release)

    def _call(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
        _checked(driver.cuCtxSetCurrent(self._context))  # Any thread may be the caller.
        return _checked(function(*arguments))
