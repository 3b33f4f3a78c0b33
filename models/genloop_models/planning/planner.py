"""Turns a model package into rewritten ONNX graphs, and a `Plan` that says how to run them."""

from dataclasses import replace
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.errors import ModelError, format_bytes
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import dims
from genloop_models.graph.preflight import find_problems
from genloop_models.package.media import ENCODER_FIELDS
from genloop_models.package.package import Package
from genloop_models.package.weights import SerialisedGraph
from genloop_models.planning.analysis import facts
from genloop_models.planning.plan import (
    CACHE_ONLY_GRAPH,
    EMBEDDING_ROLES,
    ROUTING_MARGIN_NOTE,
    Plan,
)
from genloop_models.planning.prepared import PlanOptions, PreparedModel
from genloop_models.planning.rewrite.attention.choice import int8_problem
from genloop_models.planning.rewrite.decoder import DecoderGraph
from genloop_models.planning.rewrite.program import exported_program, rewrite_decoder
from genloop_models.planning.rewrite.providers.narrow import pad_narrow_matrices
from genloop_models.planning.rewrite.providers.portable import load_for_provider
from genloop_models.planning.rewrite.sharing import prune_to_cache_writes, share_weights
from genloop_models.planning.rewrite.speed.transposes import transposed_copy_bytes
from genloop_models.planning.step_program import Lowering

_COPIED_WEIGHTS_WARNING = (
    "As it loads this graph, onnxruntime copies {} of transposed weights into memory. With "
    "rewrites on, they are read where they lie."
)

_GraphFiles = dict[str, GraphFile]  # By kind of graph, as in `PreparedModel.graphs`.


def make_plan(
    package: Package,
    options: PlanOptions,
    has_weights: bool = True,
    weights_folder: Path | None = None,
) -> PreparedModel:
    """Analyse and rewrite a package's graphs.

    If `has_weights` is false, the weight files need not exist, and the graphs cannot be run.
    Some rewrites save new weights in `weights_folder`. Passing None skips those rewrites.
    """
    capabilities, paths = options.capabilities, package.graphs
    decoder = DecoderGraph(package, paths.decoder, options, has_weights)
    decoder.check()
    plan = _start_plan(decoder)
    merged_path = weights_folder and weights_folder / "decoder.weights"
    program, rewrites, lowering = rewrite_decoder(decoder, merged_path, options.for_fused_kernels)
    files, programs = {"decoder": decoder.graph_file}, {"decoder": program}
    if paths.prefill:
        prefill = DecoderGraph(package, paths.prefill, options, has_weights)
        if (prefill.groups, prefill.rope_thresholds) != (plan.groups, plan.rope_thresholds):
            raise ModelError(f"The prefill and decode graphs of {package.folder} differ in cache.")
        files["prefill"] = prefill.graph_file
        programs["prefill"] = exported_program(prefill.interface)
    if decoder.needs_image_variant:
        variant = DecoderGraph(package, paths.decoder, options, has_weights, for_images=True)
        files["images"] = variant.graph_file
        programs["images"] = rewrite_decoder(variant, prefill_only=bool(lowering.program)).program
    for kind in ("embedding", *ENCODER_FIELDS.values()):
        if name := getattr(paths, kind):
            files[kind] = load_for_provider(package.folder, name, options, has_weights)[0]
    data_files = {data for graph_file in files.values() for data in graph_file.data_files}
    if not any(feed.role in EMBEDDING_ROLES for p in programs.values() for feed in p.feeds):
        files.pop("embedding", None)

    if sum(pad_narrow_matrices(graph_file, capabilities) for graph_file in files.values()):
        rewrites.append("narrow 4-bit matrices padded")
    if lowering.program:
        held = lowering.program.weights()
        shared = (w for k in programs for w in share_weights(k, files[k], held, capabilities))
        lowering = replace(lowering, shared=tuple(shared))
        uncaptured = "the fused kernels take its short steps"
        programs = {
            kind: replace(program, capturable=False, why_uncaptured=uncaptured)
            for kind, program in programs.items()
        }
    # A provider's tuned matmuls copy the weights, and are quicker only for decoding. So a graph
    # that runs only prompts does without them.
    elif tile := capabilities.tuned_matmul_tile:
        sizes = facts.quantised_input_sizes(decoder.graph_file.model.graph)
        if odd := sorted(size for size in sizes if size % tile):
            rewrites.append(
                f"slower quantised matmuls, as {odd[0]} inputs is no multiple of {tile}"
            )
        is_tuned = bool(sizes) and not odd
        programs = {kind: replace(p, tuned_matmuls=is_tuned) for kind, p in programs.items()}
    if decoder.has_flat_positions:
        rewrites.append("three rows of positions made one")
    if decoder.reports_ties:
        rewrites.append(ROUTING_MARGIN_NOTE)

    plan = replace(plan, programs=programs, rewrites=tuple(rewrites))
    plan = _finish_plan(plan, decoder, files)
    graphs, lowering = _serialise(files, plan, lowering, capabilities)
    return PreparedModel(plan, graphs, tuple(sorted(data_files, key=lambda f: f.name)), lowering)


def _start_plan(decoder: DecoderGraph) -> Plan:
    """Start a `Plan`, the description of how to run a model, before the main graph rewrites.

    This records properties such as the KV cache layout, vocabulary size and context limit.
    """
    graph, interface = decoder.graph_file.model.graph, decoder.interface
    capabilities = decoder.options.capabilities
    return Plan(
        groups=decoder.groups,
        layers=(),
        programs={},
        vocab_size=(dims(interface.logits) or ())[-1],
        precision=facts.precision(graph, interface, decoder.was_bfloat16),
        position_limit=facts.position_limit(graph, interface),
        bidirectional_images=any(choice.has_bidirectional_images for choice in decoder.choices),
        batchable=False,
        chunks_after_past=capabilities.chunks_with_static_cache
        or not any(tensor.flat for group in decoder.groups for tensor in group.tensors),
        rewrites=(),
        warnings=(),
        problems=tuple(filter(None, (int8_problem(c, capabilities) for c in decoder.choices))),
        rope_thresholds=decoder.rope_thresholds,
    )


def _finish_plan(plan: Plan, decoder: DecoderGraph, files: _GraphFiles) -> Plan:
    """Complete `plan`, the description of how to run a model, after its ONNX graphs are rewritten.

    This adds properties such as whether the model can batch, and which nodes the provider rejects.
    """
    graph, capabilities = decoder.graph_file.model.graph, decoder.options.capabilities

    def width_of(kind: str, name: str) -> int | None:
        return facts.input_width(files[kind].model.graph, name) if kind in files else None

    def problems_in(*kinds: str) -> tuple[str, ...]:
        models = (files[kind].model for kind in kinds if kind in files)
        return tuple(problem for model in models for problem in find_problems(model, capabilities))

    # A graph that still reads one sequence's length cannot batch sequences of different lengths.
    reads_length = any(
        feed.role in ("attention_mask", "tokens_to_come") for feed in plan.programs["decoder"].feeds
    )
    in_place = all(choice.is_rewritten_in_place for choice in decoder.choices)
    copied = transposed_copy_bytes(graph) if capabilities.uses_transposed_gemm else 0
    vision = files.get("vision")
    return replace(
        plan,
        layers=decoder.describe_layers(),
        batchable=in_place and not reads_length and not decoder.interface.fixed_batch,
        expert_shapes=facts.expert_shapes(graph) if capabilities.pads_steps else (),
        patch_positions=facts.num_patch_positions(vision.model.graph) if vision else None,
        problems=(*plan.problems, *problems_in("decoder", "prefill")),
        image_problems=problems_in("images", "vision"),
        audio_problems=problems_in("audio"),
        patch_values=width_of("vision", "pixel_values"),
        frame_values=width_of("audio", "input_features"),
        warnings=(_COPIED_WEIGHTS_WARNING.format(format_bytes(copied)),) if copied else (),
        copied_bytes=copied,
    )


def _serialise(
    files: _GraphFiles, plan: Plan, lowering: Lowering, capabilities: Capabilities
) -> tuple[dict[str, SerialisedGraph], Lowering]:
    """Serialise the model's ONNX graphs. Return them by name, with an updated `lowering`.

    `lowering` is the decoder's translation for genloop's fused GPU kernels. A model that uses those
    kernels and has KV-shared layers may get an extra graph for prefill, which only fills the KV
    cache. The returned `lowering` then also lists the weights that this graph shares with them.
    """
    graphs = {kind: graph_file.serialise() for kind, graph_file in files.items()}
    if capabilities.weights_as_inputs:  # Such weights are not initializers, but still take memory.
        for own in lowering.shared:
            total = graphs[own.graph].weight_bytes + own.weight.nbytes
            graphs[own.graph] = replace(graphs[own.graph], weight_bytes=total)
    # A layer that reuses another's KV cache affects only the logits. Prefill can omit such layers
    # if the fused kernels are there to compute the last token's logits.
    has_donors = any(layer.donor is not None for layer in plan.layers)
    # On a provider that compiles whole graphs, a second graph would double the time and memory.
    if lowering.program and has_donors and capabilities.supported_operators is None:
        lowering = prune_to_cache_writes(files["decoder"], plan, lowering)
        graphs[CACHE_ONLY_GRAPH] = files["decoder"].serialise()
    return graphs, lowering
