"""What a family says about a model. The converter builds its graphs from this alone."""

from dataclasses import dataclass
from typing import Literal

from genloop_models.errors import ModelError
from genloop_models.package.media import MediaKind

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of turned channels.
    amplitude: float = 1.0  # It multiplies the cosines and sines, as YaRN needs.


@dataclass(frozen=True)
class ShortConv:
    """A causal convolution over the last few tokens, gated before and after, as in LFM2."""

    kernel: int
    bias: bool


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention by the gated delta rule, after a causal convolution, as in Qwen3.5."""

    kernel: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def widths(self) -> list[int]:
        """Of the queries, the keys and the values."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]


@dataclass(frozen=True)
class Layer:
    """The sizes of one decoder layer, which may differ from those of the others."""

    kv_heads: int
    head_size: int
    mlp_size: int
    rope: Rope
    window: int | None = None
    donor: int | None = None  # The earlier layer whose cache this one reads, having none itself.
    values_from_keys: bool = False  # The key projection also gives the values.
    recurrence: ShortConv | DeltaNet | None = None  # What it has in place of attention.


@dataclass(frozen=True)
class Experts:
    """A mixture-of-experts block."""

    count: int
    routed: int  # How many experts each token is sent to.
    size: int  # The intermediate size of one expert.


@dataclass(frozen=True)
class PerLayerInputs:
    """A second embedding table, with a slice of each row for each layer."""

    vocab_size: int
    size: int


@dataclass(frozen=True)
class VisionTower:
    """A transformer over patches, whose outputs are averaged in squares."""

    patch_size: int
    pooling: int
    positions: int
    hidden_size: int
    norm_epsilon: float
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    activation: Activation
    rope: Rope  # It turns half of each head by the patch's column, and the other half by its row.
    clipped: bool  # Each projection's input and output are clamped to stored bounds.
    standardized: bool  # The pooled outputs are shifted and scaled by stored weights.


@dataclass(frozen=True)
class PatchProjection:
    """Takes the place of a vision encoder: each large patch is projected to one token."""

    patch_size: int
    positions: int
    hidden_size: int
    norm_epsilon: float


@dataclass(frozen=True)
class Images:
    """How a model reads images."""

    encoder: VisionTower | PatchProjection
    token_id: int
    bidirectional: bool  # On sliding layers, the tokens of one image all see each other.


@dataclass(frozen=True)
class Conformer:
    """An audio encoder over a spectrogram, whose layers have both attention and a convolution."""

    feature_size: int  # The mel bands of a frame.
    subsampling_channels: tuple[int, ...]  # Of the two convolutions that make four frames one row.
    hidden_size: int
    output_size: int
    norm_epsilon: float
    layers: int
    heads: int
    activation: Activation
    kernel_size: int
    residual_weight: float  # It scales the result of each feed-forward block.
    past_rows: int  # A row attends to itself, to this many before it, and to `future_rows` after.
    future_rows: int
    distance_offset: int  # Added to the distance between two rows, before that is encoded.
    score_cap: float
    activation_limit: float  # The inputs of most norms are clamped to this size.
    clipped: bool  # As in `VisionTower`.


@dataclass(frozen=True)
class SampleProjection:
    """Takes the place of an audio encoder: each row of raw samples is projected to one token."""

    feature_size: int
    norm_epsilon: float


@dataclass(frozen=True)
class Audio:
    """How a model hears audio clips."""

    encoder: Conformer | SampleProjection
    token_id: int


@dataclass(frozen=True)
class Architecture:
    """A model's structure and sizes, in terms that do not depend on its family."""

    model_type: str  # As onnxruntime-genai names it.
    vocab_size: int
    hidden_size: int
    heads: int
    layers: tuple[Layer, ...]
    context_length: int
    norm_epsilon: float
    activation: Activation
    tied_head: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    output_gate: bool = False  # Each head's query is followed by a gate for its attention's result.
    mtp_layer: Layer | None = None  # The one layer of a multi-token prediction (MTP) head.
    norm_offset: float = 0.0  # Added to every stored norm weight.
    # Each branch is normalised again before it joins the residual stream. The weights of those
    # norms are large enough to take the stream beyond float16.
    branch_norms: bool = False
    layer_scalars: bool = False  # Each layer's output is multiplied by a stored number.
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    per_layer_inputs: PerLayerInputs | None = None
    experts: Experts | None = None
    images: Images | None = None
    audio: Audio | None = None
    pad_token_id: int = 0  # Its embedding is looked up in place of an image or audio token's.
    omitted: str | None = None  # A part of the checkpoint that is not converted, for a warning.

    @property
    def placeholders(self) -> dict[MediaKind, int]:
        """The placeholder token of each kind of media that the model reads."""
        readers: dict[MediaKind, Images | Audio | None] = {
            "image": self.images,
            "audio": self.audio,
        }
        return {kind: reader.token_id for kind, reader in readers.items() if reader}

    def __post_init__(self) -> None:
        if all(layer.recurrence for layer in self.layers):
            raise ModelError(
                "config.json gives no layer with attention; genloop needs at least one."
            )
        for layer in self.layers:
            if self.heads % layer.kv_heads:
                raise ModelError(
                    f"config.json gives {self.heads} attention heads, which is not a multiple of "
                    f"its {layer.kv_heads} key/value heads."
                )
            if layer.head_size % 8:
                raise ModelError(
                    f"config.json gives a head size of {layer.head_size}; onnxruntime's attention "
                    "needs a multiple of 8."
                )
        tower = self.images and self.images.encoder
        if isinstance(tower, VisionTower) and tower.heads % tower.kv_heads:
            raise ModelError(
                f"config.json gives the vision encoder {tower.heads} attention heads, which is not "
                f"a multiple of its {tower.kv_heads} key/value heads."
            )
        if self.experts and self.experts.routed > self.experts.count:
            raise ModelError(
                f"config.json routes each token to {self.experts.routed} experts, but has only "
                f"{self.experts.count}."
            )
