"""Stepping the engine without the scheduler, for callers that own their sequences."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items

from genloop.decoder.prediction import Logits, stacked_logits
from genloop.engine.engine import Engine
from genloop.engine.scheduling import plan_batch, plan_prompts, plan_scoring, plan_step
from genloop.engine.sequence import Sequence


def compute_pending(
    engine: Engine, sequences: Items[Sequence], propose: Callable[[], Items[int]] = tuple
) -> None:
    """Step until every sequence has a prediction. `propose` gives a draft to verify."""
    while pending := [sequence for sequence in sequences if sequence.prediction is None]:
        _step(engine, pending, propose)


def next_logits(engine: Engine, sequence: Sequence) -> Logits:
    compute_pending(engine, [sequence])
    assert sequence.prediction is not None
    return sequence.prediction.logits()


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
        if result.predictions and result.work.end > done:
            yield stacked_logits(result.predictions[max(done - result.work.start, 0) :])
            done = result.work.end


def _step(engine: Engine, sequences: Items[Sequence], propose: Callable[[], Items[int]]) -> None:
    batch = plan_batch(sequences, engine.limits)
    if prompts := plan_prompts([one for one in sequences if one not in batch], engine.limits):
        batch, sequences = prompts, list(prompts)
    works = [batch.get(one) or plan_step(one, engine.limits, propose()) for one in sequences]
    for sequence, result in zip(sequences, engine.run(works), strict=True):
        sequence.commit(result)
