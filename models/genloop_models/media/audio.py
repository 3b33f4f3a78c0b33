"""Turns a clip into an audio encoder's input, as Gemma 4's feature extractors do.

The E2B and E4B sizes of Gemma 4 read a log-mel spectrogram. The 12B size reads frames of raw
samples, since its audio encoder is only a linear projection.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop_models import files
from genloop_models.errors import ArgumentError
from genloop_models.media.clips import (
    MAX_SECONDS,
    SAMPLE_RATE,
    Samples,
    load_clip,
    min_clip_samples,
)
from genloop_models.media.sources import EncoderInputs
from genloop_models.package.section import Section

AUDIO_SETTINGS_FILE = "audio_feature_extraction.json"  # onnxruntime-genai's name for it.

_FRAME, _HOP, _FFT = 320, 160, 512  # In samples.
_FRAMES_PER_TOKEN = 4  # The encoder halves the number of frames twice.
_MAX_FEATURES = 4096
# Settings that `LogMel` takes for granted, in transformers' and onnxruntime-genai's spellings.
_FIXED_SETTINGS = {
    "frame_length": _FRAME,
    "frame_length_ms": 20,
    "hop_length": _HOP,
    "hop_length_ms": 10,
    "fft_length": _FFT,
    "fft_overdrive": False,
    "preemphasis": 0,
    "dither": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


class _AudioProcessor:
    """The `MediaProcessor` for audio clips. A subclass computes one kind of features."""

    @property
    def max_tokens(self) -> int:
        return self.count_tokens(MAX_SECONDS * SAMPLE_RATE)

    def min_tokens(self, source: Any) -> int:
        return self.count_tokens(min_clip_samples(source))

    def encoder_inputs(self, source: Any) -> EncoderInputs:
        samples = load_clip(source)
        if not (tokens := self.count_tokens(len(samples))):
            raise ArgumentError(
                f"The audio clip lasts {1000 * len(samples) / SAMPLE_RATE:.1f} ms, which is too "
                "short to give one token."
            )
        features = self.features(samples)[None]
        mask = np.ones(features.shape[:2], bool)
        return EncoderInputs({"input_features": features, "input_features_mask": mask}, tokens)

    def count_tokens(self, num_samples: int) -> int:
        raise NotImplementedError

    def features(self, samples: Samples) -> NDArray[np.float32]:
        """Return the clip's features, shaped [frames, feature_size]."""
        raise NotImplementedError


@dataclass(frozen=True)
class RawFrames(_AudioProcessor):
    """An audio processor that cuts raw samples into frames, one frame per token.

    The last frame is padded with silence.
    """

    feature_size: int = 640

    def count_tokens(self, num_samples: int) -> int:
        return math.ceil(num_samples / self.feature_size)

    def features(self, samples: Samples) -> NDArray[np.float32]:
        filled = np.pad(samples, (0, -len(samples) % self.feature_size))
        return filled.reshape(-1, self.feature_size)


@dataclass(frozen=True)
class LogMel(_AudioProcessor):
    """An audio processor that computes a log-mel magnitude spectrogram, one frame per 10 ms."""

    feature_size: int = 128
    min_frequency: float = 0.0
    max_frequency: float = 8000.0
    mel_floor: float = 1e-3

    def count_tokens(self, num_samples: int) -> int:
        return math.ceil(_count_frames(num_samples) / _FRAMES_PER_TOKEN)

    def features(self, samples: Samples) -> NDArray[np.float32]:
        centred = np.pad(samples.astype(np.float64), (_FRAME // 2, 0))
        frames = np.lib.stride_tricks.sliding_window_view(centred, _FRAME)[::_HOP]
        periodic_hann = np.hanning(_FRAME + 1)[:-1]
        spectrum = np.fft.rfft(frames[: _count_frames(len(samples))] * periodic_hann, _FFT)
        logarithms: NDArray[Any] = np.log(np.abs(spectrum) @ self._filters() + self.mel_floor)
        return logarithms.astype(np.float32)

    def _filters(self) -> NDArray[np.float64]:
        """Return the mel filter bank, shaped [frequencies, bands].

        The filters are triangles of height 1, spaced on HTK's mel scale.
        """
        low, high = np.log1p(np.array([self.min_frequency, self.max_frequency]) / 700)
        edges = 700 * np.expm1(np.linspace(low, high, self.feature_size + 2))
        frequencies = np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE)
        bands = (edges[band : band + 3] for band in range(self.feature_size))
        return np.stack([np.interp(frequencies, corners, (0, 1, 0)) for corners in bands], axis=1)


def _count_frames(num_samples: int) -> int:
    """Return the number of spectrogram frames in a clip of `num_samples` samples.

    The count matches Gemma 4's feature extractor in transformers.
    """
    # That extractor pads the clip's start with half a frame. It cuts windows of `_FRAME + 1`
    # samples, so a frame that ends exactly at the clip's end is dropped.
    return max((num_samples + _FRAME // 2 - (_FRAME + 1)) // _HOP + 1, 0)


def read_audio_settings(folder: Path, default: LogMel | RawFrames) -> LogMel | RawFrames:
    """Return the audio feature extractor's settings in a model's folder, or else `default`."""
    if not (found := _extractor_settings(folder)):
        return default
    kind, section = found
    section.require_if_set("sampling_rate", SAMPLE_RATE)
    if "Unified" in kind or section.values.get("type") == "raw_frames":
        size = section.integer("feature_size", RawFrames.feature_size, high=_MAX_FEATURES)
        return RawFrames(section.integer("audio_samples_per_token", size, high=_MAX_FEATURES))
    for key, fixed in _FIXED_SETTINGS.items():
        section.require_if_set(key, fixed)
    settings = LogMel(
        section.integer("feature_size", LogMel.feature_size, high=_MAX_FEATURES),
        section.value("min_frequency", float, LogMel.min_frequency),
        section.positive_number("max_frequency", LogMel.max_frequency),
        section.positive_number("mel_floor", LogMel.mel_floor),
    )
    if not 0 <= settings.min_frequency < settings.max_frequency:
        raise section.error("min_frequency", "a number from 0 to below max_frequency")
    return settings


def _extractor_settings(folder: Path) -> tuple[str, Section] | None:
    """Return the type and settings of the audio feature extractor in a model's folder, if any."""
    match files.read_json(folder, AUDIO_SETTINGS_FILE):
        case {"feature_extraction": {"sequence": list(steps)}}:
            for step in steps:
                match step:
                    case {"operation": {"type": str(kind)} as operation} if "Gemma4" in kind:
                        section = Section(operation, folder / AUDIO_SETTINGS_FILE)
                        return kind, section.section("attrs")
    nested = Section.read(folder, "processor_config.json").section("feature_extractor")
    for section in (nested, Section.read(folder, "preprocessor_config.json")):
        if extractor := section.get("feature_extractor_type", str):
            return extractor, section
    return None
