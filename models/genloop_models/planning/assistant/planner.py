"""Adapts Gemma 4's assistant draft model to a target model. The result drafts one token per run."""

from pathlib import Path

from genloop_models.errors import ArgumentError, ModelError
from genloop_models.graph.file import GraphFile
from genloop_models.graph.patterns import DTYPE_NAMES, PatternMismatchError, dims
from genloop_models.graph.preflight import find_problems
from genloop_models.package import assistant as stored
from genloop_models.package.package import Package
from genloop_models.planning.analysis.encoding import Int8Encoding
from genloop_models.planning.analysis.facts import quantised_input_sizes
from genloop_models.planning.assistant.draft_step import rewrite_as_draft_step
from genloop_models.planning.draft_plan import DraftStep, TargetTensors
from genloop_models.planning.prepared import PlanOptions
from genloop_models.planning.rewrite.decoder import DecoderGraph
from genloop_models.planning.rewrite.providers.portable import load_for_provider
from genloop_models.planning.rewrite.providers.replay import why_not_capturable


def make_draft_step(
    draft_folder: Path,
    target_package: Package,
    target_tensors: TargetTensors,
    options: PlanOptions,
    error_prefix: str,
) -> DraftStep:
    """Build an ONNX graph that runs Gemma's assistant draft model for one token.

    `draft_folder` holds the converted draft model. If that model does not fit the target model,
    raise an ArgumentError whose message starts with `error_prefix`.
    """
    capabilities, graphs = options.capabilities, target_package.graphs
    draft = load_for_provider(draft_folder, stored.GRAPH, options, has_weights=True)[0]
    _check_format(draft_folder, draft, target_tensors)
    embedding_name = graphs.embedding or graphs.decoder
    embedding = load_for_provider(target_package.folder, embedding_name, options, True)[0]
    if len({path.anchor for f in (draft, embedding) for path in f.real_paths.values()}) > 1:
        raise ArgumentError(
            f"{error_prefix}: onnxruntime needs the weights of both on one drive, and they are in "
            f"{draft_folder} and {target_package.folder}. GENLOOP_CACHE moves the folder of "
            "conversions."
        )
    graph = draft.model.graph
    angles = next(value for value in graph.inputs if str(value.name).endswith(".cos"))
    int8 = _read_int8_encodings(target_package, target_tensors, options, error_prefix)
    try:
        lowering = rewrite_as_draft_step(
            draft, embedding, target_tensors, int8, capabilities, options.for_fused_kernels
        )
    except PatternMismatchError as reason:
        raise ArgumentError(
            f"{error_prefix}: the model's embedding table cannot be reached, because {reason}. "
            "Use the model's checkpoint."
        ) from None
    sizes, tile = quantised_input_sizes(graph), capabilities.tuned_matmul_tile
    assert angles.dtype is not None
    return DraftStep(
        graph=draft.serialise(),
        angle_dtype=DTYPE_NAMES[angles.dtype],
        why_uncaptured=why_not_capturable(graph, capabilities),
        tuned_matmuls=bool(tile and sizes and not any(size % tile for size in sizes)),
        problems=tuple(find_problems(draft.model, capabilities)),
        lowering=lowering,
    )


def _read_int8_encodings(
    target_package: Package, target_tensors: TargetTensors, options: PlanOptions, error_prefix: str
) -> dict[str, Int8Encoding]:
    """Return how to dequantise each int8 KV cache that the draft model borrows from its target."""
    reads = [read for read in target_tensors.caches if read.tensor.dtype == "int8"]
    if not reads:
        return {}
    if not (options.capabilities.int8_cache and options.capabilities.int8_cache.supports_cast):
        raise ArgumentError(
            f"{error_prefix}: on {options.capabilities.name}, it cannot read an int8 cache. Leave "
            "kv_precision or the drafter out."
        )
    target = DecoderGraph(target_package, target_package.graphs.decoder, options, has_weights=True)
    found = {c.layer.tensors[0].past: c.encoding for c in target.choices if c.encoding}
    if any(read.tensor.past not in found for read in reads):
        raise ArgumentError(
            f"{error_prefix}: the scales of the model's int8 cache cannot be reached. Use the "
            "model's checkpoint."
        )
    # An entry is named after a draft input, such as `full.key`, but covers both K and V.
    return {f"{read.layer_type}.key": found[read.tensor.past] for read in reads}


def _check_format(draft_folder: Path, graph_file: GraphFile, target_tensors: TargetTensors) -> None:
    path, graph = draft_folder / stored.GRAPH, graph_file.model.graph
    version = graph_file.model.metadata_props.get(stored.VERSION_KEY, "")
    if version != str(stored.VERSION):
        raise ModelError(
            f"{path} has format version {version!r:.20}, and this genloop reads version "
            f"{stored.VERSION}. Upgrade genloop, or convert the assistant again."
        )
    wanted = {"embedding": target_tensors.hidden.width, "hidden": target_tensors.hidden.width}
    for read in target_tensors.caches:
        size = read.tensor.head_size
        parts = {"cos": size // 2, "sin": size // 2, "key": size, "value": size, "bias": -1}
        wanted |= {f"{read.layer_type}.{part}": width for part, width in parts.items()}
    found = {str(value.name): (dims(value) or (0,))[-1] for value in graph.inputs}
    if found != wanted or not {"scores", "next_hidden"} <= {v.name for v in graph.outputs}:
        raise ModelError(f"{path} does not match its config.json. Convert the assistant again.")
