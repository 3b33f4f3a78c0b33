"""Computes a hash that identifies a model, to tell whether two runs use the same one.

A local model is hashed by content, so moving its folder does not change the hash. A checkpoint has
the same hash whether it is loaded in fp16 or in int4.
"""

from pathlib import Path

from genloop_models import convert
from genloop_models.capabilities import Capabilities
from genloop_models.files import has_file, resolve_package_file
from genloop_models.graph.file import data_files
from genloop_models.package.adapter import Adapter
from genloop_models.package.variants import has_adapter, has_checkpoint
from genloop_models.source import adapters, hub
from genloop_models.source.choices import standalone_conversions
from genloop_models.source.finding import PackageFinder
from genloop_models.source.opening import (
    METADATA_FILES,
    Source,
    list_files,
    local_path,
    needs_conversion,
)
from genloop_models.store.fingerprints import digest, file_fingerprint, file_sha256
from genloop_models.store.memos import memoise_on_disk


def model_identity(source: Source, precision: str | None, capabilities: Capabilities) -> str:
    """Return a hash that identifies the model named by `source`, a path or a Hub id.

    For a Hub model, the hash covers its id and commit. For a local model, it covers the content of
    the weights, configuration and tokenizer. For a LoRA adapter, it covers the base model too.

    `precision` and `capabilities` matter only if a local folder has several ONNX exports, such as
    model.onnx and model_q4.onnx. The export that a load would pick is the one hashed.
    """
    for standalone in standalone_conversions(str(source)) if local_path(source) is None else ():
        if not standalone.is_outdated and standalone.origin.adapter != str(source):
            return digest(f"{str(source).partition('@')[0]}@{standalone.snapshot.name}")
    if adapter := adapter_without_base(source):
        base = adapters.base_model_of(adapter)
        base_id = _checkpoint_digest(base) if isinstance(base, Path) else hub.pin_to_commit(base)
        return digest(adapter.digest, base_id)
    if (path := local_path(source)) is None:
        return digest(hub.pin_to_commit(str(source)))
    names = list_files(path) if path.is_dir() else []
    if has_adapter(names):
        return digest(adapters.read_adapter(path, str(path)).digest, _checkpoint_digest(path))
    if needs_conversion(path, names, precision):
        return _checkpoint_digest(path)
    package = PackageFinder(source, precision, capabilities).find()
    folder, graphs = package.folder, package.graphs.names()
    weights = sorted({file.name for graph in graphs for file in data_files(folder, graph)})
    settings = [name for name in METADATA_FILES if has_file(folder, name)]
    return digest(
        *(_cached_sha256(resolve_package_file(folder, n)) for n in (*graphs, *weights, *settings))
    )


def adapter_without_base(source: Source) -> Adapter | None:
    """Return the LoRA adapter in `source`, if `source` holds an adapter but no base weights."""
    path = local_path(source)
    names = list_files(path) if path else hub.file_names(str(source))
    is_alone = has_adapter(names) and not has_checkpoint(names)
    return adapters.find_adapter(str(source), path) if is_alone else None


def _checkpoint_digest(folder: Path) -> str:
    return digest(*map(_cached_sha256, convert.source_files(folder).values()))


def _cached_sha256(path: Path) -> bytes:
    # Hashing weights is slow, so each file's hash is cached on disk.
    key = f"sha256 {file_fingerprint([path])}"
    return memoise_on_disk(key, lambda: bytes.fromhex(file_sha256(path)))
