"""Estimating the download, disk space and device memory that a model on the Hub will need."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from genloop_models.capabilities import Capabilities
from genloop_models.checkpoint.gguf.parts import is_gguf_name, is_mmproj_name
from genloop_models.errors import OutOfMemoryError, format_bytes
from genloop_models.files import read_json
from genloop_models.source import hub_cache
from genloop_models.source.hub import DownloadGate, PendingDownload

if TYPE_CHECKING:
    from genloop_models.convert.estimate import ConversionEstimate


@dataclass(frozen=True)
class ResourceNeeds:
    """The disk space and memory that a model needs, in bytes. An unknown size is 0."""

    download_bytes: int = 0
    conversion_bytes: int = 0
    weight_bytes: int = 0  # The weights' size once they are loaded.
    min_device_bytes: int = 0  # The part of the weights that the device must hold to generate text.
    precision: str | None = None
    is_lower_bound: bool = False  # This applies to `conversion_bytes` and `weight_bytes`.

    @property
    def disk_bytes(self) -> int:
        return self.download_bytes + self.conversion_bytes

    def require_fit(self, model_name: str, device_bytes: int | None, output_dir: Path) -> None:
        """Raise an error unless the model fits in device memory and on disk.

        `device_bytes` is the device's total memory, not its free memory, which may change before
        the model is loaded. `output_dir` is where the converted model will be written.
        """
        if device_bytes and self.min_device_bytes > device_bytes:
            precision = f" in {self.precision}" if self.precision else ""
            remedy = "model" if self.precision == "int4" else "precision or model"
            raise OutOfMemoryError(
                f"{model_name} cannot fit: its weights need {format_bytes(self.min_device_bytes)}"
                f"{precision}, and the device has {format_bytes(device_bytes)} in all. No weights "
                f"were downloaded. Choose a smaller {remedy}, or another provider."
            )
        hub_cache.require_disk_space(
            model_name, self.download_bytes, self.conversion_bytes, output_dir
        )

    def summary(self, model_name: str) -> str:
        """Return a message that tells the user how much disk space and memory the model needs."""
        least = "at least " if self.is_lower_bound else ""
        download = format_bytes(self.download_bytes)
        parts = [f"a download of {download}"] if self.download_bytes else []
        if self.download_bytes and self.conversion_bytes:
            precision = f" to {self.precision}" if self.precision else ""
            disk = format_bytes(self.disk_bytes)
            parts.append(f"{least}{disk} of disk with its conversion{precision}")
        if self.weight_bytes:
            memory = format_bytes(self.weight_bytes)
            parts.append(f"{least or 'about '}{memory} of memory for its weights")
        return f"{model_name} takes {', '.join(parts) or 'a download of unknown size'}."


def download_gate(
    precision: str | None,
    capabilities: Capabilities,
    device_bytes: int | None,
    output_dir: Path,
    announce: Callable[[str], None],
    runs_locally: bool = True,
) -> DownloadGate:
    """Return a callback that refuses to download a model which will not fit.

    The callback raises an error if the weights exceed `device_bytes` of memory, or if the disk
    lacks room for the download and for its ONNX conversion in `output_dir`. Otherwise it passes a
    summary of the sizes to `announce`.

    Set `runs_locally` to False to skip the memory check, for a model meant for another machine.
    """

    def check(pending: PendingDownload) -> bool:
        # `device_bytes` guides the choice of precision even for a model that will run elsewhere.
        estimate = estimate_conversion(pending, precision, capabilities, device_bytes)
        needs = estimate_needs(pending, estimate, precision, capabilities)
        needs.require_fit(pending.hub_id, device_bytes if runs_locally else None, output_dir)
        announce(needs.summary(pending.hub_id))
        return True

    return check


def estimate_conversion(
    pending: PendingDownload,
    precision: str | None,
    capabilities: Capabilities,
    device_bytes: int | None,
) -> "ConversionEstimate | None":
    """Estimate the size of a checkpoint's ONNX conversion from config.json, before the download.

    Returns None unless the download is a safetensors checkpoint of a family that genloop converts.
    `device_bytes`, the device's total memory, guides the choice of precision if none is given.
    """
    from genloop_models import families

    is_checkpoint = all(name.endswith(".safetensors") for name in pending.sizes)
    kind = str(read_json(pending.folder, "config.json").get("model_type")) if is_checkpoint else ""
    if kind not in families.FAMILIES:
        return None
    from genloop_models.convert.estimate import ConversionEstimate

    return ConversionEstimate(pending.folder, precision, capabilities, device_bytes)


def estimate_needs(
    pending: PendingDownload,
    estimate: "ConversionEstimate | None",
    precision: str | None,
    capabilities: Capabilities,
) -> ResourceNeeds:
    """Return the disk space and memory that a model needs, before its weights are downloaded.

    `estimate` predicts the size of the model's ONNX conversion. Without an estimate, the result is
    based on the sizes of the files to download.
    """
    if estimate:
        weights, least = estimate.sizes()
        chosen = estimate.precision_choice.precision
        return ResourceNeeds(pending.nbytes, weights, weights, least, chosen)
    if all(name.endswith(".safetensors") for name in pending.sizes):
        return ResourceNeeds(pending.nbytes)  # onnxruntime-genai's builder will convert it.
    if all(map(is_gguf_name, pending.sizes)):
        return _gguf_needs(pending, precision, capabilities)
    # ONNX files need no conversion. The device must hold at least the largest file, which has the
    # decoder's weights. The CPU provider memory-maps that file, so it has no minimum.
    least = 0 if capabilities.name == "cpu" else max(pending.sizes.values())
    return ResourceNeeds(pending.nbytes, 0, pending.nbytes, least)


def _gguf_needs(
    pending: PendingDownload, precision: str | None, capabilities: Capabilities
) -> ResourceNeeds:
    """Return a lower bound on the disk space and memory that a GGUF download needs.

    Conversion to ONNX normally keeps a GGUF file's quantisation, so the converted weights are at
    least as large as the file. If the file is unquantised, or `precision` is given, they may be
    smaller. No bound is known then, and only `download_bytes` is filled in.
    """
    model = {name: size for name, size in pending.sizes.items() if not is_mmproj_name(name)}
    # Weights may shrink if a precision is requested, or if the file's name shows no quantisation.
    if precision or not all(re.search(r"q\d", name, re.I) for name in model):
        return ResourceNeeds(pending.nbytes)
    # On the CPU, weights are memory-mapped, and up to half are embedding tables that are mostly
    # never read.
    least = sum(model.values()) // (2 if capabilities.name == "cpu" else 1)
    return ResourceNeeds(pending.nbytes, pending.nbytes, pending.nbytes, least, is_lower_bound=True)
