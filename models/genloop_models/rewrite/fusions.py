"""Fewer, larger nodes, with no new weights."""

import onnx_ir as ir

from genloop_models.graph.editor import Editor
from genloop_models.graph.follow import (
    DTYPE_NAMES,
    attribute,
    dims,
    input_of,
    is_weight,
    made_by,
    numbers,
    scalar,
)


def fuse_norms(editor: Editor) -> int:
    """`x / sqrt(mean(x * x) + epsilon)`, with any casts around it, becomes one node."""
    fused = 0
    for divide in [node for node in editor.graph if node.op_type == "Div"]:
        source, result = divide.inputs[0], divide.outputs[0]
        shift = made_by(input_of(made_by(divide.inputs[1], "Sqrt"), 0), "Add")
        mean = made_by(input_of(shift, 0), "ReduceMean")
        square = made_by(input_of(mean, 0), "Mul")
        epsilon, width = scalar(input_of(shift, 1)), (dims(source) or (-1,))[-1]
        if not (source and mean and square and epsilon is not None and width > 0):
            continue
        axes = numbers(input_of(mean, 1)) or list(attribute(mean, "axes", []))
        if (
            tuple(square.inputs) != (source, source)
            or axes != [-1]
            or not attribute(mean, "keepdims", 1)
        ):
            continue
        # The fused node accumulates in float32 whatever its input's type.
        narrow, after = input_of(made_by(source, "Cast"), 0), result.consumers()
        if narrow and [attribute(node, "to") for node in after] == [narrow.dtype]:
            source, result = narrow, after[0].outputs[0]
        if source.dtype not in DTYPE_NAMES:
            continue
        ones = editor.constant([1] * width, DTYPE_NAMES[ir.DataType(source.dtype or 0)])
        name = "RMSNormalization" if editor.opset >= 23 else "SimplifiedLayerNormalization"
        editor.replace(result, editor.op(name, source, ones, axis=-1, epsilon=float(epsilon)))
        fused += 1
    return fused


def read_weights_transposed(editor: Editor) -> int:
    """Spare the copy that folding `Transpose(weight)` makes, a second one for a tied head."""
    fused = 0
    for product in [node for node in editor.graph if node.op_type == "MatMul"]:
        if weight := transposed_weight(product.inputs[1]):
            direct = editor.op("com.microsoft.FusedMatMul", product.inputs[0], weight, transB=1)
            editor.replace(product.outputs[0], direct)
            fused += 1
    return fused


def transposed_weight(value: ir.Value | None) -> ir.Value | None:
    """The stored matrix whose transpose this is."""
    transpose = made_by(value, "Transpose")
    weight = input_of(transpose, 0)
    if not (transpose and weight and weight.is_initializer() and is_weight(weight)):
        return None
    swaps = list(attribute(transpose, "perm", [1, 0])) == [1, 0]
    return weight if swaps and len(dims(weight) or ()) == 2 else None
