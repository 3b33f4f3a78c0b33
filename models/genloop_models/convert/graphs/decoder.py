"""Builds the ONNX graphs of the decoder and of the multi-token prediction head."""

from dataclasses import replace
from functools import partial

import numpy as np

from genloop_models.checkpoint.safetensors import LM_HEAD
from genloop_models.convert.graphs import embedding
from genloop_models.convert.graphs.attention import AttentionBuilder
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.experts import MoEBuilder
from genloop_models.convert.graphs.graph import BATCH, TOKENS
from genloop_models.convert.graphs.recurrent import build_recurrence
from genloop_models.convert.graphs.residual import ResidualBuilder
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.families.architecture import Architecture, DecoderLayer
from genloop_models.graph.builder import Value
from genloop_models.graph.layers import activate
from genloop_models.package.assistant import HIDDEN_FACTOR_KEY


def build_decoder(graph: TransformerBuilder, model: Architecture) -> None:
    embeddings, per_layer = _add_inputs(graph, model)
    attention = AttentionBuilder(graph, model)
    start = graph.cast(embeddings, graph.residual_dtype if model.sandwich_norms else graph.dtype)
    start = graph.scaled(start, 1 / graph.residual_scale)
    residual = ResidualBuilder(graph, start, model.hidden_size)
    for index, layer in enumerate(model.layers):
        name = graph.scope = f"layers.{index}"
        mix = partial(build_recurrence, graph, model) if layer.recurrence else attention
        attended = mix(residual.norm(f"{name}.input_layernorm"), index)
        # `post_attention_layernorm` follows attention in Gemma, but precedes the MLP in Llama.
        if model.sandwich_norms:
            residual.add(attended, f"{name}.post_attention_layernorm")
            fed = _feed_forward(graph, model, residual, index, f"{name}.pre_feedforward_layernorm")
            residual.add(fed, f"{name}.post_feedforward_layernorm", is_scaled=bool(model.experts))
        else:
            residual.add(attended)
            fed = _feed_forward(graph, model, residual, index, f"{name}.post_attention_layernorm")
            residual.add(fed)
        if per_layer:
            _add_layer_input(graph, model, residual, name, per_layer[index])
        residual.end_layer(index, model.has_layer_scalars)
    graph.scope = "head"
    logits = _build_lm_head(graph, model, residual)
    graph.output("logits", logits, [BATCH, TOKENS, model.vocab_size], first=True)


def _add_inputs(graph: TransformerBuilder, model: Architecture) -> tuple[Value, list[Value]]:
    """Add the decoder's inputs: token ids, or embeddings if the model is multimodal.

    Return the token embeddings, and a list of Gemma 4's per-layer embeddings, one for each layer.
    The list is empty for a model that has none.
    """
    if model.placeholder_ids:
        embeddings = graph.input("inputs_embeds", graph.dtype, [BATCH, TOKENS, model.hidden_size])
    else:
        ids = graph.input("input_ids", np.int64, [BATCH, TOKENS])
        embeddings = embedding.embed_tokens(graph, model, ids)
    if not model.per_layer_inputs:
        return embeddings, []
    if model.placeholder_ids:
        shape = (BATCH, TOKENS, embedding.per_layer_width(model))
        joined = graph.input("per_layer_inputs", graph.dtype, shape)
    else:
        joined = embedding.embed_per_layer(graph, model, ids, embeddings)
    size, joined = model.per_layer_inputs.size, graph.cast(joined, graph.wide_dtype)
    # Not one Split: WebGPU allows a node only a few buffers.
    starts = range(0, embedding.per_layer_width(model), size)
    return embeddings, [graph.op("Slice", joined, [at], [at + size], [2]) for at in starts]


def _feed_forward(
    graph: TransformerBuilder,
    model: Architecture,
    residual: ResidualBuilder,
    index: int,
    norm_name: str,
) -> Value:
    name, width, size = f"layers.{index}", model.hidden_size, model.layers[index].mlp_size
    normed = residual.norm(norm_name)
    dense = graph.mlp(normed, f"{name}.mlp", width, size, model.activation, model.mlp_bias)
    if not model.experts:
        return dense
    normed = residual.norm(f"{name}.pre_feedforward_layernorm_2")
    routed = MoEBuilder(graph, model, name)(residual.value(), normed)
    dense, routed = (graph.cast(x, graph.residual_dtype) for x in (dense, routed))
    dense = graph.norm(dense, f"{name}.post_feedforward_layernorm_1", width, scale_output=True)
    routed = graph.norm(routed, f"{name}.post_feedforward_layernorm_2", width, scale_output=True)
    return graph.op("Add", dense, routed)


def _add_layer_input(
    graph: TransformerBuilder,
    model: Architecture,
    residual: ResidualBuilder,
    name: str,
    layer_input: Value,
) -> None:
    assert model.per_layer_inputs is not None
    width, size = model.hidden_size, model.per_layer_inputs.size
    # The gate reads the residual with no norm, so nothing bounds it, and it needs the wide type.
    stored = graph.weight_file.declare_tensor(f"{name}.per_layer_input_gate.weight", size, width)
    weight = stored.times(graph.residual_scale)
    total = graph.cast(residual.value(), graph.wide_dtype)
    project = graph.matmul if graph.dtype == graph.wide_dtype else graph.float_matmul
    gate = activate(graph, project(total, weight), model.activation)
    gated = graph.op("Mul", gate, layer_input)
    up = graph.weight_file.declare_tensor(f"{name}.per_layer_projection.weight", width, size)
    residual.add(project(gated, up), f"{name}.post_per_layer_input_norm")


def _lm_head_matrix(graph: TransformerBuilder, model: Architecture) -> LazyMatrix:
    if model.tied_head:
        return embedding.token_table(graph, model)
    return graph.weight_file.declare_tensor(LM_HEAD, model.vocab_size, model.hidden_size)


def _build_lm_head(
    graph: TransformerBuilder, model: Architecture, residual: ResidualBuilder
) -> Value:
    matrix = _lm_head_matrix(graph, model)
    excess = embedding.folded_embedding_scale(graph, model) if model.tied_head else 1
    cap = model.logit_cap or 1
    # The final norm's weight takes over the division by the logit cap, which spares a kernel.
    divisor = cap if graph.recipe.saves_launches else 1
    if (factor := 1 / (excess * divisor)) != 1:
        graph.metadata[HIDDEN_FACTOR_KEY] = str(factor)
    logits = graph.matmul(residual.norm("norm", factor), matrix)
    if model.logit_cap is None:
        return logits
    return graph.scaled(graph.op("Tanh", graph.scaled(logits, divisor / cap)), cap)


def build_mtp(graph: TransformerBuilder, model: Architecture, layer: DecoderLayer) -> None:
    """Build the ONNX graph of a multi-token prediction (MTP) head.

    The head is one extra decoder layer that drafts tokens. Given a token and the hidden state from
    which that token was sampled, the head predicts the next token. The graph has the inputs and
    outputs that onnxruntime-genai expects, and shares the decoder's embedding table and LM head.
    """
    width, name = model.hidden_size, "mtp.layers.0"
    shape = BATCH, TOKENS, width
    ids = graph.input("input_ids", np.int64, [BATCH, TOKENS])
    token = embedding.embed_tokens(graph, model, ids)
    token = graph.norm(token, "mtp.pre_fc_norm_embedding", width)
    hidden = graph.input("hidden_states", graph.dtype, shape)
    hidden = graph.norm(hidden, "mtp.pre_fc_norm_hidden", width)
    joined = graph.linear(graph.op("Concat", token, hidden, axis=-1), 2 * width, {"mtp.fc": width})
    residual = ResidualBuilder(graph, joined, width)
    attention = AttentionBuilder(graph, replace(model, layers=(layer,)), prefix="mtp.")
    residual.add(attention(residual.norm(f"{name}.input_layernorm"), 0))
    normed = residual.norm(f"{name}.post_attention_layernorm")
    residual.add(graph.mlp(normed, f"{name}.mlp", width, layer.mlp_size, model.activation, False))
    final = residual.norm("mtp.norm")
    logits = graph.matmul(final, _lm_head_matrix(graph, model))
    graph.output("logits", logits, [BATCH, TOKENS, model.vocab_size], first=True)
    graph.output("hidden_states_out", final, shape)
