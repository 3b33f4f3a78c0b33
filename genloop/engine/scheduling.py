"""Deciding each step's work: chunk sizes, draft lengths, checkpoints and who is batched.

These functions only read. They change no sequence and no cache, and run no model.
"""

from collections.abc import Sequence as Items
from statistics import fmean

from genloop.decoder.fused.runner import LONGEST_STEP
from genloop.decoder.inputs import is_pending
from genloop.engine.checkpointing import next_stop, state_is_due, windows_are_due
from genloop.engine.limits import StepLimits
from genloop.engine.sequence import Sequence
from genloop.engine.step import Work

# Up to this length, a batch's unused rows cost less than a separate forward call would.
_ALWAYS_BATCHED = 2048
# Beyond it, a batch may hold this many times the rows that its sequences use.
_MOST_BATCH_WASTE = 3
# Prompts that share a step are padded to the longest, which may be this many times their mean.
_MOST_PADDING = 1.5
# They all start from nothing, so a reused prefix that is shorter than this is computed again.
_RECOMPUTED_PREFIX = 16


def plan_step(
    sequence: Sequence, limits: StepLimits, draft: Items[int] = (), is_kept: bool = False
) -> Work:
    """The next chunk of a sequence's tokens. A draft goes with it if only one token is left.

    If the sequence `is_kept` for later prompts, even a lone token of its prompt is padded.
    """
    start, length = first_pending(sequence), len(sequence.tokens)
    longest_draft = 0 if sequence.step_limit else limits.longest_draft(start)
    if start + 1 == length:
        end = length
        draft = draft[:longest_draft] if len(draft) > longest_draft else draft
        num_logits = 1 + len(draft)
    elif limits.has_state and sequence.is_decoding and length - start <= longest_draft + 1:
        # State is redone from before a rejected draft. With all its logits, the step has a draft's
        # shape, and so shares its binding and its captured graph.
        end, draft, num_logits = length, (), length - start
    else:
        stop = next_stop(sequence, limits, start)
        count = limits.next_chunk(start, stop, length, most=sequence.step_limit)
        if limits.is_fused and start >= sequence.prompt_length > 0:
            # An answer is recomputed on the kernels that generated it, and so gets the same rows.
            count = min(stop - start, LONGEST_STEP)
        end, draft, num_logits = _whole_media(sequence, start, start + count), (), 1
    work = _work(sequence, limits, start, end, draft, num_logits)
    if end <= sequence.prompt_length and not draft and (is_kept or length - start > 1):
        work = work._replace(padding=limits.prompt_padding(start, end - start))
    if sequence.step_limit == limits.lean_step and end + work.padding > length:
        work = work._replace(padding=0)  # There may be room for the tokens alone.
    return _with_checkpoints(work, sequence, limits)


def plan_scoring(
    sequence: Sequence, limits: StepLimits, most_logits: int, is_kept: bool = False
) -> Work:
    """The next chunk of a sequence's tokens, with the logits after every one of them.

    A sequence that `is_kept` for later prompts takes the checkpoints of any other prefill.
    """
    start, length = first_pending(sequence), len(sequence.tokens)
    stop = next_stop(sequence, limits, start) if is_kept else length
    count = min(limits.next_chunk(start, stop, length, True, sequence.step_limit), most_logits)
    end = _whole_media(sequence, start, start + count)
    work = _work(sequence, limits, start, end, (), num_logits=end - start)
    return _with_checkpoints(work, sequence, limits) if is_kept else work


def plan_batch(sequences: Items[Sequence], limits: StepLimits) -> dict[Sequence, Work]:
    """Work for those of the sequences that can share one forward call, if two or more can.

    A prompt of which only the last token is left can too, as for the further answers to a request.
    """
    if not limits.batches or len(sequences) < 2:
        return {}
    members = [sequence for sequence in sequences if _can_be_batched(sequence, limits)]
    members.sort(key=lambda sequence: len(sequence.tokens))
    while not limits.is_fused and not _have_similar_lengths([len(m.tokens) - 1 for m in members]):
        members.pop()
    if len(members) < 2:
        return {}
    works = {}
    for sequence in members:
        work = Work(sequence.cache, len(sequence.tokens) - 1, sequence.tokens[-1:], batched=True)
        work = work._replace(step_limit=sequence.step_limit)
        works[sequence] = _with_checkpoints(work, sequence, limits)
    return works


def plan_prompts(sequences: Items[Sequence], limits: StepLimits) -> dict[Sequence, Work]:
    """Work for the first of these prompts and for others, if it is short and can share a call.

    The call reads all but each prompt's last token, which then joins a batch of answers.
    """

    def is_short(sequence: Sequence) -> bool:
        length = len(sequence.tokens)
        is_plain = not (sequence.media or sequence.step_limit) and length == sequence.prompt_length
        # The fused kernels read the shortest prompts, and round them alike in any company.
        is_worthwhile = (LONGEST_STEP if limits.is_fused else 2) < length <= limits.chunk // 2
        start = first_pending(sequence)
        is_new = start < min(_RECOMPUTED_PREFIX, length // 2)
        return (
            is_plain and is_worthwhile and is_new and next_stop(sequence, limits, start) == length
        )

    if not (limits.batches_prompts and len(sequences) > 1 and is_short(sequences[0])):
        return {}
    members: dict[Sequence, int] = {}
    for sequence in filter(is_short, sequences):
        counts = [*members.values(), len(sequence.tokens) - 1]
        size = max(counts) + limits.prompt_padding(0, max(counts))
        if size * len(counts) <= limits.chunk and max(counts) <= _MOST_PADDING * fmean(counts):
            members[sequence], shared_size = counts[-1], size
    if len(members) < 2:
        return {}
    return {
        sequence: Work(
            sequence.cache, 0, sequence.tokens[:-1], (), (), 0, shared_size - count, batched=True
        )
        for sequence, count in members.items()
    }


def first_pending(sequence: Sequence) -> int:
    """Where computing must begin. If all is computed, the last token is run again for logits."""
    start = min(sequence.num_computed, sequence.cache.length, len(sequence.tokens) - 1)
    return start if start == sequence.cache.length else sequence.resume_point(start)


def _work(
    sequence: Sequence, limits: StepLimits, start: int, end: int, draft: Items[int], num_logits: int
) -> Work:
    return Work(
        sequence.cache,
        start,
        sequence.tokens[start:end],
        draft,
        [
            span.within(start, end)
            for span in sequence.media
            if span.start < end and start < span.end
        ],
        num_logits,
        padding=limits.padding(start, end - start + len(draft)),
        expected_length=len(sequence.tokens),
        to_come=(sequence.prompt_length if end <= sequence.prompt_length else len(sequence.tokens))
        - end,
        step_limit=sequence.step_limit,
        target_hidden=sequence.last_hidden if is_pending(draft) else None,
    )


def _whole_media(sequence: Sequence, start: int, end: int) -> int:
    """A chunk's end, moved so as not to split an image: before it, or after it if it is first."""
    for span in sequence.media:
        if span.is_indivisible and span.start < end < span.end:
            return span.start if span.start > start else span.end
    return end


def _with_checkpoints(work: Work, sequence: Sequence, limits: StepLimits) -> Work:
    new = len(work.tokens) + len(work.draft)
    # The ends of prompts must stay within reach, for requests that repeat them.
    loses_end = sequence.cache.would_lose(sequence.prompt_ends, work.start, new + work.padding)
    if limits.has_state:
        if loses_end or state_is_due(sequence, limits, work.start, work.start + new):
            return work._replace(checkpoint_before=True, likely_resumes=sequence.likely_resumes)
        return work
    # Decoding takes no other checkpoints of windows, because allocating would slow it.
    is_prefill = len(work.tokens) > 1 or work.end <= sequence.prompt_length
    end = work.end if is_prefill and not work.draft else None
    before, after = windows_are_due(sequence, limits, work.start, end)
    return work._replace(checkpoint_before=before or loses_end, checkpoint_after=after)


def _can_be_batched(sequence: Sequence, limits: StepLimits) -> bool:
    """Whether one text token is left, after others, and no checkpoint of windows is due at it."""
    last = len(sequence.tokens) - 1
    if not 0 < last == first_pending(sequence) or any(span.end > last for span in sequence.media):
        return False
    is_prompt = last < sequence.prompt_length
    return limits.has_state or not (
        is_prompt and any(windows_are_due(sequence, limits, last, last + 1))
    )


def _have_similar_lengths(lengths: list[int]) -> bool:
    """Every slot of a batch is as long as the longest, so a far longer sequence runs alone."""
    longest = max(lengths, default=0)
    return longest <= _ALWAYS_BATCHED or longest * len(lengths) <= _MOST_BATCH_WASTE * sum(lengths)
