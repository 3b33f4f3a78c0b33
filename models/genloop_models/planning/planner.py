"""Turns a model package into rewritten ONNX graphs, and a `Plan` that says how to run them."""

from dataclasses import replace
from pathlib import Path

from genloop_models.capabilities import Capabilities
from genloop_models.errors import ModelError, format_bytes
from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import dims
from genloop_models.graph.preflight import problems
from genloop_models.package.media import ENCODERS
from genloop_models.package.package import Package
from genloop_models.package.weights import GraphBytes
from genloop_models.planning.analysis import facts
from genloop_models.planning.plan import CACHE_ONLY, EMBEDDED, TIES_REPORTED, Plan
from genloop_models.planning.prepared import PlanOptions, Prepared
from genloop_models.planning.rewrite.attention.choice import int8_problem
from genloop_models.planning.rewrite.decoder import DecoderGraph
from genloop_models.planning.rewrite.program import exported_program, rewrite_program
from genloop_models.planning.rewrite.providers.narrow import pad_narrow_matrices
from genloop_models.planning.rewrite.providers.portable import load_runnable
from genloop_models.planning.rewrite.sharing import keep_only_cache, share_weights
from genloop_models.planning.rewrite.speed.transposes import folded_bytes
from genloop_models.planning.step_program import Lowering

_COPIED_WEIGHTS = (
    "As it loads this graph, onnxruntime copies {} of transposed weights into memory. With "
    "rewrites on, they are read where they lie."
)

_Files = dict[str, GraphFile]  # By kind of graph, as in `Prepared.graphs`.


def make_plan(
    package: Package, options: PlanOptions, weights: bool = True, scratch: Path | None = None
) -> Prepared:
    """Analyse and rewrite a package's graphs.

    If `weights` is false, the weight files need not exist, and the graphs cannot be run. `scratch`
    is a folder for new weight files. If `scratch` is None, the rewrites that make new weights are
    skipped.
    """
    target, decoder = (
        options.target,
        DecoderGraph(package, package.graphs.decoder, options, weights),
    )
    decoder.check()
    plan = _describe_export(decoder)
    merged_weights = scratch and scratch / "decoder.weights"
    program, rewrites, lowering = rewrite_program(decoder, merged_weights, options.lowers)
    files, programs = {"decoder": decoder.file}, {"decoder": program}
    if package.graphs.prefill:
        prefill = DecoderGraph(package, package.graphs.prefill, options, weights)
        if (prefill.groups, prefill.rope_thresholds) != (plan.groups, plan.rope_thresholds):
            raise ModelError(f"The prefill and decode graphs of {package.folder} differ in cache.")
        files["prefill"], programs["prefill"] = prefill.file, exported_program(prefill.interface)
    if decoder.needs_image_variant:
        variant = DecoderGraph(package, package.graphs.decoder, options, weights, for_images=True)
        files["images"] = variant.file
        programs["images"] = rewrite_program(variant, only_prompts=bool(lowering.program)).program
    for kind in ("embedding", *ENCODERS.values()):
        if name := getattr(package.graphs, kind):
            files[kind] = load_runnable(package.folder, name, options, weights)[0]
    data_files = {data for file in files.values() for data in file.data_files}
    if not any(feed.role in EMBEDDED for p in programs.values() for feed in p.feeds):
        files.pop("embedding", None)

    if sum(pad_narrow_matrices(file, target) for file in files.values()):
        rewrites.append("narrow 4-bit matrices padded")
    if lowering.program:
        held = lowering.program.weights()
        shared = (w for kind in programs for w in share_weights(kind, files[kind], held, target))
        lowering = replace(lowering, shared=tuple(shared))
        uncaptured = "the fused kernels take its short steps"
        programs = {
            kind: replace(program, capturable=False, why_uncaptured=uncaptured)
            for kind, program in programs.items()
        }
    # A provider's tuned matmuls copy the weights, and are quicker only for decoding. So a graph
    # that runs only prompts does without them.
    elif tile := target.tuned_matmul_tile:
        sizes = facts.quantised_input_sizes(decoder.file.model.graph)
        if odd := sorted(size for size in sizes if size % tile):
            rewrites.append(
                f"slower quantised matmuls, as {odd[0]} inputs is no multiple of {tile}"
            )
        programs = {
            kind: replace(program, tuned_matmuls=bool(sizes) and not odd)
            for kind, program in programs.items()
        }
    if decoder.has_flat_positions:
        rewrites.append("three rows of positions made one")
    if decoder.reports_ties:
        rewrites.append(TIES_REPORTED)

    plan = replace(plan, programs=programs, rewrites=tuple(rewrites))
    plan = _describe_rewritten(plan, decoder, files)
    graphs, lowering = _serialise(files, plan, lowering, target)
    return Prepared(plan, graphs, tuple(sorted(data_files, key=lambda data: data.name)), lowering)


def _describe_export(decoder: DecoderGraph) -> Plan:
    """Create a partial `Plan` from the facts that must be read before the graph is rewritten."""
    graph, interface, target = decoder.file.model.graph, decoder.interface, decoder.options.target
    return Plan(
        groups=decoder.groups,
        layers=(),
        programs={},
        vocab_size=(dims(interface.logits) or ())[-1],
        precision=facts.precision(graph, interface, decoder.was_bfloat16),
        position_limit=facts.position_limit(graph, interface),
        bidirectional_images=any(choice.sees_images for choice in decoder.choices),
        batchable=False,
        chunks_after_past=target.static_attention_chunks
        or not any(tensor.flat for group in decoder.groups for tensor in group.tensors),
        rewrites=(),
        warnings=(),
        problems=tuple(filter(None, (int8_problem(choice, target) for choice in decoder.choices))),
        rope_thresholds=decoder.rope_thresholds,
    )


def _describe_rewritten(plan: Plan, decoder: DecoderGraph, files: _Files) -> Plan:
    """Return `plan` completed with facts about the rewritten graphs.

    Those facts include any nodes that the provider cannot run.
    """
    graph, target = decoder.file.model.graph, decoder.options.target

    def width_of(kind: str, name: str) -> int | None:
        return facts.input_width(files[kind].model.graph, name) if kind in files else None

    def problems_in(*kinds: str) -> tuple[str, ...]:
        models = (files[kind].model for kind in kinds if kind in files)
        return tuple(problem for model in models for problem in problems(model, target))

    # A graph that still reads one sequence's length cannot batch sequences of different lengths.
    reads_length = any(
        feed.role in ("attention_mask", "tokens_to_come") for feed in plan.programs["decoder"].feeds
    )
    in_place = all(choice.is_rewritten_in_place for choice in decoder.choices)
    copied, vision = folded_bytes(graph) if target.transposed_gemm else 0, files.get("vision")
    return replace(
        plan,
        layers=decoder.describe_layers(),
        batchable=in_place and not reads_length and not decoder.interface.fixed_batch,
        expert_shapes=facts.expert_shapes(graph) if target.pads_steps else (),
        patch_positions=facts.patch_positions(vision.model.graph) if vision else None,
        problems=(*plan.problems, *problems_in("decoder", "prefill")),
        image_problems=problems_in("images", "vision"),
        audio_problems=problems_in("audio"),
        patch_values=width_of("vision", "pixel_values"),
        frame_values=width_of("audio", "input_features"),
        warnings=(_COPIED_WEIGHTS.format(format_bytes(copied)),) if copied else (),
        copied_bytes=copied,
    )


def _serialise(
    files: _Files, plan: Plan, lowering: Lowering, target: Capabilities
) -> tuple[dict[str, GraphBytes], Lowering]:
    """Serialise the rewritten graphs.

    If it would speed up prefill, also add a copy of the decoder that only writes the KV cache.

    Return the graphs and `lowering`, the decoder's translation for the fused kernels. If the copy
    was added, `lowering` also lists the weights that it shares with those kernels.
    """
    graphs = {kind: file.serialise() for kind, file in files.items()}
    if target.weights_as_inputs:  # Such weights are not initializers, but they still take memory.
        for own in lowering.shared:
            total = graphs[own.graph].weight_bytes + own.weight.nbytes
            graphs[own.graph] = replace(graphs[own.graph], weight_bytes=total)
    has_donors = any(layer.donor is not None for layer in plan.layers)
    # On a provider that compiles whole graphs, a second graph would double the time and memory.
    if lowering.program and has_donors and target.operators is None:
        lowering = keep_only_cache(files["decoder"], plan, lowering)
        graphs[CACHE_ONLY] = files["decoder"].serialise()
    return graphs, lowering
