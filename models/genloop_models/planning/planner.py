"""From a package to a plan, and the graphs that carry it out."""

from dataclasses import replace
from pathlib import Path

from genloop_models.errors import ArgumentError, ModelError, format_bytes
from genloop_models.graph.file import GraphFile, load_graph
from genloop_models.graph.follow import UnprovedError, attribute, dims
from genloop_models.graph.preflight import problems
from genloop_models.package.media import ENCODERS, MediaKind
from genloop_models.package.package import Package
from genloop_models.planning.analysis.defects import refuse_defects
from genloop_models.planning.analysis.encoding import Encoding
from genloop_models.planning.analysis.interface import (
    Interface,
    expert_shapes,
    input_width,
    patch_positions,
    position_limit,
    precision,
    read_interface,
)
from genloop_models.planning.analysis.rope_thresholds import (
    RopeThreshold,
    declare_tables,
    read_rope_thresholds,
)
from genloop_models.planning.analysis.state import state_groups
from genloop_models.planning.plan import (
    CACHE_ONLY,
    EMBEDDED,
    TIES_REPORTED,
    CacheGroup,
    CacheTensor,
    LayerPlan,
    Plan,
)
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.planning.rewrite.attention.choice import (
    Choice,
    choose,
    choose_encoding,
    int8_problem,
)
from genloop_models.planning.rewrite.attention.rope_thresholds import (
    count_later_tokens,
    stack_tables,
)
from genloop_models.planning.rewrite.outputs import ties
from genloop_models.planning.rewrite.program import Rewritten, exported_program, rewrite_program
from genloop_models.planning.rewrite.providers import gemm, portable, positions, recurrent
from genloop_models.planning.rewrite.providers.logit_count import drop_logit_count
from genloop_models.planning.rewrite.providers.narrow import pad_narrow_matrices
from genloop_models.planning.rewrite.providers.sharing import keep_only_cache, share_weights
from genloop_models.planning.step_program import Lowering

_OLDEST_OPSET = 13
_COPIED_WEIGHTS = (
    "As it loads this graph, onnxruntime copies {} of transposed weights into memory. With "
    "rewrites on, they are read where they lie."
)


def make_plan(
    package: Package, options: PlanOptions, weights: bool = True, scratch: Path | None = None
) -> Prepared:
    """Analyse and rewrite a package's graphs.

    If `weights` is false, the weight files need not exist, and the graphs cannot be run.
    Rewrites that make new weights write them in `scratch`, and are skipped without it.
    """
    decoder = _Decoder(package, package.graphs.decoder, options, weights)
    choices, interface = decoder.choices, decoder.interface
    refuse_defects(package, interface, [choice.sites for choice in choices])
    _require_mode(choices, decoder.groups(), options)
    _require_int8(choices, options)
    plan = Plan(
        groups=decoder.groups(),
        layers=(),
        programs={},
        vocab_size=(dims(interface.logits) or ())[-1],
        precision=precision(decoder.file.model.graph, interface, decoder.was_bfloat16),
        position_limit=position_limit(decoder.file.model.graph, interface),
        bidirectional_images=any(choice.sees_images for choice in choices),
        batchable=False,
        chunks_after_past=options.target.static_attention_chunks
        or not any(tensor.flat for group in decoder.groups() for tensor in group.tensors),
        rewrites=(),
        warnings=(),
        problems=tuple(filter(None, (int8_problem(choice, options.target) for choice in choices))),
        rope_thresholds=decoder.rope_thresholds,
    )
    layers = decoder.layer_numbers()
    files, programs = {"decoder": decoder.file}, {}
    merged_weights = scratch and scratch / "decoder.weights"
    programs["decoder"], rewrites, lowering = decoder.rewrite(merged_weights, options.lowers)
    if package.graphs.prefill:
        prefill = _Decoder(package, package.graphs.prefill, options, weights)
        if (prefill.groups(), prefill.rope_thresholds) != (plan.groups, plan.rope_thresholds):
            raise ModelError(f"The prefill and decode graphs of {package.folder} differ in cache.")
        files["prefill"], programs["prefill"] = prefill.file, exported_program(prefill.interface)
    if decoder.needs_image_variant:
        variant = _Decoder(package, package.graphs.decoder, options, weights, for_images=True)
        files["images"] = variant.file
        programs["images"] = variant.rewrite(None, only_prompts=bool(lowering.program)).program
    for kind in ("embedding", *ENCODERS.values()):
        if name := getattr(package.graphs, kind):
            files[kind] = load_runnable(package.folder, name, options, weights)[0]
    data_files = {data for file in files.values() for data in file.data_files}
    if not any(feed.role in EMBEDDED for p in programs.values() for feed in p.feeds):
        files.pop("embedding", None)

    if sum(pad_narrow_matrices(file, options.target) for file in files.values()):
        rewrites.append("narrow 4-bit matrices padded")
    if lowering.program:
        held, target = lowering.program.weights(), options.target
        shared = (w for kind in programs for w in share_weights(kind, files[kind], held, target))
        lowering = replace(lowering, shared=tuple(shared))
        uncaptured = "the fused kernels take its short steps"
        programs = {
            kind: replace(program, capturable=False, why_uncaptured=uncaptured)
            for kind, program in programs.items()
        }
    # The tuned kernels take a copy of the weights, and are quicker only for decoding.
    elif tile := options.target.tuned_matmul_tile:
        sizes = {attribute(n, "K") for n in decoder.file.model.graph if n.op_type == "MatMulNBits"}
        if odd := sorted(size for size in sizes if size % tile):
            rewrites.append(
                f"slower quantised products, as {odd[0]} inputs is no multiple of {tile}"
            )
        programs = {
            kind: replace(program, tuned_matmuls=bool(sizes) and not odd)
            for kind, program in programs.items()
        }

    def width_of(kind: str, name: str) -> int | None:
        return input_width(files[kind].model.graph, name) if kind in files else None

    def problems_in(*kinds: str) -> tuple[str, ...]:
        models = (files[kind].model for kind in kinds if kind in files)
        return tuple(problem for model in models for problem in problems(model, options.target))

    # A graph that still reads one sequence's length cannot batch sequences of different lengths.
    reads_length = any(
        feed.role in ("attention_mask", "tokens_to_come") for feed in programs["decoder"].feeds
    )
    in_place = all(c.form in ("fused", "masked") and c.style.update == "inplace" for c in choices)
    if decoder.has_flat_positions:
        rewrites.append("three rows of positions made one")
    if decoder.reports_ties:
        rewrites.append(TIES_REPORTED)
    plan = replace(
        plan,
        layers=_describe(layers, decoder),
        programs=programs,
        batchable=in_place and not reads_length and not interface.fixed_batch,
        rewrites=tuple(rewrites),
        expert_shapes=expert_shapes(decoder.file.model.graph) if options.target.pads_steps else (),
        patch_positions=patch_positions(files["vision"].model.graph) if "vision" in files else None,
        problems=(*plan.problems, *problems_in("decoder", "prefill")),
        image_problems=problems_in("images", "vision"),
        audio_problems=problems_in("audio"),
        patch_values=width_of("vision", "pixel_values"),
        frame_values=width_of("audio", "input_features"),
    )
    if options.target.transposed_gemm and (copied := gemm.folded_bytes(decoder.file.model.graph)):
        warning = _COPIED_WEIGHTS.format(format_bytes(copied))
        plan = replace(plan, warnings=(*plan.warnings, warning), copied_bytes=copied)
    graphs = {kind: file.serialise() for kind, file in files.items()}
    if options.target.weights_as_inputs:  # They are no longer initializers, but still take memory.
        for own in lowering.shared:
            total = graphs[own.graph].weight_bytes + own.weight.nbytes
            graphs[own.graph] = replace(graphs[own.graph], weight_bytes=total)
    # A provider that compiles whole graphs would take as long again, and as much memory, for this.
    has_donors = any(layer.donor is not None for layer in plan.layers)
    if lowering.program and has_donors and options.target.operators is None:
        lowering = keep_only_cache(decoder.file, plan, lowering)
        graphs[CACHE_ONLY] = decoder.file.serialise()
    return Prepared(plan, graphs, tuple(sorted(data_files, key=lambda data: data.name)), lowering)


def encodings(package: Package, options: PlanOptions) -> dict[str, Encoding]:
    """Those of the int8 caches that `make_plan` rewrites, by the name of each one's keys."""
    choices = _Decoder(package, package.graphs.decoder, options, weights=True).choices
    return {choice.layer.tensors[0].past: choice.encoding for choice in choices if choice.encoding}


class _Decoder:
    """One decoder graph, with the `Choice` of how each layer's cache is to be rewritten.

    `for_images` makes the second form of the graph, in which an image's tokens see each other.
    """

    def __init__(
        self,
        package: Package,
        name: str,
        options: PlanOptions,
        weights: bool,
        for_images: bool = False,
    ) -> None:
        self.target = options.target
        self._package, self._options, self._weights = package, options, weights
        self.file, self.was_bfloat16 = load_runnable(package.folder, name, options, weights)
        self.interface: Interface = read_interface(self.file.model.graph, package, name)
        self._rope_thresholds = self._expose_rope_thresholds(name)
        self.rope_thresholds = tuple(
            sorted({rope_threshold.length for rope_threshold in self._rope_thresholds})
        )
        self.reports_ties = (
            options.reports_ties
            and self.interface.logit_rows == "all"
            and ties.append_margins(self.file.model, self.interface.logits)
        )
        frozen = self._why_frozen(package, options)
        lacks_rotation = not self.target.fused_gates and positions.has_fused_rotation(
            self.file.model
        )
        self.has_flat_positions = (not frozen or lacks_rotation) and positions.flatten_positions(
            self.file.model, package.names.get("position_ids", "position_ids")
        )
        lost_count = not frozen and drop_logit_count(self.file.model, self.interface, self.target)
        if self.reports_ties or self.rope_thresholds or self.has_flat_positions or lost_count:
            self.interface = read_interface(self.file.model.graph, package, name)
        self.choices: list[Choice] = []
        self.needs_image_variant = False
        for layer in self.interface.layers:
            choice = choose(layer, self.interface, self.target, options.cache_mode, frozen)
            choice = choose_encoding(choice, options, self.file, weights, frozen)
            if package.graphs.vision and choice.sees_images and choice.form == "fused":
                # Text takes the fused form and images the masked form. Both use the same buffers,
                # so those must suit the masked form.
                self.needs_image_variant = True
                style = replace(choice.style, read_whole=True)
                choice = replace(choice, style=style, form="masked" if for_images else "fused")
            self.choices.append(choice)
        self.styles = list(dict.fromkeys(choice.style for choice in self.choices))

    def _expose_rope_thresholds(self, name: str) -> list[RopeThreshold]:
        """A graph that has any is made to ask for the whole sequence's length."""
        try:
            rope_thresholds = read_rope_thresholds(self.file.model.graph, self.interface)
        except UnprovedError as reason:
            raise ModelError(
                f"{self._package.folder / name} cannot be run with a KV cache: {reason}. Cached "
                "keys would be wrong. Export it with fixed rotary tables."
            ) from None
        if rope_thresholds:
            declare_tables(self.file.model.graph)
            count_later_tokens(self.file.model, rope_thresholds)
        return rope_thresholds

    def _why_frozen(self, package: Package, options: PlanOptions) -> str:
        """Why nothing in this graph may be rewritten, or an empty string."""
        if not options.rewrite:
            return "rewrites are turned off"
        if self.interface.tokens or package.graphs.prefill:
            return "the graph has fixed shapes"
        if self.file.model.opset_imports.get("", 0) < _OLDEST_OPSET:
            return f"the graph's operator set is older than {_OLDEST_OPSET}"
        return ""

    def groups(self) -> tuple[CacheGroup, ...]:
        rows = tuple(
            replace(
                style,
                tensors=tuple(t for c in self.choices if c.style == style for t in _tensors(c)),
            )
            for style in self.styles
        )
        in_place = frozenset() if self._options.cache_mode == "swap" else self.target.state_in_place
        return rows + state_groups(self.interface.states, in_place)

    def layer_numbers(self) -> dict[object, int]:
        """The layer number of each KV-shared layer's attention node.

        Other layers' numbers are in the names of their cache tensors. These layers have no such
        tensors, so each takes the next free number in the order of the graph.
        """
        owners = {c.sites[0].node: c.layer.index for c in self.choices if c.sites}
        readers = {site.node for choice in self.choices for site in choice.sites[1:]}
        numbers: dict[object, int] = {}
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

    def rewrite(
        self, merged_weights: Path | None, lowers: bool = False, only_prompts: bool = False
    ) -> Rewritten:
        if all(choice.form == "exported" for choice in self.choices):
            lowering = Lowering(why_not="the graph runs as it was exported")
            return Rewritten(exported_program(self.interface), [], lowering)
        is_rewritten = all(choice.form in ("fused", "masked") for choice in self.choices)
        if is_rewritten and len(self._rope_thresholds) == 1:
            feeds = stack_tables(self.file.model, self.interface, self._rope_thresholds[0])
            self.interface = replace(self.interface, feeds=feeds or self.interface.feeds)
        grouped = [(choice, self.styles.index(choice.style)) for choice in self.choices]
        package, embedding, exposes_hidden = self._package, None, self._options.exposes_hidden
        if name := package.graphs.embedding:
            embedding = load_runnable(package.folder, name, self._options, self._weights)[0]
        return rewrite_program(
            self.file,
            self.interface,
            grouped,
            self.target,
            embedding,
            _encoded_placeholders(package),
            merged_weights,
            "every_hidden" if package.graphs.mtp else "hidden" if exposes_hidden else None,
            lowers,
            only_prompts,
        )


def load_runnable(
    folder: Path, name: str, options: PlanOptions, weights: bool
) -> tuple[GraphFile, bool]:
    """Load a graph, and replace the operators and types that the provider lacks.

    Also returns whether it was widened from bfloat16.
    """
    file, target = load_graph(folder, name, weights), options.target
    if target.experts == "grouped":
        portable.spell_out_experts(file.model)
    portable.spell_out_head_norms(file.model)
    recurrent.simplify_state(file.model, target.fused_gates)
    if not options.rounds_activations:
        for node in file.model.graph.all_nodes():
            node.attributes.pop("accuracy_level", None)
    return file, target.widens_bfloat16 and portable.widen_bfloat16(file.model)


def _encoded_placeholders(package: Package) -> dict[MediaKind, int | None]:
    """The declared placeholder of each kind of media for which the package has an encoder."""
    kinds = (kind for kind, role in ENCODERS.items() if getattr(package.graphs, role))
    return {kind: package.media_tokens[kind].placeholder for kind in kinds}


def _tensors(choice: Choice) -> list[CacheTensor]:
    if choice.form == "exported":
        return list(choice.layer.tensors)
    site, tensors = choice.sites[0], list(choice.layer.tensors)
    if encoding := choice.encoding:
        floats = tensors[0].activation_dtype
        tensors = [
            replace(t, dtype="int8", float_dtype=floats, encoding=encoding.name) for t in tensors
        ]
    return [replace(t, heads=site.kv_heads, head_size=site.head_size, flat=False) for t in tensors]


def _describe(numbers: dict[object, int], decoder: _Decoder) -> tuple[LayerPlan, ...]:
    layers = []
    for choice in decoder.choices:
        tensor = _tensors(choice)[0]
        owner = LayerPlan(
            index=choice.layer.index,
            group=decoder.styles.index(choice.style),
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


def _require_mode(
    choices: list[Choice], groups: tuple[CacheGroup, ...], options: PlanOptions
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


def _require_int8(choices: list[Choice], options: PlanOptions) -> None:
    reasons = [choice.why_not_int8 for choice in choices]
    if options.int8_cache and all(reasons):
        listed = "; ".join(list(dict.fromkeys(reasons))[:3])
        raise ArgumentError(
            f"kv_precision='int8' is impossible for every layer of this model: {listed}. Leave "
            "kv_precision out."
        )
