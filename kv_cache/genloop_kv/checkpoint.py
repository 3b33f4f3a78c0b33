"""Defines cache checkpoints (KV cache snapshots for rewinding), and chooses which to drop.

Full-attention layers rewind by truncation. Sliding-window and recurrent layers forget old tokens,
so they need a snapshot to get those back.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from genloop_kv.block import RowLocation


@dataclass(frozen=True)
class CacheCheckpoint:
    """A snapshot of a sequence's sliding-window caches and recurrent state at `length` tokens.

    It is immutable, so forks of the sequence can share it.
    """

    length: int
    locations: Mapping[int, RowLocation]  # By group.

    @property
    def nbytes(self) -> int:
        return sum(location.block.nbytes for location in self.locations.values())

    def truncated(self, length: int) -> "CacheCheckpoint | None":
        """Return this checkpoint (a KV cache snapshot), cut back to at most `length` tokens.

        Return None if that is impossible, as when a sliding window has dropped the older tokens.
        """
        if length >= self.length:
            return self
        if all(p.block.spec.retention.can_resume(p.start, length) for p in self.locations.values()):
            return CacheCheckpoint(length, self.locations)
        return None


def needed_checkpoint_lengths(
    checkpoints: list[CacheCheckpoint], rewind_lengths: Collection[int]
) -> set[int]:
    """Find which checkpoints (KV cache snapshots) are needed, and return their token counts.

    The cache may later be rewound to any length in `rewind_lengths`. Each rewind needs the latest
    checkpoint at or before that length.
    """
    held = [checkpoint.length for checkpoint in checkpoints]
    return {max((at for at in held if at <= length), default=0) for length in rewind_lengths} - {0}


def checkpoint_to_evict(
    checkpoints: list[CacheCheckpoint], protected_lengths: Collection[int] = ()
) -> CacheCheckpoint:
    """Choose the least useful of a sequence's checkpoints (KV cache snapshots for rewinding).

    Most rewinds are short, so recent checkpoints are favoured. A checkpoint whose token count is in
    `protected_lengths` is chosen last.
    """
    lengths = [0, *(checkpoint.length for checkpoint in checkpoints)]

    def loss(index: int) -> tuple[bool, float]:
        before, own, *after = lengths[index : index + 3]
        # The gap that dropping it would leave, over its distance from the newest, both in tokens.
        relative_gap = (after[0] - before) / (lengths[-1] - own + 1) if after else math.inf
        return own in protected_lengths, relative_gap

    return checkpoints[min(range(len(checkpoints)), key=loss)]
