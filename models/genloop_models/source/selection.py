"""Finds the stored models that match a path, Hub id, ollama name or ID from `genloop list`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from genloop_models.checkpoint.gguf import parts
from genloop_models.errors import ModelError
from genloop_models.source import gguf_files, hub, hub_cache
from genloop_models.source.stored import (
    StoredModel,
    is_within,
    model_name_of,
    repository_of,
    snapshot_of,
)
from genloop_models.store.conversions import all_conversions

_SHORT_COMMIT = 7


def select(entries: list[StoredModel], name: str) -> list[StoredModel]:
    """Return the downloaded or converted models in `entries` that match `name`.

    `name` is a path, Hub id, ollama name or `StoredModel.id`. If it names only part of a download,
    as `owner/name:Q8_0` does, the result has one entry for each matching file or subfolder. The
    `size` of such an entry is still that of the whole download.
    """
    path = Path(name).expanduser()
    if (by_id := [entry for entry in entries if entry.id == name]) or not name:
        return by_id
    if not os.path.lexists(path) and hub.HUB_ID.fullmatch(name):
        found = [entry for entry in entries if _matches_hub_id(entry, name)]
        if found:
            return [part for entry in found for part in _selected_parts(entry, name)]
    if name.startswith(gguf_files.OLLAMA_PREFIX):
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


def _matches_hub_id(entry: StoredModel, hub_id: str) -> bool:
    """Return whether a stored model, or its LoRA adapter, comes from this Hub id.

    An id without a revision matches every revision. An id without a subfolder matches every
    subfolder.
    """
    wanted = hub.HubId.parse(hub_id)
    adapter = (entry.adapter or "").lower()
    if adapter and hub_id.lower() in (adapter, adapter.split("@")[0]):
        return True
    snapshot = snapshot_of(entry.source)
    if not snapshot or repository_of(snapshot).lower() != wanted.repository.lower():
        return False
    refs = hub_cache.refs_of(snapshot)
    # A tag such as `1` must not pass for the beginning of another commit.
    is_commit = len(wanted.revision) >= _SHORT_COMMIT and snapshot.name.startswith(wanted.revision)
    is_revision = wanted.revision in refs or is_commit
    folder = snapshot / wanted.subfolder
    is_folder = folder.is_dir() if entry.kind == "download" else is_within(entry.source, folder)
    return is_folder and (is_revision or "@" not in hub_id)


def _selected_parts(entry: StoredModel, hub_id: str) -> list[StoredModel]:
    """Narrow a stored model down to the files or subfolder that `hub_id` names.

    For example, with `owner/name:Q8_0`, a download gives one entry for each of its Q8_0 files. An
    ONNX conversion is never split: it gives itself if it was made from the Q8_0 file, or else [].
    """
    folder, tag = entry.path / hub.HubId.parse(hub_id).subfolder, gguf_files.tag_of(hub_id)
    if entry.kind != "download":
        is_named = not tag or not entry.source or _matches_gguf_tag(entry.source, hub_id)
        return [entry] if is_named else []
    if not tag and folder == entry.path:
        return [entry]
    paths = (
        sorted(p for p in folder.rglob("*") if _matches_gguf_tag(p, hub_id)) if tag else [folder]
    )
    return [replace(entry, name=model_name_of(path), path=path) for path in paths]


def _matches_gguf_tag(path: Path, hub_id: str) -> bool:
    """Return whether `path` is the GGUF file that `hub_id` selects, or one of that file's shards.

    An id selects a file by quantisation, as in `owner/name:Q8_0`, or by file name.
    """
    snapshot = snapshot_of(path)
    if not snapshot or not parts.is_gguf_name(path.name):
        return False
    folder = snapshot / hub.HubId.parse(hub_id).subfolder
    stored = {path, *folder.rglob("*"), *_converted_checkpoints_in(folder)}
    names = [file.relative_to(folder).as_posix() for file in stored]
    with suppress(ModelError):
        chosen = gguf_files.choose(hub_id, names, gguf_files.tag_of(hub_id))
        return path in (folder / name for name in parts.shard_names(chosen))
    return False


def _converted_checkpoints_in(folder: Path) -> Iterator[Path]:
    """Yield the path of each checkpoint in this folder that has a cached conversion.

    The checkpoint itself may have been deleted since.
    """
    records = filter(None, (conversion.record() for conversion in all_conversions()))
    return (p for r in records if (p := Path(r.origin.checkpoint)).is_relative_to(folder))
