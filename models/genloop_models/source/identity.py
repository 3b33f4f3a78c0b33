"""Computes a model identity that is independent of location and conversion settings."""

from pathlib import Path

from genloop_models import convert
from genloop_models.capabilities import Capabilities
from genloop_models.files import has_file, package_file
from genloop_models.graph.file import data_files
from genloop_models.package.adapter import Adapter
from genloop_models.package.variants import has_adapter, has_checkpoint
from genloop_models.source import adapters, hub
from genloop_models.source.choices import all_standalone
from genloop_models.source.finding import Finder
from genloop_models.source.opening import (
    METADATA_FILES,
    Source,
    converts,
    list_files,
    local_path,
)
from genloop_models.store.fingerprints import digest, file_fingerprint, file_sha256
from genloop_models.store.memos import remembered


def identify(source: Source, precision: str | None, target: Capabilities) -> str:
    """Return a digest that identifies a model.

    For a local model, the digest covers the weights, configuration and tokenizer. File hashes are
    cached, so the weights are read only once. For a Hub model, the digest covers the id and commit.
    For a LoRA adapter, the digest covers both the adapter and its base model.

    If a folder has ONNX exports in several precisions, `precision` and the execution provider
    `target` select the export.
    """
    for standalone in all_standalone(str(source)) if local_path(source) is None else ():
        if not standalone.is_superseded and standalone.origin.adapter != str(source):
            return digest(f"{str(source).partition('@')[0]}@{standalone.snapshot.name}")
    if adapter := lone_adapter(source):
        base = adapters.base_of(adapter)
        return digest(
            adapter.digest, _of_checkpoint(base) if isinstance(base, Path) else hub.pinned(base)
        )
    if (path := local_path(source)) is None:
        return digest(hub.pinned(str(source)))
    names = list_files(path) if path.is_dir() else []
    if has_adapter(names):
        return digest(adapters.read_adapter(path, str(path)).digest, _of_checkpoint(path))
    if converts(path, names, precision):
        return _of_checkpoint(path)
    package = Finder(source, precision, target).find()
    folder, graphs = package.folder, package.graphs.names()
    weights = sorted({file.name for graph in graphs for file in data_files(folder, graph)})
    settings = [name for name in METADATA_FILES if has_file(folder, name)]
    return digest(*(_sha256(package_file(folder, n)) for n in (*graphs, *weights, *settings)))


def lone_adapter(source: Source) -> Adapter | None:
    """Return the LoRA adapter at `source`, if no base checkpoint is stored with it.

    Returns None if `source` has no adapter, or also has a checkpoint.
    """
    path = local_path(source)
    names = list_files(path) if path else hub.file_names(str(source))
    is_alone = has_adapter(names) and not has_checkpoint(names)
    return adapters.find_adapter(str(source), path) if is_alone else None


def _of_checkpoint(folder: Path) -> str:
    return digest(*map(_sha256, convert.source_files(folder).values()))


def _sha256(path: Path) -> bytes:
    return remembered(
        f"sha256 {file_fingerprint([path])}", lambda: bytes.fromhex(file_sha256(path))
    )
