"""Describes, as data, what an execution provider can run.

Checkpoint conversion and ONNX graph rewrites base their choices on this description.
"""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
# The uses of an operator that a provider may forbid. Error messages quote these strings.
Condition = Literal[
    "being used",
    "an inner axis",
    "an empty K and V",
    "a partial rotation",
    "another layer's cache as K and V",
    "a K of another length than Q, with no past,",
    "a result that nothing reads",
    "more padding at one end than the other",
    "leaving out kernel_shape",
    "a block of under 32 weights of 4 bits",
    "a 4-bit matrix of at most 64 outputs, whose inputs are an odd multiple of 32,",
    "a row of weights that ends within a block",
    "packed zero points for an odd number of blocks",
    "having over 1,024 experts",
    "an operand of over four axes",
    "a broadcast between two axes that both vary",
    "a 1 in its shape, for an axis that varies,",
    "a shape that does not follow from its types",
    "a choice of axes that does not follow from its types",
    "dropping an axis before one that varies",
    "a length that does not follow from constants and sizes",
    "a cut of booleans or bytes that is not fixed",
]
CacheWriter = Literal["ScatterND", "TensorScatter", "GroupQueryAttention"]
ExpertKernel = Literal["grouped", "geglu", "swiglu_int4", "dense"]


@dataclass(frozen=True)
class OperatorRule:
    """A use of an ONNX operator that an execution provider rejects or silently miscomputes.

    Each rule sets one of four fields, which determines when a node breaks the rule:

    - `attribute`: the node's value for that attribute is not in `allowed_values`.
    - `input_index`: the node has an input at that position, with a type in `input_types` if given.
    - `output_index`: the node has an output at that position.
    - `condition`: the node meets that condition, as checked by graph/conditions.py.
    """

    operator: str  # A contrib operator is written `com.microsoft.Name`.
    consequence: str  # The end of the sentence that reports it, such as "is ignored".
    attribute: str | None = None
    allowed_values: tuple[int | float | str, ...] = ()
    default: int | float | str | None = None  # The attribute's value where a node omits it.
    input_index: int | None = None
    input_types: tuple[str, ...] = ()
    output_index: int | None = None
    condition: Condition | None = None


@dataclass(frozen=True)
class Int8CacheLimits:
    """The limits within which a provider's GroupQueryAttention can keep a KV cache in int8."""

    dtypes: tuple[str, ...]  # The float types that the model may compute in.
    head_sizes: tuple[int, ...] | range
    # The head sizes for a layer with a sliding window or an attention sink. None: `head_sizes`.
    window_head_sizes: tuple[int, ...] | None = None
    group_sizes: tuple[int, ...] | None = None  # The allowed query heads per KV head. None: any.
    supports_cast: bool = True  # Cast works on int8, which masked attention and drafters need.


@dataclass(frozen=True)
class Capabilities:
    """What one execution provider can run, and which forms of an ONNX graph it runs fastest.

    The checkpoint converter and the graph rewrites consult these fields, never the provider's name.
    """

    name: str

    # What the provider can run.
    dtypes: frozenset[str] = frozenset({"float32", "float16"})
    widens_bfloat16: bool = False  # It lacks bfloat16 kernels, so such a graph runs in float32.
    # Every operator that it runs. This is set only for a provider that takes a whole graph or none.
    supported_operators: frozenset[str] | None = None
    operator_rules: tuple[OperatorRule, ...] = ()
    # Its compiler derives each Reshape from the input's and the result's types, and gets some
    # wrong. So masked attention is written to reshape only the last axes, which it gets right.
    reshapes_only_last_axes: bool = False
    # It copies every initializer as it compiles. So weights that genloop holds are graph inputs.
    weights_as_inputs: bool = False

    # How checkpoints are converted for the provider.
    activation_dtype: Literal["float32", "float16"] = "float32"  # With quantised weights.
    default_precision: Precision = "fp32"
    # It runs every operator of a decoder in bfloat16. So a model whose residual would overflow
    # float16 is converted to bfloat16.
    converts_to_bfloat16: bool = False
    # It cannot replay a captured graph, so each kernel costs a launch and fewer kernels are better.
    # Its graphs get a scaled float16 residual, constants folded into weights, RoPE by Cos and Sin,
    # experts padded to a size that QMoE takes, and one norm and RoPE for all of Q, K and V.
    saves_launches: bool = False
    int8_block_sizes: tuple[int, ...] = (128, 64, 32)  # Weights per scale, best first.
    # How routed experts are computed:
    # - "grouped" sorts tokens by expert. It needs Split sizes that come from the data and may be 0.
    # - "geglu" is one MoE or QMoE node with exact GELU.
    # - "swiglu_int4" is one QMoE node with a sigmoid gate, for int4 weights only.
    # - "dense" runs every expert on every token.
    expert_kernel: ExpertKernel = "grouped"

    # How attention is rewritten. The GQA form is one GroupQueryAttention node. Beyond that form's
    # limits, attention takes the masked form: two MatMuls and a mask.
    masked_attention_dtypes: frozenset[str] = frozenset()
    gqa_dtypes: frozenset[str] = frozenset({"float32", "float16", "bfloat16"})
    max_gqa_head_size: int | None = None  # The largest head that the GQA form should be given.
    max_gqa_group_size: int | None = None  # The most query heads for one KV head in the GQA form.
    cache_writer: CacheWriter = "ScatterND"  # Writes the cache in place, in the masked form.
    # Its GroupQueryAttention can normalise Q and K, and rotate them at positions that it is given.
    gqa_fuses_norm_and_rope: bool = False
    extra_window_rows: int = 0  # The extra cache slots that `sliding_window_cache=1` needs.
    # With a static cache, a forward pass may take several tokens even when the cache is not empty.
    chunks_with_static_cache: bool = True
    int8_cache: Int8CacheLimits | None = None
    why_no_int8_cache: str = ""  # Appended to "has no kernel for it", such as " on this GPU".

    # The operators whose past and present state may be one buffer. Other state swaps between two.
    in_place_state_operators: frozenset[str] = frozenset()
    # It has onnxruntime's fused operators LinearAttentionGate, GatedRMSNorm and MRotaryEmbedding.
    fused_gates: bool = False

    # Which other rewrites make the provider quicker.
    merges_embedding: bool = True  # A separate embedding graph becomes part of the decoder.
    has_fast_transposed_matmul: bool = False  # FusedMatMul reads a transposed weight at full speed.
    uses_transposed_gemm: bool = False  # It lacks FusedMatMul, so Gemm reads transposed weights.
    # Projections of one input are merged if their weights total at most this. For larger weights,
    # the overhead of an extra node is negligible.
    max_merged_projection_bytes: int = 0
    # Its skip norm, SkipSimplifiedLayerNormalization, is quicker than an Add and then a norm.
    prefers_skip_norm: bool = False
    prefers_doubled_skip_norm: bool = False  # A skip norm of x + x even beats a plain norm of x.
    # It tunes its kernels anew for each token count, so inputs are padded to one of a few lengths.
    pads_steps: bool = False
    # Its tuned MatMulNBits kernels are right only if every node's input size is a multiple of this.
    tuned_matmul_tile: int | None = None
    # Adjacent Slices become one Split of up to this many parts, the most that capture can replay.
    max_split_outputs: int = 0
    # How many of the likeliest tokens its graphs give beside the logits. 0 if TopK would not pay.
    num_candidates: int = 0
    has_serial_top_k: bool = False  # Its TopK searches each row with one thread, which is slow.

    # Graph capture, in which the kernels of a forward pass are recorded once and then replayed.
    capturable_operators: frozenset[str] = frozenset()  # The operators that replay correctly.
    can_capture_windows: bool = True  # GroupQueryAttention keeps its sliding window when replayed.
