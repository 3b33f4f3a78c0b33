"""Encoding a prompt's images and audio clips, and remembering the features of recent ones."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.decoder import Decoder
from genloop.decoder.media import Span
from genloop.engine.engine import Engine
from genloop.engine.workers import WorkerThreads
from genloop.text.messages import Media
from genloop_models.errors import ModelError
from genloop_models.media.audio import LogMel, RawFrames, read_audio_settings
from genloop_models.media.clips import load_clip
from genloop_models.media.images import ImageSettings, load_image
from genloop_models.media.processor import Processor
from genloop_models.package.media import ENCODERS, MediaKind
from genloop_models.planning.plan import Plan

MAX_ITEMS = 64  # Of each kind, in one prompt.
NOUNS: dict[MediaKind, str] = {"image": "image", "audio": "audio clip"}


def load_media(media: Media) -> Any:
    """The decoded picture or samples, which no longer depend on a file and can be given again."""
    if media.kind == "audio":
        return load_clip(media.source)
    return media.source if isinstance(media.source, Mapping) else load_image(media.source)


def _content_key(source: Any) -> bytes:
    """A hash of a file's bytes or of a `data:` URL. Empty for a source that may change."""
    if isinstance(source, str) and source[:5].lower() == "data:":
        return b"url" + hashlib.sha256(source.encode(errors="replace")).digest()
    return hashlib.sha256(source).digest() if isinstance(source, bytes) else b""


class MediaEncoder:
    """Encodes one kind of media for one model.

    A chat sends its media again with every turn, so their features are kept by content.
    """

    def __init__(
        self,
        kind: MediaKind,
        engine: Engine,
        decoder: Decoder,
        workers: WorkerThreads,
        folder: Path,
    ) -> None:
        self._kind = kind
        self._engine = engine
        self._decoder = decoder
        self._workers = workers
        self._folder = folder
        # The settings are read now, as the folder may be gone by the first use.
        read = audio_settings if kind == "audio" else image_settings
        self._processor: Processor = read(folder, decoder.plan)
        self._features: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()
        # By `_content_key`, so that a file that is sent again is not even decoded.
        self._digests: OrderedDict[bytes, bytes] = OrderedDict()

    def least_tokens(self, source: Any) -> int:
        """By the source's header alone. This decodes nothing, and takes no lock."""
        if isinstance(source, Span):
            return len(source.features)
        return self._processor.least_tokens(source)

    def encode(self, source: Any) -> Span:
        """A source in any form that a prompt takes, as a span that starts at 0."""
        if isinstance(source, Span):
            return replace(source, start=0)
        key = _content_key(source)
        with suppress(KeyError):  # It is new, or has been evicted, perhaps just now.
            digest = self._digests[key]
            self._features.move_to_end(digest)
            return Span(self._kind, 0, self._features[digest], digest)
        decoding = self._workers.submit(lambda: self._processor.encoder_inputs(source), "media")
        arrays, count = decoding.result()
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).digest()
        doing = f"to encode an {NOUNS[self._kind]}"
        with self._engine.working(doing):
            if digest not in self._features:
                features = self._engine.making_room(
                    lambda: self._decoder.encode(self._kind, arrays), doing
                )
                self._check_count(len(features), count)
                self._features[digest] = features
                while len(self._features) > MAX_ITEMS:
                    self._features.popitem(last=False)
            self._features.move_to_end(digest)
            if key:
                self._digests[key] = digest
                while len(self._digests) > MAX_ITEMS:
                    self._digests.popitem(last=False)
            return Span(self._kind, 0, self._features[digest], digest)

    def forget(self) -> None:
        self._features.clear()

    def _check_count(self, rows: int, expected: int | None) -> None:
        if expected not in (None, rows) or not 0 < rows <= self._processor.max_tokens:
            raise ModelError(
                f"The {ENCODERS[self._kind]} encoder gave {rows} rows for an {NOUNS[self._kind]}, "
                f"which the {self._kind} settings in {self._folder} do not allow for."
            )


def image_settings(folder: Path, plan: Plan) -> ImageSettings:
    settings = ImageSettings.read(folder)
    # mobius writes no settings for the 12B model, whose encoder takes one large patch per token.
    is_unset = replace(settings, positions=None) == ImageSettings()
    side = math.isqrt(plan.patch_values // 3) if plan.patch_values else settings.patch_size
    if is_unset and side != settings.patch_size:
        settings = replace(settings, patch_size=side, pooling_kernel_size=1)
    return replace(settings, positions=settings.positions or plan.patch_positions)


def audio_settings(folder: Path, plan: Plan) -> LogMel | RawFrames:
    # mobius writes none for the 12B model, which is known by its wider frames.
    size = plan.frame_values or LogMel.feature_size
    return read_audio_settings(folder, LogMel() if size == LogMel.feature_size else RawFrames(size))
