"""Checks whether converting again would change a stored package, without a full conversion.

Every file but the weight file is compared whole. The graphs fix each tensor's type, shape and
offset, so only the arithmetic that fills the tensors can still differ. That arithmetic is the same
in every layer, so a sample of rows is enough.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert.graphs.graph import WEIGHT_FILE
from genloop_models.convert.weights import StoredMatrix, WeightFile, encode_rows
from genloop_models.store.manifest import package_files

_SAMPLE_WEIGHTS = 1 << 18  # Weights compared at each end of a tensor.


def is_same_package(stored: Path, started: Path, weights: WeightFile, source: Checkpoint) -> bool:
    """Return whether a new conversion would match the package in the folder `stored`.

    The folder `started` holds all the new conversion's files except its weight file. `weights` is
    that file's layout, and `source` is the checkpoint that would fill it.
    """
    old, new = package_files(stored), package_files(started)
    if old.keys() != {*new, WEIGHT_FILE}:
        return False
    if any(old[name].read_bytes() != path.read_bytes() for name, path in new.items()):
        return False
    with old[WEIGHT_FILE].open("rb") as file:
        for tensor, start, stop in _sample(weights):
            for offset, array in encode_rows(tensor, source, start, stop):
                file.seek(offset)
                if file.read(array.nbytes) != np.ascontiguousarray(array).tobytes():
                    return False
    return True


def _sample(weights: WeightFile) -> Iterator[tuple[StoredMatrix, int, int]]:
    """Yield a sample of row ranges for comparing two weight files, as (tensor, start, stop).

    Tensors that differ only in their layer number count as one kind. The sample is the first and
    last rows of each kind, in the first and last layers that have that kind.
    """
    kinds: dict[tuple[object, ...], list[StoredMatrix]] = {}
    for tensor in weights.stored.values():
        sizes = tuple(region.nbytes for region in tensor.regions)
        kinds.setdefault((re.sub(r"\d+", "", tensor.matrix.name), sizes), []).append(tensor)
    for alike in kinds.values():
        for tensor in (alike[0], *alike[1:][-1:]):
            rows, count = tensor.matrix.rows, max(_SAMPLE_WEIGHTS // tensor.matrix.columns, 1)
            yield tensor, 0, min(count, rows)
            if rows > count:
                yield tensor, rows - count, rows
