"""A multi-token prediction (MTP) head: one more decoder layer, which drafts for its model.

Given a token and the hidden state from which that was chosen, it predicts the token after. Its
graph has the inputs and outputs of onnxruntime-genai's, and reads the model's own table and head.
"""

from dataclasses import replace

import numpy as np

from genloop_models.convert.graphs import embedding
from genloop_models.convert.graphs.attention import Attention
from genloop_models.convert.graphs.blocks import Blocks, Residual
from genloop_models.convert.graphs.decoder import head_matrix
from genloop_models.convert.graphs.graph import BATCH, TOKENS
from genloop_models.families.architecture import Architecture, Layer


def build_mtp(graph: Blocks, model: Architecture, layer: Layer) -> None:
    width, name = model.hidden_size, "mtp.layers.0"
    shape = BATCH, TOKENS, width
    ids = graph.input("input_ids", np.int64, [BATCH, TOKENS])
    token = graph.norm(
        embedding.embed_tokens(graph, model, ids), "mtp.pre_fc_norm_embedding", width
    )
    hidden = graph.norm(
        graph.input("hidden_states", graph.dtype, shape), "mtp.pre_fc_norm_hidden", width
    )
    joined = graph.linear(graph.op("Concat", token, hidden, axis=-1), 2 * width, {"mtp.fc": width})
    stream = Residual(graph, joined, width)
    attention = Attention(graph, replace(model, layers=(layer,)), prefix="mtp.")
    stream.add(attention(stream.norm(f"{name}.input_layernorm"), 0))
    normed = stream.norm(f"{name}.post_attention_layernorm")
    stream.add(graph.mlp(normed, f"{name}.mlp", width, layer.mlp_size, model.activation, False))
    final = stream.norm("mtp.norm")
    logits = graph.matmul(final, head_matrix(graph, model))
    graph.output("logits", logits, [BATCH, TOKENS, model.vocab_size], first=True)
    graph.output("hidden_states_out", final, shape)
