"""Defines `Recipe`, the conversion settings that follow from a precision and a provider."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from genloop_models.capabilities import Capabilities, ExpertKernel, Precision
from genloop_models.checkpoint.safetensors import FLOATS, OWN_HEAD, Q4_0, TOKEN_TABLE, Form
from genloop_models.errors import ArgumentError
from genloop_models.families.architecture import Architecture
from genloop_models.package.variants import PRECISIONS

FloatType = Literal["float32", "float16", "bfloat16"]

FUSED_BLOCK = 32  # How many weights share a scale in a QMoE node's experts.
GEGLU_TILE = 64  # CUDA's fused experts need both of their sizes to be multiples of this.

_LEAST_RESIDUAL_SCALE = 2
# In int4, the LM head keeps 8 bits if it is at least this fraction of the weights that a token is
# multiplied by. In SmolLM2, a 4-bit head's share of the error is about twice its share of those
# weights.
_WIDE_HEAD_SHARE = 0.1
_FLOAT_TYPES: dict[str, FloatType] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class ScaledLayer(NamedTuple):
    """How the residual stream is rescaled after one layer.

    The graph stores the residual divided by a scale. Gemma 4 multiplies the residual by a learned
    scalar after each layer. The graph gets the same effect by changing the scale to `next_scale`,
    and multiplying the stored residual by `factor`.
    """

    factor: float  # The stored residual is multiplied by this, which is usually 1.
    next_scale: float


def known_precision(asked: str) -> Precision:
    """Return `asked` as a `Precision`, or raise ArgumentError if it is not one."""
    for known in PRECISIONS:
        if known == asked:
            return known
    raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {asked!r}.")


@dataclass(frozen=True)
class Recipe:
    """The settings for one conversion, such as the precision and the operators to use.

    Execution providers with equal settings share one converted model.
    """

    precision: Precision
    dtype: FloatType  # The type of activations, and of the weights that are not quantised.
    experts: ExpertKernel
    has_attention: bool  # Whether the provider runs ONNX's `Attention`.
    has_bfloat16: bool
    int8_blocks: tuple[int, ...]
    saves_launches: bool = False
    # Gemma's residual starts divided by this, so that it fits float16. See graphs/residual.py.
    residual_scale: float | None = None
    fused_gates: bool = False
    # graphs/residual.py fills this in from a checkpoint's weights.
    scaled_layers: tuple[ScaledLayer, ...] = ()
    # quantize/grid.py fills these in: the tensors that keep their own 4-bit grid, and whether those
    # are most of the model.
    on_grid: frozenset[str] = frozenset()
    is_mostly_on_grid: bool = False
    wide_head: str | None = None  # The LM head's tensor, if that keeps 8 bits in int4.

    def __repr__(self) -> str:
        """Return a stable text form of these settings, for hashing.

        The hashes are stored on disk, in cache folder names and converter ids. So the text must
        stay the same even if fields are added or renamed. The text covers only the fields that
        `choose` sets.
        """
        return (
            f"Recipe(precision={self.precision!r}, dtype={self.dtype!r}, experts={self.experts!r}, "
            f"has_attention={self.has_attention}, has_bfloat16={self.has_bfloat16}, "
            f"int8_blocks={self.int8_blocks}, saves_launches={self.saves_launches}, "
            f"stream_scale={self.residual_scale}, fused_gates={self.fused_gates}, "
            "scaled_layers=(), spared_norms=frozenset())"
        )

    @classmethod
    def choose(cls, precision: Precision, target: Capabilities) -> "Recipe":
        """Return the conversion settings for a precision and an execution provider.

        The result does not depend on the model. `for_model` adapts the result to a model.
        """
        dtype = _FLOAT_TYPES.get(known_precision(precision), target.activations)
        if not (target.converts_to_bfloat16 if dtype == "bfloat16" else dtype in target.dtypes):
            raise ArgumentError(
                f"The {target.name} provider cannot compute in {dtype} here. Choose another "
                f"precision, such as {target.default_precision}."
            )
        return cls(
            precision,
            dtype,
            target.experts,
            _runs(target, "Attention"),
            target.converts_to_bfloat16,
            target.int8_blocks,
            target.saves_launches,
            _LEAST_RESIDUAL_SCALE if target.saves_launches and dtype == "float16" else None,
            fused_gates=target.fused_gates,
        )

    @property
    def bits(self) -> int | None:
        return {"int8": 8, "int4": 4}.get(self.precision)

    def form_for(self, columns: int, on_grid: bool, name: str = "") -> Form:
        """Choose a matrix's storage format: 4-bit blocks, 8-bit blocks or floats.

        `columns` is the matrix's width. If no block size divides it, the matrix stays in floats.
        `on_grid` means that the matrix fits 4 bits exactly, as after quantisation-aware training.

        In an int4 conversion, a matrix that is not `on_grid` gets 8 bits if most of the model was
        trained for 4 bits and this matrix was left out, or if `name` is that of a large LM head.
        """
        if not self.bits:
            return FLOATS
        if on_grid or (self.bits == 4 and not self.is_mostly_on_grid and name != self.wide_head):
            options = [Q4_0]
        else:
            options = [Form(8, block) for block in self.int8_blocks]
        return next((form for form in options if columns % form.block == 0), FLOATS)

    def balances(self, columns: int, on_grid: bool) -> bool:
        """Return whether a matrix's columns should be rescaled to reduce quantisation error.

        Only 4-bit matrices are rescaled. `columns` is the matrix's width. `on_grid` means that the
        weights already fit 4 bits exactly, and such weights are never rescaled.
        """
        return self.form_for(columns, on_grid).bits == 4 and not on_grid

    def for_model(self, model: Architecture) -> "Recipe":
        """Return a copy of these conversion settings, adapted to `model`.

        The model affects the float type, the mixture-of-experts kernel, and whether the residual
        stream is scaled.
        """
        # Gemma's residual overflows float16, and keeping it in float32 costs a cast at every
        # branch.
        is_wide = self.bits and self.has_bfloat16 and model.branch_norms
        return replace(
            self,
            dtype="bfloat16" if is_wide else self.dtype,
            experts=self._expert_kernel(model),
            residual_scale=self.residual_scale if model.branch_norms else None,
        )

    def with_head_of(self, model: Architecture) -> "Recipe":
        """Return a copy of these conversion settings that keeps a large LM head in 8 bits.

        A head is large if it is at least a tenth of the weights that are active for one token. In 4
        bits, such a head would cause much of the model's error. Quantising the head changes the
        logits directly, and also changes the embeddings if they are tied.
        """
        if model.head_share < _WIDE_HEAD_SHARE:
            return self
        return replace(self, wide_head=TOKEN_TABLE if model.tied_head else OWN_HEAD)

    def for_encoder(self) -> "Recipe":
        """Return the conversion settings for a vision or audio encoder.

        An encoder gets at least 8 bits, and never uses bfloat16. An encoder is small and runs once
        per image or clip, so these safer choices cost little.
        """
        precision = "int8" if self.bits else self.precision
        dtype = "float16" if self.dtype == "bfloat16" else self.dtype
        return replace(self, precision=precision, dtype=dtype, residual_scale=None)

    def _expert_kernel(self, model: Architecture) -> ExpertKernel:
        if model.experts is None:
            return "grouped"
        if self.experts == "geglu":
            fits = model.activation == "gelu_tanh" and self.dtype != "float32"
            return "geglu" if fits and model.hidden_size % GEGLU_TILE == 0 else "grouped"
        if self.experts == "swiglu_int4":
            is_sized = self.saves_launches or not model.experts.size % FUSED_BLOCK
            fits = is_sized and not model.hidden_size % FUSED_BLOCK
            return "swiglu_int4" if fits and self.bits == 4 else "dense"
        return self.experts


def _runs(target: Capabilities, operator: str) -> bool:
    banned = {rule.operator for rule in target.rules if rule.condition == "being used"}
    return operator not in banned and (target.operators is None or operator in target.operators)
