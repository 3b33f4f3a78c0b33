"""Shows progress bars and notices on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SECONDS_BETWEEN_LINES = 10


def print_notice(text: str) -> None:
    if sys.stderr is not None:
        print(text, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yield a function `report(done, total)` that draws a progress bar on standard error.

    With `in_bytes`, the two numbers are shown as file sizes. If standard error is not a terminal,
    the progress is printed as a new line every ten seconds and at the end.
    """
    bar: Any = None
    last_line = 0.0
    with ExitStack() as stack:

        def report(done: int, total: int) -> None:
            nonlocal bar, last_line
            if bar is None:  # Until the first report, draw nothing and avoid importing `rich`.
                bar, last_line = stack.enter_context(_new_bar(in_bytes)), time.monotonic()
                bar.add_task(label)
            bar.update(bar.task_ids[0], completed=done, total=total)
            is_due = time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES
            if is_due and done < total and not bar.console.is_interactive:
                bar.console.print(bar.get_renderable())
                last_line = time.monotonic()

        yield report


def _new_bar(in_bytes: bool) -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        # rich's Jupyter mode needs ipywidgets, and a notebook's variables make it seem a terminal.
        console=Console(file=sys.stderr, force_jupyter=False, force_terminal=_is_terminal()),
        redirect_stdout=False,
    )


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
