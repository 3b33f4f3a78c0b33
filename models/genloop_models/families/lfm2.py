"""Reads the configuration of LFM2 models, which mix gated convolution and attention layers."""

from dataclasses import replace

from genloop_models.families.architecture import Architecture, DecoderLayer, ShortConv
from genloop_models.families.config import FULL, read_head_size, read_layer_count, read_layer_types
from genloop_models.families.rope import read_rope, rope_settings
from genloop_models.package.section import Section

_CONV = "conv"


def read_architecture(config: Section) -> Architecture:
    hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = read_head_size(config, hidden_size // heads)
    context_length = config.integer("max_position_embeddings", 128_000)
    rope = rope_settings(config)
    attending = DecoderLayer(
        kv_heads=config.integer("num_key_value_heads", 8),
        head_size=head_size,
        mlp_size=_mlp_size(config),
        rope=read_rope(rope, config.positive_number("rope_theta", 1e6), head_size, context_length),
    )
    conv = ShortConv(config.integer("conv_L_cache", 3, low=2), config.flag("conv_bias"))
    numbers = range(read_layer_count(config))
    full = config.list_of("full_attn_idxs", int, list(numbers))
    types = read_layer_types(config, [FULL if n in full else _CONV for n in numbers], _CONV)
    return Architecture(
        model_type="lfm2",
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        heads=heads,
        layers=tuple(replace(attending, recurrence=None if t == FULL else conv) for t in types),
        context_length=context_length,
        norm_epsilon=config.positive_number("norm_eps", 1e-5),
        activation="silu",
        tied_head=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
        attention_scale=head_size**-0.5,
        qk_norm=True,
    )


def _mlp_size(config: Section) -> int:
    """Return the MLP's intermediate size, computed from config.json as transformers does."""
    size = config.integer("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    # The configured size is for an ungated MLP. LFM2's gated MLP uses about 2/3 of that size.
    size, key = 2 * size // 3, "block_ffn_dim_multiplier"
    # Here a null differs from an absent key: it turns the rounding off too.
    if key in config.values and not config.has(key):
        return size
    multiple = config.integer("block_multiple_of", 256)
    return -(-int(config.positive_number(key, 1) * size) // multiple) * multiple
