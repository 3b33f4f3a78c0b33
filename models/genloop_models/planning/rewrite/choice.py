"""Choosing, for each cache, the form of its attention, its update style and its retention."""

from dataclasses import dataclass, replace
from typing import Literal

from genloop_models.capabilities import Capabilities
from genloop_models.graph.follow import GQA, UnprovedError, attribute, made_by, operator
from genloop_models.graph.preflight import faults
from genloop_models.planning.analysis.interface import CacheLayer, Interface, evicts
from genloop_models.planning.analysis.sites import Site, read_sites
from genloop_models.planning.plan import CacheGroup, CacheMode

_FUSED_HEAD_MULTIPLE = 8


@dataclass(frozen=True)
class Choice:
    """How one layer's cache, and the attention that uses it, will be run.

    The forms are "exported" (unchanged), and those of sliced.py, fused.py and masked.py.
    """

    layer: CacheLayer
    sites: list[Site]  # Empty where attention is not recognised.
    form: Literal["exported", "sliced", "fused", "masked"]
    style: CacheGroup  # The group that the cache belongs in, without any tensors yet.
    reason: str = ""  # Why it is not rewritten to update in place.

    @property
    def sees_images(self) -> bool:
        return any(site.visibility.images != "causal" for site in self.sites)


def choose(
    layer: CacheLayer, interface: Interface, target: Capabilities, mode: CacheMode, frozen: str
) -> Choice:
    """Choose a layer's form. If `frozen` is not empty, it says why nothing may be rewritten."""
    exported = _exported_style(layer, mode, target)
    try:
        sites = read_sites(layer, interface)
    except UnprovedError as unproved:
        return Choice(layer, [], "exported", exported, frozen or str(unproved))
    if frozen:
        return Choice(layer, sites, "exported", exported, frozen)
    windows = [site.visibility.window for site in sites]
    window = max(filter(None, windows)) if all(windows) else None
    style = CacheGroup(
        "swap" if mode == "swap" else "inplace", "window" if window else "full", window
    )
    can_fuse = sites[0].is_fused or sites[0].head_size % _FUSED_HEAD_MULTIPLE == 0
    runs_as_is = exported.exact_rows and not any(faults(site.node, target) for site in sites)
    if not (mode == "swap" and runs_as_is):
        if _prefers_masked(sites, layer.tensors[0].dtype, target, mode, can_fuse):
            return Choice(layer, sites, "masked", replace(style, read_whole=True))
        if can_fuse:
            return Choice(layer, sites, "fused", style)
    reason = "" if mode == "swap" else f"its head size is not a multiple of {_FUSED_HEAD_MULTIPLE}"
    if window and exported.exact_rows:
        return Choice(
            layer, sites, "sliced", replace(style, update="swap", exact_rows=True), reason
        )
    return Choice(layer, sites, "exported", exported, reason or "it already swaps two buffers")


def _prefers_masked(
    sites: list[Site], dtype: str, target: Capabilities, mode: CacheMode, can_fuse: bool
) -> bool:
    if dtype not in target.masked_dtypes or not all(site.has_plain_softmax for site in sites):
        return False
    site = sites[0]
    lacks_softcap = any(
        (rule.operator, rule.attribute) == (GQA, "softcap") for rule in target.rules
    )
    if not can_fuse or dtype not in target.fused_dtypes or (site.softcap and lacks_softcap):
        return True
    return mode != "swap" and (
        site.head_size > (target.fused_head_size or site.head_size)
        or site.heads // site.kv_heads > (target.fused_group or site.heads)
        or (site.visibility.window is not None and not target.captured_windows)
    )


def _exported_style(layer: CacheLayer, mode: CacheMode, target: Capabilities) -> CacheGroup:
    """The best update style and retention that the layer supports with no change to the graph."""
    writer = made_by(layer.present[0], GQA, "TensorScatter")
    style = CacheGroup("swap" if mode == "swap" else "inplace", "full", fixed_rows=layer.fixed_rows)
    if writer is None or layer.tensors[0].combined:
        return replace(style, update="swap", exact_rows=layer.fixed_rows is None)
    if evicts(layer):
        window = attribute(writer, "local_window_size")
        rows = layer.fixed_rows or window + target.graph_window_slack
        return replace(style, retention="graph", window=window, fixed_rows=rows)
    # GroupQueryAttention is told how many rows are in use. Any other node that reads these tensors
    # would mistake the unused rows for tokens.
    readers = (node for value in (*layer.past, *layer.present) for node in value.consumers())
    if layer.fixed_rows or all(operator(node) == GQA for node in readers):
        return style
    return replace(style, update="swap", exact_rows=True)
