"""Selecting a model's files from a folder or a Hub repository, by file name alone."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import get_args

from genloop_models.capabilities import Capabilities, Precision
from genloop_models.errors import ArgumentError, ModelError
from genloop_models.package import adapter

GENAI_CONFIG = "genai_config.json"
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

_DECODER = re.compile(r"(onnx/)?(decoder_model_merged|model)(?:_(\w+))?\.onnx")
# onnx-community's suffixes for each precision, by the type of the activations.
_VARIANTS = {
    "float32": {"int4": ["q4", "q4f16"], "int8": ["int8", "q8", "quantized", "uint8"]},
    "float16": {"int4": ["q4f16", "q4"], "int8": ["int8", "q8", "quantized", "uint8"]},
}


@dataclass(frozen=True)
class GraphPaths:
    """The paths of a model's ONNX files, relative to the model's folder."""

    decoder: str
    prefill: str | None = None  # A fixed-shape graph for prompts, if `decoder` takes one token.
    embedding: str | None = None
    vision: str | None = None
    images: str | None = None  # In a compiled package, the decoder for inputs with image tokens.
    audio: str | None = None
    mtp: str | None = None  # A multi-token prediction head, which drafts for the decoder.

    def names(self) -> list[str]:
        return [name for name in vars(self).values() if name]


def has_checkpoint(files: Collection[str]) -> bool:
    """Return whether a model's file names include full safetensors weights and config.json."""
    weights = {name for name in files if name.endswith(".safetensors") and "/" not in name}
    return bool(weights - {adapter.WEIGHTS}) and "config.json" in files


def has_adapter(files: Collection[str]) -> bool:
    """Return whether a model's file names include a LoRA adapter that genloop can merge.

    An adapter counts if it is on its own or beside a safetensors checkpoint. It does not count
    beside only an ONNX model, because an adapter cannot be merged into ONNX weights.
    """
    has_graphs = any(name.endswith(".onnx") for name in files)
    return adapter.CONFIG in files and (has_checkpoint(files) or not has_graphs)


def find_graphs(
    files: Collection[str], precision: str | None, capabilities: Capabilities
) -> GraphPaths | None:
    """Pick the ONNX files for `precision` from an export by optimum or onnx-community.

    For example, "int4" picks model_q4.onnx or model_q4f16.onnx. Returns None if `files` has no
    ONNX model.
    """
    matches = sorted(filter(None, map(_DECODER.fullmatch, files)), key=lambda m: m[0], reverse=True)
    variants = {match[3] or "fp32": match[0] for match in matches}
    if not variants:
        others = [name for name in files if name.endswith(".onnx") and "/" not in name]
        if len(others) > 1:
            raise ModelError(f"There are several graphs: {', '.join(others)}. Name the decoder's.")
        return GraphPaths(others[0]) if others else None
    suffixes = _VARIANTS[capabilities.activation_dtype]
    # Others' quantisation is of unknown quality, so by default a float variant is preferred.
    floats = ["fp32", "fp16"] if capabilities.activation_dtype == "float32" else ["fp16", "fp32"]
    default = [*floats, *suffixes["int4"], *suffixes["int8"], *variants]
    for variant in suffixes.get(precision, [precision]) if precision else default:
        if variant in variants:
            return find_companion_graphs(variants[variant], files)
    raise ArgumentError(
        f"This model has no {precision!r} variant. Its variants are: {', '.join(sorted(variants))}."
    )


def find_companion_graphs(decoder: str, files: Collection[str]) -> GraphPaths:
    """Return the ONNX file `decoder` together with its embedding and vision graphs from `files`.

    For example, decoder_model_merged_q4.onnx goes with embed_tokens_q4.onnx, or failing that with
    embed_tokens.onnx.
    """
    match = _DECODER.fullmatch(decoder)
    if not match or match[2] == "model":
        return GraphPaths(decoder)

    def part(stem: str) -> str | None:
        suffixes = [f"_{match[3]}", ""] if match[3] else [""]
        names = (f"{match[1] or ''}{stem}{suffix}.onnx" for suffix in suffixes)
        return next((name for name in names if name in files), None)

    return GraphPaths(decoder, embedding=part("embed_tokens"), vision=part("vision_encoder"))
