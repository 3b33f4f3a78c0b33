"""A conversion's recipe: every choice by which a precision and a provider change the package."""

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

    The residual is stored divided by a scale. Changing that scale to `next_scale` replaces Gemma
    4's multiplication by the layer's output scalar.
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
    """The choices that a conversion follows. Providers with equal recipes share a package."""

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
        """Return the text that is hashed into a conversion's folder name and its converter id.

        Those hashes are stored on disk, so this text must stay the same even if fields are added or
        renamed. It covers only the fields that `choose` sets.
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
        """Return the recipe for a precision on a provider, before any model is known."""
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
        """Return a matrix's storage format: 4-bit blocks, 8-bit blocks or floats.

        It stays as floats if no block size divides `columns`. `on_grid` means that its weights
        already fit 4 bits exactly. In a model that was trained for 4 bits, any other matrix was
        left out of that training, so it gets 8 bits.
        """
        if not self.bits:
            return FLOATS
        if on_grid or (self.bits == 4 and not self.is_mostly_on_grid and name != self.wide_head):
            options = [Q4_0]
        else:
            options = [Form(8, block) for block in self.int8_blocks]
        return next((form for form in options if columns % form.block == 0), FLOATS)

    def balances(self, columns: int, on_grid: bool) -> bool:
        """Return whether to rescale a matrix's columns to similar magnitudes before quantising it.

        This is done only for 4 bits, and not if the weights already fit 4 bits (`on_grid`).
        """
        return self.form_for(columns, on_grid).bits == 4 and not on_grid

    def for_model(self, model: Architecture) -> "Recipe":
        """Return this recipe with the float type and the experts' kernel that suit the model."""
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
        """Return this recipe with an 8-bit LM head, if the head is a large share of the weights.

        A 4-bit head would then cause much of the error. Quantising the head changes the logits
        directly, and also changes the embeddings if the two are tied.
        """
        if model.head_share < _WIDE_HEAD_SHARE:
            return self
        return replace(self, wide_head=TOKEN_TABLE if model.tied_head else OWN_HEAD)

    def for_encoder(self) -> "Recipe":
        """Return the recipe for a vision or audio encoder: at least 8 bits, and never bfloat16.

        An encoder is small and runs once per image or clip, so these safer choices cost little.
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
