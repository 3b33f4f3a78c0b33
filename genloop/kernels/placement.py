"""Keeps the GPU from giving one multiprocessor two blocks of a launch while another has none.

A kernel starts while the previous one still runs. If the previous one left some multiprocessors
idle, each of those may get two of the new blocks, which then take up to twice as long as the rest.
A block that asks for over half of a multiprocessor's shared memory cannot be doubled up.
Two neighbouring launches cannot both ask for that much, since they could then not overlap.
"""

from collections.abc import Sequence

_GRANULE = 256  # Bytes. The GPU rounds a block's shared memory up to at most a multiple of this.


def spreading_bytes(
    blocks: Sequence[int], shared_bytes: Sequence[int], multiprocessors: int, capacity: int
) -> list[int]:
    """Return the unused shared memory that each launch of a sequence should add to its blocks.

    `shared_bytes` is all that a block takes, and `capacity` is all that a multiprocessor has.
    A launch is served first if it has many more blocks than the previous one, as it doubles most.
    """
    padded, over_half = list(shared_bytes), capacity // 2 + _GRANULE
    for index in sorted(range(1, len(blocks)), key=lambda at: blocks[at - 1] - blocks[at]):
        idle = multiprocessors - blocks[index - 1]
        neighbours = padded[index - 1 : index + 2 : 2]
        if (
            0 < idle < blocks[index] <= multiprocessors
            and max(neighbours) + over_half + _GRANULE <= capacity
        ):
            padded[index] = max(padded[index], over_half)
    return [after - before for after, before in zip(padded, shared_bytes, strict=True)]
