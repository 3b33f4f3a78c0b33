"""Progress bars, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def progress_bar(label: str, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(done, total)`. Nothing is shown, or imported, unless it is called."""
    bars: list[Any] = []
    with ExitStack() as stack:

        def report(done: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(_new_bar(in_bytes)))
                bars[0].add_task(label)
            bars[0].update(bars[0].task_ids[0], completed=done, total=total)

        yield report


def _new_bar(in_bytes: bool) -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(file=sys.stderr),
        redirect_stdout=False,
    )
