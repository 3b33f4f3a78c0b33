"""Defines KV cache checkpoints, and chooses which checkpoint to drop when memory is short.

A checkpoint is a snapshot from which a sequence can resume after a long rewind.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from genloop_kv.block import RowLocation


@dataclass(frozen=True)
class CacheCheckpoint:
    """A snapshot of a sequence's sliding-window caches and recurrent state at `length` tokens.

    A checkpoint is immutable, so forks of the sequence can share it.
    """

    length: int
    locations: Mapping[int, RowLocation]  # By group.

    @property
    def nbytes(self) -> int:
        return sum(location.block.nbytes for location in self.locations.values())

    def truncated(self, length: int) -> "CacheCheckpoint | None":
        """Return this checkpoint, truncated to at most `length` tokens.

        Return None if the rows that are needed to resume at `length` have been evicted.
        """
        if length >= self.length:
            return self
        if all(p.block.spec.retention.can_resume(p.start, length) for p in self.locations.values()):
            return CacheCheckpoint(length, self.locations)
        return None


def needed_checkpoint_lengths(
    checkpoints: list[CacheCheckpoint], rewind_lengths: Collection[int]
) -> set[int]:
    """Return the lengths of the checkpoints that are needed to rewind to each of `rewind_lengths`.

    A rewind resumes from the latest checkpoint at or before the requested length.
    """
    held = [checkpoint.length for checkpoint in checkpoints]
    return {max((at for at in held if at <= length), default=0) for length in rewind_lengths} - {0}


def checkpoint_to_evict(
    checkpoints: list[CacheCheckpoint], protected_lengths: Collection[int] = ()
) -> CacheCheckpoint:
    """Return the checkpoint to drop first.

    Removing a checkpoint leaves a gap between its neighbours. The choice minimises that gap,
    divided by the checkpoint's distance from the newest checkpoint. Recent checkpoints therefore
    stay closer together, because most rewinds are short. Checkpoints at `protected_lengths` are
    chosen last.
    """
    lengths = [0, *(checkpoint.length for checkpoint in checkpoints)]

    def loss(index: int) -> tuple[bool, float]:
        before, own, *after = lengths[index : index + 3]
        relative_gap = (after[0] - before) / (lengths[-1] - own + 1) if after else math.inf
        return own in protected_lengths, relative_gap

    return checkpoints[min(range(len(checkpoints)), key=loss)]
