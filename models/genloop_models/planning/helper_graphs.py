"""Builds tiny ONNX graphs for device operations that onnxruntime's Python API does not offer."""

import numpy as np
import onnx_ir as ir

from genloop_models.graph.builder import GraphBuilder
from genloop_models.planning.plan import ExpertShape


def build_row_copy_graph() -> bytes:
    """Return an ONNX graph that copies rows between int32 matrices: `target[to] = source[rows]`.

    Those four names are the graph's inputs. To update `target` in place, bind the output, `result`,
    to the same buffer.
    """
    source, destination = (
        ir.val(name, ir.DataType.INT32, [None, None]) for name in ("source", "target")
    )
    rows, to = ir.val("rows", ir.DataType.INT32, [None]), ir.val("to", ir.DataType.INT64, [None, 1])
    result = ir.val("result", ir.DataType.INT32, [None, None])
    gather = ir.node("Gather", [source, rows])
    scatter = ir.node("ScatterND", [destination, to, gather.outputs[0]], outputs=[result])
    graph = ir.Graph(
        [source, destination, rows, to],
        [result],
        nodes=[gather, scatter],
        opset_imports={"": 18},
        name="copy",
    )
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())


def build_moe_tuning_graph(shape: ExpertShape) -> bytes:
    """Return a tiny ONNX graph. Running it makes a provider autotune its MoE kernels.

    The graph is one QMoE node with two experts, whose weights are zeros. The input `x` holds the
    tokens' hidden states. The input `scores` routes each token to its higher-scoring expert.
    """
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, "com.microsoft": 1}, name="experts")
    builder = GraphBuilder(graph)
    x = ir.val("x", ir.DataType.FLOAT16, [1, "tokens", shape.width])
    scores = ir.val("scores", ir.DataType.FLOAT16, ["tokens", 2])
    graph.inputs.extend([x, scores])
    weights: list[ir.Value | None] = []
    zero_points = []
    for rows, columns in ((2 * shape.size, shape.width), (shape.width, shape.size)):
        blocks = -(-columns // shape.block)
        codes = builder.constant(np.zeros((2, rows, columns // 2)), np.uint8)
        weights += [codes, builder.constant(np.zeros((2, rows, blocks)), np.float16), None]
        if shape.has_zero_points:
            zero_points.append(builder.constant(np.zeros((2, rows, -(-blocks // 2))), np.uint8))
    result = builder.op(
        "com.microsoft.QMoE",
        *(x, scores, *weights, None, None, None, *zero_points),
        k=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        expert_weight_bits=4,
        block_size=shape.block,
    )
    result.shape = x.shape
    graph.outputs.append(result)
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
