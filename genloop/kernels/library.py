"""Compiles a model's kernels, and caches the machine code on disk."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

from genloop.kernels.gpu import Gpu
from genloop.kernels.structs import StructLayouts
from genloop_models.store.fingerprints import digest
from genloop_models.store.memos import memoise_on_disk

_BASE_HEADERS = "platform", "common"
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
_MAX_COMPILER_THREADS = 16


def _read_source(name: str) -> str:
    """Return a .cuh file's text. A `#line` prefix makes compiler errors name the file."""
    text = (files(__package__) / "source" / f"{name}.cuh").read_text("utf-8")
    return f'#line 1 "{name}.cuh"\n{text}'


def translation_units(
    threads_per_block: int, layouts: StructLayouts, sources: Mapping[str, str], max_units: int
) -> list[tuple[str, list[str]]]:
    """Split the kernels among at most `max_units` translation units, to compile in parallel.

    `sources` maps each kernel's name to its code. Returns (C++ text, kernel names) for each unit.
    """
    header = [f"#define THREADS {threads_per_block}", *map(_read_source, _BASE_HEADERS)]
    header += [layouts.cpp_definitions, *map(_read_source, _TEMPLATES)]
    parts = [(_read_source(name), names) for name, names in _FIXED_KERNELS.items()]
    parts += [(f'#line 1 "{name}"\n{sources[name]}', [name]) for name in sorted(sources)]
    shares = (parts[first::max_units] for first in range(min(max_units, len(parts))))
    return [
        ("\n".join([*header, *(text for text, _ in share)]), [n for _, own in share for n in own])
        for share in shares
    ]


def load_kernels(
    gpu: Gpu, threads_per_block: int, layouts: StructLayouts, sources: Mapping[str, str]
) -> dict[str, Any]:
    """Load a model's kernels onto the GPU, compiling them unless they are in the disk cache.

    `sources` maps each generated kernel's name to its code. Returns the loaded kernels by name,
    including the built-in ones that upload weights and set up each step's inputs.
    """
    max_units = min(os.cpu_count() or 1, _MAX_COMPILER_THREADS)
    units = translation_units(threads_per_block, layouts, sources, max_units)

    def compile_all() -> list[bytes]:
        with ThreadPoolExecutor(len(units)) as pool:
            return list(pool.map(gpu.compile, (source for source, _ in units)))

    images = memoise_on_disk(f"kernels {gpu.compiler_id} {digest(units)}", compile_all, list[bytes])
    loaded: dict[str, Any] = {}
    for image, (_, names) in zip(images, units, strict=True):
        loaded |= zip(names, gpu.load(image, names), strict=True)
    return loaded
