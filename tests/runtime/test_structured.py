import dataclasses
import decimal
import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

import genloop
from support import shared_model

NAME = "gemma2-oga-gqa"
SAMPLING = {"temperature": 1, "top_k": 0, "max_new_tokens": 120}


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=6)
    legs: int = pydantic.Field(ge=0, le=8)


@pytest.mark.parametrize("schema", [Pet, Pet.model_json_schema()])
@pytest.mark.parametrize("speculate", [None, "ngram", "model"])
def test_a_random_model_writes_valid_json(schema, speculate):
    model = shared_model(NAME)
    for seed in range(5):
        result = model.generate(
            "hi",
            json_schema=schema,
            seed=seed,
            speculate=model if speculate == "model" else speculate,
            **SAMPLING,
        )
        assert result.finish_reason == "stop"
        Pet.model_validate_json(result.text)


class Size(enum.Enum):
    SMALL, LARGE = "small", "large"


@pydantic.with_config(pydantic.ConfigDict(extra="forbid"))
@dataclasses.dataclass
class Bowl:
    size: Size
    is_full: bool


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


def few(kind):
    return Annotated[kind, pydantic.Field(min_length=1, max_length=2)]


@pytest.mark.parametrize(
    "kind",
    [
        Bowl,
        few(list[Cat]),
        Cat | None,
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Size,
        bool,
        tuple[bool, Size],
        few(set[Size]),
        dict[Size, bool],
        pydantic.UUID4,
    ],
    ids=lambda kind: str(kind)[:40],
)
def test_any_type_that_pydantic_describes_is_a_schema(kind):
    for seed in range(3):
        result = shared_model(NAME).generate("hi", json_schema=kind, seed=seed, **SAMPLING)
        assert result.finish_reason == "stop"
        pydantic.TypeAdapter(kind).validate_json(result.text)


@pytest.mark.parametrize(
    ("kind", "start"), [(decimal.Decimal, r"-?\d"), (Path, '"'), (few(dict[int, bool]), r'{"-?\d')]
)
def test_a_type_whose_own_schema_no_grammar_follows_is_a_schema_too(kind, start):
    assert re.match(
        start, shared_model(NAME).generate("hi", json_schema=kind, max_new_tokens=4).text
    )


def test_a_model_may_write_its_own_schema():
    class Fixed(pydantic.BaseModel):
        @classmethod
        def model_json_schema(cls):
            return {"const": "mine"}

    assert shared_model(NAME).generate("hi", json_schema=Fixed).text == '"mine"'


@pytest.mark.parametrize(
    "value", [5, "Pet", [Pet], print, memoryview], ids=lambda v: type(v).__name__
)
def test_what_is_neither_a_schema_nor_such_a_type_is_refused(value):
    with pytest.raises(genloop.ArgumentError, match="json_schema.*Pydantic"):
        shared_model(NAME).generate("hi", json_schema=value)


def test_a_count_may_be_written_as_a_float():
    word = {"type": "string", "minLength": 3.0, "maxLength": 3.0}
    words = {"type": "array", "items": word, "minItems": 2.0, "maxItems": 2.0}
    model = shared_model(NAME)
    result = model.generate("hi", json_schema=words, seed=0, **SAMPLING)
    assert [len(word) for word in json.loads(result.text)] == [3, 3]
    parameters = {"properties": {"words": words}, "required": ["words"]}
    tools = [{"name": "say", "strict": True, "parameters": parameters}]
    (call,) = model.generate("hi", tools=tools, tool_choice="say", seed=0, **SAMPLING).tool_calls
    assert [len(word) for word in call.arguments["words"]] == [3, 3]
    with pytest.raises(genloop.ArgumentError, match="maxLength"):
        model.generate("hi", json_schema=word | {"maxLength": 3.5})


def test_a_regex_and_a_grammar():
    model = shared_model(NAME)
    assert re.fullmatch(
        r"[é日]{3}-\d\d", model.generate("hi", regex=r"[é日]{3}-[0-9]{2}", seed=0, **SAMPLING).text
    )
    grammar = 'start: "(" ITEM ("," ITEM)~2 ")"\nITEM: "a" | "<tool_call>"'
    assert len(model.generate("hi", grammar=grammar, seed=0, **SAMPLING).text.split(",")) == 3


def test_the_constraint_follows_a_rewind():
    model = shared_model(NAME)
    generator, prompt = model.generator(json_schema=Pet, seed=0, **SAMPLING), model.encode("hi")
    generator.append(prompt)
    for kept in (9, 3, 0, None):
        while not generator.finish_reason:
            generator.step()
        Pet.model_validate_json(model.decode(generator.tokens[len(prompt) :]))
        if kept is not None:
            generator.rewind(len(prompt) + kept)


@pytest.mark.parametrize("thinking", [True, False])
def test_reasoning_is_free_only_when_thinking_is_on(thinking):
    model = shared_model(NAME)
    thought, start = (
        model.encode("<|channel>thought\nnot json<channel|>", raw=True)[1:],
        len(model.encode("hi", thinking=thinking)),
    )

    def urge(tokens, logits):
        for token in thought[len(tokens) - start :][:1]:
            logits[token] += 50
        return logits

    result = model.generate(
        "hi", json_schema=Pet, thinking=thinking, seed=0, logits_processors=[urge], **SAMPLING
    )
    assert result.reasoning == ("not json" if thinking else "")
    assert set(json.loads(result.text)) == {"name", "legs"}


@pytest.mark.parametrize(
    "rule",
    [
        {"regex": "("},
        {"grammar": "start: nothing"},
        {"json_schema": {"type": "colour"}},
        {"regex": "a" * (2 << 20)},
    ],
    ids=len,
)
def test_a_bad_or_enormous_grammar_is_refused(rule):
    with pytest.raises(genloop.ArgumentError, match=next(iter(rule))):
        shared_model(NAME).stream("hi", **rule)


def test_a_schema_may_come_in_openais_wrapper():
    wrapped = {"name": "answer", "schema": {"type": "boolean"}, "strict": True}
    assert shared_model(NAME).generate("hi", json_schema=wrapped).text in ("true", "false")


def test_a_marker_spelt_within_a_constrained_answer_is_text():
    text = "a<|channel>thought\nb"
    assert shared_model(NAME).generate("hi", regex=r"a<\|channel>thought\nb").text == text
