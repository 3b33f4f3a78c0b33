"""Translates a whole ONNX graph into a `StepProgram`, the fused kernels' list of operations."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import UnprovedError, operator, require
from genloop_models.planning.lowering import matrices, vectors
from genloop_models.planning.lowering.attention import CacheUse, attend
from genloop_models.planning.lowering.tracer import Traced, Tracer
from genloop_models.planning.plan import Feed
from genloop_models.planning.step_program import (
    Attention,
    Input,
    Lowering,
    StepProgram,
)

_MOST_TOKENS = 1 << 24  # Token ids are held in float32, which is exact up to this.


def lower_decoder(
    file: GraphFile,
    feeds: Sequence[Feed],
    uses: dict[ir.Node, CacheUse],
    logits: ir.Value,
    hidden: ir.Value | None,
) -> Lowering:
    """Translate a decoder graph into a `StepProgram` for genloop's fused kernels.

    The program handles text tokens only. The result holds the program, or the reason why
    translation failed. `uses` gives the inputs, sizes and KV cache of every attention node.
    """
    tracer, inputs = (
        make_tracer(file, uses),
        {value.name: value for value in file.model.graph.inputs},
    )
    zero = tracer.number(0)
    known = {
        "input_ids": Traced(tracer.add(Input(1, "id")), (), 2),
        "position_ids": Traced(tracer.add(Input(1, "position")), (), 2),
        "feature_rows": Traced(zero, (), 2),
        "image_features": Traced(zero, (), 0),  # Only its first row is read for text.
    }
    for feed in feeds:
        if feed.role in known and len(feed.shape) == 2 and not feed.rope_threshold:
            tracer.values[inputs[feed.name]] = known[feed.role]
    try:
        program = trace_program(tracer, logits, hidden, None)
        _require_every_cache_written(program, uses)
    except UnprovedError as reason:
        return Lowering(why_not=str(reason))
    return Lowering(program)


def make_tracer(file: GraphFile, uses: dict[ir.Node, CacheUse]) -> Tracer:
    """Create a `Tracer` that translates all the ONNX operators that the fused kernels support.

    `uses` gives the inputs, sizes and KV cache of each attention node.
    """
    attention = {operator(node): partial(attend, uses) for node in uses}
    return Tracer(file, vectors.RULES | matrices.RULES | attention)


def trace_program(
    tracer: Tracer, logits: ir.Value, hidden: ir.Value | None, ids: ir.Value | None
) -> StepProgram:
    """Translate the ONNX nodes that compute these outputs into a program for the fused kernels.

    `ids` gives the token of each logit, for a graph that scores only part of the vocabulary. Raise
    UnprovedError if a node cannot be translated.
    """
    tracer.trace([value for value in (logits, hidden, ids) if value is not None])
    scores = tracer.of(logits).node
    require(2 <= tracer.width(scores) <= _MOST_TOKENS, "its vocabulary is too small or too large")
    state, tokens = (None if value is None else tracer.of(value).node for value in (hidden, ids))
    return tracer.program(scores, state, tokens)


def _require_every_cache_written(program: StepProgram, uses: dict[ir.Node, CacheUse]) -> None:
    nodes = (program.nodes[index] for index in program.used())
    writers = sum(isinstance(node, Attention) and bool(node.new_rows) for node in nodes)
    owners = sum(bool(use.new_rows) for use in uses.values())
    require(writers == owners, "the logits do not depend on every layer's cache")
