"""How a plan is stored as JSON, in compiled packages and in the plan cache.

The keys and values here are a released format. They are spelled out, and not taken from the
dataclasses, so that renaming a field of `Plan` cannot break a user's compiled package. Never
rename or remove one. To add one, raise `VERSION`, read it with a default, and add a fixture.
"""

from typing import Any, get_args

from genloop_models.package.section import Section
from genloop_models.planning.plan import (
    CacheGroup,
    CacheTensor,
    ExpertShape,
    Feed,
    ImageView,
    InputRole,
    LayerPlan,
    Output,
    OutputRole,
    Plan,
    Program,
)

# Version 2 added the keys that are read with a default below, and further roles of inputs.
VERSION = 2

Json = dict[str, Any]


def write_plan(plan: Plan) -> Json:
    media = {
        "audio_problems": list(plan.audio_problems),
        "patch_values": plan.patch_values,
        "frame_values": plan.frame_values,
    }
    return {
        "groups": [_write_group(group) for group in plan.groups],
        "layers": [_write_layer(layer) for layer in plan.layers],
        "programs": {name: _write_program(program) for name, program in plan.programs.items()},
        "vocab_size": plan.vocab_size,
        "precision": plan.precision,
        "position_limit": plan.position_limit,
        "bidirectional_images": plan.bidirectional_images,
        "batchable": plan.batchable,
        "chunks_after_past": plan.chunks_after_past,
        "rewrites": list(plan.rewrites),
        "warnings": list(plan.warnings),
        "problems": list(plan.problems),
        "patch_positions": plan.patch_positions,
        "image_problems": list(plan.image_problems),
        "expert_shapes": [_write_expert_shape(shape) for shape in plan.expert_shapes],
        "copied_bytes": plan.copied_bytes,
        "switches": list(plan.rope_thresholds),
        **{key: value for key, value in media.items() if value},
    }


def read_plan(stored: Section) -> Plan:
    """Raises ModelError, naming the key, if a value is missing or of the wrong type."""
    programs = stored.section("programs")
    if not programs.has("decoder"):
        raise programs.error("decoder", "an object")
    return Plan(
        groups=tuple(_read_group(group) for group in stored.sections("groups")),
        layers=tuple(_read_layer(layer) for layer in stored.sections("layers")),
        programs={name: _read_program(programs.section(name)) for name in programs.values},
        vocab_size=stored.value("vocab_size", int),
        precision=stored.value("precision", str),
        position_limit=stored.get("position_limit", int),
        bidirectional_images=stored.value("bidirectional_images", bool),
        batchable=stored.value("batchable", bool),
        chunks_after_past=stored.value("chunks_after_past", bool),
        rewrites=stored.items("rewrites", str),
        warnings=stored.items("warnings", str),
        problems=stored.items("problems", str),
        patch_positions=stored.get("patch_positions", int),
        image_problems=stored.items("image_problems", str),
        expert_shapes=tuple(map(_read_expert_shape, stored.sections("expert_shapes", []))),
        copied_bytes=stored.value("copied_bytes", int, 0),
        rope_thresholds=stored.items("switches", int, []),
        audio_problems=stored.items("audio_problems", str, []),
        patch_values=stored.get("patch_values", int),
        frame_values=stored.get("frame_values", int),
    )


def _write_group(group: CacheGroup) -> Json:
    return {
        "update": group.update,
        "retention": group.retention,
        "window": group.window,
        "fixed_rows": group.fixed_rows,
        "packed": group.exact_rows,
        "read_whole": group.read_whole,
        "tensors": [_write_tensor(tensor) for tensor in group.tensors],
    }


def _read_group(stored: Section) -> CacheGroup:
    return CacheGroup(
        update=stored.choice("update", ("inplace", "swap")),
        retention=stored.choice("retention", ("full", "window", "graph", "state")),
        window=stored.get("window", int),
        fixed_rows=stored.get("fixed_rows", int),
        exact_rows=stored.value("packed", bool),
        read_whole=stored.value("read_whole", bool),
        tensors=tuple(_read_tensor(tensor) for tensor in stored.sections("tensors")),
    )


def _write_tensor(tensor: CacheTensor) -> Json:
    return {
        "past": tensor.past,
        "present": tensor.present,
        "heads": tensor.heads,
        "head_size": tensor.head_size,
        "dtype": tensor.dtype,
        "flat": tensor.flat,
        "combined": tensor.combined,
        "float_dtype": tensor.float_dtype,
        "encoding": tensor.encoding,
        **({"state_shape": list(tensor.state_shape)} if tensor.state_shape else {}),
    }


def _read_tensor(stored: Section) -> CacheTensor:
    return CacheTensor(
        past=stored.value("past", str),
        present=stored.value("present", str),
        heads=stored.value("heads", int),
        head_size=stored.value("head_size", int),
        dtype=stored.value("dtype", str),
        flat=stored.value("flat", bool),
        combined=stored.flag("combined"),
        float_dtype=stored.value("float_dtype", str, ""),
        encoding=stored.value("encoding", str, ""),
        state_shape=stored.items("state_shape", int, []),
    )


def _write_layer(layer: LayerPlan) -> Json:
    return {
        "index": layer.index,
        "group": layer.group,
        "kv_heads": layer.kv_heads,
        "head_size": layer.head_size,
        "window": layer.window,
        "donor": layer.donor,
        "rewrites": list(layer.rewrites),
        "reason": layer.reason,
        "heads": layer.heads,
        "int8": layer.is_int8,
        "why_not_int8": layer.why_not_int8,
    }


def _read_layer(stored: Section) -> LayerPlan:
    return LayerPlan(
        index=stored.value("index", int),
        group=stored.value("group", int),
        kv_heads=stored.value("kv_heads", int),
        head_size=stored.value("head_size", int),
        window=stored.get("window", int),
        donor=stored.get("donor", int),
        rewrites=stored.items("rewrites", str),
        reason=stored.value("reason", str),
        heads=stored.value("heads", int, 0),
        is_int8=stored.flag("int8"),
        why_not_int8=stored.value("why_not_int8", str, ""),
    )


def _write_program(program: Program) -> Json:
    logits = program.output("logits")
    others = [_write_output(output) for output in program.outputs if output is not logits]
    return {
        "feeds": [_write_feed(feed) for feed in program.feeds],
        "logits": logits.name,
        "logits_dtype": logits.dtype,
        **({"other_outputs": others} if others else {}),
        "logit_rows": program.logit_rows,
        "tokens": program.tokens,
        "echoes": [list(pair) for pair in program.aliased_outputs],
        "capturable": program.capturable,
        "score_heads": program.score_heads,
        "why_uncaptured": program.why_uncaptured,
        "tuned_products": program.tuned_matmuls,
    }


def _read_program(stored: Section) -> Program:
    logits = Output(stored.value("logits", str), "logits", stored.value("logits_dtype", str))
    return Program(
        feeds=tuple(_read_feed(feed) for feed in stored.sections("feeds")),
        outputs=(logits, *map(_read_output, stored.sections("other_outputs", []))),
        logit_rows=stored.choice("logit_rows", ("wanted", "all", "last")),
        tokens=stored.get("tokens", int),
        aliased_outputs=_read_name_pairs(stored, "echoes"),
        capturable=stored.value("capturable", bool),
        score_heads=stored.value("score_heads", int),
        why_uncaptured=stored.value("why_uncaptured", str, ""),
        tuned_matmuls=stored.value("tuned_products", bool, False),
    )


def _write_output(output: Output) -> Json:
    return {"name": output.name, "role": output.role, "dtype": output.dtype, "width": output.width}


def _read_output(stored: Section) -> Output:
    return Output(
        name=stored.value("name", str),
        role=stored.choice("role", get_args(OutputRole)),
        dtype=stored.value("dtype", str),
        width=stored.value("width", int),
    )


def _read_name_pairs(stored: Section, key: str) -> tuple[tuple[str, str], ...]:
    pairs = []
    for pair in stored.items(key, list):
        match pair:
            case [str(first), str(second)]:
                pairs.append((first, second))
            case _:
                raise stored.error(key, "a list of pairs of names")
    return tuple(pairs)


def _write_feed(feed: Feed) -> Json:
    return {
        "name": feed.name,
        "role": feed.role,
        "dtype": feed.dtype,
        "shape": list(feed.shape),
        "group": feed.group,
        "window": feed.window,
        "images": feed.images,
        "switch": feed.rope_threshold,
    }


def _read_feed(stored: Section) -> Feed:
    return Feed(
        name=stored.value("name", str),
        role=stored.choice("role", get_args(InputRole)),
        dtype=stored.value("dtype", str),
        shape=stored.items("shape", int),
        group=stored.value("group", int),
        window=stored.get("window", int),
        images=stored.choice("images", get_args(ImageView)),
        rope_threshold=stored.get("switch", int),
    )


def _write_expert_shape(shape: ExpertShape) -> Json:
    return {
        "width": shape.width,
        "size": shape.size,
        "block": shape.block,
        "has_zero_points": shape.has_zero_points,
    }


def _read_expert_shape(stored: Section) -> ExpertShape:
    return ExpertShape(
        width=stored.value("width", int),
        size=stored.value("size", int),
        block=stored.value("block", int),
        has_zero_points=stored.value("has_zero_points", bool),
    )
