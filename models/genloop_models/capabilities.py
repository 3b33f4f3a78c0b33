"""What an execution provider can run, as data. Rewrites and conversion choose from it."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
Condition = Literal[
    "being used",
    "an inner axis",
    "an empty K and V",
    "a partial rotation",
    "another layer's cache as K and V",
    "a K of another length than Q, with no past,",
    "a result that nothing reads",
    "an operand of over four axes",
    "a broadcast between two axes that both vary",
    "a 1 in its shape, for an axis that varies,",
    "a shape that does not follow from its types",
]
CacheWriter = Literal["ScatterND", "TensorScatter", "GroupQueryAttention"]
ExpertKernel = Literal["grouped", "geglu", "swiglu_int4", "dense"]


@dataclass(frozen=True)
class Rule:
    """A use of an operator that a provider rejects or silently miscomputes.

    Operators of the `com.microsoft` domain are written `com.microsoft.Name`. The rule is broken
    by an `attribute` whose value is not in `allowed`, by using `input` or `output` (positions),
    by an `input` of one of `input_types` where those are given, or by meeting `condition`.
    """

    operator: str
    consequence: str
    attribute: str | None = None
    allowed: tuple[int | float | str, ...] = ()
    default: int | float | str | None = None  # The attribute's value where a node omits it.
    input: int | None = None
    input_types: tuple[str, ...] = ()
    output: int | None = None
    condition: Condition | None = None


@dataclass(frozen=True)
class Capabilities:
    name: str
    dtypes: frozenset[str] = frozenset({"float32", "float16"})
    # Conversion: the type of activations beside quantised weights, and the default precision.
    activations: Literal["float32", "float16"] = "float32"
    default_precision: Precision = "fp32"
    # Conversion: whether every operator of a decoder runs in bfloat16, which then replaces float16
    # in models whose residual stream would overflow that.
    converts_to_bfloat16: bool = False
    # It replays no graphs, so every kernel costs a launch. It gets a scaled float16 stream, shared
    # norms, constants folded into weights, rotary angles by Cos and Sin, experts padded to a size
    # that QMoE takes, and joined heads.
    saves_launches: bool = False
    int8_blocks: tuple[int, ...] = (128, 64, 32)  # Conversion: weights to a scale, best first.
    # How routed experts are computed. "grouped" needs splits whose sizes come from the data and may
    # be zero; "geglu" is one MoE or QMoE node with exact GELU; "swiglu_int4" is QMoE with a sigmoid
    # gate, for int4 only; "dense" runs every expert.
    experts: ExpertKernel = "grouped"
    widens_bfloat16: bool = False  # It has no bfloat16 kernels, but can run the graph in float32.
    merges_embedding: bool = True  # A split package's embedding graph becomes part of its decoder.
    # Every operator that it runs, for a provider that takes the whole graph or nothing.
    operators: frozenset[str] | None = None
    rules: tuple[Rule, ...] = ()
    # Attention is written as GroupQueryAttention, the fused form, within these limits. Beyond
    # them it becomes the masked form, two MatMuls, for the types listed.
    masked_dtypes: frozenset[str] = frozenset()
    fused_dtypes: frozenset[str] = frozenset({"float32", "float16", "bfloat16"})
    fused_head_size: int | None = None
    fused_group: int | None = None  # Query heads per KV head.
    cache_writer: CacheWriter = "ScatterND"  # The masked form's quickest way to write in place.
    transposed_matmul: bool = False  # FusedMatMul reads a transposed operand at full speed.
    transposed_gemm: bool = False  # Only Gemm does.
    # Its compiler derives a Reshape from types, and so can follow only one of the last two axes.
    reshapes_last_axes: bool = False
    pads_steps: bool = False  # It tunes kernels for each length of step, so steps get a few only.
    # Projections of one input are joined up to this size, past which a node's cost is negligible.
    merged_projection_bytes: int = 0
    joins_residual_norms: bool = False  # Its skip norm is quicker than an Add and a norm.
    doubles_norms: bool = False  # Its skip norm of a value and itself is quicker than a plain norm.
    # GroupQueryAttention normalises and rotates Q and K by itself, at the positions it is given.
    attention_prologue: bool = False
    # Its tuned quantised products are right only if every one's input size is a multiple of this.
    tuned_product_tile: int | None = None
    graph_window_slack: int = 0  # Rows beyond the window for `sliding_window_cache=1`.
    static_attention_chunks: bool = True  # A static cache takes several tokens after a past.
    # Graph capture: the operators that replay correctly, and whether a fused window does.
    captured_operators: frozenset[str] = frozenset()
    captured_windows: bool = True
