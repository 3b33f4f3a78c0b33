"""With no precision given: the most exact that fits, and that runs only the routed experts."""

import json
from dataclasses import replace

import pytest

from genloop.providers import device
from genloop.providers.table import PROVIDERS
from genloop_models import families
from genloop_models.convert import default
from genloop_models.convert.package import build_graphs
from genloop_models.convert.recipe import Recipe
from models.convert.harness import CHECKPOINTS, CPU, DATA

SIZES = json.loads((DATA / "families" / "gemma4_sizes.json").read_text())
TARGETS = {name: entry.capabilities for name, entry in PROVIDERS.items()}
TARGETS["cuda"] = replace(TARGETS["cuda"], converts_to_bfloat16=True, expert_kernel="geglu")


@pytest.mark.parametrize(
    ("size", "provider", "gib", "precision", "reason"),
    [
        ("E2B", "cpu", 16, "int8", ""),
        ("E2B", "cuda", 24, "bf16", ""),
        ("E2B", "cuda", 8, "int8", "of the device's 8.00 GiB"),
        ("E2B", "hip", None, "fp16", ""),
        ("26B-A4B", "cpu", 24, "int4", "in int8, the weights would take"),
        ("26B-A4B", "cuda", 80, "bf16", ""),
        ("26B-A4B", "cuda", 48, "int8", "in bf16, the weights would take"),
        ("26B-A4B", "cuda", 24, "int4", "in bf16, the weights would take"),
        ("26B-A4B", "hip", 128, "int4", "hip would run every expert"),
        ("26B-A4B", "migraphx", 128, "fp16", ""),
        ("31B", "cuda", 4, "int4", "in bf16, the weights would take"),
    ],
)
def test_the_choice_and_its_reason(size, provider, gib, precision, reason):
    chosen = default.default_precision(SIZES[size], TARGETS[provider], gib and gib << 30)
    assert chosen.precision == precision
    assert reason in chosen.reason
    assert bool(reason) == bool(chosen.reason)


def test_a_model_whose_residual_fits_float16_keeps_it():
    config = json.loads((CHECKPOINTS["llama"] / "config.json").read_text())
    assert default.default_precision(config, TARGETS["cuda"], None).precision == "fp16"


@pytest.mark.parametrize("size", ["E2B", "31B"])
def test_the_estimate_is_near_the_real_size(size):
    model = replace(families.read_architecture(SIZES[size]), images=None, tied_head=False)
    real = build_graphs(model, Recipe.choose("fp32", CPU))[1].nbytes
    assert 4 * model.weight_count == pytest.approx(real, rel=0.02)


def test_the_command_line_says_which_it_took_and_why(cli, monkeypatch):
    monkeypatch.setitem(vars(device.HOST), "total_bytes", 300_000)
    arguments = "-m", CHECKPOINTS["gemma4-edge"], "--provider", "cpu", "--max-new-tokens", 1
    status, _, notes = cli("generate", "hi", *arguments)
    assert (status, "Using int4: in int8" in notes, ", in int4" in notes) == (0, True, True)
