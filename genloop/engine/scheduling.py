"""Decides each step's work: prefill chunk sizes, draft lengths, batching and KV cache checkpoints.

These functions only plan. They change no sequence and no cache, and run no model.

Reusing a cached prefix means rewinding the KV cache to an earlier position. Sliding-window and
recurrent layers forget earlier tokens, so they rewind by restoring a *checkpoint*: a saved copy of
their cache. Checkpoints are planned at regular intervals, and wherever a later request is likely to
resume, such as at the end of a shared system prompt.
"""

from collections.abc import Sequence as Items
from statistics import fmean

from genloop.decoder.inputs import MAX_FUSED_STEP_TOKENS, is_pending_draft
from genloop.engine.limits import StepLimits
from genloop.engine.sequence import Sequence
from genloop.engine.step import StepWork

# Up to this length, a batch's unused rows cost less than a separate forward call would.
_ALWAYS_BATCHED_LENGTH = 2048
# Beyond it, a batch may hold this many times the rows that its sequences use.
_MAX_BATCH_ROWS_RATIO = 3
# Prompts that share a step are padded to the longest, which may be this many times their mean.
_MAX_PADDING_RATIO = 1.5
# Prompts that share a step all start at 0, so a reused prefix shorter than this is computed again.
_MIN_REUSED_PREFIX = 16
# Recomputing this many prompt tokens costs about as much as the extra step that a checkpoint needs.
_CHEAP_TOKENS = 32


def schedule_step(
    sequence: Sequence, limits: StepLimits, draft: Items[int] = (), for_prefix_cache: bool = False
) -> StepWork:
    """Plan a sequence's next step, which is either a prefill chunk or a decode step.

    A decode step also verifies the speculative tokens in `draft`. Set `for_prefix_cache` if later
    requests may reuse this KV cache. The flag affects only how the step is padded.
    """
    start, length = next_step_start(sequence), len(sequence.tokens)
    max_drafts = 0 if sequence.max_step_tokens else limits.longest_draft(start)
    if start + 1 == length:
        end = length
        draft = draft[:max_drafts] if len(draft) > max_drafts else draft
        num_logits = 1 + len(draft)
    elif limits.has_recurrent_state and sequence.is_decoding and length - start <= max_drafts + 1:
        # Recurrent state is recomputed from before a rejected draft. Asking for all logits gives
        # the step a draft's shape, so it shares that binding and captured graph.
        end, draft, num_logits = length, (), length - start
    else:
        stop = _next_prefill_stop(sequence, limits, start)
        count = limits.next_chunk_size(start, stop, length, max_tokens=sequence.max_step_tokens)
        if limits.is_fused and start >= sequence.prompt_length > 0:
            # Recompute generated tokens in steps short enough for the fused kernels. Those kernels
            # computed them the first time, so the keys and values come out the same.
            count = min(stop - start, MAX_FUSED_STEP_TOKENS)
        end, draft, num_logits = _align_chunk_to_images(sequence, start, start + count), (), 1
    work = _build_work(sequence, limits, start, end, draft, num_logits)
    # Padding changes the floating-point rounding. For the prefix cache, even a lone prompt token is
    # padded, so that its keys and values are the same as if it had been in a longer chunk.
    if end <= sequence.prompt_length and not draft and (for_prefix_cache or length - start > 1):
        work = work._replace(padding=limits.prompt_padding(start, end - start))
    if sequence.max_step_tokens == limits.low_memory_step and end + work.padding > length:
        work = work._replace(padding=0)  # Memory is short, and may suffice without padding.
    return _with_checkpoint_flags(work, sequence, limits)


def schedule_scoring(
    sequence: Sequence, limits: StepLimits, max_positions: int, for_prefix_cache: bool = False
) -> StepWork:
    """Plan the next prefill chunk for scoring a prompt, with logits at every position.

    The chunk has at most `max_positions` tokens. If `for_prefix_cache` is true, KV cache snapshots
    are planned too, so that later requests can reuse a prefix.
    """
    start, length = next_step_start(sequence), len(sequence.tokens)
    stop = _next_prefill_stop(sequence, limits, start) if for_prefix_cache else length
    count = limits.next_chunk_size(start, stop, length, True, sequence.max_step_tokens)
    end = _align_chunk_to_images(sequence, start, start + min(count, max_positions))
    work = _build_work(sequence, limits, start, end, (), num_logits=end - start)
    return _with_checkpoint_flags(work, sequence, limits) if for_prefix_cache else work


def schedule_decode_batch(
    sequences: Items[Sequence], limits: StepLimits
) -> dict[Sequence, StepWork]:
    """Plan a batched forward call with one token for each sequence.

    A sequence can join only if it has exactly one uncached token, whether prompt or generated. The
    result omits the sequences that cannot join. If fewer than two can join, the result is empty.
    """
    # A prompt's last token can be the uncached one when several completions share one prefill.
    if not limits.can_batch or len(sequences) < 2:
        return {}
    members = [sequence for sequence in sequences if _can_be_batched(sequence, limits)]
    members.sort(key=lambda sequence: len(sequence.tokens))
    while not limits.is_fused and not _have_similar_lengths([len(m.tokens) - 1 for m in members]):
        members.pop()
    if len(members) < 2:
        return {}
    works = {}
    for sequence in members:
        work = StepWork(sequence.cache, len(sequence.tokens) - 1, sequence.tokens[-1:])
        work = work._replace(batched=True, max_step_tokens=sequence.max_step_tokens)
        works[sequence] = _with_checkpoint_flags(work, sequence, limits)
    return works


def schedule_prefill_batch(
    sequences: Items[Sequence], limits: StepLimits
) -> dict[Sequence, StepWork]:
    """Choose short prompts from `sequences`, and plan one forward pass that prefills them all.

    The batch always includes `sequences[0]`. Return `{}` if that prompt cannot be batched, or if no
    other prompt can join it.
    """

    def is_short(sequence: Sequence) -> bool:
        length, start = len(sequence.tokens), next_step_start(sequence)
        # The shortest prompts go to the fused kernels, whose rounding no batch changes.
        too_short = MAX_FUSED_STEP_TOKENS if limits.is_fused else 2
        return (
            not (sequence.media or sequence.max_step_tokens)
            and too_short < length == sequence.prompt_length <= limits.chunk_size // 2
            and start < min(_MIN_REUSED_PREFIX, length // 2)
            and _next_prefill_stop(sequence, limits, start) == length
        )

    if not (limits.can_batch_prompts and len(sequences) > 1 and is_short(sequences[0])):
        return {}
    members: dict[Sequence, int] = {}
    for sequence in filter(is_short, sequences):
        counts = [*members.values(), len(sequence.tokens) - 1]
        size = max(counts) + limits.prompt_padding(0, max(counts))
        are_similar = max(counts) <= _MAX_PADDING_RATIO * fmean(counts)
        if are_similar and size * len(counts) <= limits.chunk_size:
            members[sequence], shared_size = counts[-1], size
    if len(members) < 2:
        return {}
    # This step gives no logits, so each prompt's last token is left for a later decode batch.
    return {
        sequence: StepWork(
            sequence.cache, 0, sequence.tokens[:-1], (), (), 0, shared_size - count, batched=True
        )
        for sequence, count in members.items()
    }


def next_step_start(sequence: Sequence) -> int:
    """Return the position at which the sequence's next step must start.

    If every token is already computed, the last token is run again to get logits.
    """
    start = min(sequence.num_computed, sequence.cache.length, len(sequence.tokens) - 1)
    return start if start == sequence.cache.length else sequence.resume_point(start)


def _build_work(
    sequence: Sequence, limits: StepLimits, start: int, end: int, draft: Items[int], num_logits: int
) -> StepWork:
    prefill_end = sequence.prompt_length if end <= sequence.prompt_length else len(sequence.tokens)
    return StepWork(
        sequence.cache,
        start,
        sequence.tokens[start:end],
        draft,
        [s.intersect(start, end) for s in sequence.media if s.start < end and start < s.end],
        num_logits,
        padding=limits.padding(start, end - start + len(draft)),
        expected_length=len(sequence.tokens),
        num_upcoming=prefill_end - end,
        max_step_tokens=sequence.max_step_tokens,
        target_hidden=sequence.last_hidden if is_pending_draft(draft) else None,
    )


def _align_chunk_to_images(sequence: Sequence, start: int, end: int) -> int:
    """Return a prefill chunk's `end`, adjusted so that the chunk does not split an image.

    The end moves back to the image's start. If the chunk begins with that image, the end moves
    forward to include the whole image.
    """
    for span in sequence.media:
        if span.is_indivisible and span.start < end < span.end:
            return span.start if span.start > start else span.end
    return end


def _with_checkpoint_flags(work: StepWork, sequence: Sequence, limits: StepLimits) -> StepWork:
    """Return `work` with `checkpoint_before` or `checkpoint_after` set if a checkpoint is due.

    Sliding-window and recurrent layers forget earlier tokens. A checkpoint is a copy of their
    cache, which lets the sequence rewind later.
    """
    start, num_new = work.start, len(work.tokens) + len(work.draft)
    # A request that repeats a prompt rewinds to that prompt's end, so that must stay possible.
    prompt_ends = sequence.prompt_results
    loses_end = sequence.cache.would_lose_resume_point(prompt_ends, start, num_new + work.padding)
    if limits.has_recurrent_state:
        if loses_end or _is_state_checkpoint_due(sequence, limits, start, start + num_new):
            points = sequence.likely_resume_points
            return work._replace(checkpoint_before=True, likely_resume_points=points)
        return work
    # Decode steps skip the periodic window checkpoints, because allocating would slow them.
    is_prefill = len(work.tokens) > 1 or work.end <= sequence.prompt_length
    end = work.end if is_prefill and not work.draft else None
    before, after = _window_checkpoints_due(sequence, limits, start, end)
    return work._replace(checkpoint_before=before or loses_end, checkpoint_after=after)


def _can_be_batched(sequence: Sequence, limits: StepLimits) -> bool:
    """Return whether a sequence can join a decode batch.

    It must have a non-empty KV cache and exactly one text token left to compute.
    """
    last = len(sequence.tokens) - 1
    if not 0 < last == next_step_start(sequence) or any(span.end > last for span in sequence.media):
        return False
    is_prompt = last < sequence.prompt_length
    # A prompt token runs alone if the sliding windows need a snapshot there.
    return limits.has_recurrent_state or not (
        is_prompt and any(_window_checkpoints_due(sequence, limits, last, last + 1))
    )


def _have_similar_lengths(lengths: list[int]) -> bool:
    """Return whether sequences of these lengths can be batched without wasting much memory.

    In a batch, every sequence gets as many cache rows as the longest one.
    """
    longest = max(lengths, default=0)
    rows = longest * len(lengths)
    return longest <= _ALWAYS_BATCHED_LENGTH or rows <= _MAX_BATCH_ROWS_RATIO * sum(lengths)


def _next_prefill_stop(sequence: Sequence, limits: StepLimits, start: int) -> int:
    """Return the next position after `start` at which a prefill chunk must end.

    That is usually the sequence's end. But the KV cache can be snapshotted only between chunks, so
    a chunk also ends wherever a later prompt is likely to resume, such as after a system prompt.
    """
    length, stops = len(sequence.tokens), list(sequence.branch_points)
    if limits.prompt_tail_tokens:
        is_due = _is_state_checkpoint_due(sequence, limits, start, start + 1)
        last = start if is_due else sequence.cache.last_checkpoint_length(start)
        if _is_far_from_prompt_end(sequence, limits, last):
            stops.append(sequence.prompt_length - limits.prompt_tail_tokens)
    return min((stop for stop in stops if start < stop < length), default=length)


def _is_state_checkpoint_due(sequence: Sequence, limits: StepLimits, start: int, end: int) -> bool:
    """Return whether to save the recurrent state before computing positions `start` to `end - 1`.

    Recurrent layers can rewind only to a position where their state was saved. The state is saved
    every `limits.chunk_size` tokens, and wherever a later prompt is likely to resume.
    """
    last, points = sequence.cache.last_checkpoint_length(start), sequence.branch_points
    if start == last:
        return False
    # A retry or a chat's next turn is likely to resume just before the prompt's end.
    serves_retry = start in (*points[:1], sequence.prompt_length - limits.prompt_tail_tokens)
    if serves_retry and _is_far_from_prompt_end(sequence, limits, last):
        return True
    is_branch_point = start in points[1:] and start != sequence.prompt_length
    return is_branch_point or end - last > limits.chunk_size


def _window_checkpoints_due(
    sequence: Sequence, limits: StepLimits, start: int, end: int | None
) -> tuple[bool, bool]:
    """Return (before, after): whether to checkpoint the sliding-window caches around a step.

    A checkpoint is a copy of those caches, kept so that the sequence can rewind later. A prefill
    step computes positions `start` to `end - 1`. For a decode step, pass `end=None`, and `after` is
    always False.
    """
    points = sequence.branch_points
    starts_prompt = bool(points) and 0 < start == points[0]
    if not starts_prompt and end is None:
        return False, False
    last = sequence.cache.last_checkpoint_length(start)
    # Checkpoints come at regular intervals. A branch point, where a later prompt is likely to
    # diverge, gets an extra one if that would save recomputing a whole chunk.
    before = starts_prompt and start - last >= limits.chunk_size
    if before:
        last = start
    # Window checkpoints can be rarer than recurrent ones, since each can restore a range of
    # positions instead of just one.
    spacing = limits.chunk_size if end in points else limits.checkpoint_interval
    return before, end is not None and end - last >= spacing


def _is_far_from_prompt_end(sequence: Sequence, limits: StepLimits, position: int) -> bool:
    return sequence.prompt_length - position > min(limits.chunk_size, _CHEAP_TOKENS)
