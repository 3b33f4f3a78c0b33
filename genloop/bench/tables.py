"""Formats benchmark results and comparisons as rows of text, as Markdown and as JSON."""

from collections.abc import Sequence
from typing import Any

from genloop.bench import markdown
from genloop.bench.comparison import CONFIDENCE, BenchComparison, Change, Contrast
from genloop.bench.figures import DECODE, FIRST_TOKEN, GPU_MEMORY, HOST_MEMORY
from genloop.bench.records import Record, columns_of

COMPARISON_VERSION = 1  # The format version of `compare --json`.

Rows = list[list[str]]


def number(value: object) -> str:
    """Format a value for a table cell.

    A float is rounded to about four significant digits. None becomes a dash.
    """
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def result_rows(records: Sequence[Record]) -> Rows:
    """Return a table of benchmark results, with one row per metric and one column per record.

    A metric is left out if no record has a value for it.
    """
    results = [columns_of(record) for record in records]
    lines = [["Arm", *(record["config"]["arm"] for record in records)]]
    for column in results[0]:
        if column != "Runtime" and any(result[column] is not None for result in results):
            lines.append([column, *(number(result[column]) for result in results)])
    return lines


def profile_rows(parts: Sequence[dict[str, Any]]) -> Rows:
    total = sum(part["seconds"] for part in parts)
    lines = [["Per decode step", "Calls", "ms", "Share"]]
    for part in parts:
        calls, seconds = f"{part['calls']:.0f}" if part["calls"] else "", part["seconds"]
        lines.append([part["name"], calls, f"{seconds * 1000:.3f}", f"{seconds / total:.1%}"])
    return lines


def against_oga(records: Sequence[Record]) -> list[str]:
    """Return sentences that compare genloop's speed and memory with onnxruntime-genai's.

    Only the benchmark's first genloop configuration is compared. Each combination of batch size and
    lengths gets one sentence.
    """
    first = [r["metrics"] for r in records if r["config"]["arm"] == records[0]["config"]["arm"]]
    baselines = [r["metrics"] for r in records if r["metrics"]["runtime"] == "oga"]
    lines = []
    for ours, theirs in zip(first, baselines, strict=False):
        memory = GPU_MEMORY.key if ours[GPU_MEMORY.key] else HOST_MEMORY.key
        ratios = {
            "decode {:.2f} times as fast": (theirs[DECODE.key], ours[DECODE.key]),
            "first token {:.2f} times as soon": (theirs[FIRST_TOKEN.key], ours[FIRST_TOKEN.key]),
            "{:.2f} of the memory": (ours[memory], theirs[memory]),
        }
        if known := [text.format(a / b) for text, (a, b) in ratios.items() if a and b]:
            shape = f"batch {ours['batch_size']}, prompt {ours['prompt_length']}"
            lines.append(f"Against OGA at {shape}: {', '.join(known)}.")
    return lines


def title(contrast: Contrast) -> str:
    return f"{contrast.new_name} against {contrast.old_name}"


def change_rows(contrast: Contrast) -> Rows:
    lines = [["Row", "Metric", "Old", "New", "New/old", f"{CONFIDENCE:.0%} interval", "Verdict"]]
    for change in contrast.changes:
        label = f"{change.metric.label} ({change.metric.unit})"
        interval = " to ".join(map(_ratio, change.interval)) if change.interval else "-"
        figures = number(change.old), number(change.new), _ratio(change.ratio), interval
        lines.append([str(change.row), label, *figures, _verdict(change)])
    return lines


def difference_rows(contrast: Contrast) -> Rows:
    """Return a table of the settings that differ between two benchmark configurations.

    The list is empty if no setting differs.
    """
    lines = [[name, old or "-", new or "-"] for name, (old, new) in contrast.differences.items()]
    return [["They differ in", "Old", "New"], *lines] if lines else []


def summary(comparison: BenchComparison) -> str:
    """Return a comparison's one-line verdict: PASS, FAIL or INCONCLUSIVE, with the reasons."""
    count = comparison.regressions
    plural = "s" if count > 1 else ""
    parts = [f"{count or 'no'} regression{plural} of more than {comparison.limit:g}%"]
    untested = sum(c.metric.is_gated and c.verdict == "untested" for c in comparison.changes)
    if untested:
        parts.append(f"{untested} untested")
    if comparison.undecided and not count:
        parts.append("the noise could hide one")
    if comparison.failures:
        parts.append("results are missing")
    verdict = "FAIL" if not comparison.passes else "INCONCLUSIVE" if untested else "PASS"
    return f"{verdict}: {'; '.join(parts)}."


def as_markdown(comparison: BenchComparison) -> str:
    parts = [f"**{markdown.text(summary(comparison))}**\n", markdown.bullets(comparison.failures)]
    for contrast in comparison.contrasts:
        parts.append(f"### {markdown.text(title(contrast))}\n")
        if contrast.changes:
            parts.append(markdown.table(change_rows(contrast), right=(2, 3, 4)))
        if differences := difference_rows(contrast):
            parts.append(markdown.table(differences))
    parts.append(markdown.bullets(comparison.notes))
    return "\n".join(filter(None, parts))


def as_json(comparison: BenchComparison) -> dict[str, Any]:
    return {
        "format_version": COMPARISON_VERSION,
        "passes": comparison.passes,
        "max_regression_percent": comparison.limit,
        "confidence": CONFIDENCE,
        "regressions": comparison.regressions,
        "failures": comparison.failures,
        "notes": comparison.notes,
        "comparisons": [
            {
                "old": contrast.old_name,
                "new": contrast.new_name,
                "differences": contrast.differences,
                "changes": [_change_as_json(change) for change in contrast.changes],
            }
            for contrast in comparison.contrasts
        ],
    }


def _change_as_json(change: Change) -> dict[str, Any]:
    return change.row._asdict() | {
        "metric": change.metric.key,
        "is_gated": change.metric.is_gated,
        "old": change.old,
        "new": change.new,
        "ratio": change.ratio,
        "interval": change.interval,
        "basis": change.basis,
        "processes": change.processes,
        "verdict": change.verdict,
    }


def _ratio(value: float) -> str:
    return f"{value:.3f}" if value < 100 else "over 100"


def _verdict(change: Change) -> str:
    return "REGRESSION" if change.verdict == "regression" else change.verdict
