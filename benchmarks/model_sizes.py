"""What each size of Gemma-4 takes, by `genloop inspect`, from stand-ins that have no weights."""

import json
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import real_sizes
from genloop.bench.columns import Row
from genloop.cli.inspect import describe_model
from genloop_models import families
from genloop_models.capabilities import Capabilities
from genloop_models.convert.package import build_graphs
from genloop_models.convert.recipe import Recipe

_SIZES = ("E2B", "E4B", "12B", "26B-A4B", "31B")
_WITH_AUDIO = ("E2B", "E4B", "12B")
_PROVIDERS = ("cuda", "hip", "cpu")
_TOKENS = 8192
_LARGEST_WRITTEN = 1 << 20  # Longer tensors become holes in a sparse file.


def gemma4(work: Path) -> Iterator[Row]:
    for size in _SIZES:
        config = real_sizes.config_of(size) | ({"audio_config": {}} if size in _WITH_AUDIO else {})
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            gguf = _hollow_gguf(config, Path(scratch) / "model.gguf")
            yield _row(f"{size}, Q4_0 GGUF", gguf, gguf.stat().st_size, {})
            (path := Path(scratch) / "config.json").write_text(json.dumps(config))
            yield _row(f"{size}, int4", path, _checkpoint_bytes(config), {"precision": "int4"})


def _row(name: str, source: Path, download: int, loading: dict) -> Row:
    facts = {p: describe_model(str(source), _TOKENS, loading | {"provider": p}) for p in _PROVIDERS}
    sizes = {"Download": download, "Disk": download + max(f["disk_bytes"] for f in facts.values())}
    sizes |= {f"Memory: {provider}": own["memory_bytes"] for provider, own in facts.items()}
    return {"Model": name} | {f"{key}, GiB": f"{n / 2**30:.1f}" for key, n in sizes.items()}


def _checkpoint_bytes(config: dict) -> int:
    """In bfloat16."""
    recipe = Recipe.choose("fp16", Capabilities("any", expert_kernel="geglu"))
    shapes = build_graphs(families.read_architecture(config), recipe)[1].required_shapes
    return 2 * sum(map(math.prod, shapes.values()))


def _hollow_gguf(config: dict, path: Path) -> Path:
    repeat = real_sizes._repeat

    def skip_if_long(file, pool: np.ndarray, nbytes: int) -> None:
        if nbytes <= _LARGEST_WRITTEN:
            repeat(file, pool, nbytes)
        else:
            file.truncate(file.tell() + nbytes)
            file.seek(0, os.SEEK_END)

    with mock.patch.object(real_sizes, "_repeat", skip_if_long):
        return real_sizes.write_gguf(config, path)
