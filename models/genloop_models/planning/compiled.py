"""Reads and writes genloop_plan.json, which says how to run a precompiled ONNX package.

genloop normally inspects a graph, and records its inputs, outputs and KV cache layout in a `Plan`.
A precompiled graph cannot be inspected, so its `Plan` is read from genloop_plan.json instead.
plan_format.py defines the JSON.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from genloop_models.errors import ArgumentError, ModelError, ProviderError
from genloop_models.files import has_file
from genloop_models.package.package import Package
from genloop_models.package.section import Section
from genloop_models.package.variants import GraphPaths
from genloop_models.planning.cache import load_or_build
from genloop_models.planning.plan import Plan
from genloop_models.planning.plan_format import VERSION, decode_plan, encode_plan
from genloop_models.planning.prepared import PlanOptions, PreparedModel
from genloop_models.planning.step_program import Lowering

PLAN_FILE = "genloop_plan.json"


def is_compiled(folder: Path) -> bool:
    return has_file(folder, PLAN_FILE)


def write_plan_file(folder: Path, plan: Plan, provider: str, graph_names: dict[str, str]) -> None:
    """Write genloop_plan.json, which tells later loads how to call a precompiled model's graphs."""
    # `graph_names` maps each kind of graph, such as "decoder" or "vision", to its file name.
    header = {"version": VERSION, "provider": provider, "graphs": graph_names}
    stored = {**header, "plan": encode_plan(plan)}
    (folder / PLAN_FILE).write_text(json.dumps(stored, indent=1), "utf-8")


def read_graph_names(folder: Path) -> GraphPaths:
    """Return the file names of a compiled package's graphs, as listed in genloop_plan.json."""
    section = _read_plan_file(folder).section("graphs")
    if not (decoder := section.get("decoder", str)):
        raise section.error("decoder", "a file name")
    others = ("prefill", "embedding", "vision", "images", "audio")
    return GraphPaths(decoder, **{kind: section.get(kind, str) for kind in others})


def read_stored_plan(folder: Path) -> Plan:
    stored = _read_plan_file(folder)
    try:
        return decode_plan(stored.section("plan"))
    except ModelError as cause:
        raise ModelError(f"{cause} The file is damaged. Compile the model again.") from None


def describe(folder: Path) -> dict[str, Any]:
    """Summarise a precompiled model folder: its provider, format version and native-code graphs."""
    from genloop_models.graph.file import load_graph

    stored, names = _read_plan_file(folder), vars(read_graph_names(folder))
    graphs = {
        kind: load_graph(folder, name, require_weights=False)
        for kind, name in names.items()
        if name
    }
    return {
        "provider": stored.get("provider", str),
        "version": stored.optional_count("version"),
        "graphs": [kind for kind, graph_file in graphs.items() if graph_file.serialise().compiled],
    }


def load_package(package: Package, options: PlanOptions) -> PreparedModel:
    """Load a precompiled model's graphs, with the description of their inputs and outputs.

    Raise ProviderError if the model was compiled for another provider. Raise ArgumentError if the
    cache mode or KV precision in `options` does not fit the model.
    """
    folder, plan = package.folder, read_stored_plan(package.folder)
    if (provider := _read_plan_file(folder).get("provider", str)) != options.capabilities.name:
        raise ProviderError(
            f"{folder} was compiled for {provider}, not {options.capabilities.name}. Name that "
            "provider, or load the original package."
        )
    if options.cache_mode not in ("auto", *(group.update for group in plan.groups)):
        raise ArgumentError(f"{folder} was not compiled for cache_mode={options.cache_mode!r}.")
    require_kv_precision(folder, plan, options)

    def build(scratch: Path | None) -> PreparedModel:
        from genloop_models.graph.file import load_graph

        names = {kind: name for kind, name in vars(package.graphs).items() if name}
        files = {kind: load_graph(folder, name) for kind, name in names.items()}
        data_files = tuple(data for graph_file in files.values() for data in graph_file.data_files)
        graphs = {kind: graph_file.serialise() for kind, graph_file in files.items()}
        return PreparedModel(plan, graphs, data_files, Lowering(why_not="the package is compiled"))

    if not plan.programs.keys() <= {kind for kind, name in vars(package.graphs).items() if name}:
        raise ModelError(
            f"{folder / PLAN_FILE} does not name all of its graphs. Compile the model again."
        )
    return replace(load_or_build(package, options, PreparedModel, build), plan=plan)


def require_kv_precision(folder: Path, plan: Plan, options: PlanOptions) -> None:
    """Raise ArgumentError if `options` asks for an int8 KV cache that the compiled model lacks.

    The cache's type cannot change after compiling.
    """
    if options.int8_cache and not plan.has_int8_cache:
        raise ArgumentError(
            f"{folder} was not compiled for kv_precision='int8'. Compile the original package "
            "with --kv-precision int8."
        )


def _read_plan_file(folder: Path) -> Section:
    """Parse genloop_plan.json, the file that says how to run a precompiled model.

    Raise ModelError if the file's format is too new for this genloop.
    """
    stored = Section.read(folder, PLAN_FILE)
    if (version := stored.optional_count("version") or 0) > VERSION:
        raise ModelError(
            f"{folder / PLAN_FILE} has format version {version}, from a newer genloop; this one "
            f"reads up to version {VERSION}. Upgrade genloop."
        )
    return stored
