"""Loads one decoder graph, and chooses how to rewrite each layer.

A graph that cannot run correctly is refused.
"""

from dataclasses import replace

import onnx_ir as ir

from genloop_models.errors import ArgumentError, ModelError
from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import UnprovedError, nodes_behind
from genloop_models.package.package import Package
from genloop_models.planning.analysis.interface import Interface, StateTensor, read_interface
from genloop_models.planning.analysis.rope_thresholds import (
    RopeThreshold,
    declare_tables,
    read_rope_thresholds,
)
from genloop_models.planning.plan import CacheGroup, LayerPlan, OutputRole
from genloop_models.planning.prepared import PlanOptions
from genloop_models.planning.rewrite.attention.choice import (
    AttentionChoice,
    cache_styles,
    choose,
    choose_encoding,
)
from genloop_models.planning.rewrite.attention.rope_thresholds import (
    count_later_tokens,
    stack_tables,
)
from genloop_models.planning.rewrite.outputs import append_margins
from genloop_models.planning.rewrite.providers import inputs
from genloop_models.planning.rewrite.providers.portable import load_runnable

_OLDEST_OPSET = 13
_REMEDY = "Load the model's checkpoint instead, which genloop converts, or export it again."


class DecoderGraph:
    """One loaded decoder graph, with the choice of how to rewrite each layer's attention.

    `name` is the graph's file in the package. If `weights` is false, the weight files need not
    exist. `for_images` selects the variant of the graph in which an image's tokens attend to each
    other bidirectionally.
    """

    def __init__(
        self,
        package: Package,
        name: str,
        options: PlanOptions,
        weights: bool,
        for_images: bool = False,
    ) -> None:
        self.package, self.options, self._weights = package, options, weights
        self.file, self.was_bfloat16 = load_runnable(package.folder, name, options, weights)
        model, target = self.file.model, options.target
        self.interface = read_interface(model.graph, package, name)
        self._comparisons = self._expose_rope_thresholds(name)
        self.rope_thresholds = tuple(sorted({found.length for found in self._comparisons}))
        self.reports_ties = (
            options.reports_ties
            and self.interface.logit_rows == "all"
            and append_margins(model, self.interface.logits)
        )
        why_frozen = self._why_frozen()
        lacks_rotation = not target.fused_gates and inputs.has_multimodal_rotation(model)
        self.has_flat_positions = (not why_frozen or lacks_rotation) and inputs.flatten_positions(
            model, package.names.get("position_ids", "position_ids")
        )
        lost_count = not why_frozen and inputs.drop_logit_count(model, self.interface, target)
        if self.reports_ties or self.rope_thresholds or self.has_flat_positions or lost_count:
            self.interface = read_interface(model.graph, package, name)
        self.choices: list[AttentionChoice] = []
        self.needs_image_variant = False
        for layer in self.interface.layers:
            choice = choose(layer, self.interface, target, options.cache_mode, why_frozen)
            choice = choose_encoding(choice, options, self.file, weights, why_frozen)
            if package.graphs.vision and choice.sees_images and choice.form == "gqa":
                # Text takes the GQA form and images the masked form. Both use the same buffers,
                # so those must suit the masked form.
                self.needs_image_variant = True
                style = replace(choice.style, read_whole=True)
                choice = replace(choice, style=style, form="masked" if for_images else "gqa")
            self.choices.append(choice)
        self.groups = self._cache_groups()
        self._reader_numbers = self._number_readers()  # The rewrites replace these nodes.

    @property
    def hidden_role(self) -> OutputRole | None:
        """The kind of hidden-state output that the graph must add for speculative decoding.

        This is None if no such output is needed.
        """
        if self.package.graphs.mtp:
            return "every_hidden"
        return "hidden" if self.options.exposes_hidden else None

    def check(self) -> None:
        """Raise an error if the export has a known defect, or cannot be run as the options ask."""
        _refuse_defects(self.package, self.interface, self.choices)
        _require_mode(self.choices, self.groups, self.options)
        _require_int8(self.choices, self.options)

    def load_embedding(self) -> GraphFile | None:
        """Load a fresh copy of the package's embedding graph, if it has one."""
        if name := self.package.graphs.embedding:
            return load_runnable(self.package.folder, name, self.options, self._weights)[0]
        return None

    def stack_rotary_tables(self) -> None:
        """Concatenate LongRoPE's short-context and long-context tables into one, where possible.

        The graph must have exactly one length threshold, and every layer's attention must be
        rewritten.
        """
        if len(self._comparisons) == 1 and all(choice.is_rewritten for choice in self.choices):
            feeds = stack_tables(self.file.model, self.interface, self._comparisons[0])
            self.interface = replace(self.interface, feeds=feeds or self.interface.feeds)

    def describe_layers(self) -> tuple[LayerPlan, ...]:
        """Describe each attention layer, including the rewrites applied to the layer so far."""
        layers, numbers, styles = [], self._reader_numbers, cache_styles(self.choices)
        for choice in self.choices:
            tensor = choice.tensors[0]
            owner = LayerPlan(
                index=choice.layer.index,
                group=styles.index(choice.style),
                kv_heads=tensor.heads // 2 if tensor.combined else tensor.heads,
                head_size=tensor.head_size,
                window=choice.style.window,
                donor=None,
                rewrites=(),
                reason=choice.reason,
                is_int8=tensor.dtype == "int8",
                why_not_int8=choice.why_not_int8,
            )
            layers += [
                replace(
                    owner,
                    index=numbers.get(site.node, owner.index),
                    kv_heads=site.kv_heads,
                    head_size=site.head_size,
                    window=site.visibility.window,
                    donor=owner.index if site.node in numbers else None,
                    rewrites=tuple(site.rewrites),
                    heads=site.heads,
                )
                for site in choice.sites
            ] or [owner]
        return tuple(sorted(layers, key=lambda layer: layer.index))

    def _expose_rope_thresholds(self, name: str) -> list[RopeThreshold]:
        """Make the graph's LongRoPE length checks use the whole prompt's length.

        Otherwise, in a chunked prefill, the checks would miss the chunks still to come. Return the
        checks. `name` is the graph's file name, for error messages.
        """
        try:
            found = read_rope_thresholds(self.file.model.graph, self.interface)
        except UnprovedError as reason:
            raise ModelError(
                f"{self.package.folder / name} cannot be run with a KV cache: {reason}. Cached "
                "keys would be wrong. Export it with fixed rotary tables."
            ) from None
        if found:
            declare_tables(self.file.model.graph)
            count_later_tokens(self.file.model, found)
        return found

    def _why_frozen(self) -> str:
        """Return why this graph must run as it was exported, or "" if it may be rewritten."""
        if not self.options.rewrite:
            return "rewrites are turned off"
        if self.interface.tokens or self.package.graphs.prefill:
            return "the graph has fixed shapes"
        if self.file.model.opset_imports.get("", 0) < _OLDEST_OPSET:
            return f"the graph's operator set is older than {_OLDEST_OPSET}"
        return ""

    def _cache_groups(self) -> tuple[CacheGroup, ...]:
        attention = tuple(
            replace(
                style,
                tensors=tuple(t for c in self.choices if c.style == style for t in c.tensors),
            )
            for style in cache_styles(self.choices)
        )
        swaps = self.options.cache_mode == "swap"
        in_place = frozenset() if swaps else self.options.target.state_in_place
        return attention + _state_groups(self.interface.states, in_place)

    def _number_readers(self) -> dict[ir.Node, int]:
        """Return the layer number of each KV-shared layer's attention node.

        Other layers' numbers are in the names of their cache tensors. KV-shared layers have no such
        tensors, so each takes the next free number in the order of the graph.
        """
        owners = {c.sites[0].node: c.layer.index for c in self.choices if c.sites}
        readers = {site.node for choice in self.choices for site in choice.sites[1:]}
        numbers: dict[ir.Node, int] = {}
        taken, number = {choice.layer.index for choice in self.choices}, -1
        for node in self.file.model.graph:
            if node in owners:
                number = owners[node]
            elif node in readers:
                number = next(
                    n for n in range(number + 1, number + len(taken) + 2) if n not in taken
                )
                numbers[node] = number
        return numbers


def _state_groups(states: list[StateTensor], in_place: frozenset[str]) -> tuple[CacheGroup, ...]:
    """Group the recurrent state tensors by whether they are updated in place or double-buffered.

    `in_place` names the operators that may be given one buffer as both past and present.
    """
    shared = tuple(state.tensor for state in states if state.updater in in_place)
    swapped = tuple(state.tensor for state in states if state.updater not in in_place)
    groups = (
        CacheGroup("inplace", "state", tensors=shared),
        CacheGroup("swap", "state", tensors=swapped),
    )
    return tuple(group for group in groups if group.tensors)


def _refuse_defects(package: Package, interface: Interface, choices: list[AttentionChoice]) -> None:
    """Raise ModelError for an exported graph that would run but is known to give wrong logits."""
    sites = [choice.sites for choice in choices]
    has_window = any(site.visibility.window for own in sites for site in own)
    if package.family.startswith("gemma4") and all(sites) and not has_window:
        raise ModelError(
            f"The Gemma-4 graph in {package.folder} has no sliding window, so its answers would be "
            "wrong. That is a known defect of mobius's multimodal exports for "
            f"GroupQueryAttention. {_REMEDY}"
        )
    if unread := _unread_caches(interface):
        raise ModelError(
            f"In {package.folder}, the logits do not depend on {', '.join(unread):.200}: the "
            f"export computes a layer and never reads it, so its answers would be wrong. {_REMEDY}"
        )


def _unread_caches(interface: Interface) -> list[str]:
    """Return the names of the cache and state inputs on which the logits do not depend."""
    nodes = (node for node in nodes_behind([interface.logits]) if node.op_type != "Shape")
    read = {value.name for node in nodes for value in node.inputs if value is not None}
    tensors = [tensor for layer in interface.layers for tensor in layer.tensors]
    tensors += [state.tensor for state in interface.states]
    return [tensor.past for tensor in tensors if tensor.past not in read]


def _require_mode(
    choices: list[AttentionChoice], groups: tuple[CacheGroup, ...], options: PlanOptions
) -> None:
    if options.cache_mode != "inplace":
        return
    for group in groups:
        if group.retention == "state" and group.update != "inplace":
            raise ArgumentError(
                f"cache_mode='inplace' is impossible for the state {group.tensors[0].past}, which "
                f"{options.target.name} cannot safely update in one buffer. Use 'auto' or 'swap'."
            )
    for choice in choices:
        if choice.style.update != "inplace":
            raise ArgumentError(
                f"cache_mode='inplace' is impossible for layer {choice.layer.index}, whose present "
                f"is its past plus the new rows, and {choice.reason}. Use 'auto' or 'swap'."
            )


def _require_int8(choices: list[AttentionChoice], options: PlanOptions) -> None:
    reasons = [choice.why_not_int8 for choice in choices]
    if options.int8_cache and all(reasons):
        listed = "; ".join(list(dict.fromkeys(reasons))[:3])
        raise ArgumentError(
            f"kv_precision='int8' is impossible for every layer of this model: {listed}. Leave "
            "kv_precision out."
        )
