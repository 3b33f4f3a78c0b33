"""What cannot be lowered, and kernels that fail, never give a wrong token."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.numpy

import fusing
import genloop
import host_gpu
import lossless
from genloop.api.model import runtime_of
from genloop.kernels.gpu import KernelError
from genloop.providers import table
from genloop.providers.device import HOST, Device
from support import DATA, QWEN, fresh_model, random_tokens

OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0}
WORKLOAD = DATA.parents[1] / "benchmarks" / "workloads" / "gpu-attention"


class WithSessions(Device):
    """The CPU runs these small float16 graphs, on the stand-in's own weights."""

    def create_session(self, graph, config, capture, extra_entries, shared_weights):
        return HOST.create_session(graph, config, shared_weights=shared_weights)


class Failing(host_gpu.HostGpu):
    compiler_id = "one that may fail"
    fails_in = ""

    def compile(self, source):
        if self.fails_in == "compile":
            raise KernelError("no compiler")
        return super().compile(source)

    def replay(self, graph):
        if self.fails_in == "replay":
            raise KernelError("no launch")
        super().replay(graph)


@pytest.fixture
def load_on(checkpoint, tmp_path):
    if not host_gpu.COMPILER:
        pytest.skip("the host build needs g++, on Linux")

    def load(gpu, **options):
        gpu.compiler_id = str(tmp_path)  # So that nothing is compiled yet.
        with host_gpu.as_the_device(gpu, WithSessions):
            return genloop.load(checkpoint("llama"), precision="int4", **options)

    return load


@pytest.fixture(scope="module")
def expected(checkpoint):
    with fresh_model(checkpoint("llama"), precision="fp32") as model:
        return model.generate(random_tokens(20), **OPTIONS).token_ids


def test_onnxruntime_reads_the_prompt_from_the_same_weights(load_on, expected):
    with load_on(Failing(), fused_decode=True) as model:
        assert model.generate(random_tokens(20), **OPTIONS).token_ids == expected
        before = fusing.computed(model, random_tokens(20)).prediction.logits()
        weights = runtime_of(model).decoder.fused.model.weights
        weights._allocation.owner[:] = 0
        assert not np.allclose(
            fusing.computed(model, random_tokens(20)).prediction.logits(), before
        )


def test_kernels_that_do_not_compile_leave_the_model_to_onnxruntime(load_on, expected):
    (gpu := Failing()).fails_in = "compile"
    with pytest.warns(genloop.GenloopWarning, match="no compiler"):
        model = load_on(gpu)
    assert model.generate(random_tokens(20), **OPTIONS).token_ids == expected
    with pytest.raises(genloop.ProviderError, match="fused_decode.*no compiler"):
        load_on(gpu, fused_decode=True)


@pytest.mark.parametrize("insists", [None, True])
def test_a_launch_that_fails_in_the_middle_of_an_answer(load_on, expected, insists):
    stream = load_on(gpu := Failing(), fused_decode=insists).stream(random_tokens(20), **OPTIONS)
    for _ in range(4):
        next(stream)
    gpu.fails_in = "replay"
    if insists:
        with pytest.raises(genloop.ProviderError, match="no launch"):
            list(stream)
        return
    with pytest.warns(genloop.GenloopWarning, match="no launch"):
        list(stream)
    assert stream.result.token_ids == expected


def test_an_overflow_is_an_error_and_not_a_token(device, tmp_path):
    folder = lossless.write_checkpoint("mistral", tmp_path, 4)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.layers.0.input_layernorm.weight"][:] = 6e4
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 64
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with (
        fusing.load(device, folder, precision="int4") as model,
        pytest.raises(genloop.ProviderError, match="not finite"),
    ):
        model.generate([200], max_new_tokens=2)


def test_insisting_on_the_kernels_where_there_are_none():
    with pytest.raises(genloop.ProviderError, match="fused_decode.*cpu"):
        fresh_model("moe-gqa", fused_decode=True)


@pytest.mark.parametrize(
    ("source", "flags", "why"),
    [
        (WORKLOAD, [], ""),
        (WORKLOAD.with_name("gpu-gqa"), [], ""),
        (WORKLOAD, ["--no-fused-decode"], "fused_decode is off"),
        (WORKLOAD, ["--cache-mode", "swap"], "is not"),
        (WORKLOAD, ["--no-rewrite"], "as it was exported"),
        (DATA / "packages" / "moe-gqa", [], "float32"),
        (QWEN, [], "recurrent state"),
        (DATA / "families" / "fp16-moe-attention", [], "ConstantOfShape node 'model/layers.0/"),
    ],
)
def test_inspect_counts_the_launches_or_says_why_there_are_none(cli, source, flags, why):
    with patch.dict(table.PROVIDERS, cuda=host_gpu.provider()):
        status, printed, _ = cli("inspect", source, "--provider", "cuda", "--json", *flags)
    facts = json.loads(printed)
    assert (status, facts["weight_bytes"] > 0) == (0, True)
    assert why in facts["why_unfused"]
    if why:
        assert facts["fused_decode_launches"] is None
    else:
        assert not facts["why_unfused"]
        assert facts["fused_decode_launches"] <= 8 * len(facts["layers"])
