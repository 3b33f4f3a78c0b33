"""Formats text and tables as GitHub-flavored Markdown.

Any text that came from users, models or providers is escaped.
"""

import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Markup, HTML, entities and mathematics; the start of a list or heading; an emoji or a bare link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#]|^[-+=]|:(?=\S)|(?<=www)\.")
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?: |$))")
_MENTION = re.compile(r"@(?=\w)")


def escape(value: object) -> str:
    """Escape a value so that Markdown shows it literally, on one line.

    The result is safe in a table cell, a heading or a list item.
    """
    line = " ".join(_CONTROL.sub("\ufffd", str(value)).split())
    line = _LIST_NUMBER.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", line))
    # GitHub finds mentions after it has removed escapes. A zero-width space breaks them.
    return _MENTION.sub("@\u200b", line)


def table(rows: Iterable[Sequence[object]], right_aligned: Sequence[int] = ()) -> str:
    """Format rows as a Markdown table, header first. `right_aligned` holds column indices."""
    head, *body = ([escape(cell) for cell in row] for row in rows)
    rule = ["--:" if column in right_aligned else "---" for column in range(len(head))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))


def bullets(lines: Iterable[str]) -> str:
    return "".join(f"- {escape(line)}\n" for line in lines)


def code_block(content: str) -> str:
    """Wrap text in a code fence that is longer than any run of backticks inside it."""
    longest = max(map(len, re.findall(r"`+", content)), default=0)
    fence = "`" * max(3, longest + 1)
    shown = _CONTROL.sub("\ufffd", content)
    return f"{fence}text\n{shown}\n{fence}\n"
