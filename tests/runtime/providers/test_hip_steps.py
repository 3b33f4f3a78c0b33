"""What is done to make HIP's steps cheap: few sizes, few uploads, few kernels, and batches."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest

import genloop
import lossless
import trained
from genloop.api.model import runtime_of
from genloop.providers import hip_runtime
from genloop.providers.table import PROVIDERS
from genloop.runtime import warming
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import model_limits
from genloop.runtime.warming import MoeWarmupGraph
from genloop.verify.verification import TOLERANCES
from genloop_models.planning.cache import prepare_model
from genloop_models.source.opening import open_package
from gpus import all_logits
from random_checkpoints import random_checkpoint
from support import (
    DATA,
    LFM2,
    QWEN,
    assert_close,
    cold_logits,
    counting_tokens,
    fresh_model,
    package,
    random_tokens,
    shared_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:This provider:genloop.GenloopWarning")

HIP = PROVIDERS["hip"]
MOE, EDGE = (DATA / "checkpoints" / name for name in ("gemma4-moe", "gemma4-edge"))


def prepared_for_hip(source, precision=None):
    opened = open_package(source, precision, HIP.capabilities)
    return opened, prepare_model(opened, LoadOptions().plan_options(HIP))


def median_error(actual, expected):
    """Return the median relative error, as rounding may reroute a few tokens to other experts."""
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("mode", ["inplace", "swap"])
def test_padding_changes_no_logits(on_hip, mode):
    """KV-shared layers run only on the wanted row, which is then not the step's last."""
    name = "edge-split-gqa"
    with on_hip(name, cache_mode=mode, prefill_chunk=32) as model:
        generator = model.generator()
        for count in (3, 17, 2, 45, 9):
            generator.append(random_tokens(count, count))
            assert_close(generator.logits(), cold_logits(name, generator.tokens))
        tokens = random_tokens(43)
        assert_close(all_logits(model, tokens), all_logits(shared_model(name), tokens))
        options = {"temperature": 0, "max_new_tokens": 20, "speculate": "ngram"}
        drafted = model.generate(tokens[:6] * 4, **options).token_ids
        assert drafted == shared_model(name).generate(tokens[:6] * 4, **options).token_ids


@pytest.mark.parametrize("name", ["edge-split-gqa", QWEN, LFM2], ids=lambda x: package(x).name)
def test_a_prompts_logprobs_are_those_of_the_unmodified_graph(on_hip, counters_if_double, name):
    """The prompt's last step is padded, or is cut to the tuned sizes where there is state."""
    tokens = random_tokens(43)
    expected = shared_model(name, rewrite=False, prefill_chunk=2048).score(tokens).logprobs
    with on_hip(name, prefill_chunk=32) as model:
        scored = model.generate(tokens, prompt_logprobs=0, max_new_tokens=2).prompt_logprobs
    assert_close([token.logprob for token in scored], np.array(expected))


def test_padding_stops_at_the_end_of_the_context(on_hip, tmp_path):
    folder = random_checkpoint(tmp_path / "m", DATA / "families/llama", max_position_embeddings=27)
    tokens = random_tokens(27)
    with on_hip(folder, precision="fp32") as model, fresh_model(folder, precision="fp32") as host:
        assert_close(all_logits(model, tokens), all_logits(host, tokens))


def test_new_prompt_lengths_start_no_tuning(on_hip, counters):
    with on_hip(MOE, precision="int4", prefill_chunk=64) as model:
        assert counters.read().tunings <= len(runtime_of(model).limits.step_sizes)
        counters.reset()
        for length in range(2, 140, 7):
            model.generate(random_tokens(length, length), max_new_tokens=2, ignore_eos=True)
        assert counters.read().runs > 40
        assert counters.read().tunings == 0


def test_experts_are_tuned_for_every_number_of_rows(on_hip, monkeypatch):
    met, run = [], MoeWarmupGraph.run
    monkeypatch.setattr(MoeWarmupGraph, "run", lambda *given: (run(*given), met.append(given[1])))
    on_hip(DATA / "families" / "gemma4-clipped", precision="int4", prefill_chunk=6).close()
    assert met == [1, 2, 3, 4, 5, 6]


def test_tuning_that_is_cut_short_says_so(on_hip, monkeypatch):
    monkeypatch.setattr(warming, "_MAX_TUNING_SECONDS", -1)
    with pytest.warns(genloop.GenloopWarning, match="Longer ones will be slow at first"):
        on_hip(DATA / "families" / "llama", precision="int4").close()


def test_a_decode_step_has_one_upload_of_inputs_and_one_of_stale_logits(on_hip, counters):
    with on_hip(MOE, precision="int4", prefill_chunk=8) as model:
        generator = model.generator(temperature=0, ignore_eos=True)
        generator.append(random_tokens(8))
        generator.step(), generator.step()
        counters.reset()
        for _ in range(5):
            generator.step()
        counts = counters.read()
    assert (counts.runs, counts.uploads, counts.downloads, counts.allocations) == (5, 10, 5, 0)


def test_a_layer_of_the_int4_moe_has_no_casts_and_one_rotation():
    _, prepared = prepared_for_hip(MOE, "int4")
    nodes = onnx.load_from_string(prepared.graphs["decoder"].content).graph.node
    counts = Counter(node.op_type for node in nodes)
    # Six layers. Besides, the cosines and sines of two kinds of layer are cast, and the logits.
    assert (counts["QMoE"], counts["RotaryEmbedding"], counts["Cast"]) == (6, 6, 4 + 1)
    assert counts["Where"] == 1  # For images. No table of angles is copied to each head.


def test_long_prompts_take_steps_whose_untiled_scores_fit():
    opened, prepared = prepared_for_hip(package("moe-gqa"))
    layout = model_limits(opened, prepared.plan, HIP, None)
    assert layout.max_chunk_size(2048) == 1024
    # Four heads, each with scores in float32 and again in the model's own type.
    assert layout.max_chunk_size(1 << 18) * (1 << 18) * 4 * (4 + 4) == 1 << 30


def with_large_branches(factor):
    def edit(name, values):
        return values * factor if name.startswith("layers.") and ".post_" in name else values

    return edit


@pytest.mark.parametrize("like", [MOE, EDGE, DATA / "families" / "gemma3"], ids=lambda p: p.name)
def test_a_residual_far_beyond_float16_is_scaled_into_it(on_hip, tmp_path, like):
    # Every expert is chosen. Otherwise one token rerouted by rounding would change all later ones.
    folder = random_checkpoint(tmp_path / "m", like, with_large_branches(100_000), top_k_experts=4)
    tokens = random_tokens(40)
    with on_hip(folder, precision="fp16") as model, fresh_model(folder, precision="fp32") as exact:
        error = median_error(all_logits(model, tokens), all_logits(exact, tokens))
    assert error < TOLERANCES["float16"]


@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-dense"])
def test_weights_that_keep_their_grid(hip_library, counters_if_double, tmp_path, monkeypatch, name):
    """The dense model's table is off the grid, so it has 8 bits among the others' 4."""
    monkeypatch.setenv("HIPDNN_EP_MATMUL_DP4A", "0")
    folder, _ = trained.write_trained(name, tmp_path, has_trained_tables=name == "gemma4-edge")
    on_cpu = lossless.stepwise_logits(folder)
    actual = lossless.stepwise_logits(folder, "hip", ep_library=hip_library)
    assert np.median(lossless.errors_by_position(actual, on_cpu)) < TOLERANCES["float16"]


def test_a_residual_that_no_scale_suits_stays_in_float32(on_hip, tmp_path):
    like = DATA / "families" / "gemma3"
    folder, tokens = random_checkpoint(tmp_path / "m", like, with_large_branches(1e8)), [5] * 20
    with pytest.warns(genloop.GenloopWarning, match="It is kept in float32"):
        model = on_hip(folder, precision="fp16")
    with model, fresh_model(folder, precision="fp32") as exact:
        error = median_error(all_logits(model, tokens), all_logits(exact, tokens))
    assert error < TOLERANCES["float16"]


def test_padded_experts_compute_what_unpadded_ones_do(on_hip):
    """The experts' size is 24. The sigmoid gate and the 4-bit weights are all that may differ."""
    tokens = random_tokens(40)
    exact = all_logits(shared_model(MOE, precision="fp32"), tokens)
    rounded = all_logits(shared_model(MOE, precision="int4"), tokens)
    with on_hip(MOE, precision="int4", prefill_chunk=8) as model:
        assert median_error(all_logits(model, tokens), exact) < 1.25 * median_error(rounded, exact)


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """Write models with heads of 64: Llama's rotated inside attention, and Gemma-3's before it."""
    folder = tmp_path_factory.mktemp("wide")
    return {
        name: random_checkpoint(folder / name, DATA / "families" / name, head_dim=64)
        for name in ("llama", "gemma3")
    }


@pytest.mark.parametrize("precision", ["fp16", "int4"])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_ragged_batches_run_where_every_layer_is_fused(cli, hip_flags, wide_heads, name, precision):
    if hip_runtime.has_wave64(hip_runtime.load()):
        pytest.skip("this GPU has no fused attention")
    flags = *hip_flags, "--precision", precision, "--json", "--length", 64
    checks = json.loads(cli("verify", wide_heads[name], *flags)[1])["checks"]
    assert checks["batch"]["passes"] and checks["text"]["passes"], checks


def test_other_models_and_gpus_take_turns(on_hip, wide_heads, tmp_path, monkeypatch):
    def most_at_once(folder, precision):
        with on_hip(folder, precision=precision) as model, counting_tokens(model, True) as counts:
            model.generate_batch([[5, 6], [7, 8, 9]], max_new_tokens=4, ignore_eos=True)
        return max(counts)

    monkeypatch.setattr(hip_runtime, "load", lambda _=None: None)
    assert most_at_once(wide_heads["llama"], "fp32") == 1
    assert most_at_once(DATA / "families" / "llama", "fp16") == 1
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "properties").write_text("simd_count 1216\nwave_front_size 64\n")
    monkeypatch.setattr(hip_runtime, "KFD_TOPOLOGY", tmp_path)
    assert most_at_once(wide_heads["llama"], "fp16") == 1


def test_the_double_fails_a_ragged_batch_outside_its_fused_kernel(on_hip, counters, monkeypatch):
    monkeypatch.setattr(type(HIP), "can_batch", lambda provider, plan: True)
    with on_hip("moe-gqa") as model, pytest.raises(genloop.ProviderError, match="a kernel failed"):
        model.generate_batch([[5, 6], [7, 8, 9, 10, 11]], max_new_tokens=4, ignore_eos=True)
