"""The cache's conversions. Each checkpoint and recipe has a folder, called its shelf.

    converted/int4-0123456789abcdef/
        record.json    What the package was made from, and its seal. Last modified at its last use.
        lock           Held while the shelf is written.
        89abcdef/      The package.

The seal is written last, so a package counts only once it is whole. Every package gets a new
name, because Windows can neither delete nor replace one that a running model still has open.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from genloop_models.errors import BusyError, GenloopError
from genloop_models.files import atomic_path, cache_dir, checked, checksummed
from genloop_models.in_use import require_deletable
from genloop_models.store import manifest as sealing
from genloop_models.store.manifest import Seal, SealedFile

VERSION = 1
_RECORD, _LOCK = "record.json", "lock"
_NAME = re.compile(r"([a-z]+\d*)-([0-9a-f]{16})")


@dataclass(frozen=True)
class Origin:
    """What a conversion is made from."""

    checkpoint: str  # Its folder.
    adapter: str | None  # Its folder or Hub id.
    provider: str  # The first that asked for it. Others with the same recipe share it.
    fingerprint: str  # Changes with the files of the checkpoint and the adapter.
    converter: str  # Changes with the converter's code, though its output may stay the same.


# Given another converter's origin and package, tells whether this one would write the same.
IsSame = Callable[[Origin, Path], bool]


@dataclass(frozen=True)
class Record:
    origin: Origin
    package: str  # The name of its folder on the shelf.
    seal: Seal  # Empty until the package is whole.


@dataclass(frozen=True)
class Shelf:
    folder: Path

    @classmethod
    def named(cls, precision: str, key: str) -> "Shelf":
        return cls(_root() / f"{precision}-{key}")

    @property
    def precision(self) -> str:
        return self.folder.name.partition("-")[0]

    @property
    def key(self) -> str:
        return self.folder.name.partition("-")[2]

    def package(self, origin: Origin, write: Callable[[Path], None], is_same: IsSame) -> Path:
        """The package of this origin. Unless a whole one is here, `write` makes it in a folder."""
        if found := self.whole_package(origin, is_same):
            return found
        from filelock import FileLock

        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / _LOCK):
            if found := self.whole_package(origin):  # Another process has just made it.
                return found
            self._delete_packages()
            package = self.folder / uuid.uuid4().hex[:8]
            self._write(Record(origin, package.name, {}))  # If this is killed, it has a name.
            write(package)
            self._write(Record(origin, package.name, sealing.seal_folder(package)))
        return package

    def record(self) -> Record | None:
        """None if it is missing or damaged, or belongs to another shelf or format version."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads((self.folder / _RECORD).read_bytes())
            if stored["version"] == VERSION and (fields := checked(stored, self.folder.name)):
                seal = {name: SealedFile(*file) for name, file in fields["seal"].items()}
                return Record(Origin(**fields["origin"]), fields["package"], seal)
        return None

    def last_used(self) -> float:
        """Without a record, the last time that a file here was read, as far as the system knows."""
        if (record := self.folder / _RECORD).is_file():
            return record.stat().st_mtime
        times = (path.stat() for path in self.folder.glob("*/*.data"))
        return max(
            (max(t.st_atime, t.st_mtime) for t in times), default=self.folder.stat().st_mtime
        )

    def packages(self) -> list[Path]:
        """Every folder here: the package, and any that are unfinished or could not be deleted."""
        return sorted(filter(Path.is_dir, self.folder.iterdir()))

    def require_removable(self) -> None:
        """Raise GenloopError if a package here is being written, or cannot be deleted whole."""
        if not self.folder.is_symlink():
            with self._unless_converting():
                require_deletable(self.packages())

    def remove(self) -> None:
        if self.folder.is_symlink():  # What it leads to is not the cache's.
            self.folder.unlink()
            return
        with self._unless_converting():
            self._delete_packages()
            if self.packages():
                raise GenloopError(
                    f"Some files in {self.folder} could not be deleted. Close any program "
                    "that has the model loaded, and try again."
                )
            (self.folder / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _unless_converting(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        try:
            with FileLock(self.folder / _LOCK, timeout=0):
                yield
        except Timeout:
            raise BusyError(f"Another process is converting into {self.folder}.") from None

    def whole_package(self, origin: Origin, is_same: IsSame | None = None) -> Path | None:
        """The package of this origin, if it is here. Another converter's counts if `is_same`."""
        record = self.record()
        if record is None or not record.seal or record.origin.fingerprint != origin.fingerprint:
            return None
        package = self.folder / record.package
        if (seal := sealing.verified(package, record.seal)) is None:
            return None
        is_ours = record.origin.converter == origin.converter
        if not (is_ours or (is_same and is_same(record.origin, package))):
            return None
        origin = replace(origin, provider=record.origin.provider)
        with suppress(OSError):  # A cache that cannot be written still serves.
            if (origin, seal) != (record.origin, record.seal):
                self._write(Record(origin, record.package, seal))
            os.utime(self.folder / _RECORD)
        return package

    def _write(self, record: Record) -> None:
        stored = {"version": VERSION, **checksummed(asdict(record), self.folder.name)}
        with atomic_path(self.folder / _RECORD) as scratch:
            scratch.write_text(json.dumps(stored, indent=1), "utf-8")

    def _delete_packages(self) -> None:
        for package in self.packages():
            if package.is_symlink():
                package.unlink()
            else:
                with suppress(GenloopError):  # A package that a model has open stays whole.
                    require_deletable([package])
                    shutil.rmtree(package, ignore_errors=True)


def all_shelves() -> list[Shelf]:
    folders = sorted(filter(Path.is_dir, _root().glob("*")))
    return [Shelf(folder) for folder in folders if _NAME.fullmatch(folder.name)]


def shelf_of(package: Path) -> Shelf | None:
    """None for a package that is not a conversion in the cache."""
    return Shelf(package.parent) if package.parent.parent == _root() else None


def sealed_digest(path: Path, status: os.stat_result) -> str | None:
    """The SHA-256 of a file of a cached conversion, if its seal vouches for it as it now is."""
    if not (shelf := shelf_of(path.parent)) or not (record := shelf.record()):
        return None
    file = record.seal.get(path.name)
    return file.sha256 if file and file.stamp == sealing.stamp_of(status) else None


def _root() -> Path:
    return cache_dir().resolve() / "converted"
