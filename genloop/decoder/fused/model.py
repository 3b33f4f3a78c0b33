"""A model loaded for the fused kernels: its GPU weights, compiled kernels and GPU graphs."""

from collections.abc import Iterable
from typing import Any, Literal

from genloop.decoder.fused.weights import DeviceWeights
from genloop.kernels.gpu import Gpu, Launch
from genloop.kernels.launches import Launches, aligned
from genloop.kernels.library import load_kernels
from genloop.kernels.records import MOST_TOKENS, Records
from genloop.kernels.shapes import KernelSettings
from genloop_models.planning.plan import Plan
from genloop_models.planning.step_program import StepProgram
from genloop_models.store.held import HeldFile

# Kernels are compiled for these numbers of tokens. A step uses the smallest that fits.
STEP_SIZES = (1, 4, MOST_TOKENS)

Kind = int | Literal["assistant"]


def records_for(plan: Plan) -> Records:
    """Return the memory layouts of the structs that the host shares with the fused kernels."""
    tensors = tuple(len(group.tensors) for group in plan.groups)
    hidden = [output for output in plan.programs["decoder"].outputs if output.role == "hidden"]
    return Records(tensors, hidden[0].dtype, hidden[0].width) if hidden else Records(tensors)


def launches_for(
    program: StepProgram, assistant: StepProgram | None, settings: KernelSettings, records: Records
) -> dict[Kind, Launches]:
    """Return the kernel launches that make up a step, for each token count in `STEP_SIZES`.

    `program` lists the model's operations. `assistant` lists the operations of Gemma's assistant
    draft model, if there is one. The draft model's launches are under the key "assistant".
    `records` has the layouts of the structs that the host shares with the kernels.
    """
    launches: dict[Kind, Launches] = {
        size: Launches(program, size, settings, records) for size in STEP_SIZES
    }
    if assistant:
        launches["assistant"] = Launches(assistant, 1, settings, records, True)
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
        assistant: StepProgram | None,
        files: Iterable[HeldFile],
    ) -> None:
        self.gpu, self.records, self._programs = gpu, records_for(plan), (program, assistant)
        self.gives_hidden, self.has_assistant = program.hidden is not None, assistant is not None
        self.reshape(next(iter(gpu.shapes.values())))
        self.weights = DeviceWeights(gpu, [program, assistant] if assistant else [program])
        self.weights.upload(files, self._kernels, self._threads)
        self._graph(1)

    def reshape(self, settings: KernelSettings) -> None:
        """Compile the kernels with these launch settings, and switch to them.

        Call this only while no kernel is running.
        """
        self._threads = settings.threads
        self._launches = launches_for(*self._programs, settings, self.records)
        every = self._launches.values()
        sources = {kernel.name: kernel.source for own in every for kernel in own.kernels}
        self._kernels = load_kernels(self.gpu, settings.threads, self.records, sources)

        self.logits = self._launches[1].logits  # Where a token's logits lie in a step's buffer.
        self.logits_bytes = max(MOST_TOKENS * own.logits.buffer.row_bytes for own in every)
        sizes = self.records.step.itemsize, self.records.carried_bytes
        self._memory = self.gpu.allocate(
            sum(map(aligned, sizes)) + max(o.workspace_bytes for o in every)
        )
        self._step = self._memory.address
        self._carried = self._step + aligned(sizes[0])
        self._workspace = self._carried + aligned(sizes[1])
        self._graphs: dict[Kind, Any] = {}

    def begin(self, request: int, count: int, guessed_from: int, for_assistant: bool) -> None:
        """Launch the kernel that sets up the inputs of a forward pass of `count` tokens.

        `request` is the address of the struct that describes the forward pass.

        `guessed_from` is a row count: the number of output rows per sequence in the previous
        forward pass. The GPU samples each input token from those rows, without waiting for the
        host. Pass 0 to use the token ids in the struct instead.

        `for_assistant` says that Gemma's assistant draft model runs next. The kernel then also sets
        the draft model's initial hidden state. See `kernels/source/begin.cuh`.
        """
        arguments = [request, self._step, self._carried, guessed_from, for_assistant]
        self.gpu.launch(Launch(self._kernels["begin"], count, self._threads, arguments))

    def compute(self, count: int) -> None:
        """Queue the model's kernels for a forward pass of `count` tokens.

        `begin` must already have set up the inputs.
        """
        self.gpu.replay(self._graph(next(size for size in STEP_SIZES if size >= count)))

    def draft(self, count: int) -> None:
        """Queue `count` steps of Gemma's assistant draft model, which drafts one token per step."""
        for _ in range(count):
            self.gpu.replay(self._graph("assistant"))

    def _graph(self, kind: Kind) -> Any:
        """Return the recorded GPU graph that launches all the kernels of one step.

        `kind` is the step's number of tokens, or "assistant" for a step of Gemma's assistant draft
        model. The graph is recorded on first use.
        """
        if kind not in self._graphs:
            addresses = self.weights.addresses, self._workspace, self._step, self._carried
            launches = self._launches[kind].bound(self._kernels, *addresses)
            self._graphs[kind] = self.gpu.record(launches)
        return self._graphs[kind]
