"""Pads launches with unused shared memory, so that their blocks spread evenly over the GPU.

A kernel starts while the previous one still runs. If the previous kernel left some multiprocessors
idle, each of those may get two of the new blocks, which then take up to twice as long as the rest.
Asking for over half of a multiprocessor's shared memory prevents that, since two such blocks do not
fit. Consecutive launches cannot both ask for that much, since they could then not overlap.
"""

from collections.abc import Sequence

_GRANULE = 256  # Bytes. The GPU rounds a block's shared memory up to at most a multiple of this.


def shared_memory_padding(
    block_counts: Sequence[int],
    shared_bytes: Sequence[int],
    multiprocessors: int,
    capacity_bytes: int,
) -> list[int]:
    """Return the bytes of unused shared memory to add to each kernel launch.

    The padding stops two thread blocks of a launch from sharing a multiprocessor. `shared_bytes`
    has each launch's shared memory per block, and `capacity_bytes` is one multiprocessor's total.

    Consecutive launches must overlap in time, so they cannot both be padded. Priority goes to the
    launch whose block count most exceeds the previous launch's, since it gains the most.
    """
    padded, over_half = list(shared_bytes), capacity_bytes // 2 + _GRANULE
    indices = range(1, len(block_counts))
    for index in sorted(indices, key=lambda at: block_counts[at - 1] - block_counts[at]):
        idle = multiprocessors - block_counts[index - 1]
        neighbours = padded[index - 1 : index + 2 : 2]
        if (
            0 < idle < block_counts[index] <= multiprocessors
            and max(neighbours) + over_half + _GRANULE <= capacity_bytes
        ):
            padded[index] = max(padded[index], over_half)
    return [after - before for after, before in zip(padded, shared_bytes, strict=True)]
