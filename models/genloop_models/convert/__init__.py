"""Converting safetensors checkpoints and GGUF files to ONNX packages, without PyTorch.

A checkpoint is given as its folder, and a model in GGUF as its file.

Finding a cached conversion must be quick, so the graph libraries are imported only to convert.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, Literal

from genloop_models import families, files
from genloop_models.capabilities import Capabilities, Precision
from genloop_models.checkpoint.gguf.parts import find_parts
from genloop_models.convert import oga_builder, staging
from genloop_models.convert.checkpoint import INDEX, shard_names
from genloop_models.convert.compressed import CompressedCheckpoint
from genloop_models.convert.default import default_precision
from genloop_models.convert.grid import is_made_for_int4
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.families.assistant import describe_assistant
from genloop_models.package.adapter import FILES as ADAPTER_FILES
from genloop_models.package.adapter import Adapter
from genloop_models.package.assistant import EXPORTED_GRAPH, is_assistant
from genloop_models.package.variants import PRECISIONS, has_checkpoint
from genloop_models.store.shelves import Origin, Shelf

__all__ = [
    "AS_STORED",
    "Progress",
    "check_supported",
    "choose_precision",
    "convert",
    "converted",
    "converter_id",
    "has_sources",
    "is_current",
    "note_on",
    "source_files",
]

Progress = Callable[[int, int], None]  # Bytes done, and bytes in all.

AS_STORED: Final = "gguf"  # In place of a precision: a GGUF file's own weights.
NOTE = "genloop_note"  # The key of `note_on` in a package's config.json.
Choice = Precision | Literal["gguf"]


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
) -> tuple[Choice, str]:
    """The precision that is asked for, or else the best for a device with `memory` bytes.

    The reason comes with it, if that is not the provider's usual one.
    """
    if not asked and checkpoint.is_file():
        return AS_STORED, ""
    if not asked:
        config = files.read_json(checkpoint, "config.json")
        usual = default_precision(config, target, memory)
        # An adapter moves the weights off any grid that they have.
        return ("int4", "") if not adapter and is_made_for_int4(checkpoint, config) else usual
    for known in PRECISIONS:
        if known == asked:
            return known, ""
    raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {asked!r}.")


def convert(
    checkpoint: Path,
    output: Path,
    precision: Choice,
    target: Capabilities,
    progress: Progress | None = None,
    adapter: Adapter | None = None,
    memory: int | None = None,
) -> Path:
    """Write a package to `output`, a new or empty folder. A failure leaves it as it was."""
    write = _writer(checkpoint, precision, target, progress, adapter, memory)
    with staging.explained_write_errors(output):
        staging.require_vacant(output.resolve())
        write(output.resolve())
    return output


def converted(
    checkpoint: Path,
    precision: Choice,
    target: Capabilities,
    progress: Progress | None = None,
    adapter: Adapter | None = None,
    memory: int | None = None,
) -> Path:
    """The checkpoint's package in the cache, which is made on first use."""
    recipe = _recipe(precision, target)
    write = _writer(checkpoint, precision, target, progress, adapter, memory)
    fingerprint = _fingerprint(checkpoint, adapter)
    sources = [_location(checkpoint), *([adapter.folder.resolve()] if adapter else [])]
    shelf = Shelf.named(precision, _digest(*sources, recipe))
    origin = Origin(
        checkpoint=str(_real_path(checkpoint)),
        adapter=adapter.name if adapter else None,
        provider=target.name,
        fingerprint=fingerprint,
        converter=_converter_version(),
    )
    with staging.explained_write_errors(shelf.folder):
        return shelf.package(origin, write)


def note_on(package: Path) -> str:
    """What the user should know of the weights that a conversion could not keep, if anything."""
    return str(files.read_json(package, "config.json").get(NOTE, ""))


def has_sources(checkpoint: Path) -> bool:
    """Whether all the files that a conversion reads are there."""
    try:
        return bool(source_files(checkpoint))
    except (ModelError, OSError):
        return False


def is_current(origin: Origin) -> bool:
    """Whether a load would still use a conversion. An adapter on the Hub is not looked at."""
    expected = _fingerprint(Path(origin.checkpoint), None)
    if (adapter := Path(origin.adapter or "")).is_absolute():
        expected += _adapter_fingerprint(adapter)
    return origin.fingerprint.startswith(expected) and origin.converter == _converter_version()


def converter_id(target: Capabilities) -> str:
    """Where two ids are equal, a given checkpoint and precision convert to identical bytes."""
    return _digest(_converter_version(), Recipe.choose("int4", target))


def _recipe(precision: Choice, target: Capabilities) -> Recipe:
    return Recipe.choose("int4" if precision == AS_STORED else precision, target)


def _writer(
    checkpoint: Path,
    precision: Choice,
    target: Capabilities,
    progress: Progress | None,
    adapter: Adapter | None,
    memory: int | None,
) -> Callable[[Path], None]:
    """A function that converts into a folder, which appears only once it is whole."""
    recipe, report = _recipe(precision, target), progress or (lambda done, total: None)

    def write(output: Path) -> None:
        fingerprint = _fingerprint(checkpoint, adapter)
        with staging.staged_folder(output) as scratch:
            if checkpoint.is_file():
                from genloop_models.convert.gguf_import import write_import

                asked = None if precision == AS_STORED else precision
                write_import(checkpoint, scratch, asked, target, memory, report)
            else:
                _convert(checkpoint, scratch, recipe, report, adapter)
            if _fingerprint(checkpoint, adapter) != fingerprint:
                raise ModelError(f"{checkpoint} changed while it was being converted. Try again.")

    return write


def _convert(
    folder: Path, output: Path, recipe: Recipe, progress: Progress, adapter: Adapter | None
) -> None:
    config = files.read_json(folder, "config.json")
    check_supported(config)
    if adapter and config["model_type"] not in families.FAMILIES:
        raise ModelError(
            f"genloop cannot merge an adapter into a model of type {config['model_type']!r}. Merge "
            "it with PEFT's merge_and_unload, and give the result."
        )
    if is_assistant(config):
        from genloop_models.convert.assistant import write_assistant
        from genloop_models.convert.exported_weights import ExportedWeights

        exported = ExportedWeights(folder, EXPORTED_GRAPH) if _is_export(folder) else None
        write_assistant(folder, exported or CompressedCheckpoint(folder), output, recipe, progress)
    elif config["model_type"] in families.FAMILIES:
        from genloop_models.convert.package import write_package

        write_package(folder, CompressedCheckpoint(folder), output, recipe, progress, adapter)
    else:
        oga_builder.write_package(folder, output, recipe)


def _is_export(source: Path) -> bool:
    """Whether the weights are in a graph, as those of an assistant that mobius exported are."""
    is_checkpoint = has_checkpoint([path.name for path in source.iterdir()])
    return not is_checkpoint and files.has_file(source, EXPORTED_GRAPH)


def source_files(checkpoint: Path) -> dict[str, Path]:
    """The real path of each file that a conversion depends on, by its name."""
    if checkpoint.is_file():
        return {path.name: path.resolve() for kind in find_parts(checkpoint) for path in kind}
    files.package_file(checkpoint, "config.json")
    names = staging.companion_files(checkpoint)
    if _is_export(checkpoint):
        names += sorted(p.name for p in checkpoint.iterdir() if p.is_file() and p.suffix != ".md")
    else:
        names += shard_names(checkpoint)
    names += [INDEX] if files.has_file(checkpoint, INDEX) else []
    unused = staging.OLDER_VOCABULARIES if "tokenizer.json" in names else ()
    return {name: files.package_file(checkpoint, name) for name in names if name not in unused}


def _real_path(checkpoint: Path) -> Path:
    """A file keeps its own name, by which its shards and its mmproj are found."""
    is_file = checkpoint.is_file()
    return checkpoint.parent.resolve() / checkpoint.name if is_file else checkpoint.resolve()


def _location(checkpoint: Path) -> object:
    """What a checkpoint is known by. Commits on the Hub that share its files count as one."""
    folder = checkpoint.resolve()
    paths = source_files(checkpoint).values()
    if checkpoint.is_file():
        return next(iter(paths))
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
    """A hash of the converter's source. Unlike a version number, nobody can forget to change it."""
    folders = (Path(__file__).parent, Path(families.__file__).parent)
    sources = sorted(path for folder in folders for path in folder.glob("*.py"))
    sources += sorted((folders[0].parent / "checkpoint").rglob("*.py"))
    shared = [
        "graph/offsets.py",
        "graph/builder.py",
        "graph/feedforward.py",
        "graph/gates.py",
        "package/section.py",
    ]
    shared += ["media/audio.py", "media/images.py", "package/adapter.py", "package/media.py"]
    sources += [folders[0].parent / name for name in shared]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
