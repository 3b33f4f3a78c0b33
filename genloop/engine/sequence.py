"""A sequence's tokens, which are the truth, and its cache, which is brought into line with them.

Nothing here touches the cache, and each change leaves less trusted before it leaves more. So an
interruption at any point costs recomputing, never a wrong result.
"""

from collections import deque
from collections.abc import Sequence as Items
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.step import PlacedImage
from genloop.sampling.draw import Logits
from genloop_kv import Cache


class Sequence:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.tokens: list[int] = []
        self.images: list[PlacedImage] = []
        self.prompt_length = 0  # The tokens after it were generated.
        self.trusted = 0  # The cache's first positions that are known to be these tokens'.
        self.logits: Logits | None = None  # For the token after the last.
        # Draft tokens that the cache already holds, each with the logits that follow it.
        self.ahead: deque[tuple[int, Logits]] = deque()
        self.marks: list[int] = []  # Lengths that a later prompt is likely to branch from.

    @property
    def is_decoding(self) -> bool:
        """Whether all that is pending is one generated token."""
        return min(self.trusted, self.cache.length) + 1 == len(self.tokens) > self.prompt_length

    def extend(self, tokens: Items[int], images: Items[PlacedImage] = ()) -> None:
        self._forget_next()
        self.marks = [self.trusted, len(self.tokens) + len(tokens)]
        self.images = [*self.images, *images]
        self.tokens += tokens
        self.prompt_length = len(self.tokens)

    def push(self, token: int) -> None:
        """Add a generated token. If it is the drafted one, its logits are already known."""
        ahead = self.ahead
        self._forget_next()
        self.tokens.append(token)
        if ahead and ahead[0][0] == token:
            self.trusted = len(self.tokens)
            self.logits, self.ahead = ahead.popleft()[1], ahead

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            self._forget_next()
            self.trusted = min(self.trusted, self.outside_images(length))
            self.prompt_length = min(self.prompt_length, length)
            del self.tokens[length:]
        kept = (image for image in self.images if image.start < length)
        self.images = [
            replace(image, features=image.features[: length - image.start]) for image in kept
        ]

    def outside_images(self, length: int) -> int:
        """An image's tokens see each other, so its rows are kept or recomputed as one."""
        return next(
            (image.start for image in self.images if image.start < length < image.end), length
        )

    def resume_point(self, length: int) -> int:
        """The most tokens, up to `length`, that the cache can give without computing."""
        length = min(length, self.trusted)
        while (point := self.cache.resume_point(self.outside_images(length))) != length:
            length = point
        return length

    def keys(self) -> NDArray[np.int64]:
        """What must be equal for rows to be reused: the ids, and for images their content."""
        keys = np.array(self.tokens, np.int64)
        for image in self.images:
            keys[image.start : image.end] = -1 - int.from_bytes(image.digest[:7])
        return keys

    def _forget_next(self) -> None:
        self.logits, self.ahead = None, deque()


def common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
