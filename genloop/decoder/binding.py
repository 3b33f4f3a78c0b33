"""Binding a step's buffers to a session, by address, so that the cache is never copied."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.providers.memory import ONNX_TYPES, Location
from genloop_kv import Buffer, Memory, View
from genloop_models.plan import CacheGroup, Program

_HOST = Location().for_binding()


class Binding:
    def __init__(
        self, session: ort.InferenceSession, program: Program, memory: Memory, location: Location
    ) -> None:
        self.io = session.io_binding()
        self._raw, self._device = self.io._iobinding, location.for_binding()
        self._program, self._memory = program, memory
        self._dtypes = {feed.name: feed.dtype for feed in program.feeds}
        self._fixed: dict[str, Buffer] = {}
        self._held: dict[str, NDArray[Any]] = {}
        self.logits: Buffer

    def bind_cache(self, groups: Sequence[CacheGroup], views: Sequence[View], batch: int) -> None:
        presents = {}
        for group, view in zip(groups, views, strict=True):
            arenas = view.block.arenas
            for tensor, past, present in zip(
                group.tensors, arenas[view.past_arena], arenas[view.present_arena], strict=True
            ):
                front = [batch] if tensor.flat else [batch, tensor.heads]
                kind = self._device, ONNX_TYPES[tensor.dtype]
                shape = [*front, view.past_rows, tensor.head_size]
                self._raw.bind_input(tensor.past, *kind, shape, past.address)
                shape = [*front, view.present_rows, tensor.head_size]
                presents[tensor.present] = (*kind, shape, present.address)
                self._raw.bind_output(tensor.present, *presents[tensor.present])
        for echo, present_name in self._program.echoes:
            self._raw.bind_output(echo, *presents[present_name])

    def bind_logits(self, buffer: Buffer, batch: int) -> None:
        self.logits, shape = buffer, [batch, buffer.rows // batch, buffer.width]
        self._raw.bind_output(
            self._program.logits, self._device, ONNX_TYPES[buffer.dtype], shape, buffer.address
        )

    def bind_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        """Anew for each step: onnxruntime copies host inputs to a device as they are bound."""
        for name, values in inputs.items():
            self._held[name] = values = np.asarray(values, order="C")
            dtype = ONNX_TYPES[self._dtypes[name]]
            self._raw.bind_input(name, _HOST, dtype, values.shape, values.ctypes.data)

    def fix_inputs(self, inputs: Mapping[str, NDArray[Any]], on_host: Collection[str]) -> None:
        """Give the inputs device buffers that stay put, as a captured graph needs."""
        self.bind_inputs({name: values for name, values in inputs.items() if name in on_host})
        for name in inputs.keys() - on_host:
            dtype, values = self._dtypes[name], inputs[name]
            buffer = self._fixed[name] = self._memory.allocate(1, values.size, dtype)
            self._raw.bind_input(
                name, self._device, ONNX_TYPES[dtype], values.shape, buffer.address
            )

    def write_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> None:
        for name, buffer in self._fixed.items():
            values = inputs[name]
            # Forgotten first, so that an interrupted write is repeated.
            previous = self._held.pop(name, None)
            if previous is None or previous.tobytes() != values.tobytes():
                self._memory.write(buffer, values)
            self._held[name] = values
