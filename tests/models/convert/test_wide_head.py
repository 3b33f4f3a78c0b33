"""In int4, a head that is a large share of a token's weights keeps 8 bits."""

import json
from dataclasses import replace

import onnx_ir as ir
import pytest

from genloop_models import families
from genloop_models.convert import convert
from genloop_models.convert.package import build_graphs
from genloop_models.convert.recipe import Recipe
from lossless import errors_by_position, stepwise_logits, write_checkpoint
from models.convert.harness import CHECKPOINTS, CPU, int8_matrices


def test_a_table_that_is_only_looked_up_stays_in_4_bits():
    model = families.read_architecture(
        json.loads((CHECKPOINTS["qwen3"] / "config.json").read_text())
    )
    graphs = build_graphs(replace(model, tied_head=False), Recipe.choose("int4", CPU))[0]
    assert int8_matrices(graphs["decoder"]) == {"lm_head"}


@pytest.mark.parametrize("name", ["qwen3", "gemma4-dense"])
def test_it_gives_the_logits_of_its_dequantised_weights(tmp_path, plain_rounding, name):
    checkpoint = write_checkpoint(name, tmp_path / "in", 4, head_bits=8)
    package = convert(checkpoint, tmp_path / "out", "int4", replace(CPU, int8_block_sizes=(32,)))
    assert int8_matrices(ir.load(package / "model.onnx")) == {"embed_tokens"}
    exact = stepwise_logits(checkpoint, precision="fp32")
    assert errors_by_position(stepwise_logits(package), exact).max() < 1e-4


def test_a_table_that_was_trained_for_4_bits_keeps_its_grid(tmp_path):
    checkpoint = write_checkpoint("qwen3", tmp_path / "in", 4)
    package = convert(checkpoint, tmp_path / "out", "int4", CPU)
    assert not int8_matrices(ir.load(package / "model.onnx"))
