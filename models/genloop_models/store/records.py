"""Reads and writes the files of genloop's disk cache, each with a checksum that detects damage.

The checksum also covers a *key*, by default the file's name, so that a file copied to the wrong
name is rejected too. Every file is written atomically. There are two formats:

- A *record* is JSON with a version number. Later releases of genloop must still read it.
- A *binary record* can also hold bytes, but only the release that wrote it may read it. Callers
  enforce that by putting a hash of genloop's code in the key or the file name.
"""

import hashlib
import json
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TypeVar

from genloop_models.files import write_atomically
from genloop_models.store.serialization import CODEC, JsonCodec

T = TypeVar("T")

_CHECKSUM_LENGTH = 64


def read_record(
    path: Path, value_type: type[T], version: int, key: str = "", codec: JsonCodec = CODEC
) -> T | None:
    """Read a value from a checksummed JSON file that `write_record` wrote.

    Returns None if the file is missing or damaged, or if it was written with a different `version`
    or `key`. `key` defaults to the file's name.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        checksum = _json_checksum(key or path.name, stored["content"])
        if (stored["version"], stored["checksum"]) == (version, checksum):
            return codec.decode(value_type, stored["content"])
    return None


def write_record(
    path: Path, value: object, version: int, key: str = "", codec: JsonCodec = CODEC
) -> None:
    """Write a value to a checksummed JSON file. Raises OSError if the write fails.

    `read_record` accepts the file only if given the same format `version` and the same `key`. The
    key defaults to the file's name, so a file that was copied to another name is rejected.
    """
    content = codec.encode(value)
    checksum = _json_checksum(key or path.name, content)
    stored = {"version": version, "content": content, "checksum": checksum}
    _write(path, json.dumps(stored, indent=1).encode())


def read_binary_record(path: Path, value_type: type[T], key: str = "") -> T | None:
    """Read a value from a checksummed file that `write_binary_record` wrote.

    Returns None if the file is missing or damaged, or if it was written with a different `key`.
    `key` defaults to the file's name.
    """
    with suppress(OSError, ValueError), path.open("rb") as file:
        checksum, content = file.read(_CHECKSUM_LENGTH), file.read()
        if checksum == _checksum(key or path.name, content).encode():
            stream = BytesIO(content)
            return CODEC.decode(value_type, json.loads(stream.readline()), stream)
    return None


def write_binary_record(path: Path, value: object, key: str = "") -> None:
    """Write a value that may contain `bytes` to a checksummed file.

    The file holds the checksum, the value as one line of JSON, and then the raw `bytes` fields.
    Reading it back needs the same `key`, which defaults to the file's name.
    """
    blobs = BytesIO()
    content = json.dumps(CODEC.encode(value, blobs)).encode() + b"\n" + blobs.getvalue()
    _write(path, _checksum(key or path.name, content).encode() + content)


def _checksum(key: str, content: bytes) -> str:
    """Return the SHA-256 of a cache file's content and its key, which is usually its name."""
    # Changing how the two are joined would make every stored file fail its checksum.
    return hashlib.sha256(b"[%s, %s]" % (json.dumps(key).encode(), content)).hexdigest()


def _json_checksum(key: str, content: object) -> str:
    return _checksum(key, json.dumps(content, sort_keys=True).encode())


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
