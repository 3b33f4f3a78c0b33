"""A quantised graph gives the logits of a float graph with the same dequantised weights."""

import functools
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from genloop.providers.table import ORT_VERSION, PROVIDERS, without_newest_kernels
from genloop_models.convert import convert, recipe
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.quantize import balance
from lossless import errors_by_position, stepwise_logits, write_checkpoint
from models.convert.harness import CPU, PlainLoop

CUDA = replace(
    PROVIDERS["cuda"].capabilities,
    converts_to_bfloat16=True,
    expert_kernel="geglu",
    int8_block_sizes=(32,),
)
pytestmark = pytest.mark.usefixtures("plain_rounding")
NAMES = ["qwen3", "qwen3_5", "lfm2", "gemma4-edge", "gemma4-dense", "gemma4-moe", "gemma4-clipped"]
BALANCING = balance._STRENGTH


@pytest.fixture(autouse=True)
def narrow_heads(monkeypatch):
    """Keep every head in 4 bits, whose grid the 8-bit one lacks. See test_wide_head.py for 8."""
    monkeypatch.setattr(recipe, "_INT8_HEAD_FRACTION", 2)


@pytest.fixture(scope="module")
def on_grid(tmp_path_factory):
    """Return a function that gives a checkpoint on a grid, and a measure of a package's errors."""

    @functools.cache
    def make(name, bits, block):
        checkpoint = write_checkpoint(name, tmp_path_factory.mktemp(name), bits, block)
        exact = stepwise_logits(checkpoint, precision="fp32", rewrite=False, prefill_chunk=64)
        return checkpoint, lambda package: errors_by_position(stepwise_logits(package), exact)

    return make


def operators(package):
    return {node.op_type for node in ir.load(package / "model.onnx").graph}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 32), (8, 64)])
def test_the_cpus_forms(tmp_path, on_grid, name, bits, block):
    checkpoint, errors = on_grid(name, bits, block)
    package = convert(
        checkpoint, tmp_path, f"int{bits}", replace(CPU, int8_block_sizes=(block, 32))
    )
    assert "MatMulNBits" in operators(package)
    assert errors(package).max() < 1e-4


@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-dense", "qwen3_5"])
def test_balancing_leaves_every_matmul_as_it_was(tmp_path, monkeypatch, on_grid, name):
    checkpoint, errors = on_grid(name, 4, 32)
    monkeypatch.setattr(TransformerBuilder, "matmul", TransformerBuilder.float_matmul)
    plain = convert(checkpoint, tmp_path / "plain", "int4", CPU)
    monkeypatch.setattr(balance, "_STRENGTH", BALANCING)
    balanced = convert(checkpoint, tmp_path / "balanced", "int4", CPU)
    assert (balanced / "model.onnx.data").read_bytes() != (plain / "model.onnx.data").read_bytes()
    assert errors(balanced).max() < 1e-4


@pytest.mark.parametrize("precision", ["int4", "int8", "bf16"])
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe"])
def test_cudas_forms_run_on_the_cpu(tmp_path, on_grid, name, precision):
    """Only their constants, such as the embeddings' scale, are rounded to bfloat16 there."""
    checkpoint, errors = on_grid(name, 8 if precision == "int8" else 4, 32)
    package = convert(checkpoint, tmp_path, precision, CUDA)
    graph = ir.load(package / "model.onnx").graph
    assert graph.outputs[0].dtype == ir.DataType.BFLOAT16
    casts = [node for node in graph if node.op_type == "Cast"]
    assert len(casts) < 12
    assert all(node.inputs[0].dtype != ir.DataType.BFLOAT16 for node in casts)  # No activation.
    if name == "gemma4-moe":
        assert ("MoE" if precision == "bf16" else "QMoE") in operators(package)
    assert np.median(errors(package)) < 0.01


def test_a_wrong_layout_would_be_seen(tmp_path, on_grid):
    checkpoint, errors = on_grid("gemma4-moe", 4, 32)
    package = convert(checkpoint, tmp_path, "int4", CUDA)
    codes = ir.load(package / "model.onnx").graph.initializers["layers.5.experts.down_proj.codes"]
    data = np.fromfile(package / "model.onnx.data", np.uint8)
    stored = data[codes.const_value.offset :][: codes.const_value.length]
    stored[:] = stored << 4 | stored >> 4
    data.tofile(package / "model.onnx.data")
    assert np.median(errors(package)) > 0.05


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 64)])
def test_an_older_onnxruntime_gets_operators_that_it_has(tmp_path, on_grid, bits, block):
    older = without_newest_kernels(PROVIDERS["cuda"])
    assert (ORT_VERSION < (1, 32)) == (PROVIDERS["cuda"] == older)
    checkpoint, errors = on_grid("gemma4-moe", bits, block)
    package = convert(checkpoint, tmp_path, f"int{bits}", older.capabilities)
    assert not operators(package) & {"MoE", "QMoE"}
    assert PlainLoop(package).logits([[2, 200]]).shape == (1, 2, 512)
    assert np.median(errors(package)) < 0.01
