"""Defines `Architecture`, a description of a model that is independent of the model's family.

Each family's module produces an `Architecture` from config.json. The ONNX graph builders use no
other description of the model.
"""

from dataclasses import dataclass, replace
from typing import Literal

from genloop_models.errors import ModelError
from genloop_models.package.media import MediaKind

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of rotated channels.
    amplitude: float = 1.0  # A factor on the cosines and sines, as YaRN needs.


@dataclass(frozen=True)
class ShortConv:
    """A causal convolution over the last few tokens, gated before and after, as in LFM2."""

    kernel_size: int
    bias: bool


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention by the gated delta rule, after a causal convolution, as in Qwen3.5."""

    kernel_size: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def qkv_widths(self) -> list[int]:
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]


@dataclass(frozen=True)
class DecoderLayer:
    """The sizes and attention settings of one decoder layer."""

    kv_heads: int
    head_size: int
    mlp_size: int
    rope: Rope
    window: int | None = None
    donor: int | None = None  # The earlier layer whose cache this one reads, having none itself.
    values_from_keys: bool = False  # The key projection also gives the values.
    recurrence: ShortConv | DeltaNet | None = None  # What the layer has in place of attention.


@dataclass(frozen=True)
class MoEConfig:
    """A mixture-of-experts block."""

    num_experts: int
    top_k: int  # How many experts each token is sent to.
    mlp_size: int  # One expert's.


@dataclass(frozen=True)
class PerLayerInputs:
    """The sizes of Gemma 4's per-layer embeddings.

    These come from a second embedding table. A token's row in that table holds one vector for each
    decoder layer.
    """

    vocab_size: int
    size: int


@dataclass(frozen=True)
class VisionTower:
    """The settings of a vision transformer.

    Each square of neighbouring output patches is average-pooled into one token.
    """

    patch_size: int
    pooling_size: int
    num_positions: int
    hidden_size: int
    norm_epsilon: float
    num_layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    activation: Activation
    rope: Rope  # Half of each head rotates by the patch's column, and half by its row.
    clipped: bool  # Each projection's input and output are clamped to stored bounds.
    standardized: bool  # The pooled outputs are shifted and scaled by stored weights.


@dataclass(frozen=True)
class PatchProjection:
    """A minimal vision encoder with no transformer: it projects each large patch to one token."""

    patch_size: int
    num_positions: int
    hidden_size: int
    norm_epsilon: float


@dataclass(frozen=True)
class VisionConfig:
    """A model's vision encoder, and the placeholder token that stands for its output."""

    encoder: VisionTower | PatchProjection
    token_id: int
    bidirectional: bool  # On sliding layers, the tokens of one image all see each other.


@dataclass(frozen=True)
class Conformer:
    """An audio encoder over a spectrogram, whose layers have both attention and a convolution."""

    feature_size: int  # The mel bands of a frame.
    # The channels of the two convolutions that merge four frames into one row.
    subsampling_channels: tuple[int, ...]
    hidden_size: int
    output_size: int
    norm_epsilon: float
    num_layers: int
    heads: int
    activation: Activation
    kernel_size: int
    residual_weight: float  # A factor on each feed-forward block's result.
    left_context: int  # A row attends to itself, this many before it, and `right_context` after.
    right_context: int
    distance_offset: int  # Added to the distance between two rows, before that is encoded.
    score_cap: float
    activation_limit: float  # The inputs of most norms are clamped to this size.
    clipped: bool  # Each projection's input and output are clamped to stored bounds.


@dataclass(frozen=True)
class SampleProjection:
    """A minimal audio encoder with no layers: it projects each frame of raw samples to a token."""

    feature_size: int
    norm_epsilon: float


@dataclass(frozen=True)
class AudioConfig:
    """A model's audio encoder, and the placeholder token that stands for its output."""

    encoder: Conformer | SampleProjection
    token_id: int


@dataclass(frozen=True)
class Architecture:
    """A model's structure and sizes, in terms that do not depend on its family."""

    model_type: str  # As onnxruntime-genai names it.
    vocab_size: int
    hidden_size: int
    heads: int
    layers: tuple[DecoderLayer, ...]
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
    output_gate: bool = False  # The Q projection also gives a gate for each head's output.
    mtp_layer: DecoderLayer | None = None  # The one layer of a multi-token prediction head.
    norm_offset: float = 0.0  # Added to every stored norm weight.
    # Attention's and the MLP's outputs are normalised before they join the residual, as in Gemma.
    # The weights of those norms are large enough to overflow a float16 residual.
    sandwich_norms: bool = False
    has_layer_scalars: bool = False  # Each layer's output is multiplied by a stored number.
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    per_layer_inputs: PerLayerInputs | None = None
    experts: MoEConfig | None = None
    images: VisionConfig | None = None
    audio: AudioConfig | None = None
    pad_token_id: int = 0  # The token that is embedded in place of an image or audio placeholder.
    omitted_part: str | None = None  # What is not converted, as named in a warning.

    @property
    def placeholder_ids(self) -> dict[MediaKind, int]:
        """Return the placeholder token's id for each kind of media that the model reads."""
        readers: dict[MediaKind, VisionConfig | AudioConfig | None] = {
            "image": self.images,
            "audio": self.audio,
        }
        return {kind: reader.token_id for kind, reader in readers.items() if reader}

    @property
    def lm_head_fraction(self) -> float:
        """Return the LM head's size as a fraction of the weights that are active for one token."""
        head = self.vocab_size * self.hidden_size
        return head / (head + self._count_layer_weights(self.experts.top_k if self.experts else 0))

    @property
    def weight_count(self) -> int:
        """Estimate the number of decoder weights in device memory.

        An embedding table that is tied to the LM head counts twice, because execution providers
        keep one copy for lookups and another for the matmul.
        """
        count = 2 * self.vocab_size * self.hidden_size
        count += self._count_layer_weights(self.experts.num_experts if self.experts else 0)
        if self.mtp_layer:  # The MTP head's session has its own embedding table and LM head.
            mtp = replace(self, layers=(self.mtp_layer,), mtp_layer=None)
            count += mtp.weight_count + 2 * self.hidden_size**2
        if extra := self.per_layer_inputs:
            count += len(self.layers) * extra.size * extra.vocab_size
        return count

    def _count_layer_weights(self, num_experts: int) -> int:
        """Count the weights in all the decoder layers' matrices, with `num_experts` in each MoE."""
        rows = 0
        for layer in self.layers:
            kv_heads = layer.kv_heads if layer.donor is None else 0
            rows += 3 * layer.mlp_size
            if isinstance(layer.recurrence, DeltaNet):
                rows += sum(layer.recurrence.qkv_widths) + 2 * layer.recurrence.qkv_widths[2]
            elif layer.recurrence:
                rows += 4 * self.hidden_size
            else:
                rows += ((2 + self.output_gate) * self.heads + 2 * kv_heads) * layer.head_size
            if self.experts:
                rows += 3 * num_experts * self.experts.mlp_size
            if self.per_layer_inputs:
                rows += 3 * self.per_layer_inputs.size
        return rows * self.hidden_size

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
        if self.experts and self.experts.top_k > self.experts.num_experts:
            raise ModelError(
                f"config.json routes each token to {self.experts.top_k} experts, but has only "
                f"{self.experts.num_experts}."
            )
