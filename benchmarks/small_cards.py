"""Gemma-4 in 4 bits on the cards that people own: all but so much of the GPU is taken first."""

import multiprocessing
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import genloop
import real_sizes
from genloop.bench.columns import Row
from genloop.providers import cuda_driver
from genloop.text.passage import random_prompt

# For each model: the GiB left, how many requests arrive at once, and each prompt's tokens.
_CASES = {"31B": [(24, 1, 16384)], "26B-A4B": [(24, 64, 2000), (16, 1, 4096)]}
_NEW_TOKENS = 128


def answers(work: Path) -> Iterator[Row]:
    for size, cases in _CASES.items():
        folder = work / f"small-card-{size}"
        try:
            package = real_sizes.write_package(real_sizes.config_of(size), folder, "cuda")
            for gib, requests, length in cases:
                case = {"Model": size, "GiB": gib, "Requests": requests, "Tokens": length}
                yield case | _within(gib, package, requests, length)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _within(gib: int, package: Path, requests: int, length: int) -> Row:
    """The model runs in another process, so that its CUDA context counts too."""
    context = cuda_driver.primary_context(0)
    taken = context.allocate(max(context.free_bytes() - (gib << 30), 1))
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(_answer, package, requests, length).result()
    finally:
        context.free(taken)


def _answer(package: Path, requests: int, length: int) -> Row:
    with genloop.load(package, provider="cuda", fused_decode=True) as model:
        free_bytes = cuda_driver.primary_context(0).free_bytes()
        prompts = [random_prompt(model.vocab_size, length, seed) for seed in range(requests)]
        started = time.perf_counter()
        results = model.generate_batch(
            prompts, max_new_tokens=_NEW_TOKENS, ignore_eos=True, temperature=0
        )
        return {
            "Free once loaded, GiB": free_bytes / 2**30,
            "Answered": sum(len(result.token_ids) == _NEW_TOKENS for result in results),
            "First token, s": min(result.timings.first_token_s for result in results),
            "All answers, s": time.perf_counter() - started,
        }
