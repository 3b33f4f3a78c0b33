"""A step program: what a graph computes for one token, as a list of operations on vectors.

`lowering/` proves it from the rewritten graph, and genloop's fused kernels run it. Each node gives
a vector of `width` floats, and refers to earlier nodes by their places in the list. Token ids and
positions are floats too, which hold them exactly. A vector of width 1 broadcasts.
"""

from dataclasses import dataclass, fields, is_dataclass
from math import prod
from typing import Any, Literal

ITEM_BYTES = {"uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}

# How a tensor's bytes are rearranged between its file and the device:
# - "transposed": the file has a matrix's inputs as rows, and the device has its outputs as rows.
# - "interleaved4" and "interleaved8": the layout of 4-bit or 8-bit codes that CUDA's QMoE reads.
Layout = Literal["plain", "transposed", "interleaved4", "interleaved8"]


@dataclass(frozen=True)
class Weight:
    """A tensor that genloop holds on the device. Equal weights are held once."""

    path: str  # Its file, or an empty string if the graph itself holds it.
    offset: int
    dtype: str
    shape: tuple[int, ...]  # On the device.
    layout: Layout = "plain"
    content: str = ""  # Its bytes in hexadecimal, if it has no file.

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Matrix:
    """A matrix with one row for each output. Routed experts' matrices are stacked in one."""

    values: Weight  # Floats, or unsigned codes whose zero is the middle one.
    rows: int
    columns: int
    bits: int = 0  # Of a code, or 0 for floats.
    scales: Weight | None = None
    block: int = 0  # How many codes share a scale.
    # For each block, either a float that is shared out equally among its weights and added to them,
    # or a zero point that takes the middle code's place. Zero points are packed as codes are.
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
    width: int

    @property
    def operands(self) -> tuple[int, ...]:
        """The nodes that it reads."""
        return ()

    @property
    def weights(self) -> tuple[Weight, ...]:
        return ()


@dataclass(frozen=True)
class Input(Node):
    """The token's id, its position, or the hidden state that an assistant starts from."""

    name: Literal["id", "position", "hidden"]


@dataclass(frozen=True)
class Number(Node):
    value: float


@dataclass(frozen=True)
class Constant(Node):
    """A vector of weights, repeated to fill the width."""

    weight: Weight

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.weight,)


@dataclass(frozen=True)
class Lookup(Node):
    """The rows of a table that `index` names, one after another."""

    index: int
    table: Matrix

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.table.weights


@dataclass(frozen=True)
class Apply(Node):
    """A function of each element. The kernels' `functions.cuh` defines them, by these names."""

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
    """Divides each group of `size` elements by its root mean square."""

    source: int
    size: int
    epsilon: float

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.source,)


@dataclass(frozen=True)
class Routing:
    """Chooses the `chosen` experts with the largest scores, and weighs them by their softmax."""

    scores: int
    experts: int
    chosen: int
    # False: the chosen experts read one input, and their results lie side by side.
    # True: their inputs lie side by side, and their results are weighed and summed.
    sums: bool


@dataclass(frozen=True)
class Matmul(Node):
    source: int
    matrix: Matrix
    first_row: int = 0  # Within each expert, if it is routed.
    routing: Routing | None = None
    row_ids: int | None = None  # The node that names its rows, if they are not consecutive.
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
    """Attention's queries, keys or values: a vector whose heads may be normalised and rotated."""

    source: int
    epsilon: float | None = None  # Of the norm, if there is one.
    gain: Weight | None = None  # The norm's weight.
    angles: tuple[int, ...] = ()  # The cosines and sines by which a head's two halves are rotated.


@dataclass(frozen=True)
class Attention(Node):
    """Causal attention over one layer's cache. With `new_rows`, it first writes the token's own."""

    queries: Heads
    new_rows: tuple[Heads, ...]  # The keys and the values, unless it only reads.
    group: int  # An index into `Plan.groups`.
    key_index: int  # Among that group's tensors. The values are the next one.
    dtype: str  # Of the cache.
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
    """The indices of the `width` largest elements."""

    source: int

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.source,)


@dataclass(frozen=True)
class StepProgram:
    nodes: tuple[Node, ...]  # Some may be unused. `used` leaves those out.
    logits: int
    hidden: int | None = None  # The state for an assistant to start from, if one is wanted.
    logit_ids: int | None = None  # The token of each logit, if they are not the whole vocabulary's.

    def used(self) -> list[int]:
        """The nodes that the outputs depend on, in order."""
        found = {node for node in (self.logits, self.hidden, self.logit_ids) if node is not None}
        for index in reversed(range(len(self.nodes))):
            if index in found:
                found.update(self.nodes[index].operands)
        return sorted(found)

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(w for index in self.used() for w in self.nodes[index].weights))


@dataclass(frozen=True)
class SharedWeight:
    """An initializer that an onnxruntime session must be given from genloop's device memory."""

    graph: str  # A key of `Prepared.graphs`.
    name: str
    weight: Weight


@dataclass(frozen=True)
class Lowering:
    """The outcome of lowering a graph: a program, or the reason why there is none."""

    program: StepProgram | None = None
    why_not: str = ""
    shared: tuple[SharedWeight, ...] = ()


NOT_ASKED = Lowering(why_not="it was not asked for")

_RECORDS = Weight, Matrix, Routing, Heads, StepProgram, SharedWeight, Lowering
_BY_NAME = {kind.__name__: kind for kind in (*_RECORDS, *Node.__subclasses__())}


def to_json(value: Any) -> Any:
    """For the plan cache, which is tied to this version of the code."""
    if is_dataclass(value):
        return {type(value).__name__: [to_json(getattr(value, f.name)) for f in fields(value)]}
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, items),) = value.items()
        return _BY_NAME[name](*map(from_json, items))
    return tuple(map(from_json, value)) if isinstance(value, list) else value
