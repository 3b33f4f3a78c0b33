"""The double itself, through plain onnxruntime calls."""

import functools
import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from hip_double import Counters, build

PACKAGES = Path(__file__).parents[1] / "data" / "packages"
AMD = 0x1002
UMBRELLA = "AMDGPUExecutionProvider"


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """Registration is process-wide, so it happens where it cannot disturb other tests."""
    library = build(tmp_path_factory.getbasetemp().parent / "hip_double")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(run_test, library, *arguments).result()


@functools.cache
def register(library):
    for name in ("hipgpu", UMBRELLA):
        ort.register_execution_provider_library(name, str(library))
    return Counters(library)


def run_test(library, name, folder):
    counters = register(library)
    counters.reset()
    globals()[name].body(counters, folder)


def in_worker(body):
    def test(worker, tmp_path):
        worker(body.__name__, tmp_path)

    test.body = body
    return test


def device(name="hipgpu"):
    (found,) = [each for each in ort.get_ep_devices() if each.ep_name == name]
    return found


def open_session(model, name="hipgpu", options=None, config=None):
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    for key, value in {"session.disable_cpu_ep_fallback": "1", **(config or {})}.items():
        settings.add_session_config_entry(key, value)
    settings.add_provider_for_devices([device(name)], options or {})
    return ort.InferenceSession(model, settings, enable_fallback=False)


def graph_of(package):
    return PACKAGES / package / "model.onnx"


def from_text(text):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def allocate(shape, device_id=0):
    return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32, "gpu", device_id, AMD)


def view(session, pointer, shape):
    binding = session.io_binding()  # In 1.27, a value changes when its binding is reused.
    gpu = ort.OrtDevice.make("gpu", 0, AMD)._get_c_device()
    binding._iobinding.bind_output(session.get_outputs()[0].name, gpu, np.float32, shape, pointer)
    return binding.get_outputs()[0]


def first_case(package):
    case = json.loads((PACKAGES / package / "expected.json").read_text())["cases"][0]
    return case["prompt_ids"], case["generated_ids"]


def cache_shapes(session, rows):
    pasts = [each for each in session.get_inputs() if each.name.startswith("past_key_values")]
    sizes = [each.shape[3] if isinstance(each.shape[3], int) else 16 for each in pasts]
    return {
        each.name: (1, each.shape[1], rows, size) for each, size in zip(pasts, sizes, strict=True)
    }


def prompt_logits(session, prompt):
    shapes = cache_shapes(session, rows=0)
    feeds = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    feeds["input_ids"] = np.array([prompt])
    feeds["attention_mask"] = np.ones((1, len(prompt)), np.int64)
    feeds["position_ids"] = np.arange(len(prompt))[None]
    return session.run(["logits"], feeds)[0][0, -1]


def bind_in_place(session, rows=64):
    binding = session.io_binding()
    binding.bind_output("logits")
    cache = {name: allocate(shape) for name, shape in cache_shapes(session, rows).items()}
    for name, buffer in cache.items():
        binding.bind_ortvalue_input(name, buffer)
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
    return binding, cache


def step(session, binding, tokens, total):
    binding.bind_cpu_input("input_ids", np.array([tokens]))
    binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
    binding.bind_output("logits")
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()[0, -1]


@in_worker
def test_it_is_an_amd_gpu_with_two_kinds_of_memory(counters, folder):
    assert device().device.type == ort.OrtHardwareDeviceType.GPU
    assert device().device.vendor_id == AMD
    for kind in (ort.OrtDeviceMemoryType.DEFAULT, ort.OrtDeviceMemoryType.HOST_ACCESSIBLE):
        memory = device().memory_info(kind)
        assert (memory.device_mem_type, memory.device_vendor_id) == (kind, AMD)


@in_worker
def test_memory_is_counted_and_never_zeroed(counters, folder):
    before = counters.read().live_bytes
    assert allocate([0]).data_ptr() == 0
    buffer = allocate([10])
    assert np.isnan(buffer.numpy()).all()
    counts = counters.read()
    assert (counts.allocations, counts.largest_allocation) == (1, 40)
    assert counts.live_bytes == before + 40
    del buffer
    assert (counters.read().frees, counters.read().live_bytes) == (1, before)


@in_worker
def test_copies_between_views_are_counted_and_checked(counters, folder):
    session = open_session(graph_of("moe-gqa"))
    buffer = allocate([8])
    front, middle, back, beyond = (
        view(session, buffer.data_ptr() + i, [4]) for i in (0, 8, 16, 20)
    )
    front.update_inplace(np.arange(4, dtype=np.float32))
    ort.copy_tensors([front], [back])
    assert buffer.numpy().tolist() == [0, 1, 2, 3, 0, 1, 2, 3]
    counts = counters.read()
    assert (counts.uploads, counts.downloads, counts.host_transfer_bytes) == (1, 1, 48)
    assert (counts.device_transfers, counts.device_transfer_bytes) == (1, 16)

    for target, mistake in ((middle, "overlap"), (beyond, "outside allocated")):
        with pytest.raises(RuntimeError, match=mistake):
            ort.copy_tensors([front], [target])
    assert counters.read().fatals == 2


@in_worker
def test_in_place_decode_is_right_and_leaves_the_cache_where_it_is(counters, folder):
    session = open_session(graph_of("moe-gqa"))
    prompt, expected = first_case("moe-gqa")
    binding, cache = bind_in_place(session)
    tokens = [step(session, binding, prompt, len(prompt)).argmax()]
    counters.reset()
    while len(tokens) < len(expected):
        tokens.append(step(session, binding, tokens[-1:], len(prompt) + len(tokens)).argmax())
    assert tokens == expected

    counts = counters.read()
    logits_bytes = 512 * 4
    assert counts.largest_allocation == counts.largest_host_transfer == logits_bytes
    assert (counts.runs, counts.device_transfers) == (len(expected) - 1, 0)
    written = len(prompt) + len(expected) - 1
    for buffer in cache.values():
        assert np.isfinite(buffer.numpy()[:, :, :written]).all()
        assert np.isnan(buffer.numpy()[:, :, written:]).all()


@in_worker
def test_a_present_must_have_the_shape_of_its_past(counters, folder):
    session = open_session(graph_of("moe-gqa"))
    binding, _ = bind_in_place(session)
    binding.bind_ortvalue_output("present.0.key", allocate([1, 2, 65, 16]))
    with pytest.raises(RuntimeError, match=r"present\.0\.key was bound with the wrong shape"):
        step(session, binding, [2], 1)
    assert counters.read().fatals == 1


@in_worker
def test_an_output_must_not_overlap_an_input(counters, folder):
    session = open_session(graph_of("moe-gqa"))
    binding, cache = bind_in_place(session)
    binding.bind_ortvalue_output("present.0.key", cache["past_key_values.1.key"])
    with pytest.raises(RuntimeError, match=r"overlaps the input past_key_values\.1\.key"):
        step(session, binding, [2], 1)


@in_worker
def test_an_output_must_not_pass_an_input_through(counters, folder):
    session = open_session(from_text("g (float[2] x) => (float[2] y) { y = Identity(x) }"))
    with pytest.raises(Exception, match="merely passes x through"):
        session.run(None, {"x": np.ones(2, np.float32)})


@in_worker
def test_a_planned_failure_leaves_one_run_unwritten(counters, folder):
    session = open_session(graph_of("moe-gqa"))
    binding, cache = bind_in_place(session)
    counters.fail_silently(after_runs=1)
    assert np.isfinite(step(session, binding, [2], 1)).all()
    assert np.isnan(step(session, binding, [3], 2)).all()
    assert np.isnan(cache["past_key_values.0.key"].numpy()[:, :, 1]).all()
    assert np.isfinite(step(session, binding, [3], 2)).all()
    assert counters.read().silent_failures == 1


@in_worker
def test_softcap_is_ignored(counters, folder):
    model = onnx.load(graph_of("gemma2-oga-gqa"))
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    prompt, _ = first_case("gemma2-oga-gqa")

    def logits(softcap):
        for attribute in attributes:
            if attribute.name == "softcap":
                attribute.f = softcap
        session = open_session(model.SerializeToString())
        return step(session, bind_in_place(session)[0], prompt, len(prompt))

    assert (logits(0.01) == logits(0.0)).all()


@in_worker
def test_one_unknown_operator_leaves_the_whole_graph_to_the_cpu(counters, folder):
    model = graph_of("moe-static-attention")  # It has TensorScatter.
    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
        open_session(model)
    open_session(model, config={"session.disable_cpu_ep_fallback": "0"})
    assert counters.read().compilations == 0


@in_worker
def test_control_flow_is_taken_with_its_bodies(counters, folder):
    model = from_text("""
        g (bool c, float[2] x) => (float[2] y) <float[2] w = {3, 4}> {
            y = If(c) <
                then_branch = t () => (float[2] a) { a = Mul(x, w) },
                else_branch = e () => (float[2] b) <float one = {1}> { b = Add(x, one) }
            >
        }""")
    session = open_session(model)
    x = np.array([1, 2], np.float32)
    assert session.run(None, {"c": np.array(True), "x": x})[0].tolist() == [3, 8]
    assert session.run(None, {"c": np.array(False), "x": x})[0].tolist() == [2, 3]


@in_worker
def test_values_of_unknown_rank_are_counted(counters, folder):
    open_session(graph_of("moe-gqa"))
    assert counters.read().unranked_values == 0
    text = "g (float[4] x, int64[N] s) => (int64 y) { r = Reshape(x, s)  y = Size(r) }"
    open_session(from_text(text))
    assert counters.read().unranked_values == 1


@in_worker
def test_an_exported_context_runs_without_its_source(counters, folder):
    source = shutil.copytree(PACKAGES / "moe-attention", folder / "source")
    (folder / "export").mkdir()
    config = {
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",
        "ep.context_file_path": str(folder / "export" / "model.onnx"),
    }
    open_session(source / "model.onnx", config=config)
    shutil.rmtree(source)
    moved = (folder / "export").rename(folder / "moved")

    logits = prompt_logits(open_session(moved / "model.onnx"), first_case("moe-attention")[0])
    with np.load(PACKAGES / "moe-attention" / "expected.npz") as expected:
        np.testing.assert_allclose(logits, expected["short.prompt_logits"], atol=1e-3)
    assert (counters.read().compilations, counters.read().context_loads) == (1, 1)


@in_worker
def test_the_umbrella_needs_its_profile_and_then_a_session(counters, folder):
    model = graph_of("moe-attention")
    device_id = device(UMBRELLA).memory_info(ort.OrtDeviceMemoryType.DEFAULT).device_id
    with pytest.raises(Exception, match="profile=hip"):
        open_session(model, UMBRELLA)
    with pytest.raises(Exception, match="unknown provider option artifact_format"):
        open_session(model, UMBRELLA, {"profile": "hip", "artifact_format": "NATIVE"})
    assert allocate([4], device_id).data_ptr() == 0

    session = open_session(model, UMBRELLA, {"profile": "hip"})
    assert allocate([4], device_id).data_ptr() != 0
    prompt, expected = first_case("moe-attention")
    assert prompt_logits(session, prompt).argmax() == expected[0]
