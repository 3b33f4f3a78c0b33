"""Builds the sequence of kernel launches for a decode step with a given number of tokens."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from genloop.kernels.expressions import Argument
from genloop.kernels.gpu import Launch
from genloop.kernels.jobs import KernelWriter
from genloop.kernels.launch_config import KernelSettings, ceil_div
from genloop.kernels.schedule import Schedule, VectorRef, WorkBuffer
from genloop.kernels.structs import NUM_CANDIDATES, StructLayouts
from genloop_models.planning.step_program import StepProgram, Weight

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


class StepLaunches:
    """The kernel launches of one decode step, and the layout of their GPU scratch memory.

    `program` lists the model's operations for one token. Set `is_assistant` for a draft model: the
    step then outputs one draft token instead of the top-k tokens.
    """

    def __init__(
        self,
        program: StepProgram,
        num_tokens: int,
        settings: KernelSettings,
        layouts: StructLayouts,
        is_assistant: bool = False,
    ) -> None:
        self._settings = settings
        self._schedule = Schedule(program, num_tokens, 0 if is_assistant else NUM_CANDIDATES)
        writer = KernelWriter(self._schedule, settings, layouts)
        self.kernels = [writer.write(tasks) for tasks in self._schedule.launches]
        self.logits_ref = self._schedule.logits_ref  # Each step supplies this buffer's address.
        self._offsets, self.workspace_bytes = self._lay_out_workspace()

    def bind_addresses(
        self,
        kernels: Mapping[str, Any],
        weight_addresses: Mapping[Weight, int],
        workspace_address: int,
        step_address: int,
        carried_address: int,
    ) -> list[Launch]:
        """Return the kernel launches with device addresses filled into their arguments.

        `kernels` maps names to loaded kernels. The workspace is the launches' scratch memory.
        `step_address` points to the step's inputs, such as token ids. `carried_address` points to
        the results that stay on the GPU for the next step, such as hidden states and draft tokens.
        """

        def word(argument: Argument) -> int:
            match argument:
                case Weight():
                    return weight_addresses[argument]
                case VectorRef():
                    return word(argument.buffer) + 4 * argument.start
                case WorkBuffer():
                    return workspace_address + self._offsets[argument]
            return argument

        return [
            Launch(
                kernels[kernel.name],
                kernel.blocks,
                self._settings.threads,
                [step_address, carried_address, *map(word, kernel.arguments)],
                kernel.shared_bytes,
            )
            for kernel in self.kernels
        ]

    def _lay_out_workspace(self) -> tuple[dict[WorkBuffer, int], int]:
        """Return each buffer's offset in the workspace, and the workspace's size.

        Buffers whose lifetimes do not overlap may share memory.
        """
        offsets, end = dict[WorkBuffer, int](), 0
        holders = defaultdict[int, list[WorkBuffer]](list)
        for buffer in sorted(self._schedule.buffers, key=lambda buffer: buffer.write_launch):
            if buffer is self.logits_ref.buffer:
                continue
            size = aligned(buffer.row_bytes * self._schedule.num_tokens)
            free = (old for old in holders[size] if old.last_read_launch < buffer.write_launch)
            if idle := next(free, None):
                holders[size].remove(idle)
                offsets[buffer] = offsets[idle]
            else:
                offsets[buffer], end = end, end + size
            holders[size].append(buffer)
        return offsets, end
