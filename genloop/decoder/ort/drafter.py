"""Runs Gemma 4's assistant, a draft model that reads the target model's KV cache."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.decoder.floats import to_storage_dtype
from genloop.decoder.ort.capture import CapturedStep, CapturingSession
from genloop.providers.device import HOST, Device, SessionConfig
from genloop.providers.memory import ONNX_TYPES, aligned
from genloop.providers.ort_binding import raw_binding
from genloop_kv import STORAGE_TYPES, Buffer, GroupView, Memory, SequenceCache
from genloop_models.errors import OutOfMemoryError, format_bytes
from genloop_models.planning.draft_plan import MAX_DRAFTS, DraftStep, TargetTensors

_MAX_BINDINGS = 8
_CARRIED = "token", "hidden", "drafts"  # The tensors that each step passes to the next.
_TABLED_POSITIONS = 32

_TensorSpec = tuple[str, tuple[int, ...]]  # A tensor's type and shape.


class _Tensor(NamedTuple):
    """A tensor on the device, and the host array that it is uploaded from."""

    dtype: str
    shape: tuple[int, ...]
    buffer: Buffer
    offset: int
    staged: NDArray[Any]


class DraftBuffers:
    """The draft model's input and output buffers on the device.

    The inputs include an attention mask for each of the target model's KV cache buffers that the
    draft model reads. `cache_row_counts` has those buffers' sizes in tokens, which are also the
    masks' lengths. A new `DraftBuffers` is therefore needed whenever a cache buffer grows.
    """

    def __init__(
        self,
        target_tensors: TargetTensors,
        angle_dtype: str,
        cache_row_counts: Sequence[int],
        memory: Memory,
        device: Device,
    ) -> None:
        self.target_tensors, self.device = target_tensors, device
        self._memory = memory
        self._angle_dtype = angle_dtype
        self._rope_positions = range(0)  # The positions that the tables of cosines and sines have.
        # Pairs of a staged input and the table that fills it.
        self._rope_tables: list[tuple[NDArray[Any], NDArray[Any]]] = []
        dtype = target_tensors.caches[0].tensor.activation_dtype
        self._mask_value = to_storage_dtype(np.array(-6e4 if dtype == "float16" else -1e30), dtype)
        self.tensors: dict[str, _Tensor] = {}

        # Each draft step passes these tensors to the next, so there are two sets. Even steps read
        # set 0 and write set 1, and odd steps do the reverse.
        state: dict[str, _TensorSpec] = {
            "token": ("int32", (1, 1)),
            "hidden": (target_tensors.hidden.dtype, (1, 1, target_tensors.hidden.width)),
        }
        uploaded = {f"{name}.0": form for name, form in state.items()}
        for read, count in zip(target_tensors.caches, cache_row_counts, strict=True):
            angles = angle_dtype, (1, 1, read.tensor.head_size // 2)
            parts = {"cos": angles, "sin": angles, "bias": (dtype, (1, 1, 1, count))}
            uploaded |= {f"{read.layer_type}.{part}": form for part, form in parts.items()}
        # Each upload waits for the device, so they share a buffer where the provider allows.
        is_joined = device.provider.binds_at_offsets
        groups = [uploaded] if is_joined else [{name: form} for name, form in uploaded.items()]
        self.uploads = [self._allocate(share) for share in groups]
        for name, form in state.items():
            self._allocate({f"{name}.1": form})
        for parity in (0, 1):
            self._allocate({f"drafts.{parity}": ("int32", (1, MAX_DRAFTS))})

    def stage_inputs(
        self, token: int, hidden: NDArray[Any], position: int, cache_starts: Sequence[int]
    ) -> None:
        """Write the draft model's initial inputs into host arrays, ready for upload.

        The draft continues after `token`, which is at `position`. `hidden` is the target model's
        hidden state from which `token` was sampled. `cache_starts` has the sequence position of the
        first row in each KV cache buffer.
        """
        tensors = self.tensors
        tensors["token.0"].staged[0] = token
        tensors["hidden.0"].staged[:] = hidden
        if position not in self._rope_positions:
            self._make_rope_tables(range(position, position + _TABLED_POSITIONS))
        for staged, table in self._rope_tables:
            staged[:] = table[position - self._rope_positions.start]
        for read, start in zip(self.target_tensors.caches, cache_starts, strict=True):
            bias, end = tensors[f"{read.layer_type}.bias"].staged, position - start
            bias[:] = self._mask_value
            bias[max(end - (read.window or end), 0) : end] = 0

    def draft_token_buffer(self, num_steps: int) -> Buffer:
        """Return the buffer that holds the draft's tokens after `num_steps` steps, newest first."""
        return self.tensors[f"drafts.{num_steps % 2}"].buffer

    def _make_rope_tables(self, positions: range) -> None:
        """Precompute RoPE's cosines and sines for `positions`, on the host.

        One call covers several drafts, because the device sits idle during the computation.
        """
        self._rope_positions, self._rope_tables = range(0), []
        for read in self.target_tensors.caches:
            angles = np.outer(positions, read.rope.frequencies)
            for part, function in (("cos", np.cos), ("sin", np.sin)):
                table = to_storage_dtype(function(angles) * read.rope.amplitude, self._angle_dtype)
                self._rope_tables.append((self.tensors[f"{read.layer_type}.{part}"].staged, table))
        self._rope_positions = positions

    def _allocate(self, specs: Mapping[str, _TensorSpec]) -> tuple[Buffer, NDArray[np.int32]]:
        """Allocate one device buffer for the named tensors. Return it with a host staging array."""
        sizes = [aligned(prod(shape) * STORAGE_TYPES[t].itemsize) for t, shape in specs.values()]
        words = np.zeros(sum(sizes) // 4, np.int32)
        buffer, offset = self._memory.allocate(1, len(words), "int32"), 0
        for (name, (dtype, shape)), size in zip(specs.items(), sizes, strict=True):
            staged: NDArray[Any] = np.ndarray(prod(shape), STORAGE_TYPES[dtype], words, offset)
            self.tensors[name] = _Tensor(dtype, shape, buffer, offset, staged)
            offset += size
        return buffer, words


class DraftBinding:
    """An onnxruntime I/O binding that runs Gemma's assistant draft model for one token.

    Each draft step reads the previous step's outputs, so the input and output buffers swap roles at
    every step. A binding therefore serves either the even steps (`parity` 0) or the odd steps (1).
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        buffers: DraftBuffers,
        views: Sequence[GroupView],
        parity: int,
    ) -> None:
        self.io = session.io_binding()
        self.buffers = buffers  # The binding itself holds only their addresses.
        raw, device = raw_binding(self.io), buffers.device.location.to_ort_device()

        def place(name: str) -> tuple[object, ...]:
            dtype, shape, buffer, offset, _ = buffers.tensors[name]
            return device, ONNX_TYPES[dtype], shape, buffer.address + offset

        for name in _CARRIED:
            raw.bind_input(name, *place(f"{name}.{parity}"))
            raw.bind_output(f"next_{name}", *place(f"{name}.{1 - parity}"))
        for read, view in zip(buffers.target_tensors.caches, views, strict=True):
            kind, tensor = read.layer_type, read.tensor
            for part in ("cos", "sin", "bias"):
                raw.bind_input(f"{kind}.{part}", *place(f"{kind}.{part}"))
            shape = [1, tensor.heads, view.past_rows, tensor.head_size]
            for offset, part in enumerate(("key", "value")):
                address = view.block.addresses[view.past_arena][read.key_index + offset]
                raw.bind_input(f"{kind}.{part}", device, ONNX_TYPES[tensor.dtype], shape, address)


class Drafter(CapturingSession[DraftBinding]):
    """Runs Gemma 4's assistant draft model on onnxruntime, over the target model's KV cache.

    A draft takes one step per token. Each step's outputs stay on the device as the next step's
    inputs, so a whole draft uploads its inputs once, and downloads its tokens once.
    """

    _activity = "Drafting"

    def __init__(
        self,
        step: DraftStep,
        target_tensors: TargetTensors,
        device: Device,
        memory: Memory,
        session_config: SessionConfig,
    ) -> None:
        self._step, self._target_tensors = step, target_tensors
        self._device, self._memory = device, memory
        self._check_weights_fit()
        super().__init__(
            device,
            step.graph,
            # A profile of this session would overwrite the decoder's.
            replace(session_config, profile_prefix=""),
            # Cache buffers that are swapped or resized in every step would never be replayed on.
            wants_capture=target_tensors.in_place,
            tunes_matmuls=step.tuned_matmuls,
            why_uncaptured=step.why_uncaptured,
        )
        # Keyed by the cache buffers' numbers of rows. The bindings keep the values alive.
        self._buffers = weakref.WeakValueDictionary[Hashable, DraftBuffers]()

    def draft(
        self, cache: SequenceCache, position: int, token: int, hidden: NDArray[Any], num_drafts: int
    ) -> list[int]:
        """Return up to `num_drafts` tokens from Gemma's assistant draft model.

        The draft continues after `token`, which is at `position`. `hidden` is the target model's
        hidden state from which `token` was sampled.

        `cache` is the target model's KV cache, and must hold every token before `position`. Any
        later tokens are ignored. If `cache` shares its buffers with a batch or the prefix cache,
        first call `cache.reserve(1)` to give it buffers of its own.
        """
        num_drafts = min(num_drafts, MAX_DRAFTS)
        views, starts = self._target_cache_views(cache)
        rows = tuple(view.past_rows for view in views)
        buffers = self._buffers.get(rows) or DraftBuffers(
            self._target_tensors, self._step.angle_dtype, rows, self._memory, self._device
        )
        self._buffers[rows] = buffers
        # Steps alternate between two sets of buffers, so a draft of any length needs only two I/O
        # bindings or captured GPU graphs.
        steps = [self._get_step(views, buffers, parity) for parity in range(min(num_drafts, 2))]
        buffers.stage_inputs(token, hidden, position, starts)
        for buffer, words in buffers.uploads:
            self._memory.write(buffer, words)
        for index in range(num_drafts):
            step = steps[index % 2]
            if self._device.copies_when_bound:
                step = DraftBinding(self.session, buffers, views, index % 2)
            if isinstance(step, DraftBinding):
                self.session.run_with_iobinding(step.io, self._uncaptured_options)
            elif self.captured_steps is not None:
                self.captured_steps.run(step)
        newest_first = self._memory.read(buffers.draft_token_buffer(num_drafts)).ravel()
        drafted = newest_first[:num_drafts].tolist()[::-1]
        # A kernel that failed unreported leaves whatever the buffer held.
        return list(takewhile(lambda id_: 0 <= id_ < self._target_tensors.vocab_size, drafted))

    def _target_cache_views(self, cache: SequenceCache) -> tuple[list[GroupView], list[int]]:
        """Return (buffers, starts) for the target model's KV cache, which the draft model reads.

        `starts[i]` is the position of the first token in `buffers[i]`. A sliding window may have
        dropped the earlier tokens.
        """
        views, groups = cache.views(0), [read.group for read in self._target_tensors.caches]
        return [views[g] for g in groups], [cache.locations[g].start for g in groups]

    def _get_step(
        self, views: Sequence[GroupView], buffers: DraftBuffers, parity: int
    ) -> DraftBinding | CapturedStep[DraftBinding]:
        """Return the GPU graph that drafts one token, or an I/O binding if capture is impossible.

        `views` describes the KV cache buffers. Consecutive draft steps swap their input and output
        buffers, so even steps (`parity` 0) and odd steps (`parity` 1) need separate graphs.
        """
        # A binding holds the cache's addresses, and is found only by the same addresses.
        key = parity, *[(view.block.address_key, view.past_arena, view.past_rows) for view in views]
        if self.captured_steps is not None and (found := self.captured_steps.find(key)):
            return found
        binding = self._bindings.get(key) or DraftBinding(self.session, buffers, views, parity)
        if self.captured_steps is not None and self._make_room_to_capture(self.captured_steps):
            return self.captured_steps.add(key, binding, [view.block for view in views])
        if key not in self._bindings:
            self._bindings = dict([*list(self._bindings.items())[-_MAX_BINDINGS:], (key, binding)])
        return binding

    def _check_weights_fit(self) -> None:
        needed, device = self._step.graph.weight_bytes, self._device
        free = None if device is HOST else device.room_for_weights()
        if free is not None and needed > free:
            raise OutOfMemoryError(
                f"The drafter and its copy of the model's embeddings take {format_bytes(needed)}, "
                f"and {format_bytes(free)} is free on {device.description}. Use a lower precision, "
                "or leave the drafter out."
            )
