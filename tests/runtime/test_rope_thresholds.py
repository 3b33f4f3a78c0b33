"""Keys that depend on the sequence's total length, as with LongRoPE.

The references are the same graphs with one rotary table or the other, run in one call.
"""

import json
from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import genloop
from derived import constant, edited_graph, long_tables, prepend, rename, tables_behind_an_if
from genloop.api.model import runtime_of
from support import (
    assert_close,
    cold_logits,
    copy_package,
    counting_tokens,
    edit_json,
    fresh_model,
    random_tokens,
    shared_model,
)

THRESHOLD = 24
TOKENS = random_tokens(60)
node = helper.make_node


def stretched_positions(folder, *nodes):
    """Copy a package, and multiply its positions by `stretch`, which `nodes` compute.

    As in transformers' code, they start from the largest position.
    """
    with edited_graph(copy_package("llama-optimum", folder) / "model.onnx") as graph:
        rename(graph, "position_ids", "stretched")
        for name, value in {
            "one": 1,
            "three": 3,
            "bound": THRESHOLD,
            "root": np.float32(0.5),
        }.items():
            constant(graph, name, value)
        prepend(
            graph,
            node("ReduceMax", ["position_ids"], ["last"], keepdims=0),
            *nodes,
            node("Mul", ["position_ids", "stretch"], ["stretched"]),
        )
    return folder


def chosen_by(*nodes):
    return [*nodes, node("Where", ["is_long", "three", "one"], ["stretch"])]


TOTAL = node("Add", ["last", "one"], ["total"])
COMPARISONS = {
    "total > bound": [TOTAL, node("Greater", ["total", "bound"], ["is_long"])],
    "bound < total": [TOTAL, node("Less", ["bound", "total"], ["is_long"])],
    "last >= bound": [node("GreaterOrEqual", ["last", "bound"], ["is_long"])],
    "not last < bound": [
        node("Less", ["last", "bound"], ["is_short"]),
        node("Not", ["is_short"], ["is_long"]),
    ],
}


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    """A package with a RoPE threshold, and a function that gives its reference logits."""
    root = tmp_path_factory.mktemp("thresholds")
    long = long_tables(root / "long")

    @cache
    def expected(*tokens):
        return cold_logits(long if len(tokens) > THRESHOLD else "gemma2-oga-gqa", tokens)

    return tables_behind_an_if(root / "switching", THRESHOLD), expected


@pytest.mark.parametrize("options", [{}, {"rewrite": False}, {"cache_mode": "swap"}])
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 3)), min_size=1, max_size=4),
)
@settings(max_examples=8)
def test_appends_rewinds_and_steps_across_the_threshold(phi, options, moves):
    folder, expected = phi
    with shared_model(folder, prefill_chunk=7, **options).generator(ignore_eos=True) as generator:
        for length, steps in [(THRESHOLD - 1, 3), *moves]:
            if length <= len(generator.tokens):
                generator.rewind(length)
            else:
                generator.append(TOKENS[len(generator.tokens) : length])
            for _ in range(steps):
                assert_close(generator.logits(), expected(*generator.tokens))
                generator.step()
            assert_close(generator.logits(), expected(*generator.tokens))


def greedy(expected, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(expected(*tokens).argmax()))
    return tokens[len(prompt) :]


def test_a_prefix_is_reused_only_on_its_own_side(phi):
    folder, expected = phi
    model = fresh_model(folder, prefill_chunk=7)
    assert runtime_of(model).plan.layers[0].rewrites[-1] == "window owned by the runtime"
    for length, reused in ((14, 0), (16, 14), (40, 0), (50, 40), (18, 16)):
        result = model.generate(TOKENS[:length], max_new_tokens=1, temperature=0)
        assert result.usage.cached_tokens == reused
        assert result.token_ids == greedy(expected, TOKENS[:length], 1)


def test_drafts_and_batches_across_the_threshold(phi):
    folder, expected = phi
    model, prompts = shared_model(folder, prefill_chunk=7), [TOKENS[:18], TOKENS[10:40]]
    options = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
    answers = [greedy(expected, prompt, 12) for prompt in prompts]
    with counting_tokens(model, by_row=True) as sizes:
        assert [r.token_ids for r in model.generate_batch(prompts, **options)] == answers
    assert max(sizes) == 2
    drafted = model.generate(prompts[0], speculate=fresh_model(folder), **options)
    assert drafted.token_ids == answers[0]
    assert drafted.usage.accepted_tokens


@pytest.mark.parametrize("length", [THRESHOLD, THRESHOLD + 1])
def test_a_text_is_scored_on_the_side_of_its_whole_length(phi, length):
    model, tokens = shared_model(phi[0], prefill_chunk=7), TOKENS[:length]
    one_table = phi[0].with_name("long") if length > THRESHOLD else "gemma2-oga-gqa"
    expected = np.array(
        shared_model(one_table, rewrite=False, prefill_chunk=2048).score(tokens).logprobs
    )
    assert_close(model.score(tokens).logprobs, expected)
    scored = model.generate(tokens, prompt_logprobs=0, max_new_tokens=2).prompt_logprobs
    assert_close([token.logprob for token in scored], expected)


def test_stacked_tables_can_be_captured(phi, cli):
    facts = json.loads(cli("inspect", phi[0], "--provider", "cuda", "--json")[1])
    assert (facts["switches"], facts["why_uncaptured"]) == ([THRESHOLD], "")


@pytest.mark.parametrize("length", [THRESHOLD, THRESHOLD + 1, 120])
def test_verify_passes_on_either_side_and_says_if_it_stayed_short(phi, cli, length):
    status, printed, _ = cli("verify", phi[0], "--provider", "cpu", "--length", length, "--json")
    found = json.loads(printed)
    assert (status, list(found["checks"])) == (0, ["text", "batch"])
    assert ("long rotary table" in found["unchecked"]) == (length == THRESHOLD)


def test_a_saved_generator_goes_on_past_the_threshold(phi, tmp_path):
    folder, expected = phi
    model = shared_model(folder, prefill_chunk=7)
    with model.generator() as generator:
        generator.append(TOKENS[:20])
        generator.logits()
        generator.save(tmp_path / "saved")
    with model.restore(tmp_path / "saved") as restored:
        restored.append(TOKENS[20:30])
        assert_close(restored.logits(), expected(*TOKENS[:30]))


@pytest.mark.parametrize("comparison", COMPARISONS)
def test_a_threshold_on_the_largest_position(tmp_path, comparison):
    folder = stretched_positions(tmp_path / "model", *chosen_by(*COMPARISONS[comparison]))
    long = stretched_positions(tmp_path / "long", node("Identity", ["three"], ["stretch"]))
    with fresh_model(folder, prefill_chunk=7).generator() as generator:
        generator.append(TOKENS[:THRESHOLD])
        assert_close(generator.logits(), cold_logits("llama-optimum", TOKENS[:THRESHOLD]))
        generator.append(TOKENS[THRESHOLD : THRESHOLD + 1])
        assert_close(generator.logits(), cold_logits(long, TOKENS[: THRESHOLD + 1]))


@pytest.mark.parametrize(
    "nodes",
    [
        [
            node("Max", ["last", "bound"], ["longest"]),
            node("Cast", ["longest"], ["as_float"], to=TensorProto.FLOAT),
            node("Pow", ["as_float", "root"], ["factor"], name="culprit"),
            node("Cast", ["factor"], ["stretch"], to=TensorProto.INT64),
        ],
        chosen_by(
            node("Mul", ["last", "three"], ["tripled"]),
            node("Greater", ["tripled", "bound"], ["is_long"], name="culprit"),
        ),
        [node("Div", ["last", "bound"], ["stretch"])],
    ],
)
def test_any_other_dependence_on_the_length_is_refused(tmp_path, nodes):
    with pytest.raises(genloop.ModelError, match="total length"):
        fresh_model(stretched_positions(tmp_path / "model", *nodes))


def test_tables_that_a_provider_switches_serve_up_to_the_threshold(tmp_path):
    def configure(config):
        options = [{"webgpu": {"multiRotaryCacheConcatOffset": str(THRESHOLD)}}]
        config["model"]["decoder"]["session_options"]["provider_options"] = options

    edit_json(copy_package("gemma2-oga-gqa", tmp_path / "model") / "genai_config.json", configure)
    with pytest.warns(genloop.GenloopWarning, match="multiRotaryCacheConcatOffset"):
        model = fresh_model(tmp_path / "model")
    with pytest.raises(genloop.TooLongError):
        model.generate(TOKENS[: THRESHOLD + 1])


def test_tables_that_nothing_switches_serve_up_to_the_threshold(tmp_path):
    path = copy_package("gemma2-oga-gqa", tmp_path / "model") / "model.onnx"
    model = onnx.load(path)
    del model.graph.value_info[:]
    for table in (tensor for tensor in model.graph.initializer if tensor.name.endswith("_cache")):
        rows = np.resize(onnx.numpy_helper.to_array(table), (4096 + 8192, 8))
        table.CopyFrom(onnx.numpy_helper.from_array(rows, table.name))
    onnx.save(model, path)
    phi = {"type": "phi3", "context_length": 8192}
    edit_json(path.with_name("genai_config.json"), lambda config: config["model"].update(phi))
    with pytest.warns(genloop.GenloopWarning, match="4,096 tokens"):
        assert fresh_model(path.parent).context_length == 4096
