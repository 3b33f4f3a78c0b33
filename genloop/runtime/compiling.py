"""Compiles a model for a provider, and exports the result as onnxruntime EPContext graphs."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from genloop.decoder.decoder import audio_fallback_warning, refuse_problems
from genloop.providers.device import Device, SessionConfig
from genloop.runtime.loading import LoadOptions, fetch_package
from genloop_models.convert import staging
from genloop_models.errors import ArgumentError, ProviderError, warn
from genloop_models.files import has_file, resolve_package_file
from genloop_models.graph.file import data_files
from genloop_models.package.package import Package, read_package
from genloop_models.package.weights import SerialisedGraph
from genloop_models.planning import compiled
from genloop_models.planning.cache import prepare_model
from genloop_models.planning.prepared import PreparedModel
from genloop_models.source.opening import METADATA_FILES, Source


class NothingToCompileError(ProviderError):
    """The execution provider does not compile graphs, so it has no EPContext graphs to export."""


def compile_model(source: Source, output: Path, options: LoadOptions) -> tuple[str, float, float]:
    """Compile a model for a provider, and write the result to the folder `output`.

    Return `(provider name, seconds before, seconds after)`. The two times are for creating a
    session from the original decoder and from the compiled decoder.
    """
    staging.require_vacant(output.resolve())
    device = next(options.devices())
    package = fetch_package(source, options, device)
    settings = replace(options.plan_options(device.provider), for_fused_kernels=False)
    if compiled.is_compiled(package.folder):
        raise ArgumentError(f"{source} is compiled already. Give the original package.")
    if package.graphs.mtp:
        warn("The MTP head is not compiled, so the compiled package will not draft with it.")
        package = replace(package, graphs=replace(package.graphs, mtp=None))
    prepared = prepare_model(package, settings)
    session_config = options.session_config(package, device.provider)
    refuse_problems(prepared.plan.problems, device)
    before = _time_session_creation(device, prepared.graphs["decoder"], session_config)
    with staging.explain_write_errors(output), staging.staged_folder(output.resolve()) as folder:
        roles = _roles_to_compile(prepared, device)
        names = _copy_uncompiled(package, prepared.graphs.keys() - roles, folder)
        for role in roles:
            if role == "images":
                refuse_problems(prepared.plan.image_problems, device)
            names[role] = f"{role}_compiled.onnx"
            _export_ep_context(device, prepared.graphs[role], session_config, folder / names[role])
        compiled.write_plan_file(folder, prepared.plan, device.provider.name, names)
    exported = read_package(output, compiled.read_graph_names(output))
    decoder = compiled.load_package(exported, settings).graphs["decoder"]
    return device.provider.name, before, _time_session_creation(device, decoder, session_config)


def _roles_to_compile(prepared: PreparedModel, device: Device) -> list[str]:
    """Return the roles, such as "decoder" or "vision", of the graphs that run on the device."""
    roles, problems = list(prepared.plan.programs), prepared.plan.image_problems
    if "embedding" in prepared.graphs and not device.provider.embeds_on_host:
        roles.append("embedding")
    if "vision" in prepared.graphs and problems:
        warn(f"The vision encoder is not compiled, and images will be refused: {problems[0]}.")
    elif "vision" in prepared.graphs:
        roles.append("vision")
    if "audio" in prepared.graphs and prepared.plan.audio_problems:
        warn(audio_fallback_warning(prepared.plan.audio_problems, device))
    elif "audio" in prepared.graphs:
        roles.append("audio")
    return roles


def _time_session_creation(device: Device, graph: SerialisedGraph, config: SessionConfig) -> float:
    started = time.perf_counter()
    session = device.create_session(graph, config)
    seconds = time.perf_counter() - started
    del session
    return seconds


def _export_ep_context(
    device: Device, graph: SerialisedGraph, config: SessionConfig, path: Path
) -> None:
    entries = {
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",
        "ep.context_file_path": str(path),
    }
    device.create_session(graph, config, extra_entries=entries)
    if not path.exists():
        raise NothingToCompileError(
            f"The {device.provider.name} provider does not compile graphs, so there is nothing to "
            "export. `genloop compile` is for providers such as hip."
        )


def _copy_uncompiled(package: Package, roles: set[str], output_dir: Path) -> dict[str, str]:
    """Copy the model's files that need no compiling to `output_dir`.

    These are the configuration, the tokenizer, and the graphs in `roles` (such as "embedding") with
    their weights. Return the file name of each copied graph, by role.
    """
    graphs: dict[str, str] = {role: getattr(package.graphs, role) for role in sorted(roles)}
    weights = (file.name for graph in graphs.values() for file in data_files(package.folder, graph))
    present = (name for name in METADATA_FILES if has_file(package.folder, name))
    for name in {*present, *graphs.values(), *weights}:
        destination = (output_dir / name).resolve()
        if not destination.is_relative_to(output_dir.resolve()):
            raise ArgumentError(f"{package.folder} names {name} by a path that leaves the package.")
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(resolve_package_file(package.folder, name), destination)
    return graphs
