"""Graphs for Gemma 4's five published sizes, built without their weights."""

import math

import pytest

from genloop_models import families
from genloop_models.convert.package import build_graphs
from genloop_models.convert.recipe import Recipe
from models.convert.harness import GPU

KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "sliding_window",
    "num_attention_heads",
    "num_key_value_heads",
    "num_global_key_value_heads",
    "num_kv_shared_layers",
)
SIZES = {
    "E2B": (35, 1536, 6144, 512, 8, 1, None, 20),
    "E4B": (42, 2560, 10240, 512, 8, 2, None, 18),
    "12B": (48, 3840, 15360, 1024, 16, 8, 1, 0),
    "26B-A4B": (30, 2816, 2112, 1024, 16, 8, 2, 0),
    "31B": (60, 5376, 21504, 1024, 32, 16, 4, 0),
}


def published_config(name):
    small, period = name.startswith("E"), 5 if name == "E2B" else 6
    text = dict(zip(KEYS, SIZES[name], strict=True))
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    text |= {
        "layer_types": kinds * (text["num_hidden_layers"] // period),
        "vocab_size": 262144,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072 if small else 262144,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 256 if small else 0,
        "attention_k_eq_v": not small,
        "use_bidirectional_attention": None if small else "vision",
        "use_double_wide_mlp": name == "E2B",
        "enable_moe_block": name == "26B-A4B",
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    }
    model_type = "gemma4_unified" if name == "12B" else "gemma4"
    return {"model_type": model_type, "text_config": text, "vision_config": {}}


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
def test_cache_sizes(name, caches, kib_per_token, mib_at_32k, billions):
    """Each pair is for sliding and for full layers."""
    model = families.describe(published_config(name))
    graphs, weights = build_graphs(model, Recipe.choose("int4", GPU))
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

    counts = {key: math.prod(shape) for key, shape in weights.needed.items()}
    in_text = sum(count for key, count in counts.items() if "vision" not in key)
    assert in_text / 1e9 == pytest.approx(billions, abs=0.05)
    # 4.5 bits a weight, and a little for the parts that stay wider: no rope tables, no copies.
    assert weights.nbytes * 8 / sum(counts.values()) < 4.9
