"""`genloop inspect`: describes a model without running it.

The output shows the model's memory needs, and how genloop would rewrite its ONNX graph.
"""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from genloop.cli import flags
from genloop.cli.terminal import format_table, write
from genloop_models.errors import ArgumentError, format_bytes, warn

if TYPE_CHECKING:
    from genloop.providers.device import Device
    from genloop.runtime.loading import LoadOptions
    from genloop_models.package.package import Package
    from genloop_models.planning.step_program import StepProgram

_WORKSPACE_BYTES = 1 << 30  # About what a prefill step and the provider's libraries take.


@flags.add_model_argument(
    help_text="A folder, a .onnx file, a Hub id, or a checkpoint's config.json."
)
@flags.add_load_flags("drafter", "threads", "prefix_cache_bytes", *flags.DICT_OPTIONS)
def inspect(
    model: str,
    length: Annotated[
        int | None,
        typer.Option("--length", "-l", min=1, help="Size the cache for this many tokens."),
    ] = None,
    as_json: flags.AsJson = False,
    *,
    load_args: flags.FlagValues,
) -> None:
    """Show a model's memory needs and the details of its layers.

    The details include each layer's attention window, and the rewrites that genloop would apply to
    the ONNX graph. No weights are downloaded.
    """
    facts = describe_model(model, length, load_args)
    write(json.dumps(facts, indent=2) + "\n" if as_json else _as_text(facts))


def describe_model(
    source: str, num_tokens: int | None, load_args: flags.FlagValues
) -> dict[str, Any]:
    """Return the description of a model that `genloop inspect --json` prints.

    The KV cache is sized for `num_tokens` tokens: by default the context length, up to 4096.
    """
    from genloop.runtime.loading import LoadOptions

    options = LoadOptions(**load_args).checked()
    device = options.planning_device()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        # The weights decide which layers of an int8 cache stay in floats.
        converts = options.kv_precision is not None
        package, needs = options.make_finder(source, device).preview(scratch, converts)
        facts: dict[str, Any] = {"model": source, "weight_bytes": needs.weight_bytes or None}
        if package:
            if package.precision_reason:
                warn(package.precision_reason)
            facts = _describe_package(package, num_tokens, options, device)
    is_unconverted = package is not None and package.folder == scratch
    conversion = facts["weight_bytes"] if is_unconverted else needs.conversion_bytes
    return facts | {
        **({"model": source} if is_unconverted else {}),
        "sizes_are_least": needs.is_lower_bound,
        "download_bytes": needs.download_bytes,
        "disk_bytes": needs.download_bytes + (conversion or 0),
        "device": {"total_bytes": device.total_bytes, "free_bytes": _free_bytes(device)},
    }


def _describe_package(
    package: "Package", num_tokens: int | None, options: "LoadOptions", device: "Device"
) -> dict[str, Any]:
    """Describe the memory sizes, layers and graph rewrites of an ONNX model on `device`."""
    from genloop.decoder.ort.arena import has_room_for_scales
    from genloop.engine.cache_specs import cache_specs
    from genloop.kernels.schedule import Schedule
    from genloop.kernels.structs import NUM_CANDIDATES
    from genloop.providers.table import PROVIDERS, UNKNOWN_PLUGIN
    from genloop.runtime.runtime import model_limits
    from genloop_kv import bytes_needed, max_length_within
    from genloop_models.package.media import ENCODER_FIELDS
    from genloop_models.planning import compiled
    from genloop_models.planning.planner import make_plan
    from genloop_models.planning.step_program import Lowering

    provider = device.provider
    manifest = compiled.describe(package.folder) if compiled.is_compiled(package.folder) else None
    if manifest:
        if options.provider not in ("auto", manifest["provider"]):
            raise ArgumentError(
                f"{package.folder} was compiled for {manifest['provider']}, not "
                f"{options.provider}. Leave the provider out, or inspect the original package."
            )
        if manifest["provider"] != provider.name:
            provider = PROVIDERS.get(manifest["provider"], UNKNOWN_PLUGIN)
        plan = compiled.read_stored_plan(package.folder)
        lowering = Lowering(why_not="the package is compiled")
        stored = (path for path in package.folder.rglob("*") if path.suffix != ".json")
        weight_bytes = resident_bytes = sum(p.stat().st_size for p in stored if p.is_file())
        compiled.require_kv_precision(package.folder, plan, options.plan_options(provider))
    else:
        settings = options.plan_options(provider)
        prepared = make_plan(package, settings, has_weights=False)
        has_weights = all((package.folder / data.name).exists() for data in prepared.data_files)
        if settings.int8_cache and has_weights:  # Weights decide which layers stay in floats.
            prepared = make_plan(package, settings)
        plan, lowering = prepared.plan, prepared.lowering
        # Several graphs may share a data file, so count each file once, at its largest extent.
        ends = {data.name: data.size for data in sorted(prepared.data_files, key=lambda d: d.size)}
        weight_bytes = resident_bytes = sum(ends.values())
        if not lowering.program:  # onnxruntime holds a tied table once for each of its uses.
            resident_bytes = max(resident_bytes, prepared.graphs["decoder"].weight_bytes)
    program = lowering.program
    limits = model_limits(package, plan, provider, options.prefill_chunk, program is not None)
    groups = cache_specs(plan, limits, provider)
    num_tokens = num_tokens or min(limits.context_length, 4096)

    room = options.max_cache_bytes
    if (free := _free_bytes(device)) is not None:
        is_roomy = has_room_for_scales(free - resident_bytes, resident_bytes)
        copied = _qmoe_scale_bytes(program) if program and is_roomy else 0
        room = min(free - resident_bytes - copied - _WORKSPACE_BYTES, room or free)
    context = limits.context_length
    fitting_context = None if room is None else max_length_within(groups, room, context)
    # Each decode step also has one launch before those of its schedule.
    launches = len(Schedule(program, 1, NUM_CANDIDATES).launches) + 1 if program else None
    layers = [
        {
            "index": layer.index,
            "kv_heads": layer.kv_heads,
            "head_size": layer.head_size,
            "window": layer.window,
            "update": plan.groups[layer.group].update,
            "retention": plan.groups[layer.group].retention,
            "cache_dtype": "int8" if layer.is_int8 else plan.activation_dtype,
            "why_not_int8": layer.why_not_int8,
            "donor": layer.donor,
            "rewrites": list(layer.rewrites),
            "reason": layer.reason,
        }
        for layer in plan.layers
    ]
    return {
        "model": str(package.folder),
        "family": package.model_type,
        "provider": manifest["provider"] if manifest else provider.name,
        "compiled": manifest,
        "precision": plan.precision,
        "dtype": plan.activation_dtype,
        "vocab_size": plan.vocab_size,
        "context_length": context,
        "media": [kind for kind, role in ENCODER_FIELDS.items() if getattr(package.graphs, role)],
        "mtp_head": bool(package.graphs.mtp and options.rewrite),
        "switches": list(plan.rope_thresholds),
        "prefill_chunk": limits.chunk_size,
        "max_cache_bytes": options.max_cache_bytes,
        "weight_bytes": weight_bytes,
        "memory_bytes": resident_bytes + _WORKSPACE_BYTES + bytes_needed(groups, num_tokens),
        "fitting_context": fitting_context,
        "fused_decode_launches": launches,
        "why_unfused": options.why_unfused(provider) or lowering.why_not,
        "batching": limits.can_batch,
        "graph_capture": plan.programs["decoder"].capturable and provider.capture is not None,
        "why_uncaptured": plan.programs["decoder"].why_uncaptured,
        "layers": layers,
        "state": [
            {"name": t.past, "shape": list(t.state_shape), "dtype": t.dtype, "update": group.update}
            for group in plan.groups
            for t in group.tensors
            if t.state_shape
        ],
        "rewrites": list(plan.rewrites),
        "cache": {
            "length": num_tokens,
            "bytes": sum(group.bytes_to_allocate(num_tokens) for group in groups),
            "unbounded_bytes": sum(
                g.row_bytes * (1 if g.is_recurrent else num_tokens) for g in groups
            ),
        },
        "warnings": list(plan.warnings),
        "problems": list(plan.problems),
        "image_problems": list(plan.image_problems),
        "audio_problems": list(plan.audio_problems),
    }


def _free_bytes(device: "Device") -> int | None:
    """Return the device's free memory, or None if the device is absent or does not report it."""
    return device.room_for_weights() if device.total_bytes else None


def _qmoe_scale_bytes(program: "StepProgram") -> int:
    """Estimate the extra GPU memory that onnxruntime's mixture-of-experts operator, QMoE, takes.

    On CUDA, QMoE keeps its own copy of the quantization scales of the experts' weights.
    """
    # There is one two-byte scale for every 32 quantized weights.
    codes_per_byte = {"interleaved4": 2, "interleaved8": 1}
    return sum(w.nbytes * codes_per_byte.get(w.layout, 0) for w in program.weights()) // 16


def _size_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """Return table rows for the download, disk and weight sizes that are known and not zero."""
    keys = {"Download": "download_bytes", "More disk": "disk_bytes", "Weights": "weight_bytes"}
    least = dict.fromkeys(("More disk", "Weights"), "at least ") if facts["sizes_are_least"] else {}
    known = ((label, facts[key]) for label, key in keys.items() if facts[key])
    return [(label, least.get(label, "") + format_bytes(size)) for label, size in known]


def _describe_fit(facts: dict[str, Any]) -> str:
    """Describe the longest context that fits in the device's memory."""
    if (tokens := facts["fitting_context"]) is None:
        return "not known, since the device is not here or does not tell its memory"
    whole = ", the whole context" if tokens == facts["context_length"] else ""
    answer = f"{tokens:,} tokens{whole}" if tokens else "no"
    if limit := facts["max_cache_bytes"]:
        answer += f", with a cache of at most {format_bytes(limit)}"
    free, total = facts["device"]["free_bytes"], facts["device"]["total_bytes"]
    if free is not None:
        answer += f" ({format_bytes(free)} of {format_bytes(total)} is free)"
    return answer


def _rope_threshold_rows(thresholds: list[int]) -> list[tuple[str, str]]:
    return [("Recomputed", f"whole, when a sequence passes {at:,} tokens") for at in thresholds]


def _as_text(facts: dict[str, Any]) -> str:
    if "layers" not in facts:
        rest = "Layers", "not known until it is downloaded"
        return format_table([("Model", facts["model"]), *_size_rows(facts), rest])
    rows = [("Layer", "KV heads", "Window", "Update", "Type", "Keeps", "Rewrites")]
    keeps = {"full": "everything", "window": "its window", "graph": "its window (by the graph)"}
    for layer in facts["layers"]:
        done = [
            *layer["rewrites"],
            *([f"as exported: {layer['reason']}"] if layer["reason"] else []),
            *([f"not int8: {why}"] if (why := layer["why_not_int8"]) else []),
        ]
        kept = (
            keeps[layer["retention"]] if layer["donor"] is None else f"reads layer {layer['donor']}"
        )
        heads = f"{layer['kv_heads']} x {layer['head_size']}"
        stored = layer["window"] or "-", layer["update"], layer["cache_dtype"], kept
        rows.append((layer["index"], heads, *stored, "; ".join(done)))
    cache, yes = facts["cache"], {True: "yes", False: "no"}
    launches = facts["fused_decode_launches"]
    family = facts["family"] or "no declared type"
    fused = f"yes, in {launches} launches" if launches else f"no: {facts['why_unfused']}"
    capture = ": ".join(filter(None, (yes[facts["graph_capture"]], facts["why_uncaptured"])))
    summary = [
        ("Model", f"{facts['model']} ({family}, {facts['precision']})"),
        ("Provider", facts["provider"]),
        ("Input", ", ".join(["text", *facts["media"]])),
        ("Context", f"{facts['context_length']:,} tokens, in chunks of {facts['prefill_chunk']:,}"),
        *_size_rows(facts),
        (
            "Cache",
            f"{format_bytes(cache['bytes'])} at {cache['length']:,} tokens "
            f"({format_bytes(cache['unbounded_bytes'])} with no window and no spare rows)",
        ),
        ("Memory", f"about {format_bytes(facts['memory_bytes'])}, with that cache"),
        ("Fits", _describe_fit(facts)),
        *_rope_threshold_rows(facts["switches"]),
        *([("MTP head", "drafts, unless --speculate says otherwise")] if facts["mtp_head"] else []),
        ("Fused decoding", fused),
        ("Batching", yes[facts["batching"]]),
        ("Graph capture", capture),
        ("Other rewrites", "; ".join(facts["rewrites"]) or "none"),
        ("Preflight", "fails, for the reasons below" if facts["problems"] else "passes"),
    ]
    if manifest := facts["compiled"]:
        what = f"{', '.join(manifest['graphs'])}, for {manifest['provider']} only"
        summary.insert(2, ("Compiled", f"{what} (format version {manifest['version']})"))
        summary[-1] = ("Preflight", "was run when it was compiled")
    kinds = {"warnings": "warning", "problems": "problem", "image_problems": "problem with images"}
    kinds["audio_problems"] = "the audio encoder runs on the CPU"
    notes = "".join(f"{label}: {text}\n" for key, label in kinds.items() for text in facts[key])
    state = [(s["name"], " x ".join(map(str, s["shape"])), s["update"]) for s in facts["state"]]
    states = format_table([("State", "Shape", "Update"), *state]) if state else ""
    return "\n".join(filter(None, (format_table(summary), format_table(rows), states, notes)))
