"""Finding a model in GGUF: in a folder, as shards, on the Hub, and in ollama's store."""

import hashlib
import json
import shutil

import pytest

import genloop
import ggufs
from genloop.api.model import runtime_of
from genloop_models.source import gguf_files
from support import DATA, cases, check_case, fresh_model

FILES = DATA / "gguf"
QWEN, CASE = FILES / "qwen3.gguf", cases(DATA / "families" / "qwen3")["short"]
REPOSITORY = """README.md imatrix_unsloth.gguf mmproj-BF16.gguf mmproj-F16.gguf mtp-g-Q8_0.gguf
    g-Q4_0.gguf g-Q4_K_M.gguf g-UD-Q4_K_M.gguf g-UD-Q4_K_XL.gguf g-IQ4_XS.gguf g-F16.gguf
    BF16/g-BF16-00001-of-00002.gguf BF16/g-BF16-00002-of-00002.gguf""".split()


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        (None, "g-Q4_K_M.gguf"),
        ("q4_0", "g-Q4_0.gguf"),
        ("UD-Q4_K_M", "g-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "g-UD-Q4_K_XL.gguf"),
        ("F16", "g-F16.gguf"),
        ("BF16", "BF16/g-BF16-00001-of-00002.gguf"),
        ("g-IQ4_XS.gguf", "g-IQ4_XS.gguf"),
    ],
)
def test_a_tag_picks_one_file(tag, name):
    assert gguf_files.choose("a/b", REPOSITORY, tag) == name


@pytest.mark.parametrize("tag", ["Q8_0", "Q4_K", "Q4"])
def test_a_tag_that_no_model_has_lists_them(tag):
    with pytest.raises(genloop.ModelError, match=f"has no {tag} file.*g-F16.gguf, g-IQ4_XS.gguf"):
        gguf_files.choose("a/b", REPOSITORY, tag)


def test_a_drafter_is_found_among_a_models_files():
    assert gguf_files.choose("a/b", REPOSITORY, None, is_drafter=True) == "mtp-g-Q8_0.gguf"


def test_a_folder_of_different_models_is_not_guessed_at(tmp_path):
    for name in ("a-Q4_K_M.gguf", "b-Q4_0.gguf"):
        shutil.copy(QWEN, tmp_path / name)
    with pytest.raises(genloop.ModelError, match=r"several GGUF files.*a-Q4_K_M.gguf, b-Q4_0.gguf"):
        fresh_model(tmp_path)


def test_shards_open_by_any_of_their_names(tmp_path):
    ggufs.write(tmp_path / "é x" / "q.gguf", *ggufs.read(QWEN), split_max_tensors=10)
    first, _, last = sorted((tmp_path / "é x").iterdir())
    for source in (first, last, first.parent):
        with fresh_model(source) as model:
            check_case(model, CASE)
    assert len(list(tmp_path.glob("cache/converted/*"))) == 1
    last.unlink()
    with pytest.raises(genloop.ModelError, match=r"q-00003-of-00003\.gguf is missing"):
        fresh_model(first)


def test_a_file_that_changes_is_imported_again(tmp_path):
    fresh_model(path := shutil.copy(FILES / "llama.gguf", tmp_path / "model.gguf")).close()
    with fresh_model(shutil.copy(QWEN, path)) as model:
        check_case(model, CASE)


def test_only_the_needed_files_are_downloaded(hub, tmp_path):
    model, encoders = (FILES / "mixed-unified" / n for n in ("model.gguf", "mmproj-BF16.gguf"))
    ggufs.write(
        tmp_path / "repo" / "Q8_0" / "g-Q8_0.gguf", *ggufs.read(model), split_max_tensors=20
    )
    files = {"g-Q4_K_M.gguf": QWEN.read_bytes(), "mmproj-F16.gguf": encoders.read_bytes()}
    files |= dict.fromkeys(("g-Q4_0.gguf", "mmproj-F32.gguf", "config.json"), b"{}")
    hub.publish("a/b", tmp_path / "repo", files)

    def downloaded_for(name):
        hub.requests.clear()
        with genloop.load(name, provider="cpu") as loaded:
            has_audio = bool(runtime_of(loaded).package.graphs.audio)
        return sorted(
            {path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path}
        ), has_audio

    shards = [f"Q8_0/g-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert downloaded_for("a/b") == (["g-Q4_K_M.gguf"], False)
    assert downloaded_for("a/b:q8_0") == ([*shards, "mmproj-F16.gguf"], True)
    assert downloaded_for("a/b:q8_0") == ([], True)
    assert not hub.requests
    assert not downloaded_for("a/b/g-Q4_K_M.gguf")[1]


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """Return a function that adds a model to an ollama store, given its manifest and layers."""
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    (store / "blobs").mkdir(parents=True)

    def add(place, **files):
        layers = []
        for kind, path in files.items():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            shutil.copy(path, store / "blobs" / f"sha256-{digest}")
            media_type = f"application/vnd.ollama.image.{kind}"
            layers.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
        (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}), "utf-8")
        return manifest

    return add


def test_ollamas_store_is_only_read(ollama, cli, tmp_path):
    ollama("registry.ollama.ai/library/qwen3/latest", model=QWEN, license=FILES / "llama.gguf")
    ollama("hf.co/someone/Qwen3-GGUF/Q8_0", model=QWEN)

    def stamps():
        return {path: path.stat().st_ctime_ns for path in (tmp_path / "ollama").rglob("*")}

    before = stamps()
    for name in ("ollama:qwen3", "ollama:hf.co/someone/qwen3-gguf:q8_0"):
        with genloop.load(name, provider="cpu") as model:
            check_case(model, CASE)
    assert cli("rm", "ollama:hf.co/someone/Qwen3-GGUF:Q8_0")[0] == 0
    assert stamps() == before
    with pytest.raises(genloop.ModelError, match=r"ollama:qwen3:8b is not in.*ollama:qwen3:latest"):
        genloop.load("ollama:qwen3:8b")


def test_ollamas_projector_and_draft_layers_are_used(ollama):
    folder = FILES / "audio-edge"
    layers = {"model": folder / "model.gguf", "projector": folder / "mmproj-F32.gguf"}
    ollama("registry.ollama.ai/library/gemma4/e2b", **layers, draft=FILES / "assistant.gguf")
    with genloop.load("ollama:gemma4:e2b", provider="cpu") as model:
        assert runtime_of(model).package.graphs.vision
    with fresh_model(DATA / "checkpoints" / "gemma4-dense", drafter="ollama:gemma4:e2b") as model:
        assert runtime_of(model).drafter


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"digest": "sha256:../../other"}, "a SHA-256 digest"),
        ({"digest": "sha256:" + "0" * 64}, "is missing. Run `ollama pull`"),
        ({"mediaType": "application/vnd.ollama.image.tensor"}, "lists no GGUF file"),
    ],
)
def test_a_wrong_manifest_is_explained(ollama, layer, message):
    manifest = ollama("registry.ollama.ai/library/q/latest", model=QWEN)
    (own,) = json.loads(manifest.read_bytes())["layers"]
    manifest.write_text(json.dumps({"layers": [own | layer]}), "utf-8")
    with pytest.raises(genloop.ModelError, match=message):
        genloop.load("ollama:q", provider="cpu")


def test_an_adapter_is_refused(ollama):
    with pytest.raises(genloop.ModelError, match="in GGUF, into which an adapter cannot be merged"):
        fresh_model(ggufs.MOE, adapter=DATA / "adapters" / "moe-experts")
    ollama("registry.ollama.ai/library/q/latest", model=QWEN, adapter=QWEN)
    with pytest.raises(genloop.ModelError, match="has an adapter"):
        genloop.load("ollama:q", provider="cpu")
