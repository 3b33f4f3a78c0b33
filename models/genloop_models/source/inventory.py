"""Listing and removing what genloop has stored: conversions, downloads and rewritten graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from itertools import product
from pathlib import Path

from genloop_models import convert
from genloop_models.errors import GenloopError, ModelError
from genloop_models.files import read_json
from genloop_models.in_use import require_deletable
from genloop_models.planning.prepared import PreparedModel
from genloop_models.source import choices, hub_cache, hub_records
from genloop_models.source.selection import select
from genloop_models.source.stored import Status, StoredModel, is_within, model_name_of, snapshot_of
from genloop_models.store import graphs as graph_cache
from genloop_models.store.conversions import CachedConversion, ConversionRecord, all_conversions
from genloop_models.store.manifest import sizes_match

_ID_LENGTH = 12
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class Inventory:
    """Lists and deletes the models in genloop's cache and in the Hub's local cache.

    The caches are scanned when this object is created.
    """

    def __init__(self) -> None:
        scanned = hub_cache.scan()
        self._revisions = {
            revision.snapshot_path: revision
            for repository in (scanned.repos if scanned else ())
            for revision in repository.revisions
            if repository.repo_type == "model"
        }
        self._records = hub_records.all_records()
        self._graph_entries = graph_cache.entries_by_package()
        self._chosen_paths = {Path(choice.stored) for choice in choices.all_choices()}

    def entries(self) -> list[StoredModel]:
        """List the stored models, most recently used first.

        Hub downloads that genloop has never used are left out.
        """
        conversions = self._conversion_entries([])
        used = {fetched.snapshot.resolve() for fetched in self._records.values()}
        used |= {snapshot for e in conversions if (snapshot := snapshot_of(e.source))}
        downloads = [self._download_entry(path) for path in self._revisions if path in used]
        found = [*conversions, *downloads, *self._damaged_downloads(), *self._rewrite_entries()]
        return sorted(found, key=lambda entry: (-entry.last_used, entry.name))

    def matching(self, name: str) -> list[StoredModel]:
        """Return the stored models that match `name`.

        `name` is the path or Hub id of a model or adapter, or an ID that `genloop list` shows.
        """
        path = Path(name).expanduser()
        downloads = [self._download_entry(snapshot) for snapshot in sorted(self._revisions)]
        downloads += self._damaged_downloads()
        entries = [*self._conversion_entries([path]), *self._rewrite_entries(), *downloads]
        return [e if e in entries else self._with_size(e) for e in select(entries, name)]

    def require_removable(self, entry: StoredModel) -> None:
        """Raise GenloopError unless this stored model can be deleted completely."""
        if entry.kind == "conversion":
            CachedConversion(entry.path).require_removable()
        elif entry.kind == "download":
            require_deletable(hub_cache.paths_to_remove(entry.path))
        require_deletable(self._graphs_of(entry))

    def remove(self, entry: StoredModel) -> None:
        """Delete a stored model. Only genloop's cache and the local Hub cache are touched."""
        if entry.kind == "conversion":
            CachedConversion(entry.path).remove()
        elif entry.kind == "download":
            self._remove_download(entry)
        graph_cache.remove(self._graphs_of(entry))
        folder = entry.source if entry.kind == "rewrite" and entry.source else entry.path
        choices.forget_within(folder)

    def _with_size(self, part: StoredModel) -> StoredModel:
        """Return a copy of `part`, a file or subfolder of a download, with `size` recomputed."""
        # `select` gave it the whole download's size. Count only its own files, and the optimised
        # ONNX graphs that genloop has cached for them.
        size = _content_bytes(part.path) + _disk_bytes(self._graphs_within(part.path))
        return replace(part, size=size)

    def _graphs_of(self, entry: StoredModel) -> list[Path]:
        if entry.kind == "rewrite" and entry.source:
            return self._graph_entries[entry.source]
        return self._graphs_within(entry.path)

    def _conversion_entries(self, extra_checkpoints: Iterable[Path]) -> list[StoredModel]:
        """List the cached ONNX conversions of checkpoints.

        A conversion made by genloop 0.1 does not record which checkpoint it came from. To find out,
        this tries every checkpoint that genloop knows of, plus those in `extra_checkpoints`.
        """
        known = {*extra_checkpoints, *self._revisions, *(f.folder for f in self._records.values())}
        conversions = all_conversions()
        known |= {Path(record.origin.checkpoint) for c in conversions if (record := c.record())}
        by_old_name = {name: p.resolve() for p in known for name in _names_in_release_0_1(p)}
        entries = []
        for conversion in conversions:
            with suppress(FileNotFoundError):  # Another process has just removed it.
                if conversion.package_folders():
                    old_checkpoint = by_old_name.get(conversion.folder.name)
                    entries.append(self._conversion_entry(conversion, old_checkpoint))
        return entries

    def _conversion_entry(
        self, conversion: CachedConversion, old_checkpoint: Path | None
    ) -> StoredModel:
        record = conversion.record()
        source = Path(record.origin.checkpoint) if record else old_checkpoint
        has_choice_record = conversion.folder in self._chosen_paths
        return StoredModel(
            name=model_name_of(source) if source else _fallback_name(conversion),
            id=sha256(conversion.folder.name.encode()).hexdigest()[:_ID_LENGTH],
            kind="conversion",
            precision=conversion.precision,
            size=_disk_bytes([conversion.folder, *self._graphs_within(conversion.folder)]),
            last_used=conversion.last_used(),
            path=conversion.folder,
            status=_conversion_status(conversion, record, source, has_choice_record),
            provider=record.origin.provider if record else None,
            adapter=record.origin.adapter if record else None,
            source=source,
        )

    def _download_entry(self, snapshot: Path) -> StoredModel:
        revision, graphs = self._revisions.get(snapshot), self._graphs_within(snapshot)
        uses = (_mtime(path) for path in self._records_of(snapshot))
        return StoredModel(
            name=model_name_of(snapshot),
            id=snapshot.name[:_ID_LENGTH],
            kind="download",
            precision=_planned_precisions(graphs) or _checkpoint_precision(snapshot),
            size=(revision.size_on_disk if revision else 0) + _disk_bytes(graphs),
            last_used=max(uses, default=_mtime(snapshot)),
            path=snapshot,
            source=snapshot,
        )

    def _damaged_downloads(self) -> Iterator[StoredModel]:
        """Yield every downloaded commit of each damaged repository that genloop has used.

        A repository is damaged if huggingface_hub's scan of its cache leaves it out, for example
        because of a broken symlink.
        """
        root = hub_cache.root().resolve()
        scanned = {snapshot.parent.parent for snapshot in self._revisions}
        snapshots = (snapshot_of(record.snapshot.resolve()) for record in self._records.values())
        repositories = {snapshot.parent.parent for snapshot in snapshots if snapshot} - scanned
        for repository in sorted(path for path in repositories if path.parent == root):
            for snapshot in filter(Path.is_dir, sorted(repository.glob("snapshots/*"))):
                size = _content_bytes(snapshot)
                yield replace(self._download_entry(snapshot), size=size, status="damaged")

    def _rewrite_entries(self) -> Iterator[StoredModel]:
        """Yield an entry for each optimised copy that genloop has cached of a local ONNX model.

        A copy that reuses the original's weight files takes little space, and is not listed.
        """
        conversions = {conversion.folder for conversion in all_conversions()}
        for folder, graphs in self._graph_entries.items():
            is_users = (
                folder.parent not in conversions and snapshot_of(folder) not in self._revisions
            )
            if is_users and any(path for entry in graphs for path in entry.glob("*/*.weights")):
                yield StoredModel(
                    name=str(folder),
                    id=graphs[0].name[:_ID_LENGTH],
                    kind="rewrite",
                    precision=_planned_precisions(graphs),
                    size=_disk_bytes(graphs),
                    last_used=max(_mtime(entry) for entry in graphs),
                    path=graphs[0],
                    status="ok" if folder.exists() else "package gone",
                    source=folder,
                )

    def _remove_download(self, entry: StoredModel) -> None:
        hub_cache.remove(entry.path)
        if entry.path.exists():
            raise GenloopError(
                f"Some files in {entry.path} could not be deleted. Close any program that has the "
                "model loaded, check that you may write there, and try again."
            )
        for path in self._records_of(entry.path):
            path.unlink(missing_ok=True)

    def _records_of(self, folder: Path) -> list[Path]:
        """Return the paths of genloop's records of Hub downloads that put a file in `folder`."""
        records = self._records.items()
        return [
            path
            for path, f in records
            if any(is_within(f.folder.resolve() / name, folder) for name in f.names)
        ]

    def _graphs_within(self, folder: Path) -> list[Path]:
        """Return the cache folders that hold optimised ONNX graphs of the models in `folder`."""
        owners = [p for p in self._graph_entries if p.is_relative_to(folder)]
        return [entry for owner in owners for entry in self._graph_entries[owner]]


def _conversion_status(
    conversion: CachedConversion,
    record: ConversionRecord | None,
    checkpoint: Path | None,
    has_choice_record: bool,
) -> Status:
    """Return the status that `genloop list` shows for an ONNX conversion, such as "outdated".

    `record` is the conversion's metadata, and `checkpoint` is what was converted.
    `has_choice_record` is true if genloop has saved a mapping from a model's name to `conversion`.
    """
    is_gone = checkpoint is not None and not convert.has_sources(checkpoint)
    # Once its checkpoint is deleted, a conversion loads only through a saved Hub id mapping.
    if is_gone and not (has_choice_record and snapshot_of(checkpoint)):
        return "checkpoint gone"
    if record is None:
        return "outdated"
    if not record.manifest:
        return "unfinished"
    if (adapter := Path(record.origin.adapter or "")).is_absolute() and not adapter.exists():
        return "adapter gone"
    if not sizes_match(conversion.folder / record.package, record.manifest):
        return "damaged"
    return "ok" if is_gone or convert.is_current(record.origin) else "outdated"


def _names_in_release_0_1(checkpoint: Path) -> Iterator[str]:
    """Yield every folder name that genloop 0.1 could have given a conversion of this checkpoint.

    That release named the folder with a hash of the checkpoint's path and the conversion settings,
    and stored the path nowhere else. So finding a folder's checkpoint means trying every setting.
    """
    folder = checkpoint.resolve()
    for precision, dtype, experts, has_attention in product(
        ("fp32", "fp16", "int8", "int4"),
        ("float32", "float16"),
        ("grouped", "swiglu_int4", "dense"),
        (True, False),
    ):
        recipe = f"Recipe({precision=}, {dtype=}, {experts=}, {has_attention=})"
        key = sha256(f"({folder!a}, {recipe})".encode()).hexdigest()[:16]
        yield f"{precision}-{key}"


def _fallback_name(conversion: CachedConversion) -> str:
    """Return a name such as "(unnamed llama)" for a conversion whose checkpoint is unknown."""
    for package in conversion.package_folders():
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


def _planned_precisions(graph_entries: list[Path]) -> str | None:
    results = (r for e in graph_entries for r in graph_cache.stored_results(e, PreparedModel))
    return ", ".join(sorted({prepared.plan.precision for prepared in results})) or None


def _disk_bytes(folders: Iterable[Path]) -> int:
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(OSError):
            total += 0 if path.is_dir() else path.lstat().st_size
    return total


def _content_bytes(folder: Path) -> int:
    """Return the bytes of a file or a folder in the local Hub cache, following symlinks."""
    return sum(path.stat().st_size for path in (folder, *folder.rglob("*")) if path.is_file())


def _mtime(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
