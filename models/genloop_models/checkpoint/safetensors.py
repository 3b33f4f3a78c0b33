"""Reads a safetensors checkpoint a few rows at a time.

The readers of other formats subclass this module's `Checkpoint`.

The safetensors library is not used, because it memory-maps whole shards, and those count towards
the process's memory. The format is simply a JSON header followed by raw tensors.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop_models import files
from genloop_models.errors import ModelError, warn

Floats = NDArray[np.float32]

SHARD_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_MAX_HEADER_BYTES = 100 << 20
_FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
TOKEN_TABLE, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
TOKEN_ORDERING = "masked_embedding.token_ordering"  # Gemma 4's drafter has it, as integers.
_INTEGER_DTYPES = {"I32": "int32", "I64": "int64"}
# A tensor's name depends on the class that saved it. These reduce them all to one spelling.
_RENAMES = (
    (r"^(base_model\.|model\.|language_model\.)+", ""),
    (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
    (r"^embed_vision\.(?=patch_|pos_)", "vision_embedder."),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    # A trainer that saves a PEFT model's own state leaves the adapter's name, such as `default`.
    (r"\.(lora_[AB])\.[^.]+\.weight$", r".\1.weight"),
    (r"\.(lora_embedding_[AB]|lora_magnitude_vector)\.[^.]+(\.weight)?$", r".\1"),
    (r"\.modules_to_save\.[^.]+\.", "."),
    # LFM2 has its own names for the parts that it shares with Llama.
    (r"^embedding_norm\.", "norm."),
    (r"^(layers\.\d+)\.operator_norm\.", r"\1.input_layernorm."),
    (r"^(layers\.\d+)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"^(layers\.\d+)\.feed_forward\.w1\.", r"\1.mlp.gate_proj."),
    (r"^(layers\.\d+)\.feed_forward\.w2\.", r"\1.mlp.down_proj."),
    (r"^(layers\.\d+)\.feed_forward\.w3\.", r"\1.mlp.up_proj."),
    (r"^(layers\.\d+\.self_attn)\.out_proj\.", r"\1.o_proj."),
    (r"^(layers\.\d+\.self_attn\.[qk])_layernorm\.", r"\1_norm."),
)
# Old checkpoints store their rope frequencies, and layers that share a cache may keep projections.
_IGNORED_TENSORS = re.compile(r"\.rotary_emb\.|\.self_attn\.[kv]_(proj|norm)\.")


class StorageForm(NamedTuple):
    """How a converted model stores a matrix: as floats, or as blocks of integers with scales."""

    bits: int  # The bits in each integer, or 0 for floats.
    block_size: int  # How many weights share a scale.
    has_offsets: bool = False
    # The GGUF file has the matrix in a type that the provider cannot run, so it is quantised again.
    is_requantised: bool = False

    def component_widths(self, num_columns: int) -> list[int]:
        """Return the row lengths of the integers, scales and offsets to copy from a GGUF matrix.

        For example, a Q4_0 matrix with 64 columns gives [32, 2]: each row has 32 bytes of integers,
        2 scales and no offsets. A matrix that is not copied as integers (because it holds floats,
        or must be requantised) gives [].
        """
        if not self.bits or self.is_requantised:
            return []
        num_blocks = num_columns // self.block_size
        return [num_columns * self.bits // 8, *[num_blocks] * (1 + self.has_offsets)]


FLOAT_FORM = StorageForm(0, 0)
Q4_0, Q8_0 = StorageForm(4, 32), StorageForm(8, 32)
REQUANTISED = StorageForm(8, 32, is_requantised=True)


@dataclass(frozen=True)
class TensorEntry:
    """Where one tensor is stored in a checkpoint, with its type and shape."""

    name: str  # As the checkpoint spells it.
    shard: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_DTYPES


def shard_names(folder: Path) -> list[str]:
    if files.has_file(folder, _SINGLE_FILE):
        return [_SINGLE_FILE]
    if not files.has_file(folder, SHARD_INDEX):
        raise ModelError(
            f"{folder} has neither {_SINGLE_FILE} nor {SHARD_INDEX}. genloop converts only "
            "safetensors checkpoints; transformers' save_pretrained writes one."
        )
    shards = files.read_json(folder, SHARD_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(
            f"{folder / SHARD_INDEX} needs a weight_map from tensors to file names. "
            "Download it again."
        )
    return sorted(set(shards.values()))


class Checkpoint:
    """Reads tensors from a folder of safetensors shards.

    The constructor reads only the shards' headers. Tensor data is read on demand.
    """

    int4_names: Set[str] = frozenset()  # The matrices stored as 4-bit codes, with `scales`.
    # How the converted model will store each matrix. Only a GGUF file sets this.
    forms: Mapping[str, StorageForm] = MappingProxyType({})

    def __init__(self, folder: Path, shards: Sequence[str] = ()) -> None:
        self.folder = folder
        self.entries: dict[str, TensorEntry] = {}
        for shard in shards or shard_names(folder):
            for entry in _read_header(files.resolve_package_file(folder, shard), folder / shard):
                name = entry.name
                for pattern, replacement in _RENAMES:
                    name = re.sub(pattern, replacement, name)
                if self.entries.setdefault(name, entry) is not entry:
                    raise ModelError(
                        f"{folder} holds a tensor twice, as {self.entries[name].name} and as "
                        f"{entry.name}. Its files must be of only one model or adapter."
                    )

    def check(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ModelError unless every tensor in `expected_shapes` is present with that shape.

        Also warn if a decoder layer has a tensor that is not in `expected_shapes`.
        """
        self.require(expected_shapes)
        names = self.unused_names(expected_shapes)
        if unused := [self.entries[name].name for name in names if name.startswith("layers.")]:
            warn(
                f"{self.folder} has {len(unused)} tensors for which its config.json has no place, "
                f"first {unused[0]}. They were left out; check that config.json is this model's."
            )

    def unused_names(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
        unexpected = (name for name in self.entries if name not in expected_shapes)
        return [name for name in unexpected if not _IGNORED_TENSORS.search(name)]

    def require(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ModelError unless each named tensor is present, with its shape and a float type."""
        missing = [name for name in expected_shapes if name not in self.entries]
        if missing:
            raise ModelError(
                f"{self.folder} lacks {len(missing)} of the tensors that its config.json calls "
                f"for, first {missing[0]}. Download the whole checkpoint, or correct config.json."
            )
        for name, shape in expected_shapes.items():
            entry = self.entries[name]
            is_ordering = name == TOKEN_ORDERING and entry.dtype in _INTEGER_DTYPES
            if not (entry.is_float or is_ordering):
                raise ModelError(
                    f"The tensor {entry.name} in {self.folder} is {entry.dtype}, not one of "
                    f"{', '.join(_FLOAT_DTYPES)}. Convert the original float checkpoint instead."
                )
            if entry.shape != shape:
                raise ModelError(
                    f"The tensor {entry.name} in {self.folder} has shape {list(entry.shape)}, "
                    f"but config.json calls for {list(shape)}. The two are not from one model."
                )

    def rows(self, name: str, start: int, stop: int) -> Floats:
        """Return rows of a tensor in float32. All the axes but the last are flattened into rows."""
        return self.raw_rows(name, start, stop).astype(np.float32, copy=False)

    def scales(self, name: str, start: int, stop: int) -> Floats:
        """Return the quantisation scales for rows `start` to `stop` of a 4-bit matrix.

        There is one scale for every 32 weights. `name` must be in `int4_names`.
        """
        raise KeyError(name)

    def component_rows(self, name: str, component: int, start: int, stop: int) -> NDArray[Any]:
        """Return the quantised integers, scales or offsets of some rows of a GGUF matrix.

        `component` selects the integers (0), the scales (1) or the offsets (2). Only the subclass
        for GGUF implements this. Other checkpoints raise KeyError.
        """
        raise KeyError(name)

    def raw_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """Return rows `start` to `stop` of a tensor, without converting their dtype."""
        entry = self.entries[name]
        storage = _numpy_dtype(entry.dtype)
        stored = np.empty((stop - start, entry.shape[-1] if entry.shape else 1), storage)
        offset = entry.offset + start * stored.shape[1] * storage.itemsize
        files.read_into(stored.view(np.uint8).data, entry.shard, offset)
        return stored

    def matrices_differ(self, name: str, other: str) -> bool:
        """Return whether both matrices are in the checkpoint and hold different numbers."""
        first, second = self.entries.get(name), self.entries.get(other)
        if not (first and second and first.is_float and second.is_float):
            return False
        if first.shape != second.shape or len(first.shape) != 2:
            return True
        count, step = first.shape[0], 1024
        spans = ((start, min(start + step, count)) for start in range(0, count, step))
        return any(not np.array_equal(self.rows(name, *s), self.rows(other, *s)) for s in spans)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # Not at the top, since finding a cached conversion does not need it.

    return np.dtype(
        ml_dtypes.bfloat16 if name == "BF16" else (_FLOAT_DTYPES | _INTEGER_DTYPES)[name]
    )


def _read_header(shard: Path, display_path: Path) -> list[TensorEntry]:
    size = shard.stat().st_size
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _MAX_HEADER_BYTES))
    try:
        tensors = {k: v for k, v in json.loads(header).items() if k != "__metadata__"}
        entries = [_parse_entry(name, f, shard, 8 + length) for name, f in tensors.items()]
        end = 8 + length + max((f["data_offsets"][1] for f in tensors.values()), default=0)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ModelError(
            f"{display_path} is not a safetensors file, or its header is damaged. "
            "Download it again."
        ) from None
    if size < end:
        raise ModelError(
            f"{display_path} is truncated: it has {size:,} of {end:,} bytes. Download it again."
        )
    return entries


def _parse_entry(name: str, fields: dict[str, Any], shard: Path, data_start: int) -> TensorEntry:
    dtype, shape, (begin, end) = str(fields["dtype"]), fields["shape"], fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError(name)
    if (
        dtype in _FLOAT_DTYPES | _INTEGER_DTYPES
        and end - begin != math.prod(shape) * _numpy_dtype(dtype).itemsize
    ):
        raise ValueError(name)
    return TensorEntry(name, shard, dtype, tuple(shape), data_start + begin)
