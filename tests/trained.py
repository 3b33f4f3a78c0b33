"""Checkpoints like Google's quantisation-aware releases, in their two formats."""

import json
import re

import ml_dtypes
import numpy as np
import safetensors.numpy

from random_checkpoints import random_checkpoint
from support import DATA, edit_json

# The square root of this width is no power of two, so folding it into a scale would round that.
SIZES = {"hidden_size": 192, "intermediate_size": 64, "moe_intermediate_size": 32}


def random_grid(shape, random):
    """Return random levels and bfloat16 scales. As in Google's, many groups never reach -8."""
    groups = (*shape[:-1], shape[-1] // 32)
    reach = random.choice([8, 8, 7, 7, 6, 5], (*groups, 1))
    levels = random.integers(1 - reach, reach, (*groups, 32))
    levels[..., 5:6] = np.where(reach == 8, -8, reach * random.choice([-1, 1], reach.shape))
    scales = random.uniform(0.15, 0.35, groups) * shape[-1] ** -0.5
    return levels.reshape(shape), scales.astype(ml_dtypes.bfloat16)


def weights_of(levels, scales):
    return levels.astype(np.float32) * np.repeat(scales.astype(np.float32), 32, axis=-1)


def write_trained(name, folder, has_trained_tables=True):
    """Write a float checkpoint whose weights lie on a grid. Return it, and each matrix's grid."""
    like = DATA / "checkpoints" / name
    changes = dict(SIZES)
    if name == "gemma4-edge":
        changes["hidden_size_per_layer_input"] = 32
    random_checkpoint(folder, like, **changes)
    edit_json(folder / "config.json", lambda config: config.update(vision_config=None))
    return folder, put_on_grid(folder, "router" if has_trained_tables else "router|embed_tokens")


def put_on_grid(folder, left_out="router|centroids"):
    random, grids = np.random.default_rng(0), {}
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    tensors = {name: values for name, values in tensors.items() if "vision" not in name}
    for name, values in tensors.items():
        if name.endswith("per_expert_scale"):  # It multiplies the scales, which must stay exact.
            tensors[name] = np.exp2(random.integers(-1, 2, values.shape)).astype(np.float32)
        if values.ndim > 1 and not re.search(left_out, name):
            grids[name] = random_grid(values.shape, random)
            tensors[name] = weights_of(*grids[name])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return grids


def write_compressed(source, grids, folder):
    """Write the same model in compressed-tensors' format. Tables stay floats, as Google's do."""
    tensors = safetensors.numpy.load((source / "model.safetensors").read_bytes())

    def pack(name, levels, scales):
        codes = (levels + 8).astype(np.uint32).reshape(len(levels), -1, 8)
        words = (codes << np.arange(0, 32, 4, dtype=np.uint32)).sum(axis=2, dtype=np.uint32)
        tensors[f"{name}_packed"] = words.view(np.int32)
        tensors[f"{name}_scale"] = np.ascontiguousarray(scales)
        tensors[f"{name}_shape"] = np.array(levels.shape)

    for name, grid in grids.items():
        if "embed_tokens" in name:
            continue
        del tensors[name]
        layer, _, matrix = name.rpartition(".")
        if matrix == "weight":
            pack(name, *grid)
            continue
        halves = ["gate", "up"] if matrix == "gate_up_proj" else ["down"]
        for expert, parts in enumerate(zip(*grid, strict=True)):
            for half, *own in zip(halves, *(np.split(p, len(halves)) for p in parts), strict=True):
                pack(f"{layer}.{expert}.{half}_proj.weight", *own)
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config, real = (
        json.loads((path / "config.json").read_text("utf-8"))
        for path in (source, DATA / "compressed")
    )
    config["quantization_config"] = real["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    return folder
