"""Estimates, `list` and `rm` for models in GGUF."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

import genloop
from genloop.providers import device
from ggufs import EDGE, MOE

ID, CPU = "some/model", ("--provider", "cpu")
FILES = {"model-Q4_K_M.gguf": EDGE / "model.gguf", "model-Q4_0.gguf": MOE / "model.gguf"}


@pytest.fixture(autouse=True)
def published(hub, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    hub.publish(ID, empty, {name: path.read_bytes() for name, path in FILES.items()})


def names(cli):
    return sorted(model["name"] for model in json.loads(cli("list", "--json")[1])["models"])


def test_the_least_sizes_are_given_before_the_download(hub, cli):
    before = json.loads(cli("inspect", f"{ID}:Q4_0", "--json", *CPU)[1])
    assert (hub.downloads, before["sizes_are_least"]) == ([], True)
    assert before["download_bytes"] == FILES["model-Q4_0.gguf"].stat().st_size
    assert "at least" in cli("pull", f"{ID}:Q4_0", *CPU)[2]
    after = json.loads(cli("inspect", f"{ID}:Q4_0", "--json", *CPU)[1])
    assert before["weight_bytes"] <= after["weight_bytes"] < 1.5 * before["weight_bytes"]


@pytest.mark.filterwarnings("ignore:.*cache-system uses symlinks")  # From the other program.
def test_a_file_that_an_earlier_commit_downloaded_needs_no_disk_space(hub, cli, tmp_path):
    name = "model-Q4_0.gguf"
    if not Path(huggingface_hub.hf_hub_download(ID, name)).is_symlink():
        pytest.skip("Without symbolic links, commits share no files.")
    newer = hub.publish(ID, tmp_path / "empty", {name: FILES[name].read_bytes()})
    found = json.loads(cli("inspect", f"{ID}:Q4_0@{newer}", "--json", *CPU)[1])
    assert found["download_bytes"] == 0


def test_a_file_that_cannot_fit_is_not_downloaded(hub, monkeypatch):
    monkeypatch.setitem(vars(device.HOST), "total_bytes", 100_000)
    with pytest.raises(genloop.OutOfMemoryError, match="cannot fit"):
        genloop.load(f"{ID}:Q4_0", provider="cpu")
    assert hub.downloads == []


def test_only_the_quantisation_that_is_named_is_removed(hub, cli, silence, tmp_path):
    for tag in ("Q4_0", "Q4_K_M"):
        assert cli("pull", f"{ID}:{tag}", *CPU)[0] == 0
    assert cli("rm", f"{ID}:Q8_0", "--yes")[0] == 1
    assert cli("rm", f"{ID}:Q4_0", "--yes")[0] == 0
    assert names(cli) == [ID, f"{ID}/model-Q4_K_M.gguf"]
    assert [path.name for path in (tmp_path / "hf").rglob("*.gguf")] == ["model-Q4_K_M.gguf"]
    shutil.rmtree(tmp_path / "hf")
    silence()
    genloop.load(f"{ID}:Q4_K_M", provider="cpu").close()
    assert (cli("rm", f"{ID}:Q4_K_M")[0], names(cli)) == (0, [])


def test_the_users_own_file_and_ollamas_are_named_and_never_touched(cli, tmp_path, monkeypatch):
    store, digest = tmp_path / "ollama", "ab" * 32
    manifest = store / "manifests" / "registry.ollama.ai" / "library" / "tiny" / "latest"
    manifest.parent.mkdir(parents=True), (store / "blobs").mkdir()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    own, blob = tmp_path.resolve() / "own.gguf", store / "blobs" / f"sha256-{digest}"
    for path in (own, blob):
        shutil.copy(MOE / "model.gguf", path)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    for name in (own, "ollama:tiny"):
        assert cli("pull", name, *CPU)[0] == 0
    assert names(cli) == sorted([str(own), "ollama:tiny:latest"])
    assert (cli("rm", own, "ollama:tiny", "--yes")[0], names(cli)) == (0, [])
    assert all(path.exists() for path in (own, blob, manifest))
