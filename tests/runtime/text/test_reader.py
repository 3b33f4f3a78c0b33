"""Reading a model's output, however it is cut into pieces."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genloop import ToolCall
from genloop.text.dialects import CHATML, GEMMA4
from genloop.text.reader import Markup, StopStrings
from support import forcing, shared_model

NAME = "gemma2-oga-gqa"
Q = '<|"|>'


def read(dialect, pieces, **options):
    markup = Markup(dialect, **options)
    parts = [*map(markup.feed, pieces), markup.feed("", final=True)]
    calls = [call for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def cut(text, points):
    points = sorted(point % (len(text) + 1) for point in points)
    return [text[a:b] for a, b in zip([0, *points], [*points, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("dialect", "output", "expected"),
    [
        (GEMMA4, "<|channel>thought\nadd<channel|>7", ("add", "7", [])),
        (GEMMA4, "<|channel>thought\n<channel|>a < b ", ("", "a < b ", [])),
        (GEMMA4, "<|channel>thought\ncut sh", ("cut sh", "", [])),
        (
            GEMMA4,
            "<|tool_call>call:move{to:{x:3}}<tool_call|>",
            ("", "", [ToolCall("move", {"to": {"x": 3}})]),
        ),
        (
            GEMMA4,
            f'ok<|tool_call>call:a.b{{s:{Q}x,}}"y{Q},l:[1.5,true,null],{Q}k k{Q}:{Q}7{Q}}}'
            "<tool_call|><|tool_call>call:c{}<tool_call|>",
            (
                "",
                "ok",
                [
                    ToolCall("a.b", {"s": 'x,}"y', "l": [1.5, True, None], "k k": "7"}),
                    ToolCall("c", {}),
                ],
            ),
        ),
        (CHATML, "\n<think>\nadd\n\nup\n</think>\n\n7", ("add\n\nup", "7", [])),
        (CHATML, "Write <think> to begin.", ("", "Write <think> to begin.", [])),
        (
            CHATML,
            '<tool_call>\n{"name": "f", "arguments": {"a": [1]}}\n</tool_call>\n'
            '<tool_call>{"name": "g"}</tool_call>',
            ("", "", [ToolCall("f", {"a": [1]}), ToolCall("g", {})]),
        ),
    ],
)
def test_markers_split_at_every_position(dialect, output, expected):
    assert read(dialect, list(output)) == expected
    for point in range(len(output)):
        assert read(dialect, cut(output, [point])) == expected


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        *(
            (GEMMA4, body)
            for body in (
                "call:f{a:}",
                "call:f{a:1,}",
                "call:f{a:1}x",
                "f{}",
                "call:f{a:bare}",
                f"call:f{{a:{Q}x}}",
                "call:f{a:1e999}",
                "call:f{a:" + "[" * 999,
            )
        ),
        *(
            (CHATML, body)
            for body in (
                "{",
                "[]",
                '{"name": 1}',
                '{"name": "f", "arguments": [1]}',
                '{"name": "f", "x": 1}',
                '{"name": "f", "arguments": {"a": NaN}}',
                "[" * 9999,
            )
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_malformed_or_unfinished_call_comes_back_as_text(dialect, body):
    for output in (f"a {dialect.call_open}{body}{dialect.call_close} b", dialect.call_open + body):
        assert read(dialect, [output]) == ("", output, [])


def test_reasoning_that_the_prompt_opened():
    assert read(CHATML, ["add</think>", "\n7"], in_reasoning=True) == ("add", "7", [])


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a :,{}[]"\\\n<日'),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab_", min_size=1), inner, max_size=3)
    ),
    max_leaves=6,
)
POINTS = st.lists(st.integers(0, 999), max_size=8)


@pytest.mark.parametrize("dialect", [GEMMA4, CHATML])
@given(st.dictionaries(st.text("ab_", min_size=1), VALUES, max_size=3), POINTS)
def test_any_arguments_come_back_with_their_types(dialect, arguments, points):
    output = dialect.call_open + dialect.write_call("f", arguments) + dialect.call_close
    (call,) = read(dialect, cut(output, points))[2]
    assert repr(call.arguments) == repr(arguments)


@pytest.mark.parametrize("dialect", [GEMMA4, CHATML])
@settings(max_examples=400)
@given(st.data(), POINTS)
def test_the_cuts_never_matter_and_no_plain_text_is_lost(dialect, data, points):
    bits = [*dialect.markers, dialect.write_call("f", {}), "thought", "<", "<|", " ", "\n", "x"]
    output = "".join(data.draw(st.lists(st.sampled_from(bits), max_size=10)))
    reasoning, text, calls = read(dialect, [output])
    assert read(dialect, cut(output, points)) == (reasoning, text, calls)
    assert (reasoning + text).count("x") == output.count("x")


@settings(max_examples=400)
@given(
    st.text("ab ", max_size=20),
    st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3),
    POINTS,
)
def test_text_ends_just_before_the_first_stop_string_to_complete(text, stops, points):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    filtered = StopStrings(stops)
    emitted = "".join([*map(filtered.feed, cut(text, points)), filtered.feed("", final=True)])
    assert (emitted, filtered.found) == (text[: min(ends)[1]] if ends else text, bool(ends))


def test_the_beginning_of_a_stop_string_is_never_streamed():
    filtered = StopStrings(["END NOW"])
    assert [filtered.feed(piece) for piece in ("ok ", "END", " NOW")] == ["ok ", "", ""]
    model = shared_model(NAME)
    ids = model.encode("ok END NOW more", raw=True)[1:]
    result = model.generate("x", stop="END NOW", **forcing(ids))
    assert (result.text, result.finish_reason) == ("ok ", "stop")
    generator = model.generator(stop="END NOW", **forcing(ids))
    generator.append([200])
    assert [generator.step() for _ in result.token_ids] == result.token_ids
    assert generator.finish_reason == "stop"


def test_characters_are_never_split_and_broken_ones_lose_nothing_else():
    model = shared_model(NAME)

    def streamed(ids):
        return [chunk.text for chunk in model.stream("x", **forcing(ids)) if chunk.text]

    emoji, greeting = (model.encode(text, raw=True)[1:] for text in ("😀日", " hi"))
    assert len(emoji) == 7
    assert streamed(emoji) == ["😀", "日"]
    assert (
        "".join(streamed(emoji[:2] + greeting)) == model.decode(emoji[:1] + greeting) == "\ufffd hi"
    )
    assert streamed(emoji[:2]) == ["\ufffd"]
