"""Describes the operators and types that AMD's HIP execution provider supports.

The rules come from reading the provider's source (ROCm/hip-ep, commit 6f33472). They have been
tested only under emulation on a CPU, never on an AMD GPU. Element types have their NumPy names.
"""

from genloop_models.capabilities import Condition, Int8CacheLimits, OperatorRule
from genloop_models.planning.plan import Plan

# Several kernels choose their type by element size, and would read bfloat16 as float16.
DTYPES: frozenset[str] = frozenset({"float32", "float16"})

# Erf and Sum are absent: they are converted only inside an inlined Gelu.
_STANDARD = """
    Abs Add And Attention AveragePool Cast CastLike Ceil Clip Compress Concat Constant
    ConstantOfShape Conv ConvTranspose Cos CumSum Div Equal Exp Expand Flatten Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual Identity If LayerNormalization LeakyRelu Less LessOrEqual Log Loop
    LpNormalization LpPool MatMul Max MaxPool Min Mod Mul Neg NonZero Not OneHot Or Pad Pow
    RMSNormalization Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Resize RotaryEmbedding ScatterElements ScatterND Shape Sigmoid Sign
    SimplifiedLayerNormalization Sin Size Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile
    TopK Transpose Unsqueeze Where
"""
_CONTRIB = """
    Attention BiasGelu CausalConvWithState FastGelu GatherBlockQuantized GroupQueryAttention
    LinearAttention MatMulNBits MultiHeadAttention QMoE RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization
"""
OPERATORS: frozenset[str] = frozenset(_STANDARD.split()) | {
    f"com.microsoft.{name}" for name in _CONTRIB.split()
}

_IGNORED = "is silently ignored"
_MISREAD = "is silently misread"
_REJECTED = "is rejected when the graph is compiled"
_FAILS = "fails at run time without raising"
_NEEDS_FLOAT16 = f"{_FAILS}: activations must be float16"

_Value = int | float | str


def _require_default(operator: str, attribute: str, default: _Value, effect: str) -> OperatorRule:
    """Return a rule that the provider supports `operator` only with `attribute` at its default.

    `effect` describes what goes wrong with any other value.
    """
    return OperatorRule(
        operator, effect, attribute=attribute, allowed_values=(default,), default=default
    )


def _forbid_inputs(operator: str, effect: str, *positions: int) -> list[OperatorRule]:
    return [OperatorRule(operator, effect, input_index=position) for position in positions]


def _forbid_types(operator: str, position: int, effect: str, *types: str) -> OperatorRule:
    return OperatorRule(operator, effect, input_index=position, input_types=types)


_GQA = "com.microsoft.GroupQueryAttention"
_KV_QUANTS = "NONE", "PER_CHANNEL"
_GQA_RULES = [
    _require_default(_GQA, "softcap", 0.0, _IGNORED),
    _require_default(_GQA, "rotary_interleaved", 0, _IGNORED),
    _require_default(_GQA, "sliding_window_cache", 0, _IGNORED),
    _require_default(_GQA, "causal", 1, _IGNORED),
    _require_default(_GQA, "qk_output", 0, _FAILS),
    OperatorRule(_GQA, _FAILS, attribute="k_quant_type", allowed_values=_KV_QUANTS, default="NONE"),
    OperatorRule(_GQA, _FAILS, attribute="v_quant_type", allowed_values=_KV_QUANTS, default="NONE"),
    OperatorRule(_GQA, _FAILS, attribute="kv_cache_bit_width", allowed_values=(0, 8), default=8),
    OperatorRule(_GQA, _FAILS, input_index=9),  # position_ids
    *_forbid_inputs(_GQA, _REJECTED, 14, 15, 16),  # Q and K norm weights, query_seqlens
    OperatorRule(_GQA, _FAILS, output_index=3),
    OperatorRule(_GQA, _MISREAD, condition="an empty K and V"),
    OperatorRule(_GQA, _MISREAD, condition="a partial rotation"),
]

_ATTENTION_RULES = [
    _require_default("Attention", "softcap", 0.0, _IGNORED),
    _require_default("Attention", "left_window_size", -1, _IGNORED),
    _require_default("Attention", "right_window_size", -1, _IGNORED),
    _forbid_types("Attention", 3, "is not supported: the mask must be additive", "bool"),
    OperatorRule("Attention", _REJECTED, input_index=6),  # nonpad_kv_seqlen
    OperatorRule("Attention", _REJECTED, output_index=3),
    # With no past, it takes the number of keys from the queries.
    OperatorRule("Attention", _MISREAD, condition="another layer's cache as K and V"),
    OperatorRule("Attention", _MISREAD, condition="a K of another length than Q, with no past,"),
]

_ENCODER_ATTENTION = "com.microsoft.Attention"
_MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_OTHER_ATTENTION_RULES = [
    _require_default(_ENCODER_ATTENTION, "do_rotary", 0, _REJECTED),
    _require_default(_ENCODER_ATTENTION, "unidirectional", 0, _REJECTED),
    _require_default(_ENCODER_ATTENTION, "past_present_share_buffer", 0, _REJECTED),
    *_forbid_inputs(_ENCODER_ATTENTION, _REJECTED, 3, 4, 5, 6),  # masks and the past
    *_forbid_inputs(_MULTI_HEAD, _FAILS, 3, 4, 5),  # bias and masks
    # A past works only in the fixed-size form that AMD prepares for Whisper.
    *_forbid_inputs(_MULTI_HEAD, _FAILS, 6, 7),
    _forbid_types(_MULTI_HEAD, 0, _NEEDS_FLOAT16, "float32"),
    OperatorRule(_MULTI_HEAD, _FAILS, output_index=3),
]

_NARROW: Condition = "a 4-bit matrix of at most 64 outputs, whose inputs are an odd multiple of 32,"
_NBITS = "com.microsoft.MatMulNBits"
_GATHER_BLOCKS = "com.microsoft.GatherBlockQuantized"
_QUANTISED_RULES = [
    OperatorRule(_NBITS, _FAILS, attribute="bits", allowed_values=(2, 3, 4, 8), default=4),
    _require_default(_NBITS, "weight_prepacked", 0, _IGNORED),
    _forbid_types(_NBITS, 0, _NEEDS_FLOAT16, "float32"),
    _forbid_types(_NBITS, 3, _REJECTED, "float32"),  # zero_points
    _forbid_types(_NBITS, 3, _MISREAD, "float16"),
    OperatorRule(_NBITS, _MISREAD, condition="a block of under 32 weights of 4 bits"),
    OperatorRule(_NBITS, _MISREAD, condition=_NARROW),
    OperatorRule(_NBITS, _MISREAD, condition="a row of weights that ends within a block"),
    OperatorRule(_NBITS, _FAILS, input_index=4),  # g_idx
    OperatorRule(_GATHER_BLOCKS, _REJECTED, attribute="bits", allowed_values=(4, 8), default=4),
    _forbid_types(_GATHER_BLOCKS, 0, _MISREAD, "uint4"),
    OperatorRule(
        _GATHER_BLOCKS, _MISREAD, condition="packed zero points for an odd number of blocks"
    ),
]

_QMOE = "com.microsoft.QMoE"
_QMOE_RULES = [
    OperatorRule(_QMOE, _FAILS, attribute="swiglu_fusion", allowed_values=(1,), default=0),
    OperatorRule(
        _QMOE, _IGNORED, attribute="activation_type", allowed_values=("swiglu",), default="relu"
    ),
    _require_default(_QMOE, "expert_weight_bits", 4, _MISREAD),
    OperatorRule(_QMOE, _MISREAD, condition="a block of under 32 weights of 4 bits"),  # As _NBITS.
    OperatorRule(_QMOE, _MISREAD, condition=_NARROW),
    OperatorRule(_QMOE, _MISREAD, condition="a row of weights that ends within a block"),
    OperatorRule(_QMOE, _FAILS, condition="having over 1,024 experts"),
    OperatorRule(_QMOE, _MISREAD, attribute="k", allowed_values=tuple(range(1, 17)), default=1),
    *(_forbid_types(_QMOE, scales, _MISREAD, "float32", "bfloat16") for scales in (3, 6)),
    _require_default(_QMOE, "fc1_expert_weight_bits", 4, _IGNORED),
    _require_default(_QMOE, "fc2_expert_weight_bits", 4, _IGNORED),
    _require_default(_QMOE, "quant_type", "int", _IGNORED),
    _require_default(_QMOE, "swiglu_limit_after_activation", 0, _IGNORED),
    _require_default(_QMOE, "use_sparse_mixer", 0, _IGNORED),
    _forbid_types(_QMOE, 0, _NEEDS_FLOAT16, "float32"),
    *_forbid_inputs(_QMOE, _FAILS, 8, 9, 10, 13, 14),  # fc3 and router_weights
    *_forbid_inputs(_QMOE, _IGNORED, *range(15, 21)),  # global and activation scales
]

_CONV = "com.microsoft.CausalConvWithState"
_STATE_RULES = [
    _require_default(_CONV, "ndim", 1, _FAILS),
    _require_default(_CONV, "dilation", 1, _IGNORED),
    _require_default(_CONV, "channels_last", 0, _IGNORED),
    _require_default(_CONV, "state_channels_last", 0, _IGNORED),
    OperatorRule(_CONV, _REJECTED, output_index=2),
]

_ONE_BYTE_DTYPES = ("bool", "int8", "uint8")
_TYPE_RULES = [
    *(_forbid_types(op, 0, _FAILS, "float32") for op in ("ReduceMax", "ReduceMin", "ReduceProd")),
    *(_forbid_types(op, 0, _FAILS, *_ONE_BYTE_DTYPES) for op in ("Equal", "Gather", "Pad", "Tile")),
    _forbid_types("Cast", 0, _FAILS, "int8"),
    _forbid_types("Where", 1, _FAILS, *_ONE_BYTE_DTYPES),
    _forbid_types("ReduceMean", 0, _FAILS, "int32", "int64"),
    _forbid_types("MatMul", 0, _MISREAD, "int32", "int64"),
    _forbid_types("TopK", 0, _MISREAD, "int32", "int64"),
]

_BROADCASTING = """Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or
    Sub""".split()
_SHAPE_RULES = [
    *(
        OperatorRule(name, "crashes the compiler", condition="a result that nothing reads")
        for name in (_GQA, "TopK", "Split")
    ),
    OperatorRule("Reshape", _MISREAD, condition="a shape that does not follow from its types"),
    OperatorRule("Expand", _MISREAD, condition="a 1 in its shape, for an axis that varies,"),
    OperatorRule(
        "Slice", _MISREAD, condition="a length that does not follow from constants and sizes"
    ),
    OperatorRule("Slice", _FAILS, condition="a cut of booleans or bytes that is not fixed"),
    *(
        OperatorRule(op, _REJECTED, condition="an operand of over four axes")
        for op in _BROADCASTING
    ),
    *(
        OperatorRule(name, _MISREAD, condition="a broadcast between two axes that both vary")
        for name in (*_BROADCASTING, "Where")
    ),
]

_REDUCING = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
_REDUCTION_RULES = [
    *(
        OperatorRule(
            name, _MISREAD, condition="a choice of axes that does not follow from its types"
        )
        # The compiler writes LpNormalization with a ReduceSum.
        for name in (*_REDUCING, "ReduceL2", "ReduceProd", "LpNormalization")
    ),
    *(
        OperatorRule(name, _MISREAD, condition="dropping an axis before one that varies")
        for name in _REDUCING
    ),
]

RULES: tuple[OperatorRule, ...] = (
    *_GQA_RULES,
    *_ATTENTION_RULES,
    *_OTHER_ATTENTION_RULES,
    *_QUANTISED_RULES,
    *_QMOE_RULES,
    *_STATE_RULES,
    OperatorRule("com.microsoft.SkipLayerNormalization", _REJECTED, input_index=4),  # bias
    *_TYPE_RULES,
    *_SHAPE_RULES,
    *_REDUCTION_RULES,
    # MIOpen is given only the padding at the start of each axis.
    OperatorRule("Conv", _FAILS, condition="more padding at one end than the other"),
    OperatorRule(
        "Conv", _IGNORED, attribute="auto_pad", allowed_values=("NOTSET", "VALID"), default="NOTSET"
    ),
    OperatorRule("Conv", "ends the process", condition="leaving out kernel_shape"),
    OperatorRule("Softmax", _MISREAD, condition="an inner axis"),
    _require_default("com.microsoft.RotaryEmbedding", "is_packed_batching", 0, _IGNORED),
)


_FUSED_HEAD_SIZES = (64, 128, 256)
_FUSED_GROUPS = (1, 2, 3, 4, 5, 8, 16)  # Query heads per KV head.

# Only the provider's fused attention takes an int8 cache, and only on RDNA.
INT8_CACHE = Int8CacheLimits(("float16",), (64, 128), (64,), _FUSED_GROUPS, supports_cast=False)


def has_fused_attention_in_all_layers(plan: Plan) -> bool:
    """Return whether every attention layer gets the HIP provider's fused attention kernel.

    Only that kernel can batch sequences of different lengths. The unfused path fails on such a
    batch without raising an error.
    """
    return all(
        plan.groups[layer.group].tensors[0].activation_dtype == "float16"
        and layer.head_size in _FUSED_HEAD_SIZES
        and layer.heads / layer.kv_heads in _FUSED_GROUPS
        for layer in plan.layers
    )
