"""Reading a package's untrusted files, in any usual encoding, and writing files atomically."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from genloop_models.errors import GenloopError, ModelError
from genloop_models.in_use import is_in_use, patiently

_LFS_POINTER = b"version https://git-lfs"
_MAX_TEXT_BYTES = 256 << 20
_SCRATCH = re.compile(r"\.(.+)\.[0-9a-f]{8}\.part", re.S)
_CACHE_FOLDERS = ("choices", "converted", "graphs", "hub", "kernels", "memos")
_OTHERS_ACCESS = 0o077
_KEEP = "keep"  # A scratch folder with a file of this name is never deleted as abandoned.
_PATIENCE_FOR_FOLDERS = 60.0  # In seconds. A virus scanner may be reading gigabytes.


def cache_dir() -> Path:
    """Where converted packages and rewritten graphs are kept. Only their owner may read them.

    A folder that exists and is open to others may have other uses, as /tmp has. It is left as it
    is, and genloop's own folders inside it are made private instead.
    """
    folder = Path(os.environ.get("GENLOOP_CACHE") or platformdirs.user_cache_dir("genloop", False))
    with suppress(OSError):  # A cache that cannot be written still serves.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & _OTHERS_ACCESS:
            for name in _CACHE_FOLDERS:
                _make_private(folder / name)
    return folder


def _make_private(folder: Path) -> None:
    with suppress(OSError):  # Another user's folder is theirs to share.
        folder.mkdir(0o700, exist_ok=True)
        if (mode := folder.stat().st_mode) & _OTHERS_ACCESS:
            folder.chmod(mode & ~_OTHERS_ACCESS)


def decode_text(data: bytes, origin: object, error: type[GenloopError] = ModelError) -> str:
    """Decode UTF-8, -16 or -32, with every kind of line end read as a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        raise error(
            f"{origin} is not UTF-8 or UTF-16 text (see byte {cause.start}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def hub_snapshot_of(folder: Path) -> Path | None:
    """The snapshot in the Hub's cache that this real path is, or lies within."""
    return next(
        (path for path in (folder, *folder.parents) if path.parent.name == "snapshots"), None
    )


def allowed_roots(folder: Path) -> tuple[Path, ...]:
    """The folders that a package may read: its own and, in the Hub's cache, its blobs."""
    real = folder.resolve()
    if (snapshot := hub_snapshot_of(real)) is None:
        return (real,)
    repository = snapshot.parent.parent
    # huggingface_hub may keep a large file once for all repositories, and link to it from theirs.
    owners = (
        (repository, repository.parent) if repository.name.startswith("models--") else (repository,)
    )
    return real, *((owner / "blobs").resolve() for owner in owners)


def path_in(folder: Path, name: str | Path) -> Path:
    """`folder / name`, for a name that a package supplies. Use it before any system call.

    Raises ModelError if the name is an absolute path to somewhere else. On Windows, merely asking
    whether //host/share/file exists would contact that host, and log in to it as the user.
    """
    path = folder / name
    if not (path.is_relative_to(folder) or path.is_relative_to(folder.resolve())):
        raise ModelError(
            f"{folder} names the file {path}, outside the package. A package may only read its own "
            "files: copy that file into it, and name it by a relative path."
        )
    return path


def package_file(folder: Path, name: str | Path) -> Path:
    """The real path of a package's file.

    Raises ModelError if it is missing, is outside the package, or is only a Git LFS pointer.
    """
    path = path_in(folder, name)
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
    return os.path.lexists(path_in(folder, name))


def read_text(folder: Path, name: str) -> str:
    path = package_file(folder, name)
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise ModelError(f"{folder / name} is over {_MAX_TEXT_BYTES >> 20} MiB, the limit.")
    return decode_text(path.read_bytes(), folder / name)


def json_number(text: str) -> float:
    """A `parse_float` for json.loads. JSON has one kind of number, so 2.0 is the whole number 2."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1 << 53 else number


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """The object in a package's JSON file, or an empty one if the file does not exist."""
    if not has_file(folder, name):
        return {}
    try:
        value = json.loads(read_text(folder, name), parse_float=json_number)
    except (ValueError, RecursionError) as cause:
        raise ModelError(
            f"{folder / name} is not valid JSON: {cause}. JSON allows no comments or trailing "
            "commas; correct the file or download it again."
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{folder / name} must hold a JSON object, not {type(value).__name__}.")
    return value


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksummed(content: Any, place: str) -> dict[str, Any]:
    """Add a checksum, so that `checked` rejects a damaged or misplaced record."""
    text = json.dumps([place, content], sort_keys=True)
    return {"content": content, "checksum": hashlib.sha256(text.encode()).hexdigest()}


def checked(stored: dict[str, Any], place: str) -> Any:
    """The content that `checksummed` was given, or None."""
    is_whole = checksummed(stored["content"], place)["checksum"] == stored["checksum"]
    return stored["content"] if is_whole else None


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` once the block has written it without error."""
    try:
        with scratch_folder(path) as folder:
            yield (scratch := folder / "new")
            _flush(scratch)
            with suppress(OSError):  # A file that was private stays private.
                shutil.copymode(path, scratch)
            patiently(lambda: scratch.replace(path))
    except OSError as cause:
        if any(map(_SCRATCH.fullmatch, Path(str(cause.filename)).parts[-3:])):
            cause.filename = str(path)
        raise


def publish_folder(content: Path, target: Path) -> None:
    """Rename a filled `scratch_folder` to `target`, which must be absent or an empty folder.

    If another program keeps one of its files open, it is kept, and a GenloopError says where.
    """

    def rename() -> None:
        if target.is_dir():
            target.rmdir()  # Windows does not rename over a folder, even an empty one.
        content.rename(target)

    for path in filter(Path.is_file, content.rglob("*")):
        _flush(path)
    try:
        patiently(rename, _PATIENCE_FOR_FOLDERS)
    except OSError as cause:
        if not is_in_use(cause):
            raise
        (content.parent / _KEEP).touch()
        raise GenloopError(
            f"The package is finished, but could not be moved to {target}. Another program, such "
            f"as a virus scanner, may have its files open. It is kept in {content}: load it from "
            "there, or move it yourself."
        ) from cause


def _flush(path: Path) -> None:
    """Put a file on the disk. Windows allows that only to a writer, whom a scanner may shut out."""
    with suppress(PermissionError), path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """An empty hidden folder beside `target`, which is deleted afterwards.

    If the process is killed, the next writer there deletes it. A lock tells that it is abandoned.
    """
    from filelock import FileLock

    _remove_abandoned(target)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    scratch.mkdir()
    try:
        with FileLock(scratch / "lock"):
            (content := scratch / "package").mkdir()
            yield content
    finally:
        if not (scratch / _KEEP).exists():
            shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(target: Path) -> None:
    """A running writer takes its lock before it makes `package`, so it is never mistaken."""
    from filelock import FileLock

    for scratch in target.parent.glob(".*.part"):
        if not (match := _SCRATCH.fullmatch(scratch.name)) or os.path.lexists(scratch / _KEEP):
            continue
        with suppress(OSError):  # filelock's Timeout is an OSError too.
            if (scratch / "package").is_dir() and not scratch.is_symlink():
                with FileLock(scratch / "lock", timeout=0):
                    shutil.rmtree(scratch / "package")
                shutil.rmtree(scratch)
            elif scratch.is_file() and match[1] == target.name:  # As genloop 0.1 left them.
                scratch.unlink()
