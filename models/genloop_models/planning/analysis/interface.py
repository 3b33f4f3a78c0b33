"""Identifies a decoder's inputs and outputs, such as its KV cache, recurrent state and logits."""

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from genloop_models.errors import ModelError, unsupported_model_error
from genloop_models.graph.patterns import (
    CAUSAL_CONV,
    DTYPE_NAMES,
    GQA,
    LINEAR_ATTENTION,
    attribute,
    dims,
    dtype_name,
    match_producer,
    operator,
)
from genloop_models.package.package import Package
from genloop_models.planning.plan import CacheTensor, Feed, InputRole

_EXPORTED_ROLES: tuple[InputRole, ...] = (
    "input_ids",
    "inputs_embeds",
    "per_layer_inputs",
    "attention_mask",
    "position_ids",
    "num_logits_to_keep",
    "use_cache_branch",
    "write_indices",
    "nonpad_kv_seqlen",
    "target_hidden",
    "tokens_to_come",
)
_LOGIT_COUNT_NAME = re.compile(r"onnx::Neg_\d+")  # An unnamed num_logits_to_keep, in PyTorch.
_STATIC_CACHE_NAMES = (
    "key_cache.%d",
    "value_cache.%d",
    "updated_key_cache.%d",
    "updated_value_cache.%d",
)
_INDEX_ARITHMETIC = {"Neg", "Mul", "Sub", "Cast", "Identity", "Unsqueeze", "Reshape", "Concat"}
_NAME_KEYS = ("past_key_names", "past_value_names", "present_key_names", "present_value_names")
# Operators with state, and the input at which each takes it. The new state is their second output.
STATE_INPUT_INDEX = {CAUSAL_CONV: 3, LINEAR_ATTENTION: 3, "com.microsoft.GatedDeltaNet": 6}
# State has names such as past.0.conv, past_conv.0 and past_key_values.0.recurrent_state.
_STATE_NAME = re.compile(r"past(?:_key_values)?(.*(?:conv|recurrent|ssm).*)")


@dataclass(eq=False)
class CacheLayer:
    """The ONNX graph's past inputs and present outputs for one layer's KV cache."""

    index: int
    past: tuple[ir.Value, ...]
    present: tuple[ir.Value, ...]
    tensors: tuple[CacheTensor, ...]
    fixed_rows: int | None  # The length of the tensors, if the graph fixes it.


@dataclass(frozen=True)
class StateTensor:
    """One tensor of recurrent or convolution state, which every step reads and replaces whole."""

    tensor: CacheTensor
    present: ir.Value
    update_operator: str | None  # What computes `present`, if no other node reads the past.


@dataclass(frozen=True)
class DecoderInterface:
    """The inputs and outputs of a decoder graph as it was exported."""

    layers: list[CacheLayer]
    feeds: list[Feed]
    inputs: dict[InputRole, ir.Value]  # The same inputs as `feeds`, as values of the graph.
    logits: ir.Value
    logit_rows: Literal["wanted", "all", "last"]
    fixed_num_tokens: int | None  # The step length, if the graph fixes it.
    fixed_batch: bool
    states: list[StateTensor]


def read_interface(graph: ir.Graph, package: Package, graph_name: str) -> DecoderInterface:
    """Work out what each of a decoder's inputs and outputs is for, such as token ids or KV cache.

    `graph_name` is the graph's file name. Raise ModelError if genloop could not call the graph, for
    example because an input is unknown.
    """
    path = package.folder / graph_name
    inputs = {str(v.name): v for v in graph.inputs if not v.is_initializer()}
    outputs = {str(value.name): value for value in graph.outputs}
    try:
        layers = _cache_layers(inputs, outputs, package)
        states = _find_states(inputs, outputs)
    except ValueError as cause:
        raise ModelError(f"{path}: {cause}.") from None
    logits = outputs.get(logits_name := package.io_names.get("logits", "logits"))
    if logits is None or not layers:
        raise unsupported_model_error(
            f"{path} is not a decoder with a KV cache: it needs inputs named like "
            f"{package.io_names['past_key_names']!r} and an output named {logits_name!r}. Correct "
            "those names in genai_config.json, or export it for text generation with a past."
        )
    for value in (value for layer in layers for value in layer.past):
        del inputs[str(value.name)]
    for state in states:
        del inputs[state.tensor.past]
    roles = {package.io_names.get(role, role): role for role in _EXPORTED_ROLES}
    for key in filter(_LOGIT_COUNT_NAME.fullmatch, inputs):
        roles[key] = "num_logits_to_keep"
    for key in [key for key in inputs if roles.get(key) == "num_logits_to_keep"]:
        roles[key] = roles[key] if _is_slice_start(inputs[key]) else "keep_all_logits"
    if unknown := [n for n, v in inputs.items() if n not in roles or v.dtype not in DTYPE_NAMES]:
        raise unsupported_model_error(
            f"{path} has inputs that genloop cannot fill: {', '.join(unknown)}."
        )
    feeds = [Feed(name, roles[name], dtype_name(v), dims(v) or ()) for name, v in inputs.items()]
    by_role = {roles[name]: value for name, value in inputs.items()}
    tokens = dims(by_role.get("input_ids")) or dims(by_role.get("inputs_embeds")) or ()
    logits_shape = dims(logits) or ()
    if len(tokens) < 2 or len(logits_shape) != 3 or logits_shape[2] < 0:
        raise ModelError(
            f"{path} must take [batch, tokens] ids or embeddings, and give logits of shape "
            f"[batch, tokens, vocabulary] with a fixed vocabulary; its logits are {logits.shape}."
        )
    if states and tokens[1] > 1:
        raise ModelError(
            f"{path} takes exactly {tokens[1]} tokens a step and has recurrent state, which the "
            "padding of shorter steps would corrupt. Export it with a sequence length that varies."
        )
    rows: Literal["wanted", "all", "last"] = "last" if logits_shape[1] == 1 else "all"
    return DecoderInterface(
        layers,
        feeds,
        by_role,
        logits,
        "wanted" if "num_logits_to_keep" in by_role else rows,
        tokens[1] if tokens[1] > 0 else None,
        tokens[0] > 0,
        states,
    )


def is_self_evicting(layer: CacheLayer) -> bool:
    """Return whether the attention operator itself evicts KV entries outside its sliding window."""
    node = match_producer(layer.present[0], GQA)
    return node is not None and attribute(node, "sliding_window_cache", 0) == 1


def _is_slice_start(num_logits: ir.Value) -> bool:
    """Return whether the graph input `num_logits_to_keep` sets a Slice's start, as in `x[-n:]`."""
    pending, seen = [num_logits], {num_logits}
    for value in pending:
        for node, position in value.uses():
            if node.op_type == "Slice" and position == 1:
                return True
            if node.op_type in _INDEX_ARITHMETIC and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
    return False


def _cache_layers(
    inputs: dict[str, ir.Value], outputs: dict[str, ir.Value], package: Package
) -> list[CacheLayer]:
    layers = []
    # Each naming scheme has patterns for a layer's inputs, and then for its outputs.
    separate = tuple(package.io_names[key] for key in _NAME_KEYS)
    combined = tuple(package.io_names[key] for key in ("past_names", "present_names"))
    for patterns in (separate, _STATIC_CACHE_NAMES, combined):
        key_name = re.compile(re.escape(patterns[0]).replace("%d", r"(\d{1,6})", 1))
        for match in filter(None, map(key_name.fullmatch, inputs)):
            names = [pattern.replace("%d", match[1]) for pattern in patterns if match.groups()]
            past = tuple(inputs[name] for name in names[: len(names) // 2] if name in inputs)
            present = tuple(outputs[name] for name in names[len(names) // 2 :] if name in outputs)
            if len(past) + len(present) < len(patterns):
                raise ValueError(f"the cache input {match[0]} lacks its value or its outputs")
            read = _combined_tensor if patterns is combined else _separate_tensor
            tensors = tuple(read(*pair, package) for pair in zip(past, present, strict=True))
            if tensors[0].dtype == "int8":
                dtype = _attention_dtype(present[0], outputs)
                tensors = tuple(replace(t, float_dtype=dtype, encoding="exported") for t in tensors)
            rows = (dims(past[0]) or ())[-2]
            layers.append(CacheLayer(int(match[1]), past, present, tensors, max(rows, 0) or None))
    return sorted(layers, key=lambda layer: layer.index)


def _attention_dtype(present: ir.Value, outputs: dict[str, ir.Value]) -> str:
    """Return the float compute type of the attention node that writes the int8 cache `present`."""
    node = match_producer(present, GQA)
    own = (*node.inputs[:3], *node.outputs) if node else ()
    # If the node declares no float type, fall back on the graph's first float output.
    names = (dtype_name(value) for value in (*own, *outputs.values()) if value)
    return next((name for name in names if "float" in name), "float32")


def _combined_tensor(past: ir.Value, present: ir.Value, package: Package) -> CacheTensor:
    shape, dtype = dims(past) or (), dtype_name(past)
    if len(shape) == 5 and shape[0] == 2 and "float" in dtype:
        heads, size = max(shape[2], 0) or package.kv_heads, max(shape[4], 0) or package.head_size
        if heads and size:
            names = str(past.name), str(present.name)
            return CacheTensor(*names, 2 * heads, size, dtype, combined=True)
    raise ValueError(
        f"{past.name} is {past.dtype} {past.shape}, and a combined cache must be floats of shape "
        "[2, batch, heads, rows, head_size], with its heads and head size declared"
    )


def _separate_tensor(past: ir.Value, present: ir.Value, package: Package) -> CacheTensor:
    shape, dtype = dims(past) or (), dtype_name(past)
    if "float" not in dtype and dtype != "int8":
        raise ValueError(
            f"{past.name} is of type {past.dtype}, and of quantised caches only int8 is supported, "
            "not int4 or float8. Export it with an int8 or a float cache"
        )
    names = str(past.name), str(present.name)
    if len(shape) == 3 and shape[2] > 0:
        return CacheTensor(*names, 1, shape[2], dtype, flat=True)
    if len(shape) == 4:
        node = match_producer(present, GQA, "Attention")
        declared_heads = attribute(node, "kv_num_heads") if node else None
        heads = max(shape[1], 0) or declared_heads or package.kv_heads
        if heads and (head_size := max(shape[3], 0) or package.head_size):
            return CacheTensor(*names, heads, head_size, dtype)
    raise ValueError(
        f"the shape of {past.name}, {past.shape}, does not give its heads and head size. Set "
        "model.decoder.num_key_value_heads and head_size in genai_config.json"
    )


def _find_states(inputs: dict[str, ir.Value], outputs: dict[str, ir.Value]) -> list[StateTensor]:
    """Find the decoder's recurrent-state inputs. Raise ValueError for a bad dtype or shape."""
    states = []
    for name, past in inputs.items():
        if (present := _find_state_output(past, outputs)) is None:
            continue
        shape, dtype = dims(past) or (), dtype_name(past)
        if "float" not in dtype or len(shape) < 2 or min(shape[1:]) < 1 or shape[0] > 1:
            raise ValueError(
                f"the state {name} is {past.dtype} of shape {past.shape}, and genloop holds only "
                "floats whose sizes after the batch are fixed"
            )
        writer = present.producer()
        is_private = writer is not None and list(past.consumers()) == [writer]
        size = math.prod(shape[1:])
        tensor = CacheTensor(name, str(present.name), 1, size, dtype, state_shape=shape[1:])
        update = operator(writer) if writer and is_private else None
        states.append(StateTensor(tensor, present, update))
    return states


def _find_state_output(past: ir.Value, outputs: dict[str, ir.Value]) -> ir.Value | None:
    """Return the graph output that holds the updated value of the recurrent state input `past`.

    Return None if `past` is not recurrent state. State is recognised by the operator that reads it,
    or by a name such as `past.0.conv`.
    """
    for node, position in past.uses():
        present = next((value for value in node.outputs[1:2] if value.is_graph_output()), None)
        if present and STATE_INPUT_INDEX.get(operator(node)) == position:
            return present
    match = _STATE_NAME.fullmatch(str(past.name))
    return outputs.get(f"present{match[1]}") if match else None
