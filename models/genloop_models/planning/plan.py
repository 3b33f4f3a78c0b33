"""Defines `Plan`, the description of a decoder's KV cache, inputs, outputs and rewrites.

A plan is all that the runtime knows about an ONNX graph. A *step* is one forward pass, and a *row*
is one token's slot in a cache buffer.

Compiled packages store a plan with the field names as keys. Read plan_format.py before renaming a
field.
"""

from dataclasses import dataclass
from typing import Literal

CacheMode = Literal["auto", "inplace", "swap"]

# What an image token attends to within its own image.
ImageAttention = Literal[
    "causal",  # The earlier tokens, as for text.
    "ahead",  # The later tokens too. The sliding window still hides earlier ones.
    "whole",  # All of the image, even the part that is outside the sliding window.
]

# What the runtime must put in a graph input.
InputRole = Literal[
    # Inputs that exporters give a graph, under their usual names.
    "input_ids",
    "inputs_embeds",
    "per_layer_inputs",
    "attention_mask",
    "position_ids",
    "num_logits_to_keep",
    "keep_all_logits",  # A `num_logits_to_keep` whose effect is not proved. 0 keeps them all.
    "use_cache_branch",
    "write_indices",  # The sequence's length before the step.
    "nonpad_kv_seqlen",  # The sequence's length after the step.
    "target_hidden",  # For an MTP head: the hidden state from which each token was chosen.
    # Inputs that rewrites add, which count rows of one cache group's buffers. A row's number is
    # not its token's position once a sliding window has dropped earlier rows.
    "last_row",  # For each sequence, the row of the step's last token.
    "last_wanted_row",  # For each sequence, the row of the last token whose logits are wanted.
    "row_count",  # The most rows that any sequence has in use after the step.
    "row_numbers",  # 0, 1, 2 and so on, for every row of the buffer.
    "new_cells",  # ScatterND's indices (sequence, head, row) for each new key and value.
    "first_new_row",  # For each sequence, the row of the step's first token.
    "first_visible",  # For each new token, the first row that it attends to.
    "last_visible",  # For each new token, the last row that it attends to.
    # Inputs that rewrites add, which count the step's tokens.
    "tokens_to_come",  # How many tokens follow the step. See `Plan.rope_thresholds`.
    "logit_rows",  # The tokens whose logits are wanted.
    "token_numbers",  # 0, 1, 2 and so on, through the whole batch.
    "repeated_tokens",  # `token_numbers`, repeated to be at least as long as the buffer.
    "image_features",  # A row of zeros, then the features of each image or audio token.
    "feature_rows",  # For each token, its row of `image_features`. Text tokens have row 0.
]

# What a graph output holds.
# Each is shaped [batch, tokens, width], for the tokens that `Program.logit_rows` says.
OutputRole = Literal[
    "logits",
    "candidate_ids",  # The tokens with the largest logits, best first.
    "candidate_logits",  # Their logits.
    "logit_sum",  # The sum of all the logits, which shows whether any is NaN.
    "hidden",  # The hidden state after the final norm, which a drafter reads.
    "every_hidden",  # The same for every token of the step, whatever `logit_rows` says.
]

# The inputs of a decoder that a separate embedding graph computes.
EMBEDDING_ROLES: tuple[InputRole, ...] = ("inputs_embeds", "per_layer_inputs")
# The kind of graph that only fills the cache. It is called as the decoder's `Program` says.
CACHE_ONLY_GRAPH = "cache"
# When this is among a plan's rewrites, the logits have an extra last column, which says how near
# expert routing came to a tie. See rewrite/outputs.py.
ROUTING_MARGIN_NOTE = "the routers' least margin follows the logits"


@dataclass(frozen=True)
class Feed:
    """A graph input other than a cache tensor. `role` says what the runtime must put in it."""

    name: str
    role: InputRole
    dtype: str
    shape: tuple[int, ...]  # As the graph declares it, with -1 for an axis that varies.
    group: int = 0  # The cache group whose rows it counts, if it counts any.
    window: int | None = None  # For "first_visible": the size of the sliding window.
    images: ImageAttention = "causal"  # For "first_visible" and "last_visible".
    # For "position_ids": once a sequence is longer than this threshold, the runtime adds the
    # threshold to its positions, so that they index LongRoPE's long-context table.
    rope_threshold: int | None = None


@dataclass(frozen=True)
class GraphOutput:
    """A graph output other than a cache tensor, such as the logits."""

    name: str
    role: OutputRole
    dtype: str
    width: int = 0  # The size of its last axis. For the logits it is `Plan.vocab_size` instead.


@dataclass(frozen=True)
class CacheTensor:
    """One cache tensor of a layer: its keys, its values, both together, or its recurrent state."""

    past: str  # The name of the graph input.
    present: str  # The name of the graph output.
    heads: int
    head_size: int
    dtype: str
    flat: bool = False  # It is shaped [batch, rows, width], not [batch, heads, rows, head_size].
    # It is shaped [2, batch, heads / 2, rows, head_size]: the keys' heads, then the values'.
    combined: bool = False
    # For an int8 tensor: the float type that attention computes in, and how floats are encoded.
    float_dtype: str = ""
    encoding: str = ""
    # For state, its shape after the batch. It is held as one row of one head.
    state_shape: tuple[int, ...] = ()

    @property
    def activation_dtype(self) -> str:
        return self.float_dtype or self.dtype

    def shape(self, batch_size: int, num_rows: int) -> list[int]:
        """Return the shape for `batch_size` sequences, each with room for `num_rows` tokens."""
        if self.combined:
            return [2, batch_size, self.heads // 2, num_rows, self.head_size]
        if self.state_shape:
            return [batch_size, *self.state_shape]
        return [batch_size, *([] if self.flat else [self.heads]), num_rows, self.head_size]


@dataclass(frozen=True)
class CacheGroup:
    """A set of cache tensors that hold the same token positions and are updated in the same way."""

    # "inplace": past and present are one buffer. "swap": they are two, exchanged after each step.
    update: Literal["inplace", "swap"]
    # Which tokens are kept: all, a window that the runtime moves, or one that the operator moves.
    # "state" keeps only recurrent or convolution state. Such groups come last in a plan.
    retention: Literal["full", "window", "graph", "state"]
    window: int | None = None
    fixed_rows: int | None = None  # The size of the buffers, where the graph dictates it.
    # The graph takes a past's length from its shape, so it must be given only the rows in use.
    exact_rows: bool = False
    # Attention reads unused rows and masks them, so they must not hold NaN or infinity.
    read_whole: bool = False
    tensors: tuple[CacheTensor, ...] = ()


@dataclass(frozen=True)
class LayerPlan:
    """One attention layer's head counts and sizes, and the ONNX graph rewrites applied to it."""

    index: int
    group: int  # An index into `Plan.groups`.
    kv_heads: int
    head_size: int
    window: int | None
    donor: int | None  # For a KV-shared layer, the layer whose cache it reads.
    rewrites: tuple[str, ...]
    reason: str  # Why it was left as exported. Empty if it was rewritten.
    heads: int = 0  # The number of query heads, or 0 if that is unknown.
    is_int8: bool = False  # Whether the cache that it reads is int8.
    why_not_int8: str = ""  # Why its cache stays in floats, if int8 was asked for.


@dataclass(frozen=True)
class Program:
    """Describes how to call one decoder graph: its inputs, outputs and run settings.

    A model may have several decoder graphs, such as one for prefill. All share one KV cache.
    """

    feeds: tuple[Feed, ...]
    outputs: tuple[GraphOutput, ...]
    # Which of a step's tokens get logits: those that an input asks for, all, or only the last.
    logit_rows: Literal["wanted", "all", "last"]
    tokens: int | None = None  # The step length of a fixed-shape graph.
    # Pairs of an extra output and a `CacheTensor.present`, which must be bound to one buffer.
    aliased_outputs: tuple[tuple[str, str], ...] = ()
    capturable: bool = False  # The provider can capture a step as a graph and replay it.
    # The most query heads in a full-attention layer that holds all its scores in memory at once.
    score_heads: int = 0
    why_uncaptured: str = ""
    tuned_matmuls: bool = False  # Every MatMulNBits has a size that the tuned kernels get right.

    def output(self, role: OutputRole) -> GraphOutput:
        """Return the output with this role. Raises KeyError if the graph has none."""
        return {output.role: output for output in self.outputs}[role]


@dataclass(frozen=True)
class ExpertShape:
    """The sizes of one expert of a QMoE node."""

    width: int  # The model's hidden size.
    size: int  # The expert's intermediate size.
    block: int  # How many weights share a scale.
    has_zero_points: bool


@dataclass(frozen=True)
class Plan:
    """A description of how to run one model package on one provider.

    A plan is plain data, and holds no graph or weights.
    """

    groups: tuple[CacheGroup, ...]
    layers: tuple[LayerPlan, ...]
    # By kind of graph. There is always a "decoder". There is a "prefill" if the package has a
    # separate graph for prompts, and "images" if steps with images need another form of attention.
    programs: dict[str, Program]
    vocab_size: int
    precision: str
    position_limit: int | None  # How many positions its RoPE tables and static caches hold.
    bidirectional_images: bool  # An image's tokens see each other, so it must fit in one step.
    batchable: bool  # A step may hold several sequences of different lengths.
    chunks_after_past: bool  # A step may take several tokens even when the cache is not empty.
    rewrites: tuple[str, ...]  # Descriptions of the rewrites that belong to no single layer.
    warnings: tuple[str, ...]
    problems: tuple[str, ...]  # Nodes that the provider would reject or miscompute.
    patch_positions: int | None = None  # The most patches along a side of an image.
    image_problems: tuple[str, ...] = ()  # As `problems`, for the graphs that only images need.
    expert_shapes: tuple[ExpertShape, ...] = ()  # Given only if the provider tunes kernels to them.
    copied_bytes: int = 0  # The host memory that onnxruntime will use to transpose weights.
    # When a sequence grows past one of these lengths, all its keys change, as with LongRoPE.
    rope_thresholds: tuple[int, ...] = ()
    audio_problems: tuple[str, ...] = ()  # As `problems`, for the audio encoder.
    # The size of one image patch and of one audio frame, where the encoders' inputs declare it.
    patch_values: int | None = None
    frame_values: int | None = None

    @property
    def has_state(self) -> bool:
        """Return whether any layer keeps recurrent or convolution state instead of a KV cache."""
        return any(group.retention == "state" for group in self.groups)

    @property
    def has_int8_cache(self) -> bool:
        return any(tensor.dtype == "int8" for group in self.groups for tensor in group.tensors)

    @property
    def activation_dtype(self) -> str:
        """Return the float type in which the decoder computes attention."""
        return self.groups[0].tensors[0].activation_dtype
