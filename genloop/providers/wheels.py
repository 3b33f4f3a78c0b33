"""Diagnoses the installed onnxruntime wheels from their metadata, without importing them."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_BUILDS = ("", "-gpu", "-migraphx", "-rocm", "-directml", "-openvino", "-webgpu", "-qnn")
_AMD_RUNTIME = "onnxruntime-directml"
# AMD's two provider wheels, and the library that each supplies. Older wheels may have both.
AMD_PROVIDERS = {"onnxruntime-ep-amdgpu": "amdgpu-ep.dll", "onnxruntime-ep-hip": "hipgpu.dll"}
_PLACEHOLDER_VERSION = "0.0.0"  # An empty wheel of this version holds AMD's name on PyPI.
# With no index, pip can take neither a placeholder nor another build of onnxruntime-directml.
_INSTALL_AMD = (
    "install --force-reinstall --no-deps --no-index --find-links hipep-wheels/wheels "
    f"{_AMD_RUNTIME} {' '.join(AMD_PROVIDERS)}"
)


def version_of(distribution: str) -> str | None:
    return found.version if (found := _find(distribution)) else None


def onnxruntime_wheels() -> dict[str, str]:
    """Return the name and version of each installed onnxruntime build, such as onnxruntime-gpu.

    More than one entry means a broken install, because the builds overwrite each other's files.
    """
    names = (f"onnxruntime{build}" for build in _BUILDS)
    return {name: version for name in names if (version := version_of(name))}


def find_problems(import_error: Exception | None) -> list[str]:
    """Describe each problem with the installed wheels, with the commands that fix it.

    `import_error` is the exception from importing or using onnxruntime, or None if it works.
    """
    runtimes = list(onnxruntime_wheels())
    amd_remedy = _amd_remedy([name for name in runtimes if name != _AMD_RUNTIME])
    found = [f"{fault} {amd_remedy}" for fault in _faults_of_amd_providers()]
    if any(map(version_of, AMD_PROVIDERS)):
        remedy = amd_remedy
    elif runtimes:
        remedy = f"Run {_pip()} uninstall -y {' '.join(runtimes)}, then install only one."
    else:
        remedy = f"Run {_pip()} install onnxruntime."
    if len(runtimes) > 1:
        found.append(f"{' and '.join(runtimes)} overwrite each other's files. {remedy}")
    if import_error:
        found.append(f"onnxruntime is broken ({import_error}). {remedy}")
    return found


def _faults_of_amd_providers() -> Iterator[str]:
    installed = {name: found for name in AMD_PROVIDERS if (found := _find(name))}
    supplied = {file.name for found in installed.values() for file in found.files or ()}
    for name, library in AMD_PROVIDERS.items():
        if name not in installed:
            if library not in supplied and supplied & {*AMD_PROVIDERS.values()}:
                yield f"AMD's provider needs a second wheel, {name}, which is not installed."
        elif installed[name].version == _PLACEHOLDER_VERSION and library not in supplied:
            yield f"{name} {_PLACEHOLDER_VERSION} is an empty placeholder, not AMD's provider."


def _amd_remedy(other_runtimes: list[str]) -> str:
    commands = [f"uninstall -y {' '.join(other_runtimes)}"] if other_runtimes else []
    lines = "".join(f"\n  {_pip()} {command}" for command in (*commands, _INSTALL_AMD))
    return (
        "AMD's wheels are for Python 3.14 on Windows. Unpack the Python zip from "
        f"https://github.com/ROCm/hip-ep/releases into hipep-wheels, then run:{lines}"
    )


def _pip() -> str:
    """Return a shell command that runs this interpreter's pip, such as "python -m pip"."""
    # Avoid the interpreter's full path if possible: Windows shells disagree on how to quote it.
    found = shutil.which("python")
    if found and Path(found).parent == Path(sys.executable).parent:
        return "python -m pip"
    return f'"{sys.executable}" -m pip' if " " in sys.executable else f"{sys.executable} -m pip"


def _find(distribution: str) -> "Distribution | None":
    from importlib import metadata  # Slow to import, and not needed to load on the CPU.

    return next(iter(metadata.distributions(name=distribution)), None)
