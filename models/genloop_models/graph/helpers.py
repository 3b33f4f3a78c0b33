"""Tiny graphs through which onnxruntime does what its Python API cannot do to device memory."""

import onnx_ir as ir


def row_copier() -> bytes:
    """`target[to] = source[rows]`, on matrices of 32-bit words. Bind `result` to `target`."""
    source, target = (
        ir.val(name, ir.DataType.INT32, [None, None]) for name in ("source", "target")
    )
    rows, to = ir.val("rows", ir.DataType.INT32, [None]), ir.val("to", ir.DataType.INT64, [None, 1])
    result = ir.val("result", ir.DataType.INT32, [None, None])
    gather = ir.node("Gather", [source, rows])
    scatter = ir.node("ScatterND", [target, to, gather.outputs[0]], outputs=[result])
    graph = ir.Graph(
        [source, target, rows, to],
        [result],
        nodes=[gather, scatter],
        opset_imports={"": 18},
        name="copy",
    )
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
