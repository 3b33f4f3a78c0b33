"""Assigns the operations of a decode step to kernel launches.

The input is a `StepProgram`, the graph of the model's operations for one token. These are grouped
into *tasks*, such as a matmul, an attention or a top-k search. A task goes in the earliest launch
at which its inputs are ready, so independent tasks share a launch.

Elementwise and norm operations are fused into a neighbouring matmul where possible. In an MLP,
`silu(gate) * up` becomes the epilogue of the matmul that computes `gate` and `up`. The residual add
and RMSNorm before that matmul become its prologue. A prologue also stores any value that later
launches need, such as the new residual.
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

MAX_INLINE_INPUT_BYTES = 32 << 10  # A larger matmul input is quicker in a launch of its own.
_PIECE, _PIECE_BYTES = 32, 72  # The layout of a quantized matmul's input: see `source/inputs.cuh`.
_HiddenState = Literal["hidden", "drafters_hidden"]


@dataclass(eq=False)
class WorkBuffer:
    """A GPU scratch buffer, with a row for each token, that passes values between launches."""

    row_bytes: int
    write_launch: int  # Launches are identified by their index in the step.
    last_read_launch: int = 0


class VectorRef(NamedTuple):
    """The place of an activation vector in GPU memory.

    `buffer` is a [tokens, width] array of floats, and the vector begins at column `start`.
    """

    buffer: WorkBuffer
    start: int = 0

    @property
    def pitch(self) -> int:
        return self.buffer.row_bytes // 4

    @property
    def ready_launch(self) -> int:
        """The index of the first kernel launch in a decode step that may read this activation."""
        return self.buffer.write_launch + 1


@dataclass(eq=False)
class Expression:
    """A chain of elementwise and norm operations with one result, such as an add then an RMSNorm.

    A thread block computes it in registers, either as a matmul's prologue or on its own.
    """

    root: int
    launch: int
    reads: dict[int, VectorRef] = field(default_factory=dict)
    computes: list[int] = field(default_factory=list)  # In order.
    stores: dict[int, VectorRef] = field(default_factory=dict)  # Values stored for later launches.


@dataclass(eq=False)
class VectorTask:
    """Elementwise and norm operations that run in their own thread blocks, outside any matmul."""

    expression: Expression
    # The result may also become a hidden state, or a matmul's input. For a matmul, the tuple has
    # the input's buffer, the matrix, and whether one block multiplies all the tokens.
    destination: tuple[WorkBuffer, Matrix, bool] | _HiddenState | None = None


class OutputRange(NamedTuple):
    """A slice of a matmul node's output vector, beginning at element `start`."""

    node: int
    start: int


@dataclass(eq=False)
class MatmulTask:
    root: int  # Its epilogue's result.
    matmul_outputs: tuple[OutputRange, ...]  # One, or two for a gated MLP.
    source: Expression | WorkBuffer
    choices: VectorRef | None  # The router's scores, or the ids of the matrix rows to use.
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
    top_k: int
    output: WorkBuffer  # Its size, too, is set once the blocks are counted.


@dataclass(eq=False)
class RankingTask:
    shortlist: ShortlistTask
    destination: VectorRef | Literal["candidates", "draft"]
    ids: VectorRef | None = None  # For a draft: the token of each element.


Task = VectorTask | MatmulTask | AttentionTask | MergeTask | ShortlistTask | RankingTask


def input_bytes(width: int, matrix: Matrix) -> int:
    """Return the size in GPU memory of a matmul's input vector of `width` elements.

    The elements are float32, or 16-bit integers with scales if the weight `matrix` is quantized.
    """
    return (-(-width // (2 * _PIECE)) * 2 + 32) * _PIECE_BYTES if matrix.bits else 4 * width


class Schedule:
    """Assigns the operations of a decode step to kernel launches.

    The result is `launches`, which lists the work of each launch in order. Independent operations
    share a launch, and elementwise operations are fused into neighbouring matmuls.
    """

    def __init__(self, program: StepProgram, num_tokens: int, num_candidates: int) -> None:
        self.nodes, self.num_tokens = program.nodes, num_tokens
        self.buffers: list[WorkBuffer] = []
        self._tasks: dict[int, list[Task]] = defaultdict(list)
        self._vector_refs: dict[int, VectorRef] = {}
        self._computed_by: dict[int, Expression] = {}  # The earliest, for each node.
        self._matmul_inputs: dict[tuple[int, int, str, bool], WorkBuffer] = {}
        self._cache_write_launches: dict[tuple[int, int], int] = {}  # By layer.
        self._matmul_outputs_of = cache(self._find_matmul_outputs)
        self._ready_launch = cache(self._find_ready_launch)
        for index in self._needed_nodes(program):
            self._ready_launch(index)  # In order, so that the recursion stays shallow.
        self.logits_ref = self._materialize(program.logits)
        self._add_outputs(program, num_candidates)
        self.launches = [self._tasks[launch] for launch in sorted(self._tasks)]

    def _add_outputs(self, program: StepProgram, num_candidates: int) -> None:
        # The step reports its `num_candidates` likeliest tokens. A count of 0 marks Gemma's
        # assistant draft model, which reports one draft token instead.
        shortlist = self._add_shortlist(program.logits, num_candidates or 1)
        ids = None if program.logit_ids is None else self._materialize(program.logit_ids)
        if program.hidden is not None:
            launch = max(self._ready_launch(program.hidden), self.logits_ref.buffer.write_launch)
            expression = self._build_expression(program.hidden, launch)
            task = VectorTask(expression, "hidden" if num_candidates else "drafters_hidden")
            self._tasks[launch].append(task)
        launch = max(shortlist.output.write_launch + 1, ids.ready_launch if ids else 0)
        self._mark_read(launch, shortlist.output, *([ids.buffer] if ids else []))
        ranking = RankingTask(shortlist, "candidates" if num_candidates else "draft", ids)
        self._tasks[launch].append(ranking)

    def _needed_nodes(self, program: StepProgram) -> list[int]:
        """Return the indices in `program.nodes` of the operations that the step's outputs need.

        If elementwise operations are fused onto a matmul, only the last of them is listed. For
        `silu(gate) * up`, that is the multiplication, and not the SiLU or the two matmuls.
        """
        for index in program.used_indices():
            self._matmul_outputs_of(index, 0)
        found = {n for n in (program.logits, program.hidden, program.logit_ids) if n is not None}
        for index in reversed(range(len(self.nodes))):
            if index in found:
                parts = self._epilogue_inputs(index)
                readers = [part.node for part in parts] or [index]
                found.update(n for reader in readers for n in self.nodes[reader].operands)
        return sorted(found)

    def _epilogue_inputs(self, index: int) -> tuple[OutputRange, ...]:
        is_slice = isinstance(self.nodes[index], Slice)
        return () if is_slice else self._matmul_outputs_of(index, 0) or ()

    def _find_matmul_outputs(self, index: int, start: int) -> tuple[OutputRange, ...] | None:
        """Return the matmul outputs that `nodes[index]` is computed from, if it can be an epilogue.

        An epilogue is elementwise work that is fused onto the end of a matmul. For the node
        `silu(gate) * up`, return the gate and up projections. Return `()` for a constant, and None
        for any other node that cannot be fused.

        To ask about a slice of the node, pass the slice's offset as `start`.
        """
        match node := self.nodes[index]:
            case Number() | Constant():
                return ()
            case Matmul():  # `start` is the total offset of the slices on the way to this matmul.
                return (OutputRange(index, start),)
            case Slice():
                parts = self._matmul_outputs_of(node.source, start + node.start)
                is_plain = all(len(self.nodes[part.node].operands) == 1 for part in parts or ())
                return parts if is_plain else None
            case Apply():
                found: dict[OutputRange, None] = {}
                for argument in node.arguments:
                    own = self._matmul_outputs_of(argument, start)
                    if own is None or (own and self.nodes[argument].width != node.width):
                        return None
                    found |= dict.fromkeys(own)
                is_alike = len({self._matmul_signature(part.node) for part in found}) <= 1
                return tuple(found) if is_alike and len(found) <= 2 else None
        return None

    def _matmul_signature(self, index: int) -> object:
        """Return a key that is equal for matmuls with the same input and the same weight format.

        Two such matmuls, like an MLP's gate and up projections, can be computed as one.
        """
        node = self.nodes[index]
        assert isinstance(node, Matmul)
        matrix = node.matrix
        types = [(weight.dtype, weight.shape, weight.layout) for weight in node.weights]
        return node.operands, node.routing, matrix.rows, matrix.bits, matrix.block, *types

    def _is_stored(self, index: int) -> bool:
        """Return whether the result of the operation `nodes[index]` must go to a GPU buffer.

        A cheap result, such as a norm's, can instead be computed inside the consuming kernel.
        """
        is_task = isinstance(self.nodes[index], Slice | Attention | Largest)
        return is_task or bool(self._epilogue_inputs(index))

    def _find_ready_launch(self, index: int) -> int:
        """Return the index of the first kernel launch that may use operation `index`'s result."""
        if self._is_stored(index):
            return self._materialize(index).ready_launch
        node = self.nodes[index]
        if isinstance(node, Lookup) and self.nodes[node.index].width > 1:
            return self._materialize(node.index).ready_launch
        return max(map(self._ready_launch, node.operands), default=0)

    def _materialize(self, index: int) -> VectorRef:
        if index not in self._vector_refs:
            node = self.nodes[index]
            if isinstance(node, Slice):
                buffer = self._materialize(node.source).buffer
                self._vector_refs[index] = VectorRef(buffer, node.start)
            elif isinstance(node, Attention):
                self._vector_refs[index] = self._add_attention(node)
            elif isinstance(node, Largest):
                shortlist = self._add_shortlist(node.source, node.width)
                launch = shortlist.output.write_launch + 1
                self._vector_refs[index] = output = self._new_vector(index, launch)
                self._mark_read(launch, shortlist.output)
                self._tasks[launch].append(RankingTask(shortlist, output))
            elif parts := self._epilogue_inputs(index):
                self._vector_refs[index] = self._add_matmul(index, parts)
            else:
                expression = self._build_expression(index, self._ready_launch(index))
                self._tasks[expression.launch].append(VectorTask(expression))
                self._store(index, expression)
        return self._vector_refs[index]

    def _add_matmul(self, root: int, matmul_outputs: tuple[OutputRange, ...]) -> VectorRef:
        node = self.nodes[matmul_outputs[0].node]
        assert isinstance(node, Matmul)
        choices = self._materialize(node.operands[1]) if len(node.operands) > 1 else None
        launch, width = self._ready_launch(node.source), self.nodes[node.source].width
        nbytes = input_bytes(width, node.matrix)
        has_one_token_per_block = self.num_tokens == 1 or choices is not None
        is_inline = has_one_token_per_block and nbytes <= MAX_INLINE_INPUT_BYTES
        packs_tokens = self.num_tokens > 1 and not choices
        prepared = None if is_inline else self._add_matmul_input(node, packs_tokens)
        launch = prepared.write_launch + 1 if prepared else launch
        if choices:
            # A matmul that sums experts reads the router's scores before the previous launch ends.
            launch = max(launch, choices.ready_launch + bool(node.routing and node.routing.sums))
            self._mark_read(launch, choices.buffer)
        if prepared:
            self._mark_read(launch, prepared)
        source = prepared or self._build_expression(node.source, launch)
        output = self._new_vector(root, launch)
        self._tasks[launch].append(MatmulTask(root, matmul_outputs, source, choices, output))
        return output

    def _add_matmul_input(self, node: Matmul, packs_tokens: bool) -> WorkBuffer:
        """Schedule a separate task that computes a matmul's input, and return the input's buffer.

        The task writes the input in the layout that the matmul reads: one struct for each token, or
        with `packs_tokens`, one struct for all tokens. Set `packs_tokens` if each of the matmul's
        thread blocks handles all tokens.
        """
        layout = node.matrix.values.layout.replace("transposed", "plain")
        # Matmuls that need the same values in the same layout share one buffer.
        key = node.source, node.matrix.bits, layout, packs_tokens
        if key not in self._matmul_inputs:
            expression = self._build_expression(node.source, self._ready_launch(node.source))
            matrix = replace(node.matrix, columns=self.nodes[node.source].width)
            nbytes = input_bytes(matrix.columns, matrix)
            buffer = self._matmul_inputs[key] = self._new_buffer(nbytes, expression.launch)
            task = VectorTask(expression, (buffer, matrix, packs_tokens))
            self._tasks[expression.launch].append(task)
        return self._matmul_inputs[key]

    def _add_attention(self, node: Attention) -> VectorRef:
        inputs = {operand: self._materialize(operand) for operand in node.operands}
        launch = max(place.ready_launch for place in inputs.values())
        layer = node.group, node.key_index
        if node.new_rows:
            self._cache_write_launches[layer] = launch
        elif layer in self._cache_write_launches:
            # Attention reads the cache before the previous launch has ended.
            launch = max(launch, self._cache_write_launches[layer] + 2)
        task = AttentionTask(node, inputs, self._new_buffer(0, launch))
        output = VectorRef(self._new_buffer(4 * node.width, launch + 1))
        self._mark_read(launch, *(place.buffer for place in inputs.values()))
        self._mark_read(launch + 1, task.partials)
        self._tasks[launch].append(task)
        self._tasks[launch + 1].append(MergeTask(task, output))
        return output

    def _add_shortlist(self, index: int, top_k: int) -> ShortlistTask:
        source, width = self._materialize(index), self.nodes[index].width
        output = self._new_buffer(0, source.ready_launch)
        task = ShortlistTask(source, width, min(top_k, width), output)
        self._mark_read(source.ready_launch, source.buffer)
        self._tasks[source.ready_launch].append(task)
        return task

    def _build_expression(self, root: int, launch: int) -> Expression:
        expression = Expression(root, launch)

        def visit(index: int) -> None:
            if index in expression.reads or index in expression.computes:
                return
            node, earlier = self.nodes[index], self._computed_by.get(index)
            if earlier and earlier.launch < launch and index not in self._vector_refs:
                self._store(index, earlier)
            if index in self._vector_refs and self._vector_refs[index].ready_launch <= launch:
                expression.reads[index] = self._vector_refs[index]
                self._mark_read(launch, self._vector_refs[index].buffer)
                return
            for operand in node.operands:
                visit(operand)
            expression.computes.append(index)
            is_worth_keeping = node.width > 1 and isinstance(node, Apply | Norm | Lookup)
            if is_worth_keeping and not (earlier and earlier.launch <= launch):
                self._computed_by[index] = expression

        visit(root)
        return expression

    def _store(self, index: int, expression: Expression) -> None:
        vector = self._new_vector(index, expression.launch)
        self._vector_refs[index] = expression.stores[index] = vector

    def _new_vector(self, index: int, launch: int) -> VectorRef:
        return VectorRef(self._new_buffer(-(-self.nodes[index].width // 8) * 32, launch))

    def _new_buffer(self, row_bytes: int, launch: int) -> WorkBuffer:
        self.buffers.append(WorkBuffer(row_bytes, launch, launch))
        return self.buffers[-1]

    def _mark_read(self, launch: int, *buffers: WorkBuffer) -> None:
        for buffer in buffers:
            buffer.last_read_launch = max(buffer.last_read_launch, launch)
