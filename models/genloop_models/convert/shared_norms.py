"""One norm for a layer's experts, its router and its dense MLP, where each kernel costs a launch.

The three norms read the same stream and differ only in their weights. So the router and the MLP
can read the experts' norm, once their columns are multiplied by the ratio of the two weights.
Uneven columns round badly, above all to 4 bits, so each matrix is tried both ways first. One
that has a grid of its own is left alone.
"""

from dataclasses import replace

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint, Floats
from genloop_models.convert.quantize.balance import NormWeight
from genloop_models.convert.quantize.blocks import dequantize, quantize
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import Matrix, WeightFile, stacked
from genloop_models.families.architecture import Architecture

EXPERTS_NORM, MLP_NORM = "pre_feedforward_layernorm_2", "pre_feedforward_layernorm"
ROUTER_NORM = "router.scale"

_ALLOWED_GROWTH = 1.1  # Sharing may multiply a product's rounding error by this much.
_FLOAT16_ROUNDING = 2**-11  # A relative error that the product's own rounding may add anyway.
_LEAST_GAIN = 2**-8  # A smaller weight leaves too few digits in float16 to divide it out again.
_SAMPLE_ROWS = 256


def router_gain(weights: WeightFile, model: Architecture, layer: str) -> Matrix:
    """The weight of the router's own norm."""
    stored = weights.source(f"{layer}.{ROUTER_NORM}", model.hidden_size)
    return stored.times(model.hidden_size**-0.5)


def refitted(matrix: Matrix, own: Matrix, shared: Matrix) -> Matrix:
    """A matrix that read a norm of weight `own`, made to read one of weight `shared`."""

    def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
        ratio = own.read(checkpoint, 0, 1) / shared.read(checkpoint, 0, 1)
        return matrix.read(checkpoint, start, stop) * ratio

    return replace(matrix, read=read)


def with_shared_norms(recipe: Recipe, model: Architecture, checkpoint: Checkpoint) -> Recipe:
    """The recipe, with the names of the norms that this checkpoint can do without."""
    if not (recipe.saves_launches and model.experts):
        return recipe
    weights, width, spared = WeightFile(recipe.on_grid), model.hidden_size, set()
    unquantised = replace(recipe, precision="fp16")  # As the router always is.
    for index, sizes in enumerate(model.layers):
        layer = f"layers.{index}"
        shared, mlp_gain = (
            weights.source(f"{layer}.{norm}.weight", width).plus(model.norm_offset)
            for norm in (EXPERTS_NORM, MLP_NORM)
        )
        router = weights.source(f"{layer}.router.proj.weight", model.experts.count, width)
        halves = (f"{layer}.mlp.{half}_proj.weight" for half in ("gate", "up"))
        mlp = stacked("mlp", [weights.source(name, sizes.mlp_size, width) for name in halves])
        readers = {
            ROUTER_NORM: (router, router_gain(weights, model, layer), unquantised),
            MLP_NORM: (mlp, mlp_gain, recipe),
        }
        checkpoint.require(weights.needed)
        for norm, (matrix, own, stored_as) in readers.items():
            keeps_grid = matrix.on_grid and stored_as.bits
            if not keeps_grid and _rounds_as_well(checkpoint, matrix, own, shared, stored_as):
                spared.add(f"{layer}.{norm}")
    return replace(recipe, spared_norms=frozenset(spared))


def _rounds_as_well(
    checkpoint: Checkpoint, matrix: Matrix, own: Matrix, shared: Matrix, recipe: Recipe
) -> bool:
    if not np.abs(shared.read(checkpoint, 0, 1)).min() >= _LEAST_GAIN:
        return False
    with np.errstate(all="ignore"):  # Overflow, and damaged weights, fail the comparison.
        error = _rounding_error(checkpoint, refitted(matrix, own, shared), shared, recipe)
        if error <= _FLOAT16_ROUNDING:
            return True
        gain = NormWeight(own)
        if recipe.balances(matrix.columns, matrix.on_grid):
            matrix = gain.balance(matrix)
        return error <= _ALLOWED_GROWTH * _rounding_error(checkpoint, matrix, gain.matrix, recipe)


def _rounding_error(checkpoint: Checkpoint, matrix: Matrix, gain: Matrix, recipe: Recipe) -> float:
    """The relative error that storing the matrix adds to its product with a norm's result.

    It assumes that all the channels of the residual stream are of one size.
    """
    rows = matrix.read(checkpoint, 0, min(matrix.rows, _SAMPLE_ROWS))
    gains = gain.read(checkpoint, 0, 1)
    if layout := recipe.layout(matrix.columns):
        rounded = dequantize(*quantize(rows, *layout, recipe.dtype, gains), layout.bits)
    else:
        rounded = rows.astype(recipe.dtype).astype(np.float32)
    return float(np.linalg.norm((rounded - rows) * gains) / np.linalg.norm(rows * gains))
