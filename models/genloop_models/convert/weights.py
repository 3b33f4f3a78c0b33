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

from genloop_models.checkpoint.safetensors import Checkpoint, Floats, StorageForm
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.convert.quantize.blocks import quantize, quantize_on_grid
from genloop_models.errors import ModelError
from genloop_models.families.quantization import GROUP_SIZE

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
class MatrixLayout:
    """Where a matrix goes in the weight file, and a function that casts or quantises its rows."""

    matrix: LazyMatrix
    regions: tuple[Region, ...]  # Its floats, or its codes and their scales.
    # Takes the checkpoint, some rows, and the index of the first of those rows.
    encode: Callable[[Checkpoint, Floats, int], _Writes]


class WeightFile:
    """A converted model's weight file. Graph builders reserve regions, and `write` fills them."""

    def __init__(
        self, on_grid: Collection[str] = (), forms: Mapping[str, StorageForm] | None = None
    ) -> None:
        self._on_grid = on_grid
        self.forms = forms or {}
        self.nbytes = 0
        # The checkpoint's tensors that the graphs read, with their shapes.
        self.required_shapes: dict[str, tuple[int, ...]] = {}
        # Maps a matrix's name to the weight of the norm before it, which guides its quantisation.
        self.input_norm_weights: dict[str, LazyMatrix] = {}
        self.layouts: dict[tuple[object, ...], MatrixLayout] = {}

    def declare_tensor(self, name: str, *shape: int) -> LazyMatrix:
        """Return a checkpoint's tensor as a lazy matrix, and record the shape that it must have.

        All the axes but the last are flattened into rows.
        """
        self.required_shapes[name] = shape
        rows, columns, form = math.prod(shape[:-1]), shape[-1] if shape else 1, self.forms.get(name)

        def component(index: int, width: int) -> LazyMatrix:
            return LazyMatrix(name, rows, width, lambda c, *at: c.component_rows(name, index, *at))

        return LazyMatrix(
            name,
            rows,
            columns,
            lambda checkpoint, start, stop: checkpoint.rows(name, start, stop),
            name in self._on_grid,
            form,
            tuple(starmap(component, enumerate(form.component_widths(columns) if form else ()))),
        )

    def reserve_floats(
        self, matrix: LazyMatrix, dtype: DTypeLike, transposed: bool = False
    ) -> Region:
        """Reserve a region of the file for an unquantised matrix.

        A repeated request, as for a tied LM head, returns the same region.
        """
        key = (matrix.name, np.dtype(dtype), transposed)
        if key in self.layouts:
            return self.layouts[key].regions[0]
        region = self._reserve(matrix.num_rows * matrix.num_columns, dtype)
        width = region.dtype.itemsize

        def encode(_: Checkpoint, rows: Floats, start: int) -> _Writes:
            if not transposed:
                offset = region.offset + start * matrix.num_columns * width
                return [(offset, rows.astype(dtype, copy=False))]
            columns = _transposed(rows, dtype)
            if len(rows) == matrix.num_rows:
                return [(region.offset, columns)]
            return [
                (region.offset + (index * matrix.num_rows + start) * width, column)
                for index, column in enumerate(columns)
            ]

        self.layouts[key] = MatrixLayout(matrix, (region,), encode)
        return region

    def reserve_quantized(
        self, matrix: LazyMatrix, bits: int, block_size: int, dtype: DTypeLike
    ) -> tuple[Region, ...]:
        """Reserve two regions of the file for a quantised matrix: the integers and the scales.

        Every `block_size` weights share a scale. `dtype` is the scales' type.
        """
        if matrix.components:
            codes = self._reserve_component(matrix, 0, np.uint8)
            return codes, self._reserve_component(matrix, 1, dtype)
        key = (matrix.name, np.dtype(dtype), bits, block_size)
        if key in self.layouts:
            return self.layouts[key].regions
        regions = (
            self._reserve(matrix.num_rows * matrix.num_columns * bits // 8, np.uint8),
            self._reserve(matrix.num_rows * matrix.num_columns // block_size, dtype),
        )

        def encode(checkpoint: Checkpoint, rows: Floats, start: int) -> _Writes:
            if matrix.on_grid and not matrix.form:
                known = _stored_scales(matrix, checkpoint, start, len(rows))
                arrays = quantize_on_grid(rows, dtype, known)
            else:
                gains = self.input_norm_weights.get(matrix.name)
                hint = gains.read(checkpoint, 0, 1) if gains else None
                arrays = quantize(rows, bits, block_size, dtype, hint)
            return [
                (region.offset + start * (region.nbytes // matrix.num_rows), array)
                for region, array in zip(regions, arrays, strict=True)
            ]

        self.layouts[key] = MatrixLayout(matrix, regions, encode)
        return regions

    def reserve_offsets(self, matrix: LazyMatrix, dtype: DTypeLike, transposed: bool) -> Region:
        """Reserve a region for the per-block offsets that some GGUF quantisation types have."""
        return self._reserve_component(matrix, 2, dtype, transposed)

    def _reserve_component(
        self, matrix: LazyMatrix, index: int, dtype: DTypeLike, transposed: bool = False
    ) -> Region:
        name = f"{matrix.name}.{('codes', 'scales', 'offsets')[index]}"
        return self.reserve_floats(replace(matrix.components[index], name=name), dtype, transposed)

    def _reserve(self, num_elements: int, dtype: DTypeLike) -> Region:
        nbytes = num_elements * np.dtype(dtype).itemsize
        offset = self.nbytes + -self.nbytes % (_PAGE if nbytes >= 16 * _PAGE else _CACHE_LINE)
        self.nbytes = offset + nbytes
        return Region(offset, nbytes, np.dtype(dtype))

    def write(
        self, path: Path, checkpoint: Checkpoint, progress: Callable[[int, int], None]
    ) -> None:
        """Fill the file from the checkpoint, calling `progress(bytes_done, bytes_total)`."""
        threads = min(os.cpu_count() or 1, _MAX_THREADS)
        total = sum(region.nbytes for stored in self.layouts.values() for region in stored.regions)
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

            for stored in self.layouts.values():
                for start, stop in stored.matrix.row_chunks():
                    pending.append(pool.submit(encode_rows, stored, checkpoint, start, stop))
                    if len(pending) > threads:
                        write_oldest()
            while pending:
                write_oldest()


class _ScalesAsWeights(Checkpoint):
    """A view of a 4-bit checkpoint that returns each weight's scale in place of the weight.

    Conversion rearranges some weights, for example by stacking Q, K and V into one matrix, and the
    scales must move in the same way. Running the same code on this view does that.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def rows(self, name: str, start: int, stop: int) -> Floats:
        checkpoint = self._checkpoint
        if name in checkpoint.int4_names:
            return np.repeat(checkpoint.scales(name, start, stop), GROUP_SIZE, axis=1)
        if len(shape := checkpoint.entries[name].shape) > 1:  # A float matrix has no scales.
            return np.zeros((stop - start, shape[-1]), np.float32)
        # A vector may be a factor that multiplies a matrix's rows, and so its scales as well.
        return checkpoint.rows(name, start, stop)


def _stored_scales(
    matrix: LazyMatrix, checkpoint: Checkpoint, start: int, num_rows: int
) -> Floats | None:
    """Return a 4-bit checkpoint's own quantisation scales for `num_rows` rows of `matrix`.

    There is one scale for every 32 weights. Return None if the checkpoint stores only floats.
    """
    if not checkpoint.int4_names:
        return None
    scales = matrix.read(_ScalesAsWeights(checkpoint), start, start + num_rows)
    return np.ascontiguousarray(scales[:, ::GROUP_SIZE])


def encode_rows(layout: MatrixLayout, checkpoint: Checkpoint, start: int, stop: int) -> _Writes:
    """Read and encode some rows of a matrix. Return the (file offset, array) pairs to write."""
    rows = layout.matrix.read(checkpoint, start, stop)
    if not np.isfinite(rows).all():
        raise ModelError(
            f"The checkpoint's {layout.matrix.name} holds NaN or infinity. Download it again."
        )
    try:
        with np.errstate(over="raise"):
            return layout.encode(checkpoint, rows, start)
    except FloatingPointError:
        raise ModelError(
            f"The checkpoint's {layout.matrix.name} reaches {np.abs(rows).max():.3g}, which is too "
            "large for this precision. Convert to fp32."
        ) from None


def _transposed(rows: Floats, dtype: DTypeLike) -> NDArray[Any]:
    """Return `rows.T` as `dtype`. Copying in cache-sized strips is several times faster."""
    columns = np.empty(rows.shape[::-1], dtype)
    for start in range(0, len(rows), 64):
        columns[:, start : start + 64] = rows[start : start + 64].T
    return columns
