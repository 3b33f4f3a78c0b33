"""Checks cheaply whether a newer genloop would convert a model to the same bytes as an older one.

The ONNX graphs and the other small files are generated again and compared in full. The weights are
only sampled: the check compares a few rows of each kind of tensor, in the first and last layers.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert.graphs.graph import WEIGHT_FILE
from genloop_models.convert.weights import MatrixLayout, WeightFile, encode_rows
from genloop_models.store.manifest import manifest_files

_SAMPLE_WEIGHTS = 1 << 18  # Weights compared at each end of a tensor.


def is_same_package(
    old_folder: Path, new_folder: Path, weight_file: WeightFile, checkpoint: Checkpoint
) -> bool:
    """Return whether a new conversion of `checkpoint` would equal the one in `old_folder`.

    `new_folder` must hold all the new conversion's files except its weight file, which
    `weight_file` describes. Those files are compared in full. Of the weights, only a sample is
    converted and compared.
    """
    old, new = manifest_files(old_folder), manifest_files(new_folder)
    if old.keys() != {*new, WEIGHT_FILE}:
        return False
    if any(old[name].read_bytes() != path.read_bytes() for name, path in new.items()):
        return False
    # The graphs record each tensor's type, shape and offset, so only the values can still differ.
    # Every layer's values are computed in the same way, so a sample is enough.
    with old[WEIGHT_FILE].open("rb") as file:
        for tensor, start, stop in _sample_row_ranges(weight_file):
            for offset, array in encode_rows(tensor, checkpoint, start, stop):
                file.seek(offset)
                if file.read(array.nbytes) != np.ascontiguousarray(array).tobytes():
                    return False
    return True


def _sample_row_ranges(weight_file: WeightFile) -> Iterator[tuple[MatrixLayout, int, int]]:
    """Yield a sample of row ranges for comparing two weight files, as (tensor, start, stop).

    The sample is the first and last rows of a tensor. A tensor that recurs in many layers with the
    same size, such as `layers.N.mlp.down_proj`, is sampled only in the first and last of them.
    """
    kinds: dict[tuple[object, ...], list[MatrixLayout]] = {}
    for tensor in weight_file.layouts.values():
        sizes = tuple(region.nbytes for region in tensor.regions)
        kinds.setdefault((re.sub(r"\d+", "", tensor.matrix.name), sizes), []).append(tensor)
    for alike in kinds.values():
        for tensor in (alike[0], *alike[1:][-1:]):
            rows = tensor.matrix.num_rows
            count = max(_SAMPLE_WEIGHTS // tensor.matrix.num_columns, 1)
            yield tensor, 0, min(count, rows)
            if rows > count:
                yield tensor, rows - count, rows
