"""Reads GGUF tensors in transformers' layout, undoing the changes made by llama.cpp's converter."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from genloop_models.checkpoint.gguf.blocks import REPACKINGS
from genloop_models.checkpoint.gguf.header import Bytes, GgufTensor
from genloop_models.checkpoint.safetensors import FLOAT_FORM, Floats, StorageForm
from genloop_models.errors import ModelError

_FLOAT_KINDS = Kind.F32, Kind.F16, Kind.BF16
_STRIP_WEIGHTS = 1 << 20  # Weights are decoded in strips that fit the CPU's cache.


@dataclass(frozen=True)
class GgufWeight:
    """A GGUF tensor that is read on demand, in transformers' layout.

    It is read as a matrix: all the axes but the last are flattened into rows.
    """

    tensor: GgufTensor  # The stored tensor that it comes from, or the first of several.
    shape: tuple[int, ...]
    ggml_type: Kind  # The quantisation type of the bytes that `read` gives.
    read: Callable[[int, int], Bytes]

    @classmethod
    def from_tensor(cls, tensor: GgufTensor) -> "GgufWeight":
        kind = tensor.ggml_type
        try:
            dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise ModelError(
                f"In {tensor.path}, the tensor {tensor.name!r:.80} has the tensor type "
                f"{kind.name}, which genloop cannot read. Use another quantisation of the "
                "model, such as Q4_0, Q4_K_M or Q8_0."
            ) from None
        return cls(tensor, tensor.shape, kind, tensor.read)

    @property
    def form(self) -> StorageForm | None:
        """Return the bit width and block size in which an ONNX model can hold this tensor exactly.

        Return `FLOAT_FORM` for a float tensor, or None if ONNX has no exact equivalent.
        """
        if self.tensor.ggml_type in _FLOAT_KINDS:
            return FLOAT_FORM
        return REPACKINGS[self.ggml_type].form if self.ggml_type in REPACKINGS else None

    def float_rows(self, start: int, stop: int) -> Floats:
        return self._decode_in_strips(lambda rows: dequantize(rows, self.ggml_type), start, stop)

    def read_all(self) -> Floats:
        return self.float_rows(0, math.prod(self.shape[:-1])).reshape(self.shape)

    def component_rows(self, component: int, start: int, stop: int) -> NDArray[Any]:
        """Return the quantised integers, scales or offsets of rows `start` to `stop`.

        `component` selects the integers (0), the scales (1) or the offsets (2). The result is
        repacked for onnxruntime's MatMulNBits.
        """
        unpack = REPACKINGS[self.ggml_type].extractors[component]
        size = GGML_QUANT_SIZES[self.ggml_type][1]
        return self._decode_in_strips(lambda rows: unpack(rows.reshape(-1, size)), start, stop)

    def _decode_in_strips(
        self, decode: Callable[[Bytes], Any], start: int, stop: int
    ) -> NDArray[Any]:
        step = max(_STRIP_WEIGHTS // math.prod(self.shape[-1:]), 1)
        strips = (self.read(first, min(first + step, stop)) for first in range(start, stop, step))
        with np.errstate(invalid="ignore"):  # Damaged weights are reported when they are written.
            return np.concatenate([decode(strip).reshape(len(strip), -1) for strip in strips])

    def require_axes(self, ndim: int) -> None:
        if len(self.shape) != ndim:
            raise self.shape_error(f"{ndim} axes")

    def shape_error(self, expected: str) -> ModelError:
        return ModelError(
            f"In {self.tensor.path}, the tensor {self.tensor.name} has shape {list(self.shape)}, "
            f"but the metadata calls for {expected}. The file is damaged, or of an unknown variant."
        )


def transform_weight(weight: GgufWeight, transform: Callable[[Floats], NDArray[Any]]) -> GgufWeight:
    """Return the result of applying `transform` to a tensor's float values.

    The whole tensor is read into memory, so use this only for small ones.
    """
    try:
        with np.errstate(all="ignore"):
            values = np.ascontiguousarray(transform(weight.read_all()), np.float32)
    except ValueError:
        raise weight.shape_error("another") from None
    rows = values.reshape(-1, values.shape[-1] if values.shape else 1).view(np.uint8)
    return GgufWeight(weight.tensor, values.shape, Kind.F32, lambda start, stop: rows[start:stop])


def slice_rows(weight: GgufWeight, start: int, num_rows: int) -> GgufWeight:
    """Return `num_rows` rows of a matrix, or elements of a vector, starting at `start`."""
    if len(weight.shape) == 1:
        return transform_weight(weight, lambda vector: vector[start : start + num_rows])
    shape = min(num_rows, weight.shape[0] - start), *weight.shape[1:]
    return replace(weight, shape=shape, read=lambda a, b: weight.read(start + a, start + b))


def unpermute_qk(weight: GgufWeight, head_size: int) -> GgufWeight:
    """Reorder the outputs of Llama's Q or K projection to suit transformers' RoPE.

    llama.cpp rotates adjacent channels as a pair. transformers pairs each channel in a head's first
    half with the matching channel in its second half.
    """
    if weight.shape[0] % head_size or head_size % 2 or len(weight.shape) > 2:
        raise weight.shape_error(f"heads of {head_size}")

    def order(count: int) -> NDArray[np.intp]:
        return np.arange(count).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()

    def read(start: int, stop: int) -> Bytes:
        first = start - start % head_size
        heads = weight.read(first, stop + -stop % head_size)
        return heads[order(len(heads))[start - first : stop - first]]

    if len(weight.shape) == 1:
        return transform_weight(weight, lambda bias: bias[order(len(bias))])
    return replace(weight, read=read)


def join_gate_up(gate: GgufWeight, up: GgufWeight) -> GgufWeight:
    """Join the experts' gate and up tensors, with each expert's gate rows before its up rows."""
    gate.require_axes(3)
    if up.shape != gate.shape:
        raise up.shape_error(str(list(gate.shape)))
    (experts, each, columns), is_alike = gate.shape, gate.ggml_type == up.ggml_type

    def read(start: int, stop: int) -> Bytes:
        runs = []
        for first in range(start - start % each, stop, each):
            expert, half = divmod(first // each, 2)
            rows = (expert * each + min(max(at - first, 0), each) for at in (start, stop))
            source = (gate, up)[half]
            runs.append(source.read(*rows) if is_alike else source.float_rows(*rows).view(np.uint8))
        return np.concatenate(runs)

    kind = gate.ggml_type if is_alike else Kind.F32
    return GgufWeight(gate.tensor, (experts, 2 * each, columns), kind, read)
