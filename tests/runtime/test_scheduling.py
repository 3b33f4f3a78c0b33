"""Scheduling only reads, its steps keep to the limits, and only a sequence writes its state."""

import ast
import copy
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.api.model import runtime_of
from genloop.decoder.inputs import MediaSpan
from genloop.decoder.prediction import Prediction
from genloop.engine.direct import all_logits, compute_pending, next_logits
from genloop.engine.limits import StepLimits
from genloop.engine.scheduling import schedule_decode_batch, schedule_scoring, schedule_step
from genloop.engine.sequence import Sequence
from genloop.engine.step import StepResult
from genloop_kv import (
    BlockPool,
    FullRetention,
    GroupSpec,
    HostMemory,
    SequenceCache,
    TensorSpec,
    WindowRetention,
)
from support import assert_close, cold_logits, fresh_model, random_tokens

NAME = "gemma2-oga-gqa"
IMAGE_TOKENS = 20


def limits_with(chunk=8, **more):
    return StepLimits(10_000, chunk, max(chunk, IMAGE_TOKENS), 4 * chunk, 64, **more)


def new_sequence(limits):
    retentions = FullRetention(), WindowRetention(6, limits.longest_step, margin=2)
    groups = [GroupSpec((TensorSpec("key", 1, 1, "float32"),), kind) for kind in retentions]
    return Sequence(SequenceCache(BlockPool(groups, HostMemory())))


def pretend_to_run(sequence, work):
    """Change the cache and the sequence as the engine would, with no model."""
    count = len(work.tokens) + len(work.draft)
    assert work.cache.rewind(work.start) == work.start
    work.cache.reserve(count + work.padding)
    work.cache.advance(count)
    if work.checkpoint_after:
        work.cache.checkpoint(1 << 20)
    sequence.commit(StepResult(work, [Prediction.from_logits(np.zeros(2))] * work.num_logits))


def state_of(sequence):
    cache = sequence.cache
    own = {name: copy.copy(value) for name, value in vars(sequence).items() if name != "cache"}
    own["hidden"] = sequence.hidden.rows.tolist()
    return own, cache.length, dict(cache.locations), list(cache.checkpoints), cache.stats()


@given(st.data())
def test_scheduled_steps_cover_the_tokens_once_and_keep_images_whole(data):
    limits = limits_with(data.draw(st.integers(1, 30)))
    sequence = new_sequence(limits)
    for _ in range(3):
        sequence.truncate(data.draw(st.integers(0, len(sequence.tokens))))
        first, count = len(sequence.tokens), data.draw(st.integers(1, 90))
        size = data.draw(st.integers(0, min(count, IMAGE_TOKENS)))
        start = first + data.draw(st.integers(0, count - size))
        spans = [MediaSpan("image", start, np.zeros((size, 1)), b"digest!")] if size else []
        sequence.extend(range(first, first + count), spans)
        computed = []
        while sequence.prediction is None:
            before = state_of(sequence)
            schedule_scoring(sequence, limits, 5)
            work = schedule_step(sequence, limits)
            assert state_of(sequence) == before
            assert not any(
                s.start < edge < s.end for s in sequence.media for edge in (work.start, work.end)
            )
            assert len(work.tokens) <= limits.chunk_size or len(work.media[0].features) == len(
                work.tokens
            )
            computed += work.tokens
            pretend_to_run(sequence, work)
        assert computed == sequence.tokens[-len(computed) :]
        assert len(computed) >= count


def decoding(limits, length):
    (sequence := new_sequence(limits)).extend([0] * length)
    while sequence.prediction is None:
        pretend_to_run(sequence, schedule_step(sequence, limits))
    sequence.append(0)
    return sequence


def test_a_far_longer_sequence_is_left_out_of_the_batch():
    limits = limits_with(1024, can_batch=True)
    short = [decoding(limits, length) for length in (5, 9, 30, 40)]
    assert len(schedule_decode_batch([*short, decoding(limits, 2000)], limits)) == 5
    assert list(schedule_decode_batch([decoding(limits, 3000), *short], limits)) == short
    assert schedule_decode_batch(short, limits_with(1024)) == {}


def test_a_prompts_last_token_is_batched_unless_a_checkpoint_is_due_at_it():
    limits = limits_with(8, can_batch=True)
    answer, short, long = (decoding(limits, 5), new_sequence(limits), new_sequence(limits))
    for sequence, length in ((short, 5), (long, 9)):
        sequence.extend([0] * length)
        work = schedule_step(sequence, limits_with(16))
        pretend_to_run(sequence, work._replace(tokens=work.tokens[:-1]))
    assert schedule_step(long, limits).checkpoint_after
    assert set(schedule_decode_batch([answer, short, long], limits)) == {answer, short}


def test_a_draft_ends_with_the_context_and_needs_a_step_that_can_be_undone():
    limits, draft = limits_with(1024), [1, 2, 3, 4]
    assert schedule_step(decoding(limits, 9), limits, draft).draft == draft
    assert schedule_step(decoding(limits, 9_997), limits, draft).draft == [1, 2]
    assert not schedule_step(decoding(limits, 9), limits_with(can_undo_steps=False), draft).draft


def test_work_whose_cache_lost_rows_since_it_was_scheduled_is_not_run():
    engine, tokens = runtime_of(fresh_model(NAME)).engine, random_tokens(30)
    (sequence := engine.new_sequence()).extend(tokens[:-1])
    compute_pending(engine, [sequence])
    sequence.append(tokens[-1])
    work = schedule_step(sequence, engine.limits)
    engine.release(sequence)
    assert engine.run([work]) == [StepResult(work)]
    assert_close(next_logits(engine, sequence), cold_logits(NAME, tokens))


def test_scoring_gives_each_row_once_though_the_cache_is_lost_midway():
    engine, tokens = runtime_of(fresh_model(NAME, prefill_chunk=8)).engine, random_tokens(30)
    (sequence := engine.new_sequence()).extend(tokens)
    steps = all_logits(engine, sequence)
    rows = [next(steps), next(steps)]
    engine.release(sequence)
    rows = np.concatenate([*rows, *steps])
    assert_close(rows, np.stack([cold_logits(NAME, tokens[: at + 1]) for at in range(30)]))


def test_no_other_module_assigns_to_a_sequence():
    state = vars(Sequence(cache=None)).keys()
    writers = {
        path.name
        for path in Path(genloop.__file__).parent.rglob("*.py")
        if path.parent.name not in ("bench", "cli", "fused")  # Other things there have such names.
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in state
        if ast.unparse(node.value) != "self"
    }
    assert writers == {"sequence.py"}


def test_sequences_across_a_rope_threshold_share_no_prefix_even_of_an_image():
    def keys(length):
        sequence = Sequence(new_sequence(limits_with()).cache, rope_thresholds=[8])
        sequence.extend([5] * length, [MediaSpan("image", 0, np.zeros((4, 1)), bytes(range(32)))])
        return sequence.prefix_keys()[:6]

    assert (keys(7) == keys(8)).all()
    assert (keys(8) != keys(9)).all()
