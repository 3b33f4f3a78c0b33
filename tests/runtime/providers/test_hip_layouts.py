"""Packages in other layouts than Gemma-4's exports, on the HIP provider."""

import numpy as np
import pytest

import assistants
import genloop
from derived import (
    combined_cache,
    fixed_shape_pipeline,
    long_tables,
    onnx_community,
    tables_behind_an_if,
    uncapped,
)
from gpus import plan_of
from support import assert_close, cases, check_case, cold_logits, random_tokens, shared_model

THRESHOLD = 24
TOKENS = random_tokens(60)


@pytest.mark.parametrize("mode", ["inplace", "swap"])
def test_stacked_rotary_tables_across_their_threshold(on_hip, counters_if_double, tmp_path, mode):
    short = uncapped(tmp_path / "short")
    long = long_tables(tmp_path / "long", short)
    folder = tables_behind_an_if(tmp_path / "phi", THRESHOLD, short)
    with on_hip(folder, cache_mode=mode, prefill_chunk=16) as model:
        generator = model.generator()
        for length in (13, THRESHOLD - 1, THRESHOLD, THRESHOLD + 1, THRESHOLD + 2, 50, 20, 60):
            if length < len(generator.tokens):
                generator.rewind(length)
            else:
                generator.append(TOKENS[len(generator.tokens) : length])
            expected = cold_logits(long if length > THRESHOLD else short, TOKENS[:length])
            assert_close(generator.logits(), expected)
        for tokens, one_table in ((TOKENS[:THRESHOLD], short), (TOKENS[: THRESHOLD + 1], long)):
            reference = shared_model(one_table, rewrite=False, prefill_chunk=2048)
            assert_close(model.score(tokens).logprobs, np.array(reference.score(tokens).logprobs))


def test_a_count_of_logits_gives_way_to_gathered_rows(on_hip, counters_if_double, tmp_path):
    """HIP would miscompute the Slice that `num_logits_to_keep` bounds, and end the process."""
    folder, case = onnx_community(tmp_path / "model"), cases("edge-split-gqa")["window_x5"]
    with on_hip(folder, prefill_chunk=16) as model:
        assert plan_of(model).programs["decoder"].logit_rows == "wanted"
        check_case(model, case)
        expected = shared_model("edge-split-gqa").score(TOKENS).logprobs
        assert_close(model.score(TOKENS).logprobs, np.array(expected))
    with on_hip(folder, drafter=assistants.EDGE, prefill_chunk=16) as model:
        assert assistants.check_drafts(model, assistants.EDGE, "window", steps=12) > 0.95


def test_a_fixed_shape_pipeline(on_hip, counters_if_double, tmp_path):
    with on_hip(fixed_shape_pipeline(tmp_path / "model")) as model:
        check_case(model, cases("moe-gqa")["window_plus_1"])


def test_optimums_attention_is_refused_with_a_combined_cache_too(on_hip, tmp_path):
    with pytest.raises(genloop.ProviderError, match="IsNaN node .* is not supported"):
        on_hip(combined_cache(tmp_path / "model"))
