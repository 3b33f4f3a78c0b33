"""Each value that a vendor's client can send is honoured, named as ignored, or needs state."""

import base64
import json
import typing
from collections.abc import Mapping
from types import UnionType

import pytest
import typing_extensions
from anthropic.types.beta import message_create_params as messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats
from openai.types.responses import response_create_params as responses

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.logs_warnings]

HELLO = {"role": "user", "content": "hello"}
SCHEMA = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
ROUTES = {
    "/v1/chat/completions": (
        chats.CompletionCreateParamsNonStreaming,
        {"messages": [HELLO], "tools": [{"type": "function", "function": {"name": "a"}}]},
    ),
    "/v1/completions": (completions.CompletionCreateParamsNonStreaming, {"prompt": "hello"}),
    "/v1/responses": (
        responses.ResponseCreateParamsNonStreaming,
        {"input": [HELLO], "tools": [{"type": "function", "name": "a"}]},
    ),
    "/v1/messages": (
        messages.MessageCreateParamsNonStreaming,
        {"messages": [HELLO], "tools": [{"name": "a", "input_schema": SCHEMA}], "max_tokens": 0},
    ),
}
# The samples' media are not media, and their `allowed_tools` name no tool.
EXCUSES = ("needs stored state", "data: URL", "no audio encoder", "tool_choice")


def samples(kind, name, seen):
    """Return values of a type: the simplest, then one for each choice anywhere inside the type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Literal, typing_extensions.Literal):
        return list(arguments)
    if origin in (typing.Union, UnionType):
        return [value for member in arguments for value in samples(member, name, seen)]
    if typing_extensions.is_typeddict(kind):
        return seen[kind][:1] if kind in seen else objects(kind, seen)
    if kind is object or origin in (dict, Mapping):
        return [SCHEMA if "schema" in name or name == "parameters" else {}]
    if arguments:
        return [[value] for value in samples(arguments[0], name, seen)]
    return {str: ["a"], int: [1], float: [0.5], bool: [False, True]}.get(kind, [])


def objects(kind, seen):
    seen[kind] = []
    hints = typing_extensions.get_type_hints(kind)
    marked = typing_extensions.get_type_hints(kind, include_extras=True)
    values = {name: samples(hint, name, seen) for name, hint in hints.items()}
    required = [name for name, hint in marked.items() if "Required[" in str(hint)[:30]]
    if "image_url" in hints:  # It needs this or a file's id.
        required.append("image_url")
    simplest = {name: values[name][0] for name in required if values[name]}
    changes = ({name: value} for name in values for value in values[name][name in simplest :])
    seen[kind] = [simplest, *(simplest | change for change in changes)]
    return seen[kind]


@pytest.mark.parametrize("route", ROUTES)
def test_no_value_of_the_clients_types_is_refused_for_its_form(http, route):
    kind, plain = ROUTES[route]
    limit = "max_output_tokens" if "input" in plain else "max_tokens"
    answered, refusals, seen = 0, {}, {}
    for name, hint in typing_extensions.get_type_hints(kind).items():
        for value in samples(hint, name, seen):
            if name in ("messages", "input") and isinstance(value, list):
                value = [HELLO, *value, HELLO]
            reply = http.post(route, json=plain | {limit: 0, name: value})
            answered += reply.status_code == 200
            is_excused = reply.status_code == 400 and any(e in reply.text for e in EXCUSES)
            if reply.status_code != 200 and not is_excused:
                refusals[reply.text] = value
    assert refusals == {}
    assert answered > 20


def post(http, route, **fields):
    reply = http.post(route, json=ROUTES[route][1] | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def prompt(server):
    return server.model.decode(server.prompt)


def data_url(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("route", "fields", "ignored"),
    [
        ("/v1/chat/completions", {"web_search_options": {}}, ["web_search_options"]),
        ("/v1/chat/completions", {"functions": [{"name": "b"}]}, ["functions"]),
        (
            "/v1/chat/completions",
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            ["thinking.budget_tokens"],
        ),
        ("/v1/completions", {"suffix": "b", "best_of": 3}, ["best_of", "suffix"]),
        (
            "/v1/responses",
            {"tools": [{"type": "web_search"}], "tool_choice": "required"},
            ["tool_choice", "tools[0].web_search"],
        ),
        (
            "/v1/responses",
            {"input": [HELLO, {"type": "web_search_call", "id": "b"}]},
            ["input[1].web_search_call"],
        ),
        (
            "/v1/responses",
            {"tools": [{"type": "function", "name": "a", "defer_loading": True, "async": False}]},
            ["tools[0].defer_loading"],
        ),
        (
            "/v1/messages",
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            ["tool_choice", "tools[0].web_search_20250305"],
        ),
        (
            "/v1/messages",
            {"thinking": {"type": "adaptive", "display": "updates"}},
            ["thinking.display"],
        ),
        (
            "/v1/messages",
            {"mcp_servers": [{"name": "b"}], "resumption": {"type": "disabled"}},
            ["mcp_servers"],
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(server, http, route, fields, ignored):
    server.says(".")
    assert post(http, route, **fields)["ignored_fields"] == ignored


@pytest.mark.parametrize("content", [b"Tides turn.", b"%PDF-1.7 Tides turn.", b"\xff\xfe"])
def test_a_file_of_text_is_read_and_the_model_is_told_of_any_other(server, http, content):
    file = {"filename": "sea", "file_data": data_url(content)}
    for route, fields, place in (
        (
            "/v1/responses",
            {"input": user({"type": "input_file", **file})},
            "input[0].content[0].input_file",
        ),
        (
            "/v1/chat/completions",
            {"messages": user({"type": "file", "file": file})},
            "messages[0].content[0].file",
        ),
    ):
        server.says(".")
        ignored = post(http, route, **fields).get("ignored_fields")
        if content.startswith(b"Tides"):
            assert ("sea\nTides turn." in prompt(server), ignored) == (True, None)
        else:
            assert ("The file sea was left out" in prompt(server), ignored) == (True, [place])


def test_anthropics_other_blocks_reach_the_model(server, http):
    text = [{"type": "text", "text": "Tides turn."}]
    returned = [
        {"type": "tool_reference", "tool_name": "paint"},
        {"type": "search_result", "title": "Sea", "source": "atlas", "content": text},
        {"type": "document", "source": {"type": "content", "content": "Waves"}},
        {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
    ]
    turns = [
        *user({"type": "compaction", "content": "So far"}),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "b", "name": "a", "input": {}}],
        },
        *user({"type": "tool_result", "tool_use_id": "b", "content": returned}),
    ]
    server.says(".")
    reply = post(http, "/v1/messages", messages=turns, max_tokens=1)
    assert reply["ignored_fields"] == ["messages[2].content[0].content[3].document"]
    assert "So far" in prompt(server)
    assert "tool paint.\nSea\natlas\nTides turn.\nWaves\n[A PDF was left out" in prompt(server)


def test_a_results_clip_that_the_model_cannot_hear_does_not_end_the_task(server, http):
    clip = {"type": "input_audio", "audio_url": data_url(b"RIFF")}
    call = {"type": "function_call", "call_id": "b", "name": "a", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "b", "output": [clip]}
    server.says(".")
    reply = post(http, "/v1/responses", input=[HELLO, call, result])
    assert reply["ignored_fields"] == ["tool_result.audio"]
    assert "A clip was left out" in prompt(server)


def test_a_chat_completion_takes_refusals_and_thinking_as_an_object(server, http):
    turns = [
        HELLO,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        HELLO,
        {"role": "assistant", "content": None, "refusal": "Never."},
        HELLO,
    ]
    for kind in ("enabled", "disabled"):
        server.says(".")
        post(http, "/v1/chat/completions", messages=turns, thinking={"type": kind}, tools=None)
        said = [{"role": "assistant", "content": text} for text in ("No.", "Never.")]
        plain = [HELLO, said[0], HELLO, said[1], HELLO]
        assert server.prompt == server.model.encode(plain, thinking=kind == "enabled")


def test_a_format_with_no_schema_is_any_object(openai_client):
    wanted = {"type": "json_schema", "json_schema": {"name": "a"}}
    chat = openai_client.chat.completions.create(
        model="any", messages=[HELLO], response_format=wanted, max_tokens=1
    )
    text = {"format": {"type": "json_schema", "name": "a"}}
    reply = openai_client.responses.create(model="any", input="hi", text=text, max_output_tokens=1)
    assert chat.choices[0].message.content[0] == reply.output_text[0] == "{"


def test_a_chat_completions_custom_tool(server, openai_client):
    fields = {"model": "any", "tools": [{"type": "custom", "custom": {"name": "run"}}]}
    written = 'run{input:<|"|>ls "a"<|"|>}'
    server.says(f"<|tool_call>call:{written}<tool_call|>")
    choice = {"type": "custom", "custom": {"name": "run"}}
    reply = openai_client.chat.completions.create(messages=[HELLO], **fields)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "run", 'ls "a"')
    turns = [
        HELLO,
        reply.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "b"},
    ]
    server.says(None)
    openai_client.chat.completions.create(
        messages=turns, tool_choice=choice, max_tokens=1, **fields
    )
    assert 'run{input:ls "a"}' in prompt(server)


@pytest.mark.parametrize("stream", [False, True])
def test_functions_in_their_earlier_form(server, openai_client, stream):
    fields = {"model": "any", "functions": [{"name": "move", "parameters": SCHEMA}]}
    reply = openai_client.chat.completions.create(
        messages=[HELLO], function_call={"name": "move"}, stream=stream, **fields
    )
    (choice,) = (list(reply)[-1] if stream else reply).choices
    call = (choice.delta if stream else choice.message).function_call
    assert (choice.finish_reason, call.name) == ("function_call", "move")
    turns = [
        HELLO,
        {"role": "assistant", "function_call": call.model_dump()},
        {"role": "function", "name": "move", "content": "moved"},
    ]
    server.says(".")
    openai_client.chat.completions.create(messages=turns, **fields)
    assert f"move{{x:{json.loads(call.arguments)['x']}}}" in prompt(server)
    assert "moved" in prompt(server)
