"""Block quantisation in the layout of onnxruntime's MatMulNBits, without zero points."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from genloop_models.checkpoint.safetensors import Floats
from genloop_models.families.quantization import GROUP_SIZE

# Candidate scales divide a block's largest weight by each of these. 4 bits reach a magnitude of 8.
_INT4_PEAK_LEVELS = (7.0, 7.5, 8.0, 8.5, 9.0)
_MAX_WEIGHT_RATIO = 4
# How far a weight may be from its grid, as a fraction of its group's largest weight. Both that
# weight and the largest, which gives the scale, may have been rounded to bfloat16.
_GRID_TOLERANCE = 2**-7
# Weights are rounded in strips that fit the CPU's cache, yet are large enough that threads rarely
# contend.
_STRIP_ELEMENTS = 1 << 18


def quantize(
    rows: Floats,
    bits: int,
    block_size: int,
    scale_dtype: DTypeLike,
    norm_weight: Floats | None = None,
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Quantise `rows` to 4-bit or 8-bit integers, with one scale per `block_size` weights of a row.

    Return `(codes, scales)`, where each weight is about `(code - 2**(bits - 1)) * scale`. Two 4-bit
    codes share a byte, with the first code in the low half.

    `norm_weight` is the weight of any norm that precedes the matrix. The 4-bit search for scales
    uses it to judge which columns matter most.
    """
    blocks = rows.reshape(-1, block_size)
    codes: NDArray[np.uint8] = np.empty(blocks.shape, np.uint8)
    scales = np.empty(len(blocks), scale_dtype)
    middle = 1 << (bits - 1)
    step = max(_STRIP_ELEMENTS // rows.shape[1], 1) * rows.shape[1] // block_size  # Whole rows.
    by_column = _column_importance(norm_weight, rows.shape[1])
    importance = np.resize(by_column, (min(step, len(blocks)), block_size)).T.copy()
    for start in range(0, len(blocks), step):
        strip = slice(start, start + step)
        # With a block in each column, NumPy reduces whole rows at a time, which is much faster.
        weights = np.ascontiguousarray(blocks[strip].T)
        if bits == 4:
            scales[strip] = _int4_scales(weights, importance[:, : weights.shape[1]])
        else:
            scales[strip] = _peaks(weights) / -127
        # The codes are computed from the scales as stored, so that rounding those adds no error.
        levels = _round_to_levels(weights, _reciprocal(scales[strip].astype(np.float32)), middle)
        levels += middle
        codes[strip] = levels.astype(np.uint8).T
    if bits == 4:
        codes = _pack_nibbles(codes)
    return codes.reshape(len(rows), -1), scales.reshape(len(rows), -1)


def quantize_on_grid(
    rows: Floats, scale_dtype: DTypeLike, known_scales: Floats | None = None
) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """Quantise to 4 bits, recovering the integers of quantisation-aware training if possible.

    After such training, a group of 32 weights usually equals one scale times integers from -8 to 7,
    and can be stored without loss. Any other group is rounded as in llama.cpp's Q4_0. If the
    checkpoint stores the scales from training, pass them as `known_scales`.

    Return `(codes, scales)` in the same layout as `quantize`.
    """
    groups = rows.reshape(-1, GROUP_SIZE)
    codes: NDArray[np.uint8] = np.empty(groups.shape, np.uint8)
    scales = np.empty(len(groups), scale_dtype)
    for start in range(0, len(groups), _STRIP_ELEMENTS // GROUP_SIZE):
        strip = slice(start, start + _STRIP_ELEMENTS // GROUP_SIZE)
        known = None if known_scales is None else known_scales.ravel()[strip]
        steps, is_off = _grid_scales(groups[strip], known)
        halves_up = groups[strip] * _reciprocal(steps)[:, None] + np.float32(8.5)
        codes[strip] = np.minimum(halves_up, 15).astype(np.uint8)
        steps[is_off] = steps[is_off].astype(np.float16)  # Q4_0 stores its scales in float16.
        scales[strip] = steps
    return _pack_nibbles(codes).reshape(len(rows), -1), scales.reshape(len(rows), -1)


def fraction_on_grid(rows: Floats) -> float:
    """Return the fraction of the 32-weight groups in `rows` that int4 can store losslessly.

    A high fraction shows that the model had 4-bit quantisation-aware training. Groups of all zeros
    can occur in any model, so they do not count as lossless.
    """
    groups = rows.reshape(-1, GROUP_SIZE)
    with np.errstate(all="ignore"):  # Damaged weights are reported when they are written.
        scales, is_off = _grid_scales(groups, None)
    return float(np.mean(~is_off & (scales != 0)))


def _grid_scales(groups: Floats, known_scales: Floats | None) -> tuple[Floats, NDArray[np.bool_]]:
    """Find a scale for each row of `groups` such that `row / scale` gives integers from -8 to 7.

    Such a scale exists if the weights come from 4-bit quantisation-aware training. Any
    `known_scales` are tried first. Return the scales, and a mask of the rows where the search
    failed. Those rows get the scale that llama.cpp's Q4_0 would choose.
    """
    peaks = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)]
    # llama.cpp's Q4_0 maps the weight of largest magnitude to -8. Gemma 4 learns its scales in
    # training, so that weight may map to a smaller integer, and -7 to -1 are tried too.
    options = [peaks / np.float32(level) for level in range(-8, 0)]
    scales, left = options[0].copy(), np.arange(len(groups))
    for option in options if known_scales is None else [known_scales, *options]:
        weights, steps = np.ascontiguousarray(groups[left].T), option[left]
        rounded = _round_to_levels(weights, _reciprocal(steps), 8) * steps
        errors = np.abs(rounded - weights).max(axis=0)
        fits = errors <= np.abs(peaks[left]) * _GRID_TOLERANCE
        scales[left[fits]] = steps[fits]
        if not len(left := left[~fits]):
            break
    is_off = np.zeros(len(groups), np.bool_)
    is_off[left] = True
    return scales, is_off


def _pack_nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return codes[:, 0::2] | (codes[:, 1::2] << np.uint8(4))


def _peaks(weights: Floats) -> Floats:
    """Return the element of largest magnitude in each column, keeping its sign."""
    highest, lowest = weights.max(axis=0), weights.min(axis=0)
    peaks: Floats = np.where(highest > -lowest, highest, lowest)
    return peaks


def _reciprocal(values: Floats) -> Floats:
    """Return `1 / values`, with 0 where a value is nearly zero."""
    result = np.zeros_like(values)
    np.divide(1, values, out=result, where=np.abs(values) > 1e-30)
    return result


def _round_to_levels(weights: Floats, reciprocals: Floats | np.float32, zero_point: int) -> Floats:
    levels = weights * reciprocals
    np.rint(levels, out=levels)
    return np.clip(levels, -zero_point, zero_point - 1, out=levels)


def _column_importance(norm_weight: Floats | None, num_columns: int) -> Floats:
    """Return a factor for each column of a matrix: how much quantisation error matters there.

    Errors matter more in a column that multiplies large activations. `norm_weight`, the weight of
    the norm that precedes the matrix, hints at their size. For example, a channel with twice the
    median norm weight gets 4. The factors lie in [1/16, 16], and are all 1 if there is no norm.
    """
    if norm_weight is None or not (typical := np.median(np.abs(norm_weight))):
        return np.ones(num_columns, np.float32)
    ratios = np.abs(norm_weight) / typical
    importance: Floats = np.clip(ratios, 1 / _MAX_WEIGHT_RATIO, _MAX_WEIGHT_RATIO) ** 2
    return importance


def _int4_scales(weights: Floats, importance: Floats) -> Floats:
    """Choose a 4-bit quantisation scale for each block of weights.

    Each column of `weights` is one block. Of several candidate scales, the one with the least
    squared error wins. Errors are penalised more in large weights, and where `importance` is high.
    """
    peaks = _peaks(weights)
    units = weights * _reciprocal(peaks)
    # Large weights count for more. Plain least squares shrinks them, which in SmolLM2 costs more
    # perplexity than the search gains.
    costs = np.square(units)
    costs += costs.mean(axis=0)
    np.sqrt(costs, out=costs)
    costs *= importance
    best_scales, best_fits = np.zeros_like(peaks), np.zeros_like(peaks)
    for reach in _INT4_PEAK_LEVELS:
        # The integers run from -8 to 7, so the weight of largest magnitude gets the negative end.
        levels = _round_to_levels(units, np.float32(-reach), 8)
        weighted = levels * costs
        overlap = np.einsum("ij,ij->j", weighted, units)
        scales = overlap * _reciprocal(np.einsum("ij,ij->j", weighted, levels))
        fits = overlap * scales  # Higher is better: it is a constant minus the squared error.
        best_scales = np.where(fits > best_fits, scales, best_scales)
        best_fits = np.maximum(fits, best_fits)
    return best_scales * peaks
