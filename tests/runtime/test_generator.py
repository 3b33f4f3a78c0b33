import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import genloop
from genloop.api.model import runtime_of
from support import (
    assert_close,
    cases,
    cold_logits,
    copy_package,
    edit_json,
    forcing,
    fresh_model,
    intercepting_forward,
    package,
    random_tokens,
    shared_model,
)

NAME = "gemma2-oga-gqa"


@pytest.fixture
def model():
    return shared_model(NAME, prefill_chunk=8)


def started(model, count=30, **options):
    generator = model.generator(**options)
    generator.append(random_tokens(count))
    return generator


def test_a_rewind_to_nothing_leaves_no_trace(model):
    generator = started(model, 5)
    generator.rewind(0)
    generator.append(random_tokens(3, seed=1))
    assert_close(generator.logits(), cold_logits(NAME, random_tokens(3, seed=1)))


def test_resampling_after_a_rewind_draws_afresh(model):
    generator, firsts = started(model, temperature=3, top_k=0, seed=0), set()
    for _ in range(6):
        firsts.add(generator.step())
        generator.rewind(30)
    assert len(firsts) > 3


@pytest.mark.parametrize(
    "tokens", [[512], [-1], [1.7], [2**32 + 5], [True], [[1]], [], "ab", None, [7] * 2048]
)
def test_a_refused_append_changes_nothing(model, tokens):
    generator = started(model)
    before = generator.tokens, generator.logits()
    with pytest.raises(ValueError) as raised:
        generator.append(tokens)
    assert isinstance(raised.value, genloop.GenloopError)
    assert generator.tokens == before[0]
    assert (generator.logits() == before[1]).all()


@pytest.mark.parametrize("length", [-1, 31, 2.5, None])
def test_a_refused_rewind_changes_nothing(model, length):
    generator = started(model)
    with pytest.raises(genloop.ArgumentError, match="from 0 to 30"):
        generator.rewind(length)
    assert generator.tokens == random_tokens(30)


def test_finishing_lasts_until_an_append_or_a_rewind(model):
    generator = started(model, max_new_tokens=2)
    for revive in (
        lambda: generator.append([200]),
        lambda: generator.rewind(33),
        lambda: generator.rewind(len(generator.tokens)),
    ):
        generator.step()
        assert generator.finish_reason is None
        generator.step()
        assert generator.finish_reason == "length"
        with pytest.raises(genloop.GenloopError, match="has finished"):
            generator.step()
        revive()
        assert generator.finish_reason is None


def test_every_stop_id_stops_and_is_in_the_ids_but_not_the_text(model):
    for stop_id in (1, 106, 50):
        result = model.generate("x", **forcing([*model.encode("hi", raw=True)[1:], stop_id]))
        assert (result.text, result.token_ids[-1], result.finish_reason) == ("hi", stop_id, "stop")


def test_the_context_ends_with_a_reason(tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    edit_json(
        folder / "genai_config.json", lambda config: config["model"].update(context_length=40)
    )
    model = fresh_model(folder)
    for length, generated in ((37, 3), (40, 0)):
        result = model.generate(random_tokens(length), ignore_eos=True)
        assert (len(result.token_ids), result.finish_reason) == (generated, "length")
    assert started(model, 40).finish_reason == "length"
    with pytest.raises(genloop.ArgumentError, match="41 tokens.*holds 40"):
        model.generate(random_tokens(41))


@pytest.mark.parametrize("prompt", ["", [], np.array([], int)])
def test_an_empty_prompt_is_an_error(model, prompt):
    with pytest.raises(ValueError, match="empty"):
        model.generate(prompt)


def test_paths_and_numpy_values_are_accepted():
    case = cases(NAME)["short"]
    options = {
        "max_new_tokens": np.int64(5),
        "temperature": np.float32(0),
        "threads": np.int32(1),
        "precision": "fp32",
    }
    result = genloop.generate(
        np.array(case["prompt_ids"], np.int32), model=package(NAME), **options
    )
    chunks = genloop.stream(case["prompt_ids"], model=str(package(NAME)), **options)
    assert (
        result.token_ids
        == [t for chunk in chunks for t in chunk.token_ids]
        == case["generated_ids"][:5]
    )


@pytest.mark.parametrize(
    "argument",
    [
        {"cache_mode": "fast"},
        {"provider": "tpu"},
        {"prefill_chunk": 0},
        {"threads": -1},
        {"rewrite": "no"},
        {"precision": "int4"},
    ],
)
def test_a_bad_load_argument_is_named(argument):
    with pytest.raises(genloop.ArgumentError, match=next(iter(argument))):
        fresh_model(NAME, **argument)


def test_prefill_is_chunked_and_asks_for_one_row_of_logits():
    model, shapes = fresh_model(NAME), []

    def recording(step, forward):
        shapes.append((step.tokens.shape[1], step.num_logits))
        return forward(step)

    with intercepting_forward(model, recording):
        started(model, 2000)
    assert max(new for new, _ in shapes) == 128
    assert {rows for _, rows in shapes} == {1}
    assert runtime_of(model).decoder.runner().program.logit_rows == "wanted"


def test_a_stream_joins_to_its_result_and_closing_cancels_it(model):
    options = {
        "max_new_tokens": 40,
        "temperature": 1.5,
        "seed": 4,
        "logprobs": 1,
        "ignore_eos": True,
    }
    chunks, result = list(model.stream("hi", **options)), model.generate("hi", **options)
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [token for chunk in chunks for token in chunk.token_ids] == result.token_ids
    assert [chunk.finish_reason for chunk in chunks] == [None] * 39 + ["length"]
    with model.stream("hi", **options) as stream:
        next(stream), next(stream)
    assert (stream.result.finish_reason, stream.result.token_ids) == (
        "cancelled",
        result.token_ids[:2],
    )
    assert list(stream) == runtime_of(model).scheduler.running == []


def test_scores_are_the_log_probabilities_of_the_next_tokens(model):
    tokens = random_tokens(45)
    score = model.score(tokens)
    for position in (1, 17, 44):
        logits = cold_logits(NAME, tokens[:position]).astype(float)
        expected = logits[tokens[position]] - np.logaddexp.reduce(logits)
        assert score.logprobs[position - 1] == pytest.approx(expected, abs=1e-3)
    assert score.perplexity == pytest.approx(np.exp(-np.mean(score.logprobs)))
    assert model.score("hello there").token_ids == model.encode("hello there", raw=True)


def test_threads_may_share_a_model(model):
    def alone(seed):
        generator = started(model, 20 + seed, temperature=1, seed=seed, ignore_eos=True)
        return [generator.step() for _ in range(30)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(alone, range(4))) == list(map(alone, range(4)))


def test_a_generator_used_from_two_threads_raises(model):
    inside, release = threading.Event(), threading.Event()

    def wait(tokens, logits):
        inside.set()
        release.wait()
        return logits

    generator = started(model, logits_processors=[wait])
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(generator.step)
        inside.wait()
        with pytest.raises(genloop.BusyError):
            generator.step()
        release.set()
    assert generator.tokens[30:] == [first.result()]


def test_a_closed_model_says_so():
    with fresh_model(NAME) as model:
        generator, stream = started(model), model.stream("hi")
    assert generator.cache.stats().nbytes == 0
    for use in (generator.step, lambda: next(stream), lambda: model.generate("hi")):
        with pytest.raises(genloop.GenloopError, match="closed"):
            use()
