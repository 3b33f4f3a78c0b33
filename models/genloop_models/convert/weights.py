"""Lays out and writes a converted model's weight file.

The layout is decided while the ONNX graphs are built. The data is written afterwards, a few rows at
a time.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from genloop_models.checkpoint.safetensors import Checkpoint, Floats, Form
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.convert.quantize.blocks import keep_grid, quantize
from genloop_models.errors import ModelError
from genloop_models.families.quantization import GROUP

_MAX_THREADS = 8
# onnxruntime maps tensors from the file, which is fastest from the start of a page.
_PAGE, _CACHE_LINE = 4096, 64

_Writes = list[tuple[int, NDArray[Any]]]  # Offsets in the file, and what goes there.


@dataclass(frozen=True)
class Region:
    """The byte range and dtype of one tensor in the weight file."""

    offset: int
    nbytes: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class StoredMatrix:
    """One matrix in the weight file.

    `regions` gives the matrix's byte ranges in the file. `encode` turns float rows into the data
    for those ranges.
    """

    matrix: LazyMatrix
    regions: tuple[Region, ...]  # Its floats, or its codes and their scales.
    # Turns some rows, given with the index of the first, into writes to the file.
    encode: Callable[[Checkpoint, Floats, int], _Writes]


class WeightFile:
    """A converted model's weight file.

    The ONNX graph builders reserve a region of the file for each tensor. `write` later fills those
    regions.
    """

    def __init__(
        self, on_grid: Collection[str] = (), forms: Mapping[str, Form] | None = None
    ) -> None:
        self._on_grid = on_grid
        self.forms = forms or {}
        self.nbytes = 0
        # The checkpoint's tensors that the graphs read, with their shapes.
        self.needed: dict[str, tuple[int, ...]] = {}
        # Maps a matrix's name to the weight of the norm before it, which guides its quantisation.
        self.input_gains: dict[str, LazyMatrix] = {}
        self.stored: dict[tuple[object, ...], StoredMatrix] = {}

    def source(self, name: str, *shape: int) -> LazyMatrix:
        """Return a checkpoint's tensor as a lazy matrix, and record the shape that it must have.

        All the axes but the last are flattened into rows.
        """
        self.needed[name] = shape
        rows, columns, form = math.prod(shape[:-1]), shape[-1] if shape else 1, self.forms.get(name)

        def plane(index: int, width: int) -> LazyMatrix:
            return LazyMatrix(name, rows, width, lambda own, *span: own.plane(name, index, *span))

        return LazyMatrix(
            name,
            rows,
            columns,
            lambda checkpoint, start, stop: checkpoint.rows(name, start, stop),
            name in self._on_grid,
            form,
            tuple(starmap(plane, enumerate(form.plane_widths(columns) if form else ()))),
        )

    def floats(self, matrix: LazyMatrix, dtype: DTypeLike, transposed: bool = False) -> Region:
        """Reserve a region of the file for an unquantised matrix.

        A repeated request, as for a tied LM head, returns the same region.
        """
        key = (matrix.name, np.dtype(dtype), transposed)
        if key in self.stored:
            return self.stored[key].regions[0]
        region = self._reserve(matrix.rows * matrix.columns, dtype)
        width = region.dtype.itemsize

        def encode(_: Checkpoint, rows: Floats, start: int) -> _Writes:
            if not transposed:
                offset = region.offset + start * matrix.columns * width
                return [(offset, rows.astype(dtype, copy=False))]
            columns = _transposed(rows, dtype)
            if len(rows) == matrix.rows:
                return [(region.offset, columns)]
            return [
                (region.offset + (index * matrix.rows + start) * width, column)
                for index, column in enumerate(columns)
            ]

        self.stored[key] = StoredMatrix(matrix, (region,), encode)
        return region

    def quantized(
        self, matrix: LazyMatrix, bits: int, block: int, dtype: DTypeLike
    ) -> tuple[Region, ...]:
        """Reserve two regions of the file for a quantised matrix: the integers and the scales.

        Each integer has `bits` bits, and every `block` weights share a scale. `dtype` is the
        scales' type.
        """
        if matrix.planes:
            return self._plane(matrix, 0, np.uint8), self._plane(matrix, 1, dtype)
        key = (matrix.name, np.dtype(dtype), bits, block)
        if key in self.stored:
            return self.stored[key].regions
        regions = (
            self._reserve(matrix.rows * matrix.columns * bits // 8, np.uint8),
            self._reserve(matrix.rows * matrix.columns // block, dtype),
        )

        def encode(checkpoint: Checkpoint, rows: Floats, start: int) -> _Writes:
            if matrix.on_grid and not matrix.form:
                arrays = keep_grid(rows, dtype, _own_scales(matrix, checkpoint, start, len(rows)))
            else:
                gains = self.input_gains.get(matrix.name)
                hint = gains.read(checkpoint, 0, 1) if gains else None
                arrays = quantize(rows, bits, block, dtype, hint)
            return [
                (region.offset + start * (region.nbytes // matrix.rows), array)
                for region, array in zip(regions, arrays, strict=True)
            ]

        self.stored[key] = StoredMatrix(matrix, regions, encode)
        return regions

    def offsets(self, matrix: LazyMatrix, dtype: DTypeLike, transposed: bool) -> Region:
        """Reserve a region of the file for a quantised matrix's offsets.

        Some GGUF types have one additive offset per quantisation block, in addition to the scale.
        """
        return self._plane(matrix, 2, dtype, transposed)

    def _plane(
        self, matrix: LazyMatrix, index: int, dtype: DTypeLike, transposed: bool = False
    ) -> Region:
        name = f"{matrix.name}.{('codes', 'scales', 'offsets')[index]}"
        return self.floats(replace(matrix.planes[index], name=name), dtype, transposed)

    def _reserve(self, count: int, dtype: DTypeLike) -> Region:
        nbytes = count * np.dtype(dtype).itemsize
        offset = self.nbytes + -self.nbytes % (_PAGE if nbytes >= 16 * _PAGE else _CACHE_LINE)
        self.nbytes = offset + nbytes
        return Region(offset, nbytes, np.dtype(dtype))

    def write(
        self, path: Path, checkpoint: Checkpoint, progress: Callable[[int, int], None]
    ) -> None:
        """Fill the file from the checkpoint, calling `progress(bytes_done, bytes_total)`."""
        threads = min(os.cpu_count() or 1, _MAX_THREADS)
        total = sum(region.nbytes for stored in self.stored.values() for region in stored.regions)
        done = 0
        pending: deque[Future[_Writes]] = deque()
        progress(done, total)
        with path.open("wb") as file, ThreadPoolExecutor(threads) as pool:

            def write_oldest() -> None:
                nonlocal done
                for offset, array in pending.popleft().result():
                    file.seek(offset)
                    done += file.write(np.ascontiguousarray(array).view(np.uint8).data)
                progress(done, total)

            for stored in self.stored.values():
                for start, stop in stored.matrix.pieces():
                    pending.append(pool.submit(encode_rows, stored, checkpoint, start, stop))
                    if len(pending) > threads:
                        write_oldest()
            while pending:
                write_oldest()


class _ScalesAsWeights(Checkpoint):
    """A view of a checkpoint that replaces each 4-bit weight with its quantisation scale.

    A `LazyMatrix` may rearrange the weights that it reads. Reading it from this view gives the
    scales in that same arrangement. Unquantised matrices read as zeros. Vectors are unchanged.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def rows(self, name: str, start: int, stop: int) -> Floats:
        checkpoint = self._checkpoint
        if name in checkpoint.packed:
            return np.repeat(checkpoint.scales(name, start, stop), GROUP, axis=1)
        if len(shape := checkpoint.entries[name].shape) > 1:
            return np.zeros((stop - start, shape[-1]), np.float32)
        return checkpoint.rows(name, start, stop)


def _own_scales(matrix: LazyMatrix, checkpoint: Checkpoint, start: int, rows: int) -> Floats | None:
    """Return the quantisation scales that a 4-bit checkpoint stores for some rows of `matrix`.

    `start` is the first row, and `rows` is the row count. If `matrix` rearranges the checkpoint's
    weights, the scales are rearranged to match. Return None for a checkpoint that stores floats.
    """
    if not checkpoint.packed:
        return None
    scales = matrix.read(_ScalesAsWeights(checkpoint), start, start + rows)
    return np.ascontiguousarray(scales[:, ::GROUP])


def encode_rows(stored: StoredMatrix, checkpoint: Checkpoint, start: int, stop: int) -> _Writes:
    """Read and encode some rows of a matrix. Return the (file offset, array) pairs to write."""
    rows = stored.matrix.read(checkpoint, start, stop)
    if not np.isfinite(rows).all():
        raise ModelError(
            f"The checkpoint's {stored.matrix.name} holds NaN or infinity. Download it again."
        )
    try:
        with np.errstate(over="raise"):
            return stored.encode(checkpoint, rows, start)
    except FloatingPointError:
        raise ModelError(
            f"The checkpoint's {stored.matrix.name} reaches {np.abs(rows).max():.3g}, which is too "
            "large for this precision. Convert to fp32."
        ) from None


def _transposed(rows: Floats, dtype: DTypeLike) -> NDArray[Any]:
    """Return the transpose of `rows`, cast to `dtype`.

    The copy is made in strips that fit the CPU's cache, which is several times faster than a single
    copy.
    """
    columns = np.empty(rows.shape[::-1], dtype)
    for start in range(0, len(rows), 64):
        columns[:, start : start + 64] = rows[start : start + 64].T
    return columns
