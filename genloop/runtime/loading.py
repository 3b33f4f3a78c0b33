"""Loads a model: checks the options, picks a device, plans the graphs and opens the decoder."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, cast, get_args

from genloop.decoder.decoder import UNFUSED_WARNING, Decoder, refuse_problems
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
from genloop.sampling.options import Check, checks_of, flag, text, whole_number, wrong_value
from genloop.text.codec import Codec
from genloop_models.errors import ArgumentError, ModelError, OutOfMemoryError, ProviderError, warn
from genloop_models.package.package import Package
from genloop_models.package.weights import GraphBytes
from genloop_models.planning import compiled
from genloop_models.planning.cache import prepare
from genloop_models.planning.draft_plan import DraftStep, Fit
from genloop_models.planning.plan import CacheMode
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.source.finding import Finder
from genloop_models.source.opening import Source, settings_signature
from genloop_models.store.held import HeldFiles

logger = logging.getLogger("genloop")


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _count(least: int, most: int = (1 << 63) - 1) -> Check:
    return _or_none(partial(whole_number, least=least, most=most))


def _one_of(choices: tuple[object, ...], expected: str) -> Check:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise wrong_value(name, expected, value)
        return value

    return check


def _path_or_name(name: str, value: object) -> object:
    return value if isinstance(value, os.PathLike | None) else text(name, value)


_cache_mode = _one_of(get_args(CacheMode), "auto, inplace or swap")
_kv_precision = _one_of((None, "int8"), "int8, or left out to keep the model's own")


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `genloop.load`.

    Each argument's annotation includes a validator, which the `checked` method runs.
    """

    provider: Annotated[str, lambda name, value: text(name, value).lower()] = "auto"
    cache_mode: Annotated[str, _cache_mode] = "auto"
    rewrite: Annotated[bool, flag] = True
    prefill_chunk: Annotated[int | None, _count(1)] = None
    threads: Annotated[int | None, _count(1, 1024)] = None
    precision: Annotated[str | None, _or_none(text)] = None
    device_id: Annotated[int, lambda name, value: _count(0)(name, value) or 0] = 0
    ep_library: Annotated[Source | None, _path_or_name] = None
    prefix_cache_bytes: Annotated[int | None, _count(0)] = None
    provider_options: Annotated[OptionValues | None, as_text] = None
    session_options: Annotated[
        OptionValues | None, lambda _, value: checked_session_options(value)
    ] = None
    drafter: Annotated[Source | None, _path_or_name] = None
    adapter: Annotated[Source | None, _path_or_name] = None
    kv_precision: Annotated[str | None, _kv_precision] = None
    fused_decode: Annotated[bool | None, _or_none(flag)] = None
    max_cache_bytes: Annotated[int | None, _count(1)] = None
    # The rest are set by genloop's own tools, and are not arguments of `load`.
    profile_prefix: str = ""  # If set, onnxruntime's profiler writes files with this prefix.
    rounds_activations: bool = True  # This field and the next are passed on to `PlanOptions`.
    reports_ties: bool = False
    needs_tokenizer: bool = True  # If False, an unusable tokenizer is left out with no error.
    is_on_trial: bool = False  # This load is part of the fused kernels' trial, so it starts none.

    def checked(self) -> "LoadOptions":
        """Return a copy with every argument checked and normalized, or raise ArgumentError."""
        checks = checks_of(LoadOptions).items()
        return replace(self, **{name: check(name, getattr(self, name)) for name, check in checks})

    def devices(self) -> Iterator[Device]:
        """Yield the devices to try, best first, each with the caller's provider options."""
        library = Path(self.ep_library) if self.ep_library else None
        for device in devices_to_try(self.provider, self.device_id, library):
            yield device.given(as_text("provider_options", self.provider_options))

    def target(self) -> Device:
        """Return the best device that these options allow, to prepare the model's graphs for.

        If the options name a provider that this machine lacks, return a placeholder device for that
        provider.
        """
        try:
            return next(self.devices())
        except ProviderError:
            if self.provider not in PROVIDERS:
                raise
            return Device(PROVIDERS[self.provider], "a device that is not here")

    def finder(self, source: Source, device: Device) -> Finder:
        """Return a `Finder` that locates `source`, or converts it to ONNX, for this device."""
        target = device.provider.capabilities
        return Finder(source, self.precision, target, device.total_bytes, self.adapter)

    def why_unfused(self, provider: Provider) -> str:
        """Return the reason why the options or the provider rule out genloop's fused kernels.

        Return "" if the fused kernels are allowed.
        """
        if self.fused_decode is False:
            return "fused_decode is off"
        if self.profile_prefix:
            return "onnxruntime's kernels are being profiled"
        return provider.why_no_fused_kernels

    def settings(self, provider: Provider) -> PlanOptions:
        """Return the options that control how ONNX graphs are rewritten for this provider."""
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
        """Merge the caller's session and provider options over those in the model's files."""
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
    """Return the ONNX package for `source`, downloading and converting it if necessary."""
    with progress_bar("Converting", in_bytes=True) as report:
        package = options.finder(source, device).find(report, announce)
    if package.why_this_precision:
        warn(package.why_this_precision)
    return package


class Opened(NamedTuple):
    """The parts of a model that is loaded on a device, from which a `Runtime` is built."""

    package: Package
    prepared: Prepared
    decoder: Decoder
    codec: Codec | None
    files: HeldFiles
    signature: str  # The package's `settings_signature`, taken before planning.
    verdict: Verdict | None  # The result of the fused kernels' trial, if the provider needs one.


def open_model(source: Source, options: LoadOptions) -> Opened:
    """Load a model on the first device that can run it.

    Several devices are tried only if `options.provider` is "auto".
    """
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
    """A model whose ONNX graphs are analysed and rewritten, but have no sessions yet.

    `draft` has the graph of Gemma's assistant draft model, if one was requested.
    """

    package: Package
    prepared: Prepared
    draft: tuple[DraftStep, Fit] | None
    files: HeldFiles
    signature: str


def plan_on(device: Device, source: Source, options: LoadOptions) -> Planned:
    """Prepare a model's ONNX graphs for a device, without creating sessions.

    The model is downloaded and converted if necessary. The device need not be on this machine.
    """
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
    """Load a model with genloop's fused kernels, falling back to the provider's kernels.

    With `fused_decode=True`, a kernel failure raises `ProviderError` instead of falling back.
    """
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
    """Log the reason why a model cannot use genloop's fused kernels.

    `what` is "model" for the main model, or "drafter" for the draft model. `why` is the reason that
    was found in the graph, or "" if there is none. A reason from the options or the provider takes
    precedence. With `fused_decode=True`, any reason raises `ProviderError` instead.
    """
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
    # Loading the tokenizer and creating sessions both release the GIL, so they can overlap.
    with ThreadPoolExecutor(1) as beside:
        codec = beside.submit(_find_codec, package, prepared.plan.vocab_size, options)
        must_fuse = bool(options.fused_decode)
        decoder = Decoder(prepared, device, session_config, package.placeholders, draft, must_fuse)
        return Opened(package, prepared, decoder, codec.result(), files, signature, verdict)
