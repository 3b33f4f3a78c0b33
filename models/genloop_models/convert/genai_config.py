"""Builds the JSON files that tell genloop or onnxruntime-genai how to run a converted model."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import onnx_ir as ir

from genloop_models.families.architecture import Architecture, ShortConv
from genloop_models.media.audio import AUDIO_SETTINGS_FILE, LogMel, RawFrames
from genloop_models.media.clips import SAMPLE_RATE
from genloop_models.media.images import ImageSettings

GRAPH_FILES = {
    "decoder": "model.onnx",
    "embedding": "embedding.onnx",
    "vision": "vision.onnx",
    "audio": "audio.onnx",
    "mtp": "mtp.onnx",
}
IMAGE_PROCESSOR_FILE = "image_processor.json"

_SEARCH_KEYS: dict[str, tuple[type, ...]] = {
    "do_sample": (bool,),
    "repetition_penalty": (int, float),
    "temperature": (int, float),
    "top_k": (int,),
    "top_p": (int, float),
}
_CACHE_NAMES = {
    "inputs": {
        "past_key_names": "past_key_values.%d.key",
        "past_value_names": "past_key_values.%d.value",
    },
    "outputs": {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"},
}


def genai_config(
    model: Architecture,
    graphs: Mapping[str, ir.Model],
    config: dict[str, Any],
    generation_config: dict[str, Any],
) -> dict[str, Any]:
    """Return the content of genai_config.json.

    `config` and `generation_config` are the checkpoint's config.json and generation_config.json.
    """
    parts = {part: _graph_entry(part, graph) for part, graph in graphs.items()}
    for side, names in _CACHE_NAMES.items():
        parts["decoder"][side] |= names
    parts["decoder"] |= {
        "hidden_size": model.hidden_size,
        "head_size": model.layers[0].head_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.layers[0].kv_heads,
        "num_hidden_layers": len(model.layers),
    }
    if speech := parts.pop("audio", None):
        speech["inputs"] = {"audio_embeds": "input_features"}
        parts["speech"] = speech | {"config_filename": AUDIO_SETTINGS_FILE}
    elif model.images:
        # Without this entry, onnxruntime-genai looks for an audio encoder's settings.
        parts["speech"] = {"config_filename": ""}
    _add_state_names(parts["decoder"], model)
    if mtp := parts.get("mtp"):
        del mtp["session_options"]
        mtp["inputs"] |= _CACHE_NAMES["inputs"]
        mtp["outputs"] = {"logits": "logits", "hidden_states": "hidden_states_out"}
        mtp["outputs"] |= _CACHE_NAMES["outputs"]
    description = {
        "type": model.model_type,
        "vocab_size": model.vocab_size,
        "context_length": model.context_length,
        **_special_tokens([generation_config, config, config.get("text_config") or {}]),
        **parts,
    }
    description |= {f"{kind}_token_id": id_ for kind, id_ in model.placeholder_ids.items()}
    if model.images:
        parts["vision"]["config_filename"] = IMAGE_PROCESSOR_FILE
    search = {
        "do_sample": False,
        **{
            k: generation_config[k]
            for k, types in _SEARCH_KEYS.items()
            if type(generation_config.get(k)) in types
        },
        "max_length": model.context_length,
        "past_present_share_buffer": not (model.images and model.images.bidirectional),
    }
    return {"model": description, "search": search}


def _add_state_names(decoder: dict[str, Any], model: Architecture) -> None:
    """Add the names of the recurrent and convolution state tensors to the decoder's settings.

    Only onnxruntime-genai needs them. genloop finds the state in the graph.
    """
    for recurrence in {layer.recurrence for layer in model.layers if layer.recurrence}:
        for kind in ("conv",) if isinstance(recurrence, ShortConv) else ("conv", "recurrent"):
            decoder["inputs"][f"past_{kind}_names"] = f"past.%d.{kind}"
            decoder["outputs"][f"present_{kind}_names"] = f"present.%d.{kind}"
        if isinstance(recurrence, ShortConv):
            types = ["conv" if layer.recurrence else "full_attention" for layer in model.layers]
            decoder |= {"layer_types": types, "conv_cache_size": recurrence.kernel_size - 1}


def _graph_entry(role: str, model: ir.Model) -> dict[str, Any]:
    """Return the genai_config.json entry of the ONNX graph with a role such as "decoder".

    The entry omits the inputs and outputs for the KV cache and the recurrent state.
    """
    inputs, outputs = (
        {value.name: value.name for value in values if value.name and "." not in value.name}
        for values in (model.graph.inputs, model.graph.outputs)
    )
    return {
        "filename": GRAPH_FILES[role],
        "session_options": {"provider_options": []},
        "inputs": inputs,
        "outputs": outputs,
    }


def _special_tokens(configs: list[dict[str, Any]]) -> dict[str, int | list[int]]:
    def declared(key: str) -> list[int]:
        values = [source.get(key) for source in configs]
        ids = [id_ for value in values for id_ in (value if isinstance(value, list) else [value])]
        return list(dict.fromkeys(id_ for id_ in ids if type(id_) is int and id_ >= 0))

    tokens: dict[str, int | list[int]] = {}
    if stops := declared("eos_token_id"):
        tokens["eos_token_id"] = stops
    if starts := declared("bos_token_id"):
        tokens["bos_token_id"] = starts[0]
    if pads := declared("pad_token_id") or stops:
        tokens["pad_token_id"] = pads[0]
    return tokens


def image_processor_config(settings: ImageSettings) -> dict[str, Any]:
    """Return the image processor's settings in onnxruntime-genai's format."""
    sizes = {
        "patch_size": settings.patch_size,
        "max_soft_tokens": settings.max_soft_tokens,
        "pooling_kernel_size": settings.pooling_kernel_size,
    }
    steps = (
        {"name": "decode", "type": "DecodeImage", "attrs": {"color_space": "RGB"}},
        {"name": "patches", "type": "Gemma4ImageTransform", "attrs": sizes},
    )
    return {"processor": {"name": "gemma4", "transforms": [{"operation": step} for step in steps]}}


def audio_extractor_config(settings: LogMel | RawFrames) -> dict[str, Any]:
    """Return the audio feature extractor's settings in onnxruntime-genai's format."""
    if isinstance(settings, LogMel):
        kind, values = "Gemma4LogMel", asdict(settings)
    else:
        kind = "Gemma4Audio"
        values = {"type": "raw_frames", "audio_samples_per_token": settings.feature_size}
    steps = (
        {"name": "decode", "type": "AudioDecoder"},
        {"name": "frames", "type": kind, "attrs": values | {"sampling_rate": SAMPLE_RATE}},
    )
    return {"feature_extraction": {"sequence": [{"operation": step} for step in steps]}}
