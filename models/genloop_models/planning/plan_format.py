"""Converts a `Plan`, the description of how to run a model, to and from JSON.

A precompiled model stores this JSON in its folder, as part of genloop_plan.json.

The JSON keys are the dataclasses' field names by default. Existing precompiled models depend on
those keys, so tests/models/test_plan_format.py checks that none changes.

- To rename a field, map its new name to its old key in `_CODEC`.
- To add a field, give it a default, increase `VERSION`, and add a test fixture.
"""

from dataclasses import replace
from typing import Any

from genloop_models.package.section import Section
from genloop_models.planning.plan import GraphOutput, Plan
from genloop_models.store.serialization import JsonCodec

VERSION = 2  # Version 2 added keys that have defaults, and further roles of inputs.

_CODEC = JsonCodec(
    json_keys={
        "aliased_outputs": "echoes",
        "exact_rows": "packed",
        "is_int8": "int8",
        "outputs": "other_outputs",  # The logits are stored apart from the other outputs.
        "rope_threshold": "switch",
        "rope_thresholds": "switches",
        "tuned_matmuls": "tuned_products",
    },
    # These fields have defaults, but every version stores them, so a missing one means damage.
    required="""aliased_outputs capturable exact_rows flat group image_problems images read_whole
        score_heads tensors width""".split(),
)
_OMITTED_IF_EMPTY = "audio_problems frame_values other_outputs patch_values state_shape".split()


def encode_plan(plan: Plan) -> dict[str, Any]:
    """Return the plan as JSON data."""
    stored: dict[str, Any] = _CODEC.encode(plan)
    for kind, program in stored["programs"].items():
        logits = plan.programs[kind].output("logits")
        program["other_outputs"].remove(_CODEC.encode(logits))
        program |= {"logits": logits.name, "logits_dtype": logits.dtype}
    tensors = [tensor for group in stored["groups"] for tensor in group["tensors"]]
    for part in (stored, *stored["programs"].values(), *tensors):
        for key in _OMITTED_IF_EMPTY:
            if not part.get(key, True):
                del part[key]
    return stored


def decode_plan(stored: Section) -> Plan:
    """Parse and validate a `Plan` from a compiled package's untrusted JSON.

    For a missing or wrong value, raise a ModelError that names the key.
    """
    programs = stored.section("programs")
    if not programs.has("decoder"):
        raise programs.error("decoder", "an object")
    parts = {kind: programs.section(kind) for kind in programs.values}
    filled = {kind: {"other_outputs": [], **part.values} for kind, part in parts.items()}
    plan = stored.with_value("programs", filled).decode(Plan, _CODEC)
    for kind, part in parts.items():
        logits = GraphOutput(part.value("logits", str), "logits", part.value("logits_dtype", str))
        program = plan.programs[kind]
        plan.programs[kind] = replace(program, outputs=(logits, *program.outputs))
    return plan
