"""The default model, which is downloaded on first use."""

import json

import pytest

import genloop
from support import DATA


@pytest.fixture(scope="module")
def model(default_model):
    with genloop.load(default_model, provider="cpu", precision="fp32", threads=1) as loaded:
        yield loaded


def test_float32_gives_the_greedy_tokens_of_transformers(model):
    cases = json.loads((DATA / "families" / "smollm2_greedy.json").read_text("utf-8"))["cases"]
    assert [model.encode(case["messages"]) for case in cases] == [
        case["prompt_ids"] for case in cases
    ]
    results = model.generate_batch([case["messages"] for case in cases], max_new_tokens=48)
    for result, case in zip(results, cases, strict=True):
        assert result.token_ids == case["generated_ids"][: len(result.token_ids)]
        assert len(result.token_ids) == 48 or result.finish_reason == "stop"


def test_byte_level_text_survives_and_gains_no_bos(model):
    text = "naïve 😀 日本\0 end"
    assert model.decode(model.encode(text, raw=True)) == text
    assert len(model.encode("a\0b", raw=True)) == 3
    assert model.encode("say <|im_end|> now").count(2) == model.encode("say").count(2)


def test_seeded_samples_under_a_schema_are_valid(model):
    properties = {
        "name": {"type": "string", "maxLength": 12},
        "legs": {"type": "integer", "maximum": 8, "minimum": 0},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    seeds = [{"seed": seed} for seed in range(8)]
    for result in model.generate_batch(
        ["Describe an animal as JSON."] * 8, seeds, json_schema=schema, temperature=1
    ):
        assert set(json.loads(result.text)) == set(properties)
