"""Time per token and memory against context length, from the sweeps that have been run."""

import json
from pathlib import Path

_TITLES = {"gpu": "gpu-attention on CUDA", "cpu": "cpu-attention on the CPU"}
_COLOURS = {"genloop": "#0072b2", "OGA": "#d55e00", "OGA at its best": "#e69f00"}


def draw(work: Path, target: Path) -> None:
    from matplotlib.figure import Figure

    sweeps = {
        title: json.loads(path.read_text())
        for kind, title in _TITLES.items()
        if (path := work / f"{kind}-sweep.json").exists()
    }
    figure = Figure(figsize=(9, 3 * len(sweeps)), layout="constrained")
    for panels, (title, rows) in zip(
        figure.subplots(len(sweeps), 2, squeeze=False), sweeps.items(), strict=True
    ):
        for axes, column, label in zip(
            panels, ("ms/step", "Peak GiB"), ("ms per token", "Peak memory, GiB"), strict=True
        ):
            ends = []
            for runtime, colour in _COLOURS.items():
                points = [(row["Tokens"], row[column]) for row in rows if row["Runtime"] == runtime]
                axes.plot(*zip(*points, strict=True), "o-", color=colour, label=runtime)
                ends.append((points[-1][1], colour))
            height, gap = 0.0, max(ends)[0] / 14
            for index, (value, colour) in enumerate(sorted(ends)):
                height = max(value, height + gap) if index else value
                axes.text(points[-1][0], height, f"  {value:.3g}", color=colour, va="center")
            axes.set(
                title=f"{label}: {title}", xlabel="Context, tokens", xticks=[x for x, _ in points]
            )
            axes.set_ylim(bottom=0)
            axes.margins(x=0.12)
            axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, ncols=3, loc="lower left", fontsize="small")
    figure.savefig(target, dpi=110)
