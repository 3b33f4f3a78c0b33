"""The `Decoder` class, which loads a model's ONNX graphs and runs forward calls on one device."""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.fused.model import FusedModel
from genloop.decoder.fused.runner import FusedRunner, SettlingMemory
from genloop.decoder.inputs import LONGEST_FUSED_STEP, ForwardBatch
from genloop.decoder.ort.drafter import Drafter
from genloop.decoder.ort.encoders import Embedder, Encoder
from genloop.decoder.ort.runner import Runner
from genloop.decoder.ort.workspace import Workspace, prompt_session_config
from genloop.decoder.prediction import Prediction
from genloop.kernels.gpu import KernelError
from genloop.providers.device import (
    HOST,
    Device,
    SessionConfig,
    describe_failure,
    free_host_bytes,
    return_freed_memory,
)
from genloop.providers.memory import DeviceTensor
from genloop_kv import Cache, CacheTooLargeError
from genloop_models.errors import (
    GenloopError,
    ModelError,
    OutOfMemoryError,
    ProviderError,
    format_bytes,
    warn,
)
from genloop_models.package.media import ENCODERS, MediaKind
from genloop_models.package.weights import HeldGraph
from genloop_models.planning.draft_plan import DraftStep, Fit
from genloop_models.planning.plan import CACHE_ONLY, EMBEDDED
from genloop_models.planning.prepared import Prepared
from genloop_models.planning.step_program import StepProgram

# A second copy of the weights is loaded only if it leaves as much again free, for caches.
_ROOM_FOR_BOTH_GRAPHS = 2
_FREE_IF_UNKNOWN = 2 << 30
_ALL = slice(None)
UNFUSED_WARNING = (
    "Decoding on onnxruntime's kernels, which is slower, because genloop's own failed:"
)


def explain(cause: Exception, doing: str) -> GenloopError:
    """Convert an error from onnxruntime or an allocator into a GenloopError.

    `doing` is a phrase for the message that says when it happened, such as "in a step".
    """
    if isinstance(cause, CacheTooLargeError):
        return OutOfMemoryError(
            f"The KV cache needs {format_bytes(cause.needed)} more {doing}, and "
            f"{format_bytes(cause.free)} is free. Use fewer tokens, or free some memory."
        )
    return describe_failure(cause, doing, ProviderError)


def refuse_problems(problems: tuple[str, ...], device: Device) -> None:
    """Raise ProviderError if `problems` is not empty.

    Each problem describes an ONNX node that the device's execution provider would reject or
    miscompute.
    """
    if problems:
        more = f"\n  and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ProviderError(
            f"The {device.provider.name} provider would reject or miscompute this graph:\n  "
            + "\n  ".join(problems[:5])
            + f"{more}\nLeave rewrites on, convert the checkpoint for it, or use another provider."
        )


def audio_on_cpu(problems: tuple[str, ...], device: Device) -> str:
    """Return the text of the warning that the audio encoder falls back to the CPU.

    `problems` describes the ONNX nodes that the device's execution provider would reject or
    miscompute.
    """
    return (
        f"The audio encoder runs on the CPU, because the {device.provider.name} provider would "
        f"reject or miscompute it: {problems[0]}. A package that genloop converts avoids this."
    )


def _padded(step: ForwardBatch, padding: int) -> ForwardBatch:
    """Return the step with its last token repeated `padding` times.

    Later steps overwrite the padding's cache rows before anything attends to them.
    """
    return replace(step, tokens=np.pad(step.tokens, ((0, 0), (0, padding)), "edge"), padding=0)


class Decoder:
    """Runs a model's forward calls on one device, through onnxruntime or genloop's fused kernels.

    A model package may have separate ONNX graphs for decoding, for prefill, for steps with images,
    and for the encoders. `forward` picks the graph for a step, embeds and pads the tokens if
    necessary, and passes the step to that graph's `Runner`. If the model has fused kernels, steps
    of a few tokens run on those kernels instead.
    """

    def __init__(
        self,
        prepared: Prepared,
        device: Device,
        session_config: SessionConfig,
        placeholders: Mapping[MediaKind, int],
        assistant: tuple[DraftStep, Fit] | None = None,
        must_fuse: bool = False,
    ) -> None:
        """Load the weights and open the onnxruntime sessions.

        `placeholders` has the token id that stands for each kind of media. `assistant` describes
        Gemma's assistant draft model, if one is used.

        Raise KernelError if the fused kernels fail during loading. If the kernels fail later,
        decoding falls back to onnxruntime. With `must_fuse`, that later failure is raised too.
        """
        self.plan, self.device = prepared.plan, device
        self._shared, self._must_fuse = prepared.lowering.shared, must_fuse
        self._graphs, self._session_config = prepared.graphs, session_config
        self.lock = threading.RLock()  # Whoever uses the sessions or the memory holds it.
        refuse_problems(self.plan.problems, device)
        self._refuse_oversize()
        if any(group.exact_rows for group in self.plan.groups):
            for name, value in device.provider.attention_environment.items():
                os.environ.setdefault(name, value)
        program, draft_step = prepared.lowering.program, assistant[0] if assistant else None
        self.fused = self._load_fused(program, draft_step) if program else None
        self._weights = self.fused.model.weights if self.fused else None
        self._has_donors = any(layer.donor is not None for layer in self.plan.layers)
        self._runners: dict[str, Runner] = {}
        self._text_role = "decoder"  # The program that runs steps with no image.
        self._encoders: dict[MediaKind, Encoder] = {}
        self._embedder = self._load_embedder(placeholders)
        # With a graph for the cache alone, only scoring and media need the whole decoder.
        for role in {CACHE_ONLY} & self._graphs.keys() or self.plan.programs.keys() - {"images"}:
            self.runner(role)
        self.memory = device.make_memory(device)
        if self.fused:
            self.memory = SettlingMemory(self.memory, self.fused)
        self.has_assistant = assistant is not None
        self.drafter: Drafter | None = None  # It runs an assistant that the fused kernels cannot.
        if assistant and not (self.fused and self.fused.model.has_assistant):
            refuse_problems(assistant[0].problems, device)
            self.drafter = Drafter(*assistant, device, self.memory, session_config)

    @property
    def media_kinds(self) -> list[MediaKind]:
        """Return the kinds of media for which the model has an encoder."""
        return [kind for kind, role in ENCODERS.items() if role in self._graphs]

    def runner(self, role: str | None = None) -> Runner:
        """Return the `Runner` (an onnxruntime session) for one of the model's ONNX graphs.

        `role` names the graph, such as "prefill" or "images". The default is the graph for ordinary
        text steps. The session is opened on first use.
        """
        role = role or self._text_role
        if role not in self._runners:
            program = self.plan.programs["decoder" if role == CACHE_ONLY else role]
            if role == CACHE_ONLY:
                program = replace(program, outputs=(), aliased_outputs=())
            config, workspace = self._session_config, None
            if self._weights and (arena := self.device.provider.arena):
                workspace = Workspace(f"{arena}:{self.device.location.index}")
                config = prompt_session_config(config, self.device, self._weights.nbytes)
            self._runners[role] = Runner(
                self.plan,
                program,
                self._graphs[role],
                self.device,
                config,
                self.lock,
                self._shared_with(role),
                workspace,
            )
        return self._runners[role]

    def causes_of_nan(self) -> str:
        """Return the likely causes of logits that are not finite, for an error message."""
        causes = "the weights may be damaged"
        if self.plan.activation_dtype == "float16":
            causes = (
                "an activation probably overflowed float16. Use a wider precision, such as fp32"
            )
        if self.device.provider.fails_silently:
            return f"a kernel failed unreported (try `genloop verify`), or {causes}"
        return causes

    def forward(self, step: ForwardBatch) -> list[Prediction]:
        """Run a step, filling the caches, and return `step.num_logits` predictions per sequence."""
        if not step.num_logits:
            self._write_cache(step)
            return []
        try:
            if self.fused and (predictions := self._forward_fused(step, self.fused)):
                return predictions
        except KernelError as failure:
            self._stop_fusing(failure)
            if len(step.caches) > 1:  # They are not laid out for a batch on onnxruntime.
                raise
        if self.fused:
            self.fused.settle()
        if step.tokens.item(-1) < 0:  # No device will make this pending draft, so verify zeros.
            step = replace(step, tokens=np.maximum(step.tokens, 0))
        new = step.tokens.shape[1]
        if new > (limit := self.device.provider.longest_step or new):
            raise ProviderError(
                f"{self.device.description} miscomputes steps of over {limit} tokens, and this one "
                f"needs {new}. Use another device."
            )
        if step.images and "images" in self.plan.programs:
            runner = self._image_runner()
        else:
            runner = self.runner("prefill" if new > 1 and "prefill" in self.plan.programs else None)
        # A KV-shared layer would take the padding for the prompt's end, unless it was rewritten.
        if step.padding and (self.device.provider.capabilities.pads_steps or not self._has_donors):
            return self._forward_padded(step, runner)
        if padding := max((runner.program.tokens or 0) - new, 0):
            step = _padded(step, padding)
        # Only a step with one cache can give more rows than are wanted.
        gives_more = runner.program.logit_rows == "all" and len(step.caches) == 1
        kept = slice(new - step.num_logits, new) if gives_more else _ALL
        return runner.run(step, self._embed(step, runner), self.memory, kept)

    def _forward_fused(self, step: ForwardBatch, fused: FusedRunner) -> list[Prediction] | None:
        """Try to run a step on genloop's fused kernels.

        Return None if onnxruntime must run the whole step. For a long step, onnxruntime fills the
        KV cache, and the fused kernels compute only the last token's logits.
        """
        if step.media:
            return None
        if len(step.caches) > 1 or step.tokens.size <= LONGEST_FUSED_STEP:
            return fused.run(step)
        if CACHE_ONLY in self._graphs and step.num_logits == 1:
            self._write_cache(step)
            return fused.run(step, skipped=step.tokens.size - 1)
        return None

    def _write_cache(self, step: ForwardBatch) -> None:
        """Fill the KV cache by running a step on onnxruntime.

        The step skips as much other work as possible, and returns no logits.
        """
        if self.fused:
            self.fused.settle()
        step = replace(_padded(step, step.padding), num_logits=1)
        if CACHE_ONLY in self._graphs:
            self.runner(CACHE_ONLY).write_cache(step, self.memory)
        else:
            runner = self.runner()
            runner.run(step, self._embed(step, runner), self.memory, slice(0))

    def draft(
        self, cache: Cache, position: int, token: int, hidden: NDArray[Any], count: int
    ) -> list[int]:
        """Return up to `count` tokens from Gemma's assistant draft model.

        The draft continues after `token`, which is at `position`. `hidden` is the target model's
        hidden state from which `token` was sampled. The draft model runs on either onnxruntime or
        the fused kernels. See `Drafter.draft` for the requirements on `cache`.
        """
        if self.drafter:
            return self.drafter.draft(cache, position, token, hidden, count)
        try:
            return self.fused.draft(cache, position, token, hidden, count) if self.fused else []
        except KernelError as failure:
            self._stop_fusing(failure)
            return []

    def encode(self, kind: MediaKind, inputs: Mapping[str, NDArray[Any]]) -> NDArray[np.float32]:
        """Return the features of one image or clip. An encoder is loaded on first use."""
        if kind not in self._encoders:
            self._encoders[kind] = self._load_encoder(kind)
        return self._encoders[kind].encode(inputs)

    def close(self) -> None:
        drafter, self.drafter = self.drafter, None
        if drafter:
            drafter.close()
        if self.fused:
            with suppress(KernelError):
                self.fused.settle()
        while self._runners:
            self._runners.popitem()[1].close()
        self.fused = self._weights = None  # The sessions read these weights, so they go last.
        self._embedder = None
        self._encoders.clear()

    def _load_fused(self, program: StepProgram, assistant: DraftStep | None) -> FusedRunner:
        assert self.device.make_gpu is not None
        drafting = assistant.lowering.program if assistant else None
        graphs = self._graphs["decoder"], *([assistant.graph] if assistant and drafting else [])
        files = {
            f for graph in graphs if isinstance(graph, HeldGraph) for f in graph.files.values()
        }
        try:
            model = FusedModel(self.device.make_gpu(), self.plan, program, drafting, files)
            return FusedRunner(model, self.plan.vocab_size, self.lock)
        except MemoryError as cause:
            raise explain(cause, "for the weights") from cause

    def _stop_fusing(self, failure: KernelError) -> None:
        """Switch permanently from the fused kernels to onnxruntime after a kernel failure.

        If the user required the fused kernels, raise `failure` instead.
        """
        if self._must_fuse or not self.fused:
            raise failure
        fused, self.fused = self.fused, None
        fused.settle()  # If the device itself has failed, this says so.
        warn(f"{UNFUSED_WARNING} {failure}.")

    def _shared_with(self, role: str) -> dict[str, DeviceTensor]:
        """Return the GPU weights that an ONNX graph can share with the fused kernels.

        `role` names the graph, such as "decoder". The result is keyed by initializer name.
        """
        addresses = self._weights.addresses if self._weights else {}
        return {
            own.name: DeviceTensor(addresses[own.weight], own.weight.dtype, own.weight.shape)
            for own in self._shared
            if own.graph == role
        }

    def _forward_padded(self, step: ForwardBatch, runner: Runner) -> list[Prediction]:
        """Run a step with padding tokens added, and return only the real tokens' predictions.

        Padding keeps the number of distinct tensor shapes small. For the same reason, logits are
        computed either for one token or for every token.
        """
        new, padded = step.tokens.shape[1], _padded(step, step.padding)
        if step.num_logits == 1 and runner.program.logit_rows == "wanted":
            padded = replace(padded, trailing=step.padding)
            return runner.run(padded, self._embed(padded, runner), self.memory, _ALL)
        padded = replace(padded, num_logits=new + step.padding)
        kept = slice(new - step.num_logits, new)
        return runner.run(padded, self._embed(padded, runner), self.memory, kept)

    def _image_runner(self) -> Runner:
        """Return the `Runner` (an onnxruntime session) for steps that contain images.

        Images and text use separate ONNX graphs. If the device has no room for the weights of both
        graphs, the text graph is closed, and the image graph runs text steps too.
        """
        if "images" not in self._runners and self._text_role != "images":
            refuse_problems(self.plan.image_problems, self.device)
            shared = sum(own.weight.nbytes for own in self._shared if own.graph == "images")
            weights = self._graphs["images"].weight_bytes - shared
            free = self.device.room_for_weights()
            if (_FREE_IF_UNKNOWN if free is None else free) < _ROOM_FOR_BOTH_GRAPHS * weights:
                warn(
                    f"{self.device.description} may have no room for a second copy of the weights "
                    f"({format_bytes(weights)}), so the graph for images replaces the one for text "
                    "until the model is closed. It runs text too, somewhat more slowly."
                )
                if isinstance(graph := self._graphs["images"], HeldGraph):
                    graph.mappings_if_moved()  # If this raises, the text graph must still be open.
                self._text_role = "images"
                if runner := self._runners.pop("decoder", None):
                    runner.close()
                return_freed_memory()
        return self.runner("images")

    def _embed(self, step: ForwardBatch, runner: Runner) -> dict[str, NDArray[Any]]:
        return self._embedder.embed(step, runner.program.feeds) if self._embedder else {}

    def _load_encoder(self, kind: MediaKind) -> Encoder:
        graph = self._graphs[ENCODERS[kind]]
        device, session_config = self.device, self._session_config
        if kind == "image":
            refuse_problems(self.plan.image_problems, device)
        elif self.plan.audio_problems:
            warn(audio_on_cpu(self.plan.audio_problems, device))
            device, session_config = HOST, SessionConfig(session_config.threads)
        return Encoder(device.session(graph, session_config), graph.name, kind)

    def _load_embedder(self, placeholders: Mapping[MediaKind, int]) -> Embedder | None:
        """Open the embedding graph, if the decoder takes embeddings instead of token ids."""
        needed = {feed.role for feed in self.plan.programs["decoder"].feeds} & set(EMBEDDED)
        graph, embedder = self._graphs.get("embedding"), None
        if graph and needed:
            # On the host, a second pool of threads would fight the decoder's for the cores.
            on_host = self.device is HOST or self.device.provider.embeds_on_host
            device, session_config = (
                (HOST, SessionConfig(1)) if on_host else (self.device, self._session_config)
            )
            embedder = Embedder(device.session(graph, session_config), graph.name, placeholders)
        if missing := needed - set(embedder.outputs if embedder else ()):
            raise ModelError(
                f"{self._graphs['decoder'].name} takes {' and '.join(sorted(missing))}, which no "
                "embedding graph in the package gives. Load the whole package."
            )
        return embedder

    def _refuse_oversize(self) -> None:
        """Raise OutOfMemoryError if the weights cannot fit in memory.

        On the CPU, weights are memory-mapped, so only those that loading must copy are counted.
        """
        needed = sum(
            self._graphs[role].weight_bytes for role in self.plan.programs if role != "images"
        )
        free = None if self.device is HOST else self.device.room_for_weights()
        if free is not None and needed > free:
            raise OutOfMemoryError(
                f"The weights take {format_bytes(needed)}, and {format_bytes(free)} is free on "
                f"{self.device.description}. Use a lower precision, or free some memory."
            )
        if self.plan.copied_bytes and self.plan.copied_bytes > (on_host := free_host_bytes()):
            raise OutOfMemoryError(
                f"Loading copies {format_bytes(self.plan.copied_bytes)} of transposed weights, and "
                f"{format_bytes(on_host)} of the host's memory is free. Leave rewrites on."
            )
