"""Lists and downloads a repository's files through the huggingface_hub library.

This module also turns the library's exceptions into ModelErrors.
"""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from genloop_models.errors import GenloopError, ModelError
from genloop_models.files import safe_join
from genloop_models.package.adapter import WEIGHTS as ADAPTER_WEIGHTS
from genloop_models.source import hub_cache

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo
    from huggingface_hub.hf_api import RepoSibling

# How long the Hub may keep silent when asked to list a repository, in seconds.
TIMEOUT, TIMEOUT_IF_DOWNLOADED = 30.0, 10.0
_WEIGHT_SUFFIXES = (".safetensors", ".onnx", ".gguf")
# These are downloaded at once, because they tell which weights are needed and how large those are.
_SETTINGS_SUFFIXES = (".json", ".jinja", ".txt", ".model", ADAPTER_WEIGHTS)
_SMALL_GRAPH_BYTES = 32 << 20


class RepoListing(NamedTuple):
    """The names of a repository's files at one revision."""

    names: list[str]
    revision: str
    is_offline: bool = False  # If so, the names are those of the files that are downloaded.


class CommitDownloader:
    """Downloads files from one commit of a Hub repository.

    File names are relative to `prefix`, the model's subfolder within the repository.
    """

    def __init__(self, repository: str, listing: RepoListing, prefix: str) -> None:
        self._repository, self._listing, self._prefix = repository, listing, prefix
        self._is_pinned = False
        repository_folder = hub_cache.root() / f"models--{repository.replace('/', '--')}"
        self._blobs = repository_folder / "blobs"
        self.snapshot = hub_cache.root() / "no snapshot yet"
        self.downloaded: set[str] = set()
        self.deferred_sizes: dict[str, int] = {}  # Of the files that are not yet downloaded.

    @property
    def folder(self) -> Path:
        return self.snapshot / self._prefix

    @property
    def _revision(self) -> str:
        """Return the branch, tag or commit hash to download the next file from.

        Once one file has been downloaded, this is always that file's commit hash. Otherwise a push
        to the branch during a download could leave a mix of files from two commits.
        """
        return self.snapshot.name if self._is_pinned else self._listing.revision

    def download_small(self, names: list[str]) -> Path:
        """Download the small files among `names`, and return the model's local folder.

        Large files are queued in `deferred_sizes`, for `download_deferred` to fetch later. Files
        already in the local cache are never queued, whatever their size.
        """
        for name in (name for name in names if name not in self.downloaded):
            safe_join(Path(self._repository), name)  # huggingface_hub would use the name as a path.
            is_quick = name.endswith(_SETTINGS_SUFFIXES) or self._is_cached(name)
            size = 0 if is_quick else self._size(name)
            if is_quick or (name.endswith(".onnx") and 0 < size <= _SMALL_GRAPH_BYTES):
                self._download(name)
            else:
                self.deferred_sizes[name] = size
        return self.folder

    def download_deferred(self) -> None:
        for name in self.deferred_sizes:
            self._download(name)
        self.deferred_sizes = {}

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        full, is_offline = self._prefix + name, self._listing.is_offline
        path = hf_hub_download(
            self._repository, full, revision=self._revision, local_files_only=is_offline
        )
        self.snapshot, self._is_pinned = Path(path).parents[full.count("/")], True
        self.downloaded.add(name)

    def _is_cached(self, name: str) -> bool:
        """Return whether the local Hugging Face cache has the file's content, under any commit."""
        from huggingface_hub import try_to_load_from_cache

        full = self._prefix + name
        if self._listing.is_offline:
            return True
        if isinstance(try_to_load_from_cache(self._repository, full, revision=self._revision), str):
            return True
        file = self._file_metadata.get(full)
        blob = file and (file.lfs.sha256 if file.lfs else file.blob_id)
        return bool(blob and blob.isalnum() and (self._blobs / blob).exists())

    def _size(self, name: str) -> int:
        """Return a file's size on the Hub, or 0 if the Hub does not tell it."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if file := self._file_metadata.get(self._prefix + name):
            if file.size is not None:
                return file.size
            with suppress(Exception):  # Some mirrors list no sizes.
                url = hf_hub_url(self._repository, file.rfilename, revision=self._revision)
                return get_hf_file_metadata(url).size or 0
        return 0

    @cached_property
    def _file_metadata(self) -> "dict[str, RepoSibling]":
        """Ask the Hub for each file's size and hash. The result is empty if that fails."""
        from huggingface_hub import HfApi

        with suppress(Exception):
            info = HfApi().model_info(
                self._repository, revision=self._revision, timeout=TIMEOUT, files_metadata=True
            )
            return {file.rfilename: file for file in info.siblings or ()}
        return {}


def list_files(repository: str, revision: str) -> RepoListing:
    """List a Hub repository's files at `revision`, a branch, tag or commit.

    If the model is already downloaded, this lists the downloaded commit, even if the branch has
    moved on since. If the Hub is then unreachable, only the files on disk are listed.
    """
    from huggingface_hub import errors

    if (snapshot := downloaded_snapshot(repository, revision)) is None:
        return RepoListing(_fetch_file_names(repository, revision, TIMEOUT), revision)
    with suppress(Exception):
        with suppress(errors.HfHubHTTPError):  # A repository's history can be rewritten.
            names = _fetch_file_names(repository, snapshot.name, TIMEOUT_IF_DOWNLOADED)
            return RepoListing(names, snapshot.name)
        return RepoListing(_fetch_file_names(repository, revision, TIMEOUT_IF_DOWNLOADED), revision)
    names = [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]
    return RepoListing(names, snapshot.name, is_offline=True)


def list_newest(repository: str, revision: str) -> RepoListing:
    """Ask the Hub for the file list of a branch's newest commit. Nothing on disk changes."""
    info = _fetch_model_info(repository, revision, TIMEOUT)
    return RepoListing(_file_names(info), info.sha or revision)


def _fetch_file_names(repository: str, revision: str, timeout: float) -> list[str]:
    return _file_names(_fetch_model_info(repository, revision, timeout))


def _fetch_model_info(repository: str, revision: str, timeout: float) -> "ModelInfo":
    """Ask the Hub for a revision's commit hash and file list.

    huggingface_hub's `list_repo_files` is not used, because it has no timeout.
    """
    from huggingface_hub import HfApi

    return HfApi().model_info(repository, revision=revision, timeout=timeout)


def _file_names(info: "ModelInfo") -> list[str]:
    return [file.rfilename for file in info.siblings or ()]


def downloaded_snapshot(repository: str, revision: str) -> Path | None:
    """Return a revision's folder in the local Hub cache, or None if no weights are downloaded."""
    from huggingface_hub import errors, snapshot_download

    try:
        # Asking for no file accepts a snapshot that holds only some of the repository.
        folder = snapshot_download(
            repository, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(folder) if has_weights(Path(folder)) else None


def has_weights(folder: Path) -> bool:
    return any(path.suffix in _WEIGHT_SUFFIXES and path.is_file() for path in folder.rglob("*"))


def advance_to_newest(repository: str, revision: str) -> str:
    """Point the local Hub cache's copy of a branch at its newest commit, and return that hash.

    huggingface_hub does this as a side effect of downloading any file from the branch. So this
    function downloads one file, config.json if there is one.
    """
    from huggingface_hub import hf_hub_download

    names = _fetch_file_names(repository, revision, TIMEOUT)
    name = min(names, key=lambda name: (not name.endswith("config.json"), len(name)))
    path = hf_hub_download(repository, name, revision=revision, local_files_only=False)
    return Path(path).parents[name.count("/")].name


@contextmanager
def translate_errors(hub_id: str) -> Iterator[None]:
    """Turn a failed download into a ModelError that says what to do."""
    with warnings.catch_warnings():
        # In a notebook without ipywidgets, tqdm warns as it is imported, then draws plain bars.
        warnings.filterwarnings("ignore", "IProgress not found")
        from huggingface_hub import errors
        from huggingface_hub.utils.tqdm import tqdm  # noqa: F401

    # Ordinary users of Windows may not make links. The local cache then holds plain files.
    warnings.filterwarnings("ignore", "`huggingface_hub` cache-system uses symlinks")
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
