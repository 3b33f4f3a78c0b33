"""Builds and recognises the ONNX nodes for asymmetrically quantised weights.

Such a weight is `(code - middle) * scale + total / block`. `code` is the stored integer, `middle`
is the midpoint of the codes' range, and `block` is the quantisation block size. Each block has an
offset, and `total` is that offset summed over the block.

MatMulNBits could take the offset as a float zero point, but providers are then slow or wrong, or
refuse the node. So the offsets are added as a separate term, after the node for symmetric weights:

    a matmul    MatMulNBits(x) + block_means(x) @ totals
    a lookup    GatherBlockQuantized(ids) + repeat(totals[ids] / block)

The input's blocks are averaged, and not summed, because sums could overflow float16.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from genloop_models.graph.builder import Builder, Value, dtype_of
from genloop_models.graph.follow import (
    MATMUL_NBITS,
    QUANTISED_GATHER,
    attribute,
    constant,
    dims,
    input_of,
    made_by,
    numbers,
    scalar,
)


class Offset(NamedTuple):
    """A matmul or lookup on weights of the form scale * code + offset, as found in a graph.

    One node handles the scaled codes, and further nodes add the offsets' share to its output.
    """

    node: ir.Node
    totals: Value | None
    by_rows: bool  # Whether `totals` is shaped [outputs, blocks], and not [blocks, outputs].


def add_to_matmul(graph: Builder, matmul: Value, totals: Value, rank: int) -> Value:
    """Add the weights' quantisation offsets to `matmul`, the result of a MatMulNBits node.

    `matmul` has `rank` axes. `totals` holds each quantisation block's offset times the block size,
    and is shaped [blocks, outputs].
    """
    node = matmul.producer()
    assert node is not None
    assert node.inputs[0] is not None
    sizes = attribute(node, "K"), attribute(node, "block_size")
    means = block_means(graph, node.inputs[0], *sizes, rank)
    return graph.op("Add", matmul, graph.op("MatMul", means, totals))


def block_means(graph: Builder, x: Value, columns: int, block: int, rank: int) -> Value:
    shape = *[0] * (rank - 1), columns // block
    mean = graph.constant(np.full((block, 1), 1 / block), dtype_of(x))
    return graph.reshape(graph.op("MatMul", graph.reshape(x, *shape, block), mean), *shape)


def add_to_lookup(graph: Builder, rows: Value, totals: Value, columns: int, block: int) -> Value:
    """Add the table's quantisation offsets to `rows`, the result of a GatherBlockQuantized node.

    `rows` is shaped [batch, tokens, columns], and `block` is the quantisation block size. `totals`
    is shaped [batch, tokens, blocks], and holds each block's offset times the block size.
    """
    blocks = graph.constant(np.arange(columns) // block, np.int32)
    return graph.op(
        "Add", rows, graph.op("Gather", graph.scaled(totals, 1 / block), blocks, axis=2)
    )


def find_offsets(value: Value | None) -> Offset | None:
    """Match `value` as a quantised matmul or lookup plus a term for its quantisation offsets.

    `add_to_matmul` and `add_to_lookup` build that pattern. Return None for any other value.
    """
    if (add := made_by(value, "Add")) and (
        node := made_by(add.inputs[0], MATMUL_NBITS, QUANTISED_GATHER)
    ):
        find = _of_matmul if node.op_type == "MatMulNBits" else _of_lookup
        return find(node, add.inputs[1], attribute(node, "block_size", 128))
    return None


def _of_matmul(node: ir.Node, term: Value | None, block: int) -> Offset | None:
    matmul = made_by(term, "MatMul")
    flat = made_by(input_of(matmul, 0), "Reshape")
    means = made_by(input_of(flat, 0), "MatMul")
    blocks = made_by(input_of(means, 0), "Reshape")
    if not (matmul and flat and means and blocks and blocks.inputs[0] is node.inputs[0]):
        return None
    count, shape = attribute(node, "K", 0) // max(block, 1), numbers(flat.inputs[1]) or []
    is_proved = (
        shape in ([0, count], [0, 0, count])
        and numbers(blocks.inputs[1]) == [*shape, block]
        and not (attribute(flat, "allowzero") or attribute(blocks, "allowzero"))
        and dims(means.inputs[1]) == (block, 1)
        and numbers(means.inputs[1]) == [1 / block] * block
    )
    return Offset(node, matmul.inputs[1], by_rows=False) if is_proved else None


def _of_lookup(node: ir.Node, term: Value | None, block: int) -> Offset | None:
    repeat = made_by(term, "Gather")
    share = made_by(input_of(repeat, 0), "Mul")
    swap = made_by(input_of(share, 0), "Transpose")
    lookup = made_by(input_of(swap or share, 0), "Gather")
    if not (repeat and share and lookup and lookup.inputs[1] is node.inputs[1] and block > 0):
        return None
    blocks, count = constant(repeat.inputs[1]), (dims(input_of(node, 2)) or (0,))[-1]
    is_proved = (
        (attribute(repeat, "axis"), attribute(lookup, "axis", 0)) == (2, int(bool(swap)))
        and (not swap or tuple(attribute(swap, "perm", ())) == (1, 2, 0))
        and scalar(share.inputs[1]) == 1 / block
        and blocks is not None
        and blocks.shape == (count * block,)
        and np.array_equal(blocks, np.arange(count * block) // block)
    )
    return Offset(node, lookup.inputs[0], by_rows=not swap) if is_proved else None
