"""Reads images, and cuts them into patches as Gemma 4's image processor does."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genloop_models import files
from genloop_models.errors import ArgumentError, GenloopError, ModelError
from genloop_models.media.sources import EncoderInputs, read_source
from genloop_models.package.section import Section

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # JPEG's own limit. Resizing needs memory in proportion to the longer side.
# Pillow can read many more formats, but it reads some of those by running other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_ACCEPTED_INPUTS = "a path, bytes, a data: URL or a PIL image"
_INPUTS = ("pixel_values", "pixel_position_ids")
_ORIENTATION_TAG = 274
_EXIF_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SETTING_LIMITS = {"patch_size": 256, "pooling_kernel_size": 16, "max_soft_tokens": 16_384}
# Processor settings that `preprocess` takes for granted; a `resample` of 3 is bicubic.
_FIXED_SETTINGS = {"do_resize": True, "do_rescale": True, "do_normalize": False, "resample": 3}


@dataclass(frozen=True)
class ImageSettings:
    """An image processor, which resizes an image and cuts it into patches for a vision encoder."""

    patch_size: int = 16  # In pixels.
    pooling_kernel_size: int = 3  # A square of this many patches a side becomes one token.
    max_soft_tokens: int = 280  # The most prompt tokens that one image may become.
    max_patches_per_side: int | None = None  # The encoder has no position embeddings for more.

    @classmethod
    def read(cls, folder: Path) -> ImageSettings:
        """Read the image processor's settings from a checkpoint's or an ONNX model's folder."""
        name, values = _processor_settings(folder)
        processor = Section(values, folder / name)
        for key, fixed in _FIXED_SETTINGS.items():
            processor.require_if_set(key, fixed)
        sizes = {
            key: processor.integer(key, high=limit)
            for key, limit in _SETTING_LIMITS.items()
            if processor.has(key)
        }
        settings = cls(**sizes, max_patches_per_side=_read_max_patches_per_side(folder))
        if settings.max_soft_tokens * settings.token_side_pixels**2 > MAX_PIXELS:
            raise ModelError(f"{folder / name} asks for pictures of over {MAX_PIXELS:,} pixels.")
        # The 12B model pools nothing: it reads each square of patches as one large patch.
        if "Unified" in str(values.get("image_processor_type")):
            return replace(settings, patch_size=settings.token_side_pixels, pooling_kernel_size=1)
        return settings

    @property
    def token_side_pixels(self) -> int:
        return self.patch_size * self.pooling_kernel_size

    @property
    def max_tokens(self) -> int:
        return self.max_soft_tokens

    def min_tokens(self, source: Any) -> int:
        if isinstance(source, Mapping):
            return 1
        with _open(source) as image:
            return math.prod(_token_grid(*image.size, self))

    def encoder_inputs(self, source: Any) -> EncoderInputs:
        """Decode an image, and preprocess it for the vision encoder.

        `source` may instead be a mapping with `pixel_values` and `pixel_position_ids`. Those arrays
        are passed through unchanged.
        """
        if not isinstance(source, Mapping):
            pixels, positions, tokens = preprocess(load_image(source), self)
            return EncoderInputs(dict(zip(_INPUTS, (pixels, positions), strict=True)), tokens)
        if source.keys() != set(_INPUTS):
            raise ArgumentError("A preprocessed image is pixel_values with pixel_position_ids.")
        return EncoderInputs({name: np.asarray(source[name]) for name in _INPUTS}, None)


def _processor_settings(folder: Path) -> tuple[str, dict[str, Any]]:
    """Return a model's image processor settings, as (file name, settings)."""
    name = "image_processor.json"
    match files.read_json(folder, name):
        case {"processor": {"transforms": list(transforms)}}:
            for transform in transforms:
                match transform:
                    case {"operation": {"type": "Gemma4ImageTransform", "attrs": dict(values)}}:
                        return name, values
    name = "processor_config.json"
    match files.read_json(folder, name):
        case {"image_processor": dict(values)}:
            return name, values
    name = "preprocessor_config.json"
    return name, files.read_json(folder, name)


def _read_max_patches_per_side(folder: Path) -> int | None:
    match files.read_json(folder, "config.json").get("vision_config"):
        case {"position_embedding_size": int(count)} | {"mm_posemb_size": int(count)}:
            return count
    return None


def load_image(source: str | os.PathLike[str] | bytes | Image) -> Image:
    """Return an upright RGB image, from a path, a file's bytes, a `data:` URL or a PIL image."""
    with _open(source) as image:
        return _upright_rgb(image)


@contextmanager
def _open(source: object) -> Iterator[Image]:
    """Open an image for a `with` block, without decoding the pixels yet.

    Raise ArgumentError if the image is too large. A decoding error inside the block also becomes an
    ArgumentError.
    """
    try:
        import PIL.Image
    except ImportError:
        raise GenloopError(
            "Reading images needs Pillow. Install it with `pip install pillow`."
        ) from None

    content: bytes | Image
    if isinstance(source, PIL.Image.Image):
        label, content = "The image", source
    else:
        label, content = read_source(source, "image", _ACCEPTED_INPUTS)
    try:
        if isinstance(content, bytes):
            image: Image = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
        else:
            image = content
        # Opening has read only the header, so an enormous picture has cost nothing yet.
        if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise _size_error(label, f"is {image.width:,} by {image.height:,} pixels")
        yield image
    except GenloopError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise _size_error(label, "has too many pixels") from None
    except PIL.UnidentifiedImageError:
        raise ArgumentError(
            f"{label} is damaged, or in none of these formats: {', '.join(FORMATS)}."
        ) from None
    except Exception as cause:  # Pillow's decoders raise many types for a damaged file.
        raise ArgumentError(f"{label} is damaged: {cause}") from None


def _size_error(label: str, problem: str) -> ArgumentError:
    return ArgumentError(
        f"{label} {problem}. An image must have from 1 to {MAX_PIXELS:,} pixels, and no side "
        f"over {MAX_SIDE:,}: resize it."
    )


def _upright_rgb(image: Image) -> Image:
    import PIL.Image

    image.load()  # A TIFF file is turned as it loads.
    # Pillow's exif_transpose also rewrites the other tags, and fails on any odd value among them.
    turn = _EXIF_TRANSPOSES.get(image.getexif().get(_ORIENTATION_TAG, 1))
    upright = image.transpose(PIL.Image.Transpose[turn]) if turn else image
    if upright.mode.startswith("I;16"):  # Pillow would clip these greys to white.
        upright = PIL.Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.has_transparency_data:
        page = PIL.Image.new("RGBA", upright.size, "white")
        upright = PIL.Image.alpha_composite(page, upright.convert("RGBA"))
    result = upright.convert("RGB")
    result.info.clear()  # With no metadata, loading the result again will not turn it again.
    return result


def preprocess(
    image: Image, settings: ImageSettings
) -> tuple[NDArray[np.float32], NDArray[np.int64], int]:
    """Resize an image, and cut it into patches for the vision encoder.

    Return `pixel_values`, `pixel_position_ids`, and the image's token count. Both arrays have a
    batch size of 1, and are padded to the patch count of the largest allowed image.
    """
    image = load_image(image)
    from PIL.Image import Resampling

    across, down = _token_grid(*image.size, settings)
    side, pooling = settings.patch_size, settings.pooling_kernel_size
    columns, rows = across * pooling, down * pooling
    pixels = np.asarray(image.resize((columns * side, rows * side), Resampling.BICUBIC))
    squares = pixels.reshape(rows, side, columns, side, 3).swapaxes(1, 2)
    patches = squares.reshape(rows * columns, -1)

    capacity = settings.max_soft_tokens * pooling**2
    values = np.zeros((1, capacity, patches.shape[1]), np.float32)
    values[0, : len(patches)] = patches / np.float32(255)
    positions = np.full((1, capacity, 2), -1, np.int64)
    y, x = np.divmod(np.arange(len(patches)), columns)
    positions[0, : len(patches)] = np.stack([x, y], axis=1)
    return values, positions, across * down


def _token_grid(width: int, height: int, settings: ImageSettings) -> tuple[int, int]:
    """Return the size to which an image is resized, as (columns, rows) of image tokens.

    This is the largest grid that keeps the image's aspect ratio and fits the token limit.
    """
    budget, side = settings.max_soft_tokens, settings.token_side_pixels
    # This is computed in floats and in this order, so that it rounds as transformers does.
    zoom = math.sqrt(budget * side**2 / (width * height))
    across, down = int(zoom * width / side), int(zoom * height / side)
    if not (across and down):
        length = min(max(width, height) // min(width, height), budget)
        across, down = (length, 1) if width > height else (1, length)
    # Shrink a grid that is longer than the encoder has positions for, where transformers would
    # fail. Published encoders have positions to spare.
    limit = settings.max_patches_per_side
    room = limit // settings.pooling_kernel_size if limit else budget
    longest = max(across, down)
    if longest > room:
        return max(across * room // longest, 1), max(down * room // longest, 1)
    return across, down
