"""Renders a streaming completion as Markdown in the terminal."""

import re

from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.progress_bar import ProgressBar
from rich.segment import Segment, SegmentLines
from rich.table import Table
from rich.text import Text

from genloop.api.streams import Stream
from genloop.cli.display import cancel_on_ctrl_c, format_tool_call
from genloop.cli.terminal import escape_controls
from genloop.results import Result

_LITERAL_TOKEN_TYPES = {"html_inline": "text", "html_block": "code_block", "softbreak": "hardbreak"}
_FENCE = re.compile(r"^ {0,3}(```|~~~)", re.M)
# A blank line ends a block, unless what follows is indented and so continues it.
_BLOCK_END = re.compile(r"\n\n+(?=\S)")


def show_markdown(stream: Stream, console: Console) -> Result:
    """Render a completion as Markdown while it is generated, and return the final result."""
    view = _LiveMarkdown(stream, console)
    with (
        cancel_on_ctrl_c(stream),
        Live(console=console, transient=True, refresh_per_second=12, get_renderable=view.render),
    ):
        for chunk in stream:
            view.add(chunk.reasoning, is_reasoning=True)
            view.add(chunk.text, is_reasoning=False)
            for call in chunk.tool_calls:
                view.add(f"\n\n```json\n{format_tool_call(call)}\n```\n\n", is_reasoning=False)
        view.flush()
    assert stream.result is not None
    return stream.result


class _LiveMarkdown:
    """The live terminal display of one streaming completion.

    Each finished Markdown block, such as a paragraph, is printed once. Only the unfinished last
    block is redrawn.
    """

    def __init__(self, stream: Stream, console: Console) -> None:
        self._stream, self._console = stream, console
        self._text, self._is_reasoning, self._has_printed = "", False, False

    def add(self, text: str, is_reasoning: bool) -> None:
        """Append streamed text to the display.

        Any Markdown block that is now complete, such as a paragraph, is printed permanently.
        """
        if text and is_reasoning != self._is_reasoning:
            self.flush()
            self._is_reasoning = is_reasoning
        self._text += escape_controls(text)
        ends = (
            m.end()
            for m in _BLOCK_END.finditer(self._text)
            if len(_FENCE.findall(self._text, 0, m.end())) % 2 == 0
        )
        if text and (end := max(ends, default=0)):
            self.flush(end)

    def flush(self, end: int | None = None) -> None:
        """Print the buffered text permanently, so that it is no longer redrawn.

        If `end` is given, only the text before that index is printed.
        """
        done, self._text = self._text[:end], self._text[end:] if end else ""
        if done.strip():
            self._console.print(SegmentLines(self._render_lines(done), new_lines=True))
            self._has_printed = True

    def render(self) -> RenderableType:
        """Return the content for the live area of the terminal.

        During the prefill, the content is a progress bar. Afterwards it is the last lines of the
        unfinished Markdown block.
        """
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
            self._render_lines(self._text)[-max(self._console.height - 2, 1) :], new_lines=True
        )

    def _render_lines(self, text: str) -> list[list[Segment]]:
        """Render text as styled terminal lines.

        If earlier text has been printed, the result starts with a blank line as a separator.
        """
        if self._is_reasoning:
            body: RenderableType = Text(text, style="dim italic")
        else:
            body = Markdown(text, hyperlinks=False)
            # Rich would drop anything that looks like an HTML tag, and join a poem's lines.
            for token in (t for block in body.parsed for t in (block, *(block.children or ()))):
                token.type = _LITERAL_TOKEN_TYPES.get(token.type, token.type)
        lines = self._console.render_lines(body, pad=False)
        filled = [i for i, line in enumerate(lines) if any(part.text.strip() for part in line)]
        return [[]] * self._has_printed + lines[filled[0] : filled[-1] + 1] if filled else []
