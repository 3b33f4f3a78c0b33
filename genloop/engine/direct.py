"""Stepping the engine without the scheduler, for callers that own their sequences."""

from collections.abc import Iterator
from collections.abc import Sequence as Items

from genloop.decoder.prediction import Logits, stacked_logits
from genloop.engine.engine import Engine
from genloop.engine.scheduling import (
    schedule_decode_batch,
    schedule_prefill_batch,
    schedule_scoring,
    schedule_step,
)
from genloop.engine.sequence import Sequence


def compute_pending(engine: Engine, sequences: Items[Sequence]) -> None:
    """Run the model on each sequence's uncached tokens, to get the next-token logits."""
    while pending := [sequence for sequence in sequences if sequence.prediction is None]:
        take_step(engine, pending)


def next_logits(engine: Engine, sequence: Sequence) -> Logits:
    """Run the model on the tokens not yet in the KV cache, and return the next-token logits."""
    compute_pending(engine, [sequence])
    assert sequence.prediction is not None
    return sequence.prediction.logits()


def all_logits(
    engine: Engine, sequence: Sequence, max_positions: int | None = None
) -> Iterator[Logits]:
    """Run the model on the tokens not yet in the KV cache, and yield the logits at each position.

    Each array has the shape [positions, vocabulary], with at most `max_positions` positions.
    """
    max_positions = max_positions or engine.limits.max_logit_rows
    done = sequence.num_computed
    while done < len(sequence.tokens):
        (result,) = engine.run([schedule_scoring(sequence, engine.limits, max_positions)])
        sequence.commit(result)
        # A step that had to go back further recomputes tokens whose logits are not wanted.
        if result.predictions and result.work.end > done:
            yield stacked_logits(result.predictions[max(done - result.work.start, 0) :])
            done = result.work.end


def take_step(engine: Engine, sequences: Items[Sequence], draft: Items[int] = ()) -> None:
    """Run one model step, which updates the sequences' KV caches and logits but samples nothing.

    `draft` has speculative tokens to verify, and may be given only for a single sequence.
    """
    batch = schedule_decode_batch(sequences, engine.limits)
    unbatched = [one for one in sequences if one not in batch]
    if prompts := schedule_prefill_batch(unbatched, engine.limits):
        batch, sequences = prompts, list(prompts)
    works = [batch.get(one) or schedule_step(one, engine.limits, draft) for one in sequences]
    for sequence, result in zip(sequences, engine.run(works), strict=True):
        sequence.commit(result)
