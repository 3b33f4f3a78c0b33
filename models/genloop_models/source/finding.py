"""From a name to its package, by way of what is stored and of what would fit.

opening.py downloads and converts. This decides first whether it should: a name opens as it was
pulled, a conversion serves without its download, and what cannot fit is not downloaded.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.errors import GenloopError, ModelError, warn
from genloop_models.files import cache_dir, hub_snapshot_of, read_json
from genloop_models.package.package import Package, read_package
from genloop_models.package.variants import has_adapter, has_checkpoint
from genloop_models.source import choices, hub
from genloop_models.source.choices import Choice, Request
from genloop_models.source.kept import Kept, all_kept, kept_for
from genloop_models.source.needs import Needs, download_gate, estimate_of, needs_of
from genloop_models.source.opening import Progress, Source, list_files, local_path, open_package
from genloop_models.store.conversions import shelf_of


@dataclass(frozen=True)
class Finder:
    """Finds one model for one device."""

    source: Source
    precision: str | None
    target: Capabilities
    memory: int | None = None  # The device's, in bytes.
    adapter: Source | None = None

    def find(
        self, progress: Progress | None = None, announce: Callable[[str], None] = lambda text: None
    ) -> Package:
        """`announce` is told what a download will take, before it starts."""
        return self._kept_package() or self._open_or_fall_back(progress, announce)

    def look_for_update(self) -> None:
        """What `hub.update` does for a download, for a conversion that has outlived it."""
        if self._kept() and local_path(self.source) is None:
            try:
                hub.pinned(str(self.source))  # This records the newest commit.
            except ModelError as error:
                cause = error.__cause__ or error
                warn(f"{self.source} stays as it is, as looking for a newer one failed: {cause}")

    def keep_precision(self, package: Package) -> None:
        """Make the precision that was asked for the default of this name, on this provider."""
        if self.precision:
            self._remember(package, None, self.precision)

    def preview(self, scratch: Path, converts: bool = False) -> tuple[Package | None, Needs]:
        """The package, or its graphs alone in `scratch`, and what loading it would still take.

        No weights are downloaded, and none are converted unless `converts`. There is no package if
        its graphs cannot be had without them.
        """
        from genloop_models import convert

        package, pending = None, None
        if folder := _bare_configuration(self.source):
            pending = hub.Pending(str(self.source), folder, {})
        else:
            with nullcontext() if converts else convert.only_graphs(scratch):
                package, pending = self._open_without_weights()
        if not pending:
            return package, Needs()
        precision = self._wanted_precision()
        if estimate := estimate_of(pending, precision, self.target, self.memory):
            estimate.write_graphs(scratch)
            package = replace(read_package(scratch), why_this_precision=estimate.chosen.reason)
        return package, needs_of(pending, estimate, precision, self.target)

    def _open_without_weights(self) -> tuple[Package | None, hub.Pending | None]:
        held_back: list[hub.Pending] = []

        def hold_back(pending: hub.Pending) -> bool:
            held_back.append(pending)
            return False

        try:
            with hub.gated_by(hold_back):
                package = self._kept_package() or self._open(None)
        except GenloopError:
            if not held_back:
                raise
            package = None
        if package and held_back and held_back[0].sizes.keys() & set(package.graphs.names()):
            package = None
        return package, held_back[0] if held_back else None

    def _open_or_fall_back(
        self, progress: Progress | None, announce: Callable[[str], None]
    ) -> Package:
        gate = download_gate(
            self._wanted_precision(), self.target, self.memory, cache_dir(), announce
        )
        try:
            with hub.gated_by(gate):
                package = self._open(progress)
        except ModelError as cause:
            for kept in all_kept(str(self.source)):
                # With no precision asked for, any will do.
                asked = self._request(self._wanted_precision() or kept.precision)
                if asked == kept.choice.request and (found := kept.package(self.target)):
                    warn(f"Using the conversion that is stored, in {kept.precision}. {cause}")
                    return found
            raise
        pulled = None if self.precision else self._wanted_precision()
        shelf = shelf_of(package.folder)
        record = shelf and shelf.record()
        if shelf and record and hub_snapshot_of(Path(record.origin.checkpoint)):
            self._remember(package, shelf.precision)
        elif not pulled:
            return package
        self._remember(package, self.precision, pulled)
        return package

    def _open(self, progress: Progress | None) -> Package:
        precision = self._wanted_precision()
        return open_package(
            self.source, precision, self.target, progress, self.memory, self.adapter
        )

    def _wanted_precision(self) -> str | None:
        choice = None if self.precision else choices.find(self._request(None))
        return choice.pulled if choice else self.precision

    def _kept(self) -> Kept | None:
        choice = choices.find(self._request(self.precision))
        return kept_for(choice) if choice else None

    def _kept_package(self) -> Package | None:
        kept = self._kept()
        return kept.package(self.target) if kept and not kept.is_superseded else None

    def _request(self, precision: str | None) -> Request:
        local_path(self.source)  # It refuses what is no name at all.
        adapter = None if self.adapter is None else choices.normal_name(self.adapter)
        return Request(choices.normal_name(self.source), adapter, self.target.name, precision)

    def _remember(self, package: Package, asked: str | None, pulled: str | None = None) -> None:
        shelf = shelf_of(package.folder)
        stored = shelf.folder if shelf else package.folder.resolve() / package.graphs.decoder
        digest = package.adapter.digest if package.adapter else None
        choices.remember(Choice(self._request(asked), os.fspath(stored), pulled, digest))


def _bare_configuration(source: Source) -> Path | None:
    """The folder of a `config.json` that is named itself, or that has no model beside it."""
    from genloop_models import families

    if (path := local_path(source)) is None:
        return None
    if path.name == "config.json" and path.is_file():
        folder = path.parent
    else:
        folder, files = path, list_files(path) if path.is_dir() else []
        has_model = has_checkpoint(files) or has_adapter(files)
        has_model |= any(n.endswith((".onnx", ".gguf", "genai_config.json")) for n in files)
        if has_model or "config.json" not in files:
            return None
    families.describe(read_json(folder, "config.json"))  # It refuses what it cannot size.
    return folder
