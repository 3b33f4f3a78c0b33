"""Allocates and copies KV cache buffers in device memory, through onnxruntime or the GPU driver."""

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
from genloop_kv import STORAGE_TYPES, Buffer, StridedRows
from genloop_models.errors import ProviderError
from genloop_models.store.memos import memoise_on_disk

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
_RESERVED_BYTES = 128 << 20  # Left free, for the kernels and graphs that are loaded at first use.
_ALIGNMENT = 256  # What kernels may assume of any tensor's address.


def aligned(nbytes: int) -> int:
    """Round a tensor's size up, so that the next tensor in the same buffer is aligned."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class MemoryLocation:
    """Identifies a device's memory as onnxruntime does: by device type, index and vendor id."""

    kind: str = "cpu"
    index: int = 0
    vendor: int = -1

    def to_ort_device(self) -> Any:
        return raw_device(self.kind, self.index, self.vendor)


def copier_graph() -> bytes:
    """Return the serialised ONNX graph that copies rows from one buffer to another."""

    def build() -> bytes:
        from genloop_models.planning.helper_graphs import build_row_copy_graph

        return build_row_copy_graph()

    return memoise_on_disk("row copier", build)


class DeviceTensor(NamedTuple):
    """A tensor at a raw address in a device's memory."""

    address: int
    dtype: str
    shape: tuple[int, ...]


def _dummy_session() -> ort.InferenceSession:
    """Create a small CPU session, needed only to wrap device pointers as OrtValues.

    onnxruntime has no direct way to make an OrtValue from a pointer. The workaround is to bind the
    pointer as any session's output, and read the binding's outputs back. The session never runs.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(copier_graph(), options, ["CPUExecutionProvider"])


def _wrap_as_ort_value(
    session: ort.InferenceSession, device: Any, tensor: DeviceTensor
) -> ort.OrtValue:
    # Each tensor needs its own binding: on onnxruntime 1.27, rebinding changes earlier OrtValues.
    binding, kind = session.io_binding(), ONNX_TYPES[tensor.dtype]
    raw_binding(binding).bind_output("result", device, kind, tensor.shape, tensor.address)
    return binding.get_outputs()[0]


def wrap_as_ort_values(
    tensors: Mapping[str, DeviceTensor], location: MemoryLocation
) -> dict[str, ort.OrtValue]:
    """Wrap tensors at raw device addresses as OrtValues, without copying or owning them."""
    session, device = _dummy_session(), location.to_ort_device()
    return {name: _wrap_as_ort_value(session, device, tensor) for name, tensor in tensors.items()}


class DeviceMemory:
    """Allocates cache buffers through onnxruntime. Each subclass has its own way to copy rows."""

    def __init__(self, location: MemoryLocation, free_bytes: Callable[[], int | None]) -> None:
        self._location, self._device = location, location.to_ort_device()
        self._free_bytes = free_bytes

    def allocate(self, num_rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        where = self._location
        try:
            value = ort.OrtValue.ortvalue_from_shape_and_type(
                [num_rows, width], STORAGE_TYPES[dtype], where.kind, where.index, where.vendor
            )
        except Exception as cause:
            raise MemoryError(str(cause)) from cause
        if not value.data_ptr():
            raise MemoryError("the provider's allocator returned no memory")
        buffer = Buffer(value, value.data_ptr(), num_rows, width, dtype)
        if zeroed:
            self._zero(buffer)
        return buffer

    def copy(
        self, source: StridedRows, destination: StridedRows, rows_per_run: int, num_runs: int
    ) -> None:
        raise NotImplementedError

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return np.asarray(buffer.handle.numpy())

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        buffer.handle.update_inplace(np.ascontiguousarray(values).reshape(buffer.num_rows, -1))

    def free_bytes(self) -> int | None:
        return self._free_bytes()

    def _zero(self, buffer: Buffer) -> None:
        self.write(buffer, np.zeros((buffer.num_rows, buffer.width), STORAGE_TYPES[buffer.dtype]))


class GraphCopiedMemory(DeviceMemory):
    """A KV cache allocator that copies within the device by running a small ONNX graph.

    WebGPU needs this class, because WebGPU buffers do not allow pointer arithmetic.
    """

    def __init__(
        self,
        location: MemoryLocation,
        free_bytes: Callable[[], int | None],
        session: ort.InferenceSession,
    ) -> None:
        super().__init__(location, free_bytes)
        self._session = session

    def copy(
        self, source: StridedRows, destination: StridedRows, rows_per_run: int, num_runs: int
    ) -> None:
        def numbers(rows: StridedRows) -> NDArray[np.int64]:
            starts = rows.first + np.arange(num_runs)[:, None] * rows.pitch
            return (starts + np.arange(rows_per_run)).ravel()

        self._scatter(source.buffer, numbers(source), destination.buffer, numbers(destination))

    def _zero(self, buffer: Buffer) -> None:
        zero = self.allocate(1, buffer.width, buffer.dtype)
        super()._zero(zero)
        self._scatter(zero, np.zeros(buffer.num_rows, np.int64), buffer, np.arange(buffer.num_rows))

    def _scatter(
        self,
        source: Buffer,
        from_rows: NDArray[np.int64],
        target: Buffer,
        to_rows: NDArray[np.int64],
    ) -> None:
        # One thread writes a whole row, and recurrent state is a single row of megabytes.
        parts, width = 1, source.row_bytes // 4
        if width > _WIDEST_SCATTERED_ROW:
            parts = width // math.gcd(width, _WIDEST_SCATTERED_ROW)
            from_rows = (from_rows[:, None] * parts + np.arange(parts)).ravel()
            to_rows = (to_rows[:, None] * parts + np.arange(parts)).ravel()
        binding, words = self._session.io_binding(), ONNX_TYPES["int32"]
        raw = raw_binding(binding)
        for bind, name, buffer in (
            (raw.bind_input, "source", source),
            (raw.bind_input, "target", target),
            (raw.bind_output, "result", target),
        ):
            shape = [buffer.num_rows * parts, width // parts]
            bind(name, self._device, words, shape, buffer.address)
        # The gathered rows are a temporary, which the session's arena would keep.
        piece = _PIECE_BYTES * parts // source.row_bytes
        for first in range(0, len(from_rows), piece):
            binding.bind_cpu_input("rows", from_rows[first : first + piece].astype(np.int32))
            binding.bind_cpu_input("to", to_rows[first : first + piece, None].astype(np.int64))
            self._session.run_with_iobinding(binding)


class StridedCopier(Protocol):
    def copy_2d(
        self, dst: int, dst_pitch: int, src: int, src_pitch: int, width_bytes: int, height: int, /
    ) -> None: ...


class StridedMemory(DeviceMemory):
    """A KV cache allocator that copies within the device by calling the GPU vendor's 2D memcpy."""

    def __init__(
        self, location: MemoryLocation, free_bytes: Callable[[], int | None], copier: StridedCopier
    ) -> None:
        super().__init__(location, free_bytes)
        self._copier = copier

    def copy(
        self, source: StridedRows, destination: StridedRows, rows_per_run: int, num_runs: int
    ) -> None:
        size = source.buffer.row_bytes
        to = _address(destination), destination.pitch * size
        self._copier.copy_2d(
            *to, _address(source), source.pitch * size, rows_per_run * size, num_runs
        )


class _CudaAllocation:
    def __init__(self, context: CudaContext, nbytes: int) -> None:
        self.address = context.allocate(max(nbytes, 1))
        weakref.finalize(self, _free, context, self.address).atexit = False


def _free(context: CudaContext, address: int) -> None:
    with suppress(ProviderError):  # As in a forked child, which has no context.
        context.free(address)


class CudaMemory(StridedMemory):
    """A KV cache allocator that calls NVIDIA's driver directly, instead of onnxruntime.

    onnxruntime's allocator never gives freed memory back to the driver. Its copies between host and
    GPU are also slow, taking about 10% of a decode step.
    """

    def __init__(self, location: MemoryLocation, context: CudaContext) -> None:
        super().__init__(location, lambda: max(context.free_bytes() - _RESERVED_BYTES, 0), context)
        self._context = context
        self._pinned = context.allocate_pinned(_PINNED_BYTES)
        raw = (ctypes.c_uint8 * _PINNED_BYTES).from_address(self._pinned)
        self._staging = np.ctypeslib.as_array(raw)
        weakref.finalize(self, context.free_pinned, self._pinned).atexit = False

    def allocate(self, num_rows: int, width: int, dtype: str, zeroed: bool = False) -> Buffer:
        size = num_rows * width * STORAGE_TYPES[dtype].itemsize
        allocation = _CudaAllocation(self._context, size)
        if zeroed:
            self._context.zero(allocation.address, size)
        return Buffer(allocation, allocation.address, num_rows, width, dtype)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        if (size := buffer.num_rows * buffer.row_bytes) > _PINNED_BYTES:
            values = np.empty((buffer.num_rows, buffer.width), STORAGE_TYPES[buffer.dtype])
            self._context.copy(values.ctypes.data, buffer.address, size)
            return values
        self._context.copy(self._pinned, buffer.address, size)
        staged = self._staging[:size].view(STORAGE_TYPES[buffer.dtype])
        return staged.reshape(buffer.num_rows, -1).copy()

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values, STORAGE_TYPES[buffer.dtype])
        values = values.reshape(buffer.num_rows, buffer.width)
        self._context.copy(buffer.address, values.ctypes.data, values.nbytes)


class ViewCopiedMemory(DeviceMemory):
    """A KV cache allocator that copies within the device by calling `ort.copy_tensors`.

    It is the fallback for AMD GPUs when HIP's runtime library, which has a memcpy, is missing.
    """

    def __init__(self, location: MemoryLocation, free_bytes: Callable[[], int | None]) -> None:
        super().__init__(location, free_bytes)
        self._session = _dummy_session()

    def copy(
        self, source: StridedRows, destination: StridedRows, rows_per_run: int, num_runs: int
    ) -> None:
        # Unlike `GraphCopiedMemory`, this gives AMD's provider no ONNX graph to compile.
        sources = [self._view(source, run, rows_per_run) for run in range(num_runs)]
        destinations = [self._view(destination, run, rows_per_run) for run in range(num_runs)]
        ort.copy_tensors(sources, destinations)

    def _view(self, rows: StridedRows, run: int, rows_per_run: int) -> ort.OrtValue:
        size = rows.buffer.row_bytes
        address = _address(rows) + run * rows.pitch * size
        tensor = DeviceTensor(address, "uint8", (rows_per_run * size,))
        return _wrap_as_ort_value(self._session, self._device, tensor)


def _address(rows: StridedRows) -> int:
    return rows.buffer.address + rows.first * rows.buffer.row_bytes
