"""Converting a Gemma 4 assistant. package/assistant.py describes the result."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop_models import files
from genloop_models.checkpoint.exported_weights import ExportedWeights
from genloop_models.checkpoint.form import FLOATS, Form
from genloop_models.checkpoint.safetensors import (
    OWN_HEAD,
    TOKEN_ORDERING,
    TOKEN_TABLE,
    Checkpoint,
    Floats,
)
from genloop_models.convert.graphs.blocks import Blocks, Residual
from genloop_models.convert.graphs.residual import with_stream_scales, without_scalars
from genloop_models.convert.quantize.grid import with_grid
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import Matrix, WeightFile
from genloop_models.errors import ModelError
from genloop_models.families.architecture import Architecture, Layer
from genloop_models.families.assistant import Assistant, Centroids, describe_assistant, layer_type
from genloop_models.families.quantization import GROUP
from genloop_models.graph.builder import Value
from genloop_models.package import assistant as stored


def start_assistant(
    source: Path, checkpoint: Checkpoint, output: Path, recipe: Recipe
) -> tuple[WeightFile, Checkpoint]:
    """As `start_package`. `source` is the folder of its config.json."""
    assistant = describe_assistant(files.read_json(source, "config.json"))
    if isinstance(checkpoint, ExportedWeights) or checkpoint.differs(OWN_HEAD, TOKEN_TABLE):
        assistant = replace(assistant, model=replace(assistant.model, tied_head=False))
    recipe = with_stream_scales(with_grid(recipe, checkpoint), assistant.model, checkpoint)
    if not recipe.scaled_layers:  # A draft step is so short that every kernel counts.
        recipe = without_scalars(recipe, assistant.model, checkpoint)
    graph, weights = build_assistant(assistant, recipe, checkpoint.forms)
    checkpoint.check(weights.needed)
    shutil.copyfile(files.package_file(source, "config.json"), output / "config.json")
    (output / stored.GRAPH).write_bytes(ir.to_proto(graph).SerializeToString())
    return weights, checkpoint


def build_assistant(
    assistant: Assistant, recipe: Recipe, forms: Mapping[str, Form] | None = None
) -> tuple[ir.Model, WeightFile]:
    """The graph, and the layout of its weight file."""
    model, width = assistant.model, assistant.model.hidden_size
    weights = WeightFile(recipe.on_grid, forms)
    graph = Blocks("assistant", weights, recipe.for_model(model), model.norm_epsilon)
    graph.notes[stored.VERSION_KEY] = str(stored.VERSION)
    stream = _start_stream(graph, assistant)
    inputs = {
        kind: _cache_inputs(graph, kind, layer) for kind, layer in assistant.layer_types.items()
    }
    for index, layer in enumerate(model.layers):
        name = graph.scope = f"layers.{index}"
        normed = stream.norm(f"{name}.input_layernorm")
        attended = _attend(graph, model, layer, normed, inputs[layer_type(layer)])
        stream.add(attended, f"{name}.post_attention_layernorm")
        normed = stream.norm(f"{name}.pre_feedforward_layernorm")
        fed = graph.mlp(normed, f"{name}.mlp", width, layer.mlp_size, model.activation, bias=False)
        stream.add(fed, f"{name}.post_feedforward_layernorm")
        scalar = graph.weights.source(f"{name}.layer_scalar", 1)
        if graph.recipe.scaled_layers:
            stream.rescale(*graph.recipe.scaled_layers[index])
        else:
            stream.multiply(graph.floats(scalar, graph.stream_dtype, 1))
    graph.scope = "head"
    _head(graph, assistant, stream.norm("norm"))
    return graph.model(), graph.weights


def _start_stream(graph: Blocks, assistant: Assistant) -> Residual:
    """`pre_projection` of the embedding and the hidden state, side by side.

    Each is multiplied by its half of the matrix, since a Concat cannot be captured.
    """
    width, size = assistant.target_width, assistant.model.hidden_size
    whole = graph.weights.source("pre_projection.weight", size, 2 * width)
    if whole.form and width % GROUP:  # A block lies across the halves.
        whole = replace(whole, form=FLOATS, planes=())

    def project(name: str, side: int, factor: float) -> Value:
        def cut(both: Matrix) -> Matrix:
            def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
                return np.ascontiguousarray(np.hsplit(both.read(checkpoint, start, stop), 2)[side])

            return replace(both, name=f"{both.name}.{name}", columns=both.columns // 2, read=read)

        half = whole.rearranged(cut)
        x, factor = graph.input(name, graph.dtype, [1, 1, width]), factor / graph.stream_scale
        if half.on_grid and width % GROUP == 0:  # The factor would round its scales again.
            return graph.matmul(graph.scaled(x, factor), half)
        return graph.matmul(x, half.times(factor))

    # Gemma multiplies its embeddings by the square root of their width.
    start = graph.cast(project("embedding", 0, width**0.5), graph.stream_dtype)
    stream = Residual(graph, start, size)
    stream.add(project("hidden", 1, 1))
    return stream


def _cache_inputs(graph: Blocks, kind: str, layer: Layer) -> list[Value]:
    rows, angles = f"{kind}_rows", (1, 1, layer.head_size // 2)
    cache = 1, layer.kv_heads, rows, layer.head_size
    shapes = {"cos": angles, "sin": angles, "key": cache, "value": cache, "bias": (1, 1, 1, rows)}
    return [graph.input(f"{kind}.{part}", graph.dtype, shape) for part, shape in shapes.items()]


def _attend(
    graph: Blocks, model: Architecture, layer: Layer, x: Value, inputs: list[Value]
) -> Value:
    name, size, (cos, sin, *cache) = f"{graph.scope}.self_attn", layer.head_size, inputs
    width = model.heads * size
    query = graph.linear(x, model.hidden_size, {f"{name}.q_proj": width}, model.qkv_bias)
    query = graph.norm(graph.reshape(query, 1, 1, model.heads, size), f"{name}.q_norm", size)
    query = graph.reshape(query, 1, 1, width)
    query = graph.op("RotaryEmbedding", query, cos, sin, num_heads=model.heads)
    # The query heads of one KV head stand where several tokens would, so nothing is transposed.
    query = graph.reshape(query, 1, layer.kv_heads, model.heads // layer.kv_heads, size)
    mixed = graph.reshape(graph.op("Attention", query, *cache, scale=1.0), 1, 1, width)
    return graph.linear(mixed, width, {f"{name}.o_proj": model.hidden_size}, model.output_bias)


def _head(graph: Blocks, assistant: Assistant, normed: Value) -> None:
    model, width = assistant.model, assistant.model.hidden_size
    name = TOKEN_TABLE if model.tied_head else OWN_HEAD
    table = graph.weights.source(name, model.vocab_size, width)
    if assistant.centroids:
        _score_candidates(graph, assistant.centroids, normed, table)
    else:
        graph.output("scores", graph.matmul(normed, table), [1, 1, model.vocab_size])
    projection = graph.weights.source("post_projection.weight", assistant.target_width, width)
    graph.output("next_hidden", graph.matmul(normed, projection), [1, 1, assistant.target_width])


def _score_candidates(graph: Blocks, centroids: Centroids, normed: Value, table: Matrix) -> None:
    """Score only the tokens of the best centroids."""
    each, width = table.rows // centroids.count, table.columns
    count = centroids.chosen * each
    means = graph.weights.source("masked_embedding.centroids.weight", centroids.count, width)
    # In 16 bits, neighbours among thousands of centroids would often tie.
    closeness = graph.float_matmul(graph.cast(normed, np.float32), means)
    chosen = graph.top_k(graph.reshape(closeness, centroids.count), [centroids.chosen])[1]
    groups = graph.floats(_token_ordering(graph, table.rows), np.int32, centroids.count, each)
    candidates = graph.op("Gather", groups, chosen, axis=0)
    rows = graph.reshape(graph.lookup(candidates, table), count, width)
    scores = graph.op("MatMul", rows, graph.reshape(graph.cast(normed, graph.dtype), width, 1))
    graph.output("scores", graph.reshape(scores, 1, 1, count), [1, 1, count])
    graph.output("candidates", graph.reshape(candidates, count), [count])


def _token_ordering(graph: Blocks, vocab_size: int) -> Matrix:
    ordering = graph.weights.source(TOKEN_ORDERING, vocab_size)

    def read(checkpoint: Checkpoint, start: int, stop: int) -> Floats:
        tokens = ordering.read(checkpoint, start, stop)
        if not 0 <= tokens.min() <= tokens.max() < vocab_size:
            raise ModelError(
                f"The checkpoint's {TOKEN_ORDERING} names tokens outside its vocabulary of "
                f"{vocab_size:,}. Download it again."
            )
        return tokens

    return replace(ordering, read=read)
