"""Renders an answer as Markdown in a terminal while it streams."""

import re

from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.progress_bar import ProgressBar
from rich.segment import Segment, SegmentLines
from rich.table import Table
from rich.text import Text

from genloop.api.streams import Stream
from genloop.cli.display import call_text, stopped_by_interrupt
from genloop.cli.terminal import visible
from genloop.results import Result

_LITERAL = {"html_inline": "text", "html_block": "code_block", "softbreak": "hardbreak"}
_FENCE = re.compile(r"^ {0,3}(```|~~~)", re.M)
# A blank line ends a block, unless what follows is indented and so continues it.
_BLOCK_END = re.compile(r"\n\n+(?=\S)")


def show_markdown(stream: Stream, console: Console) -> Result:
    """Render a streaming answer as Markdown, and return the result."""
    view = _View(stream, console)
    with (
        stopped_by_interrupt(stream),
        Live(console=console, transient=True, refresh_per_second=12, get_renderable=view.render),
    ):
        for chunk in stream:
            view.add(chunk.reasoning, is_reasoning=True)
            view.add(chunk.text, is_reasoning=False)
            for call in chunk.tool_calls:
                view.add(f"\n\n```json\n{call_text(call)}\n```\n\n", is_reasoning=False)
        view.flush()
    assert stream.result is not None
    return stream.result


class _View:
    """The display of one answer. Finished blocks are printed once, and only the last is redrawn."""

    def __init__(self, stream: Stream, console: Console) -> None:
        self._stream, self._console = stream, console
        self._text, self._is_reasoning, self._has_printed = "", False, False

    def add(self, text: str, is_reasoning: bool) -> None:
        """Append streamed text, and print any blocks that it completes."""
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
        """Print the pending text up to index `end`, or all of it, so that it is never redrawn."""
        done, self._text = self._text[:end], self._text[end:] if end else ""
        if done.strip():
            self._console.print(SegmentLines(self._lines(done), new_lines=True))
            self._has_printed = True

    def render(self) -> RenderableType:
        """Return what to redraw: the prefill's progress bar, or the end of the unfinished block."""
        done, total = self._stream.prefill_progress
        if done < total and not self._stream.result:
            bar = Table.grid(padding=(0, 1))
            bar.add_row(
                "Reading",
                ProgressBar(total, done, width=30),
                f"{done:,}/{total:,} tokens",
                style="dim",
            )
            return bar
        return SegmentLines(
            self._lines(self._text)[-max(self._console.height - 2, 1) :], new_lines=True
        )

    def _lines(self, text: str) -> list[list[Segment]]:
        """Render text as lines, led by one blank line if anything was printed before it."""
        if self._is_reasoning:
            body: RenderableType = Text(text, style="dim italic")
        else:
            body = Markdown(text, hyperlinks=False)
            # Rich would drop anything that looks like an HTML tag, and join a poem's lines.
            for token in (t for block in body.parsed for t in (block, *(block.children or ()))):
                token.type = _LITERAL.get(token.type, token.type)
        lines = self._console.render_lines(body, pad=False)
        filled = [i for i, line in enumerate(lines) if any(part.text.strip() for part in line)]
        return [[]] * self._has_printed + lines[filled[0] : filled[-1] + 1] if filled else []
