"""A stand-in for a GPU, which builds the fused kernels' own source for the host and runs it there.

Models are converted and planned as for CUDA. The CPU cannot run those graphs, so sessions are left
out, and every step must be short enough for the fused kernels.
"""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from genloop.kernels.gpu import Allocation, KernelError
from genloop.kernels.launch_config import KernelSettings
from genloop.providers import table
from genloop.providers.device import Device
from genloop.runtime import loading
from genloop_kv import HostMemory
from host_gpu.building import COMPILER, BuildError, build

__all__ = ["COMPILER", "HostGpu", "as_the_device", "provider"]


@cache
def _library(source):
    try:
        return ctypes.CDLL(str(build(source)))
    except BuildError as failure:
        raise KernelError(str(failure)) from None


@dataclass(eq=False)
class _Event:
    place: int = 0  # How many launches precede it.


class HostGpu:
    """A `Gpu` on the host. It runs kernels only when they are awaited, as late as a device may."""

    compiler_id = "the host's"

    def __init__(self):
        self.settings_by_name = {"default": KernelSettings(3, 99 << 10)}
        self.pending, self._done = [], 0

    def compile(self, source):
        return source.encode()

    def load(self, image, names):
        library = _library(image.decode())
        return [getattr(library, f"launch_{name}") for name in names]

    def allocate(self, nbytes):
        memory = self.allocate_pinned(nbytes)
        memory[:] = 0xFF  # NaN, in every float type.
        return Allocation(memory.ctypes.data, memory)

    def allocate_pinned(self, nbytes):
        raw = np.zeros(nbytes + 256, np.uint8)
        return raw[-raw.ctypes.data % 256 :][:nbytes]

    def read(self, address, into):
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def launch(self, launch):
        self.replay(self.capture_graph([launch]))

    def capture_graph(self, launches):
        return [
            (kernel, blocks, threads, (ctypes.c_uint64 * len(words))(*words))
            for kernel, blocks, threads, words, _ in launches
        ]

    def replay(self, graph):
        self.pending += graph

    def new_event(self):
        return _Event()

    def record_event(self, event):
        event.place = self._done + len(self.pending)

    def wait(self, event):
        while self._done < event.place:
            kernel, *arguments = self.pending.pop(0)
            kernel(*arguments)
            self._done += 1

    def seconds_between(self, first, last):
        return 0.0


class _IdleMemory(HostMemory):
    """Host memory that fails if it is used while kernels are pending, which would be a race."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __getattribute__(self, name):
        assert name not in ("allocate", "copy", "read", "write") or not self._gpu.pending
        return super().__getattribute__(name)


class _Sessionless(Device):
    def create_session(self, *arguments):
        return SimpleNamespace(get_inputs=list)


def provider():
    """Return CUDA's provider entry, whatever onnxruntime is installed, without graph capture."""
    return replace(table._CUDA, capture=None, growth_rows=32)


@contextmanager
def as_the_device(gpu=None, device_type=_Sessionless):
    """Make every load within this context use the stand-in as its device."""
    gpu = gpu or HostGpu()
    device = device_type(
        provider(), "a stand-in", make_memory=lambda _: _IdleMemory(gpu), make_gpu=lambda: gpu
    )
    with (
        patch.object(loading, "devices_to_try", lambda *_: iter([device])),
        patch.object(os, "cpu_count", lambda: 1),  # One file to compile, and one reader.
    ):
        yield gpu
