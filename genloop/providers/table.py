"""A table of the settings and quirks of each execution provider.

All differences between providers are data in this table, so no other code branches on a provider's
name.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import onnxruntime as ort

from genloop.providers import hip_contract
from genloop_models.capabilities import Capabilities, Int8CacheLimits, OperatorRule
from genloop_models.errors import ArgumentError
from genloop_models.planning.plan import Plan

ORT_VERSION = tuple(int(part) for part in ort.__version__.split(".")[:2])

_GQA = "com.microsoft.GroupQueryAttention"
_CONV, _LINEAR = "com.microsoft.CausalConvWithState", "com.microsoft.LinearAttention"
_DELTA_NET = "com.microsoft.GatedDeltaNet"
_GATES = "com.microsoft.LinearAttentionGate", "com.microsoft.GatedRMSNorm"
_HALF_AND_SINGLE = frozenset({"float32", "float16"})
_CAPTURABLE_OPERATORS = frozenset(
    """Add And Cast Concat Constant ConstantOfShape Div Equal Erf Expand Gather Gelu Gemm Greater
    Identity LayerNormalization Less MatMul Mul Neg Pow RMSNormalization ReduceMean ReduceSum Relu
    Reshape RotaryEmbedding ScatterND Shape Sigmoid SimplifiedLayerNormalization Slice Softmax Split
    Sqrt Squeeze Sub Tanh TensorScatter TopK Transpose Unsqueeze Where""".split()
) | {
    f"com.microsoft.{name}"
    for name in """BiasGelu FastGelu FusedMatMul GatherBlockQuantized Gelu GroupQueryAttention
    MatMulNBits MoE QMoE QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization""".split()
}


@dataclass(frozen=True)
class CaptureSettings:
    """Settings for a provider's recording and replay of kernel launches, as in CUDA graphs."""

    option: str  # The provider option that turns graph capture on.
    max_graphs: int  # How many may be held at once.
    can_release: bool  # Whether one can be released to make room.
    per_thread: bool  # Whether a graph belongs to the thread that captured it.


@dataclass(frozen=True)
class Provider:
    """One execution provider's settings and quirks.

    The `capabilities` field has the settings that affect how ONNX graphs are converted or
    rewritten.
    """

    capabilities: Capabilities
    ort_name: str
    install_hint: str = ""  # What to install, for the error when the provider is missing.
    config_names: tuple[str, ...] = ()  # What genai_config.json calls it, in lower case.
    options: Mapping[str, str] = field(default_factory=dict)
    session_entries: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    # Environment variables set only if the graph takes the past length from the KV cache's shape.
    attention_environment: Mapping[str, str] = field(default_factory=dict)
    # Variables that keep quantised matmuls from rounding activations to 8 bits, for `verify`.
    unrounded_environment: Mapping[str, str] = field(default_factory=dict)
    # Session entries for a decoder's quantised matmuls, whose kernels are then autotuned at load.
    tuned_matmul_entries: Mapping[str, str] = field(default_factory=dict)
    tuning_folder_entry: str = ""  # The session entry for the folder of autotuning's results.
    prefill_chunk: int = 1024
    max_step_tokens: int | None = None  # The provider's attention is wrong in longer steps.
    # Prefill chunks are shortened so that their attention scores or logits fit in this many bytes.
    max_score_bytes: int = 256 << 20
    # GroupQueryAttention stores all attention scores, in both float32 and the activations' type.
    materializes_scores: bool = False
    # The minimum growth of a KV cache, in tokens, if attention reads its unused positions too.
    growth_rows: int = 1024
    arena_name: str = ""  # onnxruntime's name for the device, if its arena can be emptied.
    window_row_multiple: int = 1  # A sliding window's rows are rounded up to a multiple of this.
    aliases_buffers: bool = True  # Whether one buffer may be both an input and an output.
    ragged_batches: bool = True  # Whether sequences of different lengths may share a step.
    batching_condition: Callable[[Plan], bool] | None = None  # A further condition on the model.
    # The kernels take tokens in pairs, and round an unpaired token differently, so prefill chunks
    # are padded to an even length.
    needs_even_steps: bool = False
    fails_silently: bool = False  # A failed kernel leaves the outputs unwritten.
    needs_ascii_paths: bool = False  # The provider cannot open weights at a non-ASCII path.
    embeds_on_host: bool = False  # A separate embedding graph runs on the CPU.
    binds_at_offsets: bool = False  # Several inputs may share one buffer, and so one upload.
    always_packs_inputs: bool = False  # Inputs share a buffer even in steps that are not captured.
    capture: CaptureSettings | None = None
    why_no_fused_kernels: str = "genloop has no fused kernels for this provider"  # Or empty.
    # genloop's fused kernels have not been tested on this provider's real GPUs, so they must pass
    # an accuracy and speed test on each machine before use.
    needs_fused_trial: bool = False

    @property
    def name(self) -> str:
        return self.capabilities.name

    def can_batch(self, plan: Plan) -> bool:
        """Return whether this provider can batch sequences of different lengths for this model."""
        suits = self.batching_condition is None or self.batching_condition(plan)
        return plan.batchable and self.ragged_batches and suits


def _forbid_sliding_window_cache(consequence: str) -> OperatorRule:
    return OperatorRule(
        _GQA, consequence, attribute="sliding_window_cache", allowed_values=(0,), default=0
    )


_CPU = Provider(
    Capabilities(
        "cpu",
        default_precision="int8",
        widens_bfloat16=True,
        masked_attention_dtypes=frozenset({"float32"}),
        max_gqa_group_size=3,
        max_merged_projection_bytes=4 << 20,
        extra_window_rows=16,
        in_place_state_operators=frozenset({_CONV, _LINEAR, _DELTA_NET}),
        fused_gates=True,
        int8_cache=Int8CacheLimits(("float32", "float16"), range(8, 1025, 8)),
    ),
    "CPUExecutionProvider",
    config_names=("cpu",),
    session_entries={"session.prepack.enable_parallel": "1"},
    prefill_chunk=128,
    needs_even_steps=True,
    max_score_bytes=128 << 20,
    growth_rows=256,
)

_CUDA = Provider(
    Capabilities(
        "cuda",
        dtypes=_HALF_AND_SINGLE | {"bfloat16"},
        activation_dtype="float16",
        default_precision="fp16",
        masked_attention_dtypes=_HALF_AND_SINGLE | {"bfloat16"},
        gqa_dtypes=frozenset({"float16", "bfloat16"}),
        max_gqa_head_size=256,
        int8_cache=Int8CacheLimits(("float16", "bfloat16"), range(16, 257, 16)),
        has_fast_transposed_matmul=True,
        cache_writer="TensorScatter",
        max_merged_projection_bytes=128 << 20,
        prefers_skip_norm=True,
        converts_to_bfloat16=True,
        int8_block_sizes=(32,),  # The only size that the autotuned matmuls take.
        expert_kernel="geglu",
        prefers_doubled_skip_norm=True,
        gqa_fuses_norm_and_rope=True,
        tuned_matmul_tile=64,
        max_split_outputs=32,
        num_candidates=128,
        # State is never in place: onnxruntime runs a step several times in order to capture it.
        fused_gates=True,
        capturable_operators=_CAPTURABLE_OPERATORS
        | {"ArgMax", "Exp", "Softplus", _CONV, _LINEAR, _DELTA_NET, *_GATES},
    ),
    "CUDAExecutionProvider",
    install_hint='pip uninstall -y onnxruntime, then pip install "onnxruntime-gpu[cuda,cudnn]"',
    config_names=("cuda",),
    options={
        "use_tf32": "0",  # TensorFloat-32 would cost float32 models three digits.
        # Flash, efficient and unfused. cuDNN's would be compiled for every new prompt length.
        "sdpa_kernel": str(1 | 2 | 16),
    },
    session_entries={"session.use_device_allocator_for_initializers": "1"},
    # Otherwise each layer's experts are tuned anew in every process, in the first long prompt.
    environment={"ORT_FORCE_DETERMINISTIC_MOE": "1"},
    # Twice as quick for one row. Other numbers of rows are tuned when they are first met.
    tuned_matmul_entries={"ep.cuda.fpa_intb_gemm": "1", "ep.cuda.fpa_intb_profile_m": "1"},
    tuning_folder_entry="ep.cuda.gemm_tactic_cache_dir",
    prefill_chunk=2048,
    max_score_bytes=768 << 20,
    growth_rows=2048,  # Its softmax takes twice as long over 1,024 columns as over 2,048.
    arena_name="gpu",
    window_row_multiple=8,  # cuBLAS takes up to 15 times as long over an odd number of rows.
    binds_at_offsets=True,
    capture=CaptureSettings(
        "enable_cuda_graph", max_graphs=128, can_release=False, per_thread=True
    ),
    why_no_fused_kernels="",
)

_WEBGPU = Provider(
    Capabilities(
        "webgpu",
        activation_dtype="float16",
        default_precision="fp16",
        expert_kernel="swiglu_int4",
        operator_rules=(
            OperatorRule(
                _GQA, "is silently ignored", attribute="softcap", allowed_values=(0.0,), default=0.0
            ),
            _forbid_sliding_window_cache("is rejected"),
            OperatorRule("Attention", "is not supported", condition="being used"),
            OperatorRule("TensorScatter", "is not supported", condition="being used"),
        ),
        masked_attention_dtypes=_HALF_AND_SINGLE,
        fused_gates=True,
        capturable_operators=_CAPTURABLE_OPERATORS - {"ConstantOfShape"}
        | {"Exp", _CONV, _LINEAR, *_GATES},
        can_capture_windows=False,  # Under capture, local_window_size is silently ignored.
    ),
    "WebGpuExecutionProvider",
    install_hint="pip install onnxruntime-ep-webgpu, and a Vulkan, Direct3D 12 or Metal driver",
    config_names=("webgpu",),
    options={"enableInt64": "1"},
    prefill_chunk=256,
    max_score_bytes=128 << 20,
    growth_rows=256,
    capture=CaptureSettings(
        "enableGraphCapture", max_graphs=16, can_release=True, per_thread=False
    ),
)

_HIP = Provider(
    Capabilities(
        "hip",
        dtypes=hip_contract.DTYPES,
        activation_dtype="float16",
        default_precision="fp16",
        expert_kernel="swiglu_int4",
        supported_operators=hip_contract.OPERATORS,
        operator_rules=hip_contract.RULES,
        int8_cache=hip_contract.INT8_CACHE,
        cache_writer="GroupQueryAttention",
        # Convolution is left out, because its threads would race if past and present were one.
        in_place_state_operators=frozenset({_LINEAR}),
        reshapes_only_last_axes=True,
        weights_as_inputs=True,
        uses_transposed_gemm=True,
        pads_steps=True,
        saves_launches=True,
        has_serial_top_k=True,
    ),
    "hipgpu",
    install_hint="AMD's driver and, on Windows, the wheels onnxruntime-directml, "
    "onnxruntime-ep-amdgpu and onnxruntime-ep-hip from ROCm/hip-ep's release, not from PyPI (see "
    "docs/amd.md). Or set AMDGPU_EP_PATH or --ep-library to the provider's library",
    config_names=("amdgpu", "morphizenep", "hip"),
    session_entries={
        "session.disable_cpu_ep_fallback": "1",
        # To learn which functions it takes whole, onnxruntime has it compile the graph twice.
        "session.disable_aot_function_inlining": "1",
    },
    # Otherwise prefill copies K and V to every query head. With it, scores are not tiled.
    environment={"HIPDNN_EP_GQA_NO_EXPAND_PREFILL": "1"},
    unrounded_environment={"HIPDNN_EP_MATMUL_DP4A": "0"},
    # The provider caches sequence lengths by address, and so mixes up layers whose KV caches differ
    # in length.
    attention_environment={"HIPDNN_EP_GQA_CACHE_SEQLENS": "0"},
    max_score_bytes=1 << 30,  # The provider's own limit, where it tiles the attention scores.
    materializes_scores=True,
    batching_condition=hip_contract.has_fused_attention_in_all_layers,
    fails_silently=True,
    # It gives a UTF-8 path to fopen, which on Windows reads it in the system's code page.
    needs_ascii_paths=sys.platform == "win32",
    binds_at_offsets=True,
    always_packs_inputs=True,
    embeds_on_host=True,  # It allocates a null pointer for the empty image features of text.
    why_no_fused_kernels="",
    needs_fused_trial=True,
)

# The defaults for an unknown provider. Its cache is in host memory, with past and present apart.
UNKNOWN_PLUGIN = Provider(
    Capabilities("plugin", expert_kernel="dense", merges_embedding=False),
    "",
    prefill_chunk=256,
    aliases_buffers=False,
    ragged_batches=False,
    embeds_on_host=True,
)

_MIGRAPHX = replace(
    UNKNOWN_PLUGIN,
    capabilities=Capabilities(
        "migraphx",
        activation_dtype="float16",
        default_precision="fp16",
        expert_kernel="dense",
        merges_embedding=False,
    ),
    ort_name="MIGraphXExecutionProvider",
    install_hint="ROCm with MIGraphX, and the onnxruntime-migraphx wheel in place of onnxruntime",
    config_names=("migraphx",),
)


def without_newest_kernels(provider: Provider) -> Provider:
    """Return a copy of the provider's settings for an older onnxruntime or an older GPU.

    Some features, such as autotuned matmuls, need both onnxruntime 1.32 or later and an Ampere or
    later NVIDIA GPU. The copy has those features turned off.
    """
    experts = provider.capabilities.expert_kernel
    capabilities = replace(
        provider.capabilities,
        converts_to_bfloat16=False,
        int8_block_sizes=Capabilities.int8_block_sizes,
        expert_kernel="grouped" if experts == "geglu" else experts,
        prefers_doubled_skip_norm=False,
        gqa_fuses_norm_and_rope=False,
        tuned_matmul_tile=None,
        # The older TopK kernel is slow: it searches the whole vocabulary with one thread block.
        num_candidates=0,
    )
    why = provider.why_no_fused_kernels
    if not (why or capabilities.weights_as_inputs):
        why = "they need onnxruntime 1.32, and a GPU from Ampere on"
    return replace(
        provider, capabilities=capabilities, tuned_matmul_entries={}, why_no_fused_kernels=why
    )


def without_int8_cache(provider: Provider, why: str) -> Provider:
    capabilities = replace(provider.capabilities, int8_cache=None, why_no_int8_cache=f" {why}")
    return replace(provider, capabilities=capabilities)


def adapt_to_ort_version(provider: Provider) -> Provider:
    """Turn off the features that the installed onnxruntime lacks or miscomputes."""
    if ORT_VERSION < (1, 32):
        provider = without_int8_cache(without_newest_kernels(provider), "before onnxruntime 1.32")
    capabilities = provider.capabilities
    if ORT_VERSION < (1, 32):
        capabilities = replace(capabilities, fused_gates=False)
    if ORT_VERSION < (1, 29):
        unknown = _forbid_sliding_window_cache(f"is unknown to onnxruntime {ort.__version__}")
        capabilities = replace(capabilities, operator_rules=(*capabilities.operator_rules, unknown))
    if ORT_VERSION < (1, 28):
        # Several tokens after a past get silently wrong logits there.
        capabilities = replace(capabilities, chunks_with_static_cache=False)
    return replace(provider, capabilities=capabilities)


# In the order in which "auto" tries them.
PROVIDERS = {p.name: adapt_to_ort_version(p) for p in (_HIP, _CUDA, _WEBGPU, _MIGRAPHX, _CPU)}


def get_provider(name: object) -> Provider:
    if not isinstance(name, str) or name.lower() not in PROVIDERS:
        raise ArgumentError(
            f"provider must be auto or one of {', '.join(PROVIDERS)}, not {name!r:.60}. For "
            "another plugin, give its library as ep_library."
        )
    return PROVIDERS[name.lower()]
