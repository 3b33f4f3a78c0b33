"""Logits on a provider against the unmodified graph's, with the tokens forced."""

from dataclasses import dataclass, replace

import numpy as np

from genloop.api.loading import LoadOptions
from genloop.api.runtime import Runtime
from genloop.sampling.draw import Logits
from genloop.text.passage import random_prompt, text_prompt
from genloop_kv import Window
from genloop_models import compiled
from genloop_models.errors import ArgumentError
from genloop_models.source import Source

LIMITS = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.08}  # It has three bits fewer.

_CHUNK, _DECODED, _LEAST_POSITIONS = 32, 64, 64


@dataclass(frozen=True)
class Comparison:
    provider: str
    reference_provider: str
    dtype: str
    window: int | None
    positions: int
    l2: float  # Unnormalised, over the finite outputs, as hip-ep's CI reports it.
    relative_l2: float
    median_l2: float  # Relative, at the median position: a few tipped experts do not move it.
    top1_agreement: float

    @property
    def limit(self) -> float:
        return LIMITS[self.dtype]

    @property
    def passes(self) -> bool:
        return self.relative_l2 <= self.limit


def compare_with_reference(
    source: Source, options: LoadOptions, original: Source | None
) -> Comparison:
    # Activations rounded to 8 bits would turn the least difference into one of a few percent.
    options = replace(options, rounds_activations=False)
    tested = Runtime(source, replace(options, prefill_chunk=options.prefill_chunk or _CHUNK))
    try:
        if compiled.is_compiled(tested.package.folder) and not original:
            raise ArgumentError(
                "A compiled package has no unmodified graph. Give its original as --reference."
            )
        window = max((layer.window or 0 for layer in tested.plan.layers), default=0)
        window = window if window + _LEAST_POSITIONS <= tested.context_length else 0
        tokens = _tokens(tested, window)
        actual = _stepwise_logits(tested, tokens, window)
    finally:
        tested.close()

    dtype, provider = tested.plan.groups[0].tensors[0].dtype, tested.device.provider.name
    plain = LoadOptions(
        "cpu",
        rewrite=False,
        prefill_chunk=len(tokens),
        threads=options.threads,
        prefix_cache_bytes=0,
        rounds_activations=False,
    )
    reference = Runtime(original or tested.package.folder / tested.package.graphs.decoder, plain)
    try:
        sequence = reference.engine.new_sequence()
        sequence.extend(tokens)
        expected = np.concatenate(list(reference.engine.all_logits(sequence, len(tokens))))[window:]
    finally:
        reference.close()

    finite = np.isfinite(expected) & np.isfinite(actual)
    errors, sizes = (
        np.linalg.norm(np.where(finite, values, 0).astype(np.float64), axis=1)
        for values in (np.subtract(actual, expected, where=finite, out=None), expected)
    )
    l2 = float(np.linalg.norm(errors))
    return Comparison(
        provider,
        reference.device.provider.name,
        dtype,
        window or None,
        len(actual),
        l2,
        l2 / float(np.linalg.norm(sizes)),
        float(np.median(errors / sizes)),
        float(np.mean(actual.argmax(axis=1) == expected.argmax(axis=1))),
    )


def _tokens(runtime: Runtime, window: int) -> list[int]:
    """Enough that the window's rows are moved while tokens are being decoded."""
    retentions = (group.retention for group in runtime.engine.layout.groups)
    rows = max((r.capacity(0) for r in retentions if isinstance(r, Window)), default=0)
    length = min(max(rows + _DECODED // 2, window + _CHUNK + _DECODED), runtime.context_length)
    if runtime.codec is None:
        return random_prompt(runtime.plan.vocab_size, length, seed=42)
    return [*runtime.codec.encode_text(""), *text_prompt(runtime.codec.tokenizer.encode, length)][
        :length
    ]


def _stepwise_logits(runtime: Runtime, tokens: list[int], first: int) -> Logits:
    """From position `first` on: in prefill chunks, then one token at a time."""
    engine, sequence = runtime.engine, runtime.engine.new_sequence()
    prefilled = max(len(tokens) - _DECODED, first, 1)
    if first:
        sequence.extend(tokens[:first])
        engine.logits(sequence)
    sequence.extend(tokens[first:prefilled])
    rows = list(engine.all_logits(sequence))
    for token in tokens[prefilled:]:
        sequence.push(token)
        rows.append(engine.logits(sequence)[None])
    return np.concatenate(rows)
