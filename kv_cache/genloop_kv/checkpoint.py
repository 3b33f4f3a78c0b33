"""Cache checkpoints, from which a long rewind resumes, and the choice of which to drop."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from genloop_kv.block import Place


@dataclass(frozen=True)
class CacheCheckpoint:
    """A sequence's window layers and recurrent state as they were at some length.

    It is never written after it is taken, so forks of the sequence share it.
    """

    length: int
    places: Mapping[int, Place]  # By group.

    @property
    def nbytes(self) -> int:
        return sum(place.block.nbytes for place in self.places.values())

    def cut(self, length: int) -> "CacheCheckpoint | None":
        """Return this checkpoint truncated to `length`, or None if it lacks the rows for that.

        A checkpoint that is no longer than `length` is returned unchanged.
        """
        if length >= self.length:
            return self
        if all(p.block.spec.retention.can_resume(p.start, length) for p in self.places.values()):
            return CacheCheckpoint(length, self.places)
        return None


def resume_lengths(checkpoints: list[CacheCheckpoint], lengths: Collection[int]) -> set[int]:
    """Return the lengths of the checkpoints from which rewinds to `lengths` would resume."""
    held = [checkpoint.length for checkpoint in checkpoints]
    return {max((at for at in held if at <= length), default=0) for length in lengths} - {0}


def least_useful(
    checkpoints: list[CacheCheckpoint], spared: Collection[int] = ()
) -> CacheCheckpoint:
    """Return the checkpoint to drop first.

    That is the one whose removal leaves the smallest gap between its neighbours, relative to its
    distance from the newest. Most rewinds are short, so recent checkpoints are kept closer
    together. Checkpoints whose lengths are in `spared` are chosen last.
    """
    lengths = [0, *(checkpoint.length for checkpoint in checkpoints)]

    def loss(index: int) -> tuple[bool, float]:
        before, own, *after = lengths[index : index + 3]
        return own in spared, (after[0] - before) / (lengths[-1] - own + 1) if after else math.inf

    return checkpoints[min(range(len(checkpoints)), key=loss)]
