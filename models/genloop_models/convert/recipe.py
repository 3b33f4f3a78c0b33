"""Defines `Recipe`, the conversion settings that follow from a precision and a provider."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from genloop_models.capabilities import Capabilities, ExpertKernel, Precision
from genloop_models.checkpoint.safetensors import (
    FLOAT_FORM,
    LM_HEAD,
    Q4_0,
    TOKEN_TABLE,
    StorageForm,
)
from genloop_models.errors import ArgumentError
from genloop_models.families.architecture import Architecture
from genloop_models.package.variants import PRECISIONS

FloatType = Literal["float32", "float16", "bfloat16"]

QMOE_BLOCK_SIZE = 32  # How many weights share a scale in a QMoE node's experts.
GEGLU_TILE = 64  # CUDA's fused experts need both of their sizes to be multiples of this.

_MIN_RESIDUAL_SCALE = 2
# In int4, the LM head keeps 8 bits if it is at least this fraction of the weights that a token is
# multiplied by. In SmolLM2, a 4-bit head's share of the error is about twice its share of those
# weights.
_INT8_HEAD_FRACTION = 0.1
_FLOAT_TYPES: dict[str, FloatType] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class LayerRescale(NamedTuple):
    """The constants that rescale the residual stream between one layer and the next.

    A graph may store `stream / scale`, for example to fit float16, with a different scale in each
    layer. After a layer, the stored values are multiplied by `factor`, and the scale becomes
    `next_scale`.
    """

    factor: float  # Multiplies the stored values. It is usually 1, which needs no node.
    next_scale: float  # The next layer's scale.


def parse_precision(name: str) -> Precision:
    """Return `name` as a `Precision`, or raise ArgumentError if it is not one."""
    for known in PRECISIONS:
        if known == name:
            return known
    raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {name!r}.")


@dataclass(frozen=True)
class Recipe:
    """The settings for one conversion, such as the precision and the operators to use.

    If two execution providers need the same settings, they share one cached conversion.
    """

    precision: Precision
    dtype: FloatType  # The type of activations, and of the weights that are not quantised.
    expert_kernel: ExpertKernel
    has_attention_op: bool  # ONNX's standard `Attention`.
    has_bfloat16: bool
    int8_blocks: tuple[int, ...]
    saves_launches: bool = False
    # Gemma's residual starts divided by this, so that it fits float16. See graphs/residual.py.
    residual_scale: float | None = None
    fused_gates: bool = False
    # graphs/residual.py fills this in from a checkpoint's weights.
    layer_rescales: tuple[LayerRescale, ...] = ()
    # quantize/grid.py fills these in: the matrices that int4 stores losslessly, and whether they
    # hold most of the decoder layers' weights.
    on_grid: frozenset[str] = frozenset()
    is_mostly_on_grid: bool = False
    int8_head_name: str | None = None  # The LM head's tensor, if that keeps 8 bits in int4.

    def __repr__(self) -> str:
        """Return the text that represents these settings in the conversion cache's key.

        Do not change this text, even when fields are added or renamed. A change would make every
        cached model convert again.
        """
        # Fields that follow from the model are left out, since its path is hashed as well.
        return (
            f"Recipe(precision={self.precision!r}, dtype={self.dtype!r}, "
            f"experts={self.expert_kernel!r}, "
            f"has_attention={self.has_attention_op}, has_bfloat16={self.has_bfloat16}, "
            f"int8_blocks={self.int8_blocks}, saves_launches={self.saves_launches}, "
            f"stream_scale={self.residual_scale}, fused_gates={self.fused_gates}, "
            "scaled_layers=(), spared_norms=frozenset())"
        )

    @classmethod
    def choose(cls, precision: Precision, capabilities: Capabilities) -> "Recipe":
        """Return the conversion settings for a precision and an execution provider.

        The result does not depend on the model. `for_model` adapts the result to a model.
        """
        dtype = _FLOAT_TYPES.get(parse_precision(precision), capabilities.activation_dtype)
        has_bfloat16 = capabilities.converts_to_bfloat16
        if not (has_bfloat16 if dtype == "bfloat16" else dtype in capabilities.dtypes):
            raise ArgumentError(
                f"The {capabilities.name} provider cannot compute in {dtype} here. Choose another "
                f"precision, such as {capabilities.default_precision}."
            )
        return cls(
            precision,
            dtype,
            capabilities.expert_kernel,
            _supports_operator(capabilities, "Attention"),
            has_bfloat16,
            capabilities.int8_block_sizes,
            capabilities.saves_launches,
            _MIN_RESIDUAL_SCALE if capabilities.saves_launches and dtype == "float16" else None,
            fused_gates=capabilities.fused_gates,
        )

    @property
    def bits(self) -> int | None:
        return {"int8": 8, "int4": 4}.get(self.precision)

    def form_for(self, num_columns: int, on_grid: bool, tensor_name: str = "") -> StorageForm:
        """Choose a matrix's storage format: 4-bit blocks, 8-bit blocks or floats.

        Set `on_grid` if 4 bits hold the matrix exactly, as after quantisation-aware training. It
        then gets 4 bits even in an int8 conversion. A matrix stays in floats if no available block
        size divides `num_columns`.
        """
        if not self.bits:
            return FLOAT_FORM
        # An int4 conversion still uses 8 bits for a large LM head. If int4 is lossless for most of
        # the model's matrices, the remaining matrices get 8 bits too.
        needs_int8 = self.is_mostly_on_grid or tensor_name == self.int8_head_name
        if on_grid or (self.bits == 4 and not needs_int8):
            options = [Q4_0]
        else:
            options = [StorageForm(8, block) for block in self.int8_blocks]
        return next((form for form in options if num_columns % form.block_size == 0), FLOAT_FORM)

    def should_balance(self, num_columns: int, on_grid: bool) -> bool:
        """Return whether a matrix's columns should be rescaled to reduce 4-bit quantisation error.

        Set `on_grid` if the weights are already exact 4-bit values, as after quantisation-aware
        training. Such a matrix has no error to reduce.
        """
        return self.form_for(num_columns, on_grid).bits == 4 and not on_grid

    def for_model(self, model: Architecture) -> "Recipe":
        """Return a copy of these conversion settings, adapted to `model`.

        The model affects the float type, the mixture-of-experts kernel, and whether the residual
        stream is scaled down to avoid float16 overflow.
        """
        # Gemma's residual stream overflows float16. bfloat16 holds it without casts to float32.
        is_wide = self.bits and self.has_bfloat16 and model.sandwich_norms
        return replace(
            self,
            dtype="bfloat16" if is_wide else self.dtype,
            expert_kernel=self._choose_expert_kernel(model),
            residual_scale=self.residual_scale if model.sandwich_norms else None,
        )

    def with_head_precision(self, model: Architecture) -> "Recipe":
        """Return a copy of these settings that keeps a large LM head at 8 bits, even under int4.

        A head is large if it holds at least 10% of the model's active (per-token) weights.
        """
        # A large 4-bit head would cause much of the model's error. Its rounding reaches the logits
        # directly, and the embeddings too if they are tied.
        if model.lm_head_fraction < _INT8_HEAD_FRACTION:
            return self
        return replace(self, int8_head_name=TOKEN_TABLE if model.tied_head else LM_HEAD)

    def for_encoder(self) -> "Recipe":
        """Return the conversion settings for a vision or audio encoder.

        An encoder gets at least 8 bits, and never uses bfloat16. An encoder is small and runs once
        per image or clip, so these safer choices cost little.
        """
        precision = "int8" if self.bits else self.precision
        dtype = "float16" if self.dtype == "bfloat16" else self.dtype
        return replace(self, precision=precision, dtype=dtype, residual_scale=None)

    def _choose_expert_kernel(self, model: Architecture) -> ExpertKernel:
        if model.experts is None:
            return "grouped"
        if self.expert_kernel == "geglu":
            fits = model.activation == "gelu_tanh" and self.dtype != "float32"
            return "geglu" if fits and model.hidden_size % GEGLU_TILE == 0 else "grouped"
        if self.expert_kernel == "swiglu_int4":
            is_sized = self.saves_launches or not model.experts.mlp_size % QMOE_BLOCK_SIZE
            fits = is_sized and not model.hidden_size % QMOE_BLOCK_SIZE
            return "swiglu_int4" if fits and self.bits == 4 else "dense"
        return self.expert_kernel


def _supports_operator(capabilities: Capabilities, operator: str) -> bool:
    banned = {r.operator for r in capabilities.operator_rules if r.condition == "being used"}
    supported = capabilities.supported_operators
    return operator not in banned and (supported is None or operator in supported)
