"""Merges the per-head norms and RoPE of Q, K and V, to save kernel launches.

Models such as Gemma 4 normalise each head of Q, K and V. Such a layer launches eight kernels: three
Slices of the QKV projection, three norms and two RoPE nodes. The rewrite leaves one norm, one Mul
by the norm weights, and one RoPE node. GroupQueryAttention takes the result as packed QKV.
"""

import onnx_ir as ir

from genloop_models.graph.patterns import (
    DTYPE_NAMES,
    DTYPES,
    GQA,
    GQA_PAST_KEYS,
    attribute,
    constant_list,
    dims,
    input_of,
    is_weight,
    last_axis_slice,
    last_dim,
    match_producer,
    operator,
)
from genloop_models.planning.rewrite.editor import Editor
from genloop_models.planning.rewrite.speed.prologue import (
    RopeInputs,
    match_head_norm,
    read_rope_inputs,
)

_Tables = dict[tuple[RopeInputs, int, int], list[ir.Value]]


def merge_qkv_norm_rope(editor: Editor) -> int:
    """Normalise and rotate each layer's packed QKV in one go, and return how many layers changed.

    This applies to models that normalise V as well as Q and K, such as Gemma 4. V passes through
    RoPE with an angle of zero, which leaves it unchanged.
    """
    tables: _Tables = {}
    return sum(_merge_layer(editor, n, tables) for n in list(editor.graph) if operator(n) == GQA)


def _merge_layer(editor: Editor, node: ir.Node, tables: _Tables) -> bool:
    size = last_dim(input_of(node, GQA_PAST_KEYS))
    heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    # Q, K and V cannot be packed if another node, such as a KV-shared layer, also reads one.
    if size <= 0 or any(value is None or len(value.uses()) > 1 for value in node.inputs[:3]):
        return False
    rotations = [match_producer(value, "RotaryEmbedding") for value in node.inputs[:2]]
    angles, key_angles = (read_rope_inputs(rotation, size) for rotation in rotations)
    normed = (*(input_of(rotation, 0) for rotation in rotations), node.inputs[2])
    norms = [norm for value in normed if (norm := match_head_norm(value, size))]
    if not angles or angles != key_angles or angles.positions or len(norms) < 3:
        return False
    parts = [part for norm in norms if (part := _match_last_axis_slice(norm.source))]
    if len(parts) < 3 or len({x for x, _ in parts}) > 1 or len({n.epsilon for n in norms}) > 1:
        return False
    projected, dtype = parts[0][0], DTYPE_NAMES[ir.DataType(norms[0].weight.dtype or 0)]
    width = last_dim(projected)
    if width % size or any(kept.start % size for _, kept in parts):
        return False

    count = heads + 2 * kv_heads
    x = editor.reshape(projected, 0, 0, width // size, size)
    order = [column // size for _, kept in parts for column in kept[::size]]
    if order != list(range(width // size)):  # For example, V may reuse K's projection.
        x = editor.op("Gather", x, editor.constant(order), axis=2)
    ones = editor.constant([1] * size, dtype)
    x = editor.op("SimplifiedLayerNormalization", x, ones, axis=-1, epsilon=norms[0].epsilon)
    repeats = zip(norms, (heads, kv_heads, kv_heads), strict=True)
    weights = editor.op("Concat", *(norm.weight for norm, n in repeats for _ in range(n)), axis=0)
    x = editor.op("Mul", x, editor.reshape(weights, count, size))
    if (key := (angles, heads, kv_heads)) not in tables:
        is_rotated = [[True]] * (heads + kv_heads) + [[False]] * kv_heads
        # Recomputing the angles takes two fewer kernel launches than tiling the existing ones.
        by_head = _compute_angles_per_head(editor, angles, is_rotated, dtype)
        tables[key] = [
            _heads_as_tokens(editor, rows, count, size // 2)
            for rows in by_head or _repeat_angles_per_head(editor, angles, is_rotated, dtype)
        ]
    # Each head is rotated as if it were a token of its own.
    x = _heads_as_tokens(editor, x, count, size)
    x = editor.op("RotaryEmbedding", x, *tables[key], num_heads=1, interleaved=angles.interleaved)
    for position, value in enumerate((editor.reshape(x, 0, -1, count * size), None, None)):
        node.replace_input_with(position, value)
    return True


def _repeat_angles_per_head(
    editor: Editor, angles: RopeInputs, is_rotated: list[list[bool]], dtype: str
) -> list[ir.Value]:
    """Add nodes that copy RoPE's cosines and sines for each head of a packed QKV tensor.

    Return [cosines, sines], each shaped [batch, tokens, heads, head_size / 2]. `is_rotated` has one
    flag per head. It is false for V's heads, which get cos = 1 and sin = 0 to leave them unrotated.
    """
    is_turned, axis = editor.constant(is_rotated, "bool"), editor.constant([2])
    return [
        editor.op("Where", is_turned, editor.op("Unsqueeze", rows, axis), editor.constant(x, dtype))
        for rows, x in ((angles.cosine, 1), (angles.sine, 0))
    ]


def _compute_angles_per_head(
    editor: Editor, angles: RopeInputs, is_rotated: list[list[bool]], dtype: str
) -> list[ir.Value] | None:
    """Add nodes that compute RoPE's [cosines, sines] for each head of a packed QKV tensor.

    `is_rotated` has one flag per head. It is false for V's heads, which get an angle of zero to
    leave them unrotated. The positions and frequencies come from the existing `angles`, so return
    None unless those are the Cos and Sin of `positions * frequencies`.
    """
    cosine, sine = (
        match_producer(input_of(match_producer(rows, "Cast"), 0) or rows, function)
        for rows, function in ((angles.cosine, "Cos"), (angles.sine, "Sin"))
    )
    product = match_producer(input_of(cosine, 0), "Mul")
    positions, frequencies = input_of(product, 0), input_of(product, 1)
    if input_of(sine, 0) is not input_of(cosine, 0) or frequencies is None:
        return None
    if not is_weight(frequencies) or len(dims(frequencies) or ()) != 1:
        return None
    mask = editor.constant(is_rotated, DTYPE_NAMES[ir.DataType(frequencies.dtype or 0)])
    by_token = editor.op("Unsqueeze", positions, editor.constant([2]))
    radians = editor.op("Mul", by_token, editor.op("Mul", frequencies, mask))
    results = (editor.op(function, radians) for function in ("Cos", "Sin"))
    return [editor.op("Cast", result, to=int(DTYPES[dtype])) for result in results]


def _match_last_axis_slice(value: ir.Value) -> tuple[ir.Value, range] | None:
    """If the value is `x[..., start:stop]`, from a Slice or Split, return `x` and that range."""
    node = match_producer(value, "Split", "Slice")
    if node is None or (whole := node.inputs[0]) is None:
        return None
    kept, sizes = last_axis_slice(node, 3), constant_list(input_of(node, 1))
    if node.op_type == "Split" and sizes and attribute(node, "axis") == -1:
        index = list(node.outputs).index(value)
        kept = range(sum(sizes[:index]), sum(sizes[: index + 1]))
    is_inside = kept and 0 <= kept.start < kept.stop <= (dims(whole) or (0,))[-1]
    return (whole, kept) if kept and is_inside else None


def _heads_as_tokens(editor: Editor, x: ir.Value, heads: int, head_size: int) -> ir.Value:
    """Reshape [batch, tokens, heads, head_size] to [batch, tokens * heads, head_size]."""
    # AMD's HIP provider miscomputes a single Reshape when `heads` equals `head_size`.
    return editor.reshape(editor.reshape(x, 0, 0, heads * head_size), 0, -1, head_size)
