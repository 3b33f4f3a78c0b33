from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import genloop
from genloop.api.model import runtime_of
from support import (
    GEMMA_PACKAGES,
    HYBRID_PACKAGES,
    PACKAGES,
    cold_logits,
    counting_tokens,
    fresh_model,
    intercepting_forward,
    random_tokens,
    shared_model,
)

NAME = "gemma2-oga-gqa"
PROMPTS = [random_tokens(length, length) for length in (1, 9, 16, 17, 41, 70)]
EACH = [
    {
        "max_new_tokens": 20 + 7 * index,
        "temperature": index % 2,
        "seed": index,
        "repetition_penalty": 1 + index / 9,
    }
    for index in range(len(PROMPTS))
]


def alone(name, prompt, options):
    generator = shared_model(name, rewrite=False).generator(**options)
    generator.append(prompt)
    while not generator.finish_reason:
        generator.step()
    return generator.tokens[len(prompt) :]


@pytest.mark.parametrize("name", PACKAGES)
def test_each_request_of_a_ragged_batch_gives_what_it_gives_alone(name):
    model = fresh_model(name, prefill_chunk=8)
    with counting_tokens(model, by_row=True) as rows:
        results = model.generate_batch(PROMPTS, EACH)
    assert [result.token_ids for result in results] == [
        alone(name, *r) for r in zip(PROMPTS, EACH, strict=True)
    ]
    assert max(rows) >= 4 if name != "llama-optimum" else max(rows) == 1


@pytest.mark.parametrize("name", [NAME, "edge-split-attention", *HYBRID_PACKAGES])
def test_prompts_with_only_their_last_token_left_start_together(name):
    model, start = fresh_model(name), random_tokens(40)
    prompts = [[*start, last] for last in range(200, 204)]
    model.generate(start, max_new_tokens=1)
    with counting_tokens(model, by_row=True) as rows:
        results = model.generate_batch(prompts, max_new_tokens=3, logprobs=0, ignore_eos=True)
    assert rows == [4, 4, 4]
    for prompt, result in zip(prompts, results, strict=True):
        for index, entry in enumerate(result.logprobs):
            logits = cold_logits(name, prompt + result.token_ids[:index])
            expected = logits.max() - np.logaddexp.reduce(logits)
            assert entry.logprob == pytest.approx(expected, abs=1e-3)


def test_requests_beyond_the_batch_wait_and_the_shared_cache_grows():
    model = fresh_model(NAME)
    runtime_of(model).scheduler.max_batch = 3
    prompts, options = (
        [random_tokens(n, n) for n in (250, 5, 230, 9, 30)],
        {"max_new_tokens": 40, "ignore_eos": True},
    )
    with counting_tokens(model, by_row=True) as rows:
        results = model.generate_batch(prompts, **options)
    assert [result.token_ids for result in results] == [
        alone(NAME, prompt, options) for prompt in prompts
    ]
    assert max(rows) == 3


def test_a_long_prefill_does_not_stall_an_answer():
    model = fresh_model(NAME, prefill_chunk=8)
    short = model.stream([200], ignore_eos=True)
    next(short)
    long = model.stream(random_tokens(400), max_new_tokens=1)
    with counting_tokens(model) as computed:
        for _ in range(10):
            next(short)
    assert computed == [8, 1] * 10
    assert long.result is None


def test_streams_that_nobody_reads_stop_costing_time():
    model, options = fresh_model(NAME), {"max_new_tokens": 200, "ignore_eos": True}
    idle, dropped = model.stream([200], **options), model.stream([201], **options)
    next(dropped)
    del dropped
    with counting_tokens(model) as computed:
        model.generate([202], **options)
    assert sum(computed) < 200 + 70
    assert [token for chunk in idle for token in chunk.token_ids] == alone(NAME, [200], options)


def test_calls_from_threads_are_batched_and_one_failure_stays_its_own():
    model = fresh_model(NAME, prefill_chunk=8)

    def explode(tokens, logits):
        return logits if len(tokens) < 12 else 1 / 0

    with ThreadPoolExecutor(7) as pool:
        failing = pool.submit(model.generate, [200], logits_processors=[explode], ignore_eos=True)
        results = pool.map(lambda prompt, options: model.generate(prompt, **options), PROMPTS, EACH)
        assert [result.token_ids for result in results] == [
            alone(NAME, *r) for r in zip(PROMPTS, EACH, strict=True)
        ]
        assert isinstance(failing.exception(), ZeroDivisionError)


def test_a_bad_prompt_in_a_batch_is_named_before_anything_runs():
    with pytest.raises(genloop.ArgumentError, match=r"prompts\[1\]: Token 0 is 999"):
        shared_model(NAME).generate_batch([[5], [999]])


@pytest.mark.logs_warnings
def test_a_batched_step_that_fails_is_logged_once_and_its_requests_go_on(caplog):
    model = fresh_model(NAME)

    def only_alone(step, forward):
        if len(step.caches) > 1:
            raise RuntimeError("no kernel for a batch")
        return forward(step)

    with intercepting_forward(model, only_alone):
        results = model.generate_batch(PROMPTS, EACH)
    assert [result.token_ids for result in results] == [
        alone(NAME, *r) for r in zip(PROMPTS, EACH, strict=True)
    ]
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "no kernel for a batch" in record.message


@pytest.mark.parametrize("name", GEMMA_PACKAGES)
def test_short_prompts_that_arrive_together_are_read_in_one_step(name):
    model = fresh_model(name, prefill_chunk=200)
    prompts = [[2, *random_tokens(length, length)] for length in (30, 41, 17, 36)]
    model.generate([2, 5], max_new_tokens=1)  # They all begin as this does.
    with counting_tokens(model, by_row=True) as rows:
        results = model.generate_batch(prompts, max_new_tokens=3, logprobs=0, ignore_eos=True)
    assert rows == [4, 4, 4, 4]
    for prompt, result in zip(prompts, results, strict=True):
        assert result.usage.cached_tokens == 0
        for index, entry in enumerate(result.logprobs):
            logits = cold_logits(name, prompt + result.token_ids[:index])
            assert entry.logprob == pytest.approx(
                logits.max() - np.logaddexp.reduce(logits), abs=1e-3
            )
