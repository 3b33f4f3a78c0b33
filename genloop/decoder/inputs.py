"""What one forward call is asked to do, and the graph inputs that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop.decoder.floats import stored_as
from genloop.decoder.media import Span
from genloop.decoder.prediction import Prediction, StepOutputs
from genloop.decoder.queued_draft import QueuedDraft
from genloop_kv import Cache, View
from genloop_models.planning.plan import Feed

Chooser = Callable[[Prediction], int | None]
# Takes a draft and the outputs of the step that verified it, and starts on the next draft.
DraftStarter = Callable[[Sequence[int], StepOutputs], None]
DraftPreparer = Callable[[Cache], DraftStarter | None]


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens and caches of one forward call: any tokens for one cache, or one for several.

    The caches have room reserved. Several lie in the first slots of one block, in this order.
    """

    caches: Sequence[Cache]
    tokens: NDArray[np.int64]  # [caches, new tokens]
    num_logits: int  # Logits are returned for this many of the last tokens.
    media: Sequence[Span] = ()  # The spans that lie within the tokens.
    padding: int = 0  # Filler tokens still to be added after them. The caches have room for these.
    trailing: int = 0  # Filler tokens that were added, and for which no logits are wanted.
    # For a step of one token: a function that chooses the next token from its prediction, or gives
    # None if there is to be no next step. A device that can start that step early calls it.
    choose: Chooser | None = None
    target_hidden: NDArray[Any] | None = None  # For an MTP head: [new tokens, hidden size].
    sequence_length: int = 0  # Of the whole sequence, of which this step may be only a chunk.
    queued_draft: QueuedDraft | None = None  # All but the first of `tokens`, which has zeros there.
    # For a step with a queued draft: called while the step runs, with the cache as it will be.
    prepare_draft: DraftPreparer | None = None

    @property
    def images(self) -> list[Span]:
        return [span for span in self.media if span.kind == "image"]

    def with_all_tokens(self) -> "ForwardBatch":
        """For a step that needs its tokens on the host. This waits for any queued draft."""
        if self.queued_draft is None:
            return self
        tokens = self.tokens.copy()
        tokens[0, 1:] = self.queued_draft.tokens()
        return replace(self, tokens=tokens, queued_draft=None)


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
    if feed.switch and max(step.sequence_length, first + new) > feed.switch:
        first += feed.switch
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
