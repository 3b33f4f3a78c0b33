"""Admission control: limits the requests in progress, and the memory that their bodies hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from genloop.server.interface import ApiError
from genloop.server.settings import ServerSettings

SMALL_BODY = 256 << 10  # A body of up to this many bytes is exempt from the limit on total bytes.
_LARGEST_BODIES = 8  # All bodies together may hold as much as this many of the largest.


class Admission:
    """Counts the request slots and the body bytes in use. Only the event loop may use it.

    A request holds a slot from its first byte until its reply is sent, and one more for each
    further answer that it asks for.
    """

    def __init__(self, settings: ServerSettings, on_large_freed: Callable[[], object]) -> None:
        self._on_large_freed = on_large_freed
        self.limit = settings.max_batch + settings.max_queue
        self.byte_limit = _LARGEST_BODIES * settings.max_body_bytes
        self.taken = 0
        self.body_bytes = 0

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        """Hold a slot for one request during a block, or raise a 429 error if none is free."""
        reservation = Reservation(self)
        reservation.resize(1)
        try:
            yield reservation
        finally:
            if reservation.is_large:
                self._on_large_freed()
            reservation.resize(0)
            reservation.hold_bytes(0)


class Reservation:
    """The slots and the body bytes that one request holds."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.count = 0
        self.body_bytes = 0

    @property
    def is_large(self) -> bool:
        return self.body_bytes > SMALL_BODY

    def resize(self, count: int) -> None:
        """Change the number of slots held to `count`, or raise a 429 error if over the limit.

        A request may exceed the limit if no other request holds a slot.
        """
        admission = self._admission
        others = admission.taken - self.count
        if count > self.count and others and others + count > admission.limit:
            raise _full(f"{admission.limit} requests")
        admission.taken, self.count = others + count, count

    def hold_bytes(self, count: int) -> None:
        """Record that the body has `count` bytes so far, or raise a 429 error if over the limit."""
        admission = self._admission
        others = admission.body_bytes - self.body_bytes
        if count > SMALL_BODY and others + count > admission.byte_limit:
            raise _full(f"{admission.byte_limit:,} bytes of request bodies")
        admission.body_bytes, self.body_bytes = others + count, count


def _full(limit: str) -> ApiError:
    return ApiError(429, f"The server is at its limit of {limit}. Try again.", "queue_full")
