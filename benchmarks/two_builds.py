"""Does `genloop compare` catch a slower build of a provider, and leave the same build alone?

It builds the HIP test double twice, which needs what the tests need: a C++ compiler, pytest and
ORT_INCLUDE_DIR. Then it runs `bench` and `compare` as a CI job would. Results stay in the work
folder and are counted again with the next runs, so a long series can be taken in parts.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "tests" / "data" / "checkpoints" / "gemma4-edge"
SETTINGS = "-l 16 -g 8 -r 200 -w 2 --threads 1 --resident"


def genloop(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "genloop", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def build(folder: Path, slowdown_percent: int) -> Path:
    sys.path.insert(0, str(ROOT / "tests"))
    import hip_double

    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(hip_double.build(folder.parents[1], slowdown_percent), folder))


def decode_change(*files: Path) -> tuple[bool, dict]:
    """Whether the gate failed, and what it found of the decode step."""
    compared = genloop("compare", *files, "--json")
    return compared.returncode != 0, json.loads(compared.stdout)["comparisons"][0]["changes"][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slowdown", type=int, default=10, help="percent; 0 is the same build")
    parser.add_argument("--runs", type=int, default=20, help="how many to add")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "two-builds")
    parser.add_argument("--settings", default=SETTINGS, help="flags for bench")
    arguments = parser.parse_args()
    folder = arguments.work / f"slowdown-{arguments.slowdown}"
    old, new = build(folder / "old", 0), build(folder / "new", arguments.slowdown)

    done = len(list(folder.glob("run-*.json")))
    for number in range(done, done + arguments.runs):
        output = folder / f"run-{number:03}"
        ran = genloop(
            "bench", MODEL, "-epl", old, "-epl", new, *arguments.settings.split(), "-o", output
        )
        if ran.returncode:
            raise SystemExit(ran.stderr)

    runs = sorted(folder.glob("run-*.json"))
    failures, changes = zip(*map(decode_change, runs), strict=True)
    ratios = [change["ratio"] for change in changes]
    margins = [change["interval"][1] / change["ratio"] - 1 for change in changes]
    print(f"compare failed {sum(failures)} of {len(runs)} runs")
    print(f"decode step: {dict(Counter(change['verdict'] for change in changes))}")
    print(
        f"its ratio: {min(ratios):.3f} to {max(ratios):.3f}, median {statistics.median(ratios):.3f}"
    )
    print(f"its median margin: {statistics.median(margins):.1%}")
    apart = [decode_change(*pair)[0] for pair in itertools.pairwise(runs)]
    print(f"the same builds, each run against the last: failed {sum(apart)} of {len(apart)}")


if __name__ == "__main__":
    main()
