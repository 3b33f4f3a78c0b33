"""The frozen description of a decoder as it will be run: its cache, inputs and rewrites."""

from dataclasses import dataclass
from typing import Literal

CacheMode = Literal["auto", "inplace", "swap"]
# How image tokens see their own image: not at all, the rest of it, or all of it past any window.
ImageView = Literal["causal", "ahead", "whole"]
Role = Literal[
    "input_ids",
    "inputs_embeds",
    "per_layer_inputs",
    "attention_mask",
    "position_ids",
    "num_logits_to_keep",
    "use_cache_branch",
    "write_indices",  # Tokens before the step.
    "nonpad_kv_seqlen",  # Tokens after it.
    # The rest are added by rewrites. The first eight count rows of a group's buffers.
    "last_row",
    "last_wanted_row",  # Before any padding that follows it.
    "row_count",
    "row_numbers",
    "new_cells",
    "first_new_row",
    "first_visible",
    "last_visible",
    "logit_rows",
    "token_numbers",  # The step's tokens, counted from 0 through the whole batch.
    "repeated_tokens",  # Those numbers over and over, for at least as many rows as the buffer has.
    "image_features",  # A row of zeros, then a row for each of the step's image tokens.
    "feature_rows",  # Each token's row of those.
]
EMBEDDED: tuple[Role, ...] = ("inputs_embeds", "per_layer_inputs")  # An embedding graph's outputs.
# Among a plan's rewrites, this says that the last column of the logits is no token's.
TIES_REPORTED = "the routers' least margin follows the logits"


@dataclass(frozen=True)
class Feed:
    """A graph input that is not a cache tensor."""

    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...]  # As declared, with -1 for what varies.
    group: int = 0
    window: int | None = None
    images: ImageView = "causal"


@dataclass(frozen=True)
class CacheTensor:
    past: str
    present: str
    heads: int
    head_size: int
    dtype: str
    flat: bool = False  # Shaped [batch, rows, width] and not [batch, heads, rows, head_size].


@dataclass(frozen=True)
class CacheGroup:
    """Cache tensors that hold the same positions and are updated in the same way."""

    update: Literal["inplace", "swap"]
    retention: Literal["full", "window", "graph"]  # "graph": the operator itself evicts.
    window: int | None = None
    fixed_rows: int | None = None
    packed: bool = False  # The graph takes exactly the rows in use.
    read_whole: bool = False  # Unused rows are read and masked.
    tensors: tuple[CacheTensor, ...] = ()


@dataclass(frozen=True)
class Layer:
    index: int
    group: int
    kv_heads: int
    head_size: int
    window: int | None
    donor: int | None  # For a KV-shared layer, the layer whose cache it reads.
    rewrites: tuple[str, ...]
    reason: str  # Why it was left as exported.
    heads: int = 0  # Of queries, where that is known.


@dataclass(frozen=True)
class Program:
    """One graph over the plan's cache."""

    feeds: tuple[Feed, ...]
    logits: str
    logits_dtype: str
    # Its logits are for the rows that are asked for, for every row, or for the last only.
    logit_rows: Literal["wanted", "all", "last"]
    tokens: int | None = None  # The step length of a fixed-shape graph.
    echoes: tuple[tuple[str, str], ...] = ()  # A further output, and the present that it repeats.
    capturable: bool = False
    score_heads: int = 0  # The most query heads that attend over a whole full-length buffer.
    why_uncaptured: str = ""
    tuned_products: bool = False  # Its quantised products suit the provider's tuned kernels.


@dataclass(frozen=True)
class ExpertShape:
    """The sizes of one expert of a QMoE node."""

    width: int
    size: int
    block: int  # Weights to a scale.
    has_zero_points: bool


@dataclass(frozen=True)
class Plan:
    groups: tuple[CacheGroup, ...]
    layers: tuple[Layer, ...]
    # "decoder" always; "images" if bidirectional images need their own; "prefill" in a pipeline.
    programs: dict[str, Program]
    vocab_size: int
    precision: str
    position_limit: int | None
    bidirectional_images: bool
    batchable: bool
    chunks_after_past: bool  # Whether a step may take several tokens once there is a past.
    rewrites: tuple[str, ...]  # Those not tied to a layer.
    warnings: tuple[str, ...]
    problems: tuple[str, ...]  # Nodes that the provider would reject or miscompute.
    patch_positions: int | None = None  # Patches along a side that the vision encoder can place.
    image_problems: tuple[str, ...] = ()  # The same, in the graphs that only images need.
    expert_shapes: tuple[ExpertShape, ...] = ()  # For a provider that tunes kernels for each.
    copied_bytes: int = 0  # Of weights that onnxruntime will transpose in the host's memory.
