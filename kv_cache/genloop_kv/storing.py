"""Rows outside the working blocks: compact copies, and the arrays that a saved file holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from genloop_kv.block import GroupSpec, Place, copy_positions
from genloop_kv.pool import Pool

# By a tensor's name: its first position, and its rows as [heads, rows, head_size].
SavedRows = Mapping[str, tuple[int, NDArray[Any]]]


def compact(pool: Pool, source: Place, length: int) -> Place:
    """A copy of the positions before `length`, in a block that has room for no others."""
    block, _ = pool.take(source.block.spec, 1, length - source.start, compact=True)
    target = Place(block, 0, 0, source.start, block.capacity)
    copy_positions(pool.memory, source, target, length)
    return target


def read_rows(pool: Pool, source: Place, length: int) -> Iterator[tuple[str, int, NDArray[Any]]]:
    """Each tensor's name, its first position, and its rows up to `length`."""
    block = compact(pool, source, length).block
    for tensor, buffer in zip(block.spec.tensors, block.arenas[0], strict=True):
        values = pool.memory.read(buffer).reshape(tensor.heads, -1, tensor.head_size)
        yield tensor.name, source.start, values


def first_usable(spec: GroupSpec, saved: SavedRows, length: int) -> int | None:
    """The position from which a group would hold the saved rows. None if they lack any it needs."""
    if any(tensor.name not in saved for tensor in spec.tensors):
        return None
    held = max(saved[tensor.name][0] for tensor in spec.tensors)
    start = max(held, length - spec.retention.capacity(length))
    start = spec.retention.start_after_step(start, length)
    return start if start >= held and spec.retention.can_resume(start, length) else None


def write_rows(pool: Pool, spec: GroupSpec, saved: SavedRows, length: int) -> Place:
    """A compact block of the saved rows, which `first_usable` must have accepted."""
    start = first_usable(spec, saved, length)
    assert start is not None
    block, _ = pool.take(spec, 1, length - start, compact=True)
    for tensor, buffer in zip(spec.tensors, block.arenas[0], strict=True):
        first, values = saved[tensor.name]
        pool.memory.write(buffer, values[:, start - first :])
    return Place(block, 0, 0, start, block.capacity)
