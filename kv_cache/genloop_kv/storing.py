"""Copies KV cache contents to new buffers, and to and from NumPy arrays for saving."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop_kv.block import Block, GroupSpec, RowLocation, copy_positions
from genloop_kv.pool import BlockPool

# By a tensor's name: its first position, and its rows as [heads, rows, head_size].
SavedRows = Mapping[str, tuple[int, NDArray[Any]]]


def copy_to_compact_block(
    pool: BlockPool, source: RowLocation, start: int, end: int
) -> RowLocation:
    """Copy part of a KV cache into new buffers that are just large enough to hold it.

    The copy covers token positions `start` to `end - 1`. Return the copy's location.
    """
    block = pool.allocate_block(source.block.spec, 1, end - start, is_compact=True)
    destination = RowLocation(block, 0, 0, start, end - start)
    for tensor_range in source.block.spec.tensor_ranges:
        copy_positions(pool.memory, source, destination, end, tensor_range)
    return destination


def transfer_peak_bytes(source: Block, destination: Block) -> int:
    """Calculate how far memory use will rise while a KV cache moves to new device buffers.

    The result assumes that each old buffer is freed as soon as it has been copied.
    """
    old, new = (b.num_slots * b.capacity * b.num_arenas for b in (source, destination))
    spec = source.spec
    return max(new - old, 0) * spec.row_bytes + min(old, new) * spec.max_buffer_row_bytes


def transfer_rows(pool: BlockPool, source: RowLocation, destination: RowLocation, end: int) -> None:
    """Move a sequence's keys and values to new buffers, up to token position `end`.

    To keep peak memory low, the new buffers are allocated one at a time. Each old buffer is freed
    as soon as it has been copied.
    """
    source.block.keep_as_spare = False
    for tensor_range in source.block.spec.tensor_ranges:
        destination.block.allocate_buffer(pool.memory, tensor_range)
        copy_positions(pool.memory, source, destination, end, tensor_range)
        source.block.release_buffer(tensor_range)


def read_rows(
    pool: BlockPool, source: RowLocation, length: int
) -> Iterator[tuple[str, int, NDArray[Any]]]:
    """Copy the cached keys and values of the tokens before position `length` to host memory.

    Yield `(tensor name, position of its first token, data)` for each KV cache tensor.
    """
    spec, count = source.block.spec, length - source.start
    block = pool.new_unallocated_block(spec, 1, count, is_compact=True)
    destination = RowLocation(block, 0, 0, source.start, count)
    for tensor_range in spec.tensor_ranges:
        pool.ensure_free(count * spec.max_buffer_row_bytes)
        destination.block.allocate_buffer(pool.memory, tensor_range)
        copy_positions(pool.memory, source, destination, length, tensor_range)
        values = pool.memory.read(destination.block.buffers[tensor_range][0])
        destination.block.release_buffer(tensor_range)
        for index, own in zip(tensor_range, np.split(values, len(tensor_range)), strict=True):
            tensor = spec.tensors[index]
            yield tensor.name, source.start, own.reshape(tensor.heads, -1, tensor.head_size)


def first_position_to_load(spec: GroupSpec, saved: SavedRows, length: int) -> int | None:
    """Return the position of the oldest token that must be loaded from a saved KV cache.

    The saved sequence has `length` tokens. Full-attention layers need all of those tokens, and
    sliding-window layers need only the last ones. `spec` says which kind of layer is being loaded.
    Return None if `saved` lacks a needed token or tensor.
    """
    if any(tensor.name not in saved for tensor in spec.tensors):
        return None
    held = max(saved[tensor.name][0] for tensor in spec.tensors)
    start = max(held, length - spec.retention.capacity(length))
    start = spec.retention.start_after_step(start, length)
    return start if start >= held and spec.retention.can_resume(start, length) else None


def write_rows(pool: BlockPool, spec: GroupSpec, saved: SavedRows, length: int) -> RowLocation:
    """Copy a saved KV cache of `length` tokens into new device buffers, and return their location.

    `spec` describes the layers to restore. The caller must have checked that `saved` is complete.
    """
    start = first_position_to_load(spec, saved, length)
    assert start is not None
    block = pool.allocate_block(spec, 1, length - start, is_compact=True)
    for tensor_range, (buffer,) in block.buffers.items():
        tensors = (saved[spec.tensors[index].name] for index in tensor_range)
        pool.memory.write(buffer, np.stack([rows[:, start - first :] for first, rows in tensors]))
    return RowLocation(block, 0, 0, start, block.capacity)
