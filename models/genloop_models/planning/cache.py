"""The disk cache that spares planning a package twice.

Planning imports the graph libraries, which takes longer than loading a small model.
"""

import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from genloop_models.errors import ModelError, warn
from genloop_models.files import atomic_path, cache_dir, package_file
from genloop_models.package.package import Package
from genloop_models.package.section import Section
from genloop_models.package.weights import DataFile, GraphBytes
from genloop_models.planning.plan_format import read_plan, write_plan
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.planning.step_program import NOT_ASKED, from_json, to_json
from genloop_models.store.memos import code_signature, digest, file_signature

# A damaged header can claim any compression or encryption, and zipfile then raises accordingly.
_DAMAGE = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def prepare(package: Package, options: PlanOptions) -> Prepared:
    """Plan a package, or read its plan and graphs from the cache."""

    def build(scratch: Path | None) -> Prepared:
        from genloop_models.planning.planner import make_plan

        return make_plan(package, options, scratch=scratch)

    return cached(package, options, build)


def cached(
    package: Package, options: PlanOptions, build: Callable[[Path | None], Prepared]
) -> Prepared:
    """The stored result of `build`, which is called only if there is none that is still valid.

    A result is valid while the package's files, the options and genloop's code are unchanged.
    `build` is given a folder for any new weights, or None if there is none that it can use.
    """
    name = digest(package.folder.resolve(), package.graphs, options_key(options))
    entry = cache_dir() / "graphs" / name
    if prepared := _read(entry, package):
        with suppress(OSError):
            os.utime(entry)  # Its last use.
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
        # The folder's name changes with its sources, so that a process which is still loading an
        # older graph can never read the new weights.
        data_files = _data_files(package)
        scratch = entry / _sources(package, data_files)
        for stale in (path for path in entry.glob("*") if path.is_dir() and path != scratch):
            shutil.rmtree(stale, ignore_errors=True)
        with suppress(OSError):
            scratch.mkdir(exist_ok=True)
            (entry / "package").write_bytes(os.fsencode(package.folder.resolve()))
        forget_vanished_packages()  # Only now: damage may have made this entry look like one.
        try:
            prepared = build(scratch.resolve())
        except OSError as cause:  # The disk is full, or the package is on another Windows drive.
            prepared = build(None)
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):
                scratch.mkdir()
            warn(
                f"Merged weights could not be kept in {entry}, so steps are slower: "
                f"{cause.strerror or cause}. GENLOOP_CACHE moves that folder."
            )
        if _sources(package, data_files) != scratch.name:
            raise ModelError(f"{package.folder} changed while it was being loaded. Try again.")
        with suppress(OSError):
            _write(scratch, prepared)
    return prepared


def options_key(options: PlanOptions) -> str:
    """Equal for equal options in every process, although the order of a set's items is not."""
    target = {
        name: sorted(v) if isinstance(v, frozenset) else v
        for name, v in vars(options.target).items()
    }
    return digest(vars(options) | {"target": target})


def _data_files(package: Package) -> list[DataFile]:
    from genloop_models.graph.file import data_files

    return [file for name in package.graphs.names() for file in data_files(package.folder, name)]


def _sources(package: Package, data_files: Iterable[DataFile]) -> str:
    """A digest of all that a plan depends on, apart from its options."""
    paths = {package_file(package.folder, name) for name in package.graphs.names()}
    paths |= {file.check(package.folder) for file in data_files}
    facts = package.family, package.names, package.head_size, package.kv_heads
    return digest(file_signature(sorted(paths)), facts, code_signature())


def _read(entry: Path, package: Package) -> Prepared | None:
    """The entry's content, or None if it is absent, damaged or out of date."""
    for path in entry.glob("*/plan.zip"):
        with suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read("index.json"))
            data_files = tuple(DataFile(**file) for file in index["data_files"])
            # A changed graph may no longer name these files, so their absence is no error here.
            if not all((package.folder / file.name).exists() for file in data_files):
                continue
            sources = _sources(package, (replace(file, size=0) for file in data_files))
            weights = file_signature(sorted(path.parent.glob("*.weights")))
            if (f"{entry.name} {sources}", weights) == (index["key"], index["weights"]):
                graphs = {
                    kind: GraphBytes.from_json(archive.read(kind), facts)
                    for kind, facts in index["graphs"].items()
                }
                try:
                    plan = read_plan(Section(index["plan"], path))
                    return Prepared(plan, graphs, data_files, from_json(index["lowering"]))
                except ModelError:
                    continue
    return None


def _write(folder: Path, prepared: Prepared) -> None:
    index: dict[str, Any] = asdict(replace(prepared, lowering=NOT_ASKED))
    index["lowering"] = to_json(prepared.lowering)
    index["key"] = f"{folder.parent.name} {folder.name}"  # No other entry's file passes for this.
    index["plan"] = write_plan(prepared.plan)
    index["weights"] = file_signature(sorted(folder.glob("*.weights")))
    with atomic_path(folder / "plan.zip") as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for kind, graph in index["graphs"].items():
            archive.writestr(kind, graph.pop("content"))
        archive.writestr("index.json", json.dumps(index))


def entries_by_package() -> dict[Path, list[Path]]:
    """The folder of each package that has been planned, and its entries in the cache."""
    entries: dict[Path, list[Path]] = {}
    for marker in sorted(cache_dir().glob("graphs/*/package")):
        with suppress(OSError, ValueError):
            if source := os.fsdecode(marker.read_bytes()):
                entries.setdefault(Path(source), []).append(marker.parent)
    return entries


def stored_precisions(entry: Path) -> set[str]:
    """The precision of the package that an entry was planned for, if it can be read."""
    found = set()
    for path in entry.glob("*/plan.zip"):
        with suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
            found.add(str(json.loads(archive.read("index.json"))["plan"]["precision"]))
    return found


def forget(entries: Iterable[Path]) -> None:
    for entry in entries:
        with suppress(OSError):
            shutil.rmtree(entry)
            entry.with_suffix(".lock").unlink()


def forget_vanished_packages() -> None:
    """Delete the entries of packages whose folders no longer exist."""
    for folder, entries in entries_by_package().items():
        if not os.path.lexists(folder):
            forget(entries)
