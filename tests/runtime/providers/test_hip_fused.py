"""The provider reads prompts and the fused kernels decode, on the same weights and the same cache.

These loads skip the kernels' trial, which test_hip_trial.py is about.
"""

from dataclasses import replace
from functools import cache

import pytest

import assistants
import fusing
import genloop
import ggufs
import lossless
from genloop.api.model import runtime_of
from genloop.engine.direct import compute_pending
from genloop.kernels.hip_library import open_runtime
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop.verify import verification as verifying
from gpus import drafts_in_fused_step, fused_model, kernels_per_token, pool_bytes, reload_sessions
from support import counting_tokens, fresh_model, random_tokens

TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GREEDY = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def options_for(fusing_hip_library, tmp_path_factory):
    @cache
    def make(name):
        folder, drafter = tmp_path_factory.mktemp(name), None
        if name == "experts-int4":
            sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64}
            source = lossless.write_checkpoint("gemma4-moe", folder, 4, **TWO_LAYERS, **sizes)
            own = TWO_LAYERS | {"hidden_size": 64, "num_kv_shared_layers": 2}
            drafter = assistants.random_assistant(
                folder / "drafter", assistants.DENSE, own, 4, backbone_hidden_size=128
            )
        elif name == "edge-int4":  # Some of its matrices are narrow, and so are padded.
            source, drafter = assistants.lossless_pair(folder, assistants.EDGE, 4)
        elif name == "offsets":
            source = ggufs.llama(folder / "model.gguf", "Q4_K", layers=1)
        else:
            source = lossless.write_checkpoint("gemma4-dense", folder, 4, **TWO_LAYERS)
        given = {
            "precision": name.partition("-")[2] or None,
            "drafter": drafter,
            "prefill_chunk": 32,
        }
        given |= {"ep_library": fusing_hip_library, "fused_decode": True, "is_on_trial": True}
        return source, LoadOptions("hip", **given)

    return make


def load(source, options, **changes):
    return genloop.Model(Runtime(source, replace(options, **changes)))


pytestmark = pytest.mark.filterwarnings("ignore:This provider routes experts only")


@pytest.mark.parametrize("name", ["experts-int4", "edge-int4", "dense-fp16", "offsets"])
def test_every_path_passes_verify(options_for, name):
    source, options = options_for(name)
    result = verifying.verify(source, options, None)
    print({path: f"{found.relative_l2:.2g}" for path, found in result.comparisons.items()})
    assert (result.errors, result.is_fused) == ({}, True)
    passed = {path for path, found in result.comparisons.items() if found.passes}
    assert passed == {"text", "batch", *(("images", "drafter") if options.drafter else ())}
    assert result.comparisons["text"].window == (None if name == "offsets" else 16)


@pytest.mark.parametrize("name", ["experts-int4", "edge-int4"])
def test_drafts_are_the_references_and_change_no_token(options_for, name):
    source, options = options_for(name)
    with load(source, options) as model:
        assert drafts_in_fused_step(model)
        assert assistants.check_with_reference(model, options.drafter, source, 0.02, 12) > 0.3
        plain = model.generate(random_tokens(20), speculate=False, **GREEDY)
        with assistants.always_drafting():
            drafted = model.generate(random_tokens(20), **GREEDY)
    assert (drafted.token_ids, drafted.usage.drafted_tokens > 0) == (plain.token_ids, True)


def test_the_provider_reads_the_kernels_own_weights(options_for, fusing_hip_library):
    hip = open_runtime(fusing_hip_library.parent)
    with load(*options_for("experts-int4")) as model:
        assert fusing.computed(model, random_tokens(20)).prediction.logits().any()
        for weight, address in fused_model(model).weights.addresses.items():
            if weight.dtype == "float16" and len(weight.shape) > 1:  # Scales, and the router.
                hip.call("hipMemset", address, 0, weight.nbytes)
        hip.call("hipDeviceSynchronize")
        with pytest.raises(genloop.ProviderError, match="not finite"):  # They are all zero.
            fusing.computed(model, random_tokens(20, seed=1))


@pytest.mark.parametrize("name", ["experts-int4", "dense-fp16"])
def test_there_is_one_copy_of_the_weights_and_the_cache_is_the_gpus(
    options_for, fusing_counters, name
):
    before = fusing_counters.read()
    with load(*options_for(name)) as model:
        fusing_counters.reset()
        reload_sessions(model)
        loaded = fusing_counters.read()
        # The provider's graphs have compiled in only their vectors.
        assert 0 < loaded.weight_bytes < 0.05 * fused_model(model).weights.nbytes
        warm = pool_bytes(model)  # The blocks of the warm-up's last step.
        sequence = fusing.computed(model, random_tokens(400))
        assert fusing_counters.read().gpu_bytes - loaded.gpu_bytes >= pool_bytes(model) - warm > 0
        del sequence
    assert fusing_counters.read().gpu_bytes == before.gpu_bytes


def test_a_step_takes_one_synchronisation_and_never_the_provider(options_for, fusing_counters):
    with load(*options_for("experts-int4")) as model:
        sequence = fusing.computed(model, random_tokens(20))
        launches = kernels_per_token(model)
        fusing_counters.reset()
        sequence.append(7)
        compute_pending(runtime_of(model).engine, [sequence])
        counts = fusing_counters.read()
    assert (counts.launches, counts.synchronisations, counts.runs) == (launches, 1, 0)


@pytest.mark.logs_warnings
def test_gemma_batches_until_a_launch_fails_and_then_takes_turns(
    options_for, fusing_counters, monkeypatch
):
    source, options = options_for("dense-fp16")
    prompts = [random_tokens(length, length) for length in (3, 20, 9)]
    with fresh_model(source, precision="fp32") as reference:
        expected = [reference.generate(prompt, **GREEDY).token_ids for prompt in prompts]
    with load(source, options, fused_decode=None, prefix_cache_bytes=0) as model:
        with counting_tokens(model, True) as counts:
            assert [own.token_ids for own in model.generate_batch(prompts, **GREEDY)] == expected
        assert max(counts) == 3
        monkeypatch.setenv("HIP_DOUBLE_KERNELS", "refused")
        with pytest.warns(genloop.GenloopWarning, match="hipModuleLaunchKernel failed"):
            assert [own.token_ids for own in model.generate_batch(prompts, **GREEDY)] == expected
    assert fusing_counters.read().silent_failures == 0


@pytest.mark.parametrize("architecture", ["gfx942:sramecc+", "gfx1030", "gfx1250"])
def test_other_gpus_keep_the_providers_path(
    options_for, fusing_counters, monkeypatch, architecture
):
    monkeypatch.setenv("HIP_DOUBLE_ARCHITECTURE", architecture)
    source, options = options_for("dense-fp16")
    with pytest.raises(genloop.ProviderError, match=f"RDNA 3.* is a {architecture[:6]}"):
        load(source, options)
    with load(source, options, fused_decode=None) as model:
        assert len(model.generate(random_tokens(20), **GREEDY).token_ids) == 12
    assert fusing_counters.read().launches == 0
