"""A Gemma 4 assistant on the HIP provider."""

import shutil
from dataclasses import replace

import pytest

import assistants
from genloop.providers import discovery
from genloop.providers.table import PROVIDERS, UNKNOWN_PLUGIN
from support import cases, fresh_model

BOTH = pytest.mark.parametrize("assistant", assistants.TARGETS, ids=lambda path: path.name)


@BOTH
def test_drafts_and_padded_verification(on_hip, counters_if_double, assistant):
    case, target = cases(assistant)["window"], assistants.TARGETS[assistant]
    with on_hip(target, drafter=assistant, precision="fp32", prefill_chunk=16) as model:
        assert assistants.check_drafts(model, assistant, "window", steps=12) > 0.95
        with assistants.always_drafting(4):
            result = model.generate(case["prompt_ids"], max_new_tokens=48, temperature=0)
        assert result.token_ids == case["generated_ids"]
        assert result.usage.accepted_tokens == case["acceptance"]["accepted"]


def test_drafts_on_a_plugin_whose_cache_is_in_host_memory(
    hip_library, counters, tmp_path, monkeypatch
):
    # The double refuses a TopK whose values are unread, so the plugin gets HIP's rule for that.
    rules = tuple(
        rule for rule in PROVIDERS["hip"].capabilities.operator_rules if "TopK" in repr(rule)
    )
    capabilities = replace(UNKNOWN_PLUGIN.capabilities, operator_rules=rules)
    monkeypatch.setattr(
        discovery, "UNKNOWN_PLUGIN", replace(UNKNOWN_PLUGIN, capabilities=capabilities)
    )
    library = shutil.copy(hip_library, tmp_path / "libonnxruntime_providers_other.so")
    options = {"provider": "auto", "ep_library": library, "drafter": assistants.EDGE}
    with fresh_model("edge-split-gqa", **options) as model:
        assert assistants.check_drafts(model, assistants.EDGE, "window", steps=12) > 0.95


def test_many_centroids(on_hip, counters_if_double, tmp_path):
    """On HIP, this many centroids are ranked without TopK."""
    sizes, target = (
        {"num_centroids": 256, "centroid_intermediate_top_k": 32},
        assistants.TARGETS[assistants.EDGE],
    )
    drafter = assistants.random_assistant(tmp_path / "drafter", assistants.EDGE, **sizes)
    with on_hip(target, drafter=drafter, precision="fp32", prefill_chunk=16) as model:
        assert assistants.check_with_reference(model, drafter, target) > 0.6


@pytest.mark.parametrize(
    ("target", "assistant", "drafter"),
    [
        ("edge-split-attention", assistants.EDGE, assistants.EDGE),
        ("edge-split-gqa", assistants.EDGE, assistants.ASSISTANTS / "edge-mobius"),
        ("dense-oga-windowed", assistants.DENSE, assistants.DENSE),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_exports_of_either(on_hip, counters_if_double, target, assistant, drafter):
    with on_hip(target, drafter=drafter, prefill_chunk=16) as model:
        assert assistants.check_drafts(model, assistant, "window", steps=12) > 0.95


@BOTH
@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_float16_activations(
    on_hip, counters_if_double, assistant, precision, tmp_path, monkeypatch
):
    """Activations are not rounded to 8 bits. The real provider reads that setting only once."""
    monkeypatch.setenv("HIPDNN_EP_MATMUL_DP4A", "0")
    target, drafter = assistants.lossless_pair(tmp_path, assistant, 4)
    with on_hip(target, drafter=drafter, precision=precision, prefill_chunk=16) as model:
        assert assistants.check_with_reference(model, drafter, target, 0.02, steps=20) > 0.3
