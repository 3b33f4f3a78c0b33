"""Where a decode step's time goes, from onnxruntime's own profiler."""

import json
from collections import Counter
from pathlib import Path

from genloop.bench.runtimes import TimedGenloop


def decode_steps(timed: TimedGenloop, prompts: list[list[int]]) -> list[tuple[str, float, float]]:
    """Each operator's calls and seconds per step, largest first, then what lies outside them."""
    sample, _ = timed.run(prompts, None)
    runner = timed.runtime.decoder.runner()
    events = json.loads(Path(runner.session.end_profiling()).read_text("utf-8"))
    timed.runtime.close()
    if not sample.steps:
        return []
    turns = 1 if timed.runtime.limits.batches else len(prompts)
    runs = [event for event in events if event["name"] == "model_run"][-len(sample.steps) * turns :]
    # On a GPU, a node's time is only that of launching its kernels.
    kind = "Kernel" if any(event["cat"] == "Kernel" for event in events) else "Node"
    calls, seconds = Counter[str](), dict[str, float]()
    for event in events:
        if event["cat"] == kind and event["ts"] >= runs[0]["ts"]:
            name = event["args"].get("op_name") or event["name"]
            calls[name] += 1
            seconds[name] = seconds.get(name, 0) + event["dur"] / 1e6
    in_graph, steps = sum(run["dur"] for run in runs) / 1e6, len(sample.steps)
    rows = [(name, calls[name] / steps, seconds[name] / steps) for name in calls]
    return [
        *sorted(rows, key=lambda row: -row[2]),
        ("Between nodes, profiler included", 0, (in_graph - sum(seconds.values())) / steps),
        ("Inputs, sampling and text", 0, (sum(sample.steps) - in_graph) / steps),
    ]
