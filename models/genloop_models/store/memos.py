"""Keeping slow results on disk, and telling when the files that they came from have changed."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import genloop_models
from genloop_models.files import atomic_path, cache_dir


def remembered(name: str, compute: Callable[[], bytes]) -> bytes:
    """The result of `compute`, which runs only if no earlier process has stored it.

    `name` must include everything that the result depends on, apart from this package's code.
    """
    path = cache_dir() / "memos" / digest(name, code_signature())

    def checksum_of(content: bytes) -> bytes:  # Another memo's file does not pass for this one.
        return hashlib.sha256(path.name.encode() + content).digest()

    with suppress(OSError):
        data = path.read_bytes()
        checksum, content = data[:32], data[32:]
        if checksum_of(content) == checksum:
            return content
    content = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as scratch:
            scratch.write_bytes(checksum_of(content) + content)
    return content


def file_signature(paths: Iterable[Path]) -> str:
    """Changes whenever one of the files does, even if its size and modification time are kept."""
    stats = ((path, path.stat()) for path in paths)
    return digest(*((p, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for p, s in stats))


def code_signature() -> str:
    """Changes whenever any source file of genloop_models does."""
    return file_signature(sorted(Path(genloop_models.__file__).parent.rglob("*.py")))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
