"""Writing text that a model or a file supplied, so that it stays text."""

import sys
from collections.abc import Iterable, Sequence

# Control characters become their visible pictures. Tabs and newlines are only layout.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}
_VISIBLE |= {0x7F: 0x2421} | dict.fromkeys(range(0x80, 0xA0), 0xFFFD)
_ON_ONE_LINE = str.maketrans("\t\n\r", "   ")  # Or a name in a table could pass for another row.


def visible(text: str) -> str:
    return text.replace("\r", "").translate(_VISIBLE)


def write(text: str) -> None:
    print(visible(text), end="", flush=True)


def note(text: str, end: str = "\n") -> None:
    """Progress, statistics and errors go to standard error."""
    print(visible(text), end=end, file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[object]], right_from: int | None = None) -> str:
    """Plain aligned columns, which survive a pipe at any width."""
    cells = [[str(cell).translate(_ON_ONE_LINE) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def aligned(column: int, cell: str) -> str:
        is_right = right_from is not None and column >= right_from
        return cell.rjust(widths[column]) if is_right else cell.ljust(widths[column])

    return "".join("  ".join(aligned(*c) for c in enumerate(row)).rstrip() + "\n" for row in cells)
