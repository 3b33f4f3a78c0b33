"""Finds a GGUF model in a folder, in a Hub repository or in ollama's store."""

import os
import re
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path

from genloop_models.checkpoint.gguf import parts
from genloop_models.errors import ModelError
from genloop_models.package.adapter import CONFIG as ADAPTER_CONFIG
from genloop_models.package.variants import has_checkpoint
from genloop_models.source import hub

OLLAMA_PREFIX = "ollama:"

_TAG = re.compile(r"[^@]*(?::([\w.-]+)|/([\w.-]+\.gguf))(?:@.*)?", re.I)
# Q4_K_M is the default of llama.cpp and ollama. Q4_0 is the only one that Google publishes.
_DEFAULT_QUANTISATIONS = "Q4_K_M", "Q4_0"
_DRAFTER_WORDS = {"MTP", "ASSISTANT", "DRAFT"}
_OLLAMA_NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_OLLAMA_DEFAULTS = "registry.ollama.ai", "library"
_OLLAMA_SERVICES = "/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models"


def tag_of(hub_id: str) -> str | None:
    """Return the part of a Hub id that selects a GGUF file.

    That part is a quantisation, as in `owner/name:Q4_K_M`, or a file name, as in
    `owner/name/model.gguf`. Returns None if the id has neither.
    """
    match = _TAG.fullmatch(hub_id)
    return match and (match[1] or match[2])


def should_load_gguf(files: Collection[str], tag: str | None) -> bool:
    """Return whether to load a GGUF model from among `files`.

    `tag` is the quantisation or GGUF file name that the user asked for, such as Q4_K_M. A tag
    always means GGUF. Without one, GGUF is loaded only if `files` has no model in another format.
    """
    has_other = any(name.endswith((".onnx", ADAPTER_CONFIG)) for name in files)
    return bool(tag) or (
        any(map(parts.is_gguf_name, files)) and not has_other and not has_checkpoint(files)
    )


def choose(
    source: object, files: Collection[str], tag: str | None, is_drafter: bool = False
) -> str:
    """Pick the GGUF file to load from among `files`.

    `source` is the folder or Hub id that has the files. `tag` is the requested quantisation or file
    name. Without a tag, a common quantisation such as Q4_K_M is preferred. Set `is_drafter` to look
    for a draft model instead of the main model.

    For a sharded model, the result is the first shard's name.
    """
    names = {parts.shard_names(name)[0] for name in files if parts.is_gguf_name(name)}
    models = sorted(n for n in names if not parts.is_mmproj_name(n) and not _is_imatrix(n))
    if not models:
        raise ModelError(f"{source} has no model in GGUF{', only an mmproj' if names else ''}.")
    if tag and (named := [name for name in models if tag in (name, name.rpartition("/")[2])]):
        return named[0]
    drafters = [name for name in models if _DRAFTER_WORDS & set(parts.name_words(name))]
    models = [name for name in models if (name in drafters) == is_drafter] or models
    if not tag and len(models) == 1:
        return models[0]
    # A repository has one model in several quantisations. A folder of the user's may have any.
    is_one_model = hub.HUB_ID.fullmatch(str(source)) or len(set(map(_model_name, models))) == 1
    usual = [*_DEFAULT_QUANTISATIONS, *["Q8_0"] * is_drafter] if is_one_model else []
    for wanted in [tag] if tag else usual:
        if found := _filter_by_tag(models, wanted):
            if len(found) == 1:
                return found[0]
            raise ModelError(f"{source} has several {wanted} files. Name one: {', '.join(found)}.")
    wrong = f"no {tag} file" if tag else "several GGUF files"
    raise ModelError(
        f"{source} has {wrong}. Give one's path, or for a Hub id its quantisation after a colon, "
        f"as in owner/name:Q8_0. Its files are {', '.join(models)}."
    )


def download(name: str, repo_files: Collection[str], fetch: hub.Downloader) -> None:
    """Download all the shards of the GGUF model file `name`.

    For Gemma 4, this also downloads the mmproj file, which holds the image and audio encoders.
    """
    shards = parts.shard_names(name)
    from genloop_models.checkpoint.gguf.header import read_architecture

    places = {"", name.rpartition("/")[0]}
    beside = (file for file in repo_files if file.rpartition("/")[0] in places)
    encoder = parts.mmproj_names(beside, name)[:1]
    # If the name says Gemma 4, ask for the mmproj at once, so that one total size is announced.
    folder = fetch([*shards, *(encoder if re.search(r"gemma.?4", name, re.I) else ())])
    if read_architecture(folder / name) == "gemma4":
        fetch(encoder)


def ollama_manifest(source: str) -> Path:
    """Return the manifest of `ollama:[[host/]namespace/]model[:tag]` in ollama's store."""
    if not (match := _OLLAMA_NAME.fullmatch(source.removeprefix(OLLAMA_PREFIX))):
        raise ModelError(f"{source!r:.80} is not an ollama model's name, as ollama:gemma4:e4b is.")
    given = match[1].split("/")
    place = [*_OLLAMA_DEFAULTS[: 3 - len(given)], *given, match[2] or "latest"]
    own = os.environ.get("OLLAMA_MODELS")
    stores = (
        [Path(own)] if own else [Path.home() / ".ollama" / "models", *map(Path, _OLLAMA_SERVICES)]
    )
    held = [path for store in stores for path in _manifests(store)]
    for path in held:  # ollama's names ignore case.
        if [part.lower() for part in path.parts[-4:]] == [part.lower() for part in place]:
            return path
    names = ", ".join(sorted(map(ollama_name, held))[:20])
    raise ModelError(
        f"{source} is not in ollama's store ({', '.join(map(str, stores))}), which has "
        f"{names or 'no model that can be read'}. Run `ollama pull` for it, or set OLLAMA_MODELS "
        "to the store's folder."
    )


def ollama_name(manifest: Path) -> str:
    """Return the model name, such as `ollama:gemma3:4b`, for the path of an ollama manifest."""
    *place, tag = manifest.parts[-4:]
    name = "/".join(place).removeprefix(f"{_OLLAMA_DEFAULTS[0]}/").removeprefix("library/")
    return f"{OLLAMA_PREFIX}{name}:{tag}"


def _manifests(store: Path) -> list[Path]:
    try:
        return [path for path in store.absolute().glob("manifests/*/*/*/*") if path.is_file()]
    except OSError:  # The service's store may be closed to other users.
        return []


def _model_name(name: str) -> tuple[str, ...]:
    """Return the words of a GGUF file's name that come before its quantisation.

    For example, "gemma-4-Q4_K_M.gguf" gives ("GEMMA", "4").
    """
    own = parts.name_words(name.rpartition("/")[2])
    return tuple(takewhile(lambda word: not re.fullmatch(r"UD|I?Q\d\w*|B?F\d\d", word), own))


def _is_imatrix(name: str) -> bool:
    """Return whether this GGUF file name denotes an importance matrix instead of a model.

    An importance matrix holds the statistics that guided quantisation.
    """
    return bool(re.search(r"(^|/)imatrix|imatrix\.gguf$", name, re.I))


def _filter_by_tag(names: list[str], tag: str) -> list[str]:
    """Return the file names that contain `tag`, a quantisation such as Q4_K_M.

    If both model-Q4_K_M.gguf and its variant model-UD-Q4_K_M.gguf match, the "UD" one is left out.
    """
    pattern = re.compile(rf"(?:^|[-._/]){re.escape(tag)}(?:[-./]|_[a-z]{2})", re.I)
    found = [name for name in names if pattern.search(name)]
    plain = [name for name in found if "UD" not in parts.name_words(name)]
    return plain or found
