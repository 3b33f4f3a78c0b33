"""How much cache memory a sequence holds, and what is given up when memory is short."""

import logging
import re
import weakref
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genloop
from genloop.api.model import runtime_of
from genloop.decoder.inputs import ForwardBatch
from genloop.decoder.ort.arena import ArenaShrinker
from genloop.server.wire import as_api_error
from genloop_kv import BlockPool, GroupSpec, GroupView, HostMemory, SequenceCache, bytes_needed
from support import (
    LFM2,
    QWEN,
    QWEN_MOBIUS,
    counting_tokens,
    fresh_model,
    intercepting_forward,
    random_tokens,
    shared_model,
)

NAME = "gemma2-oga-gqa"
GREEDY = {"ignore_eos": True, "temperature": 0}


class Meter:
    """Stands in for a pool's memory, and counts the bytes of the buffers that still exist."""

    def __init__(self, pools):
        self.nbytes = self.peak = 0
        self._memory = pools[0].memory
        for pool in pools:
            for spec in (spec for spec in pool.groups if spec.is_recurrent):
                for tensor in spec.tensors:
                    pool.zero_row(tensor)  # A constant, and no part of any cache.
            pool.memory = self

    def __getattr__(self, name):
        return getattr(self._memory, name)

    def allocate(self, *arguments, **options):
        buffer = self._memory.allocate(*arguments, **options)
        self._count(buffer.handle.nbytes)
        weakref.finalize(buffer, self._count, -buffer.handle.nbytes)
        return buffer

    def _count(self, nbytes):
        self.nbytes += nbytes
        self.peak = max(self.peak, self.nbytes)


def needed(name, length, **options):
    return bytes_needed(runtime_of(shared_model(name, **options)).cache_specs, length)


def limited(name, limit, **options):
    model = fresh_model(name, max_cache_bytes=limit, **options)
    runtime = runtime_of(model)
    return model, Meter([runtime.engine.pool, *([runtime.mtp.head.pool] if runtime.mtp else [])])


@contextmanager
def at_most_steps(model, most):
    """Fail the test after so many steps, so that a stall does not hang it."""
    engine, steps = runtime_of(model).engine, iter(range(most))
    run = engine.run
    engine.run = lambda works: run(works) if next(steps, None) is not None else pytest.fail("stall")
    try:
        yield
    finally:
        del engine.run


@pytest.mark.parametrize("name", [NAME, "edge-split-attention"])
def test_a_decoding_sequence_holds_the_same_whatever_the_chunk(name):
    held = set()
    for chunk in (8, 128, 2048):
        with shared_model(name, prefill_chunk=chunk).generator(**GREEDY) as generator:
            generator.append(random_tokens(600))
            held.add(generator.cache.stats().nbytes)
    assert len(held) == 1


def test_only_the_prompt_being_read_has_room_for_a_chunk():
    model = fresh_model(NAME, prefill_chunk=200, prefix_cache_bytes=0)
    pool = runtime_of(model).engine.pool
    meter = Meter([pool])
    model.generate_batch([random_tokens(800, seed) for seed in range(4)], max_new_tokens=1)
    one = (
        bytes_needed(pool.groups, 800)
        + pool.bytes_to_allocate(800, 200)
        - pool.bytes_to_allocate(800)
    )
    assert 4 * pool.bytes_to_allocate(800) < meter.peak <= 3 * pool.bytes_to_allocate(800) + one


def test_a_prompt_that_cannot_fit_is_refused_at_once_with_the_length_that_would():
    model, _ = limited(NAME, needed(NAME, 700))
    running = model.stream(random_tokens(20), max_new_tokens=500, **GREEDY)
    next(running)
    with counting_tokens(model) as steps, pytest.raises(genloop.OutOfMemoryError) as refusal:
        model.generate(random_tokens(2000))
    assert sum(steps) <= 1  # The other answer's token.
    longest = int(re.search(r"which is (\d+) tokens.*max_cache_bytes", str(refusal.value))[1])
    running.close()
    assert longest >= 700
    assert model.generate(random_tokens(longest), max_new_tokens=1, **GREEDY).token_ids
    with pytest.raises(genloop.OutOfMemoryError):
        model.generate(random_tokens(longest + 1), max_new_tokens=1)


def test_an_answer_that_outgrows_the_limit_alone_fails_with_the_length_that_fits():
    model, meter = limited(NAME, limit := needed(NAME, 100))
    with (
        at_most_steps(model, 2000),
        pytest.raises(genloop.OutOfMemoryError, match="max_cache_bytes"),
    ):
        model.generate(random_tokens(100), **GREEDY)
    assert meter.peak <= limit


def test_a_chat_that_trims_keeps_within_the_limit():
    chat = limited(NAME, needed(NAME, 256))[0].chat(trim=True)
    for _ in range(8):
        chat.send("word " * 12, max_new_tokens=4)
    assert chat.dropped_turns > 0


def test_the_server_does_not_invite_a_retry_of_what_cannot_fit():
    with pytest.raises(genloop.OutOfMemoryError) as refusal:
        limited(NAME, needed(NAME, 256))[0].generate(random_tokens(300))
    reply = as_api_error(refusal.value)
    assert (reply.status, reply.code) == (400, "context_length_exceeded")


def test_stored_prefixes_are_freed_before_steps_get_shorter():
    model, meter = limited(NAME, limit := 2 * needed(NAME, 700), prefill_chunk=100)
    stored = random_tokens(500, 1)
    model.generate(stored, max_new_tokens=1)
    assert runtime_of(model).prefixes.nbytes > limit / 4
    with counting_tokens(model) as steps:
        model.generate(random_tokens(1200), max_new_tokens=1)
    assert steps == [100] * 12
    assert model.generate(stored, max_new_tokens=1).usage.cached_tokens == 0
    assert meter.peak <= limit


def test_a_step_that_the_provider_has_no_room_for_gets_shorter():
    model, prompt = fresh_model(NAME, prefill_chunk=200), random_tokens(400)

    def forward_if_short(step, forward):
        if step.tokens.size > 60:
            raise RuntimeError("Failed to allocate memory for requested buffer")
        return forward(step)

    expected = shared_model(NAME).generate(prompt, max_new_tokens=5, **GREEDY).token_ids
    with intercepting_forward(model, forward_if_short):
        assert model.generate(prompt, max_new_tokens=5, **GREEDY).token_ids == expected


def test_the_newest_request_gives_up_its_cache_and_goes_on_later(caplog):
    model, _ = limited(NAME, needed(NAME, 100) + needed(NAME, 100))
    prompts = [random_tokens(100, seed) for seed in range(2)]
    options = {"max_new_tokens": 250, "temperature": 1, "seed": 3, "min_new_tokens": 0}
    options["logit_bias"] = dict.fromkeys(runtime_of(model).stop_ids, -100)
    with caplog.at_level(logging.INFO, "genloop"), at_most_steps(model, 1000):
        results = model.generate_batch(prompts, **options)
    assert caplog.text.count("gives up its cache") == 1
    expected = shared_model(NAME).generate_batch(prompts, **options)
    assert [result.token_ids for result in results] == [own.token_ids for own in expected]
    first, second = (result.timings.decode_tokens_per_s for result in results)
    assert first > second


def test_a_generator_is_saved_and_restored_with_no_room_to_spare(tmp_path):
    model, meter = limited(NAME, limit := needed(NAME, 700))
    with model.generator(**GREEDY) as generator:
        generator.append(random_tokens(700))
        generator.step()
        generator.save(tmp_path / "saved")
        expected = generator.step()
    with counting_tokens(model) as steps, model.restore(tmp_path / "saved") as restored:
        assert restored.step() == expected
    assert (steps, meter.peak <= limit) == ([1], True)


def test_a_stream_that_nobody_reads_keeps_no_request_waiting():
    model, _ = limited(NAME, needed(NAME, 700))
    prompts = [random_tokens(600, seed) for seed in range(2)]
    unread = model.stream(prompts[0], max_new_tokens=90, **GREEDY)
    tokens = next(unread).token_ids
    with at_most_steps(model, 1000):
        later = model.generate(prompts[1], max_new_tokens=90, **GREEDY)
        tokens += [token for chunk in unread for token in chunk.token_ids]
    expected = shared_model(NAME).generate_batch(prompts, max_new_tokens=90, **GREEDY)
    assert [tokens, later.token_ids] == [result.token_ids for result in expected]


@cache
def tight_and_unlimited(name):
    """Return a model with room for 160 tokens, its meter and limit, and one with no limit.

    Their caches grow by few rows at a time, so that even short sequences compete.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GroupSpec, "lookahead_rows", 4)
        patch.setattr("genloop.engine.cache_specs._GROWTH_ROWS", 16)
        options = {"prefill_chunk": 48}
        unlimited = fresh_model(name, **options)
        limit = bytes_needed(runtime_of(unlimited).cache_specs, 160)
        return *limited(name, limit, **options), limit, unlimited


def random_traffic(model, seed):
    """Send the model a random mix of requests, and return the tokens read from each answer."""
    rng, streams, answers = np.random.default_rng(seed), [], []
    start = random_tokens(60, seed)
    for index in range(14):
        prompt = start[: rng.integers(60)] + random_tokens(int(rng.integers(1, 20)), index) * 2
        options = {"max_new_tokens": int(rng.integers(1, 50)), "temperature": index % 2}
        options |= {"seed": index, "top_k": 4, "speculate": [None, False, "ngram"][rng.integers(3)]}
        options["logit_bias"] = dict.fromkeys(runtime_of(model).stop_ids, -100)
        action = rng.choice(["open", "open", "open", "read", "cancel", "batch", "rewind"])
        if action == "open" or (action in ("read", "cancel") and not streams):
            streams.append((model.stream(prompt, **options), []))
            answers.append(streams[-1][1])
        if action in ("open", "read", "cancel"):
            stream, tokens = streams[rng.integers(len(streams))]
            for _, chunk in zip(range(rng.integers(1, 20)), stream, strict=False):
                tokens += chunk.token_ids
            if action == "cancel":
                stream.close()
                streams.remove((stream, tokens))
        elif action == "batch":
            prompts = [random_tokens(int(rng.integers(1, 40)), seed + own) for own in range(5)]
            answers += [result.token_ids for result in model.generate_batch(prompts, **options)]
        else:  # A retry, and a next turn that drops the end of the last one.
            for cut in (0, 0, int(rng.integers(len(prompt)))):
                answers.append(model.generate(prompt[: len(prompt) - cut], **options).token_ids)
    for stream, tokens in streams:
        tokens += [token for chunk in stream for token in chunk.token_ids]
    with model.generator(**GREEDY) as generator:
        generator.append(random_tokens(150, seed))
        for length in sorted(rng.integers(1, 150, 3), reverse=True):
            generator.rewind(int(length))
            answers.append([generator.step() for _ in range(3)])
    return answers


@pytest.mark.parametrize(
    "name",
    [NAME, "edge-split-attention", LFM2, QWEN_MOBIUS, QWEN],
    ids=lambda name: getattr(name, "name", name),
)
@settings(max_examples=5)
@given(st.integers(0, 1 << 20))
def test_any_traffic_keeps_within_the_limit_and_gets_the_same_tokens(name, seed):
    model, meter, limit, unlimited = tight_and_unlimited(name)
    with at_most_steps(model, 5000):
        answers = random_traffic(model, seed)
    assert answers == random_traffic(unlimited, seed)
    assert meter.peak <= limit


def test_the_arena_is_emptied_only_when_a_step_outgrows_it():
    workspace, cache = ArenaShrinker("gpu:0"), SequenceCache(BlockPool([], HostMemory()))

    def empties(start, tokens, length):
        cache.length = start
        step = ForwardBatch([cache], np.zeros((1, tokens)), 1, sequence_length=length)
        with workspace.run_options_for(step, [GroupView(None, 0, 0, 0, start + tokens)]) as options:
            return options is not None

    def long_prompt():
        return [empties(start, 100, 400) for start in range(0, 400, 100)]

    assert [empties(0, tokens, tokens) for tokens in (100, 20, 70)] == [False] * 3
    assert long_prompt() == [False, True, True, False]
    assert long_prompt() == [False] * 4
