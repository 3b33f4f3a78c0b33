"""The package's weight file: laid out while the graphs are built, then filled piece by piece."""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from genloop_models.checkpoint.form import Form
from genloop_models.checkpoint.safetensors import Checkpoint, Floats
from genloop_models.convert.quantize.blocks import keep_grid, quantize
from genloop_models.errors import ModelError
from genloop_models.families.quantization import GROUP

# Peak memory is a small multiple of the product of these two, whatever the size of the model.
PIECE_ELEMENTS = 1 << 23
_MAX_THREADS = 8
# onnxruntime maps tensors from the file, which is fastest from the start of a page.
_PAGE, _CACHE_LINE = 4096, 64

_Writes = list[tuple[int, NDArray[Any]]]  # Offsets in the file, and what goes there.


@dataclass(frozen=True)
class Matrix:
    """A lazy matrix: a function that computes any range of its rows from the checkpoint.

    Nothing is read until the weight file is written. A projection has one row for each output.
    """

    name: str
    rows: int
    columns: int
    read: Callable[[Checkpoint, int, int], Floats]
    # Whether it must keep a 4-bit grid of its own. Its rows may then be moved or multiplied, but
    # its columns only moved in whole groups.
    on_grid: bool = False
    form: Form | None = None  # How it is stored, unless that is left to the recipe.
    # Its codes, scales and any offsets, if they are copied from the checkpoint. They are stored in
    # place of what `read` gives, so change such a matrix only with the methods below.
    planes: tuple["Matrix", ...] = ()

    def pieces(self) -> list[tuple[int, int]]:
        """Ranges of rows that are small enough to hold in memory."""
        step = max(PIECE_ELEMENTS // self.columns, 1)
        return [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def rearranged(self, move: Callable[["Matrix"], "Matrix"]) -> "Matrix":
        """`move` may move or add rows and whole blocks. It is given each plane too."""
        return replace(move(replace(self, planes=())), planes=tuple(map(move, self.planes)))

    def part(self, start: int, rows: int) -> "Matrix":
        def cut(whole: Matrix) -> Matrix:
            def read(checkpoint: Checkpoint, first: int, stop: int) -> Floats:
                return whole.read(checkpoint, start + first, start + stop)

            return replace(whole, name=f"{whole.name}.{start}", rows=rows, read=read)

        return self.rearranged(cut)

    def times(self, factor: float) -> "Matrix":
        return self if factor == 1 else self.rows_times(lambda *_: np.float32(factor))

    def rows_times(self, factors: Callable[[Checkpoint, int, int], Any]) -> "Matrix":
        """`factors` gives a number for these rows, or a column with one for each."""
        planes = *self.planes[:1], *(plane.rows_times(factors) for plane in self.planes[1:])
        return replace(self, read=lambda *rows: self.read(*rows) * factors(*rows), planes=planes)

    def plus(self, offset: float) -> "Matrix":
        return replace(self, read=lambda *rows: self.read(*rows) + np.float32(offset))


def stacked(name: str, parts: Sequence[Matrix]) -> Matrix:
    """The rows of all the parts, one part after another. They must have one form."""

    def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
        pieces = []
        for part in parts:
            if start < part.rows and stop > 0:
                pieces.append(part.read(checkpoint, max(start, 0), min(stop, part.rows)))
            start, stop = start - part.rows, stop - part.rows
        return np.concatenate(pieces)

    rows = sum(part.rows for part in parts)
    (form,) = {part.form for part in parts}
    planes = tuple(stacked(name, each) for each in zip(*(p.planes for p in parts), strict=True))
    return Matrix(name, rows, parts[0].columns, read, all(p.on_grid for p in parts), form, planes)


@dataclass(frozen=True)
class Region:
    """A tensor's place in the file."""

    offset: int
    nbytes: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Stored:
    """A matrix, its place in the file, and how its rows get there."""

    matrix: Matrix
    regions: tuple[Region, ...]  # Its floats, or its codes and their scales.
    # Turns some rows, given with the index of the first, into writes to the file.
    encode: Callable[[Checkpoint, Floats, int], _Writes]


class WeightFile:
    """A package's weight file. Building graphs reserves regions of it, and `write` fills them."""

    def __init__(
        self, on_grid: Collection[str] = (), forms: Mapping[str, Form] | None = None
    ) -> None:
        self._on_grid = on_grid
        self.forms = forms or {}
        self.nbytes = 0
        self.needed: dict[str, tuple[int, ...]] = {}  # The checkpoint's tensors, and their shapes.
        # By a matrix's name, the weight of the norm before it, which guides its quantisation.
        self.input_gains: dict[str, Matrix] = {}
        self.stored: dict[tuple[object, ...], Stored] = {}

    def source(self, name: str, *shape: int) -> Matrix:
        """A tensor of the checkpoint. All the axes but the last are flattened into rows."""
        self.needed[name] = shape
        rows, columns, form = math.prod(shape[:-1]), shape[-1] if shape else 1, self.forms.get(name)

        def plane(index: int, width: int) -> Matrix:
            return Matrix(name, rows, width, lambda own, *span: own.plane(name, index, *span))

        return Matrix(
            name,
            rows,
            columns,
            lambda checkpoint, start, stop: checkpoint.rows(name, start, stop),
            name in self._on_grid,
            form,
            tuple(starmap(plane, enumerate(form.plane_widths(columns) if form else ()))),
        )

    def floats(self, matrix: Matrix, dtype: DTypeLike, transposed: bool = False) -> Region:
        """Store a matrix as it is. One that is asked for again, as a tied head is, is shared."""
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

        self.stored[key] = Stored(matrix, (region,), encode)
        return region

    def quantized(
        self, matrix: Matrix, bits: int, block: int, dtype: DTypeLike
    ) -> tuple[Region, ...]:
        """Store a matrix as codes, and scales of type `dtype`."""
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

        self.stored[key] = Stored(matrix, regions, encode)
        return regions

    def offsets(self, matrix: Matrix, dtype: DTypeLike, transposed: bool) -> Region:
        """Store the offsets of a matrix whose form has them."""
        return self._plane(matrix, 2, dtype, transposed)

    def _plane(
        self, matrix: Matrix, index: int, dtype: DTypeLike, transposed: bool = False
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
        threads = min(os.cpu_count() or 1, _MAX_THREADS)
        total = sum(region.nbytes for job in self.stored.values() for region in job.regions)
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

            for job in self.stored.values():
                for start, stop in job.matrix.pieces():
                    pending.append(pool.submit(encode_rows, job, checkpoint, start, stop))
                    if len(pending) > threads:
                        write_oldest()
            while pending:
                write_oldest()


class _ScalesAsWeights(Checkpoint):
    """A checkpoint in which each packed weight reads as its scale, and any other matrix as 0."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def rows(self, name: str, start: int, stop: int) -> Floats:
        checkpoint = self._checkpoint
        if name in checkpoint.packed:
            return np.repeat(checkpoint.scales(name, start, stop), GROUP, axis=1)
        if len(shape := checkpoint.entries[name].shape) > 1:
            return np.zeros((stop - start, shape[-1]), np.float32)
        return checkpoint.rows(name, start, stop)


def _own_scales(matrix: Matrix, checkpoint: Checkpoint, start: int, rows: int) -> Floats | None:
    """The checkpoint's scales for some rows, moved and multiplied just as the weights are."""
    if not checkpoint.packed:
        return None
    scales = matrix.read(_ScalesAsWeights(checkpoint), start, start + rows)
    return np.ascontiguousarray(scales[:, ::GROUP])


def encode_rows(job: Stored, checkpoint: Checkpoint, start: int, stop: int) -> _Writes:
    rows = job.matrix.read(checkpoint, start, stop)
    if not np.isfinite(rows).all():
        raise ModelError(
            f"The checkpoint's {job.matrix.name} holds NaN or infinity. Download it again."
        )
    try:
        with np.errstate(over="raise"):
            return job.encode(checkpoint, rows, start)
    except FloatingPointError:
        raise ModelError(
            f"The checkpoint's {job.matrix.name} reaches {np.abs(rows).max():.3g}, which is too "
            "large for this precision. Convert to fp32."
        ) from None


def _transposed(rows: Floats, dtype: DTypeLike) -> NDArray[Any]:
    """Transpose in strips that fit the processor's cache, which is several times faster."""
    columns = np.empty(rows.shape[::-1], dtype)
    for start in range(0, len(rows), 64):
        columns[:, start : start + 64] = rows[start : start + 64].T
    return columns
