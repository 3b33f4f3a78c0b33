"""Fuses the norms and RoPE of Q and K into the GroupQueryAttention node.

That saves up to four kernel launches in each layer.
"""

from typing import NamedTuple

import onnx_ir as ir

from genloop_models.graph.patterns import (
    GQA_NORM_WEIGHTS,
    GQA_POSITIONS,
    GQA_ROPE_TABLES,
    RMS_NORMS,
    ROTARY_OPERATORS,
    attribute,
    constant_list,
    dims,
    input_of,
    match_producer,
    rotary_inputs,
)
from genloop_models.planning.plan import Feed
from genloop_models.planning.rewrite.editor import Editor

_ROTATED_MULTIPLE = 16


class RopeInputs(NamedTuple):
    """A RoPE node's cosine, sine and position inputs, with the node's `interleaved` attribute."""

    cosine: ir.Value
    sine: ir.Value
    positions: ir.Value | None  # None if the cosines and sines have a row for each token.
    interleaved: int


class _HeadNorm(NamedTuple):
    source: ir.Value
    weight: ir.Value
    epsilon: float


class QkNormRopeFuser:
    """Fuses the norms and RoPE of Q and K into GroupQueryAttention nodes, one layer at a time."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        # Layers with the same angles reuse one cos table and one sin table.
        self._tables: dict[tuple[ir.Value, ir.Value | None, int], ir.Value] = {}

    def fuse(self, node: ir.Node, head_size: int, group_index: int) -> str | None:
        """Move the RoPE of Q and K into a GroupQueryAttention node, with their norms if possible.

        `group_index` identifies the layers whose KV caches have the same length as this one's.
        Return a description of the change, such as "rotation inside it", or None if the node is
        unchanged.
        """
        rotations = [match_producer(value, *ROTARY_OPERATORS) for value in node.inputs[:2]]
        angles, key_angles = (read_rope_inputs(rotation, head_size) for rotation in rotations)
        if not angles or angles != key_angles or head_size % _ROTATED_MULTIPLE:
            return None
        query, key = (input_of(rotation, 0) for rotation in rotations)
        inputs = {0: query, 1: key}
        # By default, the node takes a token's index in the KV cache as its position, which is wrong
        # once a sliding window has dropped tokens. So the graph builds a table of this pass's
        # angles, at the true positions, and `token_numbers` points each token at its own row.
        for position, table in zip(GQA_ROPE_TABLES, (angles.cosine, angles.sine), strict=True):
            inputs[position] = self._step_table(table, angles.positions, head_size, group_index)
        numbers = Feed("", "token_numbers", "int64", (-1, -1))
        inputs[GQA_POSITIONS] = self._editor.get_or_add_input(numbers)
        settings = [ir.AttrInt64("do_rotary", 1)]
        settings += [ir.AttrInt64("rotary_interleaved", angles.interleaved)]
        done = "rotation"
        query_norm, key_norm = match_head_norm(query, head_size), match_head_norm(key, head_size)
        if query_norm and key_norm and query_norm.epsilon == key_norm.epsilon:
            inputs |= {0: query_norm.source, GQA_NORM_WEIGHTS[0]: query_norm.weight}
            inputs |= {1: key_norm.source, GQA_NORM_WEIGHTS[1]: key_norm.weight}
            settings += [ir.AttrFloat32("qk_norm_epsilon", query_norm.epsilon)]
            done = "norms and rotation"
        node.resize_inputs(max(len(node.inputs), max(inputs) + 1))
        for position, value in inputs.items():
            node.replace_input_with(position, value)
        for setting in settings:
            node.attributes[setting.name] = setting
        return f"{done} inside it"

    def _step_table(
        self, angles: ir.Value, positions: ir.Value | None, head_size: int, group_index: int
    ) -> ir.Value:
        """Build a RoPE cosine or sine table for just the tokens of the current forward pass.

        `angles` is the model's full table. For a pass over positions 100 to 102, the result starts
        with its rows 100 to 102. If `positions` is None, `angles` already holds only those rows.
        """
        editor, key = self._editor, (angles, positions, group_index)
        if key not in self._tables:
            rows = editor.op("Gather", angles, positions, axis=0) if positions else angles
            # GroupQueryAttention requires a table at least as long as its KV cache buffer, so the
            # rows are repeated as filler. Each group of layers has its own buffer length.
            feed = Feed("", "repeated_tokens", "int32", (-1,), group_index)
            order = editor.get_or_add_input(feed)
            flat = editor.reshape(rows, -1, head_size // 2)
            self._tables[key] = editor.op("Gather", flat, order, axis=0)
        return self._tables[key]


def read_rope_inputs(rope_node: ir.Node | None, head_size: int) -> RopeInputs | None:
    """Return a rotary embedding node's cosine, sine and position inputs.

    Return None if the node rotates only part of each head, sets `is_packed_batching`, or has
    position ids that are not shaped [batch, tokens].
    """
    if rope_node is None or attribute(rope_node, "rotary_embedding_dim", 0) not in (0, head_size):
        return None
    cosine, sine, positions = rotary_inputs(rope_node)
    if positions and (dims(positions) != (-1, -1) or (dims(cosine) or ())[1:] != (head_size // 2,)):
        return None
    if not (cosine and sine) or attribute(rope_node, "is_packed_batching"):
        return None
    return RopeInputs(cosine, sine, positions, attribute(rope_node, "interleaved", 0))


def match_head_norm(value: ir.Value | None, head_size: int) -> _HeadNorm | None:
    """Match `value` as a per-head RMS norm, `Reshape(RMSNorm(Reshape(x)))`.

    Return `x` with the norm's weight and epsilon, or None for any other value.
    """
    join = match_producer(value, "Reshape")
    norm = match_producer(input_of(join, 0), *RMS_NORMS)
    split = match_producer(input_of(norm, 0), "Reshape")
    source, weight = input_of(split, 0), input_of(norm, 1)
    if not (norm and source and weight):
        return None
    heads, joined = (constant_list(input_of(reshape, 1)) or [] for reshape in (split, join))
    is_proved = (
        (heads[:2], heads[3:], joined[:2], len(joined)) == ([0, 0], [head_size], [0, 0], 3)
        and len(dims(source) or ()) == 3
        and attribute(norm, "axis", -1) == -1
        and dims(weight) == (head_size,)
        and weight.dtype == source.dtype
    )
    return _HeadNorm(source, weight, attribute(norm, "epsilon", 1e-5)) if is_proved else None
