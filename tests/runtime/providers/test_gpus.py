"""The real WebGPU and CUDA providers, wherever they open. CI has WebGPU on a software adapter."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import assistants
import genloop
import lossless
import trained
from genloop.providers import discovery, table
from genloop.runtime.loading import LoadOptions
from genloop.verify.verification import TOLERANCES, compare_with_reference
from gpus import (
    cache_of,
    captured,
    captured_drafts,
    drafter_has_tuned_matmuls,
    only_cuda,
    plan_of,
    shared_weight_fractions,
    skip_if_slow,
)
from sounds import MIXED, MOBIUS, audio_cases
from support import (
    DATA,
    GEMMA_PACKAGES,
    assert_close,
    case_images,
    cases,
    check_case,
    cold_logits,
    fresh_model,
    package,
    random_tokens,
    shared_model,
)


@pytest.mark.parametrize("name", GEMMA_PACKAGES)
def test_expected_tokens_with_the_cache_in_device_memory(provider, name):
    skip_if_slow(
        provider, name not in ("dense-oga-windowed", "edge-split-gqa", "moe-split-attention")
    )
    with fresh_model(name, provider=provider, prefill_chunk=40) as model:
        generator = check_case(model, cases(name)["window_x5"])
        block = cache_of(generator).locations[0].block
        assert not any(isinstance(own[0].handle, np.ndarray) for own in block.buffers.values())
        # WebGPU computes the shapes of unfused experts on the host, which rules capture out.
        assert (provider == "webgpu" and name.startswith("moe")) or len(captured(model)) > 0
        generator.rewind(80)
        assert_close(generator.logits(), cases(name)["window_x5"]["prompt_logits"])
        if "image" in cases(name):
            check_case(model, cases(name)["image"])


@pytest.mark.parametrize("folder", [*MIXED, MOBIUS], ids=lambda folder: folder.name)
def test_audio(provider, folder):
    skip_if_slow(provider, folder != MIXED[0])
    with fresh_model(folder, provider=provider, prefill_chunk=16, precision="fp32") as model:
        for case, paths in audio_cases(folder):
            check_case(model, case, audio=paths)


@pytest.mark.parametrize("name", ["edge-split-attention", "edge-split-gqa", "gemma2-oga-gqa"])
def test_swapped_buffers(provider, name):
    skip_if_slow(provider, name.startswith("edge"))
    with fresh_model(name, provider=provider, prefill_chunk=16, cache_mode="swap") as model:
        check_case(model, cases(name)["window_x5"])


@pytest.mark.filterwarnings("ignore:Decoding without graph capture.*holds 3 graphs")
def test_capture_survives_growth_moves_rewinds_threads_and_other_generators(provider, monkeypatch):
    name, entry = "gemma2-oga-gqa", table.PROVIDERS[provider]
    small = replace(entry, growth_rows=16, capture=replace(entry.capture, max_graphs=3))
    monkeypatch.setitem(table.PROVIDERS, provider, small)
    with (
        fresh_model(name, provider=provider, prefill_chunk=8) as model,
        ThreadPoolExecutor(2) as pool,
    ):
        generators = [model.generator(seed=i, temperature=1, ignore_eos=True) for i in range(2)]
        for index, generator in enumerate(generators):
            generator.append(random_tokens(5 + 9 * index, index))
        for turn in range(6):
            for generator in generators:
                for _ in range(12):
                    pool.submit(generator.step).result() if turn % 2 else generator.step()
                assert_close(generator.logits(), cold_logits(name, generator.tokens))
                generator.rewind(len(generator.tokens) - 2 * turn)
            assert 0 < len(captured(model)) <= 3


def test_running_out_of_captured_graphs_is_a_warning(provider, monkeypatch):
    entry = table.PROVIDERS[provider]
    full = replace(
        entry, growth_rows=16, capture=replace(entry.capture, max_graphs=1, can_release=False)
    )
    monkeypatch.setitem(table.PROVIDERS, provider, full)
    with (
        fresh_model("gemma2-oga-gqa", provider=provider, prefill_chunk=8) as model,
        pytest.warns(genloop.GenloopWarning, match="holds 1 graphs") as seen,
    ):
        model.generate(random_tokens(5), max_new_tokens=40, ignore_eos=True)
    assert len(seen) == 1


def test_later_requests_replay_the_same_graph(provider):
    with fresh_model("gemma2-oga-gqa", provider=provider) as model:
        for seed in range(4):
            prompt, options = random_tokens(20, seed), {"max_new_tokens": 8, "ignore_eos": True}
            expected = shared_model("gemma2-oga-gqa").generate(prompt, **options)
            assert model.generate(prompt, **options).token_ids == expected.token_ids
        assert len(captured(model)) == 1


def test_replays_do_not_overwrite_the_inputs_of_a_later_prompt(provider):
    name = "moe-split-attention" if provider == "cuda" else "gemma2-oga-gqa"
    with fresh_model(name, provider=provider, prefill_chunk=16) as model:
        for seed, length in enumerate((5, 16, 16, 32, 16)):
            with model.generator(ignore_eos=True) as generator:
                generator.append(prompt := random_tokens(length, seed))
                assert_close(generator.logits(), cold_logits(name, prompt))
                for _ in range(6):
                    generator.step()
        assert len(captured(model)) > 0


def test_batches_and_drafts(provider):
    name, options = "gemma2-oga-gqa", {"max_new_tokens": 40, "ignore_eos": True}
    prompts = [random_tokens(length, length) for length in (3, 20, 45)]
    expected = [shared_model(name).generate(prompt, **options).token_ids for prompt in prompts]
    with fresh_model(name, provider=provider, prefill_chunk=16) as model:
        assert [result.token_ids for result in model.generate_batch(prompts, **options)] == expected
        assert (
            model.generate(prompts[0], speculate=shared_model(name), **options).token_ids
            == expected[0]
        )


@only_cuda
@pytest.mark.parametrize("mode", [{"cache_mode": "swap"}, {"rewrite": False}])
@pytest.mark.parametrize("name", ["moe-attention", "moe-static-attention", "llama-optimum"])
def test_graphs_that_keep_their_attention(provider, name, mode):
    with fresh_model(name, provider=provider, prefill_chunk=7, **mode) as model:
        check_case(model, cases(name)["short"])


def test_saved_caches_and_prefixes_pass_through_device_memory(provider, tmp_path):
    name, prompt = "gemma2-oga-gqa", random_tokens(50)
    with fresh_model(name, provider=provider, prefill_chunk=16) as model:
        generator = model.generator()
        generator.append(prompt)
        generator.save(tmp_path / "state")
        assert_close(model.restore(tmp_path / "state").logits(), cold_logits(name, prompt))
        for tail in ([200] * 20, [300], [201]):
            result = model.generate(prompt + tail, max_new_tokens=1)
        assert (result.usage.cached_tokens, result.token_ids) == (
            50,
            [cold_logits(name, prompt + tail).argmax()],
        )


def test_verify_passes_in_float32(provider, cli):
    skip_if_slow(provider, True)
    assert cli("verify", package("edge-split-attention"), "--provider", provider)[0] == 0


@only_cuda
@pytest.mark.parametrize(
    "folder",
    [DATA / "families" / "fp16-edge-gqa", DATA / "checkpoints" / "gemma4-dense"],
    ids=lambda path: path.name,
)
def test_verify_passes_in_float16(provider, cli, folder, dirty_memory):
    status, *printed = cli("verify", folder, "--provider", provider, "--precision", "fp16")
    assert status == 0, printed


@only_cuda
def test_experts_in_float16_agree_at_most_positions(provider, dirty_memory):
    """At two positions this model's router scores tie exactly, so either expert is right."""
    folder = DATA / "families" / "fp16-moe-attention"
    found = compare_with_reference(folder, LoadOptions(provider), None)
    assert found.median_l2 < found.tolerance


@only_cuda
@pytest.mark.parametrize("precision", ["int4", "int8", "bf16", "fp16"])
@pytest.mark.parametrize("heads", [{}, lossless.REAL_HEADS], ids=["tiny", "real"])
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe"])
@pytest.mark.parametrize("fuses", [True, False])
def test_a_prompt_and_its_steps_match_floats(provider, tmp_path, name, heads, precision, fuses):
    """Only the median must pass: at a few positions, rounding is magnified or reroutes a token."""
    bits = 8 if precision == "int8" else 4
    checkpoint = lossless.write_checkpoint(name, tmp_path, bits, **heads)
    exact = lossless.stepwise_logits(checkpoint, precision="fp32", rewrite=False, prefill_chunk=64)
    actual = lossless.stepwise_logits(
        checkpoint, provider, precision=precision, fused_decode=fuses, prefill_chunk=20
    )
    errors = lossless.errors_by_position(actual, exact)
    limit = TOLERANCES["float16" if precision == "fp16" else "bfloat16"]
    assert np.median(errors) < limit


@only_cuda
def test_a_trained_grid_beside_a_table_in_8_bits(provider, tmp_path):
    checkpoint, _ = trained.write_trained("gemma4-dense", tmp_path, has_trained_tables=False)
    on_cpu = lossless.stepwise_logits(checkpoint)
    errors = lossless.errors_by_position(lossless.stepwise_logits(checkpoint, provider), on_cpu)
    assert np.median(errors) < TOLERANCES["bfloat16"]


@only_cuda
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-dense", "gemma4-moe"])
@pytest.mark.parametrize("fuses", [True, False])
def test_bfloat16_matches_transformers(provider, name, fuses):
    folder = DATA / "checkpoints" / name
    with fresh_model(
        folder, provider=provider, prefill_chunk=16, precision="bf16", fused_decode=fuses
    ) as model:
        errors = []
        for case in cases(folder).values():
            generator = model.generator(images=case_images(case))
            generator.append(case["prompt_ids"])
            first = generator.logits()
            for token in case["generated_ids"][:-1]:
                generator.append([token])
            expected = np.array([case["prompt_logits"], case["last_logits"]])
            errors += [
                *lossless.errors_by_position(np.array([first, generator.logits()]), expected)
            ]
        assert (
            np.sqrt(np.mean(np.square(errors))) < TOLERANCES["bfloat16"]
        )  # Pooled, as `verify` does.
        assert (not captured(model)) == fuses
        if fuses:  # The graph for images has been loaded, and holds no weights of its own.
            assert min(shared_weight_fractions(model)) > 0.95


@only_cuda
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe"])
def test_batches_and_drafts_on_the_tuned_kernels(provider, tmp_path, name):
    """Each token chosen must be the best, or within rounding of it, in a plain run."""
    checkpoint = lossless.write_checkpoint(name, tmp_path, 4, **lossless.REAL_HEADS)
    prompts = [random_tokens(length, length) * 2 for length in (3, 11, 24)]
    options = {"max_new_tokens": 24, "ignore_eos": True, "temperature": 0}
    with fresh_model(
        checkpoint, provider=provider, prefill_chunk=16, precision="int4", fused_decode=False
    ) as model:
        assert plan_of(model).programs["decoder"].tuned_matmuls
        results = model.generate_batch(prompts, **options)
        results += [model.generate(prompt, speculate="ngram", **options) for prompt in prompts]
        for prompt, result in zip(prompts * 2, results, strict=True):
            generator, shortfalls = model.generator(), []
            generator.append(prompt)
            for token in result.token_ids:
                logits = generator.logits()
                shortfalls.append((logits.max() - logits[token]) / logits.std())
                generator.append([token])
            assert np.quantile(shortfalls, 0.9) < 0.1


@only_cuda
@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3", "gemma4-text"])
def test_verify_passes_for_quantised_families(provider, cli, name, precision):
    folder = DATA / "families" / name
    status, *printed = cli("verify", folder, "--provider", provider, "--precision", precision)
    assert status == 0, printed


@pytest.mark.parametrize("assistant", assistants.TARGETS, ids=lambda path: path.name)
def test_a_drafters_replayed_steps_give_transformers_drafts(provider, assistant, dirty_memory):
    skip_if_slow(provider, assistant == assistants.DENSE)
    name = "edge-split-gqa" if assistant == assistants.EDGE else "dense-oga-windowed"
    with fresh_model(name, provider=provider, prefill_chunk=16, drafter=assistant) as model:
        steps = 47 if provider == "cuda" else 6
        assert assistants.check_drafts(model, assistant, "window", steps=steps) > 0.95
        assert len(captured_drafts(model)) == 2


@pytest.mark.filterwarnings("ignore:Decoding without graph capture")
def test_a_drafter_that_runs_out_of_captured_graphs_warns(provider, monkeypatch):
    """One of the drafter's two alternating graphs is then replayed, and the other is not."""
    skip_if_slow(provider, True)
    entry = table.PROVIDERS[provider]
    full = replace(entry, capture=replace(entry.capture, max_graphs=1, can_release=False))
    monkeypatch.setitem(table.PROVIDERS, provider, full)
    loading = {"prefill_chunk": 16, "drafter": assistants.DENSE}
    with (
        fresh_model("dense-oga-windowed", provider=provider, **loading) as model,
        pytest.warns(genloop.GenloopWarning, match="Drafting without graph capture.*holds 1 "),
    ):
        assert assistants.check_drafts(model, assistants.DENSE, "window", steps=6) > 0.95


@only_cuda
@pytest.mark.parametrize("mode", ["auto", "swap"])
def test_a_drafter_across_growth_threads_and_verification(provider, mode, monkeypatch):
    monkeypatch.setitem(
        table.PROVIDERS, provider, replace(table.PROVIDERS[provider], growth_rows=16)
    )
    case = cases(assistants.DENSE)["window"]
    loading = {"prefill_chunk": 8, "cache_mode": mode, "drafter": assistants.DENSE}
    with (
        fresh_model("dense-oga-windowed", provider=provider, **loading) as model,
        ThreadPoolExecutor(1) as pool,
        assistants.always_drafting(4),
    ):

        def answer():
            return model.generate(case["prompt_ids"], max_new_tokens=48, temperature=0)

        for result in (answer(), pool.submit(answer).result(), answer()):
            assert result.token_ids == case["generated_ids"]
            assert result.usage.accepted_tokens == case["acceptance"]["accepted"]


@only_cuda
@pytest.mark.parametrize("precision", ["int4", "int8", "bf16", "fp16"])
@pytest.mark.parametrize("like", assistants.TARGETS, ids=lambda path: path.name)
def test_a_drafter_on_the_tuned_kernels(provider, like, precision, tmp_path):
    bits = 8 if precision == "int8" else 4
    target, assistant = assistants.lossless_pair(tmp_path, like, bits, **lossless.REAL_HEADS)
    loading = {"prefill_chunk": 16, "precision": precision, "drafter": assistant}
    with fresh_model(target, provider=provider, fused_decode=False, **loading) as model:
        error, agreement = assistants.first_draft_errors(model, assistant, target, steps=60)
        assert error < TOLERANCES[plan_of(model).activation_dtype]
        assert agreement > 0.75
        assert captured_drafts(model)
        assert drafter_has_tuned_matmuls(model) == precision.startswith("int")


@only_cuda
def test_a_scored_prompt_and_prompts_that_start_together(provider):
    name, start = "edge-split-gqa", random_tokens(40)

    def logprobs(model):
        scored = model.generate(start, max_new_tokens=1, prompt_logprobs=0).prompt_logprobs
        prompts = [[*start, last] for last in range(200, 204)]
        results = model.generate_batch(prompts, max_new_tokens=6, logprobs=0, ignore_eos=True)
        return np.array(
            [x.logprob for own in (scored, *(r.logprobs for r in results)) for x in own]
        )

    with fresh_model(name, provider=provider, prefill_chunk=16) as model:
        assert_close(logprobs(model), logprobs(shared_model(name)))


def test_webgpu_is_refused_with_an_onnxruntime_that_is_too_old(monkeypatch):
    pytest.importorskip("onnxruntime_ep_webgpu")
    monkeypatch.setattr(discovery, "ORT_VERSION", min(table.ORT_VERSION, (1, 29)))
    with pytest.raises(genloop.ProviderError, match="needs onnxruntime 1.30"):
        fresh_model("edge-split-gqa", provider="webgpu")
