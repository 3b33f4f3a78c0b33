"""Stepping the engine without the scheduler, for callers that own their sequences."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items

from genloop.engine.engine import Engine
from genloop.engine.planning import plan_batch, plan_scoring, plan_step
from genloop.engine.sequence import Sequence
from genloop.sampling.draw import Logits


def compute_pending(
    engine: Engine, sequences: Items[Sequence], propose: Callable[[], Items[int]] = tuple
) -> None:
    """Step until every sequence has its next token's logits. `propose` gives a draft to verify."""
    while pending := [sequence for sequence in sequences if sequence.logits is None]:
        batch = plan_batch(pending, engine.limits)
        works = [batch.get(one) or plan_step(one, engine.limits, propose()) for one in pending]
        for sequence, result in zip(pending, engine.run(works), strict=True):
            sequence.commit(result)


def next_logits(engine: Engine, sequence: Sequence) -> Logits:
    compute_pending(engine, [sequence])
    assert sequence.logits is not None
    return sequence.logits


def all_logits(
    engine: Engine, sequence: Sequence, most_rows: int | None = None
) -> Iterator[Logits]:
    """The logits after each token that is not computed yet, up to `most_rows` at a time."""
    most_rows = most_rows or engine.limits.scored_rows
    done = sequence.num_computed
    while done < len(sequence.tokens):
        (result,) = engine.run([plan_scoring(sequence, engine.limits, most_rows)])
        sequence.commit(result)
        # A step that had to go back further recomputes tokens whose logits are not wanted.
        if result.logits is not None and result.work.end > done:
            yield result.logits[max(done - result.work.start, 0) :]
            done = result.work.end
