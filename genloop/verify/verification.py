"""Checks a provider's logits against the unmodified ONNX graph running on the CPU.

The checks cover text, images, audio, batching and speculative decoding.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from genloop.processes.environment import temporary_env_vars
from genloop.providers.verdicts import Verdict
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop.verify import scenarios
from genloop.verify.comparison import (
    INT8_CACHE,
    TOLERANCES,
    LogitComparison,
    ReferenceModel,
    compare_logits,
)
from genloop.verify.scenarios import RecordedLogits
from genloop_models.errors import ArgumentError, ModelError, ProviderError
from genloop_models.planning import compiled
from genloop_models.source.opening import Source

__all__ = ["TOLERANCES", "LogitComparison", "Verification", "compare_with_reference", "verify"]

_PREFILL_CHUNK = 32
_LONGEST_REFERENCE_STEP = 2048


@dataclass
class Verification:
    """The outcome of `verify` for each code path, such as "text", "images" or "batch"."""

    provider: str
    dtype: str
    length: int
    comparisons: dict[str, LogitComparison] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # Why a path gave nothing to compare.
    unchecked: dict[str, str] = field(default_factory=dict)  # Why something was not checked.
    is_fused: bool = False  # Whether decoding ran on genloop's fused kernels.
    verdict: Verdict | None = None  # From the fused kernels' trial, on devices that need one.

    @property
    def passes(self) -> bool:
        return not self.errors and all(found.passes for found in self.comparisons.values())

    def as_json(self) -> dict[str, Any]:
        checks = {path: _comparison_as_json(found) for path, found in self.comparisons.items()}
        checks |= {path: {"passes": False, "error": error} for path, error in self.errors.items()}
        facts: dict[str, Any] = {"provider": self.provider, "dtype": self.dtype}
        facts["length"] = self.length
        facts |= {"fused_decode": self.is_fused, "verdict": self.verdict and self.verdict.as_json()}
        return facts | {"passes": self.passes, "checks": checks, "unchecked": self.unchecked}


def _comparison_as_json(comparison: LogitComparison) -> dict[str, Any]:
    """Convert a comparison to JSON, with null for a NaN or an infinity."""
    figures = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(comparison).items()
        if name not in ("provider", "dtype")
    }
    # Stored reports use the key "tipped".
    figures = {"tipped" if name == "rerouted" else name: value for name, value in figures.items()}
    return figures | {"limit": comparison.tolerance, "passes": comparison.passes}


def verify(
    source: Source, options: LoadOptions, reference_source: Source | None, length: int | None = None
) -> Verification:
    """Compare a model's logits on its execution provider with reference logits from the CPU.

    The reference runs the same ONNX file without genloop's graph optimizations, or runs
    `reference_source` if given. `length` is the number of tokens of test text.
    """
    # Activations rounded to 8 bits would turn the least difference into one of a few percent.
    chunk = options.prefill_chunk or _PREFILL_CHUNK
    options = replace(options.checked(), rounds_activations=False, prefill_chunk=chunk)
    with _disable_activation_rounding(options), closing(Runtime(source, options)) as tested:
        if compiled.is_compiled(tested.package.folder) and not reference_source:
            raise ArgumentError(
                "A compiled package has no unmodified graph. Give its original as --reference."
            )
        result, recorded = _run_scenarios(tested, length)

    plain = LoadOptions(
        "cpu",
        rewrite=False,
        prefill_chunk=min(max(result.length, _PREFILL_CHUNK), _LONGEST_REFERENCE_STEP),
        threads=options.threads,
        prefix_cache_bytes=0,
        rounds_activations=False,
        reports_ties=True,
    )
    reference_source = reference_source or tested.package.folder / tested.package.graphs.decoder
    # The tested model is closed by now, so only one model is in memory at a time.
    with closing(Runtime(reference_source, plain)) as runtime:
        reference = ReferenceModel(runtime, tested.plan.vocab_size)
        provider, dtype = result.provider, result.dtype
        for path, logits in recorded.items():
            try:
                result.comparisons[path] = compare_logits(logits, reference, provider, dtype)
            except (ProviderError, ModelError) as failure:
                result.errors[path] = f"In the reference: {failure}"
    return result


def compare_with_reference(
    source: Source, options: LoadOptions, reference_source: Source | None
) -> LogitComparison:
    """Compare a model's logits for a text prompt with a CPU reference.

    The reference is `reference_source`, or by default this model's unmodified ONNX graph.
    """
    result = verify(source, options, reference_source)
    if "text" in result.errors:
        raise ProviderError(result.errors["text"])
    return result.comparisons["text"]


def _run_scenarios(
    runtime: Runtime, length: int | None
) -> tuple[Verification, dict[str, RecordedLogits]]:
    tokens = scenarios.make_test_tokens(runtime, length)
    dtype = INT8_CACHE if runtime.plan.has_int8_cache else runtime.plan.activation_dtype
    result, recorded = Verification(runtime.device.provider.name, dtype, len(tokens)), {}
    result.unchecked = dict(_unchecked_features(runtime, len(tokens)))
    media = ("images", scenarios.run_image), ("audio", scenarios.run_audio)
    drafting = [("drafter", scenarios.run_speculation)] if runtime.drafter else []
    paths = ("text", scenarios.run_text), *media, ("batch", scenarios.run_batch), *drafting
    for path, run in paths:
        try:
            if path not in result.unchecked:
                recorded[path] = run(runtime, tokens)
        except (ProviderError, ModelError) as failure:
            result.errors[path] = str(failure)
    result.is_fused, result.verdict = runtime.engine.is_fused, runtime.verdict
    return result, recorded


def _unchecked_features(runtime: Runtime, length: int) -> Iterator[tuple[str, str]]:
    """Yield `(feature, reason)` for each feature that a test of `length` tokens cannot check."""
    if not runtime.prompt_encoder.supports_media("image"):
        yield "images", "the package has no vision encoder"
    if not runtime.prompt_encoder.supports_media("audio"):
        yield "audio", "the package has no audio encoder"
    elif runtime.plan.audio_problems:
        yield "audio encoder", "it runs on the CPU with this provider"
    if not runtime.limits.can_batch:
        yield "batch", "requests take turns with this graph on this provider"
    if runtime.drafter:
        yield "the drafts themselves", "a wrong draft costs time, and changes no token"
    if length <= (window := scenarios.widest_window(runtime)):
        yield "window", f"{length:,} tokens do not pass the window of {window:,}"
    elif length <= (rows := scenarios.window_capacity(runtime)):
        yield "window move", f"the window's rows are first moved after {rows:,} tokens"
    context = runtime.context_length
    if ahead := [at for at in runtime.limits.rope_thresholds if length <= at < context]:
        reason = f"it serves only sequences of over {ahead[0]:,} tokens (--length)"
        yield "long rotary table", reason
    if length < context:
        yield "longer contexts", f"it ran {length:,} of {context:,} tokens (--length)"
    if runtime.plan.precision.startswith("int"):
        yield "8-bit activations", "rounding them is turned off, since its noise would hide a fault"


def _disable_activation_rounding(options: LoadOptions) -> AbstractContextManager[object]:
    """Return a context manager that stops the provider from quantizing activations to 8 bits.

    The quantization noise would hide real errors. Enter the context before loading the model: it
    sets environment variables that must be in place for the load's warm-up passes.
    """
    return temporary_env_vars(options.planning_device().provider.unrounded_environment)
