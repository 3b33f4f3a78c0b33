"""Gemma-4 at its published sizes, in 4 bits, beside llama.cpp and onnxruntime-genai (OGA)."""

import json
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import decode_costs
import floor
import real_sizes
from genloop.bench import gpu_memory
from genloop.bench.columns import Row
from genloop.processes.calls import run_monitored
from genloop.providers.table import PROVIDERS
from genloop_models.files import cache_dir
from peers import THREADS

_WORKER = Path(__file__).with_name("gemma4_worker.py")
_UNFUSED = "genloop, unfused"
_ROUNDS = 2
NEW_TOKENS = {"cuda": 128, "cpu": 32}


def beside_peers(
    work: Path, size: str, provider: str, lengths: list[int], with_oga: bool = True, batch: int = 1
) -> Iterator[Row]:
    folder = work / f"{'gemma4' if batch == 1 else f'batch{batch}'}-{provider}-{size}"
    shutil.rmtree(folder, ignore_errors=True)
    os.environ["GENLOOP_CACHE"] = str(folder / "cache")  # So that the first load is a first.
    try:
        arms = _write_arms(folder, size, provider, with_oga and _has_oga(provider))
        if provider == "cuda" and batch == 1:
            arms[_UNFUSED] = arms["genloop"] | {"fused_decode": False}
        job = {"provider": provider, "threads": THREADS, "new_tokens": NEW_TOKENS[provider]}
        job["batch"] = batch
        first_loads = {
            name: run(folder, job | arms[name] | {"lengths": []})["load_seconds"]
            for name in ("genloop", _UNFUSED)
            if name in arms
        }
        job["lengths"] = sorted(lengths, reverse=True)  # The first prompt after a load is long.
        runs: dict[str, list[dict]] = {name: [] for name in arms}
        for turn in range(_ROUNDS):
            for name in list(arms)[:: -1 if turn % 2 else 1]:
                runs[name].append(run(folder, job | arms[name]))
        rows = [row for n in sorted(job["lengths"]) for row in compared(size, n, runs)]
        (work / f"{folder.name}.json").write_text(json.dumps(rows))
        yield from rows
        if batch > 1:
            return
        for name, found in runs.items():
            yield _start_up(name, found, job["lengths"][0], first_loads.get(name, ""))
        for row in (row for row in rows if row["Runtime"] == "genloop"):
            yield floor.distance(folder / "package", provider, row["Tokens"], row["ms/step"])
        yield from decode_costs.over_greedy(folder / "package", size, provider, min(lengths))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _has_oga(provider: str) -> bool:
    return provider == "cpu" or any(metadata.distributions(name="onnxruntime-genai-cuda"))


def _write_arms(folder: Path, size: str, provider: str, with_oga: bool) -> dict[str, dict]:
    package = real_sizes.write_package(real_sizes.config_of(size), folder / "package", provider)
    gguf = real_sizes.write_gguf(real_sizes.config_of(size), folder / "model.gguf")
    arms = {
        "genloop": {"runtime": "genloop", "source": str(package)},
        "llama.cpp": {"runtime": "llama.cpp", "source": str(gguf)},
    }
    if with_oga:  # It is quickest on a package with no vision encoder, which genloop runs too.
        config = real_sizes.config_of(size, text_only=True)
        text_only = real_sizes.write_package(config, folder / "text-only", provider)
        arms["OGA at its best"] = {"runtime": "oga", "source": str(_for_oga(text_only, provider))}
        arms["genloop, OGA's file"] = {"runtime": "genloop", "source": str(text_only)}
    if provider == "cpu" and hasattr(os, "sync"):
        os.sync()  # Or the first runs would share the cores with writing these to disk.
    return arms


def _for_oga(package: Path, provider: str) -> Path:
    """The same graph and weights with graph capture, chunks, and the kernels that genloop picks."""
    entry, folder = PROVIDERS[provider], package.with_name("oga")
    folder.mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        os.link(package / name, folder / name)
    config = json.loads((package / "genai_config.json").read_text())
    session = config["model"]["decoder"]["session_options"]
    session |= entry.session_entries | entry.tuned_matmul_entries
    if entry.tuned_matmul_entries:
        session[entry.tuning_folder_entry] = str(cache_dir() / "kernels")
    if entry.capture:
        session["provider_options"] = [{provider: {entry.capture.option: "1", **entry.options}}]
    config["search"]["chunk_size"] = entry.prefill_chunk
    (folder / "genai_config.json").write_text(json.dumps(config))
    os.environ.update(entry.environment)
    return folder


def run(folder: Path, job: dict) -> dict:
    (exchange := folder / "job.json").write_text(json.dumps(job))
    with gpu_memory.open_meter(job["provider"], 0, {}) as meter:
        status = run_monitored([sys.executable, str(_WORKER), str(exchange)], meter)
    if status:
        raise SystemExit(f"{job['runtime']} ended with status {status}")
    outcome = json.loads(exchange.read_text())
    return outcome | {"peak_bytes": meter.peak_bytes if meter else outcome["peak_host_bytes"]}


def compared(size: str, length: int, runs: dict[str, list[dict]]) -> Iterator[Row]:
    """Step times are means, so that graph capture, growth and window moves are in them."""
    ours = None
    for name, outcomes in runs.items():
        warm = [sample for outcome in outcomes for sample in outcome["samples"][str(length)][1:]]
        steps = [1000 * statistics.fmean(sample["steps"]) for sample in warm]
        step, first = statistics.median(steps), statistics.median(s["first"] for s in warm)
        ours = ours or (step, first)
        yield {
            "Model": size,
            "Tokens": length,
            "Runtime": name,
            "ms/step": step,
            "Range": f"{min(steps):.2f}-{max(steps):.2f}",
            "Step ratio": step / ours[0],
            "First token, s": first,
            "First ratio": first / ours[1],
            "Peak GiB": max(outcome["peak_bytes"] for outcome in outcomes) / 2**30,
        }


def _start_up(name: str, outcomes: list[dict], length: int, first_load: float | str) -> Row:
    samples = [outcome["samples"][str(length)] for outcome in outcomes]
    cold = statistics.median(own[0]["first"] for own in samples)
    return {
        "Runtime": name,
        "First load, s": first_load,
        "Load, s": min(outcome["load_seconds"] for outcome in outcomes),
        "First prompt, s": cold,
        "Over a warm one": cold / statistics.median(s["first"] for own in samples for s in own[1:]),
    }
