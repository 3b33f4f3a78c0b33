"""What genloop has stored, by name: its conversions, and its downloads in the Hub's cache."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Literal

from genloop_models import convert
from genloop_models.checkpoint.gguf import parts
from genloop_models.errors import GenloopError, ModelError
from genloop_models.files import hub_snapshot_of, read_json
from genloop_models.in_use import require_deletable
from genloop_models.planning import cache as graph_cache
from genloop_models.source import choices, gguf_files, hub, hub_cache, hub_records
from genloop_models.store import released
from genloop_models.store.conversions import Record, Shelf, all_shelves
from genloop_models.store.manifest import has_sizes

Status = Literal[
    "ok", "checkpoint gone", "adapter gone", "package gone", "outdated", "damaged", "unfinished"
]

_ID_LENGTH, _SHORT_COMMIT = 12, 7
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Entry:
    """One line of `genloop list`."""

    name: str  # What loads it: a Hub id or a folder.
    id: str
    kind: Literal["conversion", "download", "rewrite"]
    precision: str | None
    size: int  # In bytes, with the rewritten graphs that belong to it.
    last_used: float
    path: Path
    status: Status = "ok"
    provider: str | None = None
    adapter: str | None = None
    source: Path | None = None  # The checkpoint, package or snapshot that `name` stands for.


class Inventory:
    """The cache folder and the Hub's cache, as they are when this is made."""

    def __init__(self) -> None:
        scanned = hub_cache.scan()
        self._revisions = {
            revision.snapshot_path: revision
            for repository in (scanned.repos if scanned else ())
            for revision in repository.revisions
            if repository.repo_type == "model"
        }
        self._records = hub_records.all_records()
        self._graphs = graph_cache.entries_by_package()
        self._chosen = {Path(choice.stored) for choice in choices.all_choices()}

    def entries(self) -> list[Entry]:
        """The most recently used first. Downloads that genloop has never used are left out."""
        conversions = self._conversions([])
        used = {fetched.snapshot.resolve() for fetched in self._records.values()}
        used |= {snapshot for e in conversions if (snapshot := _snapshot_of(e.source))}
        downloads = [self._download(path) for path in self._revisions if path in used]
        found = [*conversions, *downloads, *self._damaged_downloads(), *self._rewrites()]
        return sorted(found, key=lambda entry: (-entry.last_used, entry.name))

    def matching(self, name: str) -> list[Entry]:
        """All that is stored for a folder or a Hub id, as a model or an adapter, or for an ID."""
        path = Path(name).expanduser()
        downloads = [*map(self._download, sorted(self._revisions)), *self._damaged_downloads()]
        entries = [*self._conversions([path]), *self._rewrites(), *downloads]
        if (by_id := [entry for entry in entries if entry.id == name]) or not name:
            return by_id
        if not os.path.lexists(path) and hub.HUB_ID.fullmatch(name):
            found = [entry for entry in entries if self._is_of_hub_id(entry, name)]
            if found:
                return [part for entry in found for part in self._narrowed(entry, name)]
        if name.startswith(gguf_files.OLLAMA):
            spellings = name.lower(), f"{name.lower()}:latest"
            return [entry for entry in entries if entry.name.lower() in spellings]
        folder = path.resolve()
        return [
            entry
            for entry in entries
            if entry.kind != "download"
            and (
                entry.source in (folder, path.parent.resolve() / path.name)
                or (
                    entry.source
                    and parts.is_gguf_name(entry.source.name)
                    and entry.source.parent == folder
                )
                or (entry.adapter and Path(entry.adapter).resolve() == folder)
            )
        ]

    def require_removable(self, entry: Entry) -> None:
        """Raise GenloopError if `remove` could delete only a part of an entry."""
        if entry.kind == "conversion":
            Shelf(entry.path).require_removable()
        elif entry.kind == "download":
            require_deletable(hub_cache.removed_with(entry.path))
        require_deletable(self._graphs_of(entry))

    def remove(self, entry: Entry) -> None:
        """Nothing is ever deleted outside the cache folder and the Hub's cache."""
        if entry.kind == "conversion":
            Shelf(entry.path).remove()
        elif entry.kind == "download":
            self._remove_download(entry)
        graph_cache.forget(self._graphs_of(entry))
        choices.forget_within(
            entry.source if entry.kind == "rewrite" and entry.source else entry.path
        )

    def _graphs_of(self, entry: Entry) -> list[Path]:
        if entry.kind == "rewrite" and entry.source:
            return self._graphs[entry.source]
        return self._graphs_within(entry.path)

    def _conversions(self, folders: Iterable[Path]) -> list[Entry]:
        """A shelf of genloop 0.1 has a name if it was made from `folders` or a known checkpoint."""
        known = {*folders, *self._revisions, *(f.folder for f in self._records.values())}
        shelves = all_shelves()
        known |= {Path(record.origin.checkpoint) for shelf in shelves if (record := shelf.record())}
        released_from = {
            name: folder.resolve() for folder in known for name in released.shelf_names(folder)
        }
        entries = []
        for shelf in shelves:
            with suppress(FileNotFoundError):  # Another process has just removed it.
                if shelf.packages():
                    entries.append(self._conversion(shelf, released_from.get(shelf.folder.name)))
        return entries

    def _conversion(self, shelf: Shelf, released_from: Path | None) -> Entry:
        record = shelf.record()
        source = Path(record.origin.checkpoint) if record else released_from
        return Entry(
            name=self._name_of(source) if source else _unnamed(shelf),
            id=sha256(shelf.folder.name.encode()).hexdigest()[:_ID_LENGTH],
            kind="conversion",
            precision=shelf.precision,
            size=_size([shelf.folder, *self._graphs_within(shelf.folder)]),
            last_used=shelf.last_used(),
            path=shelf.folder,
            status=_status(shelf, record, source, shelf.folder in self._chosen),
            provider=record.origin.provider if record else None,
            adapter=record.origin.adapter if record else None,
            source=source,
        )

    def _download(self, snapshot: Path) -> Entry:
        revision, graphs = self._revisions.get(snapshot), self._graphs_within(snapshot)
        uses = (_modified(path) for path in self._records_of(snapshot))
        return Entry(
            name=self._name_of(snapshot),
            id=snapshot.name[:_ID_LENGTH],
            kind="download",
            precision=_planned_precisions(graphs) or _checkpoint_precision(snapshot),
            size=(revision.size_on_disk if revision else 0) + _size(graphs),
            last_used=max(uses, default=_modified(snapshot)),
            path=snapshot,
            source=snapshot,
        )

    def _damaged_downloads(self) -> Iterator[Entry]:
        """huggingface_hub's scan leaves out a whole repository if one of its links is broken."""
        from huggingface_hub import constants

        root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        scanned = {snapshot.parent.parent for snapshot in self._revisions}
        snapshots = filter(
            None, (_snapshot_of(f.snapshot.resolve()) for f in self._records.values())
        )
        repositories = {snapshot.parent.parent for snapshot in snapshots} - scanned
        for repository in sorted(path for path in repositories if path.parent == root):
            for snapshot in filter(Path.is_dir, sorted(repository.glob("snapshots/*"))):
                size = _content_size(snapshot)
                yield replace(self._download(snapshot), size=size, status="damaged")

    def _rewrites(self) -> Iterator[Entry]:
        """Users' own packages for which merged weights are kept. Graphs alone are small."""
        shelves = {shelf.folder for shelf in all_shelves()}
        for folder, graphs in self._graphs.items():
            is_users = folder.parent not in shelves and _snapshot_of(folder) not in self._revisions
            if is_users and any(path for entry in graphs for path in entry.glob("*/*.weights")):
                yield Entry(
                    name=str(folder),
                    id=graphs[0].name[:_ID_LENGTH],
                    kind="rewrite",
                    precision=_planned_precisions(graphs),
                    size=_size(graphs),
                    last_used=max(_modified(entry) for entry in graphs),
                    path=graphs[0],
                    status="ok" if folder.exists() else "package gone",
                    source=folder,
                )

    def _name_of(self, folder: Path) -> str:
        if not (snapshot := _snapshot_of(folder)):
            return gguf_files.ollama_name(folder) if parts.is_manifest(folder) else str(folder)
        name = "/".join((_repository_of(snapshot), *folder.relative_to(snapshot).parts))
        refs = hub_cache.refs_of(snapshot) if snapshot.exists() else {"main"}
        return name if "main" in refs else f"{name}@{min(refs, default=snapshot.name)}"

    def _is_of_hub_id(self, entry: Entry, hub_id: str) -> bool:
        """An id with no revision means every revision, and one with no folder every folder."""
        wanted = hub.HubId.parse(hub_id)
        if entry.adapter and hub_id.lower() in (
            adapter := entry.adapter.lower(),
            adapter.split("@")[0],
        ):
            return True
        snapshot = _snapshot_of(entry.source)
        if not snapshot or _repository_of(snapshot).lower() != wanted.repository.lower():
            return False
        refs = hub_cache.refs_of(snapshot)
        # A tag such as `1` must not pass for the beginning of another commit.
        is_commit = len(wanted.revision) >= _SHORT_COMMIT and snapshot.name.startswith(
            wanted.revision
        )
        is_revision = wanted.revision in refs or is_commit
        folder = snapshot / wanted.folder
        is_folder = (
            folder.is_dir() if entry.kind == "download" else _is_within(entry.source, folder)
        )
        return is_folder and (is_revision or "@" not in hub_id)

    def _narrowed(self, entry: Entry, hub_id: str) -> list[Entry]:
        """What an entry has of the folder, or of the GGUF files, that the id names."""
        folder, tag = entry.path / hub.HubId.parse(hub_id).folder, gguf_files.tag_of(hub_id)
        if entry.kind != "download":
            is_named = not tag or not entry.source or self._is_tagged(entry.source, hub_id)
            return [entry] if is_named else []
        if not tag and folder == entry.path:
            return [entry]
        paths = (
            sorted(p for p in folder.rglob("*") if self._is_tagged(p, hub_id)) if tag else [folder]
        )
        return [
            replace(
                entry,
                name=self._name_of(path),
                size=_content_size(path) + _size(self._graphs_within(path)),
                path=path,
            )
            for path in paths
        ]

    def _is_tagged(self, path: Path, hub_id: str) -> bool:
        """Whether this is a shard of the one file that the id's tag picks among those stored."""
        snapshot = _snapshot_of(path)
        if not snapshot or not parts.is_gguf_name(path.name):
            return False
        folder = snapshot / hub.HubId.parse(hub_id).folder
        stored = {path, *folder.rglob("*"), *self._converted_within(folder)}
        names = [file.relative_to(folder).as_posix() for file in stored]
        with suppress(ModelError):
            chosen = gguf_files.choose(hub_id, names, gguf_files.tag_of(hub_id))
            return path in (folder / name for name in parts.shard_names(chosen))
        return False

    def _converted_within(self, folder: Path) -> Iterator[Path]:
        records = filter(None, (shelf.record() for shelf in all_shelves()))
        return (p for r in records if (p := Path(r.origin.checkpoint)).is_relative_to(folder))

    def _remove_download(self, entry: Entry) -> None:
        hub_cache.remove(entry.path)
        if entry.path.exists():
            raise GenloopError(
                f"Some files in {entry.path} could not be deleted. Close any program that has the "
                "model loaded, check that you may write there, and try again."
            )
        for path in self._records_of(entry.path):
            path.unlink(missing_ok=True)

    def _records_of(self, folder: Path) -> list[Path]:
        records = self._records.items()
        return [
            path
            for path, f in records
            if any(_is_within(f.folder.resolve() / name, folder) for name in f.names)
        ]

    def _graphs_within(self, folder: Path) -> list[Path]:
        owners = [p for p in self._graphs if p.is_relative_to(folder)]
        return [entry for owner in owners for entry in self._graphs[owner]]


def _status(
    shelf: Shelf, record: Record | None, checkpoint: Path | None, is_chosen: bool
) -> Status:
    """A conversion that a name leads to (`is_chosen`) needs its download no more."""
    is_gone = checkpoint is not None and not convert.has_sources(checkpoint)
    if is_gone and not (is_chosen and _snapshot_of(checkpoint)):
        return "checkpoint gone"
    if record is None:
        return "outdated"
    if not record.seal:
        return "unfinished"
    if (adapter := Path(record.origin.adapter or "")).is_absolute() and not adapter.exists():
        return "adapter gone"
    if not has_sizes(shelf.folder / record.package, record.seal):
        return "damaged"
    return "ok" if is_gone or convert.is_current(record.origin) else "outdated"


def _unnamed(shelf: Shelf) -> str:
    """What can be told of a conversion from its own files."""
    for package in shelf.packages():
        with suppress(ModelError):
            if isinstance(kind := read_json(package, "config.json").get("model_type"), str):
                return f"(unnamed {kind:.40})"
    return "(unnamed)"


def _checkpoint_precision(folder: Path) -> str | None:
    with suppress(ModelError):
        config = read_json(folder, "config.json")
        match config.get("quantization_config"):
            case {"quant_method": str(method)}:
                return method[:40]
        return _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
    return None


def _planned_precisions(graphs: list[Path]) -> str | None:
    return ", ".join(sorted(set().union(*map(graph_cache.stored_precisions, graphs)))) or None


def _snapshot_of(folder: Path | None) -> Path | None:
    snapshot = hub_snapshot_of(folder) if folder else None
    return snapshot if snapshot and snapshot.parent.parent.name.startswith("models--") else None


def _repository_of(snapshot: Path) -> str:
    return snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")


def _is_within(path: Path | None, folder: Path) -> bool:
    return path is not None and path.is_relative_to(folder)


def _size(folders: Iterable[Path]) -> int:
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(OSError):
            total += 0 if path.is_dir() else path.lstat().st_size
    return total


def _content_size(folder: Path) -> int:
    """Of a file in the Hub's cache, or of those in a folder there. Links are followed."""
    return sum(path.stat().st_size for path in (folder, *folder.rglob("*")) if path.is_file())


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
