"""Removes the Transposes of weights, so that nodes read each weight in its stored layout.

onnxruntime would otherwise fold each `Transpose(weight)` into a copy at load. For a tied LM head,
that copy doubles the embedding table's memory.
"""

import math

import onnx_ir as ir

from genloop_models.graph.inference import InferredShapes
from genloop_models.graph.patterns import attribute, dims, transposed_weight
from genloop_models.planning.rewrite.editor import Editor


def fuse_transposes_into_matmul(editor: Editor) -> int:
    """Replace each `MatMul(x, Transpose(weight))` with a FusedMatMul, and return how many."""
    fused = 0
    for matmul in [node for node in editor.graph if node.op_type == "MatMul"]:
        if weight := transposed_weight(matmul.inputs[1]):
            direct = editor.op("com.microsoft.FusedMatMul", matmul.inputs[0], weight, transB=1)
            editor.replace(matmul.outputs[0], direct)
            fused += 1
    return fused


def fuse_transposes_into_gemm(editor: Editor) -> int:
    """Make nodes that read `Transpose(weight)` read the weight directly, and return how many.

    `MatMul(x, weight.T)` becomes a Gemm with `transB`. The embedding lookup `weight.T[ids]` becomes
    a Gather of the weight's columns.
    """
    return _multiply_by_gemm(editor) + _gather_columns(editor)


def _gather_columns(editor: Editor) -> int:
    """Replace each `Gather(Transpose(weight), ids)` with a Gather of the weight's columns.

    Tied embeddings have this pattern. Return the number of nodes that were replaced.
    """
    done = 0
    for node in [node for node in editor.graph if node.op_type == "Gather"]:
        weight, ids = transposed_weight(node.inputs[0]), node.inputs[1]
        if weight and attribute(node, "axis", 0) == 0 and len(dims(ids) or ()) == 2:
            columns = editor.op("Gather", weight, ids, axis=1)
            editor.replace(node.outputs[0], editor.op("Transpose", columns, perm=[1, 2, 0]))
            done += 1
    return done


def _multiply_by_gemm(editor: Editor) -> int:
    matmuls = [
        (node, weight)
        for node in editor.graph
        if node.op_type == "MatMul" and (weight := transposed_weight(node.inputs[1]))
    ]
    editor.graph.sort()
    shapes, done = InferredShapes(editor.model if matmuls else None), 0
    zeros: dict[int, ir.Value] = {}
    for node, weight in [(n, w) for n, w in matmuls if len(shapes.shape_of(n.inputs[0]) or ()) > 1]:
        x, (outputs, inputs) = node.inputs[0], dims(weight) or (0, 0)
        rows = editor.op("Gemm", editor.reshape(x, -1, inputs), weight, transB=1)
        # If a Reshape's target shape comes from arithmetic, HIP stalls until the device has worked
        # it out. A target that comes straight from a Shape node causes no stall. So build a dummy
        # tensor, `like`, with the result's shape. HIP's compiler never computes its values.
        if outputs not in zeros:
            zeros[outputs] = editor.constant([0] * outputs, "int32")
        like = editor.op("Gather", x, zeros[outputs], axis=len(shapes.shape_of(x) or ()) - 1)
        editor.replace(node.outputs[0], editor.op("Reshape", rows, editor.op("Shape", like)))
        done += 1
    return done


def transposed_copy_bytes(graph: ir.Graph) -> int:
    """Return the size of the transposed copies of weights that onnxruntime will make at load."""
    weights = {w for node in graph if (w := transposed_weight(node.outputs[0]))}
    return sum(
        math.prod(dims(w) or ()) * (w.dtype.bitwidth if w.dtype else 0) // 8 for w in weights
    )
