"""The GPU copy of a model's weights, which the fused kernels and onnxruntime share."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from genloop.kernels.gpu import Bytes, Gpu, Launch
from genloop.kernels.launches import aligned
from genloop_models.planning.step_program import ITEM_BYTES, StepProgram, Weight
from genloop_models.store.held import HeldFile

_PART_BYTES = 4 << 20
_MAX_READERS = 8
_BLOCK_BYTES = 64 << 10


def _dedup_key(weight: Weight) -> Weight:
    """Return a key for deduplicating weights that have the same bytes on the GPU."""
    # A tied embedding table has a different shape in each of its uses. The "plain" layout does not
    # rearrange the bytes, so the shape can be ignored.
    return replace(weight, shape=(prod(weight.shape),)) if weight.layout == "plain" else weight


class DeviceWeights:
    """Holds all the weights for genloop's fused kernels in one GPU allocation."""

    def __init__(self, gpu: Gpu, programs: Sequence[StepProgram]) -> None:
        self._gpu = gpu
        weights = [weight for program in programs for weight in program.weights()]
        self._distinct = list({_dedup_key(weight): weight for weight in weights}.values())
        *offsets, self.nbytes = accumulate((aligned(w.nbytes) for w in self._distinct), initial=0)
        self._allocation = gpu.allocate(self.nbytes)
        placed = dict(zip(map(_dedup_key, self._distinct), offsets, strict=True))
        self.addresses = {w: self._allocation.address + placed[_dedup_key(w)] for w in weights}

    def upload(
        self, files: Iterable[HeldFile], kernels: Mapping[str, Any], threads_per_block: int
    ) -> None:
        """Copy the weights from their files to the GPU, in the layouts that the kernels read.

        Several host threads read the files, each through its own pinned buffer. `kernels` has the
        compiled upload kernels, by name.
        """
        gpu, held = self._gpu, list(files)
        for file in held:
            file.require_unchanged()
        contents = {str(file.path): np.frombuffer(file.memory_map(), np.uint8) for file in held}
        parts = list(self._split_for_upload(contents))
        readers = min(os.cpu_count() or 1, _MAX_READERS, 1 + self.nbytes // (8 * _PART_BYTES))

        def send(first: int) -> None:
            staging, sent = gpu.allocate_pinned(_PART_BYTES), gpu.new_event()
            for weight, offset, part in parts[first::readers]:
                staging[: len(part)] = part
                rows, columns = prod(weight.shape[:-1]), weight.shape[-1] if weight.shape else 1
                sizes = offset, len(part), rows, columns
                kind = weight.layout.replace("transposed", f"transposed{ITEM_BYTES[weight.dtype]}")
                arguments = [staging.ctypes.data, self.addresses[weight], *sizes]
                blocks = 1 + len(part) // _BLOCK_BYTES
                gpu.launch(Launch(kernels[f"upload_{kind}"], blocks, threads_per_block, arguments))
                gpu.record_event(sent)
                gpu.wait(sent)

        with ThreadPoolExecutor(readers) as pool:
            list(pool.map(send, range(readers)))
        for file in held:
            file.require_unchanged()

    def _split_for_upload(
        self, file_bytes: Mapping[str, Bytes]
    ) -> Iterator[tuple[Weight, int, Bytes]]:
        """Split the weights into pieces that each fit in a pinned upload buffer.

        `file_bytes` maps each weight file's path to the file's bytes. Yield (weight, byte offset
        within the weight, the piece's bytes).
        """
        for weight in self._distinct:
            if weight.path:
                stored = file_bytes[weight.path][weight.offset : weight.offset + weight.nbytes]
            else:
                stored = np.frombuffer(bytes.fromhex(weight.content), np.uint8)
            for offset in range(0, weight.nbytes, _PART_BYTES):
                yield weight, offset, stored[offset : offset + _PART_BYTES]
