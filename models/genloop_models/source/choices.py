"""Remembers, between runs, which ONNX files each model name was resolved to.

These records, called *choices*, have two uses:

- After `genloop pull` is given a precision, later loads of that model default to that precision.
- After a Hub checkpoint is deleted, its ONNX conversion can still be found by the Hub id.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.files import cache_dir, hub_snapshot_of
from genloop_models.package.adapter import Adapter
from genloop_models.package.package import Package, read_package
from genloop_models.source import hub, hub_records
from genloop_models.source.opening import Source, local_path, open_adapter
from genloop_models.store.conversions import CachedConversion, ConversionOrigin
from genloop_models.store.records import read_record, write_record

VERSION = 1


@dataclass(frozen=True)
class LoadRequest:
    """The load arguments that determine which model files are used."""

    model: str  # A Hub id, or an absolute path.
    adapter: str | None
    provider: str
    precision: str | None
    is_drafter: bool = False  # One repository may hold both a model and its drafter.

    @property
    def record_path(self) -> Path:
        """Return the cache file that records which model files these load arguments selected."""
        key = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:32]
        return cache_dir() / "choices" / f"{key}.json"


@dataclass(frozen=True)
class PackageChoice:
    """A saved note of where a model's ONNX files were when it was last loaded.

    It lets a later load find a converted model even if the original download has been deleted.
    """

    request: LoadRequest
    stored: str  # The conversion's folder, or else the decoder's graph file.
    pulled: str | None = None  # The precision given to `genloop pull`, if `request` has none.
    adapter_digest: str | None = None  # The hash of the LoRA adapter that was merged in.


def canonical_name(source: Source) -> str:
    """Return the canonical form of a model's name: a real path, or a Hub id without `@main`."""
    path = Path(source).expanduser()
    return str(path.resolve()) if os.path.lexists(path) else str(source).removesuffix("@main")


def read(path: Path) -> PackageChoice | None:
    return read_record(path, PackageChoice, VERSION)


def find(request: LoadRequest) -> PackageChoice | None:
    """Return the saved record of which ONNX files an earlier, identical `request` loaded.

    Returns None if nothing was saved, or if those files no longer exist.
    """
    choice = read(request.record_path)
    return choice if choice and Path(choice.stored).exists() else None


def remember(choice: PackageChoice) -> None:
    if read(path := choice.request.record_path) != choice:
        with suppress(OSError):  # A read-only cache is still usable.
            write_record(path, choice, VERSION)


def all_choices() -> list[PackageChoice]:
    return list(filter(None, map(read, sorted(cache_dir().glob("choices/*.json")))))


def forget_within(folder: Path) -> None:
    """Delete genloop's records of earlier loads that used ONNX files inside `folder`."""
    for choice in all_choices():
        if Path(choice.stored).is_relative_to(folder):
            choice.request.record_path.unlink(missing_ok=True)


@dataclass(frozen=True)
class StandaloneConversion:
    """An intact, cached ONNX conversion of a Hub model whose original download has been deleted."""

    folder: Path
    origin: ConversionOrigin
    snapshot: Path
    choice: PackageChoice

    @property
    def precision(self) -> str:
        return CachedConversion(self.folder.parent).precision

    @property
    def is_outdated(self) -> bool:
        """Return whether the model or genloop's converter has changed since this conversion.

        The Hub is not contacted. A newer commit counts only if the local Hub cache knows of it.
        """
        from genloop_models import convert

        revision = self.choice.request.model.partition("@")[2] or "main"
        commit = hub_records.commit_of(self.snapshot, revision) or self.snapshot.name
        return commit != self.snapshot.name or not convert.has_current_version(self.origin)

    def load_package(self, capabilities: Capabilities) -> Package | None:
        """Return the `Package` for this cached ONNX conversion.

        A conversion may have a LoRA adapter merged into its weights. If that adapter's files have
        changed since the merge, the conversion is stale and the result is None.
        """
        from genloop_models import convert

        adapter = None
        if name := self.origin.adapter:
            adapter = Adapter(self.folder, name, self.choice.adapter_digest or "")
            if local_path(name) or hub.is_downloaded(name):
                adapter = open_adapter(name)
            if adapter.digest != self.choice.adapter_digest:
                return None
        converter = convert.converter_id(capabilities, self.origin)
        package, note = read_package(self.folder), convert.conversion_note(self.folder)
        return replace(package, converter_id=converter, adapter=adapter, precision_reason=note)


def find_standalone_conversion(choice: PackageChoice) -> StandaloneConversion | None:
    """Return the ONNX conversion that an earlier load used, if its Hub download has been deleted.

    `choice` is the saved record of that load. Returns None if the download is still on disk, or if
    the conversion is missing or damaged.
    """
    conversion = CachedConversion(Path(choice.stored))
    if not (record := conversion.record()):
        return None
    from genloop_models import convert

    snapshot = hub_snapshot_of(checkpoint := Path(record.origin.checkpoint))
    if not snapshot or convert.has_sources(checkpoint):
        return None
    folder = conversion.find(record.origin)
    return StandaloneConversion(folder, record.origin, snapshot, choice) if folder else None


def standalone_conversions(hub_id: str, is_drafter: bool = False) -> list[StandaloneConversion]:
    """Return a Hub model's cached ONNX conversions whose original download has been deleted.

    There may be several, made for different precisions, providers or LoRA adapters. Some
    repositories hold both a main model and its draft model, and `is_drafter` picks between them.
    """
    wanted = canonical_name(hub_id), is_drafter
    own = (c for c in all_choices() if (c.request.model, c.request.is_drafter) == wanted)
    return list(filter(None, map(find_standalone_conversion, own)))
