"""Runnable copies of the workloads: random weights, and the settings that suit OGA best.

The graphs in workloads/ are mobius exports with Gemma-4 26B-A4B's attention geometry. Every large
tensor starts at offset 0 of one of four files, so a 7.5 GB model needs 1.5 GB of disk.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from genloop import DEFAULT_MODEL
from genloop_models.source.opening import open_checkpoint

SOURCES = Path(__file__).parent / "workloads"
_PERIOD = 33_554_393  # A prime, so that repeated values never line up with a matrix row.


def workload(name: str, work: Path) -> Path:
    folder = work / name
    if not (folder / "filled").exists():
        shutil.copytree(SOURCES / name, folder, dirs_exist_ok=True)
        _fill(folder)
        (folder / "filled").touch()
    return folder


def at_its_best(name: str, work: Path) -> Path:
    """On the CPU: the operator's own windowed cache, and chunks. On a GPU: graph capture."""
    folder = work / f"{name}-best"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(workload(name, work), folder, copy_function=_link_or_copy)
    config = json.loads((folder / "genai_config.json").read_text())
    decoder = config["model"]["decoder"]
    if name.startswith("gpu"):
        decoder["session_options"]["provider_options"][0]["cuda"]["enable_cuda_graph"] = "1"
    else:
        layers, size = _let_operators_evict(folder / "model.onnx")
        sliding = {"slide_key_value_cache": False, "slide_inputs": False, "cache_slack": 256}
        decoder["sliding_window"] = {"window_size": size, "layers": layers, **sliding}
        config["search"]["chunk_size"] = 256
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def oga_int4_export(work: Path) -> Path:
    """The default model from OGA's own builder, which needs the `builder` extra."""
    folder = work / "smollm2-oga-int4"
    if not (folder / "genai_config.json").exists():
        builder = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
        places = ["-i", open_checkpoint(DEFAULT_MODEL), "-o", folder, "-c", work / "builder"]
        subprocess.run([*builder, *map(str, places)], check=True)
    return folder


def weight_bytes_per_step(folder: Path) -> int:
    """The weights of every product, with only the routed experts. Tables are not counted."""
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    config = folder / "config.json"
    settings = json.loads(config.read_text()) if config.exists() else {}
    settings = settings.get("text_config", settings)
    routed = (settings.get("top_k_experts") or 1) / (settings.get("num_experts") or 1)
    read = {
        name
        for node in graph.node
        if node.op_type.startswith(("MatMul", "Transpose", "MoE", "QMoE"))
        for name in node.input
    }
    return int(
        sum(
            np.prod(tensor.dims)
            * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            * (routed if ".experts." in tensor.name else 1)
            for tensor in graph.initializer
            if tensor.name in read
        )
    )


def _link_or_copy(source: str, target: str) -> None:
    (os.link if source.endswith(".bin") else shutil.copyfile)(source, target)


def _let_operators_evict(path: Path) -> tuple[list[int], int]:
    model, windows = onnx.load(path, load_external_data=False), {}
    nodes = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    for layer, node in enumerate(nodes):
        for size in [a.i for a in node.attribute if a.name == "local_window_size"]:
            node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
            windows[layer] = size
            for value in (*model.graph.input, *model.graph.output):
                if value.name in (*node.input[3:5], *node.output[1:]):
                    value.type.tensor_type.shape.dim[2].dim_param = "window_rows"
    path.write_bytes(model.SerializeToString())
    return list(windows), max(windows.values())


def _location(tensor: onnx.TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def _fill(folder: Path) -> None:
    largest: dict[str, tuple[int, int]] = {}
    for tensor in onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer:
        if name := _location(tensor):
            wanted = int(np.prod(tensor.dims)), tensor.data_type
            largest[name] = max(largest.get(name, wanted), wanted)
    for name, (count, data_type) in largest.items():
        values = _values(name, min(count, _PERIOD)).astype(
            onnx.helper.tensor_dtype_to_np_dtype(data_type)
        )
        np.resize(values, count).tofile(folder / name)


def _values(file_name: str, count: int) -> np.ndarray:
    random = np.random.default_rng(0)
    if file_name == "ones.bin":
        return np.ones(count)
    if file_name == "rand.bin":
        return random.standard_normal(count, np.float32) * 0.02
    angles = random.random(count) * 6.28
    return np.cos(angles) if file_name == "cos.bin" else np.sin(angles)
