"""Rewrites the graph of Gemma's assistant draft model so that one run drafts one token.

Such a run is a *draft step*. The rewritten graph is specific to one target model and one provider.

The step takes a token and a hidden state, and outputs the next token and hidden state. So the
runtime chains steps through device buffers, and copies nothing to the host until the last step.
planning/draft_plan.py lists the inputs and outputs.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from genloop_models.capabilities import Capabilities
from genloop_models.graph.builder import GraphBuilder, dtype_of, tensor_type
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import DTYPES, PatternMismatchError, constant_list, dims, is_used
from genloop_models.graph.shapes import declare_shapes
from genloop_models.graph.weights import Floats
from genloop_models.planning.analysis.encoding import Int8Encoding
from genloop_models.planning.assistant.token_table import copy_embedding_lookup
from genloop_models.planning.draft_plan import MAX_DRAFTS, TargetTensors
from genloop_models.planning.lowering.attention import AttentionSpec
from genloop_models.planning.lowering.graphs import make_tracer, trace_program
from genloop_models.planning.lowering.tracer import TracedValue
from genloop_models.planning.rewrite.attention.masked import attention_scores
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.providers.narrow import pad_narrow_matrices
from genloop_models.planning.rewrite.speed import fusions
from genloop_models.planning.step_program import NO_LOWERING, Constant, Input, Lowering, Weight

_MAX_RANKED_SCORES = 4096  # Ranking compares every score with every other.


def rewrite_as_draft_step(
    draft_graph: GraphFile,
    embedding_graph: GraphFile,
    target_tensors: TargetTensors,
    encodings: Mapping[str, Int8Encoding],
    capabilities: Capabilities,
    for_fused_kernels: bool,
) -> Lowering:
    """Rewrite Gemma's assistant draft model in place, so that it takes and returns a token id.

    The rewrite adds the target model's embedding lookup, from `embedding_graph`, and an argmax. For
    each int8 KV cache input, such as `full.key`, `encodings` says how to dequantise it.

    With `for_fused_kernels`, also try to translate the draft model for genloop's fused GPU kernels.
    Return that translation, whose `program` is None if it was skipped or failed.
    """
    hidden, cache_dtype = target_tensors.hidden, target_tensors.caches[0].tensor.activation_dtype
    editor, builder = Editor(draft_graph.model), GraphBuilder(draft_graph.model.graph, "draft/")
    graph = editor.graph
    declare_shapes(graph)
    inputs = {str(value.name): value for value in graph.inputs}
    outputs = {str(value.name): value for value in graph.outputs}
    graph.outputs.clear()
    own_dtype = dtype_of(inputs["hidden"])

    token = _add_input(graph, "token", 1, 1)
    row = copy_embedding_lookup(editor, draft_graph, embedding_graph, token, inputs["embedding"])
    inputs["embedding"].replace_all_uses_with(row)
    graph.sort()
    lowering = NO_LOWERING
    if for_fused_kernels:
        lowering = _lower_draft_step(draft_graph, token, outputs, target_tensors)
    state_dtype, uses = DTYPES[hidden.dtype].numpy(), inputs["hidden"].uses()
    inputs["hidden"].type = tensor_type(state_dtype)
    state = builder.cast(inputs["hidden"], own_dtype)
    for node, position in uses:
        node.replace_input_with(position, state)
    for node in [node for node in graph if node.op_type == "Attention"]:
        encoding = encodings.get(str(node.inputs[1] and node.inputs[1].name))
        mixed = _build_attention(builder, node, cache_dtype, encoding, capabilities)
        editor.replace(node.outputs[0], mixed)
    for node in [n for n in graph if n.op_type == "TopK" and capabilities.has_serial_top_k]:
        _replace_top_k(builder, node)

    best = _build_argmax(builder, outputs["scores"], capabilities)
    if "candidates" in outputs:
        next_token = builder.op("Gather", outputs["candidates"], best, axis=0)
    else:
        next_token = builder.cast(best, np.int32)
    drafts = _prepend_draft(builder, _add_input(graph, "drafts", 1, MAX_DRAFTS), next_token)
    outputs["next_hidden"].name = "projected"
    next_hidden = builder.cast(outputs["next_hidden"], state_dtype)
    _add_output(graph, "next_token", next_token, (1, 1))
    _add_output(graph, "next_hidden", next_hidden, (1, 1, hidden.width))
    _add_output(graph, "next_drafts", drafts, (1, MAX_DRAFTS))
    editor.sort_and_prune()
    if any(rule.condition == "a result that nothing reads" for rule in capabilities.operator_rules):
        unread = (node.outputs[0] for node in graph if node.op_type == "TopK")
        graph.outputs.extend([values for values in unread if not is_used(values)])
    pad_narrow_matrices(draft_graph, capabilities)
    if capabilities.prefers_skip_norm:
        fusions.fuse_residual_norms(editor)
    if capabilities.prefers_doubled_skip_norm:
        fusions.convert_to_skip_norms(editor)
    editor.sort_and_prune()
    return lowering


def _lower_draft_step(
    graph_file: GraphFile, token: ir.Value, outputs: Mapping[str, ir.Value], target: TargetTensors
) -> Lowering:
    """Convert the draft model to operations for genloop's fused GPU kernels, or say why not.

    Call `copy_embedding_lookup` first, because the kernels start from a token id rather than an
    embedding. `token` is the graph input that holds the id.
    """
    graph, specs = graph_file.model.graph, {}
    inputs = {str(value.name): value for value in graph.inputs}
    for read in target.caches:
        tensor = read.tensor
        for node in inputs[f"{read.layer_type}.key"].consumers():
            heads = math.prod(dims(node.inputs[0]) or (0,)) // tensor.head_size
            specs[node] = AttentionSpec(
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
    tracer = make_tracer(graph_file, specs)
    tracer.values[token] = TracedValue(tracer.add(Input(1, "id")), (1, 1), 0)
    width, position = target.hidden.width, tracer.add(Input(1, "position"))
    hidden = tracer.add(Input(width, "hidden"))
    tracer.values[inputs["hidden"]] = TracedValue(hidden, (1, 1, width), 0)
    for read in target.caches:
        turns = (np.asarray(read.rope.frequencies) / math.tau).astype(np.float32)
        rates = Weight("", 0, "float32", turns.shape, content=turns.tobytes().hex())
        angles = tracer.apply("multiply", position, tracer.add(Constant(len(turns), rates)))
        for part in ("cos", "sin"):
            unit = tracer.apply(f"{part}_of_turns", angles)
            scaled = tracer.apply("multiply", unit, tracer.number(read.rope.amplitude))
            tracer.values[inputs[f"{read.layer_type}.{part}"]] = TracedValue(scaled, turns.shape, 0)
    try:
        wanted = outputs["scores"], outputs["next_hidden"], outputs.get("candidates")
        return Lowering(trace_program(tracer, *wanted))
    except PatternMismatchError as reason:
        return Lowering(why_not=str(reason))


def _build_attention(
    builder: GraphBuilder,
    node: ir.Node,
    cache_dtype: str,
    encoding: Int8Encoding | None,
    capabilities: Capabilities,
) -> ir.Value:
    """Rebuild a draft model's `Attention` node as MatMuls over the target model's KV cache.

    The query is a single token. The MatMuls compute in the float type `cache_dtype`. If the cache
    is int8, `encoding` says how to dequantise it.
    """
    # The runtime computes the mask, `bias`, since all the steps of one draft use the same mask.
    query, keys, values, bias = (value for value in node.inputs if value is not None)
    dtype = DTYPES[cache_dtype].numpy()
    keys.type = values.type = bias.type = tensor_type(dtype)
    queries = builder.cast(query, dtype)
    if encoding:
        keys.type = values.type = tensor_type(np.int8)
        keys, values = builder.cast(keys, dtype), builder.cast(values, dtype)
        key_scales, value_scales = (builder.constant(x[:, None], dtype) for x in encoding.scales())
        queries = builder.op("Mul", _rotate(builder, queries, encoding.rotation), key_scales)
    scores = attention_scores(builder, queries, keys, capabilities.has_fast_transposed_matmul)
    probabilities = builder.op("Softmax", builder.op("Add", scores, bias), axis=-1)
    mixed = builder.op("MatMul", probabilities, values)
    if encoding:
        inverse = None if encoding.rotation is None else encoding.rotation.T
        mixed = _rotate(builder, builder.op("Mul", mixed, value_scales), inverse)
    return builder.cast(mixed, dtype_of(query))


def _rotate(builder: GraphBuilder, x: ir.Value, rotation: Floats | None) -> ir.Value:
    if rotation is None:
        return x
    return builder.op("MatMul", x, builder.constant(np.ascontiguousarray(rotation), dtype_of(x)))


def _build_argmax(builder: GraphBuilder, scores: ir.Value, capabilities: Capabilities) -> ir.Value:
    """Add nodes for the argmax of `scores`. The input is [1, 1, count], the result [1, 1]."""
    assert scores.shape is not None
    count, scores = int(scores.shape.numpy()[-1]), builder.cast(scores, np.float32)
    if capabilities.num_candidates:
        # Where TopK is quick, ArgMax is too: it takes a sixth of the time.
        best = builder.op("ArgMax", builder.reshape(scores, 1, count), axis=-1)
        best.type = tensor_type(np.int64)
        return best
    # Elsewhere one thread may search a whole row. So the scores are cut into many short rows.
    width = next(size for size in range(math.isqrt(count), 0, -1) if count % size == 0)
    rows = count // width
    bests, columns = builder.top_k(builder.reshape(scores, rows, width), [1])
    row = builder.top_k(builder.reshape(bests, 1, rows), [1])[1]
    starts = builder.constant(np.arange(0, count, width), np.int32)
    indices = builder.op("Add", builder.reshape(builder.cast(columns, np.int32), rows), starts)
    return builder.op("Gather", indices, row, axis=0)


def _replace_top_k(builder: GraphBuilder, node: ir.Node) -> None:
    """Replace a TopK node with parallel operators, for providers that run TopK on one thread.

    Gemma's assistant draft model uses TopK to pick the best 32 of 2,048 vocabulary clusters. The
    replacement ranks the clusters by comparing every pair of scores.

    If two clusters tie, which is rare in float32, only one is picked. At worst, that gives a poorer
    draft token, which the target model rejects.
    """
    scores, (chosen, *_) = node.inputs[0], constant_list(node.inputs[1]) or [0]
    count = math.prod(dims(scores) or (0,))
    if not 0 < chosen <= count <= _MAX_RANKED_SCORES:
        return
    # A score's rank is the number of higher scores. Tied scores share a rank, as in 0, 1, 1, 3.
    # No score then has rank 2, so that place in the result gets index 0.
    column = builder.reshape(scores, count, 1)
    is_below = builder.op("Less", column, builder.reshape(scores, 1, count))
    # The reduced axes are kept. Without them, HIP reduces the wrong axis of a square matrix.
    ranks = builder.op("ReduceSum", builder.cast(is_below, np.float16), [1])
    places = builder.constant(np.arange(chosen)[:, None], np.int32)
    rank_row = builder.reshape(builder.cast(ranks, np.int32), 1, count)
    has_place = builder.op("Equal", rank_row, places)
    every_index = builder.constant([np.arange(count)], np.int32)
    indices = builder.op("Where", has_place, every_index, builder.constant(0, np.int32))
    best = builder.reshape(builder.op("ReduceMax", indices, [1]), chosen)
    node.outputs[1].replace_all_uses_with(best)


def _prepend_draft(builder: GraphBuilder, drafts: ir.Value, token: ir.Value) -> ir.Value:
    """Add nodes that insert `token` at the front of `drafts`, and drop the last element.

    `drafts` is a fixed-size buffer of the tokens drafted so far, newest first.
    """
    # This uses a Gather and a Where, because a Concat would prevent graph capture.
    places = np.arange(MAX_DRAFTS)
    previous = builder.constant(np.maximum(places - 1, 0), np.int32)
    older = builder.op("Gather", drafts, previous, axis=1)
    return builder.op("Where", builder.constant([places == 0], np.bool_), token, older)


def _add_input(graph: ir.Graph, name: str, *shape: int) -> ir.Value:
    graph.inputs.append(value := ir.val(name, ir.DataType.INT32, shape))
    return value


def _add_output(graph: ir.Graph, name: str, value: ir.Value, shape: Sequence[int]) -> None:
    value.name, value.shape = name, ir.Shape(shape)
    graph.outputs.append(value)
