"""Whatever its template, a model is shown the whole conversation and the whole of each tool."""

import json

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.api.trimming import trim
from genloop.text.template import ChatTemplate
from templates import ALTERNATES, FAMILIES, FIND, Family, chat, saying, shown, speaking, tokens


def call(id_, arguments):
    return {"id": id_, "type": "function", "function": {"name": "find", "arguments": arguments}}


def result(id_, content):
    return {"role": "tool", "tool_call_id": id_, "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **rest):
    return {"role": "assistant", "content": content, **rest}


CALLS = [call("call_" + "a" * 24, '{"place": "Oslo"}'), call("call_b", '{"place": "Berg')]
HISTORY = [
    {"role": "system", "content": "Brief"},
    user("Where"),
    assistant("Looking", reasoning="Hm", tool_calls=CALLS),
    result("call_b", "Snow"),
    result(CALLS[0]["id"], "Rain"),
    assistant(None, tool_calls=[call(None, {"place": "Rome"})]),
    {"role": "tool", "content": {"sky": "Sun"}},
    assistant("Mixed"),
    user("Thanks"),
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tools", [[FIND], []], ids=["tools", "no tools"])
def test_nothing_in_a_history_is_refused_or_dropped(family, tools):
    model = speaking(family)
    words = ["Brief", "Where", "Looking", "Oslo", "Berg", "Rain", "Snow"]
    for length, more in ((5, []), (9, ["Rome", "Sun", "Mixed", "Thanks"])):
        text = shown(model, HISTORY[:length], tools=tools)
        assert [text.count(word) for word in words + more] == [1] * len(words + more)
        assert text.index("Rain") < text.index("Snow")  # In the order of their calls.
        assert ("Finds things" in text) == bool(tools)


def test_a_template_that_takes_a_history_gets_it_unchanged():
    history = [user("Where"), assistant("So", tool_calls=[call("1", {"a": 1})] * 2)]
    history += [result("1", "Rain")] * 2
    tools = [{"type": "function", "function": FIND}]
    template = ChatTemplate(
        {"default": FAMILIES["Hermes JSON"].template}, "", {"bos_token": "<bos>"}
    )
    assert shown(speaking("Hermes JSON"), history, tools=tools) == template.render(history, tools)


def test_short_ids_still_link_results_to_calls_and_do_not_change():
    model = speaking("Mistral list")
    text = shown(model, HISTORY[:5], tools=[FIND])
    calls = json.loads(text.partition("[TOOL_CALLS]")[2].partition("<turn|>")[0])
    assert f"{calls[0]['id']}=Rain" in text and f"{calls[1]['id']}=Snow" in text
    assert shown(model, HISTORY, tools=[FIND]).startswith(text)


def test_reasoning_reaches_a_template_that_calls_it_thinking():
    assert "analysis<|message|>Hm<|end|>" in shown(speaking("gpt-oss"), HISTORY[:5], tools=[FIND])


def test_a_plain_chat_is_changed_only_where_the_template_would_drop_some_of_it():
    model = speaking(
        Family(ALTERNATES + chat("").replace("in messages", "in messages if m.role != 'system'"))
    )
    assert "user:Brief\n\nWhere<turn|>" in shown(model, HISTORY[:2])
    with pytest.raises(genloop.ArgumentError, match="refuses these messages"):
        model.encode([user("One"), user("Two")])
    with pytest.warns(genloop.GenloopWarning, match="leaves out some of these messages"):
        speaking(Family("{{ messages[-1].content }}")).encode(HISTORY)


class Area(pydantic.BaseModel):
    radius: int | None = pydantic.Field(ge=5)
    description: str = pydantic.Field(description="Its looks")
    parts: "list[Area]"


class Search(pydantic.BaseModel):
    area: Area = pydantic.Field(description="Where")
    key: int | bool


def search(area: Area, key: int | bool):
    pass


@pytest.mark.parametrize(
    "tool", [search, {"name": "search", "parameters": Search.model_json_schema()}]
)
def test_a_template_that_prints_part_of_a_schema_is_told_the_rest(tool):
    text = shown(speaking("Gemma-4"), "hi", tools=[tool])
    rest = json.JSONDecoder().raw_decode(text.partition("this schema: ")[2])[0]
    assert "(radius=INTEGER?;parts=ARRAY[OBJECT" in text
    area, key = rest["properties"].values()
    assert area["properties"]["radius"] == {"minimum": 5}
    assert area["properties"]["description"]["description"] == "Its looks"
    assert key == {"anyOf": [{"type": "integer"}, {"type": "boolean"}]}
    assert '{"$ref": "#/$defs/Area"}' in json.dumps(area["properties"]["parts"])
    assert "Area" in rest["$defs"]


def test_a_schema_that_the_template_prints_whole_gets_no_note():
    assert "this schema" not in shown(speaking("Gemma-4"), "hi", tools=[FIND])
    schema = Search.model_json_schema()
    tool = {"name": "search", "parameters": schema}
    assert json.dumps(schema) in shown(speaking("Hermes JSON"), "hi", tools=[tool])


def test_references_that_multiply_are_refused():
    def pair(n):
        return {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}}

    parameters = pair(-1) | {"$defs": {str(n): pair(n) for n in range(40)}}
    with pytest.raises(genloop.ArgumentError, match="too large once its references"):
        speaking("Gemma-4").encode("hi", tools=[{"name": "f", "parameters": parameters}])


ROLES = Family(
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ [m.name] if m.name }}[STOP]"
    "{% endfor %}",
    added="<user> [STOP] <think> </think> <table>",
)


@pytest.mark.parametrize("text", ["<user>", "[STOP]", "a<think><user>b", "[ST"])
def test_an_added_token_that_is_a_marker_stays_text_in_a_message(text):
    model = speaking(ROLES)
    ids = model.encode([user(text) | {"name": text}])
    assert ids == tokens(model, f"<bos><user>¦{text}['{text}']¦[STOP]")


def test_other_added_tokens_and_an_answers_own_thought_stay_tokens():
    model = speaking(ROLES)
    ids = model.encode([user("<table>"), assistant("<think>a</think><think>")])
    assert ids == tokens(
        model, "<bos><user><table>[STOP]<assistant><think>a</think>¦<think>¦[STOP]"
    )


def test_a_score_of_messages_has_no_generation_prompt():
    model = speaking("Hermes JSON")
    expected = tokens(model, "<bos><|turn>user:a<turn|><|turn>assistant:b<turn|>")
    assert model.score([user("a"), assistant("b")]).token_ids == expected


@pytest.mark.parametrize(
    ("family", "last", "end"),
    [
        ("Hermes JSON", assistant("It is <"), "assistant:It is <"),
        ("Hermes JSON", assistant(""), "hi<turn|><|turn>assistant:"),
        ("Hermes JSON", assistant("", reasoning="So"), "assistant:<think>\nSo"),
        ("Gemma-4", assistant("", reasoning="So"), "assistant:<|channel>thought\nSo"),
        ("gpt-oss", assistant("It is "), "<|channel|>final<|message|>It is "),
    ],
)
def test_the_last_answer_can_be_left_open(family, last, end):
    assert shown(speaking(family), [user("hi"), last], continue_final_message=True).endswith(end)


def test_a_chat_goes_on_with_an_answer_that_was_cut_short():
    model = speaking("Hermes JSON")
    talk, going_on = model.chat(), {"continue_final_message": True}
    talk.send("hi", max_new_tokens=4, **saying(model, "<think>Well"))
    talk.send([], **going_on, **saying(model, "l, yes</think>It"))
    assert talk.send([], **going_on, **saying(model, " is <think>")).text == " is <think>"
    assert talk.messages == [user("hi"), assistant("It is <think>", reasoning="Well, yes")]
    talk.send([user("and?"), assistant("<think>So")], **going_on, **saying(model, ".</think>No"))
    assert talk.messages[-1] == assistant("No", reasoning="So.")
    with pytest.raises(genloop.ArgumentError, match="end with an answer from the assistant"):
        talk.send("more", **going_on)


def test_a_plain_chat_is_not_probed_for_tools_and_token_ids_render_nothing(monkeypatch):
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda *given, **named: rendered.append(given[1:]) or render(*given, **named),
    )
    model = speaking(Family(FAMILIES["Gemma-4"].template))
    model.generate([200], **saying(model, "a"))
    assert rendered == []
    model.generate("hi", **saying(model, "a"))
    assert len(rendered) == 1


@given(st.lists(st.integers(0, 400), min_size=1, max_size=40), st.integers(1, 999))
def test_trimming_keeps_the_most_turns_that_fit(sizes, limit):
    def length(messages):
        return sum(len(message["content"]) // 9 + 1 for message in messages)

    system, turns, target = HISTORY[:1], [user("a" * size) for size in sizes], limit * 2 // 3
    dropped = 0
    if length(system + turns) > limit:
        while dropped < len(turns) - 1 and length(system + turns[dropped:]) > target:
            dropped += 1
    assert trim(system + turns, length, limit, target) == (system + turns[dropped:], dropped)


def test_trimming_renders_no_more_for_a_long_chat_than_for_a_short_one(monkeypatch):
    model, sizes, render = speaking("Hermes JSON"), [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda *given, **named: sizes.append(len(given[1])) or render(*given, **named),
    )

    def trimmed(turns):
        sizes.clear()
        talk = model.chat(trim=True)
        talk.messages = [user("a" * 60), assistant("b" * 60)] * turns
        talk.send("hi", max_new_tokens=1)
        return turns - talk.dropped_turns, sum(sizes)

    kept, work = trimmed(100)
    assert trimmed(3000) == (kept, work)  # That is past the limits on characters and on messages.
    lengths = [
        len(model.encode([user("a" * 60), assistant("b" * 60)] * n + [user("hi")]))
        for n in (kept, kept + 1)
    ]
    assert lengths[0] <= model.context_length * 2 // 3 < lengths[1]
