"""`genloop doctor`: what is installed, which devices there are, and what to do next."""

import platform
import sys
from typing import Annotated

import typer

import genloop
from genloop.cli.terminal import table, write

_PACKAGES = ("numpy", "onnx-ir", "tokenizers", "huggingface_hub")
_EXTRAS = {
    "images": "pillow",
    "structured": "llguidance",
    "server": "fastapi",
    "ray": "ray",
    "hip": "hip-python",
    "webgpu": "onnxruntime-ep-webgpu",
    "oga": "onnxruntime-genai",
}


def doctor(
    ep_library: Annotated[str | None, typer.Option(help="Also try this provider plugin.")] = None,
) -> None:
    """Show versions, providers and devices, and what to install."""
    from genloop.providers.wheels import onnxruntime_wheels, version_of
    from genloop_models.files import cache_dir

    wheels = onnxruntime_wheels()
    versions = [
        ("genloop", genloop.__version__),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        *wheels.items(),
        *((name, version_of(name) or "not installed") for name in _PACKAGES),
        *(
            (name, version_of(name) or f"not installed (the `{extra}` extra)")
            for extra, name in _EXTRAS.items()
        ),
        ("Cache", cache_dir()),
    ]
    write(table(versions) + "\n")
    reinstall = f"{sys.executable} -m pip uninstall -y {' '.join(wheels)}, then install only one"
    if len(wheels) > 1:
        write(f"problem: {' and '.join(wheels)} overwrite each other's files. Run {reinstall}.\n\n")
    try:
        write(table(_providers(ep_library)))
    except (ImportError, AttributeError) as cause:
        raise genloop.GenloopError(f"onnxruntime is broken ({cause}). Run {reinstall}.") from None
    raise typer.Exit(int(len(wheels) > 1))


def _providers(ep_library: str | None) -> list[tuple[str, str]]:
    from pathlib import Path

    from genloop.providers import hip_runtime
    from genloop.providers.discovery import candidates, check_device
    from genloop.providers.table import PROVIDERS
    from genloop_models.errors import format_bytes

    rows = []
    for name in ("auto",) * bool(ep_library) + tuple(PROVIDERS):
        for index in range(64):
            try:
                device = next(
                    candidates(
                        name, index, Path(ep_library) if ep_library and name == "auto" else None
                    )
                )
                check_device(device)
            except genloop.GenloopError as reason:
                text = str(reason).partition(" `genloop doctor`")[0]
                rows += (
                    []
                    if index
                    else [
                        ("plugin" if name == "auto" else name, text.rpartition("provider is ")[2])
                    ]
                )
                break
            free = device.free_bytes()
            facts = [device.description, *([f"{format_bytes(free)} free"] if free else [])]
            facts += [] if device.is_hardware else ['a software adapter, which "auto" passes over']
            rows.append((device.provider.name, f"device {index}: {', '.join(facts)}"))
    return [*rows, ("HIP runtime", hip_runtime.status())]
