"""The fused kernels are used on an AMD GPU only once they have proved right and quicker there."""

import json
import os
import shutil
from pathlib import Path

import pytest

import genloop
import lossless
from genloop.runtime import fused_trial as proving
from gpus import fused_model
from support import DATA, fresh_model, random_tokens

GREEDY = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0}
PROMPT = random_tokens(20)
# The trial's processes tell the time by the double's own clock.
CLOCK = """
import sys, time
if "genloop.processes.worker" in sys.orig_argv and "fused_trial" in open(sys.orig_argv[-1]).read():
    from hip_double import Counters
    time.perf_counter = lambda counters=Counters({library!r}): counters.read().microseconds / 1e6
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Write a checkpoint of one layer, with a window of 16."""
    folder = tmp_path_factory.mktemp("mistral")
    return lossless.write_checkpoint("mistral", folder, 4, num_hidden_layers=1)


@pytest.fixture(scope="module")
def expected(source):
    with fresh_model(source, precision="fp32") as model:
        return model.generate(PROMPT, **GREEDY).token_ids


@pytest.fixture
def kept():
    """Empty the folder of verdicts, and return it."""
    shutil.rmtree(folder := Path(os.environ["GENLOOP_CACHE"], "verdicts"), ignore_errors=True)
    return folder


@pytest.fixture
def load(source, fusing_hip_library, kept):
    given = {"provider": "hip", "ep_library": fusing_hip_library, "precision": "fp16"}
    return lambda **options: fresh_model(source, **given | options)


@pytest.fixture
def double(fusing_hip_library, fusing_counters, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CLOCK.format(library=str(fusing_hip_library)))
    folders = [str(tmp_path), str(DATA.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))
    return fusing_counters


@pytest.fixture
def trials(monkeypatch):
    """Return a list that gets the verdict of each trial that is run."""
    found, run = [], proving._run_trial
    monkeypatch.setattr(
        proving, "_run_trial", lambda *given: found.append(run(*given)) or found[-1]
    )
    return found


@pytest.mark.skipif("GENLOOP_TEST_HIP_LIBRARY" not in os.environ, reason="needs AMD's provider")
def test_the_kernels_prove_right_beside_the_real_provider(load, expected, trials):
    with load(fused_decode=True) as model:
        assert model.generate(PROMPT, **GREEDY).token_ids == expected
    (verdict,) = trials
    print(verdict)
    assert (verdict.is_correct, len(verdict.fused_ms)) == (True, 3)
    assert 0 < verdict.error < verdict.limit == 0.01


def test_a_verdict_is_kept_for_one_driver(load, double, expected, trials, kept, monkeypatch):
    for _ in range(2):
        with load() as model:
            assert model.generate(PROMPT, **GREEDY).token_ids == expected
            assert list(fused_model(model).gpu.settings_by_name) == ["4 blocks"]
    assert [(verdict.outcome, verdict.fastest_settings_name) for verdict in trials] == [
        ("quicker", "4 blocks")
    ]
    assert 0 < trials[0].error < trials[0].limit == 0.01

    def tried_again():
        before = len(repeats)
        load().close()
        return len(repeats) > before

    repeats = []
    monkeypatch.setattr(proving, "_run_trial", lambda *_: repeats.append(1) or trials[0])
    (path,) = kept.glob("*.json")
    for damage in ("[]", path.read_text().replace('"4 blocks":', '"4 blocks": null, "x":')):
        path.write_text(damage)
        assert (tried_again(), tried_again()) == (True, False)
    monkeypatch.setenv("HIP_DOUBLE_DRIVER", "2")
    assert tried_again()
    monkeypatch.setenv("HIP_DOUBLE_ARCHITECTURE", "gfx1201")
    assert tried_again()
    monkeypatch.setattr(genloop, "__version__", "another")
    assert tried_again()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("wrong", "wrong: with 2 blocks, the logits differ from the provider's"),
        ("uneven", "wrong: .* between steps of different sizes"),
        ("crash", "failed: Its process was ended by signal 11"),
        ("hang", "failed: Its process was stopped after"),
        ("refused", "failed: hipModuleLaunchKernel failed with hipErrorOfTheDouble"),
    ],
)
def test_faulty_kernels_never_run_in_this_process(
    load, double, expected, trials, monkeypatch, fault, said
):
    monkeypatch.setenv("HIP_DOUBLE_KERNELS", fault)
    if fault == "hang":
        monkeypatch.setattr(proving, "_COMPILING_SECONDS", 0)
    with pytest.warns(genloop.GenloopWarning, match=f"{said}.*To repeat it, delete"):
        model = load()
    with model:
        assert model.generate(PROMPT, **GREEDY).token_ids == expected
    with pytest.raises(genloop.ProviderError, match=f"fused_decode is on.*{said}"):
        load(fused_decode=True)
    assert (len(trials), double.read().launches, double.read().gpu_bytes) == (1, 0, 0)


def test_slow_kernels_run_only_for_a_caller_who_insists(
    load, double, expected, trials, monkeypatch
):
    monkeypatch.setenv("HIP_DOUBLE_KERNELS", "slow")
    for insists in (None, True):
        with load(fused_decode=insists) as model:
            assert model.generate(PROMPT, **GREEDY).token_ids == expected
        assert (double.read().launches > 0) == bool(insists)
    assert [verdict.outcome for verdict in trials] == ["slower"]


def test_a_provider_that_fails_leaves_no_verdict(load, double, kept, monkeypatch):
    monkeypatch.setattr(proving, "_PROVIDER_TIMEOUT", 0.01)
    with pytest.warns(genloop.GenloopWarning, match="the provider failed in their trial"):
        load().close()
    assert not list(kept.glob("*.json"))


def test_the_tools_show_the_verdict_and_both_speeds(
    cli, source, fusing_hip_library, double, kept, tmp_path
):
    library = "--ep-library", fusing_hip_library
    assert "not tried yet" in cli("doctor", *library)[1]
    flags = "--provider", "hip", "--precision", "fp16", *library
    sizes = "-l", 20, "-g", 4, "-r", 1, "-w", 0
    assert cli("report", source, *flags, *sizes, "-o", tmp_path / "report")[0] == 0
    parts = json.loads((tmp_path / "report" / "report.json").read_text("utf-8"))["parts"]
    assert parts["verify"]["result"]["verdict"]["outcome"] == "quicker"
    assert parts["other kernels"]["result"] == {"fused_decode": False}
    for name in ("text", "other kernels"):
        assert parts[name]["records"][0]["metrics"]["token_generation_throughput_tps"] > 0
    page = (tmp_path / "report" / "report.md").read_text("utf-8")
    assert "These rows decode on the provider's kernels" in page
    for shown in (page, cli("doctor", *library)[1], cli("verify", source, *flags, "-l", 40)[1]):
        assert "right and quicker" in shown
