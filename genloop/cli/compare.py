"""`genloop compare`: shows how two benchmark results differ, and fails on a regression."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from genloop.cli import flags
from genloop.cli.terminal import format_table, write
from genloop_models.errors import ArgumentError

if TYPE_CHECKING:
    from genloop.bench.comparison import BenchComparison

DEFAULT_MAX_REGRESSION = 5.0


def compare(
    old: Annotated[Path, typer.Argument(help="The results of `bench`, or a report's JSON.")],
    new: Annotated[
        Path | None,
        typer.Argument(help="Later results. If omitted, the first file's own arms are compared."),
    ] = None,
    max_regression: Annotated[
        str,
        typer.Option(metavar="PERCENT", help="Fail on a significant slowdown of more than this."),
    ] = f"{DEFAULT_MAX_REGRESSION:g}",
    as_json: flags.AsJson = False,
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")
    ] = False,
) -> None:
    """Compare benchmark results, and fail on a regression."""
    from genloop.bench import records, tables
    from genloop.bench.comparison import LoadedResults, compare_arms, compare_files

    if as_json and as_markdown:
        raise ArgumentError("Give --json or --markdown, not both.")

    def results(path: Path) -> LoadedResults:
        return LoadedResults(str(path), records.read(path), records.sweep_failures(path))

    limit, before = _parse_percent(max_regression), results(old)
    if new is None:
        comparison = compare_arms(before, limit)
    else:
        comparison = compare_files(before, results(new), limit)
    if as_json:
        write(json.dumps(tables.as_json(comparison), indent=2) + "\n")
    elif as_markdown:
        write(tables.as_markdown(comparison))
    else:
        write(f"{as_text(comparison)}\n{tables.summary(comparison)}\n")
    raise typer.Exit(0 if comparison.passes else 1)


def as_text(comparison: "BenchComparison") -> str:
    """Format a comparison as plain tables, followed by its notes and problems."""
    from genloop.bench import tables

    parts = []
    for contrast in comparison.arm_comparisons:
        parts.append(format_table([[tables.title(contrast)]]))
        parts.append(format_table(tables.change_rows(contrast)) if contrast.changes else "")
        parts.append(format_table(tables.difference_rows(contrast)))
    remarks = [[f"note: {text}"] for text in comparison.notes]
    remarks += [[f"problem: {text}"] for text in comparison.failures]
    return "\n".join(filter(None, [*parts, format_table(remarks)]))


def _parse_percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < float("inf"):
        raise ArgumentError(f"--max-regression takes a percentage such as 5, not {text!r:.60}.")
    return percent
