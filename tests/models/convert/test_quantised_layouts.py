"""A quantised graph gives the logits of a float graph with the same dequantised weights."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from genloop.providers.table import ORT_VERSION, PROVIDERS, without_newest_kernels
from genloop_models.convert import convert, recipe
from genloop_models.convert.graphs.blocks import Blocks
from genloop_models.convert.quantize import balance, grid
from lossless import errors_by_position, stepwise_logits, write_checkpoint
from models.convert.harness import CPU, PlainLoop

CUDA = replace(
    PROVIDERS["cuda"].capabilities, converts_to_bfloat16=True, experts="geglu", int8_blocks=(32,)
)
NAMES = ["qwen3", "qwen3_5", "lfm2", "gemma4-edge", "gemma4-dense", "gemma4-moe", "gemma4-clipped"]


@pytest.fixture(autouse=True)
def grids_unnoticed(monkeypatch):
    """These tests are of genloop's own rounding. test_grids.py has those of keeping a grid."""
    monkeypatch.setattr(grid, "_LEAST_SHARE", 2)


@pytest.fixture(autouse=True)
def narrow_heads(monkeypatch):
    """A table on the 4-bit grid is not on the 8-bit one. test_wide_head.py has those of 8 bits."""
    monkeypatch.setattr(recipe, "_WIDE_HEAD_SHARE", 2)


@pytest.fixture
def unbalanced(monkeypatch):
    """Balancing would move the weights off their grid. It has a test of its own."""
    monkeypatch.setattr(balance, "_STRENGTH", 0)


def operators(package):
    return {node.op_type for node in ir.load(package / "model.onnx").graph}


def errors(checkpoint, package):
    exact = stepwise_logits(checkpoint, precision="fp32", rewrite=False, prefill_chunk=64)
    return errors_by_position(stepwise_logits(package), exact)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 32), (8, 64)])
def test_the_cpus_forms(tmp_path, unbalanced, name, bits, block):
    checkpoint = write_checkpoint(name, tmp_path / "in", bits, block)
    package = convert(
        checkpoint, tmp_path / "out", f"int{bits}", replace(CPU, int8_blocks=(block, 32))
    )
    assert "MatMulNBits" in operators(package)
    assert errors(checkpoint, package).max() < 1e-4


@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-dense"])
def test_balancing_leaves_every_product_as_it_was(tmp_path, monkeypatch, name):
    checkpoint = write_checkpoint(name, tmp_path / "in", 4)
    with monkeypatch.context() as patch:
        patch.setattr(Blocks, "matmul", Blocks.float_matmul)
        balanced = convert(checkpoint, tmp_path / "balanced", "int4", CPU)
        patch.setattr(balance, "_STRENGTH", 0)
        plain = convert(checkpoint, tmp_path / "plain", "int4", CPU)
    assert (balanced / "model.onnx.data").read_bytes() != (plain / "model.onnx.data").read_bytes()
    assert errors(checkpoint, balanced).max() < 1e-4


@pytest.mark.parametrize("precision", ["int4", "int8", "bf16"])
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe"])
def test_cudas_forms_run_on_the_cpu(tmp_path, unbalanced, name, precision):
    """Only their constants, such as the embeddings' scale, are rounded to bfloat16 there."""
    checkpoint = write_checkpoint(name, tmp_path / "in", 8 if precision == "int8" else 4)
    package = convert(checkpoint, tmp_path / "out", precision, CUDA)
    graph = ir.load(package / "model.onnx").graph
    assert graph.outputs[0].dtype == ir.DataType.BFLOAT16
    assert sum(node.op_type == "Cast" for node in graph) < 12  # None in any layer.
    if name == "gemma4-moe":
        assert ("MoE" if precision == "bf16" else "QMoE") in operators(package)
    assert np.median(errors(checkpoint, package)) < 0.01


def test_a_wrong_layout_would_be_seen(tmp_path, unbalanced):
    checkpoint = write_checkpoint("gemma4-moe", tmp_path / "in", 4)
    package = convert(checkpoint, tmp_path / "out", "int4", CUDA)
    codes = ir.load(package / "model.onnx").graph.initializers["layers.5.experts.down_proj.codes"]
    data = np.fromfile(package / "model.onnx.data", np.uint8)
    stored = data[codes.const_value.offset :][: codes.const_value.length]
    stored[:] = stored << 4 | stored >> 4
    data.tofile(package / "model.onnx.data")
    assert np.median(errors(checkpoint, package)) > 0.05


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_an_older_onnxruntime_gets_operators_that_it_has(tmp_path, unbalanced, precision):
    older = without_newest_kernels(PROVIDERS["cuda"])
    assert (ORT_VERSION < (1, 32)) == (PROVIDERS["cuda"] == older)
    checkpoint = write_checkpoint(
        "gemma4-moe", tmp_path / "in", int(precision[3]), 64 if precision == "int8" else 32
    )
    package = convert(checkpoint, tmp_path / "out", precision, older.capabilities)
    assert not operators(package) & {"MoE", "QMoE"}
    assert PlainLoop(package).logits([[2, 200]]).shape == (1, 2, 512)
    assert np.median(errors(checkpoint, package)) < 0.01
