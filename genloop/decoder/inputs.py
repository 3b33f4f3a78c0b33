"""The input of one forward call: its tokens, caches, media and sampling settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop.kernels.records import MOST_TOKENS
from genloop_kv import Cache
from genloop_models.package.media import MediaKind

LONGEST_FUSED_STEP = 2 * MOST_TOKENS  # For longer steps, onnxruntime's matmuls are as quick.


@dataclass(frozen=True)
class Span:
    """An image or audio clip in a sequence: its placeholder tokens' position, and its features.

    The features come from an encoder, and replace the placeholders' embeddings.
    """

    kind: MediaKind
    start: int  # The position of its first token.
    features: NDArray[Any]  # One row for each token.
    digest: bytes  # A hash of the encoder's input, since equal token ids can hide other content.

    @property
    def end(self) -> int:
        return self.start + len(self.features)

    @property
    def is_indivisible(self) -> bool:
        """Return whether the span must be computed in one step.

        That is true of an image, because its tokens all attend to each other.
        """
        return self.kind == "image"

    def within(self, start: int, end: int) -> "Span":
        """Return the part of the span that lies between these two positions."""
        first = max(start, self.start)
        rows = self.features[first - self.start : end - self.start]
        return replace(self, start=first, features=rows)


class Guess(NamedTuple):
    """The sampling settings that let the GPU guess the next token and start its step early."""

    temperature: float  # 0 is greedy.
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    penalties: bytes  # Pairs of an int32 id and a float32 amount. A token's amounts add up.
    uniforms: ArrayLike  # The random numbers that the host will use next.


def pending_draft(count: int) -> range:
    """Return placeholder ids for `count` tokens that the assistant will draft within the step.

    They are -1, -2 and so on. The step's result has the real tokens.
    """
    return range(-1, -1 - count, -1)


def is_pending(draft: Sequence[int]) -> bool:
    """Return whether a draft consists of the placeholders that `pending_draft` gives."""
    return bool(draft) and draft[0] < 0


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens and caches of one forward call. Every cache gets the same number of tokens.

    The caller has already reserved room in the caches. If there are several caches, each gets one
    token, unless all of them are empty. For onnxruntime, the caches must occupy the first slots of
    one block, in the order listed.
    """

    caches: Sequence[Cache]
    tokens: NDArray[np.int64]  # [caches, new tokens]
    num_logits: int  # Logits are returned for this many of the last tokens.
    media: Sequence[Span] = ()  # The spans that lie within the tokens.
    padding: int = 0  # Padding tokens that are still to be added. The caches have room for them.
    trailing: int = 0  # Padding tokens that were added, and for which no logits are wanted.
    # The target model's hidden states. An MTP head takes one for each token. A pending draft takes
    # the one from which the step's first token was chosen.
    target_hidden: NDArray[Any] | None = None
    sequence_length: int = 0  # The whole sequence's length. This step may be only a chunk of it.
    guesses: Sequence[Guess] = ()  # With one for each cache, the device can run ahead.

    @property
    def images(self) -> list[Span]:
        return [span for span in self.media if span.kind == "image"]
