"""Storing Gemma's residual stream divided by a scale, which spares kernels in two ways.

The stream can then be in float16 without overflowing, with no casts at its branches. Only norms
write to it, and no element of a norm's result exceeds the square root of its width times its
weight. So the weights bound the stream, whatever the tokens are.

Gemma 4 multiplies the stream by a scalar after each layer. Multiplying the scale instead takes no
kernel. Only when the stream would drift out of range is it multiplied, by a power of two.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint, Floats
from genloop_models.convert.recipe import Recipe, ScaledLayer
from genloop_models.errors import warn
from genloop_models.families.architecture import Architecture

_LARGEST = float(np.finfo(np.float16).max)
_ROOM_FOR_ROUNDING = 1.25
# Root mean squares of the scaled stream. Float16 starts to lose digits below 2**-14.
_AMPLE_SIZE, _LEAST_SIZE = 2**-4, 2**-10
_LARGEST_SHIFT = 14  # Float16 holds two to this power, and its inverse.
_WIDEST_SCALE = 2**24  # Norms square the stream and the scale, and the squares must fit float32.


class _Range(NamedTuple):
    """The stream during one layer."""

    size: float  # An estimate of its least root mean square.
    bound: float  # No element exceeds this.
    scalar: float  # It is then multiplied by this.


def with_stream_scales(recipe: Recipe, model: Architecture, checkpoint: Checkpoint) -> Recipe:
    """The recipe with scales that are safe for this checkpoint, or else with a float32 stream."""
    if recipe.for_model(model).stream_scale is None:
        # A per-layer gate's matrix takes the scale in, which is free only before it is rounded.
        is_free = recipe.bits and not (recipe.on_grid and model.per_layer_inputs)
        is_bfloat16 = recipe.for_model(model).dtype == "bfloat16"
        return without_scalars(recipe, model, checkpoint) if is_free and is_bfloat16 else recipe
    ranges = _ranges(model, checkpoint)
    if not np.isfinite(ranges).all():
        return recipe  # Writing the weights will name the one that is damaged.
    if scales := _scales(ranges):
        # Each ratio is a power of two, so rounding its logarithm removes only rounding errors.
        layers = tuple(
            ScaledLayer(_power_of_two(layer.scalar * scale / following), following)
            for layer, (scale, following) in zip(ranges, pairwise(scales), strict=True)
        )
        return replace(recipe, stream_scale=scales[0], scaled_layers=layers)
    least = min(layer.size * min(abs(layer.scalar), 1) for layer in ranges)
    warn(
        f"This model's residual stream may range from {least:.2g} to "
        f"{max(layer.bound for layer in ranges):.2g}, which float16 cannot hold at any scale. It "
        "is kept in float32, which takes more kernels in each step."
    )
    return replace(recipe, stream_scale=None)


def without_scalars(recipe: Recipe, model: Architecture, checkpoint: Checkpoint) -> Recipe:
    """For a stream with the range of float32, where any moderate scale will do."""
    if not model.layer_scalars:
        return recipe
    names = [f"layers.{index}.layer_scalar" for index in range(len(model.layers))]
    checkpoint.require(dict.fromkeys(names, (1,)))
    layers, scale = [], 1.0
    for scalar in (checkpoint.rows(name, 0, 1).item() for name in names):
        if not 1 / _WIDEST_SCALE < abs(scalar) < _WIDEST_SCALE:
            return recipe
        scale *= scalar
        factor = 1 if 1 / _WIDEST_SCALE < scale < _WIDEST_SCALE else _power_of_two(scale)
        scale /= factor
        layers.append(ScaledLayer(factor, scale))
    return replace(recipe, scaled_layers=tuple(layers))


def _power_of_two(factor: float) -> float:
    return math.copysign(2.0 ** round(math.log2(abs(factor))), factor)


def _scales(ranges: list[_Range]) -> list[float] | None:
    """Each layer's scale, and last the head's.

    A scale is the product of the scalars before it, times two to an exponent. Layers share one
    exponent for as long as one suits them all.
    """
    if not all(layer.size and layer.scalar for layer in ranges):
        return None
    # In logarithms to the base two.
    products = np.cumsum([0, *(math.log2(abs(layer.scalar)) for layer in ranges)])
    sizes = np.log2([layer.size for layer in ranges]) - products[:-1]
    bounds = np.log2([layer.bound for layer in ranges]) - products[:-1]
    lowest = np.ceil(bounds + math.log2(_ROOM_FOR_ROUNDING / _LARGEST))
    highest = sizes - math.log2(_AMPLE_SIZE)
    exponents, first = lowest.copy(), 0
    for layer in range(len(ranges)):
        if lowest[first : layer + 1].max() > highest[first : layer + 1].min():
            first = layer
        exponents[first : layer + 1] = lowest[first : layer + 1].max()
    is_too_small = (sizes - exponents < math.log2(_LEAST_SIZE)).any()
    if is_too_small or (np.abs(np.diff(exponents)) > _LARGEST_SHIFT).any():
        return None
    return [float(scale) for scale in np.exp2(products + np.append(exponents, exponents[-1]))]


def _ranges(model: Architecture, checkpoint: Checkpoint) -> list[_Range]:
    def vector(name: str, size: int) -> Floats:
        checkpoint.require({name: (size,)})
        return checkpoint.rows(name, 0, 1).ravel()

    def gains(layer: str, *norms: str) -> list[Floats]:
        weights = (vector(f"{layer}.{norm}.weight", model.hidden_size) for norm in norms)
        return [weight + np.float32(model.norm_offset) for weight in weights]

    def reach(weights: list[Floats]) -> float:
        return math.sqrt(model.hidden_size) * sum(float(np.abs(w).max()) for w in weights)

    def size(weights: list[Floats]) -> float:
        return max(float(np.sqrt(np.mean(np.square(w, dtype=np.float64)))) for w in weights)

    # Gemma scales its embeddings to a root mean square of about 1. But one of them, or an image's
    # features, may be any float16.
    ranges, entering, bound = [], 1.0, _LARGEST
    for layer in (f"layers.{index}" for index in range(len(model.layers))):
        names = ["post_attention_layernorm", "post_feedforward_layernorm"]
        if model.per_layer_inputs:
            names.append("post_per_layer_input_norm")
        branches = gains(layer, *names)
        scalar = float(vector(f"{layer}.layer_scalar", 1)[0]) if model.layer_scalars else 1
        bound += reach(branches)
        sizes, bounds = [entering, size(branches)], [bound]
        if model.experts:  # The dense and the routed results are summed at the stream's scale too.
            both = gains(layer, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
            sizes.append(size(both))
            bounds.append(reach(both))
        ranges.append(_Range(min(sizes), float(np.max(bounds)), scalar))
        entering, bound = size(branches) * abs(scalar), bound * abs(scalar)
    return ranges
