"""The small buffers of a round of drafts, and binding them and the target's cache to a step."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.decoder.floats import stored_as
from genloop.providers.device import Device
from genloop.providers.memory import ONNX_TYPES, aligned
from genloop.providers.ort_binding import raw_binding
from genloop_kv import STORAGE_TYPES, Buffer, Memory, View
from genloop_models.planning.assistant.plan import KEPT_DRAFTS, Fit

_CARRIED = "token", "hidden", "drafts"  # What each step gives the next.
_TABLED_POSITIONS = 32

_Form = tuple[str, tuple[int, ...]]  # A tensor's type and shape.


class _Tensor(NamedTuple):
    """A tensor on the device, and the host array that it is uploaded from."""

    dtype: str
    shape: tuple[int, ...]
    buffer: Buffer
    offset: int
    staged: NDArray[Any]


class DraftBuffers:
    """A round's inputs, and the two turns' tokens and states, for cache buffers of one size."""

    def __init__(
        self, fit: Fit, angle_dtype: str, rows: Sequence[int], memory: Memory, device: Device
    ) -> None:
        self.fit, self.device = fit, device
        self._memory = memory
        self._angle_dtype = angle_dtype
        self._tabled = range(0)  # The positions that the tables of cosines and sines have.
        self._tables: list[tuple[NDArray[Any], NDArray[Any]]] = []  # Each after its staged input.
        dtype = fit.reads[0].tensor.activation_dtype
        self._blocked = stored_as(np.array(-6e4 if dtype == "float16" else -1e30), dtype)
        self.tensors: dict[str, _Tensor] = {}

        state: dict[str, _Form] = {
            "token": ("int32", (1, 1)),
            "hidden": (fit.hidden.dtype, (1, 1, fit.hidden.width)),
        }
        uploaded = {f"{name}.0": form for name, form in state.items()}
        for read, count in zip(fit.reads, rows, strict=True):
            angles = angle_dtype, (1, 1, read.tensor.head_size // 2)
            parts = {"cos": angles, "sin": angles, "bias": (dtype, (1, 1, 1, count))}
            uploaded |= {f"{read.layer_type}.{part}": form for part, form in parts.items()}
        # Each upload waits for the device, so they share a buffer where the provider allows.
        is_joined = device.provider.binds_at_offsets
        shares = [uploaded] if is_joined else [{name: form} for name, form in uploaded.items()]
        self.uploads = [self._allocate(share) for share in shares]
        for name, form in state.items():
            self._allocate({f"{name}.1": form})
        for turn in (0, 1):
            self._allocate({f"drafts.{turn}": ("int32", (1, KEPT_DRAFTS))})

    def stage(self, token: int, hidden: NDArray[Any], position: int, starts: Sequence[int]) -> None:
        """Fill the host's side of `uploads`. `starts` has each cache buffer's first position."""
        tensors = self.tensors
        tensors["token.0"].staged[0] = token
        tensors["hidden.0"].staged[:] = hidden
        if position not in self._tabled:
            self._make_tables(range(position, position + _TABLED_POSITIONS))
        for staged, table in self._tables:
            staged[:] = table[position - self._tabled.start]
        for read, start in zip(self.fit.reads, starts, strict=True):
            bias, end = tensors[f"{read.layer_type}.bias"].staged, position - start
            bias[:] = self._blocked
            bias[max(end - (read.window or end), 0) : end] = 0

    def drafts_after(self, steps: int) -> Buffer:
        """Where a round of so many steps leaves its tokens, with the newest first."""
        return self.tensors[f"drafts.{steps % 2}"].buffer

    def _make_tables(self, positions: range) -> None:
        """The device is idle while a round is staged, so angles are worked out for many rounds."""
        self._tabled, self._tables = range(0), []
        for read in self.fit.reads:
            angles = np.outer(positions, read.rope.frequencies)
            for part, function in (("cos", np.cos), ("sin", np.sin)):
                table = stored_as(function(angles) * read.rope.amplitude, self._angle_dtype)
                self._tables.append((self.tensors[f"{read.layer_type}.{part}"].staged, table))
        self._tabled = positions

    def _allocate(self, forms: Mapping[str, _Form]) -> tuple[Buffer, NDArray[np.int32]]:
        """One buffer for these tensors, and a host array of the same layout."""
        sizes = [aligned(prod(shape) * STORAGE_TYPES[t].itemsize) for t, shape in forms.values()]
        words = np.zeros(sum(sizes) // 4, np.int32)
        buffer, offset = self._memory.allocate(1, len(words), "int32"), 0
        for (name, (dtype, shape)), size in zip(forms.items(), sizes, strict=True):
            staged: NDArray[Any] = np.ndarray(prod(shape), STORAGE_TYPES[dtype], words, offset)
            self.tensors[name] = _Tensor(dtype, shape, buffer, offset, staged)
            offset += size
        return buffer, words


class DraftBinding:
    """An onnxruntime I/O binding for the steps of one turn, on one set of cache buffers."""

    def __init__(
        self, session: ort.InferenceSession, buffers: DraftBuffers, views: Sequence[View], turn: int
    ) -> None:
        self.io = session.io_binding()
        self.buffers = buffers  # The binding itself holds only their addresses.
        raw, device = raw_binding(self.io), buffers.device.location.for_binding()

        def place(name: str) -> tuple[object, ...]:
            dtype, shape, buffer, offset, _ = buffers.tensors[name]
            return device, ONNX_TYPES[dtype], shape, buffer.address + offset

        for name in _CARRIED:
            raw.bind_input(name, *place(f"{name}.{turn}"))
            raw.bind_output(f"next_{name}", *place(f"{name}.{1 - turn}"))
        for read, view in zip(buffers.fit.reads, views, strict=True):
            kind, tensor = read.layer_type, read.tensor
            for part in ("cos", "sin", "bias"):
                raw.bind_input(f"{kind}.{part}", *place(f"{kind}.{part}"))
            form = (
                device,
                ONNX_TYPES[tensor.dtype],
                [1, tensor.heads, view.past_rows, tensor.head_size],
            )
            for offset, part in enumerate(("key", "value")):
                address = view.block.addresses[view.past_arena][read.key_index + offset]
                raw.bind_input(f"{kind}.{part}", *form, address)
