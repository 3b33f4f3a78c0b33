"""From any form of prompt to checked token ids, with images encoded and placed."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.step import PlacedImage
from genloop.engine.generation import Rules
from genloop.sampling.options import Options
from genloop.text.messages import normalise, with_images
from genloop_models.errors import ArgumentError, ModelError, TooLongError
from genloop_models.media.images import ImageSettings, load_image, preprocess
from genloop_models.package.package import Package

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | NDArray[np.integer[Any]]

MAX_IMAGES = 64
_IMAGE_TOKENS = ("<|image|>", "<|image>", "<image|>")  # The placeholder, and what goes around it.


def token_ids(values: Any, vocab_size: int) -> list[int]:
    ids = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise ArgumentError(f"Token ids must be a sequence of whole numbers, not {values!r:.60}.")
    for index, value in enumerate(ids):
        is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not (is_whole and 0 <= value < vocab_size):
            raise ArgumentError(
                f"Token {index} is {value!r:.40}; ids are whole numbers from 0 to {vocab_size - 1}."
            )
    return [int(value) for value in ids]


def _holds_only_text(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and {type(item) for item in prompt} == {str}


class Prompter:
    def __init__(self, package: Package, rules: Rules) -> None:
        self._package, self._rules, self._engine = package, rules, rules.engine
        self._vocab_size = rules.engine.decoder.plan.vocab_size
        self._features: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()

    def encode(self, prompt: object, options: Options) -> tuple[list[int], list[PlacedImage]]:
        """Its length is not checked."""
        ids, images = self._tokenise(prompt, options)
        if not ids:
            raise ArgumentError("The prompt is empty.")
        return self.place_images(token_ids(ids, self._vocab_size), images)

    @property
    def image_id(self) -> int | None:
        return self._image_ids[0]

    def forget_images(self) -> None:
        self._features.clear()

    def require_fit(self, length: int, longest: int | None = None) -> None:
        context = self._engine.layout.context_length
        limit, whose = (
            (longest, "the limit is")
            if longest and longest < context
            else (context, "the model's context holds")
        )
        if length > limit:
            raise TooLongError(
                f"That makes {length:,} tokens, and {whose} {limit:,}. Shorten the prompt."
            )

    def place_images(
        self, ids: list[int], sources: Sequence[Any], offset: int = 0
    ) -> tuple[list[int], list[PlacedImage]]:
        """The ids have one placeholder per image, which is expanded, or already one per token."""
        placeholder, opener, closer = self._image_ids
        slots = [index for index, token in enumerate(ids) if token == placeholder]
        if not sources:
            has_run = not set(slots).isdisjoint(slot + 1 for slot in slots)
            if has_run and self._engine.decoder.has_vision:
                raise ArgumentError(
                    "The prompt has an image's placeholder tokens, but no images were given."
                )
            return ids, []
        self.require_vision(len(sources))
        encoded = [self._encode_image(source) for source in sources]
        sizes = [len(features) for features, _ in encoded]
        if len(slots) == len(sizes) != sum(sizes):
            ids = list(ids)
            for slot, size in reversed(list(zip(slots, sizes, strict=True))):
                ids[slot : slot + 1] = [
                    t for t in (opener, *[placeholder] * size, closer) if t is not None
                ]
            slots = [index for index, token in enumerate(ids) if token == placeholder]
        firsts = np.cumsum([0, *sizes]).tolist()
        if len(slots) != firsts[-1] or any(
            slots[first + size - 1] - slots[first] != size - 1
            for first, size in zip(firsts, sizes, strict=False)
        ):
            raise ArgumentError(
                f"The prompt has {len(slots)} image placeholders for {len(sizes)} images of "
                f"{firsts[-1]} tokens. It needs one per image, or one per image token."
            )
        return ids, [
            PlacedImage(offset + slots[f], *e) for f, e in zip(firsts, encoded, strict=False)
        ]

    def _tokenise(self, prompt: object, options: Options) -> tuple[list[int], Sequence[Any]]:
        is_messages = isinstance(prompt, list | tuple) and any(
            isinstance(m, Mapping) for m in prompt[:1]
        )
        if isinstance(prompt, Mapping | None) or _holds_only_text(prompt):
            raise ArgumentError(
                f"A prompt is a string, a list of messages or token ids, not {prompt!r:.60}. For "
                "several prompts, use generate_batch."
            )
        if not (is_messages or isinstance(prompt, str)):
            return token_ids(prompt, self._vocab_size), options.images
        codec = self._rules.require_codec("text prompts")
        if prompt == "" and not options.images:
            return [], ()
        if isinstance(prompt, str) and (options.raw or not (codec.template or options.tools)):
            return codec.encode_text(prompt), options.images
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, images = normalise(
            with_images(messages, options.images) if options.images else messages
        )
        self.require_vision(len(images))
        placeholder = codec.tokenizer.spelling(self.image_id or 0)
        rendering = list(options.tools), options.thinking, options.allow_special_tokens, placeholder
        return codec.encode_messages(messages, *rendering), images

    def require_vision(self, count: int) -> None:
        if count and not (self._engine.decoder.has_vision and self.image_id is not None):
            raise ArgumentError(
                "This model is a text-only package: it has no vision encoder to read images with."
            )
        if count > MAX_IMAGES:
            raise ArgumentError(f"The prompt has {count} images; the limit is {MAX_IMAGES}.")

    @cached_property
    def _image_ids(self) -> list[int | None]:
        declared, codec = (self._package.image_id, *self._package.image_bounds), self._rules.codec
        return [
            codec.tokenizer.id_of(spelling) if codec and id_ is None else id_
            for id_, spelling in zip(declared, _IMAGE_TOKENS, strict=True)
        ]

    @cached_property
    def _settings(self) -> ImageSettings:
        settings = ImageSettings.read(self._package.folder)
        return replace(
            settings, positions=settings.positions or self._engine.decoder.plan.patch_positions
        )

    def _encode_image(self, source: Any) -> tuple[NDArray[np.float32], bytes]:
        """A chat sends its images again with every turn, so their features are remembered."""
        if isinstance(source, PlacedImage):
            return source.features, source.digest
        count = None
        if isinstance(source, Mapping):
            if source.keys() != {"pixel_values", "pixel_position_ids"}:
                raise ArgumentError("A preprocessed image is pixel_values with pixel_position_ids.")
            pixels, positions = (
                np.asarray(source["pixel_values"]),
                np.asarray(source["pixel_position_ids"]),
            )
        else:
            pixels, positions, count = preprocess(load_image(source), self._settings)
        digest = hashlib.sha256(pixels.tobytes() + positions.tobytes()).digest()
        with self._engine.working("to encode an image"):
            if digest not in self._features:
                features = self._engine.decoder.encode_image(pixels, positions)
                if (
                    count not in (None, len(features))
                    or not 0 < len(features) <= self._settings.max_soft_tokens
                ):
                    raise ModelError(
                        f"The vision encoder gave {len(features)} rows for an image, which the "
                        f"image settings in {self._package.folder} do not allow for."
                    )
                self._features[digest] = features
                while len(self._features) > MAX_IMAGES:
                    self._features.popitem(last=False)
            self._features.move_to_end(digest)
            return self._features[digest], digest
