"""Requiring, forbidding and limiting tool calls."""

import json
import re
from typing import Annotated, Literal

import pydantic
import pytest

import genloop
from genloop import ToolCall
from templates import FAMILIES, FIND, TURN_END, Q, saying, shown, speaking, tokens

Word = Annotated[str, pydantic.Field(max_length=3)]
SAMPLING = {"temperature": 3, "top_k": 0, "max_new_tokens": 400}
PING = {"name": "ping"}
YES_OR_NO = {"type": "boolean"}


class Stop(pydantic.BaseModel, extra="forbid"):
    town: Word
    nights: Annotated[int, pydantic.Field(ge=1, le=9)] | None = None


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    stops: Annotated[list[Stop], pydantic.Field(min_length=1, max_length=2)]
    name: Annotated[str, pydantic.Field(min_length=1, max_length=3)]
    code: Annotated[str, pydantic.Field(pattern="^[0-9]/[0-9]$")]
    pace: Literal["slow", "slower"] = "slow"
    paid: bool | None = None


def urging(model, text):
    """Return options under which the model writes this text wherever a grammar lets it."""
    script, start = [*tokens(model, text), TURN_END], []

    def urge(so_far, logits):
        start.append(len(so_far))
        logits[script[len(so_far) - start[0] :][:1]] += 100
        return logits

    return {"logits_processors": [urge], "max_new_tokens": 150}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_makes_a_valid_call_in_its_own_dialect(family):
    model = speaking(family)
    tools = [PING, {"name": "plan", "parameters": Trip.model_json_schema()}]
    opener = tokens(model, FAMILIES[family].call)[0]
    prompt = model.encode("hi")
    for seed in range(3):
        result = model.generate(prompt, tools=tools, tool_choice="plan", seed=seed, **SAMPLING)
        assert (result.text, result.finish_reason) == ("", "tool_calls")
        assert result.token_ids[0] == opener
        (call,) = result.tool_calls
        assert call.name == "plan"
        Trip.model_validate_json(json.dumps(call.arguments))


@pytest.mark.parametrize(
    "pattern", ["b", "^a|b$", "^ab$|^b$", r"b\$", "^(a|x)b$", r"^[|(]|\|$", r"^a\\$"]
)
def test_a_string_argument_is_allowed_exactly_if_it_matches_its_pattern(pattern):
    model, schema = speaking("Gemma-4"), {"type": "string", "pattern": pattern, "maxLength": 3}
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"s": schema}}}
    for text in ("ab", "ax", "xb", "xax", "b$x", "(x", "x|", "a\\"):
        options = urging(model, f"<|tool_call>call:f{{s:{Q}{text}{Q}}}<tool_call|>")
        result = model.generate("hi", tools=[tool], tool_choice="f", **options)
        is_allowed = result.tool_calls[:1] == [ToolCall("f", {"s": text})]
        assert is_allowed == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("family", ["Gemma-4", "Qwen XML", "Mistral [ARGS]", "DeepSeek-V3.1"])
def test_the_grammar_allows_a_call_as_the_model_would_write_it(family):
    model, call = speaking(family), FAMILIES[family].call
    result = model.generate("hi", tools=[FIND], tool_choice="required", **urging(model, call))
    assert result.token_ids[:-1] == tokens(model, call)


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("Gemma-4", "<|tool_call>call:ping{}<tool_call|>" * 2),
        ("LFM2", "<|tool_call_start|>[ping(), ping()]<|tool_call_end|>"),
        ("Mistral [ARGS]", "[TOOL_CALLS]ping[ARGS]{}" * 2),
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_can_be_turned_off(family, output, choice):
    model = speaking(family)
    for parallel, count in ((True, 2), (False, 1)):
        options = {"tool_choice": choice, "parallel_tool_calls": parallel} | urging(model, output)
        result = model.generate("hi", tools=[PING], **options)
        assert result.tool_calls == [ToolCall("ping", {})] * count
        assert (result.text, result.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize("family", ["Gemma-4", "Hermes JSON, spelt", "Llama-3 JSON", "gpt-oss"])
def test_with_tools_and_a_format_the_answer_is_a_call_or_in_the_format(family):
    model, options = speaking(family), {"tools": [FIND], "json_schema": YES_OR_NO}
    result = model.generate("hi", **options, **urging(model, FAMILIES[family].call))
    assert (result.text, [call.name for call in result.tool_calls]) == ("", ["find"])
    header = "<|channel|>final<|message|>" if family == "gpt-oss" else ""
    result = model.generate("hi", **options, **urging(model, f"{header}tree"))
    assert (result.text, result.tool_calls) == ("true", [])


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("Gemma-4", "<|channel>thought\nHm.<channel|>"),
        ("Hermes JSON", "<think>Hm.</think>"),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|>"),
    ],
)
def test_a_model_may_think_before_a_required_call(family, thought):
    model = speaking(family)
    options = {"tools": [PING], "tool_choice": "ping", "thinking": True}
    result = model.generate("hi", **options, **urging(model, thought))
    assert (result.reasoning, result.text, result.tool_calls) == ("Hm.", "", [ToolCall("ping", {})])


def test_tools_that_are_not_allowed_are_neither_shown_nor_called():
    model, call = speaking("Gemma-4"), FAMILIES["Gemma-4"].call
    only = {"mode": "auto", "tools": [{"type": "function", "function": PING}]}
    for choice in ("none", {"type": "allowed_tools", "allowed_tools": only}):
        options = {"tools": [FIND, PING], "tool_choice": choice}
        result = model.generate("hi", **options, **saying(model, call))
        assert (result.text, result.tool_calls) == (call, [])
        assert "find" not in shown(model, "hi", **options)
    choice = {"type": "allowed_tools", **only, "mode": "required"}
    result = model.generate("hi", tools=[FIND, PING], tool_choice=choice, **urging(model, call))
    assert {call.name for call in result.tool_calls} == {"ping"}


@pytest.mark.parametrize("family", ["Gemma-4", "Hermes JSON", "Qwen XML"])
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(family):
    tags = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1}
    parameters = {"properties": {"tags": tags | {"uniqueItems": True}}, "required": ["tags"]}
    model, tool = speaking(family), {"name": "tag", "parameters": parameters}
    result = model.generate("hi", tools=[tool], tool_choice="tag")
    assert result.tool_calls == [ToolCall("tag", {"tags": [1]})]
    with pytest.raises(genloop.ArgumentError, match="tool tag cannot be used.*uniqueItems"):
        model.generate("hi", tools=[tool | {"strict": True}], tool_choice="tag")


ONE = {"properties": {"a": {"const": 1}}, "required": ["a"]}
TWO = {"properties": {"b": {"const": 2}}, "required": ["b"], "additionalProperties": False}


@pytest.mark.parametrize("family", ["Gemma-4", "Hermes JSON", "Qwen XML"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"$ref": "#/$defs/one", "$defs": {"one": ONE}}, {"a": 1}),
        ({"anyOf": [ONE]}, {"a": 1}),
        ({"allOf": [TWO]}, {"b": 2}),
        ({"properties": {"in": ONE | {"type": "object"}}, "required": ["in"]}, {"in": {"a": 1}}),
    ],
)
def test_a_forced_call_has_what_its_schema_lists_and_no_more(family, parameters, arguments):
    model, tools = speaking(family), [{"name": "f", "parameters": parameters}]
    options = {"tool_choice": "f", "logit_bias": {tokens(model, ",")[0]: 50}, "max_new_tokens": 99}
    assert model.generate("hi", tools=tools, **options).tool_calls == [ToolCall("f", arguments)]


class Tree(pydantic.BaseModel):
    twigs: "list[Tree]"


def test_a_functions_unions_and_recursion_can_be_forced():
    def climb(height: int | str | None, tree: Tree):
        pass

    model, twig = speaking("Gemma-4"), "{twigs:[]}"
    for written, height in ((f"{Q}a{Q}", "a"), ("null", None), ("2", 2)):
        call = f"<|tool_call>call:climb{{height:{written},tree:{{twigs:[{twig}]}}}}<tool_call|>"
        result = model.generate("hi", tools=[climb], tool_choice=climb, **urging(model, call))
        assert result.tool_calls[0].arguments == {
            "height": height,
            "tree": {"twigs": [{"twigs": []}]},
        }


def test_a_saved_generator_keeps_its_choice(tmp_path):
    model = speaking("Gemma-4")
    with model.generator(tools=[FIND, PING], tool_choice="ping") as generator:
        generator.append(model.encode("hi"))
        generator.save(tmp_path / "saved")
    with model.restore(tmp_path / "saved") as restored:
        expected = tokens(model, "<|tool_call>call:ping{}<tool_call|>")
        assert [restored.step() for _ in expected] == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "no tools to call"),
        ({"tool_choice": "fnid", "tools": [FIND]}, "'fnid' is not among them: find"),
        ({"tool_choice": 3, "tools": [FIND]}, "auto, none, required"),
        ({"tool_choice": {"type": "allowed_tools"}, "tools": [FIND]}, "needs a mode"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(options, cause):
    with pytest.raises(genloop.ArgumentError, match=cause):
        speaking("Gemma-4").generate("hi", **options)


@pytest.mark.parametrize("family", ["Gemma-4", "Hermes JSON", "Hermes JSON, spelt", "Llama-3 JSON"])
@pytest.mark.parametrize("rule", [{"tool_choice": "required"}, {"json_schema": YES_OR_NO}])
def test_a_continued_message_may_go_on_with_a_constrained_call(family, rule):
    model = speaking(family)
    begun = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Let me look."}]
    options = {"tools": [FIND], "continue_final_message": True, **rule}
    result = model.generate(begun, **options, **urging(model, FAMILIES[family].call))
    assert (result.text, [call.name for call in result.tool_calls]) == ("", ["find"])


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_parameters_may_have_the_name_that_anthropic_or_mcp_gives_them(key):
    model = speaking("Gemma-4")
    tool = {key if name == "parameters" else name: value for name, value in FIND.items()}
    assert shown(model, "hi", tools=[tool]) == shown(model, "hi", tools=[FIND])


def test_a_class_given_as_a_tool_has_only_its_own_docstring():
    class Plain(pydantic.BaseModel):
        place: str

    class Described(pydantic.BaseModel):
        """Finds things."""

    prompt = shown(speaking("Hermes JSON"), "hi", tools=[Plain, Described])
    assert '"name": "Plain", "description": ""' in prompt
    assert '"description": "Finds things."' in prompt
