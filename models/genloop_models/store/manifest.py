"""Telling that a folder still holds exactly what was written to it, without reading it all."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from genloop_models.files import file_sha256


class SealedFile(NamedTuple):
    size: int
    stamp: str  # While this is unchanged, nothing has written to the file or replaced it.
    sha256: str


Seal = Mapping[str, SealedFile]  # By each file's name within the folder.

# File managers leave these in a folder that was only looked at.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", ".directory")


def seal_folder(folder: Path) -> Seal:
    """Read every file once, and record it."""
    return {name: _sealed(path) for name, path in package_files(folder).items()}


def verified(folder: Path, seal: Seal) -> Seal | None:
    """The folder's present seal, or None if a file has been added, removed or changed.

    Only files with a new stamp are read. Such a file may well be whole, as in a cache that was
    restored from a backup, and the seal that is returned then has its new stamp.
    """
    try:
        paths = package_files(folder)
        if not has_sizes(folder, seal):
            return None
        present = {
            name: seal[name] if stamp_of(path.stat()) == seal[name].stamp else _sealed(path)
            for name, path in paths.items()
        }
    except (OSError, KeyError):
        return None
    is_whole = all(file.sha256 == seal[name].sha256 for name, file in present.items())
    return present if is_whole and present.keys() == seal.keys() else None


def has_sizes(folder: Path, seal: Seal) -> bool:
    """The quick part of `verified`, which reads no file."""
    try:
        sizes = {name: path.stat().st_size for name, path in package_files(folder).items()}
    except OSError:
        return False
    return sizes == {name: file.size for name, file in seal.items()}


def stamp_of(status: os.stat_result) -> str:
    """A copy can be given the original's modification time, but not its change time or inode."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _sealed(path: Path) -> SealedFile:
    status = path.stat()  # First, so that a write during the reading shows next time.
    return SealedFile(status.st_size, stamp_of(status), file_sha256(path))


def package_files(folder: Path) -> dict[str, Path]:
    paths = (path for path in folder.rglob("*") if path.name not in _LITTER and not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths}
