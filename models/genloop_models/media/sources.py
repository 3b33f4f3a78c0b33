"""The bytes of a picture or a clip, from a path, a `data:` URL or the caller's own bytes."""

import base64
import binascii
import os
import re
import string
from pathlib import Path

from genloop_models.errors import ArgumentError, format_bytes

MAX_FILE_BYTES = 64 << 20
_PLAIN_BASE64 = str.maketrans("-_", "+/", string.whitespace)  # From its form for URLs, or in lines.


def read_source(source: object, noun: str, forms: str) -> tuple[str, bytes]:
    """A name for the source, for error messages, and the source's bytes.

    `noun` is what the messages call it, and `forms` lists all the forms that the caller takes.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        origin, content = f"The {noun}", bytes(source)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        origin, content = f"The {noun} in the data: URL", _decode_data_url(source, noun)
    elif isinstance(source, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", source):
        raise ArgumentError(
            f"genloop does not fetch {noun}s from URLs. Pass a file, or its content as a data: URL."
        )
    elif isinstance(source, str | os.PathLike):
        origin = f"The {noun} {str(source)[:200]}"
        content = _read_file(Path(os.path.expanduser(source)), origin)  # noqa: PTH111
    else:
        raise ArgumentError(f"An {noun} must be {forms}, not {type(source).__name__}.")
    if len(content) > MAX_FILE_BYTES:
        raise ArgumentError(f"{origin} is over {format_bytes(MAX_FILE_BYTES)}, the limit.")
    return origin, content


def _read_file(path: Path, origin: str) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise ArgumentError(f"{origin} does not exist, or is not a file.")
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as cause:
        raise ArgumentError(f"{origin} cannot be read: {cause.strerror}.") from None


def _decode_data_url(url: str, noun: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().endswith(";base64"):
        try:
            # Unless it validates, the decoder drops what it does not know, and shifts all the rest.
            return base64.b64decode(payload.translate(_PLAIN_BASE64), validate=True)
        except (binascii.Error, ValueError):
            pass
    kind = noun.split()[0]
    raise ArgumentError(f"An {noun}'s data: URL must read data:{kind}/TYPE;base64,VALID-BASE64.")
