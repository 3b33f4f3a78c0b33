"""Loads a benchmark's model once before any timing starts.

This load does any download and conversion. It also records the device and the software versions.
"""

import os
import platform
import re
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import genloop
from genloop.bench.job import BenchJob
from genloop.bench.variables import provider_variables
from genloop.providers.wheels import onnxruntime_wheels, version_of
from genloop_models.store.fingerprints import file_sha256

_RECORDED_PACKAGES = ("numpy", "tokenizers", "hip-python", "onnxruntime-genai")
_LIBRARY = re.compile(r"\.(dll|so(\.\d+)*)$", re.I)


@dataclass(frozen=True)
class ResolvedModel:
    """The execution provider and model files with which to benchmark one configuration.

    They are chosen by loading the model once before any timing, so that all timed runs use the same
    ones.
    """

    provider: str
    source: str  # The decoder's ONNX file, or a compiled model's folder. It needs no conversion.
    folder: str
    context_length: int
    has_vision: bool
    image_tokens: int  # The tokens of the job's image, with the markers around it.
    identity: dict[str, Any]  # Versions, hardware and hashes, for the results' metadata.


def first_load(job_fields: dict[str, Any]) -> dict[str, Any]:
    """Load a benchmark's model once, to find out which provider and files it uses.

    This runs in a worker process. It takes a `BenchJob` and returns a `ResolvedModel`, as dicts.
    """
    from genloop.bench.runtimes import TimedGenloop
    from genloop.providers.plugins import plugin_path
    from genloop_models.planning import compiled

    job, started = BenchJob(**job_fields), time.perf_counter()
    timed = TimedGenloop(job)
    seconds = time.perf_counter() - started
    with closing(timed.runtime) as runtime:
        package, device = runtime.package, runtime.device
        is_compiled = compiled.is_compiled(package.folder)
        plugin = plugin_path(device.ep_device) if device.ep_device else None
        identity = {
            "device": f"{device.provider.name} ({device.description})",
            "platform": platform.platform(),
            "genloop": genloop.__version__,
            "versions": _versions(),
            "host": {"cores": psutil.cpu_count(logical=False), "cpu": _cpu_name()},
            "family": package.model_type,
            "model_sha256": runtime.fingerprint,
            "precision": runtime.plan.precision,
            "int8_cache": runtime.plan.has_int8_cache,
            "library": plugin,
            "library_sha256": file_sha256(Path(plugin)) if plugin else None,
            "libraries_beside": _hash_sibling_libraries(Path(plugin)) if plugin else {},
            "environment": provider_variables(os.environ),
            "first_load_s": seconds,
        }
        return {
            "provider": device.provider.name,
            "source": str(package.folder / ("" if is_compiled else package.graphs.decoder)),
            "folder": str(package.folder),
            "context_length": runtime.context_length,
            "has_vision": bool(package.graphs.vision),
            "image_tokens": timed.count_image_tokens(),
            "identity": identity,
        }


def _versions() -> dict[str, str]:
    installed = {name: version for name in _RECORDED_PACKAGES if (version := version_of(name))}
    return {"python": platform.python_version(), **onnxruntime_wheels(), **installed}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")  # `platform.processor` is empty on Linux.
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _hash_sibling_libraries(plugin: Path) -> dict[str, str]:
    """Return `{file name: SHA-256}` for the other libraries loaded from a plugin's folder.

    The hashes record which build of an execution provider plugin was benchmarked. Two builds of
    AMD's plugin can have an identical `plugin` file, and differ only in these libraries.
    """
    if psutil.MACOS:  # psutil has no memory_maps there.
        return {}
    plugin = plugin.resolve()
    mapped = {Path(region.path) for region in psutil.Process().memory_maps()} - {plugin}
    beside = (path for path in sorted(mapped) if path.parent == plugin.parent)
    return {path.name: file_sha256(path) for path in beside if _LIBRARY.search(path.name)}
