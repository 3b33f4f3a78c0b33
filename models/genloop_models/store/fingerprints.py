"""Cache keys, and fingerprints that tell when a file or genloop's own code has changed.

The results of `digest`, `FileStamp` and `file_fingerprint` must not change between releases. They
are stored in the conversion cache, in users' saved files and in the output of `genloop batch`.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple


class FileStamp(NamedTuple):
    """A file's size, timestamps and inode, for detecting that the file was modified or replaced.

    A copy can be given the original's modification time, but not its change time or inode.
    """

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def from_stat(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def __str__(self) -> str:
        return " ".join(map(str, self))


def digest(*parts: object) -> str:
    """Return a short hash of the arguments, for use as a cache key.

    The arguments' reprs are hashed, so pass only values whose repr is the same in every process.
    """
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def file_fingerprint(files: Iterable[Path] | Mapping[str, Path], with_inodes: bool = True) -> str:
    """Return a hash of the files' paths, sizes, timestamps and, if `with_inodes`, inode numbers.

    No content is read. If `files` is a mapping, its keys are hashed instead of the paths.
    """
    named = files.items() if isinstance(files, Mapping) else ((path, path) for path in files)
    stamps = ((name, FileStamp.from_stat(path.stat())) for name, path in named)
    return digest(*((name, *(stamp if with_inodes else stamp[:-1])) for name, stamp in stamps))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_fingerprint(root: Path, *patterns: str) -> str:
    """Return a hash of the content of the source files in `root` that match the glob patterns."""
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


@cache
def code_fingerprint() -> str:
    """Return a hash of the source code of genloop_models, the same wherever it is installed."""
    return source_fingerprint(Path(__file__).parents[1], "**/*.py")
