"""Translates a GGUF language model to a transformers configuration and tensor names."""

import math
import re
from collections.abc import Callable
from typing import Any

from genloop_models.checkpoint.gguf.header import Header
from genloop_models.checkpoint.gguf.weights import (
    GgufWeight,
    changed,
    gate_then_up,
    in_halves,
    part,
)
from genloop_models.errors import ModelError
from genloop_models.families.config import FULL, SLIDING, every_nth_full
from genloop_models.package.section import Section

Config = dict[str, Any]
Weights = dict[str, GgufWeight]

# The last two names come from forks of llama.cpp.
ASSISTANTS = "gemma4-assistant", "gemma4_assistant", "gemma4_mtp"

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
_OF_NO_USE = re.compile(r"(v|a|mm)\.|masked_embd_|rope_freqs\.")
_NEVER_TURNED = 1e9  # A RoPE divisor this large marks channels that are not rotated.
_GEMMA3_27B_LAYERS, _GEMMA3_SCALED_CONTEXT = 62, 131072


def read_decoder(header: Header) -> tuple[Config, Weights]:
    """Return the language model's config.json, and its weights under transformers' names."""
    architecture = header.metadata.value("general.architecture", str)
    if architecture == "clip":
        raise ModelError(
            f"{header.path} is an mmproj file, which holds only encoders. Give the model's own "
            "file, and keep this one beside it."
        )
    if architecture not in _FAMILIES:
        raise ModelError(
            f"{header.path} has the architecture {architecture!r:.60}, which genloop does not "
            f"read from GGUF. It reads {', '.join(name for name in _FAMILIES if name.isalnum())} "
            "and Gemma 4's assistants. Try the model's safetensors checkpoint, or an ONNX export."
        )
    keys = header.keys(architecture)
    stored = {
        name: GgufWeight.of(tensor)
        for name, tensor in header.tensors.items()
        if name == _ROPE_DIVISORS or not _OF_NO_USE.match(name)
    }
    config = _FAMILIES[architecture](keys, stored)
    stored.pop(_ROPE_DIVISORS, None)
    _split_and_join(stored, config.get("text_config", config))
    if architecture == "llama":
        for name in filter(re.compile(r"blk\.\d+\.attn_[qk]\.").match, stored):
            stored[name] = in_halves(stored[name], config["head_dim"])
    if architecture == "gemma3":
        for name in (name for name in stored if name.endswith("norm.weight")):
            stored[name] = changed(stored[name], lambda gain: gain - 1)
    names = _GEMMA_NAMES if architecture.startswith("gemma") else _LAYER_NAMES
    return config, {_renamed(name, names): weight for name, weight in stored.items()}


def _renamed(name: str, layer_names: dict[str, str]) -> str:
    """Return transformers' name for a GGUF tensor.

    `layer_names` maps GGUF's names within a decoder layer to transformers' names. An unknown module
    keeps its GGUF name.
    """
    layer = re.match(r"blk\.(\d+)\.", name)
    names, own = (layer_names, name[layer.end() :]) if layer else (_TOP_NAMES, name)
    module, _, parameter = own.rpartition(".")
    own = names.get(own) or f"{names.get(module, module)}.{parameter}"
    return f"layers.{layer[1]}.{own}" if layer else own


def _split_and_join(stored: Weights, config: Config) -> None:
    """Regroup the tensors in `stored` to match transformers' layout.

    Each fused QKV tensor is split into Q, K and V. The experts' gate and up projections are joined
    into one tensor.
    """
    for name in list(stored):
        if match := re.fullmatch(r"(blk\.\d+\.)ffn_gate_exps\.weight", name):
            if up := stored.pop(f"{match[1]}ffn_up_exps.weight", None):
                stored[f"{match[1]}ffn_gate_up_exps.weight"] = gate_then_up(stored.pop(name), up)
        elif match := re.fullmatch(r"blk\.(\d+)\.attn_qkv\.(\w+)", name):
            fused, layer = (
                stored.pop(name),
                config.get("per_layer_config", {}).get(match[1], config),
            )
            queries = config["num_attention_heads"] * layer["head_dim"]
            keys = layer["num_key_value_heads"] * layer["head_dim"]
            if fused.shape[0] != queries + 2 * keys:
                raise fused.misshapen(f"{queries + 2 * keys} outputs")
            bounds = (0, queries), (queries, keys), (queries + keys, keys)
            for letter, (first, count) in zip("qkv", bounds, strict=True):
                stored[f"blk.{match[1]}.attn_{letter}.{match[2]}"] = part(fused, first, count)


def _common(keys: Section, stored: Weights, epsilon: float | None = None) -> Config:
    if (table := stored.get("token_embd.weight")) is None:
        raise ModelError(f"{keys.file} lacks the tensor token_embd.weight, so it holds no model.")
    width, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    layers = keys.integer("block_count", high=1024)
    head_size = keys.integer("attention.key_length", width // heads or None)
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.require(key, head_size)
    keys.require("attention.causal", True)
    keys.require("pooling_type", 0)  # Only embedding models pool.
    return {
        "vocab_size": table.shape[0],
        "hidden_size": width,
        "intermediate_size": _each_layer(keys, "feed_forward_length", layers)[0],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": _each_layer(keys, "attention.head_count_kv", layers, heads)[0],
        "head_dim": head_size,
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": _decimal(keys.number("attention.layer_norm_rms_epsilon", epsilon)),
        "tie_word_embeddings": "output.weight" not in stored,
    }


def _each_layer(keys: Section, key: str, layers: int, default: int | None = None) -> list[int]:
    if not isinstance(keys.values.get(key), list):
        return [keys.integer(key, default)] * layers
    if len(numbers := keys.items(key, int)) != layers:
        raise keys.error(key, f"a number for each of {layers} layers")
    return list(numbers)


def _decimal(number: float) -> float:
    """Round a float32 value to 7 significant digits.

    This usually recovers the decimal that the model's author wrote, such as 1e-6.
    """
    return float(f"{number:.7g}")


def _rope(keys: Section, stored: Weights, theta: float) -> Config:
    rope: Config = {"rope_theta": keys.number("rope.freq_base", theta)}
    factor = keys.get("rope.scaling.factor", float) or keys.get("rope.scale_linear", float)
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    if _ROPE_DIVISORS in stored:
        keys.require("rope.scaling.factor", 1)
        divisors = stored[_ROPE_DIVISORS].whole().ravel().tolist()
        turned = sum(divisor < _NEVER_TURNED for divisor in divisors)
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
        keys.require("rope.scaling.attn_factor", 1)
        keys.require("rope.scaling.yarn_log_multiplier", 0)
        rope["original_max_position_embeddings"] = keys.count(
            "rope.scaling.original_context_length"
        )
        rope["attention_factor"] = keys.optional_number("rope.scaling.yarn_attn_factor")
        for name in ("beta_fast", "beta_slow"):
            rope[name] = keys.optional_number(f"rope.scaling.yarn_{name}")
    return rope


def _llama_like(model_type: str) -> Callable[[Section, Weights], Config]:
    def describe(keys: Section, stored: Weights) -> Config:
        keys.require("expert_count", 0)
        return _common(keys, stored) | {
            "model_type": model_type,
            "rope_parameters": _rope(keys, stored, 1e4),
            "attention_bias": "blk.0.attn_output.bias" in stored,
            "mlp_bias": "blk.0.ffn_down.bias" in stored,
        }

    return describe


def _layer_types(keys: Section, layers: int) -> list[str]:
    key = "attention.sliding_window_pattern"
    if not keys.count("attention.sliding_window"):
        return [FULL] * layers
    if not isinstance(keys.values.get(key), list):
        return every_nth_full(keys.integer(key, 6), layers)
    if len(pattern := keys.values[key]) != layers:
        raise keys.error(key, f"true or false for each of {layers} layers")
    return [SLIDING if slides else FULL for slides in pattern]


def _gemma(keys: Section, stored: Weights) -> Config:
    config = _common(keys, stored, epsilon=1e-6)
    local = keys.number("rope.freq_base_swa", keys.number("rope.local.freq_base", 1e4))
    full = _rope(keys, stored, keys.number("rope.global.freq_base", 1e6))
    return config | {
        "layer_types": _layer_types(keys, config["num_hidden_layers"]),
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": {SLIDING: {"rope_theta": local}, FULL: full},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None,
    }


def _gemma3(keys: Section, stored: Weights) -> Config:
    config = _gemma(keys, stored)
    # ollama leaves out the scaling that every size with a vision encoder has.
    is_long = config["max_position_embeddings"] >= _GEMMA3_SCALED_CONTEXT
    if keys.has("vision.block_count") and is_long and not keys.has("rope.scaling.factor"):
        config["rope_parameters"][FULL] |= {"rope_type": "linear", "factor": 8}
    # Files seldom give the attention scale. It comes from the head size, except in the 27B model.
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    size = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    scale = keys.optional_number("attention.scale")
    return config | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": math.pow(max(scale, 1e-9), -2) if scale else size,
    }


def _gemma4(keys: Section, stored: Weights) -> Config:
    config = _gemma(keys, stored)
    layers, types = config["num_hidden_layers"], config["layer_types"]
    if types[-1] != FULL:
        raise keys.error("attention.sliding_window_pattern", "a last layer that does not slide")
    sizes = {FULL: config["head_dim"], SLIDING: keys.integer("attention.key_length_swa")}
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.require(key, sizes[SLIDING])
    kv_heads = _each_layer(keys, "attention.head_count_kv", layers, config["num_attention_heads"])
    widths, first_full = _each_layer(keys, "feed_forward_length", layers), types.index(FULL)
    has_values = any(f"blk.{first_full}.attn_{name}.weight" in stored for name in ("v", "qkv"))
    extra_table = stored.get("per_layer_token_embd.weight")
    config |= {
        "model_type": "gemma4_text",
        "head_dim": sizes[SLIDING],
        "per_layer_config": {
            str(index): {"num_key_value_heads": kv_heads[index], "head_dim": sizes[kind]}
            for index, kind in enumerate(types)
        },
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0, low=0),
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, low=0),
        "vocab_size_per_layer_input": extra_table.shape[0] if extra_table else None,
    }
    if experts := keys.count("expert_count"):
        config |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": keys.integer("expert_used_count"),
            "moe_intermediate_size": _each_layer(keys, "expert_feed_forward_length", layers)[0],
        }
    return config


def _assistant(keys: Section, stored: Weights) -> Config:
    text = _gemma4(keys, stored)
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": keys.integer("embedding_length_out"),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }


_FAMILIES: dict[str, Callable[[Section, Weights], Config]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(ASSISTANTS, _assistant),
    **{name: _llama_like(name) for name in ("llama", "qwen2", "qwen3")},
}
