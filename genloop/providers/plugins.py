"""Finds execution providers' plugin libraries, and registers them with onnxruntime."""

import importlib
import locale
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort

from genloop_models.errors import ProviderError

_WINDOWS = sys.platform == "win32"
_UMBRELLA = "amdgpu-ep.dll" if _WINDOWS else "libamdgpu-ep.so"
_DIRECT = "hipgpu.dll" if _WINDOWS else "libhipgpu.so"

_lock = threading.Lock()
_registered_names: dict[Path, str] = {}


def wheel_library(module: str) -> Path | None:
    with suppress(ImportError, AttributeError, OSError, RuntimeError):  # It may be half installed.
        return Path(importlib.import_module(module).get_library_path())
    return None


def find_hip_library() -> Path | None:
    """Return the path of AMD's execution provider plugin, or None if it is not found.

    If the environment variable AMDGPU_EP_PATH is set, it names the plugin's file or folder.
    Otherwise the search tries AMD's wheel, and then onnxruntime's own folder.
    """
    configured = os.environ.get("AMDGPU_EP_PATH")
    if configured and not Path(configured).is_dir():
        return Path(configured)
    if not configured and (library := wheel_library("onnxruntime_ep_amdgpu")):
        return library
    folder = Path(configured) if configured else Path(ort.__file__).parent / "capi"
    return next((folder / n for n in (_UMBRELLA, _DIRECT) if (folder / n).exists()), None)


def is_hip_library(library: Path) -> bool:
    return "hipgpu" in library.name.lower() or is_umbrella(library)


def is_umbrella(library: Path) -> bool:
    """Return whether this is AMD's amdgpu-ep, which delegates to HIP, MIGraphX or DirectML."""
    return "amdgpu" in library.name.lower()


def plugin_devices(library: Path, name: str) -> list[Any]:
    """Return the devices of an execution provider plugin, with GPUs first.

    The first call registers `library` with onnxruntime under `name`. If that name is taken, a
    number is appended.
    """
    library = library.absolute()
    if not library.is_file():
        raise ProviderError(f"its library {library} does not exist")
    with _lock:
        if library not in _registered_names and not _devices_of(library):
            taken = {*_registered_names.values(), *(ep.ep_name for ep in ort.get_ep_devices())}
            name = f"{name}{len(taken)}" if name in taken else name
            _expose_dll_folders(library)
            try:
                ort.register_execution_provider_library(name, str(library))
            except Exception as cause:
                raise ProviderError(f"its library {library} did not load: {cause}") from cause
            _registered_names[library] = name
    return sorted(_devices_of(library), key=lambda device: not is_gpu(device))


def is_gpu(ep_device: Any) -> bool:
    return bool(ep_device.device.type == ort.OrtHardwareDeviceType.GPU)


def _devices_of(library: Path) -> list[Any]:
    return [device for device in ort.get_ep_devices() if Path(plugin_path(device)) == library]


def plugin_path(ep_device: Any) -> str:
    """Return the path of the plugin that supplies a device, or "" for a built-in provider."""
    try:
        return str(ep_device.ep_metadata.get("library_path", ""))
    except UnicodeDecodeError as error:
        # onnxruntime records the path in Windows' code page, and then reads it as UTF-8.
        return error.object.decode(locale.getencoding(), "replace")


def _expose_dll_folders(library: Path) -> None:
    """On Windows, let the plugin load the DLLs in its own folder and in pip-installed ROCm."""
    if sys.platform == "win32":
        site = Path(ort.__file__).parent.parent
        for folder in (library.parent, *site.glob("_rocm_sdk_*/bin")):
            os.add_dll_directory(str(folder))
            _prepend("PATH", folder)
        if is_hip_library(library):
            # The HIP provider's compiler links against import libraries in the plugin's folder.
            _prepend("LIB", library.parent)


def _prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
