"""The parts of a prompt that are not text."""

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray


@dataclass(frozen=True)
class Span:
    """A run of placeholder tokens, and the encoder's features that replace their embeddings."""

    kind: Literal["image"]
    start: int  # The position of its first token.
    features: NDArray[Any]  # One row for each token.
    digest: bytes  # Of the encoder's input. Equal token ids do not mean equal content.

    @property
    def end(self) -> int:
        return self.start + len(self.features)
