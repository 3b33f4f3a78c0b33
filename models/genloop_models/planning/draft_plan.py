"""Describes a draft step: one forward pass of Gemma 4's assistant draft model.

Each step drafts one token. This module also checks that a draft model matches its target model.

A step's graph takes the RoPE, KV cache and mask inputs listed in package/assistant.py. The three
inputs below carry values from one step to the next. Each has a matching output, with the same shape
and the name prefix `next_`.

| Input | Type and shape | Content |
|---|---|---|
| `token` | int32 [1, 1] | The last token |
| `hidden` | The target model's type, [1, 1, width] | The hidden state that predicted `token` |
| `drafts` | int32 [1, `MAX_DRAFTS`] | The tokens drafted so far, newest first |
"""

from dataclasses import dataclass

from genloop_models.errors import ArgumentError
from genloop_models.families.architecture import DecoderLayer, Rope
from genloop_models.families.assistant import AssistantArchitecture
from genloop_models.package.weights import SerialisedGraph
from genloop_models.planning.plan import CacheTensor, GraphOutput, Plan
from genloop_models.planning.step_program import Lowering

MAX_DRAFTS = 16


@dataclass(frozen=True)
class TargetCache:
    """One layer's KV cache in the target model, as read by Gemma's assistant draft model.

    All the draft model's layers of one type, sliding-window or full, attend to this same cache.
    """

    layer_type: str
    group: int
    key_index: int  # Among the group's tensors. The values are the next one.
    tensor: CacheTensor  # The keys. The values have the same shape and type.
    window: int | None
    rope: Rope


@dataclass(frozen=True)
class TargetTensors:
    """The target model's final hidden state and KV caches, which Gemma's draft model reads."""

    hidden: GraphOutput
    caches: tuple[TargetCache, ...]
    vocab_size: int
    in_place: bool  # The caches that it reads stay at one address from step to step.


@dataclass(frozen=True)
class DraftStep:
    """An ONNX graph that drafts one token, with its run settings, such as CUDA graph capture."""

    graph: SerialisedGraph
    angle_dtype: str  # The type of its cosines and sines.
    why_uncaptured: str  # Empty if the provider can capture it.
    tuned_matmuls: bool  # Every MatMulNBits has a size that the provider's tuned kernels get right.
    problems: tuple[str, ...]  # Nodes that the provider would reject or miscompute.
    lowering: Lowering


def match_target(
    assistant: AssistantArchitecture, target_plan: Plan, error_prefix: str
) -> TargetTensors:
    """Find the target model's hidden state and KV caches that Gemma's assistant draft model needs.

    If the two models are incompatible, raise an ArgumentError with `error_prefix` in front.
    """

    def require_equal(what: str, wanted: object, found: object) -> None:
        if wanted != found:
            raise ArgumentError(
                f"{error_prefix}: it was made for a model whose {what} is {wanted}, not {found}. "
                "Each size of Gemma 4 has its own assistant."
            )

    hidden = [o for p in target_plan.programs.values() for o in p.outputs if o.role == "hidden"]
    if len(hidden) < len(target_plan.programs):
        reason = next(filter(None, (layer.reason for layer in target_plan.layers)), "")
        raise ArgumentError(
            f"{error_prefix}: the model's hidden state cannot be reached, because "
            f"{reason or 'its head is not a plain matmul'}. Use the model's checkpoint, with "
            "rewrites on."
        )
    require_equal("vocabulary size", assistant.model.vocab_size, target_plan.vocab_size)
    require_equal("hidden size", assistant.target_hidden_size, hidden[0].width)
    reads = []
    for kind, layer in assistant.layers_by_type.items():
        reads.append(read := _find_target_cache(kind, layer, target_plan, error_prefix))
        require_equal(f"number of KV heads in {kind} layers", layer.kv_heads, read.tensor.heads)
        require_equal(f"head size in {kind} layers", layer.head_size, read.tensor.head_size)
        require_equal("sliding window", layer.window, read.window)
    in_place = all(target_plan.groups[read.group].update == "inplace" for read in reads)
    return TargetTensors(hidden[0], tuple(reads), target_plan.vocab_size, in_place)


def _find_target_cache(
    layer_type: str, layer: DecoderLayer, target_plan: Plan, error_prefix: str
) -> TargetCache:
    """Find the target model's KV cache that the draft model's `layer` attends to.

    The cache belongs to the target model's last layer of the same `layer_type`, sliding-window or
    full. KV-shared layers are skipped, because they have no cache of their own.
    """
    owners = [owner for owner in target_plan.layers if owner.donor is None]
    if unknown := next((owner for owner in owners if not owner.heads), None):
        raise ArgumentError(
            f"{error_prefix}: the cache of the model's layer {unknown.index} cannot be reached, "
            f"because {unknown.reason}. Use the model's checkpoint."
        )
    alike = [owner for owner in owners if bool(owner.window) == bool(layer.window)]
    if not alike:
        raise ArgumentError(
            f"{error_prefix}: it reads a {layer_type} attention layer's cache, and the model's "
            "graph has no such layer. Use the model's checkpoint."
        )
    owner = alike[-1]
    index = 2 * [other for other in owners if other.group == owner.group].index(owner)
    tensor = target_plan.groups[owner.group].tensors[index]
    return TargetCache(layer_type, owner.group, index, tensor, owner.window, layer.rope)
