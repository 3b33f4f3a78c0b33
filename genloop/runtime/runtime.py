"""Defines `Runtime`, which assembles a loaded model's engine, scheduler and prompt encoder.

`Model` and the other front ends are thin layers over a `Runtime`.
"""

import os
import time
from collections.abc import Mapping
from collections.abc import Sequence as Items
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any, Literal

from genloop.decoder.inputs import MediaSpan
from genloop.decoder.ort.capture import CAPTURE_GUARD
from genloop.engine.cache_specs import cache_specs
from genloop.engine.engine import Engine
from genloop.engine.limits import StepLimits, step_limits
from genloop.engine.sequence import Sequence
from genloop.providers.device import HOST, trim_heap
from genloop.providers.table import Provider
from genloop.runtime.loading import LoadOptions, open_model
from genloop.runtime.media import MediaEncoder
from genloop.runtime.mtp import open_mtp
from genloop.runtime.prompts import PromptEncoder
from genloop.runtime.warming import warm_drafter, warm_kernels
from genloop.sampling.defaults import read_defaults
from genloop.sampling.grammars import Grammar
from genloop.sampling.options import RequestOptions
from genloop.scheduler.driver import AsyncDriver
from genloop.scheduler.generation import Generation, GenerationConfig
from genloop.scheduler.prefixes import PrefixCache
from genloop.scheduler.request import Request
from genloop.scheduler.scheduler import Scheduler
from genloop.scheduler.workers import WorkerThreads
from genloop.speculation.policy import DraftPolicy, Speculator
from genloop.speculation.proposers import AssistantProposer, ModelProposer, NgramProposer, Proposer
from genloop.text.codec import TextCodec
from genloop_kv import max_length_within
from genloop_models.errors import ArgumentError, ModelError, warn
from genloop_models.files import resolve_package_file
from genloop_models.media.images import ImageSettings
from genloop_models.package.package import Package
from genloop_models.planning.plan import Plan
from genloop_models.source.opening import Source, settings_fingerprint
from genloop_models.store.held import HeldFile, joint_sha256
from genloop_models.store.memos import memoise_on_disk

_DEFAULT_CONTEXT_LENGTH = 32_768
_PHI_THRESHOLDS = 4096, 8192


def model_limits(
    package: Package,
    plan: Plan,
    provider: Provider,
    prefill_chunk: int | None,
    is_fused: bool = False,
) -> StepLimits:
    """Return a model's limits on context length and step size.

    If the model's files imply several context lengths, the smallest wins. `prefill_chunk` is in
    tokens, or None for the default. `is_fused` selects the limits for genloop's fused GPU kernels.
    """
    limits = package.context_length, plan.position_limit, _phi_short_rope_limit(package, plan)
    default = package.max_length or _DEFAULT_CONTEXT_LENGTH
    context_length = min(filter(None, limits), default=default)
    has_vision = package.graphs.vision
    image_tokens = ImageSettings.read(package.folder).max_soft_tokens if has_vision else 0
    return step_limits(plan, provider, context_length, prefill_chunk, image_tokens, is_fused)


def _phi_short_rope_limit(package: Package, plan: Plan) -> int | None:
    """Return the usable context length of a Phi model exported for DirectML, or else None.

    Phi has one RoPE table for short contexts and another for long ones. The DirectML exports
    contain both tables, but never switch to the long one, so the short table's length is the limit.
    """
    short_rows = (plan.position_limit or 0) - (package.context_length or 0)
    is_stacked = short_rows in _PHI_THRESHOLDS and short_rows < (package.context_length or 0)
    if not (is_stacked and package.model_type.startswith("phi")) or plan.rope_thresholds:
        return None
    warn(
        f"{package.folder} has a second rotary table that its graph never chooses, which limits "
        f"the context to {short_rows:,} tokens. For longer ones, use an export for the CPU or CUDA."
    )
    return short_rows


class Runtime:
    """Builds and connects a loaded model's components, such as the decoder, engine and scheduler.

    `Model`, the server and the other front ends each hold a runtime. The components never refer
    back to the runtime.
    """

    @CAPTURE_GUARD.loading()
    def __init__(self, source: Source, options: LoadOptions) -> None:
        options = options.checked()
        opened = open_model(source, options)
        package, prepared, decoder = opened.package, opened.prepared, opened.decoder
        if decoder.device is not HOST:
            CAPTURE_GUARD.register(decoder.lock)
        # The source as given, since a conversion's folder says little.
        self.name = os.fspath(source)
        self.package = package
        self.plan = prepared.plan
        self.decoder = decoder
        self.device = decoder.device
        self.codec = opened.codec
        self.verdict = opened.verdict
        self.vocab_size = self.plan.vocab_size
        self.weight_bytes = prepared.graphs["decoder"].weight_bytes
        names = sorted({*package.graphs.names(), *(file.name for file in prepared.data_files)})
        self._files = files = opened.files
        self._graph_files = {
            name: files.hold(resolve_package_file(package.folder, name)) for name in names
        }

        provider, is_fused = self.device.provider, bool(decoder.fused)
        self.limits = model_limits(package, self.plan, provider, options.prefill_chunk, is_fused)
        self.context_length = self.limits.context_length
        self.cache_specs = cache_specs(self.plan, self.limits, provider)
        if options.prefix_cache_bytes == 0:  # No prefix cache, so no need to checkpoint state.
            self.limits = replace(self.limits, prompt_tail_tokens=0)
        budgets = options.prefix_cache_bytes, options.max_cache_bytes
        self.engine = Engine(decoder, self.cache_specs, self.limits, files, *budgets)
        warm_kernels(self.engine, self.device, self.plan)

        self.drafter = AssistantProposer(self.engine, decoder) if decoder.has_assistant else None
        self.mtp = open_mtp(package, options, decoder, self.engine, files)
        if (proposer := self.drafter or self.mtp) and self.device is not HOST:
            warm_drafter(self.engine, proposer)
        self._draft_policy = DraftPolicy(self.limits, self.engine.step_times)

        self.prefixes = PrefixCache(self.engine)
        self.workers = WorkerThreads()
        self.scheduler = Scheduler(self.engine, self.prefixes, self.workers)
        self.driver = AsyncDriver(self.scheduler, self.workers)

        declared = read_defaults(package, self.vocab_size)
        self.defaults = declared.options
        self.config = GenerationConfig(
            self.vocab_size,
            self.context_length,
            declared.max_length,
            self._declared_stop_ids(),
            self.codec,
            declared.bans,
        )
        if self.codec and not self.config.declared_stop_ids and not self.stop_ids:
            warn(
                f"{package.folder} declares no eos_token_id, and its tokenizer has no known "
                "end marker, so answers never stop early. Add it to generation_config.json."
            )
        encoders = {
            kind: MediaEncoder(kind, self.engine, decoder, self.workers, package.folder)
            for kind in decoder.media_kinds
        }
        self.prompt_encoder = PromptEncoder(
            self.config,
            encoders,
            package.media_tokens,
            self.plan.bidirectional_images,
            package.model_type,
        )
        # No file is read by its path after this. One that was deleted during the load would have
        # been taken for an optional file that the package lacks.
        if settings_fingerprint(package) != opened.signature:
            self.close()
            raise ModelError(f"{package.folder} changed while it was being loaded. Try again.")

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.config.stop_ids

    @cached_property
    def max_sequence_length(self) -> int:
        """Return the most tokens that fit both the model's context and `max_cache_bytes`."""
        if (limit := self.engine.pool.max_bytes) is None:
            return self.context_length
        return max_length_within(self.cache_specs, limit, self.context_length)

    def require_codec(self, needed_for: str) -> TextCodec:
        return self.config.require_codec(needed_for)

    def resolve_options(self, overrides: Mapping[str, Any]) -> RequestOptions:
        """Validate the caller's generation options, and fill in the model's defaults."""
        self.engine.require_open()
        options = self.defaults.with_overrides(overrides, self.vocab_size)
        return replace(options, speculate=self._resolve_draft_source(options.speculate))

    def new_generation(
        self, options: RequestOptions, sequence: Sequence, grammar: Grammar | None = None
    ) -> Generation:
        """Create a `Generation`, the sampling and stopping state for one completion of `sequence`.

        `options` must come from `resolve_options`, and may turn on speculative decoding. If the
        grammar in `options` is already compiled, pass it as `grammar`.
        """
        proposer = NgramProposer() if options.speculate == "ngram" else options.speculate
        speculator = None
        if isinstance(proposer, Proposer):
            speculator = Speculator(proposer, self._draft_policy)
        return Generation(self.config, options, sequence, speculator, grammar)

    def new_request(
        self,
        prompt: object,
        options: RequestOptions,
        max_unread_chunks: int | None = None,
        max_prompt_tokens: int | None = None,
    ) -> Request:
        """Encode and validate one prompt, as `new_requests` does, and return its request."""
        return self.new_requests([prompt], options, 1, max_unread_chunks, max_prompt_tokens)[0]

    def new_requests(
        self,
        prompts: Items[object],
        options: RequestOptions,
        num_per_prompt: int,
        max_unread_chunks: int | None = None,
        max_prompt_tokens: int | None = None,
    ) -> list[Request]:
        """Build `num_per_prompt` requests for each prompt, ready for the scheduler.

        If `options.seed` is 7, each prompt's requests get the seeds 7, 8, 9 and so on.
        `max_unread_chunks` applies backpressure to streaming: a request pauses once its reader is
        that many chunks behind.
        """
        asked_at = time.perf_counter()
        encoded = [self._encode(prompt, options, max_prompt_tokens) for prompt in prompts]
        grammar, requests = None, []
        if options.is_constrained:
            config = self.config
            job = self.workers.submit(lambda: config.grammar_compiler.compile(options), "grammars")
            grammar = job.result()
        for (ids, media), index in product(encoded, range(num_per_prompt)):
            own = options if options.seed is None else replace(options, seed=options.seed + index)
            sequence = self.engine.new_sequence()
            sequence.extend(ids, media)
            sequence.set_cache_scope(options.cache_salt)
            generation = self.new_generation(own, sequence, grammar)
            requests.append(Request(generation, max_unread_chunks, asked_at))
        return requests

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the contents of the model's ONNX graphs and weights.

        File paths do not affect the hash. Return "" if the files have been changed or deleted since
        the model was loaded.
        """
        return _fingerprint(list(self._graph_files.values()))

    @cached_property
    def fingerprint_without_audio(self) -> str:
        """Return a hash of the model's graphs and weights, excluding the audio encoder.

        A `Chat` or `Generator` saved in file format version 1 identifies its model by this hash.
        """
        audio = self.package.graphs.audio
        own = self._graph_files  # A graph's file of weights is named after it.
        return _fingerprint([own[name] for name in own if not (audio and name.startswith(audio))])

    def close(self) -> None:
        if self.engine.is_in_fork:  # After a fork, only the parent may close anything.
            return
        with self.engine.lock:
            self.prefixes.clear()
            self.prompt_encoder.clear_media_cache()
            if self.mtp:
                self.mtp.head.close()
            self.engine.close()
            self._files.close()
        self.workers.release()
        trim_heap()

    def _encode(
        self, prompt: object, options: RequestOptions, max_prompt_tokens: int | None
    ) -> tuple[list[int], list[MediaSpan]]:
        max_length = max_prompt_tokens or self.context_length
        ids, media = self.prompt_encoder.encode(prompt, options, max_length=max_length)
        self.prompt_encoder.check_length(len(ids), max_prompt_tokens)
        return ids, media

    def _declared_stop_ids(self) -> frozenset[int]:
        declared = {*self.package.stop_ids, *(self.codec.stop_ids if self.codec else ())}
        return frozenset(id_ for id_ in declared if id_ < self.vocab_size)

    def _resolve_draft_source(self, speculate: object) -> Proposer | Literal["ngram", False] | None:
        """Convert the user's `speculate` option to a source of draft tokens.

        - A loaded `Model` becomes a `Proposer` that drafts with that model.
        - None, the default, gives this model's own drafter or multi-token prediction head, if any.
        - "ngram" and False are returned unchanged.

        Any other value raises ArgumentError.
        """
        if speculate is None:
            return self.drafter or self.mtp
        if speculate is False:
            return False
        if isinstance(speculate, str) and speculate == "ngram":
            return "ngram"
        draft = getattr(speculate, "_runtime", None)
        if not isinstance(draft, Runtime):
            raise ArgumentError(
                f"speculate must be 'ngram', a loaded model or False, not {speculate!r:.60}."
            )
        if draft.vocab_size != self.vocab_size:
            raise ArgumentError(
                f"The draft model has {draft.vocab_size:,} tokens and this one "
                f"{self.vocab_size:,}. A draft model must share the vocabulary."
            )
        draft.engine.require_open()
        return ModelProposer(draft.engine)


def _fingerprint(files: list[HeldFile]) -> str:
    fingerprints = [file.fingerprint for file in files]
    try:
        return memoise_on_disk(f"fingerprint {fingerprints}", partial(joint_sha256, files)).hex()
    except (OSError, ValueError, ModelError):
        return ""
