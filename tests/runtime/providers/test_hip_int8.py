"""An int8 cache on the HIP provider, whose kernel takes few shapes."""

import json

import numpy as np
import pytest

import assistants
import genloop
from derived import with_int8_cache
from genloop.verify.comparison import INT8_CACHE, TOLERANCES
from gpus import plan_of
from random_checkpoints import random_checkpoint
from support import DATA, fresh_model, needs_int8_kernels, package, random_tokens

TOKENS = random_tokens(50)
LIMIT = TOLERANCES[INT8_CACHE]  # Rounding alone gives about half of it, with heads this wide.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Write a model with sliding heads of 64, full heads of 128, and KV-shared layers of each."""
    wider = {layer: {"head_dim": 128} for layer in "13"}
    like, folder = DATA / "families" / "gemma4-text", tmp_path_factory.mktemp("heads")
    return random_checkpoint(folder, like, head_dim=64, per_layer_config=wider)


def logits_in_steps(model):
    with model.generator() as generator:
        found = []
        for start, end in ((0, 13), (13, 14), (14, 48), (48, 49), (49, 50)):
            generator.append(TOKENS[start:end])
            found.append(generator.logits())
        return np.array(found)


@needs_int8_kernels
def test_a_compiled_package_keeps_its_int8_cache(
    cli, on_hip, hip_flags, counters_if_double, checkpoint, tmp_path
):
    flags = "--kv-precision", "int8", "--precision", "fp16", *hip_flags
    assert cli("compile", checkpoint, "-o", tmp_path / "out", *flags)[0] == 0
    layers = json.loads(cli("inspect", tmp_path / "out", "--json")[1])["layers"]
    assert [layer["cache_dtype"] for layer in layers] == ["int8"] * 4
    expected = logits_in_steps(fresh_model(checkpoint, precision="fp32"))
    with on_hip(tmp_path / "out", prefill_chunk=16) as model:
        errors = np.linalg.norm(logits_in_steps(model) - expected, axis=1)
    assert (errors < LIMIT * np.linalg.norm(expected, axis=1)).all()


@needs_int8_kernels
@pytest.mark.parametrize("size", [64, 128])
def test_verify_passes_with_ragged_batches(cli, hip_flags, counters_if_double, tmp_path, size):
    folder = random_checkpoint(tmp_path / "m", DATA / "families" / "llama", head_dim=size)
    flags = "--kv-precision", "int8", "--precision", "fp16", "--json", "--length", 64, *hip_flags
    found = json.loads(cli("verify", folder, *flags)[1])
    assert (found["dtype"], list(found["checks"])) == (INT8_CACHE, ["text", "batch"])
    assert found["passes"], found


@needs_int8_kernels
@pytest.mark.parametrize("options", [{}, {"cache_mode": "swap"}, {"rewrite": False}])
def test_an_export_with_one_gives_the_cpus_logits(
    cli, on_hip, counters_if_double, tmp_path, options
):
    source = random_checkpoint(tmp_path / "source", DATA / "families" / "llama", head_dim=64)
    assert cli("convert", source, "-o", tmp_path / "m", "-p", "fp16", "--provider", "hip")[0] == 0
    folder = with_int8_cache(tmp_path / "m")
    expected = logits_in_steps(fresh_model(folder, rewrite=False))
    with on_hip(folder, prefill_chunk=16, **options) as model:
        assert all(layer.is_int8 for layer in plan_of(model).layers)
        errors = np.linalg.norm(logits_in_steps(model) - expected, axis=1)
    assert (errors < TOLERANCES["float16"] * np.linalg.norm(expected, axis=1)).all()


def test_a_package_that_was_compiled_with_floats_says_so(on_hip):
    with pytest.raises(genloop.ArgumentError, match="was not compiled for kv_precision='int8'"):
        on_hip(DATA / "compiled" / "version-2", kv_precision="int8")


@needs_int8_kernels
def test_shapes_that_it_would_miscompute_are_refused(on_hip):
    with pytest.raises(genloop.ProviderError, match="layer 0 has an int8 cache, and hip takes"):
        on_hip(DATA / "int8-cache")
    with pytest.raises(genloop.ArgumentError, match="hip takes it only in float16 models"):
        on_hip(package("moe-gqa"), kv_precision="int8")


@needs_int8_kernels
def test_a_drafter_is_refused_since_int8_cannot_be_cast(on_hip, counters_if_double, tmp_path):
    target, drafter = assistants.lossless_pair(tmp_path, assistants.EDGE, 4, head_dim=64)
    with pytest.raises(genloop.ArgumentError, match="on hip, it cannot read an int8 cache"):
        on_hip(target, drafter=drafter, precision="fp16", kv_precision="int8")
