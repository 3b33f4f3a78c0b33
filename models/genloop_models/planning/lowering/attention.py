"""Translates an ONNX attention node, with its per-head norms and RoPE, for the fused kernels."""

from math import prod
from typing import NamedTuple

import onnx_ir as ir

from genloop_models.graph.patterns import (
    GQA,
    GQA_HEAD_SINK,
    attribute,
    input_of,
    operator,
    require,
    rotary_inputs,
)
from genloop_models.planning.lowering.tracer import TracedValue, Tracer, UnfusedRope
from genloop_models.planning.lowering.vectors import emit_rope, emit_rope_lookup
from genloop_models.planning.step_program import Apply, Attention, Constant, Heads, Input, Norm

_HEAD_SIZES = {*range(16, 129, 16), *range(128, 257, 32), *range(256, 513, 64)}


class AttentionSpec(NamedTuple):
    """An attention node's inputs, sizes and KV cache, described for the fused kernels."""

    query: ir.Value | None
    # The step's keys and values. This is (None, None) where `query` is packed QKV, and it is empty
    # where the node only reads the cache.
    new_kv: tuple[ir.Value | None, ...]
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


def lower_attention(
    specs: dict[ir.Node, AttentionSpec], tracer: Tracer, node: ir.Node
) -> list[TracedValue | None]:
    """Convert an attention node, described in `specs`, to an operation for the fused kernels."""
    require(node in specs, "what it attends to is not proved")
    spec, is_gqa = specs[node], operator(node) == GQA
    size, query = spec.head_size, tracer.resolve(spec.query)
    require(spec.dtype in ("float16", "bfloat16"), f"its cache is in {spec.dtype}")
    require(size in _HEAD_SIZES, f"its heads have {size} elements")
    has_sink = is_gqa and (input_of(node, GQA_HEAD_SINK) or attribute(node, "smooth_softmax"))
    require(not has_sink, "it has an attention sink")
    widths = [spec.heads * size, *[spec.kv_heads * size] * len(spec.new_kv)]
    if None in spec.new_kv:
        starts = 0, widths[0], widths[0] + widths[1]
        parts = [tracer.slice(query.node_index, *cut) for cut in zip(starts, widths, strict=True)]
    else:
        parts = [query.node_index, *(tracer.resolve(value).node_index for value in spec.new_kv)]
    require(list(map(tracer.width, parts)) == widths, "its inputs do not match its heads")
    require(spec.heads % spec.kv_heads == 0, "its query heads are not in equal groups")
    if is_gqa and attribute(node, "do_rotary"):
        require(not attribute(node, "rotary_interleaved"), "it rotates neighbouring elements")
        position = tracer.add(Input(1, "position"))
        angles = [emit_rope_lookup(tracer, table, position) for table in rotary_inputs(node)[:2]]
        parts[:2] = [emit_rope(tracer, part, size, *angles) for part in parts[:2]]
    queries, *new_rows = (_describe_heads(tracer, part, size) for part in parts)
    result = Attention(
        widths[0],
        queries,
        tuple(new_rows),
        spec.group,
        spec.key_index,
        spec.dtype,
        spec.kv_heads,
        size,
        spec.scale,
        spec.window,
        spec.softcap,
        spec.sees_itself,
    )
    shape = query.shape if prod(query.shape) == widths[0] else (widths[0],)
    return [TracedValue(tracer.add(result), shape, query.num_token_axes)]


def _describe_heads(tracer: Tracer, source: int, head_size: int) -> Heads:
    """Describe attention's Q, K or V input for the fused attention kernel.

    `source` is the input's index in `tracer.nodes`. If the input comes from RoPE or a per-head RMS
    norm, the returned `Heads` tells the attention kernel to apply those operations itself.
    """
    angles: tuple[int, ...] = ()
    if isinstance(rope := tracer.nodes[source], UnfusedRope) and rope.head_size == head_size:
        source, angles = rope.source, rope.angles
    weighted = tracer.nodes[source]
    if isinstance(weighted, Apply) and weighted.function == "multiply":
        norm, gain = (tracer.nodes[argument] for argument in weighted.arguments)
        if (
            isinstance(norm, Norm)
            and isinstance(gain, Constant)
            and norm.size == head_size == prod(gain.weight.shape)
        ):
            return Heads(norm.source, norm.epsilon, gain.weight, angles)
    return Heads(source, angles=angles)
