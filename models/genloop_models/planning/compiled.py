"""Compiled packages: graphs as a provider exported them, with their cache plan stored beside.

A compiled graph cannot be analysed, so the plan is part of the format. genloop_plan.json holds
`version`, `provider`, `plan`, and `graphs`, each graph's file by role. Version 2 only adds to what
a plan may hold (further fields, and roles of inputs), so both are read alike.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from genloop_models.errors import ArgumentError, ModelError, ProviderError
from genloop_models.files import has_file
from genloop_models.package.package import Package
from genloop_models.package.section import Section
from genloop_models.package.variants import Graphs
from genloop_models.planning.cache import cached
from genloop_models.planning.plan import Plan
from genloop_models.planning.plan_format import VERSION, read_plan, write_plan
from genloop_models.planning.prepared import PlanOptions, Prepared

FILE = "genloop_plan.json"


def is_compiled(folder: Path) -> bool:
    return has_file(folder, FILE)


def write(folder: Path, plan: Plan, provider: str, graphs: dict[str, str]) -> None:
    stored = {"version": VERSION, "provider": provider, "graphs": graphs, "plan": write_plan(plan)}
    (folder / FILE).write_text(json.dumps(stored, indent=1), "utf-8")


def graphs_of(folder: Path) -> Graphs:
    section = _stored(folder).section("graphs")
    if not (decoder := section.get("decoder", str)):
        raise section.error("decoder", "a file name")
    return Graphs(
        decoder, *(section.get(role, str) for role in ("prefill", "embedding", "vision", "images"))
    )


def stored_plan(folder: Path) -> Plan:
    stored = _stored(folder)
    try:
        return read_plan(stored.section("plan"))
    except ModelError as cause:
        raise ModelError(f"{cause} The file is damaged. Compile the model again.") from None


def describe(folder: Path) -> dict[str, Any]:
    """The provider that it is for, its format's version, and the roles of its compiled graphs."""
    from genloop_models.graph.file import load_graph

    stored, names = _stored(folder), vars(graphs_of(folder))
    graphs = {role: load_graph(folder, name, weights=False) for role, name in names.items() if name}
    return {
        "provider": stored.get("provider", str),
        "version": stored.count("version"),
        "graphs": [role for role, file in graphs.items() if file.serialise().compiled],
    }


def read(package: Package, settings: PlanOptions) -> Prepared:
    folder, plan = package.folder, stored_plan(package.folder)
    if (provider := _stored(folder).get("provider", str)) != settings.target.name:
        raise ProviderError(
            f"{folder} was compiled for {provider}, not {settings.target.name}. Name that "
            "provider, or load the original package."
        )
    if settings.cache_mode not in ("auto", *(group.update for group in plan.groups)):
        raise ArgumentError(f"{folder} was not compiled for cache_mode={settings.cache_mode!r}.")

    def build(scratch: Path | None) -> Prepared:
        from genloop_models.graph.file import load_graph

        names = {role: name for role, name in vars(package.graphs).items() if name}
        files = {role: load_graph(folder, name) for role, name in names.items()}
        data_files = tuple(data for file in files.values() for data in file.data_files)
        return Prepared(plan, {role: file.serialise() for role, file in files.items()}, data_files)

    if not plan.programs.keys() <= {role for role, name in vars(package.graphs).items() if name}:
        raise ModelError(
            f"{folder / FILE} does not name all of its graphs. Compile the model again."
        )
    return replace(cached(package, settings, build), plan=plan)


def _stored(folder: Path) -> Section:
    stored = Section.read(folder, FILE)
    if (version := stored.count("version") or 0) > VERSION:
        raise ModelError(
            f"{folder / FILE} has format version {version}, from a newer genloop; this one reads "
            f"up to version {VERSION}. Upgrade genloop."
        )
    return stored
