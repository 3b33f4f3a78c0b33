"""The official client against a real server process on loopback."""

import base64
import io
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pydantic
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from genloop.api.model import runtime_of
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from support import forcing, package, shared_model

NAME, KEY = "edge-split-gqa", "sesame"
HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"max_tokens": 1900, "extra_body": {"ignore_eos": True}}
PARAMETERS = {
    "type": "object",
    "properties": {"x": {"$ref": "#/$defs/x"}},
    "required": ["x"],
    "$defs": {"x": {"enum": [1, 2]}},
}
TOOLS = [{"type": "function", "function": {"name": "move", "parameters": PARAMETERS}}]


@contextmanager
def server(*flags):
    command = [
        "serve",
        "-m",
        package(NAME),
        "--port",
        0,
        "--provider",
        "cpu",
        "--threads",
        1,
        "--api-key",
        KEY,
        *flags,
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "genloop", *map(str, command)], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(
                m[0]
                for line in process.stderr
                if (m := re.search(r"http://127.0.0.1:\d+/v1", line))
            )
            with (
                openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client,
                httpx.Client(trust_env=False) as plain,
            ):
                client.process, client.plain = process, plain
                yield client
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def client():
    with server(
        "--max-body-bytes", 100_000, "--max-prompt-tokens", 500, "--max-batch", 3, "--max-queue", 3
    ) as client:
        yield client


def ask(client, messages=HELLO, **options):
    return client.chat.completions.create(
        model=NAME, messages=messages, **{"max_tokens": 20} | options
    )


def http(client, method, path, key=KEY, **options):
    url = str(client.base_url).removesuffix("/v1/") + path
    return client.plain.request(method, url, headers={"Authorization": f"Bearer {key}"}, **options)


def metric(client, name):
    return float(
        re.search(rf"^genloop_{re.escape(name)} (\S+)", http(client, "GET", "/metrics").text, re.M)[
            1
        ]
    )


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_chat_streamed_and_not(client):
    options = {"temperature": 1.2, "seed": 5}
    expected = shared_model(NAME).generate("hello", max_new_tokens=20, **options)
    reply = ask(client, logprobs=True, top_logprobs=2, **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        expected.text,
        expected.finish_reason,
    )
    assert [len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content] == [2] * len(
        expected.token_ids
    )
    *events, last = ask(client, stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(event.choices[0].delta.content for event in events) == expected.text
    assert (events[0].choices[0].delta.role, events[-1].choices[0].finish_reason) == (
        "assistant",
        expected.finish_reason,
    )
    assert last.usage.completion_tokens == len(expected.token_ids)
    assert last.usage.prompt_tokens_details.cached_tokens == expected.usage.prompt_tokens


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of this route.
def test_completions_with_several_prompts_and_choices(client):
    prompts, model = ["ab", "cd"], shared_model(NAME)
    reply = client.completions.create(
        model=NAME, prompt=prompts, n=2, seed=1, temperature=1, logprobs=1
    )
    expected = [
        model.generate(p, raw=True, max_new_tokens=16, temperature=1, seed=s)
        for p in prompts
        for s in (1, 2)
    ]
    assert [choice.text for choice in reply.choices] == [result.text for result in expected]
    assert len(reply.choices[0].logprobs.tokens) == len(expected[0].token_ids)
    assert (
        client.completions.create(model=NAME, prompt="ab", echo=True, max_tokens=0).choices[0].text
        == "ab"
    )


def test_a_forced_tool_call_and_its_reply(client):
    message = ask(client, tools=TOOLS, tool_choice="required", max_tokens=100).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)["x"] in (1, 2)) == (
        "move",
        True,
    )
    choice = {"type": "function", "function": {"name": "move"}}
    last = list(ask(client, tools=TOOLS, tool_choice=choice, max_tokens=100, stream=True))[
        -1
    ].choices[0]
    assert (last.finish_reason, last.delta.tool_calls[0].function.arguments) == (
        "tool_calls",
        call.function.arguments,
    )
    history = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "moved"}]
    assert ask(client, history, tools=TOOLS).usage.prompt_tokens_details.cached_tokens > 50


def test_the_responses_and_messages_clients_call_a_tool_and_send_its_result(client):
    asking = {"model": NAME, "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    (call,) = client.responses.create(
        input=HELLO, tool_choice="required", parallel_tool_calls=False, **asking
    ).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "moved"}
    reply = client.responses.create(input=[*HELLO, call, result], max_output_tokens=4, **asking)
    assert reply.usage.input_tokens_details.cached_tokens > 50

    asking = {"model": NAME, "tools": [{"name": "move", "input_schema": PARAMETERS}]}
    url, choice = str(client.base_url).removesuffix("/v1/"), {"type": "tool", "name": "move"}
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as other:
        (use,) = other.messages.create(
            messages=HELLO, tool_choice=choice, max_tokens=100, **asking
        ).content
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "moved"}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        answer = other.messages.create(messages=HELLO + turns, max_tokens=4, **asking)
    assert (use.input, answer.content[0].text) == (json.loads(call.arguments), reply.output_text)


def test_no_call_is_read_when_the_client_forbids_calls():
    body = {"messages": HELLO, "tools": TOOLS}
    model, text = shared_model(NAME), "<|tool_call>call:move{x:1}<tool_call|>"
    for choice, count in (("auto", 1), ("none", 0)):
        script = forcing(model.encode(text, raw=True)[1:])
        with TestClient(make_app(model, ServerSettings(NAME, options=script))) as client:
            reply = client.post("/v1/chat/completions", json=body | {"tool_choice": choice})
        assert len(reply.json()["choices"][0]["message"].get("tool_calls") or ()) == count


def test_one_call_with_a_format_and_a_continued_answer():
    model, call = shared_model(NAME), "<|tool_call>call:move{x:1}<tool_call|>"
    script = forcing(model.encode(call * 2, raw=True)[1:])
    body = {"messages": HELLO, "tools": TOOLS, "parallel_tool_calls": False}
    body |= {"response_format": {"type": "json_object"}}
    with TestClient(make_app(model, ServerSettings(NAME, options=script))) as client:
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "tool_calls")
    begun, going_on = (
        [*HELLO, {"role": "assistant", "content": "It"}],
        {"continue_final_message": True},
    )
    with TestClient(make_app(model, ServerSettings(NAME))) as client:
        reply = client.post(
            "/v1/chat/completions", json={"messages": begun, "max_tokens": 1} | going_on
        )
    assert (
        reply.json()["usage"]["prompt_tokens"]
        == len(model.encode(begun, **going_on))
        < len(model.encode(begun))
    )


def test_a_fault_in_the_scheduler_fails_its_requests_and_not_later_ones(monkeypatch):
    model, body = shared_model(NAME), {"messages": HELLO, "max_tokens": 2}
    with TestClient(make_app(model, ServerSettings(NAME))) as client:
        with monkeypatch.context() as patch:
            patch.setattr(runtime_of(model).scheduler, "run_until", lambda is_done: 1 / 0)
            assert client.post("/v1/chat/completions", json=body).status_code == 500
        assert client.post("/v1/chat/completions", json=body).status_code == 200


def test_reasoning_comes_apart_from_the_answer(client):
    grammar = 'start: <[100]> "thought\\nadd" <[101]> "7"'
    message = ask(client, max_tokens=50, extra_body={"grammar": grammar}).choices[0].message
    assert (message.reasoning, message.content) == ("add", "7")


def test_a_json_schema(client):
    class Answer(pydantic.BaseModel):
        sure: bool

    reply = client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)


def test_images_come_only_as_data_urls(client, tmp_path):
    (picture := Image.new("RGB", (60, 20), "blue")).save(data := io.BytesIO(), "PNG")
    picture.save(path := tmp_path / "real.png")

    def about(url):
        return ask(
            client,
            [
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": url}},
                        {"type": "text", "text": "what?"},
                    ],
                }
            ],
        )

    reply = about("data:image/png;base64," + base64.b64encode(data.getvalue()).decode())
    assert (
        reply.choices[0].message.content
        == shared_model(NAME).generate("what?", images=[picture], max_new_tokens=20).text
    )
    for url in (str(path), path.as_uri(), f"{client.base_url}models"):
        with pytest.raises(openai.BadRequestError, match="must be a data: URL"):
            about(url)


def test_errors_have_openais_form(client):
    with pytest.raises(openai.BadRequestError, match="temperature must be"):
        ask(client, temperature=-1, stream=True)
    with pytest.raises(openai.BadRequestError, match="the limit is 500") as raised:
        ask(client, [{"role": "user", "content": "word " * 900}])
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert [model.id for model in client.models.list()] == [NAME]
    assert http(client, "GET", "/health", key="none").json() == {"status": "ok"}
    for status, path, body in (
        (404, "/nowhere", b""),
        (413, "/v1/completions", b" " * 100_001),
        (400, "/v1/completions", b"{"),
    ):
        response = http(client, "POST", path, content=body)
        assert (response.status_code, set(response.json()["error"])) == (
            status,
            {"message", "type", "param", "code"},
        )


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_no_value_of_any_field_is_a_server_error(client, path):
    fields = """messages prompt n stream stream_options tools tool_choice response_format logprobs
        top_logprobs max_tokens seed stop logit_bias regex grammar chat_template_kwargs echo"""
    values = [
        [],
        [[]],
        [{}],
        {"type": []},
        {"function": []},
        [{"role": []}],
        "\ud800",
        -1,
        1e400,
        10**30,
        True,
    ]
    for field in fields.split():
        for value in values:
            body = {"messages": HELLO, "prompt": "hi", "max_tokens": 1, field: value}
            assert http(client, "POST", path, content=json.dumps(body)).status_code in (200, 400), (
                body
            )


def test_concurrent_answers_are_not_mixed(client):
    expected = [shared_model(NAME).generate(f"n{i}", max_new_tokens=30).text for i in range(12)]
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(
            lambda i: ask(client, [{"role": "user", "content": f"n{i}"}], max_tokens=30), range(12)
        )
        assert [reply.choices[0].message.content for reply in replies] == expected


def test_a_full_queue_refuses_and_leaving_frees_the_cache(client):
    stream = ask(client, stream=True, n=6, **ENDLESS)
    with pytest.raises(openai.RateLimitError):
        ask(client)
    assert metric(client, "active_cache_bytes") > 0
    stream.close()
    with pytest.raises(openai.APITimeoutError):
        wait_until(lambda: metric(client, "requests_running") == 0)
        ask(client, timeout=0.2, **ENDLESS)
    wait_until(
        lambda: metric(client, "requests_running") == metric(client, "active_cache_bytes") == 0
    )
    wait_until(lambda: metric(client, 'answers_total{finish_reason="cancelled"}') == 7)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle")
def test_sigterm_lets_a_running_answer_finish_even_if_nobody_reads_the_log():
    with server() as client:
        for _ in range(200):  # Their lines are more than a pipe holds.
            assert http(client, "GET", "/v1/responses/" + "a" * 99).status_code == 404
        stream = ask(client, stream=True, **ENDLESS | {"max_tokens": 600})
        client.process.send_signal(signal.SIGTERM)
        events = list(stream)
        assert (len(events), events[-1].choices[0].finish_reason) == (600, "length")
        assert client.process.wait(30) in (0, -signal.SIGTERM)
