"""Choosing a device, and making a package run on it."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast, get_args

from genloop.decoder.decoder import UNFUSED_WARNING, Decoder, refuse_problems
from genloop.decoder.drafter import Drafter
from genloop.kernels.gpu import KernelError
from genloop.progress import announce, progress_bar
from genloop.providers.device import HOST, Device, SessionConfig
from genloop.providers.discovery import devices_to_try
from genloop.providers.options import OptionValues, as_text, checked_session_options
from genloop.providers.table import PROVIDERS, Provider
from genloop.providers.verdicts import Verdict
from genloop.providers.wheels import onnxruntime_wheels
from genloop.runtime.fused_trial import UnprovenError, proven
from genloop.runtime.pairing import Pairing
from genloop.sampling.options import flag, whole_number
from genloop.text.codec import Codec
from genloop_models.errors import ArgumentError, ModelError, OutOfMemoryError, ProviderError, warn
from genloop_models.package.package import Package
from genloop_models.package.weights import GraphBytes
from genloop_models.planning import compiled
from genloop_models.planning.assistant.plan import DraftStep, Fit
from genloop_models.planning.cache import prepare
from genloop_models.planning.plan import CacheMode
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.source.finding import Finder
from genloop_models.source.opening import Source, settings_signature
from genloop_models.store.held import HeldFiles

logger = logging.getLogger("genloop")


@dataclass(frozen=True)
class LoadOptions:
    provider: str = "auto"
    cache_mode: str = "auto"
    rewrite: bool = True
    prefill_chunk: int | None = None
    threads: int | None = None
    precision: str | None = None
    device_id: int = 0
    ep_library: Source | None = None
    prefix_cache_bytes: int | None = None
    provider_options: OptionValues | None = None
    session_options: OptionValues | None = None
    drafter: Source | None = None
    adapter: Source | None = None
    kv_precision: str | None = None
    fused_decode: bool | None = None
    max_cache_bytes: int | None = None
    # These are for the front ends, and are not arguments of `load`.
    profile_prefix: str = ""
    rounds_activations: bool = True
    reports_ties: bool = False
    needs_tokenizer: bool = True  # Otherwise one that cannot be used is left out.
    is_on_trial: bool = False  # This load is part of the fused kernels' trial, so it starts none.

    def checked(self) -> "LoadOptions":
        def count(name: str, least: int, most: int = (1 << 63) - 1) -> int | None:
            value = getattr(self, name)
            return None if value is None else whole_number(name, value, least, most)

        if self.cache_mode not in get_args(CacheMode):
            raise ArgumentError(
                f"cache_mode must be auto, inplace or swap, not {self.cache_mode!r:.60}."
            )
        if self.kv_precision not in (None, "int8"):
            raise ArgumentError(
                "kv_precision must be int8, or left out to keep the model's own, not "
                f"{self.kv_precision!r:.60}."
            )
        for name, kinds in (
            ("provider", str),
            ("precision", str | None),
            ("ep_library", str | os.PathLike | None),
            ("drafter", str | os.PathLike | None),
            ("adapter", str | os.PathLike | None),
        ):
            if not isinstance(getattr(self, name), kinds):
                raise ArgumentError(f"{name} must be text, not {getattr(self, name)!r:.60}.")
        return replace(
            self,
            provider=self.provider.lower(),
            rewrite=flag("rewrite", self.rewrite),
            fused_decode=None
            if self.fused_decode is None
            else flag("fused_decode", self.fused_decode),
            prefill_chunk=count("prefill_chunk", 1),
            threads=count("threads", 1, 1024),
            device_id=count("device_id", 0) or 0,
            prefix_cache_bytes=count("prefix_cache_bytes", 0),
            max_cache_bytes=count("max_cache_bytes", 1),
            provider_options=as_text("provider_options", self.provider_options),
            session_options=checked_session_options(self.session_options),
        )

    def devices(self) -> Iterator[Device]:
        library = Path(self.ep_library) if self.ep_library else None
        for device in devices_to_try(self.provider, self.device_id, library):
            yield device.given(as_text("provider_options", self.provider_options))

    def target(self) -> Device:
        """The device to plan for. A provider that is named need not be on this machine."""
        try:
            return next(self.devices())
        except ProviderError:
            if self.provider not in PROVIDERS:
                raise
            return Device(PROVIDERS[self.provider], "a device that is not here")

    def finder(self, source: Source, device: Device) -> Finder:
        target = device.provider.capabilities
        return Finder(source, self.precision, target, device.total_bytes, self.adapter)

    def why_unfused(self, provider: Provider) -> str:
        """Why no graph is lowered for this load, or an empty string if it may be."""
        if self.fused_decode is False:
            return "fused_decode is off"
        if self.profile_prefix:
            return "onnxruntime's kernels are being profiled"
        return provider.why_no_fused_kernels

    def settings(self, provider: Provider) -> PlanOptions:
        mode = (
            "swap"
            if self.cache_mode == "auto" and not provider.aliases_buffers
            else self.cache_mode
        )
        return PlanOptions(
            provider.capabilities,
            cast(CacheMode, mode),
            self.rewrite,
            self.rounds_activations,
            self.reports_ties,
            int8_cache=self.kv_precision == "int8",
            exposes_hidden=self.drafter is not None,
            lowers=not self.why_unfused(provider),
        )

    def session_config(self, package: Package, provider: Provider) -> SessionConfig:
        """The package's options, with the caller's laid over them."""
        for_provider: dict[str, str] = {}
        for name in provider.config_names:
            for_provider |= package.provider_options.get(name, {})
        for_provider |= as_text("provider_options", self.provider_options)
        own = checked_session_options(self.session_options)
        for_session = {**package.session_options, **own}
        return SessionConfig(
            self.threads, for_session, for_provider, self.profile_prefix, frozenset(own)
        )


def fetch_package(source: Source, options: LoadOptions, device: Device) -> Package:
    with progress_bar("Converting", in_bytes=True) as report:
        package = options.finder(source, device).find(report, announce)
    if package.why_this_precision:
        warn(package.why_this_precision)
    return package


class Opened(NamedTuple):
    package: Package
    prepared: Prepared
    decoder: Decoder
    codec: Codec | None
    drafter: Drafter | Decoder | None  # The decoder, if its fused kernels draft.
    files: HeldFiles
    signature: str  # The package's `settings_signature` before any of this was made.
    verdict: Verdict | None  # Of the fused kernels' trial, where they need one.


def open_model(source: Source, options: LoadOptions) -> Opened:
    """On the first device that can run it. Only "auto" offers more than one."""
    failures = []
    for device in options.devices():
        try:
            opened = _open_fused_if_possible(device, source, options)
        except (ProviderError, OutOfMemoryError) as failure:
            if options.provider != "auto" or options.ep_library or device is HOST:
                raise
            failures.append(f"Not using {device.provider.name}. {failure}")
            continue
        for message in (*failures, *opened.prepared.plan.warnings):
            warn(message)
        precision = opened.prepared.plan.precision
        logger.info("Running on %s (%s) in %s", device.provider.name, device.description, precision)
        return opened
    raise ProviderError("\n".join(failures))


class Planned(NamedTuple):
    package: Package
    prepared: Prepared
    draft: tuple[DraftStep, Fit] | None
    files: HeldFiles
    signature: str


def plan_on(device: Device, source: Source, options: LoadOptions) -> Planned:
    """The part of a load that needs no device: downloading, converting and planning."""
    pairing = None if options.drafter is None else Pairing(options.drafter, source)
    package = fetch_package(source, options, device)
    signature = settings_signature(package)
    if pairing:
        pairing.check_package(package, options.rewrite)
    read = compiled.read if compiled.is_compiled(package.folder) else prepare
    prepared = read(package, options.settings(device.provider))
    files = HeldFiles()
    held: dict[str, GraphBytes] = {
        kind: graph.held_by(files) for kind, graph in prepared.graphs.items()
    }
    prepared = replace(prepared, graphs=held)
    if package.asked_precision not in (None, prepared.plan.precision):
        raise ArgumentError(
            f"{source} is an ONNX package in {prepared.plan.precision}, not {options.precision}. "
            "Leave precision out, or give the checkpoint that it was made from."
        )
    draft = None
    if pairing:
        step, fit = pairing.plan(package, prepared, options.settings(device.provider))
        draft = replace(step, graph=step.graph.held_by(files)), fit
    return Planned(package, prepared, draft, files, signature)


def _find_codec(package: Package, vocab_size: int, options: LoadOptions) -> Codec | None:
    try:
        return Codec.find(package, vocab_size)
    except ModelError:
        if options.needs_tokenizer:
            raise
        return None


def _open_fused_if_possible(device: Device, source: Source, options: LoadOptions) -> Opened:
    try:
        return _open_on(device, source, options)
    except KernelError as failure:
        if options.is_on_trial:
            raise
        if options.fused_decode:
            raise ProviderError(f"fused_decode is on, and the kernels failed: {failure}.") from None
        verdict = failure.verdict if isinstance(failure, UnprovenError) else None
        if verdict and verdict.is_right:
            logger.info("The model runs on the provider's kernels: %s.", failure)
        else:
            warn(f"{UNFUSED_WARNING} {failure}.")
    return _open_on(device, source, replace(options, fused_decode=False))._replace(verdict=verdict)


def _report_unfused(what: str, why: str, device: Device, options: LoadOptions) -> None:
    why = options.why_unfused(device.provider) or why
    if why and options.fused_decode:
        raise ProviderError(
            f"fused_decode is on, but the {what} cannot run on genloop's own kernels on "
            f"{device.provider.name}: {why}. Leave fused_decode out."
        )
    if why and device.make_gpu:
        logger.info("The %s runs on onnxruntime's kernels: %s.", what, why)


def _open_on(device: Device, source: Source, options: LoadOptions) -> Opened:
    package, prepared, draft, files, signature = planned = plan_on(device, source, options)
    _report_unfused("model", prepared.lowering.why_not, device, options)
    if draft and prepared.lowering.program and not options.is_on_trial:
        _report_unfused("drafter", draft[0].lowering.why_not, device, options)
    is_asked_for = options.provider != "auto" or options.ep_library
    if any(graph.compiled for graph in prepared.graphs.values()) and not is_asked_for:
        raise ArgumentError(
            f"{package.folder} holds compiled code, which runs only if you name its provider: "
            f"provider={device.provider.name!r}. Do so only if you trust where it came from."
        )
    if device is not HOST and len(wheels := onnxruntime_wheels()) > 1:
        warn(f"These wheels overwrite each other: {', '.join(wheels)}. See `genloop doctor`.")
    session_config, verdict = options.session_config(package, device.provider), None
    if device.provider.tries_fused_kernels and not prepared.lowering.program:
        device = replace(device, make_gpu=None)  # The provider then keeps the cache in its own way.
    elif device.provider.tries_fused_kernels and not options.is_on_trial:
        refuse_problems(prepared.plan.problems, device)
        device, verdict = proven(device, source, options, planned)
    # Both run without the interpreter's lock, so the tokenizer adds little to the time.
    with ThreadPoolExecutor(1) as beside:
        codec = beside.submit(_find_codec, package, prepared.plan.vocab_size, options)
        assistant, must_fuse = draft[0] if draft else None, bool(options.fused_decode)
        decoder = Decoder(
            prepared, device, session_config, package.placeholders, assistant, must_fuse
        )
        drafter: Drafter | Decoder | None = None
        if draft:
            is_fused = decoder.fused and decoder.fused.model.has_assistant
            drafter = decoder if is_fused else Drafter(*draft, decoder, session_config)
        return Opened(
            package, prepared, decoder, codec.result(), drafter, files, signature, verdict
        )
