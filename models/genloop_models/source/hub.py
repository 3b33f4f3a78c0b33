"""Fetching from the Hugging Face Hub only the files that a model needs.

A model stays at the commit that was downloaded until `update`, or another tool, moves it on, or
until something is asked for that only a newer commit has.
"""

import errno
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from genloop_models.errors import ArgumentError, GenloopError, ModelError, warn
from genloop_models.files import path_in
from genloop_models.package.adapter import WEIGHTS as ADAPTER_WEIGHTS
from genloop_models.source import disks, hub_records
from genloop_models.source.hub_records import Fetched

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo
    from huggingface_hub.hf_api import RepoSibling

HUB_ID = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)(?::\w[\w.-]*)?(?:@(\w[\w./-]*))?", re.ASCII
)
# How long the Hub may keep silent when asked to list a repository, in seconds.
PATIENCE, PATIENCE_IF_DOWNLOADED = 30.0, 10.0
_WEIGHT_SUFFIXES = (".safetensors", ".onnx", ".gguf")
# These are downloaded unannounced, because they tell which weights are needed and what those take.
_SETTINGS_SUFFIXES = (".json", ".jinja", ".txt", ".model", ADAPTER_WEIGHTS)
_SMALL_GRAPH_BYTES = 32 << 20

# Downloads the named files, and returns the folder that they are in.
Download = Callable[[list[str]], Path]
# Is given all of the repository's file names, and downloads the ones that it needs.
Chooser = Callable[[list[str], Download], None]


class HubId(NamedTuple):
    repository: str
    folder: str
    revision: str

    @classmethod
    def parse(cls, hub_id: str) -> "HubId":
        match = HUB_ID.fullmatch(hub_id)
        assert match
        return cls(
            match[1], re.sub(r"(?i)/[^/]*\.gguf$", "", match[2]).lstrip("/"), match[3] or "main"
        )


class Pending(NamedTuple):
    """Weights that are about to be downloaded."""

    hub_id: str
    folder: Path  # It has the model's small files, if it exists.
    sizes: dict[str, int]  # By name. 0 if the Hub does not tell.

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


# Is asked before weights are downloaded. It may raise, or return False to go on without them.
Gate = Callable[[Pending], bool]
_gate: ContextVar[Gate | None] = ContextVar("gate", default=None)


@contextmanager
def gated_by(gate: Gate) -> Iterator[None]:
    """Within this, `fetch` asks the gate, also for an adapter's base."""
    token = _gate.set(gate)
    try:
        yield
    finally:
        _gate.reset(token)


class _Listing(NamedTuple):
    names: list[str]
    revision: str
    is_offline: bool = False  # If so, the names are those of the files that are downloaded.


def fetch(hub_id: str, purpose: str, choose: Chooser) -> tuple[Path, list[str]]:
    """The folder of `owner/name[/folder][@revision]`, and the files there that were chosen.

    `purpose` stands for whatever `choose` decides by, such as the precision. The choice is
    remembered under it, so the next call with the same purpose makes no network request.
    """
    wanted, record = HubId.parse(hub_id), hub_records.path_for(hub_id, purpose)
    last = hub_records.read(record)
    last = last if last and last.was_listed else None
    if last is None or not last.serves(wanted.revision):
        with _explained(hub_id):
            fetched = _fetch_anew(hub_id, choose, last)
        if fetched is not last and fetched.missing():  # The gate held its weights back.
            return fetched.folder, fetched.names
        if fetched is not last:
            hub_records.write(record, last := fetched)
    hub_records.mark_used(record)
    return last.folder, last.names


def update(hub_id: str) -> str | None:
    """Point a downloaded branch at its newest commit, which the next `fetch` then downloads.

    Returns the id of the version that this replaces, if there is a newer one.
    """
    repository, _, revision = HubId.parse(hub_id)
    try:
        with _explained(hub_id):
            if (old := _downloaded(repository, revision)) is None or old.name == revision:
                return None
            newest = _newest_commit(repository, revision)
    except ModelError as error:
        cause = error.__cause__ or error
        warn(f"{hub_id} stays as it was downloaded, as looking for a newer one failed: {cause}")
        return None
    return None if newest == old.name else f"{repository}@{old.name}"


def pinned(hub_id: str) -> str:
    """The id with the commit that `fetch` would take as its revision. No weights are downloaded."""
    repository, _, revision = HubId.parse(hub_id)
    with _explained(hub_id):
        snapshot = _downloaded(repository, revision)
        commit = snapshot.name if snapshot else _newest_commit(repository, revision)
    return f"{hub_id.partition('@')[0]}@{commit}"


def is_downloaded(name: str) -> bool:
    """Whether this is the id of a model whose weights are in the Hub's cache."""
    if not HUB_ID.fullmatch(name):
        return False
    repository, folder, revision = HubId.parse(name)
    with suppress(ModelError), _explained(name):
        snapshot = _downloaded(repository, revision)
        return snapshot is not None and _has_weights(snapshot / folder)
    return False


def file_names(hub_id: str) -> list[str]:
    """The files in a model's folder. If its weights are downloaded, the Hub is not asked."""
    repository, folder, revision = HubId.parse(hub_id)
    with _explained(hub_id):
        snapshot = _downloaded(repository, revision)
        if snapshot and _has_weights(snapshot / folder):
            return [path.name for path in (snapshot / folder).iterdir()]
        prefix = f"{folder}/" if folder else ""
        names = _listing(repository, revision).names
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _newest_commit(repository: str, revision: str) -> str:
    """Downloading any one file tells it, and records it in the Hub's cache as the revision's."""
    from huggingface_hub import hf_hub_download

    names = _list(repository, revision, PATIENCE)
    name = min(names, key=lambda name: (not name.endswith("config.json"), len(name)))
    path = hf_hub_download(repository, name, revision=revision, local_files_only=False)
    return Path(path).parents[name.count("/")].name


def _fetch_anew(hub_id: str, choose: Chooser, last: Fetched | None) -> Fetched:
    """`last` is the outcome of the last fetch, if that listed the repository."""
    repository, _, revision = HubId.parse(hub_id)
    # Offline, the last version still serves when its branch has moved on to a newer one.
    whole_last = last if last and not last.missing() else None
    try:
        listing = _listing(repository, revision)
    except Exception:
        if whole_last:
            return whole_last
        raise
    if listing.is_offline and whole_last:
        return whole_last
    if listing.is_offline and last and last.snapshot.name == listing.revision:
        raise ModelError(
            f"{last.missing()[0]} has gone from {last.folder}, and the Hugging Face Hub cannot be "
            "reached to download it again. Check the network and HF_HUB_OFFLINE."
        )
    try:
        return _download_chosen(hub_id, listing, choose)
    except (ArgumentError, ModelError):
        is_held_back = not listing.is_offline and listing.revision != revision
        if is_held_back and (fetched := _fetch_added(hub_id, listing, choose)):
            return fetched
        raise


def _fetch_added(hub_id: str, old: _Listing, choose: Chooser) -> Fetched | None:
    """Try the newest commit, for a folder or a precision that the downloaded one lacks.

    The branch is moved only if that works, so that a mistyped name updates nothing.
    """
    repository, _, revision = HubId.parse(hub_id)
    info = _describe(repository, revision, PATIENCE)
    if set(names := _file_names(info)) <= set(old.names):
        return None
    fetched = _download_chosen(hub_id, _Listing(names, info.sha or revision), choose)
    _newest_commit(repository, revision)
    warn(f"{repository} is updated, as its downloaded version lacked what was asked for.")
    return fetched


def _download_chosen(hub_id: str, listing: _Listing, choose: Chooser) -> Fetched:
    """`choose` first runs with the weights held back, to learn their total size.

    If it has to read one of them to choose the rest, it runs again once that is here.
    """
    prefix = _package_prefix(hub_id, listing.names, HubId.parse(hub_id).folder)
    names = [name.removeprefix(prefix) for name in listing.names if name.startswith(prefix)]
    files = _Files(hub_id, listing, prefix)
    while True:
        try:
            choose(names, files.download_small)
            is_complete = True
        except GenloopError:
            if not files.held_back:
                raise
            is_complete = False
        pending, gate = Pending(hub_id, files.folder, files.held_back), _gate.get()
        if pending.sizes:
            if gate and not gate(pending):
                break
            disks.require_room(hub_id, pending.nbytes)
            files.download_held_back()
        if is_complete:
            break
    chosen = sorted({*files.downloaded, *files.held_back})
    return Fetched(files.snapshot, prefix, chosen, not listing.is_offline)


class _Files:
    """The files of one commit, as they are downloaded. Names are relative to the model's folder."""

    def __init__(self, hub_id: str, listing: _Listing, prefix: str) -> None:
        self._repository, self._listing, self._prefix = HubId.parse(hub_id)[0], listing, prefix
        self._is_pinned = False
        self.snapshot = disks.hub_cache() / "no snapshot yet"
        self.downloaded: set[str] = set()
        self.held_back: dict[str, int] = {}  # With their sizes.

    @property
    def folder(self) -> Path:
        return self.snapshot / self._prefix

    @property
    def _revision(self) -> str:
        """The first file fixes the commit, in case the branch moves during the download."""
        return self.snapshot.name if self._is_pinned else self._listing.revision

    def download_small(self, wanted: list[str]) -> Path:
        for name in (name for name in wanted if name not in self.downloaded):
            path_in(Path(self._repository), name)  # huggingface_hub would look for it on the disk.
            is_quick = name.endswith(_SETTINGS_SUFFIXES) or self._is_here(name)
            size = 0 if is_quick else self._size(name)
            if is_quick or (name.endswith(".onnx") and 0 < size <= _SMALL_GRAPH_BYTES):
                self._download(name)
            else:
                self.held_back[name] = size
        return self.folder

    def download_held_back(self) -> None:
        for name in self.held_back:
            self._download(name)
        self.held_back = {}

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        full, is_offline = self._prefix + name, self._listing.is_offline
        path = hf_hub_download(
            self._repository, full, revision=self._revision, local_files_only=is_offline
        )
        self.snapshot, self._is_pinned = Path(path).parents[full.count("/")], True
        self.downloaded.add(name)

    def _is_here(self, name: str) -> bool:
        """Also if another commit has the same content, so that only a link is missing."""
        from huggingface_hub import try_to_load_from_cache

        full = self._prefix + name
        if self._listing.is_offline:
            return True
        if isinstance(try_to_load_from_cache(self._repository, full, revision=self._revision), str):
            return True
        file = self._details.get(full)
        blob = file and (file.lfs.sha256 if file.lfs else file.blob_id)
        return bool(
            blob and blob.isalnum() and (self.snapshot.parents[1] / "blobs" / blob).exists()
        )

    def _size(self, name: str) -> int:
        """A size that cannot be had does not stop the download."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if file := self._details.get(self._prefix + name):
            if file.size is not None:
                return file.size
            with suppress(Exception):  # Some mirrors list no sizes.
                url = hf_hub_url(self._repository, file.rfilename, revision=self._revision)
                return get_hf_file_metadata(url).size or 0
        return 0

    @cached_property
    def _details(self) -> "dict[str, RepoSibling]":
        from huggingface_hub import HfApi

        with suppress(Exception):
            info = HfApi().model_info(
                self._repository, revision=self._revision, timeout=PATIENCE, files_metadata=True
            )
            return {file.rfilename: file for file in info.siblings or ()}
        return {}


def _listing(repository: str, revision: str) -> _Listing:
    """The files of the commit that is downloaded, if one is, or else of the revision."""
    from huggingface_hub import errors

    if (snapshot := _downloaded(repository, revision)) is None:
        return _Listing(_list(repository, revision, PATIENCE), revision)
    with suppress(Exception):
        with suppress(errors.HfHubHTTPError):  # A repository's history can be rewritten.
            return _Listing(_list(repository, snapshot.name, PATIENCE_IF_DOWNLOADED), snapshot.name)
        return _Listing(_list(repository, revision, PATIENCE_IF_DOWNLOADED), revision)
    names = [
        path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()
    ]
    return _Listing(names, snapshot.name, is_offline=True)


def _list(repository: str, revision: str, seconds: float) -> list[str]:
    return _file_names(_describe(repository, revision, seconds))


def _describe(repository: str, revision: str, seconds: float) -> "ModelInfo":
    """`list_repo_files` takes no timeout, so it would wait for a silent Hub for ever."""
    from huggingface_hub import HfApi

    return HfApi().model_info(repository, revision=revision, timeout=seconds)


def _file_names(info: "ModelInfo") -> list[str]:
    return [file.rfilename for file in info.siblings or ()]


def _downloaded(repository: str, revision: str) -> Path | None:
    """The revision's snapshot, unless it holds only small files, such as a tokenizer."""
    from huggingface_hub import errors, snapshot_download

    try:
        # Asking for no file accepts a snapshot that holds only some of the repository.
        folder = snapshot_download(
            repository, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(folder) if _has_weights(Path(folder)) else None


def _has_weights(folder: Path) -> bool:
    return any(path.suffix in _WEIGHT_SUFFIXES and path.is_file() for path in folder.rglob("*"))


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
    with warnings.catch_warnings():
        # In a notebook without ipywidgets, tqdm warns as it is imported, then draws plain bars.
        warnings.filterwarnings("ignore", "IProgress not found")
        from huggingface_hub import errors
        from huggingface_hub.utils.tqdm import tqdm  # noqa: F401

    # Ordinary users of Windows may not make links. The Hub's cache then holds plain files.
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
