"""Losslessly repacks llama.cpp's quantisation blocks for onnxruntime's MatMulNBits.

A GGUF block keeps its quantised integers ("codes"), scales and any offsets together, whereas the
ONNX graph needs a separate array for each. Most functions here take GGUF blocks, one to a row, and
extract one of those arrays. graph/offsets.py explains the offsets.

genloop uses MatMulNBits with only 4-bit or 8-bit codes, so it widens 5-bit and 6-bit codes to 8.
In the IQ4 types, a code indexes a table of 8-bit values, so that value is stored instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.quants import IQ4_NL, Q4_K
from numpy.typing import NDArray

from genloop_models.checkpoint.gguf.header import Bytes
from genloop_models.checkpoint.safetensors import Floats, StorageForm

_IQ4_CODES = (np.array(IQ4_NL.kvalues) + 128).astype(np.uint8)
_EACH_BYTE = 0x0101010101010101


class Repacking(NamedTuple):
    """Describes how to convert one GGUF quantisation type, such as Q4_K, to MatMulNBits weights."""

    form: StorageForm  # The result's bit width and block size.
    extractors: tuple[Callable[[Bytes], NDArray[Any]], ...]  # Codes, scales, and any offsets.


def _read_float16(blocks: Bytes, offset: int) -> Floats:
    return blocks[:, offset : offset + 2].view("<f2").astype(np.float32)


def _unpack_bits(data: Bytes, bits: int, group_bytes: int) -> Bytes:
    """Unpack `bits`-bit integers into one byte each.

    The data comes in groups of `group_bytes` bytes. With 4 bits and groups of 16, the bytes' low
    nibbles hold a group's first 16 integers, and their high nibbles hold the next 16.
    """
    words = np.ascontiguousarray(data).view(np.uint64).reshape(-1, group_bytes // 8)
    fields = np.empty((len(words), 8 // bits, group_bytes // 8), np.uint64)
    for index in range(8 // bits):
        fields[:, index] = words >> np.uint64(bits * index) & np.uint64(_EACH_BYTE * (2**bits - 1))
    return fields.view(np.uint8).reshape(len(data), -1)


def _pack_nibbles(codes: Bytes) -> Bytes:
    """Pack 4-bit integers two to a byte, with the first of each pair in the low four bits."""
    both = codes.view("<u2")
    pairs: Bytes = (both | both >> 4).astype(np.uint8)
    return pairs


def _widen_to_8_bits(low: Bytes, high: Bytes, bits: int) -> Bytes:
    """Turn 5-bit or 6-bit quantised integers into 8-bit ones that stand for the same weights.

    `low` holds each integer's low four bits, and `high` holds the rest. The result is shifted so
    that 128 stands for zero: 5-bit integers, 0 to 31, become 112 to 143.
    """
    codes: Bytes = high * np.uint8(16) + low + np.uint8(128 - 2 ** (bits - 1))
    return codes


def _q4(blocks: Bytes) -> Bytes:
    return _pack_nibbles(_unpack_bits(blocks[:, -16:], 4, 16))


def _q5(blocks: Bytes) -> Bytes:
    high = np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little")
    return _widen_to_8_bits(_unpack_bits(blocks[:, -16:], 4, 16), high, 5)


def _q8(blocks: Bytes) -> Bytes:
    return blocks[:, 2:] ^ np.uint8(128)


def _q4_k(blocks: Bytes) -> Bytes:
    return _pack_nibbles(_unpack_bits(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Bytes) -> Bytes:
    low, high = _unpack_bits(blocks[:, 48:], 4, 32), _unpack_bits(blocks[:, 16:48], 1, 32)
    return _widen_to_8_bits(low, high, 5)


def _q6_k(blocks: Bytes) -> Bytes:
    low, high = _unpack_bits(blocks[:, :128], 4, 64), _unpack_bits(blocks[:, 128:192], 2, 32)
    return _widen_to_8_bits(low, high, 6)


def _q3_k(blocks: Bytes) -> Bytes:
    low, high = _unpack_bits(blocks[:, 32:96], 2, 32), _unpack_bits(blocks[:, :32], 1, 32)
    return _pack_nibbles(high * np.uint8(4) + low + np.uint8(4))


def _iq4(start: int) -> Callable[[Bytes], Bytes]:
    return lambda blocks: _IQ4_CODES.take(_unpack_bits(blocks[:, start:], 4, 16))


def _one_scale(blocks: Bytes) -> Floats:
    return _read_float16(blocks, 0)


def _k_scales(blocks: Bytes) -> Floats:
    scales: Floats = _read_float16(blocks, 0) * Q4_K.get_scale_min(blocks[:, 4:16])[0]
    return scales


def _q6_k_scales(blocks: Bytes) -> Floats:
    scales: Floats = _read_float16(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return scales


def _six_bit_scales(super_scale: Floats, low: Bytes, high: Bytes) -> Floats:
    numbers = (low & 15 | (high & 3) << 4).reshape(len(super_scale), -1)
    scales: Floats = super_scale * (numbers.astype(np.float32) - 32)
    return scales


def _q3_k_scales(blocks: Bytes) -> Floats:
    low = _unpack_bits(blocks[:, 96:104], 4, 8).reshape(-1, 4, 4)
    high = blocks[:, None, 104:108] >> np.arange(0, 8, 2, dtype=np.uint8)[:, None]
    return _six_bit_scales(_read_float16(blocks, 108), low, high)


def _iq4_xs_scales(blocks: Bytes) -> Floats:
    low = (blocks[:, 4:8, None] >> np.array([0, 4], np.uint8)).reshape(-1, 2, 4)
    high = blocks[:, 2:4, None] >> np.arange(0, 8, 2, dtype=np.uint8)
    return _six_bit_scales(_read_float16(blocks, 0), low, high)


def _offsets(zero_point: int) -> Callable[[Bytes], Floats]:
    """Return a function that computes each Q4_1 or Q5_1 block's offset, times the block size.

    GGUF decodes a weight as `code * scale + minimum`, but the ONNX graph decodes it as
    `(code - zero_point) * scale + offset`. So `offset = minimum + zero_point * scale`.
    """
    # The graph stores each offset times the block size, 32. graph/offsets.py explains why.
    return lambda blocks: 32 * (zero_point * _read_float16(blocks, 0) + _read_float16(blocks, 2))


def _k_offsets(zero_point: int) -> Callable[[Bytes], Floats]:
    def offsets(blocks: Bytes) -> Floats:
        scales, minimums = Q4_K.get_scale_min(blocks[:, 4:16])
        totals: Floats = 32 * (
            zero_point * _read_float16(blocks, 0) * scales - _read_float16(blocks, 2) * minimums
        )
        return totals

    return offsets


REPACKINGS = {
    Kind.Q4_0: Repacking(StorageForm(4, 32), (_q4, _one_scale)),
    Kind.Q4_1: Repacking(StorageForm(4, 32, has_offsets=True), (_q4, _one_scale, _offsets(8))),
    Kind.Q5_0: Repacking(StorageForm(8, 32), (_q5, _one_scale)),
    Kind.Q5_1: Repacking(StorageForm(8, 32, has_offsets=True), (_q5, _one_scale, _offsets(16))),
    Kind.Q8_0: Repacking(StorageForm(8, 32), (_q8, _one_scale)),
    Kind.Q3_K: Repacking(StorageForm(4, 16), (_q3_k, _q3_k_scales)),
    Kind.Q4_K: Repacking(StorageForm(4, 32, has_offsets=True), (_q4_k, _k_scales, _k_offsets(8))),
    Kind.Q5_K: Repacking(StorageForm(8, 32, has_offsets=True), (_q5_k, _k_scales, _k_offsets(16))),
    Kind.Q6_K: Repacking(StorageForm(8, 16), (_q6_k, _q6_k_scales)),
    Kind.IQ4_NL: Repacking(StorageForm(8, 32), (_iq4(2), _one_scale)),
    Kind.IQ4_XS: Repacking(StorageForm(8, 32), (_iq4(8), _iq4_xs_scales)),
}
