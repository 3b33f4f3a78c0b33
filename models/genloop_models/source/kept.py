"""Conversions that outlive their downloads."""

from dataclasses import dataclass, replace
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.files import hub_snapshot_of
from genloop_models.package.adapter import Adapter
from genloop_models.package.package import Package, read_package
from genloop_models.source import choices, hub, hub_records
from genloop_models.source.choices import Choice
from genloop_models.source.opening import local_path, open_adapter
from genloop_models.store.conversions import Origin, Shelf


@dataclass(frozen=True)
class Kept:
    """A whole conversion of a checkpoint that is no longer in the Hub's cache."""

    folder: Path
    origin: Origin
    snapshot: Path
    choice: Choice

    @property
    def precision(self) -> str:
        return Shelf(self.folder.parent).precision

    @property
    def is_superseded(self) -> bool:
        """Whether the name has moved on to another commit, or the converter to another version."""
        from genloop_models import convert

        revision = self.choice.request.model.partition("@")[2] or "main"
        commit = hub_records.commit_of(self.snapshot, revision) or self.snapshot.name
        return commit != self.snapshot.name or not convert.has_this_version(self.origin)

    def package(self, target: Capabilities) -> Package | None:
        """None if its adapter has changed since it was merged."""
        from genloop_models import convert

        adapter = None
        if name := self.origin.adapter:
            adapter = Adapter(self.folder, name, self.choice.adapter_digest or "")
            if local_path(name) or hub.is_downloaded(name):
                adapter = open_adapter(name)
            if adapter.digest != self.choice.adapter_digest:
                return None
        converter = convert.converter_id(target, self.origin)
        package, note = read_package(self.folder), convert.note_on(self.folder)
        return replace(package, converter=converter, adapter=adapter, why_this_precision=note)


def kept_for(choice: Choice) -> Kept | None:
    """None if its checkpoint is still there, or was a folder of the user's own."""
    shelf = Shelf(Path(choice.stored))
    if not (record := shelf.record()):
        return None
    from genloop_models import convert

    snapshot = hub_snapshot_of(checkpoint := Path(record.origin.checkpoint))
    if not snapshot or convert.has_sources(checkpoint):
        return None
    folder = shelf.whole_package(record.origin)
    return Kept(folder, record.origin, snapshot, choice) if folder else None


def all_kept(name: str, is_drafter: bool = False) -> list[Kept]:
    """For a Hub id: at any precision, for any provider, and with any adapter."""
    wanted = choices.normal_name(name), is_drafter
    own = (c for c in choices.all_choices() if (c.request.model, c.request.is_drafter) == wanted)
    return list(filter(None, map(kept_for, own)))
