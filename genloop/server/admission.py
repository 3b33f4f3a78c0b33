"""The limit on requests in progress, and on the memory that their bodies hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from genloop.server.protocol import ApiError
from genloop.server.settings import Settings

SMALL_BODY = 256 << 10  # Bytes. Only the number of seats limits such bodies.
_LARGEST_BODIES = 8  # All bodies together may hold as much as this many of the largest.


class Seats:
    """A request has a seat from its first byte until its reply is sent, and one for each further
    answer. Only the event loop uses this."""

    def __init__(self, settings: Settings, on_large_freed: Callable[[], object]) -> None:
        self._on_large_freed = on_large_freed
        self.limit = settings.max_batch + settings.max_queue
        self.byte_limit = _LARGEST_BODIES * settings.max_body_bytes
        self.taken = 0
        self.body_bytes = 0

    @contextmanager
    def booking(self) -> Iterator["Booking"]:
        booking = Booking(self)
        booking.resize(1)
        try:
            yield booking
        finally:
            if booking.is_large:
                self._on_large_freed()
            booking.resize(0)
            booking.hold_bytes(0)


class Booking:
    """One request's share of the limits."""

    def __init__(self, seats: Seats) -> None:
        self._seats = seats
        self.count = 0
        self.body_bytes = 0

    @property
    def is_large(self) -> bool:
        return self.body_bytes > SMALL_BODY

    def resize(self, count: int) -> None:
        """A request that is alone may have more answers than there are seats."""
        seats = self._seats
        others = seats.taken - self.count
        if count > self.count and others and others + count > seats.limit:
            raise _full(f"{seats.limit} requests")
        seats.taken, self.count = others + count, count

    def hold_bytes(self, count: int) -> None:
        seats = self._seats
        others = seats.body_bytes - self.body_bytes
        if count > SMALL_BODY and others + count > seats.byte_limit:
            raise _full(f"{seats.byte_limit:,} bytes of request bodies")
        seats.body_bytes, self.body_bytes = others + count, count


def _full(limit: str) -> ApiError:
    return ApiError(429, f"The server is at its limit of {limit}. Try again.", "queue_full")
