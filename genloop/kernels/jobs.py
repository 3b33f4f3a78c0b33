"""Generates the C++ source of the kernel for one launch.

A launch may run several independent tasks, such as a matmul and an attention. Each task becomes a
*job*: an instantiation of a C++ template in `source/`, with its own range of thread blocks.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from genloop.kernels import shapes
from genloop.kernels.expressions import (
    FIXED_ARGUMENTS,
    Argument,
    Arguments,
    literal,
    norms_in,
    write_epilogue,
    write_expression,
)
from genloop.kernels.records import C_TYPES, Records
from genloop.kernels.schedule import (
    AttentionTask,
    Expression,
    MatmulTask,
    MergeTask,
    RankingTask,
    Schedule,
    ShortlistTask,
    Task,
    VectorRef,
    VectorTask,
    input_bytes,
)
from genloop.kernels.shapes import KernelSettings, ceiling
from genloop_models.planning.step_program import Heads, Matmul, Matrix

_MOST_CHUNKS = 6  # A prologue holds this many chunks in registers, unless a norm needs more.
_SMALL_MATRIX_BYTES = 20 << 20  # Smaller ones leave the L2 cache first: see `copy_ahead`.
_INTERLEAVES = {"interleaved4": 4, "interleaved8": 2}


class Kernel(NamedTuple):
    name: str  # It ends in a hash of the source.
    source: str
    blocks: int
    shared_bytes: int  # Of dynamic shared memory.
    arguments: list[Argument]  # These follow the two fixed arguments.


class _Job(NamedTuple):
    template: str
    members: str  # The C++ members of the struct that is the template's parameter.
    blocks: int
    arguments: str  # The C++ arguments of the template's `run`, after the first three.
    shared_bytes: int = 0


def _members(types: Mapping[str, str] | None = None, **numbers: float) -> str:
    lines = [f"typedef {kind} {name};" for name, kind in (types or {}).items()]
    for name, value in numbers.items():
        kind, text = ("float", literal(value)) if isinstance(value, float) else ("int", int(value))
        lines.append(f"static constexpr {kind} {name} = {text};")
    return " ".join(lines)


def _lambda(parameters: str, statements: Sequence[str]) -> str:
    return "\n      ".join([f"[&]({parameters}) {{", *statements]) + "\n    }"


def _input_type(matrix: Matrix, tokens: int) -> str:
    interleave = _INTERLEAVES.get(matrix.values.layout, 1)
    return f"Inputs<{matrix.columns}, {matrix.bits}, {interleave}, {tokens}>"


class KernelWriter:
    def __init__(self, schedule: Schedule, settings: KernelSettings, records: Records) -> None:
        self._schedule, self._settings, self._records = schedule, settings, records
        self._nodes, self._tokens = schedule.nodes, schedule.tokens
        self._arguments = Arguments(schedule.logits.buffer)

    def write(self, tasks: Sequence[Task]) -> Kernel:
        """Generate one kernel that runs several independent operations side by side.

        Each of `tasks` is one operation, such as a matmul or an attention, and gets its own thread
        blocks. Matmuls get blocks in proportion to the bytes of weights that they read.
        """
        self._arguments = Arguments(self._schedule.logits.buffer)
        jobs = [self._small_job(task) for task in tasks if not isinstance(task, MatmulTask)]
        sizes = {task: self._bytes_read(task) for task in tasks if isinstance(task, MatmulTask)}
        settings = self._settings
        is_routed = self._tokens > 1 and any(task.choices for task in sizes)
        blocks = settings.multiprocessors * (settings.expert_blocks if is_routed else 1)
        blocks = max(blocks - sum(job.blocks for job in jobs), blocks * 3 // 4)
        # A small matmul gets more than its share, since its time is mostly latency.
        weights = {task: max(size, sum(sizes.values()) // 10) for task, size in sizes.items()}
        while weights:
            total, (task, weight) = sum(weights.values()), weights.popitem()
            share = max(blocks * weight // total, 1)
            blocks -= share
            jobs.append(self._matmul(task, share, is_paired=self._tokens == 1 or is_routed))
        return self._kernel(jobs)

    def _bytes_read(self, task: MatmulTask) -> int:
        node = self._matmul_node(task)
        rows = self._nodes[task.root].width * len(task.parts) * self._slots(node)
        return rows * shapes.row_bytes(node.matrix) * (self._tokens if task.choices else 1)

    def _kernel(self, jobs: Sequence[_Job]) -> Kernel:
        structs, shared, calls, first = [], [], [], 0
        for index, job in enumerate(jobs):
            kind = f"{job.template}<Job{index}>"
            structs.append(f"struct Job{index} {{ {job.members} }};")
            shared.append(f"{kind}::Shared job{index};")
            call = f"{kind}::run(shared.job{index}, blockIdx.x - {first}, step, {job.arguments});"
            first += job.blocks
            calls.append(f"if (blockIdx.x < {first}) {{\n    {call}\n  }}")
        count = FIXED_ARGUMENTS + len(self._arguments.values)
        source = "\n".join(
            [
                "namespace @_jobs {",
                *structs,
                f"KERNEL @(const Arguments<{count}> arguments) {{",
                f"  __shared__ union {{ {' '.join(shared)} }} shared;",
                "  Step* const step = arguments.pointer<Step>(0);",
                "  [[maybe_unused]] Carried* const carried = arguments.pointer<Carried>(1);",
                f"  {' else '.join(calls)}",
                "}}",
            ]
        )
        kinds = "_".join(dict.fromkeys(job.template.lower() for job in jobs))
        name = f"{kinds}_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
        source = source.replace("@", name)
        shared_bytes = max(job.shared_bytes for job in jobs)
        return Kernel(name, source, first, shared_bytes, self._arguments.values)

    def _small_job(self, task: Task) -> _Job:
        match task:
            case VectorTask():
                return self._vector(task)
            case AttentionTask():
                return self._attention(task)
            case MergeTask():
                return self._merge(task)
            case ShortlistTask():
                return self._shortlist(task)
        assert isinstance(task, RankingTask)
        return self._ranking(task)

    def _chunks(self, expression: Expression, otherwise: int) -> int:
        """Return how many chunks of a vector one thread block computes at once.

        In one chunk, each thread handles 8 elements. If `expression` normalises the whole vector,
        the block needs every chunk at once. If not, the argument `otherwise` caps the result.
        """
        whole = ceiling(self._nodes[expression.root].width, 8 * self._settings.threads)
        return whole if norms_in(expression, self._nodes) else min(whole, otherwise)

    def _vector(self, task: VectorTask) -> _Job:
        expression, arguments = task.expression, self._arguments
        width, chunks = self._nodes[expression.root].width, self._chunks(expression, 1)
        lines, result = write_expression(expression, self._nodes, arguments)
        if task.target == "hidden":
            lines += [
                f"span.write({to}->hidden[span.token], {result});" for to in ("carried", "step")
            ]
        elif task.target == "drafters_hidden":
            lines.append(f"span.write(carried->drafters_hidden, {result});")
        elif task.target:
            buffer, matrix, are_together = task.target
            each = self._tokens if are_together else 1
            inputs = f"{arguments.pointer(buffer, _input_type(matrix, each))}[span.token / {each}]"
            lines.append(f"{inputs}.write(span, span.token % {each}, {result});")
        members = _members(WIDTH=width, CHUNKS=chunks, NORMS=norms_in(expression, self._nodes))
        blocks = self._tokens * ceiling(width, 8 * self._settings.threads * chunks)
        return _Job("VectorJob", members, blocks, _lambda("const auto& span, auto& norms", lines))

    def _matmul_node(self, task: MatmulTask, part: int = 0) -> Matmul:
        node = self._nodes[task.parts[part].node]
        assert isinstance(node, Matmul)
        return node

    @staticmethod
    def _slots(node: Matmul) -> int:
        return node.routing.chosen if node.routing and node.routing.sums else 1

    def _matmul(self, task: MatmulTask, blocks: int, is_paired: bool) -> _Job:
        halves, arguments = [self._matmul_node(task, part) for part in (0, -1)], self._arguments
        node, outputs, is_gated = halves[0], self._nodes[task.root].width, len(task.parts) == 2
        matrix, routing = node.matrix, node.routing
        together, apart = (1, self._tokens) if task.choices else (self._tokens, 1)
        tiles, slots = ceiling(outputs, 8 if is_gated else 16), self._slots(node)
        shape = shapes.matmul_shape(
            self._settings,
            matrix,
            tiles,
            slots,
            together,
            max(blocks // apart, 1),
            input_bytes(slots * matrix.columns, matrix),
            isinstance(task.source, Expression),
            is_paired,
        )
        lines, inputs, chunks, norms = ["return 0.f;"], "nullptr", 1, 0
        if isinstance(source := task.source, Expression):
            lines, result = write_expression(source, self._nodes, arguments)
            lines.append(f"return {result};")
            chunks, norms = self._chunks(source, _MOST_CHUNKS), norms_in(source, self._nodes)
        else:
            inputs = arguments.pointer(source, "const void")
        members = _members(
            {
                "Value": C_TYPES[matrix.values.dtype],
                "Scale": C_TYPES[matrix.scales.dtype] if matrix.scales else "float",
            },
            OUTPUTS=outputs,
            OUTPUTS_PITCH=task.output.pitch,
            ROWS=matrix.rows,
            COLUMNS=matrix.columns,
            BITS=matrix.bits,
            BLOCK=matrix.block,
            OFFSET_BITS=matrix.offset_bits,
            INTERLEAVE=_INTERLEAVES.get(matrix.values.layout, 1),
            GATED=is_gated,
            FIRST_HALF_ROW=halves[0].first_row + task.parts[0].start,
            LAST_HALF_ROW=halves[1].first_row + task.parts[-1].start,
            ROW_STEP=node.row_step,
            EXPERTS=routing.experts if routing else 0,
            CHOSEN=routing.chosen if routing else 1,
            SUMS=bool(routing and routing.sums),
            NAMES_ROWS=node.row_ids is not None,
            CHOICES_PITCH=task.choices.pitch if task.choices else 0,
            EVICTS_FIRST=self._bytes_read(task) // apart < _SMALL_MATRIX_BYTES,
            TOKENS=together,
            INLINE=isinstance(source, Expression),
            CHUNKS=chunks,
            NORMS=norms,
            LINES=shape.lines,
            ROW_SUMS=shape.row_sums,
            TURNS_ALONE=shape.turns_alone,
            BLOCKS=shape.blocks,
            STAGES=shape.stages,
            HOLDS_INPUT=shape.holds_input,
            SHARED_BYTES=shape.shared_bytes,
        )
        addresses = [
            *(arguments.weight(half.matrix.values) for half in halves),
            *(arguments.weight(half.matrix.scales) for half in halves),
            *(arguments.weight(half.matrix.offsets) for half in halves),
            inputs,
            arguments.pointer(task.choices) if task.choices else "nullptr",
            arguments.pointer(task.output),
        ]
        epilogue = write_epilogue(task.root, task.parts, self._nodes, arguments)
        given = [
            "{{{{{}, {}}}, {{{}, {}}}, {{{}, {}}}, {}, {}, {}}}".format(*addresses),
            _lambda("const auto& span, auto& norms", lines),
            _lambda("float a, float b, int n", epilogue),
        ]
        return _Job(
            "Matmul", members, apart * shape.blocks, ",\n    ".join(given), shape.shared_bytes
        )

    def _attention_members(self, task: AttentionTask) -> str:
        node, shape = task.node, shapes.attention_shape(self._settings, task.node)
        return _members(
            {"Stored": C_TYPES[node.dtype]},
            HEADS=node.width // node.head_size,
            KV_HEADS=node.kv_heads,
            HEAD_SIZE=node.head_size,
            WINDOW=node.window,
            SEES_ITSELF=node.sees_itself,
            TILE=shape.tile,
            SPLITS=shape.splits,
            WAYS=shape.ways,
        )

    def _partials(self, task: AttentionTask) -> str:
        """Return C++ pointers into the buffer for attention's partial results.

        This also sets the size of that buffer.
        """
        node = task.node
        count = node.width // node.head_size * shapes.attention_shape(self._settings, node).splits
        task.partials.row_bytes = 4 * count * (node.head_size + 2)
        masses = VectorRef(task.partials, self._tokens * count * node.head_size)
        return (
            f"{self._arguments.pointer(task.partials)}, {self._arguments.pointer(masses, 'float2')}"
        )

    def _attention(self, task: AttentionTask) -> _Job:
        node, shape = task.node, shapes.attention_shape(self._settings, task.node)
        parts = [node.queries, *(node.new_rows or [node.queries] * 2)]
        forms = (
            f"struct {name} {{ {self._head_members(heads, task)} }};"
            for name, heads in zip(("Queries", "Keys", "Values"), parts, strict=True)
        )
        own = _members(
            CACHE_GROUP=node.group,
            WRITES=bool(node.new_rows),
            SCALE=float(node.scale),
            SOFTCAP=float(node.softcap),
            SHARED_BYTES=shape.shared_bytes,
        )
        tensor = self._arguments.word(
            sum(self._records.group_tensors[: node.group]) + node.key_index
        )
        heads = ", ".join(self._head_arguments(part, task) for part in parts)
        return _Job(
            "Attention",
            " ".join([self._attention_members(task), own, *forms]),
            self._tokens * node.kv_heads * shape.sets * shape.splits,
            f"arguments.words[{tensor}], {{{heads}, {self._partials(task)}}}",
            shape.shared_bytes,
        )

    @staticmethod
    def _head_members(heads: Heads, task: AttentionTask) -> str:
        cosines, sines = [task.inputs[angle].pitch for angle in heads.angles] or (0, 0)
        return _members(
            {"Gain": C_TYPES[heads.gain.dtype] if heads.gain else "float"},
            PITCH=task.inputs[heads.source].pitch,
            IS_NORMALISED=heads.gain is not None,
            EPSILON=float(heads.epsilon or 0),
            IS_ROTATED=bool(heads.angles),
            COSINES_PITCH=cosines,
            SINES_PITCH=sines,
        )

    def _head_arguments(self, heads: Heads, task: AttentionTask) -> str:
        arguments = self._arguments
        source, gain = arguments.pointer(task.inputs[heads.source]), arguments.weight(heads.gain)
        angles = [arguments.pointer(task.inputs[angle]) for angle in heads.angles]
        return f"{{{', '.join([source, gain, *(angles or ['nullptr'] * 2)])}}}"

    def _merge(self, task: MergeTask) -> _Job:
        node = task.attention.node
        threads = node.width // 4 * shapes.attention_shape(self._settings, node).ways
        blocks = self._tokens * ceiling(threads, self._settings.threads)
        given = f"{self._partials(task.attention)}, {self._arguments.pointer(task.output)}"
        return _Job("Merge", self._attention_members(task.attention), blocks, given)

    def _shortlist_members(self, task: ShortlistTask) -> str:
        searchers, kept = shapes.shortlist_shape(task.width, task.count)
        task.kept.row_bytes = 8 * searchers * kept
        sizes = {"WIDTH": task.width, "PITCH": task.source.pitch, "COUNT": task.count}
        return _members(None, **sizes, SEARCHERS=searchers, KEPT=kept)

    def _shortlist(self, task: ShortlistTask) -> _Job:
        searchers, _ = shapes.shortlist_shape(task.width, task.count)
        given = (
            f"{self._arguments.pointer(task.source)}, {self._arguments.pointer(task.kept, 'u64')}"
        )
        blocks = self._tokens * ceiling(searchers, self._settings.warps)
        return _Job("Shortlist", self._shortlist_members(task), blocks, given)

    def _ranking(self, task: RankingTask) -> _Job:
        arguments = self._arguments
        if isinstance(place := task.report, VectorRef):
            row = f"{arguments.pointer(place)} + token * {place.pitch}"
            lines = [f"report_indices({row}, {task.shortlist.count}, sorted, found);"]
        elif task.report == "candidates":
            lines = [
                f"report_candidates({to}->results[token], step->tokens[token], sorted, found);"
                for to in ("step", "carried")
            ]
        else:
            best = "index_of(sorted[0])"
            token = f"max((int){arguments.pointer(task.ids)}[{best}], 0)" if task.ids else best
            lines = [f"report_draft(step, carried, {token});"]
        report = _lambda("int token, const u64* sorted, int found", lines)
        given = f"{arguments.pointer(task.shortlist.kept, 'u64')}, {report}"
        return _Job("Ranking", self._shortlist_members(task.shortlist), self._tokens, given)
