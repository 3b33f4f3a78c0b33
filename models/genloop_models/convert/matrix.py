"""Lazy matrices, which let a conversion rearrange weights without holding them in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from genloop_models.checkpoint.safetensors import Checkpoint, Floats, StorageForm

# Each thread converts this many weights at once. That, not the model's size, sets the peak memory.
CHUNK_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class LazyMatrix:
    """A matrix whose rows are computed from the checkpoint on demand.

    Nothing is read until the converted model's weight file is written. As in PyTorch, a linear
    layer's matrix is [out_features, in_features].
    """

    name: str
    num_rows: int
    num_columns: int
    read: Callable[[Checkpoint, int, int], Floats]
    # Whether int4 stores the weights losslessly (quantize/grid.py). To keep that, rows may be
    # moved or multiplied, but columns only moved in whole quantisation blocks.
    on_grid: bool = False
    form: StorageForm | None = None  # How a GGUF import stores it. None leaves that to the recipe.
    # The codes, scales and any offsets, if they are copied from a GGUF file. They are stored in
    # place of what `read` gives, so change such a matrix only with the methods below.
    components: tuple["LazyMatrix", ...] = ()

    def row_chunks(self) -> list[tuple[int, int]]:
        """Split the rows into (start, stop) ranges that are small enough to hold in memory."""
        rows, step = self.num_rows, max(CHUNK_ELEMENTS // self.num_columns, 1)
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def rearranged(self, transform: Callable[["LazyMatrix"], "LazyMatrix"]) -> "LazyMatrix":
        """Return a copy of this matrix, with its rows or columns rearranged by `transform`.

        `transform` may reorder, drop or insert rows. Columns must move in whole quantisation blocks
        (such as 32 at a time), so that quantised weights stay with their scales.
        """
        # A matrix from a GGUF file also carries its integers and scales, which must move alike.
        moved = transform(replace(self, components=()))
        return replace(moved, components=tuple(map(transform, self.components)))

    def slice_rows(self, start: int, num_rows: int) -> "LazyMatrix":
        def cut(whole: LazyMatrix) -> LazyMatrix:
            def read(checkpoint: Checkpoint, first: int, stop: int) -> Floats:
                return whole.read(checkpoint, start + first, start + stop)

            return replace(whole, name=f"{whole.name}.{start}", num_rows=num_rows, read=read)

        return self.rearranged(cut)

    def times(self, factor: float) -> "LazyMatrix":
        return self if factor == 1 else self.multiply_rows(lambda *_: np.float32(factor))

    def multiply_rows(self, factors: Callable[[Checkpoint, int, int], Any]) -> "LazyMatrix":
        """Return a copy of this matrix in which each row is multiplied by a factor.

        `factors(checkpoint, start, stop)` gives the factors for rows `start` to `stop`, as either a
        single number or a column vector.
        """
        parts = (*self.components[:1], *(c.multiply_rows(factors) for c in self.components[1:]))
        return replace(self, read=lambda *rows: self.read(*rows) * factors(*rows), components=parts)

    def plus(self, offset: float) -> "LazyMatrix":
        return replace(self, read=lambda *rows: self.read(*rows) + np.float32(offset))


def stack_rows(name: str, parts: Sequence[LazyMatrix]) -> LazyMatrix:
    """Stack matrices vertically into one matrix. They must all have the same storage format."""

    def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
        pieces = []
        for part in parts:
            if start < part.num_rows and stop > 0:
                pieces.append(part.read(checkpoint, max(start, 0), min(stop, part.num_rows)))
            start, stop = start - part.num_rows, stop - part.num_rows
        return np.concatenate(pieces)

    rows = sum(part.num_rows for part in parts)
    (form,) = {part.form for part in parts}
    alike = zip(*(part.components for part in parts), strict=True)
    components = tuple(stack_rows(name, each) for each in alike)
    on_grid = all(part.on_grid for part in parts)
    return LazyMatrix(name, rows, parts[0].num_columns, read, on_grid, form, components)
