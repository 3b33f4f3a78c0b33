"""Estimating the magnitude of keys and values from a projection's weights, in each form."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

from genloop_models.graph.file import load_graph
from genloop_models.graph.patterns import PatternMismatchError
from genloop_models.planning.analysis.magnitudes import estimate_magnitudes

K, N, BLOCK = 48, 6, 32
node, random = helper.make_node, np.random.default_rng(0)


def uniform(*shape, high=1, dtype=np.float32):
    return (random.random(shape) * high).astype(dtype)


def blocks(bits, **zero_points):
    weights = {"w": uniform(N, 2, BLOCK * bits // 8, high=256, dtype=np.uint8), "s": uniform(N, 2)}
    sizes = {"K": K, "N": N, "bits": bits, "block_size": BLOCK, "domain": "com.microsoft"}
    return [
        node("MatMulNBits", ["x", "w", "s", *zero_points], ["y"], **sizes)
    ], weights | zero_points


FORMS = {
    "transposed": (
        [node("Transpose", ["w"], ["t"]), node("MatMul", ["x", "t"], ["y"])],
        {"w": uniform(N, K)},
    ),
    "4 bits": blocks(4),
    "8 bits": blocks(8),
    "packed zero points": blocks(4, z=uniform(N, 1, high=256, dtype=np.uint8)),
    "float zero points": blocks(4, z=uniform(N, 2, high=16)),
    "dequantised by column": (
        [
            node("DequantizeLinear", ["w", "s", "z"], ["d"], axis=1),
            node("MatMul", ["x", "d"], ["y"]),
        ],
        {
            "w": uniform(K, N, high=256, dtype=np.uint8),
            "s": uniform(N),
            "z": uniform(N, high=256, dtype=np.uint8),
        },
    ),
    "dequantised in blocks": (
        [
            node("DequantizeLinear", ["w", "s"], ["d"], axis=0, block_size=BLOCK),
            node("MatMul", ["x", "d"], ["y"]),
        ],
        {
            "w": (uniform(K, N, high=15, dtype=np.int8) - 7).astype(
                helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
            ),
            "s": uniform(2, N),
        },
    ),
    "integer matmul": (
        [
            node("DynamicQuantizeLinear", ["x"], ["q", "qs", "qz"]),
            node("MatMulInteger", ["q", "w", "qz", "z"], ["i"]),
            node("Cast", ["i"], ["f"], to=TensorProto.FLOAT),
            node("Mul", ["qs", "s"], ["both"]),
            node("Mul", ["f", "both"], ["y"]),
        ],
        {"w": uniform(K, N, high=256, dtype=np.uint8), "s": uniform(N), "z": np.uint8(100)},
    ),
}


def projection(folder, nodes, weights):
    """Save and load a graph of a norm and then these nodes.

    The norm's weight is stored minus 1, as Gemma 3's is.
    """
    norm = [
        node("Add", ["gain", "one"], ["weight"]),
        node("SimplifiedLayerNormalization", ["input", "weight"], ["x"]),
    ]
    weights = weights | {"gain": uniform(K), "one": np.float32(1)}
    graph = helper.make_graph(
        [*norm, *nodes],
        "projection",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, K, K])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, size_threshold=100)
    return load_graph(folder, "m.onnx")


@pytest.mark.parametrize("form", FORMS)
def test_the_estimate_is_the_mean_square_over_uncorrelated_inputs(tmp_path, form):
    file, options = projection(tmp_path, *FORMS[form]), ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(tmp_path / "m.onnx", options, ["CPUExecutionProvider"])
    (outputs,) = session.run(None, {"input": 100 * np.eye(K, dtype=np.float32)[None]})
    found = estimate_magnitudes(file.model.graph.outputs[0], file).mean_squares()
    np.testing.assert_allclose(found, np.mean(outputs[0] ** 2, axis=0), rtol=0.01)


def test_an_unknown_node_is_named(tmp_path):
    file = projection(tmp_path, [node("Exp", ["x"], ["y"], name="odd")], {})
    with pytest.raises(PatternMismatchError, match="cannot be followed back past Exp node 'odd'"):
        estimate_magnitudes(file.model.graph.outputs[0], file)
