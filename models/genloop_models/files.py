"""Reading a package's untrusted files, in any usual encoding, and writing files atomically."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from genloop_models.errors import GenloopError, ModelError

_LFS_POINTER = b"version https://git-lfs"
_MAX_TEXT_BYTES = 256 << 20


def cache_dir() -> Path:
    """Where converted packages and rewritten graphs are kept."""
    return Path(os.environ.get("GENLOOP_CACHE") or platformdirs.user_cache_dir("genloop", False))


def decode_text(data: bytes, origin: object, error: type[GenloopError] = ModelError) -> str:
    """Decode UTF-8, -16 or -32, with every kind of line end read as a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        raise error(
            f"{origin} is not UTF-8 or UTF-16 text (see byte {cause.start}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def allowed_roots(folder: Path) -> tuple[Path, ...]:
    """The folders that a package may read: its own and, in the Hub's cache, its blobs."""
    real = folder.resolve()
    for snapshot in (real, *real.parents):
        if snapshot.parent.name == "snapshots":
            return real, (snapshot.parent.parent / "blobs").resolve()
    return (real,)


def package_file(folder: Path, name: str | Path) -> Path:
    """The real path of a package's file.

    Raises ModelError if it is missing, is outside the package, or is only a Git LFS pointer.
    """
    path = folder / name
    try:
        real = path.resolve()
        if not any(real.is_relative_to(root) for root in allowed_roots(folder)):
            raise ModelError(
                f"{path} leads to {real}, outside the package. A package may only read its own "
                f"files: copy that file into {folder}."
            )
        if not real.is_file():
            raise ModelError(f"{path} is missing. Download or copy the whole package.")
        with real.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except (OSError, ValueError, RuntimeError) as cause:
        raise ModelError(f"{path} cannot be read: {cause}") from None
    if head == _LFS_POINTER:
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {folder}."
        )
    return real


def has_file(folder: Path, name: str | Path) -> bool:
    """Whether the package has this file. A broken link counts, so that reading it reports it."""
    return os.path.lexists(folder / name)


def read_text(folder: Path, name: str) -> str:
    path = package_file(folder, name)
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise ModelError(f"{folder / name} is over {_MAX_TEXT_BYTES >> 20} MiB, the limit.")
    return decode_text(path.read_bytes(), folder / name)


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """The object in a package's JSON file, or an empty one if the file does not exist."""
    if not has_file(folder, name):
        return {}
    try:
        value = json.loads(read_text(folder, name))
    except (ValueError, RecursionError) as cause:
        raise ModelError(
            f"{folder / name} is not valid JSON: {cause}. JSON allows no comments or trailing "
            "commas; correct the file or download it again."
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{folder / name} must hold a JSON object, not {type(value).__name__}.")
    return value


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` once the block has written it without error."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as cause:
        if cause.filename == str(scratch):
            cause.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)
