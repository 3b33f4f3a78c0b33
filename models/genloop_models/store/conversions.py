"""The disk cache of checkpoints that were converted to ONNX.

There is one folder for each combination of checkpoint and conversion settings:

    converted/int4-0123456789abcdef/
        89abcdef/      The converted model, or "package": ONNX graphs, weights and configuration.
        record.json    Names the source checkpoint, and lists the package's files and their hashes.
                       Its modification time says when the package was last used.
        lock           Held while the conversion is written.

The list of files is written last, and marks the package as complete. Converting again creates a new
package folder, because Windows can neither delete nor replace files that a running model has open.
"""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from genloop_models.errors import BusyError, GenloopError
from genloop_models.files import cache_dir
from genloop_models.in_use import require_deletable
from genloop_models.store.fingerprints import FileStamp
from genloop_models.store.manifest import Manifest, make_manifest, verify_manifest
from genloop_models.store.records import read_record, write_record
from genloop_models.store.serialization import JsonCodec

VERSION = 1
_CODEC = JsonCodec(json_keys={"manifest": "seal"})
_RECORD, _LOCK = "record.json", "lock"
_NAME = re.compile(r"([a-z]+\d*)-([0-9a-f]{16})")


@dataclass(frozen=True)
class ConversionOrigin:
    """Identifies the checkpoint, adapter and converter version behind a cached ONNX conversion."""

    checkpoint: str  # The checkpoint's folder, or its GGUF file.
    adapter: str | None  # The adapter's folder or Hub id.
    provider: str  # The first to ask for this conversion. Others with equal settings share it.
    fingerprint: str  # Changes with the files of the checkpoint and the adapter.
    converter: str  # Changes with the converter's code, though its output may stay the same.


# Is given the origin and the ONNX folder of a conversion by another version of the converter.
# Returns whether the running version would write the same files.
SameOutputCheck = Callable[[ConversionOrigin, Path], bool]


@dataclass(frozen=True)
class ConversionRecord:
    """Metadata of a checkpoint's cached ONNX conversion: its source, and the files it produced."""

    origin: ConversionOrigin
    package: str  # The name of the package's folder.
    manifest: Manifest  # Empty until the package is complete.


@dataclass(frozen=True)
class CachedConversion:
    """The cache folder for one checkpoint's conversion to ONNX with one set of settings.

    The folder need not exist yet.
    """

    folder: Path

    @classmethod
    def for_key(cls, precision: str, key: str) -> "CachedConversion":
        return cls(_root() / f"{precision}-{key}")

    @property
    def precision(self) -> str:
        return self.folder.name.partition("-")[0]

    def find_or_write(
        self,
        origin: ConversionOrigin,
        write: Callable[[Path], None],
        is_same_output: SameOutputCheck,
    ) -> Path:
        """Return the folder of the cached ONNX model for the checkpoint in `origin`.

        If the cache has no valid copy, `write` is called to fill a new folder. A copy from another
        genloop version is valid only if `is_same_output` confirms that the current version would
        write the same files.
        """
        earlier_record = self.record()
        if found := self.find(origin, is_same_output):
            return found
        from filelock import FileLock

        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / _LOCK):
            # Another process, perhaps of another version, may have converted it meanwhile.
            if self.record() != earlier_record and (found := self.find(origin, is_same_output)):
                return found
            self._delete_packages()
            package = self.folder / uuid.uuid4().hex[:8]
            # Record the origin first, so that `genloop list` can name a conversion that is killed.
            self.write_record(ConversionRecord(origin, package.name, {}))
            write(package)
            self.write_record(ConversionRecord(origin, package.name, make_manifest(package)))
        return package

    def find(
        self, origin: ConversionOrigin, is_same_output: SameOutputCheck | None = None
    ) -> Path | None:
        """Return the folder of the cached ONNX package for the checkpoint in `origin`.

        Returns None if the package is missing, stale, unfinished or damaged. A package from another
        converter version is stale, unless `is_same_output` confirms that the current version would
        write the same files. A successful call updates the time of last use.
        """
        record = self.record()
        if not record or not record.manifest or record.origin.fingerprint != origin.fingerprint:
            return None
        package = self.folder / record.package
        if (manifest := verify_manifest(package, record.manifest)) is None:
            return None
        is_ours = record.origin.converter == origin.converter
        if not (is_ours or (is_same_output and is_same_output(record.origin, package))):
            return None
        origin = replace(origin, provider=record.origin.provider)
        with suppress(OSError):  # A read-only cache is still usable.
            if (origin, manifest) != (record.origin, record.manifest):
                self.write_record(ConversionRecord(origin, record.package, manifest))
            os.utime(self.folder / _RECORD)
        return package

    def record(self) -> ConversionRecord | None:
        """Read the saved metadata that names the converted model's source and files.

        Returns None if the metadata is missing, damaged or in another format version.
        """
        path = self.folder / _RECORD
        return read_record(path, ConversionRecord, VERSION, self.folder.name, _CODEC)

    def write_record(self, record: ConversionRecord) -> None:
        write_record(self.folder / _RECORD, record, VERSION, self.folder.name, _CODEC)

    def last_used(self) -> float:
        """Return the Unix time at which this converted model was last loaded."""
        # Each load touches the record file. Without that file, estimate from the weight files.
        if (record := self.folder / _RECORD).is_file():
            return record.stat().st_mtime
        stats = (path.stat() for path in self.folder.glob("*/*.data"))
        times = (max(stat.st_atime, stat.st_mtime) for stat in stats)
        return max(times, default=self.folder.stat().st_mtime)

    def package_folders(self) -> list[Path]:
        """List the ONNX model folders inside this conversion's cache folder.

        Normally there is only one. Interrupted conversions and failed deletions can leave more.
        """
        return sorted(filter(Path.is_dir, self.folder.iterdir()))

    def require_removable(self) -> None:
        """Raise GenloopError if this conversion is being written, or has an undeletable file."""
        if not self.folder.is_symlink():
            with self._lock_or_raise():
                require_deletable(self.package_folders())

    def remove(self) -> None:
        """Delete the conversion. Raises GenloopError if it is being written or is in use."""
        if self.folder.is_symlink():  # The link's target does not belong to the cache.
            self.folder.unlink()
            return
        with self._lock_or_raise():
            self._delete_packages()
            if self.package_folders():
                raise GenloopError(
                    f"Some files in {self.folder} could not be deleted. Close any program "
                    "that has the model loaded, and try again."
                )
            (self.folder / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _lock_or_raise(self) -> Iterator[None]:
        """Hold the conversion's lock, or raise BusyError if another process has it."""
        from filelock import FileLock, Timeout

        try:
            with FileLock(self.folder / _LOCK, timeout=0):
                yield
        except Timeout:
            raise BusyError(f"Another process is converting into {self.folder}.") from None

    def _delete_packages(self) -> None:
        for package in self.package_folders():
            if package.is_symlink():
                package.unlink()
            else:
                with suppress(GenloopError):  # A package that a model has open stays intact.
                    require_deletable([package])
                    shutil.rmtree(package, ignore_errors=True)


def all_conversions() -> list[CachedConversion]:
    folders = sorted(filter(Path.is_dir, _root().glob("*")))
    return [CachedConversion(folder) for folder in folders if _NAME.fullmatch(folder.name)]


def conversion_of(package_dir: Path) -> CachedConversion | None:
    """Return the cached conversion that contains the ONNX model folder `package_dir`, or None."""
    return CachedConversion(package_dir.parent) if package_dir.parent.parent == _root() else None


def recorded_sha256(path: Path, stamp: FileStamp) -> str | None:
    """Look up a converted model file's SHA-256 in the conversion cache's manifest.

    The file itself is not read. `stamp` is the file's current size, timestamps and inode. Returns
    None if the manifest recorded a different stamp, or if no manifest lists the file.
    """
    if not (conversion := conversion_of(path.parent)) or not (record := conversion.record()):
        return None
    _, recorded_stamp, sha256 = record.manifest.get(path.name, (0, "", ""))
    return sha256 if recorded_stamp == str(stamp) else None


def _root() -> Path:
    return cache_dir().resolve() / "converted"
