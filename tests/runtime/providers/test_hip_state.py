"""Recurrent and convolution state on HIP, through the double or AMD's own plugin."""

import numpy as np
import pytest

import assistants
from genloop.api.model import runtime_of
from genloop.verify.comparison import TOLERANCES
from gpus import mtp_logits, plan_of
from support import (
    DATA,
    HYBRID_PACKAGES,
    QWEN,
    QWEN_CHECKPOINT,
    assert_close,
    cases,
    check_case,
    counting_tokens,
    random_tokens,
)


@pytest.mark.parametrize("name", HYBRID_PACKAGES, ids=lambda path: path.name)
def test_exports_give_the_expected_tokens_through_a_rewind(on_hip, name):
    with on_hip(name, prefill_chunk=64) as model:
        case = cases(name)["long"]
        generator = check_case(model, case)
        generator.rewind(len(case["prompt_ids"]))
        assert_close(generator.logits(), case["prompt_logits"])
        assert (runtime_of(model).mtp is not None) == (name == QWEN)


@pytest.mark.filterwarnings("ignore:As it loads this graph, onnxruntime copies")
def test_three_rows_of_positions_are_made_one_even_with_rewrites_off(on_hip):
    with on_hip(QWEN, rewrite=False) as model:
        assert "three rows of positions made one" in plan_of(model).rewrites
        check_case(model, cases(QWEN)["short"])


@pytest.mark.filterwarnings("ignore:Qwen3.5's vision encoder is not converted")
@pytest.mark.parametrize(
    ("name", "precision"),
    [(QWEN, None), (QWEN_CHECKPOINT, "fp32"), (QWEN_CHECKPOINT, "fp16")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_mtp_head_drafts_from_the_reference_logits(on_hip, counters_if_double, name, precision):
    limit = TOLERANCES["float16" if precision == "fp16" else "float32"]
    with on_hip(name, precision=precision, prefill_chunk=16) as model:
        for case in cases(QWEN).values():
            logits = mtp_logits(model, case["prompt_ids"], case["generated_ids"][0])
            error = logits - case["mtp_logits"]
            assert np.linalg.norm(error) < limit * np.linalg.norm(case["mtp_logits"])
        case = cases(QWEN)["short"]
        with assistants.always_drafting():
            result = model.generate(case["prompt_ids"], max_new_tokens=16, temperature=0)
    assert result.usage.drafted_tokens > 0
    if precision != "fp16":  # The eighth token leads by 0.02, which rounding can undo.
        assert result.token_ids == case["generated_ids"][:16]


def test_a_prompt_is_cut_to_the_tuned_sizes_and_never_padded(on_hip):
    with on_hip(QWEN, prefix_cache_bytes=0) as model, counting_tokens(model) as steps:
        model.generator().append(random_tokens(107))
    assert steps == [64, 32, 11]


@pytest.mark.filterwarnings("ignore:Qwen3.5's vision encoder is not converted")
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        (QWEN_CHECKPOINT, "fp16"),
        (DATA / "families" / "qwen3_5", "int4"),
        (DATA / "families" / "lfm2", "int8"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_conversions_pass_verify(cli, hip_flags, name, precision):
    status, printed, _ = cli("verify", name, "--precision", precision, *hip_flags)
    assert status == 0, printed
