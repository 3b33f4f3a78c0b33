"""What one forward call is asked to do, and the graph inputs that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop_kv import Cache, View
from genloop_models.plan import Feed


@dataclass(frozen=True)
class PlacedImage:
    start: int  # The position of its first token.
    features: NDArray[Any]  # One row per token.
    digest: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.features)


@dataclass(frozen=True)
class Step:
    """The caches have room reserved, and are the first slots of their blocks, in order."""

    caches: Sequence[Cache]
    tokens: NDArray[np.int64]  # [caches, new tokens]
    wanted: int  # Logits are returned for this many of the last tokens.
    images: Sequence[PlacedImage] = ()  # Those within the step, which then has one cache.


def fill(feed: Feed, step: Step, views: Sequence[View], frozen: bool) -> NDArray[Any]:
    """An input's value. `frozen` says that values read on the host must suit later steps too."""
    batch, new = step.tokens.shape
    length = step.caches[0].length
    values: NDArray[Any]
    match feed.role:
        case "input_ids":
            values = step.tokens
        case "position_ids":
            values = np.array([range(cache.length, cache.length + new) for cache in step.caches])
        case "attention_mask":
            width = feed.shape[-1] if feed.shape and feed.shape[-1] > 0 else length + new
            values = np.arange(width)[None] < length + new
        case "logit_rows":
            values = np.arange(new - step.wanted, new)
        case "last_row":
            values = np.array([cache.rows(feed.group) + new - 1 for cache in step.caches])
        case "row_count":
            in_use = max(cache.rows(feed.group) for cache in step.caches) + new
            values = np.array([views[feed.group].present_rows if frozen else in_use])
        case "row_numbers":
            values = np.arange(views[feed.group].present_rows, dtype=feed.dtype)
        case "new_cells":
            values = np.empty((batch, new, feed.shape[2], 3), np.int64)
            values[..., 0] = np.arange(batch)[:, None, None]
            values[..., 1] = np.arange(feed.shape[2])
            values[..., 2] = _new_rows(feed, step)
        case "first_visible" | "last_visible":
            values = _visible_edge(feed, step)
        case _:
            single = {
                "num_logits_to_keep": step.wanted,
                "use_cache_branch": length > 0,
                "write_indices": length,
                "nonpad_kv_seqlen": length + new,
            }
            values = np.full((1,) * len(feed.shape), single[feed.role])
    return values.astype(feed.dtype, copy=False)


def _new_rows(feed: Feed, step: Step) -> NDArray[np.int64]:
    """[batch, new, 1]: the buffer row of each new token."""
    firsts = (cache.rows(feed.group) for cache in step.caches)
    return np.array([range(first, first + step.tokens.shape[1]) for first in firsts])[..., None]


def _visible_edge(feed: Feed, step: Step) -> NDArray[np.int64]:
    rows, length = _new_rows(feed, step), step.caches[0].length
    edge = rows - (feed.window - 1) if feed.window else rows.copy()
    for image in step.images:
        inside = np.s_[0, image.start - length : image.end - length]
        if feed.role == "last_visible" and feed.images != "causal":
            edge[inside] = rows[inside][-1]
        elif feed.images == "whole":
            edge[inside] = np.minimum(edge[inside], rows[inside][0])
    return edge
