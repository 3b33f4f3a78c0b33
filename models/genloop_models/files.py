"""Reading a model's untrusted files, writing files atomically, and finding the cache folder."""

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
from genloop_models.in_use import is_in_use, retry_while_in_use

_LFS_POINTER = b"version https://git-lfs"
_MAX_TEXT_BYTES = 256 << 20
_SCRATCH = re.compile(r"\.(.+)\.[0-9a-f]{8}\.part", re.S)
_CACHE_FOLDERS = ("choices", "converted", "graphs", "hub", "kernels", "memos", "verdicts")
_OTHERS_ACCESS = 0o077
_KEEP_MARKER = "keep"  # A scratch folder with a file of this name is never deleted as abandoned.
_FOLDER_RETRY_SECONDS = 60.0  # A virus scanner may be reading gigabytes.


def cache_dir() -> Path:
    """Return genloop's cache folder, creating it with owner-only access if it is missing.

    An existing folder keeps its permissions, because the user may have chosen a shared one such as
    /tmp. If other users can access the folder, genloop's subfolders in it are made owner-only.
    """
    folder = Path(os.environ.get("GENLOOP_CACHE") or platformdirs.user_cache_dir("genloop", False))
    with suppress(OSError):  # A read-only cache is still usable.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & _OTHERS_ACCESS:
            for name in _CACHE_FOLDERS:
                _make_private(folder / name)
    return folder


def _make_private(folder: Path) -> None:
    with suppress(OSError):  # Only its owner can change another user's folder.
        folder.mkdir(0o700, exist_ok=True)
        if (mode := folder.stat().st_mode) & _OTHERS_ACCESS:
            folder.chmod(mode & ~_OTHERS_ACCESS)


def decode_text(
    data: bytes, display_name: object, error_type: type[GenloopError] = ModelError
) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 bytes to text, turning CRLF and CR into LF.

    Invalid bytes raise `error_type`, with a message that calls the data `display_name`.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        raise error_type(
            f"{display_name} is not UTF-8 or UTF-16 text (see byte {cause.start}). "
            "Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def hub_snapshot_of(folder: Path) -> Path | None:
    """Return the Hub cache snapshot that contains `folder`, or None if there is none.

    `folder` must be a resolved path, and may be the snapshot itself.
    """
    return next(
        (path for path in (folder, *folder.parents) if path.parent.name == "snapshots"), None
    )


def allowed_roots(folder: Path) -> tuple[Path, ...]:
    """Return the folders that a model's files must be inside, once symlinks are resolved.

    Normally that is only the model's own `folder`. In the Hugging Face Hub's cache, files are
    symlinks into blobs/ folders, so those folders are allowed too.
    """
    real = folder.resolve()
    if (snapshot := hub_snapshot_of(real)) is None:
        return (real,)
    repository = snapshot.parent.parent
    # huggingface_hub may keep a large file once for all repositories, and link to it from theirs.
    owners = (
        (repository, repository.parent) if repository.name.startswith("models--") else (repository,)
    )
    return real, *((owner / "blobs").resolve() for owner in owners)


def safe_join(folder: Path, name: str | Path) -> Path:
    """Return `folder / name`, for an untrusted file name from a model's configuration.

    Raises ModelError if `name` is an absolute path outside `folder`. Call this before passing the
    name to any system call. On Windows, merely asking whether //host/share/file exists would
    contact that host, and log in to it as the user.
    """
    path = folder / name
    if not (path.is_relative_to(folder) or path.is_relative_to(folder.resolve())):
        raise ModelError(
            f"{folder} names the file {path}, outside the package. A package may only read its own "
            "files: copy that file into it, and name it by a relative path."
        )
    return path


def resolve_package_file(folder: Path, name: str | Path) -> Path:
    """Return the real path of the file `name` in a model's folder, with links resolved.

    Raises ModelError if the file is missing, is outside `folder`, or is only a Git LFS pointer.
    """
    path = safe_join(folder, name)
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
    """Return whether a model's folder has the file `name`.

    A broken symlink counts as present. The caller then fails to read it and reports an error,
    instead of silently skipping an optional file.
    """
    return os.path.lexists(safe_join(folder, name))


def read_text(folder: Path, name: str) -> str:
    path = resolve_package_file(folder, name)
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise ModelError(f"{folder / name} is over {_MAX_TEXT_BYTES >> 20} MiB, the limit.")
    return decode_text(path.read_bytes(), folder / name)


def read_into(destination: memoryview, path: Path, offset: int) -> None:
    """Fill `destination` with a file's bytes from `offset` on, or raise ModelError."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(destination)
    except OSError as cause:
        raise ModelError(f"{path} cannot be read: {cause}") from None
    if count != destination.nbytes:
        raise ModelError(f"{path} became shorter while it was read. Try again.")


def parse_json_number(text: str) -> float:
    """Parse a float literal for json.loads, turning a whole number such as 2.0 into an int."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1 << 53 else number


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """Return the object in a model folder's JSON file, or an empty dict if the file is missing."""
    if not has_file(folder, name):
        return {}
    try:
        value = json.loads(read_text(folder, name), parse_float=parse_json_number)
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
    """Yield a temporary path for writing a file that atomically replaces `path`.

    The replacement happens when the `with` block ends without an error.
    """
    try:
        with scratch_folder(path) as folder:
            yield (scratch := folder / "new")
            _fsync(scratch)
            with suppress(OSError):  # A file that was private stays private.
                shutil.copymode(path, scratch)
            retry_while_in_use(lambda: scratch.replace(path))
    except OSError as cause:
        if any(map(_SCRATCH.fullmatch, Path(str(cause.filename)).parts[-3:])):
            cause.filename = str(path)
        raise


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


def publish_folder(finished: Path, destination: Path) -> None:
    """Rename `finished`, a folder from `scratch_folder`, to `destination`.

    `destination` must be absent or an empty folder.

    On Windows, the rename fails if another program keeps one of the files open. In that case,
    `finished` is kept instead of being deleted, and a GenloopError tells the user where it is.
    """

    def rename() -> None:
        if destination.is_dir():
            destination.rmdir()  # Windows does not rename over a folder, even an empty one.
        finished.rename(destination)

    for path in filter(Path.is_file, finished.rglob("*")):
        _fsync(path)
    try:
        retry_while_in_use(rename, _FOLDER_RETRY_SECONDS)
    except OSError as cause:
        if not is_in_use(cause):
            raise
        (finished.parent / _KEEP_MARKER).touch()
        raise GenloopError(
            f"The package is finished, but could not be moved to {destination}. Another program, "
            f"such as a virus scanner, may have its files open. It is kept in {finished}: load it "
            "from there, or move it yourself."
        ) from cause


def _fsync(path: Path) -> None:
    """Sync a file to disk, unless write access is denied.

    Windows needs write access to sync a file, and a virus scanner may block that access.
    """
    with suppress(PermissionError), path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def scratch_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder beside `destination`, and delete it after the `with` block.

    A killed process leaves its folder behind, so each call first deletes any such leftovers beside
    `destination`. A lock protects the folders that are still in use.
    """
    from filelock import FileLock

    _remove_abandoned(destination)
    scratch = destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.part")
    scratch.mkdir()
    try:
        with FileLock(scratch / "lock"):
            (content := scratch / "package").mkdir()
            yield content
    finally:
        if not (scratch / _KEEP_MARKER).exists():
            shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(destination: Path) -> None:
    """Delete the temporary folders that killed processes left beside `destination`."""
    from filelock import FileLock

    for scratch in destination.parent.glob(".*.part"):
        match = _SCRATCH.fullmatch(scratch.name)
        if not match or os.path.lexists(scratch / _KEEP_MARKER):
            continue
        with suppress(OSError):  # filelock's Timeout is an OSError too.
            # `scratch_folder` takes the lock before it creates package/. So an unlocked folder that
            # contains package/ is no longer in use.
            if (scratch / "package").is_dir() and not scratch.is_symlink():
                with FileLock(scratch / "lock", timeout=0):
                    shutil.rmtree(scratch / "package")
                shutil.rmtree(scratch)
            elif scratch.is_file() and match[1] == destination.name:  # genloop 0.1 used files.
                scratch.unlink()
