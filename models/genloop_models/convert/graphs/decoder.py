"""The decoder's graph."""

from functools import partial

import numpy as np

from genloop_models.checkpoint.safetensors import OWN_HEAD
from genloop_models.convert.graphs import embedding
from genloop_models.convert.graphs.attention import Attention
from genloop_models.convert.graphs.blocks import Blocks, Residual
from genloop_models.convert.graphs.experts import RoutedExperts
from genloop_models.convert.graphs.graph import BATCH, TOKENS
from genloop_models.convert.graphs.recurrent import build_recurrence
from genloop_models.convert.weights import Matrix
from genloop_models.families.architecture import Architecture
from genloop_models.graph.builder import Value
from genloop_models.graph.feedforward import activate
from genloop_models.package.assistant import HIDDEN_FACTOR


def build_decoder(graph: Blocks, model: Architecture) -> None:
    embeddings, per_layer = _inputs(graph, model)
    attention = Attention(graph, model)
    start = graph.cast(embeddings, graph.stream_dtype if model.branch_norms else graph.dtype)
    stream = Residual(graph, graph.scaled(start, 1 / graph.stream_scale), model.hidden_size)
    for index, layer in enumerate(model.layers):
        name = graph.scope = f"layers.{index}"
        mix = partial(build_recurrence, graph, model) if layer.recurrence else attention
        attended = mix(stream.norm(f"{name}.input_layernorm"), index)
        # The same name means the norm after attention in Gemma, and before the MLP in Llama.
        if model.branch_norms:
            stream.add(attended, f"{name}.post_attention_layernorm")
            fed = _feed_forward(graph, model, stream, index, f"{name}.pre_feedforward_layernorm")
            stream.add(fed, f"{name}.post_feedforward_layernorm", is_scaled=bool(model.experts))
        else:
            stream.add(attended)
            stream.add(
                _feed_forward(graph, model, stream, index, f"{name}.post_attention_layernorm")
            )
        if per_layer:
            _add_layer_input(graph, model, stream, name, per_layer[index])
        # This is asked for even if the stream's scales replace it, or it would be reported unused.
        scalar = graph.weights.source(f"{name}.layer_scalar", 1) if model.layer_scalars else None
        if graph.recipe.scaled_layers:
            stream.rescale(*graph.recipe.scaled_layers[index])
        elif scalar:
            stream.multiply(graph.floats(scalar, graph.stream_dtype, 1))
    graph.scope = "head"
    logits = _head(graph, model, stream)
    graph.output("logits", logits, [BATCH, TOKENS, model.vocab_size], first=True)


def _inputs(graph: Blocks, model: Architecture) -> tuple[Value, list[Value]]:
    """The embeddings, and each layer's own input if the model has those."""
    if model.placeholders:
        embeddings = graph.input("inputs_embeds", graph.dtype, [BATCH, TOKENS, model.hidden_size])
    else:
        ids = graph.input("input_ids", np.int64, [BATCH, TOKENS])
        embeddings = embedding.embed_tokens(graph, model, ids)
    if not model.per_layer_inputs:
        return embeddings, []
    if model.placeholders:
        shape = (BATCH, TOKENS, embedding.per_layer_width(model))
        joined = graph.input("per_layer_inputs", graph.dtype, shape)
    else:
        joined = embedding.embed_per_layer(graph, model, ids, embeddings)
    size, joined = model.per_layer_inputs.size, graph.cast(joined, graph.wide_dtype)
    # Not one Split: WebGPU allows a node only a few buffers.
    starts = range(0, embedding.per_layer_width(model), size)
    return embeddings, [graph.op("Slice", joined, [at], [at + size], [2]) for at in starts]


def _feed_forward(
    graph: Blocks, model: Architecture, stream: Residual, index: int, norm: str
) -> Value:
    name, width, size = f"layers.{index}", model.hidden_size, model.layers[index].mlp_size
    normed = stream.norm(norm)
    dense = graph.mlp(normed, f"{name}.mlp", width, size, model.activation, model.mlp_bias)
    if not model.experts:
        return dense
    normed = stream.norm(f"{name}.pre_feedforward_layernorm_2")
    routed = RoutedExperts(graph, model, name)(stream.total(), normed)
    dense, routed = (graph.cast(x, graph.stream_dtype) for x in (dense, routed))
    dense = graph.norm(dense, f"{name}.post_feedforward_layernorm_1", width, to_stream=True)
    routed = graph.norm(routed, f"{name}.post_feedforward_layernorm_2", width, to_stream=True)
    return graph.op("Add", dense, routed)


def _add_layer_input(
    graph: Blocks, model: Architecture, stream: Residual, name: str, layer_input: Value
) -> None:
    assert model.per_layer_inputs is not None
    width, size = model.hidden_size, model.per_layer_inputs.size
    # The gate reads the stream without a norm, so nothing bounds it, and it is in the wide type.
    stored = graph.weights.source(f"{name}.per_layer_input_gate.weight", size, width)
    weight = stored.times(graph.stream_scale)
    total = graph.cast(stream.total(), graph.wide_dtype)
    project = graph.matmul if graph.dtype == graph.wide_dtype else graph.float_matmul
    gate = activate(graph, project(total, weight), model.activation)
    gated = graph.op("Mul", gate, layer_input)
    branch = project(
        gated, graph.weights.source(f"{name}.per_layer_projection.weight", width, size)
    )
    stream.add(branch, f"{name}.post_per_layer_input_norm")


def head_matrix(graph: Blocks, model: Architecture) -> Matrix:
    if model.tied_head:
        return embedding.token_table(graph, model)
    return graph.weights.source(OWN_HEAD, model.vocab_size, model.hidden_size)


def _head(graph: Blocks, model: Architecture, stream: Residual) -> Value:
    matrix = head_matrix(graph, model)
    excess = embedding.table_scale(graph, model) if model.tied_head else 1
    cap = model.logit_cap or 1
    divisor = cap if graph.recipe.saves_launches else 1  # The norm's weight then divides by it.
    if (factor := 1 / (excess * divisor)) != 1:
        graph.notes[HIDDEN_FACTOR] = str(factor)
    logits = graph.matmul(stream.norm("norm", factor), matrix)
    if model.logit_cap is None:
        return logits
    return graph.scaled(graph.op("Tanh", graph.scaled(logits, divisor / cap)), cap)
