"""Converts prompts to validated token ids, and encodes their images and audio."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.inputs import MediaSpan
from genloop.runtime.media import MAX_MEDIA_ITEMS, MEDIA_NOUNS, MediaEncoder
from genloop.sampling.options import RequestOptions
from genloop.scheduler.generation import GenerationConfig
from genloop.text.messages import Media, attach_media, normalise, prepend_system_prompt
from genloop.text.templates.rendering import RenderOptions
from genloop_models.errors import ArgumentError, TooLongError
from genloop_models.package.media import ENCODER_FIELDS, MediaKind, MediaTokens

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | NDArray[np.integer[Any]]

# Gemma-4's tokens, in the order of `MediaTokens`: the placeholder, then the begin and end tokens.
_MEDIA_TOKEN_STRINGS: dict[MediaKind, tuple[str, str, str]] = {
    "image": ("<|image|>", "<|image>", "<image|>"),
    "audio": ("<|audio|>", "<|audio>", "<audio|>"),
}


def checked_token_ids(values: Any, vocab_size: int) -> list[int]:
    """Convert a sequence or an array to a list of token ids, and check that each is valid."""
    ids = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise ArgumentError(f"Token ids must be a sequence of whole numbers, not {values!r:.60}.")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return list(ids)  # The usual case, which needs no loop in Python.
    for index, value in enumerate(ids):
        is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not (is_whole and 0 <= value < vocab_size):
            raise ArgumentError(
                f"Token {index} is {value!r:.40}; ids are whole numbers from 0 to {vocab_size - 1}."
            )
    return [int(value) for value in ids]


def _is_list_of_strings(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and {type(item) for item in prompt} == {str}


class PromptEncoder:
    """Converts prompts to token ids and encoded media, for one model."""

    def __init__(
        self,
        config: GenerationConfig,
        encoders: Mapping[MediaKind, MediaEncoder],
        declared_tokens: Mapping[MediaKind, MediaTokens],
        bidirectional_images: bool,
        family: str,
    ) -> None:
        self._family = family
        self._config = config
        self._vocab_size = config.vocab_size
        self._encoders = encoders
        self._declared_tokens = declared_tokens
        self._bidirectional_images = bidirectional_images

    def encode(
        self,
        prompt: object,
        options: RequestOptions,
        add_generation_prompt: bool = True,
        max_length: int | None = None,
    ) -> tuple[list[int], list[MediaSpan]]:
        """Tokenize a prompt, and run the encoders on its images and audio clips.

        Return the token ids, and each image's or clip's features with their position in the ids.

        If `max_length` (in tokens) is given, a clearly oversized prompt raises TooLongError before
        the costly work. The check is rough, so the caller must still check the number of ids.
        """
        ids, media = self._tokenise(prompt, options, add_generation_prompt, max_length)
        if not ids:
            raise ArgumentError("The prompt is empty.")
        if media and max_length:
            self.check_length(self._min_length(ids, media), max_length)
        return self.place_media(checked_token_ids(ids, self._vocab_size), media)

    def placeholder_id(self, kind: MediaKind) -> int | None:
        """Return the id of the placeholder token for images or for audio, if the model has one."""
        return self._media_tokens[kind].placeholder

    def supports_media(self, kind: MediaKind) -> bool:
        """Return whether the model can read this kind of media."""
        return kind in self._encoders and self.placeholder_id(kind) is not None

    def clear_media_cache(self) -> None:
        for encoder in self._encoders.values():
            encoder.clear_cache()

    def check_length(self, length: int, max_length: int | None = None) -> None:
        """Raise TooLongError if `length` tokens exceed the model's context length.

        If the caller gives a smaller limit in `max_length`, that limit applies instead.
        """
        limit, whose = self._config.context_length, "the model's context holds"
        if max_length and max_length < limit:
            limit, whose = max_length, "the limit is"
        if length > limit:
            raise TooLongError(
                f"That makes {length:,} tokens, and {whose} {limit:,}. Shorten the prompt."
            )

    def place_media(
        self, ids: list[int], media: Sequence[Media], offset: int = 0
    ) -> tuple[list[int], list[MediaSpan]]:
        """Encode a prompt's images and audio clips, and make room for their features in `ids`.

        Each image or clip is marked in `ids` by one placeholder token, which is expanded to one
        placeholder per feature vector. `ids` may also arrive already expanded.

        Return the expanded ids, and a `MediaSpan` (position and features) for each image or clip.
        Positions count from `offset`.
        """
        self.require_encoders(media)
        encoded = {
            kind: [encoder.encode(item.source) for item in media if item.kind == kind]
            for kind, encoder in self._encoders.items()
        }
        for kind, spans in encoded.items():
            ids = self._expand_placeholders(ids, kind, [len(span.features) for span in spans])
        placed = [span for kind in encoded for span in self._locate_spans(ids, kind, encoded[kind])]
        placed.sort(key=lambda span: span.start)
        self.require_separate_images(placed)
        return ids, [replace(span, start=offset + span.start) for span in placed]

    def _min_length(self, ids: list[int], media: Sequence[Media]) -> int:
        """Return a lower bound on the prompt's tokens, counting its media without decoding them."""
        self.require_encoders(media)
        placeholders = {self.placeholder_id(item.kind) for item in media}
        text = sum(token not in placeholders for token in ids)
        return text + sum(self._encoders[kind].min_tokens(source) for kind, source in media)

    def _placeholder_positions(self, ids: list[int], kind: MediaKind) -> list[int]:
        placeholder = self.placeholder_id(kind)
        return [index for index, token in enumerate(ids) if token == placeholder]

    def _expand_placeholders(
        self, ids: list[int], kind: MediaKind, token_counts: list[int]
    ) -> list[int]:
        """Repeat each image's or audio clip's placeholder token, once per token that it will take.

        With `token_counts=[3]`, `<image>` becomes `<begin> <image> <image> <image> <end>`, where
        the begin and end tokens appear only if the model has them. If `ids` is already expanded, it
        is returned unchanged.
        """
        if not token_counts:
            return ids
        if len(positions := self._placeholder_positions(ids, kind)) != len(token_counts):
            return ids
        placeholder, opener, closer = self._media_tokens[kind]
        ids = list(ids)
        for position, size in reversed(list(zip(positions, token_counts, strict=True))):
            # With a size of 1, only the end token shows whether the placeholder is expanded.
            if size > 1 or ids[position + 1 : position + 2] != [closer]:
                run = (opener, *[placeholder] * size, closer)
                ids[position : position + 1] = [token for token in run if token is not None]
        return ids

    def _locate_spans(
        self, ids: list[int], kind: MediaKind, spans: list[MediaSpan]
    ) -> list[MediaSpan]:
        """Find where each encoded image or audio clip belongs in the prompt `ids`.

        The first span belongs at the first run of placeholder tokens, and so on. Return copies of
        `spans`, with `start` set to those positions.
        """
        positions, noun = self._placeholder_positions(ids, kind), MEDIA_NOUNS[kind]
        if not spans:
            if any(first + 1 == second for first, second in pairwise(positions)):
                raise ArgumentError(
                    f"The prompt has an {noun}'s placeholder tokens, but no {noun}s were given."
                )
            return []
        bounds = [0, *accumulate(len(span.features) for span in spans)]
        if len(positions) != bounds[-1] or any(
            positions[stop - 1] - positions[first] != stop - 1 - first
            for first, stop in pairwise(bounds)
        ):
            raise ArgumentError(
                f"The prompt has {len(positions)} {kind} placeholders for {len(spans)} {noun}s of "
                f"{bounds[-1]} tokens. It needs one per {noun}, or one per {kind} token."
            )
        return [replace(span, start=positions[at]) for span, at in zip(spans, bounds, strict=False)]

    def _tokenise(
        self,
        prompt: object,
        options: RequestOptions,
        add_generation_prompt: bool,
        max_length: int | None,
    ) -> tuple[list[int], Sequence[Media]]:
        is_messages = isinstance(prompt, list | tuple) and any(
            isinstance(m, Mapping) for m in prompt[:1]
        )
        if isinstance(prompt, Mapping | None) or _is_list_of_strings(prompt):
            raise ArgumentError(
                f"A prompt is a string, a list of messages or token ids, not {prompt!r:.60}. For "
                "several prompts, use generate_batch."
            )
        if not (is_messages or isinstance(prompt, str)):
            if options.system:
                raise ArgumentError("system goes with a string or messages, not with token ids.")
            if max_length and isinstance(prompt, list | tuple):
                self.check_length(len(prompt), max_length)
            return checked_token_ids(prompt, self._vocab_size), options.media
        codec = self._config.require_codec("text prompts")
        if prompt == "" and not options.media:
            return [], ()
        needs_template = codec.template or options.tools or options.system
        if isinstance(prompt, str) and (options.raw or not needs_template):
            if max_length:
                codec.check_token_limit(prompt)
            return codec.encode_text(prompt), options.media
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, media = normalise(attach_media(messages, options.media))
        messages = prepend_system_prompt(messages, options.system)
        self.require_encoders(media)
        if max_length:
            codec.check_token_limit(str([messages, options.tools, options.chat_template_kwargs]))
        spell = codec.tokenizer.id_to_token
        rendering = RenderOptions(
            tools=list(options.tool_use.declared),
            thinking=options.thinking,
            allow_special_tokens=options.allow_special_tokens,
            placeholders={kind: spell(self.placeholder_id(kind) or 0) for kind in self._encoders},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=options.chat_template_kwargs,
        )
        return codec.encode_messages(messages, rendering), media

    def require_separate_images(self, spans: Sequence[MediaSpan]) -> None:
        """Raise ArgumentError if the model would mistake two adjacent images for one image.

        Some models let the tokens of an image attend to each other in both directions. They treat
        any unbroken run of image tokens as one image, so another token must separate two images.
        """
        images = (span for span in spans if span.kind == "image")
        if self._bidirectional_images and any(a.end == b.start for a, b in pairwise(images)):
            raise ArgumentError(
                "Two images' placeholder tokens are side by side, and this model would take them "
                "for one image. Put each run between its own begin and end tokens, or give one "
                "placeholder for each image."
            )

    def require_encoders(self, media: Sequence[Media]) -> None:
        """Check that the model has an encoder for each image and audio clip.

        A prompt with more than `MAX_MEDIA_ITEMS` of either kind is refused too.
        """
        for kind, noun in MEDIA_NOUNS.items():
            count = sum(item.kind == kind for item in media)
            if count and not self.supports_media(kind):
                if self._family and not self._family.startswith("gemma4"):
                    raise ArgumentError(
                        f"genloop reads {noun}s only with Gemma-4. Other models are text-only "
                        "here, even if they have an encoder."
                    )
                what = "This model" if self._encoders else "This model is a text-only package: it"
                advice = (
                    "If its checkpoint has one, load that, or convert it again. If its Hub "
                    "repository has one, `genloop pull` downloads it."
                )
                raise ArgumentError(
                    f"{what} has no {ENCODER_FIELDS[kind]} encoder to read {noun}s with. {advice}"
                )
            if count > MAX_MEDIA_ITEMS:
                raise TooLongError(
                    f"The prompt has {count} {noun}s; the limit is {MAX_MEDIA_ITEMS}."
                )

    @cached_property
    def _media_tokens(self) -> dict[MediaKind, MediaTokens]:
        """The ids of the placeholder, begin and end tokens for each kind of media.

        Ids that the model's configuration does not declare are looked up in the tokenizer.
        """
        codec = self._config.codec

        def resolve_id(declared: int | None, spelling: str) -> int | None:
            return codec.tokenizer.token_to_id(spelling) if codec and declared is None else declared

        return {
            kind: MediaTokens(*map(resolve_id, self._declared_tokens[kind], spellings))
            for kind, spellings in _MEDIA_TOKEN_STRINGS.items()
        }
