"""The stored form of a plan. Users' compiled packages hold it, so its keys may never change."""

import json
from dataclasses import fields
from typing import get_args

import pytest

from genloop_models.errors import ModelError
from genloop_models.package.section import Section
from genloop_models.planning import plan as plans
from genloop_models.planning.plan_format import decode_plan, encode_plan
from support import DATA

ROLES = """input_ids inputs_embeds per_layer_inputs attention_mask position_ids num_logits_to_keep
    keep_all_logits
    use_cache_branch write_indices nonpad_kv_seqlen last_row last_wanted_row row_count row_numbers
    new_cells first_new_row first_visible last_visible logit_rows token_numbers repeated_tokens
    image_features feature_rows target_hidden tokens_to_come""".split()
TENSOR = {"past": "a", "present": "b", "heads": 2, "head_size": 8, "dtype": "float16", "flat": True}
TENSOR |= {"combined": True, "float_dtype": "bfloat16", "encoding": "eight"}
OTHER_OUTPUTS = ("candidate_ids", "candidate_logits", "logit_sum", "hidden", "every_hidden")
FEED = {"name": "x", "dtype": "int32", "shape": [-1, 3], "group": 1, "window": 5, "switch": 20}
# Every key and every enumerated value of version 2, each with a value that is not its default.
STORED = {
    "groups": [
        {
            "update": update,
            "retention": retention,
            "window": 6,
            "fixed_rows": 7,
            "packed": update == "swap",
            "read_whole": update == "inplace",
            "tensors": [TENSOR | {"state_shape": [4, 2]}],
        }
        for update, retention in (
            ("inplace", "full"),
            ("swap", "window"),
            ("inplace", "graph"),
            ("swap", "state"),
        )
    ],
    "layers": [
        {
            "index": 3,
            "group": 1,
            "kv_heads": 2,
            "head_size": 8,
            "window": 6,
            "donor": 0,
            "rewrites": ["one"],
            "reason": "two",
            "heads": 4,
            "int8": True,
            "why_not_int8": "nine",
        }
    ],
    "programs": {
        name: {
            "feeds": [FEED | {"role": role, "images": images} for role in ROLES],
            "logits": "scores",
            "logits_dtype": "bfloat16",
            "other_outputs": [
                {"name": "d", "role": role, "dtype": "int64", "width": 18} for role in OTHER_OUTPUTS
            ],
            "logit_rows": rows,
            "tokens": 9,
            "echoes": [["c", "b"]],
            "capturable": name == "decoder",
            "score_heads": 10,
            "why_uncaptured": "three",
            "tuned_products": name == "images",
        }
        for name, rows, images in (
            ("decoder", "wanted", "causal"),
            ("images", "all", "ahead"),
            ("prefill", "last", "whole"),
        )
    },
    "vocab_size": 11,
    "precision": "int4",
    "position_limit": 12,
    "bidirectional_images": True,
    "batchable": False,
    "chunks_after_past": True,
    "rewrites": ["four"],
    "warnings": ["five"],
    "problems": ["six"],
    "patch_positions": 13,
    "image_problems": ["seven"],
    "audio_problems": ["eight"],
    "patch_values": 20,
    "frame_values": 21,
    "expert_shapes": [{"width": 14, "size": 15, "block": 16, "has_zero_points": True}],
    "copied_bytes": 17,
    "switches": [19],
}


def read(stored):
    return decode_plan(Section(stored, "plan.json"))


def fixture(version):
    path = DATA / "compiled" / f"version-{version}" / "genloop_plan.json"
    return json.loads(path.read_text("utf-8"))["plan"]


def places(value, path=()):
    """Yield the path to each value inside a JSON document, taking only the first item of a list."""
    children = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


def test_every_stored_key_is_read_and_written_back():
    assert encode_plan(read(STORED)) == STORED
    assert encode_plan(read(fixture(2))) == fixture(2)


def test_no_field_of_a_plan_is_left_out_of_the_format():
    """A field that the format forgot would keep its default whatever was stored."""
    assert (set(get_args(plans.InputRole)), get_args(plans.OutputRole)) == (
        {*ROLES},
        ("logits", *OTHER_OUTPUTS),
    )
    plan = read(STORED)
    programs = list(plan.programs.values())
    feeds = [feed for program in programs for feed in program.feeds]
    tensors = plan.groups[0].tensors
    for parts in ([plan], plan.groups, tensors, plan.layers, programs, feeds, plan.expert_shapes):
        for field in fields(parts[0]):
            assert any(getattr(part, field.name) != field.default for part in parts), field.name


def test_version_1_gets_defaults_for_what_it_lacks():
    plan = read(fixture(1))
    program = plan.programs["decoder"]
    assert (plan.vocab_size, plan.expert_shapes, plan.copied_bytes) == (512, (), 0)
    assert (program.why_uncaptured, program.tuned_matmuls, plan.layers[0].heads) == ("", False, 0)
    assert plan.groups[0].tensors[0] == plans.CacheTensor(
        "past_key_values.0.key", "present.0.key", 2, 8, "float32"
    )


def test_a_value_of_the_wrong_type_is_refused_with_its_key():
    for path in places(STORED):
        damaged = parent = json.loads(json.dumps(STORED))
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = 0.5
        key = [key for key in path if isinstance(key, str)][-1]
        with pytest.raises(ModelError, match=rf"In plan.json, \S*{key}(\[0\])* is "):
            read(damaged)


def test_only_a_key_that_was_added_later_or_may_be_null_can_be_left_out():
    added = """expert_shapes copied_bytes switches audio_problems combined float_dtype encoding
        state_shape heads int8 why_not_int8 other_outputs why_uncaptured tuned_products"""
    nullable = "position_limit patch_positions patch_values frame_values window fixed_rows donor"
    optional = set()
    for path in (path for path in places(STORED) if isinstance(path[-1], str)):
        damaged = parent = json.loads(json.dumps(STORED))
        for key in path[:-1]:
            parent = parent[key]
        del parent[path[-1]]
        try:
            read(damaged)
            optional.add(path[-2:] if path[-2:-1] == ("programs",) else path[-1])
        except ModelError as error:
            assert path[-1] in str(error)
    other_graphs = ("programs", "images"), ("programs", "prefill")
    assert optional == {*added.split(), *nullable.split(), "tokens", "switch", *other_graphs}
