"""Describes an ONNX graph's initializers as `Weight` and `Matrix` records for the fused kernels."""

from dataclasses import replace
from math import prod

import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import (
    DTYPE_NAMES,
    UnprovedError,
    attribute,
    before,
    made_by,
    require,
)
from genloop_models.planning.step_program import ITEM_BYTES, Layout, Matrix, Weight

_TYPE_NAMES = DTYPE_NAMES | {ir.DataType.UINT8: "uint8"}
_CODES_IN_A_PIECE = 32  # The kernels multiply this many codes at a time, with one or two scales.
# With larger blocks, the codes that a kernel reads together would not have a whole byte of 4-bit
# zero points.
_LARGEST_PACKED_BLOCK = 128
_FLOATS_IN_A_PIECE = 8
_INTERLEAVED: dict[int, Layout] = {4: "interleaved4", 8: "interleaved8"}
_INTERLEAVED_TILE = 64


def stored_weight(value: ir.Value | None, file: GraphFile) -> Weight:
    """Describe where and how a constant is stored, looking through any casts to a float type."""
    value = before(value, "Identity")
    while (cast := made_by(value, "Cast")) and ir.DataType(
        attribute(cast, "to")
    ).is_floating_point():
        value = before(cast.inputs[0], "Identity")
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if value is None or tensor is None or value.is_graph_input():
        raise UnprovedError("it needs a constant where the graph computes a value")
    dtype, shape = _TYPE_NAMES.get(tensor.dtype, ""), tuple(tensor.shape.numpy())
    require(dtype in ITEM_BYTES, f"it has weights of type {tensor.dtype.name.lower()}")
    require(prod(shape) > 0, "it has an empty weight")
    if isinstance(tensor, ir.ExternalTensor):
        path = file.real_paths.get(str(tensor.location), tensor.location)
        return Weight(str(path), tensor.offset or 0, dtype, shape)
    return Weight("", 0, dtype, shape, content=tensor.tobytes().hex())


def float_weight(value: ir.Value | None, file: GraphFile) -> Weight:
    weight = stored_weight(value, file)
    require("float" in weight.dtype, f"it has {weight.dtype} weights where floats are expected")
    return weight


def plain_matrix(
    value: ir.Value | None, file: GraphFile, by_rows: bool, multiple: int = _FLOATS_IN_A_PIECE
) -> Matrix:
    """Describe an unquantised weight as a `Matrix` for the fused kernels.

    The value is shaped [outputs, inputs] if `by_rows` is true, and otherwise [inputs, outputs]. The
    number of inputs must be 1 or divisible by `multiple`.
    """
    if (swap := made_by(value, "Transpose")) and tuple(attribute(swap, "perm", (1, 0))) == (1, 0):
        value, by_rows = swap.inputs[0], not by_rows
    weight = stored_weight(value, file)
    require(len(weight.shape) in (2 - by_rows, 2), "its weights are not a matrix")
    if not by_rows:
        require("float" in weight.dtype, "its weights are not floats")
        weight = replace(weight, shape=weight.shape[::-1], layout="transposed")
    rows, columns = weight.shape[0], prod(weight.shape[1:])
    require(columns == 1 or columns % multiple == 0, _odd(columns, multiple))
    return Matrix(weight, rows, columns)


def quantised_matrix(
    codes: Weight, scales: Weight, rows: int, columns: int, bits: int, block: int
) -> Matrix:
    require(bits in (4, 8) and codes.dtype == "uint8", f"its codes are not bytes of {bits} bits")
    is_covered = 2 * block >= _CODES_IN_A_PIECE and block.bit_count() == 1
    require(is_covered, f"its scales cover {block} weights each")
    multiple = max(block, _CODES_IN_A_PIECE)
    require(columns % multiple == 0, _odd(columns, multiple))
    sizes = prod(codes.shape) * 8 // bits, prod(scales.shape) * block
    require(sizes == (rows * columns,) * 2, "its weights do not have the size that it declares")
    return Matrix(codes, rows, columns, bits, scales, block)


def with_offsets(matrix: Matrix, offsets: Weight) -> Matrix:
    """Return a copy of a quantised matrix with `offsets` attached.

    `offsets` holds either uint8 zero points or a float offset for each block.
    """
    assert matrix.scales is not None
    require(matrix.offsets is None, "it has both zero points and offsets")
    block, blocks = matrix.block, matrix.columns // matrix.block
    if offsets.dtype == "uint8":
        is_whole = prod(offsets.shape) == matrix.rows * -(-blocks * matrix.bits // 8)
        require(
            matrix.bits == 8 or block <= _LARGEST_PACKED_BLOCK, f"its blocks have {block} codes"
        )
    else:
        is_whole = offsets.shape == (matrix.rows, blocks)
        require(offsets.dtype == matrix.scales.dtype, "its offsets are not of its scales' type")
    require(is_whole, "it has not one offset for each block")
    require(block >= _CODES_IN_A_PIECE, f"its offsets cover {block} weights each")
    return replace(matrix, offsets=offsets)


def interleaved(matrix: Matrix, rows_each: int) -> Matrix:
    """Mark a matrix of MoE experts to be loaded in the interleaved layout of CUDA's QMoE kernel.

    onnxruntime can then share the loaded weights without copying them. `rows_each` is the number of
    rows of one expert. Return the marked matrix, and leave `matrix` unchanged.
    """
    require(matrix.block >= _CODES_IN_A_PIECE, f"its scales cover {matrix.block} weights each")
    for size in (matrix.columns, rows_each):
        require(size % _INTERLEAVED_TILE == 0, _odd(size, _INTERLEAVED_TILE))
    return replace(matrix, values=replace(matrix.values, layout=_INTERLEAVED[matrix.bits]))


def _odd(size: int, multiple: int) -> str:
    return f"its size of {size} is no multiple of {multiple}"
