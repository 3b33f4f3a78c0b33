"""Which package each name last led to.

With these records, a name opens at the precision that was pulled, and after its download has gone.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from genloop_models.files import atomic_path, cache_dir, checked, checksummed
from genloop_models.source.opening import Source

VERSION = 1


@dataclass(frozen=True)
class Request:
    """What a load asks for."""

    model: str  # A Hub id, or an absolute path.
    adapter: str | None
    provider: str
    precision: str | None
    is_drafter: bool = False  # One repository may hold both a model and its drafter.

    @property
    def path(self) -> Path:
        key = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:32]
        return cache_dir() / "choices" / f"{key}.json"


@dataclass(frozen=True)
class Choice:
    request: Request
    stored: str  # The conversion's shelf, or else the decoder's graph. The choice lasts as long.
    pulled: str | None = None  # For a request with no precision, the one that `pull` was given.
    adapter_digest: str | None = None  # Of the adapter that is merged into the conversion.


def normal_name(source: Source) -> str:
    """One spelling for each path, and for each Hub id."""
    path = Path(source).expanduser()
    return str(path.resolve()) if os.path.lexists(path) else str(source).removesuffix("@main")


def read(path: Path) -> Choice | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["version"] == VERSION and (fields := checked(stored, path.name)):
            return Choice(**fields | {"request": Request(**fields["request"])})
    return None


def find(request: Request) -> Choice | None:
    choice = read(request.path)
    return choice if choice and Path(choice.stored).exists() else None


def remember(choice: Choice) -> None:
    if read(path := choice.request.path) != choice:
        with suppress(OSError):  # A cache that cannot be written still serves.
            path.parent.mkdir(exist_ok=True)
            with atomic_path(path) as scratch:
                stored = {"version": VERSION, **checksummed(asdict(choice), path.name)}
                scratch.write_text(json.dumps(stored), "utf-8")


def all_choices() -> list[Choice]:
    return list(filter(None, map(read, sorted(cache_dir().glob("choices/*.json")))))


def forget_within(folder: Path) -> None:
    for choice in all_choices():
        if Path(choice.stored).is_relative_to(folder):
            choice.request.path.unlink(missing_ok=True)
