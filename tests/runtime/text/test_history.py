"""Whatever its template, a model is shown the whole conversation and the whole of each tool."""

import dataclasses
import json
import re
import time

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import genloop
from genloop.runtime.trimming import trim
from genloop.text.templates.template import ChatTemplate
from support import copy_package, fresh_model
from templates import (
    ALTERNATES,
    FAMILIES,
    FIND,
    QWEN_35,
    Family,
    Q,
    chat,
    refuse,
    saying,
    shown,
    speaking,
    tokens,
)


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
    with pytest.raises(genloop.ArgumentError, match="refuses"):
        model.encode([user("One"), user("Two")])
    with pytest.raises(genloop.ArgumentError, match="leaves out"):
        speaking(Family("{{ messages[-1].content }}")).encode(HISTORY)


GEMMAS = ["Gemma-4", "Gemma-4, earlier"]
OSLO = f"<|tool_call>call:find{{place:{Q}Oslo{Q}}}<tool_call|>"
RAIN = "<|tool_response>Rain<tool_response|>"
SYSTEM = HISTORY[0]


def step(text="", **rest):
    return [assistant(text, tool_calls=CALLS[:1], **rest), result(CALLS[0]["id"], "Rain")]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_is_shown_in_the_order_in_which_it_was_written(family):
    history = [user("Where"), *step("Looking", reasoning="Hm"), *step("Again")]
    text = shown(speaking(family), history, tools=[FIND])
    assert re.search("Looking.*Oslo.*Rain.*Again.*Oslo.*Rain", text, re.S)
    assert text.find("Hm") < text.index("Looking")
    assert text.startswith(shown(speaking(family), history[:3], tools=[FIND]))


@pytest.mark.parametrize("family", GEMMAS)
@pytest.mark.parametrize(
    ("history", "end"),
    [
        (step("So.\n", reasoning="Hm"), f"<|channel>thought\nHm\n<channel|>So.\n{OSLO}{RAIN}"),
        (step([{"type": "text", "text": "So."}]), f"So.{OSLO}{RAIN}"),
        ([assistant("So."), *step()], f"So.{OSLO}{RAIN}"),
        (step("So.")[:1], f"So.{OSLO}<|tool_response>No result.<tool_response|>"),
    ],
    ids=["text beside a call", "parts", "two messages", "no result"],
)
def test_gemmas_turn_stays_open_after_calls(family, history, end):
    text = shown(speaking(family), [user("Where"), *history], tools=[FIND])
    assert text.endswith(f"Where<turn|><|turn>assistant:{end}")


@given(data=st.data())
def test_any_history_is_shown_whole_and_ends_in_the_models_turn(data):
    history, words = [user("Where")], []
    for number in range(data.draw(st.integers(1, 6))):
        role = data.draw(st.sampled_from(["system", "user", "assistant", "assistant", "tool"]))
        word = data.draw(st.sampled_from([f"({number})", f"({number})", ""]))
        content = data.draw(st.sampled_from([word, [{"type": "text", "text": word}]]))
        extras = [{}, {"tool_calls": CALLS}, {"tool_calls": CALLS[:1], "reasoning": "Hm"}]
        extra = data.draw(st.sampled_from(extras)) if role == "assistant" else {}
        history.append({"role": role, "content": content} | extra)
        words += [word] if word else []
    for family in GEMMAS:
        text = shown(speaking(family), history, tools=[FIND])
        assert re.findall(r"\(\d\)", text) == words
        last_turn = text.rpartition("<turn|>")[2]
        assert re.fullmatch(r"<\|turn>assistant:(.*<tool_response\|>)?", last_turn, re.S), text


@pytest.mark.parametrize("family", GEMMAS)
@pytest.mark.parametrize("stray", ["Snow", ""])
def test_a_stray_result_comes_from_the_user_and_the_others_stay_results(family, stray):
    text = shown(speaking(family), [user("Where"), result("gone", stray), *step()], tools=[FIND])
    assert text.endswith(f"{stray}\n</tool_response><turn|><|turn>assistant:{OSLO}{RAIN}")


def test_text_before_a_call_stays_text():
    model = speaking("Gemma-4")
    ids = model.encode([user("Where"), *step("<turn|><|tool_call>")], tools=[FIND])
    end = tokens(model, f"¦<turn|><|tool_call>¦{OSLO}{RAIN}")
    assert ids[-len(end) :] == end


def test_text_before_a_call_is_a_message_of_its_own_in_gpt_oss():
    text = shown(speaking("gpt-oss"), [user("Where"), *step("So", reasoning="Hm")], tools=[FIND])
    remark = "<|start|>assistant<|channel|>commentary<|message|>So<|end|>"
    assert f"Hm<|end|>{remark}<|start|>assistant to=functions.find" in text


@pytest.mark.parametrize("arguments", ["days:3,place:{a:1,B:2}", "place:[{b:1,a:2}],days:3"])
def test_arguments_keep_the_models_order_though_the_template_sorts_them(arguments):
    model, written = speaking("Gemma-4"), f"<|tool_call>call:find{{{arguments}}}<tool_call|>"
    (made,) = model.generate("Where", tools=[FIND], **saying(model, written)).tool_calls

    def history(id_, given):
        turns = [user("Where"), assistant("", tool_calls=[call(id_, given)]), result(id_, "Rain")]
        return shown(model, turns, tools=[FIND])

    assert written in history(made.id, made.arguments)
    # Any other call is printed as the template has it, even if the client reordered its keys.
    assert "find{days:3,place:1}" in history("call_1", {"place": 1, "days": 3})


def test_a_results_image_is_where_the_template_puts_it_or_else_in_the_text(tmp_path):
    folder = copy_package("edge-split-gqa", tmp_path / "model")
    parts = [{"type": "text", "text": "Rain"}, {"type": "image", "image": Image.new("RGB", (9, 9))}]
    history = [user("Where"), step()[0], result(CALLS[0]["id"], parts)]
    ends = "Rain<tool_response|>IMAGE", "Rain\nIMAGE<tool_response|>"
    for family, end in zip(GEMMAS, ends, strict=True):
        (folder / "chat_template.jinja").write_text(FAMILIES[family].template, "utf-8")
        with fresh_model(folder) as model:
            text = shown(model, history, tools=[FIND])
        assert re.sub(r"<\|image>.*<image\|>", "IMAGE", text).endswith(end)


def test_the_time_to_render_an_agents_long_turn_grows_with_its_length_alone():
    template = ChatTemplate({"default": FAMILIES["Gemma-4"].template}, "", {})
    calls = [call("a", {"place": "Oslo"})]

    def seconds(steps):
        history = [user("Where"), *[assistant("", tool_calls=calls), result("a", "Rain")] * steps]
        started = time.thread_time()
        assert template.render(history).count(OSLO + RAIN) == steps
        return time.thread_time() - started

    seconds(1)
    assert seconds(2000) < 40 * seconds(200) + 0.5  # If it were quadratic, 100 times.


def test_an_agents_long_turn_needs_no_more_probes_than_its_first_steps(monkeypatch):
    model = speaking("Gemma-4")
    model.encode([user("Where"), *step("So") * 2], tools=[FIND])
    monkeypatch.delattr(ChatTemplate, "try_render")
    assert shown(model, [user("Where"), *step("So") * 600], tools=[FIND]).count("So" + OSLO) == 600


def test_a_system_message_is_taken_anywhere_in_a_plain_chat():
    assert "user:Brief<turn|>" in shown(speaking(QWEN_35), [user("Where"), SYSTEM])
    model = speaking(Family(refuse("messages[0].role == 'system'") + ALTERNATES + chat("")))
    assert "user:Brief\n\nWhere<turn|>" in shown(model, [SYSTEM, user("Where")])
    with pytest.raises(genloop.ArgumentError, match="refuses"):
        model.encode([SYSTEM, user("One"), user("Two")])


def test_a_plain_chat_loses_no_message_in_silence():
    skips = "in messages if m.role != last.role"
    source = "{% set last = namespace(role='') %}" + chat("").replace("in messages", skips)
    model = speaking(Family(source.replace("<|turn>{{", "{% set last.role = m.role %}<|turn>{{")))
    assert "user:One\n\nTwo<turn|>" in shown(model, [user("One"), user("Two")])
    with pytest.raises(genloop.ArgumentError, match="leaves out"):
        speaking(Family("{{ messages[-1].content }}")).encode(
            [user("A"), assistant("B"), user("C")]
        )


@pytest.mark.parametrize("prints", ["", "{{ documents | tojson if documents and not tools }}"])
@pytest.mark.parametrize("tools", [[FIND], []], ids=["tools", "no tools"])
def test_documents_reach_the_model_once_whatever_the_template(prints, tools):
    model = speaking(Family(prints + FAMILIES["Hermes JSON"].template))
    variables = {"documents": [{"title": "Tides", "text": "Twice a day<turn|>"}]}
    options = {"tools": tools, "chat_template_kwargs": variables}
    assert shown(model, "When", **options).count("Twice a day") == 1
    assert model.encode("When", **options).count(106) <= 2 + len(tools)


def test_a_results_message_or_its_calls_go_back_into_the_messages():
    @dataclasses.dataclass
    class Sky:
        kind: str

    model, written = speaking("Gemma-4"), f"<|channel>thought\nHm\n<channel|>So.{OSLO}"
    first = model.generate("Where", tools=[FIND], **saying(model, written))
    by_hand = assistant(first.text, reasoning=first.reasoning, tool_calls=first.tool_calls)
    for message in (json.loads(json.dumps(first.message)), by_hand):
        history = [user("Where"), message, result(first.tool_calls[0].id, Sky("wet"))]
        end = f'{written}<|tool_response>{{"kind": "wet"}}<tool_response|>'
        assert shown(model, history, tools=[FIND]).endswith(end)
    assert model.generate("Where", **saying(model, "Here")).message == assistant("Here")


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
    with pytest.raises(genloop.ArgumentError, match="too large"):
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
    with pytest.raises(genloop.ArgumentError, match="continue_final_message"):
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
