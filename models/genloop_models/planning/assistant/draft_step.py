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
from genloop_models.graph.builder import Builder, dtype_of, tensor_type
from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import DTYPES, UnprovedError, dims, is_used, numbers
from genloop_models.graph.shapes import declare_shapes
from genloop_models.graph.weights import Floats
from genloop_models.planning.analysis.encoding import Encoding
from genloop_models.planning.assistant.token_table import copy_lookup
from genloop_models.planning.draft_plan import KEPT_DRAFTS, Fit
from genloop_models.planning.lowering.attention import CacheUse
from genloop_models.planning.lowering.graphs import make_tracer, trace_program
from genloop_models.planning.lowering.tracer import Traced
from genloop_models.planning.rewrite.attention.masked import attention_scores
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.providers.narrow import pad_narrow_matrices
from genloop_models.planning.rewrite.speed import fusions
from genloop_models.planning.step_program import NOT_ASKED, Constant, Input, Lowering, Weight

_MOST_RANKED = 4096  # Ranking compares every score with every other.


def write_draft_step(
    file: GraphFile,
    table: GraphFile,
    fit: Fit,
    encodings: Mapping[str, Encoding],
    target: Capabilities,
    lowers: bool,
) -> Lowering:
    """Rewrite the graph of Gemma's assistant draft model so that one run drafts one token.

    `file` is that graph, and is changed in place. `table` is the main model's embedding graph, and
    `fit` lists the main model's tensors that the draft model reads. `encodings` describes each int8
    KV cache, by the name of the draft model's key input. `target` has the execution provider's
    capabilities.

    If `lowers` is true, return the graph's translation for the fused kernels, or the reason why
    that failed. Otherwise return `NOT_ASKED`.
    """
    hidden, cache_dtype = fit.hidden, fit.reads[0].tensor.activation_dtype
    editor, typed = Editor(file.model), Builder(file.model.graph, "draft/")
    graph = editor.graph
    declare_shapes(graph)
    inputs = {str(value.name): value for value in graph.inputs}
    outputs = {str(value.name): value for value in graph.outputs}
    graph.outputs.clear()
    own_dtype = dtype_of(inputs["hidden"])

    token = _add_input(graph, "token", 1, 1)
    row = copy_lookup(editor, file, table, token, inputs["embedding"])
    inputs["embedding"].replace_all_uses_with(row)
    graph.sort()
    lowering = _lower(file, token, outputs, fit) if lowers else NOT_ASKED
    state_dtype, uses = DTYPES[hidden.dtype].numpy(), inputs["hidden"].uses()
    inputs["hidden"].type = tensor_type(state_dtype)
    state = typed.cast(inputs["hidden"], own_dtype)
    for node, position in uses:
        node.replace_input_with(position, state)
    for node in [node for node in graph if node.op_type == "Attention"]:
        encoding = encodings.get(str(node.inputs[1] and node.inputs[1].name))
        editor.replace(node.outputs[0], _attend(typed, node, cache_dtype, encoding, target))
    for node in [node for node in graph if node.op_type == "TopK" and target.serial_top_k]:
        _select_by_rank(typed, node)

    best = _best_index(typed, outputs["scores"], target)
    if "candidates" in outputs:
        next_token = typed.op("Gather", outputs["candidates"], best, axis=0)
    else:
        next_token = typed.cast(best, np.int32)
    drafts = _pushed(typed, _add_input(graph, "drafts", 1, KEPT_DRAFTS), next_token, KEPT_DRAFTS)
    outputs["next_hidden"].name = "projected"
    next_hidden = typed.cast(outputs["next_hidden"], state_dtype)
    _add_output(graph, "next_token", next_token, (1, 1))
    _add_output(graph, "next_hidden", next_hidden, (1, 1, hidden.width))
    _add_output(graph, "next_drafts", drafts, (1, KEPT_DRAFTS))
    editor.tidy()
    if any(rule.condition == "a result that nothing reads" for rule in target.rules):
        unread = (node.outputs[0] for node in graph if node.op_type == "TopK")
        graph.outputs.extend([values for values in unread if not is_used(values)])
    pad_narrow_matrices(file, target)
    if target.joins_residual_norms:
        fusions.join_residual_norms(editor)
    if target.doubles_norms:
        fusions.double_norms(editor)
    editor.tidy()
    return lowering


def _lower(file: GraphFile, token: ir.Value, outputs: Mapping[str, ir.Value], fit: Fit) -> Lowering:
    """Translate the draft model's graph into a `StepProgram` for genloop's fused kernels.

    The result holds the program, or the reason why translation failed. The graph must already embed
    `token` with the target model's embedding table. `fit` lists the target model's tensors that the
    draft model reads.
    """
    graph, uses = file.model.graph, {}
    inputs = {str(value.name): value for value in graph.inputs}
    for read in fit.reads:
        tensor = read.tensor
        for node in inputs[f"{read.layer_type}.key"].consumers():
            heads = math.prod(dims(node.inputs[0]) or (0,)) // tensor.head_size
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
    tracer = make_tracer(file, uses)
    tracer.values[token] = Traced(tracer.add(Input(1, "id")), (1, 1), 0)
    width, position = fit.hidden.width, tracer.add(Input(1, "position"))
    tracer.values[inputs["hidden"]] = Traced(tracer.add(Input(width, "hidden")), (1, 1, width), 0)
    for read in fit.reads:
        turns = (np.asarray(read.rope.frequencies) / math.tau).astype(np.float32)
        rates = Weight("", 0, "float32", turns.shape, content=turns.tobytes().hex())
        angles = tracer.apply("multiply", position, tracer.add(Constant(len(turns), rates)))
        for part in ("cos", "sin"):
            unit = tracer.apply(f"{part}_of_turns", angles)
            scaled = tracer.apply("multiply", unit, tracer.number(read.rope.amplitude))
            tracer.values[inputs[f"{read.layer_type}.{part}"]] = Traced(scaled, turns.shape, 0)
    try:
        wanted = outputs["scores"], outputs["next_hidden"], outputs.get("candidates")
        return Lowering(trace_program(tracer, *wanted))
    except UnprovedError as reason:
        return Lowering(why_not=str(reason))


def _attend(
    graph: Builder, node: ir.Node, cache_dtype: str, encoding: Encoding | None, target: Capabilities
) -> ir.Value:
    """Rebuild a draft model's `Attention` node as MatMuls over the target model's KV cache.

    The new nodes attend for one token, in the float type `cache_dtype`. `encoding` is given if the
    cache is int8. The runtime computes the mask and feeds it as a graph input, since all the steps
    of one draft use the same mask.
    """
    query, keys, values, bias = (value for value in node.inputs if value is not None)
    dtype = DTYPES[cache_dtype].numpy()
    keys.type = values.type = bias.type = tensor_type(dtype)
    queries = graph.cast(query, dtype)
    if encoding:
        keys.type = values.type = tensor_type(np.int8)
        keys, values = graph.cast(keys, dtype), graph.cast(values, dtype)
        key_scales, value_scales = (graph.constant(x[:, None], dtype) for x in encoding.scales())
        queries = graph.op("Mul", _rotated(graph, queries, encoding.rotation), key_scales)
    scores = attention_scores(graph, queries, keys, target.transposed_matmul)
    shares = graph.op("Softmax", graph.op("Add", scores, bias), axis=-1)
    mixed = graph.op("MatMul", shares, values)
    if encoding:
        inverse = None if encoding.rotation is None else encoding.rotation.T
        mixed = _rotated(graph, graph.op("Mul", mixed, value_scales), inverse)
    return graph.cast(mixed, dtype_of(query))


def _rotated(graph: Builder, x: ir.Value, rotation: Floats | None) -> ir.Value:
    if rotation is None:
        return x
    return graph.op("MatMul", x, graph.constant(np.ascontiguousarray(rotation), dtype_of(x)))


def _best_index(graph: Builder, scores: ir.Value, target: Capabilities) -> ir.Value:
    """Add nodes that compute the argmax of `scores`.

    `scores` is shaped [1, 1, count], and the result is shaped [1, 1].
    """
    assert scores.shape is not None
    count, scores = int(scores.shape.numpy()[-1]), graph.cast(scores, np.float32)
    if target.candidates:  # Where TopK is quick, ArgMax is too: it takes a sixth of the time.
        best = graph.op("ArgMax", graph.reshape(scores, 1, count), axis=-1)
        best.type = tensor_type(np.int64)
        return best
    # Elsewhere one thread may search a whole row. So the scores are cut into many short rows.
    width = next(size for size in range(math.isqrt(count), 0, -1) if count % size == 0)
    rows = count // width
    bests, columns = graph.top_k(graph.reshape(scores, rows, width), [1])
    row = graph.top_k(graph.reshape(bests, 1, rows), [1])[1]
    starts = graph.constant(np.arange(0, count, width), np.int32)
    indices = graph.op("Add", graph.reshape(graph.cast(columns, np.int32), rows), starts)
    return graph.op("Gather", indices, row, axis=0)


def _select_by_rank(graph: Builder, node: ir.Node) -> None:
    """Replace a TopK node with pairwise comparisons, for a provider whose TopK uses one thread.

    Gemma's assistant draft model uses this TopK to pick the best 32 of 2,048 vocabulary clusters.
    Each score is ranked, in parallel, by counting the higher scores. Two equal scores leave a rank
    empty, and cluster 0 fills it. Ties are rare in float32, and cost at most a rejected draft.
    """
    scores, (chosen, *_) = node.inputs[0], numbers(node.inputs[1]) or [0]
    count = math.prod(dims(scores) or (0,))
    if not 0 < chosen <= count <= _MOST_RANKED:
        return
    is_below = graph.op("Less", graph.reshape(scores, count, 1), graph.reshape(scores, 1, count))
    # The reduced axes are kept. Without them, HIP reduces the wrong axis of a square matrix.
    ranks = graph.op("ReduceSum", graph.cast(is_below, np.float16), [1])
    places = graph.constant(np.arange(chosen)[:, None], np.int32)
    has_place = graph.op("Equal", graph.reshape(graph.cast(ranks, np.int32), 1, count), places)
    every_index = graph.constant([np.arange(count)], np.int32)
    indices = graph.op("Where", has_place, every_index, graph.constant(0, np.int32))
    best = graph.reshape(graph.op("ReduceMax", indices, [1]), chosen)
    node.outputs[1].replace_all_uses_with(best)


def _pushed(graph: Builder, drafts: ir.Value, token: ir.Value, count: int) -> ir.Value:
    """Add nodes that prepend `token` to the `count` tokens in `drafts`, dropping the oldest token.

    The nodes are a Gather and a Where, because a Concat would prevent graph capture.
    """
    places = np.arange(count)
    older = graph.op("Gather", drafts, graph.constant(np.maximum(places - 1, 0), np.int32), axis=1)
    return graph.op("Where", graph.constant([places == 0], np.bool_), token, older)


def _add_input(graph: ir.Graph, name: str, *shape: int) -> ir.Value:
    graph.inputs.append(value := ir.val(name, ir.DataType.INT32, shape))
    return value


def _add_output(graph: ir.Graph, name: str, value: ir.Value, shape: Sequence[int]) -> None:
    value.name, value.shape = name, ir.Shape(shape)
    graph.outputs.append(value)
