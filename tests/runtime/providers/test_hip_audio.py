"""On HIP, a converted audio encoder runs on the device, and mobius's on the CPU with a warning."""

import json

import pytest

import genloop
from sounds import DENSE, EDGE, MIXED, MOBIUS, audio_cases
from support import check_case


@pytest.mark.parametrize(("folder", "precision"), [(EDGE, "int4"), (DENSE, "fp16")])
def test_verify_checks_the_audio_path(cli, hip_flags, record_property, folder, precision):
    flags = "--precision", precision, "--length", 40, "--json"
    status, printed, notes = cli("verify", folder, *flags, *hip_flags)
    assert (status, "CPU" in notes) == (0, False), printed + notes
    check = json.loads(printed)["checks"]["audio"]
    record_property("check", json.dumps(check))
    assert check["features_l2"] < check["limit"]


def test_a_converted_encoder_is_compiled(cli, on_hip, hip_flags, tmp_path):
    assert cli("compile", MIXED[0], "-o", tmp_path, "--precision", "fp32", *hip_flags)[0] == 0
    assert "audio" in json.loads(cli("inspect", tmp_path, "--json")[1])["compiled"]["graphs"]
    with on_hip(tmp_path) as model:
        for case, paths in audio_cases(MIXED[0]):
            check_case(model, case, audio=paths)


def test_an_encoder_that_hip_would_miscompute_runs_on_the_cpu(cli, on_hip, hip_flags, tmp_path):
    status, _, notes = cli("compile", MOBIUS, "-o", tmp_path, *hip_flags)
    assert (status, "audio encoder runs on the CPU" in notes) == (0, True)
    assert "the audio encoder runs on the CPU: Slice node" in cli("inspect", tmp_path)[1]
    case, paths = audio_cases(MOBIUS)[0]
    with on_hip(tmp_path) as model, pytest.warns(genloop.GenloopWarning, match="runs on the CPU"):
        check_case(model, case, audio=paths)
