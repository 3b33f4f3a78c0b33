"""Reads the configuration of Gemma 4 models.

This covers E2B, E4B, the dense 12B ("unified") and 31B, and the mixture-of-experts 26B-A4B.
"""

from dataclasses import replace

from genloop_models.families.architecture import (
    Architecture,
    AudioConfig,
    Conformer,
    DecoderLayer,
    MoEConfig,
    PatchProjection,
    PerLayerInputs,
    Rope,
    SampleProjection,
    VisionConfig,
    VisionTower,
)
from genloop_models.families.config import (
    FULL,
    SLIDING,
    every_nth_full,
    read_activation,
    read_head_size,
    read_layer_count,
    read_layer_types,
)
from genloop_models.families.rope import base_frequencies, read_rope
from genloop_models.package.section import Section

_DEFAULT_ROPES = {SLIDING: {}, FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_MAX_EXPERTS = 4096
_MAX_AUDIO_CONTEXT = 1024


def read_architecture(root: Section) -> Architecture:
    config = root.section("text_config") if root.has("text_config") else root
    unified = "unified" in root.values["model_type"]
    hidden_size = config.integer("hidden_size")
    context_length = config.integer("max_position_embeddings", 262144 if unified else 131072)
    biased = config.flag("attention_bias")
    images, audio = _read_vision_config(root, config, unified), _read_audio_config(root, unified)
    return Architecture(
        model_type="gemma4" if images or audio else "gemma4_text",
        vocab_size=config.integer("vocab_size", 262144),
        hidden_size=hidden_size,
        heads=config.integer("num_attention_heads", 8),
        layers=_layers(config, context_length, default_window=1024 if unified else 512),
        context_length=context_length,
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        tied_head=root.flag("tie_word_embeddings", True),
        attention_scale=1.0,
        qkv_bias=biased,
        output_bias=biased,
        qk_norm=True,
        value_norm=True,
        sandwich_norms=True,
        has_layer_scalars=True,
        embedding_scale=hidden_size**0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
        per_layer_inputs=None if unified else _per_layer_inputs(config),
        experts=_experts(config),
        images=images,
        audio=audio,
        pad_token_id=config.integer("pad_token_id", 0, low=0) if images or audio else 0,
    )


def _layers(config: Section, context_length: int, default_window: int) -> tuple[DecoderLayer, ...]:
    types = read_layer_types(config, every_nth_full(6, read_layer_count(config)))
    types[-1] = FULL  # transformers also overrides the list in this way.
    num_shared = config.integer("num_kv_shared_layers", 0, low=0, high=len(types) - 1)
    num_unshared = len(types) - num_shared
    donors = {kind: index for index, kind in enumerate(types[:num_unshared])}
    if set(donors) != set(types):
        raise config.error("num_kv_shared_layers", "a layer of each type to keep its own cache")
    config.require_if_set("rope_scaling", None)
    ropes = config.section("rope_parameters") if config.has("rope_parameters") else None
    ropes = ropes or Section(_DEFAULT_ROPES, "config.json")
    ropes.allow_only(_DEFAULT_ROPES)

    layers: list[DecoderLayer] = []
    for index, kind in enumerate(types):
        sliding = kind == SLIDING
        kv_heads, head_size = _cache_shape(config, index, sliding)
        layer = DecoderLayer(
            kv_heads=kv_heads,
            head_size=head_size,
            mlp_size=config.integer("intermediate_size"),
            rope=read_rope(ropes.section(kind), 1e4 if sliding else 1e6, head_size, context_length),
            window=config.integer("sliding_window", default_window) if sliding else None,
            values_from_keys=not sliding and config.flag("attention_k_eq_v"),
        )
        if index >= num_unshared:
            widening = 2 if config.flag("use_double_wide_mlp") else 1
            donor = donors[kind]
            layer = replace(layers[donor], donor=donor, mlp_size=layer.mlp_size * widening)
        layers.append(layer)
    return tuple(layers)


def _cache_shape(config: Section, index: int, sliding: bool) -> tuple[int, int]:
    """Return a layer's number of KV heads and its head size."""
    kv_heads, head_size = config.integer("num_key_value_heads", 4), read_head_size(config, 256)
    # Newer versions of transformers write this in place of the `global` keys.
    if config.has("per_layer_config"):
        overrides = config.section("per_layer_config")
        key = next((key for key in overrides.values if key == str(index).zfill(len(key))), "")
        layer = overrides.section(key)
        layer.allow_only(("num_key_value_heads", "head_dim"))
        return layer.integer("num_key_value_heads", kv_heads), read_head_size(layer, head_size)
    if sliding:
        return kv_heads, head_size
    if config.flag("attention_k_eq_v"):
        kv_heads = config.integer("num_global_key_value_heads", kv_heads)
    return kv_heads, read_head_size(config, 512, "global_head_dim")


def _per_layer_inputs(config: Section) -> PerLayerInputs | None:
    size = config.integer("hidden_size_per_layer_input", 256, low=0)
    if not size:
        return None
    return PerLayerInputs(config.integer("vocab_size_per_layer_input", 262144), size)


def _experts(config: Section) -> MoEConfig | None:
    if not config.flag("enable_moe_block"):
        return None
    return MoEConfig(
        num_experts=config.integer("num_experts", high=_MAX_EXPERTS),
        top_k=config.integer("top_k_experts"),
        mlp_size=config.integer("moe_intermediate_size"),
    )


def _read_vision_config(root: Section, text_config: Section, unified: bool) -> VisionConfig | None:
    default = "vision" if unified else None
    bidirectional = text_config.values.get("use_bidirectional_attention", default)
    if bidirectional not in (None, "vision"):
        raise text_config.error("use_bidirectional_attention", '"vision" or null')
    if not root.has("vision_config"):
        return None
    config = root.section("vision_config")
    return VisionConfig(
        encoder=_patch_projection(config) if unified else _vision_tower(config),
        token_id=root.integer("image_token_id", 258880, low=0),
        bidirectional=bidirectional is not None,
    )


def _patch_projection(config: Section) -> PatchProjection:
    return PatchProjection(
        patch_size=config.integer("patch_size", 16) * config.integer("pooling_kernel_size", 3),
        num_positions=config.integer("mm_posemb_size", 1120),
        hidden_size=config.integer("mm_embed_dim", 3840),
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
    )


def _vision_tower(config: Section) -> VisionTower:
    head_size = read_head_size(config, 64)
    if head_size % 4:
        raise config.error("head_dim", "a multiple of 4")
    rope = config.section("rope_parameters")
    rope.choice("rope_type", ("default", "axial"), "axial")  # Two names for the same thing.
    return VisionTower(
        patch_size=config.integer("patch_size", 16),
        pooling_size=config.integer("pooling_kernel_size", 3),
        num_positions=config.integer("position_embedding_size", 10240),
        hidden_size=config.integer("hidden_size", 768),
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
        num_layers=read_layer_count(config, 16),
        heads=config.integer("num_attention_heads", 12),
        kv_heads=config.integer("num_key_value_heads", 12),
        head_size=head_size,
        mlp_size=config.integer("intermediate_size", 3072),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        rope=Rope(tuple(base_frequencies(rope.positive_number("rope_theta", 100), head_size // 2))),
        clipped=config.flag("use_clipped_linears"),
        standardized=config.flag("standardize"),
    )


def _read_audio_config(root: Section, unified: bool) -> AudioConfig | None:
    if not root.has("audio_config"):
        return None
    config = root.section("audio_config")
    return AudioConfig(
        encoder=_sample_projection(config) if unified else _conformer(config),
        token_id=root.integer("audio_token_id", 258881, low=0),
    )


def _sample_projection(config: Section) -> SampleProjection:
    return SampleProjection(
        feature_size=config.integer("audio_embed_dim", 640),
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
    )


def _conformer(config: Section) -> Conformer:
    channels = config.list_of("subsampling_conv_channels", int, [128, 32])
    if len(channels) != 2 or channels[0] < 4 or channels[1] < 1:
        raise config.error("subsampling_conv_channels", "two sizes, the first at least 4")
    hidden_size = config.integer("hidden_size", 1024)
    heads = config.integer("num_attention_heads", 8)
    if hidden_size % heads or hidden_size % 2:
        raise config.error("hidden_size", f"an even multiple of its {heads} attention heads")
    chunk = config.integer("attention_chunk_size", 12)
    left = config.integer("attention_context_left", 13, low=2, high=_MAX_AUDIO_CONTEXT) - 1
    right = config.integer("attention_context_right", 0, low=0, high=_MAX_AUDIO_CONTEXT)
    return Conformer(
        # transformers sizes the projection after the convolutions as if the number of mel bands
        # equalled the first convolution's channels.
        feature_size=channels[0] // 4 * 4,
        subsampling_channels=channels,
        hidden_size=hidden_size,
        output_size=config.integer("output_proj_dims", 1536),
        norm_epsilon=config.positive_number("rms_norm_eps", 1e-6),
        num_layers=read_layer_count(config, 12),
        heads=heads,
        activation=read_activation(config, "hidden_act", "silu"),
        kernel_size=config.integer("conv_kernel_size", 5),
        residual_weight=config.positive_number("residual_weight", 0.5),
        # transformers' mask leaves out the farthest row on each side.
        left_context=left - 1,
        right_context=max(right - 1, 0),
        # transformers counts distances from the middle of a chunk's context. In published sizes
        # this is 0.
        distance_offset=(chunk + left + right) // 2 - left,
        score_cap=config.positive_number("attention_logit_cap", 50),
        activation_limit=config.positive_number("gradient_clipping", 1e10),
        clipped=config.flag("use_clipped_linears", True),
    )
