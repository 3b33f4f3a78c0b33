"""A device's queue of work, which the host fills without waiting. CUDA calls it a stream."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from genloop.providers.cuda_driver import CudaContext
from genloop_kv import Buffer

LARGEST_DOWNLOAD = 1 << 20
_PINNED_BYTES = 2 * LARGEST_DOWNLOAD
CUDA_STREAM_OPTION = "user_compute_stream"

# Streams, each with its pinned memory, are reused and never destroyed: a session may outlive its
# queue by a moment.
_SPARES = defaultdict[CudaContext, list[tuple[int, int]]](list)


class Queue(Protocol):
    """Copies, and the runs of sessions that were given `options`, happen in the order asked."""

    @property
    def options(self) -> Mapping[str, str]:
        """The provider options that make a session run in this queue."""

    def upload(self, buffer: Buffer, words: NDArray[np.int32]) -> None:
        """The words may be changed as soon as this returns."""

    def copy(self, target: int, source: int, size: int) -> None:
        """So many bytes, between two addresses on the device."""

    def download(self, *buffers: Buffer) -> None:
        """Of buffers of 32-bit words, for `wait` to return. Two of `LARGEST_DOWNLOAD` fit."""

    def wait(self) -> list[NDArray[Any]]:
        """Until the queue is empty. Returns copies of what the last `download` asked for."""


class CudaQueue:
    def __init__(self, context: CudaContext) -> None:
        self._context = context
        spares = _SPARES[context]
        try:
            self._stream, self._pinned = spares.pop()
        except IndexError:
            self._stream = context.create_stream()
            self._pinned = context.allocate_pinned(_PINNED_BYTES)
        words = (ctypes.c_int32 * (_PINNED_BYTES // 4)).from_address(self._pinned)
        self._words = np.ctypeslib.as_array(words)
        self._downloads: list[NDArray[np.int32]] = []
        self.options = {CUDA_STREAM_OPTION: str(self._stream)}
        weakref.finalize(self, spares.append, (self._stream, self._pinned))

    def upload(self, buffer: Buffer, words: NDArray[np.int32]) -> None:
        # The driver takes its own copy of ordinary host memory before it returns.
        self._context.queue_copy(self._stream, buffer.address, words.ctypes.data, words.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        self._context.queue_copy(self._stream, target, source, size)

    def download(self, *buffers: Buffer) -> None:
        self._downloads, start = [], 0
        for buffer in buffers:
            count = buffer.rows * buffer.width
            self.copy(self._pinned + 4 * start, buffer.address, 4 * count)
            self._downloads.append(self._words[start : start + count])
            start += count

    def wait(self) -> list[NDArray[Any]]:
        self._context.wait(self._stream)
        return [words.copy() for words in self._downloads]
