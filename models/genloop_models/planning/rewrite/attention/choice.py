"""Chooses each layer's attention implementation, from what the execution provider runs well.

A layer keeps its exported nodes, or switches to GroupQueryAttention or to MatMuls and a mask.
"""

from dataclasses import dataclass, replace
from typing import Literal

from genloop_models.capabilities import Capabilities
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import (
    GQA,
    PatternMismatchError,
    attribute,
    match_producer,
    operator,
)
from genloop_models.graph.preflight import find_node_problems
from genloop_models.planning.analysis.encoding import (
    Int8Encoding,
    exported_encoding,
    hadamard_encoding,
    require_int8_kernel,
)
from genloop_models.planning.analysis.interface import (
    CacheLayer,
    DecoderInterface,
    is_self_evicting,
)
from genloop_models.planning.analysis.sites import AttentionSite, find_attention_sites
from genloop_models.planning.plan import CacheGroup, CacheMode, CacheTensor
from genloop_models.planning.prepared import PlanOptions

_GQA_HEAD_MULTIPLE = 8


@dataclass(frozen=True)
class AttentionChoice:
    """The chosen implementation of one layer's attention and KV cache.

    `form` is one of:

    - "exported": the attention nodes are unchanged.
    - "sliced": each node's mask is cut to the sliding window, so the cache holds only that window.
    - "gqa": each node becomes a GroupQueryAttention node (gqa.py).
    - "masked": each node becomes two MatMuls and a mask (masked.py).
    """

    layer: CacheLayer
    sites: list[AttentionSite]  # Empty where attention is not recognised.
    form: Literal["exported", "sliced", "gqa", "masked"]
    cache_settings: CacheGroup  # The group that the cache belongs in, without any tensors yet.
    why_not_in_place: str = ""
    encoding: Int8Encoding | None = None  # How its rewritten cache is stored, if that is in int8.
    why_not_int8: str = ""  # Why the cache stays in floats, if int8 was asked for.

    @property
    def has_bidirectional_images(self) -> bool:
        return any(site.visibility.images != "causal" for site in self.sites)

    @property
    def is_rewritten(self) -> bool:
        """Whether new nodes replace the exported attention nodes."""
        return self.form in ("gqa", "masked")

    @property
    def is_rewritten_in_place(self) -> bool:
        return self.is_rewritten and self.cache_settings.update == "inplace"

    @property
    def tensors(self) -> list[CacheTensor]:
        """The shapes and types that the layer's KV cache tensors have after any rewrite."""
        tensors = list(self.layer.tensors)
        if self.form == "exported":
            return tensors
        if self.encoding:
            floats, name = tensors[0].activation_dtype, self.encoding.name
            tensors = [replace(t, dtype="int8", float_dtype=floats, encoding=name) for t in tensors]
        heads, size = self.sites[0].kv_heads, self.sites[0].head_size
        return [replace(t, heads=heads, head_size=size, flat=False) for t in tensors]


def distinct_cache_settings(choices: list[AttentionChoice]) -> list[CacheGroup]:
    """Return the layers' KV cache settings, such as window size, with duplicates removed.

    For example, a model may have one entry for its sliding-window layers and one for its
    full-attention layers. A layer's `group_index` is an index into this list. The entries hold only
    settings, so their `tensors` fields are empty.
    """
    return list(dict.fromkeys(choice.cache_settings for choice in choices))


def choose_attention(
    layer: CacheLayer,
    interface: DecoderInterface,
    capabilities: Capabilities,
    cache_mode: CacheMode,
    why_no_rewrites: str,
) -> AttentionChoice:
    """Choose how to implement one layer's attention, from what the provider runs well.

    The layer can keep its exported nodes, or switch to GroupQueryAttention or to MatMuls and a
    mask. A non-empty `why_no_rewrites`, such as "the graph has fixed shapes", forbids any change.
    """
    exported = _exported_settings(layer, cache_mode, capabilities)
    try:
        sites = find_attention_sites(layer, interface)
    except PatternMismatchError as mismatch:
        return AttentionChoice(layer, [], "exported", exported, why_no_rewrites or str(mismatch))
    if why_no_rewrites:
        return AttentionChoice(layer, sites, "exported", exported, why_no_rewrites)
    settings = _rewritten_settings(sites, cache_mode)
    window, swaps = settings.window, cache_mode == "swap"
    suits_gqa = sites[0].is_gqa or sites[0].head_size % _GQA_HEAD_MULTIPLE == 0
    problems = (find_node_problems(site.node, capabilities) for site in sites)
    runs_as_is = exported.exact_rows and not any(problems)
    if not (swaps and runs_as_is):
        if _prefers_masked(sites, layer.tensors[0].dtype, capabilities, cache_mode, suits_gqa):
            return AttentionChoice(layer, sites, "masked", replace(settings, read_whole=True))
        if suits_gqa:
            return AttentionChoice(layer, sites, "gqa", settings)
    reason = "" if swaps else f"its head size is not a multiple of {_GQA_HEAD_MULTIPLE}"
    if window and exported.exact_rows:
        sliced = replace(settings, update="swap", exact_rows=True)
        return AttentionChoice(layer, sites, "sliced", sliced, reason)
    reason = reason or "it already swaps two buffers"
    return AttentionChoice(layer, sites, "exported", exported, reason)


def choose_int8_encoding(
    choice: AttentionChoice,
    options: PlanOptions,
    graph_file: GraphFile,
    has_weights: bool,
    why_no_rewrites: str,
) -> AttentionChoice:
    """Return `choice` updated to keep the layer's KV cache in int8, if that is wanted and possible.

    int8 is wanted if `options` asks for it, or if the graph was exported with an int8 cache. If
    `options` asks and int8 is not possible, the result's `why_not_int8` gives the reason.

    A non-empty `why_no_rewrites`, such as "the graph has fixed shapes", keeps the cache as it was
    exported. If `has_weights` is false, no weight file is read.
    """
    tensor, sites = choice.layer.tensors[0], choice.sites
    is_int8 = tensor.dtype == "int8"
    if not (is_int8 or options.int8_cache):
        return choice
    if why_no_rewrites or not sites:
        return replace(choice, why_not_int8="" if is_int8 else choice.why_not_in_place)
    try:
        if is_int8:
            encoding = exported_encoding(sites[0], graph_file, has_weights)
        else:
            require_int8_kernel(tensor, sites, options.capabilities)
            encoding = hadamard_encoding(sites[0], graph_file, has_weights)
    except PatternMismatchError as mismatch:
        if not is_int8:
            return replace(choice, why_not_int8=str(mismatch))
        settings = _exported_settings(choice.layer, options.cache_mode, options.capabilities)
        return AttentionChoice(choice.layer, sites, "exported", settings, str(mismatch))
    settings = _rewritten_settings(sites, options.cache_mode)
    return AttentionChoice(choice.layer, sites, "gqa", settings, encoding=encoding)


def int8_problem(choice: AttentionChoice, capabilities: Capabilities) -> str:
    """Return why the provider cannot run a layer whose KV cache was exported as int8.

    Return "" if the provider can run the layer, or if the exported cache is not int8.
    """
    tensor = choice.layer.tensors[0]
    try:
        if tensor.dtype == "int8" and match_producer(choice.layer.present[0], GQA):
            require_int8_kernel(tensor, choice.sites, capabilities)
    except PatternMismatchError as mismatch:
        return f"layer {choice.layer.index} has an int8 cache, and {mismatch}"
    return ""


def _rewritten_settings(sites: list[AttentionSite], cache_mode: CacheMode) -> CacheGroup:
    windows = [site.visibility.window for site in sites]
    window = max(filter(None, windows)) if all(windows) else None
    return CacheGroup(
        "swap" if cache_mode == "swap" else "inplace", "window" if window else "full", window
    )


def _prefers_masked(
    sites: list[AttentionSite],
    dtype: str,
    capabilities: Capabilities,
    cache_mode: CacheMode,
    suits_gqa: bool,
) -> bool:
    is_plain = all(site.has_plain_softmax for site in sites)
    if dtype not in capabilities.masked_attention_dtypes or not is_plain:
        return False
    site = sites[0]
    lacks_softcap = any(
        (rule.operator, rule.attribute) == (GQA, "softcap") for rule in capabilities.operator_rules
    )
    if not suits_gqa or dtype not in capabilities.gqa_dtypes or (site.softcap and lacks_softcap):
        return True
    return cache_mode != "swap" and (
        site.head_size > (capabilities.max_gqa_head_size or site.head_size)
        or site.heads // site.kv_heads > (capabilities.max_gqa_group_size or site.heads)
        or (site.visibility.window is not None and not capabilities.can_capture_windows)
    )


def _exported_settings(
    layer: CacheLayer, cache_mode: CacheMode, capabilities: Capabilities
) -> CacheGroup:
    """Return the KV cache settings for a layer that keeps its exported attention nodes."""
    writer = match_producer(layer.present[0], GQA, "TensorScatter")
    settings = CacheGroup(
        "swap" if cache_mode == "swap" else "inplace", "full", fixed_rows=layer.fixed_rows
    )
    if writer is None or layer.tensors[0].combined:
        return replace(settings, update="swap", exact_rows=layer.fixed_rows is None)
    if is_self_evicting(layer):
        window = attribute(writer, "local_window_size")
        rows = layer.fixed_rows or window + capabilities.extra_window_rows
        return replace(settings, retention="graph", window=window, fixed_rows=rows)
    # GroupQueryAttention is told how many rows are in use. Any other node that reads these tensors
    # would mistake the unused rows for tokens.
    readers = (node for value in (*layer.past, *layer.present) for node in value.consumers())
    if layer.fixed_rows or all(operator(node) == GQA for node in readers):
        return settings
    return replace(settings, update="swap", exact_rows=True)
