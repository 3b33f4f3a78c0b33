"""Compiling a model's kernels, and keeping the machine code on disk."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

from genloop.kernels.gpu import Gpu
from genloop.kernels.records import Records
from genloop_models.store.fingerprints import digest
from genloop_models.store.memos import remembered

_BEFORE_RECORDS = "platform", "common"
_TEMPLATES = (
    "functions step vectors inputs routing inner_loop matmul attention merge largest".split()
)
# The files that define kernels of their own rather than templates, and those kernels' names.
_FIXED_KERNELS = {
    "begin": ["begin"],
    "upload": [
        f"upload_{kind}"
        for kind in ("plain", "transposed2", "transposed4", "interleaved4", "interleaved8")
    ],
}
_MOST_COMPILERS = 16


def _source(name: str) -> str:
    """Return the text of a .cuh file.

    A `#line` directive is prepended, so that compiler errors name the file.
    """
    text = (files(__package__) / "source" / f"{name}.cuh").read_text("utf-8")
    return f'#line 1 "{name}.cuh"\n{text}'


def translation_units(
    threads: int, records: Records, kernels: Mapping[str, str], count: int
) -> list[tuple[str, list[str]]]:
    """Split the kernels among at most `count` C++ sources, for parallel compilation.

    `kernels` maps each kernel's name to its code, and `threads` is the thread block size. Returns a
    (source, kernel names) pair for each source.
    """
    header = [f"#define THREADS {threads}", *map(_source, _BEFORE_RECORDS), records.definitions]
    header += map(_source, _TEMPLATES)
    parts = [(_source(name), names) for name, names in _FIXED_KERNELS.items()]
    parts += [(f'#line 1 "{name}"\n{kernels[name]}', [name]) for name in sorted(kernels)]
    shares = (parts[first::count] for first in range(min(count, len(parts))))
    return [
        ("\n".join([*header, *(text for text, _ in share)]), [n for _, own in share for n in own])
        for share in shares
    ]


def load_kernels(
    gpu: Gpu, threads: int, records: Records, kernels: Mapping[str, str]
) -> dict[str, Any]:
    """Load a model's kernels onto the GPU.

    The kernels are compiled first, unless their machine code is in the disk cache. `kernels` maps
    each generated kernel's name to its source, and `threads` is the thread block size.

    Returns the loaded kernels by name, including the fixed kernels of begin.cuh and upload.cuh.
    """
    units = translation_units(threads, records, kernels, min(os.cpu_count() or 1, _MOST_COMPILERS))

    def compile_all() -> list[bytes]:
        with ThreadPoolExecutor(len(units)) as pool:
            return list(pool.map(gpu.compile, (source for source, _ in units)))

    images = remembered(f"kernels {gpu.compiler} {digest(units)}", compile_all, list[bytes])
    loaded: dict[str, Any] = {}
    for image, (_, names) in zip(images, units, strict=True):
        loaded |= zip(names, gpu.load(image, names), strict=True)
    return loaded
