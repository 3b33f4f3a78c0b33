"""Builds the ONNX graph of a Gemma 4 assistant, which is a draft model for speculative decoding.

package/assistant.py describes the graph's inputs and outputs.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from genloop_models.checkpoint.safetensors import (
    FLOAT_FORM,
    LM_HEAD,
    TOKEN_ORDERING,
    TOKEN_TABLE,
    Checkpoint,
    Floats,
    StorageForm,
)
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.residual import ResidualBuilder
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.errors import ModelError
from genloop_models.families.architecture import Architecture, DecoderLayer
from genloop_models.families.assistant import AssistantArchitecture, CentroidHead, layer_type
from genloop_models.families.quantization import GROUP_SIZE
from genloop_models.graph.builder import Value
from genloop_models.package import assistant as stored


def build_assistant(
    assistant: AssistantArchitecture, recipe: Recipe, forms: Mapping[str, StorageForm] | None = None
) -> tuple[ir.Model, WeightFile]:
    """Build the ONNX graph of Gemma 4's assistant draft model.

    Return the graph and the layout of its weight file. `recipe` holds the conversion settings. For
    a GGUF file, `forms` gives each matrix's storage format.
    """
    model, width = assistant.model, assistant.model.hidden_size
    weights = WeightFile(recipe.on_grid, forms)
    graph = TransformerBuilder("assistant", weights, recipe.for_model(model), model.norm_epsilon)
    graph.metadata[stored.VERSION_KEY] = str(stored.VERSION)
    residual = _start_residual(graph, assistant)
    by_type = assistant.layers_by_type
    inputs = {kind: _cache_inputs(graph, kind, layer) for kind, layer in by_type.items()}
    for index, layer in enumerate(model.layers):
        name = graph.scope = f"layers.{index}"
        normed = residual.norm(f"{name}.input_layernorm")
        attended = _attend(graph, model, layer, normed, inputs[layer_type(layer)])
        residual.add(attended, f"{name}.post_attention_layernorm")
        normed = residual.norm(f"{name}.pre_feedforward_layernorm")
        fed = graph.mlp(normed, f"{name}.mlp", width, layer.mlp_size, model.activation, bias=False)
        residual.add(fed, f"{name}.post_feedforward_layernorm")
        residual.end_layer(index, has_scalar=True)
    graph.scope = "head"
    _build_heads(graph, assistant, residual.norm("norm"))
    return graph.to_model(), graph.weight_file


def _start_residual(graph: TransformerBuilder, assistant: AssistantArchitecture) -> ResidualBuilder:
    """Add the draft model's two main inputs, and project them to start its residual stream.

    Both inputs come from the target model: a token's `embedding`, and the `hidden` state from which
    that token was sampled. The stream starts as `pre_projection @ concat(embedding, hidden)`.
    """
    # GPU graph capture cannot record a Concat node. Instead, each input is multiplied by its own
    # half of the matrix, and the two products are added.
    width, size = assistant.target_hidden_size, assistant.model.hidden_size
    whole = graph.weight_file.declare_tensor("pre_projection.weight", size, 2 * width)
    if whole.form and width % GROUP_SIZE:  # A quantisation block would span the two halves.
        whole = replace(whole, form=FLOAT_FORM, components=())

    def project(name: str, side: int, factor: float) -> Value:
        def cut(both: LazyMatrix) -> LazyMatrix:
            def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
                return np.ascontiguousarray(np.hsplit(both.read(checkpoint, start, stop), 2)[side])

            columns = both.num_columns // 2
            return replace(both, name=f"{both.name}.{name}", num_columns=columns, read=read)

        half = whole.rearranged(cut)
        x, factor = graph.input(name, graph.dtype, [1, 1, width]), factor / graph.residual_scale
        # Folding the factor into a quantised matrix would add rounding error to its scales.
        if half.on_grid and width % GROUP_SIZE == 0:
            return graph.matmul(graph.scaled(x, factor), half)
        return graph.matmul(x, half.times(factor))

    # Gemma multiplies its embeddings by the square root of their width.
    start = graph.cast(project("embedding", 0, width**0.5), graph.residual_dtype)
    residual = ResidualBuilder(graph, start, size)
    residual.add(project("hidden", 1, 1))
    return residual


def _cache_inputs(graph: TransformerBuilder, kind: str, layer: DecoderLayer) -> list[Value]:
    rows, angles = f"{kind}_rows", (1, 1, layer.head_size // 2)
    cache = 1, layer.kv_heads, rows, layer.head_size
    shapes = {"cos": angles, "sin": angles, "key": cache, "value": cache, "bias": (1, 1, 1, rows)}
    return [graph.input(f"{kind}.{part}", graph.dtype, shape) for part, shape in shapes.items()]


def _attend(
    graph: TransformerBuilder,
    model: Architecture,
    layer: DecoderLayer,
    x: Value,
    cache_inputs: list[Value],
) -> Value:
    name, size, (cos, sin, *cache) = f"{graph.scope}.self_attn", layer.head_size, cache_inputs
    width = model.heads * size
    query = graph.linear(x, model.hidden_size, {f"{name}.q_proj": width}, model.qkv_bias)
    query = graph.norm(graph.reshape(query, 1, 1, model.heads, size), f"{name}.q_norm", size)
    query = graph.reshape(query, 1, 1, width)
    query = graph.op("RotaryEmbedding", query, cos, sin, num_heads=model.heads)
    # The query heads of one KV head stand where several tokens would, so nothing is transposed.
    query = graph.reshape(query, 1, layer.kv_heads, model.heads // layer.kv_heads, size)
    mixed = graph.reshape(graph.op("Attention", query, *cache, scale=1.0), 1, 1, width)
    return graph.linear(mixed, width, {f"{name}.o_proj": model.hidden_size}, model.output_bias)


def _build_heads(
    graph: TransformerBuilder, assistant: AssistantArchitecture, hidden: Value
) -> None:
    model, width = assistant.model, assistant.model.hidden_size
    name = TOKEN_TABLE if model.tied_head else LM_HEAD
    table = graph.weight_file.declare_tensor(name, model.vocab_size, width)
    if assistant.centroids:
        _score_by_centroids(graph, assistant.centroids, hidden, table)
    else:
        graph.output("scores", graph.matmul(hidden, table), [1, 1, model.vocab_size])
    size = assistant.target_hidden_size
    projection = graph.weight_file.declare_tensor("post_projection.weight", size, width)
    graph.output("next_hidden", graph.matmul(hidden, projection), [1, 1, size])


def _score_by_centroids(
    graph: TransformerBuilder, centroids: CentroidHead, hidden: Value, lm_head: LazyMatrix
) -> None:
    """Build an LM head that computes logits for only a few clusters of the vocabulary.

    The head picks the clusters whose centroids best match the hidden state. The graph outputs those
    clusters' token ids as `candidates`, and the tokens' logits as `scores`.
    """
    clusters = centroids.num_centroids
    each, width = lm_head.num_rows // clusters, lm_head.num_columns
    count = centroids.top_k * each
    means = graph.weight_file.declare_tensor("masked_embedding.centroids.weight", clusters, width)
    # In 16 bits, neighbours among thousands of centroids would often tie.
    closeness = graph.float_matmul(graph.cast(hidden, np.float32), means)
    chosen = graph.top_k(graph.reshape(closeness, clusters), [centroids.top_k])[1]
    ordering = _token_ordering(graph, lm_head.num_rows)
    groups = graph.float_initializer(ordering, np.int32, clusters, each)
    tokens = graph.op("Gather", groups, chosen, axis=0)
    rows = graph.reshape(graph.lookup(tokens, lm_head), count, width)
    scores = graph.op("MatMul", rows, graph.reshape(graph.cast(hidden, graph.dtype), width, 1))
    graph.output("scores", graph.reshape(scores, 1, 1, count), [1, 1, count])
    graph.output("candidates", graph.reshape(tokens, count), [count])


def _token_ordering(graph: TransformerBuilder, vocab_size: int) -> LazyMatrix:
    """Return the vocabulary's token ids, sorted by cluster, as a lazy matrix of one row.

    Gemma 4's draft model splits the vocabulary into clusters of equal size, so that it can compute
    logits for just a few of them. If the checkpoint lists an id outside the vocabulary, reading the
    matrix raises ModelError.
    """
    ordering = graph.weight_file.declare_tensor(TOKEN_ORDERING, vocab_size)

    def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
        tokens = ordering.read(checkpoint, start, stop)
        if not 0 <= tokens.min() <= tokens.max() < vocab_size:
            raise ModelError(
                f"The checkpoint's {TOKEN_ORDERING} names tokens outside its vocabulary of "
                f"{vocab_size:,}. Download it again."
            )
        return tokens

    return replace(ordering, read=read)
