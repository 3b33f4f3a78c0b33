"""Making a graph say how near its routers came to choosing other experts, for `genloop verify`.

Where two experts all but tie, rounding decides between them, and either result is right.
"""

import onnx_ir as ir

from genloop_models.graph.follow import attribute, before, dims, numbers, operator
from genloop_models.graph.inference import Shapes
from genloop_models.graph.shapes import FUSED_EXPERTS
from genloop_models.planning.rewrite.editor import Editor

_FLOAT = int(ir.DataType.FLOAT)


def append_margins(model: ir.Model, logits: ir.Value) -> bool:
    """Append a column to the logits that holds each token's smallest margin in any router.

    Returns False, and changes nothing, if the graph has no routers or its opset is too old.
    """
    routers = [found for node in model.graph if (found := _router(node))]
    shapes = Shapes(model if routers else None)
    routers = [(s, k) for s, k in routers if (shapes.of(s) or (None,))[-1] != k]
    if not routers or model.opset_imports.get("", 0) < 18:
        return False
    editor = Editor(model, prefix="genloop/ties/")
    least = editor.op("Min", *(_margin(editor, scores, routed) for scores, routed in routers))
    shape = editor.op("Concat", editor.op("Shape", logits, end=2), editor.constant([1]), axis=0)
    column = editor.op("Cast", editor.op("Reshape", least, shape), to=int(logits.dtype or _FLOAT))
    wider = editor.op("Concat", logits, column, axis=2)
    wider.type, wider.shape = logits.type, ir.Shape([None, None, (dims(logits) or ())[2] + 1])
    wider.name, logits.name = logits.name, editor.new_name("logits")
    editor.graph.outputs[editor.graph.outputs.index(logits)] = wider
    return True


def _router(node: ir.Node) -> tuple[ir.Value, int] | None:
    """The scores from which a node picks experts, before any softmax, and how many it picks."""
    if operator(node) in FUSED_EXPERTS:
        scores, routed = node.inputs[1], [attribute(node, "k", 1)]
    elif node.op_type == "TopK" and attribute(node, "largest", 1):
        scores, routed = node.inputs[0], numbers(node.inputs[1]) or []
    else:
        return None
    scores = before(scores, "Softmax", "Cast")
    return (scores, routed[0]) if scores and routed else None


def _margin(editor: Editor, scores: ir.Value, routed: int) -> ir.Value:
    """For each token, the gap between the worst chosen score and the best one not chosen.

    The gap is divided by the root mean square of all of the token's scores.
    """
    scores, last_axis = editor.op("Cast", scores, to=_FLOAT), editor.constant([-1])
    best = editor.node("TopK", scores, editor.constant([routed + 1]), outputs=2).outputs[0]
    chosen, passed_over = (
        editor.op("Gather", best, editor.constant([rank]), axis=-1) for rank in (routed - 1, routed)
    )
    size = editor.op("Sqrt", editor.op("ReduceMean", editor.op("Mul", scores, scores), last_axis))
    size = editor.op("Max", size, editor.constant(1e-30, "float32"))
    return editor.reshape(editor.op("Div", editor.op("Sub", chosen, passed_over), size), -1)
