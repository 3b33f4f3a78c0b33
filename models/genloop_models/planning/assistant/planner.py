"""Joins Gemma 4's assistant draft model to a target model, in a graph that drafts one token."""

from pathlib import Path

from genloop_models.errors import ArgumentError, ModelError
from genloop_models.graph.file import GraphFile
from genloop_models.graph.follow import DTYPE_NAMES, UnprovedError, dims
from genloop_models.graph.preflight import problems
from genloop_models.package import assistant as stored
from genloop_models.package.package import Package
from genloop_models.planning.analysis.encoding import Encoding
from genloop_models.planning.analysis.facts import quantised_input_sizes
from genloop_models.planning.assistant.draft_step import write_draft_step
from genloop_models.planning.draft_plan import DraftStep, Fit
from genloop_models.planning.prepared import PlanOptions
from genloop_models.planning.rewrite.decoder import DecoderGraph
from genloop_models.planning.rewrite.providers.portable import load_runnable
from genloop_models.planning.rewrite.providers.replay import why_not_replayed


def make_draft_step(
    folder: Path, package: Package, fit: Fit, options: PlanOptions, refusal: str
) -> DraftStep:
    """Build the ONNX graph that drafts one token with Gemma's assistant draft model.

    `folder` holds the converted draft model, and `package` is the target model. `fit` lists the
    target model's tensors that the draft model reads. If the two models cannot be joined, raise an
    ArgumentError whose message starts with `refusal`.
    """
    target, graphs = options.target, package.graphs
    file = load_runnable(folder, stored.GRAPH, options, weights=True)[0]
    _check_format(folder, file, fit)
    table = load_runnable(package.folder, graphs.embedding or graphs.decoder, options, True)[0]
    if len({path.anchor for f in (file, table) for path in f.real_paths.values()}) > 1:
        raise ArgumentError(
            f"{refusal}: onnxruntime needs the weights of both on one drive, and they are in "
            f"{folder} and {package.folder}. GENLOOP_CACHE moves the folder of conversions."
        )
    graph = file.model.graph
    angles = next(value for value in graph.inputs if str(value.name).endswith(".cos"))
    int8 = _read_encodings(package, fit, options, refusal)
    try:
        lowering = write_draft_step(file, table, fit, int8, target, options.lowers)
    except UnprovedError as reason:
        raise ArgumentError(
            f"{refusal}: the model's embedding table cannot be reached, because {reason}. Use the "
            "model's checkpoint."
        ) from None
    sizes, tile = quantised_input_sizes(graph), target.tuned_matmul_tile
    assert angles.dtype is not None
    return DraftStep(
        graph=file.serialise(),
        angle_dtype=DTYPE_NAMES[angles.dtype],
        why_uncaptured=why_not_replayed(graph, target),
        tuned_matmuls=bool(tile and sizes and not any(size % tile for size in sizes)),
        problems=tuple(problems(file.model, target)),
        lowering=lowering,
    )


def _read_encodings(
    package: Package, fit: Fit, options: PlanOptions, refusal: str
) -> dict[str, Encoding]:
    """Return the scales and rotation of each int8 KV cache that the draft model reads.

    The caches belong to the target model, `package`, and are listed in `fit`. The result is keyed
    by the name of the draft model's key input. `refusal` starts the message of any ArgumentError.
    """
    reads = [read for read in fit.reads if read.tensor.dtype == "int8"]
    if not reads:
        return {}
    if not (options.target.int8_cache and options.target.int8_cache.casts):
        raise ArgumentError(
            f"{refusal}: on {options.target.name}, it cannot read an int8 cache. Leave "
            "kv_precision or the drafter out."
        )
    choices = DecoderGraph(package, package.graphs.decoder, options, weights=True).choices
    found = {choice.layer.tensors[0].past: choice.encoding for choice in choices if choice.encoding}
    if any(read.tensor.past not in found for read in reads):
        raise ArgumentError(
            f"{refusal}: the scales of the model's int8 cache cannot be reached. Use the model's "
            "checkpoint."
        )
    return {f"{read.layer_type}.key": found[read.tensor.past] for read in reads}


def _check_format(folder: Path, file: GraphFile, fit: Fit) -> None:
    path, graph = folder / stored.GRAPH, file.model.graph
    version = file.model.metadata_props.get(stored.VERSION_KEY, "")
    if version != str(stored.VERSION):
        raise ModelError(
            f"{path} has format version {version!r:.20}, and this genloop reads version "
            f"{stored.VERSION}. Upgrade genloop, or convert the assistant again."
        )
    wanted = {"embedding": fit.hidden.width, "hidden": fit.hidden.width}
    for read in fit.reads:
        size = read.tensor.head_size
        parts = {"cos": size // 2, "sin": size // 2, "key": size, "value": size, "bias": -1}
        wanted |= {f"{read.layer_type}.{part}": width for part, width in parts.items()}
    found = {str(value.name): (dims(value) or (0,))[-1] for value in graph.inputs}
    if found != wanted or not {"scores", "next_hidden"} <= {v.name for v in graph.outputs}:
        raise ModelError(f"{path} does not match its config.json. Convert the assistant again.")
