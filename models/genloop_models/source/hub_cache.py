"""Inspecting the Hugging Face Hub's local cache, and deleting downloads from it.

Other programs share this cache.
"""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from genloop_models.errors import GenloopError, format_bytes
from genloop_models.files import hub_snapshot_of

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy, HFCacheInfo


def root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def require_disk_space(
    model_name: str, download_bytes: int, conversion_bytes: int = 0, output_dir: Path | None = None
) -> None:
    """Raise GenloopError unless there is disk space to download and convert a model.

    The converted model goes in `output_dir`, which may be on a different disk from the download.
    """
    downloads = _nearest_existing(root())
    conversions = _nearest_existing(output_dir) if output_dir and conversion_bytes else None
    needs = [(downloads, download_bytes, "its download", "point HF_HOME at another disk")]
    if conversions and conversions.stat().st_dev == downloads.stat().st_dev:
        what = f"a download of {format_bytes(download_bytes)} and its conversion"
        remedy = "use a smaller precision, or point HF_HOME or GENLOOP_CACHE at another disk"
        needs = [(downloads, download_bytes + conversion_bytes, what, remedy)]
    elif conversions:
        remedy = "use a smaller precision, or choose another folder (GENLOOP_CACHE moves the cache)"
        needs.append((conversions, conversion_bytes, "its conversion", remedy))
    for folder, needed, what, remedy in needs:
        if (free := shutil.disk_usage(folder).free) < needed:
            raise GenloopError(
                f"The disk is too full for {model_name}: it needs {format_bytes(needed)} for "
                f"{what}, and {format_bytes(free)} is free at {folder}. No weights were "
                f"downloaded. Free some space, {remedy}."
            )


def _nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else its nearest parent that does."""
    path = path.absolute()
    return next((folder for folder in (path, *path.parents) if folder.exists()), Path.cwd())


def scan() -> HFCacheInfo | None:
    """List the undamaged repositories in the local Hub cache. Return None if there is no cache."""
    from huggingface_hub import constants, errors, scan_cache_dir

    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound:
        return None


def refs_of(snapshot: Path) -> set[str]:
    """Return the branches and tags that point at `snapshot`, a commit in the local Hub cache."""
    folder, commit = snapshot.parent.parent / "refs", snapshot.name.encode()
    found = (ref for ref in _files_in(folder) if ref.read_bytes().strip() == commit)
    return {ref.relative_to(folder).as_posix() for ref in found}


def remove(folder: Path) -> None:
    """Delete a downloaded snapshot, or a folder or file inside it, from the Hub's local cache.

    Blobs that no remaining file links to are deleted too.
    """
    if plan := _plan_removal(folder):
        plan.execute()


def paths_to_remove(folder: Path) -> list[Path]:
    """List what deleting `folder` from the Hub's local cache would remove, including its blobs."""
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
    """Return the blobs that these files are symlinks to.

    On Windows the cache may hold plain files instead of symlinks, and those have no blobs.
    """
    blobs = (repository / "blobs" / path.readlink().name for path in files if path.is_symlink())
    return frozenset(blob for blob in blobs if blob.is_file())
