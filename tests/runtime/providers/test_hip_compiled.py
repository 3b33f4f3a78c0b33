"""Compiled packages: making them, describing them, and opening those of earlier releases."""

import json

import pytest

import genloop
from models.convert.harness import expected
from support import DATA, assert_close, cases, check_case, edit_json, fresh_model, package


@pytest.mark.parametrize(
    ("name", "roles"),
    [("moe-attention", ["decoder"]), ("moe-split-attention", ["decoder", "vision", "images"])],
)
def test_a_compiled_package_loads_without_compiling(
    cli, on_hip, hip_flags, counters_if_double, tmp_path, name, roles
):
    output, counters = tmp_path / "compiled é", counters_if_double
    status, printed, _ = cli("compile", package(name), "-o", output, *hip_flags)
    assert (status, "s compiled" in printed) == (0, True)
    if counters:
        counters.reset()
    with on_hip(output) as model:
        for case in cases(name).values():
            check_case(model, case)
    if counters:
        assert (counters.read().compilations, counters.read().context_loads) == (0, len(roles))
    assert cli("verify", output, "--reference", package(name), "-l", 40, *hip_flags)[0] == 0

    facts = json.loads(cli("inspect", output, "--json")[1])
    assert facts["compiled"] == {"provider": "hip", "version": 2, "graphs": roles}
    assert (facts["provider"], facts["prefill_chunk"], facts["batching"]) == ("hip", 1024, False)
    assert "for hip only (format version 2)" in cli("inspect", output)[1]
    assert "was compiled for hip, not cpu" in cli("inspect", output, "--provider", "cpu")[2]
    with pytest.raises(genloop.ProviderError, match="was compiled for hip, not cpu"):
        fresh_model(output)
    edit_json(output / "genloop_plan.json", lambda plan: plan.update(version=3))
    with pytest.raises(genloop.ModelError, match="format version 3, from a newer genloop"):
        on_hip(output)


def test_compiled_code_runs_only_when_its_provider_is_named(
    cli, hip_library, tmp_path, monkeypatch
):
    monkeypatch.setenv("AMDGPU_EP_PATH", str(hip_library))
    assert cli("compile", package("moe-gqa"), "-o", tmp_path / "out")[0] == 0
    with pytest.raises(genloop.ArgumentError, match="runs only if you name its provider"):
        fresh_model(tmp_path / "out", provider="auto")


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_version_still_opens(cli, on_hip, counters, version):
    """Both are `genloop compile` of families/llama-narrow in fp32, with the double."""
    folder = DATA / "compiled" / f"version-{version}"
    assert json.loads(cli("inspect", folder, "--json")[1])["compiled"]["version"] == version
    listed, arrays = expected(DATA / "families" / "llama-narrow")
    with on_hip(folder) as model, model.generator(temperature=0, ignore_eos=True) as generator:
        generator.append(listed["short"]["prompt_ids"])
        assert_close(generator.logits(), arrays["short.prompt_logits"])
        wanted = listed["short"]["generated_ids"]
        assert [generator.step() for _ in wanted] == wanted
