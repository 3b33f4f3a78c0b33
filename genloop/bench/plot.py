"""Plots a benchmark's times and memory use against prompt length.

Plotting needs matplotlib, which the `plot` extra installs.
"""

import io
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from genloop.bench.metrics import DECODE, FIRST_TOKEN, GPU_MEMORY, HOST_MEMORY, Metric, parse_record
from genloop.bench.records import OutputFile, Record
from genloop_models.errors import ArgumentError

_SUFFIXES = (".png", ".svg", ".pdf")


def check_can_plot(path: Path) -> None:
    """Check the plot's path, and that matplotlib is installed, before the benchmark starts."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"--plot takes a file ending in {', '.join(_SUFFIXES)}, not {path}.")
    if not path.absolute().parent.is_dir():
        raise ArgumentError(f"The folder for {path} does not exist.")
    if not find_spec("matplotlib"):
        raise ArgumentError("--plot needs `pip install matplotlib`, which is the `plot` extra.")


def draw(path: Path, records: Sequence[Record]) -> Path:
    """Plot benchmark results against prompt length, and save the figure at `path`.

    There is one line for each combination of configuration, batch size and generation length. Each
    point may have been measured in several processes, and its error bar spans their values.

    Return the path that was written. If another program has locked `path`, a numbered file such as
    plot-2.png is written instead.
    """
    from matplotlib.figure import Figure

    has_gpu = any(record["metrics"][GPU_MEMORY.key] for record in records)
    metrics = DECODE, FIRST_TOKEN, GPU_MEMORY if has_gpu else HOST_MEMORY
    figure, series = Figure(figsize=(12, 4), layout="constrained"), _group_by_series(records)
    lengths = sorted({record["metrics"]["prompt_length"] for record in records})
    for axes, metric in zip(figure.subplots(1, len(metrics)), metrics, strict=True):
        lines = [_draw_line(axes, metric, own) for own in series.values()]
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.minorticks_off()
        axes.set(xlabel="Prompt tokens", title=f"{metric.label} ({metric.unit})")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.3)
    legend = figure.legend(lines, [""] * len(lines), loc="outside right upper")
    for text, label in zip(legend.get_texts(), series, strict=True):
        text.set(text=label, parse_math=False)  # A name may hold $, or begin with _.
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower())
    (output := OutputFile(path)).write(image.getvalue())
    return output.path


def _group_by_series(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Return `{legend label: records}` for each line to plot, each sorted by prompt length."""
    varied = {
        flag: key
        for flag, key in (("-b", "batch_size"), ("-g", "tokens_generated"))
        if len({record["metrics"][key] for record in records}) > 1
    }
    series: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record["metrics"]["prompt_length"]):
        shape = (f"{flag} {record['metrics'][key]}" for flag, key in varied.items())
        series.setdefault(" ".join([record["config"]["arm"], *shape]), []).append(record)
    return series


def _draw_line(axes: Any, metric: Metric, records: Sequence[Record]) -> Any:
    lengths, values, below, above = [], [], [], []
    for record in records:
        if found := parse_record(record, record["config"]["aggregation"]).metric_values.get(metric):
            lengths.append(record["metrics"]["prompt_length"])
            values.append(found.geometric_mean)
            below.append(max(found.geometric_mean - min(found.by_process), 0))
            above.append(max(max(found.by_process) - found.geometric_mean, 0))
    return axes.errorbar(lengths, values, [below, above], marker="o", capsize=3)
