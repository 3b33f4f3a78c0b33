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
from genloop.decoder.fused.runner import FusedRunner, SynchronizingMemory
from genloop.decoder.inputs import MAX_FUSED_STEP_TOKENS, ForwardBatch
from genloop.decoder.ort.arena import ArenaShrinker, prefill_session_config
from genloop.decoder.ort.drafter import Drafter
from genloop.decoder.ort.encoders import Embedder, EncoderSession
from genloop.decoder.ort.runner import OrtRunner
from genloop.decoder.prediction import Prediction
from genloop.kernels.gpu import KernelError
from genloop.providers.device import (
    HOST,
    Device,
    SessionConfig,
    available_host_bytes,
    convert_ort_error,
    trim_heap,
)
from genloop.providers.memory import DeviceTensor
from genloop_kv import CacheTooLargeError, SequenceCache
from genloop_models.errors import (
    GenloopError,
    ModelError,
    OutOfMemoryError,
    ProviderError,
    format_bytes,
    warn,
)
from genloop_models.package.media import ENCODER_FIELDS, MediaKind
from genloop_models.package.weights import HeldGraph
from genloop_models.planning.draft_plan import DraftStep, TargetTensors
from genloop_models.planning.plan import CACHE_ONLY_GRAPH, EMBEDDING_ROLES
from genloop_models.planning.prepared import PreparedModel
from genloop_models.planning.step_program import StepProgram

# A second copy of the weights is loaded only if it leaves as much again free, for caches.
_ROOM_FOR_BOTH_GRAPHS = 2
_FREE_IF_UNKNOWN = 2 << 30
_ALL = slice(None)
FUSED_FALLBACK_WARNING = (
    "Decoding on onnxruntime's kernels, which is slower, because genloop's own failed:"
)


def to_genloop_error(cause: Exception, when: str) -> GenloopError:
    """Convert an error from onnxruntime or an allocator into a GenloopError.

    `when` is a phrase for the message that says when it happened, such as "in a step".
    """
    if isinstance(cause, CacheTooLargeError):
        return OutOfMemoryError(
            f"The KV cache needs {format_bytes(cause.needed_bytes)} more {when}, and "
            f"{format_bytes(cause.free_bytes)} is free. Use fewer tokens, or free some memory."
        )
    return convert_ort_error(cause, when, ProviderError)


def refuse_problems(problems: tuple[str, ...], device: Device) -> None:
    """Raise ProviderError unless `problems` is empty.

    Each string describes an ONNX node that the device's provider would reject or miscompute.
    """
    if problems:
        more = f"\n  and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ProviderError(
            f"The {device.provider.name} provider would reject or miscompute this graph:\n  "
            + "\n  ".join(problems[:5])
            + f"{more}\nLeave rewrites on, convert the checkpoint for it, or use another provider."
        )


def audio_fallback_warning(problems: tuple[str, ...], device: Device) -> str:
    """Return a warning that `problems` force the audio encoder off `device` and onto the CPU."""
    return (
        f"The audio encoder runs on the CPU, because the {device.provider.name} provider would "
        f"reject or miscompute it: {problems[0]}. A package that genloop converts avoids this."
    )


def _pad_step(step: ForwardBatch, padding: int) -> ForwardBatch:
    """Return the step with its last token repeated `padding` times.

    Later steps overwrite the padding's cache rows before anything attends to them.
    """
    return replace(
        step, tokens=np.pad(step.tokens, ((0, 0), (0, padding)), "edge"), padding_to_add=0
    )


class Decoder:
    """Runs a model's forward calls on one device, through onnxruntime or genloop's fused kernels.

    A model may have separate ONNX graphs for decoding, for prefill, for steps with images, and for
    the encoders. `forward` picks the graph for a step (one forward call), embeds and pads the
    tokens if necessary, and passes the step to that graph's `OrtRunner`. If the model has fused
    kernels, steps of a few tokens run on those kernels instead.
    """

    def __init__(
        self,
        prepared: PreparedModel,
        device: Device,
        session_config: SessionConfig,
        placeholder_ids: Mapping[MediaKind, int],
        assistant: tuple[DraftStep, TargetTensors] | None = None,
        must_fuse: bool = False,
    ) -> None:
        """Load the model onto `device`.

        `placeholder_ids` has the token id that stands for each kind of media. `assistant` describes
        Gemma's assistant draft model, if one is used.

        Raise KernelError if genloop's own fused GPU kernels fail to load. If they load but fail
        during a later step, decoding falls back to onnxruntime, unless `must_fuse` is set.
        """
        self.plan, self.device = prepared.plan, device
        self._shared_weights, self._must_fuse = prepared.lowering.shared, must_fuse
        self._graphs, self._session_config = prepared.graphs, session_config
        self.lock = threading.RLock()  # Whoever uses the sessions or the memory holds it.
        refuse_problems(self.plan.problems, device)
        self._check_weights_fit()
        if any(group.exact_rows for group in self.plan.groups):
            for name, value in device.provider.attention_environment.items():
                os.environ.setdefault(name, value)
        program, draft_step = prepared.lowering.program, assistant[0] if assistant else None
        self.fused = self._load_fused(program, draft_step) if program else None
        self._weights = self.fused.model.weights if self.fused else None
        self._has_kv_shared_layers = any(layer.donor is not None for layer in self.plan.layers)
        self._runners: dict[str, OrtRunner] = {}
        self._text_role = "decoder"  # The graph that runs steps with no image.
        self._encoders: dict[MediaKind, EncoderSession] = {}
        self._embedder = self._load_embedder(placeholder_ids)
        # If one graph only fills the cache, the others can wait: only scoring and media need them.
        text_roles = self.plan.programs.keys() - {"images"}
        for role in {CACHE_ONLY_GRAPH} & self._graphs.keys() or text_roles:
            self.runner(role)
        self.memory = device.make_memory(device)
        if self.fused:
            self.memory = SynchronizingMemory(self.memory, self.fused)
        self.has_assistant = assistant is not None
        self.drafter: Drafter | None = None  # It runs an assistant that the fused kernels cannot.
        if assistant and not (self.fused and self.fused.model.has_assistant):
            refuse_problems(assistant[0].problems, device)
            self.drafter = Drafter(*assistant, device, self.memory, session_config)

    @property
    def media_kinds(self) -> list[MediaKind]:
        """Return the kinds of media for which the model has an encoder."""
        return [kind for kind, role in ENCODER_FIELDS.items() if role in self._graphs]

    def runner(self, graph_role: str | None = None) -> OrtRunner:
        """Return the runner for one of the model's ONNX graphs, opening its session on first use.

        `graph_role` is, for example, "prefill" or "images". The default is the graph for text.
        """
        graph_role = graph_role or self._text_role
        if graph_role not in self._runners:
            program_role = "decoder" if graph_role == CACHE_ONLY_GRAPH else graph_role
            program = self.plan.programs[program_role]
            if graph_role == CACHE_ONLY_GRAPH:
                program = replace(program, outputs=(), aliased_outputs=())
            config, arena_shrinker = self._session_config, None
            # When the fused kernels do the decoding, onnxruntime's sessions only run prefill.
            if self._weights and (arena := self.device.provider.arena_name):
                arena_shrinker = ArenaShrinker(f"{arena}:{self.device.location.index}")
                config = prefill_session_config(config, self.device, self._weights.nbytes)
            self._runners[graph_role] = OrtRunner(
                self.plan,
                program,
                self._graphs[graph_role],
                self.device,
                config,
                self.lock,
                self._shared_initializers(graph_role),
                arena_shrinker,
            )
        return self._runners[graph_role]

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
            self._disable_fused_kernels(failure)
            if len(step.caches) > 1:  # The caches are not laid out for a batch on onnxruntime.
                raise
        if self.fused:
            self.fused.synchronize()
        if step.tokens.item(-1) < 0:  # Zeros replace draft tokens that the GPU was to make.
            step = replace(step, tokens=np.maximum(step.tokens, 0))
        num_new = step.tokens.shape[1]
        if num_new > (limit := self.device.provider.max_step_tokens or num_new):
            raise ProviderError(
                f"{self.device.description} miscomputes steps of over {limit} tokens, and this one "
                f"needs {num_new}. Use another device."
            )
        if step.images and "images" in self.plan.programs:
            runner = self._image_runner()
        else:
            uses_prefill = num_new > 1 and "prefill" in self.plan.programs
            runner = self.runner("prefill" if uses_prefill else None)
        # A KV-shared layer would take the padding for the prompt's end, unless it was rewritten.
        if step.padding_to_add and (
            self.device.provider.capabilities.pads_steps or not self._has_kv_shared_layers
        ):
            return self._forward_padded(step, runner)
        if padding := max((runner.program.tokens or 0) - num_new, 0):
            step = _pad_step(step, padding)
        # Only a step with one cache can give more rows than are wanted.
        gives_more = runner.program.logit_rows == "all" and len(step.caches) == 1
        kept = slice(num_new - step.num_logits, num_new) if gives_more else _ALL
        return runner.run(step, self._embed(step, runner), self.memory, kept)

    def _forward_fused(self, step: ForwardBatch, fused: FusedRunner) -> list[Prediction] | None:
        """Run a step on genloop's fused GPU kernels, or return None if they cannot run it.

        The kernels take only a few tokens per sequence. A longer prefill is therefore split in two,
        if the model allows: onnxruntime fills the KV cache, and the kernels run the last token.
        """
        if step.media:
            return None
        if len(step.caches) > 1 or step.tokens.size <= MAX_FUSED_STEP_TOKENS:
            return fused.run(step)
        if CACHE_ONLY_GRAPH in self._graphs and step.num_logits == 1:
            self._write_cache(step)
            return fused.run(step, num_cached=step.tokens.size - 1)
        return None

    def _write_cache(self, step: ForwardBatch) -> None:
        """Run a forward pass through onnxruntime just to fill the KV cache, returning no logits."""
        if self.fused:
            self.fused.synchronize()
        step = replace(_pad_step(step, step.padding_to_add), num_logits=1)
        if CACHE_ONLY_GRAPH in self._graphs:
            self.runner(CACHE_ONLY_GRAPH).write_cache(step, self.memory)
        else:
            runner = self.runner()
            runner.run(step, self._embed(step, runner), self.memory, slice(0))

    def draft(
        self, cache: SequenceCache, position: int, token: int, hidden: NDArray[Any], num_drafts: int
    ) -> list[int]:
        """Return up to `num_drafts` tokens from Gemma's assistant draft model.

        The draft continues after `token`, which is at `position`. `hidden` is the target model's
        hidden state from which `token` was sampled. The draft model runs on either onnxruntime or
        the fused kernels. See `Drafter.draft` for the requirements on `cache`.
        """
        if self.drafter:
            return self.drafter.draft(cache, position, token, hidden, num_drafts)
        try:
            return (
                self.fused.draft(cache, position, token, hidden, num_drafts) if self.fused else []
            )
        except KernelError as failure:
            self._disable_fused_kernels(failure)
            return []

    def encode(self, kind: MediaKind, inputs: Mapping[str, NDArray[Any]]) -> NDArray[np.float32]:
        """Return the features of one image or audio clip, loading the encoder on first use."""
        if kind not in self._encoders:
            self._encoders[kind] = self._load_encoder(kind)
        return self._encoders[kind].encode(inputs)

    def close(self) -> None:
        drafter, self.drafter = self.drafter, None
        if drafter:
            drafter.close()
        if self.fused:
            with suppress(KernelError):
                self.fused.synchronize()
        while self._runners:
            self._runners.popitem()[1].close()
        self.fused = self._weights = None  # The sessions read these weights, so they go last.
        self._embedder = None
        self._encoders.clear()

    def _load_fused(self, program: StepProgram, assistant: DraftStep | None) -> FusedRunner:
        assert self.device.make_gpu is not None
        draft_program = assistant.lowering.program if assistant else None
        draft_graphs = [assistant.graph] if assistant and draft_program else []
        graphs = self._graphs["decoder"], *draft_graphs
        files = {f for g in graphs if isinstance(g, HeldGraph) for f in g.files.values()}
        try:
            model = FusedModel(self.device.make_gpu(), self.plan, program, draft_program, files)
            return FusedRunner(model, self.plan.vocab_size, self.lock)
        except MemoryError as cause:
            raise to_genloop_error(cause, "for the weights") from cause

    def _disable_fused_kernels(self, failure: KernelError) -> None:
        """Switch permanently from the fused kernels to onnxruntime after a kernel failure.

        If the user required the fused kernels, raise `failure` instead.
        """
        if self._must_fuse or not self.fused:
            raise failure
        fused, self.fused = self.fused, None
        fused.synchronize()  # If the device itself has failed, this says so.
        warn(f"{FUSED_FALLBACK_WARNING} {failure}.")

    def _shared_initializers(self, graph_role: str) -> dict[str, DeviceTensor]:
        """Return the GPU weights that an ONNX graph shares with genloop's fused kernels, by name.

        `graph_role` names the graph, such as "prefill".
        """
        addresses = self._weights.addresses if self._weights else {}
        return {
            own.name: DeviceTensor(addresses[own.weight], own.weight.dtype, own.weight.shape)
            for own in self._shared_weights
            if own.graph == graph_role
        }

    def _forward_padded(self, step: ForwardBatch, runner: OrtRunner) -> list[Prediction]:
        """Run a step with padding tokens appended, and return only the real tokens' outputs.

        Padding rounds the step's length up, so that onnxruntime sees few distinct tensor shapes.
        """
        num_new, padded = step.tokens.shape[1], _pad_step(step, step.padding_to_add)
        if step.num_logits == 1 and runner.program.logit_rows == "wanted":
            padded = replace(padded, padding_added=step.padding_to_add)
            return runner.run(padded, self._embed(padded, runner), self.memory, _ALL)
        # Ask for every token's logits, since each other count would be one more tensor shape.
        padded = replace(padded, num_logits=num_new + step.padding_to_add)
        kept = slice(num_new - step.num_logits, num_new)
        return runner.run(padded, self._embed(padded, runner), self.memory, kept)

    def _image_runner(self) -> OrtRunner:
        """Return the runner for steps that contain images.

        Such steps use a second ONNX graph, which may need its own copy of the weights. If the
        device is short of room for that copy, the text-only graph is closed, and the image graph
        runs all steps from then on.
        """
        if "images" not in self._runners and self._text_role != "images":
            refuse_problems(self.plan.image_problems, self.device)
            shared = sum(own.weight.nbytes for own in self._shared_weights if own.graph == "images")
            weights = self._graphs["images"].weight_bytes - shared
            free = self.device.room_for_weights()
            if (_FREE_IF_UNKNOWN if free is None else free) < _ROOM_FOR_BOTH_GRAPHS * weights:
                warn(
                    f"{self.device.description} may have no room for a second copy of the weights "
                    f"({format_bytes(weights)}), so the graph for images replaces the one for text "
                    "until the model is closed. It runs text too, somewhat more slowly."
                )
                if isinstance(graph := self._graphs["images"], HeldGraph):
                    graph.map_weights_if_moved()  # It may raise, so the text graph closes later.
                self._text_role = "images"
                if runner := self._runners.pop("decoder", None):
                    runner.close()
                trim_heap()
        return self.runner("images")

    def _embed(self, step: ForwardBatch, runner: OrtRunner) -> dict[str, NDArray[Any]]:
        return self._embedder.embed(step, runner.program.feeds) if self._embedder else {}

    def _load_encoder(self, kind: MediaKind) -> EncoderSession:
        graph = self._graphs[ENCODER_FIELDS[kind]]
        device, session_config = self.device, self._session_config
        if kind == "image":
            refuse_problems(self.plan.image_problems, device)
        elif self.plan.audio_problems:
            warn(audio_fallback_warning(self.plan.audio_problems, device))
            device, session_config = HOST, SessionConfig(session_config.threads)
        return EncoderSession(device.create_session(graph, session_config), graph.name, kind)

    def _load_embedder(self, placeholder_ids: Mapping[MediaKind, int]) -> Embedder | None:
        """Open the token embedding graph, or return None if the decoder itself takes token ids."""
        needed = {feed.role for feed in self.plan.programs["decoder"].feeds} & set(EMBEDDING_ROLES)
        graph, embedder = self._graphs.get("embedding"), None
        if graph and needed:
            # On the host, a second pool of threads would fight the decoder's for the cores.
            on_host = self.device is HOST or self.device.provider.embeds_on_host
            device = HOST if on_host else self.device
            config = SessionConfig(1) if on_host else self._session_config
            embedder = Embedder(device.create_session(graph, config), graph.name, placeholder_ids)
        if missing := needed - set(embedder.outputs if embedder else ()):
            raise ModelError(
                f"{self._graphs['decoder'].name} takes {' and '.join(sorted(missing))}, which no "
                "embedding graph in the package gives. Load the whole package."
            )
        return embedder

    def _check_weights_fit(self) -> None:
        """Raise OutOfMemoryError if the weights cannot fit in memory.

        On the CPU, memory-mapped weights do not count. Only the weights copied during loading do.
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
        if self.plan.copied_bytes and self.plan.copied_bytes > (on_host := available_host_bytes()):
            raise OutOfMemoryError(
                f"Loading copies {format_bytes(self.plan.copied_bytes)} of transposed weights, and "
                f"{format_bytes(on_host)} of the host's memory is free. Leave rewrites on."
            )
