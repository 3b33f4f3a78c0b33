"""Converting safetensors checkpoints and GGUF files to ONNX packages, without PyTorch.

A checkpoint is given as its folder, and a model in GGUF as its file.

Finding a cached conversion must be quick, so the graph libraries are imported only to convert.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NamedTuple

from genloop_models import files
from genloop_models.capabilities import Capabilities
from genloop_models.checkpoint.gguf.parts import find_parts
from genloop_models.checkpoint.safetensors import INDEX, shard_names
from genloop_models.convert import staging
from genloop_models.convert.default import default_precision
from genloop_models.convert.job import (
    AS_STORED,
    NOTE,
    ConversionJob,
    PrecisionOrStored,
    Progress,
    check_supported,
    is_export,
)
from genloop_models.convert.quantize.grid import is_made_for_int4
from genloop_models.convert.recipe import Recipe, known_precision
from genloop_models.errors import ModelError
from genloop_models.package.adapter import FILES as ADAPTER_FILES
from genloop_models.package.adapter import Adapter
from genloop_models.store.conversions import CachedConversion, Origin
from genloop_models.store.fingerprints import code_fingerprint, digest, file_fingerprint

__all__ = [
    "AS_STORED",
    "Progress",
    "check_supported",
    "choose_precision",
    "convert",
    "converted",
    "converter_id",
    "has_sources",
    "has_this_version",
    "is_current",
    "known_precision",
    "note_on",
    "only_graphs",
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
    asked: str | None,
    target: Capabilities,
    memory: int | None,
    adapter: Adapter | None = None,
) -> PrecisionDecision:
    """Return the precision that is asked for, or else the best for a device of `memory` bytes."""
    if not asked and checkpoint.is_file():
        return PrecisionDecision(AS_STORED)
    if not asked:
        config = files.read_json(checkpoint, "config.json")
        usual = default_precision(config, target, memory)
        # Merging an adapter moves quantisation-aware weights off their int4 grid.
        is_on_grid = not adapter and is_made_for_int4(checkpoint, config)
        return PrecisionDecision("int4") if is_on_grid else PrecisionDecision(*usual)
    return PrecisionDecision(known_precision(asked))


def convert(
    checkpoint: Path,
    output: Path,
    precision: PrecisionOrStored,
    target: Capabilities,
    progress: Progress | None = None,
    adapter: Adapter | None = None,
    memory: int | None = None,
) -> Path:
    """Write a package to `output`, a new or empty folder. A failure leaves `output` as it was."""
    job = ConversionJob(checkpoint, precision, target, adapter, memory)
    with staging.explained_write_errors(output):
        staging.require_vacant(output.resolve())
        _write(job, progress, output.resolve())
    return output


def converted(
    checkpoint: Path,
    precision: PrecisionOrStored,
    target: Capabilities,
    progress: Progress | None = None,
    adapter: Adapter | None = None,
    memory: int | None = None,
) -> Path:
    """Return the folder of the checkpoint's package in the cache, converting it on first use."""
    job = ConversionJob(checkpoint, precision, target, adapter, memory)
    fingerprint = _fingerprint(checkpoint, adapter)
    sources = [_location(checkpoint), *([adapter.folder.resolve()] if adapter else [])]
    conversion = CachedConversion.named(precision, digest(*sources, job.recipe)[:_DIGEST_LENGTH])
    origin = Origin(
        checkpoint=str(_real_path(checkpoint)),
        adapter=adapter.name if adapter else None,
        provider=target.name,
        fingerprint=fingerprint,
        converter=_current_converter(),
    )

    def is_same(other: Origin, package: Path) -> bool:
        return has_this_version(other) and job.would_write(package)

    with staging.explained_write_errors(conversion.folder):
        if folder := _graphs_folder.get():
            if found := conversion.find(origin, is_same):
                return found
            if job.start(folder):
                return folder
        return conversion.find_or_write(origin, partial(_write, job, progress), is_same)


@contextmanager
def only_graphs(folder: Path) -> Iterator[None]:
    """Within this block, `converted` writes any new package to `folder`, without its weights."""
    token = _graphs_folder.set(folder)
    try:
        yield
    finally:
        _graphs_folder.reset(token)


def note_on(package: Path) -> str:
    """Return the converter's note on GGUF weights whose quantisation it could not keep, if any."""
    return str(files.read_json(package, "config.json").get(NOTE, ""))


def has_sources(checkpoint: Path) -> bool:
    """Return whether all the files that a conversion of this checkpoint reads exist."""
    try:
        return bool(source_files(checkpoint))
    except (ModelError, OSError):
        return False


def is_current(origin: Origin) -> bool:
    """Return whether a cached conversion's source files and converter version are unchanged.

    False means that the next load would convert again. An adapter on the Hub is not checked.
    """
    expected = _fingerprint(Path(origin.checkpoint), None)
    if (adapter := Path(origin.adapter or "")).is_absolute():
        expected += _adapter_fingerprint(adapter)
    return origin.fingerprint.startswith(expected) and has_this_version(origin)


def has_this_version(origin: Origin) -> bool:
    """Return whether a conversion was made under the current CONVERTER_VERSION."""
    version = origin.converter.rpartition(":")[0] or "1"  # Release 0.2 recorded only a digest.
    return version == CONVERTER_VERSION


def converter_id(target: Capabilities, origin: Origin | None = None) -> str:
    """Return an id of the converter that made `origin`, or else of the running converter.

    Where two ids are equal, a given checkpoint and precision convert to identical bytes.
    """
    converter = origin.converter if origin else _current_converter()
    return digest(converter, Recipe.choose("int4", target))[:_DIGEST_LENGTH]


def _write(job: ConversionJob, progress: Progress | None, output: Path) -> None:
    """Run the conversion in a scratch folder, which becomes `output` once it is complete."""
    fingerprint = _fingerprint(job.checkpoint, job.adapter)
    with staging.staged_folder(output) as scratch:
        job.write(scratch, progress or (lambda done, total: None))
        if _fingerprint(job.checkpoint, job.adapter) != fingerprint:
            raise ModelError(f"{job.checkpoint} changed while it was being converted. Try again.")


def source_files(checkpoint: Path) -> dict[str, Path]:
    """Return the real path of each file that a conversion depends on, by its name."""
    if checkpoint.is_file():
        return {path.name: path.resolve() for kind in find_parts(checkpoint) for path in kind}
    files.package_file(checkpoint, "config.json")
    names = staging.companion_files(checkpoint)
    if is_export(checkpoint):
        names += sorted(p.name for p in checkpoint.iterdir() if p.is_file() and p.suffix != ".md")
    else:
        names += shard_names(checkpoint)
    names += [INDEX] if files.has_file(checkpoint, INDEX) else []
    unused = staging.OLDER_VOCABULARIES if "tokenizer.json" in names else ()
    return {name: files.package_file(checkpoint, name) for name in names if name not in unused}


def _real_path(checkpoint: Path) -> Path:
    """Return a checkpoint's path with symlinks resolved, except for a GGUF file's own name.

    That name is kept because the model's other shards and its mmproj file are found by it.
    """
    is_file = checkpoint.is_file()
    return checkpoint.parent.resolve() / checkpoint.name if is_file else checkpoint.resolve()


def _location(checkpoint: Path) -> object:
    """Return the path or paths that identify a checkpoint, for naming its conversion's folder.

    A Hub snapshot is identified by the blobs that its files link to, so commits with the same files
    share a conversion.
    """
    folder = checkpoint.resolve()
    paths = source_files(checkpoint).values()
    if checkpoint.is_file():
        return next(iter(paths))
    return folder if any(path.is_relative_to(folder) for path in paths) else sorted(paths)


def _fingerprint(checkpoint: Path, adapter: Adapter | None) -> str:
    """Return a hash of the names, sizes and times of the checkpoint's and the adapter's files.

    Hashing the weights themselves would take minutes.
    """
    own = _files_fingerprint(source_files(checkpoint))
    return own + _adapter_fingerprint(adapter.folder) if adapter else own


def _adapter_fingerprint(folder: Path) -> str:
    names = (name for name in ADAPTER_FILES if files.has_file(folder, name))
    return _files_fingerprint({name: files.package_file(folder, name) for name in names})


def _files_fingerprint(paths: dict[str, Path]) -> str:
    """Return a short hash of the files' names, sizes and times, as a conversion records it.

    The files' folders and inodes are left out of the hash.
    """
    return file_fingerprint(paths, inodes=False)[:_DIGEST_LENGTH]


def _current_converter() -> str:
    return f"{CONVERTER_VERSION}:{code_fingerprint()}"
