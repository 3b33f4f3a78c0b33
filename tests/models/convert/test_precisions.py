"""Narrow weights and activations stay close to fp32, and are stored once."""

import numpy as np
import onnx_ir as ir
import pytest

from genloop_models.convert import convert, matrix
from genloop_models.convert.quantize.blocks import quantize
from genloop_models.errors import ModelError
from models.convert.harness import (
    CHECKPOINTS,
    CPU,
    GPU,
    PlainLoop,
    copy_of,
    edit_tensors,
    expected,
    relative_error,
    sample_logits,
)

LAYERS = "model.language_model.layers"
# Random weights magnify rounding. Unrelated logits would have an error of 1.4.
LIMITS = {"fp16": 0.01, "int8": 0.05, "int4": 0.45}


def restore(rows, bits, **options):
    """Quantise the rows, and decode them as MatMulNBits defines, without genloop's code."""
    codes, scales = quantize(rows, bits, 32, np.float32, **options)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(rows.shape)
    return (codes.astype(np.float32) - 2 ** (bits - 1)) * scales.repeat(32, axis=1)


@pytest.fixture
def rows():
    return np.random.default_rng(0).standard_normal((1500, 96), np.float32)


def test_eight_bits_are_off_by_at_most_half_a_step(rows):
    steps = np.abs(rows).reshape(-1, 3, 32).max(axis=2).repeat(32, axis=1) / 127
    assert (np.abs(restore(rows, 8) - rows) <= steps * 0.501).all()


def test_searched_scales_beat_the_largest_weight(rows):
    blocks = rows.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / -8
    plain = np.clip(np.rint(blocks / scales), -8, 7) * scales
    assert relative_error(restore(rows, 4), rows) < 0.98 * relative_error(plain, blocks)


def test_columns_with_large_gains_are_rounded_more_carefully(rows):
    gains = np.ones((1, 96), np.float32)
    gains[:, 5::37] = 4
    errors = [(restore(rows, 4, norm_weight=hint) - rows)[:, 5::37].std() for hint in (gains, None)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("bits", [4, 8])
def test_zero_and_tiny_blocks_survive(bits):
    rows = np.array([[0.0] * 32, [1e-42] * 32, [-3.0] * 32], np.float32)
    np.testing.assert_allclose(
        restore(rows, bits, norm_weight=np.zeros((1, 32))), rows, 1e-6, 1e-30
    )


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3", "gemma4-text", "gemma4-dense"])
@pytest.mark.parametrize(
    ("precision", "target"), [("fp16", CPU), ("int8", CPU), ("int4", CPU), ("int4", GPU)]
)
def test_logits_stay_close(package, name, precision, target):
    error = relative_error(*map(sample_logits, (package(name, precision, target), package(name))))
    assert 0 < error < LIMITS[precision]


@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-clipped", "gemma4-unified"])
@pytest.mark.parametrize(("precision", "target"), [("fp16", CPU), ("int4", CPU), ("int4", GPU)])
def test_images_stay_close(package, name, precision, target):
    loop = PlainLoop(package(name, precision, target))
    cases, arrays = expected(CHECKPOINTS[name])
    features = loop.encode(arrays["image.pixel_values"], arrays["image.pixel_position_ids"])
    # The encoder never has fewer than 8 bits.
    assert relative_error(features, arrays["image.image_features"]) < LIMITS["int8"]
    logits = loop.logits([cases["image"]["prompt_ids"]], features=features)[0, -1]
    assert relative_error(logits, arrays["image.prompt_logits"]) < LIMITS[precision]


def test_four_bits_are_indifferent_to_uneven_columns(tmp_path, package):
    """The same model, with large columns that its norms make up for."""

    def unbalance(tensors):
        sizes = np.ones(64, np.float32)
        sizes[::16] = 8
        for index in range(6):
            name = f"{LAYERS}.{index}"
            tensors[f"{name}.pre_feedforward_layernorm.weight"] /= sizes
            for projection in ("gate_proj", "up_proj"):
                tensors[f"{name}.mlp.{projection}.weight"] *= sizes
        return tensors

    checkpoint = copy_of("gemma4-dense", tmp_path)
    edit_tensors(checkpoint, unbalance)
    reference = sample_logits(package("gemma4-dense"))
    uneven = sample_logits(convert(checkpoint, tmp_path / "out", "int4", CPU))
    even = sample_logits(package("gemma4-dense", "int4"))
    assert relative_error(uneven, reference) < 1.2 * relative_error(even, reference)


def test_a_residual_beyond_float16_is_kept_in_float32(tmp_path):
    def enlarge(tensors):
        return {k: v * 1e5 if "post_feedforward" in k else v for k, v in tensors.items()}

    checkpoint = copy_of("gemma4-dense", tmp_path)
    edit_tensors(checkpoint, enlarge)
    narrow, wide = (convert(checkpoint, tmp_path / p, p, CPU) for p in ("fp16", "fp32"))
    assert relative_error(sample_logits(narrow), sample_logits(wide)) < LIMITS["fp16"]
    # The CPU provider widens float16 by itself, which would hide an overflow that a GPU has.
    graph = ir.load(narrow / "model.onnx").graph
    sums = [node for node in graph if node.op_type in ("Add", "SkipSimplifiedLayerNormalization")]
    assert {node.inputs[0].dtype for node in sums} == {ir.DataType.FLOAT}


def test_a_weight_beyond_float16_is_refused(tmp_path):
    checkpoint = copy_of("gemma4-dense", tmp_path)
    name = f"{LAYERS}.1.mlp.down_proj.weight"
    edit_tensors(checkpoint, lambda tensors: tensors | {name: tensors[name] * 1e6})
    with pytest.raises(ModelError, match=r"down_proj.*too large.*fp32"):
        convert(checkpoint, tmp_path / "out", "fp16", CPU)


@pytest.mark.parametrize("name", ["qwen3", "gemma4-edge"])
@pytest.mark.parametrize(("precision", "bits"), [("fp32", 32), ("int8", 8), ("int4", 4)])
def test_a_tied_head_is_stored_once_at_the_precision(package, name, precision, bits):
    graphs = [ir.load(path).graph for path in package(name, precision).glob("*.onnx")]
    tensors = [
        value.const_value
        for graph in graphs
        for key, value in graph.initializers.items()
        if key.startswith(("embed_tokens.", "lm_head.")) and not key.endswith("scales")
    ]
    hidden_size = 32 if name == "qwen3" else 64
    assert len({(tensor.location, tensor.offset) for tensor in tensors}) == 1
    is_wide = (name, bits) == ("qwen3", 4)  # Its head is a large share of it.
    assert tensors[0].length == 512 * hidden_size * (8 if is_wide else bits) // 8


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["llama", "gemma4-clipped"])
def test_the_size_of_the_pieces_changes_no_byte(tmp_path, monkeypatch, package, name, precision):
    whole = package(name, precision)
    monkeypatch.setattr(matrix, "CHUNK_ELEMENTS", 700)
    reports = []
    pieced = convert(CHECKPOINTS[name], tmp_path, precision, CPU, lambda *n: reports.append(n))
    assert (pieced / "model.onnx.data").read_bytes() == (whole / "model.onnx.data").read_bytes()
    done, totals = zip(*reports, strict=True)
    assert list(done) == sorted(set(done))
    assert done[0] == 0
    assert set(totals) == {done[-1]}
