"""Formats benchmark results and comparisons as rows of text, as Markdown and as JSON."""

from collections.abc import Sequence
from typing import Any

from genloop.bench import markdown
from genloop.bench.comparison import CONFIDENCE, ArmComparison, BenchComparison, MetricChange
from genloop.bench.metrics import DECODE, FIRST_TOKEN, GPU_MEMORY, HOST_MEMORY
from genloop.bench.records import Record, columns_of

COMPARISON_VERSION = 1  # The format version of `compare --json`.

Rows = list[list[str]]


def format_cell(value: object) -> str:
    """Format a value for a table: a float to about four significant digits, None as a dash."""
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
            lines.append([column, *(format_cell(result[column]) for result in results)])
    return lines


def profile_rows(operator_times: Sequence[dict[str, Any]]) -> Rows:
    total = sum(part["seconds"] for part in operator_times)
    lines = [["Per decode step", "Calls", "ms", "Share"]]
    for part in operator_times:
        calls, seconds = f"{part['calls']:.0f}" if part["calls"] else "", part["seconds"]
        lines.append([part["name"], calls, f"{seconds * 1000:.3f}", f"{seconds / total:.1%}"])
    return lines


def oga_comparison_lines(records: Sequence[Record]) -> list[str]:
    """Return sentences that compare genloop's speed and memory with onnxruntime-genai's.

    There is one sentence for each combination of batch size, prompt length and generation length.
    If the benchmark measured several genloop configurations, only the first is compared.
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


def title(arm_comparison: ArmComparison) -> str:
    return f"{arm_comparison.new_name} against {arm_comparison.old_name}"


def change_rows(arm_comparison: ArmComparison) -> Rows:
    lines = [["Row", "Metric", "Old", "New", "New/old", f"{CONFIDENCE:.0%} interval", "Verdict"]]
    for change in arm_comparison.changes:
        label = f"{change.metric.label} ({change.metric.unit})"
        interval = " to ".join(map(_format_ratio, change.interval)) if change.interval else "-"
        figures = format_cell(change.old), format_cell(change.new), _format_ratio(change.ratio)
        lines.append([str(change.row), label, *figures, interval, _format_verdict(change)])
    return lines


def difference_rows(arm_comparison: ArmComparison) -> Rows:
    """Return a table of the settings in which two benchmark configurations differ, or []."""
    differences = arm_comparison.setting_differences
    lines = [[name, old or "-", new or "-"] for name, (old, new) in differences.items()]
    return [["They differ in", "Old", "New"], *lines] if lines else []


def summary(comparison: BenchComparison) -> str:
    """Return a comparison's one-line verdict: PASS, FAIL or INCONCLUSIVE, with the reasons."""
    count, limit = comparison.num_regressions, comparison.max_regression_percent
    plural = "s" if count > 1 else ""
    parts = [f"{count or 'no'} regression{plural} of more than {limit:g}%"]
    untested = sum(c.metric.is_gated and c.verdict == "untested" for c in comparison.changes)
    if untested:
        parts.append(f"{untested} untested")
    if comparison.inconclusive_changes and not count:
        parts.append("the noise could hide one")
    if comparison.failures:
        parts.append("results are missing")
    verdict = "FAIL" if not comparison.passes else "INCONCLUSIVE" if untested else "PASS"
    return f"{verdict}: {'; '.join(parts)}."


def as_markdown(comparison: BenchComparison) -> str:
    parts = [f"**{markdown.escape(summary(comparison))}**\n", markdown.bullets(comparison.failures)]
    for contrast in comparison.arm_comparisons:
        parts.append(f"### {markdown.escape(title(contrast))}\n")
        if contrast.changes:
            parts.append(markdown.table(change_rows(contrast), right_aligned=(2, 3, 4)))
        if differences := difference_rows(contrast):
            parts.append(markdown.table(differences))
    parts.append(markdown.bullets(comparison.notes))
    return "\n".join(filter(None, parts))


def as_json(comparison: BenchComparison) -> dict[str, Any]:
    return {
        "format_version": COMPARISON_VERSION,
        "passes": comparison.passes,
        "max_regression_percent": comparison.max_regression_percent,
        "confidence": CONFIDENCE,
        "regressions": comparison.num_regressions,
        "failures": comparison.failures,
        "notes": comparison.notes,
        "comparisons": [
            {
                "old": contrast.old_name,
                "new": contrast.new_name,
                "differences": contrast.setting_differences,
                "changes": [_change_as_json(change) for change in contrast.changes],
            }
            for contrast in comparison.arm_comparisons
        ],
    }


def _change_as_json(change: MetricChange) -> dict[str, Any]:
    return change.row._asdict() | {
        "metric": change.metric.key,
        "is_gated": change.metric.is_gated,
        "old": change.old,
        "new": change.new,
        "ratio": change.ratio,
        "interval": change.interval,
        "basis": change.basis,
        "processes": change.num_processes,
        "verdict": change.verdict,
    }


def _format_ratio(value: float) -> str:
    return f"{value:.3f}" if value < 100 else "over 100"


def _format_verdict(change: MetricChange) -> str:
    return "REGRESSION" if change.verdict == "regression" else change.verdict
