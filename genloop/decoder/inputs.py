"""What one forward call is asked to do, and the graph inputs that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop.decoder.floats import stored_as
from genloop.decoder.media import Span
from genloop_kv import Cache, View
from genloop_models.planning.plan import Feed


class Guess(NamedTuple):
    """How the host will choose the token after a step, so that a device can guess it and go on."""

    temperature: float  # 0 is greedy.
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    penalties: bytes  # Pairs of an int32 id and a float32 amount. A token's amounts add up.
    uniforms: ArrayLike  # The random numbers that the host will use next.


def pending_draft(count: int) -> range:
    """Placeholders for tokens that the step's own device is to draft with the model's assistant."""
    return range(-1, -1 - count, -1)


def is_pending(draft: Sequence[int]) -> bool:
    return bool(draft) and draft[0] < 0


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens and caches of one forward call: any tokens for one cache, or as many for several.

    The caches have room reserved. Several take one token each, unless they are all empty. For
    onnxruntime, they lie in the first slots of one block, in this order.
    """

    caches: Sequence[Cache]
    tokens: NDArray[np.int64]  # [caches, new tokens]
    num_logits: int  # Logits are returned for this many of the last tokens.
    media: Sequence[Span] = ()  # The spans that lie within the tokens.
    padding: int = 0  # Filler tokens still to be added after them. The caches have room for these.
    trailing: int = 0  # Filler tokens that were added, and for which no logits are wanted.
    # For an MTP head, a row for each token. For a pending draft, the row that it starts from.
    target_hidden: NDArray[Any] | None = None
    sequence_length: int = 0  # Of the whole sequence, of which this step may be only a chunk.
    guesses: Sequence[Guess] = ()  # One for each cache lets a device start on what follows.

    @property
    def images(self) -> list[Span]:
        return [span for span in self.media if span.kind == "image"]


# These depend only on a step's shape, so a binding fills them once. A step with media is the
# exception, and gets a binding to itself.
CONSTANT_ROLES = (
    "logit_rows",
    "row_numbers",
    "token_numbers",
    "repeated_tokens",
    "image_features",
    "feature_rows",
)


def fill(feed: Feed, step: ForwardBatch, views: Sequence[View], frozen: bool) -> ArrayLike:
    """An input's value. `frozen` says that values read on the host must suit later steps too.

    Small values are plain lists, because NumPy calls are slow just after a model has run, when the
    processor's caches are cold.
    """
    (batch, new), length = step.tokens.shape, step.caches[0].length
    match feed.role:
        case "input_ids":
            return step.tokens
        case "target_hidden":
            assert step.target_hidden is not None
            return step.target_hidden[None]
        case "last_row":
            return [cache.rows(feed.group) + new - 1 for cache in step.caches]
        case "last_wanted_row":
            return [cache.rows(feed.group) + new - 1 - step.trailing for cache in step.caches]
        case "row_count" if frozen:
            return [views[feed.group].present_rows]
        case "row_count":
            return [max([cache.rows(feed.group) for cache in step.caches]) + new]
        case "position_ids":
            positions = [list(_positions(feed, step, cache)) for cache in step.caches]
            # Qwen's have a row each for time, height and width. For text, those are equal.
            return [positions] * feed.shape[0] if len(feed.shape) == 3 else positions
        case "first_new_row":
            return [cache.rows(feed.group) for cache in step.caches]
        case "new_cells":
            cells = np.empty((batch, new, feed.shape[2], 3), np.int64)
            cells[..., 0] = np.arange(batch)[:, None, None]
            cells[..., 1] = np.arange(feed.shape[2])
            cells[..., 2] = _new_rows(feed, step)
            return cells
        case "first_visible" | "last_visible":
            return _visible_edge(feed, step)
        case "attention_mask":
            width = feed.shape[-1] if feed.shape and feed.shape[-1] > 0 else length + new
            mask = np.zeros((1, width), np.int8)
            mask[:, : length + new] = 1
            return mask
        case "logit_rows":
            return np.arange(new - step.num_logits, new) - step.trailing
        case "row_numbers":
            return np.arange(views[feed.group].present_rows)
        case "token_numbers":
            return np.arange(batch * new).reshape(batch, new)
        case "repeated_tokens":
            return np.resize(
                np.arange(batch * new), max(views[feed.group].present_rows, batch * new)
            )
        case "image_features":
            features = [np.zeros((1, feed.shape[1])), *(span.features for span in step.media)]
            return stored_as(np.concatenate(features), feed.dtype)
        case "feature_rows":
            has_features = np.zeros((batch, new), bool)
            for span in step.media:
                has_features[0, span.start - length : span.end - length] = True
            return np.where(has_features, has_features.cumsum(axis=1), 0)
    single = {
        "num_logits_to_keep": step.num_logits,
        "keep_all_logits": 0,
        "use_cache_branch": length > 0,
        "write_indices": length,
        "nonpad_kv_seqlen": length + new,
        # It is negative after filler or a draft, which must not count towards the length.
        "tokens_to_come": step.sequence_length - length - new,
    }
    return np.full((1,) * len(feed.shape), single[feed.role])


def _positions(feed: Feed, step: ForwardBatch, cache: Cache) -> range:
    first, new = cache.length, step.tokens.shape[1]
    if feed.rope_threshold and max(step.sequence_length, first + new) > feed.rope_threshold:
        first += feed.rope_threshold
    return range(first, first + new)


def _new_rows(feed: Feed, step: ForwardBatch, offset: int = 0) -> list[list[list[int]]]:
    """[batch, new, 1]: the buffer row of each new token."""
    firsts = (cache.rows(feed.group) + offset for cache in step.caches)
    return [[[row] for row in range(first, first + step.tokens.shape[1])] for first in firsts]


def _visible_edge(feed: Feed, step: ForwardBatch) -> list[list[list[int]]]:
    edge, cache = _new_rows(feed, step, 1 - (feed.window or 1)), step.caches[0]
    for image in step.images:
        first = image.start - cache.length + cache.rows(feed.group)
        for cell in edge[0][image.start - cache.length : image.end - cache.length]:
            if feed.role == "last_visible" and feed.images != "causal":
                cell[0] = first + len(image.features) - 1
            elif feed.images == "whole":
                cell[0] = min(cell[0], first)
    return edge
