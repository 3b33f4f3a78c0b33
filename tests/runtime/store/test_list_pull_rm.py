"""`genloop list`, `pull` and `rm`."""

import hashlib
import json
import os
import shutil
from dataclasses import make_dataclass
from types import SimpleNamespace

import huggingface_hub
import pytest

from genloop import progress
from genloop.jobs import cluster
from genloop_models.capabilities import Capabilities
from genloop_models.convert import get_or_convert
from genloop_models.source import hub as fetching
from genloop_models.source import hub_records
from genloop_models.source.opening import open_adapter, open_checkpoint
from genloop_models.store.conversions import CachedConversion
from genloop_models.store.fingerprints import FileStamp, file_fingerprint
from open_files import opened
from support import DATA, copy_package, package

CHECKPOINT, ID, CPU = DATA / "families" / "llama-narrow", "some/model", Capabilities("cpu")


@pytest.fixture
def listed(cli):
    def fields(*names):
        models = json.loads(cli("list", "--json")[1])["models"]
        return [tuple(model[name] for name in names) for model in models]

    return fields


@pytest.fixture
def mine(tmp_path):
    return copy_package(CHECKPOINT, tmp_path.resolve() / "my model")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:.*cache-system uses symlinks")  # From the other program.
def test_a_pulled_model_is_listed_and_its_download_goes_only_when_agreed(hub, cli, listed, cache):
    hub.publish(ID, CHECKPOINT)
    hub.publish("some/copy", CHECKPOINT)  # Another program's, with the very same commit.
    theirs = huggingface_hub.hf_hub_download("some/copy", "model.safetensors")
    assert "is ready, in int4 for cpu" in cli("pull", ID, "-p", "int4", "--provider", "cpu")[2]
    assert sorted(listed("name", "kind", "precision", "status")) == [
        (ID, "conversion", "int4", "ok"),
        (ID, "download", "fp16", "ok"),
    ]
    sizes = dict(listed("kind", "size_bytes"))
    stored = (contents(cache / name).values() for name in ("converted", "graphs"))
    assert sizes["conversion"] == sum(len(data) for files in stored for data in files)
    assert sizes["download"] > (CHECKPOINT / "model.safetensors").stat().st_size

    status, _, notes = cli("rm", ID)  # Nobody answers.
    assert (status, "Remove it? [y/N]" in notes, listed("kind")) == (0, True, [("download",)])
    assert (cli("rm", ID, stdin=b"n\n")[0], listed("kind")) == (1, [("download",)])
    assert (cli("rm", ID, stdin=b"y\n")[0], listed("kind")) == (0, [])
    assert [
        repo.repo_id for repo in huggingface_hub.scan_cache_dir(cache.parent / "hf/hub").repos
    ] == ["some/copy"]
    assert (os.path.getsize(theirs) > 0, contents(cache)) == (True, {})  # noqa: PTH202


def test_a_download_with_a_broken_link_is_listed_and_removed(hub, cli, listed):
    hub.publish(ID, CHECKPOINT)
    if not (link := open_checkpoint(ID) / "model.safetensors").is_symlink():
        pytest.skip("the Hub's cache has no links here")
    link.resolve().unlink()
    assert listed("name", "status") == [(ID, "damaged")]
    assert (cli("rm", ID, "--yes")[0], link.parents[2].exists()) == (0, False)


def test_a_batch_job_knows_a_hub_id_by_its_commit(hub, cli, tmp_path):
    hub.publish(ID, CHECKPOINT)
    (source := tmp_path / "in").write_text('{"prompt": "hi", "max_new_tokens": 1}')
    job = "batch", source, "-o", tmp_path / "out", "-m", ID, "--provider", "cpu"
    assert cli(*job)[0] == 0
    hub.publish(ID, CHECKPOINT, {"generation_config.json": b"{}"})
    assert cli(*job)[0] == 0
    fetching.update(ID)
    assert "begun with another model" in cli(*job)[2]


def test_a_batch_job_knows_a_hub_adapter_by_its_base_too(hub, cli, tmp_path):
    base, adapter = DATA / "checkpoints" / "gemma4-dense", DATA / "adapters" / "dense-lora"
    settings = json.loads((adapter / "adapter_config.json").read_text())
    named = json.dumps(settings | {"base_model_name_or_path": ID}).encode()
    tuned = hub.publish("me/tuned", adapter, {"adapter_config.json": named})
    commit = hub.publish(ID, base)
    (source := tmp_path / "in").write_text('{"prompt": "hi", "max_new_tokens": 1}')
    job = "batch", source, "-o", tmp_path / "out", "-m", "me/tuned", "--provider", "cpu"
    assert cli(*job)[0] == 0
    hub.publish(ID, base, {"generation_config.json": b"{}"})
    assert "Resuming" in cli(*job)[2]
    on_workers = f"{ID}@{commit}", {"adapter": f"me/tuned@{tuned}"}
    assert cluster._pin_model_and_adapter("me/tuned", {}) == on_workers
    fetching.update(ID)
    assert "begun with another model" in cli(*job)[2]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_only_the_folder_that_is_named_is_removed(hub, cli, listed, tmp_path, is_damaged):
    for folder in ("cpu", "gpu"):
        copy_package(CHECKPOINT, tmp_path / "repository" / folder)
    hub.publish(ID, tmp_path / "repository", {"gpu/generation_config.json": b'{"top_k": 7}'})
    cpu, gpu = (open_checkpoint(f"{ID}/{folder}") for folder in ("cpu", "gpu"))
    for checkpoint in (cpu, gpu):
        get_or_convert(checkpoint, "fp32", CPU)
    before, own_blob = contents(cpu), (gpu / "generation_config.json").resolve()
    if is_damaged:
        own_blob.unlink()
    status, _, notes = cli("rm", f"{ID}/gpu", "--yes")
    assert (status, f"Removed the download of {ID}/gpu " in notes) == (0, True)
    assert (contents(cpu), gpu.exists(), own_blob.exists()) == (before, False, False)
    assert sorted(listed("name", "status")) == [(ID, "ok"), (f"{ID}/cpu", "ok")]
    hub.requests.clear()
    assert (open_checkpoint(f"{ID}/cpu"), hub.requests) == (cpu, [])
    assert (cli("rm", f"{ID}/cpu", "--yes")[0], cpu.parents[2].exists()) == (0, False)


def test_only_the_revision_that_is_named_is_removed(hub, cli):
    old = hub.publish(ID, CHECKPOINT, {"generation_config.json": b"{}"})
    first = open_checkpoint(ID)
    hub.publish(ID, CHECKPOINT)
    fetching.update(ID)
    before = contents(second := open_checkpoint(ID))
    assert (cli("rm", f"{ID}@{old[0]}", "--yes")[0], first.exists()) == (1, True)
    (first / "generation_config.json").resolve().unlink()
    assert cli("rm", f"{ID}@{old}", "--yes")[0] == 0
    assert (first.exists(), contents(second)) == (False, before)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
@pytest.mark.parametrize("existed", [False, True])
def test_nobody_else_may_read_what_is_cached(cli, cache, mine, existed):
    if existed:
        (cache / "converted").mkdir(parents=True)
        for folder in (cache, cache / "converted"):
            folder.chmod(0o755)
    assert cli("pull", mine, "--provider", "cpu")[0] == 0
    stored = contents(cache)
    assert any(path.name == "model.onnx.data" for path in stored)
    for path in stored:
        folders = (folder for folder in path.parents if folder.is_relative_to(cache))
        assert any(folder.stat().st_mode & 0o077 == 0 for folder in folders), path
    assert cache.stat().st_mode & 0o777 == (0o755 if existed else 0o700)


def test_a_users_own_folders_are_never_touched(cli, listed, mine, tmp_path):
    exported = copy_package("gemma2-oga-gqa", tmp_path.resolve() / "exported")
    before = contents(mine), contents(exported)
    for folder in (mine, exported):
        cli("pull", folder, "--provider", "cpu")
    assert listed("name", "kind") == [(str(exported), "rewrite"), (str(mine), "conversion")]
    assert (cli("rm", mine, "-m", exported, "--yes")[0], listed("name")) == (0, [])
    status, _, notes = cli("rm", mine, "--yes")
    assert (status, "Nothing is stored" in notes) == (1, True)
    assert (contents(mine), contents(exported)) == before


def test_conversions_are_ordered_by_use_and_removed_by_precision_or_id(cli, listed, mine):
    for precision in ("fp32", "int8", "int4"):
        os.utime(get_or_convert(mine, precision, CPU).parent / "record.json", (0, 1e9))
    get_or_convert(mine, "int8", CPU)
    rows = listed("precision", "id", "last_used")
    assert (rows[0][0], rows[0][2] > rows[1][2]) == ("int8", True)
    assert rows[0][1] in cli("list")[1].splitlines()[1]
    assert (cli("rm", mine, "nothing/here")[0], len(listed("id"))) == (1, 3)
    assert (cli("rm", rows[0][1])[0], cli("rm", mine, "-p", "fp32")[0]) == (0, 0)
    assert listed("precision") == [("int4",)]


def test_the_status_says_why_a_conversion_is_of_no_use(cli, listed, mine):
    def interrupt(done, total):
        seen.append(listed("name", "status"))
        seen.append("Another process is converting" in cli("rm", mine)[2])
        raise KeyboardInterrupt

    seen = []
    with pytest.raises(KeyboardInterrupt):
        get_or_convert(mine, "fp32", CPU, interrupt)
    assert seen == [[(str(mine), "unfinished")], True]
    (get_or_convert(mine, "fp32", CPU) / "tokenizer.json").unlink()
    assert listed("status") == [("damaged",)]
    get_or_convert(mine, "fp32", CPU)
    (mine / "generation_config.json").write_text("{}")
    assert listed("status") == [("outdated",)]
    shutil.rmtree(mine)
    assert listed("name", "status") == [(str(mine), "checkpoint gone")]
    assert (cli("rm", mine)[0], listed("name")) == (0, [])


@pytest.mark.parametrize("changed", ["base/config.json", "adapter/adapter_model.safetensors"])
def test_a_merged_conversion_is_outdated_by_either_of_its_sources(listed, tmp_path, changed):
    base = copy_package(DATA / "checkpoints" / "gemma4-dense", tmp_path / "base")
    adapter = copy_package(DATA / "adapters" / "dense-lora", tmp_path / "adapter")
    get_or_convert(base, "fp32", CPU, adapter=open_adapter(adapter))
    assert listed("status") == [("ok",)]
    os.utime(tmp_path / changed, (0, 0))
    assert listed("status") == [("outdated",)]


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("kind", ["conversion", "download", "rewrite"])
def test_a_model_that_is_in_use_is_not_removed_at_all(hub, cli, listed, cache, tmp_path, kind):
    hub.publish(ID, CHECKPOINT if kind == "conversion" else package("gemma2-oga-gqa"))
    assert cli("pull", ID, "--provider", "cpu")[0] == 0
    folder = {"conversion": cache, "download": tmp_path / "hf", "rewrite": cache / "graphs"}[kind]
    weights = next(folder.rglob("*.weights" if kind == "rewrite" else "model.onnx.data"))
    before = contents(tmp_path)
    with opened(weights):
        status, _, notes = cli("rm", ID, "--yes")
    assert (status, "Nothing was removed" in notes, "Close any program" in notes) == (1, True, True)
    assert contents(tmp_path) == before
    assert (cli("rm", ID, "--yes")[0], listed("name")) == (0, [])


def test_a_download_is_quiet_without_the_right_to_make_links(hub, cli, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS_WARNING", False)
    hub.publish(ID, CHECKPOINT)
    status, _, notes = cli("pull", ID, "--provider", "cpu")
    assert (status, "warning" in notes) == (0, False), notes


def test_a_conversion_that_cannot_be_deleted_is_reported_and_replaced(cli, mine, monkeypatch):
    """As on Windows, while another process has the model loaded."""
    held, rmtree = get_or_convert(mine, "fp32", CPU), shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda path, **k: path == held or rmtree(path, **k))
    status, _, notes = cli("rm", mine)
    assert (status, "Close any program" in notes) == (1, True)
    (held / "tokenizer.json").unlink()
    assert (get_or_convert(mine, "fp32", CPU) / "tokenizer.json").exists()


def store_as_release_0_1(cache, checkpoint):
    """Put a conversion of the checkpoint where genloop 0.1 would have."""
    kind = make_dataclass("Recipe", ["precision", "dtype", "experts", "has_attention"])
    key = ascii((checkpoint.resolve(), kind("int8", "float32", "grouped", True)))
    folder = cache / "converted" / f"int8-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    shutil.copytree(DATA / "released" / "converted", folder / "0123456789abcdef")


def test_what_the_release_stored_is_listed_and_removed(hub, cli, listed, cache, mine, tmp_path):
    hub.publish(ID, CHECKPOINT)
    snapshot = open_checkpoint(ID)
    [(path, fetched)] = hub_records.all_records().items()
    path.write_text(json.dumps([str(snapshot), "", fetched.names]))
    for checkpoint in (snapshot, mine, tmp_path / "forgotten"):
        store_as_release_0_1(cache, checkpoint)
    (cache / "converted" / "put here by hand").mkdir()
    unnamed = "(unnamed gemma4_text)", "outdated"
    assert sorted(listed("name", "status")) == [unnamed, unnamed, (ID, "ok"), (ID, "outdated")]
    assert cli("rm", ID, mine, "--yes")[0] == 0
    assert cli("rm", *listed("id")[0])[0] == 0
    assert [path.name for path in (cache / "converted").iterdir()] == ["put here by hand"]


def test_records_of_each_version_are_read():
    record = CachedConversion(DATA / "cache" / "int8-0123456789abcdef").record()
    assert (record.origin.checkpoint, record.manifest["model.onnx"][0]) == ("/models/tuned", 3)
    for version in (2, 3):
        fetched = hub_records.read(DATA / "cache" / f"hub-{version}.json")
        assert (fetched.names, fetched.version) == (["config.json"], version)


def test_the_fingerprints_that_releases_stored_keep_their_values():
    status = SimpleNamespace(st_size=1, st_mtime_ns=2, st_ctime_ns=3, st_ino=4)
    files = {"config.json": SimpleNamespace(stat=lambda: status)}
    assert str(FileStamp.from_stat(status)) == "1 2 3 4"
    expected = hashlib.sha256(b"(('config.json', 1, 2, 3),)").hexdigest()
    assert file_fingerprint(files, with_inodes=False) == expected[:24]


def test_progress_in_a_notebook_is_plain_lines(monkeypatch, capsys):
    """A kernel defines `get_ipython` and sets FORCE_COLOR. ipywidgets may be missing."""
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with progress.progress_bar("Converting") as report:
        for done in range(3):
            report(done, 2)
    shown = capsys.readouterr().err
    assert ("1/2" in shown, "2/2" in shown, "\x1b" in shown) == (True, True, False)


def test_each_conversion_of_a_gguf_file_has_its_own_id(cli, listed):
    source = DATA / "gguf" / "gemma4-moe-Q4_0" / "model.gguf"
    for flags in ([], ["--precision", "int4"]):
        cli("generate", "hi", "-m", source, "--provider", "cpu", "--max-new-tokens", 1, *flags)
    first, second = listed("id")
    assert (cli("rm", *first)[0], listed("id")) == (0, [second])
