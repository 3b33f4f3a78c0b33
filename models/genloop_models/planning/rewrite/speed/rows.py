"""Drops the tokens whose logits are not needed, as early in the graph as is safe.

Prefill needs logits only for a prompt's last token, so the other tokens can skip the LM head. In
models such as Gemma 4 E2B and E4B, the final layers write no KV cache, and can often be skipped
too.

A *row* here is one token's activations. A node is *trimmed* if it runs only on the rows that are
kept.
"""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from genloop_models.graph.patterns import (
    ARITHMETIC,
    GQA,
    GQA_LENGTHS,
    GQA_POSITIONS,
    MATMUL_NBITS,
    MOE_OPERATORS,
    RMS_NORMS,
    SKIP_NORMS,
    UNARY,
    activation_shape,
    attribute,
    constant_list,
    dims,
    input_of,
    is_used,
    is_weight,
    last_axis_slice,
    match_producer,
    operator,
)
from genloop_models.planning.plan import Feed
from genloop_models.planning.rewrite.editor import Editor

PLACEHOLDER_OP = "genloop.ReadCache"  # The operator of the placeholders in attention/masked.py.

_ALONG_LAST_AXIS = {*RMS_NORMS, "LayerNormalization"}
_ELEMENTWISE = {*ARITHMETIC, *SKIP_NORMS}
_ATTENTION_MASK = 3  # Among the inputs of `Attention`.
# This stands in for the rank of a MoE node's scores, which are shaped [batch * tokens, experts].
_FLATTENED = -1


def gather_logit_rows(editor: Editor, value: ir.Value, axis: int = 1) -> ir.Value:
    """Gather the rows of `value` for the tokens that need logits. `axis` is the token axis."""
    rows = editor.get_or_add_input(Feed("", "logit_rows", "int32", (-1,)))
    gathered = editor.op("Gather", value, rows, axis=axis)
    gathered.type = value.type
    if value.type is not None and value.shape is not None:
        gathered.shape = _with_dynamic_axis(value.shape, axis)
    return gathered


def trim_to_logit_rows(
    editor: Editor, logits: ir.Value, kv_shared_nodes: Collection[ir.Node]
) -> set[ir.Node]:
    """Make the graph drop the tokens whose logits are not needed, as early as is safe.

    An attention node that writes a KV cache must see every token, so tokens are dropped only after
    the last such node. `kv_shared_nodes` are the attention nodes that only read an earlier layer's
    cache, and so need not see every token. Return the nodes that now run on fewer tokens.
    """
    # Values shaped [batch, tokens, ...] that a trimmed node reads, with their ranks.
    ranks, trimmed, entries = {logits: 3}, set[ir.Node](), []
    for node in reversed(list(editor.graph)):
        results = node.outputs[:1] if node in kv_shared_nodes else node.outputs
        used = [output for output in results if is_used(output)]
        if not used or not all(_is_trimmable(x, logits, trimmed) and x in ranks for x in used):
            continue
        if node in kv_shared_nodes:
            operands = _attention_inputs_to_trim(node)
        else:
            operands = _inputs_to_trim(node, ranks[used[0]])
        if operands:
            trimmed.add(node)
            for position, rank in operands.items():
                value = node.inputs[position]
                assert value is not None
                ranks[value] = rank
                entries.append((node, position, value, 1))
        if operands and node.op_type == "Attention" and (mask := node.inputs[_ATTENTION_MASK]):
            entries.append((node, _ATTENTION_MASK, mask, 2))
    gathered: dict[ir.Value, ir.Value] = {}
    for node, position, value, axis in entries:
        if value.producer() not in trimmed:
            if value not in gathered:
                gathered[value] = gather_logit_rows(editor, value, axis)
            node.replace_input_with(position, gathered[value])
    for value, rank in ranks.items():
        if value.producer() in trimmed and value.shape is not None:
            value.shape = _with_dynamic_axis(value.shape, 0 if rank == _FLATTENED else 1)
    for value in (x for n in trimmed - {*kv_shared_nodes} for x in n.outputs if x not in ranks):
        value.shape = None
    return trimmed


def end_gqa_at_last_logit_row(editor: Editor, kv_shared_nodes: Collection[ir.Node]) -> None:
    """Make KV-shared GroupQueryAttention nodes ignore the padding at the end of a forward pass.

    The operator assumes that its queries belong to the last tokens in the cache. Suppose that 5
    tokens are padded to 8, and that `kv_shared_nodes` get a query only for token 5. They would
    treat it as token 8. To prevent that, their `seqlens_k` input is changed to stop at token 5.
    """
    for node in (n for n in editor.graph if n in kv_shared_nodes and operator(n) == GQA):
        lengths = input_of(node, GQA_LENGTHS)
        feed = next(feed for feed in editor.feeds if lengths and feed.name == lengths.name)
        wanted = editor.get_or_add_input(replace(feed, role="last_wanted_row"))
        node.replace_input_with(GQA_LENGTHS, wanted)


def _with_dynamic_axis(shape: ir.Shape, axis: int) -> ir.Shape:
    return ir.Shape([*shape[:axis], None, *shape[axis + 1 :]])


def _is_trimmable(value: ir.Value, logits: ir.Value, trimmed: set[ir.Node]) -> bool:
    is_other_output = value.is_graph_output() and value is not logits
    return not is_other_output and all(node in trimmed for node in value.consumers())


def _attention_inputs_to_trim(node: ir.Node) -> dict[int, int]:
    if operator(node) != GQA:
        return {0: 3}
    return {0: 3, 1: 3, 2: 3} | ({GQA_POSITIONS: 2} if input_of(node, GQA_POSITIONS) else {})


def _inputs_to_trim(node: ir.Node, output_rank: int) -> dict[int, int]:
    """Return which of `node`'s inputs must be trimmed for it to run on fewer tokens.

    The result maps input index to tensor rank. For example, `MatMul(x, weight)` gives `{0: 3}`,
    since only `x`, shaped [batch, tokens, width], has a token axis. The result is empty if the node
    may need every token.
    """
    name = operator(node)
    live = [i for i, value in enumerate(node.inputs) if value is not None and not is_weight(value)]
    weights = [dims(v) for i, v in enumerate(node.inputs) if v is not None and i not in live]
    if output_rank == _FLATTENED:
        return {0: 3}
    if name == PLACEHOLDER_OP:
        return {0: 3}
    if name == "RotaryEmbedding" and output_rank == 3 and live in ([0, 1, 2], [0, 3]):
        return {0: 3, 1: 3, 2: 3} if len(live) == 3 else {0: 3, 3: 2}
    if name == "com.microsoft.RotaryEmbedding" and output_rank == 3 and live == [0, 1]:
        return {0: 3, 1: 2} if dims(node.inputs[1]) == (-1, -1) else {}
    if output_rank < 3:
        return {}
    if name in MOE_OPERATORS and live == [0, 1]:
        return {0: 3, 1: _FLATTENED} if _is_flattened(node.inputs[1]) else {}
    if name in _ELEMENTWISE and all(shape is not None and len(shape) <= 1 for shape in weights):
        shapes = [activation_shape(node.inputs[position]) for position in live]
        alike = len(live) == 1 or all(len(s) == output_rank and s[1] < 0 for s in shapes)
        return dict.fromkeys(live, output_rank) if alike else {}
    if live != [0]:
        return {}
    source = activation_shape(node.inputs[0])
    if name == "Reshape":
        keeps_rows = (constant_list(node.inputs[1]) or [])[:2] == [0, 0] and len(source) >= 3
        return {0: len(source)} if keeps_rows and not attribute(node, "allowzero") else {}
    if name == "Gather":
        return {0: len(source)} if 2 <= attribute(node, "axis", 0) < len(source) else {}
    is_row_wise = (
        name in UNARY
        or name == MATMUL_NBITS
        or (name == "MatMul" and len(weights[0] or "KN") == 2)
        or (name in _ALONG_LAST_AXIS and attribute(node, "axis", -1) == -1)
        or (name == "Split" and attribute(node, "axis") == -1)
        or last_axis_slice(node, output_rank) is not None
    )
    return {0: output_rank} if is_row_wise else {}


def _is_flattened(scores: ir.Value | None) -> bool:
    """Return whether `scores` is an MoE router's output, reshaped to [batch * tokens, experts].

    Return False if anything besides the MoE node reads `scores`.
    """
    reshape = match_producer(scores, "Reshape")
    if not (scores and reshape) or len(scores.uses()) != 1 or scores.is_graph_output():
        return False
    source = activation_shape(reshape.inputs[0])
    return len(source) == 3 and constant_list(reshape.inputs[1]) == [-1, source[2]]
