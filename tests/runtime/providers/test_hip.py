"""The HIP back end, through the double or AMD's own plugin: see conftest.py."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import genloop
from genloop.providers import discovery, hip_memory, hip_runtime
from genloop.providers.device import Device
from gpus import session_of
from hip_double import Counters
from support import (
    GEMMA_PACKAGES,
    assert_close,
    cases,
    check_case,
    cold_logits,
    copy_package,
    edit_json,
    fresh_model,
    package,
    random_tokens,
)

GEMMA_4 = [name for name in GEMMA_PACKAGES if not name.startswith("gemma2")]


@pytest.mark.parametrize("mode", ["inplace", "swap"])
@pytest.mark.parametrize("name", GEMMA_4)
def test_expected_tokens_with_no_cache_traffic_in_steady_decode(
    on_hip, counters_if_double, name, mode
):
    counters = counters_if_double
    with on_hip(name, cache_mode=mode, prefill_chunk=7) as model:
        assert model.provider == "hip"
        for case in reversed(cases(name).values()):
            check_case(model, case).close()
        if not counters:
            return
        generator = model.generator(temperature=0, ignore_eos=True, logit_bias={507: -100})
        generator.append(random_tokens(100))
        for _ in range(3):
            generator.step()
        assert counters.read().unranked_values == 0
        counters.reset()
        for _ in range(100):
            generator.step()
        counts, logits_bytes = counters.read(), 4 * model.vocab_size
        assert counts.runs == 100
        assert max(counts.largest_allocation, counts.largest_host_transfer) <= logits_bytes
        assert counts.device_transfer_bytes <= generator.cache.stats().moved_bytes
        assert_close(generator.logits(), cold_logits(name, generator.tokens))


def test_closing_returns_every_buffer(on_hip, counters):
    before = counters.read().live_bytes
    with on_hip("moe-attention") as model:
        model.generate(random_tokens(40), max_new_tokens=5)
        kept = check_case(model, cases("moe-attention")["short"])
        assert counters.read().live_bytes > before + kept.cache.stats().nbytes
    assert counters.read().live_bytes == before


def test_the_umbrella_is_found_through_its_variable_and_given_its_profile(
    hip_library, counters, tmp_path
):
    # In a process of its own: two copies of the double would claim each other's memory.
    command = [sys.executable, "-m", "genloop", "verify", package("edge-split-gqa")]
    environment = os.environ | {
        "AMDGPU_EP_PATH": str(shutil.copy(hip_library, tmp_path / "libamdgpu-ep.so"))
    }
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert re.search(r"Provider +hip", printed.stdout)


def test_auto_passes_over_a_provider_that_cannot_run_the_graph(hip_library, monkeypatch):
    monkeypatch.setenv("AMDGPU_EP_PATH", str(hip_library))
    assert fresh_model("moe-gqa", provider="auto").provider == "hip"
    with pytest.warns(genloop.GenloopWarning, match="Not using hip.*\n.*softcap=50"):
        assert fresh_model("gemma2-oga-gqa", provider="auto").provider == "cpu"


@pytest.mark.parametrize(
    ("name", "rewrite", "named"),
    [
        ("gemma2-oga-gqa", True, "softcap=50.0 is silently ignored"),
        ("dense-oga-windowed", False, "sliding_window_cache=1 is silently ignored"),
        ("edge-split-gqa", False, "an empty K and V is silently misread"),
        ("edge-split-attention", False, "another layer's cache as K and V is silently misread"),
        ("moe-static-gqa", False, "TensorScatter node .* is not supported"),
        ("llama-optimum", True, "IsNaN node .* is not supported"),
    ],
)
def test_the_preflight_names_what_would_go_wrong(on_hip, monkeypatch, name, rewrite, named):
    monkeypatch.setattr(
        Device, "create_session", lambda *_, **__: pytest.fail("a session was made")
    )
    with pytest.raises(genloop.ProviderError, match=named):
        on_hip(name, rewrite=rewrite)


def test_a_kernel_that_fails_silently_is_caught(on_hip, counters):
    with on_hip("moe-attention") as model:
        generator = model.generator(temperature=0)
        generator.append(random_tokens(30))
        generator.step(), generator.step()
        counters.fail_silently()
        with pytest.raises(genloop.ProviderError, match="a kernel failed"):
            generator.step()
        counters.reset()
        assert_close(generator.logits(), cold_logits("moe-attention", generator.tokens))


def test_requests_take_turns_and_give_what_they_give_alone(on_hip):
    prompts = [random_tokens(length, length) for length in (3, 20, 45)]
    with on_hip("moe-gqa", prefill_chunk=8) as model, fresh_model("moe-gqa") as host:
        together = model.generate_batch(prompts, max_new_tokens=30)
        assert [r.token_ids for r in together] == [
            host.generate(p, max_new_tokens=30).token_ids for p in prompts
        ]


def test_hip_does_the_strided_copies_and_each_memory_limits_its_own(on_hip, counters, monkeypatch):
    class Runtime:
        copies, free, library = 0, 1 << 30, None
        devices = (hip_runtime.HipDevice("Radeon", "gfx1030", True, 1 << 30, 20, 1 << 16),)

        def copy_2d(self, destination, destination_pitch, source, source_pitch, width, height):
            self.copies += 1
            for row in range(height):
                ctypes.memmove(
                    destination + row * destination_pitch, source + row * source_pitch, width
                )

    runtime, host = Runtime(), [1 << 30]
    monkeypatch.setattr(discovery, "available_host_bytes", lambda: host[0])
    monkeypatch.setattr(hip_runtime, "load", lambda _: runtime)
    monkeypatch.setattr(
        hip_memory, "memory_info", lambda *_: hip_memory.MemoryInfo(runtime.free, 0)
    )
    with on_hip("moe-attention", prefill_chunk=7, prefix_cache_bytes=0) as model:
        check_case(model, cases("moe-attention")["window_x5"])
        assert runtime.copies > 0
        assert counters.read().device_transfers == 0
        runtime.free = 100_000  # Caches are in the host's memory.
        assert len(model.generate(random_tokens(300), max_new_tokens=1).token_ids) == 1
        host[0] = 100_000
        with pytest.raises(
            genloop.OutOfMemoryError,
            match=r"needs .* KiB for 1,500 tokens, and has room for 97.7 KiB",
        ):
            model.generate(random_tokens(1500))
    with pytest.raises(genloop.OutOfMemoryError, match="The weights take"):
        on_hip("moe-attention")
    runtime.free = 1 << 30  # The weights are in the GPU's.
    on_hip("moe-attention").close()


def test_a_packages_options_reach_the_provider(on_hip, tmp_path):
    folder = copy_package("moe-gqa", tmp_path / "model")
    options = {
        "intra_op_num_threads": 1,
        "provider_options": [{"AMDGPU": {"optimization_level": 3}}],
    }
    edit_json(
        folder / "genai_config.json",
        lambda c: c["model"]["decoder"].update(session_options=options),
    )
    with on_hip(folder, threads=None) as model:
        settings = session_of(model).get_session_options()
        assert settings.get_session_config_entry("ep.hipgpu.optimization_level") == "3"
        assert settings.intra_op_num_threads == 1
    with pytest.raises(
        genloop.ProviderError, match="always computes on the first.*HIP_VISIBLE_DEVICES=3"
    ):
        on_hip(folder, device_id=3)


@pytest.mark.parametrize("name", ["moe-attention", "moe-gqa"])
def test_any_other_plugin_runs_by_its_path_on_host_buffers(hip_library, counters, tmp_path, name):
    library = shutil.copy(hip_library, tmp_path / "libonnxruntime_providers_other.so")
    with fresh_model(name, provider="auto", ep_library=library) as model:
        assert model.provider == "other"
        check_case(model, cases(name)["window_x5"])
    assert Counters(library).read().runs > 0
    with pytest.raises(genloop.ProviderError, match="would fall back to the CPU"):
        fresh_model("llama-optimum", provider="auto", ep_library=library)


def test_without_a_device_one_error_says_what_to_install(monkeypatch):
    monkeypatch.delenv("AMDGPU_EP_PATH", raising=False)
    if discovery.plugins.find_hip_library():
        pytest.skip("AMD's plugin is installed")
    with pytest.raises(
        genloop.ProviderError, match=r"not available.*Install: .*onnxruntime-ep-amdgpu"
    ):
        fresh_model("moe-gqa", provider="hip")


@pytest.mark.parametrize("name", GEMMA_4)
def test_inspect_shows_the_plan_with_no_gpu(cli, name):
    facts = json.loads(cli("inspect", package(name), "--provider", "hip", "--json")[1])
    assert facts["problems"] == facts["image_problems"] == []
    for layer in facts["layers"]:
        assert layer["update"] == "inplace"
        assert layer["retention"] == ("window" if layer["window"] else "full")
        assert layer["rewrites"][0].startswith("GroupQueryAttention")
