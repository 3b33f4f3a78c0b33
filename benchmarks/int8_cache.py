"""What `kv_precision="int8"` costs SmolLM2 in perplexity, and does to its memory and speed."""

import difflib
import inspect
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import genloop
from genloop.bench.columns import Row
from genloop.text.passage import random_prompt
from peers import THREADS

_MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_CACHES = {"float32": None, "int8": "int8"}
_PIECE, _PIECES = 2048, 2
_TURNS, _STEPS = 7, 16


def perplexity(work: Path) -> Iterator[Row]:
    """The weights are float32, so that the cache is all that is rounded."""
    texts = {
        "Help topics": "\n".join(topics[name] for name in sorted(topics))[:40_000],
        "Source code": inspect.getsource(difflib)[:40_000],
    }
    for size in ("135M", "360M"):
        found: dict[str, dict[str, float]] = {name: {} for name in texts}
        for cache, kv_precision in _CACHES.items():
            with _load(size, kv_precision, "fp32") as model:
                for name, text in texts.items():
                    found[name][cache] = _perplexity(model, model.encode(text, raw=True))
        for name, by_cache in found.items():
            figures = {cache: f"{value:.3f}" for cache, value in by_cache.items()}
            change = f"{by_cache['int8'] / by_cache['float32'] - 1:+.2%}"
            yield {"Model": size, "Text": name, **figures, "Change": change}


def long_context(work: Path, size: str, length: int) -> Iterator[Row]:
    """Both caches are held in one process, and take turns to decode after the same prompt."""
    with ExitStack() as stack:
        generators, prefill = {}, {}
        for cache, kv_precision in _CACHES.items():
            model = stack.enter_context(_load(size, kv_precision, "int8"))
            generator = generators[cache] = model.generator(temperature=0, ignore_eos=True)
            started = time.perf_counter()
            generator.append(random_prompt(model.vocab_size, length, seed=0))
            generator.step()
            prefill[cache] = time.perf_counter() - started
        times: dict[str, list[float]] = {cache: [] for cache in _CACHES}
        for turn in range(_TURNS):
            for cache in list(_CACHES)[:: -1 if turn % 2 else 1]:
                started = time.perf_counter()
                for _ in range(_STEPS):
                    generators[cache].step()
                times[cache].append((time.perf_counter() - started) * 1000 / _STEPS)
        for cache, own in times.items():
            yield {
                "Model": size,
                "Tokens": length,
                "Cache": cache,
                "MiB": f"{generators[cache].cache.stats().nbytes / 2**20:.1f}",
                "ms/step": statistics.median(own),
                "Range": f"{min(own):.1f}-{max(own):.1f}",
                "First token, s": prefill[cache],
            }


def _load(size: str, kv_precision: str | None, precision: str) -> genloop.Model:
    return genloop.load(
        _MODEL.format(size),
        provider="cpu",
        threads=THREADS,
        precision=precision,
        kv_precision=kv_precision,
    )


def _perplexity(model: genloop.Model, ids: list[int]) -> float:
    pieces = (ids[first : first + _PIECE] for first in range(0, _PIECE * _PIECES, _PIECE))
    return math.exp(-statistics.fmean(p for piece in pieces for p in model.score(piece).logprobs))
