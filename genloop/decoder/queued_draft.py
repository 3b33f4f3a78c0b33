"""A draft that the device is still computing, while the host plans the step that verifies it."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, overload

from numpy.typing import NDArray

from genloop_kv import Buffer, Memory

TOKEN_BYTES = 4


class QueuedDraft(Sequence[int]):
    """Its length is known at once, and asking for a token waits for the device.

    A queued step does not ask. It copies the tokens to its input on the device, and downloads them
    with its own outputs.
    """

    def __init__(self, buffer: Buffer, count: int, memory: Memory, lock: threading.RLock) -> None:
        self.buffer = buffer  # The tokens, as 32-bit words with the newest first.
        self._count, self._memory, self._lock = count, memory, lock
        self._tokens: list[int] | None = None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        return self.tokens()[index]

    @property
    def has_arrived(self) -> bool:
        return self._tokens is not None

    def tokens(self) -> list[int]:
        with self._lock:
            return self._tokens or self.receive(self._memory.read(self.buffer))

    def receive(self, words: NDArray[Any]) -> list[int]:
        """Take a download of `buffer`."""
        self._tokens = tokens = words.ravel()[: self._count].tolist()[::-1]
        return list(tokens)

    def addresses(self) -> range:
        """Of each token on the device, in order."""
        first = self.buffer.address
        return range(first, first + self._count * TOKEN_BYTES, TOKEN_BYTES)[::-1]
