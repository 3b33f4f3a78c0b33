"""Recurrent state, int8 rows and unusual cache layouts on the real WebGPU and CUDA providers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings

import assistants
import genloop
import lossless
from derived import combined_cache, int8_export_in_float16, long_tables, tables_behind_an_if
from genloop.runtime.loading import LoadOptions
from genloop.verify.comparison import TOLERANCES
from genloop.verify.verification import compare_with_reference
from gpus import captured, only_cuda, plan_of, skip_if_slow
from histories import HISTORIES, check_history
from repeats import check_repeats
from support import (
    DATA,
    HYBRID_PACKAGES,
    LFM2,
    QWEN,
    QWEN_CHECKPOINT,
    QWEN_MOBIUS,
    assert_close,
    cases,
    check_case,
    cold_logits,
    fresh_model,
    random_tokens,
    shared_model,
    text_cases,
)

each_hybrid = pytest.mark.parametrize("name", HYBRID_PACKAGES, ids=lambda path: path.name)


@each_hybrid
def test_state_is_captured_and_survives_rewinds_and_batches(provider, name):
    skip_if_slow(provider, name != QWEN)
    with fresh_model(name, provider=provider, prefill_chunk=40) as model:
        case = cases(name)["chat"]
        generator = check_case(model, case)
        # WebGPU has no Softplus, which mobius uses, and so cannot capture its graph.
        assert (provider, name) == ("webgpu", QWEN_MOBIUS) or len(captured(model)) >= 2
        generator.rewind(len(case["prompt_ids"]))
        assert_close(generator.logits(), case["prompt_logits"])
        together = [cases(name)[key] for key in ("tiny", "short", "chat")]
        each = [{"max_new_tokens": count, "temperature": 0} for count in (6, 15, 10)]
        results = model.generate_batch([case["prompt_ids"] for case in together], each)
        for case, result in zip(together, results, strict=True):
            assert result.token_ids == case["generated_ids"][: len(result.token_ids)]


@only_cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "int4"])
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
def test_converted_hybrids_are_captured_and_match_the_cpu(provider, name, precision):
    options = LoadOptions(provider, precision=precision)
    assert compare_with_reference(DATA / "families" / name, options, None).passes
    with fresh_model(DATA / "families" / name, provider=provider, precision=precision) as model:
        model.generate(random_tokens(9), max_new_tokens=12, ignore_eos=True)
        assert len(captured(model)) >= 2


@only_cuda
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe"])
def test_an_int8_cache_is_captured(provider, name, tmp_path):
    """Sliding layers get an int8 cache. Full ones have heads of 512, and stay in float16."""
    folder = lossless.write_checkpoint(name, tmp_path, 8, **lossless.REAL_HEADS)
    options = {"provider": provider, "precision": "fp16", "prefill_chunk": 16}
    assert compare_with_reference(folder, LoadOptions(kv_precision="int8", **options), None).passes
    with fresh_model(folder, kv_precision="int8", **options) as model:
        assert all(layer.is_int8 == bool(layer.window) for layer in plan_of(model).layers)
        model.generate(random_tokens(40), max_new_tokens=8, ignore_eos=True)
        assert len(captured(model)) > 0


@only_cuda
@pytest.mark.filterwarnings("ignore:.*vision encoder is not converted")
@pytest.mark.parametrize("chunk", [1, 7, 2048])
@pytest.mark.parametrize("name", [*HYBRID_PACKAGES, QWEN_CHECKPOINT], ids=lambda path: path.name)
def test_hybrids_give_transformers_logits_in_any_chunks(provider, name, chunk, dirty_memory):
    with fresh_model(name, provider=provider, prefill_chunk=chunk, precision="fp32") as model:
        for case in cases(name if name in HYBRID_PACKAGES else QWEN).values():
            check_case(model, case, speculate=False).close()
        assert len(captured(model)) >= 2


@only_cuda
@pytest.mark.parametrize(
    "name", [*HYBRID_PACKAGES, DATA / "packages" / "edge-split-gqa"], ids=lambda path: path.name
)
def test_any_history_gives_the_logits_of_a_cold_run(provider, name, tmp_path):
    @settings(max_examples=6)
    @given(HISTORIES)
    def check(actions):
        check_history(model, name, actions, tmp_path / "state")

    with fresh_model(name, provider=provider, prefill_chunk=8) as model:
        check()
        assert len(captured(model)) >= 2


@only_cuda
@each_hybrid
def test_state_is_undone_after_drafts(provider, name):
    """Qwen's own head is mostly wrong, and the same model on the CPU is always right."""
    case = cases(name)["long"]
    options = {"max_new_tokens": len(case["generated_ids"]), "temperature": 0}
    with fresh_model(name, provider=provider) as model, assistants.always_drafting():
        for source in [shared_model(name), *([None] if name == QWEN else [])]:
            result = model.generate(case["prompt_ids"], speculate=source, **options)
            assert result.token_ids == case["generated_ids"]
            assert result.usage.drafted_tokens > 10


@only_cuda
def test_keys_are_computed_again_past_a_rope_threshold(provider, tmp_path):
    folder, long = tables_behind_an_if(tmp_path / "two_tables", 24), long_tables(tmp_path / "long")
    with fresh_model(folder, provider=provider, prefill_chunk=7) as model:
        generator = model.generator(ignore_eos=True)
        generator.append(random_tokens(15))
        while len(tokens := generator.tokens) < 34:
            expected = cold_logits(long if len(tokens) > 24 else "gemma2-oga-gqa", tokens)
            assert_close(generator.logits(), expected)
            generator.step()
        assert len(captured(model)) > 0


@only_cuda
def test_two_models_on_two_threads_both_capture(provider):
    """Each thread also loads, allocates and closes while the other is capturing."""

    def work(name):
        counts = []
        for _ in range(4):
            with fresh_model(name, provider=provider, prefill_chunk=8, fused_decode=False) as model:
                for case in text_cases(name):
                    check_case(model, case).close()
                counts.append(len(captured(model)))
        return counts

    with ThreadPoolExecutor(2) as pool:
        assert all(map(all, pool.map(work, ["gemma2-oga-gqa", LFM2])))


def test_a_repeated_request_gets_the_same_logits(provider):
    with fresh_model("gemma2-oga-gqa", provider=provider, fused_decode=False) as model:
        check_repeats(model)
        assert len(captured(model)) > 0


@only_cuda
@pytest.mark.parametrize("fused_decode", [None, False])
def test_a_quantised_model_repeats_its_logits(provider, fused_decode, tmp_path):
    folder = lossless.write_checkpoint("mistral", tmp_path, 4)
    options = {"provider": provider, "precision": "int4", "fused_decode": fused_decode}
    with fresh_model(folder, **options) as model:
        check_repeats(model)


@only_cuda
def test_a_combined_cache(provider, tmp_path):
    with fresh_model(combined_cache(tmp_path / "m"), provider=provider, prefill_chunk=7) as model:
        check_case(model, text_cases("llama-optimum")[0])


@only_cuda
def test_an_export_with_an_int8_cache(provider, tmp_path):
    with pytest.raises(genloop.ProviderError, match="only in float16 or bfloat16"):
        fresh_model(DATA / "int8-cache", provider=provider)
    folder = int8_export_in_float16(tmp_path / "m")
    with fresh_model(folder, provider=provider, prefill_chunk=7) as model:
        for case in cases(DATA / "int8-cache").values():
            with model.generator() as generator:
                generator.append(case["prompt_ids"])
                found = {"prompt_logits": generator.logits()}
                for token in case["generated_ids"][:-1]:
                    generator.append([token])
                    found["last_logits"] = generator.logits()
            for name, logits in found.items():
                error = np.linalg.norm(logits - case[name]) / np.linalg.norm(case[name])
                assert error < TOLERANCES["float16"]
        assert len(captured(model)) > 0
