"""Prefix reuse, checkpoints, saving and restoring: always a cold run's logits, for less work."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genloop.api.model import runtime_of
from histories import HISTORIES, check_history
from support import (
    GEMMA_PACKAGES,
    HYBRID_PACKAGES,
    WINDOW,
    assert_close,
    cold_logits,
    counting_tokens,
    forcing,
    fresh_model,
    package,
    random_tokens,
    shared_model,
)

NAME, CHUNK = "gemma2-oga-gqa", 8


@pytest.mark.parametrize("name", [*GEMMA_PACKAGES, *HYBRID_PACKAGES], ids=lambda n: package(n).name)
@settings(max_examples=6)
@given(
    st.sampled_from([{}, {}, {"cache_mode": "swap"}, {"rewrite": False}]),
    HISTORIES,
)
def test_any_history_gives_the_logits_of_a_cold_run(tmp_path_factory, name, mode, actions):
    model = shared_model(name, prefill_chunk=CHUNK, **mode)
    check_history(model, name, actions, tmp_path_factory.mktemp("saved") / "state")


def test_reuse_goes_on_after_the_window_has_filled_and_is_reported_truly():
    model, first = fresh_model(NAME, prefill_chunk=CHUNK), random_tokens(5 * WINDOW)
    second = [*first[:-2], 300, 301]
    model.generate(first, max_new_tokens=40, ignore_eos=True)
    with counting_tokens(model) as computed:
        result = model.generate(second, max_new_tokens=1)
    assert (result.usage.cached_tokens, sum(computed)) == (78, 2)
    assert result.token_ids == [cold_logits(NAME, second).argmax()]


def test_a_shared_beginning_is_reused_from_the_third_prompt_at_the_latest():
    model, shared = fresh_model(NAME, prefill_chunk=CHUNK), random_tokens(50)
    usages = [
        model.generate(shared + random_tokens(60, seed), max_new_tokens=2).usage
        for seed in (1, 2, 3, 1)
    ]
    assert [usage.cached_tokens for usage in usages[2:]] == [50, 110]


def test_reuse_can_be_turned_off():
    model = fresh_model(NAME, prefix_cache_bytes=0)
    assert [model.generate("hi", max_new_tokens=2).usage.cached_tokens for _ in range(2)] == [0, 0]
    assert runtime_of(model).prefixes.nbytes == 0


def test_the_least_recently_used_prefix_goes_first():
    model = fresh_model(NAME, prefill_chunk=CHUNK, prefix_cache_bytes=(limit := 300_000))

    def cached(seed):
        usage = model.generate(random_tokens(60, seed), max_new_tokens=1).usage
        assert runtime_of(model).prefixes.nbytes <= limit
        return usage.cached_tokens

    for seed in range(1, 12):
        cached(0), cached(seed)
    assert (cached(0), cached(1)) == (60, 0)


@pytest.mark.parametrize("name", [NAME, "edge-split-attention"])
def test_turns_retries_and_undos_compute_only_what_is_new(name):
    model = fresh_model(name, prefill_chunk=CHUNK)
    chat = model.chat()
    # The template leaves earlier reasoning out, so each turn rewrites the history.
    reply = model.encode(
        "<|channel>thought\n" + "think " * 9 + "<channel|>" + "keep it " * 9, raw=True
    )[1:]

    def send(text):
        with counting_tokens(model) as computed:
            result = chat.send(text, **forcing(reply))
        assert sum(computed) - len(reply) == result.usage.prompt_tokens - result.usage.cached_tokens
        return result.usage

    usages = [send(f"tell me {turn}") for turn in range(8)]
    assert usages[-1].prompt_tokens > 10 * WINDOW
    assert usages[-1].cached_tokens >= usages[-2].prompt_tokens - CHUNK
    del chat.messages[-2:]
    assert send("tell me 7").cached_tokens >= usages[-1].prompt_tokens - CHUNK
    for turns_left in (7, 5):
        del chat.messages[2 * turns_left :]
        before = model.encode([*chat.messages, {"role": "user", "content": "tell"}])
        usage, after = send("other"), model.encode(chat.messages[:-1])
        common = int(np.argmax(np.array(before[: len(after)]) != after[: len(before)]))
        assert usage.cached_tokens >= common - CHUNK


def test_a_deep_rewind_resumes_from_a_checkpoint():
    model = fresh_model(NAME, prefill_chunk=CHUNK)
    generator = model.generator()
    generator.append(random_tokens(600))
    generator.rewind(500)
    with counting_tokens(model) as computed:
        assert_close(generator.logits(), cold_logits(NAME, generator.tokens))
    assert sum(computed) <= 4 * WINDOW


@pytest.mark.parametrize("mode", [{}, {"cache_mode": "swap"}])
@pytest.mark.parametrize("name", [NAME, "edge-split-gqa"])
@pytest.mark.parametrize("length", [24, 100, 101])
def test_requests_that_arrive_together_compute_their_common_prefix_once(name, mode, length):
    model, document = fresh_model(name, prefill_chunk=8, **mode), random_tokens(length)
    chapter = random_tokens(40, 9)  # Which only two of them share.
    prompts = [document + random_tokens(3 + 11 * index, index + 1) for index in range(3)]
    prompts += [document + chapter + [200], document + chapter + [201], [*document, 202]]
    with counting_tokens(model) as computed:
        results = model.generate_batch(prompts, max_new_tokens=1, logprobs=0)
    reused = [result.usage.cached_tokens for result in results]
    assert reused == [0, length, length, length, length + 40, length]
    assert sum(computed) == sum(map(len, prompts)) - sum(reused)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == [cold_logits(name, prompt).argmax()]
        (alone,) = (
            shared_model(name, prefix_cache_bytes=0)
            .generate(prompt, max_new_tokens=1, logprobs=0)
            .logprobs
        )
        assert_close(result.logprobs[0].logprob, alone.logprob)


def test_a_request_that_awaits_a_prefix_holds_up_no_other_and_outlives_its_leader():
    model, document = fresh_model(NAME, prefill_chunk=8), random_tokens(200)
    leader = model.stream([*document, 200], max_new_tokens=1)
    follower = model.stream([*document, 201], max_new_tokens=1)
    model.generate([300, 301], max_new_tokens=2)
    assert follower.prefill_progress[0] == 0 < leader.prefill_progress[0] < 40
    leader.close()
    assert next(follower).token_ids == [cold_logits(NAME, [*document, 201]).argmax()]
