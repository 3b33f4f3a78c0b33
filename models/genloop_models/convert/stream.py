"""Keeping Gemma's residual stream in float16, divided by a power of two so that it cannot overflow.

That spares two casts at every branch. Only norms write to the stream, and no element of a norm's
result exceeds the square root of its width times its weight. So the weights bound the stream,
whatever the tokens are.
"""

import math
from dataclasses import replace

import numpy as np

from genloop_models.convert.checkpoint import Checkpoint, Floats
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import warn
from genloop_models.families.architecture import Architecture

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_normal)  # Below it, digits are lost.
_ROOM_FOR_ROUNDING = 1.25
_SMALL_EMBEDDING = 1 / 16  # Gemma scales its embeddings to a root mean square of about 1.


def with_stream_scale(recipe: Recipe, model: Architecture, checkpoint: Checkpoint) -> Recipe:
    """The least scale that is safe for this checkpoint, or a float32 stream if none is."""
    if recipe.for_model(model).stream_scale is None:
        return recipe
    least, greatest = _stream_range(model, checkpoint)
    if not math.isfinite(greatest):
        return recipe  # Writing the weights will name the one that is damaged.
    scale = 2 ** math.ceil(math.log2(_ROOM_FOR_ROUNDING * greatest / _LARGEST))
    if least / scale >= _SMALLEST:
        return replace(recipe, stream_scale=scale)
    warn(
        f"This model's residual stream may range from {least:.2g} to {greatest:.2g}, which float16 "
        "cannot hold at any scale. It is kept in float32, which takes more kernels in each step."
    )
    return replace(recipe, stream_scale=None)


def _stream_range(model: Architecture, checkpoint: Checkpoint) -> tuple[float, float]:
    """An estimate of its least root mean square after any layer, and a bound on any element."""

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

    bound = _LARGEST  # An embedding, or an image's features, may be any float16.
    sizes, bounds = [_SMALL_EMBEDDING], [bound]
    for layer in (f"layers.{index}" for index in range(len(model.layers))):
        names = ["post_attention_layernorm", "post_feedforward_layernorm"]
        branches = gains(
            layer, *names, *["post_per_layer_input_norm"] * bool(model.per_layer_inputs)
        )
        scalar = abs(float(vector(f"{layer}.layer_scalar", 1)[0])) if model.layer_scalars else 1
        bound += reach(branches)
        bounds += [bound, bound := bound * scalar]
        sizes.append(size(branches) * min(scalar, 1))
        if model.experts:  # The dense and the routed results are summed at the stream's scale too.
            both = gains(layer, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
            bounds.append(reach(both))
            sizes.append(size(both))
    return min(sizes), float(np.max(bounds))
