"""The disk cache of optimised ONNX graphs, and of any weights that the optimisation merged.

    graphs/ENTRY.lock       Held while the entry is written.
    graphs/ENTRY/           Named by hashes of genloop's code, the model's path and the options.
        package             A file that holds the path of the model's folder.
        FINGERPRINT/        Named by a hash that changes whenever the model's files do.
            graphs.bin      The optimised graphs.
            *.weights       The merged weights.

A change to the code or the model creates a new folder instead of overwriting the old one. Otherwise
a process that is partway through loading could pair an old graph with new weights.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar

from genloop_models.errors import ModelError, warn
from genloop_models.files import cache_dir, resolve_package_file
from genloop_models.store.fingerprints import code_fingerprint, digest, file_fingerprint
from genloop_models.store.records import read_binary_record, write_binary_record

T = TypeVar("T")

_RECORD, _PACKAGE = "graphs.bin", "package"


def load_or_build(
    package_dir: Path,
    key: object,
    settings: object,
    list_input_files: Callable[[], list[str]],
    result_type: type[T],
    build: Callable[[Path | None], T],
) -> T:
    """Return a model's optimised ONNX graphs from the disk cache, or call `build` to make them.

    `build` receives a folder for any new weight files, or None if the cache is not writable. The
    cached result depends on genloop's code and on three arguments:

    - `key`, such as a device's options. Each key has its own cached result.
    - `settings`, such as the model's head size. A change replaces the cached result.
    - `list_input_files`, which names the files in `package_dir` that `build` reads. A change to one
      of those files also replaces the result.
    """
    entry = cache_dir() / "graphs" / (_entry_prefix() + digest(package_dir.resolve(), key))

    def fingerprint(inputs: list[str]) -> str:
        paths = sorted({resolve_package_file(package_dir, name) for name in inputs})
        return digest(file_fingerprint(paths), settings, code_fingerprint())

    def read() -> T | None:
        for folder, inputs, weights, value in _read_results(entry, result_type):
            # A changed graph may no longer name these files, so their absence is no error here.
            with suppress(OSError):
                is_there = all((package_dir / name).exists() for name in inputs)
                stored = folder.name, weights
                if is_there and (fingerprint(inputs), _weights_fingerprint(folder)) == stored:
                    return value
        return None

    if found := read():
        with suppress(OSError):
            os.utime(entry)  # `genloop list` shows this as its last use.
        return found

    from filelock import FileLock

    try:
        entry.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock")).acquire()
    except OSError:
        return build(None)
    with lock:
        if found := read():  # Another process has just made it.
            return found
        folder = entry / fingerprint(inputs := list_input_files())
        value = _build_in(folder, package_dir, build)
        if fingerprint(inputs) != folder.name:
            raise ModelError(f"{package_dir} changed while it was being loaded. Try again.")
        with suppress(OSError):
            record = inputs, _weights_fingerprint(folder), value
            write_binary_record(folder / _RECORD, record, _record_key(folder))
    return value


def stored_results(entry_dir: Path, result_type: type[T]) -> list[T]:
    """Return the optimised ONNX graphs in the cache folder `entry_dir`, even if out of date."""
    return [value for *_, value in _read_results(entry_dir, result_type)]


def entries_by_package() -> dict[Path, list[Path]]:
    """Map each model's folder to the cache folders that hold its optimised ONNX graphs."""
    entries: dict[Path, list[Path]] = {}
    for marker in sorted(cache_dir().glob(f"graphs/*/{_PACKAGE}")):
        with suppress(OSError, ValueError):
            if source := os.fsdecode(marker.read_bytes()):
                entries.setdefault(Path(source), []).append(marker.parent)
    return entries


def remove(entries: Iterable[Path]) -> None:
    """Delete these folders of cached ONNX graphs and their lock files, skipping any that fail."""
    for entry in entries:
        with suppress(OSError):
            shutil.rmtree(entry)
            entry.with_suffix(".lock").unlink()


def _entry_prefix() -> str:
    return f"{code_fingerprint()[:8]}-"


def _build_in(result_dir: Path, package_dir: Path, build: Callable[[Path | None], T]) -> T:
    """Delete outdated cache folders, then optimise the model in `package_dir` with `build`.

    `build(result_dir)` may write new weight files to that folder. If it raises OSError, as on a
    full disk, the fallback is `build(None)`, which writes no files.
    """
    entry = result_dir.parent
    for stale in (path for path in entry.glob("*") if path.is_dir() and path != result_dir):
        shutil.rmtree(stale, ignore_errors=True)
    with suppress(OSError):
        result_dir.mkdir(exist_ok=True)
        (entry / _PACKAGE).write_bytes(os.fsencode(package_dir.resolve()))
    # Drop the entries of deleted models, and this model's entries from other versions of genloop.
    # The `package` file must be rewritten first: a damaged one would make this model look deleted.
    for other, entries in entries_by_package().items():
        if not os.path.lexists(other):
            remove(entries)
        elif entry in entries:
            remove(old for old in entries if not old.name.startswith(_entry_prefix()))
    try:
        return build(result_dir.resolve())
    except OSError as cause:  # The disk is full, or the package is on another Windows drive.
        value = build(None)
        shutil.rmtree(result_dir, ignore_errors=True)
        warn(
            f"Merged weights could not be kept in {entry}, so steps are slower: "
            f"{cause.strerror or cause}. GENLOOP_CACHE moves that folder."
        )
        return value


def _read_results(
    entry_dir: Path, result_type: type[T]
) -> Iterator[tuple[Path, list[str], str, T]]:
    """Yield each undamaged set of optimised ONNX graphs in the cache folder `entry_dir`.

    Each item is `(subfolder, the model's file names, fingerprint of the cached weights, graphs)`.
    The caller can use the first three to check whether the graphs are out of date.
    """
    layout: Any = GenericAlias(tuple, (list[str], str, result_type))
    for path in entry_dir.glob(f"*/{_RECORD}"):
        if record := read_binary_record(path, layout, _record_key(path.parent)):
            inputs, weights, value = record
            yield path.parent, inputs, weights, value


def _record_key(folder: Path) -> str:
    return f"{folder.parent.name} {folder.name}"


def _weights_fingerprint(folder: Path) -> str:
    return file_fingerprint(sorted(folder.glob("*.weights")))
