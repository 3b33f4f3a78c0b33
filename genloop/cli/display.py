"""Showing an answer as it streams: plainly, or as Markdown in a terminal. Ctrl-C stops it."""

import json
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from genloop.api.streams import Stream
from genloop.cli.terminal import note, visible, write
from genloop.results import Result, ToolCall

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_FENCE = re.compile(r"^ {0,3}(```|~~~)", re.M)
# A blank line ends a block, unless what follows is indented and so continues it.
_BLOCK_END = re.compile(r"\n\n+(?=\S)")


def show_plain(stream: Stream) -> Result:
    """The answer on standard output, and the reasoning on standard error."""
    last, is_reasoning = "\n", False
    with _stopped_by_interrupt(stream):
        for chunk in stream:
            if is_reasoning and (chunk.text or chunk.tool_calls):
                note("")
            is_reasoning = bool(chunk.reasoning) or (
                is_reasoning and not (chunk.text or chunk.tool_calls)
            )
            note(chunk.reasoning, end="")
            text = chunk.text + "".join(f"{_call_text(call)}\n" for call in chunk.tool_calls)
            write(text)
            last = text or last
    write("" if last.endswith("\n") else "\n")
    note("\n" if is_reasoning else "", end="")
    assert stream.result is not None
    return stream.result


def show_markdown(stream: Stream, console: "Console") -> Result:
    """Finished blocks are printed for good, so only the last one is ever redrawn."""
    from rich.live import Live

    view = _View(stream, console)
    with (
        _stopped_by_interrupt(stream),
        Live(console=console, transient=True, refresh_per_second=12, get_renderable=view.render),
    ):
        for chunk in stream:
            view.add(chunk.reasoning, is_reasoning=True)
            view.add(chunk.text, is_reasoning=False)
            for call in chunk.tool_calls:
                view.add(f"\n\n```json\n{_call_text(call)}\n```\n\n", is_reasoning=False)
        view.flush()
    assert stream.result is not None
    return stream.result


class _View:
    def __init__(self, stream: Stream, console: "Console") -> None:
        self._request, self._console = stream._request, console
        self._text, self._is_reasoning, self._has_printed = "", False, False

    def add(self, text: str, is_reasoning: bool) -> None:
        if text and is_reasoning != self._is_reasoning:
            self.flush()
            self._is_reasoning = is_reasoning
        self._text += visible(text)
        ends = (
            m.end()
            for m in _BLOCK_END.finditer(self._text)
            if len(_FENCE.findall(self._text, 0, m.end())) % 2 == 0
        )
        if text and (end := max(ends, default=0)):
            self.flush(end)

    def flush(self, end: int | None = None) -> None:
        done, self._text = self._text[:end], self._text[end:] if end else ""
        if done.strip():
            self._console.print(self._styled(done))
            self._has_printed = True

    def render(self) -> "RenderableType":
        from rich.progress_bar import ProgressBar
        from rich.segment import SegmentLines
        from rich.table import Table

        done, total = self._request.sequence.trusted, self._request.prompt_tokens
        if done < total and not self._request.is_over:
            bar = Table.grid(padding=(0, 1))
            bar.add_row(
                "Reading",
                ProgressBar(total, done, width=30),
                f"{done:,}/{total:,} tokens",
                style="dim",
            )
            return bar
        lines = (
            self._console.render_lines(self._styled(self._text), pad=False) if self._text else []
        )
        return SegmentLines(lines[-max(self._console.height - 2, 1) :], new_lines=True)

    def _styled(self, text: str) -> "RenderableType":
        from rich.markdown import Markdown
        from rich.padding import Padding
        from rich.text import Text

        if self._is_reasoning:
            body: RenderableType = Text(text.strip("\n"), style="dim italic")
        else:
            body = Markdown(text, hyperlinks=False)
            # Rich would drop anything that looks like an HTML tag, and join a poem's lines.
            for token in (t for block in body.parsed for t in (block, *(block.children or ()))):
                token.type = _LITERAL.get(token.type, token.type)
        return Padding(body, (int(self._has_printed), 0, 0, 0), expand=False)


_LITERAL = {"html_inline": "text", "html_block": "code_block", "softbreak": "hardbreak"}


def _call_text(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


@contextmanager
def _stopped_by_interrupt(stream: Stream) -> Iterator[None]:
    """Ctrl-C ends the answer between two steps, with all that was generated shown and kept."""

    def cancel(number: int, frame: object) -> None:
        if stream._request.is_cancelled:
            raise KeyboardInterrupt
        stream._request.is_cancelled = True

    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, cancel) if is_main else None
    try:
        with stream:
            yield
    finally:
        if is_main:
            signal.signal(signal.SIGINT, previous)
