"""Reads the bytes of images and audio clips, and defines the interface of their preprocessors."""

import base64
import binascii
import os
import re
import string
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from genloop_models.errors import ArgumentError, format_bytes

MAX_FILE_BYTES = 64 << 20
# Turns URL-safe or line-wrapped base64 into the plain kind.
_PLAIN_BASE64 = str.maketrans("-_", "+/", string.whitespace)


class EncoderInputs(NamedTuple):
    """The inputs of an encoder's graph, for one image or audio clip."""

    arrays: dict[str, NDArray[Any]]  # By the name of the graph's input. Each is a batch of one.
    num_tokens: int | None  # What the encoder should produce, if that is known.


class MediaProcessor(Protocol):
    """Preprocesses either images or audio clips for a model's encoder.

    A `source` argument is an image or clip in any form that a prompt accepts, such as a path or
    bytes.
    """

    @property
    def max_tokens(self) -> int:
        """Return the most tokens that one image or clip can become."""

    def min_tokens(self, source: Any) -> int:
        """Return a lower bound on the token count of an image or clip, without decoding it."""

    def encoder_inputs(self, source: Any) -> EncoderInputs:
        """Decode an image or clip, and prepare it for the encoder."""


def read_source(source: object, noun: str, accepted_inputs: str) -> tuple[str, bytes]:
    """Read an image or audio clip from a path, a `data:` URL or a buffer. Return (label, bytes).

    The label names the source in error messages, as in "The image cat.png". `noun` is "image" or
    "audio clip". `accepted_inputs` is a phrase such as "a path or bytes", for the error that
    rejects a source of the wrong type.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        label, content = f"The {noun}", bytes(source)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        label, content = f"The {noun} in the data: URL", _decode_data_url(source, noun)
    elif isinstance(source, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", source):
        raise ArgumentError(
            f"genloop does not fetch {noun}s from URLs. Pass a file, or its content as a data: URL."
        )
    elif isinstance(source, str | os.PathLike):
        label = f"The {noun} {str(source)[:200]}"
        content = _read_file(Path(os.path.expanduser(source)), label)  # noqa: PTH111
    else:
        raise ArgumentError(f"An {noun} must be {accepted_inputs}, not {type(source).__name__}.")
    if len(content) > MAX_FILE_BYTES:
        raise ArgumentError(f"{label} is over {format_bytes(MAX_FILE_BYTES)}, the limit.")
    return label, content


def _read_file(path: Path, label: str) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise ArgumentError(f"{label} does not exist, or is not a file.")
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as cause:
        raise ArgumentError(f"{label} cannot be read: {cause.strerror}.") from None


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
