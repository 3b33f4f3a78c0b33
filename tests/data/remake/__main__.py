"""Remake the tests' reference data. README.md says which step needs which libraries."""

import argparse
from pathlib import Path

import adapters
import checkpoints
import clips
import compressed
import exports
import pictures
import smollm2

STEPS = {
    "checkpoints": checkpoints.remake_checkpoints,
    "families": checkpoints.remake_families,
    "adapters": adapters.remake,
    "compressed": compressed.remake,
    "images": pictures.remake,
    "audio": clips.remake,
    "smollm2": smollm2.remake,
    "packages": lambda output: exports.remake(exports.PACKAGES, output / "packages"),
    "fp16": lambda output: exports.remake(exports.HALF_PRECISION, output / "families"),
    "variants": lambda output: exports.remake(exports.VARIANTS, output / "variants"),
    "optimum": lambda output: exports.remake(exports.OPTIMUM, output / "packages"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="a scratch folder, laid out like tests/data")
parser.add_argument("steps", nargs="+", choices=STEPS)
arguments = parser.parse_args()
for step in arguments.steps:
    STEPS[step](arguments.output.resolve())
