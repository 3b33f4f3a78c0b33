"""Copies of the window layers, from which a deep rewind resumes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from genloop_kv.block import Place


@dataclass(frozen=True)
class Checkpoint:
    """Never written after it is taken, so forks of a sequence share it."""

    length: int
    places: Mapping[int, Place]  # By group.

    @property
    def nbytes(self) -> int:
        return sum(place.block.nbytes for place in self.places.values())

    def cut(self, length: int) -> "Checkpoint | None":
        """What remains of it when only `length` tokens are kept, if that is still of use."""
        if length >= self.length:
            return self
        if all(p.block.spec.retention.can_resume(p.start, length) for p in self.places.values()):
            return replace(self, length=length)
        return None


def least_useful(checkpoints: list[Checkpoint]) -> Checkpoint:
    """The one whose loss leaves the smallest gap for its age: rewinds are mostly short."""
    lengths = [0, *(checkpoint.length for checkpoint in checkpoints)]

    def loss(index: int) -> float:
        return (lengths[index + 2] - lengths[index]) / (lengths[-1] - lengths[index + 1] + 1)

    return checkpoints[min(range(len(checkpoints) - 1), key=loss, default=0)]
