"""Checkpoints that were made for 4 bits keep their own grid."""

import functools
import json
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import assistants
import genloop
import trained
from genloop.api.model import runtime_of
from genloop.providers.table import PROVIDERS
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop_models.checkpoint.compressed import dequantize
from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert import check_supported, choose_precision, convert, matrix
from genloop_models.convert.quantize.blocks import fraction_on_grid, quantize_on_grid
from genloop_models.source.opening import open_adapter
from lossless import errors_by_position, stepwise_logits
from models.convert.harness import CHECKPOINTS, CPU, DATA, copy_of, edit_json
from support import assert_close, cases

pytestmark = pytest.mark.filterwarnings("ignore:This provider:genloop.GenloopWarning")

COMPRESSED = DATA / "compressed"
TARGETS = {name: provider.capabilities for name, provider in PROVIDERS.items()}
TARGETS["cuda"] = replace(TARGETS["cuda"], converts_to_bfloat16=True, expert_kernel="geglu")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Return a function that writes a model as floats and packed, and gives both with its grids."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "assistant":
            sizes = {"hidden_size": 64, "intermediate_size": 64}
            floats = assistants.random_assistant(
                folder / "floats", assistants.EDGE, sizes, backbone_hidden_size=192
            )
            grids = trained.put_on_grid(floats)
        else:
            floats, grids = trained.write_trained(name, folder / "floats")
        packed = trained.write_compressed(floats, grids, folder / "packed")
        return {"floats": floats, "packed": packed}, grids

    return make


def quantised(package):
    """Return the bits, codes and scales of each of a package's quantised matrices."""
    found = {}
    for path in package.glob("*.onnx"):
        for node in ir.load(path).graph:
            places = {"MatMulNBits": [(1, 2)], "GatherBlockQuantized": [(0, 2)]}
            for pair in (places | {"QMoE": [(2, 3), (5, 6)]}).get(node.op_type, ()):
                bits = node.attributes.get("bits") or node.attributes["expert_weight_bits"]
                codes, scales = (node.inputs[place] for place in pair)
                steps = scales.const_value.numpy().reshape(-1, scales.shape[-1])
                stored = codes.const_value.numpy().reshape(len(steps), -1)
                found[scales.name.removesuffix(".scales")] = bits.value, stored, steps
    return found


def source_rows(checkpoint, name):
    """Return the checkpoint's rows for a package's matrix, which may join several or halve one."""
    if name.startswith("pre_projection.weight."):
        return np.hsplit(source_rows(checkpoint, "pre_projection.weight"), 2)["hidden" in name]
    parts = [f"{part}.weight" for part in name.removesuffix(".weight").split("+")]
    return np.vstack([checkpoint.rows(p, 0, checkpoint.entries[p].shape[0]) for p in parts])


def q4_0(rows):
    """Round rows as llama.cpp defines Q4_0, one group at a time."""
    result = []
    for group in rows.reshape(-1, 32):
        scale = max(group, key=abs) / np.float32(-8)
        inverse = np.float32(1) / scale if scale else scale
        codes = np.minimum(15, np.trunc(group * inverse + np.float32(8.5)))
        result.append((codes - 8) * np.float32(np.float16(scale)))
    return np.array(result, np.float32).reshape(rows.shape)


def test_the_librarys_own_checkpoint_is_repacked_byte_for_byte(tmp_path):
    theirs = safetensors.numpy.load_file(COMPRESSED / "model.safetensors")
    ours = quantised(convert(COMPRESSED, tmp_path / "package", "int4", CPU))
    compared = 0
    for name, (bits, codes, scales) in ours.items():
        assert bits == 4
        parts = [f"model.{part}.weight" for part in name.removesuffix(".weight").split("+")]
        if "embed_tokens" not in name:
            assert codes.tobytes() == b"".join(theirs[f"{p}_packed"].tobytes() for p in parts)
            assert (scales == np.vstack([theirs[f"{p}_scale"] for p in parts])).all()
            compared += len(parts)
    assert compared == sum(name.endswith("_packed") for name in theirs)


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_it_gives_transformers_logits(precision):
    options = LoadOptions("cpu", precision=precision, rounds_activations=False)
    with genloop.Model(Runtime(COMPRESSED, options)) as model:
        assert runtime_of(model).plan.precision == (precision or "int4")
        generator, case = model.generator(), cases(COMPRESSED)["long"]
        generator.append(case["prompt_ids"])
        assert_close(generator.logits(), case["prompt_logits"])


@pytest.mark.parametrize(
    ("name", "provider", "form"),
    [
        ("gemma4-dense", "hip", "packed"),
        ("gemma4-edge", "cuda", "packed"),
        ("gemma4-edge", "hip", "floats"),
        ("gemma4-moe", "cpu", "floats"),
        ("gemma4-moe", "cuda", "floats"),
        ("gemma4-moe", "hip", "packed"),
        ("gemma4-moe", "webgpu", "floats"),
        ("gemma4-moe", "migraphx", "packed"),
        ("assistant", "cpu", "floats"),
        ("assistant", "hip", "packed"),
    ],
)
def test_every_weight_is_kept_exactly(release, tmp_path, name, provider, form):
    folders, _ = release(name)
    floats = Checkpoint(folders["floats"])
    ours = quantised(convert(folders[form], tmp_path / "package", "int4", TARGETS[provider]))
    assert {"embed_tokens.weight", "layers.1.mlp.down_proj.weight"} < ours.keys()
    experts = []
    for key, (bits, codes, scales) in ours.items():
        assert bits == 4
        if ".experts." not in key:
            assert (dequantize(codes, scales, 4) == source_rows(floats, key)).all(), key
        elif key.startswith("layers.2."):
            experts.append(dequantize(codes, scales, 4).ravel())
    if name == "gemma4-moe":  # Each provider has them in an order of its own, and may pad them.
        gains = floats.rows("layers.2.router.per_expert_scale", 0, 1).T
        gate_up = floats.rows("layers.2.experts.gate_up_proj", 0, 4 * 64)
        down = floats.rows("layers.2.experts.down_proj", 0, 4 * 192).reshape(4, -1) * gains
        stored, expected = np.concatenate(experts), np.append(gate_up, down)
        assert (np.sort(stored[stored != 0]) == np.sort(expected[expected != 0])).all()


@pytest.mark.parametrize(("name", "form"), [("gemma4-edge", "floats"), ("gemma4-moe", "packed")])
def test_int4_is_the_default_and_gives_the_logits_of_the_floats(release, monkeypatch, name, form):
    monkeypatch.setattr(matrix, "CHUNK_ELEMENTS", 4_500)  # Pieces then end inside an expert.
    folders, _ = release(name)
    for target in TARGETS.values():
        assert choose_precision(folders[form], None, target, None) == ("int4", "")
    exact = stepwise_logits(folders["floats"], precision="fp32")
    assert errors_by_position(stepwise_logits(folders[form]), exact).max() < 1e-4


def test_an_assistant_on_a_grid_drafts_as_its_floats_do(release):
    target, drafter = release("gemma4-edge")[0]["floats"], release("assistant")[0]
    options = LoadOptions("cpu", drafter=drafter["packed"], rounds_activations=False)
    with genloop.Model(Runtime(target, options)) as model:
        assert assistants.check_with_reference(model, drafter["floats"], target, steps=6) > 0.6


@settings(max_examples=30)
@given(st.integers(0, 2**32 - 1), st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32]))
def test_a_grid_is_found_in_weights_that_were_rounded_to_any_float(seed, stored_as):
    random = np.random.default_rng(seed)
    levels, scales = trained.random_grid((16, 96), random)
    scales = scales.astype(np.float32) * random.uniform(0.5, 2, scales.shape)
    rows = trained.weights_of(levels, scales).astype(stored_as).astype(np.float32)
    assert fraction_on_grid(rows) == 1
    codes, found = quantize_on_grid(rows, np.float32)
    assert (dequantize(codes, np.sign(found), 4) == levels).all()
    np.testing.assert_allclose(np.abs(found), scales, rtol=2**-8)


def test_groups_on_no_grid_are_rounded_as_q4_0_is():
    rows = np.random.default_rng(0).standard_normal((40, 96)).astype(ml_dtypes.bfloat16)
    rows = rows.astype(np.float32)
    rows[0, :32], rows[1, :2], rows[2, :2] = 0, [8, -8], [-8, 8]
    rows[2, 2:6] = [0.5, 1.5, -0.5, -2.5]  # Halves go up, and not to the even level.
    assert fraction_on_grid(rows) == 0
    assert (dequantize(*quantize_on_grid(rows, np.float32), 4) == q4_0(rows)).all()


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1), st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32]))
def test_q4_0s_own_grid_gives_its_result_and_another_grid_a_closer_one(seed, stored_as):
    random = np.random.default_rng(seed)
    own = q4_0(random.normal(0, 0.02, (8, 96)).astype(np.float32))
    own = own.astype(stored_as).astype(np.float32)
    assert fraction_on_grid(own) == 1
    assert (dequantize(*quantize_on_grid(own, np.float32), 4) == q4_0(own)).all()

    other = trained.weights_of(*trained.random_grid((8, 96), random))
    other = other.astype(stored_as).astype(np.float32)
    ours, theirs = (
        np.abs(rounded - other).reshape(-1, 32).max(axis=1)
        for rounded in (dequantize(*quantize_on_grid(other, np.float32), 4), q4_0(other))
    )
    assert (ours <= theirs).all()
    assert ours.sum() < theirs.sum() / 4


@pytest.mark.parametrize(
    "folder", ["gemma-4-it-qat-q4_0-unquantized", "models--a--b-QAT-Q4_0/snapshots/c0ffee", "any"]
)
def test_a_release_is_also_known_by_its_name_or_configuration(tmp_path, folder):
    source = shutil.copytree(CHECKPOINTS["gemma4-text"], tmp_path / folder)
    if folder == "any":
        edit_json(source / "config.json", quantization_config={"quant_type": "q4_0"})
    assert choose_precision(source, None, CPU, None).precision == "int4"
    ours = quantised(convert(source, tmp_path / "package", "int4", CPU))
    name = "layers.0.mlp.gate_proj+layers.0.mlp.up_proj.weight"
    assert (dequantize(*ours[name][1:], 4) == q4_0(source_rows(Checkpoint(source), name))).all()
    assert ours["embed_tokens.weight"][0] == 8  # It was not trained for 4 bits.


def test_an_ordinary_checkpoint_is_not_taken_for_one(package):
    assert choose_precision(CHECKPOINTS["gemma4-dense"], None, CPU, None).precision != "int4"
    stored = quantised(package("gemma4-dense", "int4"))
    assert {bits for name, (bits, _, _) in stored.items() if name.startswith("layers.")} == {4}


def test_what_an_adapter_moves_off_the_grid_gets_more_bits_or_a_warning(tmp_path):
    base = copy_of("gemma4-dense", tmp_path)
    trained.put_on_grid(base)
    few, every = (open_adapter(DATA / "adapters" / name) for name in ("dense-rslora", "dense-lora"))
    assert choose_precision(base, None, CPU, None, few).precision != "int4"
    ours = quantised(convert(base, tmp_path / "few", "int4", CPU, adapter=few))
    for name, (bits, codes, scales) in ours.items():
        assert bits == (8 if "q_proj" in name else 4)
        assert (
            bits == 8 or (dequantize(codes, scales, 4) == source_rows(Checkpoint(base), name)).all()
        )
    with pytest.warns(genloop.GenloopWarning, match="moves these weights off the 4-bit grid"):
        convert(base, tmp_path / "every", "int4", CPU, adapter=every)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("quant_method", "gptq", "gptq"),
        ("quant_method", "bitsandbytes", "bitsandbytes"),
        ("quant_method", None, "quantization_config"),
        ("format", "nvfp4-pack-quantized", "nvfp4-pack-quantized"),
        ("kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme"),
        ("transform_config", {"config_groups": {"u": {}}}, "transform_config"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("config_groups", {}, "config_groups"),
        ("config_groups.group_0.input_activations", {"num_bits": 8}, "input_activations"),
        ("config_groups.group_0.weights.num_bits", 8, "num_bits is 8"),
        ("config_groups.group_0.weights.group_size", 128, "group_size is 128"),
        ("config_groups.group_0.weights.symmetric", False, "symmetric is false"),
        ("config_groups.group_0.weights.strategy", "channel", "channel"),
        ("config_groups.group_0.weights.type", "float", "type"),
        ("config_groups.group_0.weights.actorder", "group", "actorder"),
    ],
)
def test_other_quantised_forms_are_refused_by_name(path, value, named):
    config = json.loads((COMPRESSED / "config.json").read_text("utf-8"))
    *outer, key = path.split(".")
    functools.reduce(dict.get, outer, config["quantization_config"])[key] = value
    with pytest.raises(genloop.ModelError, match=f"{named}.*only compressed-tensors' w4a16"):
        check_supported(config)


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("weight_g_idx", lambda _: np.arange(32), "weight_g_idx"),
        ("weight_scale", None, "lacks.*experts.1.up_proj.weight_scale"),
        ("weight_scale", lambda scales: scales[:, :1].copy(), "weight_scale.*has shape"),
        ("weight_scale", lambda scales: scales * scales.dtype.type("nan"), "NaN"),
        ("weight_packed", lambda words: words.view(np.uint8), "weight_packed.*is U8"),
        ("weight_packed", None, "lacks.*experts.1.up_proj.weight"),
    ],
)
def test_damaged_packed_tensors_are_named(release, tmp_path, ending, change, message):
    source = shutil.copytree(release("gemma4-moe")[0]["packed"], tmp_path / "source")
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    name = f"model.layers.0.experts.1.up_proj.{ending}"
    if change:
        tensors[name] = change(tensors.get(name))
    safetensors.numpy.save_file(
        {k: v for k, v in tensors.items() if change or k != name}, source / "model.safetensors"
    )
    with pytest.raises(genloop.ModelError, match=message):
        convert(source, tmp_path / "package", "int4", CPU)
