"""A stream sends heartbeats, in its protocol's own events, while there is nothing else to send."""

import threading
import time

import pytest

import genloop
from genloop.api.model import runtime_of

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {"type": "object"}
# For each route: a request with a tool, and what shows that an event is a heartbeat.
ROUTES = {
    "/v1/chat/completions": ({"messages": HELLO, "tools": [{"name": "say"}]}, '"content": ""'),
    "/v1/completions": ({"prompt": "hello", "max_tokens": 99}, '"text": ""'),
    "/v1/responses": (
        {"input": HELLO, "tools": [{"type": "function", "name": "say"}]},
        '"type": "response.in_progress"',
    ),
    "/v1/messages": (
        {"messages": HELLO, "tools": [{"name": "say", "input_schema": SCHEMA}], "max_tokens": 99},
        '"type": "ping"',
    ),
}


@pytest.fixture
def hurried(server):
    """The server sends a heartbeat every 20 ms."""
    usual = server.settings.heartbeat_interval
    object.__setattr__(server.settings, "heartbeat_interval", 0.02)
    yield server
    object.__setattr__(server.settings, "heartbeat_interval", usual)


def hold_up(monkeypatch, owner, name, error=None):
    """Make a method wait until the event that this returns is set."""
    method, may_go = getattr(owner, name), threading.Event()

    def held(*arguments, **options):
        assert may_go.wait(60)
        if error:
            raise error
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, held)
    return may_go


def lines_of(http, route, may_go):
    """Return a stream's data lines. Set `may_go` only once three heartbeats have come."""
    body, heartbeat = ROUTES[route]
    lines = []
    try:
        with http.stream("POST", route, json=body | {"stream": True}) as reply:
            assert reply.status_code == 200
            for line in reply.iter_lines():
                lines += [line] if line.startswith("data:") else []
                if sum(heartbeat in line for line in lines) >= 3:
                    may_go.set()
    finally:
        may_go.set()
    return lines


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("part", "method"), [("prompt_encoder", "encode"), ("engine", "run")])
def test_while_a_prompt_is_encoded_or_computed(hurried, http, monkeypatch, route, part, method):
    hurried.says("Done")
    may_go = hold_up(monkeypatch, getattr(runtime_of(hurried.model), part), method)
    last = lines_of(http, route, may_go)[-1]
    assert any(end in last for end in ("[DONE]", "response.completed", "message_stop"))


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages", "/v1/chat/completions"])
def test_while_a_call_is_written(hurried, http, monkeypatch, route):
    hurried.says(f'Now.<|tool_call>call:say{{text:<|"|>{"la" * 15}<|"|>}}<tool_call|>')
    engine = runtime_of(hurried.model).engine
    monkeypatch.setattr(engine, "run", lambda works, run=engine.run: time.sleep(0.01) or run(works))
    lines = lines_of(http, route, threading.Event())
    first = next(i for i, line in enumerate(lines) if '."' in line and "delta" in line)
    last = next(i for i, line in enumerate(lines) if "lala" in line)
    assert sum(ROUTES[route][1] in line for line in lines[first:last]) >= 3


def test_headers_come_at_once_and_not_with_the_first_heartbeat(server, http, monkeypatch):
    may_go = hold_up(monkeypatch, runtime_of(server.model).engine, "run")
    server.says(".")
    started, body = time.monotonic(), ROUTES["/v1/messages"][0] | {"stream": True}
    with http.stream("POST", "/v1/messages", json=body) as reply:
        waited = time.monotonic() - started
        may_go.set()
        assert "message_stop" in reply.read().decode()
    assert waited < server.settings.heartbeat_interval < 10


def test_an_error_after_the_first_heartbeat_is_an_event(hurried, http, monkeypatch):
    error = genloop.TooLongError("It is long.")
    may_go = hold_up(monkeypatch, runtime_of(hurried.model).prompt_encoder, "encode", error)
    assert "prompt is too long: It is long." in lines_of(http, "/v1/messages", may_go)[-1]


def test_the_clients_helpers_make_nothing_of_heartbeats(
    hurried, openai_client, anthropic_client, monkeypatch
):
    engine = runtime_of(hurried.model).engine
    monkeypatch.setattr(engine, "run", lambda works, run=engine.run: time.sleep(0.07) or run(works))
    asking = {"model": "any", "messages": HELLO, "max_tokens": 9}
    hurried.says("Done")
    with openai_client.chat.completions.stream(**asking) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", "Done")
    hurried.says("Done")
    with anthropic_client.messages.stream(**asking) as stream:
        assert stream.get_final_text() == "Done"
    hurried.says("Done")
    with openai_client.responses.stream(model="any", input="hello") as stream:
        numbers = [event.sequence_number for event in stream]
        assert stream.get_final_response().output_text == "Done"
    assert numbers == list(range(len(numbers)))
