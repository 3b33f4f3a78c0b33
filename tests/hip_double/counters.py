"""Reads what the double has done in this process."""

import ctypes
from pathlib import Path
from typing import NamedTuple


class Counts(NamedTuple):
    """Totals since the last reset, in the order of `Counts` in src/counters.h."""

    allocations: int
    allocated_bytes: int
    largest_allocation: int
    frees: int
    live_bytes: int  # A reset leaves this as it is.
    host_transfers: int  # To the device or from it.
    host_transfer_bytes: int
    largest_host_transfer: int
    # The host transfers by direction. A CPU-resident input or output shows as one of these,
    # because onnxruntime copies it before the provider sees it.
    uploads: int
    downloads: int
    device_transfers: int  # Within the device.
    device_transfer_bytes: int
    compilations: int
    context_loads: int  # Sessions opened from an EPContext export.
    unranked_values: int  # In compiled graphs. A value of unknown rank can crash AMD's compiler.
    runs: int
    silent_failures: int
    fatals: int  # Mistakes that would have killed the process or corrupted memory.
    claims: int  # Graphs that it was asked about. AMD's provider compiles a graph to answer.
    weight_bytes: int  # In compiled graphs, after onnxruntime has folded constants.
    tunings: int  # Steps with a number of rows that a model's quantised matmuls had not met.
    gpu_bytes: int  # The part of `live_bytes` that came from hipMalloc. A reset leaves it too.
    launches: int  # Of genloop's own kernels.
    synchronisations: int  # By genloop's own calls of HIP.
    microseconds: int  # A clock that only runs and launches advance, so that trials repeat.


class Counters:
    def __init__(self, library: Path | str) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.hip_double_read.restype = ctypes.c_bool

    def read(self) -> Counts:
        values = (ctypes.c_int64 * len(Counts._fields))()
        size = ctypes.c_size_t(ctypes.sizeof(values))
        if not self._library.hip_double_read(values, size):
            raise RuntimeError("Counts differs between counters.py and src/counters.h")
        return Counts(*values)

    def reset(self) -> None:
        """Zero the counts, and cancel a planned failure."""
        self._library.hip_double_reset()

    def fail_silently(self, after_runs: int = 0) -> None:
        """Make one run report success without writing its outputs: by default, the next."""
        self._library.hip_double_fail_silently(ctypes.c_int64(after_runs))
