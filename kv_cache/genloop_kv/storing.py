"""Copies KV cache rows to new buffers, and to and from NumPy arrays for saving."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop_kv.block import Block, GroupSpec, Place, copy_positions
from genloop_kv.pool import Pool

# By a tensor's name: its first position, and its rows as [heads, rows, head_size].
SavedRows = Mapping[str, tuple[int, NDArray[Any]]]


def compact(pool: Pool, source: Place, start: int, end: int) -> Place:
    """Copy the cache rows for positions `start` to `end - 1` into new buffers of exactly that size.

    Return the location of the copy.
    """
    target = Place(pool.take(source.block.spec, 1, end - start, True), 0, 0, start, end - start)
    for part in source.block.spec.parts:
        copy_positions(pool.memory, source, target, end, part)
    return target


def room_to_transfer(source: Block, target: Block) -> int:
    """Return the peak extra bytes that `transfer` needs to move cache rows between two blocks."""
    old, new = (block.slots * block.capacity * block.arenas for block in (source, target))
    return max(new - old, 0) * source.spec.row_bytes + min(old, new) * source.spec.part_row_bytes


def transfer(pool: Pool, source: Place, target: Place, end: int) -> None:
    """Move the cache rows before position `end` from `source` to `target`, one buffer at a time.

    The target's buffers must not be allocated yet. Each source buffer is freed as soon as it is
    copied, to keep peak memory low.
    """
    source.block.worth_keeping = False
    for part in source.block.spec.parts:
        target.block.allocate(pool.memory, part)
        copy_positions(pool.memory, source, target, end, part)
        source.block.release(part)


def read_rows(pool: Pool, source: Place, length: int) -> Iterator[tuple[str, int, NDArray[Any]]]:
    """Copy the cache rows before position `length` to host memory.

    Yield `(name, first position, rows)` for each cache tensor.
    """
    spec, count = source.block.spec, length - source.start
    target = Place(pool.unallocated(spec, 1, count, compact=True), 0, 0, source.start, count)
    for part in spec.parts:
        pool.require(count * spec.part_row_bytes)
        target.block.allocate(pool.memory, part)
        copy_positions(pool.memory, source, target, length, part)
        values = pool.memory.read(target.block.buffers[part][0])
        target.block.release(part)
        for index, own in zip(part, np.split(values, len(part)), strict=True):
            tensor = spec.tensors[index]
            yield tensor.name, source.start, own.reshape(tensor.heads, -1, tensor.head_size)


def first_usable(spec: GroupSpec, saved: SavedRows, length: int) -> int | None:
    """Return the first position to load from `saved` when restoring a cache of `length` tokens.

    `spec` describes the group of cache tensors to restore. Return None if `saved` lacks tensors or
    rows that the group needs.
    """
    if any(tensor.name not in saved for tensor in spec.tensors):
        return None
    held = max(saved[tensor.name][0] for tensor in spec.tensors)
    start = max(held, length - spec.retention.capacity(length))
    start = spec.retention.start_after_step(start, length)
    return start if start >= held and spec.retention.can_resume(start, length) else None


def write_rows(pool: Pool, spec: GroupSpec, saved: SavedRows, length: int) -> Place:
    """Load saved cache rows into new storage-only buffers, and return their location.

    The caller must first check with `first_usable` that `saved` has the rows for `length` tokens.
    """
    start = first_usable(spec, saved, length)
    assert start is not None
    block = pool.take(spec, 1, length - start, compact=True)
    for part, (buffer,) in block.buffers.items():
        tensors = (saved[spec.tensors[index].name] for index in part)
        pool.memory.write(buffer, np.stack([rows[:, start - first :] for first, rows in tensors]))
    return Place(block, 0, 0, start, block.capacity)
