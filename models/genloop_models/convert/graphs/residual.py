"""Builds the residual stream, and chooses how to scale it in Gemma models.

A Gemma graph may store `stream / scale` instead of the stream. This *residual scale* is a constant
for each layer. The logits do not change, because an RMS norm gives the same result for `x` and for
`x / scale`. Scaling saves kernel launches in two ways:

    1. Gemma's stream overflows float16. Scaled down, it fits, and needs no casts to float32.
    2. Gemma 4 multiplies the stream by a learned scalar after each layer. Instead of running that
       Mul node, the graph leaves the stored values alone and takes `scale * scalar` as the next
       layer's scale.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint, Floats
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.recipe import LayerRescale, Recipe
from genloop_models.errors import warn
from genloop_models.families.architecture import Architecture
from genloop_models.graph.builder import Value, dtype_of

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_ROOM_FOR_ROUNDING = 1.25
# The preferred and the lowest RMS of the scaled residual. Float16 starts to lose digits below
# 2**-14.
_PREFERRED_RMS, _MIN_RMS = 2**-4, 2**-10
_LARGEST_SHIFT = 14  # Float16 holds two to this power, and its inverse.
_MAX_SCALE = 2**24  # Norms square the residual and its scale, and both must fit float32.


class ResidualBuilder:
    """Builds the residual stream of an ONNX graph.

    `add` defers its Add node, so that the next call to `norm` can emit one fused Add + norm node.
    """

    def __init__(self, graph: TransformerBuilder, initial: Value, size: int) -> None:
        self._graph = graph
        self._value = initial
        self._size = size
        self._pending: Value | None = None

    def add(self, branch: Value, norm_name: str | None = None, is_scaled: bool = False) -> None:
        """Add `branch`, the output of an attention or MLP block, to the residual stream.

        If `norm_name` is given, `branch` first goes through that RMS norm.

        A Gemma graph may store `stream / graph.residual_scale`, for example to fit float16. Set
        `is_scaled` if `branch` is already divided by that scale. Only the norm's epsilon changes.
        """
        graph, dtype = self._graph, dtype_of(self.value())
        if dtype.itemsize >= dtype_of(branch).itemsize:  # The norm runs in the wider dtype.
            branch = graph.cast(branch, dtype)
        if norm_name:
            branch = graph.norm(branch, norm_name, self._size, is_scaled, scale_output=True)
        self._pending = graph.cast(branch, dtype)

    def norm(self, name: str, weight_factor: float = 1) -> Value:
        """Return the result of the RMS norm `name` on the residual stream, times `weight_factor`.

        The factor needs no Mul node, because it is folded into the norm's weight.
        """
        graph, size = self._graph, self._size
        if self._pending is None:
            return graph.norm(self._value, name, size, is_scaled=True, weight_factor=weight_factor)
        branch, self._pending = self._pending, None
        self._value, normed = graph.add_and_norm(self._value, branch, name, size, weight_factor)
        return normed

    def value(self) -> Value:
        """Return the residual stream, including every sublayer output that was added so far."""
        if self._pending is not None:
            self._value, self._pending = self._graph.op("Add", self._value, self._pending), None
        return self._value

    def end_layer(self, index: int, has_scalar: bool) -> None:
        """Finish layer `index`, and rescale the residual stream for the next layer if needed.

        If `has_scalar`, this applies the layer's learned multiplier (Gemma 4's `layer_scalar`).
        """
        graph = self._graph
        # The scalar is declared even if no node reads it, or it would be reported as unused.
        name = f"layers.{index}.layer_scalar"
        scalar = graph.weight_file.declare_tensor(name, 1) if has_scalar else None
        if graph.recipe.layer_rescales:  # The stream's next scale already includes the scalar.
            factor, graph.residual_scale = graph.recipe.layer_rescales[index]
            if factor != 1:
                self._value = graph.scaled(self.value(), factor)
        elif scalar:
            weight = graph.float_initializer(scalar, graph.residual_dtype, 1)
            self._value = graph.op("Mul", self.value(), weight)


class _ResidualRange(NamedTuple):
    """Estimates of the residual stream's smallest and largest magnitudes during one layer."""

    min_rms: float
    max_abs: float  # A true bound: no element exceeds it.
    layer_scalar: float  # Multiplies the residual after the layer.


def with_residual_scales(recipe: Recipe, model: Architecture, checkpoint: Checkpoint) -> Recipe:
    """Return a copy of `recipe` with the divisors that keep Gemma's residual within float16.

    Gemma's residual stream can overflow float16, so the graph stores `stream / scale`, with one
    scale per layer. If every choice of scales would overflow or lose too much precision, warn and
    keep the stream in float32.
    """
    if recipe.for_model(model).residual_scale is None:
        # No scales are needed to fit float16, but a quantised bfloat16 Gemma 4 can still use them
        # to save the Mul after each layer. The catch is `per_layer_input_gate`, whose matrix must
        # be multiplied by the scale. That loses accuracy if the matrix is already quantised.
        is_free = recipe.bits and not (recipe.on_grid and model.per_layer_inputs)
        is_bfloat16 = recipe.for_model(model).dtype == "bfloat16"
        return fold_layer_scalars(recipe, model, checkpoint) if is_free and is_bfloat16 else recipe
    ranges = _estimate_ranges(model, checkpoint)
    if not np.isfinite(ranges).all():
        return recipe  # A weight is NaN or infinite. Writing the weight file will report which.
    if scales := _choose_scales(ranges):
        # Each ratio is a power of two, so rounding its logarithm removes only rounding errors.
        layers = tuple(
            LayerRescale(_nearest_power_of_two(layer.layer_scalar * scale / following), following)
            for layer, (scale, following) in zip(ranges, pairwise(scales), strict=True)
        )
        return replace(recipe, residual_scale=scales[0], layer_rescales=layers)
    least = min(layer.min_rms * min(abs(layer.layer_scalar), 1) for layer in ranges)
    warn(
        f"This model's residual stream may range from {least:.2g} to "
        f"{max(layer.max_abs for layer in ranges):.2g}, which float16 cannot hold at any scale. It "
        "is kept in float32, which takes more kernels in each step."
    )
    return replace(recipe, residual_scale=None)


def fold_layer_scalars(recipe: Recipe, model: Architecture, checkpoint: Checkpoint) -> Recipe:
    """Return a copy of `recipe` that folds Gemma 4's layer scalars into the norm weights.

    After each layer, Gemma 4 multiplies the residual stream by a learned scalar, such as 0.5.
    Instead of halving the stream with a Mul node, the graph can double everything that is added to
    it later. The stream is then twice its true size, which makes no difference to an RMS norm.

    Such a stream may overflow float16, so use this only with float32 or bfloat16.
    """
    if not model.has_layer_scalars:
        return recipe
    names = [f"layers.{index}.layer_scalar" for index in range(len(model.layers))]
    checkpoint.require(dict.fromkeys(names, (1,)))
    # Without the Mul nodes, the stream is stored divided by the running product of the scalars.
    # Where that product grows too large or too small, a Mul by a power of two resets it.
    layers, scale = [], 1.0
    for scalar in (checkpoint.rows(name, 0, 1).item() for name in names):
        if not 1 / _MAX_SCALE < abs(scalar) < _MAX_SCALE:
            return recipe  # The scalar is too extreme to divide by, so the Mul nodes stay.
        scale *= scalar
        factor = 1 if 1 / _MAX_SCALE < scale < _MAX_SCALE else _nearest_power_of_two(scale)
        scale /= factor
        layers.append(LayerRescale(factor, scale))
    return replace(recipe, layer_rescales=tuple(layers))


def _nearest_power_of_two(factor: float) -> float:
    return math.copysign(2.0 ** round(math.log2(abs(factor))), factor)


def _choose_scales(ranges: list[_ResidualRange]) -> list[float] | None:
    """Choose a divisor for each layer that brings its residual stream within float16's range.

    For N layers, return N + 1 divisors: the last is for the final layer's output. Return None if
    the stream's range is too wide, so that avoiding overflow would cost small values their digits.
    """
    if not all(layer.min_rms and layer.layer_scalar for layer in ranges):
        return None
    # Each scale is the product of the layer scalars so far (all 1 except in Gemma 4), times a
    # power of two. Changing that power costs a Mul node, so consecutive layers share one where they
    # can. What follows is in base-2 logarithms.
    products = np.cumsum([0, *(math.log2(abs(layer.layer_scalar)) for layer in ranges)])
    sizes = np.log2([layer.min_rms for layer in ranges]) - products[:-1]
    bounds = np.log2([layer.max_abs for layer in ranges]) - products[:-1]
    lowest = np.ceil(bounds + math.log2(_ROOM_FOR_ROUNDING / _FLOAT16_MAX))
    highest = sizes - math.log2(_PREFERRED_RMS)
    exponents, first = lowest.copy(), 0
    for layer in range(len(ranges)):
        if lowest[first : layer + 1].max() > highest[first : layer + 1].min():
            first = layer
        exponents[first : layer + 1] = lowest[first : layer + 1].max()
    is_too_small = (sizes - exponents < math.log2(_MIN_RMS)).any()
    if is_too_small or (np.abs(np.diff(exponents)) > _LARGEST_SHIFT).any():
        return None
    return [float(scale) for scale in np.exp2(products + np.append(exponents, exponents[-1]))]


def _estimate_ranges(model: Architecture, checkpoint: Checkpoint) -> list[_ResidualRange]:
    """Estimate how small and how large a Gemma model's residual stream can be in each layer.

    In Gemma, each attention or MLP output passes through an RMS norm before joining the stream. The
    size of a norm's output is set by its weight, so the estimate needs no sample input.
    """

    def vector(name: str, size: int) -> Floats:
        checkpoint.require({name: (size,)})
        return checkpoint.rows(name, 0, 1).ravel()

    def norm_weights(layer: str, *norms: str) -> list[Floats]:
        weights = (vector(f"{layer}.{norm}.weight", model.hidden_size) for norm in norms)
        return [weight + np.float32(model.norm_offset) for weight in weights]

    def max_abs(weights: list[Floats]) -> float:
        # Whatever its input, an RMS norm's output never exceeds `sqrt(hidden_size) * weight`.
        return math.sqrt(model.hidden_size) * sum(float(np.abs(w).max()) for w in weights)

    def max_rms(weights: list[Floats]) -> float:
        return max(float(np.sqrt(np.mean(np.square(w, dtype=np.float64)))) for w in weights)

    # Gemma scales its embeddings to a root mean square of about 1. But one of them, or an image's
    # features, may be any float16.
    ranges, entering, bound = [], 1.0, _FLOAT16_MAX
    for layer in (f"layers.{index}" for index in range(len(model.layers))):
        names = ["post_attention_layernorm", "post_feedforward_layernorm"]
        if model.per_layer_inputs:
            names.append("post_per_layer_input_norm")
        branches = norm_weights(layer, *names)
        scalar = float(vector(f"{layer}.layer_scalar", 1)[0]) if model.has_layer_scalars else 1
        bound += max_abs(branches)
        sizes, bounds = [entering, max_rms(branches)], [bound]
        # The MLP's and the experts' results are summed at the residual's scale too.
        if model.experts:
            both = norm_weights(
                layer, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
            )
            sizes.append(max_rms(both))
            bounds.append(max_abs(both))
        ranges.append(_ResidualRange(min(sizes), float(np.max(bounds)), scalar))
        entering, bound = max_rms(branches) * abs(scalar), bound * abs(scalar)
    return ranges
