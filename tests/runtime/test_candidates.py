"""A graph that gives its likeliest tokens, as CUDA's do, changes no result."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genloop.decoder.ort.outputs import OutputBuffers
from genloop.decoder.prediction import Prediction, StepOutputs
from genloop.providers.device import HOST
from genloop.runtime.loading import LoadOptions
from genloop.sampling.options import RequestOptions
from genloop.sampling.sampler import Sampler
from genloop.verify.verification import verify
from support import assert_close, cold_logits, fresh_model, package, random_tokens, shared_model

NAME = "gemma2-oga-gqa"
PROMPTS = [random_tokens(length, length) for length in (5, 30, 41)]


@pytest.fixture
def with_candidates():
    """Within a test, the CPU's graphs give 32 candidates, in one buffer."""
    plain = HOST.provider
    capabilities = replace(plain.capabilities, num_candidates=32)
    shared_model(NAME), shared_model(NAME, rewrite=False, prefill_chunk=2048)
    object.__setattr__(
        HOST, "provider", replace(plain, capabilities=capabilities, binds_at_offsets=True)
    )
    yield
    object.__setattr__(HOST, "provider", plain)


@pytest.fixture
def full_reads(monkeypatch):
    """A list that grows whenever all the logits are read from a graph that gives candidates."""
    reads, read = [], OutputBuffers._read_logits

    def counted(buffers, kept):
        reads.extend(buffers._small_outputs[:1])
        return read(buffers, kept)

    monkeypatch.setattr(OutputBuffers, "_read_logits", counted)
    return reads


@pytest.mark.parametrize(
    ("options", "needs_all"),
    [
        ({}, False),
        ({"speculate": "ngram"}, False),
        ({"repetition_penalty": 1.2, "frequency_penalty": 0.1}, False),
        (
            {"temperature": 1, "top_k": 8, "top_p": 0.9, "min_p": 0.05, "presence_penalty": 0.2},
            False,
        ),
        ({"temperature": 1, "top_k": 30, "presence_penalty": 9}, True),
        ({"temperature": 1, "top_k": 40}, True),
        ({"temperature": 1, "top_k": 0, "top_p": 0.99}, True),
        ({"repetition_penalty": 0.5}, True),
        ({"logit_bias": {300: 4}}, True),
        ({"logprobs": 2}, True),
        ({"regex": "[a-z ]+"}, True),
    ],
)
def test_answers_are_the_same_and_logits_are_read_only_if_needed(
    with_candidates, full_reads, options, needs_all
):
    options = {"seed": 3, "max_new_tokens": 24, "ignore_eos": True, "raw": True} | options
    expected = [shared_model(NAME).generate(prompt, **options).token_ids for prompt in PROMPTS]
    model = fresh_model(NAME, prefill_chunk=8)
    assert [model.generate(prompt, **options).token_ids for prompt in PROMPTS] == expected
    # The logits after each prompt are always read, to be kept for a request that repeats it.
    assert (len(full_reads) > len(PROMPTS)) == needs_all
    assert [result.token_ids for result in model.generate_batch(PROMPTS, **options)] == expected


def test_logits_that_were_not_read_yet_survive_other_steps(with_candidates):
    model = fresh_model(NAME)
    generators = [model.generator() for _ in PROMPTS]
    for generator, prompt in zip(generators, PROMPTS, strict=True):
        generator.append(prompt)
    for generator, prompt in zip(generators, PROMPTS, strict=True):
        assert_close(generator.logits(), cold_logits(NAME, prompt))
    assert_close(
        np.array(model.score(PROMPTS[2]).logprobs), shared_model(NAME).score(PROMPTS[2]).logprobs
    )


def test_verify_fails_candidates_that_are_not_the_likeliest(with_candidates, monkeypatch):
    assert verify(package(NAME), LoadOptions("cpu", threads=1), None).passes
    right = Prediction.candidates.fget
    wrong = property(lambda p: right(p) and right(p)._replace(ids=right(p).ids[::-1]))
    monkeypatch.setattr(Prediction, "candidates", wrong)
    assert "likeliest" in verify(package(NAME), LoadOptions("cpu", threads=1), None).errors["text"]


def predicted(logits, count, random):
    """Return a prediction with candidates whose ties are in any order, as a device may give."""
    shuffled = random.permutation(len(logits))
    ids = shuffled[np.argsort(-logits[shuffled], kind="stable")][None, :count]
    others = {
        "candidate_ids": ids,
        "candidate_logits": logits[ids],
        "logit_sum": logits.sum(keepdims=True)[None],
    }
    return Prediction(StepOutputs(logits[None], others), 0)


@pytest.mark.parametrize(
    ("value", "is_finite"), [(np.nan, False), (np.inf, False), (-np.inf, True)]
)
def test_one_bad_logit_is_noticed_without_reading_them_all(value, is_finite):
    logits = np.arange(100, dtype=np.float32)
    logits[7] = value
    assert predicted(logits, 8, np.random.default_rng(0)).is_finite == is_finite


@given(
    st.integers(0, 1 << 32),
    st.sampled_from([0.01, 0.5, 2]),
    st.sampled_from([64, 5000]),
    st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.sampled_from([0, 0.7, 2]),
            "top_k": st.integers(0, 20),
            "top_p": st.sampled_from([0, 0.5, 1]),
            "repetition_penalty": st.sampled_from([0.8, 1.3]),
            "presence_penalty": st.sampled_from([0.5, 5]),
        },
    ),
)
def test_a_seed_draws_what_it_draws_from_all_the_logits_ties_included(seed, grain, size, given):
    random, options = np.random.default_rng(seed), RequestOptions(**given)
    logits = (np.round(random.normal(0, 2, size) / grain) * grain).astype(np.float32)
    prompt = np.argsort(-logits)[:12:3].tolist()

    def drawn(prediction, options):
        sampler, stream, tokens = (
            Sampler(options, prompt, (), None),
            np.random.default_rng(seed),
            [],
        )
        for _ in range(10):
            tokens.append(sampler.sample(prediction, [], stream))
            sampler.record(tokens[-1])
        return tokens

    # A processor makes the sampler work on the whole vocabulary.
    whole = drawn(
        Prediction.from_logits(logits), replace(options, logits_processors=[lambda _, x: x])
    )
    assert drawn(predicted(logits, 16, random), options) == whole
    assert drawn(Prediction.from_logits(logits), options) == whole
