"""A model loaded for the fused kernels: its GPU weights, compiled kernels and GPU graphs."""

from collections.abc import Iterable
from typing import Any, Literal

from genloop.decoder.fused.weights import DeviceWeights
from genloop.kernels.gpu import Gpu, Launch
from genloop.kernels.launch_config import KernelSettings
from genloop.kernels.launches import StepLaunches, aligned
from genloop.kernels.library import load_kernels
from genloop.kernels.structs import MAX_PASS_TOKENS, StructLayouts
from genloop_models.planning.plan import Plan
from genloop_models.planning.step_program import StepProgram
from genloop_models.store.held import HeldFile

# Kernels are compiled for these numbers of tokens. A step uses the smallest that fits.
STEP_SIZES = (1, 4, MAX_PASS_TOKENS)

GraphKey = int | Literal["assistant"]


def struct_layouts_for(plan: Plan) -> StructLayouts:
    """Return the memory layouts of the structs that the host shares with the fused kernels."""
    tensors = tuple(len(group.tensors) for group in plan.groups)
    hidden = [output for output in plan.programs["decoder"].outputs if output.role == "hidden"]
    if hidden:
        return StructLayouts(tensors, hidden[0].dtype, hidden[0].width)
    return StructLayouts(tensors)


def build_launches(
    program: StepProgram,
    assistant_program: StepProgram | None,
    settings: KernelSettings,
    layouts: StructLayouts,
) -> dict[GraphKey, StepLaunches]:
    """Return the kernel launches of a forward pass, keyed by its number of tokens (1, 4 or 8).

    `program` lists the model's operations. `assistant_program` lists those of Gemma's assistant
    draft model, if there is one. The draft model's launches are under the key "assistant".
    """
    launches: dict[GraphKey, StepLaunches] = {
        size: StepLaunches(program, size, settings, layouts) for size in STEP_SIZES
    }
    if assistant_program:
        launches["assistant"] = StepLaunches(assistant_program, 1, settings, layouts, True)
    return launches


class FusedModel:
    """Holds a model's weights and fused kernels on the GPU, and launches the kernels.

    The constructor raises KernelError if the kernels cannot be compiled or launched.
    """

    def __init__(
        self,
        gpu: Gpu,
        plan: Plan,
        program: StepProgram,
        assistant_program: StepProgram | None,
        weight_files: Iterable[HeldFile],
    ) -> None:
        self.gpu, self.layouts = gpu, struct_layouts_for(plan)
        self._programs = program, assistant_program
        self.outputs_hidden = program.hidden is not None
        self.has_assistant = assistant_program is not None
        self.apply_settings(next(iter(gpu.settings_by_name.values())))
        programs = [program, assistant_program] if assistant_program else [program]
        self.weights = DeviceWeights(gpu, programs)
        self.weights.upload(weight_files, self._kernels, self._threads)
        self._gpu_graph(1)

    def apply_settings(self, settings: KernelSettings) -> None:
        """Compile and switch to kernels with these launch settings. No kernel may be running."""
        self._threads = settings.threads
        self._launches = build_launches(*self._programs, settings, self.layouts)
        every = self._launches.values()
        sources = {kernel.name: kernel.source for own in every for kernel in own.kernels}
        self._kernels = load_kernels(self.gpu, settings.threads, self.layouts, sources)

        self.logits_ref = self._launches[1].logits_ref  # The logits' place in each token's row.
        self.logits_bytes = max(MAX_PASS_TOKENS * own.logits_ref.buffer.row_bytes for own in every)
        sizes = self.layouts.step.itemsize, self.layouts.carried_bytes
        workspace_bytes = max(own.workspace_bytes for own in every)
        self._memory = self.gpu.allocate(sum(map(aligned, sizes)) + workspace_bytes)
        self._step_address = self._memory.address
        self._carried_address = self._step_address + aligned(sizes[0])
        self._workspace_address = self._carried_address + aligned(sizes[1])
        self._graphs: dict[GraphKey, Any] = {}

    def launch_setup(
        self, request_address: int, num_tokens: int, num_previous_rows: int, for_assistant: bool
    ) -> None:
        """Launch the kernel that copies a forward pass's inputs from the host to the GPU.

        `request_address` points to the host struct that holds the inputs. Set `for_assistant` if
        the pass runs Gemma's assistant draft model.

        If `num_previous_rows` is 0, the input tokens come from the host. Otherwise the kernel
        samples them from the previous step's logits, which have that many rows for each sequence.
        """
        addresses = request_address, self._step_address, self._carried_address
        arguments = [*addresses, num_previous_rows, for_assistant]
        # See `kernels/source/begin.cuh`. It also sets the draft model's initial hidden state.
        self.gpu.launch(Launch(self._kernels["begin"], num_tokens, self._threads, arguments))

    def launch_forward(self, num_tokens: int) -> None:
        """Queue a forward pass. Before each pass, send its inputs with `launch_setup`."""
        self.gpu.replay(self._gpu_graph(next(size for size in STEP_SIZES if size >= num_tokens)))

    def launch_draft(self, num_drafts: int) -> None:
        """Queue `num_drafts` steps of Gemma's assistant draft model. Each drafts one token."""
        for _ in range(num_drafts):
            self.gpu.replay(self._gpu_graph("assistant"))

    def _gpu_graph(self, key: GraphKey) -> Any:
        """Return the recorded GPU graph that launches all the kernels of one step.

        `key` is the step's number of tokens, or "assistant" for a step of Gemma's assistant draft
        model. The graph is recorded on first use.
        """
        if key not in self._graphs:
            addresses = self._workspace_address, self._step_address, self._carried_address
            weights = self.weights.addresses
            launches = self._launches[key].bind_addresses(self._kernels, weights, *addresses)
            self._graphs[key] = self.gpu.capture_graph(launches)
        return self._graphs[key]
