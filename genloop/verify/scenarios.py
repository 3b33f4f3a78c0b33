"""The test cases that `verify` runs on a provider: text, media, batching and speculation."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.prediction import Candidates, Logits
from genloop.engine.direct import all_logits, next_logits
from genloop.engine.scheduling import schedule_decode_batch
from genloop.engine.sequence import Sequence
from genloop.runtime.media import image_settings
from genloop.runtime.runtime import Runtime
from genloop.text.messages import Media
from genloop.text.passage import random_prompt, text_prompt
from genloop_kv import WindowRetention
from genloop_models.errors import ArgumentError, ProviderError
from genloop_models.media.clips import SAMPLE_RATE, Samples

_PREFILL_POSITIONS, _DECODE_POSITIONS = 32, 64  # The fewest that are compared in each phase.
_MAX_POSITIONS = 512  # Their logits are all held at once.
_BEFORE_MEDIA, _AFTER_MEDIA, _PICTURE_TOKENS = 5, 24, 20
_CLIP_SECONDS = 1.7  # More tokens than a step of `verify` has, so that the clip is split.
_BATCHED_STEPS = 12
_DRAFT_ROUNDS, _DRAFT_LENGTH = 8, 3


@dataclass(frozen=True)
class RecordedLogits:
    """A provider's logits at chosen positions of a token sequence, to compare with a reference."""

    tokens: list[int]
    positions: list[int]
    logits: Logits
    window: int | None = None  # The widest sliding window, if the positions all lie past it.
    media: Media | None = None
    features: NDArray[Any] | None = None  # What the encoder made of `media`.


def widest_window(runtime: Runtime) -> int:
    return max((layer.window or 0 for layer in runtime.plan.layers), default=0)


def window_capacity(runtime: Runtime) -> int:
    """Return how many tokens the largest sliding-window KV buffer holds, or 0 if there is none."""
    specs = (spec for spec in runtime.cache_specs if isinstance(spec.retention, WindowRetention))
    return max((spec.max_rows() for spec in specs), default=0)


def make_test_tokens(runtime: Runtime, length: int | None) -> list[int]:
    """Return `length` tokens of English text, or random ids if the model has no tokenizer.

    If `length` is None, it is chosen for the model. For a model with sliding-window attention, the
    text is then long enough to test the eviction of old tokens from the KV cache.
    """
    if length is None:
        past_window = widest_window(runtime) + _PREFILL_POSITIONS + _DECODE_POSITIONS
        past_buffer = window_capacity(runtime) + _DECODE_POSITIONS // 2
        length = min(max(past_buffer, past_window), runtime.context_length)
    elif not 2 <= length <= runtime.context_length:
        raise ArgumentError(
            f"The length must be from 2 to {runtime.context_length:,}, the model's context, not "
            f"{length:,}."
        )
    if runtime.codec is None:
        return random_prompt(runtime.vocab_size, length, seed=42)
    start = runtime.codec.encode_text("")
    return [*start, *text_prompt(runtime.codec.tokenizer.encode, length)][:length]


def run_text(runtime: Runtime, tokens: list[int]) -> RecordedLogits:
    """Prefill the start of `tokens`, decode the rest one at a time, and record the logits.

    Logits are recorded for the last part of the prefill and for every decoded token.
    """
    # Record only positions past the sliding window, since only they show a mistake in applying it.
    window = widest_window(runtime) if widest_window(runtime) < len(tokens) else 0
    # Some models switch RoPE scaling once the text passes a threshold. The reference runs the whole
    # text at once, with the final scaling throughout, so only later positions are comparable.
    passed = (at for at in runtime.limits.rope_thresholds if at < len(tokens))
    first = max(window, len(tokens) - _MAX_POSITIONS, 1, *passed)
    prefilled = max(len(tokens) - _DECODE_POSITIONS, first + 1)
    with new_sequences(runtime, 1) as (sequence,):
        sequence.extend(tokens[: first + 1])
        rows = [next_logits(runtime.engine, sequence)[None]]
        if prefilled > first + 1:
            sequence.extend(tokens[first + 1 : prefilled])
            rows += all_logits(runtime.engine, sequence)
        rows += _decode_one_by_one(runtime, sequence, tokens[prefilled:])
    positions = list(range(first, len(tokens)))
    return RecordedLogits(tokens, positions, np.concatenate(rows), window or None)


def run_image(runtime: Runtime, tokens: list[int]) -> RecordedLogits:
    return _run_with_media(runtime, tokens, Media("image", _synthetic_image(runtime)))


def run_audio(runtime: Runtime, tokens: list[int]) -> RecordedLogits:
    return _run_with_media(runtime, tokens, Media("audio", _synthetic_clip()))


def _run_with_media(runtime: Runtime, tokens: list[int], media: Media) -> RecordedLogits:
    """Run a prompt that contains an image or an audio clip, followed by a few decode steps.

    `tokens` supplies the text around the media. The result has the logits from the prompt's last
    token onwards.
    """
    placeholder = runtime.prompt_encoder.placeholder_id(media.kind)
    assert placeholder is not None
    words = [token for token in tokens if token != placeholder] * _AFTER_MEDIA
    prompt = [*words[:_BEFORE_MEDIA], placeholder, *words[_BEFORE_MEDIA : _BEFORE_MEDIA + 2]]
    prompt, placed = runtime.prompt_encoder.place_media(prompt, [media])
    after = words[_BEFORE_MEDIA + 2 :][: min(_AFTER_MEDIA, runtime.context_length - len(prompt))]
    with new_sequences(runtime, 1) as (sequence,):
        sequence.extend(prompt, placed)
        rows = [next_logits(runtime.engine, sequence)[None]]
        rows += _decode_one_by_one(runtime, sequence, after)
    positions = list(range(len(prompt) - 1, len(prompt) + len(after)))
    logits = np.concatenate(rows)
    return RecordedLogits(prompt + after, positions, logits, None, media, placed[0].features)


def run_batch(runtime: Runtime, tokens: list[int]) -> RecordedLogits:
    """Decode three prefixes of `tokens`, of different lengths, as one batch. Return the logits."""
    # One run of the reference serves all three only if none passes a RoPE threshold.
    tokens = tokens[: min(runtime.limits.rope_thresholds, default=None)]
    steps = min(_BATCHED_STEPS, len(tokens) - 1)
    longest = min(widest_window(runtime) + _PREFILL_POSITIONS, len(tokens) - steps)
    positions, rows = [], []
    with new_sequences(runtime, 3) as sequences:
        for sequence, length in zip(sequences, (longest, 1, longest // 2 + 1), strict=True):
            sequence.extend(tokens[: min(length, longest)])
            next_logits(runtime.engine, sequence)
        for _ in range(steps):
            for sequence in sequences:
                sequence.append(tokens[len(sequence.tokens)])
            _decode_together(runtime, sequences)
            for sequence in sequences:
                positions.append(len(sequence.tokens) - 1)
                rows.append(next_logits(runtime.engine, sequence))
    return RecordedLogits(tokens[: max(positions) + 1], positions, np.stack(rows))


def run_speculation(runtime: Runtime, tokens: list[int]) -> RecordedLogits:
    """Prefill the start of `tokens`, decode speculatively, and record the main model's logits."""
    assert runtime.drafter is not None
    # One run of the reference serves only if the sequence passes no RoPE threshold.
    tokens = tokens[: min(runtime.limits.rope_thresholds, default=None)]
    stride = _DRAFT_LENGTH + 1
    # Start past any sliding window if there are enough tokens, so that the window is tested too.
    first = max(min(widest_window(runtime) + 1, len(tokens) - _DRAFT_ROUNDS * stride), 1)
    rows: list[Logits] = []
    with new_sequences(runtime, 1) as (sequence,):
        sequence.extend(tokens[:first])
        next_logits(runtime.engine, sequence)
        for token in tokens[first : first + _DRAFT_ROUNDS * stride : stride]:
            sequence.append(token)
            count = min(_DRAFT_LENGTH, len(tokens) - len(sequence.tokens))
            if len(draft := runtime.drafter.propose(sequence, count)) != count:
                raise ProviderError("The drafter gave no draft.")
            for drafted in draft:
                sequence.append(drafted)
            rows += all_logits(runtime.engine, sequence)
        text = list(sequence.tokens)
    return RecordedLogits(text, list(range(first, len(text))), np.concatenate(rows))


def _decode_together(runtime: Runtime, sequences: list[Sequence]) -> None:
    """Decode one token of each sequence in a single forward call.

    Raise ProviderError if the sequences did not run as one batch.
    """
    # The engine retries a failed batch one sequence at a time, which would hide batching faults.
    scheduled = schedule_decode_batch(sequences, runtime.limits)
    results = runtime.engine.run(list(scheduled.values()))
    for sequence, result in zip(scheduled, results, strict=True):
        sequence.commit(result)
    calls = {sequence.prediction and sequence.prediction.outputs for sequence in sequences}
    if None in calls or len(calls) > 1:
        raise ProviderError("The sequences could not be decoded together.")


def _decode_one_by_one(runtime: Runtime, sequence: Sequence, tokens: list[int]) -> Iterator[Logits]:
    for token in tokens:
        sequence.append(token)
        yield checked_next_logits(runtime, sequence)[None]


def checked_next_logits(runtime: Runtime, sequence: Sequence) -> Logits:
    """Return the logits for the sequence's next token.

    If the ONNX graph also outputs top-k candidates, they are checked against the logits.
    """
    logits = next_logits(runtime.engine, sequence)
    if sequence.prediction and (candidates := sequence.prediction.candidates):
        _check_candidates(candidates, logits)
    return logits


def _check_candidates(candidates: Candidates, logits: Logits) -> None:
    """Raise ProviderError unless `candidates` holds the tokens with the largest logits, in order.

    Some ONNX graphs output their top-k tokens (the candidates) as well as the logits. Sampling then
    reads the candidates, so a provider could give correct logits and still generate wrong tokens.
    """
    largest = np.sort(logits)[::-1][: len(candidates.ids)]
    named = logits.take(candidates.ids, mode="clip")
    are_distinct = len(set(candidates.ids)) == len(largest)
    if not (are_distinct and (named == largest).all() and (candidates.logits == largest).all()):
        raise ProviderError("The tokens that the graph gives as the likeliest are not.")


@contextmanager
def new_sequences(runtime: Runtime, count: int) -> Iterator[list[Sequence]]:
    """Provide a list of `count` new `Sequence` objects for use in a `with` block.

    The block holds the engine's lock. The sequences' KV caches are freed on exit.
    """
    sequences = [runtime.engine.new_sequence() for _ in range(count)]
    try:
        with runtime.engine.locked():
            yield sequences
    finally:
        for sequence in sequences:
            runtime.engine.release(sequence)


def _synthetic_image(runtime: Runtime) -> Mapping[str, NDArray[Any]]:
    """Return patches of random noise for the vision encoder, padded as a real image's are."""
    settings = image_settings(runtime.package.folder, runtime.plan)
    pooling, count = settings.pooling_kernel_size, min(_PICTURE_TOKENS, settings.max_soft_tokens)
    side = settings.max_patches_per_side or count * pooling
    down = min(math.isqrt(count), side // pooling)
    across = min(count // down, side // pooling)
    patches, capacity = across * down * pooling**2, min(2 * count, settings.max_soft_tokens)
    pixels = np.zeros((1, capacity * pooling**2, 3 * settings.patch_size**2), np.float32)
    pixels[0, :patches] = np.random.default_rng(42).random((patches, pixels.shape[2]))
    position_ids = np.full((1, pixels.shape[1], 2), -1, np.int64)
    y, x = np.divmod(np.arange(patches), across * pooling)
    position_ids[0, :patches] = np.stack([x, y], axis=1)
    return {"pixel_values": pixels, "pixel_position_ids": position_ids}


def _synthetic_clip() -> Samples:
    """Return a test audio clip whose spectrum keeps changing: a rising tone over noise."""
    seconds = np.arange(int(_CLIP_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    tone = np.sin(2 * np.pi * 2000 * seconds**2)
    return (0.3 * tone + np.random.default_rng(42).normal(0, 0.05, len(tone))).astype(np.float32)
