"""Translates matmuls, MoE experts and table lookups from ONNX into fused-kernel operations."""

from dataclasses import replace
from math import prod

import onnx_ir as ir

from genloop_models.graph.follow import (
    MATMUL_NBITS,
    QUANTISED_GATHER,
    UnprovedError,
    attribute,
    input_of,
    made_by,
    numbers,
    require,
)
from genloop_models.graph.offsets import find_offsets
from genloop_models.planning.lowering.tracer import VECTOR_MULTIPLE, LoweringRule, Traced, Tracer
from genloop_models.planning.lowering.vectors import combined, sigmoid_gated
from genloop_models.planning.lowering.weights import (
    float_weight,
    interleaved,
    plain_matrix,
    quantised_matrix,
    stored_weight,
    with_offsets,
)
from genloop_models.planning.step_program import Largest, Lookup, Matmul, Matrix, Number, Routing

_MOST_EXPERTS, _MOST_CHOSEN, _MOST_LARGEST = 1024, 16, 128
_ROWS_IN_A_TILE = 16
_ALTERNATING, _GATE_THEN_UP = 1, 2  # Values of the `swiglu_fusion` attribute.
_EXPERT_ATTRIBUTES = {
    "k",
    "normalize_routing_weights",
    "activation_type",
    "activation_alpha",
    "activation_beta",
    "swiglu_fusion",
    "weights_prepacked",
    "expert_weight_bits",
    "block_size",
}


def _times(tracer: Tracer, x: Traced, matrix: Matrix) -> Traced:
    is_vector = x.shape[-1:] == (prod(x.shape),) == (matrix.columns,) != (1,)
    require(is_vector, "its input is not one vector for each token")
    require(matrix.bits or "float" in matrix.values.dtype, "its weights are not floats")
    result = tracer.add(Matmul(matrix.rows, x.node, matrix))
    return Traced(result, (*x.shape[:-1], matrix.rows), x.token_axes)


def _matmul(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x = tracer.of(node.inputs[0])
    rows = tracer.nodes[x.node]
    if isinstance(rows, Lookup) and x.shape == (tracer.width(rows.index), rows.table.columns):
        # Some rows of a table, each multiplied by one column vector.
        column = tracer.of(node.inputs[1])
        require(column[1:] == ((x.shape[1], 1), 0), "it multiplies two computed matrices")
        result = tracer.add(Matmul(x.shape[0], column.node, rows.table, row_ids=rows.index))
        return [Traced(result, (x.shape[0], 1), x.token_axes)]
    return [_times(tracer, x, plain_matrix(node.inputs[1], tracer.file, by_rows=False))]


def _matmul_nbits(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x = tracer.of(node.inputs[0])
    require(input_of(node, 4) is None, "it has reordered groups")
    require(not attribute(node, "weight_prepacked"), "its weights are prepacked")
    matrix = quantised_matrix(
        stored_weight(node.inputs[1], tracer.file),
        float_weight(node.inputs[2], tracer.file),
        *(attribute(node, name, 4) for name in ("N", "K", "bits", "block_size")),
    )
    result, bias = _times(tracer, x, _with_zero_points(tracer, node, matrix)), input_of(node, 5)
    return [combined(tracer, "add", result, tracer.of(bias)) if bias else result]


def _with_zero_points(tracer: Tracer, node: ir.Node, matrix: Matrix) -> Matrix:
    if (given := input_of(node, 3)) is None:
        return matrix
    zero_points = stored_weight(given, tracer.file)
    require(zero_points.dtype == "uint8", "its zero points are floats")
    return with_offsets(matrix, zero_points)


def _add(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    """Translate an ONNX Add for the fused kernels.

    If the Add applies quantisation offsets to a matmul or lookup, the offsets are folded into that
    operation instead.
    """
    if (found := find_offsets(node.outputs[0])) is None:
        return [combined(tracer, "add", *map(tracer.of, node.inputs))]
    result = tracer.of(node.inputs[0])
    totals = plain_matrix(found.totals, tracer.file, found.by_rows, multiple=1).values
    require("float" in totals.dtype, "its offsets are not floats")
    match reader := tracer.nodes[result.node]:
        case Matmul():
            reader = replace(reader, matrix=with_offsets(reader.matrix, totals))
        case Lookup():
            reader = replace(reader, table=with_offsets(reader.table, totals))
        case _:
            raise UnprovedError("it has both a bias and offsets")
    return [result._replace(node=tracer.add(reader))]


def _experts(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x, scores = map(tracer.of, node.inputs[:2])
    form = [attribute(node, name) for name in ("activation_type", "swiglu_fusion")]
    is_gelu = form == ["geglu", _GATE_THEN_UP]
    require(is_gelu or form == ["swiglu", _ALTERNATING], "its experts' gate is of an unknown form")
    slope = attribute(node, "activation_alpha", 1.0)
    is_plain = not attribute(node, "activation_beta") and (slope == 1 or not is_gelu)
    require(is_plain, "its experts' gate is shifted or scaled")
    require(attribute(node, "normalize_routing_weights"), "its shares do not add up to 1")
    require(set(node.attributes) <= _EXPERT_ATTRIBUTES, "it has unknown attributes")
    places = (2, 3, 5, 6) if node.op_type == "QMoE" else (2, 4)
    given = [position for position, value in enumerate(node.inputs) if value is not None]
    require(given[2:] == list(places), "it has biases or zero points")
    count, chosen, width = prod(scores.shape), attribute(node, "k", 1), prod(x.shape)
    require(0 < chosen <= min(count, _MOST_CHOSEN), f"it chooses {chosen} experts")
    require(count <= _MOST_EXPERTS, f"it has {count} experts")
    gate_up, down = (_stacked(tracer, node, at, count) for at in places[:: len(places) // 2])
    size = down.columns
    sizes = gate_up.rows, gate_up.columns, down.rows
    require(sizes == (count * 2 * size, width, count * width), "its matrices do not fit each other")
    require(size % _ROWS_IN_A_TILE == width % VECTOR_MULTIPLE == 0, f"its size is {size}")
    routing = Routing(scores.node, count, chosen, sums=False)
    firsts, step = ((0, size), 1) if is_gelu else ((0, 1), 2)
    gate, up = (
        tracer.add(Matmul(chosen * size, x.node, gate_up, first, routing, row_step=step))
        for first in firsts
    )
    gate = tracer.apply("gelu_tanh", gate) if is_gelu else sigmoid_gated(tracer, gate, slope)
    inner = tracer.apply("multiply", gate, up)
    routing = Routing(scores.node, count, chosen, sums=True)
    return [x._replace(node=tracer.add(Matmul(width, inner, down, 0, routing)))]


def _stacked(tracer: Tracer, node: ir.Node, position: int, count: int) -> Matrix:
    """Return the weights of an MoE or QMoE node's `count` experts, stacked as one matrix.

    `position` is the index of the node's input that holds the weights.
    """
    values = stored_weight(node.inputs[position], tracer.file)
    require(len(values.shape) == 3 and values.shape[0] == count, "its weights are not stacked")
    _, rows, columns = values.shape
    if node.op_type == "MoE":
        return Matrix(float_weight(node.inputs[position], tracer.file), count * rows, columns)
    # CUDA, which alone has GELU experts, reads codes in its own layout unless it is told not to.
    is_for_cuda = attribute(node, "activation_type") == "geglu"
    require(not attribute(node, "weights_prepacked", is_for_cuda), "its weights are prepacked")
    bits, block = attribute(node, "expert_weight_bits", 4), attribute(node, "block_size", 0)
    scales = float_weight(node.inputs[position + 1], tracer.file)
    columns = columns * 8 // max(bits, 1)
    matrix = quantised_matrix(values, scales, count * rows, columns, bits, block)
    return interleaved(matrix, rows) if is_for_cuda else matrix


def _look_up(tracer: Tracer, index: Traced, table: Matrix, row_shape: tuple[int, ...]) -> Traced:
    count = prod(index.shape)
    require(count == 1 or table.columns > 1, "it looks up many single values")
    result = tracer.add(Lookup(count * table.columns, index.node, table))
    return Traced(result, (*index.shape, *row_shape), index.token_axes)


def _gather(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    source, index, axis = node.inputs[0], tracer.of(node.inputs[1]), attribute(node, "axis", 0)
    if source in tracer.values:
        return [_row_of(tracer, tracer.values[source], index, axis)]
    require(axis == 0, "it reads a table's columns")
    table = plain_matrix(source, tracer.file, by_rows=True)
    return [_look_up(tracer, index, table, table.values.shape[1:])]


def _row_of(tracer: Tracer, x: Traced, index: Traced, axis: int) -> Traced:
    """Translate a Gather from the activation `x` for the fused kernels.

    Two cases are supported. A Gather of image or audio features gives zeros, since the fused
    kernels run only text tokens. A Gather at a constant index, such as one layer's row of Gemma's
    per-layer inputs, becomes a slice.
    """
    if tracer.nodes[x.node] == Number(1, 0):
        return Traced(x.node, (*index.shape, 1), index.token_axes)
    row = tracer.nodes[index.node]
    if not (isinstance(row, Number) and len(x.shape) == 2 and axis == x.token_axes):
        raise UnprovedError("it picks from a computed value")
    width = x.shape[1]
    return Traced(tracer.slice(x.node, int(row.value) * width, width), (width,), x.token_axes)


def _transpose(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    """Translate `Transpose(Gather(table, ids, axis=1))` into a lookup for the fused kernels.

    That pattern reads an embedding table that is stored transposed. No other Transpose of an
    activation is supported.
    """
    lookup = made_by(node.inputs[0], "Gather")
    is_by_column = lookup is not None and attribute(lookup, "axis") == 1
    if not (lookup and is_by_column and tuple(attribute(node, "perm", ())) == (1, 2, 0)):
        raise UnprovedError("it reorders a token's elements")
    table = plain_matrix(lookup.inputs[0], tracer.file, by_rows=False)
    return [_look_up(tracer, tracer.of(lookup.inputs[1]), table, (table.columns,))]


def _gather_quantised(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    codes, bits = stored_weight(node.inputs[0], tracer.file), attribute(node, "bits", 4)
    axes = attribute(node, "gather_axis", 0), attribute(node, "quantize_axis", 1) % 2
    require(axes == (0, 1) and len(codes.shape) == 2, "its table is not quantised along rows")
    sizes = codes.shape[0], codes.shape[1] * 8 // max(bits, 1)
    scales, block = float_weight(node.inputs[2], tracer.file), attribute(node, "block_size", 128)
    table = _with_zero_points(tracer, node, quantised_matrix(codes, scales, *sizes, bits, block))
    return [_look_up(tracer, tracer.of(node.inputs[1]), table, (table.columns,))]


def _top_k(tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    x, (count, *_) = tracer.of(node.inputs[0]), numbers(node.inputs[1]) or [0]
    is_plain = len(x.shape) == 1 and attribute(node, "axis", -1) == -1 and not x.token_axes
    require(is_plain and attribute(node, "largest", 1), "it is not over an assistant's vector")
    require(0 < count <= min(x.shape[0], _MOST_LARGEST), f"it keeps {count} elements")
    return [None, Traced(tracer.add(Largest(count, x.node)), (count,), 0)]


RULES: dict[str, LoweringRule] = {
    "Add": _add,
    "MatMul": _matmul,
    "Gather": _gather,
    "Transpose": _transpose,
    "TopK": _top_k,
    MATMUL_NBITS: _matmul_nbits,
    QUANTISED_GATHER: _gather_quantised,
    "com.microsoft.MoE": _experts,
    "com.microsoft.QMoE": _experts,
}
