"""Helpers that write a converted model's folder atomically."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from genloop_models import files
from genloop_models.errors import ArgumentError, GenloopError, format_bytes
from genloop_models.package.adapter import TEMPLATE_FILES

_COMPANION_FILES = (
    "added_tokens.json",
    *TEMPLATE_FILES,
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
# Other forms of the vocabulary. transformers may download them later. genloop reads none of them.
LEGACY_VOCAB_FILES = ("added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json")
_OTHER_FOLDER_HINT = "choose another folder (GENLOOP_CACHE moves the cache)"


def companion_files(checkpoint: Path) -> list[str]:
    """List the checkpoint's configuration and tokenizer files that a conversion copies."""
    return [name for name in _COMPANION_FILES if files.has_file(checkpoint, name)]


def copy_files(source: Path, names: Iterable[str], destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(files.resolve_package_file(source, name), destination / name)


def require_space(folder: Path, nbytes: int) -> None:
    """Raise GenloopError if the disk that holds `folder` has less than `nbytes` free."""
    free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise GenloopError(
            f"The disk is too full: the converted model needs {format_bytes(nbytes)}, and "
            f"{format_bytes(free)} is free at {folder.parent.parent}. Free some space, use a "
            f"smaller precision, or {_OTHER_FOLDER_HINT}."
        )


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn any OSError in the `with` block into a GenloopError that suggests a remedy.

    The message says that the converted model could not be written to `folder`.
    """
    try:
        yield
    except OSError as cause:
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise GenloopError(
                f"The disk is full, so the converted model could not be written to {folder}. "
                f"Free some space, use a smaller precision, or {_OTHER_FOLDER_HINT}."
            ) from None
        raise GenloopError(
            f"The converted model could not be written to {folder}: {cause}. Correct that, or "
            f"{_OTHER_FOLDER_HINT}."
        ) from None


def require_vacant(output: Path) -> None:
    """Raise ArgumentError unless `output` is absent, or an empty folder that can be replaced."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ArgumentError(f"{output} exists and is not an empty folder. Name a new one.")
    if os.path.ismount(output) or output == Path.cwd().resolve():
        raise ArgumentError(
            f"{output} is a mount point or the current folder, which cannot be replaced in one "
            "step. Name a new folder inside it."
        )


@contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """Yield a scratch folder that is renamed to `output` if the `with` block succeeds."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with files.scratch_folder(output) as package:
        yield package
        try:
            files.publish_folder(package, output)
        except OSError:
            require_vacant(output)  # Another conversion may have finished first.
            raise
