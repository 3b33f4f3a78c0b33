"""The parts of a prompt that are not text."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from genloop_models.package.media import MediaKind


@dataclass(frozen=True)
class Span:
    """A run of placeholder tokens, and the encoder's features that replace their embeddings."""

    kind: MediaKind
    start: int  # The position of its first token.
    features: NDArray[Any]  # One row for each token.
    digest: bytes  # Of the encoder's input. Equal token ids do not mean equal content.

    @property
    def end(self) -> int:
        return self.start + len(self.features)

    @property
    def is_indivisible(self) -> bool:
        """An image's tokens may attend to each other. A clip's are causal, as text is."""
        return self.kind == "image"

    def within(self, start: int, end: int) -> "Span":
        """The part that lies between these two positions."""
        first = max(start, self.start)
        rows = self.features[first - self.start : end - self.start]
        return replace(self, start=first, features=rows)
