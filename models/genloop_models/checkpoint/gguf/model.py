"""Presents a GGUF model as a checkpoint: its weights, configuration and tokenizer."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from genloop_models.checkpoint.gguf.decoder import Config, Weights, read_decoder
from genloop_models.checkpoint.gguf.encoders import has_encoders_for, read_encoders
from genloop_models.checkpoint.gguf.header import GgufHeader, read_header
from genloop_models.checkpoint.gguf.parts import find_gguf_files, is_ollama_manifest
from genloop_models.checkpoint.gguf.templates import ollama_chat_template
from genloop_models.checkpoint.gguf.tokenizer import GgufVocabulary
from genloop_models.checkpoint.safetensors import Checkpoint, Floats, StorageForm, TensorEntry
from genloop_models.errors import ModelError, warn

ENCODER_TENSOR = re.compile(r"(vision|audio)_|embed_(vision|audio)\.")
_MEDIA_TOKENS = {
    "vision_config": {
        "boi_token_id": "<|image>",
        "image_token_id": "<|image|>",
        "eoi_token_id": "<image|>",
    },
    "audio_config": {
        "boa_token_id": "<|audio>",
        "audio_token_id": "<|audio|>",
        "eoa_token_index": "<audio|>",
    },
}
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True)
class GgufModel:
    """A GGUF model, translated to transformers' tensor names and settings."""

    header: GgufHeader
    config: Config  # What its `config.json` would hold.
    weights: Weights
    vocabulary: GgufVocabulary
    fallback_template: str | None  # The chat template to use if the file has none.

    def write_settings(self, folder: Path) -> None:
        """Write the configuration and tokenizer files to `folder`, in transformers' format."""
        files = {"config.json": self.config, "generation_config.json": self._generation_config()}
        if self.vocabulary.ids:
            files["tokenizer.json"] = self.vocabulary.tokenizer_json()
            files["tokenizer_config.json"] = self.vocabulary.tokenizer_config()
            if self.fallback_template:
                files["tokenizer_config.json"].setdefault("chat_template", self.fallback_template)
        for name, content in files.items():
            text = json.dumps(content, indent=None if name == "tokenizer.json" else 2)
            (folder / name).write_text(text + "\n", "utf-8")

    def _generation_config(self) -> Config:
        keys = self.header.metadata_under("general.sampling")
        given = {ours: keys.get(theirs, float) for theirs, ours in _SAMPLING.items()}
        found: Config = {key: round(value, 6) for key, value in given.items() if value is not None}
        if (count := keys.get("top_k", int)) and count > 0:
            found["top_k"] = count
        found["do_sample"] = bool(found.keys() - {"repetition_penalty"})
        if banned := self.header.metadata.token_ids("tokenizer.ggml.suppress_tokens"):
            found["suppress_tokens"] = banned
        return found


class GgufCheckpoint(Checkpoint):
    """Lets the ONNX converter read a GGUF model's weights like a safetensors checkpoint's."""

    def __init__(self, model: GgufModel, forms: Mapping[str, StorageForm]) -> None:
        # `forms` gives the storage format that each matrix will have in the ONNX model.
        self.folder, self.forms, self._weights = model.header.path, forms, model.weights
        self.entries = {
            name: TensorEntry(own.tensor.name, own.tensor.path, "F32", own.shape, own.tensor.offset)
            for name, own in model.weights.items()
        }

    def rows(self, name: str, start: int, stop: int) -> Floats:
        return self._weights[name].float_rows(start, stop)

    def component_rows(self, name: str, component: int, start: int, stop: int) -> NDArray[Any]:
        return self._weights[name].component_rows(component, start, stop)

    def require(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in expected_shapes.items():
            if name not in self._weights:
                raise ModelError(
                    f"{self.folder} lacks a tensor that its metadata calls for, which a checkpoint "
                    f"names {name}. The file is damaged, or of an unknown variant."
                )
            if self._weights[name].shape != shape:
                raise self._weights[name].shape_error(str(list(shape)))

    def check(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise ModelError unless the file has all the expected tensors, in the expected shapes.

        An unexpected tensor in the decoder is an error too.
        """
        self.require(expected_shapes)
        # llama.cpp would use such a tensor, so ignoring it would change the model's results.
        if unused := [n for n in self.unused_names(expected_shapes) if not ENCODER_TENSOR.match(n)]:
            raise ModelError(
                f"{self.folder} has the tensor {self.entries[unused[0]].name!r:.80}, for which "
                "genloop has no place in this architecture. Try the safetensors checkpoint."
            )


def read_gguf_model(path: Path, with_encoders: bool = True) -> GgufModel:
    """Open a GGUF model, reading only its headers and small tensors. Matrices are read on demand.

    `path` is the model's first GGUF file, or its ollama manifest. If `with_encoders` is false,
    Gemma 4's vision and audio encoders are left out.
    """
    parts = find_gguf_files(path)
    header = read_header(parts.shards)
    config, weights = read_decoder(header)
    vocabulary, template = GgufVocabulary(header, config.get("vocab_size")), None
    # Only ollama writes this key. Any other file with no template is a base model.
    if is_ollama_manifest(path) or header.metadata.has("tokenizer.ggml.eos_token_ids"):
        is_e2b_or_e4b = "embed_tokens_per_layer.weight" in weights
        template = ollama_chat_template(config["model_type"], is_e2b_or_e4b)
    if config["model_type"] == "gemma4_text":
        width = config["hidden_size"]
        if with_encoders and (found := _find_encoders(header, parts.mmproj_files, width)):
            root, encoder_weights = read_encoders(found)
            config = _multimodal_config(config, root, vocabulary)
            weights = weights | encoder_weights
    elif any(name.startswith("v.") for name in header.tensors):
        warn(f"The vision encoder in {header.path} is not converted: it will read only text.")
    return GgufModel(header, config | vocabulary.special_ids(), weights, vocabulary, template)


def has_inline_encoders(path: Path) -> bool:
    """Return whether a model's main GGUF file also contains a vision or audio encoder.

    ollama stores encoders that way, whereas llama.cpp uses a separate file.
    """
    return any(name.startswith("mm.") for name in read_header(find_gguf_files(path).shards).tensors)


def _find_encoders(header: GgufHeader, mmprojs: list[Path], hidden_size: int) -> GgufHeader | None:
    if has_encoders_for(header, hidden_size):
        return header
    for path in mmprojs:
        if has_encoders_for(other := read_header([path]), hidden_size):
            return other
    if mmprojs:
        warn(f"{mmprojs[0]} is another model's mmproj, so {header.path.name} will read only text.")
    return None


def _multimodal_config(
    text_config: Config, encoder_config: Config, vocabulary: GgufVocabulary
) -> Config:
    """Combine the decoder's and the encoders' settings into a multimodal model's config.json."""
    for tokens in (tokens for key, tokens in _MEDIA_TOKENS.items() if key in encoder_config):
        if missing := [token for token in tokens.values() if token not in vocabulary.ids]:
            raise ModelError(
                f"The model's vocabulary lacks {missing[0]}, which its mmproj needs. To run it on "
                "text alone, move the mmproj file out of its folder."
            )
        encoder_config |= {key: vocabulary.ids[token] for key, token in tokens.items()}
    # No key says so, but an image's tokens see each other in all sizes without per-layer inputs.
    looks_ahead = not text_config["hidden_size_per_layer_input"]
    own = {
        "use_bidirectional_attention": "vision" if looks_ahead else None,
        "pad_token_id": vocabulary.special_ids()["pad_token_id"],
    }
    return encoder_config | {
        "tie_word_embeddings": text_config["tie_word_embeddings"],
        "text_config": text_config | own,
    }
