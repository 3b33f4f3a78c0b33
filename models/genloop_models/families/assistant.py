"""Reads the configuration of Gemma 4's assistants, its draft models for speculative decoding.

Each assistant is made for one size of Gemma 4, its target. It takes two inputs from the target: a
token's embedding, and the hidden state from which that token was sampled.

An assistant attends to the target's KV cache, and has none of its own. Each assistant layer reads
the cache of the target's last layer of the same type, either sliding-window or full attention.
"""

from dataclasses import dataclass, replace
from typing import Any

from genloop_models.errors import ModelError
from genloop_models.families import gemma4
from genloop_models.families.architecture import Architecture, DecoderLayer
from genloop_models.families.quantization import check_quantization
from genloop_models.package.assistant import MODEL_TYPES
from genloop_models.package.section import Section


@dataclass(frozen=True)
class CentroidHead:
    """The settings of an LM head that computes logits for only part of the vocabulary.

    The vocabulary is split into `num_centroids` clusters of equal size. Only the `top_k` clusters
    whose centroids best match the hidden state get logits.
    """

    num_centroids: int
    top_k: int


@dataclass(frozen=True)
class AssistantArchitecture:
    """The structure and sizes of a Gemma 4 assistant, the small model that drafts tokens."""

    model: Architecture  # Its own layers.
    target_hidden_size: int
    centroids: CentroidHead | None

    @property
    def layers_by_type(self) -> dict[str, DecoderLayer]:
        """Map each attention type, "sliding" or "full", to a draft model layer of that type.

        All layers of one type have the same sizes.
        """
        return {layer_type(layer): layer for layer in self.model.layers}


def layer_type(layer: DecoderLayer) -> str:
    return "sliding" if layer.window else "full"


def read_assistant(config_json: dict[str, Any]) -> AssistantArchitecture:
    """Return the structure of Gemma 4's assistant draft model, given its config.json.

    Raise ModelError if a setting is unsupported.
    """
    root = Section(config_json, "config.json")
    kind, text = root.choice("model_type", MODEL_TYPES), root.section("text_config")
    for section in (root, text):
        check_quantization(section)
    text.require_if_set("hidden_size_per_layer_input", 0)
    text.require_if_set("enable_moe_block", False)
    # Its config counts every layer as KV-shared, which Gemma 4's reader would refuse.
    layers = text.values | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    config = Section({"model_type": kind, "text_config": layers}, "config.json")
    model = gemma4.read_architecture(config)
    model = replace(model, tied_head=root.flag("tie_word_embeddings", True))
    target_hidden_size = root.integer("backbone_hidden_size")
    assistant = AssistantArchitecture(model, target_hidden_size, _centroids(root, model))
    if any(layer != assistant.layers_by_type[layer_type(layer)] for layer in model.layers):
        raise ModelError("config.json gives layers of one type different heads.")
    return assistant


def _centroids(root: Section, model: Architecture) -> CentroidHead | None:
    if not root.flag("use_ordered_embeddings"):
        return None
    count = root.integer("num_centroids", 2048)
    if model.vocab_size % count:
        raise root.error("num_centroids", f"a divisor of the vocabulary, {model.vocab_size:,}")
    return CentroidHead(count, root.integer("centroid_intermediate_top_k", 32, high=count))
