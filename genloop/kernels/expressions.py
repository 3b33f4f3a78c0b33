"""Generates C++ for a kernel's arguments, and for its elementwise and norm operations."""

import struct
from collections.abc import Sequence
from math import prod

from genloop.kernels.schedule import Expression, OutputRange, VectorRef, WorkBuffer
from genloop.kernels.structs import C_TYPES
from genloop_models.planning.step_program import (
    Apply,
    Constant,
    Input,
    Lookup,
    Matmul,
    Node,
    Norm,
    Number,
    Slice,
    Weight,
)

# A kernel's argument: an object that becomes its address when the model is loaded, or a raw value.
Argument = Weight | VectorRef | WorkBuffer | int
# Every kernel starts with two arguments: the addresses of the `Step` and of the `Carried` state.
NUM_FIXED_ARGUMENTS = 2


class ArgumentCollector:
    """Collects a kernel's arguments while its source is generated.

    Weights and scalars are passed as arguments, not compiled in, so that layers can share a kernel.
    """

    def __init__(self, logits: WorkBuffer) -> None:
        self.values: list[Argument] = []
        self._logits = logits

    def add_word(self, value: Argument) -> int:
        self.values.append(value)
        return NUM_FIXED_ARGUMENTS + len(self.values) - 1

    def add_pointer(self, value: Argument, c_type: str = "float") -> str:
        if isinstance(value, VectorRef) and value.buffer is self._logits:
            return f"(step->logits + {value.start})"
        return f"arguments.pointer<{c_type}>({self.add_word(value)})"

    def add_weight(self, weight: Weight | None) -> str:
        if weight is None:
            return "(const float*)nullptr"
        return self.add_pointer(weight, f"const {C_TYPES[weight.dtype]}")

    def add_float(self, value: float) -> str:
        clamped = value if abs(value) < 3.4e38 else value * float("inf")
        return f"arguments.number({self.add_word(int.from_bytes(struct.pack('>f', clamped)))})"


def float_literal(value: float) -> str:
    return f"{float(value)!r}f"


def count_full_norms(expression: Expression, nodes: Sequence[Node]) -> int:
    """Count the norm operations in `expression` that reduce over the whole vector.

    Each such norm needs a barrier across the thread block.
    """
    computed = (nodes[index] for index in expression.computes)
    return sum(isinstance(node, Norm) and node.size == node.width for node in computed)


def write_expression(
    expression: Expression, nodes: Sequence[Node], arguments: ArgumentCollector
) -> tuple[list[str], str]:
    """Generate the C++ for a chain of elementwise and norm operations on a token's activations.

    `expression` picks the operations from `nodes`. The pointers and scalars that the code needs are
    appended to `arguments`. Returns the statements, and the name of the result's variable.
    """
    names = {index: f"v{n}" for n, index in enumerate([*expression.reads, *expression.computes])}
    # Constants are loaded while the previous kernel runs. The other loads then wait together.
    constants, loads, others, norms = list[str](), list[str](), list[str](), 0
    places = {}
    for index, place in expression.reads.items():
        places[index] = row = f"{arguments.add_pointer(place)} + span.token * {place.pitch}"
        width = nodes[index].width
        value = f"*({row})" if width == 1 else f"span.template read<{width}>({row})"
        loads.append(f"[[maybe_unused]] const auto {names[index]} = {value};")
    for index in expression.computes:
        match node := nodes[index]:
            case Number():
                value = arguments.add_float(node.value)
            case Input(name="hidden"):
                value = f"span.template read<{node.width}>(carried->drafters_hidden)"
            case Input():
                value = f"(float)step->tokens[span.token].{node.name}"
            case Constant(width=1):
                value = f"widen(*{arguments.add_weight(node.weight)})"
            case Constant():
                period = prod(node.weight.shape)
                value = f"span.template read<{period}>({arguments.add_weight(node.weight)})"
            case Lookup():
                is_vector = nodes[node.index].width > 1
                row = f"({places[node.index]})[n]" if is_vector else names[node.index]
                value = _write_lookup(node, row, arguments)
            case Apply(width=1):
                value = f"{node.function}({', '.join(names[i] for i in node.arguments)})"
            case Apply():
                operands = ", ".join(names[i] for i in node.arguments)
                value = f"span.template apply<{node.function}>({operands})"
            case Norm():
                operands = f"{names[node.source]}, {float_literal(node.epsilon)}"
                value = f"span.template normalise<{node.size}>({operands}, norms.of_warps[{norms}])"
                norms += node.size == node.width
        kinds: dict[type, list[str]] = {Constant: constants, Input: loads}
        kinds.get(type(node), others).append(f"const auto {names[index]} = {value};")
        if index in expression.stores:
            others.append(_write_store(expression.stores[index], names[index], arguments))
    statements = [*constants, "wait_for_previous(span.lets_next_start);", *loads, *others]
    return statements, names[expression.root]


def _write_store(destination: VectorRef, name: str, arguments: ArgumentCollector) -> str:
    row = f"{arguments.add_pointer(destination)} + span.token * {destination.pitch}"
    return f"if (span.keeps) span.write({row}, {name});"


def _write_lookup(node: Lookup, row: str, arguments: ArgumentCollector) -> str:
    table = node.table
    values = arguments.add_weight(table.values)
    if node.width == 1:
        return f"widen({values}[row_within({row}, {table.rows})])"
    sizes = f"{table.rows}, {table.columns}, {table.bits}, {table.block}, {table.offset_bits}"
    scales, offsets = map(arguments.add_weight, (table.scales, table.offsets))
    index = f"[&](int n) {{ return {row}; }}"
    return f"span.template look_up<{sizes}>({values}, {scales}, {offsets}, {index})"


def write_epilogue(
    root: int,
    matmul_outputs: Sequence[OutputRange],
    nodes: Sequence[Node],
    arguments: ArgumentCollector,
) -> list[str]:
    """Generate the body of a C++ lambda that applies elementwise operations to a matmul's result.

    The lambda takes `(a, b, n)`, and returns element `n` of `nodes[root]`. `a` is element `n` of
    `matmul_outputs[0]`. `b` is the same for `matmul_outputs[1]`, if there is one. For a gated MLP,
    the body computes something like `silu(a) * b`.
    """
    lines: list[str] = []
    names = dict(zip(matmul_outputs, "ab", strict=False))

    def name_of(index: int, start: int) -> str:
        node = nodes[index]
        if isinstance(node, Slice):
            return name_of(node.source, start + node.start)
        if isinstance(node, Matmul) or OutputRange(index, start) in names:
            return names[OutputRange(index, start)]
        if isinstance(node, Number):
            value = arguments.add_float(node.value)
        elif isinstance(node, Constant):
            at = f"(n + {start}) % {prod(node.weight.shape)}"
            value = f"widen({arguments.add_weight(node.weight)}[{at}])"
        else:
            assert isinstance(node, Apply)
            value = f"{node.function}({', '.join(name_of(i, start) for i in node.arguments)})"
        name = names[OutputRange(index, start)] = f"e{len(lines)}"
        lines.append(f"const float {name} = {value};")
        return name

    result = name_of(root, 0)
    return [*lines, f"return {result};"]
