"""Compiling a model's kernels, and keeping the machine code on disk."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

from genloop.kernels.gpu import Gpu
from genloop.kernels.records import Records
from genloop_models.store.memos import digest, remembered

_BEFORE_RECORDS = "platform", "common"
_TEMPLATES = "functions step vectors inputs routing products matmul attention merge largest".split()
# These files define whole kernels, by these names.
_WHOLE_KERNELS = {
    "begin": ["begin"],
    "upload": [
        f"upload_{kind}"
        for kind in ("plain", "transposed2", "transposed4", "interleaved4", "interleaved8")
    ],
}
_MOST_COMPILERS = 16


def _source(name: str) -> str:
    text = (files(__package__) / "source" / f"{name}.cuh").read_text("utf-8")
    return f'#line 1 "{name}.cuh"\n{text}'


def translation_units(
    threads: int, records: Records, kernels: Mapping[str, str], count: int
) -> list[tuple[str, list[str]]]:
    """Up to `count` sources that can be compiled apart, each with the names of its kernels."""
    header = [f"#define THREADS {threads}", *map(_source, _BEFORE_RECORDS), records.definitions]
    header += map(_source, _TEMPLATES)
    parts = [(_source(name), names) for name, names in _WHOLE_KERNELS.items()]
    parts += [(f'#line 1 "{name}"\n{kernels[name]}', [name]) for name in sorted(kernels)]
    shares = (parts[first::count] for first in range(min(count, len(parts))))
    return [
        ("\n".join([*header, *(text for text, _ in share)]), [n for _, own in share for n in own])
        for share in shares
    ]


def load_kernels(
    gpu: Gpu, threads: int, records: Records, kernels: Mapping[str, str]
) -> dict[str, Any]:
    """These kernels, given by name and source, and the whole ones of `source/`."""
    units = translation_units(threads, records, kernels, min(os.cpu_count() or 1, _MOST_COMPILERS))

    def compile_all() -> bytes:
        with ThreadPoolExecutor(len(units)) as pool:
            images = list(pool.map(gpu.compile, (source for source, _ in units)))
        return b"\n".join([json.dumps(list(map(len, images))).encode(), b"".join(images)])

    stored = remembered(f"kernels {gpu.compiler} {digest(units)}", compile_all)
    sizes, _, images = stored.partition(b"\n")
    loaded: dict[str, Any] = {}
    for size, (_, names) in zip(json.loads(sizes), units, strict=True):
        loaded |= zip(names, gpu.load(images[:size], names), strict=True)
        images = images[size:]
    return loaded
