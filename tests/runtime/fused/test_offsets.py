"""Weights with offsets, zero points or blocks of 16, from GGUF files and other exporters."""

import shutil

import numpy as np
import onnx
import pytest

import assistants
import fusing
import ggufs
import host_gpu
import lossless
from genloop.api.model import runtime_of
from genloop_models import convert
from genloop_models.source.opening import open_package
from support import DATA, fresh_model, random_tokens, sequence_of

LIMITS = {"float16": 2e-3, "bfloat16": 0.015}
FILES = {
    "edge-Q4_K_M": lambda path: ggufs.EDGE / "model.gguf",
    "edge-Q5_K": lambda path: ggufs.retyped(ggufs.EDGE, path, "Q5_K", per_layer_token_embd="Q4_K"),
    "with-encoders": lambda path: with_encoders(path.parent),
    "experts-Q4_0": lambda path: ggufs.MOE / "model.gguf",
    "experts-Q4_K": lambda path: ggufs.retyped(ggufs.MOE, path, "Q4_K", attn_k="Q6_K"),
    # Rows of several units, and in one launch every form that a matmul has.
    "llama-K": lambda path: ggufs.llama(
        path, "Q4_K", layers=1, mlp_size=3328, attn_k="Q3_K", attn_v="Q6_K", ffn_up="Q5_K"
    ),
    "llama-long-Q6_K": lambda path: ggufs.llama(
        path, "Q6_K", layers=1, mlp_size=1792, output="Q5_K"
    ),
    # Rows that end within a line, and whose offsets are not aligned.
    "llama-odd": lambda path: ggufs.llama(path, "Q4_1", width=96, mlp_size=352, attn_output="Q5_1"),
}


def with_encoders(folder):
    """Write a GGUF model with encoders, whose embedding graph is merged into the decoder."""
    shutil.copy(DATA / "gguf" / "audio-edge" / "mmproj-F32.gguf", folder)
    return ggufs.quantised(DATA / "gguf" / "audio-edge" / "model.gguf", folder, "Q4_1")


def float32_logits(source, precision, tokens):
    options = {"rewrite": False, "precision": precision, "rounds_activations": False}
    with ggufs.loaded(source, **options) as reference:
        return fusing.logits_in_steps_of(len(tokens), reference, tokens)


def check(device, source, exact, tokens):
    """Check the logits in fused steps of two sizes and, on a GPU, after onnxruntime's prefill."""
    with fusing.load(device, source, prefill_chunk=11) as model:
        logits = fusing.logits_in_steps_of(1, model, tokens)
        limit = LIMITS[runtime_of(model).plan.activation_dtype]
        # At the median, since rounding may reroute a token to other experts.
        error = np.median(lossless.errors_by_position(logits, exact))
        print(f"fused {error:.5f}")
        assert error < limit
        assert np.array_equal(fusing.logits_in_steps_of(11, model, tokens), logits)
    if device == "cuda":
        for fused_decode in (True, False):  # With shared weights, and with onnxruntime's own.
            with fresh_model(source, provider="cuda", fused_decode=fused_decode) as model:
                rows = [
                    fusing.computed(model, tokens[:n]).prediction.logits() for n in (30, 35, 40)
                ]
            errors = lossless.errors_by_position(np.array(rows), exact[[29, 34, 39]])
            print(f"prefill {np.median(errors):.5f}")
            assert np.median(errors) < 5 * limit


@pytest.mark.parametrize("name", FILES)
def test_a_gguf_file_gives_the_logits_of_its_dequantised_weights(device, name, tmp_path):
    source, tokens = FILES[name](tmp_path / "model.gguf"), random_tokens(40)
    folder = open_package(source, None, host_gpu.provider().capabilities).folder
    exact = float32_logits(source, "fp32", tokens)
    if "llama" not in name:
        # Gemma's scales are rounded to bfloat16. So the kernels are held to the converted graph,
        # which the CPU widens to float32.
        original, exact = exact, float32_logits(folder, None, tokens)
        assert np.median(lossless.errors_by_position(exact, original)) < 0.03
    check(device, folder, exact, tokens)


def test_an_assistant_with_offsets_drafts_on_the_fused_kernels(device, tmp_path):
    (target, assistant), tokens, drafts = ggufs.pair(tmp_path), random_tokens(30), []
    fused = fusing.load(device, target, drafter=assistant)
    assert runtime_of(fused).drafter.drafts_in_step
    for model in (fused, fresh_model(target, precision="fp32", drafter=assistant)):
        with model, model.generator(speculate=False) as generator:
            generator.append(tokens[:10])
            for token in tokens[10:]:
                generator.logits()
                sequence_of(generator).append(token)
                drafts += assistants.propose(model, sequence_of(generator), 1)
    assert len(set(drafts)) > 10
    assert np.mean(np.equal(drafts[:20], drafts[20:])) >= 0.9


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_zero_points_are_lowered(device, checkpoint, bits, tmp_path):
    source = checkpoint("gemma3", bits, hidden_size=96, intermediate_size=352, num_hidden_layers=3)
    target, tokens = host_gpu.provider().capabilities, random_tokens(40)
    plain = convert.convert(source, tmp_path / "plain", f"int{bits}", target)
    shifted = with_zero_points(shutil.copytree(plain, tmp_path / "shifted"))
    exact = float32_logits(shifted, None, tokens)
    assert np.median(lossless.errors_by_position(float32_logits(plain, None, tokens), exact)) > 0.1
    check(device, shifted, exact, tokens)


def with_zero_points(package):
    model, random = (
        onnx.load(package / "model.onnx", load_external_data=False),
        np.random.default_rng(0),
    )
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    with (package / "model.onnx.data").open("ab") as file:
        for node in model.graph.node:
            if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
                bits = onnx.helper.get_node_attr_value(node, "bits")
                rows, blocks = shapes[node.input[2]]
                reach, count = 1 if bits == 4 else 12, blocks + blocks % (8 // bits)
                zeros = 2 ** (bits - 1) + random.integers(-reach, reach + 1, (rows, count))
                packed = zeros if bits == 8 else zeros[:, ::2] | zeros[:, 1::2] << 4
                tensor = onnx.numpy_helper.from_array(packed.astype(np.uint8), f"{node.name}.zeros")
                place = "model.onnx.data", file.tell(), file.write(tensor.raw_data)
                file.write(bytes(-file.tell() % 64))
                onnx.external_data_helper.set_external_data(tensor, *place)
                tensor.ClearField("raw_data")
                model.graph.initializer.append(tensor)
                node.input.append(tensor.name)
    (package / "model.onnx").write_bytes(model.SerializeToString())
    return package
