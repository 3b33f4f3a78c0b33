"""Which onnxruntime wheels are installed. Works even when they have broken each other."""

_BUILDS = ("", "-gpu", "-migraphx", "-rocm", "-directml", "-openvino", "-webgpu", "-qnn")


def version_of(distribution: str) -> str | None:
    from importlib import metadata  # Slow to import, and not needed to load on the CPU.

    return next((found.version for found in metadata.distributions(name=distribution)), None)


def onnxruntime_wheels() -> dict[str, str]:
    """Those that provide the `onnxruntime` module. Two overwrite each other."""
    names = (f"onnxruntime{build}" for build in _BUILDS)
    return {name: version for name in names if (version := version_of(name))}
