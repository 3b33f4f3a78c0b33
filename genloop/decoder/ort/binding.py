"""onnxruntime I/O bindings, which pass buffers by address so that the KV cache is never copied."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import ArrayLike, NDArray

from genloop.decoder.inputs import ForwardBatch
from genloop.decoder.ort.feeds import CONSTANT_ROLES, compute_feed
from genloop.decoder.ort.outputs import OutputBuffers
from genloop.providers.device import HOST, Device
from genloop.providers.memory import ONNX_TYPES, MemoryLocation, aligned
from genloop.providers.ort_binding import raw_binding
from genloop_kv import STORAGE_TYPES, Buffer, GroupView, Memory
from genloop_models.planning.plan import CacheGroup, Feed, Program

_HOST = MemoryLocation().to_ort_device()


class Binding:
    """An onnxruntime I/O binding for steps of one shape, on one set of cache buffers.

    The cache and the outputs are bound once, by address. Each step then only refills the small
    inputs, such as token ids and positions, with `set_inputs`.
    """

    def __init__(
        self, session: ort.InferenceSession, program: Program, memory: Memory, device: Device
    ) -> None:
        self.io = device.new_binding(session)
        self._raw, self._device = raw_binding(self.io), device.location.to_ort_device()
        self._program, self._memory, self._reads_host = program, memory, device is HOST
        # An input bound from the host is copied into the session's own memory. A captured graph
        # uses the same memory for its intermediate results, and overwrites it whenever it replays.
        self._shares_replayed_memory = device.provider.capture is not None
        self._packs_inputs = device.provider.binds_at_offsets
        self._fixed_buffers: dict[str, Buffer | None] = {}
        self._is_replayed = False
        # A device buffer for all the fixed-address inputs that change, and its copy on the host.
        self._packed_inputs: tuple[Buffer, NDArray[np.int32]] | None = None
        self._staged: dict[str, NDArray[Any]] = {}
        self.use_count = 0
        self.outputs: OutputBuffers
        self.all_hidden_states: Buffer | None = None

    def bind_cache(
        self, groups: Sequence[CacheGroup], views: Sequence[GroupView], batch_size: int
    ) -> None:
        presents = {}
        for group, view in zip(groups, views, strict=True):
            arenas = view.block.addresses
            for tensor, past, present in zip(
                group.tensors, arenas[view.past_arena], arenas[view.present_arena], strict=True
            ):
                kind = self._device, ONNX_TYPES[tensor.dtype]
                shape = tensor.shape(batch_size, view.past_rows)
                self._raw.bind_input(tensor.past, *kind, shape, past)
                shape = tensor.shape(batch_size, view.present_rows)
                presents[tensor.present] = (*kind, shape, present)
                self._raw.bind_output(tensor.present, *presents[tensor.present])
        for echo, present_name in self._program.aliased_outputs:
            self._raw.bind_output(echo, *presents[present_name])

    def bind_outputs(self, outputs: OutputBuffers, batch_size: int, num_new: int) -> None:
        self.outputs = outputs
        for output, width, address in outputs.iter_addresses():
            shape = [batch_size, outputs.num_rows // batch_size, width]
            kind = ONNX_TYPES[output.dtype]
            self._raw.bind_output(output.name, self._device, kind, shape, address)
        for output in (output for output in self._program.outputs if output.role == "every_hidden"):
            hidden = self._memory.allocate(batch_size * num_new, output.width, output.dtype)
            self.all_hidden_states = hidden
            kind, shape = ONNX_TYPES[output.dtype], [batch_size, num_new, output.width]
            self._raw.bind_output(output.name, self._device, kind, shape, hidden.address)

    @property
    def num_output_rows(self) -> int:
        """Return the number of rows (token positions) in the longest output buffer."""
        return self.all_hidden_states.num_rows if self.all_hidden_states else self.outputs.num_rows

    def fix_inputs_on_device(self, names: Collection[str], is_replayed: bool = True) -> None:
        """Give each named input a device buffer whose address stays the same from step to step.

        Replaying a GPU graph requires fixed addresses. Pass `is_replayed=False` if this binding
        will not be captured as a graph.
        """
        # Fixed addresses help without a GPU graph too: several inputs can share one upload.
        self._fixed_buffers, self._is_replayed = dict.fromkeys(names), is_replayed

    def set_inputs(
        self, step: ForwardBatch, views: Sequence[GroupView], embeddings: Mapping[str, ArrayLike]
    ) -> None:
        """Set this step's small inputs, such as token ids and positions.

        `views` describes the KV cache buffers. `embeddings` has the outputs of any separate
        embedding graph, such as "inputs_embeds".
        """
        is_replayed, changed = self._is_replayed, []
        for feed in self._program.feeds:
            staged = self._staged.get(feed.name)
            is_fixed = feed.name in self._fixed_buffers
            is_frozen = is_replayed and feed.role == "row_count" and not is_fixed
            if staged is not None and (feed.role in CONSTANT_ROLES or is_frozen):
                if self._shares_replayed_memory and not is_replayed:
                    self._send_input(feed, staged)
                continue
            values = (
                embeddings[feed.role]
                if feed.role in embeddings
                else compute_feed(feed, step, views, is_replayed)
            )
            if staged is None or feed.role == "attention_mask":
                staged, is_new = np.array(values, STORAGE_TYPES[feed.dtype], order="C"), True
            else:
                staged[...], is_new = values, False
            if self._packs_inputs and is_fixed and feed.role not in CONSTANT_ROLES:
                changed.append(feed)
            # The CPU reads the array itself. For a device, it is copied as it is bound.
            elif is_new or not self._reads_host:
                self._send_input(feed, staged)
            # It is recorded last, so that an input is sent again if this step is interrupted.
            self._staged[feed.name] = staged
        if changed:
            self._packed_inputs = self._packed_inputs or self._pack_inputs(changed)
            self._memory.write(*self._packed_inputs)

    def _pack_inputs(self, feeds: Sequence[Feed]) -> tuple[Buffer, NDArray[np.int32]]:
        """Pack these inputs together for one upload, and return (device buffer, host array).

        Every upload waits for the device, so one upload is faster than several.
        """
        sizes = [aligned(self._staged[feed.name].nbytes) for feed in feeds]
        words = np.zeros(sum(sizes) // 4, np.int32)
        buffer = self._memory.allocate(1, len(words), "int32")
        for feed, offset in zip(feeds, accumulate(sizes, initial=0), strict=False):
            values = self._staged[feed.name]
            self._staged[feed.name] = np.ndarray(values.shape, values.dtype, words, offset)
            self._staged[feed.name][...] = values
            kind = ONNX_TYPES[feed.dtype], values.shape
            self._raw.bind_input(feed.name, self._device, *kind, buffer.address + offset)
        return buffer, words

    def _send_input(self, feed: Feed, values: NDArray[Any]) -> None:
        """Pass `values` to onnxruntime as the model input that `feed` describes."""
        kind = ONNX_TYPES[feed.dtype], values.shape
        if feed.name not in self._fixed_buffers:
            self._raw.bind_input(feed.name, _HOST, *kind, values.ctypes.data)
            return
        # Every step reuses one device buffer, since a captured GPU graph reads a fixed address.
        if (buffer := self._fixed_buffers[feed.name]) is None:
            buffer = self._memory.allocate(1, values.size, feed.dtype)
            self._raw.bind_input(feed.name, self._device, *kind, buffer.address)
            self._fixed_buffers[feed.name] = buffer
        self._memory.write(buffer, values)
