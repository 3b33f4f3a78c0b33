"""Downloads from the Hugging Face Hub only the files that a model needs.

Once a model is downloaded, later loads keep using that commit, even if the Hub has a newer one.
They switch only after an explicit update, as by `genloop pull`, or to get a file that the old
commit lacks.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from genloop_models.errors import ArgumentError, GenloopError, ModelError, warn
from genloop_models.package.variants import GENAI_CONFIG
from genloop_models.source import hub_cache, hub_client, hub_records
from genloop_models.source.hub_client import CommitDownloader, RepoListing
from genloop_models.source.hub_records import DownloadRecord

HUB_ID = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)(?::\w[\w.-]*)?(?:@(\w[\w./-]*))?", re.ASCII
)

# Downloads the named files, and returns the folder that they are in.
Downloader = Callable[[list[str]], Path]
# Takes the repository's file names and a `Downloader`, and downloads the files that it needs.
FileChooser = Callable[[list[str], Downloader], None]


class HubId(NamedTuple):
    """The parts of `owner/name[/folder][@revision]`."""

    repository: str
    subfolder: str
    revision: str

    @classmethod
    def parse(cls, hub_id: str) -> "HubId":
        match = HUB_ID.fullmatch(hub_id)
        assert match
        subfolder = re.sub(r"(?i)/[^/]*\.gguf$", "", match[2]).lstrip("/")
        return cls(match[1], subfolder, match[3] or "main")


class PendingDownload(NamedTuple):
    """A Hub model's weight files that are about to be downloaded, with their sizes."""

    hub_id: str
    folder: Path  # The download's folder, which may already hold the model's small files.
    sizes: dict[str, int]  # In bytes, by file name. 0 if the Hub does not tell.

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


# Called before weights are downloaded. It may raise, or return False to skip the weights.
DownloadGate = Callable[[PendingDownload], bool]
_gate: ContextVar[DownloadGate | None] = ContextVar("gate", default=None)


@contextmanager
def use_download_gate(gate: DownloadGate) -> Iterator[None]:
    """Within a `with` block, make `fetch` call `gate` before downloading any weights.

    `gate` may raise to abort the fetch, or return False to skip the weights.
    """
    token = _gate.set(gate)
    try:
        yield
    finally:
        _gate.reset(token)


def fetch(hub_id: str, selection_key: str, choose_files: FileChooser) -> tuple[Path, list[str]]:
    """Download the files that `choose_files` picks from a Hub repository.

    Returns the local folder and the files' names. A later call with the same `hub_id` and
    `selection_key` reuses that result without contacting the Hub. So calls that would pick
    different files, such as fp16 and int4 weights, must pass different keys.
    """
    wanted, record = HubId.parse(hub_id), hub_records.record_path(hub_id, selection_key)
    last = hub_records.read(record)
    last = last if last and last.was_online else None
    if last is None or not last.is_current(wanted.revision):
        with hub_client.translate_errors(hub_id):
            fetched = _fetch_from_hub(hub_id, choose_files, last)
        if fetched is not last and fetched.missing_files():  # The gate held its weights back.
            return fetched.folder, fetched.names
        if fetched is not last:
            hub_records.write(record, last := fetched)
    hub_records.mark_used(record)
    return last.folder, last.names


def update(hub_id: str) -> str | None:
    """Make the next `fetch` of a downloaded model use the newest commit on the Hub.

    No weights are downloaded yet. Returns the version being replaced, as `owner/name@commit`, or
    None if nothing changed.
    """
    repository, _, revision = HubId.parse(hub_id)
    try:
        with hub_client.translate_errors(hub_id):
            old = hub_client.downloaded_snapshot(repository, revision)
            if old is None or old.name == revision:
                return None
            newest = hub_client.advance_to_newest(repository, revision)
    except ModelError as error:
        cause = error.__cause__ or error
        warn(f"{hub_id} stays as it was downloaded, as looking for a newer one failed: {cause}")
        return None
    return None if newest == old.name else f"{repository}@{old.name}"


def pin_to_commit(hub_id: str) -> str:
    """Return `hub_id` pinned to an exact commit, as in `owner/name@commit`.

    Uses the commit that is already downloaded, or else the Hub's newest. Downloads no weights.
    """
    repository, _, revision = HubId.parse(hub_id)
    with hub_client.translate_errors(hub_id):
        snapshot = hub_client.downloaded_snapshot(repository, revision)
        commit = snapshot.name if snapshot else hub_client.advance_to_newest(repository, revision)
    return f"{hub_id.partition('@')[0]}@{commit}"


def is_downloaded(hub_id: str) -> bool:
    """Return whether this is the id of a model whose weights are in the local Hub cache."""
    if not HUB_ID.fullmatch(hub_id):
        return False
    repository, folder, revision = HubId.parse(hub_id)
    with suppress(ModelError), hub_client.translate_errors(hub_id):
        snapshot = hub_client.downloaded_snapshot(repository, revision)
        return snapshot is not None and hub_client.has_weights(snapshot / folder)
    return False


def file_names(hub_id: str) -> list[str]:
    """List a Hub model's file names, from disk if the model is downloaded, or else from the Hub."""
    repository, folder, revision = HubId.parse(hub_id)
    with hub_client.translate_errors(hub_id):
        snapshot = hub_client.downloaded_snapshot(repository, revision)
        if snapshot and hub_client.has_weights(snapshot / folder):
            return [path.name for path in (snapshot / folder).iterdir()]
        prefix = f"{folder}/" if folder else ""
        names = hub_client.list_files(repository, revision).names
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _fetch_from_hub(
    hub_id: str, choose_files: FileChooser, previous: DownloadRecord | None
) -> DownloadRecord:
    """List a Hub repository's files, and download those that `choose_files` picks.

    `previous` records an earlier download of the same files. It is returned instead if the Hub is
    unreachable and those files are all still on disk.
    """
    repository, _, revision = HubId.parse(hub_id)
    # Offline, the last download is still used, even if its branch points at a newer commit.
    complete_last = previous if previous and not previous.missing_files() else None
    try:
        listing = hub_client.list_files(repository, revision)
    except Exception:
        if complete_last:
            return complete_last
        raise
    if listing.is_offline and complete_last:
        return complete_last
    if listing.is_offline and previous and previous.snapshot.name == listing.revision:
        raise ModelError(
            f"{previous.missing_files()[0]} has gone from {previous.folder}, and the Hugging Face "
            "Hub cannot be reached to download it again. Check the network and HF_HUB_OFFLINE."
        )
    try:
        return _download_chosen(hub_id, listing, choose_files)
    except (ArgumentError, ModelError):
        is_pinned = not listing.is_offline and listing.revision != revision
        if is_pinned and (fetched := _retry_at_newest_commit(hub_id, listing, choose_files)):
            return fetched
        raise


def _retry_at_newest_commit(
    hub_id: str, cached_listing: RepoListing, choose_files: FileChooser
) -> DownloadRecord | None:
    """Retry a download at the repository's newest commit, after an older commit lacked the files.

    For example, a Q8_0 file may have been uploaded after the user first downloaded the model.
    `cached_listing` lists the older commit. Returns None if no files have been added since.
    """
    repository, _, revision = HubId.parse(hub_id)
    newest = hub_client.list_newest(repository, revision)
    if set(newest.names) <= set(cached_listing.names):
        return None
    # Download before switching commits, so that a mistyped file name updates nothing.
    fetched = _download_chosen(hub_id, newest, choose_files)
    hub_client.advance_to_newest(repository, revision)
    warn(f"{repository} is updated, as its downloaded version lacked what was asked for.")
    return fetched


def _download_chosen(
    hub_id: str, listing: RepoListing, choose_files: FileChooser
) -> DownloadRecord:
    """Download the files that `choose_files` picks from a Hub repository's listing.

    `choose_files` may need to read small files, such as config.json, so those are downloaded while
    it runs. Large files are downloaded after it returns, unless the caller has used
    `use_download_gate` to refuse the download.
    """
    prefix = _package_prefix(hub_id, listing.names, HubId.parse(hub_id).subfolder)
    names = [name.removeprefix(prefix) for name in listing.names if name.startswith(prefix)]
    files = CommitDownloader(HubId.parse(hub_id).repository, listing, prefix)
    while True:
        try:
            choose_files(names, files.download_small)
            is_complete = True
        except GenloopError:
            if not files.deferred_sizes:
                raise
            is_complete = False  # It may have needed to read a large file, so it runs again.
        pending, gate = PendingDownload(hub_id, files.folder, files.deferred_sizes), _gate.get()
        if pending.sizes:
            if gate and not gate(pending):
                break
            hub_cache.require_disk_space(hub_id, pending.nbytes)
            files.download_deferred()
        if is_complete:
            break
    chosen = sorted({*files.downloaded, *files.deferred_sizes})
    return DownloadRecord(files.snapshot, prefix, chosen, not listing.is_offline)


def _package_prefix(hub_id: str, repo_files: list[str], subfolder: str) -> str:
    """Return the model's subfolder within a Hub repository, as a prefix such as "cpu/".

    `subfolder` is the one that the Hub id names, if any. The prefix is empty for a model at the top
    level. Repositories for onnxruntime-genai often hold several models, each in its own subfolder.
    """
    prefix = f"{subfolder}/" if subfolder else ""
    inside = [name for name in repo_files if name.startswith(prefix)]
    nested = [n.removesuffix(GENAI_CONFIG) for n in inside if n.endswith(GENAI_CONFIG)]
    at_top = (name.removeprefix(prefix).removeprefix("onnx/") for name in inside)
    has_model = any("/" not in n and n.endswith((".onnx", ".safetensors")) for n in at_top)
    if has_model or not nested or prefix in nested:
        return prefix
    if len(nested) == 1:
        return nested[0]
    choices = ", ".join(name.removeprefix(prefix).rstrip("/") for name in nested)
    raise ModelError(f"{hub_id} holds several packages. Add one to the id, after a '/': {choices}.")
