"""Python bindings for HIP's runtime library and for its compiler, hipRTC.

The hip-python package is used where it is installed. That package has no wheel for Windows, so the
same calls can also go through ctypes. Device ids follow HIP's numbering. Handles and addresses are
integers.
"""

import ctypes
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from struct import unpack_from
from typing import Any, Literal

from genloop.kernels.gpu import KernelError

LibraryName = Literal["amdhip64", "hiprtc"]

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
MEMCPY_DEFAULT = 4  # hipMemcpyDefault
_PROPERTIES_BYTES = 1472  # The size of hipDeviceProp_t, whose layout is fixed since ROCm 6.


def _out(*kinds: Any) -> list[Any]:
    return [POINTER(kind) for kind in kinds]


# Each function's parameters. Those that `_out` marks are results, which `call` returns.
_PARAMETERS: dict[str, list[Any]] = {
    "hipDeviceSynchronize": [],
    "hipDriverGetVersion": _out(c_int),
    "hipEventCreate": _out(c_void_p),
    "hipEventDestroy": [c_void_p],
    "hipEventElapsedTime": [*_out(c_float), c_void_p, c_void_p],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventSynchronize": [c_void_p],
    "hipFree": [c_void_p],
    "hipGetDevice": _out(c_int),
    "hipGetDeviceCount": _out(c_int),
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipGetLastError": [],
    "hipHostFree": [c_void_p],
    "hipHostGetDevicePointer": [*_out(c_void_p), c_void_p, c_uint],
    "hipHostMalloc": [*_out(c_void_p), c_size_t, c_uint],
    "hipMalloc": [*_out(c_void_p), c_size_t],
    "hipMemGetInfo": _out(c_size_t, c_size_t),
    "hipMemcpy": [c_void_p, c_void_p, c_size_t, c_int],
    "hipMemcpy2D": [c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int],
    "hipMemset": [c_void_p, c_int, c_size_t],
    "hipModuleGetFunction": [*_out(c_void_p), c_void_p, c_char_p],
    "hipModuleLoadData": [*_out(c_void_p), c_char_p],
    "hipModuleUnload": [c_void_p],
    "hipRuntimeGetVersion": _out(c_int),
    "hipSetDevice": [c_int],
    "hipStreamCreateWithFlags": [*_out(c_void_p), c_uint],
    "hipStreamDestroy": [c_void_p],
    "hiprtcCompileProgram": [c_void_p, c_int, c_void_p],
    "hiprtcCreateProgram": [*_out(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p],
    "hiprtcDestroyProgram": [c_void_p],
    "hiprtcGetCode": [c_void_p, c_void_p],
    "hiprtcGetCodeSize": [c_void_p, *_out(c_size_t)],
    "hiprtcGetProgramLog": [c_void_p, c_void_p],
    "hiprtcGetProgramLogSize": [c_void_p, *_out(c_size_t)],
    "hiprtcVersion": _out(c_int, c_int),
}
_OUTPUT_TYPES = set(_out(c_float, c_int, c_size_t, c_void_p))


@dataclass(frozen=True)
class HipDevice:
    name: str
    architecture: str  # Such as "gfx1151".
    integrated: bool  # It shares the host's memory.
    total_bytes: int
    multiprocessors: int  # On RDNA, these are pairs of compute units.
    max_shared_bytes: int  # The most shared memory that a block may have.


class HipLibrary:
    """Calls HIP's runtime or hipRTC through ctypes. Failures raise KernelError or MemoryError."""

    def __init__(self, path: str) -> None:
        self.path = path

    def call(self, function: str, *arguments: object) -> Any:
        """Call a HIP function by name.

        Returns the value of the function's output parameter. If the function has several output
        parameters or none, returns a list of their values. Raises KernelError or MemoryError if the
        call fails.
        """
        status, *results = self._call_unchecked(function, *arguments)
        self.check(function, status)
        return results[0] if len(results) == 1 else results

    def check(self, function: str, status: int) -> None:
        if not status:
            return
        if function.startswith("hiprtc"):
            raise KernelError(f"{function} failed with hipRTC's error {status}")
        # HIP keeps a thread's last error, and the provider would take this one for its own.
        self._call_unchecked("hipGetLastError")
        if status == _OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory")
        raise KernelError(f"{function} failed with {self._error_name(status)} ({status})")

    def device_count(self) -> int:
        status, count = self._call_unchecked("hipGetDeviceCount")
        self.check("hipGetDeviceCount", 0 if status == _NO_DEVICE else status)
        return 0 if status else int(count)

    def describe(self, device_id: int) -> HipDevice:
        raw = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        self.call("hipGetDevicePropertiesR0600", ctypes.addressof(raw), device_id)
        name, total, shared, count, integrated, architecture = unpack_from(
            "<256s 32x Q Q 84x i 4x i 760x 256s", raw
        )
        return _make_device(name, architecture, integrated, total, count, shared)

    @cached_property
    def launch_kernel(self) -> Callable[..., int]:
        """A binding of hipModuleLaunchKernel that does not release the GIL.

        A decode step has hundreds of launches. If each launch released the GIL, another thread
        could hold it for a whole switch interval (5 ms) every time.
        """
        function = ctypes.PyDLL(self.path).hipModuleLaunchKernel
        function.argtypes = [c_void_p, *[c_uint] * 7, *[c_void_p] * 3]
        return function

    @cached_property
    def _dll(self) -> Any:
        return ctypes.CDLL(self.path)

    def _call_unchecked(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        """Call a HIP C function by name, and return (status, *outputs).

        This method allocates the C function's output parameters, so `arguments` has only inputs.
        """
        kinds, given = _PARAMETERS[function], iter(arguments)
        values = [kind._type_() if kind in _OUTPUT_TYPES else next(given) for kind in kinds]
        try:
            entry = getattr(self._dll, function)
        except AttributeError:
            raise KernelError(f"{self.path} lacks {function}: it is too old") from None
        entry.argtypes = kinds
        results = [v for kind, v in zip(kinds, values, strict=True) if kind in _OUTPUT_TYPES]
        return entry(*values), *(result.value or 0 for result in results)

    def _error_name(self, status: int) -> str:
        self._dll.hipGetErrorName.restype = c_char_p
        return _text(self._dll.hipGetErrorName(status))


class _HipPython(HipLibrary):
    """Calls HIP's runtime through the hip-python package, version 7.x or 10.x."""

    def __init__(self, bindings: Any) -> None:
        super().__init__("libamdhip64.so")  # The name that it opens.
        self._hip = bindings

    def describe(self, device_id: int) -> HipDevice:
        try:
            found = self.call("hipGetDeviceProperties", device_id)
        except TypeError:  # 7.x fills a structure that the caller supplies.
            self.call("hipGetDeviceProperties", found := self._hip.hipDeviceProp_t(), device_id)
        sizes = found.totalGlobalMem, found.multiProcessorCount, found.sharedMemPerBlock
        return _make_device(found.name, found.gcnArchName, found.integrated, *sizes)

    def _call_unchecked(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        if function.startswith("hipMemcpy"):
            arguments = *arguments[:-1], self._hip.hipMemcpyKind(arguments[-1])
        try:
            status, *results = getattr(self._hip, function)(*arguments)
        except RuntimeError as cause:  # The library, and each symbol, is looked up on first use.
            raise KernelError(
                f"hip-python cannot load {function} from ROCm's library libamdhip64: install a "
                "ROCm that matches hip-python's version, and put it on the library search path"
            ) from cause
        if POINTER(c_void_p) in _PARAMETERS.get(function, ()):
            results = [int(result or 0) for result in results]
        return int(status), *results

    def _error_name(self, status: int) -> str:
        return str(self._hip.hipError_t(status).name)


def open_runtime(provider_folder: Path | None) -> HipLibrary:
    """Load the copy of the HIP runtime that the execution provider uses.

    A second copy of the runtime could not access the provider's GPU memory. `provider_folder` is
    searched for the library first.
    """
    if not any(_find_library_files("amdhip64", provider_folder)):
        # Without a ROCm that suits it, hip-python imports but cannot be called.
        with suppress(ImportError, KernelError):
            library = _HipPython(importlib.import_module("hip").hip)
            library.device_count()
            return library
    return _open("amdhip64", provider_folder)


def open_compiler(provider_folder: Path | None) -> HipLibrary:
    return _open("hiprtc", provider_folder)


def _open(name: LibraryName, provider_folder: Path | None) -> HipLibrary:
    if sys.platform == "win32":
        # Given a bare name, Windows returns the copy of the library that is already loaded.
        folders = [Path(part) for part in os.environ.get("PATH", "").split(os.pathsep) if part]
        on_path = (path for folder in folders for path in _find_library_files(name, folder))
        others = [f"{name}_7.dll", *on_path]
    else:
        # Only a full ROCm install has the plain name. A runtime-only install has the numbered one.
        others = [f"lib{name}.so.7", f"lib{name}.so"]
    for path in (*_find_library_files(name, provider_folder), *others):
        with suppress(OSError):
            ctypes.CDLL(path)
            return HipLibrary(path)
    raise KernelError(f"ROCm's library {name} was not found, or does not load")


def _find_library_files(name: LibraryName, folder: Path | None) -> Iterator[str]:
    """Yield the library's files in `folder`, such as amdhip64_7.dll, newest version first."""
    pattern = f"{name}[_0-9]*.dll" if sys.platform == "win32" else f"lib{name}.so*"
    with suppress(OSError):
        yield from sorted(map(str, folder.absolute().glob(pattern) if folder else ()), reverse=True)


def _make_device(
    name: bytes | str, architecture: bytes | str, integrated: int, *sizes: int
) -> HipDevice:
    # An architecture's name may be followed by feature flags.
    return HipDevice(_text(name), _text(architecture).partition(":")[0], bool(integrated), *sizes)


def _text(value: bytes | str) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return text.partition("\0")[0]
