"""Samples a token from logits, without ever sorting the whole vocabulary."""

from bisect import bisect_right
from itertools import accumulate
from math import exp

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.prediction import Logits, Prediction
from genloop.results import TokenLogprob
from genloop.sampling.options import RequestOptions

LONGEST_SHORTLIST_TOP_K = 256  # Above this, `draw_token` is quicker than `draw_from_shortlist`.
_FOLD_ROWS = 32  # `_prefilter_top_k` views the logits as a matrix of so many rows.
_NEGLIGIBLE_NATS = 40  # A token this many nats below the best is too rare ever to be drawn.
_LOWEST = np.finfo(np.float32).min


def _prefilter_top_k(logits: Logits, k: int) -> NDArray[np.intp]:
    """Cheaply narrow the vocabulary to a superset of the `k` largest finite logits.

    Return the token ids in ascending order.
    """
    columns = len(logits) // _FOLD_ROWS
    if k * 4 > columns:
        return np.arange(len(logits))
    # The best tokens lie in the columns with the best maxima, which one fast pass finds.
    maxima = logits[: columns * _FOLD_ROWS].reshape(_FOLD_ROWS, columns).max(axis=0)
    least = max(np.partition(maxima, -k)[-k], _LOWEST)
    rows = np.arange(0, columns * _FOLD_ROWS, columns)[:, None]
    ids: NDArray[np.intp] = ((maxima >= least).nonzero()[0] + rows).ravel()
    if len(logits) % _FOLD_ROWS:
        ids = np.concatenate([ids, np.arange(columns * _FOLD_ROWS, len(logits))])
    return ids[logits[ids] >= least]


def top_k_ids(logits: Logits, k: int) -> NDArray[np.intp]:
    """Return the ids of the `k` largest logits, sorted by id. Lower ids win a tie."""
    if len(logits) < k * 4 * _FOLD_ROWS:
        return _top_k_by_partition(logits, k)
    ids = _prefilter_top_k(logits, k)
    kept: NDArray[np.intp] = ids[_top_k_by_partition(logits[ids], k)]
    return kept


def _top_k_by_partition(logits: Logits, k: int) -> NDArray[np.intp]:
    """Return the ids of the `k` largest logits, sorted by id. Lower ids win a tie."""
    if len(logits) <= k:
        return np.arange(len(logits))
    least = np.partition(logits, -k)[-k]
    is_kept = logits >= least
    if extra := np.count_nonzero(is_kept) - k:
        is_kept[(logits == least).nonzero()[0][-extra:]] = False
    ids: NDArray[np.intp] = is_kept.nonzero()[0]
    return ids


def greedy_token(prediction: Prediction) -> int:
    """Return the token with the largest logit. The lowest id wins a tie."""
    if candidates := prediction.candidates:
        ids, logits = candidates
        if logits[0] > logits[1]:
            return int(ids[0])
        if logits[0] > logits[-1]:
            return int(ids[logits == logits[0]].min())
    return prediction.outputs.best_ids()[prediction.row]


def draw_token(logits: Logits, options: RequestOptions, random: np.random.Generator) -> int | None:
    """Sample a token with temperature, top-k, top-p and min-p.

    Return None if no logit is finite.
    """
    if options.is_greedy:
        token = int(logits.argmax())
        return token if np.isfinite(logits[token]) else None
    if options.top_k:
        ids = top_k_ids(logits, options.top_k)
    else:
        ids = np.flatnonzero(logits >= logits.max() - _NEGLIGIBLE_NATS * options.temperature)
    scores = logits[ids].astype(np.float64)
    if not len(ids) or not np.isfinite(top := scores.max()):
        return None
    weights = np.exp(np.maximum(scores - top, -1e4 * options.temperature) / options.temperature)
    nucleus = options.top_p * weights.sum()
    if options.min_p:
        weights[weights < options.min_p] = 0
    # Top-p by rejection: a token is in the nucleus if the likelier ones do not already fill it.
    while True:
        totals = weights.cumsum()
        index = int(totals.searchsorted(random.random() * totals[-1], side="right"))
        if options.top_p == 1:
            return int(ids[index])
        likelier = weights > weights[index]
        if weights[likelier].sum() < nucleus:
            return int(ids[index])
        ids, weights = ids[likelier], weights[likelier]


def draw_from_shortlist(
    ids: list[int],
    logits: list[float],
    floor: float,
    options: RequestOptions,
    random: np.random.Generator,
) -> int | None:
    """Sample a token as `draw_token` would, but from a shortlist of the likeliest tokens.

    `ids` and `logits` are the shortlist, sorted by descending logit. No unlisted token has a logit
    above `floor`. Unless k listed tokens are above `floor`, the shortlist may be missing one of the
    top k. In that case, return None without advancing `random`.
    """
    # Plain lists are faster than NumPy here, because the CPU's caches are cold after a decode step.
    # A NumPy version would make forty calls, and add about 5% to a decode step on a GPU.
    count = 1 if options.is_greedy else options.top_k
    if len(ids) < count:
        return None
    top, least = logits[0], logits[count - 1]
    if least <= floor:
        return None
    end = count
    while end < len(ids) and logits[end] == least:
        end += 1
    first = logits.index(least)
    tied = sorted(ids[first:end])  # Lower ids win a tie for the last places.
    ids = ids[:first] + tied[: count - first]
    if count == 1:
        return ids[0]
    # The draw goes through the tokens in the order of their ids, so that a seed gives the same
    # token however the shortlist was found.
    order = sorted(range(count), key=ids.__getitem__)
    temperature = options.temperature
    weights = [exp((logits[rank] - top) / temperature) for rank in order]
    nucleus = options.top_p * sum(weights)
    if options.min_p:
        weights = [weight if weight >= options.min_p else 0.0 for weight in weights]
    # Top-p by rejection: a token is in the nucleus if the likelier ones do not already fill it.
    while True:
        totals = list(accumulate(weights))
        index = bisect_right(totals, random.random() * totals[-1])
        drawn = weights[index]
        if options.top_p == 1 or sum([weight for weight in weights if weight > drawn]) < nucleus:
            return ids[order[index]]
        weights = [weight if weight > drawn else 0.0 for weight in weights]


def logsumexp(logits: Logits) -> NDArray[np.float64]:
    """Return the log-sum-exp of the logits, along the last axis."""
    top = logits.max(axis=-1, keepdims=True)
    total: NDArray[np.float64] = np.exp(logits - top).sum(axis=-1, dtype=np.float64)
    return np.asarray(np.log(total) + top[..., 0])


def token_logprob(logits: Logits, token: int, num_alternatives: int) -> TokenLogprob:
    """Return a token's log-probability and rank, with the `num_alternatives` likeliest tokens."""
    normaliser = float(logsumexp(logits))
    ids = top_k_ids(logits, num_alternatives).tolist() if num_alternatives else []
    top = sorted(((id_, float(logits[id_]) - normaliser) for id_ in ids), key=lambda pair: -pair[1])
    rank = 1 + int(np.count_nonzero(logits > logits[token]))
    return TokenLogprob(token, float(logits[token]) - normaliser, top, rank)
