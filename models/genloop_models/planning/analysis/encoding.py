"""Works out how to store one layer's KV cache as int8, and whether a provider supports that.

A key or value `x` is stored as `round(x @ rotation / scale)`. There are two cases:

- The graph was exported with an int8 cache. It supplies the scales, and there is no rotation.
- The user asks for `kv_precision="int8"`. A Hadamard rotation evens out the magnitudes of a head's
  channels, so one scale per head is enough. magnitudes.py estimates it from the weights.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np

from genloop_models.capabilities import Capabilities
from genloop_models.errors import ModelError
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import PatternMismatchError, dims, require
from genloop_models.graph.weights import Floats, LazyFloats, weight_reader
from genloop_models.planning.analysis.magnitudes import ChannelMagnitudes, estimate_magnitudes
from genloop_models.planning.analysis.sites import AttentionSite
from genloop_models.planning.plan import CacheTensor

# A saved cache records this name. Change it whenever the rotation or the choice of scales changes.
HADAMARD = "hadamard-1"
EXPORTED = "exported"

# Where values are clipped, in multiples of the RMS that is estimated from the weights. After a norm
# that estimate is exact. After a projection it is not: in SmolLM2, keys reach 4 times the estimate,
# and values are mostly half of it. Clipping costs more than rounding, so these limits are generous.
_NORMED_CLIP, _PROJECTED_KEY_CLIP, _PROJECTED_VALUE_CLIP = 4, 8, 5
_MIN_SCALE = 1e-12  # For a head whose weights are all zero.
# The most that a head's RMS may exceed its median channel's. The scale follows the RMS, so a few
# large channels make the rounding of all the others that much coarser. SmolLM2 reaches 2.9.
_MAX_RMS_TO_MEDIAN = 4


@dataclass(frozen=True)
class Int8Encoding:
    """How one layer's cache is stored in int8: its scales, and any rotation before rounding."""

    name: str
    kv_heads: int
    head_size: int
    # Functions that read the keys' and the values' scales. None when planning without weights.
    scale_readers: tuple[LazyFloats, LazyFloats] | None

    @property
    def rotation(self) -> Floats | None:
        return hadamard(self.head_size) if self.name == HADAMARD else None

    def scales(self) -> tuple[Floats, Floats]:
        """Return the scales of the keys and of the values, each shaped [kv_heads, head_size]."""
        shape, readers = (self.kv_heads, self.head_size), self.scale_readers or (_ones, _ones)
        with _reading_weights():
            keys, values = (read() for read in readers)
        return np.resize(keys, shape), np.resize(values, shape)


@contextmanager
def _reading_weights() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError) as cause:
        raise ModelError(
            f"The weights of an attention layer do not have the sizes that its graph declares: "
            f"{cause}. Download or export the model again."
        ) from None


def _ones() -> Floats:
    return np.ones(1, np.float32)


def exported_encoding(
    writer: AttentionSite, graph_file: GraphFile, has_weights: bool
) -> Int8Encoding:
    """Return the K and V dequantisation scales of a KV cache that was exported as int8.

    `writer` is the attention node that writes the cache. If the weight files are absent
    (`has_weights` is false), 1 stands in for every scale.
    """
    keys, values = (weight_reader(scale, graph_file) for scale in writer.int8_scales)
    sizes = {math.prod(dims(scale) or ()) for scale in writer.int8_scales}
    if not (keys and values and sizes <= {1, writer.kv_heads * writer.head_size}):
        raise PatternMismatchError("its int8 scales are not constants for each tensor or channel")
    # Without weight files, the model is only being inspected. The scales then default to 1.
    readers = (keys, values) if has_weights else None
    return Int8Encoding(EXPORTED, writer.kv_heads, writer.head_size, readers)


def hadamard_encoding(
    writer: AttentionSite, graph_file: GraphFile, has_weights: bool
) -> Int8Encoding:
    """Choose how to store a float KV cache as int8: a Hadamard rotation, and a scale per head.

    `writer` is the attention node that writes the cache. Scales are estimated from the norm and
    projection weights. Raise PatternMismatchError if estimation fails, or finds outlier channels
    too large for int8. If `has_weights` is false, scales are 1 and outliers are not checked.
    """
    width = writer.kv_heads * writer.head_size
    if writer.key is None:
        first = writer.heads * writer.head_size
        keys = values = estimate_magnitudes(writer.query, graph_file)
        starts = first, first + width
    else:
        keys = estimate_magnitudes(writer.key, graph_file)
        values, starts = estimate_magnitudes(writer.value, graph_file), (0, 0)

    def scales(kind: str, sizes: ChannelMagnitudes, start: int, projected_clip: int) -> LazyFloats:
        with _reading_weights():
            squares = np.resize(sizes.mean_squares(), start + width)[start:]
            squares = squares.reshape(writer.kv_heads, -1)
        by_head, typical = np.sqrt(squares.mean(axis=1)), np.sqrt(np.median(squares, axis=1))
        require(
            not np.any(by_head > _MAX_RMS_TO_MEDIAN * typical),
            f"a few channels of its {kind} are far larger than the rest, which 8 bits would lose",
        )
        clip = projected_clip if sizes.is_estimate else _NORMED_CLIP
        steps: Floats = np.maximum(by_head * clip / 127, _MIN_SCALE)
        return lambda: steps.repeat(writer.head_size)

    readers = None
    if has_weights:
        key_scales = scales("keys", keys, starts[0], _PROJECTED_KEY_CLIP)
        readers = key_scales, scales("values", values, starts[1], _PROJECTED_VALUE_CLIP)
    return Int8Encoding(HADAMARD, writer.kv_heads, writer.head_size, readers)


def require_int8_kernel(
    tensor: CacheTensor, sites: list[AttentionSite], capabilities: Capabilities
) -> None:
    """Raise PatternMismatchError, saying why, unless the provider can keep this cache in int8."""
    limits, name, dtype = capabilities.int8_cache, capabilities.name, tensor.activation_dtype
    size = sites[0].head_size if sites else tensor.head_size
    if limits is None:
        raise PatternMismatchError(f"{name} has no kernel for it{capabilities.why_no_int8_cache}")
    require(dtype in limits.dtypes, f"{name} takes it only in {' or '.join(limits.dtypes)} models")
    require(size in limits.head_sizes, f"{name} does not take it with a head size of {size}")
    for site in sites:
        group = site.heads // site.kv_heads
        require(
            limits.group_sizes is None or group in limits.group_sizes,
            f"{name} does not take it with {group} query heads to a KV head",
        )
        is_plain = site.visibility.window is None and site.has_plain_softmax
        require(
            is_plain or size in (limits.window_head_sizes or limits.head_sizes),
            f"{name} does not take it with a window or a sink at a head size of {size}",
        )
        require(
            limits.supports_cast or site.visibility.images == "causal",
            f"{name} cannot let an image's tokens see each other in it",
        )


@cache
def hadamard(size: int) -> Floats:
    """Return an orthogonal matrix that spreads each channel evenly over all the channels.

    Applying this matrix to keys and values flattens outlier channels before int8 rounding.
    """
    # Hadamard matrices come in powers of two, so a Hartley matrix covers the size's odd factor.
    odd = size // (size & -size)
    angles = np.outer(range(odd), range(odd)) * math.tau / odd
    rows = np.cos(angles) + np.sin(angles)
    while len(rows) < size:
        rows = np.kron([[1, 1], [1, -1]], rows)
    # Without pseudo-random row signs, a vector of equal channels would collapse into one channel.
    bits = np.frombuffer(hashlib.shake_128(HADAMARD.encode()).digest(size), np.uint8) & 1
    return np.asarray(np.where(bits, -1, 1)[:, None] * rows / math.sqrt(size), np.float32)
