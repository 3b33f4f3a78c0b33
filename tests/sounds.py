"""The audio test data, and audio files that an independent library writes."""

import io

import numpy as np
import soundfile

from genloop.api.model import runtime_of
from support import DATA, cases, shared_model

AUDIO = DATA / "audio"
A, B = AUDIO / "a.wav", AUDIO / "b.wav"
EDGE, DENSE, MOBIUS = AUDIO / "edge", AUDIO / "dense", AUDIO / "edge-mobius"
MIXED = [AUDIO / "mixed-conformer", AUDIO / "mixed-unified"]


def exact_model(folder, **options):
    return shared_model(folder, precision="fp32", **options)


def clip(folder, name):
    """Return the path of a model's own copy of a clip if it has one, and else the shared clip's."""
    return folder / name if (folder / name).exists() else AUDIO / name


def audio_cases(folder):
    """Return each case that has audio, with its clips' paths. An export uses its checkpoint's."""
    found = cases(EDGE if folder == MOBIUS else folder).values()
    return [(case, [clip(folder, n) for n in case["audio"]]) for case in found if "audio" in case]


def expected_features(folder, name):
    with np.load((EDGE if folder == MOBIUS else folder) / "expected.npz") as arrays:
        return arrays[f"{name}.audio_features"]


def features(model, source):
    return runtime_of(model).prompt_encoder._encoders["audio"].encode(source).features


def written(samples, rate, format, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def resampled(samples, rate):
    """Upsample from 16 kHz to a higher rate, losslessly."""
    spectrum = np.fft.rfft(samples, 2 * 16_000)
    return np.fft.irfft(spectrum, 2 * rate)[: round(len(samples) * rate / 16_000)] * rate / 16_000
