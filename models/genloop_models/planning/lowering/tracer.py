"""Converts ONNX nodes to the list of operations that genloop's fused GPU kernels run per token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    PatternMismatchError,
    constant_list,
    operator,
    require,
    upstream_nodes,
)
from genloop_models.planning.lowering.weights import float_weight
from genloop_models.planning.step_program import (
    Apply,
    Constant,
    Node,
    Norm,
    Number,
    Slice,
    StepProgram,
)

VECTOR_MULTIPLE = 8  # Each thread of a kernel takes this many consecutive elements.
_MAX_GROUP_NORM_SIZE = 256  # A norm of part of a vector must fit within one warp's elements.
_MAX_NORM_SIZE = 16384
_MAX_EXACT_INTEGER = 1 << 24


class TracedValue(NamedTuple):
    """Records which operation of genloop's fused GPU kernels computes a given ONNX tensor."""

    node_index: int  # The operation's index in `Tracer.nodes`.
    shape: tuple[int, ...]  # Without the axes that count tokens.
    num_token_axes: int  # 2 for [batch, tokens, ...], 1 if those are flattened, otherwise 0.


@dataclass(frozen=True)
class UnfusedRope(Node):
    """A RoPE operation that has not yet been fused into an attention operation.

    No kernel runs RoPE alone, so a finished `StepProgram` must not contain an `UnfusedRope`.
    """

    source: int
    head_size: int
    angles: tuple[int, int]


LoweringRule = Callable[["Tracer", ir.Node], list[TracedValue | None]]


class Tracer:
    """Converts ONNX nodes to the list of operations that genloop's fused GPU kernels run.

    `rules` holds a conversion function for each ONNX operator. A rule appends operations to the
    list, and returns a `TracedValue` for each of the ONNX node's outputs.
    """

    def __init__(self, graph_file: GraphFile, rules: Mapping[str, LoweringRule]) -> None:
        self.graph_file = graph_file
        self.nodes: list[Node] = []
        self.values: dict[ir.Value, TracedValue] = {}
        self._rules = rules
        self._node_indices: dict[Node, int] = {}
        self._failures: dict[ir.Value, str] = {}

    def add(self, node: Node) -> int:
        """Append an operation to `self.nodes`, or reuse an equal one. Return its index."""
        if node not in self._node_indices:
            self._node_indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._node_indices[node]

    def trace(self, outputs: list[ir.Value]) -> None:
        """Convert the ONNX nodes that `outputs` depend on into operations for the fused kernels.

        If a node cannot be converted, the error is saved rather than raised. `resolve` raises it
        later, if the node's output turns out to be needed.
        """
        needed = upstream_nodes(outputs)
        for node in (node for node in self.graph_file.model.graph if node in needed):
            try:
                self._visit(node)
            except PatternMismatchError as reason:
                failed = (self._failures.get(value) for value in node.inputs if value is not None)
                is_inherited = str(reason) in failed
                own = f"the {node.op_type} node {node.name or ''!r:.80} is not covered: {reason}"
                self._failures |= dict.fromkeys(node.outputs, str(reason) if is_inherited else own)

    def resolve(self, value: ir.Value | None) -> TracedValue:
        """Return the fused-kernel operation that computes the ONNX tensor `value`.

        If `value` is a constant scalar or vector, add an operation that outputs the constant. If
        the kernels cannot compute `value`, raise a PatternMismatchError that says why.
        """
        if value in self.values:
            return self.values[value]
        if value is not None and value.is_graph_input():
            raise PatternMismatchError(f"it reads the input {value.name!r:.80}")
        if (given := constant_list(value)) is not None and len(given) == 1:
            is_exact = isinstance(given[0], float) or abs(given[0]) <= _MAX_EXACT_INTEGER
            require(is_exact, "it computes with very large integers")
            return TracedValue(self.number(float(given[0])), (), 0)
        try:
            weight = float_weight(value, self.graph_file)
        except PatternMismatchError:
            if value in self._failures:
                raise PatternMismatchError(self._failures[value]) from None
            raise
        require(prod(weight.shape) == prod(weight.shape[-1:]), "its constant is not a vector")
        return TracedValue(self.add(Constant(prod(weight.shape), weight)), weight.shape[-1:], 0)

    def width(self, node_index: int) -> int:
        return self.nodes[node_index].width

    def number(self, value: float) -> int:
        return self.add(Number(1, value))

    def apply(self, function: str, *arguments: int) -> int:
        """Add an operation that applies an elementwise function, such as "add", to `arguments`.

        The arguments and the result are operations, given by their indices in `self.nodes`. A short
        constant vector is tiled to fit: with a 512-wide argument, a 128-wide constant repeats 4
        times.
        """
        width, widened = max(map(self.width, arguments)), []
        for argument in arguments:
            node = self.nodes[argument]
            if node.width not in (1, width):
                if not isinstance(node, Constant) or width % node.width:
                    raise PatternMismatchError("it broadcasts a computed vector")
                require(node.width % VECTOR_MULTIPLE == 0, f"it repeats {node.width} weights")
                argument = self.add(Constant(width, node.weight))
            widened.append(argument)
        return self.add(Apply(width, function, tuple(widened)))

    def slice(self, source: int, start: int, width: int) -> int:
        require(0 <= start < start + width <= self.width(source), "its bounds are out of range")
        if width == self.width(source):
            return source
        require(start % VECTOR_MULTIPLE == 0, f"it cuts a vector at element {start}")
        if isinstance(inner := self.nodes[source], Slice):
            source, start = inner.source, inner.start + start
        return self.add(Slice(width, source, start))

    def build_program(
        self, logits: int, hidden: int | None, logit_ids: int | None = None
    ) -> StepProgram:
        """Return the finished list of operations for genloop's fused GPU kernels to run.

        Each argument names one of the program's outputs, by its index in `self.nodes`. `logit_ids`
        gives each logit's token id, for a draft model that scores only part of the vocabulary.

        Raise PatternMismatchError if a norm has an unsupported size, or if RoPE is applied to
        anything but an attention input.
        """
        used = set(StepProgram(tuple(self.nodes), logits, hidden, logit_ids).used_indices())
        for node in (self.nodes[index] for index in used):
            is_rope = isinstance(node, UnfusedRope)
            require(not is_rope, "a rotary embedding is not read by attention")
            if isinstance(node, Norm):
                is_whole = node.size == node.width <= _MAX_NORM_SIZE
                is_group = _MAX_GROUP_NORM_SIZE % node.size == 0
                is_covered = (is_whole or is_group) and node.size % VECTOR_MULTIPLE == 0
                require(is_covered, f"a norm covers groups of {node.size} elements")
        # Unused nodes are blanked, because an `UnfusedRope` among them could not be serialised.
        nodes = (node if index in used else Number(1, 0) for index, node in enumerate(self.nodes))
        return StepProgram(tuple(nodes), logits, hidden, logit_ids)

    def _visit(self, node: ir.Node) -> None:
        rule = self._rules.get(operator(node))
        if rule is None:
            raise PatternMismatchError("the fused kernels have no such operator")
        for value, traced in zip(node.outputs, rule(self, node), strict=False):
            if traced is not None:
                self.values[value] = traced
