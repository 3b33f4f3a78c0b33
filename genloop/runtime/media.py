"""Encodes a prompt's images and audio clips, and caches recently computed features."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.decoder import Decoder
from genloop.decoder.inputs import MediaSpan
from genloop.engine.engine import Engine
from genloop.scheduler.workers import WorkerThreads
from genloop.text.messages import Media, Message, has_parts, normalise
from genloop_models.errors import ModelError
from genloop_models.media.audio import LogMel, RawFrames, read_audio_settings
from genloop_models.media.clips import load_clip
from genloop_models.media.images import ImageSettings, load_image
from genloop_models.media.sources import MediaProcessor
from genloop_models.package.media import ENCODER_FIELDS, MediaKind
from genloop_models.planning.plan import Plan

MAX_MEDIA_ITEMS = 64  # In one prompt, counting images and audio clips separately.
MEDIA_NOUNS: dict[MediaKind, str] = {"image": "image", "audio": "audio clip"}


def load_media(media: Media) -> Any:
    """Decode an image or an audio clip into memory, so that its file is no longer needed.

    The result is a PIL image, image patches or audio samples. A prompt accepts any of these in
    place of the file.
    """
    if media.kind == "audio":
        return load_clip(media.source)
    return media.source if isinstance(media.source, Mapping) else load_image(media.source)


def map_media(messages: list[Message], convert: Callable[[Media], Any]) -> list[Message]:
    """Return a copy of the messages, with each media source replaced by `convert(media)`."""
    remaining = iter(normalise(messages)[1])

    def part(item: Any) -> Any:
        if item["type"] == "text":
            return item
        media = next(remaining)
        return {"type": media.kind, media.kind: convert(media)}

    return [{**m, "content": [*map(part, m["content"])]} if has_parts(m) else m for m in messages]


def _content_key(source: Any) -> bytes:
    """Return a cache key for the content of an image or an audio clip.

    Bytes and `data:` URLs are hashed. Any other source, such as a path, could change later, so it
    gets the empty key b"" to mean "do not cache".
    """
    if isinstance(source, str) and source[:5].lower() == "data:":
        return b"url" + hashlib.sha256(source.encode(errors="replace")).digest()
    return hashlib.sha256(source).digest() if isinstance(source, bytes) else b""


class MediaEncoder:
    """Turns one kind of media, images or audio, into features with a model's encoder.

    A chat sends its media again with every turn, so recent features are cached by content.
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
        self._processor: MediaProcessor = read(folder, decoder.plan)
        self._features: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()
        # Maps a `_content_key` to a key of `_features`, so that a repeated file is not decoded.
        self._digests: OrderedDict[bytes, bytes] = OrderedDict()

    def min_tokens(self, source: Any) -> int:
        """Return a lower bound on the number of tokens that an image or an audio clip will take.

        The bound is cheap to compute, because it needs only the file's header, such as an image's
        width and height. It never waits for the encoder.
        """
        if isinstance(source, MediaSpan):
            return len(source.features)
        return self._processor.min_tokens(source)

    def encode(self, source: Any) -> MediaSpan:
        """Run the encoder on an image or an audio clip.

        `source` may have any form that a prompt accepts, such as a path or bytes. The returned span
        holds the features. Its `start` is 0 until the caller positions it in a prompt.
        """
        if isinstance(source, MediaSpan):
            return replace(source, start=0)
        key = _content_key(source)
        with suppress(KeyError):  # The source is new or was evicted, perhaps by another thread.
            digest = self._digests[key]
            self._features.move_to_end(digest)
            return MediaSpan(self._kind, 0, self._features[digest], digest)
        decoding = self._workers.submit(lambda: self._processor.encoder_inputs(source), "media")
        arrays, count = decoding.result()
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).digest()
        doing = f"to encode an {MEDIA_NOUNS[self._kind]}"
        with self._engine.locked(doing):
            if digest not in self._features:
                features = self._engine.call_with_oom_retry(
                    lambda: self._decoder.encode(self._kind, arrays), doing
                )
                self._check_num_rows(len(features), count)
                self._features[digest] = features
                while len(self._features) > MAX_MEDIA_ITEMS:
                    self._features.popitem(last=False)
            self._features.move_to_end(digest)
            if key:
                self._digests[key] = digest
                while len(self._digests) > MAX_MEDIA_ITEMS:
                    self._digests.popitem(last=False)
            return MediaSpan(self._kind, 0, self._features[digest], digest)

    def clear_cache(self) -> None:
        self._features.clear()

    def _check_num_rows(self, num_rows: int, expected: int | None) -> None:
        if expected not in (None, num_rows) or not 0 < num_rows <= self._processor.max_tokens:
            raise ModelError(
                f"The {ENCODER_FIELDS[self._kind]} encoder gave {num_rows} rows for an "
                f"{MEDIA_NOUNS[self._kind]}, which the {self._kind} settings in {self._folder} do "
                "not allow for."
            )


def image_settings(folder: Path, plan: Plan) -> ImageSettings:
    """Read a model's image preprocessing settings from `folder`.

    Missing settings are inferred from the vision encoder's graph, which `plan` describes.
    """
    settings = ImageSettings.read(folder)
    # The mobius exporter writes no settings for Gemma-4 12B, which has one large patch per token.
    is_unset = replace(settings, max_patches_per_side=None) == ImageSettings()
    side = math.isqrt(plan.patch_values // 3) if plan.patch_values else settings.patch_size
    if is_unset and side != settings.patch_size:
        settings = replace(settings, patch_size=side, pooling_kernel_size=1)
    max_per_side = settings.max_patches_per_side or plan.patch_positions
    return replace(settings, max_patches_per_side=max_per_side)


def audio_settings(folder: Path, plan: Plan) -> LogMel | RawFrames:
    """Read a model's audio preprocessing settings from `folder`.

    The defaults depend on the audio encoder's graph, which `plan` describes.
    """
    # The mobius exporter writes no settings for Gemma-4 12B, which its wider frames identify.
    size = plan.frame_values or LogMel.feature_size
    return read_audio_settings(folder, LogMel() if size == LogMel.feature_size else RawFrames(size))
