"""Provider options and session options, as load arguments and as flags."""

import json
from dataclasses import replace

import onnxruntime as ort
import pytest

import genloop
from genloop.providers.device import HOST
from genloop.providers.table import PROVIDERS
from support import copy_package, edit_json, fresh_model, package

NAME = "gemma2-oga-gqa"
SPINNING = "session.intra_op.allow_spinning"


@pytest.fixture
def settings(monkeypatch):
    """The `SessionOptions` of every session that is made."""
    seen, make = [], ort.InferenceSession

    def record(content, options, *arguments, **more):
        seen.append(options)
        return make(content, options, *arguments, **more)

    monkeypatch.setattr(ort, "InferenceSession", record)
    return seen


def test_the_callers_session_options_override_the_packages_and_the_providers(settings, tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    own = {SPINNING: "1", "session.kept": "yes"}
    edit_json(
        folder / "genai_config.json", lambda c: c["model"]["decoder"]["session_options"].update(own)
    )
    (default,) = PROVIDERS["cpu"].session_entries
    given = {SPINNING: False, default: 0, "graph_optimization_level": "ORT_ENABLE_BASIC"}
    fresh_model(folder, session_options=given | {"enable_cpu_mem_arena": "False"}).close()
    entries = [settings[-1].get_session_config_entry(key) for key in (*own, default)]
    assert entries == ["0", "yes", "0"]
    assert settings[-1].graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert not settings[-1].enable_cpu_mem_arena


def test_flags_reach_the_hip_provider(cli, hip_flags, settings):
    flags = "--provider-option", "config_file=a=b.json", "--session-option", f"{SPINNING}=0"
    status, _, notes = cli(
        "generate", "hi", "-m", package("moe-gqa"), "--max-new-tokens", 1, *hip_flags, *flags
    )
    assert status == 0, notes
    assert settings[0].get_session_config_entry("ep.hipgpu.config_file") == "a=b.json"
    assert settings[0].get_session_config_entry(SPINNING) == "0"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"provider_options": ["a=1"]}, "must be a dict"),
        ({"provider_options": {1: "a"}}, "must be names"),
        ({"provider_options": {"a": None}}, "must be a number"),
        ({"session_options": {"a.b": "x" * 9000}}, "up to 2,048 characters"),
        ({"session_options": {"enable_mem_patern": 1}}, "Did you mean enable_mem_pattern"),
        ({"session_options": {"enable_mem_pattern": "maybe"}}, "true or false"),
        ({"session_options": {"intra_op_num_threads": -1}}, "a whole number"),
        ({"session_options": {"graph_optimization_level": 99}}, "ORT_ENABLE_ALL"),
    ],
)
def test_a_wrong_option_is_refused_by_name(given, message):
    with pytest.raises(genloop.ArgumentError, match=message):
        fresh_model(NAME, **given)


def test_an_option_that_cannot_apply_is_warned_of():
    with pytest.warns(genloop.GenloopWarning, match="cpu provider has no options.*use_tf32"):
        fresh_model(NAME, provider_options={"use_tf32": 1}).close()
    device = replace(HOST, provider=PROVIDERS["cuda"], forced_options={"device_id": "0"})
    with pytest.warns(genloop.GenloopWarning, match="device_id is ignored"):
        device.with_provider_options({"device_id": "1"})


def test_the_providers_own_option_turns_graph_capture_off():
    device = replace(HOST, provider=PROVIDERS["cuda"])
    assert device.with_provider_options({"enable_cuda_graph": "1"}).provider.capture
    assert not device.with_provider_options({"enable_cuda_graph": "0"}).provider.capture


def test_doctor_shows_a_library_that_loads(cli, hip_library):
    status, printed, _ = cli("doctor", "--json", "--ep-library", hip_library)
    facts = json.loads(printed)
    (hip,) = (entry for entry in facts["providers"] if entry["name"] == "hip")
    assert (status, facts["problems"], len(hip["devices"])) == (0, [], 1)
    assert facts["packages"]["genloop"] == genloop.__version__


@pytest.mark.parametrize("content", [None, b"not a library"])
@pytest.mark.parametrize("by_variable", [False, True])
def test_doctor_fails_on_a_named_library_that_does_not_load(
    cli, tmp_path, monkeypatch, content, by_variable
):
    library = tmp_path / "libhipgpu.so"
    if content:
        library.write_bytes(content)
    if by_variable:
        monkeypatch.setenv("AMDGPU_EP_PATH", str(library))
    flags = [] if by_variable else ["--ep-library", library]
    status, printed, _ = cli("doctor", "--json", *flags)
    assert (status, str(library) in json.loads(printed)["problems"][0]) == (1, True)
    assert cli("doctor", *flags)[0] == 1
