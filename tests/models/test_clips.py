"""Reading audio files, and the features that transformers makes of their samples."""

import base64
import io
import json
import struct
import sys
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from genloop_models.errors import ArgumentError, GenloopError, ModelError, TooLongError
from genloop_models.media import clips
from genloop_models.media.audio import LogMel, RawFrames, read_audio_settings
from genloop_models.media.clips import load_clip, min_clip_samples
from sounds import DENSE, EDGE, MOBIUS, A, written
from support import DATA


def tone(rate, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def recorded(samples, rate, format, codec, file=io.BytesIO, has_video=False, **options):
    """Return a file that FFmpeg writes. To a `Pipe` it writes no length, as browsers do."""
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(output := file(), "w", format, options) as container:
        inputs = {container.add_stream(codec, rate, layout="mono"): frame}
        if has_video:
            video = container.add_stream("mpeg4", 1, width=16, height=16)
            inputs[video] = av.VideoFrame(16, 16, "yuv420p")
        for stream, content in inputs.items():
            container.mux([*stream.encode(content), *stream.encode(None)])
    return output.getvalue()


NOISE = np.random.default_rng(0).normal(0, 0.1, 48_000)
FILES = {
    "wav": written(NOISE, 16_000, "WAV"),
    "rf64": written(NOISE, 16_000, "RF64"),
    "flac": written(NOISE, 16_000, "FLAC"),
    "mp3": written(NOISE, 16_000, "MP3"),
    "vorbis": written(NOISE, 16_000, "OGG"),
    "opus": written(NOISE, 16_000, "OGG", "OPUS"),
    "aiff": written(NOISE, 16_000, "AIFF"),
    "m4a": recorded(NOISE, 16_000, "ipod", "aac"),
}


def decoded_by_pyav(content):
    with av.open(io.BytesIO(content)) as file:
        to_floats = av.AudioResampler("flt")
        frames = [f for frame in file.decode(audio=0) for f in to_floats.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def without_length_tag(mp3):
    """Drop an MP3's silent first frame with its length tag, as an encoder to a pipe does."""
    return mp3[mp3.index(mp3[:2], mp3.index(b"Xing") + 160) :]


def test_every_form_of_source_gives_the_same_samples():
    samples, content = soundfile.read(A, dtype="float32")[0], A.read_bytes()
    url = f"data:audio/wav;base64,{base64.b64encode(content).decode()}"
    stereo = np.stack([1.5 * samples, 0.5 * samples])
    arrays = samples, (stereo, 16_000), (stereo.T, 16e3), {"array": samples, "sampling_rate": 16000}
    for source in (A, str(A), content, url, *arrays):
        np.testing.assert_array_equal(load_clip(source), samples)
        assert min_clip_samples(source) == len(samples)
    assert not np.shares_memory(load_clip(samples), samples)  # A chat keeps it.


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_U8", 8000, 1, 0.02),
        ("WAV", "PCM_24", 96_000, 6, 1e-3),
        ("WAV", "FLOAT", 12_345, 16, 1e-3),
        ("WAV", "FLOAT", 333_333, 1, 1e-4),
        ("FLAC", None, 44_100, 2, 1e-3),
        ("FLAC", None, 48_000, 8, 1e-3),
        ("MP3", None, 44_100, 2, 0.03),
        ("MP3", None, 11_025, 1, 0.03),
        ("OGG", "VORBIS", 22_050, 1, 0.03),
        ("OGG", "VORBIS", 44_100, 3, 0.03),
        ("OGG", "OPUS", 48_000, 2, 0.03),
    ],
)
def test_any_rate_and_channels_give_the_mean_at_16_khz(format, subtype, rate, channels, tolerance):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    content = written(tone(rate)[:, None] * gains, rate, format, subtype)
    samples = load_clip(content)
    assert min_clip_samples(content) <= len(samples) == pytest.approx(8000, abs=1)
    assert np.abs(samples[500:7500] - tone(16_000)[500:7500]).max() < tolerance


VOICE_NOTES = {
    "m4a": recorded(tone(44_100), 44_100, "ipod", "aac"),
    "lossless m4a": recorded(tone(44_100), 44_100, "ipod", "alac"),
    "mp4 in fragments": recorded(tone(48_000), 48_000, "mp4", "aac", Pipe, movflags="empty_moov"),
    "mp4 with video": recorded(tone(48_000), 48_000, "mp4", "aac", has_video=True),
    "webm": recorded(tone(48_000), 48_000, "webm", "libopus"),
    "webm with no length": recorded(tone(48_000), 48_000, "webm", "libopus", Pipe),
    "matroska with video": recorded(tone(8000, 0.1), 8000, "matroska", "flac", has_video=True),
    "aac": recorded(tone(44_100), 44_100, "adts", "aac"),
    "amr": b"#!AMR\n" + (b"\x3c" + bytes(range(31))) * 25,
    "caf": written(tone(16_000), 16_000, "CAF"),
    "ogg with no last page": FILES["opus"][: FILES["opus"].rindex(b"OggS")],
}


@pytest.mark.parametrize("name", VOICE_NOTES)
def test_voice_notes_give_pyavs_samples(name):
    samples = load_clip(content := VOICE_NOTES[name])
    np.testing.assert_array_equal(samples, load_clip(decoded_by_pyav(content)))
    assert min_clip_samples(content) <= len(samples) >= 1600


def test_a_voice_note_may_last_thirty_seconds_but_not_be_cut():
    whole = recorded(np.zeros(240_000), 8000, "ipod", "aac")
    assert len(load_clip(whole)) == 480_000
    with pytest.raises(TooLongError, match="lasts over 30"):
        load_clip(recorded(np.zeros(248_000), 8000, "webm", "libopus", Pipe))
    for content in (written(NOISE, 16_000, "CAF"), recorded(NOISE, 16_000, "webm", "libopus")):
        with pytest.raises(ArgumentError, match="truncated"):
            load_clip(content[: len(content) * 4 // 5])


@pytest.mark.parametrize(("table", "offset"), [(b"stsz", 12), (b"stsc", 16), (b"elst", 8)])
def test_an_m4a_file_that_counts_millions_of_frames_is_not_opened(table, offset):
    content = bytearray(FILES["m4a"])
    struct.pack_into(">I", content, content.rindex(table) + offset, 1 << 30)
    with pytest.raises(ArgumentError, match="millions of frames"):
        load_clip(content)


def test_memory_follows_the_clip_at_16_khz_and_not_the_file():
    content = written(np.zeros((655_350 * 4, 8), np.int16), 655_350, "FLAC")
    tracemalloc.start()
    try:
        samples = load_clip(content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(samples), peak < 5 << 20) == (64_000, True)  # One channel of the file takes 10 MiB.


def test_files_that_do_not_declare_their_length_are_read_to_their_end():
    piped = bytearray(FILES["wav"])
    struct.pack_into("<I", piped, piped.index(b"data") + 4, 0xFFFFFFFF)
    assert len(load_clip(piped)) == len(NOISE)
    # The first frames are large, so a length that is guessed from them is far too short.
    fading = written(np.concatenate([NOISE[:4000], np.zeros(44_000)]), 16_000, "MP3")
    assert len(load_clip(without_length_tag(fading))) >= 48_000
    assert len(load_clip(FILES["vorbis"] + written(NOISE, 16_000, "OGG"))) >= 2 * len(NOISE)


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=12)
@given(st.floats(0, 1, exclude_max=True))
def test_a_file_that_is_cut_anywhere_is_refused(name, share):
    content = FILES[name]
    with pytest.raises(ArgumentError, match="truncated|damaged"):
        load_clip(content[: int(share * len(content))])


def with_declared_size(wav, size):
    at = wav.index(b"data") + 4
    return wav[:at] + struct.pack("<I", size) + wav[at + 4 :]


@settings(max_examples=25)
@given(st.integers(1, 2 * len(NOISE) - 16))
def test_samples_beyond_the_declared_size_are_not_dropped(size):
    """A recorder that is killed leaves the size that it last wrote."""
    with pytest.raises(ArgumentError, match="beyond the length that it declares"):
        load_clip(with_declared_size(FILES["wav"], size))


def test_tags_may_follow_the_samples_but_another_file_may_not():
    wav = FILES["wav"]
    for content in (b"LIST\4\0\0\0INFO", b"TAG" + b"x" * 125, bytes(500)):
        assert len(load_clip(wav + content)) == len(NOISE)
    assert len(load_clip(with_declared_size(wav, 0))) == len(NOISE)
    with pytest.raises(ArgumentError, match="beyond the length"):
        load_clip(wav + wav)


def test_a_title_that_is_not_utf8_does_no_harm():
    title = b"INFOINAM" + struct.pack("<I", 6) + "cafés".encode("latin-1") + b"\0"
    wav = FILES["wav"]
    chunks = wav[8:36] + b"LIST" + struct.pack("<I", len(title)) + title + wav[36:]
    tagged = b"RIFF" + struct.pack("<I", len(chunks)) + chunks
    np.testing.assert_array_equal(load_clip(tagged), load_clip(wav))


def test_a_big_endian_wav_file_is_not_read_as_noise(tmp_path):
    soundfile.write(tmp_path / "big.wav", NOISE, 16_000, endian="BIG")
    with pytest.raises(ArgumentError, match="big-endian"):
        load_clip(tmp_path / "big.wav")


def test_base64_is_read_in_each_of_its_forms_and_no_character_is_dropped():
    for encode in (base64.urlsafe_b64encode, base64.encodebytes):
        url = f"data:audio/wav;base64,{encode(FILES['wav']).decode()}"
        np.testing.assert_array_equal(load_clip(url), load_clip(FILES["wav"]))
    with pytest.raises(ArgumentError, match="VALID-BASE64"):
        load_clip(f"{url[:999]}%2B%2B{url[999:]}")


def test_a_cut_that_leaves_whole_frames_is_refused():
    with pytest.raises(ArgumentError, match="truncated"):
        load_clip(FILES["flac"][: FILES["flac"].rindex(b"\xff\xf8")])
    with pytest.raises(ArgumentError, match="ends inside a frame"):
        load_clip(without_length_tag(FILES["mp3"])[:-9])


@pytest.mark.parametrize("name", ["flac", "vorbis", "opus"])
@settings(max_examples=15)
@given(st.floats(0.01, 1, exclude_max=True))
def test_a_changed_byte_is_refused_where_there_are_checksums(name, share):
    content = bytearray(FILES[name])
    content[int(share * len(content))] ^= 0x10
    with pytest.raises(ArgumentError, match="damaged"):
        load_clip(content)


@settings(max_examples=100)
@given(st.sampled_from(list(FILES)), st.integers(0, 120), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_samples_or_a_clear_error(name, at, junk):
    content = FILES[name]
    try:
        samples = load_clip(content[:at] + junk + content[at + len(junk) :])
    except ArgumentError as error:
        assert str(error).startswith("The audio clip ")
    else:
        assert 0 < len(samples) <= 480_000


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_thirty_seconds_is_the_limit_and_the_header_shows_it(format, monkeypatch):
    assert len(load_clip(written(np.zeros(240_000), 8000, format))) == 480_000
    with pytest.raises(TooLongError, match="the limit is 30"):
        load_clip(written(np.zeros(240_001), 8000, format))
    monkeypatch.delattr(clips._AudioFile, "decode")
    with pytest.raises(TooLongError, match=r"lasts 31\.00 seconds"):
        load_clip(written(np.zeros(248_000), 8000, format))


def test_a_long_file_with_no_declared_length_is_refused_too():
    with pytest.raises(TooLongError, match="lasts over 30 seconds"):
        load_clip(without_length_tag(written(np.zeros(640_000), 16_000, "MP3")))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.wav", "absent.wav does not exist"),
        ("https://example.com/a.wav", "does not fetch audio clips"),
        ("data:audio/wav,text", "data:audio/TYPE;base64"),
        (DATA / "images" / "rgb.png", "none of these formats"),
        (written(NOISE, 16_000, "AU"), "none of these formats"),
        (written(NOISE[:0], 16_000, "WAV"), "is empty"),
        (written(NOISE[:9], 10, "WAV"), "sample rate of 10"),
        (np.zeros(0), "is empty"),
        (np.zeros(9, np.int16), "array of floats"),
        (np.array([0, -20_000.0]), "as large as 20,000"),
        (written(NOISE * 32768, 16_000, "WAV", "FLOAT"), "Divide 16-bit values"),
        (np.array([0, np.nan]), "NaN or infinite"),
        (np.zeros((99, 99)), "99 channels"),
        (np.zeros(496_000), r"lasts 31\.00 seconds"),
        ((np.zeros(9), 0), "sample rate of 0"),
        (7, "must be a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_sources_are_named(source, message):
    with pytest.raises(ArgumentError, match=message):
        load_clip(source)


def test_only_files_and_resampling_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(load_clip(NOISE)) == len(NOISE)
    with pytest.raises(GenloopError, match="`audio` extra"):
        load_clip(A)


def test_the_spectrogram_is_transformers():
    with np.load(EDGE / "expected.npz") as arrays:
        expected = arrays["a.input_features"][arrays["a.input_features_mask"]]
    found = LogMel().features(load_clip(A))
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < 1e-3


@settings(max_examples=30)
@given(st.integers(161, 4000))
def test_tokens_follow_the_number_of_samples(count):
    arrays, tokens = LogMel().encoder_inputs(NOISE[:count])
    frames = (count - 161) // 160 + 1
    assert (arrays["input_features"].shape, tokens) == ((1, frames, 128), -(-frames // 4))
    arrays, tokens = RawFrames().encoder_inputs(NOISE[:count])
    assert arrays["input_features"].shape == (1, tokens, 640) == (1, -(-count // 640), 640)


def test_a_clip_of_no_frames_is_refused():
    with pytest.raises(ArgumentError, match="10.0 ms, which is too short"):
        LogMel().encoder_inputs(NOISE[:160])


def test_settings_are_read_or_refused_by_name(tmp_path):
    default = RawFrames(1)
    found = [read_audio_settings(folder, default) for folder in (EDGE, MOBIUS, DENSE, tmp_path)]
    assert found == [LogMel(), LogMel(), RawFrames(), default]
    for key, value in (("preemphasis", 0.97), ("sampling_rate", 8000), ("min_frequency", 9000)):
        extractor = {"feature_extractor_type": "Gemma4AudioFeatureExtractor", key: value}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(extractor))
        with pytest.raises(ModelError, match=f"{key} is {value}"):
            read_audio_settings(tmp_path, default)
