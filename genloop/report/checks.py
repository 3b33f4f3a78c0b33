"""The parts of a report that each run in a worker process. Arguments and results are JSON."""

from pathlib import Path
from typing import Any

Result = dict[str, Any]


def verify(source: str, load: dict[str, Any], original: str | None) -> Result:
    from genloop.runtime.loading import LoadOptions
    from genloop.verify import paths

    return paths.verify(source, LoadOptions(**load), original).as_json()


def compile_package(source: str, load: dict[str, Any], output: str) -> Result:
    from genloop.runtime.compiling import NothingToCompileError, compile_to
    from genloop.runtime.loading import LoadOptions, fetch_package

    options = LoadOptions(**load).checked()
    try:
        provider, before, after = compile_to(source, Path(output), options)
    except NothingToCompileError as reason:
        return {"skipped": str(reason)}
    original = fetch_package(source, options, next(options.devices()))
    return {
        "provider": provider,
        "original": str(original.folder / original.graphs.decoder),
        "session_from_original_s": before,
        "session_from_compiled_s": after,
        "bytes": sum(path.stat().st_size for path in Path(output).rglob("*") if path.is_file()),
    }
