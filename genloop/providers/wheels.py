"""Which onnxruntime wheels are installed. Works even when they have broken each other."""

from importlib import metadata

_BUILDS = ("", "-gpu", "-migraphx", "-rocm", "-directml", "-openvino", "-webgpu", "-qnn")


def version_of(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def onnxruntime_wheels() -> dict[str, str]:
    """Those that provide the `onnxruntime` module. Two overwrite each other."""
    names = (f"onnxruntime{build}" for build in _BUILDS)
    return {name: version for name in names if (version := version_of(name))}
