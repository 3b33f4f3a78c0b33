"""Everything about a precision and a provider that changes the converted package."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from genloop_models.capabilities import Capabilities, ExpertKernel, Precision
from genloop_models.checkpoint.safetensors import OWN_HEAD, TOKEN_TABLE
from genloop_models.convert.counts import head_share
from genloop_models.errors import ArgumentError
from genloop_models.families.architecture import Architecture
from genloop_models.families.quantization import GROUP

FloatType = Literal["float32", "float16", "bfloat16"]

FUSED_BLOCK = 32  # How many weights share a scale in the experts of a QMoE node.
GEGLU_TILE = 64  # CUDA's fused experts need both of their sizes to be multiples of this.

_LEAST_STREAM_SCALE = 2
# In int4, a head gets 8 bits from this share of the weights that a token is multiplied by. In
# SmolLM2, a 4-bit head's share of the error is about twice its share of those weights.
_WIDE_HEAD_SHARE = 0.1
_FLOAT_TYPES: dict[str, FloatType] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class ScaledLayer(NamedTuple):
    """What is done to a scaled residual stream after a layer, in place of the layer's scalar."""

    factor: float  # The stream is multiplied by this, which is mostly 1.
    next_scale: float


class Layout(NamedTuple):
    """How a matrix is quantised."""

    bits: int
    block: int  # How many weights share a scale.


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
    # Gemma's residual stream starts divided by this, so that it fits float16. See stream.py.
    stream_scale: float | None = None
    fused_gates: bool = False
    # graphs/residual.py fills this in from a checkpoint's weights.
    scaled_layers: tuple[ScaledLayer, ...] = ()
    # And these by grid.py: the tensors that keep a 4-bit grid of their own, and whether those are
    # the bulk of the model.
    on_grid: frozenset[str] = frozenset()
    is_mostly_on_grid: bool = False
    wide_head: str | None = None  # Its name, if it keeps 8 bits in int4.

    def __repr__(self) -> str:
        """Return the text whose hash names a conversion's folder and is part of its converter id.

        Both are stored, so this spelling must stay fixed when the fields change. It covers only
        what `choose` decides.
        """
        return (
            f"Recipe(precision={self.precision!r}, dtype={self.dtype!r}, experts={self.experts!r}, "
            f"has_attention={self.has_attention}, has_bfloat16={self.has_bfloat16}, "
            f"int8_blocks={self.int8_blocks}, saves_launches={self.saves_launches}, "
            f"stream_scale={self.stream_scale}, fused_gates={self.fused_gates}, "
            "scaled_layers=(), spared_norms=frozenset())"
        )

    @classmethod
    def choose(cls, precision: Precision, target: Capabilities) -> "Recipe":
        if precision not in get_args(Precision):
            raise ArgumentError(
                f"The precision must be one of {', '.join(get_args(Precision))}, not {precision!r}."
            )
        dtype = _FLOAT_TYPES.get(precision, target.activations)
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
            _LEAST_STREAM_SCALE if target.saves_launches and dtype == "float16" else None,
            fused_gates=target.fused_gates,
        )

    @property
    def bits(self) -> int | None:
        return {"int8": 8, "int4": 4}.get(self.precision)

    def layout(self, columns: int, on_grid: bool = False, name: str = "") -> Layout | None:
        """None means that the matrix is not quantised.

        What a model that was made for 4 bits leaves off its grid was not trained for them, so it
        gets 8.
        """
        if not self.bits:
            return None
        if on_grid or (self.bits == 4 and not self.is_mostly_on_grid and name != self.wide_head):
            options = [Layout(4, GROUP)]
        else:
            options = [Layout(8, block) for block in self.int8_blocks]
        return next((layout for layout in options if columns % layout.block == 0), None)

    def balances(self, columns: int, on_grid: bool) -> bool:
        """Whether a matrix's columns are evened out, which only our own 4-bit rounding needs."""
        layout = self.layout(columns, on_grid)
        return layout is not None and layout.bits == 4 and not on_grid

    def for_model(self, model: Architecture) -> "Recipe":
        """This recipe, with a float type and a form of experts that suit the model."""
        # Gemma's stream overflows float16. Keeping it in float32 costs a cast at every branch.
        is_wide = self.bits and self.has_bfloat16 and model.branch_norms
        return replace(
            self,
            dtype="bfloat16" if is_wide else self.dtype,
            experts=self._expert_kernel(model),
            stream_scale=self.stream_scale if model.branch_norms else None,
        )

    def with_head_of(self, model: Architecture) -> "Recipe":
        """This recipe, with 8 bits for a head that would cause much of int4's error.

        Rounding a head changes the logits directly, and rounding a tied one the embeddings too.
        """
        if head_share(model) < _WIDE_HEAD_SHARE:
            return self
        return replace(self, wide_head=TOKEN_TABLE if model.tied_head else OWN_HEAD)

    def for_encoder(self) -> "Recipe":
        """An encoder is small and runs once per image or clip, so it gets the safer choices."""
        precision = "int8" if self.bits else self.precision
        dtype = "float16" if self.dtype == "bfloat16" else self.dtype
        return replace(self, precision=precision, dtype=dtype, stream_scale=None)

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
