"""Lowers a whole graph to a step program: a decoder, or an assistant's draft step."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod, tau

import numpy as np
import onnx_ir as ir

from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import UnprovedError, dims, operator, require
from genloop_models.planning.assistant.plan import Fit
from genloop_models.planning.lowering import matrices, vectors
from genloop_models.planning.lowering.attention import CacheUse, attend
from genloop_models.planning.lowering.tracer import Traced, Tracer
from genloop_models.planning.plan import Feed
from genloop_models.planning.step_program import (
    Attention,
    Constant,
    Input,
    Lowering,
    StepProgram,
    Weight,
)

_MOST_TOKENS = 1 << 24  # Token ids are held in float32, which is exact up to this.


def lower_decoder(
    file: GraphFile,
    feeds: Sequence[Feed],
    uses: dict[ir.Node, CacheUse],
    logits: ir.Value,
    hidden: ir.Value | None,
) -> Lowering:
    """Lower a decoder to a step program for text tokens, or say why that is impossible.

    `uses` describes every attention node.
    """
    tracer, inputs = _tracer(file, uses), {value.name: value for value in file.model.graph.inputs}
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
        program = _program(tracer, logits, hidden, None)
        _require_every_cache_written(program, uses)
    except UnprovedError as reason:
        return Lowering(why_not=str(reason))
    return Lowering(program)


def lower_assistant(
    file: GraphFile, token: ir.Value, outputs: Mapping[str, ir.Value], fit: Fit
) -> Lowering:
    """Lower an assistant's draft step to a step program, or say why that is impossible.

    The graph must already look `token` up in its target model's embedding table.
    """
    graph, uses = file.model.graph, {}
    inputs = {str(value.name): value for value in graph.inputs}
    for read in fit.reads:
        tensor = read.tensor
        for node in inputs[f"{read.layer_type}.key"].consumers():
            heads = prod(dims(node.inputs[0]) or (0,)) // tensor.head_size
            uses[node] = CacheUse(
                node.inputs[0],
                (),
                read.group,
                read.key_index,
                tensor.dtype,
                heads,
                tensor.heads,
                tensor.head_size,
                scale=1.0,
                window=read.window or 0,
                sees_itself=False,
            )
    tracer = _tracer(file, uses)
    tracer.values[token] = Traced(tracer.add(Input(1, "id")), (1, 1), 0)
    width, position = fit.hidden.width, tracer.add(Input(1, "position"))
    tracer.values[inputs["hidden"]] = Traced(tracer.add(Input(width, "hidden")), (1, 1, width), 0)
    for read in fit.reads:
        turns = (np.asarray(read.rope.frequencies) / tau).astype(np.float32)
        rates = Weight("", 0, "float32", turns.shape, content=turns.tobytes().hex())
        angles = tracer.apply("multiply", position, tracer.add(Constant(len(turns), rates)))
        for part in ("cos", "sin"):
            unit = tracer.apply(f"{part}_of_turns", angles)
            scaled = tracer.apply("multiply", unit, tracer.number(read.rope.amplitude))
            tracer.values[inputs[f"{read.layer_type}.{part}"]] = Traced(scaled, turns.shape, 0)
    try:
        wanted = outputs["scores"], outputs["next_hidden"], outputs.get("candidates")
        return Lowering(_program(tracer, *wanted))
    except UnprovedError as reason:
        return Lowering(why_not=str(reason))


def _tracer(file: GraphFile, uses: dict[ir.Node, CacheUse]) -> Tracer:
    attention = {operator(node): partial(attend, uses) for node in uses}
    return Tracer(file, vectors.RULES | matrices.RULES | attention)


def _program(
    tracer: Tracer, logits: ir.Value, hidden: ir.Value | None, ids: ir.Value | None
) -> StepProgram:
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
