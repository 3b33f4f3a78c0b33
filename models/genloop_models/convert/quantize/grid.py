"""Finds the matrices in a checkpoint that 4-bit quantisation can keep exactly.

Such a matrix is "on a grid": each group of 32 weights is one scale times integers from -8 to 7.
Quantisation-aware training produces these matrices. Google's `qat-q4_0-unquantized` releases store
them as floats, with an ordinary `config.json`. Sampling a few rows of a matrix is enough to detect
the grid.
"""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from genloop_models.checkpoint.compressed import CompressedCheckpoint
from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert.quantize.blocks import fraction_on_grid
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import warn
from genloop_models.families import FAMILIES
from genloop_models.families.quantization import GROUP_SIZE, is_trained_for_q4_0
from genloop_models.package.assistant import MODEL_TYPES as ASSISTANT_TYPES
from genloop_models.package.section import Section

_NAMED_FOR_Q4_0 = re.compile(r"qat.*q4_0", re.IGNORECASE)
_SAMPLE_WEIGHTS = 2048
# A matrix counts as on a grid if this fraction of its sampled groups is. In an ordinary matrix
# almost none are.
_MIN_ON_GRID_FRACTION = 0.9


def mark_on_grid(
    recipe: Recipe, checkpoint: Checkpoint, adapted_names: Collection[str] = ()
) -> Recipe:
    """Find the matrices that int4 stores losslessly, as after quantisation-aware training.

    Return a copy of `recipe` with those matrices' names in `on_grid`. The matrices in
    `adapted_names` are excluded, because merging a LoRA adapter changes their values.
    """
    if recipe.bits != 4 or checkpoint.forms:
        return recipe
    sizes = _matrix_sizes(checkpoint, "")
    found = {name for name in sizes if _is_on_grid(checkpoint, name)}
    kept = frozenset(found.difference(adapted_names))
    is_mostly_on_grid = _covers_most_layer_weights(kept, sizes)
    if _covers_most_layer_weights(found, sizes) and not is_mostly_on_grid:
        warn(
            "The adapter moves these weights off the 4-bit grid that they were trained for, and "
            "rounding them to int4 again may undo much of a small change. int8 keeps it."
        )
    return replace(recipe, on_grid=kept, is_mostly_on_grid=is_mostly_on_grid)


def is_made_for_int4(folder: Path, config: dict[str, Any]) -> bool:
    """Return whether a checkpoint was trained for 4-bit weights, or already stores them.

    To keep loading quick, only the first decoder layer is examined. The answer is yes if over half
    of its weights are in such 4-bit matrices.
    """
    if str(config.get("model_type")) not in (*FAMILIES, *ASSISTANT_TYPES):
        return False
    checkpoint = CompressedCheckpoint(folder)
    sizes = _matrix_sizes(checkpoint, "layers.0.")
    return _covers_most_layer_weights([n for n in sizes if _is_on_grid(checkpoint, n)], sizes)


def _matrix_sizes(checkpoint: Checkpoint, prefix: str) -> dict[str, int]:
    return {
        name: math.prod(entry.shape)
        for name, entry in checkpoint.entries.items()
        if name.startswith(prefix) and len(entry.shape) > 1 and entry.is_float and all(entry.shape)
    }


def _covers_most_layer_weights(names: Collection[str], sizes: dict[str, int]) -> bool:
    """Return whether the named matrices hold over half of all the decoder layers' weights."""
    layers = {name: size for name, size in sizes.items() if name.startswith("layers.")}
    return 2 * sum(layers.get(name, 0) for name in names) > sum(layers.values())


def _is_on_grid(checkpoint: Checkpoint, name: str) -> bool:
    *outputs, inputs = checkpoint.entries[name].shape
    if inputs % GROUP_SIZE:
        return False
    if name in checkpoint.int4_names:
        return True
    if name.startswith("layers.") and is_declared_for_q4_0(checkpoint.folder):
        return True
    rows = math.prod(outputs)
    stop = min(rows // 2 + math.ceil(_SAMPLE_WEIGHTS / inputs), rows)
    return fraction_on_grid(checkpoint.rows(name, rows // 2, stop)) >= _MIN_ON_GRID_FRACTION


def is_declared_for_q4_0(folder: Path) -> bool:
    """Return whether a checkpoint declares quantisation-aware training for llama.cpp's Q4_0.

    The declaration may be in the checkpoint's name or in config.json. An int4 conversion of such a
    checkpoint uses Q4_0's rounding, which is the rounding that the model was trained for.
    """
    if not folder.is_dir():  # A GGUF file's weights are rounded already.
        return False
    is_named = _NAMED_FOR_Q4_0.search(_release_name(folder))
    return bool(is_named) or is_trained_for_q4_0(Section.read(folder, "config.json"))


def _release_name(folder: Path) -> str:
    """Return the name of a checkpoint's folder.

    In the Hugging Face cache, where the path ends in `NAME/snapshots/COMMIT`, return NAME.
    """
    folder = folder.resolve()
    return folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
