"""Encoding a prompt's images, and remembering the features of recent ones."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.decoder import Decoder
from genloop.decoder.media import Span
from genloop.engine.engine import Engine
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.media.images import ImageSettings, load_image, preprocess

MAX_IMAGES = 64


class ImageEncoder:
    """A chat sends its images again with every turn, so their features are kept by content."""

    def __init__(
        self, engine: Engine, decoder: Decoder, folder: Path, patch_positions: int | None
    ) -> None:
        self._engine = engine
        self._decoder = decoder
        self._folder = folder
        settings = ImageSettings.read(folder)  # Now, as the folder may be gone by the first image.
        self._settings = replace(settings, positions=settings.positions or patch_positions)
        self._features: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()

    def encode(self, source: Any) -> Span:
        """An image in any form that a prompt takes, as a span that starts at 0."""
        if isinstance(source, Span):
            return replace(source, start=0)
        pixels, positions, count = self._patches(source)
        digest = hashlib.sha256(pixels.tobytes() + positions.tobytes()).digest()
        with self._engine.working("to encode an image"):
            if digest not in self._features:
                features = self._decoder.encode_image(pixels, positions)
                self._check_count(len(features), count)
                self._features[digest] = features
                while len(self._features) > MAX_IMAGES:
                    self._features.popitem(last=False)
            self._features.move_to_end(digest)
            return Span("image", 0, self._features[digest], digest)

    def forget(self) -> None:
        self._features.clear()

    def _patches(self, source: Any) -> tuple[NDArray[Any], NDArray[Any], int | None]:
        """The encoder's two inputs, and the number of tokens that they should give, if known."""
        if not isinstance(source, Mapping):
            return preprocess(load_image(source), self._settings)
        if source.keys() != {"pixel_values", "pixel_position_ids"}:
            raise ArgumentError("A preprocessed image is pixel_values with pixel_position_ids.")
        return np.asarray(source["pixel_values"]), np.asarray(source["pixel_position_ids"]), None

    def _check_count(self, rows: int, expected: int | None) -> None:
        if expected not in (None, rows) or not 0 < rows <= self._settings.max_soft_tokens:
            raise ModelError(
                f"The vision encoder gave {rows} rows for an image, which the image settings in "
                f"{self._folder} do not allow for."
            )
