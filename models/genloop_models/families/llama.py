"""Reads the configuration of Llama and of similar model families.

These families differ from Llama only in their sliding windows, biases and norms.
"""

from dataclasses import replace

from genloop_models.families.architecture import Architecture, DecoderLayer
from genloop_models.families.config import (
    FULL,
    SLIDING,
    read_activation,
    read_head_size,
    read_layer_count,
    read_layer_types,
)
from genloop_models.families.rope import read_rope, rope_settings
from genloop_models.package.section import Section


def read_llama(config: Section) -> Architecture:
    biased = config.flag("attention_bias")
    return replace(
        _read_llama_like(config, "llama", context_length=2048),
        qkv_bias=biased,
        output_bias=biased,
        mlp_bias=config.flag("mlp_bias"),
    )


def read_mistral(config: Section) -> Architecture:
    model = _read_llama_like(config, "mistral", context_length=131072, default_kv_heads=8)
    return _with_windows(model, config, first_sliding=0)


def read_qwen2(config: Section) -> Architecture:
    return replace(_read_qwen(config, "qwen2"), qkv_bias=True)


def read_qwen3(config: Section) -> Architecture:
    biased = config.flag("attention_bias")
    model = _read_qwen(config, "qwen3", default_head_size=128)
    return replace(model, qk_norm=True, qkv_bias=biased, output_bias=biased)


def _read_qwen(
    config: Section, model_type: str, default_head_size: int | None = None
) -> Architecture:
    config.require_if_set("dual_chunk_attention_config", None)
    model = _read_llama_like(config, model_type, context_length=32768, head_size=default_head_size)
    if not config.flag("use_sliding_window"):
        return model
    return _with_windows(model, config, config.integer("max_window_layers", 28, low=0))


def _with_windows(model: Architecture, config: Section, first_sliding: int) -> Architecture:
    # Here a null differs from an absent key: it turns the window off.
    if "sliding_window" in config.values and not config.has("sliding_window"):
        return model
    window = config.integer("sliding_window", 4096)
    types = read_layer_types(
        config, [SLIDING if index >= first_sliding else FULL for index in range(len(model.layers))]
    )
    layers = (
        replace(layer, window=window if kind == SLIDING else None)
        for layer, kind in zip(model.layers, types, strict=True)
    )
    return replace(model, layers=tuple(layers))


def _read_llama_like(
    config: Section,
    model_type: str,
    context_length: int,
    default_kv_heads: int | None = None,
    head_size: int | None = None,
) -> Architecture:
    """Return the architecture that a Llama-like config.json describes.

    `context_length`, `default_kv_heads` and `head_size` apply only if the file omits those values.
    """
    config.require_if_set("partial_rotary_factor", 1)
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = read_head_size(config, head_size or hidden_size // heads)
    context_length = config.integer("max_position_embeddings", context_length)
    rope = rope_settings(config)
    layer = DecoderLayer(
        kv_heads=config.integer("num_key_value_heads", default_kv_heads or heads),
        head_size=head_size,
        mlp_size=config.integer("intermediate_size"),
        rope=read_rope(rope, config.positive_number("rope_theta", 1e4), head_size, context_length),
    )
    return Architecture(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        heads=heads,
        layers=(layer,) * read_layer_count(config),
        context_length=context_length,
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
        activation=read_activation(config, "hidden_act", "silu"),
        tied_head=config.flag("tie_word_embeddings"),
        attention_scale=head_size**-0.5,
    )
