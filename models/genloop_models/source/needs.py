"""What a model on the Hub will take: its download, its conversion, and the device's memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from genloop_models.capabilities import Capabilities
from genloop_models.checkpoint.gguf.parts import is_encoder, is_gguf_name
from genloop_models.errors import OutOfMemoryError, format_bytes
from genloop_models.files import read_json
from genloop_models.source import disks
from genloop_models.source.hub import Gate, Pending

if TYPE_CHECKING:
    from genloop_models.convert.estimate import Estimate


@dataclass(frozen=True)
class Needs:
    """In bytes. What is not known is 0."""

    download: int = 0
    conversion: int = 0
    weights: int = 0  # As they are loaded.
    least_memory: int = 0  # What the device must hold of them to generate text at all.
    precision: str | None = None
    is_least: bool = False  # The conversion and the weights may be larger than these.

    @property
    def disk(self) -> int:
        return self.download + self.conversion

    def require_fit(self, name: str, memory: int | None, output: Path) -> None:
        """`memory` is the device's total, since what is taken now may be free by the load."""
        if memory and self.least_memory > memory:
            precision = f" in {self.precision}" if self.precision else ""
            remedy = "model" if self.precision == "int4" else "precision or model"
            raise OutOfMemoryError(
                f"{name} cannot fit: its weights need {format_bytes(self.least_memory)}"
                f"{precision}, and the device has {format_bytes(memory)} in all. No weights were "
                f"downloaded. Choose a smaller {remedy}, or another provider."
            )
        disks.require_room(name, self.download, self.conversion, output)

    def summary(self, name: str) -> str:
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
    """Says what a download will take, and refuses one that cannot fit.

    Its conversion goes to `output`. Unless it is `for_here`, `memory` only guides its precision.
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
) -> "Estimate | None":
    """None unless these are a checkpoint's weights, and its configuration tells their sizes."""
    from genloop_models import families

    is_checkpoint = all(name.endswith(".safetensors") for name in pending.sizes)
    kind = str(read_json(pending.folder, "config.json").get("model_type")) if is_checkpoint else ""
    if kind not in families.FAMILIES:
        return None
    from genloop_models.convert.estimate import Estimate

    return Estimate(pending.folder, precision, target, memory)


def needs_of(
    pending: Pending, estimate: "Estimate | None", precision: str | None, target: Capabilities
) -> Needs:
    if estimate:
        weights, least = estimate.sizes()
        return Needs(pending.nbytes, weights, weights, least, estimate.chosen.precision)
    if all(name.endswith(".safetensors") for name in pending.sizes):
        return Needs(pending.nbytes)  # onnxruntime-genai's builder will convert it.
    if all(map(is_gguf_name, pending.sizes)):
        return _of_gguf(pending, precision, target)
    # An ONNX package is loaded as it is. Only its largest file is surely the decoder's, and the
    # CPU maps that.
    least = 0 if target.name == "cpu" else max(pending.sizes.values())
    return Needs(pending.nbytes, 0, pending.nbytes, least)


def _of_gguf(pending: Pending, precision: str | None, target: Capabilities) -> Needs:
    """Its tensors' types are inside the file. Quantised ones keep their size, or grow."""
    model = {name: size for name, size in pending.sizes.items() if not is_encoder(name)}
    if precision or not all(re.search(r"q\d", name, re.I) for name in model):
        return Needs(pending.nbytes)
    # The CPU maps its weights, and up to half of them are tables of which it reads a few rows.
    least = sum(model.values()) // (2 if target.name == "cpu" else 1)
    return Needs(pending.nbytes, pending.nbytes, pending.nbytes, least, is_least=True)
