import base64
import io
import json
import struct
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps

from genloop_models.capabilities import Capabilities
from genloop_models.convert import convert
from genloop_models.errors import ArgumentError, GenloopError, ModelError
from genloop_models.media.images import ImageSettings, load_image, preprocess

DATA = Path(__file__).parents[1] / "data"
PICTURES = DATA / "images"
NAMES = ["rgb.png", "grey.png", "transparent.png", "palette.png", "strip.png", "rotated.jpg"]
PNG = (PICTURES / "rgb.png").read_bytes()


def reference(name, processor):
    with np.load(PICTURES / "expected.npz") as arrays:
        return [arrays[f"{name}.{processor}.{key}"] for key in ("levels", "positions", "tokens")]


# transformers' own two resizers differ by a level or two of 255.
@pytest.mark.parametrize(
    ("name", "processor", "levels_off"),
    [
        *((name, "pillow", 0) for name in NAMES),
        *((name, "torchvision", 2) for name in NAMES),
        ("rgb.png", "unified", 2),
    ],
)
def test_preprocessing_matches_transformers(name, processor, levels_off):
    settings = ImageSettings.read(PICTURES / processor.replace("pillow", "torchvision"))
    values, positions, tokens = preprocess(load_image(PICTURES / name), settings)
    levels, wanted_positions, wanted_tokens = reference(name, processor)
    assert (values.dtype, positions.dtype, tokens) == (np.float32, np.int64, wanted_tokens)
    np.testing.assert_array_equal(positions, wanted_positions)
    np.testing.assert_allclose(values * 255, levels, 0, levels_off + 1e-4)


@pytest.mark.parametrize("name", ["rotated.jpg", "palette.png"])
def test_every_kind_of_source_gives_the_same_picture(name):
    path = PICTURES / name
    content, wanted = path.read_bytes(), load_image(path)
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    theirs = Image.open(io.BytesIO(content))
    info = dict(theirs.info)
    for source in (str(path), content, url, theirs, wanted):
        np.testing.assert_array_equal(load_image(source), wanted)
    assert theirs.info == info


def test_sixteen_bit_greys_keep_their_shades():
    file = io.BytesIO()
    Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)).save(file, "PNG")
    assert np.asarray(load_image(file.getvalue()))[0, :, 0].tolist() == [0, 128, 255]


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        pytest.param(b"", "damaged, or in none of these formats: PNG, JPEG", id="empty"),
        pytest.param(b"%!PS-Adobe-3.0 EPSF-3.0\n", "none of these formats", id="postscript"),
        pytest.param(PNG[: len(PNG) // 2], "is damaged", id="truncated"),
        pytest.param(PNG[:60] + bytes(40) + PNG[100:], "is damaged", id="overwritten"),
        pytest.param(png_claiming(9000, 9000), "9,000 by 9,000.*64,000,000", id="large"),
        pytest.param(png_claiming(10_000, 10_000), "64,000,000", id="larger"),
        pytest.param(png_claiming(60_000, 60_000), "64,000,000", id="enormous"),
        pytest.param(png_claiming(1, 10**6), "65,535", id="long"),
        (Image.new("RGB", (0, 4)), "0 by 4"),
        ("https://example.invalid/cat.png", "does not fetch"),
        ("data:image/png,abc", "base64"),
        ("data:image/png;base64,a", "base64"),
        ("no-such-picture.png", "no-such-picture.png does not exist"),
        pytest.param("a\0b", "does not exist", id="null"),
        (PICTURES, "not a file"),
        (7, "not int"),
    ],
)
def test_bad_pictures_are_refused(source, message):
    with pytest.raises(ArgumentError, match=message):
        load_image(source)


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.write(PNG)
        file.truncate((64 << 20) + 1)
    with pytest.raises(ArgumentError, match=r"huge\.png is over 64"):
        load_image(tmp_path / "huge.png")


def test_without_pillow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(GenloopError, match="pip install pillow"):
        load_image(PNG)


def test_settings_come_from_each_kind_of_file(tmp_path):
    assert ImageSettings.read(DATA / "packages" / "edge-split-gqa") == ImageSettings(4, 3, 280)
    assert ImageSettings.read(tmp_path) == ImageSettings(16, 3, 280)
    processor = {"image_processor": {"max_soft_tokens": 560, "patch_size": None}}
    (tmp_path / "processor_config.json").write_text(json.dumps(processor))
    assert ImageSettings.read(tmp_path) == ImageSettings(16, 3, 560)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"patch_size": 0}, "patch_size is 0"),
        ({"max_soft_tokens": "280"}, 'max_soft_tokens is "280"'),
        ({"patch_size": 256, "max_soft_tokens": 10_000}, "over 64,000,000 pixels"),
        ({"do_normalize": True}, "do_normalize"),
    ],
)
def test_bad_settings_are_refused(tmp_path, values, message):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(values))
    with pytest.raises(ModelError, match=message):
        ImageSettings.read(tmp_path)


def encode(graph, picture, settings):
    values, positions, tokens = preprocess(load_image(PICTURES / picture), settings)
    assert (positions == -1).any()
    feeds = {"pixel_values": values, "pixel_position_ids": positions}
    [features] = onnxruntime.InferenceSession(graph).run(None, feeds)
    assert len(features) == tokens


@pytest.mark.parametrize("name", ["edge-split-gqa", "moe-split-attention"])
def test_exported_encoders_take_padded_patches(name):
    package = DATA / "packages" / name
    settings = replace(
        ImageSettings.read(package), max_patches_per_side=32
    )  # Only its graph says so.
    encode(package / "vision_encoder" / "model.onnx", "rgb.png", settings)


@pytest.mark.parametrize(
    "checkpoint", ["checkpoints/gemma4-edge", "families/gemma4-clipped", "families/gemma4-unified"]
)
def test_converted_encoders_take_what_their_settings_ask_for(tmp_path, checkpoint):
    package = convert(DATA / checkpoint, tmp_path, "fp32", Capabilities("cpu"))
    settings = ImageSettings.read(package)
    for picture in ("rotated.jpg", "strip.png"):
        encode(package / "vision.onnx", picture, settings)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_upright_whatever_its_other_tags_hold(format, orientation):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8)

    def saved(resolution):
        """The resolution is a signed fraction, which lies after the two tags."""
        tags = struct.pack("<HHHIIHHIII", 2, 274, 3, 1, orientation, 282, 10, 1, 38, 0)
        exif = b"Exif\0\0II*\0\x08\0\0\0" + tags + struct.pack("<ii", *resolution)
        Image.fromarray(pixels).save(file := io.BytesIO(), format, exif=exif)
        return file.getvalue()

    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved((72, 1)))))
    np.testing.assert_array_equal(load_image(saved((-1, 0))), expected)
