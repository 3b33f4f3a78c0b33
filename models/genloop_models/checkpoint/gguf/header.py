"""Parses a GGUF file's header: its metadata, and the type and offset of each tensor.

The `gguf` library's `GGUFReader` is not used. That reader makes NumPy arrays for every string,
which costs much time and memory for Gemma's vocabulary. It does not validate the header's counts.
It also memory-maps the weights, which adds to the process's memory use.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from genloop_models.checkpoint.gguf.parts import MAGIC
from genloop_models.errors import ModelError
from genloop_models.files import read_into
from genloop_models.package.section import Section

Bytes = NDArray[np.uint8]

_VERSIONS = 2, 3
_MAX_HEADER_BYTES = 128 << 20
_MAX_AXES = 4
_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class GgufTensor:
    """The location, type and shape of one tensor in a GGUF file.

    The tensor is read as a matrix: all the axes but the last are flattened into rows.
    """

    name: str
    path: Path
    ggml_type: GGMLQuantizationType
    shape: tuple[int, ...]  # In NumPy's order, which is the reverse of the file's.
    offset: int

    @property
    def row_bytes(self) -> int:
        weights, nbytes = GGML_QUANT_SIZES[self.ggml_type]
        return self.shape[-1] // weights * nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def read(self, start: int, stop: int) -> Bytes:
        rows = np.empty((stop - start, self.row_bytes), np.uint8)
        read_into(rows.data, self.path, self.offset + start * self.row_bytes)
        return rows


@dataclass(frozen=True)
class GgufHeader:
    """A GGUF model's metadata, and where each of its tensors is stored."""

    path: Path
    metadata: Section
    tensors: dict[str, GgufTensor]

    def metadata_under(self, prefix: str) -> Section:
        """Return the metadata whose keys start with `prefix` and a dot, with that part removed."""
        start, values = f"{prefix}.", self.metadata.values
        own = {k.removeprefix(start): v for k, v in values.items() if k.startswith(start)}
        return Section(own, self.path, start)


def read_header(shards: Sequence[Path]) -> GgufHeader:
    """Return the first shard's metadata, with the tensors of all the shards."""
    first, *others = map(_read_file, shards)
    if (count := first.metadata.get("split.count", int) or 1) != len(shards):
        raise ModelError(
            f"{first.path} is one of {count} shards. Put them all in one folder, under their "
            f"own names, such as model-00001-of-{count:05}.gguf."
        )
    tensors = dict(first.tensors)
    for tensor in (tensor for other in others for tensor in other.tensors.values()):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"{tensor.path} repeats another shard's tensor {tensor.name!r:.80}.")
    return GgufHeader(first.path, first.metadata, tensors)


def read_architecture(path: Path) -> str | None:
    return _read_file(path).metadata.get("general.architecture", str)


def _read_file(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            return _HeaderParser(file, path).parse()
    except OSError as cause:
        raise ModelError(f"{path} cannot be read: {cause}") from None


class _HeaderParser:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._size = file, path, path.stat().st_size
        self._position = 0

    def parse(self) -> GgufHeader:
        self._check_start()
        tensor_count, key_count = self._read_numbers("Q", 2)
        values = {
            self._read_string(): self._read_value(*self._read_numbers("I"))
            for _ in range(key_count)
        }
        listed = [self._read_tensor_info() for _ in range(tensor_count)]
        metadata = Section(values, self._path)
        alignment = metadata.integer("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        start = self._position + -self._position % alignment
        tensors = {
            name: GgufTensor(name, self._path, kind, shape, start + offset)
            for name, kind, shape, offset in listed
        }
        if len(tensors) < len(listed):
            raise self._damaged_error("it lists a tensor twice")
        end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
        if self._size < end:
            raise ModelError(
                f"{self._path} is truncated: it has {self._size:,} of {end:,} bytes. "
                "Download it again."
            )
        # Tensors that overlapped could make a small file into a package of any size.
        if sum(tensor.nbytes for tensor in tensors.values()) > self._size:
            raise self._damaged_error("its tensors overlap")
        return GgufHeader(self._path, metadata, tensors)

    def _check_start(self) -> None:
        start = self._read_bytes(len(MAGIC))
        if start == b"vers":
            raise ModelError(
                f"{self._path} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
            )
        if start != MAGIC:
            raise ModelError(f"{self._path} is not a GGUF file: it begins with {start!r}.")
        (version,) = self._read_numbers("I")
        if version not in _VERSIONS:
            found = "big-endian" if version >> 24 else f"of version {version}"
            raise ModelError(
                f"{self._path} is {found}. genloop reads little-endian GGUF of versions 2 and 3."
            )

    def _read_tensor_info(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name, (axes,) = self._read_string(), self._read_numbers("I")
        if axes > _MAX_AXES:
            raise self._damaged_error(f"the tensor {name!r:.80} has {axes} axes")
        shape = self._read_numbers("Q", axes)[::-1] or (1,)
        (number,), (offset,) = self._read_numbers("I"), self._read_numbers("Q")
        if number not in GGML_QUANT_SIZES:
            raise ModelError(
                f"In {self._path}, the tensor {name!r:.80} has the unknown tensor type {number}. "
                "Use another quantisation of the model, such as Q4_0, Q4_K_M or Q8_0."
            )
        kind = GGMLQuantizationType(number)
        if not all(shape) or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged_error(
                f"the {kind.name} tensor {name!r:.80} has shape {list(shape)}"
            )
        return name, kind, shape, offset

    def _read_value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._read_items(kind, 1)[0]
        return self._read_items(*self._read_numbers("I"), *self._read_numbers("Q"))

    def _read_items(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._read_string() for _ in range(count)]
        if kind not in _FORMATS:
            raise self._damaged_error(f"it has metadata of the unknown type {kind}")
        return list(self._read_numbers(_FORMATS[kind], count))

    def _read_string(self) -> str:
        length = int.from_bytes(self._read_bytes(8), "little")
        return self._read_bytes(length).decode(errors="replace")

    def _read_numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self._read_bytes(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _read_bytes(self, nbytes: int) -> bytes:
        self._position += nbytes
        if self._position > _MAX_HEADER_BYTES:
            raise self._damaged_error("its header is impossibly long")
        if len(data := self._file.read(nbytes)) < nbytes:
            raise ModelError(
                f"{self._path} is truncated: its {self._size:,} bytes end within its header. "
                "Download it again."
            )
        return data

    def _damaged_error(self, problem: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {problem}. Download it again.")
