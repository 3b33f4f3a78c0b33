"""What the preflight says of a graph is what the provider then does with it."""

import itertools
import re
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import genloop
import lossless
from derived import edited_graph
from genloop.decoder import decoder
from genloop.providers.table import PROVIDERS
from genloop.runtime.loading import LoadOptions, plan_model
from genloop.verify import verification as verifying
from genloop_models.graph.preflight import find_problems
from gpus import plan_of
from hip_double import faults
from random_checkpoints import random_checkpoint
from support import DATA, cases, check_case, copy_package, random_tokens

HIP = PROVIDERS["hip"].capabilities


@pytest.mark.parametrize("name", faults.CASES)
def test_the_preflight_refuses_just_what_goes_wrong(hip_library, name):
    case = faults.CASES[name]
    found = find_problems(ir.from_proto(case.model()), HIP)
    command = [sys.executable, faults.__file__, hip_library, name]
    printed = subprocess.run(command, capture_output=True, text=True).stdout.split()
    assert printed[0] == "started"
    if case.refusal:
        assert len(found) == 1
        assert re.search(case.refusal, found[0])
        assert printed[1:] != ["right"]
    else:
        assert (found, printed[1:]) == ([], ["right"])


@pytest.mark.parametrize(
    ("bits", "block", "zero_points", "refusal"),
    [
        (4, 32, "uint8", ""),
        (8, 16, "uint8", ""),
        (4, 16, "uint8", "a block of under 32 weights"),
        (4, 32, "float16", "input 3 of type float16"),
        (8, 32, "float16", "input 3 of type float16"),
    ],
)
def test_quantised_forms_that_give_wrong_logits_are_refused(bits, block, zero_points, refusal):
    case = faults.Case(
        f"(float16[S,64] x, uint8[?] w, float16[?] s, {zero_points}[?] z) => (float16[S,128] y) "
        f"{{ y = com.microsoft.MatMulNBits<K=64, N=128, bits={bits}, block_size={block}>"
        "(x, w, s, z) }"
    )
    found = find_problems(ir.from_proto(case.model()), HIP)
    assert [refusal in problem for problem in found] == [True] * bool(refusal)


def _matmul(inputs, outputs, bits=4, block=32):
    return (
        f"(float16[S,{inputs}] x, uint8[?] w, float16[?] s) => (float16[S,{outputs}] y) {{ y = "
        f"com.microsoft.MatMulNBits<K={inputs}, N={outputs}, bits={bits}, block_size={block}>"
        "(x, w, s) }"
    )


def _experts(count=4, chosen=2, width=128, size=128, block=32, scales="float16"):
    return (
        f"(float16[S,{width}] x, float16[S,{count}] r, uint8[{count},{2 * size},{width // 2}] a, "
        f"{scales}[?] s, uint8[{count},{width},{size // 2}] b) => (float16[S,{width}] y) {{ y = "
        f'com.microsoft.QMoE<k={chosen}, block_size={block}, activation_type="swiglu", '
        'swiglu_fusion=1>(x, r, a, s, "", b, s) }'
    )


def _lookup(codes, blocks):
    return (
        f"({codes}[9,?] w, int64[S] i, float16[9,{blocks}] s, {codes}[9,?] z) => (float16[S,?] y) "
        "{ y = com.microsoft.GatherBlockQuantized<block_size=32>(w, i, s, z) }"
    )


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        (_matmul(96, 64), "at most 64 outputs"),
        (_matmul(96, 65), ""),
        (_matmul(128, 64), ""),
        (_matmul(96, 64, bits=8), ""),
        (_matmul(96, 80, block=64), "ends within a block"),
        (_matmul(80, 80, bits=8), "ends within a block"),
        (_matmul(80, 80), ""),
        (_experts(300, 16), ""),
        (_experts(300, 17), "k=17"),
        (_experts(1025), "over 1,024 experts"),
        (_experts(width=64, size=96), "at most 64 outputs"),
        (_experts(width=96, size=32), "at most 64 outputs"),
        (_experts(size=96, block=64), "ends within a block"),
        (_experts(scales="float"), "of type float32"),
        (_lookup("uint8", 4), ""),
        (_lookup("uint8", 3), "an odd number of blocks"),
        (_lookup("uint4", 4), "of type uint4"),
    ],
    ids=lambda value: value[-60:],
)
def test_quantised_sizes_that_give_wrong_results_are_refused(text, refusal):
    found = find_problems(ir.from_proto(faults.Case(text).model()), HIP)
    assert {refusal in problem for problem in found} == ({True} if refusal else set())


@pytest.mark.filterwarnings("ignore:This provider routes experts only")
def test_narrow_matrices_and_experts_are_padded_and_give_the_same_logits(hip_library, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    source = lossless.write_checkpoint("gemma4-moe", tmp_path, 4, **layers)
    options = LoadOptions("hip", precision="int4", ep_library=hip_library)
    planned = plan_model(options.planning_device(), source, options)
    converted = ir.load(planned.package.folder / planned.package.graphs.decoder)
    narrow = {
        problem.split()[0] for problem in find_problems(converted, HIP) if "64 outputs" in problem
    }
    assert narrow == {"com.microsoft.MatMulNBits", "com.microsoft.QMoE"}
    result = verifying.verify(source, options, None)
    assert (result.passes, set(result.comparisons)) == (True, {"text", "images"})


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_reduction_is_refused_just_where_the_kernels_arithmetic_is_wrong(keepdims):
    """The kernel takes the last sizes that the input and the result share for its stride."""
    choices = [axes for count in (1, 2, 3) for axes in itertools.combinations((0, 1, -1), count)]
    for shape, axes in itertools.product(itertools.product((1, 2, 3), repeat=3), choices):
        x = np.random.default_rng(0).random(shape)
        right, stride = x.mean(axes, keepdims=keepdims), 1
        for size, other in zip(shape[::-1], right.shape[::-1], strict=False):
            if size != other:
                break
            stride *= size
        computed = x.reshape(-1, x.size // right.size, stride).mean(1)
        text = f"""<ir_version: 8, opset_import: ["" : 17]> g (float{list(shape)} x) => (y)
            {{ y = ReduceMean<axes={list(axes)}, keepdims={int(keepdims)}>(x) }}"""
        found = find_problems(ir.from_proto(onnx.parser.parse_model(text)), HIP)
        assert bool(found) != np.allclose(computed.ravel(), right.ravel()), (shape, axes)


def test_shapes_are_followed_through_onnxruntimes_own_operators():
    text = """<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
        g (float16[B,S,64] x, uint8[64,2,16] codes, float16[64,2] scales) => (float16[B,?,8] y)
        <int64[4] by_head = {0, 0, 8, 8}, int64[3] merged = {0, -1, 8}> {
            p = com.microsoft.MatMulNBits<K=64, N=64, block_size=32>(x, codes, scales)
            q = com.microsoft.FastGelu(p)
            heads = Reshape(q, by_head)
            y = Reshape(heads, merged)
        }"""
    (found,) = find_problems(ir.from_proto(onnx.parser.parse_model(text)), HIP)
    assert "does not follow from its types" in found


def test_an_encoder_that_would_be_misread_refuses_images_but_not_text(on_hip, tmp_path):
    folder = copy_package("edge-split-gqa", tmp_path / "model")
    with edited_graph(folder / "vision_encoder" / "model.onnx") as graph:
        graph.node.append(
            helper.make_node("Split", ["pixel_values"], ["a", "b"], "halves", num_outputs=2)
        )
    with on_hip(folder) as model:
        check_case(model, cases("edge-split-gqa")["short"])
        with pytest.raises(genloop.ProviderError, match="'halves': a result that nothing reads"):
            check_case(model, cases("edge-split-gqa")["image"])


def test_a_graph_with_functions_is_compiled_once(on_hip, counters):
    on_hip("moe-gqa").close()
    assert counters.read().claims == 1


@pytest.fixture
def transposed(tmp_path):
    """As mobius exports a model of real size: every matrix is stored by rows, then transposed."""
    folder = copy_package("edge-split-gqa", tmp_path / "model")
    model = onnx.load(path := folder / "decoder" / "model.onnx")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for name in [node.input[1] for node in model.graph.node if node.op_type == "MatMul"]:
        rows = np.ascontiguousarray(numpy_helper.to_array(stored[name]).T)
        stored[name].CopyFrom(numpy_helper.from_array(rows, f"{name}.rows"))
        model.graph.node.insert(0, helper.make_node("Transpose", [f"{name}.rows"], [name]))
    onnx.save(model, path, save_as_external_data=True, location="rows.data")
    return folder


def test_transposed_weights_are_read_where_they_lie(on_hip, transposed):
    with on_hip(transposed) as model:
        assert "76 weights read without a transposed copy" in plan_of(model).rewrites
        assert plan_of(model).copied_bytes == 0
        check_case(model, cases("edge-split-gqa")["window_x5"])


def test_a_copy_of_the_weights_that_cannot_be_avoided_is_counted(on_hip, tmp_path, monkeypatch):
    folder = copy_package("moe-gqa", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        head = [node for node in graph.node if node.op_type == "MatMul"][-1]
        tensor = next(tensor for tensor in graph.initializer if tensor.name == head.input[1])
        tensor.dims[:] = tensor.dims[::-1]
        head.input[1] = "columns"
        graph.node.insert(0, helper.make_node("Transpose", [tensor.name], ["columns"]))
    with pytest.warns(genloop.GenloopWarning, match="copies 128.0 KiB of transposed weights"):
        on_hip(folder, rewrite=False).close()
    monkeypatch.setattr(decoder, "available_host_bytes", lambda: 100_000)
    with pytest.raises(genloop.OutOfMemoryError, match="copies 128.0 KiB of transposed weights"):
        on_hip(folder, rewrite=False)


def test_an_overflow_is_not_hidden_by_rounding_activations(on_hip, tmp_path):
    """NaN that is rounded to 8 bits becomes a number."""
    folder = random_checkpoint(
        tmp_path / "model",
        DATA / "families" / "qwen3",
        lambda name, values: values * 3000 if "up_proj" in name or "gate_proj" in name else values,
    )
    with (
        pytest.raises(genloop.ProviderError, match="overflowed float16"),
        on_hip(folder, precision="int4", prefill_chunk=4) as model,
    ):
        model.generate(random_tokens(5), max_new_tokens=2)
