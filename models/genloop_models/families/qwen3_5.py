"""Qwen3.5's dense text model: gated delta-rule layers, with gated attention every few layers."""

from dataclasses import replace

from genloop_models.families.architecture import Architecture, DecoderLayer, DeltaNet, Rope
from genloop_models.families.config import (
    FULL,
    every_nth_full,
    read_head_size,
    read_layer_count,
    read_layer_types,
)
from genloop_models.families.rope import read_rope, rope_settings
from genloop_models.package.section import Section

_LINEAR = "linear_attention"
_SILU = "silu", "swish"


def read_architecture(root: Section) -> Architecture:
    config = root.section("text_config") or root
    config.require_if_set("attn_output_gate", True)
    config.choice("hidden_act", _SILU, "silu")
    config.choice("output_gate_type", _SILU, "silu")
    head_size, biased = read_head_size(config, 256), config.flag("attention_bias")
    context_length = config.integer("max_position_embeddings", 32768)
    attending = DecoderLayer(
        kv_heads=config.integer("num_key_value_heads", 4),
        head_size=head_size,
        mlp_size=config.integer("intermediate_size"),
        rope=_rope(config, head_size, context_length),
    )
    recurrent = replace(attending, recurrence=_delta_net(config))
    period, count = config.integer("full_attention_interval", 4), read_layer_count(config)
    types = read_layer_types(config, every_nth_full(period, count, _LINEAR), _LINEAR)
    has_mtp = config.get("mtp_num_hidden_layers", int) in (None, 1)
    has_mtp = has_mtp and not config.flag("mtp_use_dedicated_embeddings")
    return Architecture(
        model_type="qwen3_5_text",
        vocab_size=config.integer("vocab_size"),
        hidden_size=config.integer("hidden_size"),
        heads=config.integer("num_attention_heads"),
        layers=tuple(attending if kind == FULL else recurrent for kind in types),
        context_length=context_length,
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
        activation="silu",
        tied_head=root.flag("tie_word_embeddings") or config.flag("tie_word_embeddings"),
        attention_scale=head_size**-0.5,
        qkv_bias=biased,
        output_bias=biased,
        qk_norm=True,
        output_gate=True,
        mtp_layer=attending if has_mtp else None,
        norm_offset=1.0,
        omitted_part="Qwen3.5's vision encoder" if root.has("vision_config") else None,
    )


def _delta_net(config: Section) -> DeltaNet:
    net = DeltaNet(
        kernel_size=config.integer("linear_conv_kernel_dim", 4, low=2),
        key_heads=config.integer("linear_num_key_heads", 16),
        key_size=read_head_size(config, 128, "linear_key_head_dim"),
        value_heads=config.integer("linear_num_value_heads", 32),
        value_size=read_head_size(config, 128, "linear_value_head_dim"),
    )
    if net.value_heads % net.key_heads:
        raise config.error("linear_num_value_heads", "a multiple of linear_num_key_heads")
    return net


def _rope(config: Section, head_size: int, context_length: int) -> Rope:
    """Read Qwen3.5's RoPE settings.

    The RoPE rotates only the first channels of each head. The model's multimodal RoPE (M-RoPE) is
    ignored, because it equals plain RoPE for text.
    """
    rope = rope_settings(config)
    owner = rope if rope.has("partial_rotary_factor") else config
    turned = int(head_size * owner.positive_number("partial_rotary_factor", 0.25))
    if turned % 2 or not 0 < turned <= head_size:
        raise owner.error("partial_rotary_factor", "a share that is an even number of channels")
    plain = rope.without("partial_rotary_factor")
    return read_rope(plain, config.positive_number("rope_theta", 1e4), turned, context_length)
