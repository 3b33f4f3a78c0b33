"""Rewrites that replace several nodes with one, and need no new weights.

Each returns how many times it applied. A skip norm is SkipSimplifiedLayerNormalization, which adds
two inputs and takes the RMS norm of their sum.
"""

from dataclasses import replace

import onnx_ir as ir

from genloop_models.graph.follow import (
    DTYPE_NAMES,
    SKIP_NORMS,
    attribute,
    dims,
    input_of,
    is_used,
    is_weight,
    made_by,
    numbers,
    scalar,
    token_shape,
)
from genloop_models.graph.shapes import RMS_NORMS
from genloop_models.planning.rewrite.editor import Editor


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


def join_residual_norms(editor: Editor) -> int:
    """`norm((a + b) * scale)` becomes a skip norm of `a` and `b`.

    A norm undoes a positive scale, provided that its epsilon is divided by the scale's square.
    """
    joined = 0
    for norm in [node for node in editor.graph if node.op_type in RMS_NORMS]:
        scaled = made_by(norm.inputs[0], "Mul")
        scale = scalar(scaled.inputs[1]) if scaled else 1
        add = made_by(scaled.inputs[0] if scaled else norm.inputs[0], "Add")
        if not (add and scale and scale > 0 and attribute(norm, "axis", -1) == -1):
            continue
        shapes = {token_shape(value) for value in (*add.inputs, add.outputs[0])}
        weight, (shape, *others) = norm.inputs[1], shapes
        if (
            others
            or len(shape) != 3
            or dims(weight) != shape[2:]
            or not weight
            or weight.dtype != add.outputs[0].dtype
        ):
            continue
        epsilon = attribute(norm, "epsilon", 1e-5) / scale**2
        skip = editor.node(SKIP_NORMS[1], *add.inputs, weight, outputs=4, epsilon=float(epsilon))
        skip.outputs[1].name = skip.outputs[2].name = ""
        editor.replace(norm.outputs[0], skip.outputs[0])
        editor.replace(add.outputs[0], skip.outputs[3])
        joined += 1
    return joined


def double_norms(editor: Editor) -> int:
    """`norm(x)` becomes a skip norm of `x` and `x`, with four times the epsilon.

    This is not done in float16, where doubling could overflow.
    """
    editor.tidy()
    doubled = 0
    for norm in [node for node in editor.graph if node.op_type in RMS_NORMS]:
        x, weight = norm.inputs[:2]
        shape = token_shape(x)
        if not (
            x
            and weight
            and x.dtype == weight.dtype
            and x.dtype in (ir.DataType.BFLOAT16, ir.DataType.FLOAT)
            and attribute(norm, "axis", -1) == -1
            and len(shape) in (3, 4)
            and min(shape[2:]) > 0
            and dims(weight) == shape[-1:]
            and not any(map(is_used, norm.outputs[1:]))
        ):
            continue
        has_heads = len(shape) == 4  # The skip norm takes three axes at most.
        rows = editor.reshape(x, 0, -1, shape[-1]) if has_heads else x
        epsilon = 4 * attribute(norm, "epsilon", 1e-5)
        normed = editor.op(SKIP_NORMS[1], rows, rows, weight, epsilon=float(epsilon))
        result = editor.reshape(normed, 0, -1, *shape[2:]) if has_heads else normed
        editor.replace(norm.outputs[0], result)
        doubled += 1
    return doubled


def read_weights_transposed(editor: Editor) -> int:
    """`MatMul(x, Transpose(weight))` becomes a FusedMatMul that reads the weight as it is stored.

    onnxruntime would otherwise make a transposed copy, which for a tied head doubles its memory.
    """
    fused = 0
    for product in [node for node in editor.graph if node.op_type == "MatMul"]:
        if weight := transposed_weight(product.inputs[1]):
            direct = editor.op("com.microsoft.FusedMatMul", product.inputs[0], weight, transB=1)
            editor.replace(product.outputs[0], direct)
            fused += 1
    return fused


def transposed_weight(value: ir.Value | None) -> ir.Value | None:
    """If the value is `Transpose(weight)` of a stored matrix, return that matrix."""
    transpose = made_by(value, "Transpose")
    weight = input_of(transpose, 0)
    if not (transpose and weight and weight.is_initializer() and is_weight(weight)):
        return None
    swaps = list(attribute(transpose, "perm", [1, 0])) == [1, 0]
    return weight if swaps and len(dims(weight) or ()) == 2 else None


def feed_float_positions(editor: Editor) -> None:
    """Positions that the graph casts to float32 are given to it as such, which spares a kernel."""
    for feed in [feed for feed in editor.feeds if feed.role == "position_ids"]:
        for node in editor.feed(feed).consumers():
            if node.op_type == "Cast" and attribute(node, "to") == ir.DataType.FLOAT:
                node.outputs[0].replace_all_uses_with(editor.feed(replace(feed, dtype="float32")))
