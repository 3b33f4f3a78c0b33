"""Translates matmuls, MoE experts and table lookups from ONNX into fused-kernel operations."""

from dataclasses import replace
from math import prod

import onnx_ir as ir

from genloop_models.graph.offsets import find_offsets
from genloop_models.graph.patterns import (
    MATMUL_NBITS,
    QUANTISED_GATHER,
    PatternMismatchError,
    attribute,
    constant_list,
    input_of,
    match_producer,
    require,
)
from genloop_models.planning.lowering.tracer import (
    VECTOR_MULTIPLE,
    LoweringRule,
    TracedValue,
    Tracer,
)
from genloop_models.planning.lowering.vectors import emit_elementwise, emit_swish
from genloop_models.planning.lowering.weights import (
    attach_offsets,
    float_weight,
    mark_interleaved,
    quantised_matrix,
    stored_weight,
    unquantised_matrix,
)
from genloop_models.planning.step_program import Largest, Lookup, Matmul, Matrix, Number, Routing

_MAX_EXPERTS, _MAX_EXPERTS_PER_TOKEN, _MAX_TOP_K = 1024, 16, 128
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


def _emit_matmul(tracer: Tracer, x: TracedValue, matrix: Matrix) -> TracedValue:
    is_vector = x.shape[-1:] == (prod(x.shape),) == (matrix.columns,) != (1,)
    require(is_vector, "its input is not one vector for each token")
    require(matrix.bits or "float" in matrix.values.dtype, "its weights are not floats")
    result = tracer.add(Matmul(matrix.rows, x.node_index, matrix))
    return TracedValue(result, (*x.shape[:-1], matrix.rows), x.num_token_axes)


def _lower_matmul(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x = tracer.resolve(node.inputs[0])
    rows = tracer.nodes[x.node_index]
    if isinstance(rows, Lookup) and x.shape == (tracer.width(rows.index), rows.table.columns):
        # Some rows of a table, each multiplied by one column vector.
        column = tracer.resolve(node.inputs[1])
        require(column[1:] == ((x.shape[1], 1), 0), "it multiplies two computed matrices")
        result = tracer.add(Matmul(x.shape[0], column.node_index, rows.table, row_ids=rows.index))
        return [TracedValue(result, (x.shape[0], 1), x.num_token_axes)]
    matrix = unquantised_matrix(node.inputs[1], tracer.graph_file, outputs_first=False)
    return [_emit_matmul(tracer, x, matrix)]


def _lower_matmul_nbits(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x = tracer.resolve(node.inputs[0])
    require(input_of(node, 4) is None, "it has reordered groups")
    require(not attribute(node, "weight_prepacked"), "its weights are prepacked")
    matrix = quantised_matrix(
        stored_weight(node.inputs[1], tracer.graph_file),
        float_weight(node.inputs[2], tracer.graph_file),
        *(attribute(node, name, 4) for name in ("N", "K", "bits", "block_size")),
    )
    result = _emit_matmul(tracer, x, _with_zero_points(tracer, node, matrix))
    bias = input_of(node, 5)
    return [emit_elementwise(tracer, "add", result, tracer.resolve(bias)) if bias else result]


def _with_zero_points(tracer: Tracer, node: ir.Node, matrix: Matrix) -> Matrix:
    if (given := input_of(node, 3)) is None:
        return matrix
    zero_points = stored_weight(given, tracer.graph_file)
    require(zero_points.dtype == "uint8", "its zero points are floats")
    return attach_offsets(matrix, zero_points)


def _lower_add(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    """Convert an ONNX Add to an operation for genloop's fused GPU kernels."""
    # With asymmetric quantisation, an Add after a matmul or embedding lookup applies the weights'
    # offsets (see graph/offsets.py). Such an Add is folded into that matmul or lookup.
    if (found := find_offsets(node.outputs[0])) is None:
        return [emit_elementwise(tracer, "add", *map(tracer.resolve, node.inputs))]
    result = tracer.resolve(node.inputs[0])
    totals = unquantised_matrix(
        found.offset_sums, tracer.graph_file, found.is_transposed, input_multiple=1
    ).values
    require("float" in totals.dtype, "its offsets are not floats")
    match reader := tracer.nodes[result.node_index]:
        case Matmul():
            reader = replace(reader, matrix=attach_offsets(reader.matrix, totals))
        case Lookup():
            reader = replace(reader, table=attach_offsets(reader.table, totals))
        case _:
            raise PatternMismatchError("it has both a bias and offsets")
    return [result._replace(node_index=tracer.add(reader))]


def _lower_moe(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x, scores = map(tracer.resolve, node.inputs[:2])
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
    require(0 < chosen <= min(count, _MAX_EXPERTS_PER_TOKEN), f"it chooses {chosen} experts")
    require(count <= _MAX_EXPERTS, f"it has {count} experts")
    gate_up, down = (_stack_experts(tracer, node, at, count) for at in places[:: len(places) // 2])
    size = down.columns
    sizes = gate_up.rows, gate_up.columns, down.rows
    require(sizes == (count * 2 * size, width, count * width), "its matrices do not fit each other")
    require(size % _ROWS_IN_A_TILE == width % VECTOR_MULTIPLE == 0, f"its size is {size}")
    routing = Routing(scores.node_index, count, chosen, sums=False)
    firsts, step = ((0, size), 1) if is_gelu else ((0, 1), 2)
    gate, up = (
        tracer.add(Matmul(chosen * size, x.node_index, gate_up, first, routing, row_step=step))
        for first in firsts
    )
    gate = tracer.apply("gelu_tanh", gate) if is_gelu else emit_swish(tracer, gate, slope)
    inner = tracer.apply("multiply", gate, up)
    routing = Routing(scores.node_index, count, chosen, sums=True)
    return [x._replace(node_index=tracer.add(Matmul(width, inner, down, 0, routing)))]


def _stack_experts(tracer: Tracer, node: ir.Node, input_index: int, num_experts: int) -> Matrix:
    """Return an MoE or QMoE node's expert weights, `node.inputs[input_index]`, as one matrix."""
    values = stored_weight(node.inputs[input_index], tracer.graph_file)
    is_stacked = len(values.shape) == 3 and values.shape[0] == num_experts
    require(is_stacked, "its weights are not stacked")
    _, rows, columns = values.shape
    if node.op_type == "MoE":
        floats = float_weight(node.inputs[input_index], tracer.graph_file)
        return Matrix(floats, num_experts * rows, columns)
    # CUDA, which alone has GELU experts, reads codes in its own layout unless it is told not to.
    is_for_cuda = attribute(node, "activation_type") == "geglu"
    require(not attribute(node, "weights_prepacked", is_for_cuda), "its weights are prepacked")
    bits, block = attribute(node, "expert_weight_bits", 4), attribute(node, "block_size", 0)
    scales = float_weight(node.inputs[input_index + 1], tracer.graph_file)
    columns = columns * 8 // max(bits, 1)
    matrix = quantised_matrix(values, scales, num_experts * rows, columns, bits, block)
    return mark_interleaved(matrix, rows) if is_for_cuda else matrix


def _emit_lookup(
    tracer: Tracer, index: TracedValue, table: Matrix, row_shape: tuple[int, ...]
) -> TracedValue:
    count = prod(index.shape)
    require(count == 1 or table.columns > 1, "it looks up many single values")
    result = tracer.add(Lookup(count * table.columns, index.node_index, table))
    return TracedValue(result, (*index.shape, *row_shape), index.num_token_axes)


def _lower_gather(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    source, index, axis = node.inputs[0], tracer.resolve(node.inputs[1]), attribute(node, "axis", 0)
    if source in tracer.values:
        return [_gather_computed(tracer, tracer.values[source], index, axis)]
    require(axis == 0, "it reads a table's columns")
    table = unquantised_matrix(source, tracer.graph_file, outputs_first=True)
    return [_emit_lookup(tracer, index, table, table.values.shape[1:])]


def _gather_computed(tracer: Tracer, x: TracedValue, index: TracedValue, axis: int) -> TracedValue:
    """Convert the Gather `x[index]` for the fused GPU kernels, where `x` is an activation.

    Two cases are supported: `index` is a constant that picks one row, or `x` is all zeros. Raise
    PatternMismatchError for any other.
    """
    # The kernels run only text tokens, so `lower_decoder` makes the table of image features zero.
    if tracer.nodes[x.node_index] == Number(1, 0):
        return TracedValue(x.node_index, (*index.shape, 1), index.num_token_axes)
    # Gemma picks each layer's part of `per_layer_inputs` with a constant index.
    row = tracer.nodes[index.node_index]
    if not (isinstance(row, Number) and len(x.shape) == 2 and axis == x.num_token_axes):
        raise PatternMismatchError("it picks from a computed value")
    width = x.shape[1]
    part = tracer.slice(x.node_index, int(row.value) * width, width)
    return TracedValue(part, (width,), x.num_token_axes)


def _lower_transpose(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    """Convert a lookup in a transposed embedding table to an operation for the fused GPU kernels.

    Such a lookup appears in ONNX as `Transpose(Gather(table, ids, axis=1))`, and `node` is the
    Transpose. Any other Transpose of an activation raises PatternMismatchError.
    """
    lookup = match_producer(node.inputs[0], "Gather")
    is_by_column = lookup is not None and attribute(lookup, "axis") == 1
    if not (lookup and is_by_column and tuple(attribute(node, "perm", ())) == (1, 2, 0)):
        raise PatternMismatchError("it reorders a token's elements")
    table = unquantised_matrix(lookup.inputs[0], tracer.graph_file, outputs_first=False)
    return [_emit_lookup(tracer, tracer.resolve(lookup.inputs[1]), table, (table.columns,))]


def _lower_quantised_gather(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    codes, bits = stored_weight(node.inputs[0], tracer.graph_file), attribute(node, "bits", 4)
    axes = attribute(node, "gather_axis", 0), attribute(node, "quantize_axis", 1) % 2
    require(axes == (0, 1) and len(codes.shape) == 2, "its table is not quantised along rows")
    sizes = codes.shape[0], codes.shape[1] * 8 // max(bits, 1)
    scales = float_weight(node.inputs[2], tracer.graph_file)
    block = attribute(node, "block_size", 128)
    table = _with_zero_points(tracer, node, quantised_matrix(codes, scales, *sizes, bits, block))
    return [_emit_lookup(tracer, tracer.resolve(node.inputs[1]), table, (table.columns,))]


def _lower_top_k(tracer: Tracer, node: ir.Node) -> list[TracedValue | None]:
    x, (count, *_) = tracer.resolve(node.inputs[0]), constant_list(node.inputs[1]) or [0]
    is_plain = len(x.shape) == 1 and attribute(node, "axis", -1) == -1 and not x.num_token_axes
    require(is_plain and attribute(node, "largest", 1), "it is not over an assistant's vector")
    require(0 < count <= min(x.shape[0], _MAX_TOP_K), f"it keeps {count} elements")
    return [None, TracedValue(tracer.add(Largest(count, x.node_index)), (count,), 0)]


RULES: dict[str, LoweringRule] = {
    "Add": _lower_add,
    "MatMul": _lower_matmul,
    "Gather": _lower_gather,
    "Transpose": _lower_transpose,
    "TopK": _lower_top_k,
    MATMUL_NBITS: _lower_matmul_nbits,
    QUANTISED_GATHER: _lower_quantised_gather,
    "com.microsoft.MoE": _lower_moe,
    "com.microsoft.QMoE": _lower_moe,
}
