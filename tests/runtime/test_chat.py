import enum
import json
import time
from dataclasses import astuple, dataclass
from typing import Annotated, Literal

import pydantic
import pytest

import genloop
from genloop.text.tool_calls.tools import tool_schemas
from support import copy_package, edit_json, forcing, fresh_model, shared_model

NAME = "gemma2-oga-gqa"


def saying(text):
    return forcing(shared_model(NAME).encode(text, raw=True)[1:])


def move(
    to: dict,
    speed: Literal["slow", "fast"] = "slow",
    via: list[int] | None = None,
    why: Annotated[str, "A reason."] = "",
):
    """Move the robot.

    Args:
        to: Where it
            should go.
    """


def test_a_second_turn_has_the_tokens_of_the_whole_rendered_chat():
    model, seen = shared_model(NAME), []
    chat = model.chat(system="Be brief.")
    chat.send("one", **saying("yes"))
    chat.send("two", max_new_tokens=1, logits_processors=[lambda ids, x: seen.append(ids) or x])
    whole = (
        "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\none<turn|>\n"
        "<|turn>model\nyes<turn|>\n<|turn>user\ntwo<turn|>\n<|turn>model\n"
    )
    assert seen == [model.encode(whole, raw=True)]


def test_a_function_becomes_a_schema():
    properties = {
        "to": {"type": "object", "description": "Where it should go."},
        "speed": {"type": "string", "enum": ["slow", "fast"]},
        "via": {"type": "array", "items": {"type": "integer"}, "nullable": True},
        "why": {"type": "string", "description": "A reason."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["to"]}
    function = {"name": "move", "description": "Move the robot.", "parameters": parameters}
    assert (
        tool_schemas([move])
        == tool_schemas([function])
        == [{"type": "function", "function": function}]
    )


class Unit(enum.Enum):
    """Not for the model."""

    KM = "km"


@dataclass
class Area:
    radius: int | None


class Filter(pydantic.BaseModel):
    area: Area


class Tree(pydantic.BaseModel):
    branches: "list[Tree]"


def parameter_schema(kind):
    def tool(value: kind):
        pass

    return tool_schemas([tool])[0]["function"]["parameters"]


@pytest.mark.parametrize(
    ("kind", "schema"),
    [
        (Unit | None, {"type": "string", "enum": ["km"], "nullable": True}),
        (Literal[3], {"type": "integer", "enum": [3]}),
        (set[int], {"type": "array", "items": {"type": "integer"}}),
        (dict[str, int], {"type": "object", "additionalProperties": {"type": "integer"}}),
        (int | str, {"type": "integer", "anyOf": [{"type": "integer"}, {"type": "string"}]}),
        (
            list[Annotated[int, "A year."]],
            {"type": "array", "items": {"type": "integer", "description": "A year."}},
        ),
    ],
)
def test_every_parameter_has_one_type(kind, schema):
    assert parameter_schema(kind)["properties"]["value"] == schema


def test_nested_classes_are_written_in_place_and_only_recursion_leaves_a_reference():
    area = parameter_schema(Filter)["properties"]["value"]["properties"]["area"]
    radius = {"type": "integer", "nullable": True, "title": "Radius"}
    assert (area["type"], area["properties"]) == ("object", {"radius": radius})
    parameters = parameter_schema(Tree)
    branch = parameters["properties"]["value"]["properties"]["branches"]["items"]
    assert (branch, list(parameters["$defs"])) == (
        {"type": "object", "$ref": "#/$defs/Tree"},
        ["Tree"],
    )
    with pytest.raises(genloop.ArgumentError, match=r"tool\(value\).*no JSON form"):
        parameter_schema(type(json))


def test_a_tool_round_trip_with_a_template_that_knows_no_tools():
    model = shared_model(NAME)
    chat = model.chat(tools=[move])
    result = chat.send(
        "go",
        **saying(
            "<|channel>thought\nadd<channel|><|tool_call>call:move{to:{x:3}}<tool_call|><|tool_response>"
        ),
    )
    assert (result.reasoning, result.text, result.finish_reason) == ("add", "", "tool_calls")
    assert result.tool_calls == [genloop.ToolCall("move", {"to": {"x": 3}})]
    chat.send(
        {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": {"at": 3}},
        **saying("done"),
    )
    shown = model.decode(model.encode(chat.messages, tools=[move]))
    assert all(part in shown for part in ("Move the robot.", "call:move{to:{x:3}}", '{"at": 3}'))


def test_a_failed_turn_is_not_kept_and_a_stopped_one_is():
    chat = shared_model(NAME).chat()
    with pytest.raises(genloop.ArgumentError):
        chat.send("word " * 3000)
    with pytest.raises(ZeroDivisionError):
        chat.send("hi", logits_processors=[lambda *_: 1 / 0])
    assert chat.messages == []
    with chat.stream("hi", **saying("abcdefgh")) as stream:
        first = next(stream).text
        with pytest.raises(genloop.BusyError):
            chat.send("too soon")
    assert chat.messages == [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": first},
    ]


def test_leaving_a_loop_over_a_stream_keeps_the_turn():
    chat = shared_model(NAME).chat()
    for chunk in chat.stream("hi", **saying("abcdefgh")):
        if chunk.text:
            break
    assert [message["content"] for message in chat.messages] == ["hi", chunk.text]


def test_trimming_drops_the_oldest_turns_and_keeps_the_system_prompt(tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    edit_json(
        folder / "genai_config.json", lambda config: config["model"].update(context_length=150)
    )
    chat = fresh_model(folder).chat(system="Stay.", trim=True)
    for turn in range(12):
        assert chat.send(f"turn {turn}", **saying("yes")).finish_reason == "stop"
    assert chat.messages[0]["content"] == "Stay."
    assert [m["content"] for m in chat.messages[1::2]] == [
        f"turn {t}" for t in range(chat.dropped_turns, 12)
    ]
    assert chat.dropped_turns > 0


@pytest.mark.parametrize("reply", [[], [{"type": "rain", "mm": 3}], {"a": [1]}])
def test_a_tools_reply_may_be_any_json(reply):
    def ids(content):
        return shared_model(NAME).encode([{"role": "tool", "content": content}])

    assert ids(reply) == ids(json.dumps(reply))


def test_an_option_of_none_leaves_the_chats_tools():
    usages = [
        shared_model(NAME).chat(tools=[move]).send("hi", max_new_tokens=1, **given).usage
        for given in ({}, {"tools": None})
    ]
    assert usages[0].prompt_tokens == usages[1].prompt_tokens


def test_trimming_keeps_a_developer_message():
    chat = shared_model(NAME).chat(trim=True)
    chat.messages = [{"role": "developer", "content": "Be brief."}]
    for _ in range(3):
        chat.send("é" * 400, max_new_tokens=1)
    assert (chat.dropped_turns > 0, chat.messages[0]["role"]) == (True, "developer")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (["Hi", "Hello"], {}, "use generate_batch"),
        ([{"role": "user", "content": ""}] * 4097, {}, "the limit is 4,096"),
        ("hi", {"tools": [move] * 513}, "up to 512"),
        ("hi", {"tools": [{"name": "a", "x": json.loads("[" * 200 + "]" * 200)}]}, "too deeply"),
        ("hi", {"json_schema": {"name": "string", "age": "int"}}, "constrains something"),
    ],
)
def test_what_cannot_be_meant_is_refused(prompt, options, cause):
    with pytest.raises(genloop.ArgumentError, match=cause):
        shared_model(NAME).generate(prompt, **options)


def test_timings_cover_the_first_token_and_the_rest(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def slow(ids, logits):
        clock[0] += 2 if len(ids) == 10 else 0.25
        return logits

    options = {"max_new_tokens": 5, "ignore_eos": True, "logits_processors": [slow]}
    timings = fresh_model(NAME).generate([200] * 10, **options).timings
    assert astuple(timings) == (2, 5, 4)
