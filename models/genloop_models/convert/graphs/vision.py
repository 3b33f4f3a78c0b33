"""Builds Gemma 4's vision encoders, which turn patches into one embedding per image token.

Each patch has an (x, y) position. Padding patches have (-1, -1), and yield no embedding.
"""

import numpy as np

from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.graph import BATCH
from genloop_models.convert.graphs.residual import ResidualBuilder
from genloop_models.convert.matrix import LazyMatrix
from genloop_models.families.architecture import Architecture, PatchProjection, VisionTower
from genloop_models.graph.builder import Value
from genloop_models.graph.layers import activate

_PATCHES = "patches"
_LAYER_NORM_EPSILON = 1e-5


def build_vision(
    graph: TransformerBuilder, model: Architecture, encoder: VisionTower | PatchProjection
) -> None:
    pixels = graph.input("pixel_values", graph.dtype, [BATCH, _PATCHES, 3 * encoder.patch_size**2])
    positions = graph.input("pixel_position_ids", np.int64, [BATCH, _PATCHES, 2])
    is_placed = graph.op("GreaterOrEqual", positions, 0)
    places = graph.op("Where", is_placed, positions, 0)
    x, y = (graph.op("Gather", places, axis, axis=2) for axis in (0, 1))
    is_valid = graph.op("GreaterOrEqual", graph.op("Gather", positions, 0, axis=2), 0)
    if isinstance(encoder, VisionTower):
        rows = _VisionTowerBuilder(graph, encoder, x, y, is_valid).encode(pixels)
    else:
        projected = _project_patches(graph, encoder, pixels, x, y)
        rows = _select_rows(graph, projected, is_valid, encoder.hidden_size)
    outputs = {"embed_vision.embedding_projection": model.hidden_size}
    normed = graph.norm(rows, None, encoder.hidden_size)
    features = graph.linear(normed, encoder.hidden_size, outputs)
    graph.output("image_features", features, ["image_tokens", model.hidden_size])


def _select_rows(graph: TransformerBuilder, rows: Value, mask: Value, width: int) -> Value:
    flat = graph.op("Reshape", rows, [-1, width])
    return graph.op("Compress", flat, graph.op("Reshape", mask, [-1]), axis=0)


def _add_positions(graph: TransformerBuilder, x: Value, table: LazyMatrix, indices: Value) -> Value:
    """Add the position embeddings `table[indices]` to `x`. The sum is in float32."""
    stored = graph.float_initializer(table, graph.dtype, table.num_rows, table.num_columns)
    rows = graph.op("Gather", stored, indices, axis=0)
    return graph.op("Add", graph.cast(x, np.float32), graph.cast(rows, np.float32))


def _project_patches(
    graph: TransformerBuilder, encoder: PatchProjection, pixels: Value, column: Value, row: Value
) -> Value:
    name, width, values = "vision_embedder", encoder.hidden_size, 3 * encoder.patch_size**2

    def layer_norm(x: Value, norm: str, size: int) -> Value:
        affine = (graph.vector_initializer(f"{name}.{norm}.{p}", size) for p in ("weight", "bias"))
        x = graph.cast(x, np.float32)
        return graph.op("LayerNormalization", x, *affine, axis=-1, epsilon=_LAYER_NORM_EPSILON)

    # This is all in float32: one matmul per image costs little, and nothing bounds its range.
    declare = graph.weight_file.declare_tensor
    weight = declare(f"{name}.patch_dense.weight", width, values)
    hidden = graph.float_matmul(layer_norm(pixels, "patch_ln1", values), weight)
    hidden = graph.op("Add", hidden, graph.vector_initializer(f"{name}.patch_dense.bias", width))
    hidden = layer_norm(hidden, "patch_ln2", width)
    table = declare(f"{name}.pos_embedding", encoder.num_positions, 2, width)
    for axis, place in enumerate((column, row)):
        indices = graph.op("Add", graph.op("Mul", place, 2), axis)
        hidden = _add_positions(graph, hidden, table, indices)
    return layer_norm(hidden, "pos_norm", width)


class _VisionTowerBuilder:
    """Builds the ONNX nodes of a vision transformer.

    `x` and `y` are each patch's column and row. `is_valid` is false for padding patches.
    """

    def __init__(
        self, graph: TransformerBuilder, tower: VisionTower, x: Value, y: Value, is_valid: Value
    ) -> None:
        self._graph = graph
        self._tower = tower
        self._patch_x, self._patch_y = x, y
        self._is_valid = is_valid
        self._bias = self._padding_bias()
        self._rope = self._axial_rope()

    def encode(self, pixels: Value) -> Value:
        graph, tower, width = self._graph, self._tower, self._tower.hidden_size
        name, declare = "vision_tower.patch_embedder", graph.weight_file.declare_tensor
        centred = graph.op("Sub", graph.scaled(pixels, 2), graph.constant(1, graph.dtype))
        weight = declare(f"{name}.input_proj.weight", width, 3 * tower.patch_size**2)
        start, count = graph.float_matmul(centred, weight), tower.num_positions
        tables = declare(f"{name}.position_embedding_table", 2, count, width)
        for axis, place in enumerate((self._patch_x, self._patch_y)):
            start = _add_positions(graph, start, tables.slice_rows(axis * count, count), place)
        residual = ResidualBuilder(graph, start, width)
        for index in range(tower.num_layers):
            name = graph.scope = f"vision_tower.encoder.layers.{index}"
            attended = self._attend(residual.norm(f"{name}.input_layernorm"), f"{name}.self_attn")
            residual.add(attended, f"{name}.post_attention_layernorm")
            fed = self._mlp(residual.norm(f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
            residual.add(fed, f"{name}.post_feedforward_layernorm")
        graph.scope = "vision_tower.pooler"
        pooled = self._pool(residual.value())
        if not tower.standardized:
            return pooled
        centred = graph.op("Sub", pooled, graph.vector_initializer("vision_tower.std_bias", width))
        return graph.op("Mul", centred, graph.vector_initializer("vision_tower.std_scale", width))

    def _padding_bias(self) -> Value:
        """Return the attention mask that hides padding patches.

        The shape is [batch, 1, patches, patches]. The mask has a row for every query, because
        ONNX's `Attention` does not broadcast a mask over queries.
        """
        graph = self._graph
        fills = (graph.constant(x, graph.dtype) for x in (0, np.finfo(graph.dtype).min))
        row = graph.op("Unsqueeze", graph.op("Where", self._is_valid, *fills), [1, 2])
        # Expand gets the whole shape: the `hip` provider does not broadcast where that has a 1.
        batch, patches = graph.shape(self._patch_x, 0), graph.shape(self._patch_x, 1)
        shape = graph.op("Concat", batch, [1], patches, patches, axis=0)
        return graph.op("Expand", row, shape)

    def _axial_rope(self) -> tuple[Value, Value]:
        """Return the cosines and sines for 2D RoPE.

        Half of the channel pairs rotate by the patch's x position, and half by its y position.
        """
        graph = self._graph
        frequencies = graph.constant(self._tower.rope.frequencies, np.float32)
        places = self._patch_x, self._patch_y
        axes = (graph.op("Unsqueeze", graph.cast(v, np.float32), [2]) for v in places)
        angles = graph.op("Concat", *(graph.op("Mul", v, frequencies) for v in axes), axis=2)
        cos, sin = (graph.cast(graph.op(op, angles), graph.dtype) for op in ("Cos", "Sin"))
        return cos, sin

    def _linear(self, x: Value, name: str, in_features: int, out_features: int) -> Value:
        return self._graph.clipped_linear(x, name, in_features, out_features, self._tower.clipped)

    def _mlp(self, x: Value, name: str) -> Value:
        width, size = self._tower.hidden_size, self._tower.mlp_size
        gate, up = (self._linear(x, f"{name}.{p}_proj", width, size) for p in ("gate", "up"))
        inner = self._graph.op("Mul", activate(self._graph, gate, self._tower.activation), up)
        return self._linear(inner, f"{name}.down_proj", size, width)

    def _attend(self, x: Value, name: str) -> Value:
        graph, tower, head = self._graph, self._tower, self._tower.head_size
        # The model pairs channels within each half of a head, but RotaryEmbedding pairs the two
        # halves. Reordering Q and K alike bridges that, and leaves their dot products unchanged.
        order = np.arange(head).reshape(2, 2, -1).swapaxes(0, 1).ravel().tolist()

        def project(letter: str, heads: int) -> Value:
            y = self._linear(x, f"{name}.{letter}_proj", tower.hidden_size, heads * head)
            y = graph.op("Reshape", y, [0, 0, heads, head])
            if letter == "v":
                return graph.op("Reshape", graph.norm(y, None, head), [0, 0, heads * head])
            y = graph.op("Gather", graph.norm(y, f"{name}.{letter}_norm", head), order, axis=3)
            y = graph.op("Reshape", y, [0, 0, heads * head])
            return graph.op("RotaryEmbedding", y, *self._rope, num_heads=heads)

        qkv = project("q", tower.heads), project("k", tower.kv_heads), project("v", tower.kv_heads)
        if graph.recipe.has_attention_op:
            counts = {"q_num_heads": tower.heads, "kv_num_heads": tower.kv_heads}
            mixed = graph.op("Attention", *qkv, self._bias, scale=1.0, is_causal=0, **counts)
        else:
            mixed = self._unfused_attention(*qkv)
        return self._linear(mixed, f"{name}.o_proj", tower.heads * head, tower.hidden_size)

    def _unfused_attention(self, q: Value, k: Value, v: Value) -> Value:
        graph, tower = self._graph, self._tower

        def by_head(x: Value, heads: int, order: list[int]) -> Value:
            x = graph.op("Reshape", x, [0, 0, heads, tower.head_size])
            if heads < tower.heads:
                shared = [index * heads // tower.heads for index in range(tower.heads)]
                x = graph.op("Gather", x, shared, axis=2)
            return graph.op("Transpose", x, perm=order)

        rows, columns = [0, 2, 1, 3], [0, 2, 3, 1]
        queries, keys = by_head(q, tower.heads, rows), by_head(k, tower.kv_heads, columns)
        scores = graph.op("Add", graph.op("MatMul", queries, keys), self._bias)
        probs = graph.op("Softmax", scores, axis=-1)
        mixed = graph.op("MatMul", probs, by_head(v, tower.kv_heads, rows))
        mixed = graph.op("Transpose", mixed, perm=rows)
        return graph.op("Reshape", mixed, [0, 0, tower.heads * tower.head_size])

    def _pool(self, hidden: Value) -> Value:
        """Average-pool each square of patches into one token, with the tokens in row-major order.

        The result is multiplied by the square root of the hidden size.
        """
        graph, side, width = self._graph, self._tower.pooling_size, self._tower.hidden_size
        column, row = graph.op("Div", self._patch_x, side), graph.op("Div", self._patch_y, side)
        columns = graph.op("Add", graph.op("ReduceMax", column, [1], keepdims=1), 1)
        square = graph.op("Add", graph.op("Mul", row, columns), column)
        square = graph.op("Unsqueeze", graph.op("Where", self._is_valid, square, -1), [1])
        patches = graph.op("Gather", graph.shape(hidden), 1, axis=0)
        squares = graph.op("Range", 0, graph.op("Div", patches, side**2), 1)
        member = graph.op("Equal", graph.op("Unsqueeze", squares, [0, 2]), square)
        sums = graph.op("MatMul", graph.cast(member, np.float32), hidden)
        last = graph.op("ReduceMax", square, [2], keepdims=0)
        filled = graph.op("GreaterOrEqual", last, squares)
        return graph.scaled(_select_rows(graph, sums, filled, width), width**0.5 / side**2)
