"""Graphs for Gemma 4's five published sizes, built without their weights."""

import json
import math

import pytest

from genloop_models import families
from genloop_models.convert.package import build_graphs
from genloop_models.convert.recipe import Recipe
from models.convert.harness import DATA, GPU, int8_matrices

CONFIGS = json.loads((DATA / "families" / "gemma4_sizes.json").read_text())
RECIPE = Recipe.choose("int4", GPU)


def window_of(node):
    if node.op_type == "GroupQueryAttention":
        return max(node.attributes["local_window_size"].value, 0)
    values = [node.inputs[3]]
    while values:
        if source := values.pop().producer():
            if source.op_type == "Less":
                return int(source.inputs[1].const_value.numpy())
            values += source.inputs
    return 0


@pytest.mark.parametrize(
    ("name", "caches", "kib_per_token", "mib_at_32k", "billions"),
    [
        ("E2B", (12, 3), (12, 6), 198, 4.6),
        ("E4B", (20, 4), (40, 16), 532, 7.5),
        ("12B", (40, 8), (320, 16), 832, 11.9),
        ("26B-A4B", (25, 5), (200, 20), 840, 25.2),
        ("31B", (50, 10), (800, 80), 3360, 30.7),
    ],
)
def test_cache_and_weight_sizes(name, caches, kib_per_token, mib_at_32k, billions):
    """Each pair is for sliding and for full layers."""
    model = families.read_architecture(CONFIGS[name])
    graphs, weights = build_graphs(model, RECIPE)
    tensors = [
        (window_of(past.consumers()[0]), past.shape[1] * past.shape[3] * past.dtype.itemsize)
        for past in graphs["decoder"].graph.inputs
        if past.name.startswith("past_key_values.")
    ]
    kinds = [
        [size for window, size in tensors if bool(window) == slides] for slides in (True, False)
    ]
    assert tuple(len(sizes) / 2 for sizes in kinds) == caches
    assert tuple(sum(sizes) / 2**10 for sizes in kinds) == kib_per_token
    assert sum((window or 32768) * size for window, size in tensors) / 2**20 == mib_at_32k

    counts = {key: math.prod(shape) for key, shape in weights.required_shapes.items()}
    in_text = sum(count for key, count in counts.items() if "vision" not in key)
    assert in_text / 1e9 == pytest.approx(billions, abs=0.05)
    is_wide = name in ("E2B", "E4B", "26B-A4B")
    wide = int8_matrices(graphs["decoder"], graphs["embedding"])
    assert wide == ({"embed_tokens"} if is_wide else set())
    # 4.5 bits a weight, and a little for the parts that stay wider: no rope tables, no copies.
    wider_head = 4 * counts["embed_tokens.weight"] if is_wide else 0
    assert 4.5 < (weights.nbytes * 8 - wider_head) / sum(counts.values()) < 4.9


@pytest.mark.parametrize(
    ("name", "tensors", "weights"), [("E2B", 752, 307_184_384), ("12B", 1, 2_457_600)]
)
def test_audio_encoders_read_as_many_tensors_as_transformers_has(name, tensors, weights):
    config = CONFIGS[name] | {"audio_config": {}}  # The defaults are the published sizes.
    needed = build_graphs(families.read_architecture(config), RECIPE)[1].required_shapes
    sizes = [math.prod(shape) for key, shape in needed.items() if "audio" in key]
    assert (len(sizes), sum(sizes)) == (tensors, weights)
