"""Where each kernel costs a launch, constants are folded, and the logits stay the same."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from genloop.providers.table import PROVIDERS
from genloop_models.checkpoint.compressed import dequantize
from genloop_models.convert import convert
from genloop_models.convert import package as packaging
from genloop_models.convert.graphs import residual
from genloop_models.convert.quantize.blocks import quantize
from genloop_models.errors import GenloopWarning
from models.convert.harness import (
    CHECKPOINTS,
    CPU,
    relative_error,
    sample_logits,
)
from random_checkpoints import random_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:This provider:genloop.GenloopWarning")

HIP = replace(PROVIDERS["hip"].capabilities, expert_kernel="dense")  # The exact form.
MOE, EDGE = CHECKPOINTS["gemma4-moe"], CHECKPOINTS["gemma4-edge"]


def checkpoint_without_ties(folder, like, edit):
    """Write a checkpoint that routes to every expert, so that rounding cannot reroute a token."""
    return random_checkpoint(folder / "model", like, edit, top_k_experts=4)


def converted_and_its_extra_error(folder, precision):
    """Return HIP's package, and its error divided by that of a package with nothing folded."""
    exact = sample_logits(convert(folder, folder.parent / "exact", "fp32", CPU))
    folded, plain = (
        convert(folder, folder.parent / str(saves), precision, replace(HIP, saves_launches=saves))
        for saves in (True, False)
    )
    error, plain_error = (relative_error(sample_logits(p), exact) for p in (folded, plain))
    return folded, error / plain_error


def layers_with(package, weight):
    names = ir.load(package / "model.onnx").graph.initializers
    return [index for index in range(6) if f"layers.{index}.{weight}" in names]


def factors_in_layers(package):
    return [
        float(tensor.numpy())
        for node in ir.load(package / "model.onnx").graph
        if node.op_type == "Mul" and node.name.startswith("layers.")
        if (tensor := node.inputs[1].const_value) is not None and tensor.size == 1
    ]


def with_scalars(*scalars):
    def edit(name, values):
        if not name.endswith("layer_scalar"):
            return values
        return [scalars[int(name.split(".")[1]) % len(scalars)]]

    return edit


@pytest.mark.parametrize("like", [MOE, EDGE], ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("scalars", "multiplies"),
    [((0.9, 1.1), False), ((0.02, 0.3, 0.06), True), ((3, 0.1, -0.5), True)],
)
def test_layer_scalars_take_a_kernel_only_to_keep_the_residual_in_range(
    tmp_path, like, scalars, multiplies
):
    folder = checkpoint_without_ties(tmp_path, like, with_scalars(*scalars))
    package, extra_error = converted_and_its_extra_error(folder, "fp16")
    assert extra_error < 2
    factors = factors_in_layers(package)
    assert bool(factors) == multiplies
    assert all(math.log2(abs(factor)).is_integer() for factor in factors)


@pytest.mark.parametrize("like", [MOE, EDGE], ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("scalars", "multiplies"),
    [((0.9, 1.1), False), ((0.02, 0.03, 0.01), True), ((3, 0.1, 1, -0.5), True)],
)
def test_a_wide_residual_gives_the_same_logits_without_layer_scalars(
    tmp_path, monkeypatch, like, scalars, multiplies
):
    """In float32, where no rounding can hide a wrong scale."""
    folder = checkpoint_without_ties(tmp_path, like, with_scalars(*scalars))
    exact = sample_logits(convert(folder, tmp_path / "exact", "fp32", CPU))
    monkeypatch.setattr(packaging, "with_residual_scales", residual.fold_layer_scalars)
    package = convert(folder, tmp_path / "folded", "fp32", CPU)
    assert relative_error(sample_logits(package), exact) < 1e-3
    assert not layers_with(package, "layer_scalar")
    assert bool(factors_in_layers(package)) == multiplies


@pytest.mark.parametrize(
    ("precision", "scalar", "is_folded"),
    [("int4", 0.5, True), ("int4", 0, False), ("bf16", 0.5, False)],
)
def test_quantised_bfloat16_models_do_without_layer_scalars(tmp_path, precision, scalar, is_folded):
    folder = checkpoint_without_ties(tmp_path, EDGE, with_scalars(1, scalar))
    package = convert(folder, tmp_path / "out", precision, replace(CPU, converts_to_bfloat16=True))
    assert bool(layers_with(package, "layer_scalar")) != is_folded


def test_a_scalar_of_zero_leaves_the_residual_in_float32(tmp_path):
    folder = checkpoint_without_ties(tmp_path, MOE, with_scalars(1, 1, 0, 1, 1, 1))
    with pytest.warns(GenloopWarning, match="float32"):
        package = convert(folder, tmp_path / "package", "fp16", HIP)
    assert layers_with(package, "layer_scalar") == list(range(6))


def test_every_scale_keeps_its_layer_in_range():
    random = np.random.default_rng(0)
    for _ in range(200):
        sizes = 10 ** random.uniform(0, 1.5, 60)
        bounds = sizes * 10 ** random.uniform(3, 4, 60)
        scalars = 10 ** random.uniform(-1, 0.3, 60)
        scales = np.array(
            residual._choose_scales(list(map(residual._ResidualRange, sizes, bounds, scalars)))
        )
        assert (bounds / scales[:-1] < np.finfo(np.float16).max).all()
        assert (sizes / scales[:-1] >= 2**-4).all()
        shifts = np.log2(scalars * scales[:-1] / scales[1:])
        np.testing.assert_allclose(shifts, np.rint(shifts), 0, 1e-9)


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.1), (8, 0.01)])
def test_dequantised_rows_are_near_the_original_ones(bits, limit):
    rows = np.random.default_rng(0).standard_normal((9, 96), np.float32)
    rounded = dequantize(*quantize(rows, bits, 32, np.float16), bits)
    assert np.linalg.norm(rounded - rows) < limit * np.linalg.norm(rows)
