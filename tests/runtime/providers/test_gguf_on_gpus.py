"""GGUF files pass `verify` on HIP's test double, on WebGPU and on CUDA."""

import os

import pytest

import ggufs

FILES = {
    "edge-Q4_K_M": lambda path: ggufs.EDGE,
    "edge-Q5_K": lambda path: ggufs.retyped(ggufs.EDGE, path, "Q5_K", per_layer_token_embd="Q4_K"),
    "experts-Q4_0": lambda path: ggufs.MOE,
    "experts-Q4_K": lambda path: ggufs.retyped(ggufs.MOE, path, "Q4_K", attn_v="Q6_K"),
    "llama": lambda path: ggufs.llama(path, "Q4_K", attn_v="Q6_K", ffn_up="Q3_K", output="Q6_K"),
}


@pytest.mark.parametrize("name", FILES)
def test_on_hip(cli, hip_flags, name, tmp_path):
    status, printed, errors = cli("verify", FILES[name](tmp_path / "model.gguf"), *hip_flags)
    assert status == 0, printed + errors


@pytest.mark.parametrize("name", FILES)
def test_on_others(cli, provider, name, tmp_path):
    if provider == "webgpu" and os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"):
        pytest.skip("the software adapter has no float16")
    source = FILES[name](tmp_path / "model.gguf")
    status, printed, errors = cli("verify", source, "--provider", provider)
    assert status == 0, printed + errors
