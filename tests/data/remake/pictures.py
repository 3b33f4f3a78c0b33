"""Small pictures of each kind, and what transformers' Gemma 4 image processors make of them."""

from pathlib import Path

import numpy as np
import transformers
from PIL import ExifTags, Image, ImageOps

SETTINGS = {"patch_size": 2, "pooling_kernel_size": 3, "max_soft_tokens": 70}
_TURN_RIGHT = 6


def _pattern(width: int, height: int) -> Image.Image:
    """Gradients, stripes and a corner mark, with transparency that varies."""
    y, x = np.mgrid[:height, :width]
    channels = [x * 255 // width, y * 255 // height, (x + 2 * y) // 5 % 2 * 255, (x * y) % 256]
    pixels = np.stack(channels, axis=-1).astype(np.uint8)
    pixels[: height // 4, : width // 4] = 255, 0, 0, 255
    return Image.fromarray(pixels)


def remake(output: Path) -> None:
    folder = output / "images"
    folder.mkdir(parents=True)
    _pattern(97, 61).convert("RGB").save(folder / "rgb.png")
    _pattern(23, 31).convert("L").save(folder / "grey.png")
    _pattern(64, 64).save(folder / "transparent.png")
    _pattern(50, 40).convert("RGB").quantize(16).save(folder / "palette.png", transparency=3)
    _pattern(400, 3).convert("RGB").save(folder / "strip.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _TURN_RIGHT
    _pattern(80, 48).convert("RGB").save(folder / "rotated.jpg", exif=exif)

    # The first resizes with Pillow, as genloop does; the others with torchvision.
    processors = {
        "pillow": transformers.Gemma4ImageProcessorPil(**SETTINGS),
        "torchvision": transformers.Gemma4ImageProcessor(**SETTINGS),
        "unified": transformers.Gemma4UnifiedImageProcessor(**SETTINGS),
    }
    arrays = {}
    for path in sorted(folder.iterdir()):
        # transformers turns a picture upright as it loads it, before any processor sees it.
        picture = ImageOps.exif_transpose(Image.open(path))
        for kind, processor in processors.items():
            if kind == "unified" and path.stem != "rgb":
                continue
            result = processor(picture, return_tensors="np")
            levels = result["pixel_values"] * 255
            assert np.abs(levels - levels.round()).max() < 1e-3  # So bytes lose nothing.
            key = f"{path.name}.{kind}"
            arrays[f"{key}.levels"] = levels.round().astype(np.uint8)
            arrays[f"{key}.positions"] = result["image_position_ids"].astype(np.int16)
            arrays[f"{key}.tokens"] = np.asarray(result["num_soft_tokens_per_image"][0])
    np.savez_compressed(folder / "expected.npz", **arrays)
    for kind in ("torchvision", "unified"):
        processors[kind].save_pretrained(folder / kind)
