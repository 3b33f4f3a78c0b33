import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.decoder.prediction import Prediction
from genloop.sampling.draw import draw_token, top_k_ids
from genloop.sampling.options import RequestOptions
from genloop.sampling.sampler import Sampler
from support import cold_logits, random_tokens, shared_model

NAME = "gemma2-oga-gqa"
DRAWS = 6000


def frequencies(logits, **options):
    random, chosen = np.random.default_rng(0), RequestOptions(**options)
    drawn = [draw_token(np.array(logits, np.float32), chosen, random) for _ in range(DRAWS)]
    return np.bincount(drawn, minlength=len(logits)) / DRAWS


def reference(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Return each token's probability, found by sorting as transformers does."""
    order = np.argsort(logits)[::-1]
    weights = np.exp(np.array(logits)[order] / temperature)
    weights[top_k or len(logits) :] = 0
    weights[weights.cumsum() - weights >= top_p * weights.sum()] = 0
    weights[weights < min_p * weights[0]] = 0
    return (weights / weights.sum())[np.argsort(order)]


def test_frequencies_with_top_k_and_temperature():
    assert frequencies([4, 3, 2, 1], top_k=3, temperature=0.8) == pytest.approx(
        [0.73, 0.21, 0.06, 0], abs=0.02
    )


@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 6, "top_p": 0.9, "min_p": 0.1}]
)
def test_frequencies_match_a_sorting_sampler(options):
    logits = np.random.default_rng(1).normal(size=12)
    found, expected = (
        frequencies(logits, temperature=1.3, **options),
        reference(logits, 1.3, **options),
    )
    assert found == pytest.approx(expected, abs=0.02)
    assert (found[expected == 0] == 0).all()


@given(st.integers(1, 40_000), st.integers(1, 200), st.integers(0, 99))
def test_best_finds_the_largest_logits(size, count, seed):
    logits = np.random.default_rng(seed).permutation(size).astype(np.float32)
    assert top_k_ids(logits, count).tolist() == sorted(np.argsort(logits)[-count:])


@given(
    st.sampled_from([0, 1, 5, 40]),
    st.sampled_from([0.8, 1, 1.1, 3]),
    st.sampled_from([-0.5, 0, 0.5]),
    st.integers(0, 300),
    st.integers(0, 99),
)
def test_penalising_only_the_likeliest_tokens_draws_the_same_tokens(
    top_k, factor, presence, seen, seed
):
    logits = np.random.default_rng(seed).normal(size=20_011).astype(np.float32)
    prompt = np.argsort(logits)[::-1][:seen].tolist()
    options = {"temperature": 0.9 * (top_k != 1), "top_k": top_k, "top_p": 0.9}
    options |= {"repetition_penalty": factor, "presence_penalty": presence}

    def tokens(**more):
        sampler = Sampler(RequestOptions(**options, **more), prompt, [], None)
        random, drawn = np.random.default_rng(seed), []
        for _ in range(8):
            drawn.append(sampler.sample(Prediction.from_logits(logits), prompt, random))
            sampler.record(drawn[-1])
        return drawn

    # A processor must be shown every logit, penalised.
    assert tokens() == tokens(logits_processors=[lambda ids, scores: scores])


def test_penalties_and_bias():
    options = RequestOptions(
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={4: 9}
    )
    seen = []
    options = RequestOptions(
        **vars(options)
        | {"logits_processors": [lambda ids, logits: seen.append(logits.copy()) or logits]}
    )
    sampler, logits = Sampler(options, [0, 1], [], None), np.float32([4, -4, 6, 2, 1])
    for token in (2, 2, 1):
        sampler.record(token)
    assert (
        sampler.sample(Prediction.from_logits(logits), [0, 1, 2, 2, 1], np.random.default_rng())
        == 4
    )
    assert seen[0].tolist() == [2, -8.75, 2, 2, 10]
    assert logits.tolist() == [4, -4, 6, 2, 1]


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"top_p": float("nan")},
        {"top_p": 1.5},
        {"repetition_penalty": 0},
        {"top_k": 1.5},
        {"seed": -1},
        {"stop": [""]},
        {"ignore_eos": "yes"},
        {"logit_bias": {512: 1}},
        {"logit_bias": {1: float("nan")}},
        {"max_new_tokens": True},
        {"min_new_tokens": 5, "max_new_tokens": 4},
        {"speculate": "tree"},
        {"tools": [{}]},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        shared_model(NAME).generate("hi", **option)


def test_a_misspelt_option_is_an_error():
    with pytest.raises(genloop.ArgumentError, match="Did you mean temperature"):
        shared_model(NAME).generate("hi", temprature=1)


@pytest.mark.parametrize("name", [NAME, "moe-gqa"])  # do_sample false, and top_k 1.
def test_a_given_temperature_takes_effect_and_a_seed_repeats(name):
    def tokens(**options):
        return (
            shared_model(name)
            .generate("hi", max_new_tokens=20, ignore_eos=True, **options)
            .token_ids
        )

    assert tokens() == tokens(temperature=0) == tokens(temperature=2, top_p=0)
    assert (
        tokens()
        != tokens(temperature=2, seed=1)
        == tokens(temperature=2, seed=1)
        != tokens(temperature=2, seed=2)
    )


def test_min_new_tokens_holds_off_a_stop_and_ignore_eos_passes_it():
    model, options = shared_model(NAME), {"logit_bias": {106: 100}, "max_new_tokens": 9}
    assert len(model.generate("hi", min_new_tokens=4, **options).token_ids) == 5
    assert model.generate("hi", ignore_eos=True, **options).token_ids == [106] * 9


def test_a_stop_token_ends_the_answer_but_not_before_min_new_tokens():
    model, options = shared_model(NAME), {"max_new_tokens": 8, "ignore_eos": True, "temperature": 0}
    first = model.generate([200], **options).token_ids[0]
    stopped = model.generate([200], stop_token_ids=[first], **options)
    assert (stopped.token_ids, stopped.finish_reason) == ([first], "stop")
    held = model.generate([200], stop_token_ids=[first], min_new_tokens=3, **options)
    assert first not in held.token_ids[:3]


def test_logprobs_are_the_models_own():
    prompt = random_tokens(20)
    result = shared_model(NAME).generate(
        prompt, max_new_tokens=1, temperature=5, seed=0, logprobs=3
    )
    logits = cold_logits(NAME, prompt).astype(float)
    expected, (entry,) = logits - np.logaddexp.reduce(logits), result.logprobs
    assert entry.logprob == pytest.approx(expected[result.token_ids[0]], abs=1e-3)
    assert [token for token, _ in entry.top] == np.argsort(-expected)[:3].tolist()
    assert [value for _, value in entry.top] == pytest.approx(np.sort(expected)[:-4:-1], abs=1e-3)


@pytest.mark.parametrize(
    ("fill", "message"), [(np.nan, "NaN"), (-np.inf, "No token can be chosen")]
)
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 0}])
def test_logits_with_no_usable_token_are_an_error(fill, message, options):
    with pytest.raises(genloop.GenloopError, match=message):
        shared_model(NAME).generate(
            "hi", logits_processors=[lambda _, x: np.full_like(x, fill)], **options
        )
