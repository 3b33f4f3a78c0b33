"""Fetching from the Hugging Face Hub only the files that a model needs."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from genloop_models.errors import GenloopError, ModelError
from genloop_models.files import atomic_path, cache_dir

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)(?:@(\w[\w./-]*))?", re.ASCII)

# Downloads the named files, and returns the folder that they are in.
Download = Callable[[list[str]], Path]
# Is given all of the repository's file names, and downloads the ones that it needs.
Chooser = Callable[[list[str], Download], None]


def fetch(hub_id: str, purpose: str, choose: Chooser) -> tuple[Path, list[str]]:
    """The folder of `owner/name[/folder][@revision]`, and the files there that were chosen.

    `purpose` stands for whatever `choose` decides by, such as the precision. The choice is
    remembered under it, so the next call with the same purpose makes no network request.
    """
    match = HUB_ID.fullmatch(hub_id)
    assert match
    repository, prefix, revision = match[1], match[2].lstrip("/"), match[3] or "main"
    places = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT")]
    key = hashlib.sha256(repr((hub_id, purpose, places)).encode()).hexdigest()[:32]
    record = cache_dir() / "hub" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        folder, prefix_then, names = json.loads(record.read_text("utf-8"))
        if _is_current(Path(folder), revision, [f"{prefix_then}{name}" for name in names]):
            return Path(folder, prefix_then), names

    with _explained(hub_id):
        everything, offline = _list(repository, revision)
        prefix = _package_prefix(hub_id, everything, prefix)
        chosen: set[str] = set()
        snapshot = Path()

        def download(wanted: list[str]) -> Path:
            from huggingface_hub import hf_hub_download

            nonlocal snapshot
            for name in (name for name in wanted if name not in chosen):
                # The first file fixes the commit, in case the branch moves during the download.
                commit = snapshot.name or revision
                path = hf_hub_download(
                    repository, prefix + name, revision=commit, local_files_only=offline
                )
                snapshot = Path(path).parents[(prefix + name).count("/")]
                chosen.add(name)
            return snapshot / prefix

        choose(
            [name.removeprefix(prefix) for name in everything if name.startswith(prefix)], download
        )
    if not offline:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(record) as scratch:
                scratch.write_text(json.dumps([str(snapshot), prefix, sorted(chosen)]), "utf-8")
    return snapshot / prefix, sorted(chosen)


def _is_current(snapshot: Path, revision: str, names: list[str]) -> bool:
    """Whether the revision still means this snapshot, and the snapshot still has these files.

    huggingface_hub could tell, but importing it takes longer than loading a small model.
    """
    reference = snapshot.parent.parent / "refs" / revision
    commit = reference.read_text("utf-8").strip() if reference.exists() else revision
    return commit == snapshot.name and all((snapshot / name).exists() for name in names)


def _list(repository: str, revision: str) -> tuple[list[str], bool]:
    """The repository's file names, and whether the Hub is out of reach.

    If it is, the names are those of the files that have been downloaded already.
    """
    from huggingface_hub import HfApi, errors, snapshot_download

    try:
        return HfApi().list_repo_files(repository, revision=revision), False
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as failure:
        try:
            # Asking for no file accepts a snapshot that holds only some of the repository.
            folder = snapshot_download(
                repository, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        except errors.LocalEntryNotFoundError:
            raise failure from None
        snapshot = Path(folder)
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return [path.relative_to(snapshot).as_posix() for path in files], True


def _package_prefix(hub_id: str, files: list[str], folder: str) -> str:
    """The package's folder within the repository, as a prefix of its files' names.

    Repositories for onnxruntime-genai often hold several packages, one in each folder.
    """
    prefix = f"{folder}/" if folder else ""
    inside = [name for name in files if name.startswith(prefix)]
    nested = [
        n.removesuffix("genai_config.json") for n in inside if n.endswith("genai_config.json")
    ]
    at_top = (name.removeprefix(prefix).removeprefix("onnx/") for name in inside)
    has_model = any("/" not in n and n.endswith((".onnx", ".safetensors")) for n in at_top)
    if has_model or not nested or prefix in nested:
        return prefix
    if len(nested) == 1:
        return nested[0]
    choices = ", ".join(name.removeprefix(prefix).rstrip("/") for name in nested)
    raise ModelError(f"{hub_id} holds several packages. Add one to the id, after a '/': {choices}.")


@contextmanager
def _explained(hub_id: str) -> Iterator[None]:
    """Turn a failed download into a ModelError that says what to do."""
    from huggingface_hub import errors

    try:
        yield
    except GenloopError:
        raise
    except errors.GatedRepoError:
        raise ModelError(
            f"{hub_id} is gated. Accept its licence on its page at https://huggingface.co, then "
            "run `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise ModelError(
            f"{hub_id} is not a folder here, and was not found on the Hugging Face Hub. Check the "
            "spelling; for a private model, run `hf auth login`."
        ) from None
    except errors.HfHubHTTPError as cause:
        raise ModelError(
            f"{hub_id} is not a folder here, and the Hugging Face Hub refused it with status "
            f"{cause.response.status_code}. Check the id and your access to it, or try later."
        ) from cause
    except Exception as cause:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "the disk is full. Free some space, or point HF_HOME at another disk"
        elif isinstance(cause, PermissionError):
            advice = f"{cause}. Point HF_HOME at a folder that you can write to"
        else:
            advice = (
                f"the Hugging Face Hub cannot be reached ({type(cause).__name__}: {cause}). Check "
                "the network and HF_HUB_OFFLINE, or give a local folder"
            )
        raise ModelError(
            f"{hub_id} is not a folder here, and could not be downloaded: {advice}."
        ) from cause
