"""In int4, a head that is a large share of a token's weights keeps 8 bits."""

import json
from dataclasses import replace

import onnx_ir as ir
import pytest

from genloop_models import families
from genloop_models.convert import convert
from genloop_models.convert.package import build_graphs
from genloop_models.convert.quantize import balance, grid
from genloop_models.convert.recipe import Recipe
from lossless import errors_by_position, stepwise_logits, write_checkpoint
from models.convert.harness import CHECKPOINTS, CPU, DATA, GPU

SIZES = json.loads((DATA / "families" / "gemma4_sizes.json").read_text())


def wide_matrices(*graphs):
    nodes = [node for graph in graphs for node in graph.graph if "bits" in node.attributes]
    assert len(nodes) > 4
    return {
        node.inputs[node.op_type == "MatMulNBits"].name.rpartition(".weight")[0]
        for node in nodes
        if node.attributes["bits"].value == 8
    }


@pytest.mark.parametrize(
    ("size", "is_wide"),
    [("E2B", True), ("E4B", True), ("12B", False), ("26B-A4B", True), ("31B", False)],
)
def test_gemma_4s_published_sizes(size, is_wide):
    graphs = build_graphs(families.describe(SIZES[size]), Recipe.choose("int4", GPU))[0]
    wide = wide_matrices(graphs["decoder"], graphs["embedding"])
    assert wide == ({"embed_tokens"} if is_wide else set())


def test_a_table_that_is_only_looked_up_stays_in_4_bits():
    model = families.describe(json.loads((CHECKPOINTS["qwen3"] / "config.json").read_text()))
    graphs = build_graphs(replace(model, tied_head=False), Recipe.choose("int4", CPU))[0]
    assert wide_matrices(graphs["decoder"]) == {"lm_head"}


@pytest.mark.parametrize("name", ["qwen3", "gemma4-dense"])
def test_it_gives_the_logits_of_its_dequantised_weights(tmp_path, monkeypatch, name):
    monkeypatch.setattr(grid, "_LEAST_SHARE", 2)
    monkeypatch.setattr(balance, "_STRENGTH", 0)
    checkpoint = write_checkpoint(name, tmp_path / "in", 4, head_bits=8)
    package = convert(checkpoint, tmp_path / "out", "int4", replace(CPU, int8_blocks=(32,)))
    assert wide_matrices(ir.load(package / "model.onnx")) == {"embed_tokens"}
    exact = stepwise_logits(checkpoint, precision="fp32")
    assert errors_by_position(stepwise_logits(package), exact).max() < 1e-4


def test_a_table_that_was_trained_for_4_bits_keeps_its_grid(tmp_path):
    checkpoint = write_checkpoint("qwen3", tmp_path / "in", 4)
    package = convert(checkpoint, tmp_path / "out", "int4", CPU)
    assert not wide_matrices(ir.load(package / "model.onnx"))
