"""Block quantisation in the layout of onnxruntime's MatMulNBits, without zero points."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from genloop_models.checkpoint.safetensors import Floats
from genloop_models.families.quantization import GROUP

# The candidate levels for a block's largest weight. The 4-bit grid's last level is 8.
_INT4_REACHES = (7.0, 7.5, 8.0, 8.5, 9.0)
_GAIN_LIMIT = 4
# How far from its grid a weight may be, as a share of its group's largest. Both that weight and
# the largest, which gives the scale, may have been rounded to bfloat16.
_GRID_TOLERANCE = 2**-7
_STRIP_ELEMENTS = 1 << 18  # Few enough to stay in cache, and enough for threads not to contend.


def quantize(
    rows: Floats, bits: int, block: int, scale_dtype: DTypeLike, gains: Floats | None = None
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Codes and scales such that a weight is close to `(code - 2**(bits - 1)) * scale`.

    Each `block` consecutive weights of a row share a scale. Two 4-bit codes share a byte, the
    first in its low half. `gains` is the weight of the norm that feeds the matrix, if one does.
    """
    blocks = rows.reshape(-1, block)
    codes: NDArray[np.uint8] = np.empty(blocks.shape, np.uint8)
    scales = np.empty(len(blocks), scale_dtype)
    middle = 1 << (bits - 1)
    step = max(_STRIP_ELEMENTS // rows.shape[1], 1) * rows.shape[1] // block  # Whole rows.
    importance = np.resize(
        _importance(gains, rows.shape[1]), (min(step, len(blocks)), block)
    ).T.copy()
    for start in range(0, len(blocks), step):
        strip = slice(start, start + step)
        # With a block in each column, NumPy reduces whole rows at a time, which is much faster.
        weights = np.ascontiguousarray(blocks[strip].T)
        if bits == 4:
            scales[strip] = _int4_scales(weights, importance[:, : weights.shape[1]])
        else:
            scales[strip] = _peaks(weights) / -127
        # The codes are computed from the scales as stored, so that rounding those adds no error.
        levels = _levels(weights, _inverse(scales[strip].astype(np.float32)), middle)
        levels += middle
        codes[strip] = levels.astype(np.uint8).T
    if bits == 4:
        codes = _paired(codes)
    return codes.reshape(len(rows), -1), scales.reshape(len(rows), -1)


def keep_grid(
    rows: Floats, scale_dtype: DTypeLike, known_scales: Floats | None = None
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """As `quantize` in 4 bits, for weights that were trained for a grid of their own.

    A group that lies on a grid keeps it. Any other is rounded exactly as llama.cpp's Q4_0 rounds
    it: the scale is the weight of largest size, with its sign, over -8, in float16.
    """
    groups = rows.reshape(-1, GROUP)
    codes: NDArray[np.uint8] = np.empty(groups.shape, np.uint8)
    scales = np.empty(len(groups), scale_dtype)
    for start in range(0, len(groups), _STRIP_ELEMENTS // GROUP):
        strip = slice(start, start + _STRIP_ELEMENTS // GROUP)
        known = None if known_scales is None else known_scales.ravel()[strip]
        steps, is_off = _grid_scales(groups[strip], known)
        halves_up = groups[strip] * _inverse(steps)[:, None] + np.float32(8.5)
        codes[strip] = np.minimum(halves_up, 15).astype(np.uint8)
        steps[is_off] = steps[is_off].astype(np.float16)
        scales[strip] = steps
    return _paired(codes).reshape(len(rows), -1), scales.reshape(len(rows), -1)


def share_on_grid(rows: Floats) -> float:
    """The share of the groups that lie on a 4-bit grid. Groups of zeros count against it."""
    groups = rows.reshape(-1, GROUP)
    with np.errstate(all="ignore"):  # Damaged weights are reported when they are written.
        scales, is_off = _grid_scales(groups, None)
    return float(np.mean(~is_off & (scales != 0)))


def _grid_scales(groups: Floats, known: Floats | None) -> tuple[Floats, NDArray[np.bool_]]:
    """Each group's scale, and whether it is on no grid, in which case the scale is Q4_0's.

    Q4_0 takes a group's largest weight to be at the level -8. In Gemma 4, which learnt its scales,
    that weight is often at a nearer level, so each is tried in turn.
    """
    peaks = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)]
    candidates = [peaks / np.float32(level) for level in range(-8, 0)]
    scales, left = candidates[0].copy(), np.arange(len(groups))
    for candidate in candidates if known is None else [known, *candidates]:
        weights, steps = np.ascontiguousarray(groups[left].T), candidate[left]
        errors = np.abs(_levels(weights, _inverse(steps), 8) * steps - weights).max(axis=0)
        fits = errors <= np.abs(peaks[left]) * _GRID_TOLERANCE
        scales[left[fits]] = steps[fits]
        if not len(left := left[~fits]):
            break
    is_off = np.zeros(len(groups), np.bool_)
    is_off[left] = True
    return scales, is_off


def _paired(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return codes[:, 0::2] | (codes[:, 1::2] << np.uint8(4))


def dequantize(codes: NDArray[np.uint8], scales: NDArray[Any], bits: int) -> Floats:
    """The rows that `quantize`'s results stand for."""
    if bits == 4:
        codes = np.stack([codes & np.uint8(15), codes >> np.uint8(4)], axis=-1)
    levels = codes.reshape(*scales.shape, -1).astype(np.float32) - (1 << (bits - 1))
    rows: Floats = (levels * scales[..., None].astype(np.float32)).reshape(len(codes), -1)
    return rows


def _peaks(weights: Floats) -> Floats:
    """Each column's largest weight, with its sign."""
    highest, lowest = weights.max(axis=0), weights.min(axis=0)
    peaks: Floats = np.where(highest > -lowest, highest, lowest)
    return peaks


def _inverse(values: Floats) -> Floats:
    result = np.zeros_like(values)
    np.divide(1, values, out=result, where=np.abs(values) > 1e-30)
    return result


def _levels(weights: Floats, inverse_scales: Floats | np.float32, middle: int) -> Floats:
    levels = weights * inverse_scales
    np.rint(levels, out=levels)
    return np.clip(levels, -middle, middle - 1, out=levels)


def _importance(gains: Floats | None, columns: int) -> Floats:
    """What an error costs in each of a matrix's columns: the square of its input's likely size.

    A norm's weight is only a hint of that size, so its influence is limited.
    """
    if gains is None or not (typical := np.median(np.abs(gains))):
        return np.ones(columns, np.float32)
    importance: Floats = np.clip(np.abs(gains) / typical, 1 / _GAIN_LIMIT, _GAIN_LIMIT) ** 2
    return importance


def _int4_scales(weights: Floats, importance: Floats) -> Floats:
    """For each column, the scale with the least weighted squared error among a few roundings.

    The grid runs from -8 to 7, so the scale's sign puts the largest weight on the longer side.
    """
    peaks = _peaks(weights)
    units = weights * _inverse(peaks)
    # Large weights count for more. Plain least squares shrinks them, which in SmolLM2 costs more
    # perplexity than the search gains.
    costs = np.square(units)
    costs += costs.mean(axis=0)
    np.sqrt(costs, out=costs)
    costs *= importance
    best_scales, best_fits = np.zeros_like(peaks), np.zeros_like(peaks)
    for reach in _INT4_REACHES:
        levels = _levels(units, np.float32(-reach), 8)
        weighted = levels * costs
        overlap = np.einsum("ij,ij->j", weighted, units)
        scales = overlap * _inverse(np.einsum("ij,ij->j", weighted, levels))
        fits = overlap * scales  # The squared length of the weights, less that of the error.
        best_scales = np.where(fits > best_fits, scales, best_scales)
        best_fits = np.maximum(fits, best_fits)
    return best_scales * peaks
