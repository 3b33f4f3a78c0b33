"""Reading reasoning and tool calls, in each dialect."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genloop
from genloop import ToolCall
from genloop.text.markers import MarkerCodes, join_syntax_strings
from genloop.text.markup import MarkupParser
from genloop.text.tool_calls import dialects
from genloop.text.tool_calls.calls import CallParser, write_calls
from genloop.text.tool_calls.tools import ToolPolicy, tool_schemas
from templates import (
    ARGUMENTS,
    FAMILIES,
    FIND,
    OBJECT,
    Family,
    Q,
    chat,
    codec_of,
    each_call,
    saying,
    shown,
    speaking,
    tokens,
)

OSLO = ToolCall("find", {"place": "Oslo"})
OSLO_3 = ToolCall("find", {"place": "Oslo", "days": 3})
OFFERED = ToolPolicy.from_options(tool_schemas([FIND]), "auto", True)
GEMMA_CALL = f"<|tool_call>call:find{{place:{Q}Oslo{Q}}}<tool_call|>"
HERMES_CALL = FAMILIES["Hermes JSON"].call
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def read(family, output, prompt="hi", tools=(FIND,), **options):
    """Make a model write `output`, and return the answer's reasoning, text and calls."""
    model = speaking(family)
    result = model.generate(prompt, tools=tools, **saying(model, output), **options)
    return result.reasoning, result.text, result.tool_calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_read_and_the_next_turn_has_it_and_its_result(family):
    model = speaking(family)
    assert codec_of(model).chat_format.call_format.dialect.name == family.split(",")[0]
    talk = model.chat(tools=[FIND])
    with talk.stream("Where?", **saying(model, FAMILIES[family].call)) as stream:
        streamed = [call for chunk in stream for call in chunk.tool_calls]
    result = stream.result
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    assert streamed == result.tool_calls == [OSLO_3]
    reply = {"role": "tool", "tool_call_id": streamed[0].id, "content": "Rain"}
    assert talk.send(reply, **saying(model, "" if family == "gpt-oss" else "Wet")).tool_calls == []
    assert re.search("Finds.*Where.*Oslo.*Rain", shown(model, talk.messages, tools=[FIND]), re.S)


@pytest.mark.parametrize(
    ("family", "output", "expected"),
    [
        ("Gemma-4", "<|channel>thought\nadd<channel|>7", ("add", "7", [])),
        ("Gemma-4", "<|channel>thought\n<channel|>a < b ", ("", "a < b ", [])),
        ("Gemma-4", "<|channel>thought\ncut sh", ("cut sh", "", [])),
        ("Gemma-4", "<|channel><|channel>thought\nA<channel|>B<channel|>", ("A", "B", [])),
        ("Gemma-4", "thought\n<channel|>Hello", ("", "Hello", [])),
        ("Gemma-4", "thought\nA<channel|>Hello", ("A", "Hello", [])),
        ("Gemma-4", " thought\nand deed", ("", " thought\nand deed", [])),
        ("Gemma-4", f"thought\n{GEMMA_CALL}", ("", "thought\n", [OSLO])),
        ("Gemma-4", "thoughts", ("", "thoughts", [])),
        ("Gemma-4", "It opens with ¦<|channel>¦ too.", ("", "It opens with <|channel> too.", [])),
        ("Gemma-4", f"¦{GEMMA_CALL}¦", ("", GEMMA_CALL, [])),
        ("Gemma-4", f"<|channel>thought\nNow.{GEMMA_CALL}", ("Now.", "", [OSLO])),
        ("Gemma-4", f"ok{GEMMA_CALL}<tool_call|>{GEMMA_CALL}", ("", "ok", [OSLO, OSLO])),
        ("Gemma-4", f"<|tool_call>- a{GEMMA_CALL}", ("", "<|tool_call>- a", [OSLO])),
        (
            "Gemma-4",
            f'<|tool_call>call:a.b{{s:{Q}x,}}"¦{Q}¦{Q},l:[1.5,{{x:null}}],{Q}k k{Q}:{Q}7{Q}}}'
            "<tool_call|>",
            ("", "", [ToolCall("a.b", {"s": f'x,}}"{Q}', "l": [1.5, {"x": None}], "k k": "7"})]),
        ),
        ("Hermes JSON", "\n<think>\nadd\n\nup\n</think>\n\n7</think>", ("add\n\nup", "7", [])),
        ("Hermes JSON", "Use <think> and </think>.", ("", "Use <think> and </think>.", [])),
        ("Hermes JSON", "¦<think>¦a¦</think>¦b", ("", "<think>a</think>b", [])),
        ("Hermes JSON", f"<think>So {HERMES_CALL}</think>No", (f"So {HERMES_CALL}", "No", [])),
        ("Hermes JSON", f"<think>So {HERMES_CALL}", ("So", "", [OSLO_3])),
        ("Hermes JSON", f"<tool_call>{OBJECT}", ("", "", [OSLO_3])),
        (
            "Hermes JSON",
            '<tool_call>{"arguments": {"place": "</tool_call>\\ud800"}, "name": "g"}</tool_call>',
            ("", "", [ToolCall("g", {"place": "</tool_call>\ufffd"})]),
        ),
        (
            "Hermes JSON",
            f'<tool_call>{{"name": "</tool_call>{HERMES_CALL}',
            ("", '<tool_call>{"name": "</tool_call>', [OSLO_3]),
        ),
        ("Hermes JSON, spelt", f"<think>a</think>b{HERMES_CALL}", ("a", "b", [OSLO_3])),
        ("Qwen XML", HERMES_CALL, ("", "", [OSLO_3])),
        (
            "Qwen XML",
            "<tool_call>\n<function=find>\n<parameter=place>\n 0150\n\n</parameter>\n"
            "<parameter=o>\n{'a': [True]}\n</parameter>\n</function>\n</tool_call>",
            ("", "", [ToolCall("find", {"place": " 0150\n", "o": {"a": [True]}})]),
        ),
        (
            "Qwen XML",
            "<tool_call><function=find><parameter=place>12</parameter></function></tool_call>",
            ("", "", [ToolCall("find", {"place": "12"})]),
        ),
        ("Llama-3 JSON", f"So.<|python_tag|>{OBJECT}; {OBJECT}", ("", "So.", [OSLO_3, OSLO_3])),
        ("Mistral list", f"[TOOL_CALLS][{OBJECT}, {OBJECT}] Ok", ("", "Ok", [OSLO_3, OSLO_3])),
        ("Mistral [ARGS]", f"[THINK]a[/THINK][TOOL_CALLS]find{ARGUMENTS}", ("a", "", [OSLO_3])),
        (
            "LFM2",
            "<|tool_call_start|>[find(place='it's\\n'), g(a=(1, None))]<|tool_call_end|>Wait.",
            ("", "Wait.", [ToolCall("find", {"place": "it's\n"}), ToolCall("g", {"a": [1, None]})]),
        ),
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Yes.", ("Hm.", "Yes.", [])),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (
            "gpt-oss",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant "
            f"to=functions.find<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>more",
            ("Hm.", "Wait.", [OSLO_3]),
        ),
    ],
)
def test_what_an_answer_holds(family, output, expected):
    assert read(family, output) == expected


@pytest.mark.parametrize(
    ("output", "arguments"),
    [
        (f"<|tool_call>call:find(place:{Q}Oslo{Q})<tool_call|>", OSLO.arguments),
        ("<|tool_call>call:find(place='Oslo', days=3)<tool_call|>", OSLO_3.arguments),
        (f"<|tool_call>:find{{place:{Q}Oslo{Q},}}<tool_call|>", OSLO.arguments),
        (f"<|tool_call>find{{place:'Oslo'{Q}}}<tool_call|>", OSLO.arguments),
        (f"<|tool_call>call:find{{{ARGUMENTS}}}<tool_call|>", OSLO_3.arguments),
        ("<|tool_call>call:find{place:Oslo,days:3}<tool_call|>", OSLO_3.arguments),
        (
            f"<|tool_call>call:find{{place:1, A St{Q},days:3}}<tool_call|>",
            {"place": "1, A St", "days": 3},
        ),
        (f"<|tool_call>call:find{{place:{Q}a{{b}}}}<tool_call|>", {"place": "a{b}"}),
        (GEMMA_CALL.removesuffix("<tool_call|>"), OSLO.arguments),
        (f"<|channel>thought\n<channel|>call:find{{place:{Q}Oslo{Q}}}", OSLO.arguments),
    ],
)
def test_a_near_miss_is_a_call_only_to_a_tool_that_was_offered(output, arguments):
    assert read("Gemma-4", output) == ("", "", [ToolCall("find", arguments)])
    _, text, calls = read("Gemma-4", output, tools=[{"name": "other"}])
    assert (calls, "find" in text) == ([], True)


@pytest.mark.parametrize(
    ("family", "output"),
    [
        *(
            ("Gemma-4", f"a <|tool_call>{body}<tool_call|> b")
            for body in (
                "call:find{place:}",
                "call:find{days:1}x",
                "call:find{days:many}",
                f"call:find{{place:{Q}Oslo,days:3}}",
                f"call:find{{place:{Q}Oslo{Q}",
                "call:find{days:1e999}",
                "call:find{a:" + "[" * 99,
                "call:find some words",
            )
        ),
        ("Gemma-4", "I would write call:find{days:1}"),
        ("Gemma-4", "call:find{days:1} is the form."),
        *(
            ("Hermes JSON", f"a <tool_call>{body}</tool_call> b")
            for body in (
                "{",
                "[]",
                '{"name": 1}',
                '{"name": "find", "arguments": [1]}',
                '{"name": "find", "x": 1}',
                '{"name": "find", "arguments": {"a": NaN}}',
            )
        ),
        ("Hermes JSON, spelt", HERMES_CALL.replace("find", "example")),
        ("Qwen XML", FAMILIES["Qwen XML"].call.replace("</parameter>", "", 1)),
        ("Llama-3 JSON", f"{OBJECT} is how to call it."),
        ("Llama-3 JSON", f"Like this: {OBJECT}"),
        ("Llama-3 JSON", '{"name": "find"}'),
        ("Llama-3 JSON", OBJECT.replace("find", "Rex")),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_not_surely_a_call_is_text(family, output):
    assert read(family, output) == ("", output, [])


@pytest.mark.parametrize("family", ["Hermes JSON", "Hermes JSON, spelt", "Llama-3 JSON"])
def test_with_no_tools_an_example_is_text(family):
    assert read(family, FAMILIES[family].call, tools=[]) == ("", FAMILIES[family].call, [])


@pytest.mark.parametrize("family", ["Gemma-4", "GLM", "Mistral list"])
def test_a_call_that_a_limit_cuts_short_is_text(family):
    call = FAMILIES[family].call
    for missing in (1, 9):
        length = len(tokens(speaking(family), call)) - missing
        _, text, calls = read(family, call, max_new_tokens=length)
        assert (calls, call.startswith(text), "Osl" in text or "days" in text) == ([], True, True)


@pytest.mark.parametrize(
    ("family", "begun", "output", "expected"),
    [
        ("Gemma-4", "<|channel>thought\nOne, two, three,", " go<channel|>7", (" go", "7", [])),
        ("Gemma-4", "<|channel>", "thought\nadd<channel|>7", ("add", "7", [])),
        ("Gemma-4", "<|channel>thought\n<channel|>", "7", ("", "7", [])),
        ("Gemma-4", "¦<|channel>¦thought\n", "7", ("", "7", [])),
        ("Gemma-4", "<|tool_call>call:find{", GEMMA_CALL[22:], ("", "", [OSLO])),
        ("Hermes JSON", "<think>\nOne, two, three,", " go</think>7", (" go", "7", [])),
        ("Hermes JSON", "<think><turn|><|turn>assistant:", "7", ("", "7", [])),
        ("Hermes JSON, spelt", "<think>\nOne, two, three,", " go</think>7", (" go", "7", [])),
        ("Hermes JSON, spelt", "The tag <think> is", " odd", ("", " odd", [])),
        ("gpt-oss", ANALYSIS[:33], " go<|end|><|channel|>final<|message|>7", (" go", "7", [])),
    ],
)
def test_reading_starts_where_the_prompt_leaves_off(family, begun, output, expected):
    model = speaking(family)
    assert read(family, output, model.encode("hi") + tokens(model, begun)) == expected


@pytest.mark.parametrize(
    ("family", "output"),
    [
        (Family("{% for m in messages %}{{ m.content }}\n<end>{% endfor %}", "<end>"), "a<end>b"),
        (
            Family(
                "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}", added="<user>"
            ),
            "a<user>b",
        ),
    ],
    ids=["its own token", "the next turn's marker"],
)
def test_the_token_that_ends_a_turn_in_the_template_stops_the_answer(family, output):
    model = speaking(family)
    result = model.generate("hi", **saying(model, output))
    assert (result.text, result.finish_reason, len(result.token_ids)) == ("a", "stop", 2)


def test_the_token_that_ends_a_turn_of_calls_stops_the_answer():
    calls = each_call("<tool_call>{{ f | tojson }}</tool_call>") + "<wait>"
    assert read(Family(chat(calls), "<wait>"), f"{HERMES_CALL}<wait>Rain") == ("", "", [OSLO_3])


def test_the_recipe_for_a_dialect_works(monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/internals/templates.md").read_text("utf-8")
    printed, row = re.findall(
        r"```\w*\n(.*?)\n```", manual.partition("## Adding a dialect")[2], re.S
    )
    template = chat(each_call("<|do|>{{ f.name }} with {{ f.arguments | tojson }}<|done|>"))
    with pytest.warns(genloop.GenloopWarning, match="no way to write a tool call"):
        assert read(Family(template, "<|do|> <|done|>"), printed)[2] == []

    monkeypatch.setattr(dialects, "DIALECTS", [*dialects.DIALECTS, eval(row, vars(dialects))[0]])
    family = Family(template, "<|done|> <|do|>")  # Another model, so that it is probed afresh.
    assert read(family, printed) == ("", "", [OSLO])
    tool = {"name": "ping", "parameters": {"properties": {"n": {"const": 1}}, "required": ["n"]}}
    result = speaking(family).generate("hi", tools=[tool], tool_choice="ping")
    assert result.tool_calls == [ToolCall("ping", {"n": 1})]


def markup_for(dialect, reasoning=dialects.THINK, tools=OFFERED):
    """Return a parser and its Markers, with each of the dialect's markers as a control token."""
    spellings = sorted(
        {
            *re.findall(
                r"<[|｜/\w][^<>$\s=]*>|\[[A-Z_/]+\]", join_syntax_strings([dialect, reasoning])
            )
        }
    )
    markers = MarkerCodes(dict(enumerate(spellings)), range(len(spellings)))
    return MarkupParser(reasoning, CallParser([dialect], markers, tools), markers, False), markers


def fed(markup, pieces, ending="stop"):
    parts = [*map(markup.feed, pieces), markup.feed("", ending)]
    calls = [call for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def cut(text, points):
    points = sorted(point % (len(text) + 1) for point in points)
    return [text[a:b] for a, b in zip([0, *points], [*points, len(text)], strict=True)]


KEYS = st.text("ab_", min_size=1, max_size=3)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("a1 :,{}[]()'\"\\\n<日", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
POINTS = st.lists(st.integers(0, 999), max_size=8)
DIALECTS = st.sampled_from(dialects.DIALECTS)


def reasoning_of(dialect):
    by_name = {
        "gpt-oss": dialects.REASONING_SYNTAXES[0],
        "Gemma-4": dialects.REASONING_SYNTAXES[-1],
    }
    return by_name.get(dialect.name, dialects.THINK)


@settings(max_examples=250)
@given(DIALECTS, st.dictionaries(KEYS, VALUES, max_size=3), POINTS)
def test_any_arguments_come_back_with_their_types(dialect, arguments, points):
    texts = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    tool = {"name": "f", "parameters": {"properties": texts}}
    tools = ToolPolicy.from_options(tool_schemas([tool]), "auto", True)
    markup, markers = markup_for(dialect, reasoning_of(dialect), tools)
    count = 1 if dialect.separator is None and dialect.between_blocks is None else 2
    output = markers.mark(write_calls([("f", arguments)] * count, dialect))
    _, text, calls = fed(markup, cut(output, points))
    assert (text, repr([call.arguments for call in calls])) == ("", repr([arguments] * count))


@settings(max_examples=500)
@given(DIALECTS, st.booleans(), st.sampled_from(["stop", "cut"]), st.data(), POINTS)
def test_the_stream_equals_the_whole_however_it_is_cut(dialect, are_tokens, ending, data, points):
    reasoning = reasoning_of(dialect)
    call = write_calls([("find", {"place": "Oslo"})], dialect)
    bits = [
        call,
        call[: len(call) // 2],
        call[len(call) // 2 :],
        *join_syntax_strings([reasoning]).split(),
    ]
    bits += [dialect.opener, dialect.closer, "<", '"', " ", "\n", "Z"]
    output = "".join(data.draw(st.lists(st.sampled_from(bits), max_size=8)))
    markers = markup_for(dialect, reasoning)[1] if are_tokens else MarkerCodes({})

    def result(pieces):
        parser = CallParser([dialect], markers, OFFERED)
        return fed(MarkupParser(reasoning, parser, markers, False), pieces, ending)

    marked = markers.mark(output)
    whole = result([marked])
    assert result(cut(marked, points)) == result(list(marked)) == whole
    if not reasoning.header:  # A header's own words are not text.
        assert repr(whole).count("Z") == output.count("Z")


@pytest.mark.parametrize("family", ["Gemma-4", "Hermes JSON", "Mistral [ARGS]", "gpt-oss"])
@settings(max_examples=60)
@given(data=st.data())
def test_ordinary_tokens_never_make_a_marker(family, data):
    model, markers = speaking(family), FAMILIES[family]
    bits = [*markers.special.split(), *markers.added.split(), markers.call, "thought\n", " ", "é"]
    text = "".join(data.draw(st.lists(st.sampled_from(bits), max_size=6)))
    reader = codec_of(model).chat_format.make_reader([2], OFFERED, (), False, False)
    pieces = [*map(reader.read, tokens(model, f"¦{text}¦")), reader.read(None, "stop")]
    assert "".join(piece.text for piece in pieces) == text
    assert not any(piece.reasoning or piece.tool_calls for piece in pieces)


def test_a_thought_that_was_asked_for_is_streamed_even_without_its_opener():
    model = speaking("Gemma-4")
    script = saying(model, "thought\nAB<channel|>thought\nC")
    chunks = list(model.stream("hi", thinking=True, **script))
    assert [chunk.reasoning for chunk in chunks if chunk.reasoning] == ["A", "B"]
    assert "".join(chunk.text for chunk in chunks) == "thought\nC"
    assert read("Gemma-4", "thought\ncut sh", thinking=True) == ("cut sh", "", [])
