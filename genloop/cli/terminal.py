"""Writes to stdout and stderr in the same way on every operating system.

Control characters are replaced with visible symbols. Text from a model or a file could otherwise
send escape sequences to the terminal.
"""

import errno
import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

# Control characters map to Unicode's Control Pictures. Tabs and newlines are harmless, and stay.
_CONTROL_SYMBOLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}
_CONTROL_SYMBOLS |= {0x7F: 0x2421} | dict.fromkeys(range(0x80, 0xA0), 0xFFFD)
# A newline in a cell could make the rest of the cell look like another row.
_BREAKS_TO_SPACES = str.maketrans("\t\n\r", "   ")


def escape_controls(text: str) -> str:
    """Replace control characters with visible symbols, and drop carriage returns."""
    return text.replace("\r", "").translate(_CONTROL_SYMBOLS)


def write(text: str) -> None:
    """Print a command's result to stdout at once, adding no newline."""
    print(escape_controls(text), end="", flush=True)


def note(text: str, end: str = "\n") -> None:
    """Print progress, statistics or an error to stderr."""
    print(escape_controls(text), end=end, file=sys.stderr, flush=True)


def format_table(rows: Iterable[Sequence[object]], right_align_from: int | None = None) -> str:
    """Format rows as a plain-text table whose lines never wrap.

    Columns are right-aligned from index `right_align_from` on. By default, all are left-aligned.
    """
    cells = [[str(cell).translate(_BREAKS_TO_SPACES) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def aligned(column: int, cell: str) -> str:
        is_right = right_align_from is not None and column >= right_align_from
        return cell.rjust(widths[column]) if is_right else cell.ljust(widths[column])

    return "".join("  ".join(aligned(*c) for c in enumerate(row)).rstrip() + "\n" for row in cells)


class _WindowsPipe(io.FileIO):
    """An output file that raises BrokenPipeError when its pipe is closed.

    Windows would otherwise report a closed pipe as EINVAL.
    """

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as cause:
            if cause.errno != errno.EINVAL:
                raise
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None


def set_up_outputs() -> list[TextIO]:
    """Make stdout and stderr write UTF-8, unless they are terminals, and return those that exist.

    Before exiting, flush the returned streams to detect a closed pipe, as in `genloop ... | head`.
    Do not flush `sys.stdout` instead: by then Typer may have replaced it with a wrapper that hides
    the BrokenPipeError.
    """
    sys.stdout = _configure_stream(sys.stdout, sys.__stdout__)
    sys.stderr = _configure_stream(sys.stderr, sys.__stderr__)
    return [stream for stream in (sys.stdout, sys.stderr) if stream]


def redirect_to_devnull(outputs: list[TextIO]) -> None:
    """Redirect output streams to the null device, after a BrokenPipeError.

    Python flushes stdout and stderr as it exits, which would otherwise raise the error again.
    """
    for output in outputs:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())


def _configure_stream(stream: TextIO, original: TextIO | None) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if sys.platform == "win32" and stream is original and not stream.isatty():
        pipe = io.BufferedWriter(_WindowsPipe(stream.fileno(), "w", closefd=False))
        stream = io.TextIOWrapper(pipe, "utf-8", line_buffering=True)
    # On Windows, Python would encode for a pipe in a code page that lacks most characters.
    stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    return stream
