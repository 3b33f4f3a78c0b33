"""Finds and opens devices. If a provider cannot be opened, the error says what to install."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

from genloop.kernels.gpu import Gpu, KernelError
from genloop.kernels.hip import HipGpu, supports_fused_kernels
from genloop.providers import cuda_driver, hip_memory, hip_runtime, plugins
from genloop.providers.device import HOST, Device, SessionConfig, available_host_bytes
from genloop.providers.memory import (
    CudaMemory,
    GraphCopiedMemory,
    MemoryLocation,
    StridedMemory,
    ViewCopiedMemory,
    copier_graph,
)
from genloop.providers.table import (
    ORT_VERSION,
    PROVIDERS,
    UNKNOWN_PLUGIN,
    Provider,
    adapt_to_ort_version,
    get_provider,
    without_int8_cache,
    without_newest_kernels,
)
from genloop_kv import Memory
from genloop_models.errors import ArgumentError, ProviderError
from genloop_models.package.weights import SerialisedGraph

logger = logging.getLogger("genloop")

_AMPERE = 8
_MAX_SCORE_BYTES = 2 << 30


def devices_to_try(name: str, device_id: int, library: Path | None) -> Iterator[Device]:
    """Yield the devices on which to try loading a model, best first.

    `name` is a provider's name, or "auto" to try every provider that has a usable hardware device.
    `library` is the path of a provider plugin. If `library` is given, only that plugin is tried.
    """
    if library and name not in PROVIDERS:
        yield _open_by_library(library, device_id, None if name == "auto" else name)
    elif name != "auto":
        yield open_device(get_provider(name), device_id, library)
    else:
        for provider in PROVIDERS.values():
            try:
                device = open_device(provider, device_id, None)
            except ProviderError as reason:
                logger.debug("%s", reason)
                continue
            if device.is_hardware:
                yield device
        if device_id:
            raise ProviderError(f"No provider that can run the model has a device {device_id}.")


def open_device(provider: Provider, device_id: int, library: Path | None) -> Device:
    try:
        return _OPENERS.get(provider.name, _open_generic)(provider, device_id, library)
    except ProviderError as reason:
        advice = f" Install: {provider.install_hint}." if provider.install_hint else ""
        raise ProviderError(
            f"The {provider.name} provider is not available: {reason}.{advice} `genloop doctor` "
            "shows what was found."
        ) from reason


def check_device(device: Device) -> None:
    """Check that a provider's libraries load. Creating a session is the only reliable test."""
    if device.location.kind != "cpu" and device.provider.capabilities.supported_operators is None:
        device.create_session(_copier(), SessionConfig(1))


def _open_by_library(library: Path, device_id: int, name: str | None) -> Device:
    """Open a plugin's device from its library's path.

    If `name` is None, the provider is inferred from the library's file name.
    """
    if name is None and plugins.is_hip_library(library):
        return open_device(PROVIDERS["hip"], device_id, library)
    if name is None and "webgpu" in library.name.lower():
        return open_device(PROVIDERS["webgpu"], device_id, library)
    name = name or re.sub(r"^(lib)?(onnxruntime_providers_)?|(_plugin)?\..*$", "", library.name)
    capabilities = replace(UNKNOWN_PLUGIN.capabilities, name=name)
    provider = replace(UNKNOWN_PLUGIN, capabilities=capabilities, config_names=(name.lower(),))
    return open_device(adapt_to_ort_version(provider), device_id, library)


def _open_cpu(provider: Provider, device_id: int, library: Path | None) -> Device:
    if library:
        raise ArgumentError("ep_library names a plugin, which provider='cpu' would not use.")
    _pick_device([HOST], device_id)
    return HOST


def _open_cuda(provider: Provider, device_id: int, library: Path | None) -> Device:
    if library:
        ep_device = _pick_device(plugins.plugin_devices(library, provider.ort_name), device_id)
    else:
        _require_built_in(provider)
        ep_device = None
    name = _pick_device(cuda_driver.device_names(), device_id)
    context = cuda_driver.primary_context(device_id)
    ort.preload_dlls()
    # Its kernels print needless warnings through the process's logger, not the session's.
    ort.set_default_logger_severity(3)
    if context.compute_capability_major() < _AMPERE:
        provider = without_int8_cache(without_newest_kernels(provider), "before Ampere")
    # With room for larger attention scores, a long prompt keeps to whole chunks, which are quicker.
    roomier = min(context.total_bytes() // 32, _MAX_SCORE_BYTES)
    return Device(
        replace(provider, max_score_bytes=max(provider.max_score_bytes, roomier)),
        name,
        MemoryLocation("cuda", device_id),
        context.free_bytes,
        lambda opened: CudaMemory(opened.location, context),
        ep_device,
        forced_options={"device_id": str(device_id)},
        total_bytes=context.total_bytes(),
        make_gpu=lambda: _cuda_gpu(device_id),
    )


def _cuda_gpu(device_id: int) -> Gpu:
    try:
        from genloop.kernels.cuda import CudaGpu
    except ImportError as cause:
        raise KernelError(f"cuda-bindings cannot be imported ({cause})") from None
    return CudaGpu(device_id)


def _open_migraphx(provider: Provider, device_id: int, library: Path | None) -> Device:
    if library:
        return _open_generic(provider, device_id, library)
    _require_built_in(provider)
    return Device(provider, f"AMD GPU {device_id}", forced_options={"device_id": str(device_id)})


def _open_webgpu(provider: Provider, device_id: int, library: Path | None) -> Device:
    library = library or plugins.wheel_library("onnxruntime_ep_webgpu")
    if not library:
        raise ProviderError("its plugin is not installed")
    if ORT_VERSION < (1, 30):  # The plugin rejects the buffers that older versions allocate.
        raise ProviderError(f"it needs onnxruntime 1.30 or later, and this is {ort.__version__}")
    device = _pick_device(plugins.plugin_devices(library, "webgpu"), device_id)
    if not plugins.is_gpu(device):
        # From 32 tokens on it uses an attention kernel that SwiftShader miscomputes.
        provider = replace(provider, max_step_tokens=31)
    return Device(
        provider,
        _describe(device),
        _location(device),
        lambda: None,
        _graph_copied_memory,
        device,
        is_hardware=plugins.is_gpu(device),
    )


def _open_hip(provider: Provider, device_id: int, library: Path | None) -> Device:
    library = library or plugins.find_hip_library()
    if not library:
        raise ProviderError(f"AMD's plugin was not found ({hip_runtime.describe_gpus()})")
    umbrella = plugins.is_umbrella(library)
    devices = plugins.plugin_devices(library, "AMDGPUExecutionProvider" if umbrella else "hipgpu")
    if not devices:
        raise ProviderError(
            f"{library} found no AMD GPU ({hip_runtime.describe_gpus(library.parent)})"
        )
    if device_id:
        raise ProviderError(
            f"device_id is {device_id}, but it always computes on the first GPU that HIP sees. "
            f"Leave device_id out, and set HIP_VISIBLE_DEVICES={device_id} before Python starts"
        )
    device, folder = devices[0], library.parent
    hip = hip_runtime.load(folder)
    if not hip:
        provider = replace(provider, why_no_fused_kernels=hip_runtime.describe_gpus(folder))
    elif not supports_fused_kernels(architecture := hip.devices[0].architecture):
        why = f"they are for RDNA 3, 3.5 and 4, and this GPU is a {architecture}"
        provider = replace(provider, why_no_fused_kernels=why)
    if hip_runtime.has_wave64(hip):
        # Such a GPU gets no fused attention.
        provider = without_int8_cache(replace(provider, ragged_batches=False), "on Instinct GPUs")

    def free_weight_bytes() -> int | None:
        return now.free_bytes if (now := hip_memory.try_memory_info(device_id, folder)) else None

    def make_memory(opened: Device) -> Memory:
        where, free_bytes = opened.location, opened.free_bytes
        if hip and opened.make_gpu:
            return hip_memory.HipMemory(where, hip)
        return StridedMemory(where, free_bytes, hip) if hip else ViewCopiedMemory(where, free_bytes)

    memory = hip_memory.try_memory_info(device_id, folder)
    return Device(
        provider,
        hip.devices[0].name if hip else _describe(device),
        _location(device),
        available_host_bytes,  # The provider's own caches are pinned host memory.
        make_memory,
        device,
        # Left to itself, AMD's umbrella plugin picks MIGraphX or DirectML on most GPUs.
        forced_options={"profile": "hip"} if umbrella else {},
        option_prefix="ep.hipgpu.",
        total_bytes=memory.total_bytes if memory else None,
        free_weight_bytes=free_weight_bytes,
        make_gpu=partial(HipGpu, hip.library, folder) if hip else None,
    )


def _open_generic(provider: Provider, device_id: int, library: Path | None) -> Device:
    """Open a device for a provider that genloop has no special code for.

    The device keeps its KV cache in host memory.
    """
    if library is None:
        _require_built_in(provider)
        return Device(provider, f"device {device_id}", forced_options={"device_id": str(device_id)})
    device = _pick_device(plugins.plugin_devices(library, provider.name), device_id)
    return Device(provider, _describe(device), ep_device=device)


_OPENERS: dict[str, Callable[[Provider, int, Path | None], Device]] = {
    "cpu": _open_cpu,
    "cuda": _open_cuda,
    "hip": _open_hip,
    "migraphx": _open_migraphx,
    "webgpu": _open_webgpu,
}


def _require_built_in(provider: Provider) -> None:
    if provider.ort_name not in ort.get_available_providers():
        raise ProviderError(f"this build of onnxruntime {ort.__version__} lacks it")


def _pick_device(devices: list[Any], index: int) -> Any:
    if not devices:
        raise ProviderError("it found no device")
    if index >= len(devices):
        raise ProviderError(f"device_id is {index}, but it has {len(devices)} device(s)")
    return devices[index]


def _describe(ep_device: Any) -> str:
    hardware = ep_device.device
    default = f"{hardware.vendor} {hardware.type.name}".strip()
    return str(hardware.metadata.get("Description", default))


def _location(ep_device: Any) -> MemoryLocation:
    memory = ep_device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    if memory is None:
        raise ProviderError("its plugin has no device memory")
    return MemoryLocation("gpu", memory.device_id, memory.device_vendor_id)


def _copier() -> SerialisedGraph:
    return SerialisedGraph("a helper graph", copier_graph(), ".", 0, compiled=False)


def _graph_copied_memory(device: Device) -> Memory:
    return GraphCopiedMemory(
        device.location, device.free_bytes, device.create_session(_copier(), SessionConfig(1))
    )
