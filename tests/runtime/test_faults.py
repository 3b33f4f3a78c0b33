"""Whatever goes wrong in a step, the generator stays correct and the model usable."""

import gc
import subprocess
import sys
import weakref
from itertools import count

import numpy as np
import pytest
from onnx import TensorProto, helper

import genloop
from derived import constant, edited_graph, rename
from genloop.api.model import runtime_of
from genloop.decoder.prediction import Prediction
from genloop.engine import sequence
from genloop.scheduler import prefixes, request, scheduler
from genloop_kv import bytes_needed
from support import (
    assert_close,
    cold_logits,
    copy_package,
    fresh_model,
    intercepting_forward,
    interrupt_at,
    package,
    random_tokens,
)

NAME = "gemma2-oga-gqa"


@pytest.mark.parametrize("mode", [{}, {"cache_mode": "swap"}, {"rewrite": False}])
def test_ctrl_c_at_any_line_leaves_a_generator_correct(mode):
    name = "dense-oga-windowed"
    model = fresh_model(name, prefill_chunk=8, **mode)
    for line_number in count(0, 23):
        generator = model.generator(ignore_eos=True, speculate="ngram")
        generator.append(random_tokens(34))

        def work(generator=generator):
            generator.step(), generator.step()
            generator.append(random_tokens(10, 1))
            generator.rewind(33)
            generator.step()

        was_interrupted = interrupt_at(line_number, work)
        assert_close(generator.logits(), logits := cold_logits(name, generator.tokens))
        assert generator.step() == logits.argmax()
        if not was_interrupted:
            break
    assert line_number > 1000


def test_ctrl_c_at_any_line_leaves_the_model_usable():
    model, prompts = fresh_model(NAME, prefill_chunk=8), [random_tokens(n) for n in (12, 3, 20)]
    expected = [result.token_ids for result in model.generate_batch(prompts, max_new_tokens=4)]
    for line_number in count(0, 131):
        was_interrupted = interrupt_at(
            line_number, lambda: model.generate_batch(prompts, max_new_tokens=4)
        )
        assert [
            result.token_ids for result in model.generate_batch(prompts, max_new_tokens=4)
        ] == expected
        assert runtime_of(model).scheduler.running == []
        if not was_interrupted:
            break
    assert line_number > 1000


def test_ctrl_c_at_any_line_of_scheduling_leaves_only_true_prefixes():
    model, first = fresh_model(NAME), random_tokens(24)
    branch, options = first[:18] + random_tokens(6, 1), {"max_new_tokens": 2, "logprobs": 0}
    expected = model.generate(first, **options).logprobs[0].logprob
    modules = tuple(module.__name__ for module in (scheduler, prefixes, request, sequence))
    for line_number in count():
        runtime_of(model).prefixes.clear()
        model.generate(branch, **options)
        if not interrupt_at(line_number, lambda: model.generate(first, **options), modules):
            break
        model.generate(branch, **options)
        assert_close(model.generate(first, **options).logprobs[0].logprob, expected)
    assert line_number > 200


def test_ctrl_c_in_a_step_taken_for_another_leaves_that_answer_whole():
    model, calls = fresh_model(NAME), count()

    def interrupt_once(_, logits):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return logits

    options = {"max_new_tokens": 12, "ignore_eos": True}
    other = model.stream([200], logits_processors=[interrupt_once], **options)
    with pytest.raises(KeyboardInterrupt):
        model.generate([201], **options)
    list(other)
    assert other.result.token_ids == model.generate([200], **options).token_ids


def test_a_processors_stop_iteration_is_not_the_end_of_the_answer():
    with pytest.raises(RuntimeError, match="StopIteration"):
        fresh_model(NAME).generate("hi", logits_processors=[lambda *_: next(iter(()))])


def test_a_dropped_model_is_freed_without_the_collector():
    model = fresh_model(NAME)
    model.generate("hi", max_new_tokens=2)
    decoder = weakref.ref(runtime_of(model).decoder)
    gc.disable()
    try:
        del model
        assert decoder() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        (RuntimeError("kernel fault"), genloop.ProviderError),
        (RuntimeError("Failed to allocate memory"), genloop.OutOfMemoryError),
    ],
)
def test_a_provider_error_midway_through_an_append_undoes_it(failure, error):
    model = fresh_model(NAME, prefill_chunk=8)
    generator, calls = model.generator(), count()
    generator.append(random_tokens(30))

    def failing(step, forward):
        predictions = forward(step)
        if next(calls) in range(5, 7):  # Where memory is short, a step is tried once more.
            raise failure
        return predictions

    with intercepting_forward(model, failing), pytest.raises(error, match=str(failure)):
        generator.append(random_tokens(80, 1))
    assert generator.tokens == random_tokens(30)
    assert_close(generator.logits(), cold_logits(NAME, generator.tokens))


def test_an_exception_in_a_processor_passes_through_and_changes_nothing():
    fails = iter([True, False])
    generator = fresh_model(NAME).generator(
        logits_processors=[lambda _, logits: {}[logits.fill(0)] if next(fails) else logits]
    )
    generator.append(random_tokens(30))
    with pytest.raises(KeyError):
        generator.step()
    assert generator.step() == cold_logits(NAME, random_tokens(30)).argmax()


def test_a_processor_that_calls_its_own_model_is_refused_not_deadlocked():
    model = fresh_model(NAME)
    with pytest.raises(genloop.BusyError):
        model.generate("hi", logits_processors=[lambda *_: model.generate("again")])
    assert len(model.generate("hi", max_new_tokens=2, ignore_eos=True).token_ids) == 2


def test_an_overflow_is_an_error_for_its_own_request_only(tmp_path):
    """Token 499's embedding passes through float16 as an activation above 65,504."""
    folder = copy_package("moe-gqa", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        embedded = next(node for node in graph.node if node.op_type == "Gather").output[0]
        scales = np.where(np.arange(512) == 499, 1e5, 1).astype(np.float32)[:, None]
        rename(graph, embedded, "scaled")
        next(node for node in graph.node if "scaled" in node.output).output[0] = "plain"
        graph.node.extend(
            [
                helper.make_node(
                    "Gather", [constant(graph, "scales", scales), "input_ids"], ["scale"]
                ),
                helper.make_node("Cast", ["scale"], ["half"], to=TensorProto.FLOAT16),
                helper.make_node("Unsqueeze", ["half", constant(graph, "axis", [0])], ["kept"]),
                helper.make_node("Squeeze", ["kept", "axis"], ["same"]),
                helper.make_node("Cast", ["same"], ["wide"], to=TensorProto.FLOAT),
                helper.make_node("Mul", ["plain", "wide"], ["scaled"]),
            ]
        )
    model, options = fresh_model(folder), {"max_new_tokens": 12, "logit_bias": {499: -100}}
    expected = model.generate([200, 201], **options).token_ids
    good, bad = model.stream([200, 201], **options), model.stream([300], logit_bias={499: 100})
    with pytest.raises(genloop.ProviderError, match="not finite"):
        list(bad)
    assert [token for chunk in good for token in chunk.token_ids] == expected
    assert model.generate([200, 201], **options).token_ids == expected


def test_a_float16_overflow_suggests_a_wider_precision():
    model = fresh_model(package("../families/fp16-edge-gqa"))
    nans = Prediction.from_logits(np.full(512, np.nan, np.float32))
    with (
        intercepting_forward(model, lambda step, forward: [nans]),
        pytest.raises(genloop.ProviderError, match="float16.*fp32"),
    ):
        model.generate([200])


def test_a_request_waits_for_memory_or_is_refused_up_front(monkeypatch):
    model = fresh_model(NAME, prefix_cache_bytes=0)
    pool = runtime_of(model).engine.pool
    budget = bytes_needed(pool.groups, 700)
    monkeypatch.setattr(pool.memory, "free_bytes", lambda: budget - pool.held_bytes)
    with pytest.raises(genloop.OutOfMemoryError, match="2,000 tokens.* 768 tokens"):
        model.generate(random_tokens(2000))
    results = model.generate_batch(
        [random_tokens(600, seed) for seed in range(3)], max_new_tokens=3, ignore_eos=True
    )
    assert [len(result.token_ids) for result in results] == [3] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_a_short_request_succeeds_under_a_memory_limit():
    script = f"""
import resource, genloop
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
model = genloop.load({str(package(NAME))!r}, provider="cpu", threads=1)
print(model.generate("hi", max_new_tokens=10**9, logit_bias={{1: 100}}).finish_reason)
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "stop\n"
    )
