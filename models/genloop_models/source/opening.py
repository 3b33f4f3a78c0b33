"""Turns a model's name (a path, a Hub id or an ollama model) into an ONNX package on disk."""

import os
import posixpath
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.checkpoint.gguf.parts import is_gguf
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.files import has_file, read_json, safe_join
from genloop_models.package.adapter import CONFIG as ADAPTER_CONFIG
from genloop_models.package.adapter import TEMPLATE_FILES, Adapter
from genloop_models.package.assistant import is_assistant
from genloop_models.package.package import Package, configured_graphs, read_package
from genloop_models.package.section import Section
from genloop_models.package.variants import (
    GENAI_CONFIG,
    PRECISIONS,
    GraphPaths,
    find_companion_graphs,
    find_graphs,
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
    compiled.PLAN_FILE,
)
_SHARD_INDEX = "model.safetensors.index.json"


def open_package(
    source: Source,
    precision: str | None,
    capabilities: Capabilities,
    progress: Progress | None = None,
    device_bytes: int | None = None,
    adapter: Source | None = None,
) -> Package:
    """Return the ONNX package for a model's path or Hub id, downloading and converting if need be.

    `device_bytes`, the device's total memory, guides the choice of precision if none is given.
    `adapter` is a LoRA adapter to merge into the weights.
    """
    if adapter is not None:
        folder, merged = open_checkpoint_and_adapter(source, adapter)
        _refuse_assistant(folder, source)
        return _open_converted(folder, merged, precision, capabilities, progress, device_bytes)
    if (path := local_path(source)) and path.is_file():
        if is_gguf(path):
            return _open_converted(path, None, precision, capabilities, progress, device_bytes)
        return replace(_open_graph_file(path), requested_precision=precision)

    def choose(files: list[str], download: hub.Downloader) -> None:
        if name := choose_gguf_file(source, files):
            gguf_files.download(name, files, download)
            return
        folder = download([name for name in METADATA_FILES if name in files])
        _refuse_assistant(folder, source)
        if has_adapter(files) or needs_conversion(folder, files, precision):
            download_checkpoint(files, download)
            return
        _refuse_unmerged_adapter(source, files)
        for graph in _choose_graphs(source, folder, files, precision, capabilities).names():
            download_graph(graph, download)

    key = f"{precision} {capabilities.activation_dtype}"
    folder, files = (path, list_files(path)) if path else hub.fetch(str(source), key, choose)
    if name := choose_gguf_file(source, files):
        return _open_converted(folder / name, None, precision, capabilities, progress, device_bytes)
    _refuse_assistant(folder, source)
    if has_adapter(files):
        base, merged = _base_and_adapter(source, folder, files)
        return _open_converted(base, merged, precision, capabilities, progress, device_bytes)
    _refuse_unmerged_adapter(source, files)
    if not needs_conversion(folder, files, precision):
        graphs = _choose_graphs(source, folder, files, precision, capabilities)
        package = read_package(folder, graphs)
        has_variants = GENAI_CONFIG not in files and compiled.PLAN_FILE not in files
        return package if has_variants else replace(package, requested_precision=precision)
    return _open_converted(folder, None, precision, capabilities, progress, device_bytes)


def _open_converted(
    checkpoint: Path,
    adapter: Adapter | None,
    precision: str | None,
    capabilities: Capabilities,
    progress: Progress | None,
    device_bytes: int | None,
) -> Package:
    from genloop_models import convert

    chosen, reason = convert.choose_precision(
        checkpoint, precision, capabilities, device_bytes, adapter
    )
    folder = convert.get_or_convert(
        checkpoint, chosen, capabilities, progress, adapter, device_bytes
    )
    _refuse_assistant(folder, checkpoint)
    package, converter = read_package(folder), convert.converter_id(capabilities)
    reason = reason or convert.conversion_note(folder)
    return replace(package, converter_id=converter, adapter=adapter, precision_reason=reason)


def choose_gguf_file(source: Source, files: list[str], is_drafter: bool = False) -> str | None:
    """Return the name of the GGUF file to load from among `files`.

    `files` lists the folder or Hub repository `source`. Set `is_drafter` to look for a draft model
    instead of the main model. Returns None if the model is not to be loaded from GGUF.
    """
    tag = None if local_path(source) else gguf_files.tag_of(str(source))
    is_chosen = gguf_files.should_load_gguf(files, tag)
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


def open_checkpoint_and_adapter(
    source: Source, adapter: Source | None
) -> tuple[Path, Adapter | None]:
    """Return a checkpoint's folder or GGUF file, and the LoRA adapter to merge into it, if any.

    Both are downloaded if need be. The adapter comes from the `adapter` argument, or else from
    `source`. If `source` holds only an adapter, the checkpoint is that adapter's base model.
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
    """Read the LoRA adapter in `folder`, and return (its base model's folder, the adapter).

    The base model is downloaded if need be. `source` is the path or Hub id that led to `folder`,
    and `files` lists the folder.
    """
    adapter = adapters.read_adapter(folder, str(local_path(source) or source))
    if has_checkpoint(files):
        return folder, adapter
    base = adapters.base_model_of(adapter)
    try:
        folder, files = _fetch_checkpoint(base, adapter)
        if has_adapter(files):
            raise ModelError("It has an adapter of its own.")
        _check_supported(folder)
    except ModelError as cause:
        raise ModelError(
            f"{source} is an adapter of {base}, which cannot be loaded. {cause} "
            f"{adapters.BASE_MODEL_HINT}"
        ) from None
    return folder, adapter


def open_checkpoint(source: Source) -> Path:
    """Return a safetensors checkpoint's folder or a GGUF file, downloading it if need be."""
    return _fetch_checkpoint(source, None)[0]


def _fetch_checkpoint(source: Source, adapter: Adapter | None) -> tuple[Path, list[str]]:
    """Locate a checkpoint, downloading it if need be.

    Returns (folder, file names) for safetensors, and (file, []) for GGUF. `adapter` is a LoRA
    adapter that the caller intends to merge. GGUF does not support merging, so with an adapter, a
    GGUF model raises ModelError before it is downloaded.
    """

    def refuse_adapter() -> None:
        if adapter:
            raise ModelError(
                f"{source} is in GGUF, into which an adapter cannot be merged. Give the "
                "safetensors checkpoint that it was made from."
            )

    def require(files: list[str]) -> None:
        if choose_gguf_file(source, files):
            refuse_adapter()
        elif not (has_checkpoint(files) or has_adapter(files)):
            why = " An adapter cannot be merged into an ONNX package." if adapter else ""
            raise ModelError(
                f"{source} is no checkpoint: it lacks config.json or *.safetensors.{why}"
            )

    def choose(files: list[str], download: hub.Downloader) -> None:
        require(files)
        if name := choose_gguf_file(source, files):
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
    return (folder / name, []) if (name := choose_gguf_file(source, files)) else (folder, files)


def settings_fingerprint(package: Package) -> str:
    """Hash the sizes and timestamps of a model's ONNX graphs, configuration and tokenizer files.

    The loader compares this hash before and after a load, to detect files that changed meanwhile.
    External weight files are not hashed.
    """
    paths = [safe_join(package.folder, name) for name in (*METADATA_FILES, *package.graphs.names())]
    return file_fingerprint(filter(os.path.isfile, paths))


def local_path(source: Source) -> Path | None:
    """Return the local path that `source` names, or None if `source` is a Hub id.

    An `ollama:` name gives the path of ollama's manifest. An unrecognised `source` raises an error.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentError(f"A model is a folder, a file or a Hub id, not {source!r:.60}.")
    path = Path(source).expanduser()
    if os.path.lexists(path):
        return path.absolute()
    if isinstance(source, str) and source.startswith(gguf_files.OLLAMA_PREFIX):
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
    """Read the model folder that this .onnx file belongs to, using the file as the decoder."""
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
    return read_package(folder, find_companion_graphs(name, list_files(folder)))


def _refuse_assistant(folder: Path, source: Source) -> None:
    if is_assistant(read_json(folder, "config.json")):
        raise ModelError(
            f"{source} is a Gemma 4 assistant, which drafts for a model and cannot answer alone. "
            "Load that model, and give this as its drafter (--drafter)."
        )


def _refuse_unmerged_adapter(source: Source, files: list[str]) -> None:
    """Raise ModelError if an ONNX model's `files` include a LoRA adapter.

    An adapter cannot be merged into ONNX graphs, so the model would silently run without it.
    """
    if found := [name for name in files if name.removeprefix("onnx/") == ADAPTER_CONFIG]:
        raise ModelError(
            f"{source} holds an adapter ({found[0]}), which cannot be merged into an ONNX package. "
            "Load the base's checkpoint with --adapter. To run the package as it is, move the "
            "adapter out of its folder."
        )


def needs_conversion(folder: Path, files: list[str], precision: str | None) -> bool:
    """Return whether a model's folder must be converted from safetensors to ONNX before loading.

    Some folders have both safetensors weights and an export in an onnx/ subfolder. The export is
    used only if genloop cannot convert this architecture, or cannot produce `precision`.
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


def _choose_graphs(
    source: Source,
    folder: Path,
    files: list[str],
    precision: str | None,
    capabilities: Capabilities,
) -> GraphPaths:
    if compiled.PLAN_FILE in files:
        return compiled.read_graph_names(folder)
    if GENAI_CONFIG in files:
        return _configured_graphs(folder, files)
    if (graphs := find_graphs(files, precision, capabilities)) is None:
        raise ModelError(
            f"{source} holds no model: expected {GENAI_CONFIG}, a .onnx or .gguf file, or "
            "config.json with *.safetensors."
        )
    return graphs


def _configured_graphs(folder: Path, files: list[str]) -> GraphPaths:
    """Return the ONNX file names that the genai_config.json in `folder` lists.

    A listed audio encoder is dropped if its file is neither in `folder` nor among `files`, the
    names available for download. The model then loads without audio.
    """
    graphs = configured_graphs(Section.read(folder, GENAI_CONFIG).section("model"))
    is_absent = graphs.audio and graphs.audio not in files and not has_file(folder, graphs.audio)
    return replace(graphs, audio=None) if is_absent else graphs


def _check_supported(folder: Path) -> None:
    from genloop_models.convert import check_supported

    check_supported(read_json(folder, "config.json"))


def download_checkpoint(repo_files: list[str], download: hub.Downloader) -> None:
    """Download a Hub repository's safetensors checkpoint, its LoRA adapter, or both."""
    if has_adapter(repo_files):
        adapters.download_adapter(repo_files, download)
        if not has_checkpoint(repo_files):
            return
    folder = download([name for name in (*METADATA_FILES, _SHARD_INDEX) if name in repo_files])
    _check_supported(folder)
    shards = Section.read(folder, _SHARD_INDEX).section("weight_map")
    named = {shard for tensor in shards.values if (shard := shards.get(tensor, str))}
    at_top = [name for name in repo_files if name.endswith(".safetensors") and "/" not in name]
    unindexed = ["model.safetensors"] if "model.safetensors" in repo_files else at_top
    download(sorted(named) or unindexed)


def download_graph(graph_name: str, download: hub.Downloader) -> None:
    """Download an ONNX file and its external weight files."""
    from genloop_models.graph.file import data_files

    folder = download([graph_name])
    download([posixpath.normpath(file.name) for file in data_files(folder, graph_name)])
