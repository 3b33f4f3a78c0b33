"""A package suits the provider that it was converted for, and onnxruntime-genai loads it."""

import re
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from genloop.providers.table import PROVIDERS
from genloop_models.convert import convert
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import ArgumentError, GenloopWarning
from genloop_models.graph.file import load_graph
from genloop_models.graph.preflight import find_problems
from genloop_models.planning.rewrite.providers.narrow import pad_narrow_matrices
from models.convert.harness import (
    CHECKPOINTS,
    CPU,
    TOLERANCE,
    PlainLoop,
    expected,
    relative_error,
    sample_logits,
)

HIP, WEBGPU = PROVIDERS["hip"].capabilities, PROVIDERS["webgpu"].capabilities


def operators(package):
    return [node.op_type for node in ir.load(package / "model.onnx").graph]


def test_an_expert_that_no_token_chose_is_not_computed(package):
    """Its weights are made NaN, which a share of zero would not hide."""
    folder = package("gemma4-moe")
    loop = PlainLoop(folder)
    wanted = loop.logits([[2]])
    graph = ir.load(folder / "model.onnx").graph
    unaffected = 0
    for name in (n for n in graph.initializers if n.startswith("layers.0.experts.gate_up_proj")):
        poison = np.full(graph.initializers[name].shape.numpy(), np.nan, np.float32)
        options, value = (
            onnxruntime.SessionOptions(),
            onnxruntime.OrtValue.ortvalue_from_numpy(poison),
        )
        options.add_initializer(name, value)
        loop.graphs["decoder"] = onnxruntime.InferenceSession(folder / "model.onnx", options)
        unaffected += np.allclose(loop.logits([[2]]), wanted, 0, TOLERANCE)
    assert unaffected == 2  # Of four, with two routed.


@pytest.mark.parametrize("kernel", ["dense", "swiglu_int4"])
def test_unrouted_experts_are_exact_and_their_cost_is_stated(tmp_path, package, kernel):
    with pytest.warns(GenloopWarning, match="all 4 experts instead of 2.* 2 times"):
        dense = convert(
            CHECKPOINTS["gemma4-moe"], tmp_path, "fp32", replace(CPU, expert_kernel=kernel)
        )
    grouped = package("gemma4-moe")
    np.testing.assert_allclose(sample_logits(dense), sample_logits(grouped), 0, TOLERANCE)


def test_fused_experts_differ_only_by_their_stated_approximation(tmp_path, package):
    target = replace(CPU, expert_kernel="swiglu_int4")
    with pytest.warns(GenloopWarning, match="sigmoid"):
        fused = convert(CHECKPOINTS["gemma4-clipped"], tmp_path, "int4", target)
    assert operators(fused).count("QMoE") == 4
    exact, rounded = (sample_logits(package("gemma4-clipped", p)) for p in ("fp32", "int4"))
    assert relative_error(sample_logits(fused), rounded) < 0.5 * relative_error(rounded, exact)


@pytest.mark.filterwarnings("ignore:This provider:genloop.GenloopWarning")
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_hip_can_run_every_node(package, name, precision):
    folder, found = package(name, precision, HIP), []
    for path in folder.glob("*.onnx"):
        pad_narrow_matrices(file := load_graph(folder, path.name), HIP)  # As loading does.
        found += find_problems(file.model, HIP)
    # Loading rewrites the layers that share a cache.
    shared = "an empty K and V|another layer's cache|GroupQueryAttention.*nothing reads"
    assert [problem for problem in found if not re.search(shared, problem)] == []


@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-clipped"])
@pytest.mark.filterwarnings("ignore:This provider cannot route")
def test_an_encoder_does_without_attention_nodes_where_it_must(package, name):
    folder = package(name, "fp32", WEBGPU)
    assert find_problems(ir.load(folder / "vision.onnx"), WEBGPU) == []
    _, arrays = expected(CHECKPOINTS[name])
    padding = [(0, 0), (0, 9), (0, 0)]
    features = PlainLoop(folder).encode(
        np.pad(arrays["image.pixel_values"], padding),
        np.pad(arrays["image.pixel_position_ids"], padding, constant_values=-1),
    )
    np.testing.assert_allclose(features, arrays["image.image_features"], 0, TOLERANCE)


def test_a_recipe_is_spelt_as_in_the_names_of_stored_conversions():
    assert repr(Recipe.choose("int4", HIP)) == (
        "Recipe(precision='int4', dtype='float16', experts='swiglu_int4', has_attention=True, "
        "has_bfloat16=False, int8_blocks=(128, 64, 32), saves_launches=True, stream_scale=2, "
        "fused_gates=False, scaled_layers=(), spared_norms=frozenset())"
    )


def test_a_type_that_the_provider_lacks_is_refused(tmp_path):
    target = replace(CPU, dtypes=frozenset({"float32"}))
    with pytest.raises(ArgumentError, match="cannot compute in float16"):
        convert(CHECKPOINTS["llama"], tmp_path, "fp16", target)
    with pytest.raises(ArgumentError, match="fp32, fp16, bf16, int8, int4, not 'int3'"):
        convert(CHECKPOINTS["llama"], tmp_path, "int3", CPU)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_onnxruntime_genai_generates_the_expected_tokens(oga, package, name):
    case = expected(CHECKPOINTS[name])[0]["short"]
    model = oga.Model(str(package(name)))
    parameters = oga.GeneratorParams(model)
    parameters.set_search_options(max_length=len(case["prompt_ids"] + case["generated_ids"]))
    generator = oga.Generator(model, parameters)
    generator.append_tokens(case["prompt_ids"])
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == case["prompt_ids"] + case["generated_ids"]
