"""Translates a GGUF language model to a transformers configuration and tensor names."""

import math
import re
from collections.abc import Callable
from typing import Any

from genloop_models.checkpoint.gguf.header import GgufHeader
from genloop_models.checkpoint.gguf.weights import (
    GgufWeight,
    join_gate_up,
    slice_rows,
    transform_weight,
    unpermute_qk,
)
from genloop_models.errors import ModelError
from genloop_models.families.config import FULL, SLIDING, every_nth_full
from genloop_models.package.section import Section

Config = dict[str, Any]
Weights = dict[str, GgufWeight]

# The last two names come from forks of llama.cpp.
ASSISTANT_ARCHITECTURES = "gemma4-assistant", "gemma4_assistant", "gemma4_mtp"

_TOP_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GEMMA_NAMES = _LAYER_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    # These are whole names, with no `.weight` in the checkpoint.
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # As ollama has it.
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}
_ROPE_DIVISORS = "rope_freqs.weight"
# Tensors that the decoder's graph does not read.
_IGNORED_TENSORS = re.compile(r"(v|a|mm)\.|masked_embd_|rope_freqs\.")
_UNROTATED_DIVISOR = 1e9  # A RoPE divisor this large marks channels that are not rotated.
_GEMMA3_27B_LAYERS, _GEMMA3_SCALED_CONTEXT = 62, 131072


def read_decoder(header: GgufHeader) -> tuple[Config, Weights]:
    """Return the language model's config.json, and its weights under transformers' names."""
    architecture = header.metadata.value("general.architecture", str)
    if architecture == "clip":
        raise ModelError(
            f"{header.path} is an mmproj file, which holds only encoders. Give the model's own "
            "file, and keep this one beside it."
        )
    if architecture not in _CONFIG_READERS:
        supported = ", ".join(name for name in _CONFIG_READERS if name.isalnum())
        raise ModelError(
            f"{header.path} has the architecture {architecture!r:.60}, which genloop does not "
            f"read from GGUF. It reads {supported} and Gemma 4's assistants. Try the model's "
            "safetensors checkpoint, or an ONNX export."
        )
    metadata = header.metadata_under(architecture)
    weights = {
        name: GgufWeight.from_tensor(tensor)
        for name, tensor in header.tensors.items()
        if name == _ROPE_DIVISORS or not _IGNORED_TENSORS.match(name)
    }
    config = _CONFIG_READERS[architecture](metadata, weights)
    weights.pop(_ROPE_DIVISORS, None)
    _regroup_projections(weights, config.get("text_config", config))
    if architecture == "llama":
        for name in filter(re.compile(r"blk\.\d+\.attn_[qk]\.").match, weights):
            weights[name] = unpermute_qk(weights[name], config["head_dim"])
    if architecture == "gemma3":
        for name in (name for name in weights if name.endswith("norm.weight")):
            weights[name] = transform_weight(weights[name], lambda gain: gain - 1)
    names = _GEMMA_NAMES if architecture.startswith("gemma") else _LAYER_NAMES
    return config, {_to_hf_name(name, names): weight for name, weight in weights.items()}


def _to_hf_name(name: str, layer_names: dict[str, str]) -> str:
    """Return transformers' name for a GGUF tensor.

    `layer_names` maps GGUF's names within a decoder layer to transformers' names. An unknown module
    keeps its GGUF name.
    """
    layer = re.match(r"blk\.(\d+)\.", name)
    names, own = (layer_names, name[layer.end() :]) if layer else (_TOP_NAMES, name)
    module, _, parameter = own.rpartition(".")
    own = names.get(own) or f"{names.get(module, module)}.{parameter}"
    return f"layers.{layer[1]}.{own}" if layer else own


def _regroup_projections(weights: Weights, config: Config) -> None:
    """Regroup the tensors in `weights` to match transformers' layout.

    Each fused QKV tensor is split into Q, K and V. The experts' gate and up projections are joined
    into one tensor.
    """
    for name in list(weights):
        if match := re.fullmatch(r"(blk\.\d+\.)ffn_gate_exps\.weight", name):
            if up := weights.pop(f"{match[1]}ffn_up_exps.weight", None):
                weights[f"{match[1]}ffn_gate_up_exps.weight"] = join_gate_up(weights.pop(name), up)
        elif match := re.fullmatch(r"blk\.(\d+)\.attn_qkv\.(\w+)", name):
            fused = weights.pop(name)
            layer = config.get("per_layer_config", {}).get(match[1], config)
            q_size = config["num_attention_heads"] * layer["head_dim"]
            kv_size = layer["num_key_value_heads"] * layer["head_dim"]
            if fused.shape[0] != q_size + 2 * kv_size:
                raise fused.shape_error(f"{q_size + 2 * kv_size} outputs")
            bounds = (0, q_size), (q_size, kv_size), (q_size + kv_size, kv_size)
            for letter, span in zip("qkv", bounds, strict=True):
                weights[f"blk.{match[1]}.attn_{letter}.{match[2]}"] = slice_rows(fused, *span)


def _common_config(
    metadata: Section, weights: Weights, default_epsilon: float | None = None
) -> Config:
    if (table := weights.get("token_embd.weight")) is None:
        raise ModelError(
            f"{metadata.path} lacks the tensor token_embd.weight, so it holds no model."
        )
    width, heads = metadata.integer("embedding_length"), metadata.integer("attention.head_count")
    num_layers = metadata.integer("block_count", high=1024)
    head_size = metadata.integer("attention.key_length", width // heads or None)
    for key in ("attention.value_length", "rope.dimension_count"):
        metadata.require_if_set(key, head_size)
    metadata.require_if_set("attention.causal", True)
    metadata.require_if_set("pooling_type", 0)  # Only embedding models pool.
    return {
        "vocab_size": table.shape[0],
        "hidden_size": width,
        "intermediate_size": _per_layer_values(metadata, "feed_forward_length", num_layers)[0],
        "num_hidden_layers": num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": _per_layer_values(
            metadata, "attention.head_count_kv", num_layers, heads
        )[0],
        "head_dim": head_size,
        "max_position_embeddings": metadata.integer("context_length"),
        "rms_norm_eps": _round_float32(
            metadata.positive_number("attention.layer_norm_rms_epsilon", default_epsilon)
        ),
        "tie_word_embeddings": "output.weight" not in weights,
    }


def _per_layer_values(
    metadata: Section, key: str, num_layers: int, default: int | None = None
) -> list[int]:
    if not isinstance(metadata.values.get(key), list):
        return [metadata.integer(key, default)] * num_layers
    if len(numbers := metadata.list_of(key, int)) != num_layers:
        raise metadata.error(key, f"a number for each of {num_layers} layers")
    return list(numbers)


def _round_float32(number: float) -> float:
    """Round a float32 to 7 significant digits, to recover the original decimal, such as 1e-6."""
    return float(f"{number:.7g}")


def _rope_parameters(metadata: Section, weights: Weights, default_theta: float) -> Config:
    rope: Config = {"rope_theta": metadata.positive_number("rope.freq_base", default_theta)}
    factor = metadata.get("rope.scaling.factor", float) or metadata.get("rope.scale_linear", float)
    kind = metadata.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    if _ROPE_DIVISORS in weights:
        metadata.require_if_set("rope.scaling.factor", 1)
        divisors = weights[_ROPE_DIVISORS].read_all().ravel().tolist()
        turned = sum(divisor < _UNROTATED_DIVISOR for divisor in divisors)
        if divisors[:turned] == [1] * turned and turned:
            # Add half a pair if truncating `share * pairs` would otherwise lose one.
            share = turned / len(divisors)
            share += (int(share * len(divisors)) < turned) * 0.5 / len(divisors)
            return rope | {"rope_type": "proportional", "partial_rotary_factor": share}
        return rope | {"rope_type": "divided", "divisors": divisors}
    if kind == "none" or not factor:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        metadata.require_if_set("rope.scaling.attn_factor", 1)
        metadata.require_if_set("rope.scaling.yarn_log_multiplier", 0)
        rope["original_max_position_embeddings"] = metadata.optional_count(
            "rope.scaling.original_context_length"
        )
        rope["attention_factor"] = metadata.optional_number("rope.scaling.yarn_attn_factor")
        for name in ("beta_fast", "beta_slow"):
            rope[name] = metadata.optional_number(f"rope.scaling.yarn_{name}")
    return rope


def _llama_config_reader(model_type: str) -> Callable[[Section, Weights], Config]:
    def describe(metadata: Section, weights: Weights) -> Config:
        metadata.require_if_set("expert_count", 0)
        return _common_config(metadata, weights) | {
            "model_type": model_type,
            "rope_parameters": _rope_parameters(metadata, weights, 1e4),
            "attention_bias": "blk.0.attn_output.bias" in weights,
            "mlp_bias": "blk.0.ffn_down.bias" in weights,
        }

    return describe


def _layer_types(metadata: Section, num_layers: int) -> list[str]:
    key = "attention.sliding_window_pattern"
    if not metadata.optional_count("attention.sliding_window"):
        return [FULL] * num_layers
    if not isinstance(metadata.values.get(key), list):
        return every_nth_full(metadata.integer(key, 6), num_layers)
    if len(pattern := metadata.values[key]) != num_layers:
        raise metadata.error(key, f"true or false for each of {num_layers} layers")
    return [SLIDING if slides else FULL for slides in pattern]


def _gemma_config(metadata: Section, weights: Weights) -> Config:
    config = _common_config(metadata, weights, default_epsilon=1e-6)
    number = metadata.positive_number
    local = number("rope.freq_base_swa", number("rope.local.freq_base", 1e4))
    full = _rope_parameters(metadata, weights, number("rope.global.freq_base", 1e6))
    return config | {
        "layer_types": _layer_types(metadata, config["num_hidden_layers"]),
        "sliding_window": metadata.optional_count("attention.sliding_window"),
        "rope_parameters": {SLIDING: {"rope_theta": local}, FULL: full},
        "final_logit_softcapping": metadata.get("final_logit_softcapping", float) or None,
    }


def _gemma3_config(metadata: Section, weights: Weights) -> Config:
    config = _gemma_config(metadata, weights)
    # ollama leaves out the scaling that every size with a vision encoder has.
    is_long = config["max_position_embeddings"] >= _GEMMA3_SCALED_CONTEXT
    if metadata.has("vision.block_count") and is_long and not metadata.has("rope.scaling.factor"):
        config["rope_parameters"][FULL] |= {"rope_type": "linear", "factor": 8}
    # Files seldom give the attention scale. It comes from the head size, except in the 27B model.
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    size = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    scale = metadata.optional_number("attention.scale")
    return config | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": math.pow(max(scale, 1e-9), -2) if scale else size,
    }


def _gemma4_config(metadata: Section, weights: Weights) -> Config:
    config = _gemma_config(metadata, weights)
    num_layers, types = config["num_hidden_layers"], config["layer_types"]
    if types[-1] != FULL:
        raise metadata.error("attention.sliding_window_pattern", "a last layer that does not slide")
    sizes = {FULL: config["head_dim"], SLIDING: metadata.integer("attention.key_length_swa")}
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        metadata.require_if_set(key, sizes[SLIDING])
    kv_heads = _per_layer_values(
        metadata, "attention.head_count_kv", num_layers, config["num_attention_heads"]
    )
    widths = _per_layer_values(metadata, "feed_forward_length", num_layers)
    first_full = types.index(FULL)
    has_values = any(f"blk.{first_full}.attn_{name}.weight" in weights for name in ("v", "qkv"))
    extra_table = weights.get("per_layer_token_embd.weight")
    config |= {
        "model_type": "gemma4_text",
        "head_dim": sizes[SLIDING],
        "per_layer_config": {
            str(index): {"num_key_value_heads": kv_heads[index], "head_dim": sizes[kind]}
            for index, kind in enumerate(types)
        },
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": metadata.integer("attention.shared_kv_layers", 0, low=0),
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": metadata.integer(
            "embedding_length_per_layer_input", 0, low=0
        ),
        "vocab_size_per_layer_input": extra_table.shape[0] if extra_table else None,
    }
    if experts := metadata.optional_count("expert_count"):
        config |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": metadata.integer("expert_used_count"),
            "moe_intermediate_size": _per_layer_values(
                metadata, "expert_feed_forward_length", num_layers
            )[0],
        }
    return config


def _assistant_config(metadata: Section, weights: Weights) -> Config:
    text = _gemma4_config(metadata, weights)
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": metadata.integer("embedding_length_out"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }


_CONFIG_READERS: dict[str, Callable[[Section, Weights], Config]] = {
    "gemma3": _gemma3_config,
    "gemma4": _gemma4_config,
    **dict.fromkeys(ASSISTANT_ARCHITECTURES, _assistant_config),
    **{name: _llama_config_reader(name) for name in ("llama", "qwen2", "qwen3")},
}
