"""Caches in int8: those that an export has, and those that `kv_precision` makes."""

import json
import re

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto

import assistants
import genloop
from derived import attention_nodes, edited_graph, set_attribute
from genloop.api.model import runtime_of
from genloop.providers.table import ORT_VERSION
from genloop_models.planning.analysis.encoding import hadamard
from gpus import cache_of
from random_checkpoints import random_checkpoint
from support import (
    DATA,
    assert_close,
    case_images,
    cases,
    copy_package,
    counting_tokens,
    fresh_model,
    needs_int8_kernels,
    package,
    random_tokens,
    shared_model,
)

EXPORT = DATA / "int8-cache"
REROUNDED = 0.02  # A value halfway between two int8 steps may round either way.
ROUNDED = 0.04  # The relative distance from a float cache's logits. A wrong scale gives over 0.3.
TOKENS = random_tokens(60)


def int8_model(name, **options):
    return shared_model(name, kv_precision="int8", prefill_chunk=7, **options)


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def logits_and_rows(model, tokens=TOKENS, **options):
    with model.generator(**options) as generator:
        generator.append(tokens)
        logits = generator.logits()
        return logits, {name: rows for name, _, rows in cache_of(generator).export()}


@pytest.mark.parametrize("options", [{}, {"cache_mode": "swap"}, {"rewrite": False}])
@needs_int8_kernels
def test_an_export_matches_transformers_rounding_alike(options):
    model = shared_model(EXPORT, prefill_chunk=7, **options)
    for case in cases(EXPORT).values():
        with model.generator() as generator:
            generator.append([*case["prompt_ids"], *case["generated_ids"][:-1]])
            assert_close(generator.logits(), case["last_logits"], REROUNDED)
            generator.rewind(len(case["prompt_ids"]))
            assert_close(generator.logits(), case["prompt_logits"], REROUNDED)


@needs_int8_kernels
def test_an_export_is_updated_in_place_within_its_windows():
    model = shared_model(EXPORT, prefill_chunk=7)
    groups = runtime_of(model).plan.groups
    assert [(g.update, g.retention) for g in groups] == [("inplace", "window"), ("inplace", "full")]
    rows = logits_and_rows(model, random_tokens(200))[1]
    assert {values.dtype.name for values in rows.values()} == {"int8"}
    assert sorted(values.shape[1] < 40 for values in rows.values()) == [False] * 2 + [True] * 4


@pytest.mark.parametrize("dtype", [TensorProto.UINT8, TensorProto.FLOAT8E4M3FN])
def test_other_quantised_caches_are_refused(tmp_path, dtype):
    with edited_graph(copy_package(EXPORT, tmp_path / "model") / "model.onnx") as graph:
        for value in graph.input[3:]:
            value.type.tensor_type.elem_type = dtype
    with pytest.raises(genloop.ModelError, match="only int8"):
        fresh_model(tmp_path / "model")


@needs_int8_kernels
def test_an_export_with_one_scale_for_each_tensor(tmp_path):
    model = onnx.load(copy_package(EXPORT, folder := tmp_path / "model") / "model.onnx")
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name.endswith("_scale")):
        largest = onnx.numpy_helper.to_array(tensor).max(keepdims=True)
        tensor.CopyFrom(onnx.numpy_helper.from_array(largest, tensor.name))
    for node in attention_nodes(model.graph):
        for letter in "kv":
            set_attribute(node, f"{letter}_quant_type", "PER_TENSOR")
    onnx.save(model, folder / "model.onnx")
    rewritten, exported = (fresh_model(folder, rewrite=rewrite) for rewrite in (True, False))
    assert not any(layer.reason for layer in runtime_of(rewritten).plan.layers)
    assert_close(logits_and_rows(rewritten)[0], logits_and_rows(exported)[0], REROUNDED)


@pytest.mark.parametrize("size", [8, 24, 80, 96, 256])
def test_the_rotation_is_orthogonal_and_spreads_any_channel(size):
    rotation = hadamard(size)
    assert_close(rotation @ rotation.T, np.eye(size), 1e-5)
    assert np.abs(rotation).max() <= 1.001 * np.sqrt(2 / size)
    assert np.abs(np.ones(size) @ rotation).max() < 4


def test_the_rotation_stays_that_of_saved_files():
    assert np.sign(hadamard(8)[:, 0]).tolist() == [1, 1, -1, 1, 1, 1, 1, -1]


@pytest.mark.parametrize(
    "name",
    [
        "edge-split-gqa",  # KV-shared layers, and a norm that is spelt out.
        "moe-static-attention",
        "gemma2-oga-gqa",  # Packed QKV, rotated by the node, with no norms of heads.
        DATA / "families" / "fp16-moe-attention",
    ],
)
@needs_int8_kernels
def test_logits_stay_near_those_of_a_float_cache(name):
    expected, floats = logits_and_rows(shared_model(name, prefill_chunk=7))
    logits, rows = logits_and_rows(int8_model(name))
    assert 0 < distance(logits, expected) < ROUNDED
    assert [(x.shape, x.dtype) for x in rows.values()] == [
        (x.shape, np.int8) for x in floats.values()
    ]


def stored_weights(folder, suffix):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return next(values for name, values in tensors.items() if name.endswith(f"layers.0.{suffix}"))


def check_first_layer(folder, precision, key_scale, value_scale, slack=0):
    """Check that layer 0's int8 rows encode its float rows, as no earlier rounding affects them."""
    floats, rows = (
        logits_and_rows(fresh_model(folder, precision=precision, kv_precision=kv), TOKENS[:12])[1]
        for kv in (None, "int8")
    )
    for part, scale in (("key", key_scale), ("value", value_scale)):
        exact, found = floats[f"past_key_values.0.{part}"], rows[f"past_key_values.0.{part}"]
        steps = np.clip(exact @ hadamard(exact.shape[-1]) / scale, -128, 127)
        assert (np.abs(found - steps) <= 0.501 + slack * np.abs(steps)).all()


@needs_int8_kernels
def test_normed_heads_with_outliers_are_clipped_at_four_times_the_weights_rms(tmp_path):
    def with_outliers(name, values):
        return values * np.where(np.arange(len(values)) < 2, 10, 1) if "k_norm" in name else values

    folder = random_checkpoint(tmp_path, DATA / "families" / "gemma4-text", with_outliers)
    rms = np.sqrt(np.mean(stored_weights(folder, "self_attn.k_norm.weight") ** 2))
    check_first_layer(folder, "fp32", 4 * rms / 127, 4 / 127)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [("gemma4-text", "k_norm.weight"), ("qwen2", "k_proj.weight"), ("qwen2", "v_proj.weight")],
)
@needs_int8_kernels
def test_a_layer_with_a_pair_of_huge_channels_stays_in_floats(tmp_path, family, tensor):
    def with_outliers(name, values):
        if name.endswith(f"layers.0.self_attn.{tensor}"):
            values[:2] *= 100
        return values

    folder = random_checkpoint(tmp_path, DATA / "families" / family, with_outliers)
    floats, model = (fresh_model(folder, precision="fp32", kv_precision=p) for p in (None, "int8"))
    first, second = runtime_of(model).plan.layers[:2]
    assert (first.is_int8, second.is_int8) == (False, True)
    assert "far larger than the rest" in first.why_not_int8
    assert 0 < distance(logits_and_rows(model)[0], logits_and_rows(floats)[0]) < ROUNDED


@pytest.mark.parametrize(("precision", "slack"), [("fp32", 0), ("int8", 0.002), ("int4", 0.03)])
@needs_int8_kernels
def test_other_heads_take_their_scales_from_the_projections(tmp_path, precision, slack):
    def uneven(name, values):
        is_scaled = any(part in name for part in ("k_proj", "v_proj", "input_layernorm"))
        return (values.T * np.geomspace(0.1, 5, len(values))).T if is_scaled else values

    sizes = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    like = DATA / "families" / "qwen2"
    folder = random_checkpoint(tmp_path, like, uneven, head_dim=24, **sizes)
    gain, scales = stored_weights(folder, "input_layernorm.weight"), []
    for letter, clip in (("k", 8), ("v", 5)):
        matrix, bias = (
            stored_weights(folder, f"self_attn.{letter}_proj.{part}") for part in ("weight", "bias")
        )
        squares = ((matrix * gain) ** 2).sum(axis=1) + bias**2
        scales.append(clip * np.sqrt(squares.reshape(2, 1, 24).mean(axis=2, keepdims=True)) / 127)
    check_first_layer(folder, precision, *scales, slack)


@needs_int8_kernels
def test_an_image_and_the_text_after_it_share_the_cache():
    case, model = cases("moe-split-attention")["image"], int8_model("moe-split-attention")
    assert all(layer.is_int8 for layer in runtime_of(model).plan.layers)
    with model.generator(images=case_images(case)) as generator:
        generator.append(case["prompt_ids"])
        assert distance(generator.logits(), case["prompt_logits"]) < ROUNDED
        generator.append(case["generated_ids"][:-1])
        assert distance(generator.logits(), case["last_logits"]) < ROUNDED


@needs_int8_kernels
def test_batches_and_reused_prefixes_give_what_a_lone_prompt_does():
    model, prompts = int8_model("edge-split-gqa"), [TOKENS[:50], TOKENS[:45], TOKENS[20:29]]
    options = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    with counting_tokens(model, by_row=True) as sizes:
        results = model.generate_batch(prompts, **options)
    assert max(sizes) > 1
    assert any(result.usage.cached_tokens for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        alone = model.score([*prompt, *result.token_ids]).logprobs[-4:]
        assert_close(np.array([entry.logprob for entry in result.logprobs]), alone, REROUNDED)


@needs_int8_kernels
def test_saved_rows_are_used_only_with_their_own_encoding(tmp_path, monkeypatch):
    name, path = "gemma2-oga-gqa", tmp_path / "saved"
    int8, floats = int8_model(name), shared_model(name, prefill_chunk=7)

    def computed(saver, restorer):
        with saver.generator() as generator:
            generator.append(TOKENS)
            generator.logits()
            generator.save(path)
        expected = logits_and_rows(restorer)[0]
        with restorer.restore(path) as restored, counting_tokens(restorer) as counts:
            assert_close(restored.logits(), expected, REROUNDED)
        return sum(counts)

    assert [computed(int8, int8), computed(int8, floats), computed(floats, int8)] == [1, 60, 60]
    monkeypatch.setattr("genloop_models.planning.analysis.encoding.HADAMARD", "another")
    later = fresh_model(copy_package(name, tmp_path / "model"), kv_precision="int8")
    assert computed(int8, later) == 60


@pytest.mark.parametrize(
    ("target", "assistant"), [("edge-split-gqa", assistants.EDGE), (EXPORT, assistants.DENSE)]
)
@needs_int8_kernels
def test_a_drafter_reads_the_int8_cache(tmp_path, target, assistant):
    floats = target
    if target is EXPORT:
        with edited_graph(copy_package(EXPORT, floats := tmp_path / "m") / "model.onnx") as graph:
            del graph.value_info[:]
            for value in (*graph.input[3:], *graph.output[1:]):
                value.type.tensor_type.elem_type = TensorProto.FLOAT
            for node in attention_nodes(graph):
                del node.input[7:]
                for name in ("k_quant_type", "v_quant_type", "kv_cache_bit_width"):
                    set_attribute(node, name, None)

    found, expected = (
        assistants.first_states(fresh_model(name, drafter=assistant, kv_precision=kv), TOKENS)
        for name, kv in ((target, "int8"), (floats, None))
    )
    assert 0 < distance(found, expected) < ROUNDED


@needs_int8_kernels
def test_each_layer_follows_the_providers_table(cli, tmp_path):
    sizes = {"head_dim": 64, "per_layer_config": {layer: {"head_dim": 512} for layer in "13"}}
    folder = random_checkpoint(tmp_path, DATA / "families" / "gemma4-text", **sizes)
    for provider in ("cuda", "hip"):
        flags = "inspect", folder, "--provider", provider, "--kv-precision", "int8"
        facts = json.loads(cli(*flags, "--json")[1])
        why = f"{provider} does not take it with a head size of 512"
        found = {(x["head_size"], x["cache_dtype"], x["why_not_int8"]) for x in facts["layers"]}
        assert (found, facts["problems"]) == ({(64, "int8", ""), (512, facts["dtype"], why)}, [])
    assert f"not int8: {why}" in cli(*flags)[1]


@needs_int8_kernels
def test_inspect_needs_no_weights(cli, tmp_path):
    (copy_package("gemma2-oga-gqa", tmp_path / "model") / "model.onnx.data").unlink()
    int8, floats = (
        json.loads(cli("inspect", tmp_path / "model", "--json", "--provider", "cpu", *flags)[1])
        for flags in (["--kv-precision", "int8"], [])
    )
    assert 4 * int8["cache"]["bytes"] == floats["cache"]["bytes"]


@needs_int8_kernels
def test_an_export_is_refused_where_there_is_no_kernel(cli):
    facts = json.loads(cli("inspect", EXPORT, "--provider", "webgpu", "--json")[1])
    assert re.search("layer 0.*int8.*webgpu", facts["problems"][0])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("moe-gqa", {"kv_precision": "int4"}, "kv_precision must be int8"),
        ("moe-gqa", {"rewrite": False}, "rewrites are turned off"),
        ("llama-optimum", {}, "not an Attention"),
    ],
)
def test_asking_in_vain_is_an_error(name, options, message):
    with pytest.raises(genloop.ArgumentError, match=message):
        fresh_model(name, **{"kv_precision": "int8"} | options)


@needs_int8_kernels
def test_verify_allows_for_the_rounding(cli):
    flags = "--provider", "cpu", "--kv-precision", "int8", "-l", 40, "--json"
    status, printed, _ = cli("verify", package("gemma2-oga-gqa"), *flags)
    assert (status, json.loads(printed)["dtype"]) == (0, "int8 cache")


@pytest.mark.skipif(ORT_VERSION >= (1, 32), reason="this onnxruntime has the kernels")
def test_an_older_onnxruntime_is_named_as_the_cause():
    with pytest.raises(genloop.ArgumentError, match="before onnxruntime 1.32"):
        int8_model("edge-split-gqa")
    with pytest.raises(genloop.ProviderError, match="before onnxruntime 1.32"):
        fresh_model(EXPORT)
