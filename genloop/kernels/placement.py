"""Pads launches with unused shared memory, so that their thread blocks spread evenly over the GPU.

With CUDA's programmatic dependent launch, a kernel starts while the previous kernel still occupies
some multiprocessors (SMs). Two of the new thread blocks may then land on the same idle SM, where
they take up to twice as long. A block padded to over half of an SM's shared memory cannot share the
SM with another such block.
"""

from collections.abc import Sequence

_GRANULE = 256  # Bytes. The GPU rounds a block's shared memory up to at most a multiple of this.


def shared_memory_padding(
    block_counts: Sequence[int],
    shared_bytes: Sequence[int],
    multiprocessors: int,
    capacity_bytes: int,
) -> list[int]:
    """Return the bytes of unused shared memory to add to each of a series of kernel launches.

    A launch is slower if two of its thread blocks share a multiprocessor (SM). Padding makes a
    block so large that only one fits. For each launch, `block_counts` has its number of blocks, and
    `shared_bytes` has one block's shared memory. `capacity_bytes` is one SM's shared memory.
    """
    padded, over_half = list(shared_bytes), capacity_bytes // 2 + _GRANULE
    indices = range(1, len(block_counts))
    # A launch with many more blocks than the previous one gains the most, so it is padded first.
    for index in sorted(indices, key=lambda at: block_counts[at - 1] - block_counts[at]):
        idle = multiprocessors - block_counts[index - 1]
        # Adjacent launches overlap only if a block of each fits, so they cannot both be padded.
        neighbours = padded[index - 1 : index + 2 : 2]
        if (
            # Blocks could crowd onto the idle SMs, although the GPU has an SM for each.
            0 < idle < block_counts[index] <= multiprocessors
            and max(neighbours) + over_half + _GRANULE <= capacity_bytes
        ):
            padded[index] = max(padded[index], over_half)
    return [after - before for after, before in zip(padded, shared_bytes, strict=True)]
