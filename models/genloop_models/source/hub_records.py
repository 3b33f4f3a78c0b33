"""Which files each Hub id needed, kept so that a later load makes no network request."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from genloop_models.files import atomic_path, cache_dir, checked, checksummed

# Version 1 was a bare list of the first three fields, and left out audio encoders and adapters.
# Version 2 has today's fields, but was also written for an ONNX package with an adapter beside it.
VERSION = 3


class Fetched(NamedTuple):
    snapshot: Path
    prefix: str  # The model's folder within the snapshot, as a prefix of its files' names.
    names: list[str]
    was_listed: bool = True  # False if they were chosen offline, from what happened to be there.
    version: int = VERSION  # An older record is used only while the Hub is out of reach.

    @property
    def folder(self) -> Path:
        return self.snapshot / self.prefix

    def missing(self) -> list[str]:
        return [name for name in self.names if not (self.folder / name).exists()]

    def serves(self, revision: str) -> bool:
        """Whether listing the repository again would give these same files."""
        is_at_revision = (commit_of(self.snapshot, revision) or revision) == self.snapshot.name
        return self.version == VERSION and not self.missing() and is_at_revision


def commit_of(snapshot: Path, revision: str) -> str | None:
    """The commit of a branch or tag, as the Hub's cache has it for this snapshot's repository.

    huggingface_hub could tell, but importing it takes longer than loading a small model.
    """
    try:
        return (snapshot.parent.parent / "refs" / revision).read_text("utf-8").strip()
    except (OSError, ValueError):
        return None


def path_for(hub_id: str, purpose: str) -> Path:
    """A record's file. It was last modified when it was last used."""
    places = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
    key = hashlib.sha256(repr((hub_id, purpose, places)).encode()).hexdigest()[:32]
    return cache_dir() / "hub" / f"{key}.json"


def read(path: Path) -> Fetched | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        if isinstance(stored, list):
            snapshot, prefix, names = stored
            return Fetched(Path(snapshot), prefix, names, version=1)
        if stored["version"] in (2, VERSION):
            snapshot, prefix, names, was_listed = checked(stored, path.name)
            return Fetched(Path(snapshot), prefix, names, was_listed, stored["version"])
    return None


def write(path: Path, fetched: Fetched) -> None:
    fields = [str(fetched.snapshot), fetched.prefix, fetched.names, fetched.was_listed]
    stored = {"version": VERSION, **checksummed(fields, path.name)}
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps(stored), "utf-8")


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def all_records() -> dict[Path, Fetched]:
    paths = sorted(cache_dir().glob("hub/*.json"))
    return {path: fetched for path in paths if (fetched := read(path))}
