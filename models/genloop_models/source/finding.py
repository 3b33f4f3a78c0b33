"""Turns a model's path or Hub id into a folder of ONNX files that is ready to load.

opening.py does the downloading and converting. This module avoids needless downloads in two ways:

- If a Hub checkpoint was converted to ONNX and then deleted, the ONNX copy is reused.
- If a model cannot fit in memory or on disk, it is refused before its weights are downloaded.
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
from genloop_models.source.choices import (
    LoadRequest,
    PackageChoice,
    StandaloneConversion,
    find_standalone_conversion,
    standalone_conversions,
)
from genloop_models.source.needs import (
    ResourceNeeds,
    download_gate,
    estimate_conversion,
    estimate_needs,
)
from genloop_models.source.opening import Progress, Source, list_files, local_path, open_package
from genloop_models.store.conversions import conversion_of


@dataclass(frozen=True)
class PackageFinder:
    """Resolves one model's path or Hub id to an ONNX package for one execution provider."""

    source: Source
    precision: str | None
    capabilities: Capabilities
    device_bytes: int | None = None  # The device's total memory.
    adapter: Source | None = None

    def find(
        self, progress: Progress | None = None, announce: Callable[[str], None] = lambda text: None
    ) -> Package:
        """Return the model's ONNX package, downloading and converting the model if need be.

        Before a download starts, `announce` is called with a message about the download's size.
        """
        return self._standalone_package() or self._open_or_fall_back(progress, announce)

    def look_for_update(self) -> None:
        """Check the Hub for a newer commit of a model that is stored only as an ONNX conversion.

        That situation arises when the user deletes the downloaded checkpoint. If there is a newer
        commit, the next `find` downloads and converts it. For any other model, this does nothing.
        """
        # `hub.update` covers the models whose download is still on disk.
        if self._find_standalone() and local_path(self.source) is None:
            try:
                hub.pin_to_commit(str(self.source))  # Saves the newest commit in the Hub cache.
            except ModelError as error:
                cause = error.__cause__ or error
                warn(f"{self.source} stays as it is, as looking for a newer one failed: {cause}")

    def save_default_precision(self, package: Package) -> None:
        """Make later loads of this model, on this provider, default to `self.precision`.

        `package` is the model's ONNX files in that precision. The default lasts only as long as
        those files exist.
        """
        if self.precision:
            self._record_choice(package, None, self.precision)

    def preview(
        self, scratch_dir: Path, convert_fully: bool = False
    ) -> tuple[Package | None, ResourceNeeds]:
        """Return a model's ONNX graphs and its resource needs, without downloading any weights.

        The graphs come as a `Package`, or None if they require the download, as a GGUF model on
        the Hub does. The needs are estimates of the download's size, the converted model's size
        and the weights' memory. If nothing needs downloading, they are not estimated and stay 0.

        If the model has not been converted to ONNX yet, graphs without weights are written to
        `scratch_dir`. Set `convert_fully` to convert the weights too, if they are on disk.
        """
        from genloop_models import convert

        package, pending = None, None
        if folder := _config_only_folder(self.source):
            pending = hub.PendingDownload(str(self.source), folder, {})
        else:
            with nullcontext() if convert_fully else convert.skip_weights(scratch_dir):
                package, pending = self._open_without_weights()
        if not pending:
            return package, ResourceNeeds()
        precision = self._wanted_precision()
        estimate = estimate_conversion(pending, precision, self.capabilities, self.device_bytes)
        if estimate:
            estimate.write_graphs(scratch_dir)
            reason = estimate.precision_choice.reason
            package = replace(read_package(scratch_dir), precision_reason=reason)
        return package, estimate_needs(pending, estimate, precision, self.capabilities)

    def _open_without_weights(self) -> tuple[Package | None, hub.PendingDownload | None]:
        """Try to open the model, skipping any download of weights. Return (package, download).

        `download` describes the skipped files, and is None if nothing was skipped. `package` is
        None if the model's ONNX graphs are unavailable without those files.
        """
        held_back: list[hub.PendingDownload] = []

        def hold_back(pending: hub.PendingDownload) -> bool:
            held_back.append(pending)
            return False

        try:
            with hub.use_download_gate(hold_back):
                package = self._standalone_package() or self._open(None)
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
        """Open the model's ONNX package, downloading and converting the model if need be.

        If that fails, for example because the Hub is unreachable, fall back with a warning to an
        older cached conversion. Only a conversion whose checkpoint has been deleted qualifies.
        """
        gate = download_gate(
            self._wanted_precision(), self.capabilities, self.device_bytes, cache_dir(), announce
        )
        try:
            with hub.use_download_gate(gate):
                package = self._open(progress)
        except ModelError as cause:
            for standalone in standalone_conversions(str(self.source)):
                # With no precision asked for, any will do.
                asked = self._request(self._wanted_precision() or standalone.precision)
                if asked == standalone.choice.request and (
                    found := standalone.load_package(self.capabilities)
                ):
                    warn(f"Using the conversion that is stored, in {standalone.precision}. {cause}")
                    return found
            raise
        pulled = None if self.precision else self._wanted_precision()
        conversion = conversion_of(package.folder)
        record = conversion and conversion.record()
        if conversion and record and hub_snapshot_of(Path(record.origin.checkpoint)):
            self._record_choice(package, conversion.precision)
        elif not pulled:
            return package
        self._record_choice(package, self.precision, pulled)
        return package

    def _open(self, progress: Progress | None) -> Package:
        precision = self._wanted_precision()
        return open_package(
            self.source, precision, self.capabilities, progress, self.device_bytes, self.adapter
        )

    def _wanted_precision(self) -> str | None:
        """Return `self.precision`, or else the default that `genloop pull` saved, or else None."""
        choice = None if self.precision else choices.find(self._request(None))
        return choice.pulled if choice else self.precision

    def _find_standalone(self) -> StandaloneConversion | None:
        choice = choices.find(self._request(self.precision))
        return find_standalone_conversion(choice) if choice else None

    def _standalone_package(self) -> Package | None:
        standalone = self._find_standalone()
        if not standalone or standalone.is_outdated:
            return None
        return standalone.load_package(self.capabilities)

    def _request(self, precision: str | None) -> LoadRequest:
        local_path(self.source)  # This raises if the source is neither a path nor a Hub id.
        adapter = None if self.adapter is None else choices.canonical_name(self.adapter)
        model = choices.canonical_name(self.source)
        return LoadRequest(model, adapter, self.capabilities.name, precision)

    def _record_choice(
        self, package: Package, precision: str | None, pulled_precision: str | None = None
    ) -> None:
        conversion = conversion_of(package.folder)
        stored = (
            conversion.folder if conversion else package.folder.resolve() / package.graphs.decoder
        )
        digest = package.adapter.digest if package.adapter else None
        choices.remember(
            PackageChoice(self._request(precision), os.fspath(stored), pulled_precision, digest)
        )


def _config_only_folder(source: Source) -> Path | None:
    """Return the model's folder if `source` gives only a `config.json`, or else None.

    `source` qualifies if it is the path of a `config.json`, or a folder with one but no weights.
    """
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
    families.read_architecture(read_json(folder, "config.json"))  # Raises for an unknown model.
    return folder
