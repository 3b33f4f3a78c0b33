"""Remake the figures of docs/benchmarks.md, as Markdown tables on standard output."""

import argparse
import itertools
import multiprocessing
import os
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

import divergence
import features
import fused_accuracy
import gemma4
import gguf_files
import int8_cache
import model_sizes
import peers
import plot
import small_cards
import soak
from genloop.bench.columns import Row
from genloop.providers import cuda_driver

ROOT = Path(__file__).parents[1]
SUITES = {
    "gpu-e2b": partial(gemma4.beside_peers, size="E2B", provider="cuda", lengths=[512, 16384]),
    "gpu-26b": partial(gemma4.beside_peers, size="26B-A4B", provider="cuda", lengths=[512, 16384]),
    "gpu-31b": partial(gemma4.beside_peers, size="31B", provider="cuda", lengths=[512, 16384]),
    "gpu-26b-batch": partial(
        gemma4.beside_peers, size="26B-A4B", provider="cuda", lengths=[512], with_oga=False, batch=8
    ),
    "gpu-26b-batch-32": partial(
        gemma4.beside_peers,
        size="26B-A4B",
        provider="cuda",
        lengths=[512],
        with_oga=False,
        batch=32,
    ),
    "gpu-small-cards": small_cards.answers,
    "gpu-perplexity": fused_accuracy.perplexity,
    "cpu-e2b": partial(gemma4.beside_peers, size="E2B", provider="cpu", lengths=[512]),
    "cpu-26b": partial(
        gemma4.beside_peers, size="26B-A4B", provider="cpu", lengths=[128], with_oga=False
    ),
    **{
        f"{place}-gguf-{kind.lower()}": partial(
            gguf_files.beside_llama_cpp, kind=kind, provider=provider, lengths=[512]
        )
        for place, provider in (("gpu", "cuda"), ("cpu", "cpu"))
        for kind in ("Q4_0", "Q4_K_M")
    },
    "gpu-sweep": partial(peers.context_sweep, kind="gpu"),
    "gpu-batches": partial(peers.batches, kind="gpu"),
    "cpu-sweep": partial(peers.context_sweep, kind="cpu"),
    "small-model": peers.small_model,
    "cpu-batches": partial(peers.batches, kind="cpu"),
    "start-up": peers.start_up,
    "speculation": features.speculation,
    "precisions": features.precisions,
    "sizes": model_sizes.gemma4,
    "kl-135m": partial(divergence.beside_llama_cpp, size="135M"),
    "kl-360m": partial(divergence.beside_llama_cpp, size="360M"),
    "int8-perplexity": int8_cache.perplexity,
    "int8-135m": partial(int8_cache.long_context, size="135M", length=8000),
    "int8-360m": partial(int8_cache.long_context, size="360M", length=4000),
    "prefix-reuse": features.prefix_reuse,
    "prefill-growth": features.prefill_growth,
    "valid-json": features.valid_json,
    "soak-chats": soak.chats,
    "soak-loads": soak.loads,
    "soak-server": soak.server,
}


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def print_tables(rows: Iterable[Row]) -> None:
    for columns, alike in itertools.groupby(rows, key=list):
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for row in alike:
            print(f"| {' | '.join(map(cell, row.values()))} |", flush=True)


def run_suite(name: str, work: Path) -> None:
    print(f"\n## {name}")
    with closing(SUITES[name](work)) as rows:  # So that a failure to print stops a suite's server.
        print_tables(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"default: all that can run here, of {', '.join(SUITES)}"
    )
    parser.add_argument(
        "--work", type=Path, default=ROOT / "build" / "benchmarks", help="for weights and results"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    arguments.work.mkdir(parents=True, exist_ok=True)
    gpus = cuda_driver.device_names()
    print(f"{peers.THREADS} threads; GPU: {', '.join(gpus) or 'none'}")
    suites = arguments.suites or [name for name in SUITES if gpus or not name.startswith("gpu")]
    for name in suites:
        # A process each, so that one suite's freed memory cannot hide another's growth.
        spawning = multiprocessing.get_context("spawn")
        process = spawning.Process(target=run_suite, args=(name, arguments.work))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{name} failed")
    plot.draw_gemma4(arguments.work, arguments.work / "gemma4.png")
    plot.draw_sweeps(arguments.work, arguments.work / "context.png")


if __name__ == "__main__":
    main()
