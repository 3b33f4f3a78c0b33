"""Recurrent and convolution state on HIP, through the double or AMD's own plugin."""

import pytest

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
        assert (model._runtime.mtp is not None) == (name == QWEN)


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
