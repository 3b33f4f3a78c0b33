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
    """Write random weights for the configuration of the checkpoint `like`, with `changes`.

    `edit(name, values)` may alter each tensor.
    """

    def draw(name, shape, model, random):
        noise = random.standard_normal(shape)
        values = 1 + 0.1 * noise if len(shape) < 2 else noise / np.sqrt(shape[-1])
        if "q_norm" in name:  # Large queries fix on one key, which magnifies any rounding.
            values = 0.3 * values - model.norm_offset
        return edit(name, values)

    return drawn_checkpoint(folder, like, draw, changes)


def drawn_checkpoint(folder, like, draw, changes):
    """Write a checkpoint with the configuration of `like`, and `changes` to its text model.

    `draw(name, shape, architecture, seeded_generator)` gives each tensor that the converter needs.
    """
    config = json.loads((like / "config.json").read_text("utf-8"))
    config.get("text_config", config).update(changes)
    model, random = families.read_architecture(config), np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):
        shapes = build_graphs(model, Recipe.choose("fp32", Capabilities("cpu")))[1].required_shapes
    tensors = {
        f"model.{name}": np.asarray(draw(name, shape, model, random), np.float32)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder
