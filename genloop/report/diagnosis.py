"""Gathers the facts for `genloop doctor`: what is installed, which devices open, what is wrong."""

import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import genloop
from genloop.bench import roctx
from genloop.providers import wheels
from genloop_models.errors import GenloopError
from genloop_models.files import cache_dir

if TYPE_CHECKING:
    from genloop.providers.device import Device

FORMAT_VERSION = 1
EXTRAS = {
    "pillow": "images",
    "av": "audio",
    "llguidance": "structured",
    "fastapi": "server",
    "ray": "ray",
    "hip-python": "hip",
    "onnxruntime-ep-webgpu": "webgpu",
    "onnxruntime-genai": "oga",
    "matplotlib": "plot",
}
_DEPENDENCIES = ("numpy", "onnx-ir", "tokenizers", "huggingface_hub")
_MAX_DEVICES = 64

Facts = dict[str, Any]


def diagnose(plugin_paths: Sequence[str] = ()) -> Facts:
    """Return the diagnostic facts that `genloop doctor --json` prints.

    A provider plugin in `plugin_paths` that cannot open any device is listed as a problem.
    """
    installed = wheels.onnxruntime_wheels()
    installed |= {n: version for n in wheels.AMD_PROVIDERS if (version := wheels.version_of(n))}
    others = {name: wheels.version_of(name) for name in (*_DEPENDENCIES, *EXTRAS)}
    facts: Facts = {
        "format_version": FORMAT_VERSION,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {"genloop": genloop.__version__, **installed, **others},
        "cache": str(cache_dir()),
        "providers": [],
        "hip_runtime": None,
        "roctx": roctx.library_name(),
        "problems": [],
    }
    try:
        facts["providers"] = _describe_providers(plugin_paths)
    except (ImportError, AttributeError) as cause:
        return facts | {"problems": wheels.find_problems(cause)}
    facts["problems"] = wheels.find_problems(None)
    from genloop.providers import hip_runtime, plugins

    named = filter(plugins.is_hip_library, map(Path, plugin_paths))
    plugin = next(named, plugins.find_hip_library())
    facts["hip_runtime"] = hip_runtime.describe_gpus(plugin.parent if plugin else None)
    for entry in facts["providers"]:
        if entry["library"] and entry["error"]:
            facts["problems"].append(f"{entry['library']} was named, but does not load.")
    return facts


def _describe_providers(plugin_paths: Sequence[str]) -> list[Facts]:
    from genloop.providers.table import PROVIDERS

    named = [_describe_provider("auto", library) for library in plugin_paths]
    opened = {entry["name"] for entry in named}
    others = [_describe_provider(name, None) for name in PROVIDERS if name not in opened]
    for entry in others:
        if entry["name"] == "hip":
            entry["library"] = os.environ.get("AMDGPU_EP_PATH") or None
    return [*named, *others]


def _describe_provider(name: str, plugin_path: str | None) -> Facts:
    """Describe an execution provider and the devices that it can open.

    If no device opens, the result holds the error message.
    """
    entry: Facts = {"name": "plugin" if plugin_path else name, "library": plugin_path}
    entry |= {"devices": [], "error": None}
    try:
        for provider_name, device in _describe_devices(name, plugin_path):
            entry["name"] = provider_name
            entry["devices"].append(device)
    except GenloopError as reason:
        if not entry["devices"]:  # After a device, the error only marks the end of the list.
            text = str(reason).partition(" `genloop doctor`")[0]
            entry["error"] = text.rpartition("provider is ")[2]
    return entry


def _describe_devices(name: str, plugin_path: str | None) -> Iterator[tuple[str, Facts]]:
    """Open a provider's devices one by one, and yield (provider name, device facts) for each.

    The devices cannot be counted in advance, so this opens index 0, 1, 2 and so on. The first index
    that does not exist raises GenloopError, which is the normal end of the iteration.
    """
    from genloop.providers.discovery import check_device, devices_to_try

    for index in range(_MAX_DEVICES):
        device = next(devices_to_try(name, index, Path(plugin_path) if plugin_path else None))
        check_device(device)
        yield (
            # A plugin's name is known only once it has opened.
            device.provider.name,
            {
                "index": index,
                "description": device.description,
                "free_bytes": device.room_for_weights(),
                "is_hardware": device.is_hardware,
                **(_fused_kernel_status(device) if device.provider.needs_fused_trial else {}),
            },
        )


def _fused_kernel_status(device: "Device") -> Facts:
    """Return the cached results of testing genloop's fused GPU kernels on a device.

    "verdicts" lists one result per tested model. "why_no_fused_kernels" says why the device cannot
    run the fused kernels, or is "" if it can.
    """
    from genloop.providers import verdicts

    why, found = device.provider.why_no_fused_kernels, []
    try:
        found = [] if why else verdicts.read_all(device)
    except GenloopError as reason:
        why = str(reason)
    return {"why_no_fused_kernels": why, "verdicts": [verdict.as_json() for verdict in found]}


def fused_kernel_lines(device_facts: Facts) -> list[str]:
    """Return lines that say how genloop's fused kernels did when tested on a device.

    The list is empty if the device's provider runs no such test.
    """
    if "verdicts" not in device_facts:
        return []
    if why := device_facts["why_no_fused_kernels"]:
        return [f"not available: {why}"]
    lines = [f"{verdict['model']}: {verdict['summary']}" for verdict in device_facts["verdicts"]]
    return lines or ["not tried yet with this driver and build. A model's first load tries them"]
