"""A package made ready to run, and the disk cache that spares planning it twice.

Planning imports the graph libraries, which takes longer than loading a small model.
"""

import hashlib
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from genloop_models.capabilities import Capabilities
from genloop_models.config import Section
from genloop_models.errors import ModelError
from genloop_models.files import atomic_path, cache_dir, package_file
from genloop_models.package import Package
from genloop_models.plan import CacheMode, Plan
from genloop_models.plan_format import read_plan, write_plan
from genloop_models.weights import DataFile, GraphBytes

_DAMAGE = OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile


@dataclass(frozen=True)
class Settings:
    target: Capabilities
    cache_mode: CacheMode = "auto"
    rewrite: bool = True
    rounds_activations: bool = True  # Whether quantised products may, where the graph asks to.
    reports_ties: bool = False  # See rewrite/ties.py.


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    graphs: dict[str, GraphBytes]  # The plan's programs, and "embedding" and "vision" if present.
    data_files: tuple[DataFile, ...]


def prepare(package: Package, settings: Settings) -> Prepared:
    def build(scratch: Path | None) -> Prepared:
        from genloop_models.planner import make_plan

        return make_plan(package, settings, scratch=scratch)

    return cached(package, settings, build)


def cached(
    package: Package, settings: Settings, build: Callable[[Path | None], Prepared]
) -> Prepared:
    """An entry serves only while the package's files, the settings and this code are unchanged."""
    target = {
        name: sorted(v) if isinstance(v, frozenset) else v
        for name, v in vars(settings.target).items()
    }
    name = _digest(package.folder.resolve(), package.graphs, vars(settings) | {"target": target})
    entry = cache_dir() / "graphs" / name
    if prepared := _read(entry, package):
        return prepared

    from filelock import FileLock

    try:
        entry.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock")).acquire()
    except OSError:
        return build(None)
    with lock:
        if prepared := _read(entry, package):  # Another process has just made it.
            return prepared
        _forget_vanished_packages(entry.parent)
        # Named after the sources, so that a process still loading an older entry is not misled.
        scratch = entry / _sources(package, _data_files(package))
        for stale in (path for path in entry.iterdir() if path.is_dir() and path != scratch):
            shutil.rmtree(stale, ignore_errors=True)
        with suppress(OSError):
            scratch.mkdir(exist_ok=True)
            (entry / "package").write_bytes(os.fsencode(package.folder.resolve()))
        # onnxruntime takes one root for all of a graph's data, which two drives do not have.
        same_drive = scratch.resolve().anchor == package.folder.resolve().anchor
        prepared = build(scratch.resolve() if same_drive else None)
        with suppress(OSError):
            _write(scratch, prepared)
    return prepared


def file_signature(paths: Iterable[Path]) -> str:
    """Changes whenever one of the files does, even if its size and modification time are kept."""
    stats = ((path, path.stat()) for path in paths)
    return _digest(*((p, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for p, s in stats))


def remembered(name: str, compute: Callable[[], bytes]) -> bytes:
    """Something small and slow to make, kept on disk under a name that says all it depends on."""
    path = cache_dir() / "memos" / _digest(name, _code_signature())
    with suppress(OSError):
        checksum, content = (data := path.read_bytes())[:32], data[32:]
        if hashlib.sha256(content).digest() == checksum:
            return content
    content = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as scratch:
            scratch.write_bytes(hashlib.sha256(content).digest() + content)
    return content


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _code_signature() -> str:
    return file_signature(sorted(Path(__file__).parent.rglob("*.py")))


def _data_files(package: Package) -> list[DataFile]:
    from genloop_models.graph.file import data_files

    return [file for name in package.graphs.names() for file in data_files(package.folder, name)]


def _sources(package: Package, data_files: Iterable[DataFile]) -> str:
    paths = {package_file(package.folder, name) for name in package.graphs.names()}
    paths |= {file.check(package.folder) for file in data_files}
    facts = package.family, package.names, package.head_size, package.kv_heads
    return _digest(file_signature(sorted(paths)), facts, _code_signature())


def _read(entry: Path, package: Package) -> Prepared | None:
    for path in entry.glob("*/plan.zip"):
        with suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read("index.json"))
            data_files = tuple(DataFile(**file) for file in index["data_files"])
            # A changed graph may no longer name these files, so their absence is no error here.
            if not all((package.folder / file.name).exists() for file in data_files):
                continue
            sources = _sources(package, (replace(file, size=0) for file in data_files))
            weights = file_signature(sorted(path.parent.glob("*.weights")))
            if (sources, weights) == (path.parent.name, index["weights"]):
                graphs = {
                    role: GraphBytes(content=archive.read(role), **facts)
                    for role, facts in index["graphs"].items()
                }
                try:
                    return Prepared(read_plan(Section(index["plan"], path)), graphs, data_files)
                except ModelError:
                    continue
    return None


def _write(folder: Path, prepared: Prepared) -> None:
    index: dict[str, Any] = asdict(prepared)
    index["plan"] = write_plan(prepared.plan)
    index["weights"] = file_signature(sorted(folder.glob("*.weights")))
    with atomic_path(folder / "plan.zip") as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for role, graph in index["graphs"].items():
            archive.writestr(role, graph.pop("content"))
        archive.writestr("index.json", json.dumps(index))


def _forget_vanished_packages(folder: Path) -> None:
    for marker in folder.glob("*/package"):
        with suppress(OSError):
            if (source := os.fsdecode(marker.read_bytes())) and not Path(source).exists():
                shutil.rmtree(marker.parent)
                marker.parent.with_suffix(".lock").unlink()
