"""Assigns the operations of a decode step to kernel launches.

The operations are the nodes of a `StepProgram`. A *task* is one piece of work within a launch, such
as a matmul, an attention or a top-k search. Each task goes in the earliest launch at which its
inputs exist, so independent tasks share a launch.

Elementwise functions of a matmul's result are fused into that matmul as its epilogue. Other vector
operations form an `Expression`, which the consuming matmul computes as its prologue. The prologue
also writes to memory any value that later launches need, such as the residual.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

from genloop_models.planning.step_program import (
    Apply,
    Attention,
    Constant,
    Largest,
    Lookup,
    Matmul,
    Matrix,
    Norm,
    Number,
    Slice,
    StepProgram,
)

LARGEST_INLINE_INPUT = 32 << 10  # Bytes. A launch of its own computes a larger one sooner.
_PIECE, _PIECE_BYTES = 32, 72


@dataclass(eq=False)
class WorkBuffer:
    """A GPU scratch buffer that passes values between kernel launches.

    The buffer has one row for each token.
    """

    row_bytes: int
    first: int  # The launch that writes it.
    last: int = 0  # The last that reads it.


class VectorRef(NamedTuple):
    """The location of a vector of floats: a buffer, and an offset within each token's row."""

    buffer: WorkBuffer
    start: int = 0

    @property
    def pitch(self) -> int:
        return self.buffer.row_bytes // 4

    @property
    def ready(self) -> int:
        """The index of the first launch that can read the vector."""
        return self.buffer.first + 1


@dataclass(eq=False)
class Expression:
    """A set of elementwise and norm operations that a thread block computes in registers."""

    root: int
    launch: int
    reads: dict[int, VectorRef] = field(default_factory=dict)
    computes: list[int] = field(default_factory=list)  # In order.
    keeps: dict[int, VectorRef] = field(default_factory=dict)  # Values stored for later launches.


@dataclass(eq=False)
class VectorTask:
    """The part of a kernel launch that computes a standalone vector expression.

    The expression gets its own thread blocks, instead of being fused into a matmul.
    """

    expression: Expression
    # The result may also become a hidden state, or a matmul's input. For a matmul, the tuple has
    # the input's buffer, the matrix, and whether one block multiplies all the tokens.
    target: tuple[WorkBuffer, Matrix, bool] | Literal["hidden", "drafters_hidden"] | None = None


class OutputRange(NamedTuple):
    """A slice of a matmul node's output vector, beginning at element `start`."""

    node: int
    start: int


@dataclass(eq=False)
class MatmulTask:
    root: int  # Its epilogue's result.
    parts: tuple[OutputRange, ...]  # One, or two for a gated MLP.
    source: Expression | WorkBuffer
    choices: VectorRef | None
    output: VectorRef


@dataclass(eq=False)
class AttentionTask:
    node: Attention
    inputs: dict[int, VectorRef]
    partials: WorkBuffer  # Its size is set once the task's blocks are counted.


@dataclass(eq=False)
class MergeTask:
    attention: AttentionTask
    output: VectorRef


@dataclass(eq=False)
class ShortlistTask:
    source: VectorRef
    width: int
    count: int
    kept: WorkBuffer  # Its size, too, is set once the blocks are counted.


@dataclass(eq=False)
class RankingTask:
    shortlist: ShortlistTask
    report: VectorRef | Literal["candidates", "draft"]
    ids: VectorRef | None = None  # For a draft: the token of each element.


Task = VectorTask | MatmulTask | AttentionTask | MergeTask | ShortlistTask | RankingTask


def input_bytes(width: int, matrix: Matrix) -> int:
    """Return the bytes that one token's input vector occupies, for a matmul with `matrix`.

    `width` is the vector's number of elements. `source/inputs.cuh` defines the storage format.
    """
    return (-(-width // (2 * _PIECE)) * 2 + 32) * _PIECE_BYTES if matrix.bits else 4 * width


class Schedule:
    """Assigns the operations of a decode step to kernel launches.

    `program` lists the operations for one token, and `tokens` is the number of tokens in the step.
    Each item of `launches` lists the tasks (matmuls, attentions and so on) that one launch runs.

    `candidates` is how many of the likeliest next tokens the step reports. Pass 0 for Gemma's
    assistant draft model, which reports a single draft token instead.
    """

    def __init__(self, program: StepProgram, tokens: int, candidates: int) -> None:
        self.nodes, self.tokens = program.nodes, tokens
        self.buffers: list[WorkBuffer] = []
        self._tasks: dict[int, list[Task]] = defaultdict(list)
        self._places: dict[int, VectorRef] = {}
        self._computed_by: dict[int, Expression] = {}  # The earliest, for each node.
        self._prepared: dict[tuple[int, int, str, bool], WorkBuffer] = {}
        self._written: dict[tuple[int, int], int] = {}  # The launch that writes each layer's cache.
        self._parts_of = cache(self._find_parts)
        self._ready = cache(self._find_ready)
        for index in self._needed(program):
            self._ready(index)  # In order, so that the recursion stays shallow.
        self.logits = self._place(program.logits)
        self._add_outputs(program, candidates)
        self.launches = [self._tasks[launch] for launch in sorted(self._tasks)]

    def _add_outputs(self, program: StepProgram, candidates: int) -> None:
        shortlist = self._shortlist(program.logits, candidates or 1)
        ids = None if program.logit_ids is None else self._place(program.logit_ids)
        if program.hidden is not None:
            launch = max(self._ready(program.hidden), self.logits.buffer.first)
            expression = self._expression(program.hidden, launch)
            self._tasks[launch].append(
                VectorTask(expression, "hidden" if candidates else "drafters_hidden")
            )
        launch = max(shortlist.kept.first + 1, ids.ready if ids else 0)
        self._read(launch, shortlist.kept, *([ids.buffer] if ids else []))
        self._tasks[launch].append(
            RankingTask(shortlist, "candidates" if candidates else "draft", ids)
        )

    def _needed(self, program: StepProgram) -> list[int]:
        """Return the indices of the operations that the decode step's outputs depend on.

        A matmul and the elementwise operations fused into it count once, under the index of the
        final operation.
        """
        for index in program.used():
            self._parts_of(index, 0)
        found = {
            node for node in (program.logits, program.hidden, program.logit_ids) if node is not None
        }
        for index in reversed(range(len(self.nodes))):
            if index in found:
                parts = self._epilogue_parts(index)
                readers = [part.node for part in parts] or [index]
                found.update(
                    operand for reader in readers for operand in self.nodes[reader].operands
                )
        return sorted(found)

    def _epilogue_parts(self, index: int) -> tuple[OutputRange, ...]:
        return () if isinstance(self.nodes[index], Slice) else self._parts_of(index, 0) or ()

    def _find_parts(self, index: int, start: int) -> tuple[OutputRange, ...] | None:
        """Return the matmul outputs from which node `index` is computed elementwise.

        Such a node can be fused into the matmul as an epilogue. `start` is the offset of the first
        element wanted from the node's vector.

        Returns None if the node cannot be fused. Returns an empty tuple for a constant.
        """
        match node := self.nodes[index]:
            case Number() | Constant():
                return ()
            case Matmul():
                return (OutputRange(index, start),)
            case Slice():
                parts = self._parts_of(node.source, start + node.start)
                is_plain = all(len(self.nodes[part.node].operands) == 1 for part in parts or ())
                return parts if is_plain else None
            case Apply():
                found: dict[OutputRange, None] = {}
                for argument in node.arguments:
                    own = self._parts_of(argument, start)
                    if own is None or (own and self.nodes[argument].width != node.width):
                        return None
                    found |= dict.fromkeys(own)
                is_alike = len({self._form(part.node) for part in found}) <= 1
                return tuple(found) if is_alike and len(found) <= 2 else None
        return None

    def _form(self, index: int) -> object:
        """Return a key that describes the inputs and the weight format of matmul node `index`.

        Two matmuls have equal keys if they differ only in the addresses of their weights.
        """
        node = self.nodes[index]
        assert isinstance(node, Matmul)
        matrix = node.matrix
        types = [(weight.dtype, weight.shape, weight.layout) for weight in node.weights]
        return node.operands, node.routing, matrix.rows, matrix.bits, matrix.block, *types

    def _is_stored(self, index: int) -> bool:
        """Return whether the value of node `index` must be passed through GPU memory.

        Other values can be recomputed by the kernel that needs them.
        """
        is_task = isinstance(self.nodes[index], Slice | Attention | Largest)
        return is_task or bool(self._epilogue_parts(index))

    def _find_ready(self, index: int) -> int:
        """Return the index of the first kernel launch that can use the value of node `index`."""
        if self._is_stored(index):
            return self._place(index).ready
        node = self.nodes[index]
        if isinstance(node, Lookup) and self.nodes[node.index].width > 1:
            return self._place(node.index).ready
        return max(map(self._ready, node.operands), default=0)

    def _place(self, index: int) -> VectorRef:
        if index not in self._places:
            node = self.nodes[index]
            if isinstance(node, Slice):
                self._places[index] = VectorRef(self._place(node.source).buffer, node.start)
            elif isinstance(node, Attention):
                self._places[index] = self._attend(node)
            elif isinstance(node, Largest):
                shortlist = self._shortlist(node.source, node.width)
                self._places[index] = output = self._new_place(index, shortlist.kept.first + 1)
                self._read(output.buffer.first, shortlist.kept)
                self._tasks[output.buffer.first].append(RankingTask(shortlist, output))
            elif parts := self._epilogue_parts(index):
                self._places[index] = self._multiply(index, parts)
            else:
                expression = self._expression(index, self._ready(index))
                self._tasks[expression.launch].append(VectorTask(expression))
                self._keep(index, expression)
        return self._places[index]

    def _multiply(self, root: int, parts: tuple[OutputRange, ...]) -> VectorRef:
        node = self.nodes[parts[0].node]
        assert isinstance(node, Matmul)
        choices = self._place(node.operands[1]) if len(node.operands) > 1 else None
        launch, width = self._ready(node.source), self.nodes[node.source].width
        nbytes = input_bytes(width, node.matrix)
        is_inline = (self.tokens == 1 or choices is not None) and nbytes <= LARGEST_INLINE_INPUT
        prepared = None if is_inline else self._prepare(node, self.tokens > 1 and not choices)
        launch = prepared.first + 1 if prepared else launch
        if choices:
            # A matmul that sums experts reads the router's scores before the previous launch ends.
            launch = max(launch, choices.ready + bool(node.routing and node.routing.sums))
            self._read(launch, choices.buffer)
        if prepared:
            self._read(launch, prepared)
        source = prepared or self._expression(node.source, launch)
        output = self._new_place(root, launch)
        self._tasks[launch].append(MatmulTask(root, parts, source, choices, output))
        return output

    def _prepare(self, node: Matmul, together: bool) -> WorkBuffer:
        """Schedule the computation of a matmul's input ahead of the matmul itself.

        Returns the buffer that will hold the input. Matmuls with the same input and format share
        the buffer. `together` means that one thread block multiplies all the tokens, so their
        inputs are packed together.
        """
        layout = node.matrix.values.layout.replace("transposed", "plain")
        if (key := (node.source, node.matrix.bits, layout, together)) not in self._prepared:
            expression = self._expression(node.source, self._ready(node.source))
            matrix = replace(node.matrix, columns=self.nodes[node.source].width)
            nbytes = input_bytes(matrix.columns, matrix)
            buffer = self._prepared[key] = self._new_buffer(nbytes, expression.launch)
            self._tasks[expression.launch].append(
                VectorTask(expression, (buffer, matrix, together))
            )
        return self._prepared[key]

    def _attend(self, node: Attention) -> VectorRef:
        inputs = {operand: self._place(operand) for operand in node.operands}
        launch, layer = max(place.ready for place in inputs.values()), (node.group, node.key_index)
        if node.new_rows:
            self._written[layer] = launch
        elif layer in self._written:  # Old rows are read before the previous launch has ended.
            launch = max(launch, self._written[layer] + 2)
        task = AttentionTask(node, inputs, self._new_buffer(0, launch))
        output = VectorRef(self._new_buffer(4 * node.width, launch + 1))
        self._read(launch, *(place.buffer for place in inputs.values()))
        self._read(launch + 1, task.partials)
        self._tasks[launch].append(task)
        self._tasks[launch + 1].append(MergeTask(task, output))
        return output

    def _shortlist(self, index: int, count: int) -> ShortlistTask:
        source, width = self._place(index), self.nodes[index].width
        task = ShortlistTask(source, width, min(count, width), self._new_buffer(0, source.ready))
        self._read(source.ready, source.buffer)
        self._tasks[source.ready].append(task)
        return task

    def _expression(self, root: int, launch: int) -> Expression:
        expression = Expression(root, launch)

        def visit(index: int) -> None:
            if index in expression.reads or index in expression.computes:
                return
            node, earlier = self.nodes[index], self._computed_by.get(index)
            if earlier and earlier.launch < launch and index not in self._places:
                self._keep(index, earlier)
            if index in self._places and self._places[index].ready <= launch:
                expression.reads[index] = self._places[index]
                self._read(launch, self._places[index].buffer)
                return
            for operand in node.operands:
                visit(operand)
            expression.computes.append(index)
            is_worth_keeping = node.width > 1 and isinstance(node, Apply | Norm | Lookup)
            if is_worth_keeping and not (earlier and earlier.launch <= launch):
                self._computed_by[index] = expression

        visit(root)
        return expression

    def _keep(self, index: int, expression: Expression) -> None:
        self._places[index] = expression.keeps[index] = self._new_place(index, expression.launch)

    def _new_place(self, index: int, launch: int) -> VectorRef:
        return VectorRef(self._new_buffer(-(-self.nodes[index].width // 8) * 32, launch))

    def _new_buffer(self, row_bytes: int, launch: int) -> WorkBuffer:
        self.buffers.append(WorkBuffer(row_bytes, launch, launch))
        return self.buffers[-1]

    def _read(self, launch: int, *buffers: WorkBuffer) -> None:
        for buffer in buffers:
            buffer.last = max(buffer.last, launch)
