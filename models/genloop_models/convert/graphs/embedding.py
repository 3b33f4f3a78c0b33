"""Builds the token embedding lookup, and the ONNX graph that merges in image and audio features."""

import numpy as np

from genloop_models.checkpoint.safetensors import TOKEN_TABLE
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.graph import BATCH, TOKENS
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.families.architecture import Architecture
from genloop_models.graph.builder import Value
from genloop_models.package.assistant import TABLE_FACTOR_KEY
from genloop_models.package.media import FEATURE_INPUTS


def folded_embedding_scale(graph: TransformerBuilder, model: Architecture) -> float:
    """Return the factor by which the converter pre-multiplies the embedding table, or 1 if none.

    Gemma multiplies each embedding by `sqrt(hidden_size)`. On a provider with slow kernel launches,
    the converter scales the stored table instead, which saves a Mul node.
    """
    # Multiplying a table that is already quantised would round its quantisation scales again.
    is_folded = graph.recipe.saves_launches and TOKEN_TABLE not in graph.recipe.on_grid
    return model.embedding_scale if is_folded else 1


def token_table(graph: TransformerBuilder, model: Architecture) -> LazyMatrix:
    stored = graph.weight_file.declare_tensor(TOKEN_TABLE, model.vocab_size, model.hidden_size)
    return stored.times(folded_embedding_scale(graph, model))


def embed_tokens(graph: TransformerBuilder, model: Architecture, ids: Value) -> Value:
    rows = graph.lookup(ids, token_table(graph, model), model.tied_head)
    if (factor := folded_embedding_scale(graph, model)) != 1:
        graph.metadata[TABLE_FACTOR_KEY] = str(factor)
    if model.embedding_scale == folded_embedding_scale(graph, model):
        return rows
    # The scale is a vector. onnxruntime would fold a scalar into the per-layer projection that
    # follows, and in float16 on the CPU its optimiser then crashes the process.
    scale = np.full(model.hidden_size, model.embedding_scale)
    return graph.op("Mul", rows, graph.constant(scale, graph.dtype))


def per_layer_width(model: Architecture) -> int:
    return len(model.layers) * model.per_layer_inputs.size if model.per_layer_inputs else 0


def embed_per_layer(
    graph: TransformerBuilder, model: Architecture, ids: Value, embeddings: Value
) -> Value:
    """Build Gemma 4's per-layer embeddings: an extra input vector for each decoder layer.

    Each vector combines a lookup in a second embedding table with a projection of the token's main
    embedding. The result has the vectors of all the layers, concatenated.
    """
    assert model.per_layer_inputs is not None
    size, width = model.per_layer_inputs.size, per_layer_width(model)
    vocab_size = model.per_layer_inputs.vocab_size
    table = graph.weight_file.declare_tensor("embed_tokens_per_layer.weight", vocab_size, width)
    looked_up = graph.scaled(graph.lookup(ids, table), size**0.5)
    x = graph.linear(embeddings, model.hidden_size, {"per_layer_model_projection": width})
    x = graph.scaled(x, model.hidden_size**-0.5)
    x = graph.op("Reshape", x, [0, 0, len(model.layers), size])
    x = graph.op("Reshape", graph.norm(x, "per_layer_projection_norm", size), [0, 0, width])
    return graph.scaled(graph.op("Add", x, looked_up), 0.5**0.5)


def build_embedding(graph: TransformerBuilder, model: Architecture) -> None:
    """Build the ONNX graph that embeds a multimodal model's tokens.

    Each image or audio placeholder token gets one row of the encoder's output as its embedding.
    """
    ids = text_ids = graph.input("input_ids", np.int64, [BATCH, TOKENS])
    masks = {kind: graph.op("Equal", ids, id_) for kind, id_ in model.placeholder_ids.items()}
    for kind, is_placeholder in masks.items():
        # A placeholder's embedding is replaced below, so looking it up is harmless if the table has
        # that row.
        is_harmless = not model.per_layer_inputs and model.placeholder_ids[kind] < model.vocab_size
        if not (is_harmless and graph.recipe.saves_launches):
            text_ids = graph.op("Where", is_placeholder, model.pad_token_id, text_ids)
    embeddings = embed_tokens(graph, model, text_ids)
    for kind, is_placeholder in masks.items():
        shape = f"{kind}_tokens", model.hidden_size
        features = graph.input(FEATURE_INPUTS[kind], graph.dtype, shape)
        embeddings = _merge_features(graph, embeddings, features, is_placeholder, model.hidden_size)

    graph.output("inputs_embeds", embeddings, [BATCH, TOKENS, model.hidden_size])
    if model.per_layer_inputs:
        per_layer = embed_per_layer(graph, model, text_ids, embeddings)
        graph.output("per_layer_inputs", per_layer, [BATCH, TOKENS, per_layer_width(model)])


def _merge_features(
    graph: TransformerBuilder, embeddings: Value, features: Value, is_placeholder: Value, width: int
) -> Value:
    # Placeholders are numbered from 1 through the whole batch. Row 0 is padding for other tokens.
    flat = graph.op("Reshape", graph.cast(is_placeholder, np.int64), [-1])
    numbers = graph.op("Reshape", graph.op("CumSum", flat, 0), graph.shape(is_placeholder))
    padding = graph.constant(np.zeros((1, width)), graph.dtype)
    rows = graph.op("Concat", padding, features, axis=0)
    # The model may itself produce a placeholder, for which there are no features.
    filled = graph.op("And", is_placeholder, graph.op("Less", numbers, graph.shape(rows, 0)))
    found = graph.op("Gather", rows, graph.op("Where", filled, numbers, 0), axis=0)
    return graph.op("Where", graph.op("Unsqueeze", filled, [2]), found, embeddings)
