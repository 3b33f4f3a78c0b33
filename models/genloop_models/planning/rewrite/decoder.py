"""Loads one decoder graph, refuses it if it cannot run correctly, and chooses its rewrites."""

from dataclasses import replace

import onnx_ir as ir

from genloop_models.errors import ArgumentError, ModelError
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import PatternMismatchError, upstream_nodes
from genloop_models.package.package import Package
from genloop_models.planning.analysis.interface import DecoderInterface, StateTensor, read_interface
from genloop_models.planning.analysis.rope_thresholds import (
    RopeLengthCheck,
    declare_rope_table_shapes,
    find_rope_length_checks,
)
from genloop_models.planning.plan import CacheGroup, LayerPlan, OutputRole
from genloop_models.planning.prepared import PlanOptions
from genloop_models.planning.rewrite.attention.choice import (
    AttentionChoice,
    choose_attention,
    choose_int8_encoding,
    distinct_cache_settings,
)
from genloop_models.planning.rewrite.attention.rope_thresholds import (
    add_tokens_to_come_input,
    concat_rope_tables,
)
from genloop_models.planning.rewrite.outputs import append_routing_margin
from genloop_models.planning.rewrite.providers import inputs
from genloop_models.planning.rewrite.providers.portable import load_for_provider

_OLDEST_OPSET = 13
_REMEDY = "Load the model's checkpoint instead, which genloop converts, or export it again."


class DecoderGraph:
    """An ONNX decoder graph, loaded and analysed so that `rewrite_decoder` can optimise it.

    `graph_name` is the graph's file in the model folder. If `has_weights` is false, the weight
    files need not exist. `for_images` lets an image's tokens attend to each other bidirectionally,
    in models that need it. `choices` records how each layer's attention will be implemented.
    """

    def __init__(
        self,
        package: Package,
        graph_name: str,
        options: PlanOptions,
        has_weights: bool,
        for_images: bool = False,
    ) -> None:
        self.package, self.options, self._has_weights = package, options, has_weights
        self.graph_file, self.was_bfloat16 = load_for_provider(
            package.folder, graph_name, options, has_weights
        )
        model, capabilities = self.graph_file.model, options.capabilities
        self.interface = read_interface(model.graph, package, graph_name)
        # This patch is needed for correct results, so it applies even if rewrites are turned off.
        self._rope_checks = self._patch_rope_checks(graph_name)
        self.rope_thresholds = tuple(sorted({check.threshold for check in self._rope_checks}))
        self.reports_ties = (
            options.reports_ties
            and self.interface.logit_rows == "all"
            and append_routing_margin(model, self.interface.logits)
        )
        why_not = self._why_no_rewrites()
        lacks_rotation = not capabilities.fused_gates and inputs.has_mrope(model)
        self.has_flat_positions = (not why_not or lacks_rotation) and inputs.flatten_positions(
            model, package.io_names.get("position_ids", "position_ids")
        )
        lost_count = not why_not and inputs.remove_logit_slices(model, self.interface, capabilities)
        if self.reports_ties or self.rope_thresholds or self.has_flat_positions or lost_count:
            self.interface = read_interface(model.graph, package, graph_name)
        self.choices: list[AttentionChoice] = []
        self.needs_image_variant = False
        for layer in self.interface.layers:
            choice = choose_attention(
                layer, self.interface, capabilities, options.cache_mode, why_not
            )
            choice = choose_int8_encoding(choice, options, self.graph_file, has_weights, why_not)
            if package.graphs.vision and choice.has_bidirectional_images and choice.form == "gqa":
                # Text runs on GroupQueryAttention, and images on MatMuls and a mask. The two share
                # cache buffers, which the MatMuls read whole.
                self.needs_image_variant = True
                settings = replace(choice.cache_settings, read_whole=True)
                choice = replace(
                    choice, cache_settings=settings, form="masked" if for_images else "gqa"
                )
            self.choices.append(choice)
        self.groups = self._cache_groups()
        self._kv_shared_indices = self._number_kv_shared_layers()  # Before rewrites replace nodes.

    @property
    def hidden_role(self) -> OutputRole | None:
        """The kind of hidden-state output to add for a draft model, or None if none is needed.

        "every_hidden" covers all input tokens. "hidden" covers only the tokens that get logits.
        """
        if self.package.graphs.mtp:
            return "every_hidden"
        return "hidden" if self.options.exposes_hidden else None

    def check(self) -> None:
        """Raise an error if the ONNX graph has a known exporter bug that gives wrong logits.

        Also raise if the graph cannot support the requested `cache_mode` or `kv_precision`.
        """
        _refuse_defects(self.package, self.interface, self.choices)
        _require_cache_mode(self.choices, self.groups, self.options)
        _require_int8(self.choices, self.options)

    def load_embedding(self) -> GraphFile | None:
        """Load a fresh copy of the package's embedding graph, if it has one."""
        if name := self.package.graphs.embedding:
            return load_for_provider(self.package.folder, name, self.options, self._has_weights)[0]
        return None

    def merge_rope_tables(self) -> None:
        """Concatenate LongRoPE's short-context and long-context tables into one, where possible.

        The runtime then selects a table by offsetting the position ids, so the graph needs no `If`.
        """
        # An attention node that is not rewritten may derive positions itself, without the offset.
        if len(self._rope_checks) == 1 and all(choice.is_rewritten for choice in self.choices):
            feeds = concat_rope_tables(self.graph_file.model, self.interface, self._rope_checks[0])
            self.interface = replace(self.interface, feeds=feeds or self.interface.feeds)

    def describe_layers(self) -> tuple[LayerPlan, ...]:
        """Describe each attention layer, including the rewrites applied to the layer so far."""
        layers, numbers, groups = [], self._kv_shared_indices, distinct_cache_settings(self.choices)
        for choice in self.choices:
            tensor = choice.tensors[0]
            owner = LayerPlan(
                index=choice.layer.index,
                group=groups.index(choice.cache_settings),
                kv_heads=tensor.heads // 2 if tensor.combined else tensor.heads,
                head_size=tensor.head_size,
                window=choice.cache_settings.window,
                donor=None,
                rewrites=(),
                reason=choice.why_not_in_place,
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
                    rewrites=tuple(site.rewrite_notes),
                    heads=site.heads,
                )
                for site in choice.sites
            ] or [owner]
        return tuple(sorted(layers, key=lambda layer: layer.index))

    def _patch_rope_checks(self, graph_name: str) -> list[RopeLengthCheck]:
        """Make a LongRoPE graph choose its RoPE table by the whole prompt's length.

        LongRoPE has one table for short sequences and one for long. An exported graph chooses by
        the number of tokens so far, so the early chunks of a long prompt would get the wrong table.

        Return the graph's length comparisons. Graphs without LongRoPE have none.
        """
        try:
            found = find_rope_length_checks(self.graph_file.model.graph, self.interface)
        except PatternMismatchError as reason:
            raise ModelError(
                f"{self.package.folder / graph_name} cannot be run with a KV cache: {reason}. "
                "Cached keys would be wrong. Export it with fixed rotary tables."
            ) from None
        if found:
            declare_rope_table_shapes(self.graph_file.model.graph)
            add_tokens_to_come_input(self.graph_file.model, found)
        return found

    def _why_no_rewrites(self) -> str:
        """Return why this graph must run as it was exported, or "" if it may be rewritten."""
        if not self.options.rewrite:
            return "rewrites are turned off"
        if self.interface.fixed_num_tokens or self.package.graphs.prefill:
            return "the graph has fixed shapes"
        if self.graph_file.model.opset_imports.get("", 0) < _OLDEST_OPSET:
            return f"the graph's operator set is older than {_OLDEST_OPSET}"
        return ""

    def _cache_groups(self) -> tuple[CacheGroup, ...]:
        attention = tuple(
            replace(
                settings,
                tensors=tuple(
                    t for c in self.choices if c.cache_settings == settings for t in c.tensors
                ),
            )
            for settings in distinct_cache_settings(self.choices)
        )
        swaps = self.options.cache_mode == "swap"
        in_place = frozenset() if swaps else self.options.capabilities.in_place_state_operators
        return attention + _state_groups(self.interface.states, in_place)

    def _number_kv_shared_layers(self) -> dict[ir.Node, int]:
        """Assign a layer number to each attention node that reuses another layer's KV cache.

        A layer's number normally comes from an input name, such as `past_key_values.3.key`.
        KV-shared layers have no such input, so they are numbered in graph order. For example, two
        that follow layer 3 become layers 4 and 5, unless those numbers are taken.
        """
        owners = {c.sites[0].node: c.layer.index for c in self.choices if c.sites}
        readers = {site.node for choice in self.choices for site in choice.sites[1:]}
        numbers: dict[ir.Node, int] = {}
        taken, number = {choice.layer.index for choice in self.choices}, -1
        for node in self.graph_file.model.graph:
            if node in owners:
                number = owners[node]
            elif node in readers:
                later = range(number + 1, number + len(taken) + 2)
                number = numbers[node] = next(n for n in later if n not in taken)
        return numbers


def _state_groups(
    states: list[StateTensor], in_place_operators: frozenset[str]
) -> tuple[CacheGroup, ...]:
    """Split the recurrent state tensors into two groups: updated in place, and double-buffered.

    `in_place_operators` names the operators that can write a new state over the old one. State that
    any other operator writes needs two buffers, which swap roles after each forward pass.
    """
    shared = tuple(s.tensor for s in states if s.update_operator in in_place_operators)
    swapped = tuple(s.tensor for s in states if s.update_operator not in in_place_operators)
    groups = (
        CacheGroup("inplace", "state", tensors=shared),
        CacheGroup("swap", "state", tensors=swapped),
    )
    return tuple(group for group in groups if group.tensors)


def _refuse_defects(
    package: Package, interface: DecoderInterface, choices: list[AttentionChoice]
) -> None:
    """Raise ModelError for an exported graph that would run but is known to give wrong logits."""
    sites = [choice.sites for choice in choices]
    has_window = any(site.visibility.window for own in sites for site in own)
    if package.model_type.startswith("gemma4") and all(sites) and not has_window:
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


def _unread_caches(interface: DecoderInterface) -> list[str]:
    """Return the names of the cache and state inputs on which the logits do not depend."""
    nodes = (node for node in upstream_nodes([interface.logits]) if node.op_type != "Shape")
    read = {value.name for node in nodes for value in node.inputs if value is not None}
    tensors = [tensor for layer in interface.layers for tensor in layer.tensors]
    tensors += [state.tensor for state in interface.states]
    return [tensor.past for tensor in tensors if tensor.past not in read]


def _require_cache_mode(
    choices: list[AttentionChoice], groups: tuple[CacheGroup, ...], options: PlanOptions
) -> None:
    if options.cache_mode != "inplace":
        return
    for group in groups:
        if group.retention == "state" and group.update != "inplace":
            raise ArgumentError(
                f"cache_mode='inplace' is impossible for the state {group.tensors[0].past}, which "
                f"{options.capabilities.name} cannot safely update in one buffer. Use 'auto' or "
                "'swap'."
            )
    for choice in choices:
        if choice.cache_settings.update != "inplace":
            raise ArgumentError(
                f"cache_mode='inplace' is impossible for layer {choice.layer.index}, whose present "
                f"is its past plus the new rows, and {choice.why_not_in_place}. Use 'auto' or "
                "'swap'."
            )


def _require_int8(choices: list[AttentionChoice], options: PlanOptions) -> None:
    reasons = [choice.why_not_int8 for choice in choices]
    if options.int8_cache and all(reasons):
        listed = "; ".join(list(dict.fromkeys(reasons))[:3])
        raise ArgumentError(
            f"kv_precision='int8' is impossible for every layer of this model: {listed}. Leave "
            "kv_precision out."
        )
