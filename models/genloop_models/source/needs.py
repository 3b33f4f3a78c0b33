"""Estimating the download, disk space and device memory that a model on the Hub will need."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from genloop_models.capabilities import Capabilities
from genloop_models.checkpoint.gguf.parts import is_encoder, is_gguf_name
from genloop_models.errors import OutOfMemoryError, format_bytes
from genloop_models.files import read_json
from genloop_models.source import hub_cache
from genloop_models.source.hub import Gate, Pending

if TYPE_CHECKING:
    from genloop_models.convert.estimate import ConversionEstimate


@dataclass(frozen=True)
class Needs:
    """The disk space and memory that a model needs, in bytes. An unknown size is 0."""

    download: int = 0
    conversion: int = 0
    weights: int = 0  # The weights' size once they are loaded.
    least_memory: int = 0  # The part of the weights that the device must hold to generate text.
    precision: str | None = None
    is_least: bool = False  # Whether `conversion` and `weights` are only lower bounds.

    @property
    def disk(self) -> int:
        return self.download + self.conversion

    def require_fit(self, name: str, memory: int | None, output: Path) -> None:
        """Raise an error unless the model fits in device memory and on disk.

        `name` is the model's name, for the message. `output` is the folder for the converted model.
        `memory` is the device's total memory in bytes. Free memory is not checked, since memory
        that is in use now may be free by the time of the load.
        """
        if memory and self.least_memory > memory:
            precision = f" in {self.precision}" if self.precision else ""
            remedy = "model" if self.precision == "int4" else "precision or model"
            raise OutOfMemoryError(
                f"{name} cannot fit: its weights need {format_bytes(self.least_memory)}"
                f"{precision}, and the device has {format_bytes(memory)} in all. No weights were "
                f"downloaded. Choose a smaller {remedy}, or another provider."
            )
        hub_cache.require_room(name, self.download, self.conversion, output)

    def summary(self, name: str) -> str:
        """Return a message that tells the user how much disk and memory the model `name` needs."""
        least = "at least " if self.is_least else ""
        parts = [f"a download of {format_bytes(self.download)}"] if self.download else []
        if self.download and self.conversion:
            precision = f" to {self.precision}" if self.precision else ""
            parts.append(f"{least}{format_bytes(self.disk)} of disk with its conversion{precision}")
        if self.weights:
            parts.append(
                f"{least or 'about '}{format_bytes(self.weights)} of memory for its weights"
            )
        return f"{name} takes {', '.join(parts) or 'a download of unknown size'}."


def download_gate(
    precision: str | None,
    target: Capabilities,
    memory: int | None,
    output: Path,
    announce: Callable[[str], None],
    for_here: bool = True,
) -> Gate:
    """Return a callback that checks a model's size before its weights are downloaded.

    Pass the callback to `hub.gated_by`. The callback raises an error if the model cannot fit, and
    otherwise calls `announce` with a message about the sizes.

    `memory` is the device's total memory in bytes, and `output` is the folder for the converted
    model. Set `for_here` to false if the model will run on another machine. `memory` is then not a
    limit, and only guides the choice of precision.
    """

    def check(pending: Pending) -> bool:
        needs = needs_of(
            pending, estimate_of(pending, precision, target, memory), precision, target
        )
        needs.require_fit(pending.hub_id, memory if for_here else None, output)
        announce(needs.summary(pending.hub_id))
        return True

    return check


def estimate_of(
    pending: Pending, precision: str | None, target: Capabilities, memory: int | None
) -> "ConversionEstimate | None":
    """Estimate the size of a checkpoint's ONNX conversion before the weights are downloaded.

    The estimate is based on config.json. `memory` is the device's total memory in bytes, and guides
    the choice of precision if `precision` is None.

    Returns None unless the download is a safetensors checkpoint of a family that genloop converts.
    """
    from genloop_models import families

    is_checkpoint = all(name.endswith(".safetensors") for name in pending.sizes)
    kind = str(read_json(pending.folder, "config.json").get("model_type")) if is_checkpoint else ""
    if kind not in families.FAMILIES:
        return None
    from genloop_models.convert.estimate import ConversionEstimate

    return ConversionEstimate(pending.folder, precision, target, memory)


def needs_of(
    pending: Pending,
    estimate: "ConversionEstimate | None",
    precision: str | None,
    target: Capabilities,
) -> Needs:
    """Return the disk space and memory that a model needs, before its weights are downloaded.

    `estimate` predicts the size of the model's ONNX conversion. Without an estimate, the result is
    based on the sizes of the files to download.
    """
    if estimate:
        weights, least = estimate.sizes()
        return Needs(pending.nbytes, weights, weights, least, estimate.chosen.precision)
    if all(name.endswith(".safetensors") for name in pending.sizes):
        return Needs(pending.nbytes)  # onnxruntime-genai's builder will convert it.
    if all(map(is_gguf_name, pending.sizes)):
        return _of_gguf(pending, precision, target)
    # An ONNX package is loaded as it is. Only its largest file is surely the decoder's, and the
    # CPU memory-maps that file.
    least = 0 if target.name == "cpu" else max(pending.sizes.values())
    return Needs(pending.nbytes, 0, pending.nbytes, least)


def _of_gguf(pending: Pending, precision: str | None, target: Capabilities) -> Needs:
    """Return a lower bound on the disk space and memory that a GGUF download needs.

    The bound assumes that conversion to ONNX does not shrink the tensors. That holds only if they
    are already quantised, judging by the file's name, and no `precision` is requested. Otherwise
    only the download's size is reported.
    """
    model = {name: size for name, size in pending.sizes.items() if not is_encoder(name)}
    if precision or not all(re.search(r"q\d", name, re.I) for name in model):
        return Needs(pending.nbytes)
    # The CPU maps its weights, and up to half of them are tables of which it reads a few rows.
    least = sum(model.values()) // (2 if target.name == "cpu" else 1)
    return Needs(pending.nbytes, pending.nbytes, pending.nbytes, least, is_least=True)
