"""Checkpoints of random weights, for geometries and ranges that the committed ones lack."""

import json
import warnings

import numpy as np
import safetensors.numpy

from genloop_models import families
from genloop_models.capabilities import Capabilities
from genloop_models.convert.package import build_graphs
from genloop_models.convert.recipe import Recipe


def random_checkpoint(folder, like, edit=lambda name, values: values, **changes):
    """With the configuration of the checkpoint `like`, changed. `edit` may alter each tensor."""
    config = json.loads((like / "config.json").read_text("utf-8"))
    config.get("text_config", config).update(changes)
    with warnings.catch_warnings(action="ignore"):
        recipe = Recipe.choose("fp32", Capabilities("cpu"))
        model = families.describe(config)
        needed = build_graphs(model, recipe)[1].needed
    random, tensors = np.random.default_rng(0), {}
    for name, shape in needed.items():
        noise = random.standard_normal(shape)
        values = 1 + 0.1 * noise if len(shape) < 2 else noise / np.sqrt(shape[-1])
        if "q_norm" in name:  # Large queries fix on one key, which magnifies any rounding.
            values = 0.3 * values - model.norm_offset
        tensors[name] = np.asarray(edit(name, values), np.float32)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder
