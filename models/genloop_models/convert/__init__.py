"""Converts safetensors checkpoints and GGUF files to ONNX packages, without PyTorch.

A package is a folder of ONNX graphs with their weights, configuration and tokenizer.

Finding a cached conversion must be quick, so the ONNX graph libraries are imported only when a
conversion runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NamedTuple

from genloop_models import files
from genloop_models.capabilities import Capabilities
from genloop_models.checkpoint.gguf.parts import find_gguf_files
from genloop_models.checkpoint.safetensors import SHARD_INDEX, shard_names
from genloop_models.convert import staging
from genloop_models.convert.default import default_precision
from genloop_models.convert.job import (
    AS_STORED,
    NOTE_KEY,
    ConversionJob,
    PrecisionOrStored,
    ProgressCallback,
    check_supported,
    is_onnx_export,
)
from genloop_models.convert.quantize.grid import is_made_for_int4
from genloop_models.convert.recipe import Recipe, parse_precision
from genloop_models.errors import ModelError
from genloop_models.package.adapter import FILES as ADAPTER_FILES
from genloop_models.package.adapter import Adapter
from genloop_models.store.conversions import CachedConversion, ConversionOrigin
from genloop_models.store.fingerprints import code_fingerprint, digest, file_fingerprint

__all__ = [
    "AS_STORED",
    "ProgressCallback",
    "check_supported",
    "choose_precision",
    "conversion_note",
    "convert",
    "converter_id",
    "get_or_convert",
    "has_current_version",
    "has_sources",
    "is_current",
    "parse_precision",
    "skip_weights",
    "source_files",
]

# Raising this outdates every conversion. Do so for a change that the sample in comparing.py can
# miss, such as one to only a few weights.
CONVERTER_VERSION = "1"
_DIGEST_LENGTH = 16  # As in the names and records of conversions that are already stored.

_graphs_folder: ContextVar[Path | None] = ContextVar("graphs_folder", default=None)


class PrecisionDecision(NamedTuple):
    """The precision to convert to, and why it was chosen."""

    precision: PrecisionOrStored
    reason: str = ""  # A note for the user, if this is not the provider's usual precision.


def choose_precision(
    checkpoint: Path,
    requested: str | None,
    capabilities: Capabilities,
    device_bytes: int | None,
    adapter: Adapter | None = None,
) -> PrecisionDecision:
    """Choose the precision for converting `checkpoint`, a safetensors folder or a GGUF file.

    The user's choice, `requested`, always wins. Otherwise a GGUF file keeps its own quantisation. A
    checkpoint trained for 4 bits gets int4, unless an `adapter` is given. Any other checkpoint gets
    the best precision that fits the device's memory, `device_bytes`.
    """
    if not requested and checkpoint.is_file():
        return PrecisionDecision(AS_STORED)
    if not requested:
        config = files.read_json(checkpoint, "config.json")
        usual = default_precision(config, capabilities, device_bytes)
        # Merging an adapter moves quantisation-aware weights off their int4 grid.
        is_on_grid = not adapter and is_made_for_int4(checkpoint, config)
        return PrecisionDecision("int4") if is_on_grid else PrecisionDecision(*usual)
    return PrecisionDecision(parse_precision(requested))


def convert(
    checkpoint: Path,
    output: Path,
    precision: PrecisionOrStored,
    capabilities: Capabilities,
    progress: ProgressCallback | None = None,
    adapter: Adapter | None = None,
    device_bytes: int | None = None,
) -> Path:
    """Convert a safetensors folder or a GGUF file to an ONNX model in the folder `output`.

    `output` must be absent or empty, and a failure leaves it unchanged.
    """
    job = ConversionJob(checkpoint, precision, capabilities, adapter, device_bytes)
    with staging.explain_write_errors(output):
        staging.require_vacant(output.resolve())
        _run_job(job, progress, output.resolve())
    return output


def get_or_convert(
    checkpoint: Path,
    precision: PrecisionOrStored,
    capabilities: Capabilities,
    progress: ProgressCallback | None = None,
    adapter: Adapter | None = None,
    device_bytes: int | None = None,
) -> Path:
    """Convert a checkpoint to ONNX in genloop's cache, and return the converted model's folder.

    An earlier conversion is reused if it is still up to date.
    """
    job = ConversionJob(checkpoint, precision, capabilities, adapter, device_bytes)
    fingerprint = _fingerprint(checkpoint, adapter)
    sources = [_cache_identity(checkpoint), *([adapter.folder.resolve()] if adapter else [])]
    conversion = CachedConversion.for_key(precision, digest(*sources, job.recipe)[:_DIGEST_LENGTH])
    origin = ConversionOrigin(
        checkpoint=str(_real_path(checkpoint)),
        adapter=adapter.name if adapter else None,
        provider=capabilities.name,
        fingerprint=fingerprint,
        converter=_current_converter(),
    )

    def is_same(other: ConversionOrigin, package: Path) -> bool:
        return has_current_version(other) and job.would_reproduce(package)

    with staging.explain_write_errors(conversion.folder):
        if folder := _graphs_folder.get():
            if found := conversion.find(origin, is_same):
                return found
            if job.write_skeleton(folder):
                return folder
        return conversion.find_or_write(origin, partial(_run_job, job, progress), is_same)


@contextmanager
def skip_weights(folder: Path) -> Iterator[None]:
    """Make `get_or_convert()` do dry runs inside a `with` block, for previewing a model.

    A dry run writes the ONNX graphs and settings to `folder`, but no weights. A model that is
    already in the cache is returned as usual.
    """
    token = _graphs_folder.set(folder)
    try:
        yield
    finally:
        _graphs_folder.reset(token)


def conversion_note(package: Path) -> str:
    """Return any note for the user that was saved when `package` was converted from GGUF.

    For example, the note may say that some tensors were requantised to 8 bits. Return "" if there
    is no note.
    """
    return str(files.read_json(package, "config.json").get(NOTE_KEY, ""))


def has_sources(checkpoint: Path) -> bool:
    """Return whether the checkpoint still has every file that a conversion needs."""
    try:
        return bool(source_files(checkpoint))
    except (ModelError, OSError):
        return False


def is_current(origin: ConversionOrigin) -> bool:
    """Return whether a cached conversion's source files and converter version are unchanged.

    If not, the next load will convert the model again. If a LoRA adapter was merged in from a local
    folder, its files are checked too. An adapter from the Hugging Face Hub is not checked.
    """
    expected = _fingerprint(Path(origin.checkpoint), None)
    if (adapter := Path(origin.adapter or "")).is_absolute():
        expected += _adapter_fingerprint(adapter)
    return origin.fingerprint.startswith(expected) and has_current_version(origin)


def has_current_version(origin: ConversionOrigin) -> bool:
    """Return whether a conversion was made under the current CONVERTER_VERSION."""
    version = origin.converter.rpartition(":")[0] or "1"  # Release 0.2 recorded only a digest.
    return version == CONVERTER_VERSION


def converter_id(capabilities: Capabilities, origin: ConversionOrigin | None = None) -> str:
    """Return a hash of the converter's source code and of its settings for one provider.

    While this hash stays the same, a given checkpoint and precision convert to the same bytes.

    By default, the hash describes the running genloop. If `origin` is given, it describes the
    genloop that wrote that cached conversion.
    """
    converter = origin.converter if origin else _current_converter()
    return digest(converter, Recipe.choose("int4", capabilities))[:_DIGEST_LENGTH]


def _run_job(job: ConversionJob, progress: ProgressCallback | None, output: Path) -> None:
    """Run a conversion in a scratch folder, and rename that to `output` if it succeeds."""
    fingerprint = _fingerprint(job.checkpoint, job.adapter)
    with staging.staged_folder(output) as scratch:
        job.write(scratch, progress or (lambda done, total: None))
        if _fingerprint(job.checkpoint, job.adapter) != fingerprint:
            raise ModelError(f"{job.checkpoint} changed while it was being converted. Try again.")


def source_files(checkpoint: Path) -> dict[str, Path]:
    """Map the name of each file that a conversion reads to that file's real path."""
    if checkpoint.is_file():
        return {path.name: path.resolve() for kind in find_gguf_files(checkpoint) for path in kind}
    files.resolve_package_file(checkpoint, "config.json")
    names = staging.companion_files(checkpoint)
    if is_onnx_export(checkpoint):
        names += sorted(p.name for p in checkpoint.iterdir() if p.is_file() and p.suffix != ".md")
    else:
        names += shard_names(checkpoint)
    names += [SHARD_INDEX] if files.has_file(checkpoint, SHARD_INDEX) else []
    unused = staging.LEGACY_VOCAB_FILES if "tokenizer.json" in names else ()
    return {n: files.resolve_package_file(checkpoint, n) for n in names if n not in unused}


def _real_path(checkpoint: Path) -> Path:
    """Resolve the symlinks in a checkpoint's path, but do not follow a link to a GGUF file.

    In the Hugging Face cache, `model.gguf` is a link to `blobs/HASH`. The model's other shards and
    its mmproj file sit beside the link, and could not be found from the blob's path.
    """
    is_file = checkpoint.is_file()
    return checkpoint.parent.resolve() / checkpoint.name if is_file else checkpoint.resolve()


def _cache_identity(checkpoint: Path) -> object:
    """Return the path or paths by which the conversion cache identifies a checkpoint.

    This is normally the checkpoint's real path. But in the Hugging Face cache, each commit gets a
    new folder of symlinks, even if only the README changed. For such a folder, return the links'
    targets, so that commits with the same model files share one conversion.
    """
    folder = checkpoint.resolve()
    paths = source_files(checkpoint).values()
    if checkpoint.is_file():
        return next(iter(paths))
    return folder if any(path.is_relative_to(folder) for path in paths) else sorted(paths)


def _fingerprint(checkpoint: Path, adapter: Adapter | None) -> str:
    """Return a hash that changes when a file of the checkpoint or of the adapter changes.

    The hash covers the files' names, sizes and timestamps. Hashing the weights themselves would
    take minutes.
    """
    base = _files_fingerprint(source_files(checkpoint))
    return base + _adapter_fingerprint(adapter.folder) if adapter else base


def _adapter_fingerprint(folder: Path) -> str:
    names = (name for name in ADAPTER_FILES if files.has_file(folder, name))
    return _files_fingerprint({name: files.resolve_package_file(folder, name) for name in names})


def _files_fingerprint(paths: dict[str, Path]) -> str:
    """Hash the files' names (the keys of `paths`), sizes and timestamps, but not their location."""
    return file_fingerprint(paths, with_inodes=False)[:_DIGEST_LENGTH]


def _current_converter() -> str:
    return f"{CONVERTER_VERSION}:{code_fingerprint()}"
