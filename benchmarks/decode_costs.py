"""What sampling and drafting add to a plain greedy step, in one process and in turns."""

import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import genloop
import real_sizes
from genloop.bench.columns import Row
from genloop.speculation.policy import DraftPolicy, DraftStats
from genloop.text.passage import random_prompt
from peers import THREADS

_GREEDY = {"temperature": 0, "speculate": False}
_SAMPLING = {"temperature": 0.8, "top_k": 64, "top_p": 0.95, "seed": 0, "speculate": False}
_SAMPLING |= {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}
_FORCED = "A round of three drafts"
_ARMS = {
    "Greedy": _GREEDY,
    "Top-k, top-p and penalties": _SAMPLING,
    "A drafter that is always wrong": {"temperature": 0},
    _FORCED: {"temperature": 0},
}
_TURNS, _NEW_TOKENS = {"cuda": 7, "cpu": 3}, {"cuda": 96, "cpu": 32}


def over_greedy(package: Path, size: str, provider: str, length: int) -> Iterator[Row]:
    """A random drafter is never right, so with drafts forced, each token is one whole round."""
    drafter = real_sizes.write_drafter(size, package.with_name("drafter"), provider)
    times: dict[str, list[float]] = {name: [] for name in _ARMS}
    accepted = dict.fromkeys(_ARMS, 0)
    # With prefix reuse, a repeated request would be given its earlier drafts for nothing.
    options: dict[str, Any] = {"threads": THREADS, "drafter": drafter, "prefix_cache_bytes": 0}
    with genloop.load(package, provider=provider, **options) as model:
        prompt = random_prompt(model.vocab_size, length, seed=0)
        for turn in range(1 + _TURNS[provider]):
            for name in list(_ARMS)[:: -1 if turn % 2 else 1]:
                with _three_drafts() if name == _FORCED else nullcontext():
                    result = model.generate(
                        prompt, max_new_tokens=_NEW_TOKENS[provider], ignore_eos=True, **_ARMS[name]
                    )
                times[name].append(1000 / result.timings.decode_tokens_per_s)
                accepted[name] += result.usage.accepted_tokens
    for name, (first, *warm) in times.items():
        ratios = [own / plain for own, plain in zip(warm, times["Greedy"][1:], strict=True)]
        yield {
            "Model": size,
            "Tokens": length,
            "Decoding": name,
            "ms/step": statistics.median(warm),
            "Over greedy": f"{statistics.median(ratios):.3f}",
            "Range": f"{min(ratios):.2f}-{max(ratios):.2f}",
            "First answer, ms/step": first,
            "Accepted": accepted[name],
        }


def _three_drafts():
    """The policy's own record of the drafter is left as it was."""
    return patch.multiple(
        DraftPolicy,
        best_length=lambda policy, record, longest: 3,
        stats_for=lambda policy, proposer: DraftStats(),
    )
