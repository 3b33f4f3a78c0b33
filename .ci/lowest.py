"""Prints pip constraints that hold each direct dependency at the lowest version that we declare."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# These extras are tools that are run beside genloop, at whatever version the user chooses.
UNBOUNDED_EXTRAS = {"test", "lint", "benchmarks", "builder"}
# Indirect dependencies whose newer releases break the oldest direct ones without declaring it.
INDIRECT = ["pyarrow<21"]

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
declared = list(project["dependencies"])
for extra, requirements in project["optional-dependencies"].items():
    if extra not in UNBOUNDED_EXTRAS:
        declared += requirements

for requirement in map(Requirement, declared):
    if requirement.name == project["name"]:
        continue
    bounds = [clause.version for clause in requirement.specifier if clause.operator == ">="]
    if not bounds:
        sys.exit(f"pyproject.toml gives {requirement.name} no lower bound.")
    print(f"{requirement.name}=={bounds[0]}")
print(*INDIRECT, sep="\n")
