"""When a sequence's cache is checkpointed. Like the rest of planning, this only reads.

A window's checkpoint serves the lengths just before it too, so few are needed. Recurrent state
serves only its own length. It is therefore checkpointed a chunk apart, even while decoding, and
shortly before a prompt's end, to which a retry or the next turn of a chat is likely to return.
"""

from genloop.engine.limits import StepLimits
from genloop.engine.sequence import Sequence

# Recomputing this many tokens of a prompt costs about as much as one more step to spare them.
_CHEAP_TOKENS = 32


def next_stop(sequence: Sequence, limits: StepLimits, start: int) -> int:
    """Where a prefill from `start` must pause for a checkpoint, or else the sequence's length."""
    length, stops = len(sequence.tokens), list(sequence.branch_points)
    if limits.prompt_tail:
        is_due = state_is_due(sequence, limits, start, start + 1)
        last = start if is_due else sequence.cache.last_checkpoint(start)
        if _is_far_from_prompt_end(sequence, limits, last):
            stops.append(sequence.prompt_length - limits.prompt_tail)
    return min((stop for stop in stops if start < stop < length), default=length)


def state_is_due(sequence: Sequence, limits: StepLimits, start: int, end: int) -> bool:
    """Whether recurrent state is checkpointed before a step from `start` to `end`."""
    last, points = sequence.cache.last_checkpoint(start), sequence.branch_points
    if start == last:
        return False
    serves_retry = start in (*points[:1], sequence.prompt_length - limits.prompt_tail)
    if serves_retry and _is_far_from_prompt_end(sequence, limits, last):
        return True
    return end - last > limits.chunk or (start in points[1:] and start != sequence.prompt_length)


def windows_are_due(
    sequence: Sequence, limits: StepLimits, start: int, end: int | None
) -> tuple[bool, bool]:
    """Whether to take a checkpoint at the step's start, and at its end if that is given.

    One is due at a branch point, if it saves a chunk of recomputing, and otherwise at intervals.
    """
    points = sequence.branch_points
    starts_prompt = bool(points) and 0 < start == points[0]
    if not starts_prompt and end is None:
        return False, False
    last = sequence.cache.last_checkpoint(start)
    before = starts_prompt and start - last >= limits.chunk
    if before:
        last = start
    spacing = limits.chunk if end in points else limits.checkpoint_interval
    return before, end is not None and end - last >= spacing


def _is_far_from_prompt_end(sequence: Sequence, limits: StepLimits, checkpoint: int) -> bool:
    return sequence.prompt_length - checkpoint > min(limits.chunk, _CHEAP_TOKENS)
