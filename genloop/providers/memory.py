"""Allocates and copies KV cache buffers in device memory, with a class for each copy method."""

import ctypes
import math
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.providers.cuda_driver import CudaContext
from genloop.providers.ort_binding import raw_binding, raw_device
from genloop_kv import STORAGE_TYPES, Buffer, Rows
from genloop_models.errors import ProviderError
from genloop_models.store.memos import remembered

# TensorProto's numbers, which bindings accept for every type, bfloat16 included.
ONNX_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "bfloat16": 16,
}

_PIECE_BYTES = 16 << 20
_WIDEST_SCATTERED_ROW = 512  # In 32-bit words.
_PINNED_BYTES = 16 << 20  # The logits of a full batch.
_DRIVER_BYTES = 128 << 20  # Left free, for the kernels and graphs that are loaded at first use.
_ALIGNMENT = 256  # What kernels may assume of any tensor's address.


def aligned(nbytes: int) -> int:
    """Round a tensor's size up, so that the next tensor in the same buffer is aligned."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Location:
    """Identifies a device's memory as onnxruntime does: by device type, index and vendor id."""

    kind: str = "cpu"
    index: int = 0
    vendor: int = -1

    def for_binding(self) -> Any:
        return raw_device(self.kind, self.index, self.vendor)


def copier_graph() -> bytes:
    """Return the serialised ONNX graph that copies rows from one buffer to another."""

    def build() -> bytes:
        from genloop_models.planning.helper_graphs import row_copier

        return row_copier()

    return remembered("row copier", build)


class DeviceTensor(NamedTuple):
    """A tensor at a raw address in a device's memory."""

    address: int
    dtype: str
    shape: tuple[int, ...]


def _viewing_session() -> ort.InferenceSession:
    """Create a dummy session, which never runs, for wrapping raw addresses as OrtValues.

    onnxruntime can wrap an address only by binding it as a session's output.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(copier_graph(), options, ["CPUExecutionProvider"])


def _view(session: ort.InferenceSession, device: Any, tensor: DeviceTensor) -> ort.OrtValue:
    # A binding each: on onnxruntime 1.27, rebinding changes the views given out before.
    binding, kind = session.io_binding(), ONNX_TYPES[tensor.dtype]
    raw_binding(binding).bind_output("result", device, kind, tensor.shape, tensor.address)
    return binding.get_outputs()[0]


def views_of(tensors: Mapping[str, DeviceTensor], location: Location) -> dict[str, ort.OrtValue]:
    """Wrap tensors at raw device addresses as OrtValues, without copying or owning them."""
    session, device = _viewing_session(), location.for_binding()
    return {name: _view(session, device, tensor) for name, tensor in tensors.items()}


class DeviceMemory:
    """Allocates cache buffers through onnxruntime. Each subclass has its own way to copy rows."""

    def __init__(self, location: Location, free_bytes: Callable[[], int | None]) -> None:
        self._location, self._device = location, location.for_binding()
        self._free_bytes = free_bytes

    def allocate(self, rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        where = self._location
        try:
            value = ort.OrtValue.ortvalue_from_shape_and_type(
                [rows, width], STORAGE_TYPES[dtype], where.kind, where.index, where.vendor
            )
        except Exception as cause:
            raise MemoryError(str(cause)) from cause
        if not value.data_ptr():
            raise MemoryError("the provider's allocator returned no memory")
        buffer = Buffer(value, value.data_ptr(), rows, width, dtype)
        if zeroed:
            self._zero(buffer)
        return buffer

    def copy(self, source: Rows, target: Rows, count: int, runs: int) -> None:
        raise NotImplementedError

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return np.asarray(buffer.handle.numpy())

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        buffer.handle.update_inplace(np.ascontiguousarray(values).reshape(buffer.rows, -1))

    def free_bytes(self) -> int | None:
        return self._free_bytes()

    def _zero(self, buffer: Buffer) -> None:
        self.write(buffer, np.zeros((buffer.rows, buffer.width), STORAGE_TYPES[buffer.dtype]))


class GraphCopiedMemory(DeviceMemory):
    """Device memory that copies cache rows by running a small ONNX graph.

    WebGPU needs this method, because its buffers do not allow pointer arithmetic.
    """

    def __init__(
        self,
        location: Location,
        free_bytes: Callable[[], int | None],
        session: ort.InferenceSession,
    ) -> None:
        super().__init__(location, free_bytes)
        self._session = session

    def copy(self, source: Rows, target: Rows, count: int, runs: int) -> None:
        def numbers(rows: Rows) -> NDArray[np.int64]:
            return (rows.first + np.arange(runs)[:, None] * rows.pitch + np.arange(count)).ravel()

        self._scatter(source.buffer, numbers(source), target.buffer, numbers(target))

    def _zero(self, buffer: Buffer) -> None:
        zero = self.allocate(1, buffer.width, buffer.dtype)
        super()._zero(zero)
        self._scatter(zero, np.zeros(buffer.rows, np.int64), buffer, np.arange(buffer.rows))

    def _scatter(
        self, source: Buffer, rows: NDArray[np.int64], target: Buffer, to: NDArray[np.int64]
    ) -> None:
        # One thread writes a whole row, and recurrent state is a single row of megabytes.
        parts, width = 1, source.row_bytes // 4
        if width > _WIDEST_SCATTERED_ROW:
            parts = width // math.gcd(width, _WIDEST_SCATTERED_ROW)
            rows, to = ((x[:, None] * parts + np.arange(parts)).ravel() for x in (rows, to))
        binding, words = self._session.io_binding(), ONNX_TYPES["int32"]
        raw = raw_binding(binding)
        for bind, name, buffer in (
            (raw.bind_input, "source", source),
            (raw.bind_input, "target", target),
            (raw.bind_output, "result", target),
        ):
            bind(name, self._device, words, [buffer.rows * parts, width // parts], buffer.address)
        # The gathered rows are a temporary, which the session's arena would keep.
        piece = _PIECE_BYTES * parts // source.row_bytes
        for first in range(0, len(rows), piece):
            binding.bind_cpu_input("rows", rows[first : first + piece].astype(np.int32))
            binding.bind_cpu_input("to", to[first : first + piece, None].astype(np.int64))
            self._session.run_with_iobinding(binding)


class StridedCopier(Protocol):
    def copy_2d(
        self,
        target: int,
        target_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        height: int,
        /,
    ) -> None: ...


class StridedMemory(DeviceMemory):
    """Device memory that copies rows with the vendor's two-dimensional memcpy."""

    def __init__(
        self, location: Location, free_bytes: Callable[[], int | None], copier: StridedCopier
    ) -> None:
        super().__init__(location, free_bytes)
        self._copier = copier

    def copy(self, source: Rows, target: Rows, count: int, runs: int) -> None:
        size = source.buffer.row_bytes
        sides = _address(target), target.pitch * size, _address(source), source.pitch * size
        self._copier.copy_2d(*sides, count * size, runs)


class _CudaAllocation:
    def __init__(self, context: CudaContext, size: int) -> None:
        self.address = context.allocate(max(size, 1))
        weakref.finalize(self, _free, context, self.address).atexit = False


def _free(context: CudaContext, address: int) -> None:
    with suppress(ProviderError):  # As in a forked child, which has no context.
        context.free(address)


class CudaMemory(StridedMemory):
    """Device memory that is allocated and copied through NVIDIA's driver.

    onnxruntime is bypassed because its allocator never returns memory to the driver, and because
    its transfers take a tenth of a decode step's time.
    """

    def __init__(self, location: Location, context: CudaContext) -> None:
        super().__init__(location, lambda: max(context.free_bytes() - _DRIVER_BYTES, 0), context)
        self._context = context
        self._pinned = context.allocate_pinned(_PINNED_BYTES)
        self._staging = np.ctypeslib.as_array(
            (ctypes.c_uint8 * _PINNED_BYTES).from_address(self._pinned)
        )
        weakref.finalize(self, context.free_pinned, self._pinned).atexit = False

    def allocate(self, rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        size = rows * width * STORAGE_TYPES[dtype].itemsize
        allocation = _CudaAllocation(self._context, size)
        if zeroed:
            self._context.zero(allocation.address, size)
        return Buffer(allocation, allocation.address, rows, width, dtype)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        if (size := buffer.rows * buffer.row_bytes) > _PINNED_BYTES:
            values = np.empty((buffer.rows, buffer.width), STORAGE_TYPES[buffer.dtype])
            self._context.copy(values.ctypes.data, buffer.address, size)
            return values
        self._context.copy(self._pinned, buffer.address, size)
        return (
            self._staging[:size].view(STORAGE_TYPES[buffer.dtype]).reshape(buffer.rows, -1).copy()
        )

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values, STORAGE_TYPES[buffer.dtype]).reshape(
            buffer.rows, buffer.width
        )
        self._context.copy(buffer.address, values.ctypes.data, values.nbytes)


class ViewCopiedMemory(DeviceMemory):
    """Device memory that copies cache rows with `ort.copy_tensors`, using one view per head.

    AMD's provider uses this class when the HIP runtime is missing. The alternative is to copy by
    running an ONNX graph, but the provider would have to compile that graph.
    """

    def __init__(self, location: Location, free_bytes: Callable[[], int | None]) -> None:
        super().__init__(location, free_bytes)
        self._session = _viewing_session()

    def copy(self, source: Rows, target: Rows, count: int, runs: int) -> None:
        ort.copy_tensors(
            *([self._view(rows, run, count) for run in range(runs)] for rows in (source, target))
        )

    def _view(self, rows: Rows, run: int, count: int) -> ort.OrtValue:
        size = rows.buffer.row_bytes
        address = _address(rows) + run * rows.pitch * size
        return _view(self._session, self._device, DeviceTensor(address, "uint8", (count * size,)))


def _address(rows: Rows) -> int:
    return rows.buffer.address + rows.first * rows.buffer.row_bytes
