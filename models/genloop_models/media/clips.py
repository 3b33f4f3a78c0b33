"""Reads audio clips as mono samples at 16 kHz.

A clip that is too long or damaged is rejected, never truncated.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genloop_models.errors import ArgumentError, GenloopError, TooLongError
from genloop_models.media import containers
from genloop_models.media.sources import read_source

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
MAX_SECONDS = 30  # The longest clip that Gemma 4 takes.
MIN_RATE, MAX_RATE = 1_000, 768_000

_ACCEPTED_INPUTS = "a path, bytes, a data: URL, an array of samples at 16 kHz or (samples, rate)"
_FORMATS = "WAV, FLAC, MP3, Ogg, M4A, WebM, AAC, AMR, AIFF, CAF"
# FFmpeg can read hundreds of formats, some of which name other files or addresses for it to open.
_DEMUXERS = "wav,flac,mp3,ogg,matroska,aac,amr,aiff,caf"
_DECODE_OPTIONS = {"err_detect": "crccheck+explode"}
# A header may count samples that are never decoded: a codec's warm-up, or the padding of frames.
_HEADER_SLACK = {"ogg": 3840, "mp3": 2304, "mov": 4224, "matroska": 5760, "caf": 4224}
_CHUNK_SAMPLES = 1 << 16
_LONGEST_PADDING = 8192  # The samples in Vorbis's longest block.
_MAX_CHANNELS = 64
_MAX_AMPLITUDE = 64  # Float samples may overshoot 1. Beyond this they are unscaled integers.
# FFmpeg's default resampling filter is short, and attenuates everything above 7 kHz. This one
# passes up to 7.8 kHz.
_FILTER = "filter_size=256:cutoff=0.995"
# The filter's table has a row for each phase, and rows grow with the input's rate. Above this rate,
# samples lie so close together that 64 phases are as exact as the usual 1,024.
_HIGH_RATE, _FEWER_PHASES = 96_000, ":phase_shift=6"


def load_clip(source: object) -> Samples:
    """Return an audio clip as mono samples at 16 kHz, averaging its channels.

    `source` is a path, bytes, a `data:` URL, an array at 16 kHz, a (samples, sample rate) pair, or
    a mapping with the keys "array" and "sampling_rate".
    """
    if given := _array_samples(source):
        channels, rate = given
        starts = range(0, len(channels), _CHUNK_SAMPLES)
        chunks = (channels[i : i + _CHUNK_SAMPLES].mean(axis=1, dtype=np.float32) for i in starts)
        samples = _join_and_resample("The audio clip", chunks, rate)
        return _trim_to_duration(samples, len(channels), rate)
    with _open(source) as file:
        samples = _join_and_resample(file.label, file.decode(), file.rate)
        return _trim_to_duration(samples, file.checked_length(), file.rate)


def _join_and_resample(label: str, chunks: Iterable[Samples], sample_rate: int) -> Samples:
    """Concatenate chunks of mono audio at `sample_rate` into one 16 kHz clip.

    The result may end with extra silence, which the caller must trim. A sample that is not finite
    or is far outside [-1, 1] raises an ArgumentError, whose message calls the clip `label`.
    """
    checked = (_check_amplitude(label, chunk) for chunk in chunks if len(chunk))
    if sample_rate == SAMPLE_RATE:
        return np.concatenate([np.zeros(0, np.float32), *checked])
    return _resample(checked, sample_rate)


def _resample(chunks: Iterable[Samples], sample_rate: int) -> Samples:
    """Resample consecutive chunks of mono audio from `sample_rate` to 16 kHz, and join them.

    Chunks are read one at a time, to save memory. The result ends with extra silence, which the
    caller must trim.
    """
    av = _import_av()
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=sample_rate, format="flt", layout="mono")
    settings = f"{SAMPLE_RATE}:{_FILTER}{_FEWER_PHASES if sample_rate > _HIGH_RATE else ''}"
    graph.link_nodes(source, graph.add("aresample", settings), graph.add("abuffersink"))
    graph.configure()
    # A second of silence on each side keeps the clip clear of the filter's own edges.
    silence, results = np.zeros(sample_rate, np.float32), []
    for chunk in itertools.chain([silence], chunks, [silence]):
        frame = av.AudioFrame.from_ndarray(chunk[None], "flt", "mono")
        frame.sample_rate = sample_rate
        graph.push(frame)
        with suppress(BlockingIOError):  # The filter needs more input.
            while True:
                results.append(graph.pull().to_ndarray()[0])
    return np.concatenate(results)[SAMPLE_RATE:]


def _trim_to_duration(samples: Samples, original_length: int, sample_rate: int) -> Samples:
    """Cut resampled 16 kHz audio back to the duration of the original clip.

    For example, an original of 48,000 samples at a `sample_rate` of 48 kHz keeps 16,000 samples.
    """
    return samples[: max(round(original_length * SAMPLE_RATE / sample_rate), 1)]


def _check_amplitude(label: str, samples: Samples) -> Samples:
    if not np.isfinite(samples).all():
        raise ArgumentError(f"{label} is damaged: it has samples that are NaN or infinite.")
    if (peak := np.abs(samples).max()) > _MAX_AMPLITUDE:
        raise ArgumentError(
            f"{label} has samples as large as {peak:,.0f}, and they must be from -1 to 1. Divide "
            "16-bit values by 32768."
        )
    return samples


def min_clip_samples(source: object) -> int:
    """Return a lower bound on a clip's length in 16 kHz samples, without decoding the clip."""
    if given := _array_samples(source):
        return len(given[0]) * SAMPLE_RATE // given[1]
    with _open(source) as file:
        return file.min_samples * SAMPLE_RATE // file.rate


def is_samples_and_rate(value: object) -> bool:
    """Return whether `value` is a (samples, sample rate) pair, such as `soundfile.read` returns.

    Such a pair is one clip, and must not be mistaken for a list of two clips.
    """
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and isinstance(value[1], int | float | np.number)
        and isinstance(value[0], np.ndarray)
    )


def _array_samples(source: Any) -> tuple[NDArray[Any], int] | None:
    """Return the samples and sample rate of a clip that was passed as an array.

    The samples are shaped [time, channels]. Return None if `source` is anything else, such as a
    path or a file's bytes.
    """
    if isinstance(source, np.ndarray):
        samples, rate = source, SAMPLE_RATE
    elif is_samples_and_rate(source):
        samples, rate = source
    elif isinstance(source, Mapping) and source.keys() >= {"array", "sampling_rate"}:
        samples, rate = source["array"], source["sampling_rate"]
    else:
        return None
    if not (isinstance(samples, np.ndarray) and samples.dtype.kind == "f" and 0 < samples.ndim < 3):
        raise ArgumentError(
            "An audio clip's samples must be a NumPy array of floats from -1 to 1, with one axis, "
            "or a second for channels. Divide 16-bit integers by 32768."
        )
    if not samples.size:
        raise ArgumentError("The audio clip is empty.")
    samples = samples.reshape(len(samples), -1)
    if samples.shape[0] < samples.shape[1]:  # Libraries differ on which axis is time.
        samples = samples.T
    _check_rate_and_channels("The audio clip", rate, samples.shape[1])
    if len(samples) > MAX_SECONDS * rate:
        raise _too_long_error("The audio clip", f"{len(samples) / rate:,.2f}")
    return samples, int(rate)


def _check_rate_and_channels(label: str, rate: object, num_channels: int) -> None:
    if not isinstance(rate, int | float | np.number) or not MIN_RATE <= rate <= MAX_RATE:
        raise ArgumentError(
            f"{label} has a sample rate of {rate!r:.40}; it must be from {MIN_RATE:,} to "
            f"{MAX_RATE:,}."
        )
    if not 0 < num_channels <= _MAX_CHANNELS:
        raise ArgumentError(f"{label} has {num_channels:,} channels; the limit is {_MAX_CHANNELS}.")


def _too_long_error(label: str, seconds: str) -> TooLongError:
    return TooLongError(
        f"{label} lasts {seconds} seconds, and the limit is {MAX_SECONDS}. Split it into shorter "
        "clips: a prompt may have several."
    )


def _import_av() -> Any:
    try:
        import av.filter
    except ImportError:
        raise GenloopError(
            "Reading audio needs PyAV, which is genloop's `audio` extra. Install it with "
            "`pip install av`."
        ) from None
    return av


@cache
def _audio_decoders() -> str:
    av, names = _import_av(), []
    for name in av.codecs_available:
        with suppress(ValueError):  # This codec can only encode.
            names += [name] if av.Codec(name, "r").type == "audio" else []
    return ",".join(names)


@contextmanager
def _open(source: object) -> Iterator[_AudioFile]:
    label, content = read_source(source, "audio clip", _ACCEPTED_INPUTS)
    av = _import_av()
    if content.startswith(b"RIFX"):  # FFmpeg takes its samples for little-endian, and gives noise.
        raise ArgumentError(
            f"{label} is a big-endian WAV file (RIFX), which genloop does not read. Convert it, "
            "as with `sox IN.wav -L OUT.wav`."
        )
    # Tags need not be UTF-8. PyAV 19, which needs Python 3.12, allows that and has no such option.
    any_tags = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    if containers.is_mp4(content) and not containers.has_small_mp4_index(content):
        raise ArgumentError(f"{label} is damaged, or far too long: it counts millions of frames.")
    options = {
        "format_whitelist": "mov" if containers.is_mp4(content) else _DEMUXERS,
        "protocol_whitelist": "none",
        # Opening decodes a little of every stream, and a picture or a video could be of any size.
        "codec_whitelist": _audio_decoders(),
    }
    try:
        container = av.open(io.BytesIO(content), options=options, **any_tags)
    except (av.FFmpegError, ValueError, OSError):
        raise ArgumentError(
            f"{label} is damaged, or in none of these formats: {_FORMATS}."
        ) from None
    try:
        with container:
            yield _AudioFile(label, content, container)
    except GenloopError:
        raise
    except (av.FFmpegError, ValueError, OSError):
        raise ArgumentError(f"{label} is truncated or damaged: it cannot be decoded.") from None


class _AudioFile:
    """An audio file that is open for decoding.

    The constructor raises ArgumentError if the header shows that the file is truncated or too long.
    """

    def __init__(self, label: str, content: bytes, container: InputContainer) -> None:
        self.label = label
        self._format = container.format.name.partition(",")[0]
        stream = next(iter(container.streams.audio), None)
        if stream is None or stream.codec_context is None:
            raise ArgumentError(f"{label} holds no sound that can be decoded.")
        self._decoder = stream.codec_context
        # FFmpeg trims the wrong amount from the end of a short Vorbis file, so `decode` does it.
        self._is_vorbis = self._decoder.name == "vorbis"
        untrimmed = {"flags2": "+skip_manual"} if self._is_vorbis else {}
        self._decoder.options = _DECODE_OPTIONS | untrimmed
        self.rate = self._decoder.sample_rate
        _check_rate_and_channels(label, self.rate, self._decoder.channels)
        packets = container.demux(stream)
        first = next(packets)
        self._packets = itertools.chain([first], packets)

        is_whole = {"wav": containers.is_whole_wav, "ogg": containers.is_whole_ogg}
        if self._format in is_whole and not is_whole[self._format](content):
            raise ArgumentError(
                f"{label} is truncated or damaged: part of the file is missing, or lies beyond "
                "the length that it declares."
            )
        self._seconds = self._declared_seconds(content, container, first.pos or 0)
        self._num_decoded = 0  # In samples.
        self._end_seconds = 0.0  # The time at which the decoded samples end.
        slack = _HEADER_SLACK.get(self._format, 0)
        self.min_samples = max(round(self._seconds * self.rate) - slack, 0)
        if self.min_samples > MAX_SECONDS * self.rate:
            raise _too_long_error(label, f"{self._seconds:,.2f}")

    def decode(self) -> Iterator[Samples]:
        """Yield the clip as arrays of mono samples, at the file's own sample rate.

        Decoding stops early if the clip exceeds the maximum duration.
        """
        to_floats = _import_av().AudioResampler("flt")
        for frame in self._frames():
            self._num_decoded += frame.samples
            self._end_seconds = (frame.time or 0) + frame.samples / self.rate
            if self._num_decoded > MAX_SECONDS * self.rate + _LONGEST_PADDING:
                break
            for floats in to_floats.resample(frame):
                yield floats.to_ndarray().reshape(floats.samples, -1).mean(axis=1)

    def checked_length(self) -> int:
        """Return the clip's number of samples, less any codec padding. Call this after `decode`.

        Raise an error if the clip is too long, truncated or empty.
        """
        count, limit = self._num_decoded, MAX_SECONDS * self.rate
        declared = round(self._seconds * self.rate)
        # The padding of an M4A file's last frame must not take it past the limit.
        is_padded = self._is_vorbis or (self._format == "mov" and count > limit)
        if is_padded and 0 < count - declared < _LONGEST_PADDING:
            count = declared
        if count > limit:
            raise _too_long_error(self.label, f"over {MAX_SECONDS}")
        # In these formats a recorder may leave gaps between frames, as when it is paused.
        reached = self._end_seconds * self.rate if self._format in ("mov", "matroska") else 0
        if max(count, reached) < self.min_samples:
            raise ArgumentError(
                f"{self.label} is truncated or damaged: it has {count / self.rate:.2f} of the "
                f"{self._seconds:.2f} seconds that its header declares."
            )
        if not count:
            raise ArgumentError(f"{self.label} is empty.")
        return count

    def _declared_seconds(
        self, content: bytes, container: InputContainer, first_packet_offset: int
    ) -> float:
        """Return the duration that the file's header declares, or 0 if it has no reliable one."""
        stream = container.streams.audio[0]
        # FFmpeg guesses these from the file's size.
        is_guessed = self._format in ("aac", "amr") or (
            self._format == "mp3"
            and not containers.mp3_declares_length(content, first_packet_offset)
        )
        if is_guessed:
            return 0
        if self._format == "matroska":  # Matroska declares only when its last stream ends.
            is_known = len(container.streams) == 1 and stream.duration is None
            microseconds = (container.duration or 0) - max(container.start_time or 0, 0)
            return max(microseconds, 0) / 1e6 if is_known else 0
        if self._format == "caf":  # FFmpeg's duration for CAF covers only the data that is present.
            return stream.frames / self.rate
        return float((stream.duration or 0) * (stream.time_base or 0))

    def _frames(self) -> Iterator[AudioFrame]:
        """Yield the decoded frames. Raise ArgumentError on finding a lost or truncated one."""
        end = None
        for index, packet in enumerate(self._packets):
            is_mp3_frame = packet.size and self._decoder.name.startswith("mp3")
            if is_mp3_frame and not containers.is_whole_mp3_frame(bytes(packet), self.rate):
                raise ArgumentError(f"{self.label} is truncated: it ends inside a frame.")
            for frame in packet.decode():
                start = frame.pts or 0
                if frame.sample_rate != self.rate:
                    raise ArgumentError(f"{self.label} changes its sample rate partway.")
                if self._format == "flac" and end not in (None, start):
                    raise ArgumentError(f"{self.label} is damaged: some of its frames are missing.")
                end = start + frame.samples
                if index or not self._is_vorbis:  # Vorbis's first packet only primes the decoder.
                    yield frame
