"""Admission control: limits the number of requests in progress, and the memory for their bodies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from genloop.server.interface import ApiError
from genloop.server.settings import ServerSettings

SMALL_BODY_BYTES = 256 << 10  # A body up to this size is exempt from the limit on total bytes.
_MAX_FULL_SIZE_BODIES = 8  # All bodies together may hold as much as this many of the largest.


class AdmissionControl:
    """Tracks the server capacity in use: request slots, and bytes of request bodies.

    A request holds one slot from its first byte until its reply is sent. A request for several
    completions holds one slot per completion. Only the event loop may use this object.
    """

    def __init__(self, settings: ServerSettings, on_large_freed: Callable[[], object]) -> None:
        self._on_large_freed = on_large_freed
        self.max_slots = settings.max_batch + settings.max_queue
        self.max_total_body_bytes = _MAX_FULL_SIZE_BODIES * settings.max_body_bytes
        self.slots_in_use = 0
        self.body_bytes = 0

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        """Hold one of the server's request slots for the duration of a `with` block.

        Raise a 429 error if no slot is free.
        """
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
    """One request's share of the server's capacity: request slots, and bytes for its body."""

    def __init__(self, admission: AdmissionControl) -> None:
        self._admission = admission
        self.num_slots = 0
        self.body_bytes = 0

    @property
    def is_large(self) -> bool:
        return self.body_bytes > SMALL_BODY_BYTES

    def resize(self, num_slots: int) -> None:
        """Set how many places this request holds in the server's batch and queue.

        Each unfinished completion needs one place, or "slot". Raise a 429 error if too few are
        free. A request that has the server to itself may exceed the limit, since one with a large
        `n` could otherwise never run.
        """
        admission = self._admission
        others = admission.slots_in_use - self.num_slots
        if num_slots > self.num_slots and others and others + num_slots > admission.max_slots:
            raise _queue_full_error(f"{admission.max_slots} requests")
        admission.slots_in_use, self.num_slots = others + num_slots, num_slots

    def hold_bytes(self, num_bytes: int) -> None:
        """Record that `num_bytes` bytes of this request's body have arrived so far.

        Raise a 429 error if all request bodies together would exceed the server's limit. A small
        body is exempt from that limit.
        """
        admission = self._admission
        others = admission.body_bytes - self.body_bytes
        if num_bytes > SMALL_BODY_BYTES and others + num_bytes > admission.max_total_body_bytes:
            raise _queue_full_error(f"{admission.max_total_body_bytes:,} bytes of request bodies")
        admission.body_bytes, self.body_bytes = others + num_bytes, num_bytes


def _queue_full_error(limit: str) -> ApiError:
    return ApiError(429, f"The server is at its limit of {limit}. Try again.", "queue_full")
