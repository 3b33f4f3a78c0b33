"""Drawing from the likeliest few tokens, as `draw` does from all of them.

This is plain Python. Just after a step the processor's caches are cold, and forty NumPy calls on
short arrays would take a twentieth of a GPU's step.
"""

import math
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from genloop.sampling.options import Options

LONGEST_TOP_K = 256  # Beyond this, NumPy is quicker.


def draw_from_shortlist(
    ids: list[int], logits: list[float], floor: float, options: Options, random: np.random.Generator
) -> int | None:
    """No token outside the shortlist has a logit above `floor`.

    Returns None, and leaves the random stream alone, if such a token might be drawn.
    """
    count = 1 if options.is_greedy else options.top_k
    if len(ids) < count:
        return None
    ranked = sorted(logits, reverse=True)
    top, least = ranked[0], ranked[count - 1]
    if least <= floor:
        return None
    kept = {token: logit for token, logit in zip(ids, logits, strict=True) if logit >= least}
    # The draw goes through the tokens in the order of their ids, so that a seed gives the same
    # token however the shortlist was found.
    ids = sorted(kept)
    if extra := len(ids) - count:  # Lower ids win a tie for the last places.
        for token in [token for token in ids if kept[token] == least][-extra:]:
            ids.remove(token)
    if count == 1:
        return ids[0]
    temperature = options.temperature
    weights = [math.exp((kept[token] - top) / temperature) for token in ids]
    nucleus = options.top_p * sum(weights)
    if options.min_p:
        weights = [weight if weight >= options.min_p else 0.0 for weight in weights]
    # Top-p by rejection: a token is in the nucleus if the likelier ones do not already fill it.
    while True:
        totals = list(accumulate(weights))
        index = bisect_right(totals, random.random() * totals[-1])
        drawn = weights[index]
        if options.top_p == 1 or sum([weight for weight in weights if weight > drawn]) < nucleus:
            return ids[index]
        weights = [weight if weight > drawn else 0.0 for weight in weights]
