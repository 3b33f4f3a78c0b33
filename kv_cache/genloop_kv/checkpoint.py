"""Copies of the window layers and of any state, from which a deep rewind resumes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from genloop_kv.block import Place


@dataclass(frozen=True)
class CacheCheckpoint:
    """Never written after it is taken, so forks of a sequence share it."""

    length: int
    places: Mapping[int, Place]  # By group.

    @property
    def nbytes(self) -> int:
        return sum(place.block.nbytes for place in self.places.values())

    def cut(self, length: int) -> "CacheCheckpoint | None":
        """What remains of it when only `length` tokens are kept, if that is still of use."""
        if length >= self.length:
            return self
        if all(p.block.spec.retention.can_resume(p.start, length) for p in self.places.values()):
            return replace(self, length=length)
        return None


def serving(checkpoints: list[CacheCheckpoint], lengths: Collection[int]) -> set[int]:
    """The lengths of the checkpoints from which these lengths would be recomputed."""
    held = [checkpoint.length for checkpoint in checkpoints]
    return {max((at for at in held if at <= length), default=0) for length in lengths} - {0}


def least_useful(
    checkpoints: list[CacheCheckpoint], spared: Collection[int] = ()
) -> CacheCheckpoint:
    """The one whose loss leaves the smallest gap for its age: rewinds are mostly short.

    One whose length is among `spared` is given only if there is no other.
    """
    lengths = [0, *(checkpoint.length for checkpoint in checkpoints)]

    def loss(index: int) -> tuple[bool, float]:
        before, own, *after = lengths[index : index + 3]
        return own in spared, (after[0] - before) / (lengths[-1] - own + 1) if after else math.inf

    return checkpoints[min(range(len(checkpoints)), key=loss)]
