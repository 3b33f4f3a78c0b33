"""Reads the configuration of Gemma 3's language model.

Published config.json files omit most keys, so this module supplies the defaults.
"""

from genloop_models.families.architecture import Architecture, DecoderLayer
from genloop_models.families.config import (
    FULL,
    SLIDING,
    every_nth_full,
    read_activation,
    read_head_size,
    read_layer_count,
    read_layer_types,
)
from genloop_models.families.rope import read_rope
from genloop_models.package.section import Section


def read_architecture(root: Section) -> Architecture:
    config = root.section("text_config") if root.has("text_config") else root
    config.require_if_set("use_bidirectional_attention", False)
    config.require_if_set("attn_logit_softcapping", None)
    hidden_size = config.integer("hidden_size", 2304)
    head_size = read_head_size(config, 256)
    context_length = config.integer("max_position_embeddings", 131072)
    biased = config.flag("attention_bias")

    def layer(kind: str) -> DecoderLayer:
        rope = config.section("rope_parameters").section(kind)
        if kind == SLIDING:
            theta = config.positive_number("rope_local_base_freq", 1e4)
        else:
            theta = config.positive_number("rope_theta", 1e6)
            rope = config.section("rope_scaling") if config.has("rope_scaling") else rope
        return DecoderLayer(
            kv_heads=config.integer("num_key_value_heads", 4),
            head_size=head_size,
            mlp_size=config.integer("intermediate_size", 9216),
            rope=read_rope(rope, theta, head_size, context_length),
            window=config.integer("sliding_window", 4096) if kind == SLIDING else None,
        )

    config.section("rope_parameters").allow_only((SLIDING, FULL))
    period = config.integer("sliding_window_pattern", 6)
    pattern = every_nth_full(period, read_layer_count(config, 26))
    return Architecture(
        model_type="gemma3_text",
        vocab_size=config.integer("vocab_size", 262208),
        hidden_size=hidden_size,
        heads=config.integer("num_attention_heads", 8),
        layers=tuple(map(layer, read_layer_types(config, pattern))),
        context_length=context_length,
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        tied_head=root.flag("tie_word_embeddings", True),
        attention_scale=config.positive_number("query_pre_attn_scalar", 256) ** -0.5,
        qkv_bias=biased,
        output_bias=biased,
        qk_norm=True,
        norm_offset=1.0,
        sandwich_norms=True,
        embedding_scale=hidden_size**0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
        omitted_part="Gemma 3's vision encoder" if root.has("vision_config") else None,
    )
