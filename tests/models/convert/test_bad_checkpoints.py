"""A damaged or unsupported checkpoint gets a message that names the cause, and leaves nothing."""

import json

import numpy as np
import pytest

from genloop_models import families
from genloop_models.convert import check_supported, convert, oga_builder
from genloop_models.errors import GenloopWarning, ModelError
from models.convert.harness import (
    CHECKPOINTS,
    CPU,
    TOLERANCE,
    copy_of,
    edit_json,
    edit_tensors,
    sample_logits,
)

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def checkpoint(tmp_path):
    return copy_of("llama-narrow", tmp_path)


def refused(checkpoint, message):
    parent = checkpoint.parent / "output"
    with pytest.raises(ModelError, match=message):
        convert(checkpoint, parent / "package", "int4", CPU)
    assert not parent.exists() or not any(parent.iterdir())


def config_of(name):
    return json.loads((CHECKPOINTS[name] / "config.json").read_text())


def with_header(header):
    text = json.dumps(header).encode()
    return lambda _: len(text).to_bytes(8, "little") + text + bytes(64)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "model.safetensors is truncated"),
        (lambda data: data[:100], "header is damaged"),
        (lambda data: b"", "header is damaged"),
        (lambda data: b"\xff" * 8 + data[8:], "header is damaged"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (with_header([]), "header is damaged"),
        (with_header({"a": {"dtype": "F32", "shape": [9], "data_offsets": [0, 4]}}), "damaged"),
        (with_header({"a": {"dtype": "F32", "shape": [1], "data_offsets": [-4, 0]}}), "damaged"),
    ],
)
def test_damaged_shards(checkpoint, damage, message):
    shard = checkpoint / "model.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    refused(checkpoint, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != UP}, "lacks 1 .*layers.1.mlp.up_proj"),
        (lambda t: t | {UP: t[UP].T.copy()}, r"up_proj.*\[32, 64\].*\[64, 32\]"),
        (lambda t: t | {UP: t[UP].astype(np.int8)}, "up_proj.* is I8"),
        (lambda t: t | {UP: np.full_like(t[UP], np.nan)}, "up_proj.*NaN"),
        (lambda t: t | {UP: np.full_like(t[UP], np.inf)}, "up_proj.*infinity"),
        (lambda t: t | {UP.removeprefix("model."): t[UP]}, "twice"),
    ],
)
def test_wrong_tensors(checkpoint, edit, message):
    edit_tensors(checkpoint, edit)
    refused(checkpoint, message)


def test_missing_files(checkpoint, tmp_path):
    (checkpoint / "model.safetensors").rename(checkpoint / "pytorch_model.bin")
    refused(checkpoint, "only safetensors")
    refused(tmp_path / "nowhere", "config.json is missing")


def test_a_missing_shard(tmp_path):
    checkpoint = copy_of("llama", tmp_path)
    shard = sorted(checkpoint.glob("*.safetensors"))[1]
    shard.unlink()
    refused(checkpoint, f"{shard.name} is missing")


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_that_points_outside(checkpoint, tmp_path, absolute):
    outside = (checkpoint / "model.safetensors").rename(tmp_path / "other.safetensors")
    name = str(outside) if absolute else "../other.safetensors"
    (checkpoint / INDEX).write_text(json.dumps({"weight_map": {UP: name}}))
    refused(checkpoint, "outside the package")
    (checkpoint / INDEX).write_text(json.dumps({"weight_map": None}))
    refused(checkpoint, "needs a weight_map")


def test_layers_that_the_config_leaves_out_are_reported(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", num_hidden_layers=1)
    with pytest.warns(GenloopWarning, match=r"no place, first model\.layers\.1\."):
        convert(checkpoint, tmp_path / "out", "fp32", CPU)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_used_only_if_it_differs_from_the_tied_one(
    checkpoint, tmp_path, package, factor
):
    edit_tensors(
        checkpoint, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] * factor}
    )
    folders = convert(checkpoint, tmp_path / "out", "fp32", CPU), package("llama-narrow")
    logits, tied_logits = map(sample_logits, folders)
    np.testing.assert_allclose(logits, tied_logits * factor, 0, TOLERANCE)
    size, tied_size = ((folder / "model.onnx.data").stat().st_size for folder in folders)
    assert (size == tied_size) == (factor == 1)


def test_a_tied_table_may_be_saved_as_the_head(checkpoint, tmp_path, package):
    names = {"model.embed_tokens.weight": "lm_head.weight"}
    edit_tensors(checkpoint, lambda t: {names.get(name, name): t[name] for name in t})
    converted = convert(checkpoint, tmp_path / "out", "fp32", CPU)
    np.testing.assert_array_equal(sample_logits(converted), sample_logits(package("llama-narrow")))
    edit_json(checkpoint / "config.json", tie_word_embeddings=False)
    refused(checkpoint, "lacks 1 .*embed_tokens")


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("gemma4-edge", "vision"),
        ("gemma4-edge", "vision_tower"),
        ("gemma4-unified", "vision"),
    ],
)
def test_gemma4_without_its_vision_weights_converts_as_text(tmp_path, package, name, left_out):
    checkpoint = copy_of(name, tmp_path)
    shard = checkpoint / "model.safetensors"
    shard.write_bytes(shard.read_bytes().replace(left_out.encode(), b"x" * len(left_out)))
    with pytest.warns(GenloopWarning, match="no weights for its vision encoder"):
        converted = convert(checkpoint, tmp_path / "out", "fp32", CPU)
    assert not (converted / "vision.onnx").exists()
    np.testing.assert_allclose(sample_logits(converted), sample_logits(package(name)), 0, TOLERANCE)


def test_an_encoder_that_lacks_only_some_weights_is_an_error(tmp_path):
    checkpoint = copy_of("gemma4-edge", tmp_path)
    edit_tensors(checkpoint, lambda t: {k: v for k, v in t.items() if "patch_embedder" not in k})
    refused(checkpoint, "lacks .*patch_embedder")


@pytest.mark.parametrize("stray", [{"attn_factor": 0.9}, {"finetuned": True}, {"alpha": 4}])
def test_keys_that_a_rope_scaling_does_not_read_are_ignored(stray):
    def described(scaling):
        return families.read_architecture(config_of("llama") | {"rope_scaling": scaling})

    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
    assert described(yarn | stray) == described(yarn) != described({"rope_type": "default"})


def test_float_weights_may_name_the_rounding_that_they_were_trained_for(
    checkpoint, tmp_path, package
):
    edit_json(checkpoint / "config.json", quantization_config={"quant_type": "q4_0"})
    converted = convert(checkpoint, tmp_path / "out", "fp32", CPU)
    np.testing.assert_array_equal(sample_logits(converted), sample_logits(package("llama-narrow")))
    edit_tensors(checkpoint, lambda t: t | {UP: t[UP].astype(np.int8)})
    refused(checkpoint, "up_proj.* is I8")


def test_gemma3_with_a_vision_encoder_converts_as_text(tmp_path, package):
    checkpoint = copy_of("gemma3", tmp_path)
    config = {"model_type": "gemma3", "text_config": config_of("gemma3"), "vision_config": {}}
    (checkpoint / "config.json").write_text(json.dumps(config))
    shard = checkpoint / "model.safetensors"
    data = shard.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = data[8 : 8 + length].replace(b'"model.', b'"language_model.model.')
    shard.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + length :])
    with pytest.warns(GenloopWarning, match="only text"):
        converted = convert(checkpoint, tmp_path / "out", "fp32", CPU)
    np.testing.assert_array_equal(sample_logits(converted), sample_logits(package("gemma3")))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": None}, "model_type is null.*llama"),
        ("llama", {"model_type": ["llama"]}, "model_type is"),
        ("llama", {"hidden_size": None}, "hidden_size is null"),
        ("llama", {"hidden_size": "32"}, "hidden_size .* whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers .* 1,024"),
        ("llama", {"num_key_value_heads": 3}, "not a multiple of its 3"),
        ("llama", {"head_dim": 12}, "multiple of 8"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps .* positive"),
        ("llama", {"hidden_act": "relu2"}, 'hidden_act is "relu2".*silu'),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "longrope.*llama3"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_scaling": {"full_attention": {}}}, "full_attention.*implemented"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling .* an object"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "does not generate"),
        ("qwen2", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4-text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4-text", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config.1.skip"),
        ("gemma4-text", {"enable_moe_block": True}, "num_experts is null"),
    ],
)
def test_a_setting_that_is_not_implemented_is_an_error(name, change, message):
    with pytest.raises(ModelError, match=message):
        check_supported(config_of(name) | change)


def test_nulls_take_defaults_and_unrelated_keys_do_no_harm(checkpoint, tmp_path, package):
    changes = {"rms_norm_eps": None, "rope_theta": None, "bos_token_id": None, "notes": {"a": 1}}
    edit_json(checkpoint / "config.json", **changes)
    converted = convert(checkpoint, tmp_path / "out", "fp32", CPU)
    np.testing.assert_array_equal(sample_logits(converted), sample_logits(package("llama-narrow")))


def test_another_architecture_lists_those_that_are_supported(monkeypatch):
    monkeypatch.setattr(oga_builder, "is_installed", lambda: False)
    with pytest.raises(ModelError, match=r"'phi3'.*gemma4.*qwen3.*`builder` extra"):
        check_supported({"model_type": "phi3"})
