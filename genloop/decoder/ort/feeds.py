"""Computes the small inputs of a decoder's ONNX graph, such as position ids and attention masks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from genloop.decoder.floats import to_storage_dtype
from genloop.decoder.inputs import ForwardBatch
from genloop_kv import GroupView, SequenceCache
from genloop_models.planning.plan import Feed

# Inputs with these roles depend only on a step's shape, so a binding fills them once. A step with
# media is the exception, and gets a binding to itself.
CONSTANT_ROLES = (
    "logit_rows",
    "row_numbers",
    "token_numbers",
    "repeated_tokens",
    "image_features",
    "feature_rows",
)


def compute_feed(
    feed: Feed, step: ForwardBatch, views: Sequence[GroupView], is_replayed: bool
) -> ArrayLike:
    """Return the value of one ONNX graph input, such as the position ids, for this step.

    `feed` describes the input, and `views` describes the KV cache buffers. Set `is_replayed` if the
    step will be captured and replayed as a GPU graph.
    """
    (batch_size, num_new), length = step.tokens.shape, step.caches[0].length
    # Small values are plain lists: NumPy is slow after a step, when the CPU's caches are cold.
    match feed.role:
        case "input_ids":
            return step.tokens
        case "target_hidden":
            assert step.target_hidden is not None
            return step.target_hidden[None]
        case "last_row":
            return [cache.num_rows(feed.group) + num_new - 1 for cache in step.caches]
        case "last_wanted_row":
            last_wanted = num_new - 1 - step.padding_added
            return [cache.num_rows(feed.group) + last_wanted for cache in step.caches]
        case "row_count" if is_replayed:
            # This input is the total sequence length, which a replay may keep at its captured
            # value. The buffer's capacity is large enough for every later step.
            return [views[feed.group].present_rows]
        case "row_count":
            return [max([cache.num_rows(feed.group) for cache in step.caches]) + num_new]
        case "position_ids":
            positions = [list(_position_ids(feed, step, cache)) for cache in step.caches]
            # Qwen has separate ids for time, height and width. For text, the three are equal.
            return [positions] * feed.shape[0] if len(feed.shape) == 3 else positions
        case "first_new_row":
            return [cache.num_rows(feed.group) for cache in step.caches]
        case "new_cells":
            cells = np.empty((batch_size, num_new, feed.shape[2], 3), np.int64)
            cells[..., 0] = np.arange(batch_size)[:, None, None]
            cells[..., 1] = np.arange(feed.shape[2])
            cells[..., 2] = _new_rows(feed, step)
            return cells
        case "first_visible" | "last_visible":
            return _attention_bounds(feed, step)
        case "attention_mask":
            width = feed.shape[-1] if feed.shape and feed.shape[-1] > 0 else length + num_new
            mask = np.zeros((1, width), np.int8)
            mask[:, : length + num_new] = 1
            return mask
        case "logit_rows":
            return np.arange(num_new - step.num_logits, num_new) - step.padding_added
        case "row_numbers":
            return np.arange(views[feed.group].present_rows)
        case "token_numbers":
            return np.arange(batch_size * num_new).reshape(batch_size, num_new)
        case "repeated_tokens":
            count = batch_size * num_new
            return np.resize(np.arange(count), max(views[feed.group].present_rows, count))
        case "image_features":
            features = [np.zeros((1, feed.shape[1])), *(span.features for span in step.media)]
            return to_storage_dtype(np.concatenate(features), feed.dtype)
        case "feature_rows":
            has_features = np.zeros((batch_size, num_new), bool)
            for span in step.media:
                has_features[0, span.start - length : span.end - length] = True
            return np.where(has_features, has_features.cumsum(axis=1), 0)
    single = {
        "num_logits_to_keep": step.num_logits,
        "keep_all_logits": 0,
        "use_cache_branch": length > 0,
        "write_indices": length,
        "nonpad_kv_seqlen": length + num_new,
        # It is negative with padding or a draft, which must not count towards the length.
        "tokens_to_come": step.sequence_length - length - num_new,
    }
    return np.full((1,) * len(feed.shape), single[feed.role])


def _position_ids(feed: Feed, step: ForwardBatch, cache: SequenceCache) -> range:
    """Return the position ids of the step's tokens, for the sequence that owns `cache`.

    A LongRoPE model has one RoPE table for short sequences, and a second stored after it for long
    ones. Once the sequence is longer than `feed.rope_threshold`, that threshold is added to every
    id, which selects the second table.
    """
    first, num_new = cache.length, step.tokens.shape[1]
    if feed.rope_threshold and max(step.sequence_length, first + num_new) > feed.rope_threshold:
        first += feed.rope_threshold
    return range(first, first + num_new)


def _new_rows(feed: Feed, step: ForwardBatch, offset: int = 0) -> list[list[list[int]]]:
    """Return each new token's index in the KV cache, plus `offset`, shaped [batch, tokens, 1]."""
    firsts = (cache.num_rows(feed.group) + offset for cache in step.caches)
    return [[[row] for row in range(first, first + step.tokens.shape[1])] for first in firsts]


def _attention_bounds(feed: Feed, step: ForwardBatch) -> list[list[list[int]]]:
    """Return the first or last KV cache index that each new token may attend to.

    For example, with a window of 4, the token at index 10 attends to indices 7 to 10. The result is
    7 for an input whose `feed.role` is "first_visible", and 10 for "last_visible". Its shape is
    [batch, new tokens, 1].
    """
    edge, cache = _new_rows(feed, step, 1 - (feed.window or 1)), step.caches[0]
    for image in step.images:
        first = image.start - cache.length + cache.num_rows(feed.group)
        for cell in edge[0][image.start - cache.length : image.end - cache.length]:
            if feed.role == "last_visible" and feed.images != "causal":
                cell[0] = first + len(image.features) - 1
            elif feed.images == "whole":
                cell[0] = min(cell[0], first)
    return edge
