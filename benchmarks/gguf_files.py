"""One GGUF file of E2B's size, given to both genloop and llama.cpp. Its weights are random."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gemma4
import real_sizes
from genloop.bench.columns import Row
from genloop_models import families
from peers import THREADS

_SIZE = "E2B"


def beside_llama_cpp(work: Path, kind: str, provider: str, lengths: list[int]) -> Iterator[Row]:
    folder = work / f"gguf-{provider}-{kind}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.environ["GENLOOP_CACHE"] = str(folder / "cache")  # So that the first load imports.
    try:
        path = write_file(folder / "model.gguf", kind)
        job = {"provider": provider, "threads": THREADS, "batch": 1, "source": str(path)}
        job["new_tokens"] = gemma4.NEW_TOKENS[provider]
        first_load = gemma4.run(folder, job | {"runtime": "genloop", "lengths": []})["load_seconds"]
        if provider == "cpu" and hasattr(os, "sync"):
            os.sync()  # Or the first runs would share the cores with writing the package to disk.
        job["lengths"] = sorted(lengths, reverse=True)
        runs: dict[str, list[dict]] = {"genloop": [], "llama.cpp": []}
        for order in (1, -1):
            for name in list(runs)[::order]:
                runs[name].append(gemma4.run(folder, job | {"runtime": name}))
        rows = [row for n in sorted(lengths) for row in gemma4.compared(f"{_SIZE} {kind}", n, runs)]
        (work / f"{folder.name}.json").write_text(json.dumps(rows))
        yield from rows
        yield {
            "File, GiB": path.stat().st_size / 2**30,
            "Package, GiB": sum(p.stat().st_size for p in folder.rglob("*.data")) / 2**30,
            "First load, s": first_load,
            "Load, s": min(outcome["load_seconds"] for outcome in runs["genloop"]),
        }
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_file(path: Path, kind: str) -> Path:
    """With the tensor types that `llama-quantize` gives a float16 file. `kind` is its argument."""
    config = real_sizes.config_of(_SIZE)
    types = {
        "Q4_0": real_sizes.q4_0_type,
        "Q4_K_M": partial(_q4_k_m_type, families.read_architecture(config)),
    }
    return real_sizes.write_gguf(config, path, types[kind])


def _q4_k_m_type(model, name: str, shape: tuple[int, ...]) -> str:
    """For a model without experts, whose rows are all multiples of 256."""
    if (kind := real_sizes.q4_0_type(name, shape)) != "Q4_0":
        return kind
    if not (match := re.fullmatch(r"blk\.(\d+)\.(attn_v|ffn_down)\.weight", name)):
        return "Q4_K"
    # The first and last eighths of each of these get more bits, and every third between.
    index, count = int(match[1]), len(model.layers)
    if match[2] == "attn_v":
        count = sum(layer.donor is None for layer in model.layers)
    is_outer = index < count // 8 or index >= 7 * count // 8
    return "Q6_K" if is_outer or (index - count // 8) % 3 == 2 else "Q4_K"
