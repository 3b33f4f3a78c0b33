"""Runs one conversion: picks a converter, writes the ONNX graphs, then writes the weights."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal

from genloop_models import families, files
from genloop_models.capabilities import Capabilities, Precision
from genloop_models.checkpoint.compressed import CompressedCheckpoint
from genloop_models.checkpoint.safetensors import Checkpoint
from genloop_models.convert import oga_builder, staging
from genloop_models.convert.recipe import Recipe
from genloop_models.errors import ModelError
from genloop_models.families.assistant import read_assistant
from genloop_models.package.adapter import Adapter
from genloop_models.package.assistant import EXPORTED_GRAPH, is_assistant
from genloop_models.package.variants import has_checkpoint

if TYPE_CHECKING:
    from genloop_models.convert.weights import WeightFile

ProgressCallback = Callable[[int, int], None]  # Bytes done, and bytes in all.

AS_STORED: Final = "gguf"  # In place of a precision: keep a GGUF file's own quantisation.
NOTE_KEY = "genloop_note"  # The config.json key that says which GGUF weights were not kept.
PrecisionOrStored = Precision | Literal["gguf"]


@dataclass(frozen=True)
class ConversionJob:
    """A request to convert one checkpoint, to one precision, for one provider."""

    checkpoint: Path
    precision: PrecisionOrStored
    capabilities: Capabilities
    adapter: Adapter | None
    device_bytes: int | None  # The device's total memory.

    @property
    def recipe(self) -> Recipe:
        precision: Precision = "int4" if self.precision == AS_STORED else self.precision
        return Recipe.choose(precision, self.capabilities)

    def write(self, output: Path, progress: ProgressCallback) -> None:
        from genloop_models.convert.graphs.graph import WEIGHT_FILE

        if started := self.write_skeleton(output):
            weights, source = started
            staging.require_space(output, weights.nbytes)
            weights.write(output / WEIGHT_FILE, source, progress)
        else:
            oga_builder.write_package(self.checkpoint, output, self.recipe)

    def would_reproduce(self, package: Path) -> bool:
        """Return whether running this conversion would reproduce the model folder `package`.

        Only a sample of the weights is compared. Every other file is compared in full.
        """
        from genloop_models.convert.comparing import is_same_package

        with tempfile.TemporaryDirectory() as scratch:
            started = self.write_skeleton(Path(scratch))
            # onnxruntime-genai's builder converts the model types that genloop does not know. Its
            # output is not checked, and is assumed to be the same.
            return not started or is_same_package(package, Path(scratch), *started)

    def write_skeleton(self, output: Path) -> "tuple[WeightFile, Checkpoint] | None":
        """Write every file of the converted model except the weight file.

        Return the weight file's layout, and the checkpoint to read the weights from. If genloop has
        no converter of its own for the architecture, write nothing and return None.
        """
        path, recipe = self.checkpoint, self.recipe
        if path.is_file():
            from genloop_models.convert.gguf_import import write_gguf_skeleton

            asked = None if self.precision == AS_STORED else self.precision
            return write_gguf_skeleton(
                path, output, asked, self.capabilities, self.device_bytes, NOTE_KEY
            )
        config = files.read_json(path, "config.json")
        check_supported(config)
        if self.adapter and config["model_type"] not in families.FAMILIES:
            raise ModelError(
                f"genloop cannot merge an adapter into a model of type {config['model_type']!r}. "
                "Merge it with PEFT's merge_and_unload, and give the result."
            )
        if is_assistant(config):
            from genloop_models.checkpoint.exported_weights import OnnxCheckpoint
            from genloop_models.convert.package import write_assistant_skeleton

            exported = OnnxCheckpoint(path, EXPORTED_GRAPH) if is_onnx_export(path) else None
            checkpoint = exported or CompressedCheckpoint(path)
            return write_assistant_skeleton(path, checkpoint, output, recipe)
        if config["model_type"] in families.FAMILIES:
            from genloop_models.convert.package import write_package_skeleton

            checkpoint = CompressedCheckpoint(path)
            return write_package_skeleton(path, checkpoint, output, recipe, self.adapter)
        return None  # onnxruntime-genai's builder converts the other architectures.


def check_supported(config: dict[str, Any]) -> None:
    """Raise ModelError if the model with this config.json cannot be converted."""
    model_type = config.get("model_type")
    if is_assistant(config):
        read_assistant(config)
    elif not isinstance(model_type, str) or model_type in families.FAMILIES:
        families.read_architecture(config)
    elif not oga_builder.is_installed():
        raise ModelError(
            f"genloop cannot convert a model of type {model_type!r}. It converts "
            f"{', '.join(families.FAMILIES)}. For more, install onnxruntime-genai's model builder "
            "(genloop's `builder` extra), or use a ready-made ONNX export."
        )


def is_onnx_export(source: Path) -> bool:
    """Return whether a folder holds an exported ONNX model instead of a safetensors checkpoint."""
    is_checkpoint = has_checkpoint([path.name for path in source.iterdir()])
    return not is_checkpoint and files.has_file(source, EXPORTED_GRAPH)
