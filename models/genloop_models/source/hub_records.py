"""Remembers the files downloaded for each Hub id, so that later loads need no network."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from genloop_models.files import cache_dir
from genloop_models.store.records import read_record, write_record

# Version 1 was a bare list of the first three fields, and left out audio encoders and adapters.
# Version 2 has the current fields, but also accepted an ONNX package with an adapter beside it.
VERSION = 3


class DownloadRecord(NamedTuple):
    """A record of the names and the location of the files downloaded for a Hub id."""

    snapshot: Path
    prefix: str  # The model's folder within the snapshot, as a prefix of its files' names.
    names: list[str]
    was_online: bool = True  # False if the files were chosen offline, from those on disk.
    version: int = VERSION  # An older record is used only while the Hub is out of reach.

    @property
    def folder(self) -> Path:
        return self.snapshot / self.prefix

    def missing_files(self) -> list[str]:
        return [name for name in self.names if not (self.folder / name).exists()]

    def is_current(self, revision: str) -> bool:
        """Return whether the recorded download can be reused without contacting the Hub.

        All its files must exist, and the record must be in the current format. Also, in the local
        Hub cache, `revision` (such as "main") must still point at the downloaded commit.
        """
        is_at_revision = (commit_of(self.snapshot, revision) or revision) == self.snapshot.name
        return self.version == VERSION and not self.missing_files() and is_at_revision


def commit_of(snapshot: Path, revision: str) -> str | None:
    """Return the commit that a branch or tag points at in the local Hub cache, or None.

    `snapshot` is the folder of any downloaded commit. It serves only to locate the repository.
    """
    # Read the file directly: importing huggingface_hub takes longer than loading a small model.
    try:
        return (snapshot.parent.parent / "refs" / revision).read_text("utf-8").strip()
    except (OSError, ValueError):
        return None


def record_path(hub_id: str, selection_key: str) -> Path:
    """Return the path of the JSON file that lists the files downloaded for a Hub id.

    One id has a separate list for each `selection_key`, such as one for fp16 and one for int4.
    Every load touches the JSON file, so its modification time tells when the model was last used.
    """
    places = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
    key = hashlib.sha256(repr((hub_id, selection_key, places)).encode()).hexdigest()[:32]
    return cache_dir() / "hub" / f"{key}.json"


def read(path: Path) -> DownloadRecord | None:
    """Read a record of the files that were downloaded for a Hub id.

    Older formats are accepted. Returns None if the record is missing or damaged.
    """
    for version in (VERSION, 2):
        if fields := read_record(path, tuple[str, str, list[str], bool], version):
            return DownloadRecord(Path(fields[0]), *fields[1:], version)
    with suppress(OSError, ValueError, TypeError):
        if isinstance(stored := json.loads(path.read_bytes()), list):
            snapshot, prefix, names = stored
            return DownloadRecord(Path(snapshot), prefix, names, version=1)
    return None


def write(path: Path, record: DownloadRecord) -> None:
    fields = str(record.snapshot), record.prefix, record.names, record.was_online
    with suppress(OSError):
        write_record(path, fields, VERSION)


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def all_records() -> dict[Path, DownloadRecord]:
    paths = sorted(cache_dir().glob("hub/*.json"))
    return {path: fetched for path in paths if (fetched := read(path))}
