"""Builds and recognises the ONNX nodes for weights quantised as `integer * scale + offset`.

In this asymmetric quantisation, each block of weights has one scale and one offset. `integer` is
signed: with 4 bits, the stored values 0 to 15 stand for -8 to 7.

MatMulNBits could take the offset as a float zero point, but providers then run the node slowly,
miscompute it or reject it. So the node computes only `integer * scale`, and extra nodes add the
offsets. With `offset_sums = offset * block_size` stored in the graph:

    matmul              MatMulNBits(x) + block_means(x) @ offset_sums
    embedding lookup    GatherBlockQuantized(ids) + repeat(offset_sums[ids] / block_size)

`block_means` averages each block of `x`. The simpler `block_sums(x) @ offset` is equal, but the
sums could overflow float16.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from genloop_models.graph.builder import GraphBuilder, Value, dtype_of
from genloop_models.graph.patterns import (
    MATMUL_NBITS,
    QUANTISED_GATHER,
    attribute,
    constant,
    constant_list,
    dims,
    input_of,
    match_producer,
    scalar,
)


class OffsetMatch(NamedTuple):
    """A matmul or embedding lookup on weights quantised as `integer * scale + offset`.

    `node` is the MatMulNBits or GatherBlockQuantized, which computes only the `integer * scale`
    part. `offset_sums` holds `offset * block_size` for each quantisation block.
    """

    node: ir.Node
    offset_sums: Value | None
    is_transposed: bool  # Whether `offset_sums` is [outputs, blocks], and not [blocks, outputs].


def add_matmul_offsets(graph: GraphBuilder, matmul: Value, offset_sums: Value, rank: int) -> Value:
    """Add the `offset` term to a matmul whose weights are quantised as `integer * scale + offset`.

    `matmul` is the `integer * scale` part: the output of a MatMulNBits, with `rank` axes.
    `offset_sums` is [quantisation blocks, output size], and holds `offset * block_size`.
    """
    node = matmul.producer()
    assert node is not None
    assert node.inputs[0] is not None
    sizes = attribute(node, "K"), attribute(node, "block_size")
    # A block adds `offset * sum(inputs)`, which equals `offset * block_size * mean(inputs)`.
    means = block_means(graph, node.inputs[0], *sizes, rank)
    return graph.op("Add", matmul, graph.op("MatMul", means, offset_sums))


def block_means(
    graph: GraphBuilder, x: Value, num_columns: int, block_size: int, rank: int
) -> Value:
    shape = *[0] * (rank - 1), num_columns // block_size
    mean = graph.constant(np.full((block_size, 1), 1 / block_size), dtype_of(x))
    return graph.reshape(graph.op("MatMul", graph.reshape(x, *shape, block_size), mean), *shape)


def add_lookup_offsets(
    graph: GraphBuilder, rows: Value, offset_sums: Value, num_columns: int, block_size: int
) -> Value:
    """Add the `offset` term to embeddings from a table quantised as `integer * scale + offset`.

    `rows` is the `integer * scale` part of the embeddings, as [batch, tokens, columns].
    `offset_sums` is [batch, tokens, quantisation blocks], and holds `offset * block_size`.
    """
    blocks = graph.constant(np.arange(num_columns) // block_size, np.int32)
    # The offsets are stored times `block_size` so that a tied LM head's matmul can share them.
    offsets = graph.scaled(offset_sums, 1 / block_size)
    return graph.op("Add", rows, graph.op("Gather", offsets, blocks, axis=2))


def find_offsets(value: Value | None) -> OffsetMatch | None:
    """Recognise a matmul or embedding lookup on weights quantised as `integer * scale + offset`.

    The pattern is `value = Add(node, offset term)`, where `node` is a MatMulNBits or a
    GatherBlockQuantized. Return the node and its offsets, or None if `value` does not match.
    """
    add = match_producer(value, "Add")
    if add and (node := match_producer(add.inputs[0], MATMUL_NBITS, QUANTISED_GATHER)):
        find = _match_matmul_offsets if node.op_type == "MatMulNBits" else _match_lookup_offsets
        return find(node, add.inputs[1], attribute(node, "block_size", 128))
    return None


def _match_matmul_offsets(node: ir.Node, term: Value | None, block_size: int) -> OffsetMatch | None:
    matmul = match_producer(term, "MatMul")
    flat = match_producer(input_of(matmul, 0), "Reshape")
    means = match_producer(input_of(flat, 0), "MatMul")
    blocks = match_producer(input_of(means, 0), "Reshape")
    if not (matmul and flat and means and blocks and blocks.inputs[0] is node.inputs[0]):
        return None
    count = attribute(node, "K", 0) // max(block_size, 1)
    shape = constant_list(flat.inputs[1]) or []
    is_proved = (
        shape in ([0, count], [0, 0, count])
        and constant_list(blocks.inputs[1]) == [*shape, block_size]
        and not (attribute(flat, "allowzero") or attribute(blocks, "allowzero"))
        and dims(means.inputs[1]) == (block_size, 1)
        and constant_list(means.inputs[1]) == [1 / block_size] * block_size
    )
    return OffsetMatch(node, matmul.inputs[1], is_transposed=False) if is_proved else None


def _match_lookup_offsets(node: ir.Node, term: Value | None, block_size: int) -> OffsetMatch | None:
    repeat = match_producer(term, "Gather")
    share = match_producer(input_of(repeat, 0), "Mul")
    swap = match_producer(input_of(share, 0), "Transpose")
    lookup = match_producer(input_of(swap or share, 0), "Gather")
    if not (repeat and share and lookup and lookup.inputs[1] is node.inputs[1] and block_size > 0):
        return None
    blocks, count = constant(repeat.inputs[1]), (dims(input_of(node, 2)) or (0,))[-1]
    is_proved = (
        (attribute(repeat, "axis"), attribute(lookup, "axis", 0)) == (2, int(bool(swap)))
        and (not swap or tuple(attribute(swap, "perm", ())) == (1, 2, 0))
        and scalar(share.inputs[1]) == 1 / block_size
        and blocks is not None
        and blocks.shape == (count * block_size,)
        and np.array_equal(blocks, np.arange(count * block_size) // block_size)
    )
    return OffsetMatch(node, lookup.inputs[0], is_transposed=not swap) if is_proved else None
