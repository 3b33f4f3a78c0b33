"""Drawing from the likeliest few tokens, as `draw` does from all of them.

This is plain Python. Just after a step the processor's caches are cold, and forty NumPy calls on
short arrays would take a twentieth of a GPU's step.
"""

from bisect import bisect_right
from itertools import accumulate
from math import exp

import numpy as np

from genloop.sampling.options import Options

LONGEST_TOP_K = 256  # Beyond this, NumPy is quicker.


def draw_from_shortlist(
    ids: list[int], logits: list[float], floor: float, options: Options, random: np.random.Generator
) -> int | None:
    """The shortlist has the best first. No token outside it has a logit above `floor`.

    Returns None, and leaves the random stream alone, if such a token might be drawn.
    """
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
