"""Reading and writing the cache's files, each with a checksum that catches damage.

The checksum also covers the file's *key*, which is its name unless another is given. So a file
that was copied over another is rejected too. Every file is written atomically.

There are two forms. A *record* is versioned JSON that later releases must still read. A *binary
record* can also hold bytes, and has no version, because its key includes a hash of the code.
"""

import hashlib
import json
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TypeVar

from genloop_models.files import write_atomically
from genloop_models.store.serialization import CODEC, Codec

T = TypeVar("T")

_CHECKSUM_LENGTH = 64


def read_record(
    path: Path, kind: type[T], version: int, key: str = "", codec: Codec = CODEC
) -> T | None:
    """Return a record's value, or None if the file is missing, damaged or of another version."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        checksum = _json_checksum(key or path.name, stored["content"])
        if (stored["version"], stored["checksum"]) == (version, checksum):
            return codec.decode(kind, stored["content"])
    return None


def write_record(
    path: Path, value: object, version: int, key: str = "", codec: Codec = CODEC
) -> None:
    """Store a value for `read_record`. Raises OSError if the file cannot be written."""
    content = codec.encode(value)
    checksum = _json_checksum(key or path.name, content)
    stored = {"version": version, "content": content, "checksum": checksum}
    _write(path, json.dumps(stored, indent=1).encode())


def read_binary_record(path: Path, kind: type[T], key: str = "") -> T | None:
    """Return a binary record's value, or None if the file is missing or damaged."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        checksum, content = file.read(_CHECKSUM_LENGTH), file.read()
        if checksum == _checksum(key or path.name, content).encode():
            stream = BytesIO(content)
            return CODEC.decode(kind, json.loads(stream.readline()), stream)
    return None


def write_binary_record(path: Path, value: object, key: str = "") -> None:
    """Store a checksum, the value as one line of JSON, and then the value's `bytes` fields."""
    blobs = BytesIO()
    content = json.dumps(CODEC.encode(value, blobs)).encode() + b"\n" + blobs.getvalue()
    _write(path, _checksum(key or path.name, content).encode() + content)


def _checksum(key: str, content: bytes) -> str:
    """Return the SHA-256 of a record's key and content.

    The hashed text is `[key, content]`. Changing that form would invalidate every stored record.
    """
    return hashlib.sha256(b"[%s, %s]" % (json.dumps(key).encode(), content)).hexdigest()


def _json_checksum(key: str, content: object) -> str:
    return _checksum(key, json.dumps(content, sort_keys=True).encode())


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
