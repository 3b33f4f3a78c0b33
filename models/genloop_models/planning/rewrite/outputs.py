"""Adds optional outputs to a decoder graph: the final hidden state and the top-k logits.

It can also add the routing margin, which says how near a token's MoE routing came to a tie.
"""

import math

import onnx_ir as ir

from genloop_models.errors import ModelError
from genloop_models.graph.builder import tensor_type
from genloop_models.graph.inference import InferredShapes
from genloop_models.graph.offsets import find_offsets
from genloop_models.graph.patterns import (
    DTYPE_NAMES,
    DTYPES,
    MATMUL_NBITS,
    MOE_OPERATORS,
    attribute,
    constant_list,
    dims,
    input_of,
    is_weight,
    match_producer,
    operator,
    trace_through,
)
from genloop_models.package.assistant import HIDDEN_FACTOR_KEY
from genloop_models.planning.plan import GraphOutput, OutputRole
from genloop_models.planning.rewrite.editor import Editor

_FLOAT = int(ir.DataType.FLOAT)
_POST_HEAD_OPS = "Cast", "Identity", "Mul", "Div", "Tanh"  # Softcapping, and changes of type.


def add_hidden_output(
    editor: Editor, logits: ir.Value, role: OutputRole = "hidden"
) -> list[GraphOutput]:
    """Add the LM head's input as a graph output, for a draft model to read.

    The output covers the same tokens as the logits. Return a one-item list that describes the
    output. The list is empty if the LM head is not recognised.
    """
    if (hidden := find_hidden(editor, logits)) is None:
        return []
    editor.graph.outputs.append(hidden)
    assert hidden.dtype is not None
    width = (dims(hidden) or ())[-1]
    return [GraphOutput(str(hidden.name), role, DTYPE_NAMES[hidden.dtype], width)]


def find_hidden(editor: Editor, logits: ir.Value) -> ir.Value | None:
    """Return the hidden state after the final norm, or None if the LM head is not recognised.

    This may add nodes to the graph, for example to undo a scale that was folded into the norm.
    """
    matmul = trace_through(logits, *_POST_HEAD_OPS)
    # Some exported graphs run the LM head on every token, and then slice out the logits they need.
    if (cut := match_producer(matmul, "Slice")) and constant_list(input_of(cut, 3)) == [1]:
        matmul = trace_through(cut.inputs[0], *_POST_HEAD_OPS)
    if found := find_offsets(matmul):
        matmul = found.node.outputs[0]
    head = match_producer(matmul, "MatMul", MATMUL_NBITS)
    hidden, weight = input_of(head, 0), input_of(head, 1)
    if not (head and hidden and is_weight(weight)):
        return None
    stored = trace_through(weight, "Transpose", "Identity")
    if head.op_type == "MatMul":
        is_transposed = match_producer(weight, "Transpose") is not None
        width = (dims(stored) or (-1, -1))[is_transposed]
    else:
        width, stored = attribute(head, "K"), input_of(head, 2)  # Scales have the input's type.
    dtype = hidden.dtype or (stored and stored.dtype)
    if width <= 0 or not dtype or dtype not in DTYPE_NAMES:
        return None
    if cut:
        hidden = editor.op("Slice", hidden, *cut.inputs[1:])
    # genloop's converter may have scaled the final norm. A draft model needs the unscaled state.
    if (factor := read_folded_scale(editor.model, HIDDEN_FACTOR_KEY)) != 1:
        hidden = editor.op("Mul", hidden, editor.constant(1 / factor, dtype.numpy()))
    hidden.type, hidden.shape = tensor_type(dtype.numpy()), ir.Shape([None, None, width])
    return hidden


def read_folded_scale(model: ir.Model, metadata_key: str) -> float:
    """Return the scale that genloop's converter folded into a weight, or 1 if there is none.

    To save a kernel, the converter may pre-scale the embedding table or the final norm's weight. It
    records the scale in the model's metadata, under `metadata_key`.
    """
    text = model.metadata_props.get(metadata_key, "1")
    try:
        if 0 < (factor := float(text)) < math.inf:
            return factor
    except ValueError:
        pass
    raise ModelError(
        f"A graph's {metadata_key} is {text!r:.40}, not a positive number. Convert it again."
    )


def add_top_k_outputs(editor: Editor, logits: ir.Value, k: int) -> list[GraphOutput]:
    """Add graph outputs for the `k` largest logits and their token ids, and for the logits' sum.

    The host can then read these instead of all the logits. The sum reveals a NaN, which TopK might
    skip. `logits` must be float32, and `k` is capped at half the vocabulary size.
    """
    k = min(k, (dims(logits) or ())[-1] // 2)
    best, ids = editor.node("TopK", logits, editor.constant([k]), output_count=2, axis=-1).outputs
    total = editor.op("ReduceSum", logits, editor.constant([-1]))

    def output(value: ir.Value, role: OutputRole, dtype: str, width: int) -> GraphOutput:
        value.type = ir.TensorType(DTYPES[dtype])
        value.shape = ir.Shape([None, None, width])
        editor.graph.outputs.append(value)
        return GraphOutput(str(value.name), role, dtype, width)

    return [
        output(ids, "candidate_ids", "int64", k),
        output(best, "candidate_logits", "float32", k),
        output(total, "logit_sum", "float32", 1),
    ]


def append_routing_margin(model: ir.Model, logits: ir.Value) -> bool:
    """Append a column to the logits that says how near each token's MoE routing came to a tie.

    When two experts score almost the same, rounding errors decide which is chosen. `genloop verify`
    reads the column to tell such cases from real errors. The column holds the smallest margin in
    any layer, as defined by `_build_routing_margin`.

    Return False, with the graph unchanged, if there are no routers or the opset is below 18.
    """
    routers = [found for node in model.graph if (found := _match_router(node))]
    shapes = InferredShapes(model if routers else None)
    routers = [(s, k) for s, k in routers if (shapes.shape_of(s) or (None,))[-1] != k]
    if not routers or model.opset_imports.get("", 0) < 18:
        return False
    editor = Editor(model, prefix="genloop/ties/")
    least = editor.op("Min", *(_build_routing_margin(editor, scores, k) for scores, k in routers))
    shape = editor.op("Concat", editor.op("Shape", logits, end=2), editor.constant([1]), axis=0)
    column = editor.op("Cast", editor.op("Reshape", least, shape), to=int(logits.dtype or _FLOAT))
    wider = editor.op("Concat", logits, column, axis=2)
    wider.type, wider.shape = logits.type, ir.Shape([None, None, (dims(logits) or ())[2] + 1])
    wider.name, logits.name = logits.name, editor.new_name("logits")
    editor.graph.outputs[editor.graph.outputs.index(logits)] = wider
    return True


def _match_router(node: ir.Node) -> tuple[ir.Value, int] | None:
    """Return the scores that an MoE routing node reads, and the number of experts that it picks.

    The scores are taken from before any softmax. Return None unless the node is an MoE, QMoE or
    TopK node.
    """
    if operator(node) in MOE_OPERATORS:
        scores, routed = node.inputs[1], [attribute(node, "k", 1)]
    elif node.op_type == "TopK" and attribute(node, "largest", 1):
        scores, routed = node.inputs[0], constant_list(node.inputs[1]) or []
    else:
        return None
    scores = trace_through(scores, "Softmax", "Cast")
    return (scores, routed[0]) if scores and routed else None


def _build_routing_margin(editor: Editor, scores: ir.Value, k: int) -> ir.Value:
    """Add nodes that measure how near each token's MoE routing came to a tie.

    The router chooses the top `k` experts. The margin is the lowest chosen score minus the highest
    rejected score, divided by the root mean square of all the token's scores.
    """
    scores, last_axis = editor.op("Cast", scores, to=_FLOAT), editor.constant([-1])
    best = editor.node("TopK", scores, editor.constant([k + 1]), output_count=2).outputs[0]
    chosen, passed_over = (
        editor.op("Gather", best, editor.constant([rank]), axis=-1) for rank in (k - 1, k)
    )
    size = editor.op("Sqrt", editor.op("ReduceMean", editor.op("Mul", scores, scores), last_axis))
    size = editor.op("Max", size, editor.constant(1e-30, "float32"))
    return editor.reshape(editor.op("Div", editor.op("Sub", chosen, passed_over), size), -1)
