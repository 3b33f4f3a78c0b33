"""Computing only the rows whose logits are wanted, from as early in the graph as is provable.

That covers the head and, where attention allows, everything after the last cache is written.
"""

import onnx_ir as ir

from genloop_models.graph.editor import Editor
from genloop_models.graph.follow import (
    SKIP_NORMS,
    attribute,
    dims,
    is_used,
    is_weight,
    numbers,
    operator,
    token_shape,
)
from genloop_models.plan import Feed

READ_CACHE = "genloop.ReadCache"

_UNARY = {"Cast", "Identity", "Tanh", "Sigmoid", "Gelu", "Relu", "Erf", "Sqrt", "Neg", "Swish"}
_UNARY |= {f"com.microsoft.{name}" for name in ("Gelu", "FastGelu", "QuickGelu", "BiasGelu")}
_ALONG_LAST_AXIS = {"RMSNormalization", "SimplifiedLayerNormalization", "LayerNormalization"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", *SKIP_NORMS}


def wanted_rows(editor: Editor, value: ir.Value) -> ir.Value:
    rows = editor.feed(Feed("", "logit_rows", "int32", (-1,)))
    return editor.op("Gather", value, rows, axis=1)


def narrow(editor: Editor, logits: ir.Value) -> set[ir.Node]:
    """Returns the nodes that now see only the wanted rows."""
    editor.tidy()
    # Values shaped [batch, tokens, ...] that a narrowed node reads, with their ranks.
    ranks, narrowed, entries = {logits: 3}, set[ir.Node](), []
    for node in reversed(list(editor.graph)):
        used = [output for output in node.outputs if is_used(output)]
        if not all(_serves_only(output, logits, narrowed) and output in ranks for output in used):
            continue
        operands = _row_operands(node, ranks[used[0]])
        if operands:
            narrowed.add(node)
            for position, rank in operands.items():
                value = node.inputs[position]
                assert value is not None
                ranks[value] = rank
                entries.append((node, position, value))
    gathered: dict[ir.Value, ir.Value] = {}
    for node, position, value in entries:
        if value.producer() not in narrowed:
            if value not in gathered:
                gathered[value] = wanted_rows(editor, value)
            node.replace_input_with(position, gathered[value])
    for value in (output for node in narrowed for output in node.outputs):
        if value.shape is not None and len(value.shape) > 1:
            value.shape = ir.Shape([value.shape[0], None, *value.shape[2:]])
    return narrowed


def _serves_only(value: ir.Value, logits: ir.Value, narrowed: set[ir.Node]) -> bool:
    is_other_output = value.is_graph_output() and value is not logits
    return not is_other_output and all(node in narrowed for node in value.consumers())


def _row_operands(node: ir.Node, rank: int) -> dict[int, int]:
    """If each output row depends only on that row of some inputs: their positions and ranks."""
    name = operator(node)
    live = [i for i, value in enumerate(node.inputs) if value is not None and not is_weight(value)]
    weights = [dims(v) for i, v in enumerate(node.inputs) if v is not None and i not in live]
    if name == READ_CACHE:
        return {0: 3}
    if name == "RotaryEmbedding" and rank == 3 and live in ([0, 1, 2], [0, 3]):
        return {0: 3, 1: 3, 2: 3} if len(live) == 3 else {0: 3, 3: 2}
    if name == "com.microsoft.RotaryEmbedding" and rank == 3 and live == [0, 1]:
        return {0: 3, 1: 2} if dims(node.inputs[1]) == (-1, -1) else {}
    if rank < 3:
        return {}
    if name in _ELEMENTWISE and all(shape is not None and len(shape) <= 1 for shape in weights):
        shapes = [token_shape(node.inputs[position]) for position in live]
        alike = len(live) == 1 or all(len(shape) == rank and shape[1] < 0 for shape in shapes)
        return dict.fromkeys(live, rank) if alike else {}
    if live != [0]:
        return {}
    if name == "Reshape":
        source = token_shape(node.inputs[0])
        keeps_rows = (numbers(node.inputs[1]) or [])[:2] == [0, 0] and len(source) >= 3
        return {0: len(source)} if keeps_rows and not attribute(node, "allowzero") else {}
    is_row_wise = (
        name in _UNARY
        or name == "com.microsoft.MatMulNBits"
        or (name == "MatMul" and len(weights[0] or "KN") == 2)
        or (name in _ALONG_LAST_AXIS and attribute(node, "axis", -1) == -1)
        or (name == "Split" and attribute(node, "axis") == -1)
    )
    return {0: rank} if is_row_wise else {}
