"""Translates an ONNX attention node, with its per-head norms and RoPE, for the fused kernels."""

from math import prod
from typing import NamedTuple

import onnx_ir as ir

from genloop_models.graph.follow import (
    GQA,
    GQA_HEAD_SINK,
    attribute,
    input_of,
    operator,
    require,
    rotary_inputs,
)
from genloop_models.planning.lowering.tracer import Rotation, Traced, Tracer
from genloop_models.planning.lowering.vectors import angles_at, rotated
from genloop_models.planning.step_program import Apply, Attention, Constant, Heads, Input, Norm

_HEAD_SIZES = {*range(16, 129, 16), *range(128, 257, 32), *range(256, 513, 64)}


class CacheUse(NamedTuple):
    """An attention node's inputs, sizes and KV cache, described for the fused kernels."""

    query: ir.Value | None
    # The step's keys and values. This is (None, None) where `query` is packed QKV, and it is empty
    # where the node only reads the cache.
    new_rows: tuple[ir.Value | None, ...]
    group: int
    key_index: int
    dtype: str
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    sees_itself: bool = True


def attend(uses: dict[ir.Node, CacheUse], tracer: Tracer, node: ir.Node) -> list[Traced | None]:
    """Translate an ONNX attention node into an `Attention` operation for the fused kernels.

    `uses` gives the inputs, sizes and KV cache of each attention node, and must include `node`.
    """
    require(node in uses, "what it attends to is not proved")
    use, is_gqa = uses[node], operator(node) == GQA
    size, query = use.head_size, tracer.of(use.query)
    require(use.dtype in ("float16", "bfloat16"), f"its cache is in {use.dtype}")
    require(size in _HEAD_SIZES, f"its heads have {size} elements")
    has_sink = is_gqa and (input_of(node, GQA_HEAD_SINK) or attribute(node, "smooth_softmax"))
    require(not has_sink, "it has an attention sink")
    widths = [use.heads * size, *[use.kv_heads * size] * len(use.new_rows)]
    if None in use.new_rows:
        starts = 0, widths[0], widths[0] + widths[1]
        parts = [tracer.slice(query.node, *bounds) for bounds in zip(starts, widths, strict=True)]
    else:
        parts = [query.node, *(tracer.of(value).node for value in use.new_rows)]
    require(list(map(tracer.width, parts)) == widths, "its inputs do not match its heads")
    require(use.heads % use.kv_heads == 0, "its query heads are not in equal groups")
    if is_gqa and attribute(node, "do_rotary"):
        require(not attribute(node, "rotary_interleaved"), "it rotates neighbouring elements")
        position = tracer.add(Input(1, "position"))
        angles = [angles_at(tracer, table, position) for table in rotary_inputs(node)[:2]]
        parts[:2] = [rotated(tracer, part, size, *angles) for part in parts[:2]]
    queries, *new_rows = (_heads(tracer, part, size) for part in parts)
    result = Attention(
        widths[0],
        queries,
        tuple(new_rows),
        use.group,
        use.key_index,
        use.dtype,
        use.kv_heads,
        size,
        use.scale,
        use.window,
        use.softcap,
        use.sees_itself,
    )
    shape = query.shape if prod(query.shape) == widths[0] else (widths[0],)
    return [Traced(tracer.add(result), shape, query.token_axes)]


def _heads(tracer: Tracer, source: int, size: int) -> Heads:
    """Describe attention's Q, K or V input for the fused attention kernel.

    `source` is the index of the traced operation that computes the input, and `size` is the head
    size. If the input comes from RoPE or a per-head RMS norm, the returned `Heads` tells the
    attention kernel to apply those operations itself.
    """
    angles: tuple[int, ...] = ()
    if isinstance(rotation := tracer.nodes[source], Rotation) and rotation.size == size:
        source, angles = rotation.source, rotation.angles
    weighted = tracer.nodes[source]
    if isinstance(weighted, Apply) and weighted.function == "multiply":
        norm, gain = (tracer.nodes[argument] for argument in weighted.arguments)
        if (
            isinstance(norm, Norm)
            and isinstance(gain, Constant)
            and norm.size == size == prod(gain.weight.shape)
        ):
            return Heads(norm.source, norm.epsilon, gain.weight, angles)
    return Heads(source, angles=angles)
