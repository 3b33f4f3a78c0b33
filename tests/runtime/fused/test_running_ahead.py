"""Steps and drafts that the device starts by itself change no answer."""

from itertools import count, cycle
from unittest.mock import patch

import numpy as np
import pytest

import assistants
import fusing
from genloop.api.model import runtime_of
from genloop.api.streams import read_to_end
from genloop.decoder.floats import as_float32
from genloop.engine.direct import compute_pending, next_logits
from genloop.engine.sequence import Sequence
from genloop.scheduler.generation import Generation
from genloop.speculation.policy import DraftPolicy
from support import counting_tokens, interrupt_at, random_tokens, sequence_of

SAMPLING = {"temperature": 1, "top_k": 8, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 5}


def plain(model, prompt, **options):
    """Return the tokens of an answer in which nothing runs ahead and nothing is drafted."""
    with patch.object(Generation, "gpu_sampling_params", lambda *_: None):
        return model.generate(prompt, **options | {"speculate": False}).token_ids


@pytest.mark.parametrize(
    ("options", "runs_ahead"),
    [
        ({}, True),
        (SAMPLING, True),
        ({"temperature": 3, "top_k": 100, "top_p": 0.5, "min_p": 0.6, "seed": 1}, True),
        ({"presence_penalty": 0.5, "frequency_penalty": 0.3}, True),
        ({"logprobs": 1}, True),
        ({"temperature": 1, "top_k": 0, "seed": 1}, False),
        ({"logit_bias": {200: 5}}, False),
        ({"logits_processors": [lambda tokens, logits: logits]}, False),
    ],
)
def test_an_answer_is_the_same_through_window_moves_and_growth(small, options, runs_ahead):
    options = {"max_new_tokens": 60, "ignore_eos": True, "temperature": 0} | options
    with fusing.recording_claims() as claims:
        tokens = small.generate(random_tokens(10), **options).token_ids
    assert tokens == plain(small, random_tokens(10), **options)
    assert all(claims)
    assert len(claims) > 40 if runs_ahead else not claims


@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLING], ids=["greedy", "sampled"])
def test_a_batch_runs_ahead_while_its_answers_end_one_by_one(small, options):
    options = options | {"ignore_eos": True}
    prompts = {length: random_tokens(length, length) for length in (3, 7, 8)}
    with fusing.recording_claims() as claims:
        streams = [
            small.stream(prompt, max_new_tokens=4 * length, **options)
            for length, prompt in prompts.items()
        ]
        answers = [read_to_end(stream).token_ids for stream in streams]
    for (length, prompt), answer in zip(prompts.items(), answers, strict=True):
        assert answer == plain(small, prompt, max_new_tokens=4 * length, **options)
    assert all(claims)
    assert len(claims) > 20  # The longest answer is alone for only four of its 32 tokens.


def test_a_step_that_began_with_a_wrong_guess_is_forgotten(small):
    options, real_params = (
        {"max_new_tokens": 20, "ignore_eos": True, **SAMPLING},
        Generation.gpu_sampling_params,
    )

    def misled(*arguments):
        return (found := real_params(*arguments)) and found._replace(uniforms=0.5)

    with (
        fusing.recording_claims() as claims,
        patch.object(Generation, "gpu_sampling_params", misled),
    ):
        tokens = small.generate([200], **options).token_ids
    assert tokens == plain(small, [200], **options)
    assert claims.count(False) > 5


def test_whatever_comes_between_two_steps_of_an_answer(small):
    options = {"max_new_tokens": 40, "ignore_eos": True, **SAMPLING}
    stream, generator = small.stream([200], **options), small.generator()
    others = [
        lambda: generator.append([201, 202]),
        lambda: (generator.step(), generator.logits()),
        lambda: small.generate([203], max_new_tokens=5),
        lambda: small.score([204, 205, 206]),
        generator.close,
    ]
    for other in others:
        for _ in range(5):
            next(stream)
        other()
    list(stream)
    assert stream.result.token_ids == plain(small, [200], **options)


def test_an_answer_that_is_left_early_leaves_a_true_prefix(device, checkpoint, small):
    options = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0}
    with fusing.load(device, checkpoint("mistral"), precision="int4") as model:
        with model.stream([200], **options) as stream:
            tokens = [next(stream).token_ids[0] for _ in range(10)]
        for following in (tokens, [*tokens[:-1], 300]):
            result = model.generate([200, *following], **options)
            assert result.usage.cached_tokens == 10
            assert result.token_ids == plain(small, [200, *following], **options)


def test_ctrl_c_at_any_line_leaves_another_callers_seeded_answer_whole(small):
    options = {"max_new_tokens": 5, "ignore_eos": True, **SAMPLING}
    expected, scheduler = plain(small, [200], **options), runtime_of(small).scheduler
    for line_number in count():
        stream = small.stream([200], **options)
        for _ in range(2):
            next(stream)
        was_interrupted = interrupt_at(line_number, scheduler._step, "genloop.decoder.fused")
        list(stream)
        assert stream.result.token_ids == expected
        if not was_interrupted:
            break
    assert line_number > 50


def test_an_assistant_drafts_as_its_checkpoint_does(pair):
    """Drafts are compared up to past the window. Rounding may change a near tie, and the rest."""
    model, assistant, target = pair
    reference, agreed = assistants.Reference(assistant, target), []
    with model.generator(speculate=False) as generator:
        generator.append(random_tokens(10))
        sequence = sequence_of(generator)
        for token in random_tokens(12, seed=1):
            generator.logits()
            sequence.append(token)
            hidden, caches = as_float32(sequence.last_hidden), reference.caches(model, sequence)
            for draft in assistants.propose(model, sequence, 3):
                token, hidden, _ = reference.step(token, hidden, len(sequence.tokens) - 1, caches)
                agreed.append(draft == token)
                if draft != token:
                    break
    assert len(agreed) > 30
    assert np.mean(agreed) > 0.9


@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLING], ids=["greedy", "sampled"])
def test_drafts_that_are_made_within_steps_or_ahead_of_them_are_the_same(pair, options):
    model, options = pair[0], {"max_new_tokens": 14, "ignore_eos": True} | options
    drafts, commit = [], Sequence.commit

    def recorded(sequence, result):
        drafts.append(list(result.work.draft))
        commit(sequence, result)

    def answer():
        drafts.clear()
        with assistants.always_drafting(), patch.object(Sequence, "commit", recorded):
            lengths = cycle([3, 1, 2, 9, 2])
            DraftPolicy.best_length = lambda _, __, longest: min(next(lengths), longest)
            return model.generate(random_tokens(8), **options).token_ids, list(drafts)

    with fusing.recording_claims() as claims:
        tokens, ahead = answer()
    assert tokens == plain(model, random_tokens(8), **options)
    assert sum(claims) > 3
    assert all(claims)
    with patch.object(type(runtime_of(model).drafter), "drafts_in_step", False):
        assert answer() == (tokens, ahead)


def test_the_next_draft_starts_after_the_tokens_that_were_accepted(pair):
    model, prompt = pair[0], random_tokens(8)
    options = {"max_new_tokens": 10, "ignore_eos": True, "temperature": 0}
    expected, runner = plain(model, prompt, **options), runtime_of(model).decoder.fused
    submit = runner._submit

    def with_a_right_draft(tokens):
        if len(tokens) == 3 and tokens[1].id < 0:
            tokens[1] = tokens[1]._replace(id=expected[tokens[1].position - len(prompt)])
        return submit(tokens)

    with (
        fusing.recording_claims() as claims,
        assistants.always_drafting(2),
        patch.object(runner, "_submit", with_a_right_draft),
    ):
        result = model.generate(prompt, **options)
    assert result.token_ids == expected
    assert result.usage.accepted_tokens >= 3
    assert claims[:2] == [True, True]


def test_a_batch_of_many_passes_gives_each_answer_its_own_tokens(small):
    prompts = [random_tokens(1, seed) * 2 for seed in range(41)]
    sequences = [fusing.computed(small, prompt) for prompt in prompts]
    for sequence in sequences:
        sequence.append(7)
    compute_pending(runtime_of(small).engine, sequences)
    for prompt, sequence in list(zip(prompts, sequences, strict=True))[::20]:
        alone = fusing.computed(small, [*prompt, 7]).prediction
        assert np.array_equal(sequence.prediction.logits(), alone.logits())
        assert np.array_equal(sequence.prediction.candidates.ids, alone.candidates.ids)


def test_an_answer_that_lost_its_cache_is_recomputed_to_the_last_bit(small):
    sequence, engine = fusing.computed(small, random_tokens(5)), runtime_of(small).engine
    for token in random_tokens(20, 1):
        sequence.append(token)
        logits = next_logits(engine, sequence)
    engine.release(sequence)
    sequence.forget_predictions()
    with counting_tokens(small) as steps:
        assert np.array_equal(next_logits(engine, sequence), logits)
    assert steps == [5, 16, 4]
