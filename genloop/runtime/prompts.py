"""Converts prompts to validated token ids, and encodes their images and audio."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.inputs import Span
from genloop.runtime.media import MAX_ITEMS, NOUNS, MediaEncoder
from genloop.sampling.options import Options
from genloop.scheduler.generation import GenerationConfig
from genloop.text.messages import Media, normalise, with_media, with_system
from genloop.text.templates.rendering import Rendering
from genloop_models.errors import ArgumentError, TooLongError
from genloop_models.package.media import ENCODERS, MediaKind, MediaTokens

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | NDArray[np.integer[Any]]

# Gemma-4's tokens, in the order of `MediaTokens`: the placeholder, then the begin and end tokens.
_SPELLINGS: dict[MediaKind, tuple[str, str, str]] = {
    "image": ("<|image|>", "<|image>", "<image|>"),
    "audio": ("<|audio|>", "<|audio>", "<audio|>"),
}


def token_ids(values: Any, vocab_size: int) -> list[int]:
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


def _holds_only_text(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and {type(item) for item in prompt} == {str}


class Prompter:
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
        options: Options,
        add_generation_prompt: bool = True,
        longest: int | None = None,
    ) -> tuple[list[int], list[Span]]:
        """Return a prompt's token ids, and a `Span` of encoder features for each image or clip.

        The ids may exceed the context length, so the caller should check them with `require_fit`.
        If `longest` is given, a prompt that clearly has more tokens than that is refused early.
        That rough check only counts given ids, tokenizes the start of a huge text, and reads the
        headers of media files.
        """
        ids, media = self._tokenise(prompt, options, add_generation_prompt, longest)
        if not ids:
            raise ArgumentError("The prompt is empty.")
        if media and longest:
            self.require_fit(self._least_length(ids, media), longest)
        return self.place_media(token_ids(ids, self._vocab_size), media)

    def placeholder(self, kind: MediaKind) -> int | None:
        """Return the id of the placeholder token for images or for audio.

        Return None if the model has no such token.
        """
        return self._tokens[kind].placeholder

    def takes(self, kind: MediaKind) -> bool:
        """Return whether the model can read this kind of media."""
        return kind in self._encoders and self.placeholder(kind) is not None

    def forget_media(self) -> None:
        for encoder in self._encoders.values():
            encoder.forget()

    def require_fit(self, length: int, longest: int | None = None) -> None:
        """Raise TooLongError if `length` tokens exceed the model's context length.

        If the caller gives a smaller limit in `longest`, that limit applies instead.
        """
        limit, whose = self._config.context_length, "the model's context holds"
        if longest and longest < limit:
            limit, whose = longest, "the limit is"
        if length > limit:
            raise TooLongError(
                f"That makes {length:,} tokens, and {whose} {limit:,}. Shorten the prompt."
            )

    def place_media(
        self, ids: list[int], media: Sequence[Media], offset: int = 0
    ) -> tuple[list[int], list[Span]]:
        """Encode a prompt's images and audio clips, and match them to their placeholder tokens.

        `ids` may have a single placeholder for each image or clip, or may already have a
        placeholder for each media token. Return the ids in the second form, and a `Span` with the
        position and features of each image or clip. `offset` is the position of `ids[0]` in the
        whole sequence.
        """
        self.require_encoders(media)
        encoded = {
            kind: [encoder.encode(item.source) for item in media if item.kind == kind]
            for kind, encoder in self._encoders.items()
        }
        for kind, spans in encoded.items():
            ids = self._expanded(ids, kind, [len(span.features) for span in spans])
        placed = [span for kind in encoded for span in self._located(ids, kind, encoded[kind])]
        placed.sort(key=lambda span: span.start)
        self.require_apart(placed)
        return ids, [replace(span, start=offset + span.start) for span in placed]

    def _least_length(self, ids: list[int], media: Sequence[Media]) -> int:
        """Return a lower bound on the prompt's length in tokens, including images and audio.

        The media files are not decoded.
        """
        self.require_encoders(media)
        placeholders = {self.placeholder(item.kind) for item in media}
        text = sum(token not in placeholders for token in ids)
        return text + sum(self._encoders[kind].least_tokens(source) for kind, source in media)

    def _positions(self, ids: list[int], kind: MediaKind) -> list[int]:
        placeholder = self.placeholder(kind)
        return [index for index, token in enumerate(ids) if token == placeholder]

    def _expanded(self, ids: list[int], kind: MediaKind, sizes: list[int]) -> list[int]:
        """Expand the single placeholder of each image or clip to one placeholder per media token.

        `sizes` has the number of tokens for each image or clip. If `ids` is already expanded, it is
        returned unchanged.
        """
        if not sizes or len(positions := self._positions(ids, kind)) != len(sizes):
            return ids
        placeholder, opener, closer = self._tokens[kind]
        ids = list(ids)
        for position, size in reversed(list(zip(positions, sizes, strict=True))):
            # With a size of 1, only the end token shows whether the placeholder is expanded.
            if size > 1 or ids[position + 1 : position + 2] != [closer]:
                run = (opener, *[placeholder] * size, closer)
                ids[position : position + 1] = [token for token in run if token is not None]
        return ids

    def _located(self, ids: list[int], kind: MediaKind, spans: list[Span]) -> list[Span]:
        """Find the position of each encoded image or clip in `ids`.

        Return copies of `spans`, with `start` set to the index of the span's first placeholder
        token.
        """
        positions, noun = self._positions(ids, kind), NOUNS[kind]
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
        self, prompt: object, options: Options, add_generation_prompt: bool, longest: int | None
    ) -> tuple[list[int], Sequence[Media]]:
        is_messages = isinstance(prompt, list | tuple) and any(
            isinstance(m, Mapping) for m in prompt[:1]
        )
        if isinstance(prompt, Mapping | None) or _holds_only_text(prompt):
            raise ArgumentError(
                f"A prompt is a string, a list of messages or token ids, not {prompt!r:.60}. For "
                "several prompts, use generate_batch."
            )
        if not (is_messages or isinstance(prompt, str)):
            if options.system:
                raise ArgumentError("system goes with a string or messages, not with token ids.")
            if longest and isinstance(prompt, list | tuple):
                self.require_fit(len(prompt), longest)
            return token_ids(prompt, self._vocab_size), options.media
        codec = self._config.require_codec("text prompts")
        if prompt == "" and not options.media:
            return [], ()
        needs_template = codec.template or options.tools or options.system
        if isinstance(prompt, str) and (options.raw or not needs_template):
            if longest:
                codec.require_few_tokens(prompt)
            return codec.encode_text(prompt), options.media
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, media = normalise(with_media(messages, options.media))
        messages = with_system(messages, options.system)
        self.require_encoders(media)
        if longest:
            codec.require_few_tokens(str([messages, options.tools, options.chat_template_kwargs]))
        spell = codec.tokenizer.spelling
        rendering = Rendering(
            tools=list(options.tool_use.declared),
            thinking=options.thinking,
            allow_special_tokens=options.allow_special_tokens,
            placeholders={kind: spell(self.placeholder(kind) or 0) for kind in self._encoders},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=options.chat_template_kwargs,
        )
        return codec.encode_messages(messages, rendering), media

    def require_apart(self, spans: Sequence[Span]) -> None:
        """Raise ArgumentError if the model would mistake two adjacent images for one image.

        That happens if image attention is bidirectional and no token separates the images.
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

        A prompt with more than `MAX_ITEMS` images, or more than `MAX_ITEMS` clips, is refused too.
        """
        for kind, noun in NOUNS.items():
            count = sum(item.kind == kind for item in media)
            if count and not self.takes(kind):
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
                    f"{what} has no {ENCODERS[kind]} encoder to read {noun}s with. {advice}"
                )
            if count > MAX_ITEMS:
                raise TooLongError(f"The prompt has {count} {noun}s; the limit is {MAX_ITEMS}.")

    @cached_property
    def _tokens(self) -> dict[MediaKind, MediaTokens]:
        """The ids of the placeholder, begin and end tokens for each kind of media.

        Ids that the model's configuration does not declare are looked up in the tokenizer.
        """
        codec = self._config.codec

        def found(declared: int | None, spelling: str) -> int | None:
            return codec.tokenizer.id_of(spelling) if codec and declared is None else declared

        return {
            kind: MediaTokens(*map(found, self._declared_tokens[kind], spellings))
            for kind, spellings in _SPELLINGS.items()
        }
