"""Telling whether converting again would change a package, in a small part of the time.

Every file but the weights is compared whole. The graphs fix each tensor's type, shape and place,
so what remains is the arithmetic that fills the tensors, and that is the same in every layer.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert.graphs.graph import WEIGHT_FILE
from genloop_models.convert.weights import Stored, WeightFile, encode_rows
from genloop_models.store.manifest import package_files

_SAMPLE_WEIGHTS = 1 << 18  # From each end of a tensor.


def is_same_package(stored: Path, started: Path, weights: WeightFile, source: Checkpoint) -> bool:
    """`started` holds a new conversion but for its weights, which would be read from `source`."""
    old, new = package_files(stored), package_files(started)
    if old.keys() != {*new, WEIGHT_FILE}:
        return False
    if any(old[name].read_bytes() != path.read_bytes() for name, path in new.items()):
        return False
    with old[WEIGHT_FILE].open("rb") as file:
        for job, start, stop in _sample(weights):
            for offset, array in encode_rows(job, source, start, stop):
                file.seek(offset)
                if file.read(array.nbytes) != np.ascontiguousarray(array).tobytes():
                    return False
    return True


def _sample(weights: WeightFile) -> Iterator[tuple[Stored, int, int]]:
    """The first and last rows of each kind of tensor, in the first and last layers that have it."""
    kinds: dict[tuple[object, ...], list[Stored]] = {}
    for job in weights.stored.values():
        sizes = tuple(region.nbytes for region in job.regions)
        kinds.setdefault((re.sub(r"\d+", "", job.matrix.name), sizes), []).append(job)
    for jobs in kinds.values():
        for job in (jobs[0], *jobs[1:][-1:]):
            rows, count = job.matrix.rows, max(_SAMPLE_WEIGHTS // job.matrix.columns, 1)
            yield job, 0, min(count, rows)
            if rows > count:
                yield job, rows - count, rows
