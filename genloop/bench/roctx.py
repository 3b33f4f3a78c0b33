"""Marks named ranges for AMD's profiler, `rocprofv3 --marker-trace`, if ROCTx is installed."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# rocprofv3's own library, then the older roctracer's. ROCm for Windows has neither.
_NAMES = ("librocprofiler-sdk-roctx.so.1", "libroctx64.so.4")
_ROOT_VARIABLES = ("ROCM_PATH", "THEROCK_DIST")
_DEFAULT_ROOT = "/opt/rocm"


@cache
def _library() -> ctypes.CDLL | None:
    roots = [*filter(None, map(os.environ.get, _ROOT_VARIABLES)), _DEFAULT_ROOT]
    for name in _NAMES:
        for path in (name, *(str(Path(root, "lib", name)) for root in roots)):
            with suppress(OSError):
                return ctypes.CDLL(path)
    return None


def library_name() -> str | None:
    """Return the file name of the ROCTx library, or None if none is found."""
    library = _library()
    return Path(library._name).name if library else None


@contextmanager
def profiler_range(name: str) -> Iterator[None]:
    """Mark the body of a `with` statement as a named range in AMD's profiler.

    Ranges may be nested, and each range belongs to the thread that opened it. Nothing is marked if
    the ROCTx library is not installed.
    """
    library = _library()
    if library:
        library.roctxRangePushA(name.encode())
    try:
        yield
    finally:
        if library:
            library.roctxRangePop()
