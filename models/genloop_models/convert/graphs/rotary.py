"""Builds the cosines and sines of rotary position embedding (RoPE)."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from genloop_models.checkpoint.safetensors import Checkpoint, Floats
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.graph import BATCH, TOKENS
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.families.architecture import Rope
from genloop_models.graph.builder import Value

CosSin = tuple[Value, Value]


class RotaryBuilder:
    """Builds the RoPE cosines and sines for an ONNX graph.

    Layers with equal RoPE settings share one set of nodes.
    """

    def __init__(self, graph: TransformerBuilder, context_length: int) -> None:
        self._graph = graph
        self._length = context_length
        self._stride = math.isqrt(context_length) + 1
        self._cos_sin_cache: dict[Rope, CosSin] = {}

    def full_tables(self, rope: Rope) -> CosSin:
        """Return the RoPE cosine and sine tables, with a row for every position in the context.

        GroupQueryAttention takes these tables when it applies RoPE itself.
        """
        if rope not in self._cos_sin_cache:
            self._cos_sin_cache[rope] = self._tabulate(rope, self._length, 1, self._graph.dtype)
        return self._cos_sin_cache[rope]

    def token_cos_sin(self, rope: Rope) -> CosSin:
        """Return the RoPE cosines and sines for the tokens of the current forward pass.

        This adds a `position_ids` input to the graph.
        """
        # Cos and Sin nodes launch fewer kernels than the lookups and products below. But some GPU
        # providers run them on the CPU, so they are used only where launches are costly.
        if rope not in self._cos_sin_cache and self._graph.recipe.saves_launches:
            self._cos_sin_cache[rope] = self._compute_cos_sin(rope)
        if rope not in self._cos_sin_cache:
            # Full tables would take up to 768 MiB for Gemma 4. So a position's quotient and
            # remainder index two short tables, and the angle-sum formulas combine the lookups.
            graph, stride = self._graph, self._stride
            coarse = self._tabulate(rope, stride, stride, np.float32)
            fine = self._tabulate(Rope(rope.frequencies), stride, 1, np.float32)
            cos_a, sin_a, cos_b, sin_b = (
                graph.op("Gather", table, digit, axis=0)
                for tables, digit in zip((coarse, fine), self._position_divmod, strict=True)
                for table in tables
            )
            cos = graph.op("Sub", graph.op("Mul", cos_a, cos_b), graph.op("Mul", sin_a, sin_b))
            sin = graph.op("Add", graph.op("Mul", sin_a, cos_b), graph.op("Mul", cos_a, sin_b))
            self._cos_sin_cache[rope] = graph.cast(cos, graph.dtype), graph.cast(sin, graph.dtype)
        return self._cos_sin_cache[rope]

    def _compute_cos_sin(self, rope: Rope) -> CosSin:
        """Compute the RoPE cosines and sines for `position_ids` with Cos and Sin nodes."""
        graph, positions = self._graph, self._position_column
        angles = graph.op("Mul", positions, graph.constant(rope.frequencies, np.float32))
        cos, sin = (
            graph.cast(graph.scaled(graph.op(function, angles), rope.amplitude), graph.dtype)
            for function in ("Cos", "Sin")
        )
        return cos, sin

    @cached_property
    def _positions(self) -> Value:
        return self._graph.input("position_ids", np.int64, [BATCH, TOKENS])

    @cached_property
    def _position_column(self) -> Value:
        return self._graph.op("Unsqueeze", self._graph.cast(self._positions, np.float32), [2])

    @cached_property
    def _position_divmod(self) -> list[Value]:
        """Return `position // self._stride` and `position % self._stride` for each token.

        These index two short RoPE tables that replace one long table. With a stride of 100, the
        angle for position 1234 is the angle for 1200 (row 12 of the coarse table) plus the angle
        for 34 (row 34 of the fine table).
        """
        graph, length, positions = self._graph, self._length, self._positions
        tables = (  # Lookups replace Div and Mod, since any provider can run Gather.
            _computed_matrix("rope.quotient", length, 1, lambda position: position // self._stride),
            _computed_matrix("rope.remainder", length, 1, lambda position: position % self._stride),
        )
        stored = (graph.float_initializer(table, np.int32, length) for table in tables)
        return [graph.op("Gather", table, positions) for table in stored]

    def _tabulate(self, rope: Rope, num_rows: int, step: int, dtype: DTypeLike) -> CosSin:
        def table(function: np.ufunc) -> Value:
            name = f"rope.{len(self._cos_sin_cache)}.{function.__name__}.{step}"
            pairs = len(rope.frequencies)

            def compute(indices: NDArray[Any]) -> Any:
                return function(indices * step * np.array(rope.frequencies)) * rope.amplitude

            matrix = _computed_matrix(name, num_rows, pairs, compute)
            return self._graph.float_initializer(matrix, dtype, num_rows, pairs)

        return table(np.cos), table(np.sin)


def _computed_matrix(
    name: str, num_rows: int, num_columns: int, compute: Callable[[NDArray[Any]], Any]
) -> LazyMatrix:
    """Return a lazy matrix whose rows come from `compute`, given a column vector of row indices."""

    def read(_: Checkpoint, start: int, stop: int) -> Floats:
        return np.asarray(compute(np.arange(start, stop)[:, None]), np.float32)

    return LazyMatrix(name, num_rows, num_columns, read)
