"""Reads a checkpoint in compressed-tensors' `pack-quantized` format as if it held floats.

Each weight is `(code - 8) * scale`. A quantised module stores these tensors instead of `weight`:

    weight_packed  int32 [out_features, in_features / 8]. Packs 4-bit codes, lowest bits first.
    weight_scale   [out_features, in_features / 32]
    weight_shape   The values `out_features` and `in_features`.

The format quantises only linear modules, so it stores each expert separately (`experts.N.gate_proj`
and so on). This reader stacks a layer's experts into two tensors, as in a float checkpoint.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop_models.checkpoint.safetensors import LM_HEAD, TOKEN_TABLE, Checkpoint, Floats
from genloop_models.errors import ModelError
from genloop_models.families.quantization import GROUP_SIZE
from genloop_models.files import read_json

_PACKED, _SCALE, _SHAPE = "_packed", "_scale", "_shape"
_UNSUPPORTED_SUFFIXES = (".weight_zero_point", ".weight_g_idx", ".weight_global_scale")
_CODES_PER_WORD = 8
_EXPERT = re.compile(r"(layers\.\d+\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")
_EXPERT_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class CompressedCheckpoint(Checkpoint):
    """Reads a safetensors checkpoint, dequantising any tensors that compressed-tensors packed."""

    def __init__(self, folder: Path) -> None:
        self._raw = Checkpoint(folder)
        _rename_tied_embedding(self._raw)
        self.folder, self.entries = folder, dict(self._raw.entries)
        # Maps each joined tensor of experts to the per-expert tensors that it is made of.
        self._expert_tensors: dict[str, list[str]] = {}
        self.int4_names: set[str] = set()
        for name, entry in self._raw.entries.items():
            if name.endswith(_UNSUPPORTED_SUFFIXES):
                raise ModelError(
                    f"{folder} has the tensor {entry.name}, which symmetric int4 in groups of "
                    f"{GROUP_SIZE} has no use for. Convert the original float checkpoint instead."
                )
            if name.endswith(f".weight{_PACKED}"):
                self._add_packed(name.removesuffix(_PACKED))
        self._join_experts()

    def rows(self, name: str, start: int, stop: int) -> Floats:
        if name in self._expert_tensors:
            return self._read_joined_experts(self.rows, name, start, stop)
        if name not in self.int4_names:
            return self._raw.rows(name, start, stop)
        # The words are little-endian, so their bytes are in the order that MatMulNBits uses.
        codes = self._raw.raw_rows(name + _PACKED, start, stop).view(np.uint8)
        return dequantize(codes, self.scales(name, start, stop), 4)

    def scales(self, name: str, start: int, stop: int) -> Floats:
        if name in self._expert_tensors:
            return self._read_joined_experts(self.scales, name, start, stop)
        return self._raw.rows(name + _SCALE, start, stop)

    def _add_packed(self, name: str) -> None:
        codes = self.entries.pop(name + _PACKED)
        if (
            codes.dtype != "I32"
            or len(codes.shape) < 2
            or codes.shape[-1] * _CODES_PER_WORD % GROUP_SIZE
        ):
            raise ModelError(
                f"The tensor {codes.name} in {self.folder} is {codes.dtype} {list(codes.shape)}, "
                f"not int32 words of whole groups of {GROUP_SIZE}. Convert the float checkpoint "
                "instead."
            )
        *outputs, inputs = *codes.shape[:-1], codes.shape[-1] * _CODES_PER_WORD
        self.require({name + _SCALE: (*outputs, inputs // GROUP_SIZE)})
        del self.entries[name + _SCALE]
        self.entries.pop(name + _SHAPE, None)
        self.entries[name] = replace(codes, dtype="F32", shape=(*outputs, inputs))
        self.int4_names.add(name)

    def _join_experts(self) -> None:
        sizes: dict[str, int] = defaultdict(int)
        for match in filter(None, map(_EXPERT.fullmatch, self.entries)):
            sizes[match[1]] += 1
        for layer, modules in sizes.items():
            experts = range(-(-modules // 3))
            for matrix, halves in _EXPERT_MATRICES.items():
                name = f"{layer}.{matrix}"
                parts = [f"{layer}.{n}.{half}.weight" for n in experts for half in halves]
                first = self.entries.get(parts[0])
                shape = first.shape if first and len(first.shape) == 2 else (0, 0)
                self.require(dict.fromkeys(parts, shape))
                joined = len(experts), len(halves) * shape[0], shape[1]
                self.entries[name] = replace(self.entries[parts[0]], shape=joined)
                self._expert_tensors[name] = parts
                if self.int4_names.issuperset(parts):
                    self.int4_names.add(name)
                for part in parts:
                    del self.entries[part]

    def _read_joined_experts(
        self, read: Callable[[str, int, int], Floats], name: str, start: int, stop: int
    ) -> Floats:
        parts, (experts, outputs, _) = self._expert_tensors[name], self.entries[name].shape
        each = experts * outputs // len(parts)
        return np.concatenate(
            [
                read(parts[first // each], max(start - first, 0), min(stop - first, each))
                for first in range(start - start % each, stop, each)
            ]
        )


def dequantize(codes: NDArray[np.uint8], scales: NDArray[Any], bits: int) -> Floats:
    """Dequantise rows of 4-bit or 8-bit integers to float32.

    `codes` holds the integers and `scales` holds one scale per block, both in the layout of
    onnxruntime's MatMulNBits.
    """
    if bits == 4:
        codes = np.stack([codes & np.uint8(15), codes >> np.uint8(4)], axis=-1)
    levels = codes.reshape(*scales.shape, -1).astype(np.float32) - (1 << (bits - 1))
    rows: Floats = (levels * scales[..., None].astype(np.float32)).reshape(len(codes), -1)
    return rows


def _rename_tied_embedding(checkpoint: Checkpoint) -> None:
    """Give a tied embedding table its usual name, if it was saved only under the LM head's name."""
    if any(name.startswith(TOKEN_TABLE) for name in checkpoint.entries):
        return
    if read_json(checkpoint.folder, "config.json").get("tie_word_embeddings") is not False:
        for name in [name for name in checkpoint.entries if name.startswith(LM_HEAD)]:
            checkpoint.entries[name.replace(LM_HEAD, TOKEN_TABLE)] = checkpoint.entries.pop(name)
