"""Cache buffers in a device's memory, and the ways of copying rows within it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.providers.hip_runtime import HipRuntime
from genloop_kv import STORAGE_TYPES, Buffer, Rows
from genloop_models.prepared import remembered

# TensorProto's numbers, which bindings accept for every type, bfloat16 included.
ONNX_TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}

_PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class Location:
    """A kind of memory, as onnxruntime names it."""

    kind: str = "cpu"
    index: int = 0
    vendor: int = -1

    def for_binding(self) -> Any:
        # The public binding calls drop the vendor id, without which AMD's memory is not found.
        return ort.OrtDevice.make(self.kind, self.index, self.vendor)._get_c_device()


def copier_graph() -> bytes:
    def build() -> bytes:
        from genloop_models.graph.helpers import row_copier

        return row_copier()

    return remembered("row copier", build)


class DeviceMemory:
    """Subclasses copy rows."""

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
    """Copies by running a graph, which needs no address arithmetic: WebGPU has none."""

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
        binding, words = self._session.io_binding(), ONNX_TYPES["int32"]
        raw = binding._iobinding
        for bind, name, buffer in (
            (raw.bind_input, "source", source),
            (raw.bind_input, "target", target),
            (raw.bind_output, "result", target),
        ):
            bind(name, self._device, words, [buffer.rows, buffer.row_bytes // 4], buffer.address)
        # The gathered rows are a temporary, which the session's arena would keep.
        piece = _PIECE_BYTES // source.row_bytes
        for first in range(0, len(rows), piece):
            binding.bind_cpu_input("rows", rows[first : first + piece].astype(np.int32))
            binding.bind_cpu_input("to", to[first : first + piece, None].astype(np.int64))
            self._session.run_with_iobinding(binding)


class AddressedMemory(DeviceMemory):
    """Copies between addresses, since a helper graph would have to be compiled."""

    def __init__(
        self, location: Location, free_bytes: Callable[[], int | None], hip: HipRuntime | None
    ) -> None:
        super().__init__(location, free_bytes)
        self._hip = hip
        # Never run: binding one of its outputs is the only way to get a view of device memory.
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self._views = ort.InferenceSession(copier_graph(), options, ["CPUExecutionProvider"])

    def copy(self, source: Rows, target: Rows, count: int, runs: int) -> None:
        size = source.buffer.row_bytes
        read, written = (rows.buffer.address + rows.first * size for rows in (source, target))
        if self._hip:
            pitches = target.pitch * size, source.pitch * size
            self._hip.copy_2d(written, pitches[0], read, pitches[1], count * size, runs)
            return
        ort.copy_tensors(
            [self._view(read + run * source.pitch * size, count * size) for run in range(runs)],
            [self._view(written + run * target.pitch * size, count * size) for run in range(runs)],
        )

    def _view(self, address: int, size: int) -> ort.OrtValue:
        # A binding each: on onnxruntime 1.27, rebinding changes the views given out before.
        binding = self._views.io_binding()
        binding._iobinding.bind_output("result", self._device, np.uint8, [size], address)
        return binding.get_outputs()[0]
