"""Defines the operations that genloop's fused GPU kernels run to compute one token's logits.

`lowering/` translates an ONNX graph into a list of these operations. Each operation is a `Node`,
and outputs a vector of `width` floats. A node refers to its inputs by list index. Token ids and
positions are stored as floats too, with no loss. A vector of width 1 broadcasts.
"""

from dataclasses import dataclass
from math import prod
from typing import Literal

ITEM_BYTES = {"uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}

# How a tensor's bytes are rearranged between its file and the device:
# - "transposed": the file has a matrix's inputs as rows, and the device has its outputs as rows.
# - "interleaved4" and "interleaved8": the layout of 4-bit or 8-bit codes that CUDA's QMoE reads.
Layout = Literal["plain", "transposed", "interleaved4", "interleaved8"]


@dataclass(frozen=True)
class Weight:
    """A weight tensor that genloop's fused kernels read from device memory.

    `Weight` objects that compare equal share one device copy.
    """

    path: str  # Its file, or an empty string if the graph itself holds it.
    offset: int
    dtype: str
    shape: tuple[int, ...]  # Its shape on the device, after any change of layout.
    layout: Layout = "plain"
    content: str = ""  # Its bytes in hexadecimal, if it has no file.

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Matrix:
    """A weight matrix of shape [out_features, in_features], optionally block-quantised."""

    values: Weight  # Floats, or unsigned quantised integers (codes) whose midpoint means zero.
    rows: int  # In a MoE layer, all the experts' matrices are concatenated along this axis.
    columns: int
    bits: int = 0  # The bits in each code, or 0 for floats.
    scales: Weight | None = None
    block: int = 0  # How many codes share a scale.
    # One value per block, for asymmetric quantisation. If it is a float, `offset / block` is added
    # to each weight. Otherwise it is a zero point, packed into bytes in the same way as `values`.
    offsets: Weight | None = None

    @property
    def offset_bits(self) -> int:
        if self.offsets is None:
            return 0
        return self.bits if self.offsets.dtype == "uint8" else 8 * ITEM_BYTES[self.offsets.dtype]

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(filter(None, (self.offsets, self.scales, self.values)))


@dataclass(frozen=True)
class Node:
    """One operation for the fused kernels, whose result is a vector of `width` floats per token."""

    width: int

    @property
    def operands(self) -> tuple[int, ...]:
        """The indices of the nodes whose results this node reads."""
        return ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return ()


@dataclass(frozen=True)
class Input(Node):
    """An input of the fused kernels: the token's id, its position, or a hidden state.

    Only a draft model takes a hidden state, which is the one that predicted the token.
    """

    name: Literal["id", "position", "hidden"]


@dataclass(frozen=True)
class Number(Node):
    value: float


@dataclass(frozen=True)
class Constant(Node):
    """Outputs a stored vector, such as a norm's weight. The vector repeats to fill `width`."""

    weight: Weight

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.weight,)


@dataclass(frozen=True)
class Lookup(Node):
    """Gathers rows of `table`, as in an embedding lookup, and concatenates them."""

    index: int  # The earlier node that outputs the row indices.
    table: Matrix

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.table.weights


@dataclass(frozen=True)
class Apply(Node):
    """Applies an elementwise function to the results of earlier nodes.

    `function` is the name of a function in the fused kernels' `functions.cuh`.
    """

    function: str
    arguments: tuple[int, ...]

    @property
    def operands(self) -> tuple[int, ...]:
        return self.arguments


@dataclass(frozen=True)
class Slice(Node):
    source: int
    start: int

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Norm(Node):
    """RMS-normalises each chunk of `size` elements in a vector. A chunk may be one head.

    A separate operation multiplies by the norm's learned weight.
    """

    source: int
    size: int
    epsilon: float

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Routing:
    """Top-k routing for a MoE matmul. Experts are weighted by the softmax of the top k scores."""

    scores: int  # The earlier node that outputs the router's scores.
    experts: int  # The total number of experts.
    chosen: int  # k, the number of experts that each token uses.
    # False: the chosen experts read one input, and their results lie side by side.
    # True: their inputs lie side by side, and their results are weighed and summed.
    sums: bool


@dataclass(frozen=True)
class Matmul(Node):
    source: int
    matrix: Matrix
    first_row: int = 0  # Within each expert, if it is routed.
    routing: Routing | None = None
    row_ids: int | None = None  # A node that lists the rows to use, if they are not consecutive.
    row_step: int = 1  # It is 2 where the rows of a gate and of an up matrix alternate.

    @property
    def operands(self) -> tuple[int, ...]:
        others = self.routing.scores if self.routing else None, self.row_ids
        return self.source, *(node for node in others if node is not None)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.matrix.weights


@dataclass(frozen=True)
class Heads:
    """One input of the attention kernel (Q, K or V), with the RMS norm and RoPE to apply to it."""

    source: int  # The earlier node that outputs the heads, before that norm and RoPE.
    epsilon: float | None = None  # The norm's epsilon, or None if there is no norm.
    gain: Weight | None = None  # The norm's weight.
    angles: tuple[int, ...] = ()  # The cosines and sines by which a head's two halves are rotated.


@dataclass(frozen=True)
class Attention(Node):
    """An operation of genloop's fused GPU kernels: one token attends over a layer's KV cache.

    `new_rows` holds that token's key and value, which are appended to the cache first.
    """

    queries: Heads
    new_rows: tuple[Heads, ...]  # Empty if the node only reads a cache.
    group: int  # An index into `Plan.groups`.
    key_index: int  # The keys' index among that group's tensors. The values come next.
    dtype: str  # The cache's element type.
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # 0 for none.
    softcap: float = 0.0
    sees_itself: bool = True  # An assistant's token has no row in its target's cache.

    @property
    def operands(self) -> tuple[int, ...]:
        parts = self.queries, *self.new_rows
        return tuple(node for heads in parts for node in (heads.source, *heads.angles))

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(heads.gain for heads in (self.queries, *self.new_rows) if heads.gain)


@dataclass(frozen=True)
class Largest(Node):
    """Finds the indices of the `width` largest elements of a vector."""

    source: int

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.source,)


@dataclass(frozen=True)
class StepProgram:
    """The list of operations that genloop's fused kernels run to compute one token's logits.

    `nodes` holds the operations. Each other field is the index of the node that gives an output.
    """

    nodes: tuple[Node, ...]  # Some may be unused. `used_indices` leaves those out.
    logits: int
    hidden: int | None = None  # The final hidden state, if a draft model needs it.
    logit_ids: int | None = None  # Each logit's token id, if only some tokens are scored.

    def used_indices(self) -> list[int]:
        """Return the indices of the nodes that the outputs depend on, in order."""
        found = {node for node in (self.logits, self.hidden, self.logit_ids) if node is not None}
        for index in reversed(range(len(self.nodes))):
            if index in found:
                found.update(self.nodes[index].operands)
        return sorted(found)

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(w for i in self.used_indices() for w in self.nodes[i].weights))


@dataclass(frozen=True)
class SharedWeight:
    """A weight with one device copy, used by both onnxruntime and genloop's fused kernels."""

    graph: str  # A key of `PreparedModel.graphs`.
    name: str
    weight: Weight


@dataclass(frozen=True)
class Lowering:
    """The outcome of translating an ONNX graph for genloop's fused kernels.

    On success, `program` holds the operations to run. Otherwise `why_not` gives the reason.
    """

    program: StepProgram | None = None
    why_not: str = ""
    shared: tuple[SharedWeight, ...] = ()


NO_LOWERING = Lowering(why_not="it was not asked for")
