"""Generates the C++ source of the kernel for one launch.

A launch may run several independent tasks, such as a matmul and an attention. Each task becomes a
*job*: an instantiation of a C++ template in `source/`, with its own range of thread blocks.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from genloop.kernels import launch_config
from genloop.kernels.expressions import (
    NUM_FIXED_ARGUMENTS,
    Argument,
    ArgumentCollector,
    count_full_norms,
    float_literal,
    write_epilogue,
    write_expression,
)
from genloop.kernels.launch_config import KernelSettings, ceil_div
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
from genloop.kernels.structs import C_TYPES, StructLayouts
from genloop_models.planning.step_program import Heads, Matmul, Matrix

_MAX_CHUNKS = 6  # A prologue holds this many chunks in registers, unless a norm needs more.
_SMALL_MATRIX_BYTES = 20 << 20  # Smaller ones are evicted from L2 first: see `copy_ahead`.
_INTERLEAVES = {"interleaved4": 4, "interleaved8": 2}


class GeneratedKernel(NamedTuple):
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


def _cpp_members(types: Mapping[str, str] | None = None, **numbers: float) -> str:
    lines = [f"typedef {kind} {name};" for name, kind in (types or {}).items()]
    for name, value in numbers.items():
        kind, text = (
            ("float", float_literal(value)) if isinstance(value, float) else ("int", int(value))
        )
        lines.append(f"static constexpr {kind} {name} = {text};")
    return " ".join(lines)


def _cpp_lambda(parameters: str, statements: Sequence[str]) -> str:
    return "\n      ".join([f"[&]({parameters}) {{", *statements]) + "\n    }"


def _input_type(matrix: Matrix, num_tokens: int) -> str:
    interleave = _INTERLEAVES.get(matrix.values.layout, 1)
    return f"Inputs<{matrix.columns}, {matrix.bits}, {interleave}, {num_tokens}>"


class KernelWriter:
    def __init__(
        self, schedule: Schedule, settings: KernelSettings, layouts: StructLayouts
    ) -> None:
        self._schedule, self._settings, self._layouts = schedule, settings, layouts
        self._nodes, self._num_tokens = schedule.nodes, schedule.num_tokens
        self._arguments = ArgumentCollector(schedule.logits_ref.buffer)

    def write(self, tasks: Sequence[Task]) -> GeneratedKernel:
        """Generate one kernel that runs several independent operations side by side.

        Each of `tasks` is one operation, such as a matmul or an attention, and gets its own thread
        blocks. Matmuls get blocks in proportion to the bytes of weights that they read.
        """
        self._arguments = ArgumentCollector(self._schedule.logits_ref.buffer)
        jobs = [self._non_matmul_job(task) for task in tasks if not isinstance(task, MatmulTask)]
        sizes = {task: self._bytes_read(task) for task in tasks if isinstance(task, MatmulTask)}
        settings = self._settings
        is_routed = self._num_tokens > 1 and any(task.choices for task in sizes)
        blocks = settings.multiprocessors * (settings.expert_blocks if is_routed else 1)
        blocks = max(blocks - sum(job.blocks for job in jobs), blocks * 3 // 4)
        # A small matmul gets more than its share, since its time is mostly latency.
        priorities = {task: max(size, sum(sizes.values()) // 10) for task, size in sizes.items()}
        while priorities:
            total, (task, weight) = sum(priorities.values()), priorities.popitem()
            share = max(blocks * weight // total, 1)
            blocks -= share
            overlaps_next = self._num_tokens == 1 or is_routed
            jobs.append(self._matmul_job(task, share, overlaps_next))
        return self._combine_jobs(jobs)

    def _bytes_read(self, task: MatmulTask) -> int:
        node = self._matmul_node(task)
        rows = self._nodes[task.root].width * len(task.matmul_outputs)
        rows *= self._num_summed_experts(node) * (self._num_tokens if task.choices else 1)
        return rows * launch_config.row_bytes(node.matrix)

    def _combine_jobs(self, jobs: Sequence[_Job]) -> GeneratedKernel:
        structs, shared, calls, first = [], [], [], 0
        for index, job in enumerate(jobs):
            kind = f"{job.template}<Job{index}>"
            structs.append(f"struct Job{index} {{ {job.members} }};")
            shared.append(f"{kind}::Shared job{index};")
            call = f"{kind}::run(shared.job{index}, blockIdx.x - {first}, step, {job.arguments});"
            first += job.blocks
            calls.append(f"if (blockIdx.x < {first}) {{\n    {call}\n  }}")
        count = NUM_FIXED_ARGUMENTS + len(self._arguments.values)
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
        return GeneratedKernel(name, source, first, shared_bytes, self._arguments.values)

    def _non_matmul_job(self, task: Task) -> _Job:
        match task:
            case VectorTask():
                return self._vector_job(task)
            case AttentionTask():
                return self._attention_job(task)
            case MergeTask():
                return self._merge_job(task)
            case ShortlistTask():
                return self._shortlist_job(task)
        assert isinstance(task, RankingTask)
        return self._ranking_job(task)

    def _num_chunks(self, expression: Expression, max_chunks: int) -> int:
        """Return how many 8-element chunks of `expression`'s result each thread holds in registers.

        With 256 threads, one thread block covers a vector of 4,096 elements with 2 chunks a thread.
        The count is capped at `max_chunks`, unless `expression` has a norm over the whole vector.
        """
        whole = ceil_div(self._nodes[expression.root].width, 8 * self._settings.threads)
        # A whole-vector norm needs all the elements in one thread block.
        return whole if count_full_norms(expression, self._nodes) else min(whole, max_chunks)

    def _vector_job(self, task: VectorTask) -> _Job:
        expression, arguments = task.expression, self._arguments
        width, chunks = self._nodes[expression.root].width, self._num_chunks(expression, 1)
        lines, result = write_expression(expression, self._nodes, arguments)
        if task.destination == "hidden":
            targets = "carried", "step"
            lines += [f"span.write({to}->hidden[span.token], {result});" for to in targets]
        elif task.destination == "drafters_hidden":
            lines.append(f"span.write(carried->drafters_hidden, {result});")
        elif task.destination:
            buffer, matrix, packs_tokens = task.destination
            each = self._num_tokens if packs_tokens else 1
            inputs = arguments.add_pointer(buffer, _input_type(matrix, each))
            lines.append(
                f"{inputs}[span.token / {each}].write(span, span.token % {each}, {result});"
            )
        norms = count_full_norms(expression, self._nodes)
        members = _cpp_members(WIDTH=width, CHUNKS=chunks, NORMS=norms)
        blocks = self._num_tokens * ceil_div(width, 8 * self._settings.threads * chunks)
        compute = _cpp_lambda("const auto& span, auto& norms", lines)
        return _Job("VectorJob", members, blocks, compute)

    def _matmul_node(self, task: MatmulTask, part: int = 0) -> Matmul:
        node = self._nodes[task.matmul_outputs[part].node]
        assert isinstance(node, Matmul)
        return node

    @staticmethod
    def _num_summed_experts(node: Matmul) -> int:
        return node.routing.chosen if node.routing and node.routing.sums else 1

    def _matmul_job(self, task: MatmulTask, num_blocks: int, overlaps_next: bool) -> _Job:
        halves, arguments = [self._matmul_node(task, part) for part in (0, -1)], self._arguments
        node, outputs = halves[0], self._nodes[task.root].width
        is_gated = len(task.matmul_outputs) == 2
        matrix, routing = node.matrix, node.routing
        tokens_per_block = 1 if task.choices else self._num_tokens
        num_token_groups = self._num_tokens if task.choices else 1
        tiles, slots = ceil_div(outputs, 8 if is_gated else 16), self._num_summed_experts(node)
        tiling = launch_config.matmul_tiling(
            self._settings,
            matrix,
            tiles,
            slots,
            tokens_per_block,
            max(num_blocks // num_token_groups, 1),
            input_bytes(slots * matrix.columns, matrix),
            isinstance(task.source, Expression),
            overlaps_next,
        )
        lines, inputs, chunks, norms = ["return 0.f;"], "nullptr", 1, 0
        if isinstance(source := task.source, Expression):
            lines, result = write_expression(source, self._nodes, arguments)
            lines.append(f"return {result};")
            chunks = self._num_chunks(source, _MAX_CHUNKS)
            norms = count_full_norms(source, self._nodes)
        else:
            inputs = arguments.add_pointer(source, "const void")
        members = _cpp_members(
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
            FIRST_HALF_ROW=halves[0].first_row + task.matmul_outputs[0].start,
            LAST_HALF_ROW=halves[1].first_row + task.matmul_outputs[-1].start,
            ROW_STEP=node.row_step,
            EXPERTS=routing.experts if routing else 0,
            CHOSEN=routing.chosen if routing else 1,
            SUMS=bool(routing and routing.sums),
            NAMES_ROWS=node.row_ids is not None,
            CHOICES_PITCH=task.choices.pitch if task.choices else 0,
            EVICTS_FIRST=self._bytes_read(task) // num_token_groups < _SMALL_MATRIX_BYTES,
            TOKENS=tokens_per_block,
            INLINE=isinstance(source, Expression),
            CHUNKS=chunks,
            NORMS=norms,
            LINES=tiling.unit_lines,
            ROW_SUMS=tiling.row_sums,
            UNITS_BEFORE_OVERLAP=tiling.units_before_overlap,
            BLOCKS=tiling.blocks,
            STAGES=tiling.stages,
            HOLDS_INPUT=tiling.holds_input,
            SHARED_BYTES=tiling.shared_bytes,
        )
        addresses = [
            *(arguments.add_weight(half.matrix.values) for half in halves),
            *(arguments.add_weight(half.matrix.scales) for half in halves),
            *(arguments.add_weight(half.matrix.offsets) for half in halves),
            inputs,
            arguments.add_pointer(task.choices) if task.choices else "nullptr",
            arguments.add_pointer(task.output),
        ]
        epilogue = write_epilogue(task.root, task.matmul_outputs, self._nodes, arguments)
        given = [
            "{{{{{}, {}}}, {{{}, {}}}, {{{}, {}}}, {}, {}, {}}}".format(*addresses),
            _cpp_lambda("const auto& span, auto& norms", lines),
            _cpp_lambda("float a, float b, int n", epilogue),
        ]
        blocks = num_token_groups * tiling.blocks
        return _Job("Matmul", members, blocks, ",\n    ".join(given), tiling.shared_bytes)

    def _attention_members(self, task: AttentionTask) -> str:
        node, tiling = task.node, launch_config.attention_tiling(self._settings, task.node)
        return _cpp_members(
            {"Stored": C_TYPES[node.dtype]},
            HEADS=node.width // node.head_size,
            KV_HEADS=node.kv_heads,
            HEAD_SIZE=node.head_size,
            WINDOW=node.window,
            SEES_ITSELF=node.sees_itself,
            TILE=tiling.tile_rows,
            SPLITS=tiling.splits,
            MERGE_LANES=tiling.merge_lanes,
        )

    def _partial_result_pointers(self, task: AttentionTask) -> str:
        """Generate the C++ arguments that point to the partial results of split-KV attention."""
        node, pointer = task.node, self._arguments.add_pointer
        splits = launch_config.attention_tiling(self._settings, node).splits
        count = node.width // node.head_size * splits
        # The buffer is sized here: each split has a weighted sum, a top score and a denominator.
        task.partials.row_bytes = 4 * count * (node.head_size + 2)
        masses = VectorRef(task.partials, self._num_tokens * count * node.head_size)
        return f"{pointer(task.partials)}, {pointer(masses, 'float2')}"

    def _attention_job(self, task: AttentionTask) -> _Job:
        node, tiling = task.node, launch_config.attention_tiling(self._settings, task.node)
        parts = [node.queries, *(node.new_rows or [node.queries] * 2)]
        forms = (
            f"struct {name} {{ {self._head_members(heads, task)} }};"
            for name, heads in zip(("Queries", "Keys", "Values"), parts, strict=True)
        )
        own = _cpp_members(
            CACHE_GROUP=node.group,
            WRITES=bool(node.new_rows),
            SCALE=float(node.scale),
            SOFTCAP=float(node.softcap),
            SHARED_BYTES=tiling.shared_bytes,
        )
        first_tensor = sum(self._layouts.tensors_per_group[: node.group])
        tensor = self._arguments.add_word(first_tensor + node.key_index)
        heads = ", ".join(self._head_arguments(part, task) for part in parts)
        return _Job(
            "Attention",
            " ".join([self._attention_members(task), own, *forms]),
            self._num_tokens * node.kv_heads * tiling.query_head_sets * tiling.splits,
            f"arguments.words[{tensor}], {{{heads}, {self._partial_result_pointers(task)}}}",
            tiling.shared_bytes,
        )

    @staticmethod
    def _head_members(heads: Heads, task: AttentionTask) -> str:
        cosines, sines = [task.inputs[angle].pitch for angle in heads.angles] or (0, 0)
        return _cpp_members(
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
        source = arguments.add_pointer(task.inputs[heads.source])
        gain = arguments.add_weight(heads.gain)
        angles = [arguments.add_pointer(task.inputs[angle]) for angle in heads.angles]
        return f"{{{', '.join([source, gain, *(angles or ['nullptr'] * 2)])}}}"

    def _merge_job(self, task: MergeTask) -> _Job:
        node, pointer = task.attention.node, self._arguments.add_pointer
        threads = node.width // 4 * launch_config.attention_tiling(self._settings, node).merge_lanes
        blocks = self._num_tokens * ceil_div(threads, self._settings.threads)
        given = f"{self._partial_result_pointers(task.attention)}, {pointer(task.output)}"
        return _Job("Merge", self._attention_members(task.attention), blocks, given)

    def _shortlist_members(self, task: ShortlistTask) -> str:
        searchers, kept = launch_config.shortlist_tiling(task.width, task.top_k)
        task.output.row_bytes = 8 * searchers * kept
        sizes = {"WIDTH": task.width, "PITCH": task.source.pitch, "COUNT": task.top_k}
        return _cpp_members(None, **sizes, SEARCHERS=searchers, KEPT=kept)

    def _shortlist_job(self, task: ShortlistTask) -> _Job:
        searchers, _ = launch_config.shortlist_tiling(task.width, task.top_k)
        pointer = self._arguments.add_pointer
        given = f"{pointer(task.source)}, {pointer(task.output, 'u64')}"
        blocks = self._num_tokens * ceil_div(searchers, self._settings.warps)
        return _Job("Shortlist", self._shortlist_members(task), blocks, given)

    def _ranking_job(self, task: RankingTask) -> _Job:
        arguments = self._arguments
        if isinstance(place := task.destination, VectorRef):
            row = f"{arguments.add_pointer(place)} + token * {place.pitch}"
            lines = [f"report_indices({row}, {task.shortlist.top_k}, sorted, found);"]
        elif task.destination == "candidates":
            lines = [
                f"report_candidates({to}->results[token], step->tokens[token], sorted, found);"
                for to in ("step", "carried")
            ]
        else:
            best = "index_of(sorted[0])"
            token = f"max((int){arguments.add_pointer(task.ids)}[{best}], 0)" if task.ids else best
            lines = [f"report_draft(step, carried, {token});"]
        report = _cpp_lambda("int token, const u64* sorted, int found", lines)
        given = f"{arguments.add_pointer(task.shortlist.output, 'u64')}, {report}"
        return _Job("Ranking", self._shortlist_members(task.shortlist), self._num_tokens, given)
