"""What becomes of a file's weights, on each provider and at each precision."""

import re
import warnings

import numpy as np
import onnx
import pytest

import fusing
import genloop
import ggufs
import host_gpu
import lossless
from genloop.api.model import runtime_of
from genloop.providers.table import PROVIDERS
from genloop_models import convert
from genloop_models.checkpoint.compressed import dequantize
from genloop_models.checkpoint.gguf.blocks import REPACKINGS
from genloop_models.checkpoint.gguf.header import read_header
from genloop_models.convert import matrix
from support import DATA, cases, check_case, fresh_model, random_tokens

TARGETS = {name: PROVIDERS[name].capabilities for name in ("cpu", "hip", "webgpu")}
TARGETS["cuda"] = host_gpu.provider().capabilities
DOWN = "layers.0.mlp.down_proj.weight"


def imported(source, folder, target="cpu", precision=convert.AS_STORED, memory=None):
    return convert.convert(
        source, folder / "package", precision, TARGETS[target], device_bytes=memory
    )


def stored_matrix(package, name):
    """Return a package's matrix as floats, and the bits of its codes."""
    graph = onnx.load(package / "model.onnx").graph
    found = {own.name: own for own in graph.initializer if own.name.startswith(name)}
    parts = {key.removeprefix(name): onnx.numpy_helper.to_array(own) for key, own in found.items()}
    if "" in parts:
        return parts[""].T.astype(np.float32), 0
    (node,) = (node for node in graph.node if f"{name}.codes" in node.input)
    bits, block = (onnx.helper.get_node_attr_value(node, key) for key in ("bits", "block_size"))
    rows = dequantize(parts[".codes"].reshape(len(parts[".codes"]), -1), parts[".scales"], bits)
    if ".offsets" in parts:
        rows += np.repeat(parts[".offsets"].T.astype(np.float32) / block, block, axis=1)
    return rows, bits


def stored_down(source):
    """Return the file's first down projection, as the `gguf` library dequantises it."""
    tensor = read_header([source]).tensors["blk.0.ffn_down.weight"]
    return ggufs.floats(tensor.ggml_type.name, tensor.read(0, tensor.shape[0]))


def logits_of(source, precision=None):
    """Return logits from the CPU, which widens any bfloat16, with no rounding of activations."""
    with ggufs.loaded(source, precision=precision, rounds_activations=False) as model:
        return fusing.logits_in_steps_of(13, model, random_tokens(52))


def error_of(logits, exact):
    return np.median(lossless.errors_by_position(logits, exact))


@pytest.mark.parametrize("folder", [ggufs.EDGE, ggufs.MOE], ids=lambda folder: folder.name)
@pytest.mark.parametrize("precision", ["fp32", None])
def test_logits_are_those_of_transformers(folder, precision, monkeypatch):
    monkeypatch.setattr(matrix, "CHUNK_ELEMENTS", 3000)
    options = {"precision": precision, "rounds_activations": False, "prefill_chunk": 16}
    with ggufs.loaded(folder / "model.gguf", **options) as model:
        assert runtime_of(model).plan.precision == (precision or "int4")
        for case in cases(folder).values():
            check_case(model, case)


@pytest.mark.parametrize("kind", [*(kind.name for kind in REPACKINGS), "F16", "Q2_K"])
def test_each_provider_gets_the_librarys_weights_or_says_so(kind, tmp_path):
    source = ggufs.llama(tmp_path / "model.gguf", "Q8_0", layers=1, mlp_size=256, ffn_down=kind)
    exact = stored_down(source)
    for target in TARGETS:
        package = imported(source, tmp_path / target, target)
        rows, bits = stored_matrix(package, DOWN)
        error, note = (
            np.abs(rows - exact).max() / np.abs(exact).max(),
            convert.conversion_note(package),
        )
        if kind == "Q2_K" or (target == "hip" and kind in ("Q3_K", "Q6_K")):
            assert re.search(rf"\({kind}\).*8 bits", note)
            assert (bits, error < 1 / 250) == (8, True)
        else:
            assert bits == {"F": 0, "3": 4, "4": 4}.get(kind.removeprefix("Q")[0], 8)
            assert (note, error <= (2e-7 if target == "cpu" else 2**-10)) == ("", True)


@pytest.mark.parametrize(
    ("source", "usual", "kinds"),
    [
        (
            ggufs.EDGE,
            "Q5_K",
            {"ffn_up": "IQ4_XS", "attn_k": "Q4_0", "per_layer_token_embd": "Q4_K"},
        ),
        (ggufs.MOE, "Q4_K", {"attn_v": "Q6_K", "attn_output": "BF16"}),
    ],
    ids=["edge", "experts"],
)
def test_mixed_types_give_the_dequantised_logits_as_each_provider_gets_them(
    source, usual, kinds, tmp_path
):
    source = ggufs.retyped(source, tmp_path / "model.gguf", usual, **kinds)
    exact = logits_of(source, "fp32")
    assert np.abs(logits_of(source) - exact).max() < 1e-3
    for target in ("hip", "webgpu"):  # These compute in float16.
        assert error_of(logits_of(imported(source, tmp_path / target, target)), exact) < 0.01


def test_only_the_last_token_meets_a_head_with_offsets(tmp_path):
    source = ggufs.llama(tmp_path / "model.gguf", "Q4_K", layers=1, mlp_size=256)
    with fresh_model(source) as model:
        assert runtime_of(model).plan.programs["decoder"].logit_rows == "wanted"


@pytest.mark.parametrize("target", ["cuda", "hip"])
def test_q4_0_experts_are_one_node_with_their_own_codes(target, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This provider routes experts only through a sigmoid")
        package = imported(ggufs.MOE / "model.gguf", tmp_path, target)
    model, tensors = onnx.load(package / "model.onnx"), ggufs.read(ggufs.MOE)[1]
    node, _ = (node for node in model.graph.node if node.op_type == "QMoE")
    arrays = {own.name: onnx.numpy_helper.to_array(own) for own in model.graph.initializer}
    gate_up, down = (
        dequantize(arrays[codes].reshape(-1, arrays[codes].shape[-1]), arrays[scales], 4)
        for codes, scales in (node.input[2:4], node.input[5:7])
    )
    order = (4, 2, -1, 256) if target == "cuda" else (4, -1, 2, 256)
    halves = gate_up.reshape(order).swapaxes(1, 1 if target == "cuda" else 2)
    exact = ggufs.floats(*tensors["blk.0.ffn_gate_up_exps.weight"]).reshape(4, 2, 32, 256)
    assert np.allclose(halves[:, :, :32], exact, rtol=2**-8, atol=0)
    gains = tensors["blk.0.ffn_down_exps.scale"][1][:, None, None]
    exact = ggufs.floats(*tensors["blk.0.ffn_down_exps.weight"]) * gains
    assert np.allclose(down.reshape(4, 256, -1)[..., :32], exact, rtol=2**-8, atol=0)
    assert not (halves[:, :, 32:].any() or down[:, 32:].any() or convert.conversion_note(package))


def test_other_experts_are_announced_or_refused(tmp_path):
    source = ggufs.retyped(ggufs.MOE, tmp_path / "model.gguf", "Q4_K", ffn_down_exps="Q8_0")
    on_hip = convert.conversion_note(imported(source, tmp_path / "hip", "hip"))
    assert re.search("Q4_K, Q8_0.*2 of 2 layers", on_hip)
    on_cuda = convert.conversion_note(imported(source, tmp_path / "cuda", "cuda", memory=1 << 20))
    assert re.search(r"\b2 of .*\(Q4_K\).*8 bits", on_cuda)
    with pytest.raises(genloop.ModelError, match=r"700.0 KiB.*Q4_0"):
        imported(source, tmp_path / "small", "cuda", memory=700 << 10)
    assert not convert.conversion_note(
        imported(source, tmp_path / "asked", "cuda", "int4", 700 << 10)
    )


@pytest.mark.filterwarnings("ignore:This provider routes experts only through a sigmoid")
@pytest.mark.parametrize(("precision", "routed"), [(convert.AS_STORED, 1), ("int4", 2)])
def test_hip_routes_the_layers_that_are_q4_0(precision, routed, tmp_path):
    """With an importance matrix, llama.cpp's Q4_0 has Q4_1 in its first layers."""
    changes = {"blk.0.ffn_down_exps.weight": ggufs.random_tensor("Q4_1", (4, 256, 32))}
    source = ggufs.changed(ggufs.MOE, tmp_path / "model.gguf", tensors=changes)
    package = imported(source, tmp_path, "hip", precision)
    assert [n.op_type for n in onnx.load(package / "model.onnx").graph.node].count("QMoE") == routed
    assert bool(re.search("Q4_1.*1 of 2 layers", convert.conversion_note(package))) == (routed == 1)


def test_every_load_announces_8_bits(tmp_path, cli):
    source = ggufs.llama(tmp_path / "model.gguf", "Q2_K", layers=1, mlp_size=256)
    for _ in range(2):
        with pytest.warns(genloop.GenloopWarning, match="converted to 8 bits"):
            fresh_model(source).close()
    status, _, errors = cli("convert", source, "-o", tmp_path / "package", "--provider", "cpu")
    assert (status, "converted to 8 bits" in " ".join(errors.split())) == (0, True)


@pytest.mark.parametrize(
    ("kind", "precision", "is_kept"),
    [
        ("Q4_0", "int4", True),
        ("Q8_0", "int8", True),
        ("Q4_K", "int4", False),
        ("Q4_K", "int8", False),
    ],
)
def test_a_precision_rounds_again_unless_the_file_has_it(kind, precision, is_kept, tmp_path):
    source = ggufs.llama(tmp_path / "model.gguf", kind, layers=1, mlp_size=256)
    rows, bits = stored_matrix(imported(source, tmp_path, precision=precision), DOWN)
    exact = stored_down(source)
    assert (f"int{bits}", np.array_equal(rows, exact)) == (precision, is_kept)
    assert np.linalg.norm(rows - exact) / np.linalg.norm(exact) < 2 / 2**bits


def test_a_float_file_is_quantised_only_if_it_does_not_fit(tmp_path):
    source = DATA / "gguf" / "qwen3.gguf"
    assert stored_matrix(imported(source, tmp_path / "a"), DOWN)[1] == 0
    package = imported(source, tmp_path / "b", memory=100_000)
    assert (stored_matrix(package, DOWN)[1], convert.conversion_note(package)[:10]) == (
        8,
        "Using int8",
    )
