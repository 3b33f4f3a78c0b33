"""Running each size of step once at load, so that no request waits for a kernel to be tuned."""

import time
from contextlib import suppress

from genloop.engine.engine import Engine
from genloop.progress import progress_bar
from genloop_models.errors import OutOfMemoryError

_LONGEST_TUNED_STEP = 8192  # Longer ones use the same kernels.
_QUIET_SECONDS = 2  # With the results of an earlier load, it is usually over by then.


def tune_kernels(engine: Engine) -> None:
    """The provider tunes for powers of two, and keeps its results on disk."""
    longest = min(engine.layout.chunk, _LONGEST_TUNED_STEP)
    sizes = [min(1 << power, longest) for power in range((longest - 1).bit_length() + 1)]
    started = time.perf_counter()
    # A device too small for a whole chunk may still serve short prompts.
    with progress_bar("Warming up kernels") as report, suppress(OutOfMemoryError):
        for done, size in enumerate(sizes, 1):
            _run(engine, size)
            if time.perf_counter() - started > _QUIET_SECONDS:
                report(done, len(sizes))


def _run(engine: Engine, size: int) -> None:
    sequence = engine.new_sequence()
    try:
        # The head and KV-shared layers see only the rows whose logits are wanted: first as many as
        # scoring and drafts ever want, then one.
        sequence.extend([0] * size)
        next(engine.all_logits(sequence))
        sequence.truncate(0)
        sequence.extend([0] * size)
        engine.logits(sequence)
    finally:
        engine.release(sequence)
