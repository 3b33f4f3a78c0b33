"""The rewrites that only save time: each happens where it should, and changes no result."""

import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from derived import attention_nodes, constant, edited_graph, set_attribute
from genloop.api.model import runtime_of
from genloop.engine.direct import next_logits
from genloop.providers.table import ORT_VERSION, PROVIDERS
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop.runtime.warming import tune_kernels
from genloop_models import families
from genloop_models.convert import convert
from genloop_models.convert.package import build_graphs, write_graphs_and_configs
from genloop_models.convert.recipe import Recipe
from genloop_models.graph.patterns import dims
from genloop_models.graph.shapes import declare_shapes
from genloop_models.package.package import read_package
from genloop_models.planning import planner
from genloop_models.planning.plan import EMBEDDING_ROLES
from genloop_models.planning.prepared import PlanOptions
from support import (
    DATA,
    assert_close,
    cases,
    check_case,
    cold_logits,
    copy_package,
    counting_tokens,
    fresh_model,
    package,
    random_tokens,
)

CPU, CUDA = PROVIDERS["cpu"].capabilities, PROVIDERS["cuda"].capabilities
EDGE = DATA / "checkpoints" / "gemma4-edge"
SIZES = json.loads((DATA / "families" / "gemma4_sizes.json").read_text())
needs_newest = pytest.mark.skipif(ORT_VERSION < (1, 32), reason="needs onnxruntime 1.32")


def planned(folder, target):
    prepared = planner.make_plan(read_package(folder), PlanOptions(target), has_weights=False)
    return prepared.plan, onnx.load_from_string(prepared.graphs["decoder"].content).graph


def plan_for(monkeypatch, target, mode="auto"):
    """Let the CPU run the graph that another provider would get."""
    monkeypatch.setattr(LoadOptions, "plan_options", lambda *_: PlanOptions(target, mode))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    "source",
    [EDGE, package("edge-split-gqa"), package("edge-split-attention")],
    ids=lambda path: path.name,
)
def test_kv_shared_layers_see_only_the_wanted_row(source, provider, tmp_path, monkeypatch):
    entry = PROVIDERS[provider]
    target = replace(
        entry.capabilities, max_merged_projection_bytes=0, has_fast_transposed_matmul=False
    )
    plan_for(monkeypatch, target, "auto" if entry.aliases_buffers else "swap")
    options = LoadOptions("cpu", precision="fp32", threads=1, profile_prefix=str(tmp_path / "run"))
    runtime, case = Runtime(source, options), cases(source)["window_x5"]
    sequence = runtime.engine.new_sequence()
    sequence.extend(case["prompt_ids"])
    assert_close(next_logits(runtime.engine, sequence), case["prompt_logits"])
    profile = runtime.decoder.runner().session.end_profiling()
    rows = {4: set(), 5: set(), 6: set(), 8: set()}
    for event in json.loads((tmp_path / profile).read_text()):
        for layer, seen in rows.items():
            if f"layers.{layer}/" in event["name"] and event["args"].get("op_name") == "Gelu":
                seen.add(event["args"]["output_type_shape"][0]["float"][1])
    # Layer 5 writes the last cache, so its MLP is the first to see one token.
    assert rows == {4: {80}, 5: {1}, 6: {1}, 8: {1}}


@pytest.mark.parametrize(
    "source", [EDGE, package("moe-split-attention")], ids=lambda path: path.name
)
def test_a_step_of_a_split_package_is_one_call(source):
    model = fresh_model(source, precision="fp32", prefill_chunk=7)
    programs = runtime_of(model).plan.programs.values()
    assert not any(feed.role in EMBEDDING_ROLES for program in programs for feed in program.feeds)
    for case in cases(source).values():
        check_case(model, case)


def test_an_embedding_graph_that_is_not_proved_runs_apart(tmp_path):
    folder = copy_package("moe-split-attention", tmp_path / "model")
    with edited_graph(folder / "embedding" / "model.onnx") as graph:
        at, where = next((i, n) for i, n in enumerate(graph.node) if n.op_type == "Where")
        test, where.input[0] = where.input[0], "both"
        graph.node.insert(at, onnx.helper.make_node("Or", [test, test], ["both"]))
    model = fresh_model(folder)
    assert any("left apart, because it places" in note for note in runtime_of(model).plan.rewrites)
    for case in cases("moe-split-attention").values():
        check_case(model, case)


def test_a_sampled_image_token_is_embedded_as_the_separate_graph_would():
    name = "edge-split-gqa"
    logits = []
    for model in (fresh_model(name), fresh_model(name, rewrite=False)):
        sequence = runtime_of(model).engine.new_sequence()
        sequence.extend(
            [*random_tokens(5), runtime_of(model).package.placeholder_ids["image"], 200]
        )
        logits.append(next_logits(runtime_of(model).engine, sequence))
    assert_close(*logits)


@needs_newest
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotation_inside_attention_keeps_absolute_positions(tmp_path, monkeypatch, interleaved):
    folder = copy_package("gemma2-oga-gqa", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        for node in attention_nodes(graph):
            set_attribute(node, "rotary_interleaved", interleaved)
    prompts = [random_tokens(length, length) for length in (3, 70)]
    expected = [cold_logits(folder, prompt) for prompt in prompts]
    answers = fresh_model(folder).generate_batch(prompts, max_new_tokens=30, ignore_eos=True)
    plan_for(monkeypatch, replace(CPU, gqa_fuses_norm_and_rope=True))
    model = fresh_model(folder, prefill_chunk=7)
    assert "rotation inside it" in runtime_of(model).plan.layers[0].rewrites
    for prompt, logits in zip(prompts, expected, strict=True):
        generator = model.generator()
        generator.append(prompt)
        assert_close(generator.logits(), logits)
    batched = model.generate_batch(prompts, max_new_tokens=30, ignore_eos=True)
    assert [result.token_ids for result in batched] == [result.token_ids for result in answers]


@needs_newest
def test_norms_with_different_epsilons_stay_outside_attention(tmp_path):
    folder = copy_package(DATA / "families" / "fp16-edge-gqa", tmp_path / "model")
    assert {layer.rewrites[1] for layer in planned(folder, CUDA)[0].layers} == {
        "norms and rotation inside it"
    }
    with edited_graph(folder / read_package(folder).graphs.decoder) as graph:
        norm = next(
            n for n in graph.node if n.input[1:] and "layers.0.self_attn.q_norm" in n.input[1]
        )
        set_attribute(norm, "epsilon", 0.5)
    assert planned(folder, CUDA)[0].layers[0].rewrites[1] == "rotation inside it"


@needs_newest
@pytest.mark.parametrize("size", SIZES)
def test_every_published_size_is_captured_on_cuda(size, tmp_path):
    config = SIZES[size]
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "config.json").write_text(json.dumps(config))
    model = families.read_architecture(config)
    graphs, _ = build_graphs(model, Recipe.choose("int4", CUDA))
    write_graphs_and_configs(tmp_path / "checkpoint", tmp_path, model, graphs)
    plan, graph = planned(tmp_path, CUDA)
    program, counts = plan.programs["decoder"], Counter(node.op_type for node in graph.node)
    assert (program.capturable, program.why_uncaptured, program.tuned_matmuls) == (True, "", True)
    assert counts["QMoE"] == (len(model.layers) if model.experts else 0)
    assert counts["Cast"] < 10
    # Only the full layers, whose heads are too large for the GQA form, rotate outside it.
    assert counts["RotaryEmbedding"] <= 2 * sum(not layer.window for layer in model.layers)


@needs_newest
def test_matmuls_that_the_tuned_kernels_would_miscompute_do_without_them(tmp_path):
    plan, _ = planned(convert(EDGE, tmp_path, "int4", CUDA), CUDA)
    assert not plan.programs["decoder"].tuned_matmuls
    assert any("no multiple of 64" in note for note in plan.rewrites)


def test_an_uneven_split_is_sliced_so_that_the_step_can_be_captured(tmp_path, monkeypatch):
    folder = copy_package("gemma2-oga-gqa", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        at, gelu = next((i, n) for i, n in enumerate(graph.node) if "Gelu" in n.op_type)
        source, gelu.input[0] = gelu.input[0], "joined"
        width = next(v for v in graph.value_info if v.name == source).type.tensor_type.shape.dim[2]
        sizes = constant(graph, "uneven", [width.dim_value - 1, 1])
        graph.node.insert(at, onnx.helper.make_node("Sub", ["most", "rest"], ["less"]))
        graph.node.insert(
            at, onnx.helper.make_node("Split", [source, sizes], ["most", "rest"], axis=-1)
        )
        graph.node.insert(
            at + 2, onnx.helper.make_node("Concat", ["less", "rest"], ["joined"], axis=-1)
        )
    expected = cold_logits(folder, tokens := random_tokens(30))
    plan_for(monkeypatch, replace(CPU, capturable_operators=CUDA.capturable_operators))
    model = fresh_model(folder)
    assert "1 uneven splits sliced" in runtime_of(model).plan.rewrites
    assert runtime_of(model).plan.programs["decoder"].why_uncaptured.startswith("Concat node")
    generator = model.generator()
    generator.append(tokens)
    assert_close(generator.logits(), expected)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--precision", "fp32"], "Split node .* host memory"),
        (["--precision", "fp16", "--cache-mode", "swap"], "layer 0 .* in place"),
        (["--precision", "fp16", "--no-rewrite"], ".* exported"),
    ],
)
def test_inspect_says_why_a_step_is_not_captured(cli, arguments, reason):
    folder = DATA / "checkpoints" / "gemma4-moe"
    _, printed, _ = cli("inspect", folder, "--provider", "cuda", *arguments)
    assert re.search(f"Graph capture +no: {reason}", printed)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize(
    "name", ["checkpoints/gemma4-moe", "families/gemma4-text", "families/llama"]
)
def test_declared_shapes_are_the_real_ones(tmp_path, name, precision):
    model = ir.load(convert(DATA / name, tmp_path, precision, CPU) / "model.onnx")
    declare_shapes(model.graph)
    declared = {v: dims(v) for node in model.graph for v in node.outputs if v.name and dims(v)}
    assert len(declared) > len(model.graph) / 3
    for value in declared.keys() - set(model.graph.outputs):
        value.shape = None
        model.graph.outputs.append(value)
    ir.save(model, tmp_path / "opened.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "opened.onnx")
    sizes = {"batch": 2, "sequence_len": 5, "total_sequence_len": 5, "past_sequence_len": 0}
    feeds = {
        value.name: np.ones([sizes.get(str(d), d) for d in value.shape], value.dtype.numpy())
        for value in model.graph.inputs
    }
    results = session.run([value.name for value in declared], feeds)
    for shape, result in zip(declared.values(), results, strict=True):
        assert all(size in (-1, real) for size, real in zip(shape, result.shape, strict=True))


def test_warming_up_meets_every_power_of_two_and_leaves_nothing():
    model = fresh_model("gemma2-oga-gqa", prefill_chunk=24)
    with counting_tokens(model) as steps:
        tune_kernels(runtime_of(model).engine)
    assert set(steps) == {1, 2, 4, 8, 16, 24}
    assert not any(cache.length for cache in runtime_of(model).engine.pool.caches)


def test_the_layers_own_inputs_are_cut_by_splits_of_a_limited_width(tmp_path, monkeypatch):
    folder = convert(EDGE, tmp_path, "fp32", CPU)
    plan_for(monkeypatch, replace(CPU, max_split_outputs=5))
    model = fresh_model(folder, prefill_chunk=8)
    # Four Slices cut every token, and six cut only the wanted rows. Of those six, five are joined.
    assert "9 slices joined into splits" in runtime_of(model).plan.rewrites
    check_case(model, cases(EDGE)["window_x5"])


@pytest.mark.parametrize("name", ["edge-split-attention", "moe-split-attention"])
def test_a_graph_for_prompts_takes_query_heads_in_turn(monkeypatch, tmp_path, name):
    # Only a graph beside the fused kernels is written so, and those do not run on the CPU.
    rewrite, wanted = (
        planner.rewrite_decoder,
        replace(CPU, max_gqa_group_size=1, has_fast_transposed_matmul=True),
    )
    monkeypatch.setattr(
        planner, "rewrite_decoder", lambda graph, *_, **__: rewrite(graph, prefill_only=True)
    )
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    plan_for(monkeypatch, wanted)
    model = fresh_model(name, prefill_chunk=24)
    plan = runtime_of(model).plan
    full = next(layer for layer in plan.layers if not layer.window)
    assert plan.programs["decoder"].score_heads == full.kv_heads < full.heads
    check_case(model, cases(name)["window_x5"])
