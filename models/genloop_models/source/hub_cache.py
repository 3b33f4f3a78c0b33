"""Listing the Hub's cache, which other programs share, and deleting a part of it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from genloop_models.files import hub_snapshot_of

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy, HFCacheInfo


def scan() -> HFCacheInfo | None:
    """The repositories that are whole. One with a broken link is left out."""
    from huggingface_hub import constants, errors, scan_cache_dir

    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return None


def refs_of(snapshot: Path) -> set[str]:
    """The branches and tags that lead to a snapshot."""
    folder, commit = snapshot.parent.parent / "refs", snapshot.name.encode()
    found = (ref for ref in _files_in(folder) if ref.read_bytes().strip() == commit)
    return {ref.relative_to(folder).as_posix() for ref in found}


def remove(folder: Path) -> None:
    """Delete a snapshot, or a folder or a file of one, with the blobs that only it uses."""
    if plan := _plan_removal(folder):
        plan.execute()


def removed_with(folder: Path) -> list[Path]:
    """The files and folders that `remove` would delete."""
    plan = _plan_removal(folder)
    return [*plan.repos, *plan.snapshots, *plan.refs, *plan.blobs] if plan else []


def _plan_removal(folder: Path) -> DeleteCacheStrategy | None:
    if not folder.exists() or not (scanned := scan()):  # It may have gone with its parent.
        return None
    nothing = scanned.delete_revisions()  # An empty plan, which knows where shared blobs lie.
    snapshot = hub_snapshot_of(folder)
    assert snapshot is not None
    repository = snapshot.parent.parent
    stored = _files_in(snapshot.parent)
    kept = {path for path in stored if not path.is_relative_to(folder)}
    if not kept:
        return replace(nothing, repos=frozenset([repository]))
    refs = frozenset[Path]()
    if not any(path.is_relative_to(snapshot) for path in kept):
        folder, refs = snapshot, frozenset(repository / "refs" / name for name in refs_of(snapshot))
    unused = _blobs_of(stored - kept, repository) - _blobs_of(kept, repository)
    return replace(nothing, snapshots=frozenset([folder]), refs=refs, blobs=unused)


def _files_in(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if not path.is_dir()}


def _blobs_of(files: set[Path], repository: Path) -> frozenset[Path]:
    """Where Windows has no links, a snapshot's files are copies and have no blobs."""
    blobs = (repository / "blobs" / path.readlink().name for path in files if path.is_symlink())
    return frozenset(blob for blob in blobs if blob.is_file())
