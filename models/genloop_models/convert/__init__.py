"""Converting safetensors checkpoints to ONNX packages, without PyTorch.

Finding a cached conversion must be quick, so the graph libraries are imported only to convert.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genloop_models import families, files
from genloop_models.capabilities import Capabilities, Precision
from genloop_models.convert import oga_builder, staging
from genloop_models.convert.checkpoint import INDEX, Checkpoint, shard_names
from genloop_models.convert.default import Chosen, default_precision
from genloop_models.convert.grid import is_made_for_int4
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.families.assistant import describe_assistant
from genloop_models.package.adapter import FILES as ADAPTER_FILES
from genloop_models.package.adapter import Adapter
from genloop_models.package.assistant import EXPORTED_GRAPH, is_assistant
from genloop_models.package.variants import PRECISIONS, has_checkpoint
from genloop_models.store.shelves import Origin, Shelf

if TYPE_CHECKING:
    from genloop_models.convert.weights import WeightFile

__all__ = [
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
    "only_graphs",
    "source_files",
]

Progress = Callable[[int, int], None]  # Bytes done, and bytes in all.

_graphs_folder: ContextVar[Path | None] = ContextVar("graphs_folder", default=None)


def check_supported(config: dict[str, Any]) -> None:
    """Refuse a model that cannot be converted, given only its `config.json`."""
    model_type = config.get("model_type")
    if is_assistant(config):
        describe_assistant(config)
    elif not isinstance(model_type, str) or model_type in families.FAMILIES:
        families.describe(config)
    elif not oga_builder.is_installed():
        raise ModelError(
            f"genloop cannot convert a model of type {model_type!r}. It converts "
            f"{', '.join(families.FAMILIES)}. For more, install onnxruntime-genai's model builder "
            "(genloop's `builder` extra), or use a ready-made ONNX export."
        )


def choose_precision(
    checkpoint: Path,
    asked: str | None,
    target: Capabilities,
    memory: int | None,
    adapter: Adapter | None = None,
) -> Chosen:
    """The precision that is asked for, or else the best for a device with `memory` bytes."""
    if not asked:
        config = files.read_json(checkpoint, "config.json")
        usual = default_precision(config, target, memory)
        # An adapter moves the weights off any grid that they have.
        return Chosen("int4") if not adapter and is_made_for_int4(checkpoint, config) else usual
    return Chosen(known_precision(asked))


def known_precision(asked: str) -> Precision:
    for known in PRECISIONS:
        if known == asked:
            return known
    raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {asked!r}.")


def convert(
    checkpoint: Path,
    output: Path,
    precision: Precision,
    target: Capabilities,
    progress: Progress | None = None,
    adapter: Adapter | None = None,
) -> Path:
    """Write a package to `output`, a new or empty folder. A failure leaves it as it was."""
    recipe = Recipe.choose(precision, target)
    with staging.explained_write_errors(output):
        staging.require_vacant(output.resolve())
        fingerprint = _fingerprint(checkpoint, adapter)
        _convert(checkpoint, output.resolve(), recipe, progress, fingerprint, adapter)
    return output


def converted(
    checkpoint: Path,
    precision: Precision,
    target: Capabilities,
    progress: Progress | None = None,
    adapter: Adapter | None = None,
) -> Path:
    """The checkpoint's package in the cache, which is made on first use."""
    recipe = Recipe.choose(precision, target)
    fingerprint = _fingerprint(checkpoint, adapter)
    sources = [_location(checkpoint), *([adapter.folder.resolve()] if adapter else [])]
    shelf = Shelf.named(precision, _digest(*sources, recipe))
    origin = Origin(
        checkpoint=str(checkpoint.resolve()),
        adapter=adapter.name if adapter else None,
        provider=target.name,
        fingerprint=fingerprint,
        converter=_current_converter(),
    )

    def write(package: Path) -> None:
        _convert(checkpoint, package, recipe, progress, fingerprint, adapter)

    def is_same(other: Origin, package: Path) -> bool:
        return has_this_version(other) and _would_write(package, checkpoint, recipe, adapter)

    with staging.explained_write_errors(shelf.folder):
        if folder := _graphs_folder.get():
            if found := shelf.whole_package(origin, is_same):
                return found
            if _start(checkpoint, folder, recipe, adapter):
                return folder
        return shelf.package(origin, write, is_same)


@contextmanager
def only_graphs(folder: Path) -> Iterator[None]:
    """Within this, `converted` writes a new package to `folder`, and leaves out its weights."""
    token = _graphs_folder.set(folder)
    try:
        yield
    finally:
        _graphs_folder.reset(token)


def has_sources(checkpoint: Path) -> bool:
    """Whether all the files that a conversion reads are there."""
    try:
        return bool(source_files(checkpoint))
    except (ModelError, OSError):
        return False


def is_current(origin: Origin) -> bool:
    """False if a load would surely convert again. An adapter on the Hub is not looked at."""
    expected = _fingerprint(Path(origin.checkpoint), None)
    if (adapter := Path(origin.adapter or "")).is_absolute():
        expected += _adapter_fingerprint(adapter)
    return origin.fingerprint.startswith(expected) and has_this_version(origin)


def converter_id(target: Capabilities, origin: Origin | None = None) -> str:
    """Where two ids are equal, a given checkpoint and precision convert to identical bytes."""
    return _digest(
        origin.converter if origin else _current_converter(), Recipe.choose("int4", target)
    )


def _current_converter() -> str:
    """The `Origin.converter` of what is converted now."""
    return f"{_converter_version()}:{_code_digest()}"


def _convert(
    checkpoint: Path,
    output: Path,
    recipe: Recipe,
    progress: Progress | None,
    fingerprint: str,
    adapter: Adapter | None,
) -> None:
    from genloop_models.convert.graph import WEIGHT_FILE

    with staging.staged_folder(output) as scratch:
        if started := _start(checkpoint, scratch, recipe, adapter):
            weights, source = started
            staging.require_space(scratch, weights.nbytes)
            weights.write(scratch / WEIGHT_FILE, source, progress or (lambda done, total: None))
        else:
            oga_builder.write_package(checkpoint, scratch, recipe)
        if _fingerprint(checkpoint, adapter) != fingerprint:
            raise ModelError(f"{checkpoint} changed while it was being converted. Try again.")


def _start(
    checkpoint: Path, output: Path, recipe: Recipe, adapter: Adapter | None
) -> "tuple[WeightFile, Checkpoint] | None":
    """Write all but the weights. For a model that OGA's builder takes, write nothing."""
    config = files.read_json(checkpoint, "config.json")
    check_supported(config)
    if adapter and config["model_type"] not in families.FAMILIES:
        raise ModelError(
            f"genloop cannot merge an adapter into a model of type {config['model_type']!r}. Merge "
            "it with PEFT's merge_and_unload, and give the result."
        )
    if is_assistant(config):
        from genloop_models.convert.assistant import start_assistant

        return start_assistant(checkpoint, _is_export(checkpoint), output, recipe)
    if config["model_type"] in families.FAMILIES:
        from genloop_models.convert.package import start_package

        return start_package(checkpoint, output, recipe, adapter)
    return None


def _would_write(package: Path, checkpoint: Path, recipe: Recipe, adapter: Adapter | None) -> bool:
    """Whether converting again would give this package. What OGA's builder made is kept."""
    from genloop_models.convert.comparing import is_same_package

    with tempfile.TemporaryDirectory() as scratch:
        started = _start(checkpoint, Path(scratch), recipe, adapter)
        return not started or is_same_package(package, Path(scratch), *started)


def _is_export(source: Path) -> bool:
    """Whether the weights are in a graph, as those of an assistant that mobius exported are."""
    is_checkpoint = has_checkpoint([path.name for path in source.iterdir()])
    return not is_checkpoint and files.has_file(source, EXPORTED_GRAPH)


def source_files(checkpoint: Path) -> dict[str, Path]:
    """The real path of each file that a conversion depends on, by its name."""
    files.package_file(checkpoint, "config.json")
    names = staging.companion_files(checkpoint)
    if _is_export(checkpoint):
        names += sorted(p.name for p in checkpoint.iterdir() if p.is_file() and p.suffix != ".md")
    else:
        names += shard_names(checkpoint)
    names += [INDEX] if files.has_file(checkpoint, INDEX) else []
    unused = staging.OLDER_VOCABULARIES if "tokenizer.json" in names else ()
    return {name: files.package_file(checkpoint, name) for name in names if name not in unused}


def _location(checkpoint: Path) -> object:
    """What a checkpoint is known by. Commits on the Hub that share its files count as one."""
    folder = checkpoint.resolve()
    paths = source_files(checkpoint).values()
    return folder if any(path.is_relative_to(folder) for path in paths) else sorted(paths)


def _fingerprint(checkpoint: Path, adapter: Adapter | None) -> str:
    """Changes whenever a file of the checkpoint does. Hashing the weights would take minutes."""
    own = _digest_of_stats(source_files(checkpoint))
    return own + _adapter_fingerprint(adapter.folder) if adapter else own


def _adapter_fingerprint(folder: Path) -> str:
    names = (name for name in ADAPTER_FILES if files.has_file(folder, name))
    return _digest_of_stats({name: files.package_file(folder, name) for name in names})


def _digest_of_stats(paths: dict[str, Path]) -> str:
    stats = {name: path.stat() for name, path in paths.items()}
    # Copying can preserve the modification time, but not the change time.
    return _digest(*((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()))


def _converter_version() -> str:
    """Raise this for a change that comparing.py can miss, such as one to only a few weights."""
    return "1"


def has_this_version(origin: Origin) -> bool:
    version = origin.converter.rpartition(":")[0] or "1"  # Release 0.2 recorded only a digest.
    return version == _converter_version()


@cache
def _code_digest() -> str:
    """Of all the code that a conversion could run. While it is the same, nothing is compared."""
    sources = sorted(Path(files.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
