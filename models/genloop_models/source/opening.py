"""Turning a model's name (a folder, a file, a Hub id or an ollama model) into a package on disk."""

import os
import posixpath
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.checkpoint.gguf.parts import is_gguf
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.files import has_file, path_in, read_json
from genloop_models.package.adapter import CONFIG as ADAPTER_CONFIG
from genloop_models.package.adapter import TEMPLATE_FILES, Adapter
from genloop_models.package.assistant import is_assistant
from genloop_models.package.package import Package, configured_graphs, read_package
from genloop_models.package.section import Section
from genloop_models.package.variants import (
    GENAI_CONFIG,
    PRECISIONS,
    Graphs,
    find_graphs,
    graphs_beside,
    has_adapter,
    has_checkpoint,
)
from genloop_models.planning import compiled
from genloop_models.source import adapters, gguf_files, hub
from genloop_models.store.fingerprints import file_fingerprint

Source = str | os.PathLike[str]
Progress = Callable[[int, int], None]

# Everything that is read from a package apart from its graphs and weights.
METADATA_FILES = (
    "config.json",
    "generation_config.json",
    GENAI_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    "image_processor.json",
    "audio_feature_extraction.json",
    "processor_config.json",
    "preprocessor_config.json",
    compiled.FILE,
)
_SHARD_INDEX = "model.safetensors.index.json"


def open_package(
    source: Source,
    precision: str | None,
    target: Capabilities,
    progress: Progress | None = None,
    memory: int | None = None,
    adapter: Source | None = None,
) -> Package:
    """Return the ONNX package for a model's path or Hub id.

    The model is downloaded and converted if need be. `target` describes the execution provider.
    `memory` is the device's total memory in bytes, and guides the choice of precision if
    `precision` is None. `adapter` is a LoRA adapter to merge into the weights.
    """
    if adapter is not None:
        folder, merged = open_with_adapter(source, adapter)
        _refuse_assistant(folder, source)
        return _open_converted(folder, merged, precision, target, progress, memory)
    if (path := local_path(source)) and path.is_file():
        if is_gguf(path):
            return _open_converted(path, None, precision, target, progress, memory)
        return replace(_open_graph_file(path), asked_precision=precision)

    def choose(files: list[str], download: hub.Download) -> None:
        if name := gguf_among(source, files):
            gguf_files.download(name, files, download)
            return
        folder = download([name for name in METADATA_FILES if name in files])
        _refuse_assistant(folder, source)
        if has_adapter(files) or converts(folder, files, precision):
            download_checkpoint(files, download)
            return
        _refuse_unmerged_adapter(source, files)
        for graph in _graphs(source, folder, files, precision, target).names():
            download_graph(graph, download)

    purpose = f"{precision} {target.activations}"
    folder, files = (path, list_files(path)) if path else hub.fetch(str(source), purpose, choose)
    if name := gguf_among(source, files):
        return _open_converted(folder / name, None, precision, target, progress, memory)
    _refuse_assistant(folder, source)
    if has_adapter(files):
        return _open_converted(
            *_base_and_adapter(source, folder, files), precision, target, progress, memory
        )
    _refuse_unmerged_adapter(source, files)
    if not converts(folder, files, precision):
        package = read_package(folder, _graphs(source, folder, files, precision, target))
        has_variants = GENAI_CONFIG not in files and compiled.FILE not in files
        return package if has_variants else replace(package, asked_precision=precision)
    return _open_converted(folder, None, precision, target, progress, memory)


def _open_converted(
    checkpoint: Path,
    adapter: Adapter | None,
    precision: str | None,
    target: Capabilities,
    progress: Progress | None,
    memory: int | None,
) -> Package:
    from genloop_models import convert

    chosen, reason = convert.choose_precision(checkpoint, precision, target, memory, adapter)
    folder = convert.converted(checkpoint, chosen, target, progress, adapter, memory)
    _refuse_assistant(folder, checkpoint)
    package, converter = read_package(folder), convert.converter_id(target)
    reason = reason or convert.note_on(folder)
    return replace(package, converter=converter, adapter=adapter, why_this_precision=reason)


def gguf_among(source: Source, files: list[str], is_drafter: bool = False) -> str | None:
    """Return the name of the GGUF file to load from among `files`.

    `files` lists the folder or Hub repository `source`. Set `is_drafter` to look for a draft model
    instead of the main model. Returns None if the model is not to be loaded from GGUF.
    """
    tag = None if local_path(source) else gguf_files.tag_of(str(source))
    is_chosen = gguf_files.is_chosen(files, tag)
    return gguf_files.choose(source, files, tag, is_drafter) if is_chosen else None


def open_adapter(source: Source) -> Adapter:
    """Return the PEFT adapter that `source` names, downloading it if need be."""
    try:
        path = local_path(source)
    except (ArgumentError, ModelError) as cause:
        raise type(cause)(
            f"The adapter {source} does not exist. Give a folder or a Hub id."
        ) from None
    return adapters.find_adapter(str(source), path)


def open_with_adapter(source: Source, adapter: Source | None) -> tuple[Path, Adapter | None]:
    """Locate a checkpoint and the LoRA adapter to merge into it.

    Returns the checkpoint's folder or GGUF file, and the adapter. If `adapter` is None, an adapter
    among the files of `source` is used. If `source` has no adapter either, the second item is None.
    """
    given = None if adapter is None else open_adapter(adapter)
    folder, files = _fetch_checkpoint(source, given)
    if not has_adapter(files):
        return folder, given
    if given and given.folder.resolve() != folder.resolve():
        raise ArgumentError(
            f"{source} has an adapter of its own, and only one can be merged. Give its base as "
            "the model, or leave the adapter out."
        )
    return _base_and_adapter(source, folder, files)


def _base_and_adapter(source: Source, folder: Path, files: list[str]) -> tuple[Path, Adapter]:
    """Return the base checkpoint's folder and the LoRA adapter, given the adapter's `folder`.

    `source` is the user's name for that folder, and `files` lists its content. The base checkpoint
    is downloaded if need be.
    """
    adapter = adapters.read_adapter(folder, str(local_path(source) or source))
    if has_checkpoint(files):
        return folder, adapter
    base = adapters.base_of(adapter)
    try:
        folder, files = _fetch_checkpoint(base, adapter)
        if has_adapter(files):
            raise ModelError("It has an adapter of its own.")
        _check_supported(folder)
    except ModelError as cause:
        raise ModelError(
            f"{source} is an adapter of {base}, which cannot be loaded. {cause} "
            f"{adapters.NAME_THE_BASE}"
        ) from None
    return folder, adapter


def open_checkpoint(source: Source) -> Path:
    """Return the folder of a safetensors checkpoint, downloading it if need be."""
    return _fetch_checkpoint(source, None)[0]


def _fetch_checkpoint(source: Source, adapter: Adapter | None) -> tuple[Path, list[str]]:
    """Locate a checkpoint, downloading it if need be.

    Returns the checkpoint's folder and its files' names. For GGUF, returns the file and an empty
    list.

    `adapter` is the LoRA adapter that will be merged, if any. With an adapter, GGUF raises
    ModelError.
    """

    def refuse_adapter() -> None:
        if adapter:
            raise ModelError(
                f"{source} is in GGUF, into which an adapter cannot be merged. Give the "
                "safetensors checkpoint that it was made from."
            )

    def require(files: list[str]) -> None:
        if gguf_among(source, files):
            refuse_adapter()
        elif not (has_checkpoint(files) or has_adapter(files)):
            why = " An adapter cannot be merged into an ONNX package." if adapter else ""
            raise ModelError(
                f"{source} is no checkpoint: it lacks config.json or *.safetensors.{why}"
            )

    def choose(files: list[str], download: hub.Download) -> None:
        require(files)
        if name := gguf_among(source, files):
            gguf_files.download(name, files, download)
        else:
            download_checkpoint(files, download)

    if (path := local_path(source)) and path.is_file() and is_gguf(path):
        refuse_adapter()
        return path, []
    folder, files = (
        (path, list_files(path)) if path else hub.fetch(str(source), "checkpoint", choose)
    )
    require(files)
    return (folder / name, []) if (name := gguf_among(source, files)) else (folder, files)


def settings_signature(package: Package) -> str:
    """Return a fingerprint of the package's graph, configuration and tokenizer files."""
    paths = [path_in(package.folder, name) for name in (*METADATA_FILES, *package.graphs.names())]
    return file_fingerprint(filter(os.path.isfile, paths))


def local_path(source: Source) -> Path | None:
    """Return the local path that `source` names.

    Returns None if `source` is a Hub id. Raises an error if `source` is neither an existing path,
    an ollama model nor a Hub id.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentError(f"A model is a folder, a file or a Hub id, not {source!r:.60}.")
    path = Path(source).expanduser()
    if os.path.lexists(path):
        return path.absolute()
    if isinstance(source, str) and source.startswith(gguf_files.OLLAMA):
        return gguf_files.ollama_manifest(source)
    match = isinstance(source, str) and hub.HUB_ID.fullmatch(source)
    if match and path.suffix != ".onnx" and not match[1].lower().endswith(".gguf"):
        return None
    raise ModelError(f"{source} does not exist. Give a folder, a .onnx or .gguf file, or a Hub id.")


def list_files(folder: Path) -> list[str]:
    """List the names in a model's folder, and in its onnx/ subfolder."""
    paths = (*folder.glob("*"), *folder.glob("onnx/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _open_graph_file(path: Path) -> Package:
    """Read the package whose decoder is this .onnx file."""
    if path.suffix != ".onnx":
        raise ModelError(f"{path} is not a .onnx or .gguf file. Give the model's folder instead.")
    # A decoder often sits one folder below the package's other files.
    folders = (path.parent, path.parent.parent)
    markers = (GENAI_CONFIG, "config.json", "tokenizer.json")
    folder = next((f for f in folders if any(has_file(f, m) for m in markers)), path.parent)
    _refuse_assistant(folder, path)
    _refuse_unmerged_adapter(folder, list_files(folder))
    name = path.relative_to(folder).as_posix()
    if has_file(folder, GENAI_CONFIG):
        graphs = _configured_graphs(folder, [])
        if name not in graphs.names():
            graphs = replace(graphs, decoder=name, prefill=None)
        return read_package(folder, graphs)
    return read_package(folder, graphs_beside(name, list_files(folder)))


def _refuse_assistant(folder: Path, source: Source) -> None:
    if is_assistant(read_json(folder, "config.json")):
        raise ModelError(
            f"{source} is a Gemma 4 assistant, which drafts for a model and cannot answer alone. "
            "Load that model, and give this as its drafter (--drafter)."
        )


def _refuse_unmerged_adapter(source: Source, files: list[str]) -> None:
    """Raise ModelError if an ONNX model's `files` include a LoRA adapter.

    An adapter cannot be merged into ONNX graphs, so the model would silently run without the
    adapter.
    """
    if found := [name for name in files if name.removeprefix("onnx/") == ADAPTER_CONFIG]:
        raise ModelError(
            f"{source} holds an adapter ({found[0]}), which cannot be merged into an ONNX package. "
            "Load the base's checkpoint with --adapter. To run the package as it is, move the "
            "adapter out of its folder."
        )


def converts(folder: Path, files: list[str], precision: str | None) -> bool:
    """Return whether loading this folder means converting its checkpoint to ONNX.

    A convertible checkpoint is preferred to ready-made ONNX files in the onnx/ subfolder.
    """
    ready = GENAI_CONFIG in files or any(n.endswith(".onnx") and "/" not in n for n in files)
    if ready or not has_checkpoint(files):
        return False
    if not any(name.endswith(".onnx") for name in files):
        return True
    try:
        _check_supported(folder)
    except ModelError:
        return False
    return precision is None or precision in PRECISIONS


def _graphs(
    source: Source, folder: Path, files: list[str], precision: str | None, target: Capabilities
) -> Graphs:
    if compiled.FILE in files:
        return compiled.graphs_of(folder)
    if GENAI_CONFIG in files:
        return _configured_graphs(folder, files)
    if (graphs := find_graphs(files, precision, target)) is None:
        raise ModelError(
            f"{source} holds no model: expected {GENAI_CONFIG}, a .onnx or .gguf file, or "
            "config.json with *.safetensors."
        )
    return graphs


def _configured_graphs(folder: Path, files: list[str]) -> Graphs:
    """Return the ONNX file names that genai_config.json lists.

    The audio encoder is left out if its file is neither in `folder` nor among `files`.
    """
    graphs = configured_graphs(Section.read(folder, GENAI_CONFIG).section("model"))
    is_absent = graphs.audio and graphs.audio not in files and not has_file(folder, graphs.audio)
    return replace(graphs, audio=None) if is_absent else graphs


def _check_supported(folder: Path) -> None:
    from genloop_models.convert import check_supported

    check_supported(read_json(folder, "config.json"))


def download_checkpoint(files: list[str], download: hub.Download) -> None:
    """Download a safetensors checkpoint, a LoRA adapter, or both.

    `files` lists the Hub repository. `download` is called with the names of the files to fetch.
    """
    if has_adapter(files):
        adapters.download_adapter(files, download)
        if not has_checkpoint(files):
            return
    folder = download([name for name in (*METADATA_FILES, _SHARD_INDEX) if name in files])
    _check_supported(folder)
    shards = Section.read(folder, _SHARD_INDEX).section("weight_map")
    named = {shard for tensor in shards.values if (shard := shards.get(tensor, str))}
    at_top = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    download(sorted(named) or (["model.safetensors"] if "model.safetensors" in files else at_top))


def download_graph(graph: str, download: hub.Download) -> None:
    """Download a graph, and the files of its weights."""
    from genloop_models.graph.file import data_files

    download([posixpath.normpath(file.name) for file in data_files(download([graph]), graph)])
