"""What was pulled is what runs, and a conversion outlives its download."""

import json
import shutil

import pytest

import genloop
from genloop.api.model import runtime_of
from genloop_models import convert
from genloop_models.source import choices
from support import DATA, copy_package

CHECKPOINT, ID, CPU = DATA / "families" / "llama-narrow", "some/model", ("--provider", "cpu")
OTHER_TEMPLATE = {"chat_template.jinja": b"{{ messages[0].content }}"}


@pytest.fixture
def remove_downloads(tmp_path):
    """Return a function that deletes the Hub's cache, as another tool might."""
    return lambda: shutil.rmtree(tmp_path / "hf")


@pytest.fixture
def listed(cli):
    def rows():
        models = json.loads(cli("list", "--json")[1])["models"]
        return sorted((m["kind"], m["precision"], m["status"]) for m in models)

    return rows


def loaded(name=ID, **options):
    """Load a model, and return its precision and a short answer."""
    with genloop.load(name, provider="cpu", **options) as model:
        answer = model.generate("Hello", max_new_tokens=4, temperature=0)
        return runtime_of(model).plan.precision, answer.token_ids


@pytest.mark.parametrize("is_local", [False, True])
def test_the_precision_that_was_pulled_is_the_default(hub, cli, listed, tmp_path, is_local):
    hub.publish(ID, CHECKPOINT)
    name = copy_package(CHECKPOINT, tmp_path / "mine") if is_local else ID
    cli("pull", name, "-p", "int4", *CPU)
    assert "in int4" in cli("pull", name, *CPU)[2]
    assert loaded(name)[0] == "int4"
    assert [row[1] for row in listed() if row[0] == "conversion"] == ["int4"]
    assert (loaded(name, precision="fp32")[0], loaded(name)[0]) == ("fp32", "int4")
    assert cli("rm", name, "-p", "int4")[0] == 0
    assert loaded(name)[0] == "int8"


def test_the_precision_stays_when_the_model_is_updated(hub, cli):
    old = hub.publish(ID, CHECKPOINT)
    cli("pull", ID, "-p", "int4", *CPU)
    hub.publish(ID, CHECKPOINT, OTHER_TEMPLATE)
    cli("pull", ID, *CPU)
    assert cli("rm", f"{ID}@{old}", "--yes")[0] == 0
    assert loaded()[0] == "int4"


def test_a_conversion_runs_without_its_download(hub, cli, listed, silence, tmp_path):
    hub.publish(ID, CHECKPOINT)
    cli("pull", ID, "-p", "int4", *CPU)
    before = loaded()
    (source := tmp_path / "in").write_text('{"prompt": "hi", "max_new_tokens": 1}')
    job = "batch", source, "-o", tmp_path / "out", "-m", ID, *CPU
    assert cli(*job)[0] == 0
    assert cli("rm", hub.revisions[ID, "main"][0][:12], "--yes")[0] == 0
    assert listed() == [("conversion", "int4", "ok")]
    silence(), hub.requests.clear()
    assert loaded() == loaded(precision="int4") == before
    assert ("Resuming" in cli(*job)[2], cli("inspect", ID, *CPU)[0]) == (True, 0)
    assert hub.requests == []
    with pytest.raises(genloop.ModelError, match="could not be downloaded"):
        loaded(precision="int8")
    assert (cli("rm", ID)[0], listed(), choices.all_choices()) == (0, [], [])


def test_offline_any_precision_serves_where_none_is_asked_for(hub, silence, remove_downloads):
    hub.publish(ID, CHECKPOINT)
    before = loaded(precision="int4")
    remove_downloads(), silence()
    with pytest.warns(genloop.GenloopWarning, match="that is stored, in int4"):
        assert loaded() == before


def test_pull_downloads_it_again_only_for_a_newer_commit(hub, cli, remove_downloads):
    hub.publish(ID, CHECKPOINT)
    cli("pull", ID, "-p", "int4", *CPU)
    remove_downloads(), hub.downloads.clear()
    assert (cli("pull", ID, *CPU)[0], "model.safetensors" in hub.downloads) == (0, False)
    hub.publish(ID, CHECKPOINT, OTHER_TEMPLATE)
    assert "in int4" in cli("pull", ID, *CPU)[2]
    with genloop.load(ID, provider="cpu") as model:
        assert model.decode(model.encode("Hello")) == "Hello"


@pytest.mark.parametrize("cause", ["damage", "a new version of the converter"])
def test_a_damaged_or_outdated_conversion_is_made_again(
    hub, cache, remove_downloads, monkeypatch, cause
):
    hub.publish(ID, CHECKPOINT)
    before = loaded()
    remove_downloads(), hub.downloads.clear()
    if cause == "damage":
        (weights,) = cache.rglob("model.onnx.data")
        weights.write_bytes(bytes(weights.stat().st_size))
    else:
        monkeypatch.setattr(convert, "CONVERTER_VERSION", "new")
    assert (loaded(), "model.safetensors" in hub.downloads) == (before, True)


def test_a_conversion_is_used_only_with_the_adapter_that_it_has(
    hub, silence, remove_downloads, tmp_path
):
    hub.publish(ID, DATA / "checkpoints" / "gemma4-dense")
    adapter = copy_package(DATA / "adapters" / "dense-lora", tmp_path / "adapter")
    before = loaded(adapter=adapter)
    remove_downloads(), silence()
    assert loaded(adapter=adapter) == before
    shutil.copytree(DATA / "adapters" / "dense-rslora", adapter, dirs_exist_ok=True)
    for options in ({}, {"adapter": adapter}):
        with pytest.raises(genloop.ModelError, match="could not be downloaded"):
            loaded(**options)


def test_a_drafter_outlives_its_download_too(hub, cli, silence, remove_downloads):
    hub.publish(ID, DATA / "checkpoints" / "gemma4-edge")
    hub.publish("some/drafter", DATA / "assistants" / "edge")
    assert cli("pull", ID, "--drafter", "some/drafter", *CPU)[0] == 0
    before = loaded(drafter="some/drafter")
    remove_downloads(), silence(), hub.requests.clear()
    assert (loaded(drafter="some/drafter"), hub.requests) == (before, [])


def test_a_stored_choice_is_read():
    choice = choices.read(DATA / "cache" / "choice-1.json")
    assert (choice.request, choice.pulled) == (choices.LoadRequest(ID, None, "cpu", None), "int4")
