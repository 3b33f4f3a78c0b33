"""Describes an ONNX graph's initializers as `Weight` and `Matrix` records for the fused kernels."""

from dataclasses import replace
from math import prod

import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    DTYPE_NAMES,
    PatternMismatchError,
    attribute,
    match_producer,
    require,
    trace_through,
)
from genloop_models.planning.step_program import ITEM_BYTES, Layout, Matrix, Weight

_TYPE_NAMES = DTYPE_NAMES | {ir.DataType.UINT8: "uint8"}
_CODES_PER_LOAD = 32  # The kernels multiply this many codes at a time, with one or two scales.
# With larger blocks, the codes that a kernel reads together would not have a whole byte of 4-bit
# zero points.
_MAX_PACKED_BLOCK = 128
_FLOATS_PER_LOAD = 8
_INTERLEAVED: dict[int, Layout] = {4: "interleaved4", 8: "interleaved8"}
_INTERLEAVED_TILE = 64


def stored_weight(value: ir.Value | None, graph_file: GraphFile) -> Weight:
    """Describe where and how a constant is stored, looking through any casts to a float type."""
    value = trace_through(value, "Identity")
    while (cast := match_producer(value, "Cast")) and ir.DataType(
        attribute(cast, "to")
    ).is_floating_point():
        value = trace_through(cast.inputs[0], "Identity")
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if value is None or tensor is None or value.is_graph_input():
        raise PatternMismatchError("it needs a constant where the graph computes a value")
    dtype, shape = _TYPE_NAMES.get(tensor.dtype, ""), tuple(tensor.shape.numpy())
    require(dtype in ITEM_BYTES, f"it has weights of type {tensor.dtype.name.lower()}")
    require(prod(shape) > 0, "it has an empty weight")
    if isinstance(tensor, ir.ExternalTensor):
        path = graph_file.real_paths.get(str(tensor.location), tensor.location)
        return Weight(str(path), tensor.offset or 0, dtype, shape)
    return Weight("", 0, dtype, shape, content=tensor.tobytes().hex())


def float_weight(value: ir.Value | None, graph_file: GraphFile) -> Weight:
    weight = stored_weight(value, graph_file)
    require("float" in weight.dtype, f"it has {weight.dtype} weights where floats are expected")
    return weight


def unquantised_matrix(
    value: ir.Value | None,
    graph_file: GraphFile,
    outputs_first: bool,
    input_multiple: int = _FLOATS_PER_LOAD,
) -> Matrix:
    """Describe an unquantised weight matrix for genloop's fused GPU kernels.

    If `outputs_first` is true, `value` is shaped [out_features, in_features], and otherwise the
    reverse. Raise PatternMismatchError if `value` is not a constant matrix, or if in_features is
    neither 1 nor a multiple of `input_multiple`.
    """
    swap = match_producer(value, "Transpose")
    if swap and tuple(attribute(swap, "perm", (1, 0))) == (1, 0):
        value, outputs_first = swap.inputs[0], not outputs_first
    weight = stored_weight(value, graph_file)
    require(len(weight.shape) in (2 - outputs_first, 2), "its weights are not a matrix")
    if not outputs_first:
        require("float" in weight.dtype, "its weights are not floats")
        weight = replace(weight, shape=weight.shape[::-1], layout="transposed")
    rows, columns = weight.shape[0], prod(weight.shape[1:])
    require(columns == 1 or columns % input_multiple == 0, _size_error(columns, input_multiple))
    return Matrix(weight, rows, columns)


def quantised_matrix(
    codes: Weight, scales: Weight, num_rows: int, num_columns: int, bits: int, block_size: int
) -> Matrix:
    require(bits in (4, 8) and codes.dtype == "uint8", f"its codes are not bytes of {bits} bits")
    is_covered = 2 * block_size >= _CODES_PER_LOAD and block_size.bit_count() == 1
    require(is_covered, f"its scales cover {block_size} weights each")
    multiple = max(block_size, _CODES_PER_LOAD)
    require(num_columns % multiple == 0, _size_error(num_columns, multiple))
    sizes = prod(codes.shape) * 8 // bits, prod(scales.shape) * block_size
    declared = num_rows * num_columns
    require(sizes == (declared, declared), "its weights do not have the size that it declares")
    return Matrix(codes, num_rows, num_columns, bits, scales, block_size)


def attach_offsets(matrix: Matrix, offsets: Weight) -> Matrix:
    """Return a copy of a block-quantised matrix, made asymmetric by one offset per block.

    If `offsets` is uint8, it holds ordinary zero points. If it is float, its values were multiplied
    by the block size, so a weight dequantises to `integer * scale + offset / block_size`.
    """
    assert matrix.scales is not None
    require(matrix.offsets is None, "it has both zero points and offsets")
    block, blocks = matrix.block, matrix.columns // matrix.block
    if offsets.dtype == "uint8":
        is_whole = prod(offsets.shape) == matrix.rows * -(-blocks * matrix.bits // 8)
        require(matrix.bits == 8 or block <= _MAX_PACKED_BLOCK, f"its blocks have {block} codes")
    else:
        is_whole = offsets.shape == (matrix.rows, blocks)
        require(offsets.dtype == matrix.scales.dtype, "its offsets are not of its scales' type")
    require(is_whole, "it has not one offset for each block")
    require(block >= _CODES_PER_LOAD, f"its offsets cover {block} weights each")
    return replace(matrix, offsets=offsets)


def mark_interleaved(matrix: Matrix, rows_per_expert: int) -> Matrix:
    """Mark quantised MoE weights to be reordered at load, into the layout that CUDA's QMoE needs.

    onnxruntime's CUDA QMoE kernel takes its weights interleaved. genloop's fused GPU kernels can
    read the same layout, so the two share one copy.
    """
    require(matrix.block >= _CODES_PER_LOAD, f"its scales cover {matrix.block} weights each")
    for size in (matrix.columns, rows_per_expert):
        require(size % _INTERLEAVED_TILE == 0, _size_error(size, _INTERLEAVED_TILE))
    return replace(matrix, values=replace(matrix.values, layout=_INTERLEAVED[matrix.bits]))


def _size_error(size: int, multiple: int) -> str:
    return f"its size of {size} is no multiple of {multiple}"
