"""Allocates device buffers for an ONNX graph's outputs, and copies the outputs to the host."""

import threading
import weakref
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.floats import as_float32, to_storage_dtype
from genloop.decoder.prediction import Logits, StepOutputs
from genloop.providers.memory import aligned
from genloop.providers.table import Provider
from genloop_kv import STORAGE_TYPES, Buffer, Memory
from genloop_models.planning.plan import GraphOutput, OutputRole, Program

_SAMPLED_LOGITS = 1024
# `every_hidden` has a row for every token, so `Binding` holds its buffer.
_READ_APART = "logits", "every_hidden"


class OutputBuffers:
    """Device buffers for an ONNX graph's outputs, sized for `num_rows` token positions.

    All steps with that number of output positions share one instance.
    """

    def __init__(
        self,
        program: Program,
        num_rows: int,
        vocab_size: int,
        memory: Memory,
        provider: Provider,
        lock: threading.RLock,
    ) -> None:
        self.num_rows = num_rows
        self._memory = memory
        self._lock = lock
        self._fails_silently = provider.fails_silently
        self._logits_output = program.output("logits")
        self._logits = memory.allocate(num_rows, vocab_size, self._logits_output.dtype)
        # The small outputs share a buffer where the provider allows, since each read is a wait.
        small = [output for output in program.outputs if output.role not in _READ_APART]
        groups = [small] if small and provider.binds_at_offsets else [[output] for output in small]
        self._small_outputs = [self._allocate(outputs) for outputs in groups]
        self._unread_outputs: weakref.ref[StepOutputs] | None = None

    def iter_addresses(self) -> Iterator[tuple[GraphOutput, int, int]]:
        """Yield (output, width, device address) for each buffered output of the ONNX graph.

        The width is the number of values per token, such as the vocabulary size for the logits.
        """
        yield self._logits_output, self._logits.width, self._logits.address
        for buffer, placed in self._small_outputs:
            for output, offset in placed:
                yield output, output.width, buffer.address + offset

    def prepare(self) -> None:
        """Get the buffers ready for a new step to overwrite.

        If a caller may still need the previous step's logits, the logits are downloaded first.
        """
        if self._unread_outputs and (earlier := self._unread_outputs()):
            earlier.logits()  # They are about to be overwritten.
        self._unread_outputs = None
        if self._fails_silently:
            # Otherwise a failed step would pass the previous step's logits off as its own.
            logits = self._logits
            nan = to_storage_dtype(np.array(np.nan), logits.dtype)
            self._memory.write(logits, np.full((logits.num_rows, logits.width), nan))

    def read(self, kept_rows: slice) -> StepOutputs:
        """Copy the outputs to the host, and return only the token positions in `kept_rows`.

        If the ONNX graph also outputs the top-k tokens, the full logits are copied only on demand.
        """
        others: dict[OutputRole, NDArray[Any]] = {}
        for buffer, placed in self._small_outputs:
            words = self._memory.read(buffer)
            for output, offset in placed:
                shape, dtype = (self.num_rows, output.width), STORAGE_TYPES[output.dtype]
                others[output.role] = np.ndarray(shape, dtype, words, offset)[kept_rows]
        if "candidate_ids" not in others:
            return StepOutputs(self._read_logits(kept_rows), others)
        outputs = StepOutputs(lambda: self._read_logits(kept_rows), others)
        self._unread_outputs = weakref.ref(outputs)
        return outputs

    def _read_logits(self, kept_rows: slice) -> Logits:
        with self._lock:
            logits = as_float32(self._memory.read(self._logits))[kept_rows]
        if len(logits) < self.num_rows:
            logits = logits.copy()  # So that the other rows are freed.
        if self._fails_silently:
            # An LM head with 8-bit activations turns NaN into zeros, which would hide an overflow.
            logits[~logits[:, :_SAMPLED_LOGITS].any(axis=-1)] = np.nan
        return logits

    def _allocate(self, outputs: list[GraphOutput]) -> tuple[Buffer, list[tuple[GraphOutput, int]]]:
        """Allocate one buffer for these outputs, and return it with each output's offset."""
        sizes = [
            aligned(self.num_rows * o.width * STORAGE_TYPES[o.dtype].itemsize) for o in outputs
        ]
        offsets = list(accumulate(sizes, initial=0))
        buffer = self._memory.allocate(1, offsets.pop() // 4, "int32")
        return buffer, list(zip(outputs, offsets, strict=True))
