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
    """Translate an ONNX decoder into operations for genloop's fused GPU kernels.

    The operations compute `logits` and `hidden` for one text token. `feeds` describes the graph's
    non-cache inputs, and `specs` describes every attention node. If translation fails, the result
    holds the reason instead of the operations.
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
    """Create a `Tracer`, which converts ONNX nodes to operations for genloop's fused GPU kernels.

    `specs` must map each attention node to its settings, such as the head size.
    """
    attention = {operator(node): partial(lower_attention, specs) for node in specs}
    return Tracer(graph_file, vectors.RULES | matrices.RULES | attention)


def trace_program(
    tracer: Tracer, logits: ir.Value, hidden: ir.Value | None, logit_ids: ir.Value | None
) -> StepProgram:
    """Build a fused-kernel program that computes the given ONNX tensors.

    If the graph scores only part of the vocabulary, `logit_ids` gives each logit's token id.
    Raise PatternMismatchError if an ONNX node cannot be translated.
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
