"""The time that a step would take if it only read its weights and its cache once."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import psutil

import workloads
from genloop.bench.columns import Row
from genloop.providers.table import PROVIDERS
from genloop_kv import STORAGE_TYPES
from genloop_models.package.package import read_package
from genloop_models.planning.cache import prepare_model
from genloop_models.planning.prepared import PlanOptions

_FLOATS = 1 << 28


def distance(folder: Path, provider: str, length: int, step_ms: float) -> Row:
    plan = prepare_model(read_package(folder), PlanOptions(PROVIDERS[provider].capabilities)).plan
    size = workloads.weight_bytes_per_step(folder) + sum(
        min(group.window or length, length)
        * t.heads
        * t.head_size
        * STORAGE_TYPES[t.dtype].itemsize
        for group in plan.groups
        for t in group.tensors
    )
    rate = bandwidth(provider)
    floor_ms = size / rate * 1000
    return {
        "Tokens": length,
        "MB read": size / 1e6,
        "GB/s": rate / 1e9,
        "Floor, ms": floor_ms,
        "Step / floor": step_ms / floor_ms,
    }


@cache
def bandwidth(provider: str) -> float:
    """Bytes a second, at best of ten tries."""
    run, size = _device_pass() if provider == "cuda" else _host_pass()
    times = []
    for _ in range(10):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return size / min(times)


def _host_pass():
    parts = np.array_split(np.ones(_FLOATS, np.float32), psutil.cpu_count(logical=False) or 1)
    pool = ThreadPoolExecutor(len(parts))
    return lambda: list(pool.map(np.max, parts)), 4 * _FLOATS


def _device_pass():
    """A copy, counting the bytes read and those written."""
    ort.preload_dlls()
    header = '<ir_version: 10, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(header + "g (float[n] x) => (float[n] y) { y = Identity(x) }")
    session = ort.InferenceSession(model.SerializeToString(), providers=["CUDAExecutionProvider"])
    binding, count = session.io_binding(), 4 * _FLOATS
    source, target = (
        ort.OrtValue.ortvalue_from_shape_and_type([count], np.float32, "cuda") for _ in "xy"
    )
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", target)
    return lambda: session.run_with_iobinding(binding), 8 * count
