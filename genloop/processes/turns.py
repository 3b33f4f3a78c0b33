"""How a worker process takes turns with others: it says that it is idle, and waits to be woken."""

import os

SIGNAL = b"\x06"

_channels: list[int] = []  # Empty unless this process takes turns.


def begin() -> None:
    """Keeps standard output for the signals. What a provider prints goes to standard error."""
    _channels.append(os.dup(1))
    os.dup2(2, 1)


def wait() -> None:
    for channel in _channels:
        os.write(channel, SIGNAL)
        os.read(0, 1)
