"""Loads a model: checks the options, picks a device, plans the graphs and opens the decoder."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, cast, get_args

from genloop.decoder.decoder import FUSED_FALLBACK_WARNING, Decoder, refuse_problems
from genloop.kernels.gpu import KernelError
from genloop.progress import print_notice, progress_bar
from genloop.providers.device import HOST, Device, SessionConfig
from genloop.providers.discovery import devices_to_try
from genloop.providers.options import OptionValues, checked_session_options, stringify_options
from genloop.providers.table import PROVIDERS, Provider
from genloop.providers.verdicts import Verdict
from genloop.providers.wheels import onnxruntime_wheels
from genloop.runtime.fused_trial import FusedTrialError, validate_fused_kernels
from genloop.runtime.pairing import DrafterPairing
from genloop.sampling.options import (
    Validator,
    field_validators,
    invalid_value_error,
    validate_bool,
    validate_int,
    validate_str,
)
from genloop.text.codec import TextCodec
from genloop_models.errors import ArgumentError, ModelError, OutOfMemoryError, ProviderError, warn
from genloop_models.package.package import Package
from genloop_models.package.weights import SerialisedGraph
from genloop_models.planning import compiled
from genloop_models.planning.cache import prepare_model
from genloop_models.planning.draft_plan import DraftStep, TargetTensors
from genloop_models.planning.plan import CacheMode
from genloop_models.planning.prepared import PlanOptions, PreparedModel
from genloop_models.source.finding import PackageFinder
from genloop_models.source.opening import Source, settings_fingerprint
from genloop_models.store.held import HeldFileSet

logger = logging.getLogger("genloop")


def _or_none(check: Validator) -> Validator:
    return lambda name, value: None if value is None else check(name, value)


def _optional_int(minimum: int, maximum: int = (1 << 63) - 1) -> Validator:
    return _or_none(partial(validate_int, minimum=minimum, maximum=maximum))


def _one_of(choices: tuple[object, ...], expected: str) -> Validator:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise invalid_value_error(name, expected, value)
        return value

    return check


def _path_or_name(name: str, value: object) -> object:
    return value if isinstance(value, os.PathLike | None) else validate_str(name, value)


_cache_mode = _one_of(get_args(CacheMode), "auto, inplace or swap")
_kv_precision = _one_of((None, "int8"), "int8, or left out to keep the model's own")


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `genloop.load`.

    Each argument's annotation includes a validator, which the `checked` method runs.
    """

    provider: Annotated[str, lambda name, value: validate_str(name, value).lower()] = "auto"
    cache_mode: Annotated[str, _cache_mode] = "auto"
    rewrite: Annotated[bool, validate_bool] = True
    prefill_chunk: Annotated[int | None, _optional_int(1)] = None
    threads: Annotated[int | None, _optional_int(1, 1024)] = None
    precision: Annotated[str | None, _or_none(validate_str)] = None
    device_id: Annotated[int, lambda name, value: _optional_int(0)(name, value) or 0] = 0
    ep_library: Annotated[Source | None, _path_or_name] = None
    prefix_cache_bytes: Annotated[int | None, _optional_int(0)] = None
    provider_options: Annotated[OptionValues | None, stringify_options] = None
    session_options: Annotated[
        OptionValues | None, lambda _, value: checked_session_options(value)
    ] = None
    drafter: Annotated[Source | None, _path_or_name] = None
    adapter: Annotated[Source | None, _path_or_name] = None
    kv_precision: Annotated[str | None, _kv_precision] = None
    fused_decode: Annotated[bool | None, _or_none(validate_bool)] = None
    max_cache_bytes: Annotated[int | None, _optional_int(1)] = None
    # The rest are set by genloop's own tools, and are not arguments of `load`.
    profile_prefix: str = ""  # If set, onnxruntime's profiler writes files with this prefix.
    rounds_activations: bool = True  # Whether quantised matmuls may quantise activations too.
    reports_ties: bool = False  # Whether the graph outputs how near expert routing came to a tie.
    needs_tokenizer: bool = True  # If False, an unusable tokenizer is left out with no error.
    is_on_trial: bool = False  # Set while testing the fused kernels, to prevent a nested test.

    def checked(self) -> "LoadOptions":
        """Return a copy with every argument checked and normalized, or raise ArgumentError."""
        checks = field_validators(LoadOptions).items()
        return replace(self, **{name: check(name, getattr(self, name)) for name, check in checks})

    def devices(self) -> Iterator[Device]:
        """Yield the devices to try, best first, each with the caller's provider options."""
        library = Path(self.ep_library) if self.ep_library else None
        for device in devices_to_try(self.provider, self.device_id, library):
            options = stringify_options("provider_options", self.provider_options)
            yield device.with_provider_options(options)

    def planning_device(self) -> Device:
        """Return the device that a model would run on with these options.

        If the options name a provider that this machine lacks, return a placeholder device. A model
        can then still be converted or inspected for that provider.
        """
        try:
            return next(self.devices())
        except ProviderError:
            if self.provider not in PROVIDERS:
                raise
            return Device(PROVIDERS[self.provider], "a device that is not here")

    def make_finder(self, source: Source, device: Device) -> PackageFinder:
        """Return an object that resolves a model's path or Hub id to an ONNX model for `device`."""
        capabilities = device.provider.capabilities
        return PackageFinder(source, self.precision, capabilities, device.total_bytes, self.adapter)

    def why_unfused(self, provider: Provider) -> str:
        """Return why the options or the provider rule out genloop's fused kernels, or ""."""
        if self.fused_decode is False:
            return "fused_decode is off"
        if self.profile_prefix:
            return "onnxruntime's kernels are being profiled"
        return provider.why_no_fused_kernels

    def plan_options(self, provider: Provider) -> PlanOptions:
        """Return the options that control how ONNX graphs are rewritten for this provider."""
        must_swap = self.cache_mode == "auto" and not provider.aliases_buffers
        return PlanOptions(
            provider.capabilities,
            "swap" if must_swap else cast(CacheMode, self.cache_mode),
            self.rewrite,
            self.rounds_activations,
            self.reports_ties,
            int8_cache=self.kv_precision == "int8",
            exposes_hidden=self.drafter is not None,
            for_fused_kernels=not self.why_unfused(provider),
        )

    def session_config(self, package: Package, provider: Provider) -> SessionConfig:
        """Merge the caller's session and provider options over those in the model's files."""
        for_provider: dict[str, str] = {}
        for name in provider.config_names:
            for_provider |= package.provider_options.get(name, {})
        for_provider |= stringify_options("provider_options", self.provider_options)
        own = checked_session_options(self.session_options)
        for_session = {**package.session_options, **own}
        return SessionConfig(
            self.threads, for_session, for_provider, self.profile_prefix, frozenset(own)
        )


def fetch_package(source: Source, options: LoadOptions, device: Device) -> Package:
    """Return the ONNX package for `source`, downloading and converting it if necessary."""
    with progress_bar("Converting", in_bytes=True) as report:
        package = options.make_finder(source, device).find(report, print_notice)
    if package.precision_reason:
        warn(package.precision_reason)
    return package


class OpenedModel(NamedTuple):
    """The parts of a model that is loaded on a device, from which a `Runtime` is built."""

    package: Package
    prepared: PreparedModel
    decoder: Decoder
    codec: TextCodec | None
    files: HeldFileSet
    signature: str  # The package's `settings_fingerprint`, taken before planning.
    verdict: Verdict | None  # The result of the fused kernels' trial, if the provider needs one.


def open_model(source: Source, options: LoadOptions) -> OpenedModel:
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


class PlannedModel(NamedTuple):
    """A model whose ONNX graphs are analysed and rewritten, but have no sessions yet.

    `drafter` has the graph of Gemma's assistant draft model, if one was requested.
    """

    package: Package
    prepared: PreparedModel
    drafter: tuple[DraftStep, TargetTensors] | None
    files: HeldFileSet
    signature: str


def plan_model(device: Device, source: Source, options: LoadOptions) -> PlannedModel:
    """Prepare a model's ONNX graphs for a device, without creating sessions.

    The model is downloaded and converted if necessary. The device need not be on this machine.
    """
    pairing = None if options.drafter is None else DrafterPairing(options.drafter, source)
    package = fetch_package(source, options, device)
    signature = settings_fingerprint(package)
    if pairing:
        pairing.check_target(package, options.rewrite)
    read = compiled.load_package if compiled.is_compiled(package.folder) else prepare_model
    plan_options = options.plan_options(device.provider)
    prepared = read(package, plan_options)
    files = HeldFileSet()
    held: dict[str, SerialisedGraph] = {
        kind: graph.hold_open(files) for kind, graph in prepared.graphs.items()
    }
    prepared = replace(prepared, graphs=held)
    if package.requested_precision not in (None, prepared.plan.precision):
        raise ArgumentError(
            f"{source} is an ONNX package in {prepared.plan.precision}, not {options.precision}. "
            "Leave precision out, or give the checkpoint that it was made from."
        )
    draft = None
    if pairing:
        step, tensors = pairing.plan_draft_step(package, prepared, plan_options)
        draft = replace(step, graph=step.graph.hold_open(files)), tensors
    return PlannedModel(package, prepared, draft, files, signature)


def _find_codec(package: Package, vocab_size: int, options: LoadOptions) -> TextCodec | None:
    try:
        return TextCodec.load(package, vocab_size)
    except ModelError:
        if options.needs_tokenizer:
            raise
        return None


def _open_fused_if_possible(device: Device, source: Source, options: LoadOptions) -> OpenedModel:
    """Load a model with genloop's fused kernels, falling back to the provider's kernels.

    With `fused_decode=True`, a kernel failure raises `ProviderError` instead of falling back.
    """
    try:
        return _open_on_device(device, source, options)
    except KernelError as failure:
        if options.is_on_trial:
            raise
        if options.fused_decode:
            raise ProviderError(f"fused_decode is on, and the kernels failed: {failure}.") from None
        verdict = failure.verdict if isinstance(failure, FusedTrialError) else None
        if verdict and verdict.is_correct:
            logger.info("The model runs on the provider's kernels: %s.", failure)
        else:
            warn(f"{FUSED_FALLBACK_WARNING} {failure}.")
    unfused = replace(options, fused_decode=False)
    return _open_on_device(device, source, unfused)._replace(verdict=verdict)


def _report_unfused(model_role: str, reason: str, device: Device, options: LoadOptions) -> None:
    """If a model cannot use genloop's fused GPU kernels, log the reason.

    If the user demanded those kernels with `fused_decode=True`, raise `ProviderError` instead.

    `model_role` is "model" or "drafter". `reason` says what in the model's ONNX graph prevents
    their use, or is "". This function checks `options` and the provider for other reasons.
    """
    reason = options.why_unfused(device.provider) or reason
    if reason and options.fused_decode:
        raise ProviderError(
            f"fused_decode is on, but the {model_role} cannot run on genloop's own kernels on "
            f"{device.provider.name}: {reason}. Leave fused_decode out."
        )
    if reason and device.make_gpu:
        logger.info("The %s runs on onnxruntime's kernels: %s.", model_role, reason)


def _open_on_device(device: Device, source: Source, options: LoadOptions) -> OpenedModel:
    package, prepared, draft, files, signature = planned = plan_model(device, source, options)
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
    config, verdict = options.session_config(package, device.provider), None
    if device.provider.needs_fused_trial and not prepared.lowering.program:
        device = replace(device, make_gpu=None)  # The provider then keeps the cache in its own way.
    elif device.provider.needs_fused_trial and not options.is_on_trial:
        refuse_problems(prepared.plan.problems, device)
        device, verdict = validate_fused_kernels(device, source, options, planned)
    # Loading the tokenizer and creating sessions both release the GIL, so they can overlap.
    with ThreadPoolExecutor(1) as executor:
        codec = executor.submit(_find_codec, package, prepared.plan.vocab_size, options)
        must_fuse = bool(options.fused_decode)
        decoder = Decoder(prepared, device, config, package.placeholder_ids, draft, must_fuse)
        return OpenedModel(package, prepared, decoder, codec.result(), files, signature, verdict)
