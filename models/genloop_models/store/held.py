"""Holds a loaded model's files open, so that its weights cannot change unnoticed.

Deleting or replacing a file does not affect a handle that is already open. Only an in-place write
can change what the model reads, and such a write is detected.
"""

import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from genloop_models.errors import ModelError
from genloop_models.store.conversions import recorded_sha256
from genloop_models.store.fingerprints import FileStamp


class HeldFile:
    """An open file of a loaded model, which detects any write made since it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_mapped = False  # Whether onnxruntime reads it as it runs, not only as it loads.
        try:
            self._file = path.open("rb", buffering=0)
            self.close = weakref.finalize(self, self._file.close)
            self._status = os.fstat(self._file.fileno())
            self.known_sha256 = recorded_sha256(path, FileStamp.from_stat(self._status))
        except OSError as cause:
            raise ModelError(f"{path} cannot be read: {cause}") from None
        self.fingerprint = f"{path} {FileStamp.from_stat(self._status)}"  # As it was loaded.
        self._was_modified = False
        self._read_lock = threading.Lock()

    def is_at_its_path(self) -> bool:
        """Return whether the path still leads to the file that was opened."""
        try:
            return os.path.samestat(self.path.stat(), self._status)
        except OSError:
            return False

    def require_unchanged(self) -> None:
        """Raise ModelError if the file has been written to since it was opened.

        This costs one system call unless the file's timestamps have changed.
        """
        if not self._was_modified:
            now, then = os.fstat(self._file.fileno()), self._status
            if now.st_ctime_ns == then.st_ctime_ns and _same_size_and_mtime(now, then):
                return
            if self._has_same_content(now):
                self._status = now
                return
            self._was_modified = True
        raise ModelError(
            f"{self.path} was written to after the model was loaded, so the model's weights may "
            "have changed. Load it again. To update a model that is in use, write a new file and "
            "rename it over the old."
        )

    def memory_map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def sha256(self) -> str:
        """Return the SHA-256 of the file's content. The hash is computed at most once.

        Raises OSError if the hash is not known yet and the file has been deleted or replaced.
        """
        if not self.known_sha256:
            # The hash ties saved generation state to its weights, so it is useless without them.
            if not self.is_at_its_path():
                raise FileNotFoundError(self.path)
            digest = self._hash()
            self.require_unchanged()
            self.known_sha256 = digest
        return self.known_sha256

    def _has_same_content(self, now: os.stat_result) -> bool:
        """Return whether the file still has the bytes that it had when it was opened.

        `now` is the file's current `stat` result. The content is compared by SHA-256 if the
        original hash is known. Otherwise, an unchanged size and mtime are taken as proof.
        """
        then = self._status
        if now.st_size != then.st_size:
            return False
        # Deleting or hard-linking a file also updates its ctime. Skip the slow hash in that case.
        was_only_relinked = now.st_nlink != then.st_nlink and _same_size_and_mtime(now, then)
        if self.known_sha256 and not was_only_relinked:
            return self._hash() == self.known_sha256
        return _same_size_and_mtime(now, then)

    def _hash(self) -> str:
        with self._read_lock:
            self._file.seek(0)
            return hashlib.file_digest(self._file, "sha256").hexdigest()


class HeldFileSet:
    """Keeps a model's files open, so that they stay readable if deleted or replaced on disk."""

    def __init__(self) -> None:
        self._files: dict[Path, HeldFile] = {}

    def hold(self, path: Path) -> HeldFile:
        if path not in self._files:
            self._files[path] = HeldFile(path)
        return self._files[path]

    def require_mapped_unchanged(self) -> None:
        for file in self._files.values():
            if file.is_mapped:
                file.require_unchanged()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def joint_sha256(files: Iterable[HeldFile]) -> bytes:
    """Return one hash of all the files' contents, whatever their names and order."""
    digests = sorted(bytes.fromhex(file.sha256()) for file in files)
    return hashlib.sha256(b"".join(digests)).digest()


def _same_size_and_mtime(a: os.stat_result, b: os.stat_result) -> bool:
    return (a.st_size, a.st_mtime_ns) == (b.st_size, b.st_mtime_ns)
