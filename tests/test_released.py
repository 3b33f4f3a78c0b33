"""Programs written against a release keep working, and the files that it stored still open.

Saved generators and chats are in runtime/test_saved.py, and compiled packages in
runtime/providers/test_hip_compiled.py.
"""

import json
import shutil

import pytest

import surface
from support import DATA, check_case, fresh_model, package, text_cases

RELEASED = DATA / "released"


def broken_promises(released, current):
    """List each released fact that is lost, and each requirement that is new."""
    broken = []
    for name, facts in released.items():
        if name not in current:
            broken.append(f"{name} is gone")
            continue
        lost, added = set(facts) - set(current[name]), set(current[name]) - set(facts)
        broken += [f"{name} no longer {fact}" for fact in lost if not fact.startswith("requires")]
        broken += [f"{name} now {fact}" for fact in added if fact.startswith("requires")]
    return sorted(broken)


def test_the_released_names_arguments_flags_and_routes_remain():
    released = json.loads((RELEASED / "surface.json").read_text("utf-8"))
    assert broken_promises(released, surface.describe()) == []


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda path, limit=1, *, strict=False, fast=True: None, False),
        (lambda path="", limit=1, strict=False: None, False),
        (lambda file, limit=1, *, strict=False: None, True),
        (lambda path, fast=True, limit=1, *, strict=False: None, True),
        (lambda path, limit=2, *, strict=False: None, True),
        (lambda path, limit=1, *, strict=False, fast: None, True),
    ],
    ids=["added", "relaxed", "renamed", "moved", "another default", "a new requirement"],
)
def test_what_counts_as_a_break(changed, breaks):
    released = surface._member("f", lambda path, limit=1, *, strict=False: None)
    assert bool(broken_promises(released, surface._member("f", changed))) == breaks


def test_a_package_that_the_release_converted_gives_transformers_logits():
    model = fresh_model(RELEASED / "converted")
    for case in text_cases(DATA / "families" / "gemma4-text"):
        check_case(model, case)


def test_a_batch_output_that_the_release_left_half_done_is_resumed(cli, tmp_path):
    whole = (RELEASED / "batch-output.jsonl").read_bytes()
    output = tmp_path / "out.jsonl"
    output.write_bytes(whole[: len(whole) * 3 // 5])  # Cut in the middle of a line.
    source = shutil.copy(RELEASED / "batch-input.jsonl", tmp_path)
    flags = "-m", package("gemma2-oga-gqa"), "--max-new-tokens", 6, "--provider", "cpu"
    status, _, notes = cli("batch", source, "-o", output, *flags)
    assert (status, "Resuming: 2 of 4" in notes) == (0, True)
    assert output.read_bytes() == whole
