import numpy as np
import pytest

from assistants import always_drafting
from genloop.engine.sequence import Sequence
from genloop.speculation.proposers import NgramProposer
from support import (
    PACKAGES,
    assert_close,
    cases,
    check_case,
    cold_logits,
    counting_tokens,
    fresh_model,
    random_tokens,
    shared_model,
)

NAME = "gemma2-oga-gqa"


@pytest.mark.parametrize("mode", [{}, {"cache_mode": "swap"}, {"rewrite": False}])
@pytest.mark.parametrize("name", PACKAGES)
def test_greedy_output_is_unchanged(name, mode):
    model, case = shared_model(name, prefill_chunk=8, **mode), list(cases(name).values())[1]
    for speculate in ("ngram", shared_model(name), shared_model("dense-oga-windowed")):
        generator = check_case(model, case, speculate=speculate)
        generator.rewind(len(generator.tokens) - 20)
        assert_close(generator.logits(), cold_logits(name, generator.tokens))


def test_good_drafts_save_steps_and_are_reported():
    model, options = fresh_model(NAME), {"max_new_tokens": 200, "ignore_eos": True}
    with counting_tokens(model) as steps:
        usage = model.generate([200], speculate=shared_model(NAME), **options).usage
    assert len(steps) < 25
    assert usage.drafted_tokens == usage.accepted_tokens == 200 - len(steps)
    with counting_tokens(model) as steps:
        usage = model.generate([201], speculate=shared_model("moe-gqa"), **options).usage
    assert usage.drafted_tokens == sum(steps) - len(steps) > usage.accepted_tokens
    assert usage.accepted_tokens == 200 - len(steps)


@pytest.mark.parametrize("read", [0, 1, 10])
def test_an_answer_goes_on_when_its_draft_model_is_closed(read):
    model, draft, prompt = fresh_model(NAME), fresh_model(NAME), random_tokens(9)
    options = {"max_new_tokens": 80, "ignore_eos": True}
    generator = model.generator(speculate=draft, **options)
    with always_drafting():
        stream = model.stream(prompt, speculate=draft, **options)
        chunks = [next(stream) for _ in range(read)]
        draft.close()
        tokens = [token for chunk in (*chunks, *stream) for token in chunk.token_ids]
        generator.append(prompt)
        assert [generator.step() for _ in tokens] == tokens
    assert tokens == shared_model(NAME).generate(prompt, **options).token_ids
    assert (stream.result.usage.drafted_tokens > 0) == (read > 1)


def test_sampled_output_keeps_its_distribution():
    """The second and third tokens, which drafts cover, against their exact joint distribution."""
    prompt, allowed, runs = random_tokens(20), [200, 201, 202], 1500
    options = {
        "temperature": 2,
        "top_k": 0,
        "logit_bias": dict.fromkeys(allowed, 200.0),
        "max_new_tokens": 4,
    }

    def chances(tokens):
        weights = np.exp(cold_logits(NAME, prompt + tokens)[allowed].astype(float) / 2)
        return weights / weights.sum()

    expected = sum(
        p * chances([a])[:, None] * np.array([chances([a, b]) for b in allowed])
        for a, p in zip(allowed, chances([]), strict=True)
    )
    generator, counts = (
        shared_model(NAME).generator(seed=0, speculate="ngram", **options),
        np.zeros((3, 3)),
    )
    generator.append(prompt)
    with pytest.MonkeyPatch.context() as patch, counting_tokens(shared_model(NAME)) as computed:
        patch.setattr(NgramProposer, "propose", lambda self, sequence, count: [201, 200][:count])
        for _ in range(runs):
            _, second, third = (generator.step() - 200 for _ in range(3))
            counts[second, third] += 1
            generator.rewind(len(prompt))
    assert computed.count(3) >= 0.9 * runs  # It drafts only once plain steps are timed.
    # The 99.9th percentile of chi-squared with 8 degrees of freedom.
    assert ((counts - runs * expected) ** 2 / (runs * expected)).sum() < 26.1


def test_a_seed_gives_the_same_tokens_with_and_without_drafts():
    options = {
        "temperature": 0.4,
        "seed": 1,
        "max_new_tokens": 60,
        "repetition_penalty": 1.1,
        "ignore_eos": True,
    }
    plain = shared_model(NAME).generate("hi", **options)
    assert (
        shared_model(NAME).generate("hi", speculate=shared_model(NAME), **options).token_ids
        == plain.token_ids
    )


def test_ngrams_continue_what_was_seen_before():
    def proposed(tokens):
        (sequence := Sequence(cache=None)).extend(tokens)
        return NgramProposer().propose(sequence, 3)

    assert proposed([1, 2, 3, 4, 5, 6, 7, 9, 1, 2, 3, 4]) == [5, 6, 7]
    assert proposed([1, 2, 3, 4, 5]) == []
