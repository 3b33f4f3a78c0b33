"""Reads Gemma 4's vision and audio encoders from a GGUF file.

llama.cpp keeps the encoders in a separate "mmproj" file. ollama may keep them in the model's main
file.
"""

import math
import re
from dataclasses import replace

import numpy as np

from genloop_models.checkpoint.gguf.decoder import Config, Weights
from genloop_models.checkpoint.gguf.header import GgufHeader
from genloop_models.checkpoint.gguf.weights import GgufWeight, transform_weight
from genloop_models.checkpoint.safetensors import Floats
from genloop_models.errors import ModelError
from genloop_models.package.section import Section

_PROJECTIONS = {
    "mm.input_projection": "embed_vision.embedding_projection",
    "mm.a.input_projection": "embed_audio.embedding_projection",
}
_SUBSAMPLING = "audio_tower.subsample_conv_projection"
_TOWER_NAMES = _PROJECTIONS | {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    **{f"a.conv1d.{n}": f"{_SUBSAMPLING}.layer{n}.conv" for n in range(2)},
    **{f"a.conv1d.{n}.norm": f"{_SUBSAMPLING}.layer{n}.norm" for n in range(2)},
    "a.input_projection": f"{_SUBSAMPLING}.input_proj_linear",
    "a.pre_encode.out": "audio_tower.output_proj",
}
_UNIFIED_NAMES = _PROJECTIONS | {
    "v.patch_embd": "vision_embedder.patch_dense",
    "v.patch_norm.1": "vision_embedder.patch_ln1",
    "v.patch_norm.2": "vision_embedder.patch_ln2",
    "v.patch_norm.3": "vision_embedder.pos_norm",
    "v.position_embd.weight": "vision_embedder.pos_embedding",
}
# Two maps of a layer's names: its projections, which may have clamp bounds, and its other tensors.
_VISION_LAYER = (
    {
        **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
        "attn_out": "self_attn.o_proj",
        **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    },
    {
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    },
)
_FEED_FORWARDS = ("", "feed_forward1"), ("_1", "feed_forward2")
_AUDIO_LAYER = (
    {
        **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
        "attn_out": "self_attn.post",
        **{f"ffn_up{end}": f"{name}.ffw_layer_1" for end, name in _FEED_FORWARDS},
        **{f"ffn_down{end}": f"{name}.ffw_layer_2" for end, name in _FEED_FORWARDS},
        "conv_pw1": "lconv1d.linear_start",
        "conv_pw2": "lconv1d.linear_end",
    },
    {
        "attn_pre_norm": "norm_pre_attn",
        "attn_post_norm": "norm_post_attn",
        "ln2": "norm_out",
        "attn_k_rel": "self_attn.relative_k_proj",
        "per_dim_scale.weight": "self_attn.per_dim_scale",
        **{f"ffn_norm{end}": f"{name}.pre_layer_norm" for end, name in _FEED_FORWARDS},
        **{f"ffn_post_norm{end}": f"{name}.post_layer_norm" for end, name in _FEED_FORWARDS},
        "conv_dw": "lconv1d.depthwise_conv1d",
        "conv_norm": "lconv1d.pre_layer_norm",
        "norm_conv": "lconv1d.conv_norm",
    },
)
_LAYERS = {"v": ("vision_tower.encoder", *_VISION_LAYER), "a": ("audio_tower", *_AUDIO_LAYER)}
# Maps ollama's names for the audio encoder's tensors to llama.cpp's.
_OLLAMA_NAMES = {
    "ln1": "attn_pre_norm",
    "ln2": "attn_post_norm",
    "layer_pre_norm": "ln2",
    "linear_pos": "attn_k_rel",
    "a.pre_encode.out": "a.input_projection",
    "mm.a.fc": "a.pre_encode.out",
}
_OLLAMA_NAME = re.compile(
    rf"^(a\.blk\.\d+\.|(?=a\.|mm\.))({'|'.join(map(re.escape, _OLLAMA_NAMES))})(?=\.)"
)
_CLAMP = re.compile(r"\.(in|out)put_m(in|ax)$")
_POOLING = 3  # Patches along the side of an image token. llama.cpp's converter does not record it.


def has_encoders_for(header: GgufHeader, hidden_size: int) -> bool:
    """Return whether the file has a Gemma 4 vision or audio encoder with this output width."""
    values = header.metadata.values
    types = [str(value) for key, value in values.items() if key.endswith("projector_type")]
    types = types or [str(values.get("general.architecture"))]
    widths = {
        header.tensors[name].shape[0]
        for name in (f"{module}.weight" for module in _PROJECTIONS)
        if name in header.tensors
    }
    return widths == {hidden_size} and all(kind.startswith("gemma4") for kind in types)


def read_encoders(header: GgufHeader) -> tuple[Config, Weights]:
    """Read the vision and audio encoders from a GGUF file, in the form that transformers uses.

    Returns a config.json-style dict, built from the GGUF header, and the renamed weights.
    """
    weights = {
        name: GgufWeight.from_tensor(tensor)
        for name, tensor in header.tensors.items()
        # ollama's copy of the clamp bounds.
        if name.startswith(("v.", "a.", "mm.")) and name != "v.clamp_data"
    }
    if "mm.a.fc.weight" in weights:
        weights = {
            _OLLAMA_NAME.sub(lambda match: match[1] + _OLLAMA_NAMES[match[2]], name): weight
            for name, weight in weights.items()
        }
    metadata = header.metadata_under(header.metadata.value("general.architecture", str))
    is_unified = not any(".blk." in name for name in weights)
    config: Config = {"model_type": "gemma4_unified" if is_unified else "gemma4"}
    try:
        if "mm.input_projection.weight" in weights:
            read_vision = _read_patch_embedder if is_unified else _read_vision_tower
            config["vision_config"] = read_vision(metadata, weights)
        if projection := weights.get("mm.a.input_projection.weight"):
            samples = {"audio_embed_dim": projection.shape[-1]}
            config["audio_config"] = samples if is_unified else _read_conformer(metadata, weights)
    except KeyError as key:
        raise ModelError(f"{header.path} lacks the tensor {key}. Download it again.") from None
    for name in filter(_CLAMP.search, weights):
        if weights[name].shape == (1,):
            weights[name] = replace(weights[name], shape=())
    names = _UNIFIED_NAMES if is_unified else _TOWER_NAMES
    return config, {_to_hf_name(name, names): weight for name, weight in weights.items()}


def _to_hf_name(name: str, names: dict[str, str]) -> str:
    prefix, linears = "", dict[str, str]()
    if layer := re.match(r"([va])\.blk\.(\d+)\.", name):
        tower, linears, names = _LAYERS[layer[1]]
        prefix, name = f"{tower}.layers.{layer[2]}.", name[layer.end() :]
    module, _, parameter = name.rpartition(".")
    if module in linears:
        return f"{prefix}{linears[module]}.{parameter.replace('weight', 'linear.weight')}"
    return prefix + (names.get(name) or f"{names.get(module, module)}.{parameter}")


def _channels_last(patches: Floats) -> Floats:
    """Reorder each image patch from llama.cpp's [colour, pixel] to [pixel, colour]."""
    return patches.reshape(*patches.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(patches.shape)


def _read_vision_tower(metadata: Section, weights: Weights) -> Config:
    patches, positions = weights["v.patch_embd.weight"], weights["v.position_embd.weight"]
    patches.require_axes(4)
    positions.require_axes(3)
    weights["v.patch_embd.weight"] = transform_weight(
        patches, lambda values: _channels_last(values.reshape(len(values), -1))
    )
    head_size = weights["v.blk.0.attn_q_norm.weight"].shape[0]
    return {
        "hidden_size": patches.shape[0],
        "patch_size": patches.shape[-1],
        "pooling_kernel_size": metadata.integer("vision.projector.scale_factor", _POOLING),
        "position_embedding_size": positions.shape[1],
        "num_hidden_layers": metadata.integer("vision.block_count"),
        "num_attention_heads": metadata.integer("vision.attention.head_count"),
        "num_key_value_heads": weights["v.blk.0.attn_k.weight"].shape[0] // head_size,
        "head_dim": head_size,
        "intermediate_size": weights["v.blk.0.ffn_up.weight"].shape[0],
        "rms_norm_eps": metadata.positive_number("vision.attention.layer_norm_epsilon", 1e-6),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in weights,
        "standardize": "v.std_bias" in weights,
    }


def _read_patch_embedder(metadata: Section, weights: Weights) -> Config:
    positions = weights["v.position_embd.weight"]
    positions.require_axes(3)
    weights["v.position_embd.weight"] = transform_weight(positions, lambda x: x.swapaxes(0, 1))
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        weights[name] = transform_weight(weights[name], _channels_last)
    return {
        "patch_size": math.isqrt(weights["v.patch_embd.weight"].shape[-1] // 3),
        "pooling_kernel_size": 1,
        "mm_posemb_size": positions.shape[1],
        "mm_embed_dim": positions.shape[2],
        "rms_norm_eps": metadata.positive_number("vision.attention.layer_norm_epsilon", 1e-6),
    }


def _read_conformer(metadata: Section, weights: Weights) -> Config:
    for name in (name for name in weights if name.startswith("a.blk.")):
        if name.endswith("per_dim_scale.weight"):  # llama.cpp's converter applied softplus.
            weights[name] = transform_weight(
                weights[name], lambda x: np.log(np.expm1(np.maximum(x, 1e-30)))
            )
        elif name.endswith("conv_dw.weight"):
            weights[name] = transform_weight(weights[name], lambda x: x.reshape(len(x), 1, -1))
    output = weights["a.pre_encode.out.weight"]
    return {
        "hidden_size": output.shape[-1],
        "output_proj_dims": output.shape[0],
        "num_hidden_layers": metadata.integer("audio.block_count"),
        "num_attention_heads": metadata.integer("audio.attention.head_count"),
        "subsampling_conv_channels": [weights[f"a.conv1d.{n}.weight"].shape[0] for n in range(2)],
        "conv_kernel_size": weights["a.blk.0.conv_dw.weight"].shape[-1],
        "use_clipped_linears": "a.blk.0.attn_q.input_min" in weights,
        "rms_norm_eps": metadata.positive_number("audio.attention.layer_norm_epsilon", 1e-6),
    }
