"""Translates a whole ONNX graph into a `StepProgram`, the fused kernels' list of operations."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import PatternMismatchError, operator, require
from genloop_models.planning.lowering import matrices, vectors
from genloop_models.planning.lowering.attention import AttentionSpec, lower_attention
from genloop_models.planning.lowering.tracer import TracedValue, Tracer
from genloop_models.planning.plan import Feed
from genloop_models.planning.step_program import Attention, Input, Lowering, StepProgram

_MAX_VOCAB_SIZE = 1 << 24  # Token ids are held in float32, which is exact up to this.


def lower_decoder(
    graph_file: GraphFile,
    feeds: Sequence[Feed],
    specs: dict[ir.Node, AttentionSpec],
    logits: ir.Value,
    hidden: ir.Value | None,
) -> Lowering:
    """Convert an ONNX decoder to the operations that genloop's fused GPU kernels run for a token.

    The result holds those operations, or the reason why conversion failed. Only text tokens are
    handled. `feeds` describes the graph's non-cache inputs, `specs` describes every attention node,
    and `logits` and `hidden` are the outputs to compute.
    """
    tracer = make_tracer(graph_file, specs)
    inputs = {value.name: value for value in graph_file.model.graph.inputs}
    zero = tracer.number(0)
    known = {
        "input_ids": TracedValue(tracer.add(Input(1, "id")), (), 2),
        "position_ids": TracedValue(tracer.add(Input(1, "position")), (), 2),
        "feature_rows": TracedValue(zero, (), 2),
        "image_features": TracedValue(zero, (), 0),  # Only its first row is read for text.
    }
    for feed in feeds:
        if feed.role in known and len(feed.shape) == 2 and not feed.rope_threshold:
            tracer.values[inputs[feed.name]] = known[feed.role]
    try:
        program = trace_program(tracer, logits, hidden, None)
        _require_every_cache_written(program, specs)
    except PatternMismatchError as reason:
        return Lowering(why_not=str(reason))
    return Lowering(program)


def make_tracer(graph_file: GraphFile, specs: dict[ir.Node, AttentionSpec]) -> Tracer:
    """Create a converter from ONNX nodes to the operations that genloop's fused GPU kernels run.

    `specs` must give the settings of each attention node to convert, such as its head size.
    """
    attention = {operator(node): partial(lower_attention, specs) for node in specs}
    return Tracer(graph_file, vectors.RULES | matrices.RULES | attention)


def trace_program(
    tracer: Tracer, logits: ir.Value, hidden: ir.Value | None, logit_ids: ir.Value | None
) -> StepProgram:
    """Translate the ONNX nodes that compute these outputs into a program for the fused kernels.

    `logit_ids` gives the token of each logit, for a graph that scores only part of the vocabulary.
    Raise PatternMismatchError if a node cannot be translated.
    """
    tracer.trace([value for value in (logits, hidden, logit_ids) if value is not None])
    scores = tracer.resolve(logits).node_index
    width = tracer.width(scores)
    require(2 <= width <= _MAX_VOCAB_SIZE, "its vocabulary is too small or too large")
    state, tokens = (
        None if value is None else tracer.resolve(value).node_index for value in (hidden, logit_ids)
    )
    return tracer.build_program(scores, state, tokens)


def _require_every_cache_written(program: StepProgram, specs: dict[ir.Node, AttentionSpec]) -> None:
    nodes = (program.nodes[index] for index in program.used_indices())
    writers = sum(isinstance(node, Attention) and bool(node.new_rows) for node in nodes)
    owners = sum(bool(spec.new_kv) for spec in specs.values())
    require(writers == owners, "the logits do not depend on every layer's cache")
