"""Writes every file of a converted model except the weight file.

This is the first half of a conversion, and includes validating the checkpoint.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from genloop_models import families, files
from genloop_models.checkpoint.exported_weights import ExportedWeights
from genloop_models.checkpoint.merged import MergedCheckpoint
from genloop_models.checkpoint.safetensors import OWN_HEAD, TOKEN_TABLE, Checkpoint, Form
from genloop_models.convert import genai_config
from genloop_models.convert.graphs.assistant import build_assistant
from genloop_models.convert.graphs.audio import build_audio
from genloop_models.convert.graphs.blocks import ModelGraph
from genloop_models.convert.graphs.decoder import build_decoder, build_mtp
from genloop_models.convert.graphs.embedding import build_embedding
from genloop_models.convert.graphs.experts import warn_of_costs
from genloop_models.convert.graphs.residual import with_residual_scales, without_scalars
from genloop_models.convert.graphs.vision import build_vision
from genloop_models.convert.quantize.grid import with_grid
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.staging import companion_files, copy_files
from genloop_models.convert.weights import WeightFile
from genloop_models.errors import ModelError, warn
from genloop_models.families.architecture import Architecture, Audio, Conformer, Images, VisionTower
from genloop_models.families.assistant import describe_assistant
from genloop_models.media.audio import SETTINGS_FILE, LogMel, RawFrames, read_audio_settings
from genloop_models.media.images import ImageSettings
from genloop_models.package.adapter import MAIN_TEMPLATES, TEMPLATE_FILES, TOKENIZER_FILES, Adapter
from genloop_models.package.assistant import GRAPH as ASSISTANT_GRAPH

_TOKENIZER_SETTINGS = "tokenizer_config.json"


def build_graphs(
    model: Architecture, recipe: Recipe, forms: Mapping[str, Form] | None = None
) -> tuple[dict[str, ir.Model], WeightFile]:
    """Build all the ONNX graphs of a model, without reading any weights.

    Return the graphs, keyed by a role such as "decoder" or "vision", and the layout of their shared
    weight file. `recipe` holds the conversion settings. For a GGUF file, `forms` gives each
    matrix's storage format.
    """
    weights = WeightFile(recipe.on_grid, forms)
    # For other GGUF imports, a note at every load says what the experts cost.
    if not forms or recipe.bits == 4:
        warn_of_costs(model, recipe)
    recipe = recipe.for_model(model).with_head_of(model)
    graphs = {
        "decoder": ModelGraph("decoder", weights, recipe, model.norm_epsilon, model.norm_offset)
    }
    # The MTP head is built first, so that it is the decoder's norm that guides the rounding of
    # their shared LM head.
    if model.mtp_layer:
        graphs["mtp"] = ModelGraph("mtp", weights, recipe, model.norm_epsilon, model.norm_offset)
        build_mtp(graphs["mtp"], model, model.mtp_layer)
    build_decoder(graphs["decoder"], model)
    if model.placeholders:
        graphs["embedding"] = ModelGraph("embedding", weights, recipe, model.norm_epsilon)
        build_embedding(graphs["embedding"], model)
    if model.images:
        encoder = model.images.encoder
        graphs["vision"] = ModelGraph("vision", weights, recipe.for_encoder(), encoder.norm_epsilon)
        build_vision(graphs["vision"], model, encoder)
    if audio := model.audio:
        graphs["audio"] = ModelGraph(
            "audio", weights, recipe.for_encoder(), audio.encoder.norm_epsilon
        )
        build_audio(graphs["audio"], model, audio.encoder)
    return {part: graph.model() for part, graph in graphs.items()}, weights


def start_package(
    source: Path, base: Checkpoint, output: Path, recipe: Recipe, adapter: Adapter | None = None
) -> tuple[WeightFile, Checkpoint]:
    """Write every file of a package except the weight file.

    Return the weight file's layout, and the checkpoint to fill it from. `source` is the folder with
    config.json and the tokenizer. `base` has the weights, into which any adapter is merged.
    """
    model, merged = families.describe(files.read_json(source, "config.json")), None
    if adapter:
        is_tied = model.tied_head and not base.differs(OWN_HEAD, TOKEN_TABLE)
        merged = MergedCheckpoint(base, adapter, replace(model, tied_head=is_tied))
    checkpoint: Checkpoint = merged or base
    recipe = with_grid(recipe, base, merged.adapted if merged else ())
    # Some fine-tuned checkpoints have trained a head of their own, yet still declare it tied.
    if model.tied_head and checkpoint.differs(OWN_HEAD, TOKEN_TABLE):
        model = replace(model, tied_head=False)
    model = _without_absent_encoders(model, checkpoint)
    # transformers drops the MTP head when it saves a model, whatever config.json says.
    if not any(name.startswith("mtp.") for name in checkpoint.entries):
        model = replace(model, mtp_layer=None)
    elif not model.mtp_layer:
        warn(
            f"The MTP head of {source} is not converted, so it will not draft. genloop takes only "
            "Qwen3.5's head of one layer that shares the model's embeddings."
        )
    recipe = with_residual_scales(recipe, model, checkpoint)
    graphs, weights = build_graphs(model, recipe, checkpoint.forms)
    checkpoint.check(weights.needed)
    if model.omitted:
        warn(f"{model.omitted} is not converted: the package will read only text.")
    write_graphs(source, output, model, graphs)
    if adapter:
        _copy_tokenizer(adapter, output)
    return weights, checkpoint


def start_assistant(
    source: Path, checkpoint: Checkpoint, output: Path, recipe: Recipe
) -> tuple[WeightFile, Checkpoint]:
    """Write the config.json and ONNX graph of Gemma 4's assistant draft model.

    The weights are not written yet. Return the weight file's layout, and the checkpoint that will
    supply the weights. `source` is the folder with the draft model's config.json.
    """
    assistant = describe_assistant(files.read_json(source, "config.json"))
    if isinstance(checkpoint, ExportedWeights) or checkpoint.differs(OWN_HEAD, TOKEN_TABLE):
        assistant = replace(assistant, model=replace(assistant.model, tied_head=False))
    recipe = with_residual_scales(with_grid(recipe, checkpoint), assistant.model, checkpoint)
    if not recipe.scaled_layers:  # A draft step is so short that every kernel counts.
        recipe = without_scalars(recipe, assistant.model, checkpoint)
    graph, weights = build_assistant(assistant, recipe, checkpoint.forms)
    checkpoint.check(weights.needed)
    copy_files(source, ["config.json"], output)
    (output / ASSISTANT_GRAPH).write_bytes(ir.to_proto(graph).SerializeToString())
    return weights, checkpoint


def _without_absent_encoders(model: Architecture, checkpoint: Checkpoint) -> Architecture:
    """Return a copy of `model` without the encoders whose weights are not in the checkpoint."""

    def is_stored(part: str, encoder: object) -> bool:
        found = {name.partition(".")[0] for name in checkpoint.entries}
        has_tower = isinstance(encoder, VisionTower | Conformer)
        if f"embed_{part}" in found and (not has_tower or f"{part}_tower" in found):
            return True
        warn(f"{checkpoint.folder} has no weights for its {part} encoder, so that is left out.")
        return False

    if model.images and not is_stored("vision", model.images.encoder):
        model = replace(model, images=None)
    if model.audio and not is_stored("audio", model.audio.encoder):
        model = replace(model, audio=None)
    if model.model_type == "gemma4" and not model.placeholders:
        model = replace(model, model_type="gemma4_text")
    return model


def write_graphs(
    source: Path, output: Path, model: Architecture, graphs: dict[str, ir.Model]
) -> None:
    """Write the graphs, the settings and the tokenizer: every file of a package but its weights."""
    config = files.read_json(source, "config.json")
    copy_files(source, companion_files(source), output)
    generation = files.read_json(source, "generation_config.json")
    description = genai_config.genai_config(model, graphs, config, generation)
    _write_json(output / "genai_config.json", description)
    if model.images:
        processor = genai_config.image_processor(_image_settings(source, model.images))
        _write_json(output / genai_config.IMAGE_PROCESSOR, processor)
    if model.audio:
        extractor = genai_config.audio_extractor(_audio_settings(source, model.audio))
        _write_json(output / SETTINGS_FILE, extractor)
    for part, graph in graphs.items():
        (output / genai_config.GRAPH_FILES[part]).write_bytes(
            ir.to_proto(graph).SerializeToString()
        )


def _image_settings(source: Path, images: Images) -> ImageSettings:
    """Return the image preprocessing settings for the checkpoint in `source`.

    The token limit comes from the image processor's configuration. The patch size and pooling size
    come from the vision encoder.
    """
    encoder = images.encoder
    return replace(
        ImageSettings.read(source),
        patch_size=encoder.patch_size,
        pooling_kernel_size=encoder.pooling if isinstance(encoder, VisionTower) else 1,
    )


def _audio_settings(source: Path, audio: Audio) -> LogMel | RawFrames:
    """Return the audio feature extractor's settings for the checkpoint in `source`.

    The feature size comes from the audio encoder. Raise ModelError if the extractor is of the wrong
    kind for the encoder.
    """
    expected = LogMel() if isinstance(audio.encoder, Conformer) else RawFrames()
    settings = read_audio_settings(source, expected)
    if type(settings) is not type(expected):
        raise ModelError(
            f"The audio feature extractor that {source} names is not for the audio encoder in its "
            "config.json. Take processor_config.json from the same model."
        )
    return replace(settings, feature_size=audio.encoder.feature_size)


def _copy_tokenizer(adapter: Adapter, package: Path) -> None:
    """Copy a LoRA adapter's tokenizer and chat template into a converted model's folder.

    The base model's tokenizer or template is kept if the adapter has no replacement.
    """
    names = [name for name in TOKENIZER_FILES if files.has_file(adapter.folder, name)]
    settings = files.read_json(adapter.folder, _TOKENIZER_SETTINGS)
    inherited = files.read_json(package, _TOKENIZER_SETTINGS).get("chat_template")
    has_template = settings.get("chat_template") or set(names) & set(MAIN_TEMPLATES)
    if has_template:
        for name in TEMPLATE_FILES:  # A template file of the base model's could take precedence.
            (package / name).unlink(missing_ok=True)
    copy_files(adapter.folder, names, package)
    if inherited and not has_template and _TOKENIZER_SETTINGS in names:
        _write_json(package / _TOKENIZER_SETTINGS, settings | {"chat_template": inherited})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
