"""The input of one forward call: its tokens, caches, media and sampling settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop.kernels.structs import MAX_PASS_TOKENS
from genloop_kv import SequenceCache
from genloop_models.package.media import MediaKind

MAX_FUSED_STEP_TOKENS = 2 * MAX_PASS_TOKENS  # For longer steps, onnxruntime's matmuls are as quick.


@dataclass(frozen=True)
class MediaSpan:
    """One image or audio clip within a token sequence.

    The span covers a run of placeholder tokens. Its `features` come from an encoder, and replace
    the embeddings of those tokens.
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
        """Whether the span must be prefilled within a single chunk.

        True for an image, because its tokens may attend to later tokens of the same image.
        """
        return self.kind == "image"

    def intersect(self, start: int, end: int) -> "MediaSpan":
        """Return the part of the span that lies between these two positions."""
        first = max(start, self.start)
        rows = self.features[first - self.start : end - self.start]
        return replace(self, start=first, features=rows)


class GpuSamplingParams(NamedTuple):
    """A copy of a sequence's sampling settings and random numbers, for the GPU.

    The GPU uses the copy to guess which token the host will sample, and starts the next step early.
    A wrong guess only wastes that step.
    """

    temperature: float  # 0 is greedy.
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    penalties: bytes  # Pairs of an int32 id and a float32 amount. A token's amounts add up.
    uniforms: ArrayLike  # The random numbers that the host will use next.


def pending_draft(num_drafts: int) -> range:
    """Return the placeholder ids -1, -2, ... for `num_drafts` speculative tokens not yet drafted.

    Placeholders let the host queue drafting and verification together, without waiting for the
    draft in between. The GPU runs the draft model, replaces the placeholders with the drafted ids,
    and then runs the target model. `StepOutputs.input_ids` reports the drafted ids.
    """
    return range(-1, -1 - num_drafts, -1)


def is_pending_draft(draft: Sequence[int]) -> bool:
    """Return whether a speculative draft holds negative placeholder ids instead of real tokens.

    The GPU fills in the real tokens later, just before it verifies the draft.
    """
    return bool(draft) and draft[0] < 0


@dataclass(frozen=True)
class ForwardBatch:
    """The input of one forward call, with a KV cache and new tokens for each sequence.

    Several sequences can share a call in two ways: each decodes one token, or each prefills the
    same number of tokens into an empty cache. The caller must already have reserved room in the
    caches.

    On onnxruntime, a batch's caches must also share one allocation, with `caches[i]` at batch
    index i. `gather_batch` arranges that.
    """

    caches: Sequence[SequenceCache]
    tokens: NDArray[np.int64]  # [caches, new tokens]
    num_logits: int  # Logits are returned for this many of the last tokens.
    media: Sequence[MediaSpan] = ()  # The spans that lie within the tokens.
    padding_to_add: int = 0  # In tokens. The caches have room for them.
    padding_added: int = 0  # Padding tokens that were added, and for which no logits are wanted.
    # The target model's hidden states. An MTP head takes one for each token. A pending draft takes
    # the one from which the step's first token was chosen.
    target_hidden: NDArray[Any] | None = None
    sequence_length: int = 0  # The whole sequence's length. This step may be only a chunk of it.
    # Given settings for each cache, the GPU can start the next step before the host has sampled.
    gpu_sampling: Sequence[GpuSamplingParams] = ()

    @property
    def images(self) -> list[MediaSpan]:
        return [span for span in self.media if span.kind == "image"]
