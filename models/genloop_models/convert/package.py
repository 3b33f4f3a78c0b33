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
from genloop_models.checkpoint.exported_weights import OnnxCheckpoint
from genloop_models.checkpoint.merged import MergedCheckpoint
from genloop_models.checkpoint.safetensors import LM_HEAD, TOKEN_TABLE, Checkpoint, StorageForm
from genloop_models.convert import genai_config
from genloop_models.convert.graphs.assistant import build_assistant
from genloop_models.convert.graphs.audio import build_audio
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.decoder import build_decoder, build_mtp
from genloop_models.convert.graphs.embedding import build_embedding
from genloop_models.convert.graphs.experts import warn_about_moe_fallback
from genloop_models.convert.graphs.residual import fold_layer_scalars, with_residual_scales
from genloop_models.convert.graphs.vision import build_vision
from genloop_models.convert.quantize.grid import mark_on_grid
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.staging import companion_files, copy_files
from genloop_models.convert.weights import WeightFile
from genloop_models.errors import ModelError, warn
from genloop_models.families.architecture import (
    Architecture,
    AudioConfig,
    Conformer,
    VisionConfig,
    VisionTower,
)
from genloop_models.families.assistant import read_assistant
from genloop_models.media.audio import AUDIO_SETTINGS_FILE, LogMel, RawFrames, read_audio_settings
from genloop_models.media.images import ImageSettings
from genloop_models.package.adapter import MAIN_TEMPLATES, TEMPLATE_FILES, TOKENIZER_FILES, Adapter
from genloop_models.package.assistant import GRAPH as ASSISTANT_GRAPH

_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"


def build_graphs(
    model: Architecture, recipe: Recipe, forms: Mapping[str, StorageForm] | None = None
) -> tuple[dict[str, ir.Model], WeightFile]:
    """Build all the ONNX graphs of a model, without reading any weights.

    Return the graphs, keyed by a role such as "decoder" or "vision", and the layout of their shared
    weight file. `recipe` holds the conversion settings. For a GGUF file, `forms` gives each
    matrix's storage format.
    """
    weights = WeightFile(recipe.on_grid, forms)
    # For other GGUF imports, a note at every load says what the experts cost.
    if not forms or recipe.bits == 4:
        warn_about_moe_fallback(model, recipe)
    recipe = recipe.for_model(model).with_head_precision(model)
    epsilon, offset = model.norm_epsilon, model.norm_offset
    graphs = {"decoder": TransformerBuilder("decoder", weights, recipe, epsilon, offset)}
    # The MTP head is built first, so that it is the decoder's norm that guides the rounding of
    # their shared LM head.
    if model.mtp_layer:
        graphs["mtp"] = TransformerBuilder("mtp", weights, recipe, epsilon, offset)
        build_mtp(graphs["mtp"], model, model.mtp_layer)
    build_decoder(graphs["decoder"], model)
    if model.placeholder_ids:
        graphs["embedding"] = TransformerBuilder("embedding", weights, recipe, epsilon)
        build_embedding(graphs["embedding"], model)
    recipe = recipe.for_encoder()
    if model.images:
        encoder = model.images.encoder
        graphs["vision"] = TransformerBuilder("vision", weights, recipe, encoder.norm_epsilon)
        build_vision(graphs["vision"], model, encoder)
    if audio := model.audio:
        graphs["audio"] = TransformerBuilder("audio", weights, recipe, audio.encoder.norm_epsilon)
        build_audio(graphs["audio"], model, audio.encoder)
    return {part: graph.to_model() for part, graph in graphs.items()}, weights


def write_package_skeleton(
    config_folder: Path,
    base_checkpoint: Checkpoint,
    output: Path,
    recipe: Recipe,
    adapter: Adapter | None = None,
) -> tuple[WeightFile, Checkpoint]:
    """Write every file of a converted model to `output`, except the weight file.

    Return the weight file's layout, and the checkpoint to fill it from: `base_checkpoint` with any
    adapter merged in. `config_folder` holds config.json and the tokenizer.
    """
    model, merged = families.read_architecture(files.read_json(config_folder, "config.json")), None
    if adapter:
        is_tied = model.tied_head and not base_checkpoint.matrices_differ(LM_HEAD, TOKEN_TABLE)
        merged = MergedCheckpoint(base_checkpoint, adapter, replace(model, tied_head=is_tied))
    checkpoint: Checkpoint = merged or base_checkpoint
    recipe = mark_on_grid(recipe, base_checkpoint, merged.adapted_names if merged else ())
    # Some fine-tuned checkpoints have trained a head of their own, yet still declare it tied.
    if model.tied_head and checkpoint.matrices_differ(LM_HEAD, TOKEN_TABLE):
        model = replace(model, tied_head=False)
    model = _without_absent_encoders(model, checkpoint)
    # transformers drops the MTP head when it saves a model, whatever config.json says.
    if not any(name.startswith("mtp.") for name in checkpoint.entries):
        model = replace(model, mtp_layer=None)
    elif not model.mtp_layer:
        warn(
            f"The MTP head of {config_folder} is not converted, so it will not draft. genloop "
            "takes only Qwen3.5's head of one layer that shares the model's embeddings."
        )
    recipe = with_residual_scales(recipe, model, checkpoint)
    graphs, weights = build_graphs(model, recipe, checkpoint.forms)
    checkpoint.check(weights.required_shapes)
    if model.omitted_part:
        warn(f"{model.omitted_part} is not converted: the package will read only text.")
    write_graphs_and_configs(config_folder, output, model, graphs)
    if adapter:
        _copy_tokenizer(adapter, output)
    return weights, checkpoint


def write_assistant_skeleton(
    config_folder: Path, checkpoint: Checkpoint, output: Path, recipe: Recipe
) -> tuple[WeightFile, Checkpoint]:
    """Write the config.json and ONNX graph of Gemma 4's assistant draft model, but no weights.

    Return the weight file's layout, and the `checkpoint` argument unchanged.
    """
    assistant = read_assistant(files.read_json(config_folder, "config.json"))
    if isinstance(checkpoint, OnnxCheckpoint) or checkpoint.matrices_differ(LM_HEAD, TOKEN_TABLE):
        assistant = replace(assistant, model=replace(assistant.model, tied_head=False))
    recipe = with_residual_scales(mark_on_grid(recipe, checkpoint), assistant.model, checkpoint)
    if not recipe.layer_rescales:  # A draft step is so short that every kernel counts.
        recipe = fold_layer_scalars(recipe, assistant.model, checkpoint)
    graph, weights = build_assistant(assistant, recipe, checkpoint.forms)
    checkpoint.check(weights.required_shapes)
    copy_files(config_folder, ["config.json"], output)
    (output / ASSISTANT_GRAPH).write_bytes(ir.to_proto(graph).SerializeToString())
    return weights, checkpoint


def _without_absent_encoders(model: Architecture, checkpoint: Checkpoint) -> Architecture:
    """Return a copy of `model` that omits any encoder with no weights in the checkpoint."""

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
    if model.model_type == "gemma4" and not model.placeholder_ids:
        model = replace(model, model_type="gemma4_text")
    return model


def write_graphs_and_configs(
    config_folder: Path, output: Path, model: Architecture, graphs: dict[str, ir.Model]
) -> None:
    """Write a converted model's ONNX graphs, configuration and tokenizer to `output`."""
    config = files.read_json(config_folder, "config.json")
    copy_files(config_folder, companion_files(config_folder), output)
    generation = files.read_json(config_folder, "generation_config.json")
    description = genai_config.genai_config(model, graphs, config, generation)
    _write_json(output / "genai_config.json", description)
    if model.images:
        settings = _image_settings(config_folder, model.images)
        processor = genai_config.image_processor_config(settings)
        _write_json(output / genai_config.IMAGE_PROCESSOR_FILE, processor)
    if model.audio:
        extractor = genai_config.audio_extractor_config(_audio_settings(config_folder, model.audio))
        _write_json(output / AUDIO_SETTINGS_FILE, extractor)
    for part, graph in graphs.items():
        path = output / genai_config.GRAPH_FILES[part]
        path.write_bytes(ir.to_proto(graph).SerializeToString())


def _image_settings(config_folder: Path, images: VisionConfig) -> ImageSettings:
    """Return the image preprocessing settings for the checkpoint in `config_folder`.

    The vision encoder's own patch size and pooling size override those in the preprocessor's files.
    """
    encoder = images.encoder
    return replace(
        ImageSettings.read(config_folder),
        patch_size=encoder.patch_size,
        pooling_kernel_size=encoder.pooling_size if isinstance(encoder, VisionTower) else 1,
    )


def _audio_settings(config_folder: Path, audio: AudioConfig) -> LogMel | RawFrames:
    """Return the audio feature extractor's settings for the checkpoint in `config_folder`.

    The feature size comes from the audio encoder. Raise ModelError if the extractor is of the wrong
    kind for the encoder.
    """
    expected = LogMel() if isinstance(audio.encoder, Conformer) else RawFrames()
    settings = read_audio_settings(config_folder, expected)
    if type(settings) is not type(expected):
        raise ModelError(
            f"The audio feature extractor that {config_folder} names is not for the audio encoder "
            "in its config.json. Take processor_config.json from the same model."
        )
    return replace(settings, feature_size=audio.encoder.feature_size)


def _copy_tokenizer(adapter: Adapter, package: Path) -> None:
    """Copy a LoRA adapter's tokenizer and chat template into a converted model's folder.

    The base model's tokenizer or template is kept if the adapter has no replacement.
    """
    names = [name for name in TOKENIZER_FILES if files.has_file(adapter.folder, name)]
    settings = files.read_json(adapter.folder, _TOKENIZER_CONFIG_FILE)
    inherited = files.read_json(package, _TOKENIZER_CONFIG_FILE).get("chat_template")
    has_template = settings.get("chat_template") or set(names) & set(MAIN_TEMPLATES)
    if has_template:
        for name in TEMPLATE_FILES:  # A template file of the base model's could take precedence.
            (package / name).unlink(missing_ok=True)
    copy_files(adapter.folder, names, package)
    if inherited and not has_template and _TOKENIZER_CONFIG_FILE in names:
        _write_json(package / _TOKENIZER_CONFIG_FILE, settings | {"chat_template": inherited})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
