"""Finds the files that make up a GGUF model.

A model has one or more shards, and may have an "mmproj" file with its vision and audio encoders. A
single path identifies the model: the first shard, or the model's ollama manifest.
"""

# The `gguf` library is not imported here, so that loading an already converted model stays quick.
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from genloop_models.errors import ModelError
from genloop_models.files import hub_snapshot_of, read_json
from genloop_models.package.section import Section

MAGIC = b"GGUF"
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.I | re.S)

_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MANIFEST_DEPTH = 3  # Between `manifests` and a tag lie a host, a namespace and a model.
# In order of preference. The encoders compute in float16 at most.
_ENCODER_TYPES = "F16", "BF16", "F32"


class GgufFiles(NamedTuple):
    """The files of one GGUF model."""

    shards: list[Path]
    mmproj_files: list[Path]  # Files that may hold its encoders, the likeliest first.


def is_gguf_name(name: str) -> bool:
    # On foreign file systems, macOS keeps a file's attributes beside it, as "._NAME".
    return name.lower().endswith(".gguf") and not name.rpartition("/")[2].startswith("._")


def is_gguf(path: Path) -> bool:
    """Return whether `path` is a GGUF file or an ollama manifest.

    A GGUF file is recognised by its suffix or by its first bytes.
    """
    if is_gguf_name(path.name) or is_ollama_manifest(path):
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def find_gguf_files(path: Path) -> GgufFiles:
    """Return all the files of a GGUF model, given any of its shards or its ollama manifest."""
    if is_ollama_manifest(path):
        if not (shards := ollama_blobs(path, "model")):
            raise ModelError(
                f"ollama's {path} lists no GGUF file. It may be a cloud model, or one for MLX."
            )
        return GgufFiles(shards, ollama_blobs(path, "projector"))
    shards = [path.with_name(name) for name in shard_names(path.name)]
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise ModelError(f"{missing[0]} is missing. Download every shard of the model.")
    # A repository may keep a quantisation in a folder of its own, and the mmproj at its top.
    folder = path.parent
    for place in filter(None, (folder, hub_snapshot_of(folder))):
        names = (file.name for file in place.iterdir() if file.is_file() and file not in shards)
        if encoders := mmproj_names(names, path.name):
            return GgufFiles(shards, [place / name for name in encoders])
    return GgufFiles(shards, [])


def shard_names(name: str) -> list[str]:
    """Return the file names of all of a model's shards, given the name of any one."""
    if not (match := SHARD.fullmatch(name)):
        return [name]
    numbers = range(1, max(int(match[3]), 1) + 1)
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in numbers]


def mmproj_names(names: Iterable[str], model_name: str) -> list[str]:
    """Return the names of the mmproj (vision and audio encoder) files among `names`.

    They are sorted by similarity to `model_name`, the model's own file name, best match first.
    """

    def rank(name: str) -> tuple[object, ...]:
        own = name_words(name)
        named = (word for word in own if word not in ("MMPROJ", "MODEL", *_ENCODER_TYPES))
        words = name_words(model_name)
        likeness = sum(1 if w in words else -1 for w in named if not _is_quantisation_type(w))
        return -likeness, *(kind not in own for kind in _ENCODER_TYPES), name

    return sorted((name for name in names if is_gguf_name(name) and is_mmproj_name(name)), key=rank)


def is_mmproj_name(name: str) -> bool:
    return "mmproj" in name.rpartition("/")[2].lower()


def name_words(name: str) -> list[str]:
    """Split a file name into upper-case words.

    Underscores do not split, so a quantisation type such as Q4_K_M stays one word.
    """
    return re.split(r"[-./ ]", name.upper().removesuffix(".GGUF"))


def ollama_blobs(manifest: Path, kind: str) -> list[Path]:
    """Return the paths of the blobs of one `kind` that an ollama manifest lists.

    `kind` is "model", "projector" (the vision and audio encoders) or "draft" (a draft model).
    """
    blobs, found = manifest.parents[_MANIFEST_DEPTH + 1] / "blobs", []
    for layer in Section(read_json(manifest.parent, manifest.name), manifest).sections("layers"):
        if layer.get("mediaType", str) == f"application/vnd.ollama.image.{kind}":
            if not (digest := _DIGEST.fullmatch(layer.value("digest", str))):
                raise layer.error("digest", "a SHA-256 digest")
            found.append(blobs / f"sha256-{digest[1]}")
            if not found[-1].is_file():
                raise ModelError(f"{found[-1]} is missing. Run `ollama pull` for the model again.")
    if kind == "model" and b"image.adapter" in manifest.read_bytes():
        raise ModelError(f"ollama's {manifest} has an adapter, which genloop cannot merge in GGUF.")
    return found


def _is_quantisation_type(word: str) -> bool:
    return bool(re.fullmatch(r"I?Q\d\w*", word))


def is_ollama_manifest(path: Path) -> bool:
    """Return whether `path` is an ollama model manifest, judging only by the path."""
    parents = path.parents
    is_placed = len(parents) > _MANIFEST_DEPTH + 1 and parents[_MANIFEST_DEPTH].name == "manifests"
    return is_placed and not is_gguf_name(path.name)
