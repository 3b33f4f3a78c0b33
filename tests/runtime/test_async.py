"""The async interface, and timeouts."""

import asyncio
import gc
import json
import threading
import time
import weakref

import pytest

import genloop
from genloop.api.model import runtime_of
from genloop.api.streams import MAX_UNREAD_CHUNKS, aread_to_end
from genloop.jobs import lines
from genloop.scheduler import request as requests
from support import fresh_model, package, shared_model

NAME = "edge-split-gqa"
ENDLESS = {"ignore_eos": True, "max_new_tokens": 1900}


@pytest.fixture(scope="module")
def model():
    """A model that keeps no prefixes, so that all of its cache belongs to answers in progress."""
    return shared_model(NAME, prefix_cache_bytes=0)


@pytest.fixture
def made(model, monkeypatch):
    """The requests that the test makes. None may hold a cache once the test is over."""
    scheduler, submitted = runtime_of(model).scheduler, []
    submit = scheduler.submit
    monkeypatch.setattr(scheduler, "submit", lambda r: (submitted.append(r), submit(r)))
    yield submitted
    assert (scheduler.running, list(scheduler.waiting)) == ([], [])
    assert [r.sequence.cache.stats().nbytes for r in submitted] == [0] * len(submitted)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


def is_stepping(model):
    return runtime_of(model).driver._is_running


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_answers_are_the_synchronous_ones_and_share_steps_with_a_thread(model, monkeypatch):
    options = {"max_new_tokens": MAX_UNREAD_CHUNKS + 9, "ignore_eos": True, "temperature": 1}
    expected = [model.generate(f"n{seed}", seed=seed, **options) for seed in range(3)]
    engine, sizes = runtime_of(model).engine, []
    real_run = engine.run
    monkeypatch.setattr(engine, "run", lambda works: (sizes.append(len(works)), real_run(works))[1])

    async def main():
        async with model.astream("n0", seed=0, **options) as first:
            in_thread = model.stream("n2", seed=2, **options)
            async with model.astream("n1", seed=1, **options) as second:
                chunks = [chunk async for chunk in first]
                await asyncio.gather(asyncio.to_thread(list, in_thread), aread_to_end(second))
        assert "".join(chunk.text for chunk in chunks) == first.result.text
        return [first.result, second.result, in_thread.result]

    assert run(main()) == expected
    assert max(sizes) == 3
    assert run(model.agenerate("n1", seed=1, **options)) == expected[1]  # In another event loop.


def test_neither_the_prompt_nor_a_step_runs_in_the_event_loop(model, monkeypatch):
    prompter, threads = runtime_of(model).prompt_encoder, []
    encode = prompter.encode

    def noting(function):
        return lambda *a, **k: (threads.append(threading.current_thread()), function(*a, **k))[1]

    monkeypatch.setattr(prompter, "encode", noting(encode))
    options = {"max_new_tokens": 1, "logits_processors": [noting(lambda ids, logits: logits)]}
    run(model.agenerate("hello", **options))
    run(model.chat().asend("hello", **options))
    assert len(threads) == 4
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("how", ["agenerate", "reading", "between chunks"])
def test_cancelling_the_task_ends_the_answer(model, made, how):
    stream = model.astream("hello", **ENDLESS)

    async def read():
        if how == "agenerate":
            await model.agenerate("hello", **ENDLESS)
        async for _ in stream:
            if how == "between chunks":
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(read())
        await until(lambda: made and len(made[0].sequence.tokens) > made[0].num_prompt_tokens + 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        if how == "between chunks":
            await until(lambda: made[0].is_finished and not runtime_of(model).scheduler.running)
        assert made[0].result.finish_reason == "cancelled"

    run(main())


@pytest.mark.parametrize("then", ["runs again", "is closed"])
def test_ctrl_c_in_run_until_complete_stops_the_steps(model, made, then):
    loop, is_stopped = asyncio.new_event_loop(), threading.Event()

    def press():
        raise KeyboardInterrupt

    def at_third_token(ids, logits):
        if made[0].generation.num_generated == 2:
            loop.call_soon_threadsafe(press)
            is_stopped.wait(60)
        return logits

    options = ENDLESS | {"max_new_tokens": 50}
    task = loop.create_task(model.agenerate("hi", logits_processors=[at_third_token], **options))
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(task)
    is_stopped.set()
    run(until(lambda: not is_stepping(model)))
    expected = model.generate("hi", **options)  # These steps leave it alone too.
    assert made[0].generation.num_generated == 3
    if then == "runs again":
        assert loop.run_until_complete(asyncio.wait_for(task, 60)) == expected
    loop.close()
    run(model.agenerate("hi", max_new_tokens=1))
    assert len(made[0].result.token_ids) == (50 if then == "runs again" else 3)


def test_an_unread_stream_pauses_and_ends_when_it_is_dropped_or_cancelled(model, made):
    async def main():
        dropped, kept = model.astream("a", **ENDLESS), model.astream("b", **ENDLESS)
        await anext(dropped), await anext(kept)
        await until(lambda: not is_stepping(model))
        assert [len(request.unread) for request in made] == [MAX_UNREAD_CHUNKS] * 2
        del dropped
        await until(lambda: made[0].is_finished)
        await asyncio.to_thread(kept.cancel)
        assert [chunk.finish_reason async for chunk in kept][-1] == "cancelled"

    run(main())


def test_a_task_that_is_cancelled_before_its_prompt_is_ready_starts_nothing(model, made):
    async def main():
        chat = model.chat()
        task = asyncio.create_task(chat.asend("hello", **ENDLESS))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (made, chat.messages) == ([], [])
        await chat.asend("again", max_new_tokens=1)
        assert chat.messages[0]["content"] == "again"

    run(main())


def test_errors_reach_their_own_caller(model, made):
    def broken(ids, logits):
        raise ZeroDivisionError

    async def main():
        with pytest.raises(genloop.ArgumentError, match="temperature"):
            model.astream("hello", temperature=-1)
        return await asyncio.gather(
            model.agenerate([1] * 5000),
            model.agenerate("hello", logits_processors=[broken]),
            anext(model.astream("hello", logits_processors=[broken])),
            model.agenerate("hello", max_new_tokens=5),
            return_exceptions=True,
        )

    kinds = [genloop.TooLongError, ZeroDivisionError, ZeroDivisionError, genloop.Result]
    assert [type(outcome) for outcome in run(main())] == kinds


def test_a_chat_is_the_same_whether_it_is_awaited(model, made):
    awaited, plain = model.chat("Be brief."), model.chat("Be brief.")

    async def main():
        await awaited.asend("one", max_new_tokens=5)
        stream = awaited.astream("two", max_new_tokens=5)
        with pytest.raises(genloop.BusyError):
            await awaited.asend("meanwhile")
        async for _ in stream:
            pass
        with pytest.raises(genloop.TooLongError):
            await awaited.asend("word " * 5000)
        assert awaited.messages == plain.messages
        async for _ in awaited.astream("three", **ENDLESS):
            break
        assert awaited.messages[-1]["content"] == made[-1].result.text
        await awaited.asend("four", max_new_tokens=1)
        assert len(awaited.messages) == 9

    plain.send("one", max_new_tokens=5), plain.send("two", max_new_tokens=5)
    run(main())


def test_closing_the_model_fails_its_answers_and_ends_its_threads():
    before, model = set(threading.enumerate()), fresh_model(NAME)

    async def main():
        task = asyncio.create_task(model.agenerate("hello", **ENDLESS))
        await until(lambda: runtime_of(model).scheduler.running)
        threads = set(threading.enumerate()) - before
        model.close()
        with pytest.raises(genloop.GenloopError, match="closed"):
            await task
        await until(lambda: not any(thread.is_alive() for thread in threads))

    run(main())


def test_a_model_that_was_awaited_is_freed_when_it_is_dropped():
    model = fresh_model(NAME)
    run(model.agenerate("hello", max_new_tokens=2, timeout=100))
    engine = weakref.ref(runtime_of(model).engine)
    del model
    run(until(lambda: (gc.collect(), engine() is None)[1]))


@pytest.fixture
def ticking(monkeypatch):
    """Options under which each token takes 1,000 seconds by the requests' clock."""
    skipped = []

    class Clock:
        perf_counter = staticmethod(lambda: time.perf_counter() + sum(skipped))

    monkeypatch.setattr(requests, "time", Clock)
    monkeypatch.setattr("genloop.runtime.runtime.time", Clock)
    return ENDLESS | {"logits_processors": [lambda ids, logits: (skipped.append(1000), logits)[1]]}


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, options: model.generate("hello", **options),
        lambda model, options: model.generate_batch(["hello"], **options)[0],
        lambda model, options: model.chat().send("hello", **options),
        lambda model, options: run(model.agenerate("hello", **options)),
        lambda model, options: run(model.chat().asend("hello", **options)),
    ],
    ids=["generate", "generate_batch", "send", "agenerate", "asend"],
)
def test_a_timeout_ends_the_answer_with_what_it_has(model, made, ticking, ask):
    result = ask(model, ticking | {"timeout": 2500})
    expected = model.generate("hello", **ENDLESS | {"max_new_tokens": 3})
    assert (result.finish_reason, result.token_ids) == ("timeout", expected.token_ids)


def test_a_timeout_ends_a_stream_that_nobody_reads(model, made):
    async def main():
        async with model.astream("hello", timeout=0.3, **ENDLESS) as stream:
            await until(lambda: stream.result)
            assert [chunk.finish_reason async for chunk in stream][-1] == "timeout"

    run(main())


def test_timeouts_at_their_edges(model, made):
    chat = model.chat()
    assert (chat.send("hello", timeout=0).finish_reason, chat.messages) == ("timeout", [])
    assert model.generate("hello", timeout=1e9, max_new_tokens=2).finish_reason == "length"
    for wrong in (-1, float("nan"), "5", True):
        with pytest.raises(genloop.ArgumentError, match="timeout must be"):
            model.generate("hello", timeout=wrong)
    with pytest.raises(genloop.ArgumentError, match="takes no timeout"):
        model.generator(timeout=5)


def test_a_batch_jobs_line_does_not_spend_its_timeout_in_the_queue(model, ticking, monkeypatch):
    monkeypatch.setattr(runtime_of(model).scheduler, "max_batch", 1)
    items = [lines.InputLine(number, json.dumps({"prompt": "hello"}), "") for number in (1, 2, 3)]
    records = lines.generate_records(items, model, ticking | {"timeout": 1500})
    assert [(r["finish_reason"], len(r["token_ids"])) for r in records] == [("timeout", 2)] * 3


def test_the_flag(cli):
    status, _, notes = cli("generate", "hi", "-m", package(NAME), "--timeout", 0)
    assert (status, "stopped at the time limit" in notes) == (0, True)


def test_one_thread_takes_every_step():
    """The allocator keeps a batch's memory for each thread that has stepped one."""
    model, threads = fresh_model(NAME), set()

    def note(tokens, logits):
        threads.add(threading.current_thread())
        return logits

    async def main():
        for _ in range(10):
            asks = (model.agenerate(p, max_new_tokens=2, logits_processors=[note]) for p in "abcd")
            await asyncio.gather(*asks)

    asyncio.run(main())
    assert len(threads) == 1
