"""The `config.json` of each tiny model, spelt as published checkpoints spell theirs."""

from typing import Any

Config = dict[str, Any]

BEGIN_IMAGE, IMAGE, END_IMAGE = 505, 507, 509
BEGIN_AUDIO, AUDIO, END_AUDIO = 506, 508, 510

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 2,
    "eos_token_id": [1, 106],
    "pad_token_id": 0,
    "dtype": "float32",
}
_SMALL = {"hidden_size": 32, "intermediate_size": 64, "dtype": "bfloat16"}
_GEMMA = _SIZES | {
    "sliding_window": 16,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
}
_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 512,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
TOWER = {
    "model_type": "gemma4_vision",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "pooling_kernel_size": 3,
    "position_embedding_size": 32,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 64,
    "use_clipped_linears": False,
    "standardize": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}


def layers(pattern: str) -> Config:
    """S for a sliding layer, F for a full one."""
    kinds = {"S": "sliding_attention", "F": "full_attention"}
    return {"layer_types": [kinds[letter] for letter in pattern], "num_hidden_layers": len(pattern)}


def alone(text: Config, name: str = "Gemma4") -> Config:
    return text | {"architectures": [f"{name}ForCausalLM"]}


def wrapped(text: Config, vision: Config | None) -> Config:
    """A multimodal Gemma 4. Its media tokens are moved into the tiny vocabulary."""
    unified = "unified" in text["model_type"]
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [f"Gemma4{'Unified' if unified else ''}ForConditionalGeneration"],
        "text_config": text,
        "vision_config": vision,
        "audio_config": None,
        "tie_word_embeddings": True,
        "dtype": text["dtype"],
        "eos_token_id": [1, 106],
        "boi_token_id": BEGIN_IMAGE,
        "boa_token_id": BEGIN_AUDIO,
        "image_token_id": IMAGE,
        "audio_token_id": AUDIO,
        "eoi_token_id": END_IMAGE,
        "eoa_token_index": END_AUDIO,
        "video_token_id": 511,
    }


_LARGE = {
    **_GEMMA4,
    **layers("SSSSSF"),
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
DENSE = _LARGE | {"model_type": "gemma4_unified_text"}
MOE = _LARGE | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
SILU_MOE = MOE | {"hidden_activation": "silu"}  # mobius gives every expert SiLU.
EDGE = {
    **_GEMMA4,
    **layers("SSFSSFSSF"),
    "num_key_value_heads": 1,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
}
GEMMA2 = {
    **alone(_GEMMA, "Gemma2"),
    **layers("SFSF"),
    "model_type": "gemma2",
    "query_pre_attn_scalar": 16,
    "rope_theta": 1e4,
    "attn_logit_softcapping": 50.0,
}
LLAMA = alone(_SIZES, "Llama") | {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_act": "silu",
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}

CHECKPOINTS = {
    "gemma4-dense": wrapped(DENSE, None),
    "gemma4-edge": wrapped(EDGE, TOWER),
    "gemma4-moe": wrapped(MOE, TOWER),
}

ROPE_SCALINGS = {
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "linear": {"type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
    "yarn-tuned": {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 16,
        "beta_slow": 2,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
        "truncate": False,
    },
}


def _like_llama(name: str, **settings: Any) -> Config:
    return alone(LLAMA | _SMALL, name) | {"model_type": name.lower()} | settings


# Between them, these use every setting that the three checkpoints above do not.
FAMILIES = {
    "llama": _like_llama(
        "Llama", rope_scaling=ROPE_SCALINGS["llama3"], attention_bias=True, mlp_bias=True
    ),
    "llama-narrow": _like_llama(
        "Llama",
        head_dim=8,
        hidden_act="gelu",
        rope_scaling=ROPE_SCALINGS["yarn-tuned"],
        tie_word_embeddings=True,
        dtype="float16",
    ),
    "mistral": _like_llama("Mistral", sliding_window=16),
    "qwen2": _like_llama(
        "Qwen2",
        num_hidden_layers=3,
        use_sliding_window=True,
        sliding_window=16,
        max_window_layers=1,
        rope_scaling=ROPE_SCALINGS["yarn"],
        tie_word_embeddings=True,
    ),
    "qwen3": _like_llama("Qwen3", rope_theta=1e6, tie_word_embeddings=True),
    # Both are spelt as the first published ones are, with no `layer_types`.
    "lfm2": alone(_SIZES | _SMALL, "Lfm2")
    | {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "head_dim": 8,
        "block_ff_dim": 80,
        "block_multiple_of": 32,
        "conv_L_cache": 4,
        "conv_bias": True,
        "norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_embedding": False,
    },
    "qwen3_5": _like_llama(
        "Qwen3_5",
        model_type="qwen3_5_text",
        num_hidden_layers=3,
        full_attention_interval=2,
        linear_conv_kernel_dim=3,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=8,
        linear_value_head_dim=16,
        mtp_num_hidden_layers=1,  # As in any that transformers saves, its weights are absent.
        attention_bias=True,
        rope_parameters=ROPE_SCALINGS["yarn"]
        | {"rope_theta": 1e5, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    ),
    "gemma3": alone(_GEMMA | _SMALL, "Gemma3")
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 24,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": None,
    },
    "gemma4-text": alone(EDGE | _SMALL | layers("SFSF") | {"num_kv_shared_layers": 2}),
    # Its image is longer than its window, and its first full layer has layers after it.
    "gemma4-clipped": wrapped(
        {
            **MOE,
            **_SMALL,
            **layers("SFSF"),
            "intermediate_size": 32,
            "sliding_window": 5,
            "num_kv_shared_layers": 2,
            "moe_intermediate_size": 32,
        },
        TOWER | {"use_clipped_linears": True, "standardize": True, "num_key_value_heads": 1},
    ),
    "gemma4-unified": wrapped(
        DENSE | _SMALL | layers("SSF"),
        {
            "model_type": "gemma4_unified_vision",
            "patch_size": 4,
            "pooling_kernel_size": 3,
            "mm_embed_dim": 32,
            "output_proj_dims": 32,
            "mm_posemb_size": 16,
        },
    ),
}
