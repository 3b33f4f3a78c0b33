"""From any form of prompt to checked token ids, with images encoded and placed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.api.images import MAX_IMAGES, ImageEncoder
from genloop.decoder.media import Span
from genloop.engine.generation import GenerationConfig
from genloop.sampling.options import Options
from genloop.text.messages import normalise, with_images
from genloop.text.rendering import Rendering
from genloop_models.errors import ArgumentError, TooLongError

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | NDArray[np.integer[Any]]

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
    """Turns the prompts of one model into token ids, and the spans of their images."""

    def __init__(
        self,
        config: GenerationConfig,
        images: ImageEncoder | None,
        image_id: int | None,
        image_bounds: Sequence[int | None],
        bidirectional_images: bool,
    ) -> None:
        """The image token ids are those that the package declares, and None where it does not."""
        self._config = config
        self._vocab_size = config.vocab_size
        self._images = images
        self._bidirectional_images = bidirectional_images
        self._declared_image_ids = (image_id, *image_bounds)

    def encode(
        self, prompt: object, options: Options, add_generation_prompt: bool = True
    ) -> tuple[list[int], list[Span]]:
        """The ids may be more than the context holds: `require_fit` checks that."""
        ids, images = self._tokenise(prompt, options, add_generation_prompt)
        if not ids:
            raise ArgumentError("The prompt is empty.")
        return self.place_images(token_ids(ids, self._vocab_size), images)

    @property
    def image_id(self) -> int | None:
        return self._image_ids[0]

    def forget_images(self) -> None:
        if self._images:
            self._images.forget()

    def require_fit(self, length: int, longest: int | None = None) -> None:
        """Refuse a length beyond the model's context, or beyond the caller's own limit."""
        limit, whose = self._config.context_length, "the model's context holds"
        if longest and longest < limit:
            limit, whose = longest, "the limit is"
        if length > limit:
            raise TooLongError(
                f"That makes {length:,} tokens, and {whose} {limit:,}. Shorten the prompt."
            )

    def place_images(
        self, ids: list[int], sources: Sequence[Any], offset: int = 0
    ) -> tuple[list[int], list[Span]]:
        """The ids with a placeholder for every image token, and the images' spans.

        The ids that are given may have one placeholder for each image, or already one for each of
        its tokens. `offset` is the position of the first id.
        """
        placeholder, opener, closer = self._image_ids
        slots = [index for index, token in enumerate(ids) if token == placeholder]
        if not sources:
            has_run = not set(slots).isdisjoint(slot + 1 for slot in slots)
            if has_run and self._images:
                raise ArgumentError(
                    "The prompt has an image's placeholder tokens, but no images were given."
                )
            return ids, []
        self.require_vision(len(sources))
        assert self._images is not None
        encoded = [self._images.encode(source) for source in sources]
        sizes = [len(span.features) for span in encoded]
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
        if any(slots[first] == slots[first - 1] + 1 for first in firsts[1:-1]):
            self.require_apart()
        starts = (offset + slots[first] for first in firsts[:-1])
        return ids, [replace(span, start=at) for span, at in zip(encoded, starts, strict=True)]

    def _tokenise(
        self, prompt: object, options: Options, add_generation_prompt: bool
    ) -> tuple[list[int], Sequence[Any]]:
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
        codec = self._config.require_codec("text prompts")
        if prompt == "" and not options.images:
            return [], ()
        if isinstance(prompt, str) and (options.raw or not (codec.template or options.tools)):
            return codec.encode_text(prompt), options.images
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, images = normalise(
            with_images(messages, options.images) if options.images else messages
        )
        self.require_vision(len(images))
        rendering = Rendering(
            tools=list(options.tool_use.declared),
            thinking=options.thinking,
            allow_special_tokens=options.allow_special_tokens,
            image_token=codec.tokenizer.spelling(self.image_id or 0),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=options.chat_template_kwargs,
        )
        return codec.encode_messages(messages, rendering), images

    def require_apart(self) -> None:
        """Refuse two images with no token between them, if the model would see them as one."""
        if self._bidirectional_images:
            raise ArgumentError(
                "Two images' placeholder tokens are side by side, and this model would take them "
                "for one image. Put each run between its own begin and end tokens, or give one "
                "placeholder for each image."
            )

    def require_vision(self, count: int) -> None:
        if count and not (self._images and self.image_id is not None):
            raise ArgumentError(
                "This model is a text-only package: it has no vision encoder to read images with."
            )
        if count > MAX_IMAGES:
            raise TooLongError(f"The prompt has {count} images; the limit is {MAX_IMAGES}.")

    @cached_property
    def _image_ids(self) -> list[int | None]:
        declared, codec = self._declared_image_ids, self._config.codec
        return [
            codec.tokenizer.id_of(spelling) if codec and id_ is None else id_
            for id_, spelling in zip(declared, _IMAGE_TOKENS, strict=True)
        ]
