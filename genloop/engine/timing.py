"""Measurements of how long a decode step takes, by the number of tokens in the step."""

import time
from collections import deque

clock = time.perf_counter

# The first steps of a shape are slow: they bind buffers, and may tune or be captured as a graph.
_SAMPLES_NEEDED = 4
_SAMPLES_KEPT = 6
_STALE_AFTER_STEPS = 512  # By then the context's length or the machine's load may have changed.


class StepTimes:
    """Records how long recent decode steps took, to help choose the length of speculative drafts.

    Times are grouped by the step's token count, which is 1 plus the number of draft tokens.
    """

    def __init__(self) -> None:
        # The engine records times, and the draft policy reads them, from any thread.
        self._steps = 0
        self._samples: dict[int, deque[float]] = {}
        self._last_used: dict[int, int] = {}
        self._best: dict[int, float] = {}

    def record(self, num_tokens: int, seconds: float) -> None:
        self._steps += 1
        if not self._is_fresh(num_tokens):
            self._best.pop(num_tokens, None)
            self._samples[num_tokens] = deque(maxlen=_SAMPLES_KEPT)
        self._last_used[num_tokens] = self._steps
        samples = self._samples[num_tokens]
        samples.append(seconds)
        if len(samples) >= _SAMPLES_NEEDED:
            self._best[num_tokens] = min(samples)  # Noise only ever adds time.

    def best_seconds(self, num_tokens: int) -> float | None:
        """Return the fastest recent time of a decode step that has this number of tokens.

        Return None if there are too few recent measurements.
        """
        return self._best.get(num_tokens) if self._is_fresh(num_tokens) else None

    def _is_fresh(self, num_tokens: int) -> bool:
        last_used = self._last_used.get(num_tokens)
        return last_used is not None and self._steps - last_used <= _STALE_AFTER_STEPS
