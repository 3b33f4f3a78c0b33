"""Predicts a conversion's precision and size from config.json, before the weights are downloaded.

The prediction builds the real ONNX graphs, so its sizes are normally exact. They can be off if:

- config.json declares a vision or audio encoder, but the checkpoint has no weights for it.
- config.json declares a tied LM head, but the checkpoint has a separate one.
- The model had 4-bit quantisation-aware training, but config.json does not say so.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from genloop_models import families
from genloop_models.capabilities import Capabilities
from genloop_models.convert.default import PrecisionChoice, default_precision
from genloop_models.convert.package import build_graphs, write_graphs_and_configs
from genloop_models.convert.quantize.grid import is_declared_for_q4_0
from genloop_models.convert.recipe import Recipe, parse_precision
from genloop_models.convert.weights import WeightFile
from genloop_models.errors import GenloopWarning
from genloop_models.families.architecture import Architecture
from genloop_models.files import read_json

# The encoders' weights, which load on first use and so take no memory for text.
_ENCODER_PREFIXES = ("vision", "audio", "embed_vision", "embed_audio")
_PER_LAYER_TABLE = "embed_tokens_per_layer"


class WeightSizes(NamedTuple):
    """The size of a converted model's weights."""

    total_bytes: int
    resident_bytes: int  # The part that the device must hold to generate text.


class ConversionEstimate:
    """Predicts the precision and size of a converted model, before any weights are downloaded.

    `folder` must hold the checkpoint's config.json, with a model type from `families.FAMILIES`.
    """

    def __init__(
        self,
        folder: Path,
        precision: str | None,
        capabilities: Capabilities,
        device_bytes: int | None,
    ) -> None:
        config = read_json(folder, "config.json")
        self._folder, self._capabilities = folder, capabilities
        self._model = families.read_architecture(config)
        is_declared = is_declared_for_q4_0(folder)
        settings = config.get("quantization_config") or config.get("compression_config")
        self._is_packed = bool(settings) and not is_declared
        if precision:
            self.precision_choice = PrecisionChoice(parse_precision(precision))
        elif is_declared or self._is_packed:
            self.precision_choice = PrecisionChoice("int4")
        else:
            self.precision_choice = default_precision(config, capabilities, device_bytes)
        self._recipe = Recipe.choose(self.precision_choice.precision, capabilities)

    def sizes(self) -> WeightSizes:
        recipe = self._recipe
        if recipe.for_model(self._model).expert_kernel == "grouped":
            recipe = replace(recipe, expert_kernel="dense")  # The same weights, in far fewer nodes.
        weights = self._build(recipe)[1]
        # The CPU memory-maps its weights, so it reads only the table rows that it looks up.
        mapped = [_PER_LAYER_TABLE] if self._capabilities.name == "cpu" else []
        spared = (*_ENCODER_PREFIXES, *mapped)
        held = (m for m in weights.layouts.values() if not m.matrix.name.startswith(spared))
        return WeightSizes(weights.nbytes, sum(region.nbytes for m in held for region in m.regions))

    def write_graphs(self, output: Path) -> None:
        """Write the ONNX graphs and settings to `output`, without weights, to preview the model."""
        write_graphs_and_configs(self._folder, output, self._model, self._build(self._recipe)[0])

    def _build(self, recipe: Recipe) -> tuple[dict[str, ir.Model], WeightFile]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", GenloopWarning)  # The real conversion will warn.
            if self._is_packed and recipe.bits == 4:
                recipe = _with_layers_on_grid(recipe, self._model)
            return build_graphs(self._model, recipe)


def _with_layers_on_grid(recipe: Recipe, model: Architecture) -> Recipe:
    """Return a copy of `recipe` that marks the decoder layers' weights as already 4-bit.

    A real conversion finds this out by reading the weights, which an estimate does not have.
    """
    names = build_graphs(model, replace(recipe, expert_kernel="dense"))[1].required_shapes
    # A compressed-tensors checkpoint quantises only the decoder layers.
    packed = frozenset(name for name in names if name.startswith("layers."))
    return replace(recipe, on_grid=packed, is_mostly_on_grid=True)
