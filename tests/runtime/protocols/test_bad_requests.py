"""Whatever value a client puts anywhere in a request, it is answered or told what is wrong."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genloop.server.protocols import completions, messages, responses, tokens

PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}}
HELLO = {"role": "user", "content": [{"type": "text", "text": "hello"}]}
CHAT = {"messages": [HELLO], "max_tokens": 1, "structured_outputs": {"choice": ["a"]}}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hello"}]},
        {"type": "reasoning", "summary": [{"text": "hm"}]},
        {"type": "function_call", "call_id": "a", "name": "move", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "done"},
    ],
    "tools": [{"type": "function", "name": "move", "parameters": PARAMETERS}],
    "tool_choice": {"type": "function", "name": "move"},
    "text": {"format": {"type": "json_schema", "schema": PARAMETERS}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "max_output_tokens": 1,
}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "genloop:aG0="}
CALL = {"type": "tool_use", "id": "a", "name": "move", "input": {}}
MESSAGE = {
    "messages": [
        HELLO,
        {"role": "assistant", "content": [THOUGHT, CALL]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
    ],
    "tools": [{"name": "move", "input_schema": PARAMETERS, "input_examples": [{"x": 1}]}],
    "tool_choice": {"type": "tool", "name": "move"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": PARAMETERS}},
    "max_tokens": 1,
}
SCORING = {"prompt": [[5, 6], "ab"], "echo": True, "logprobs": 1, "max_tokens": 1}
ROUTES = {
    "/v1/chat/completions": (CHAT, completions.ChatRequest),
    "/v1/completions": (SCORING, completions.CompletionRequest),
    "/v1/responses": (RESPONSE, responses.ResponseRequest),
    "/v1/messages": (MESSAGE, messages.MessageRequest),
    "/tokenize": ({"messages": [HELLO]}, tokens.TokenizeChatRequest),
    "/detokenize": ({"tokens": [5]}, tokens.DetokenizeRequest),
}
VALUES = [[], [[]], [{}], {}, {"type": []}, "", "é", "\ud800", -1, 0, 0.5, 1e400, True]


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in inner:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


@pytest.mark.logs_warnings
@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=40)
@given(data=st.data())
def test_no_value_in_any_place_is_a_server_error(server, http, route, data):
    example, kind = ROUTES[route]
    *way, last = data.draw(st.sampled_from([*places(example), *((n,) for n in kind.model_fields)]))
    body = holder = json.loads(json.dumps(example))
    for key in way:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from(VALUES))
    reply = http.post(route, content=json.dumps(body))
    assert reply.status_code in (200, 400), reply.text


@pytest.mark.parametrize(
    ("route", "fields", "place"),
    [
        ("/v1/responses", {"tools": [{"type": "function", "function": {}}]}, "tools[0].name"),
        ("/v1/messages", {"tools": [{"name": "move"}]}, "tools[0].input_schema"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": 1}]}]},
            "input[0].content[0].image_url",
        ),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]},
            "messages[0].content[0].text",
        ),
    ],
)
def test_an_error_names_the_place_as_the_request_has_it(server, http, route, fields, place):
    reply = http.post(route, json=ROUTES[route][0] | fields)
    assert reply.json()["error"]["message"].startswith(f"{place} is ")
