"""Builds the sequence of kernel launches for a decode step with a given number of tokens."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from genloop.kernels.expressions import Argument
from genloop.kernels.gpu import Launch
from genloop.kernels.jobs import KernelWriter
from genloop.kernels.records import CANDIDATES, Records
from genloop.kernels.schedule import Schedule, VectorRef, WorkBuffer
from genloop.kernels.shapes import KernelSettings, ceiling
from genloop_models.planning.step_program import StepProgram, Weight

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return ceiling(nbytes, ALIGNMENT) * ALIGNMENT


class Launches:
    """The kernel launches of one decode step, in order.

    This also lays out the workspace, the GPU scratch memory that the launches share. `program`
    lists the model's operations for one token, and `tokens` is the number of tokens in the step.
    Set `is_assistant` for Gemma's assistant draft model.
    """

    def __init__(
        self,
        program: StepProgram,
        tokens: int,
        settings: KernelSettings,
        records: Records,
        is_assistant: bool = False,
    ) -> None:
        self._settings = settings
        self._schedule = Schedule(program, tokens, 0 if is_assistant else CANDIDATES)
        writer = KernelWriter(self._schedule, settings, records)
        self.kernels = [writer.write(tasks) for tasks in self._schedule.launches]
        self.logits = self._schedule.logits  # Each step supplies this buffer's address.
        self._offsets, self.workspace_bytes = self._lay_out()

    def bound(
        self,
        kernels: Mapping[str, Any],
        weights: Mapping[Weight, int],
        workspace: int,
        step: int,
        carried: int,
    ) -> list[Launch]:
        """Return the kernel launches with device addresses filled into their arguments.

        `kernels` maps names to loaded kernels, and `weights` gives each weight's address. The other
        parameters are addresses too: `workspace` of the scratch memory, `step` of the struct with
        the current step's inputs, and `carried` of the state that is kept between steps.
        """

        def word(argument: Argument) -> int:
            match argument:
                case Weight():
                    return weights[argument]
                case VectorRef():
                    return word(argument.buffer) + 4 * argument.start
                case WorkBuffer():
                    return workspace + self._offsets[argument]
            return argument

        return [
            Launch(
                kernels[kernel.name],
                kernel.blocks,
                self._settings.threads,
                [step, carried, *map(word, kernel.arguments)],
                kernel.shared_bytes,
            )
            for kernel in self.kernels
        ]

    def _lay_out(self) -> tuple[dict[WorkBuffer, int], int]:
        """Return each buffer's offset in the workspace, and the workspace's size.

        Buffers whose lifetimes do not overlap may share memory.
        """
        offsets, end = dict[WorkBuffer, int](), 0
        holders = defaultdict[int, list[WorkBuffer]](list)
        for buffer in sorted(self._schedule.buffers, key=lambda buffer: buffer.first):
            if buffer is self.logits.buffer:
                continue
            size = aligned(buffer.row_bytes * self._schedule.tokens)
            if idle := next((old for old in holders[size] if old.last < buffer.first), None):
                holders[size].remove(idle)
                offsets[buffer] = offsets[idle]
            else:
                offsets[buffer], end = end, end + size
            holders[size].append(buffer)
        return offsets, end
