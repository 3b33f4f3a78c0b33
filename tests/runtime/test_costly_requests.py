"""Costly work is done once, counted before it is done, and kept away from other answers' steps."""

import base64
import io
import threading

import pytest
from fastapi.testclient import TestClient
from PIL import Image, ImageFile

import genloop
from genloop.api.model import runtime_of
from genloop.sampling import grammars
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from support import shared_model

NAME = "edge-split-gqa"
ENDLESS_TEXT = "((a{1000}){1000}){1000}"
WIDE = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(10_000)}}


def calls_of(monkeypatch, owner, name):
    """Patch a function, and return a list that collects the arguments of each call."""
    function, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), function(*a, **k))[1])
    return calls


def post(path, body):
    return TestClient(make_app(shared_model(NAME), ServerSettings(NAME))).post(path, json=body)


def chat(content, path="/v1/chat/completions", **fields):
    return post(path, {"messages": [{"role": "user", "content": content}]} | fields)


def picture(colour):
    Image.new("RGB", (300, 300), colour).save(data := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    "options",
    [
        {"regex": ENDLESS_TEXT},
        {"grammar": f'start: "b" REST\nREST: /{ENDLESS_TEXT}/'},
        {"json_schema": {"type": "string", "pattern": f"^{ENDLESS_TEXT}$"}},
        {"json_schema": WIDE},
    ],
    ids=["regex", "grammar", "pattern", "properties"],
)
def test_a_costly_grammar_is_refused_before_it_joins_the_batch(options):
    with pytest.raises(genloop.ArgumentError, match="too costly"):
        shared_model(NAME).stream("hello", **options)


def test_a_grammar_that_needs_more_than_the_first_fuel_still_compiles(monkeypatch):
    monkeypatch.setattr(grammars, "_FIRST_FUEL", 1)
    monkeypatch.setattr(grammars, "_FUEL_PER_CHARACTER", 0)
    assert shared_model(NAME).generate("hello", regex="ab{3}c").text == "abbbc"


def test_checking_tools_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(grammars, "MAX_SECONDS_FOR_TOOLS", -1)
    with pytest.raises(genloop.ArgumentError, match="Offer fewer tools"):
        shared_model(NAME).stream("hello", tools=[{"name": "move"}], tool_choice="required")


def test_an_answer_that_waits_for_its_mask_holds_up_nobody_and_is_unchanged(monkeypatch):
    model, plain = shared_model(NAME), {"max_new_tokens": 20, "ignore_eos": True}
    options = {"regex": "[a-z ]{40}", "temperature": 1, "seed": 3, "logprobs": 0}
    expected = model.generate("one", **options), model.generate("two", **plain)
    constrained, may_go_on, mask = model.stream("one", **options), threading.Event(), grammars._mask
    next(constrained), next(constrained)
    monkeypatch.setattr(grammars, "_mask", lambda m: mask(m) if may_go_on.wait(60) else None)
    try:
        assert model.generate("two", **plain).token_ids == expected[1].token_ids
        assert constrained.result is None
    finally:
        may_go_on.set()
    list(constrained)
    assert constrained.result.token_ids == expected[0].token_ids
    assert [entry.logprob for entry in constrained.result.logprobs] == pytest.approx(
        [entry.logprob for entry in expected[0].logprobs], abs=1e-3
    )


def test_the_thread_that_steps_never_uses_a_matcher(monkeypatch):
    """The answers to one request share a lexer, so any use could wait for another's slow mask."""
    threads = []

    def watched(function):
        return lambda *a: (threads.append(threading.current_thread()), function(*a))[1]

    for name in ("_mask", "_advance", "_is_complete"):
        monkeypatch.setattr(grammars, name, watched(getattr(grammars, name)))
    results = shared_model(NAME).generate_batch(["one", "two", "three"], regex="ab{3}c")
    assert [result.text for result in results] == ["abbbc"] * 3
    assert threads and threading.current_thread() not in threads


def test_a_prompt_and_its_grammar_are_prepared_once_for_all_choices(monkeypatch):
    content = [picture("teal")] * 2
    resized = calls_of(monkeypatch, Image.Image, "resize")
    compiled = calls_of(monkeypatch, grammars.GrammarCompiler, "compile")
    reply = chat(content, n=4, max_tokens=1, regex="[ab]+")
    assert (len(reply.json()["choices"]), len(resized), len(compiled)) == (4, 1, 1)
    assert chat(content, max_tokens=1).status_code == 200
    assert len(resized) == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_images_that_cannot_fit_are_refused_from_their_headers(monkeypatch, path):
    content = [{"type": "text", "text": "word " * 400}, *[picture("navy")] * 64]
    decoded = calls_of(monkeypatch, ImageFile.ImageFile, "load")
    reply = chat(content, path)
    assert (reply.json()["error"]["code"], decoded) == ("context_length_exceeded", [])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_a_huge_text_is_refused_from_its_beginning(monkeypatch, path):
    codec = runtime_of(shared_model(NAME)).codec
    monkeypatch.setattr(codec, "_max_tokens", 5000)
    encoded = calls_of(monkeypatch, codec.tokenizer, "encode")
    text = "word " * 40_000
    for reply in chat(text, path), post(path.replace("/chat", ""), {"prompt": text}):
        assert "over 5,000 tokens" in reply.json()["error"]["message"]
    assert max(len(piece) for (piece,) in encoded) < len(text) / 4


def test_ids_are_counted_before_they_are_checked():
    with pytest.raises(genloop.TooLongError):
        shared_model(NAME).generate([-1] * 5000)
